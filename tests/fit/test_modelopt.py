"""Stacked experts as ModelOpt exports them, against its own decoder; and files that are sound but unknown."""

import json

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import blocktensor as bt

from ..checkpoints.foreign import edit_config
from ..helpers import failure, relative_error, run
from . import zoo

LLAMA4 = zoo.HEADS | zoo.LOCAL | {"intermediate_size_mlp": 256, "intermediate_size": 128}
RECIPES = {"NVFP4": "NVFP4_DEFAULT_CFG", "FP8": "FP8_DEFAULT_CFG", "FP8 per row": "FP8_PER_CHANNEL_PER_TOKEN_CFG"}
TABLE = [("ModelOpt", f"the stacked experts of gpt-oss and Llama 4 in {', '.join(RECIPES)}", "works")]


def decoded(tensors, name):
    """A stack as [experts, in, out]."""
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    codes, scale = tensors[name], tensors[f"{name}_weight_scale"]
    if codes.dtype != torch.uint8:
        return codes.float() * (scale.reshape(len(codes), 1, -1) if scale.numel() > 1 else scale)
    shape = torch.Size([len(codes), codes.shape[2], 2 * codes.shape[1]])
    scales = {"scale": scale.mT.contiguous(), "double_scale": tensors[f"{name}_weight_scale_2"]}
    return NVFP4QTensor(shape, torch.float32, codes.mT.contiguous()).dequantize(**scales, block_sizes={-1: 16}).mT


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "recipe"), [*(("gpt_oss", each) for each in RECIPES), ("llama4", "NVFP4")])
def test_stacked_experts(name, recipe, tmp_path, monkeypatch):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    monkeypatch.setitem(zoo.MODELS, "llama4", ("Llama4ForCausalLM", LLAMA4))
    model, folder = zoo.build(name, torch.bfloat16), tmp_path / "in"
    original = {key: each.clone() for key, each in model.state_dict().items()}
    model.config.architectures, model.config.dtype = [type(model).__name__], torch.bfloat16
    mtq.quantize(model, getattr(mtq, RECIPES[recipe]), lambda model: model(torch.arange(64)[None]))
    export_hf_checkpoint(model, export_dir=folder)

    stored, ours = load_file(folder / "model.safetensors"), bt.load_model(folder, dtype=torch.float32)
    stacks = {key: each for key, each in ours.named_parameters() if each.ndim == 3}
    assert len(stacks) == 4
    for key, stack in stacks.items():
        torch.testing.assert_close(stack.dequantize(), decoded(stored, key), rtol=1e-6, atol=0)
        assert relative_error(stack.dequantize(), original[key].double()) < 0.15
    run("convert", folder, tmp_path / "dense", "--to", "dense", "--dtype", "float32")
    twin, report = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "dense", output_loading_info=True)
    assert not any(report.values())
    assert relative_error(zoo.logits(ours), zoo.logits(twin).double()) < 1e-4


CODES = torch.ones(4, 32, dtype=torch.uint8)
UNKNOWN = {
    "a scale of no weight": ({"quant_method": "modelopt"}, {"a.b_weight_scale": torch.ones(1)}),
    "codes without a scale": ({"quant_method": "fp8"}, {"a.weight": CODES.to(torch.float8_e4m3fn)}),
    "a scale of another type": ({"quant_method": "modelopt"}, {"a.weight": CODES, "a.weight_scale": torch.ones(4, 4)}),
    "another mode": ({"bits": 4, "group_size": 32, "mode": "new"}, {"a.weight": CODES.view(torch.uint32)}),
    "codes of no known weight": ({"quant_method": "mxfp4"}, {"a.stack": CODES, "a.factors": torch.ones(4)}),
}


@pytest.mark.parametrize("case", UNKNOWN)
def test_a_sound_file_of_an_unknown_variant_is_not_called_damaged(case, tmp_path):
    settings, tensors = UNKNOWN[case]
    (folder := tmp_path / "in").mkdir()
    (folder / "config.json").write_text("{}")
    edit_config(folder, quantization_config=settings)
    save_file(tensors, folder / "model.safetensors")
    said = failure("convert", folder, tmp_path / "out", "--to", "dense")
    assert not any(word in said.replace(str(tmp_path), "") for word in ("damaged", "again"))

    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-1])
    assert "download or save it again" in failure("convert", folder, tmp_path / "out", "--to", "dense")


def test_a_type_that_safetensors_does_not_know_yet(tmp_path):
    header = json.dumps({"a": {"dtype": "F3_NEW", "shape": [8], "data_offsets": [0, 3]}}).encode()
    (tmp_path / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(3))
    assert "unknown type F3_NEW; upgrade the safetensors package" in failure("inspect", tmp_path / "a.safetensors")
