"""Models of each kind through `quantize`, reloading and saving, at real sizes and on both sides of each threshold."""

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

import blocktensor as bt

from ..helpers import assert_same_bits, dense, relative_error, run
from ..tiny_models import save_tiny_model, tiny_model

IDS = torch.tensor([[5, 17, 99, 3, 42, 200, 7]])
HUB = {
    "google/flan-t5-small": lambda: {"input_ids": IDS, "decoder_input_ids": IDS},
    "google-t5/t5-small": lambda: {"input_ids": IDS, "decoder_input_ids": IDS},
    "distilbert/distilgpt2": lambda: {"input_ids": IDS},
    "sentence-transformers/all-MiniLM-L6-v2": lambda: {"input_ids": IDS},
    "openai/whisper-tiny": lambda: {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": IDS},
    "facebook/dinov2-small": lambda: {"pixel_values": torch.randn(1, 3, 56, 56)},
}


@torch.no_grad()
def check_round_trip(source, folder, inputs):
    run("quantize", source, folder / "quantized", "--format", "q8_0")
    model = bt.load_model(folder / "quantized", dtype=torch.float32)
    assert any(isinstance(parameter, bt.BlockTensor) for parameter in model.parameters())
    twin = type(model).from_pretrained(source, dtype=torch.float32)
    original, result = twin(**inputs)[0], model(**inputs)[0]
    # The median, because rounding can send a token to another expert.
    assert ((result - original).norm(dim=-1) / original.norm(dim=-1)).median() < 0.1
    twin.load_state_dict({name: dense(tensor) for name, tensor in model.state_dict().items()})
    assert relative_error(result, twin(**inputs)[0]) < 1e-4

    model.save_pretrained(folder / "saved")
    assert_same_bits(type(model).from_pretrained(folder / "saved").eval()(**inputs)[0], result)


@pytest.mark.parametrize("name", HUB)
@pytest.mark.slow
def test_hub_models(name, tmp_path):
    try:
        source = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    except Exception as error:
        pytest.skip(f"needs {name} from the Hugging Face hub, which cannot be reached ({type(error).__name__})")
    check_round_trip(source, tmp_path, HUB[name]())


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_moe"])
def test_tiny_models(kind, tmp_path):
    check_round_trip(save_tiny_model(tmp_path / "dense", kind), tmp_path, {"input_ids": IDS})


@pytest.mark.usefixtures("either_way")
def test_a_tied_model_that_stores_its_head_too(tmp_path):
    source, state = save_tiny_model(tmp_path / "dense"), tiny_model("llama").state_dict()
    save_file({name: each.clone() for name, each in state.items()}, f"{source}/model.safetensors", {"format": "pt"})
    check_round_trip(source, tmp_path, {"input_ids": IDS})
