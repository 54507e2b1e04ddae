"""Every kind of model goes through each target, and transformers alone opens the result."""

import json
import re

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import blocktensor as bt

from ..helpers import assert_same_bits, failure, run
from . import zoo
from .twins import quantized_names

pytestmark = pytest.mark.filterwarnings("ignore")

CT = "compressed-tensors"
TARGETS = {CT: "q4_0", "fp8": "fp8_block", "dense": "q8_0"}
MODELS = [name for name in zoo.MODELS if name != "gpt2"]
DEQUANTIZED = ["falcon", "t5"]  # their initialization reads the `weight` that a packed layer lacks
EXPERT_FORMATS = ["q4_0", "q8_0", "int8", "mxfp4", "fp8"]
MISREAD_EXPERT_FORMATS = ["nvfp4", "mxfp8", "fp8_block", "int4"]
TABLE = [
    ("transformers", f"our `{'`, `'.join(TARGETS)}` files: {', '.join(zoo.KINDS)}", "works"),
    ("transformers", f"{', '.join(DEQUANTIZED)} in packed `{CT}` and falcon in `fp8`, with `dequantize=True`", "works"),
    ("transformers", f"experts in `{CT}`: {', '.join(EXPERT_FORMATS)}", "works"),
    (
        "transformers",
        f"experts in `{CT}`: {', '.join(MISREAD_EXPERT_FORMATS)}",
        "written for vLLM, with a note: transformers fails on them, and silently misreads nvfp4",
    ),
    ("transformers", f"GPT-2 in `{CT}` or `fp8`", "refused: they hold no `Conv1D` weights"),
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("zoo")
    return lambda name: root / name if (root / name).exists() else zoo.save(name, root / name, torch.bfloat16)


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def opened(kind, folder, **options):
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return model


def error_of(model, ours):
    expected = zoo.logits(ours).float()
    return (zoo.logits(model) - expected).norm() / expected.norm()


def fp8_on_a_gpu(model, folder):
    """The parameters that transformers would keep in FP8. On a CPU it dequantizes, and never reads the list."""
    quantizer = FineGrainedFP8HfQuantizer(tf.FineGrainedFP8Config.from_dict(settings_of(folder)), pre_quantized=True)
    with torch.device("meta"):
        empty = type(model)(model.config)
    quantizer._process_model_before_weight_loading(empty)
    return {name for name, each in empty.named_parameters(remove_duplicate=False) if each.dtype == torch.float8_e4m3fn}


@pytest.mark.covering(name=["llava", "bert", "qwen3_moe_ragged"])
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", MODELS)
def test_the_zoo(name, target, saved, tmp_path):
    """`convert` starts from a model in which everything is quantized, so it meets more cases than `quantize --to`."""
    source, out, fmt = saved(name), tmp_path / "out", TARGETS[target]
    if target == "fp8" or (target == CT and name in ("granitemoe", "gpt_oss")):
        notes = run("quantize", source, out, "--format", fmt, "--to", target)
    else:
        run("quantize", source, tmp_path / "ours", "--format", fmt)
        notes = run("convert", tmp_path / "ours", out, "--to", target)
    is_dequantized = target == CT and name in DEQUANTIZED
    is_unswapped = (name, target) == ("falcon", "fp8")  # its linear layers are of a subclass
    assert ("dequantize=True" in notes) == (is_dequantized or is_unswapped)
    options = {"quantization_config": tf.CompressedTensorsConfig(dequantize=True)} if is_dequantized else {}
    ours = bt.load_model(out)
    assert bool(quantized_names(ours)) == (target != "dense")
    assert error_of(opened(zoo.model_class(name), out, **options), ours) < 0.03  # bfloat16 alone gives up to 0.02
    if target == "fp8":
        assert fp8_on_a_gpu(ours, out) == (set() if is_unswapped else quantized_names(ours))


@pytest.mark.slow
@pytest.mark.parametrize("target", [CT, "fp8"])
def test_conv1d_is_refused(target, saved, tmp_path):
    assert "Conv1D" in failure("quantize", saved("gpt2"), tmp_path, "--format", TARGETS[target], "--to", target)


@pytest.mark.slow
def test_the_bare_model_of_a_classifier(saved, tmp_path):
    run("quantize", saved("bert_classifier"), tmp_path, "--format", "q4_0", "--to", CT, "--skip", "1.output.dense")
    bare, report = tf.AutoModel.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"]
    actual, expected = (each(torch.tensor(zoo.IDS)).pooler_output for each in (bare, bt.load_model(tmp_path).bert))
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0)


@pytest.mark.covering(fmt=["fp8"])
@pytest.mark.parametrize("fmt", EXPERT_FORMATS + MISREAD_EXPERT_FORMATS)
def test_a_note_tells_exactly_when_transformers_misreads_experts(fmt, saved, tmp_path):
    notes = run("quantize", saved("mixtral"), tmp_path, "--format", fmt, "--to", CT)
    (group,) = settings_of(tmp_path)["config_groups"].values()
    inputs = group["input_activations"]
    expected = {"fp8": (True, "token"), "fp8_block": (True, "group")}.get(fmt)
    assert (inputs and (inputs["dynamic"], inputs["strategy"])) == expected
    try:  # with FP8 inputs the error is 0.06
        works = error_of(tf.AutoModelForCausalLM.from_pretrained(tmp_path), bt.load_model(tmp_path)) < 0.1
    except RuntimeError:
        works = False
    assert works == (fmt in EXPERT_FORMATS) == ("use vLLM or bt.load_model" not in notes)


@pytest.mark.slow
def test_several_formats_under_other_module_names(saved, tmp_path):
    """Mixtral's files and LLaVA's have other names than their modules, and the first group must be the experts'."""
    for name, other in (("mixtral", "experts"), ("llava", "language_model.model.layers.1")):
        source = bt.load(saved(name))
        tensors = {
            key: bt.quantize(each, "q4_0" if other in key else "q8_0") if each.ndim == 2 else each
            for key, each in source.items()
        }
        bt.save(tensors, tmp_path / name, CT, config=source.config)
        assert len(settings_of(tmp_path / name)["config_groups"]) == 2
        assert error_of(opened(zoo.model_class(name), tmp_path / name), bt.load_model(tmp_path / name)) < 0.03


def save_stacked(folder):
    """Qwen3.5-MoE is published with stacked experts, and its loaders also take a matrix for each."""
    torch.manual_seed(0)
    model = tf.Qwen3_5MoeForCausalLM(tf.Qwen3_5MoeTextConfig(**zoo.HEADS | zoo.DELTA_NET | zoo.SHARED))
    model.bfloat16().save_pretrained(folder, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in bt.load(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("target", [CT, "fp8"])
def test_stacked_experts_are_cut_if_the_loader_stacks_them_again(target, tmp_path):
    source, fmt = save_stacked(tmp_path / "in"), TARGETS[target]
    run("quantize", source, tmp_path / "direct", "--format", fmt, "--to", target)
    run("quantize", source, tmp_path / "ours", "--format", fmt)
    run("convert", tmp_path / "ours", tmp_path / "converted", "--to", target)
    stack = bt.load(tmp_path / "ours")["model.layers.1.mlp.experts.gate_up_proj"]
    assert_same_bits(bt.load(tmp_path / "converted")["model.layers.1.mlp.experts.1.up_proj.weight"], stack[1, 128:])
    for folder in (tmp_path / "direct", tmp_path / "converted"):
        ours = bt.load_model(folder)
        found = ours.model.layers[1].mlp.experts.gate_up_proj
        assert isinstance(found, bt.BlockTensor)
        assert (found.float() - stack.float()).norm() < 0.1 * stack.float().norm()
        assert error_of(opened(tf.Qwen3_5MoeForCausalLM, folder), ours) < 0.03


def save_llama4(folder):
    torch.manual_seed(0)
    config = tf.Llama4TextConfig(**zoo.HEADS | zoo.LOCAL, intermediate_size_mlp=256)
    tf.Llama4ForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(("fmt", "flags"), [("q8_0", []), ("nvfp4", []), ("q8_0", ["--skip", "experts"])])
def test_llama4_has_a_matrix_for_each_expert_only_in_compressed_tensors(fmt, flags, tmp_path):
    source = save_llama4(tmp_path / "in")
    run("quantize", source, out := tmp_path / "out", "--format", fmt, "--to", CT, *flags)
    ours, name = bt.load_model(out), "model.layers.1.feed_forward.experts.gate_up_proj"
    assert (name in quantized_names(ours)) == (not flags)
    original = bt.load(source)[name].float()
    assert (ours.get_parameter(name).float() - original).norm() < 0.1 * original.norm()
    run("convert", out, tmp_path / "dense", "--to", "dense")
    for folder in (out, tmp_path / "dense"):
        assert error_of(opened(tf.Llama4ForCausalLM, folder), ours) < 0.03


def expert_names():
    return [f"mlp.experts.{expert}.{each}_proj.weight" for expert in (0, 1) for each in ("gate", "up", "down")]


def test_a_layers_experts_have_one_format(tmp_path):
    tensors = {name: bt.quantize(torch.randn(32, 32), "q4_0") for name in expert_names()}
    tensors["mlp.experts.1.down_proj.weight"] = bt.quantize(torch.randn(32, 32), "q8_0")
    with pytest.raises(ValueError, match="vLLM joins a layer's experts, but they differ in format;"):
        bt.save(tensors, tmp_path, CT)
    bt.save(tensors, tmp_path, CT, requantize="mxfp4")
    assert {each.format.name for each in bt.load(tmp_path).values()} == {"mxfp4"}


def test_stacked_experts_are_ignored_under_each_experts_name(tmp_path):
    tensors = {"a.weight": bt.quantize(torch.randn(32, 32), "q4_0"), "mlp.experts.down_proj": torch.ones(9, 4, 4)}
    bt.save(tensors | {"mixer.A_log": torch.ones(4, 4)}, tmp_path, CT)
    ignore = settings_of(tmp_path)["ignore"]
    assert {"mlp.experts", "mlp.experts.0.gate_proj", "mlp.experts.0.w2"} <= set(ignore)
    assert any(re.match(each.removeprefix("re:"), "mlp.experts.8.up_proj") for each in ignore if "re:" in each)
    assert "mixer" not in ignore


@pytest.mark.parametrize("group", ["query key value", "in_proj_qkv in_proj_z", "in_proj_b in_proj_a", "wq_a wkv"])
def test_fused_layers_share_an_outer_scale(group, tmp_path):
    tensors = {f"0.{each}.weight": torch.full((16, 16), 1.0 + i) for i, each in enumerate(group.split())}
    bt.save(tensors, tmp_path / "in.safetensors", "dense")
    run("quantize", tmp_path / "in.safetensors", tmp_path / "out", "--format", "nvfp4", "--to", CT)
    assert {float(each.outer_divisor) for each in bt.load(tmp_path / "out").values()} == {2688 / len(tensors)}


@pytest.mark.parametrize(
    ("shape", "zero_point", "strategy"),
    [((), 0, "tensor"), ((4, 1, 1), 0, "attn_head"), ((128,), 0, None), ((1,), 3, None)],
)
def test_kv_scales(shape, zero_point, strategy, tmp_path):
    scales = {f"attn.{each}_scale": torch.rand(shape) for each in "kv"}
    tensors = scales | {"attn.k_zero_point": torch.full(shape, zero_point, dtype=torch.int8)}
    tensors["a.weight"] = bt.quantize(torch.randn(128, 128), "fp8_block")
    for target, is_kept in ((CT, strategy is not None), ("fp8", strategy == "tensor")):
        with pytest.warns(UserWarning, match="left out"):
            bt.save(tensors, tmp_path / target, target)
        assert set(bt.load(tmp_path / target)) == {"a.weight", *(scales if is_kept else ())}
    assert (settings_of(tmp_path / CT)["kv_cache_scheme"] or {}).get("strategy") == strategy
    if strategy == "attn_head":
        assert_same_bits(bt.load(tmp_path / CT)["attn.k_scale"], scales["attn.k_scale"])


@pytest.mark.slow
@pytest.mark.parametrize("fmt", ["fp8", None])
def test_kv_scales_per_head_in_transformers(fmt, saved, tmp_path):
    source = bt.load(saved("llama"))
    tensors = {name: bt.quantize(each, fmt) if fmt and "_proj" in name else each for name, each in source.items()}
    scales = {f"model.layers.{n}.self_attn.{x}_scale": (1 + torch.rand(4, 1, 1)) / 64 for n in (0, 1) for x in "kv"}
    bt.save(tensors | scales, tmp_path, CT, config=source.config)
    model = opened(tf.LlamaForCausalLM, tmp_path)
    assert all(torch.equal(model.get_parameter(name), each.bfloat16()) for name, each in scales.items())
    assert error_of(model, bt.load_model(tmp_path)) < 0.1


def write_fp8(folder, tensors, config=None, **settings):
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": "fp8"} | settings
    (folder / "config.json").write_text(json.dumps((config or {}) | {"quantization_config": settings}))
    return folder


@pytest.mark.parametrize("lacking", [None, "mlp.experts.1.up_proj.activation_scale"])
def test_static_fp8_as_transformers_saves_it(lacking, tmp_path):
    """An expert that calibration never reached has no input scale, so all of that layer's become dynamic."""
    tensors = {}
    for name in ["a.weight", *expert_names()]:
        tensors |= {name: torch.randn(16, 16).to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.rand(())}
        tensors[name.replace("weight", "activation_scale")] = torch.rand(())
    tensors.pop(lacking, None)
    source = write_fp8(tmp_path / "in", tensors, activation_scheme="static", weight_block_size=None)
    for target in TARGETS:
        run("convert", source, tmp_path / target, "--to", target)
        assert not [name for name in load_file(tmp_path / target / "model.safetensors") if "activation" in name]
    written = bt.load(tmp_path / CT)
    assert written["a.input_scale"] == tensors["a.activation_scale"]
    assert sum("input_scale" in name for name in written) == (1 if lacking else 7)
    for name in expert_names():
        assert_same_bits(written[name], tensors[name].float() * tensors[f"{name}_scale_inv"])
    experts = settings_of(tmp_path / CT)["config_groups"]["group_0"]
    found = experts["weights"]["strategy"], experts["input_activations"]["strategy"]
    assert found == (("channel", "token") if lacking else ("tensor", "tensor"))


def test_the_scales_and_fp4_experts_of_deepseek_v4(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    def exponents(*shape):
        return torch.randint(120, 130, shape, dtype=torch.uint8).view(torch.float8_e8m0fnu)

    tensors = {"wq_a.weight": torch.randn(256, 128).to(torch.float8_e4m3fn), "wq_a.scale": exponents(2, 1)}
    tensors |= {"w1.weight": torch.randint(-128, 128, (8, 32), dtype=torch.int8), "w1.scale": exponents(8, 2)}
    tensors |= {"norm.weight": torch.ones(4), "norm.scale": torch.ones(4)}
    loaded = bt.load(write_fp8(tmp_path / "in", tensors, scale_fmt="ue8m0", weight_block_size=[128, 128]))
    assert set(loaded) == {"wq_a.weight", "w1.weight", "norm.weight", "norm.scale"}
    for module in ("wq_a", "w1"):
        parts = tensors[f"{module}.weight"], tensors[f"{module}.scale"]
        assert_same_bits(loaded[f"{module}.weight"], Fp8Dequantize(None)._dequantize_one(*parts, torch.float32))
