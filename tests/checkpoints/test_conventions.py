"""Files of other libraries open to those libraries' values."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import blocktensor as bt

from ..helpers import assert_same_bits, assert_same_tensors, failure, run
from ..tiny_models import logits
from . import foreign
from .test_defaults import assert_loads_alike_under_any_default
from .test_lookups import assert_lookups_never_mix

FP4 = torch.float4_e2m1fn_x2
CASES = {
    "gpt-oss": ("mxfp4", foreign.gpt_oss),
    "fp8": ("fp8_block", foreign.block_fp8),
    "modelopt": ("nvfp4", foreign.modelopt),
    **{
        f"compressed-tensors {preset}": (name, foreign.compressed_tensors, preset)
        for preset, name in {
            "NVFP4": "nvfp4",
            "MXFP4A16": "mxfp4",
            "MXFP8A16": "mxfp8_e4m3",
            "FP8_BLOCK": "fp8_block",
            "FP8_DYNAMIC": "fp8",
            "FP8": "fp8",
            "W4A16": "int4_sym",
            "W4A16_ASYM": "int4",
            "W8A16": "int8",
            "W8A8": "int8",
            "W3A16": "int3_sym",
        }.items()
    },
    "torchao mxfp8": ("mxfp8_e4m3", foreign.torchao, torch.float8_e4m3fn),
    "torchao mxfp6": ("mxfp6_e3m2", foreign.torchao, "fp6_e3m2"),
    "torchao mxfp4 swizzled": ("mxfp4", foreign.torchao, FP4, True),
    "torchao nvfp4": ("nvfp4", foreign.torchao, "nvfp4"),
    "torchao nvfp4 swizzled": ("nvfp4", foreign.torchao, "nvfp4", True),
    "torchao float8": ("fp8", foreign.torchao, "float8"),
    **{f"mlx {bits} bits": (f"mlx_affine{bits}", foreign.mlx, "affine", bits, 64) for bits in (3, 4, 6)},
    "mlx mxfp4": ("mxfp4", foreign.mlx, "mxfp4", 4, 32),
    "mlx mxfp8": ("mxfp8_e4m3", foreign.mlx, "mxfp8", 8, 32),
    "mlx nvfp4": ("nvfp4", foreign.mlx, "nvfp4", 4, 16),
}


def dense_twin(folder, tensors):
    """The model that transformers makes of the dequantized weights."""
    config = {
        key: value for key, value in json.loads((folder / "config.json").read_text()).items() if "quant" not in key
    }
    (twin := folder / "twin").mkdir()
    (twin / "config.json").write_text(json.dumps(config))
    save_file({name: each.float().contiguous() for name, each in tensors.items()}, twin / "model.safetensors")
    return AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES)
def test_a_file_of_another_library(case, tmp_path):
    name, make, *arguments = CASES[case]
    expected = make(tmp_path, *arguments)
    tensors = bt.load(tmp_path)
    assert tensors.convention == case.split()[0]
    assert {key for key, tensor in tensors.items() if isinstance(tensor, bt.BlockTensor)} == set(expected)
    assert name in {tensors[key].format.name for key in expected}
    for key, values in expected.items():
        # ModelOpt's decoder drops the sign of zero. We keep its codes.
        assert_same_bits(tensors[key].dequantize(torch.float32), values, signed_zeros=case != "modelopt")

    listed = {each["name"]: each for each in json.loads(run("inspect", tmp_path, "--json"))["tensors"]}
    assert {key: (each["shape"], each["bytes"]) for key, each in listed.items()} == {
        key: (list(tensor.shape), tensor.nbytes) for key, tensor in tensors.items()
    }

    run("convert", tmp_path, tmp_path / "ours")
    assert_same_tensors(bt.load(tmp_path / "ours"), tensors)
    assert_lookups_never_mix(tmp_path)
    assert_loads_alike_under_any_default(tmp_path)

    model = bt.load_model(tmp_path, dtype=torch.float32)
    quantized = [each for each in model.parameters() if isinstance(each, bt.BlockTensor)]
    assert sum(each.numel() for each in quantized) == sum(each.numel() for each in expected.values())
    assert not any(each.requires_grad for each in quantized)
    twin = dense_twin(tmp_path, {key: each for key, each in tensors.items() if key not in expected} | expected)
    torch.testing.assert_close(logits(model), logits(twin), rtol=1e-3, atol=1e-3)
    assert "tokens after" in run("generate", tmp_path, "--max-new-tokens", "2")


def test_stacked_experts_of_mlx(tmp_path):
    expected = foreign.mlx(tmp_path, "affine", 4, 64, "wide_moe")
    experts = bt.load_model(tmp_path, dtype=torch.float32).model.layers[1].mlp.experts
    gate, up = (expected[f"model.layers.1.mlp.switch_mlp.{name}_proj.weight"] for name in ("gate", "up"))
    assert isinstance(experts.gate_up_proj, bt.BlockTensor)
    assert_same_bits(experts.gate_up_proj, torch.cat([gate, up], 1))


@pytest.mark.filterwarnings("ignore")
def test_activation_scales_are_carried_from_modelopt_to_compressed_tensors_and_on(tmp_path):
    foreign.modelopt(tmp_path)
    (tmp_path / "hf_quant_config.json").read_text()
    foreign.edit_config(tmp_path, quantization_config=None)  # older exports have only hf_quant_config.json
    source, module = bt.load(tmp_path), "model.layers.1.mlp.up_proj"
    notes = run("convert", tmp_path, tmp_path / "ct", "--to", "compressed-tensors")
    assert "divides by the outer scale, so it was inverted" in notes
    assert "divides by an input scale, so it was inverted" in notes
    converted = bt.load(tmp_path / "ct")
    assert converted[f"{module}.input_global_scale"].tolist() == [float(1 / source[f"{module}.input_scale"])]
    old, new = source[f"{module}.weight"], converted[f"{module}.weight"]
    assert torch.equal(old.codes, new.codes)
    assert torch.equal(old.scale.view(torch.uint8), new.scale.view(torch.uint8))
    assert torch.equal(new.outer_divisor, 1 / old.outer_scale)
    (group,) = json.loads((tmp_path / "ct/config.json").read_text())["quantization_config"]["config_groups"].values()
    assert group["input_activations"]["dynamic"] == "local"

    bt.load_model(tmp_path).save_pretrained(tmp_path / "saved")
    AutoModelForCausalLM.from_pretrained(tmp_path / "saved").save_pretrained(tmp_path / "again")
    assert_same_tensors(bt.load(tmp_path / "again"), source)
    assert "left out" in run("convert", tmp_path, tmp_path / "dense", "--to", "dense")


@pytest.mark.parametrize("preset", ["FP8", "FP8_BLOCK", "W4A16", "W4A16_ASYM", "W8A16", "MXFP4A16", "MXFP8A16"])
def test_compressed_tensors_comes_back_as_its_library_wrote_it(preset, tmp_path):
    foreign.compressed_tensors(tmp_path, preset)
    run("convert", tmp_path, tmp_path / "ours")
    run("convert", tmp_path / "ours", tmp_path / "back", "--to", "compressed-tensors")
    assert_same_tensors(*(load_file(folder / "model.safetensors") for folder in (tmp_path / "back", tmp_path)))


def test_fused_weights_with_different_outer_scales_are_refused_for_vllm(tmp_path):
    foreign.compressed_tensors(tmp_path, "NVFP4")
    arguments = ("convert", tmp_path, tmp_path / "out", "--to", "compressed-tensors")
    assert "_proj.weight' cannot go to compressed-tensors unchanged: vLLM joins" in failure(*arguments)
    assert not (tmp_path / "out").exists()
    assert "rounded again, to nvfp4" in run(*arguments, "--requantize", "nvfp4")
    source, result = bt.load(tmp_path), bt.load(tmp_path / "out")
    assert len({float(result[f"model.layers.0.self_attn.{each}_proj.weight"].outer_divisor) for each in "qkv"}) == 1
    assert_same_bits(*(each["model.layers.0.self_attn.o_proj.weight"] for each in (result, source)))


def test_ragged_tiles_with_their_scales_in_another_file(tmp_path):
    save_file({"a.weight": torch.ones(576, 256).to(torch.float8_e4m3fn)}, tmp_path / "one.safetensors")
    save_file({"a.weight_scale_inv": torch.arange(1.0, 11).view(5, 2)}, tmp_path / "two.safetensors")
    places = {"a.weight": "one.safetensors", "a.weight_scale_inv": "two.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    foreign.edit_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    (weight,) = bt.load(tmp_path).values()
    assert [float(weight[place]) for place in ((127, 0), (511, 0), (512, 0), (575, 255))] == [1, 7, 9, 10]


@pytest.mark.parametrize("scale_dtype", [torch.bfloat16, torch.float8_e8m0fnu])
def test_other_scale_types_of_block_fp8_in_a_bare_file(scale_dtype, tmp_path):
    codes, scale = torch.randn(200, 130).to(torch.float8_e4m3fn), torch.tensor([[1.0, 2], [0.25, 8]])
    save_file({"a.weight": codes, "a.weight_scale_inv": scale.to(scale_dtype)}, tmp_path / "a.safetensors")
    expected = codes.float() * scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:200, :130]
    assert_same_bits(bt.load(tmp_path / "a.safetensors")["a.weight"], expected)
