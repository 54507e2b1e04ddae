"""What we write for other programs is read by their libraries."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import blocktensor as bt

from ..helpers import assert_same_bits, assert_same_parts, assert_same_tensors, failure, rebuilt, run, varied
from ..tiny_models import logits, save_tiny_model
from . import foreign

CT = "compressed-tensors"
CT_FORMATS = ["nvfp4", "mxfp4", "mxfp8", "fp8", "fp8_block", "int4", "int4_sym", "int8", "uint8", "q4_0", "q8_0"]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("wide"), "wide", dtype=torch.bfloat16)


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CT_FORMATS)
def test_quantize_to_compressed_tensors(name, wide, tmp_path):
    notes = run("quantize", wide, tmp_path, "--format", name, "--to", CT)
    assert "inverted" not in notes
    assert "round" not in notes
    ours, theirs, dense = bt.load(tmp_path), foreign.read_compressed_tensors(tmp_path), bt.load(wide)
    assert len(theirs) == 14
    for key, values in theirs.items():
        assert_same_bits(ours[key].dequantize(torch.float32), values)
        plain = bt.quantize(dense[key], name).float()
        assert (values - dense[key]).norm() < 1.25 * (plain - dense[key]).norm()
    settings = settings_of(tmp_path)
    assert set(settings["ignore"]) == {"lm_head", "model.embed_tokens"}
    assert [group["input_activations"] for group in settings["config_groups"].values()] == [None]
    if name == "nvfp4":
        for group in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]):
            keys = [f"model.layers.1.{each}_proj.weight" for each in group]
            largest = max(dense[key].abs().max().float() for key in keys)
            assert {float(ours[key].outer_divisor) for key in keys} == {float(torch.tensor(2688.0) / largest)}
    # Through transformers and compressed-tensors alone.
    actual, expected = logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(bt.load_model(tmp_path))
    assert (actual - expected).norm() < 0.08 * expected.norm()


def test_ragged_groups_routers_and_what_is_joined_to_a_dense_weight_stay_dense(tmp_path):
    folder = save_tiny_model(tmp_path / "in", "qwen3_moe")
    notes = run(
        "quantize",
        folder,
        tmp_path / "out",
        "--format",
        "int4_sym",
        "--block-size",
        "64",
        "--to",
        CT,
        "--skip",
        "0.self_attn.k_proj",
    )
    assert "no partial groups: model.layers.0.mlp.experts.0.down_proj.weight and 7 more" in notes
    tensors, ignored = bt.load(tmp_path / "out"), settings_of(tmp_path / "out")["ignore"]
    for name, tensor in tensors.items():
        if tensor.ndim == 2:
            is_dense = any(part in name for part in ("experts", "embed", "lm_head", "mlp.gate.", "0.self_attn"))
            is_dense &= "o_proj" not in name
            assert isinstance(tensor, bt.BlockTensor) != is_dense == (name.removesuffix(".weight") in ignored), name


def test_several_formats_and_grids_in_one_checkpoint(tmp_path):
    x = varied(256, 256)
    tensors = {
        "a.weight": bt.quantize(x, "mxfp4", block_size=(32, 32)),
        "b.weight": bt.quantize(x.t(), "mxfp8", block_size=(32, 1)).t(),
        "c.weight": bt.quantize(x, "fp8", block_size=(-1, -1)),
        "d.weight": bt.quantize(x[:12], "int4", block_size=32),
        "e.weight": bt.quantize(x[:, :37], "int8"),
        "f.weight": bt.quantize(x, "int4_sym")[3:, 128:],
        "g.weight": bt.quantize(x[:200], "fp8_block"),
    }
    bt.save(tensors, tmp_path, CT)
    assert settings_of(tmp_path)["format"] == "mixed-precision"
    ours, theirs = bt.load(tmp_path), foreign.read_compressed_tensors(tmp_path)
    for name, tensor in tensors.items():
        assert_same_bits(ours[name], tensor)
        assert_same_bits(theirs[name], tensor)
        assert torch.equal(ours[name].codes, tensor.codes)


def test_convert_dequantizes_the_embedding_and_says_so(wide, tmp_path):
    run("quantize", wide, tmp_path / "ours", "--format", "mxfp4")
    notes = run("convert", tmp_path / "ours", tmp_path / "ct", "--to", CT)
    assert "dequantized to bfloat16, as compressed-tensors quantizes no embeddings" in notes
    source = bt.load(tmp_path / "ours")
    expected = {
        name: each.dequantize() if "layers" not in name and each.ndim == 2 else each for name, each in source.items()
    }
    assert_same_tensors(bt.load(tmp_path / "ct"), expected)


@pytest.mark.parametrize(
    ("convention", "make", "reason"),
    [
        (CT, lambda x: bt.quantize(x, "bfp8"), "it is bfp8 in blocks of 1 x 16"),
        (CT, lambda x: bt.quantize(x, "mxfp4")[:, 16:144], r"with phase \(0, 16\)"),
        (CT, lambda x: bt.quantize(x, "mxfp4", block_size=16), "blocks of 1 x 16"),
        (CT, lambda x: torch.cat([bt.quantize(x, "nvfp4"), bt.quantize(3 * x, "nvfp4")]), "several outer scales"),
        (CT, lambda x: bt.quantize(x.view(2, 128, 256), "mxfp4"), "it has 3 dims"),
        ("fp8", lambda x: bt.quantize(x, "fp8"), "only E4M3 in tiles of 128 x 128"),
        ("fp8", lambda x: bt.quantize(x, "fp8_block")[64:], r"with phase \(64, 0\)"),
        ("gguf", lambda x: bt.quantize(x, "mxfp8"), "it is mxfp8_e4m3"),
        ("gguf", lambda x: bt.quantize(x, "int4"), "it is int4"),
        ("gguf", lambda x: bt.quantize(x, "int8"), "do not fit in float16"),
        ("gguf", lambda x: bt.quantize(x, "q8_0")[:, 8:40], "with phase"),
        ("gguf", lambda x: torch.cat([bt.quantize(x, "nvfp4"), bt.quantize(3 * x, "nvfp4")]), "several outer scales"),
    ],
)
@pytest.mark.filterwarnings("ignore:save")
def test_what_would_round_is_refused_unless_it_is_asked_for(convention, make, reason, tmp_path):
    q = make(varied(256, 256))
    with pytest.raises(
        ValueError, match=f"^save: 'w.weight' cannot go to {convention} unchanged: .*{reason}.*requantize"
    ):
        bt.save({"w.weight": q}, tmp_path / "out", convention)
    assert not list(tmp_path.iterdir())
    name, rule = ("fp8_block", None) if convention == "fp8" else ("mxfp4", "search")
    with pytest.warns(UserWarning, match="rounded again|dequantized"):
        bt.save({"w.weight": q}, tmp_path / "out", convention, requantize=name)
    result = bt.load(tmp_path / "out")["w.weight"]
    assert_same_bits(result, bt.quantize(q, name, scale_rule=rule) if isinstance(result, bt.BlockTensor) else q)
    assert isinstance(result, bt.BlockTensor) == (q.ndim == 2 and len(q) % 128 == 0)


def test_block_fp8(wide, tmp_path):
    run("quantize", wide, tmp_path, "--format", "fp8_block", "--to", "fp8", "--scale-rule", "published")
    ours, theirs, dense = bt.load(tmp_path), foreign.read_block_fp8(tmp_path), bt.load(wide)
    assert len(theirs) == 14
    for name, values in theirs.items():
        assert_same_parts(ours[name], bt.quantize(dense[name], "fp8_block"))
        assert_same_bits(ours[name].dequantize(torch.float32), values)
    actual, expected = logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(bt.load_model(tmp_path))
    assert (actual - expected).norm() < 0.08 * expected.norm()
    assert "choose another format" in failure("quantize", wide, tmp_path / "no", "--format", "mxfp4", "--to", "fp8")


def test_block_fp8_keeps_partial_tiles_and_widens_scales(tmp_path):
    q = bt.quantize(varied(576, 200), "fp8_block")
    tensors = {"a.weight": q, "b.weight": rebuilt(q, scale=q.scale.to(torch.float8_e8m0fnu))}
    tensors["c.weight"] = bt.quantize(varied(300, 128), "fp8", block_size=(-1, -1))
    with pytest.warns(UserWarning, match="transformers may misread these partial tiles"):
        bt.save(tensors, tmp_path, "fp8")
    for name, values in foreign.read_block_fp8(tmp_path).items():
        assert_same_bits(values, tensors[name])


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_dense(dtype, wide, tmp_path):
    run("quantize", wide, tmp_path / "ours", "--format", "nvfp4")
    run("convert", tmp_path / "ours", tmp_path / "dense", "--to", "dense", "--dtype", dtype)
    target = torch.bfloat16 if dtype == "auto" else torch.float32
    expected = {
        name: each.to(target).dequantize() if each.ndim == 2 else each.to(target)
        for name, each in bt.load(tmp_path / "ours").items()
    }
    assert_same_tensors(load_file(tmp_path / "dense/model.safetensors"), expected)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    assert (model.dtype, hasattr(model, "hf_quantizer")) == (target, False)
