"""GPTQ and AWQ checkpoints, and those of auto-round, open to the values that they hold."""

import json
import warnings

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import blocktensor as bt

from ..helpers import assert_same_bits, assert_same_tensors, failure, run
from ..tiny_models import logits
from . import foreign, packers
from .packers import Layer
from .test_bad_files import assert_refused
from .test_conventions import dense_twin
from .test_defaults import assert_loads_alike_under_any_default

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": False}


def loaded(folder, tensors, settings):
    packers.write(folder, {"a": tensors}, settings)
    (weight,) = bt.load(folder).values()
    assert isinstance(weight, bt.BlockTensor)
    return weight


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("sym", [True, False])
@pytest.mark.parametrize(("group_size", "desc_act"), [(32, False), (64, True), (-1, False)])
@pytest.mark.covering
def test_gptq(bits, version, sym, group_size, desc_act, tmp_path):
    layer = Layer((96, 160), bits, group_size, sym, desc_act)  # a partial last group of 64
    settings = {"bits": bits, "group_size": group_size, "sym": sym, "format": "gptq" if version == 1 else "gptq_v2"}
    weight = loaded(tmp_path, layer.gptq(version), GPTQ | settings)
    assert_same_bits(weight, layer.values)
    assert (weight.format.bits, weight.zero_point is None) == (bits, sym)
    assert weight.nbytes < 1.1 * sum(each.nbytes for each in layer.gptq().values())
    (facts,) = json.loads(run("inspect", tmp_path, "--json"))["tensors"]
    block = [1, 160 if group_size == -1 else group_size]
    assert (facts["bytes"], facts["block_size"], facts["act_order"]) == (weight.nbytes, block, desc_act)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int64])
def test_other_words_and_sizes_that_do_not_fill_them(dtype, tmp_path):
    layer = Layer((5, 37), sym=False, desc_act=True)
    assert_same_bits(loaded(tmp_path, layer.gptq(dtype=dtype), GPTQ | {"sym": False}), layer.values)


def test_words_as_the_libraries_document_them(tmp_path):
    def column(*values):
        return torch.tensor(values, dtype=torch.uint32).view(torch.int32)[:, None]

    tensors = {"qweight": column(0x76543210).expand(1, 8), "qzeros": column(0x77777777), "scales": torch.ones(1, 8)}
    assert loaded(tmp_path, tensors, GPTQ).tolist() == [list(range(-8, 0))] * 8
    tensors |= {"qweight": column(0x75316420), "qzeros": column(0)}
    assert loaded(tmp_path, tensors, AWQ).tolist() == [[output] for output in range(8)]


@pytest.mark.parametrize(("sym", "group_size"), [(False, 32), (False, -1), (True, 64)])
def test_awq(sym, group_size, tmp_path):
    layer = Layer((24, 160), 4, group_size, sym)
    weight = loaded(tmp_path, layer.awq(), AWQ | {"group_size": group_size, "zero_point": not sym})
    assert_same_bits(weight, layer.values)
    assert weight.format.name == ("int4_sym" if sym else "int4")


def test_zero_points_count_even_if_the_config_says_symmetric(tmp_path):
    layer = Layer((32, 64), sym=False)
    assert_same_bits(loaded(tmp_path, layer.gptq(), GPTQ), layer.values)
    layer.zeros[:, 0] = 8
    with pytest.raises(ValueError, match='is not all 8, but the config says so; set "sym" to false'):
        loaded(tmp_path, layer.gptq(), GPTQ)


@pytest.mark.parametrize("has_g_idx", [True, False])
@pytest.mark.parametrize("key", ["dynamic", "extra_config"])
def test_overrides_are_found_without_running_their_patterns(key, has_g_idx, tmp_path):
    schemes = {"a": {}, "b": {"bits": 8}, "c": {"bits": 2, "group_size": 64}, "d": {"sym": False}}
    layers = {name: Layer((32, 128), **scheme) for name, scheme in schemes.items()}
    overrides = {f"+:(x+)+y|{name}": scheme for name, scheme in schemes.items()} | {"-:e": {}, "f": {"bits": 16}}
    modules = {name: layer.gptq() for name, layer in layers.items()}
    for tensors in () if has_g_idx else modules.values():
        del tensors["g_idx"]
    packers.write(tmp_path, modules, GPTQ | {key: overrides})
    tensors = bt.load(tmp_path)
    assert [each.format.name for each in tensors.values()] == ["int4_sym", "int8", "int2_sym", "int4"]
    for name, layer in layers.items():
        assert_same_bits(tensors[f"{name}.weight"], layer.values)


def test_overrides_that_the_shapes_cannot_tell_apart(tmp_path):
    layer = Layer((32, 64), group_size=48)
    tensors = {name: each for name, each in layer.gptq().items() if name != "g_idx"}
    with pytest.raises(ValueError, match=r"several of its overrides fit 'a\.qweight'"):
        loaded(tmp_path, tensors, GPTQ | {"dynamic": {"+:.*": {"group_size": 48}}})
    assert_same_bits(loaded(tmp_path, tensors, GPTQ | {"dynamic": {"+:a": {"group_size": 48}}}), layer.values)


@pytest.mark.parametrize(
    ("name", "values", "pack"),
    [
        ("quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False, "sym": False}, Layer.gptq),
        ("quantize_config.json", GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"}, lambda each: each.gptq(2)),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}, Layer.awq),
    ],
)
def test_settings_in_a_file_of_their_own(name, values, pack, tmp_path):
    layer = Layer((32, 64), sym=False)
    (tmp_path / name).write_text(json.dumps(values))
    assert_same_bits(loaded(tmp_path, pack(layer), None), layer.values)


@pytest.mark.parametrize(
    ("packing", "bits", "pack"),
    [
        ("auto_round:auto_gptq", 4, Layer.gptq),
        ("auto_round", 4, lambda each: each.gptq(2)),
        ("auto_round:gptqmodel", 3, lambda each: each.gptq(2)),
        ("auto_round:auto_awq", 4, Layer.awq),
    ],
)
def test_auto_round(packing, bits, pack, tmp_path):
    layer = Layer((32, 64), bits, sym=False)
    assert_same_bits(loaded(tmp_path, pack(layer), ROUND | {"packing_format": packing, "bits": bits}), layer.values)


def test_an_embedding_of_gptqmodel(tmp_path):
    layer = Layer((32, 100))
    packers.write(tmp_path, {"model.embed_tokens": layer.gptq()}, GPTQ)
    assert_same_bits(bt.load(tmp_path)["model.embed_tokens.weight"], layer.values.T)


@pytest.mark.parametrize("g_idx", ["act-order", "sorted", "placeholder"])
def test_g_idx_of_compressed_tensors(g_idx, tmp_path):
    layer = Layer((16, 96), sym=False, desc_act=g_idx == "act-order")
    tensors = {
        "weight_packed": packers.words(layer.codes, 4),
        "weight_zero_point": packers.words(layer.zeros.T, 4).T,
        "weight_scale": layer.scales,
        "weight_shape": torch.tensor([16, 96]),
        "weight_g_idx": torch.full([96], -1).int() if g_idx == "placeholder" else layer.g_idx.int(),
    }
    weights = {"num_bits": 4, "group_size": 32, "symmetric": False, "actorder": "group"}
    settings = {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": weights}}}
    weight = loaded(tmp_path, tensors, settings)
    assert_same_bits(weight, layer.values)
    assert weight.nbytes < 1.1 * sum(each.nbytes for each in tensors.values())


MODELS = {
    "gptq": {},
    "act-order": {"desc_act": True, "sym": False},
    "awq": {"method": "awq", "sym": False},
    "2 bits": {"bits": 2},
    "3 bits": {"bits": 3, "sym": False},
    "8 bits per row": {"bits": 8, "group_size": -1},
    "conv1d": {"kind": "gpt2"},
    "conv1d in act-order": {"kind": "gpt2", "desc_act": True},
    "experts in act-order": {"kind": "wide_moe", "desc_act": True},
}


@pytest.mark.parametrize("case", MODELS)
@pytest.mark.covering(case=["awq", "conv1d in act-order", "experts in act-order"])
def test_a_model(case, tmp_path):
    expected = packers.model(tmp_path, **MODELS[case])
    tensors, model = bt.load(tmp_path), bt.load_model(tmp_path)
    weights = [each for each in model.parameters() if isinstance(each, bt.BlockTensor)]
    assert sum(each.numel() for each in weights) == sum(each.numel() for each in expected.values())
    assert sum(each.nbytes for each in weights) <= sum(tensors[name].nbytes for name in expected)
    twin = dense_twin(tmp_path, dict(tensors) | expected)
    torch.testing.assert_close(logits(model), logits(twin), rtol=1e-3, atol=1e-3)
    assert "tokens after" in run("generate", tmp_path, "--max-new-tokens", "2")

    run("convert", tmp_path, tmp_path / "ours")
    model.save_pretrained(tmp_path / "saved")
    for name in ("ours", "saved"):
        again = bt.load(tmp_path / name)
        assert_same_tensors(again, tensors)
        assert all(again[key].nbytes == tensors[key].nbytes for key in expected)
    assert_same_bits(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "saved")), logits(model))


@pytest.mark.parametrize("pack", [Layer.gptq, Layer.awq])
def test_under_any_default(pack, tmp_path):
    layer = Layer((8, 64), sym=False, desc_act=pack is Layer.gptq)
    packers.write(tmp_path, {"a": pack(layer)}, GPTQ if pack is Layer.gptq else AWQ)
    assert_loads_alike_under_any_default(tmp_path)


def test_the_zero_biases_of_autogptq_cause_no_warning(tmp_path):
    packers.model(tmp_path)
    module = "model.layers.0.mlp.down_proj"
    packers.write(tmp_path, {module: {"bias": torch.zeros(128)}}, None, load_file(tmp_path / "model.safetensors"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert bt.load_model(tmp_path).get_submodule(module).bias is None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", ["gptq", "awq", "2 bits", "3 bits", "8 bits per row"])
@pytest.mark.covering(case=["awq"])
def test_codes_go_to_compressed_tensors_unchanged(case, tmp_path):
    expected = packers.model(tmp_path, **MODELS[case])
    run("convert", tmp_path, tmp_path / "ct", "--to", "compressed-tensors")
    assert_same_tensors(foreign.read_compressed_tensors(tmp_path / "ct"), expected)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "ct", dtype=torch.float32)
    torch.testing.assert_close(logits(theirs), logits(bt.load_model(tmp_path)), rtol=1e-2, atol=1e-2)


@pytest.mark.filterwarnings("ignore:save")
def test_symmetric_gptq_goes_to_gguf_as_q4_0(tmp_path):
    layer = Layer((32, 256), group_size=128)
    bt.save({"a": loaded(tmp_path, layer.gptq(), GPTQ | {"group_size": 128})}, tmp_path / "a.gguf")
    weight = bt.load(tmp_path / "a.gguf")["a"]
    assert weight.format.name == "q4_0"
    assert_same_bits(weight, layer.values)


def test_act_order_goes_to_other_conventions_only_if_it_is_quantized_again(tmp_path):
    layer = Layer((32, 128), desc_act=True)
    loaded(tmp_path, layer.gptq(), GPTQ)
    arguments = ("convert", tmp_path, tmp_path / "ct", "--to", "compressed-tensors")
    assert "its groups are in act-order" in failure(*arguments)
    assert "rounded again" in run(*arguments, "--requantize", "int8")
    assert_same_bits(bt.load(tmp_path / "ct")["a.weight"], bt.quantize(layer.values, "int8", scale_rule="search"))
    run("convert", tmp_path, tmp_path / "dense", "--to", "dense")
    assert_same_bits(bt.load(tmp_path / "dense")["a.weight"], layer.values)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (GPTQ | {"checkpoint_format": "marlin"}, "repacked as 'marlin', which is not supported; use a checkpoint"),
        (GPTQ | {"is_marlin_format": True}, "repacked as 'marlin'"),
        (GPTQ | {"format": "gptq_p"}, "repacked as 'gptq_p'"),
        (GPTQ | {"bits": 6}, "GPTQ with 6 bits is not supported"),
        (GPTQ | {"bits": 1 << 70}, "are not supported"),
        (GPTQ | {"group_size": 0}, "groups of 0 are not supported"),
        (GPTQ | {"dynamic": {"a": 4}}, "'a' is 4, not an object"),
        (GPTQ | {"rotation": "hadamard"}, "rotated weights are not supported"),
        (GPTQ | {"adapter": {"name": "lora"}}, "it needs an adapter"),
        (AWQ | {"version": "gemv_fast"}, "packed as 'gemv_fast', which is not supported; use a checkpoint"),
        (AWQ | {"backend": "llm-awq"}, "packed as 'llm-awq'"),
        (AWQ | {"bits": 3}, "AWQ with 3 bits"),
        (ROUND | {"packing_format": "auto_round:llm_compressor"}, "export the model as"),
        (ROUND | {"act_bits": 8}, "quantized activations"),
        (ROUND | {"data_type": "mx_fp"}, "the data_type 'mx_fp'"),
    ],
)
def test_settings_that_are_refused(settings, cause, tmp_path):
    packers.write(tmp_path, {"a": Layer((32, 64)).gptq()}, settings)
    assert_refused(tmp_path, tmp_path / "config.json", cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"qzeros": None}, "needs 'a.qzeros', which is missing"),
        ({"qweight": None}, "belongs to no weight"),
        ({"qweight": torch.ones(7, 32).int()}, "fit no bits and group size that config.json gives"),
        ({"qweight": torch.ones(8, 32)}, "has type float32"),
        ({"scales": torch.ones(2)}, "a matrix with elements is needed"),
        ({"scales": torch.ones(3, 32)}, "has 2 groups, but the scales have 3"),
        ({"g_idx": torch.arange(64).int() % 2 * 9}, "does not put the columns into groups of one size"),
        ({"g_idx": torch.arange(64).int() // 40}, "fit no bits and group size"),
        ({"weight": torch.ones(32, 64)}, "stands beside 'a.weight'"),
        ({"act.scales": torch.ones(32)}, "divides the output of an activation"),
    ],
)
def test_tensors_that_are_refused(changes, cause, tmp_path):
    tensors = {name: each for name, each in (Layer((32, 64)).gptq() | changes).items() if each is not None}
    packers.write(tmp_path, {"a": tensors}, GPTQ)
    assert_refused(tmp_path, tmp_path / "model.safetensors", cause)


def _as_linear(layer):
    linear = torch.nn.Linear(*reversed(layer.codes.shape), bias=False)
    linear.weight.data = layer.values
    return linear


@pytest.mark.slow
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_the_packers_write_what_gptqmodel_does(bits):
    pytest.importorskip("gptqmodel", reason="needs GPTQModel, which is too heavy for the dev extra")
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    layer = Layer((64, 128), bits, sym=False, desc_act=True)
    theirs = TorchLinear(bits, 32, False, True, 128, 64, bias=False)
    theirs.pack_original(_as_linear(layer), layer.scales.float(), layer.zeros.float(), layer.g_idx.int())
    for version in (2, 1):
        for name, ours in layer.gptq(version).items():
            assert torch.equal(getattr(theirs, name), ours), (version, name)
        convert_gptq_v2_to_v1_format_module(theirs, QuantizeConfig(bits=bits))


@pytest.mark.slow
def test_the_packers_write_what_auto_round_does():
    pytest.importorskip("auto_round", reason="needs auto-round, which is too heavy for the dev extra")
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM

    layer = Layer((64, 128), sym=False)
    scales, zeros = layer.scales.T.float(), layer.zeros.T.float()
    theirs = WQLinear_GEMM.from_linear(_as_linear(layer), 4, 32, scales=scales, zeros=zeros, device="cpu")
    for name, ours in layer.awq().items():
        assert torch.equal(getattr(theirs, name), ours), name
