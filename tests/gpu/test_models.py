"""A tiny transformers model on the device, beside its dense twin, which has the dequantized values."""

import pytest
import torch

import blocktensor as bt

from .conftest import DEVICE

tf = pytest.importorskip("transformers", minversion="5.27")
pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "eos_token_id": None}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
CONFIGS = {
    "llama": lambda: tf.LlamaConfig(**SIZES, tie_word_embeddings=True),
    "experts": lambda: tf.Qwen3MoeConfig(**SIZES, num_experts=2, num_experts_per_tok=2, moe_intermediate_size=64),
}
FORMAT = "q4_0"
IDS = [[5, 17, 99, 3, 42]]


def build(kind="llama"):
    torch.manual_seed(0)
    return tf.AutoModelForCausalLM.from_config(CONFIGS[kind]()).eval()


def with_twin(kind="llama", **options):
    model, twin = build(kind).to(DEVICE), build(kind).to(DEVICE)
    bt.quantize_model(model, FORMAT, **options)
    twin.load_state_dict(model.state_dict())
    return model, twin


def logits(model):
    with torch.no_grad():
        return model(torch.tensor(IDS, device=DEVICE)).logits.cpu()


def assert_same_logits(model, twin):
    torch.testing.assert_close(logits(model), logits(twin), rtol=2e-3, atol=2e-3)


def devices(model):
    """The devices of the quantized parameters."""
    return {each.device.type for each in model.parameters() if isinstance(each, bt.BlockTensor)}


@pytest.mark.parametrize("kind", CONFIGS)
def test_quantizing_and_generating(kind):
    model, twin = with_twin(kind)
    assert devices(model) == {DEVICE}
    assert_same_logits(model, twin)
    ids = torch.tensor(IDS, device=DEVICE)
    assert torch.equal(*(each.generate(ids, max_new_tokens=4, do_sample=False) for each in (model, twin)))
    assert_same_logits(model.cpu().to(DEVICE), twin)


@pytest.mark.parametrize("kind", CONFIGS)
def test_saving_and_loading_onto_the_device(kind, tmp_path):
    pytest.importorskip("accelerate")
    model, _ = with_twin(kind, activations="q8_0")
    build(kind).save_pretrained(tmp_path / "dense")
    model.save_pretrained(tmp_path / "quantized")
    load, config = tf.AutoModelForCausalLM.from_pretrained, bt.BlockTensorConfig(FORMAT, activations="q8_0")
    for loaded in (
        load(tmp_path / "quantized", device_map=DEVICE),
        load(tmp_path / "quantized", device_map="auto"),
        load(tmp_path / "dense", device_map=DEVICE, quantization_config=config),
        bt.load_model(tmp_path / "quantized").to(DEVICE),
    ):
        assert devices(loaded) == {DEVICE}
        assert_same_logits(loaded, model)


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
@pytest.mark.parametrize("way", ["cpu_offload", "device_map", "device_map on load"])
def test_offloading(way, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, twin = with_twin()
    if way == "cpu_offload":
        model = accelerate.cpu_offload(model.cpu(), DEVICE)
    else:
        options = {"quantization_config": bt.BlockTensorConfig(FORMAT)} if way.endswith("on load") else {}
        (build() if options else model).save_pretrained(tmp_path / "saved")
        places = dict.fromkeys(
            ["model.embed_tokens", "lm_head", "model.norm", "model.rotary_emb"], 0 if DEVICE == "cuda" else DEVICE
        )
        places |= {"model.layers.0": "cpu", "model.layers.1": "disk"}
        model = tf.AutoModelForCausalLM.from_pretrained(
            tmp_path / "saved", device_map=places, offload_folder=tmp_path / "disk", **options
        )
    for _ in range(2):
        assert_same_logits(model, twin)
    assert "meta" in devices(model)
    model.save_pretrained(tmp_path / "again")
    assert_same_logits(bt.load_model(tmp_path / "again").to(DEVICE), twin)


def test_a_lora_step_and_its_adapter_file(tmp_path):
    peft = pytest.importorskip("peft")
    ids, adapted = torch.tensor(IDS, device=DEVICE), []
    for base in with_twin():
        torch.manual_seed(1)
        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        adapted.append(model := peft.get_peft_model(base, config))
        model(ids, labels=ids).loss.backward()
        torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.01).step()
    ours, theirs = ({name: p.grad for name, p in each.named_parameters() if p.requires_grad} for each in adapted)
    torch.testing.assert_close(ours, theirs, rtol=1e-2, atol=1e-3)
    adapted[0].save_pretrained(tmp_path, save_embedding_layers=True)
    reloaded = peft.PeftModel.from_pretrained(with_twin()[0], tmp_path)
    assert devices(reloaded) == {DEVICE}
    assert_same_logits(reloaded, adapted[1])


def test_resizing_the_embedding():
    model, _ = with_twin()
    expected = logits(model)
    model.resize_token_embeddings(131)
    assert devices(model) == {DEVICE}
    torch.testing.assert_close(logits(model)[..., :128], expected)
