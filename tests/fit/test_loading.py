"""Every way to get a quantized model gives the same one, and transformers' methods work on it."""

import json

import pytest
import torch
import transformers as tf

import blocktensor as bt
from blocktensor._tensor.act_order import Sorted

from ..helpers import CUSTOM, assert_same_bits, assert_same_parts, assert_same_tensors, dense, relative_error, run
from . import zoo
from .twins import assert_same_logits, with_twin

TABLE = [
    ("transformers", "`from_pretrained`, `load_model`, quantizing on load and `quantize_model` agree", "works"),
    ("transformers", "`activations=` through `save_pretrained`", "works"),
    ("transformers", "`resize_token_embeddings`, `get_memory_footprint`, `half` and `dequantize`", "works"),
]
FAST = ("t5",)
NAMES = [pytest.param(name, marks=() if name in FAST else pytest.mark.slow) for name in zoo.MODELS]


def traits(model):
    parameters = dict(model.named_parameters())  # tied weights count once
    return {name: each.requires_grad for name, each in parameters.items()}, model.get_memory_footprint(), model.dtype


@pytest.mark.parametrize("name", NAMES)
def test_every_way_to_load(name, tmp_path):
    """The files are float32 and the model is float16, in which T5 and others keep some weights in float32."""
    kind, options = zoo.model_class(name), {"include": "*", "activations": "q8_0"}
    zoo.build(name).save_pretrained(source := tmp_path / "dense")
    expected = kind.from_pretrained(source, dtype=torch.float16)
    dtypes = {key: each.dtype for key, each in expected.state_dict().items()}
    summary = bt.quantize_model(expected, "q4_0", **options)
    assert {key: each.dtype for key, each in expected.state_dict().items()} == dtypes
    assert expected.get_memory_footprint(return_buffers=False) == summary.bytes_after
    expected.save_pretrained(saved := tmp_path / "quantized")
    on_load = {"dtype": torch.float16, "quantization_config": bt.BlockTensorConfig("q4_0", **options)}
    ways = {
        "on load": kind.from_pretrained(source, **on_load),
        "on load, with a map": kind.from_pretrained(source, **on_load, device_map="auto", max_memory={"cpu": "1GB"}),
        "from_pretrained": kind.from_pretrained(saved, dtype=torch.float16),
        "load_model": bt.load_model(saved, dtype=torch.float16),
    }
    logits = zoo.logits(expected)
    for way, model in ways.items():
        assert_same_tensors(model.state_dict(), expected.state_dict())
        assert traits(model) == traits(expected), way
        assert torch.equal(zoo.logits(model), logits), way


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, None])
@pytest.mark.slow
def test_the_default_dtype_is_the_files(dtype, tmp_path):
    """None stands for a config that names no dtype, where that of the scales must not be taken for the model's."""
    model = zoo.build("qwen2", dtype or torch.bfloat16)
    bt.quantize_model(model, "int4")
    bt.save(model.state_dict(), tmp_path, config=model.config.to_dict() | {"dtype": dtype and str(dtype)[6:]})
    for loaded in (tf.AutoModelForCausalLM.from_pretrained(tmp_path), bt.load_model(tmp_path)):
        assert_same_tensors(loaded.state_dict(), model.state_dict())


@pytest.mark.filterwarnings("ignore:save. dequantized")
@pytest.mark.slow
def test_activations_that_differ_by_layer(tmp_path):
    model = zoo.build("mixtral")
    bt.quantize_model(model.model.layers[0], "q4_0", activations=CUSTOM[2])
    bt.quantize_model(model.model.layers[1].mlp, "q4_0", activations="nvfp4")
    bt.quantize_model(model.lm_head, "q4_0")
    model.save_pretrained(tmp_path / "once")
    run("convert", tmp_path / "once", tmp_path / "twice", "--to", "blocktensor")
    assert torch.equal(zoo.logits(bt.load_model(tmp_path / "twice")), zoo.logits(model))
    headless = tf.AutoModel.from_pretrained(tmp_path / "twice")
    assert torch.equal(*(each(**zoo.inputs(model)).last_hidden_state for each in (headless, model.model)))
    with pytest.warns(UserWarning, match="`activations` setting is left out"):
        bt.save(bt.load(tmp_path / "once"), tmp_path / "dense", "dense")


@pytest.mark.parametrize("name", ["qwen2", "mixtral"])
@pytest.mark.slow
def test_casting_and_dequantizing_a_loaded_model(name, tmp_path):
    model, twin = with_twin(lambda: zoo.build(name), activations="mxfp4")
    model.save_pretrained(tmp_path)
    load = tf.AutoModelForCausalLM.from_pretrained
    assert_same_tensors(load(tmp_path).half().state_dict(), model.half().state_dict())
    assert load(tmp_path, dtype=torch.bfloat16).float().lm_head.weight.dtype == torch.float32
    plain = load(tmp_path).dequantize()
    assert traits(plain) == traits(twin)
    assert_same_logits(plain, twin)
    plain.save_pretrained(tmp_path / "dense")
    assert_same_tensors(load(tmp_path / "dense").state_dict(), twin.state_dict())


def test_saving_leaves_the_callers_config_alone(tmp_path):
    zoo.build("qwen2").save_pretrained(tmp_path)
    config = bt.BlockTensorConfig("q4_0", activations="q8_0")
    tf.AutoModel.from_pretrained(tmp_path, quantization_config=config).save_pretrained(tmp_path / "quantized")
    assert config.to_dict()["activations"] == "q8_0"


def test_the_stored_form_of_activations(tmp_path):
    model, _ = with_twin(lambda: zoo.build("qwen2"), activations="mxfp4")
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    fmt = {
        "name": "mxfp4",
        "element": "e2m1",
        "block_size": [32],
        "scale_dtype": "float8_e8m0fnu",
        "scale_rule": "floor",
    }
    assert config["quantization_config"]["activations"] == [{"format": fmt}]
    for damaged in (3, "fp3", [{"format": fmt | {"element": 4}}], [{"format": fmt, "modules": "all"}]):
        config["quantization_config"]["activations"] = damaged
        (tmp_path / "config.json").write_text(json.dumps(config))
        with pytest.raises(ValueError, match=r"from_pretrained: .*config\.json: "):
            tf.AutoModel.from_pretrained(tmp_path)


@pytest.mark.parametrize("size", [259, 250])
@pytest.mark.parametrize("fmt", ["q4_0", "nvfp4", "fp8_block", "q4_k"])
@pytest.mark.parametrize("name", ["llama", "qwen2", "bert", "bart"])
@pytest.mark.covering
def test_resizing_keeps_the_old_rows(name, fmt, size, tmp_path):
    model, twin = with_twin(lambda: zoo.build(name), fmt)

    def ends(each):
        return each.get_input_embeddings().weight, each.get_output_embeddings().weight

    before, kept = [each.detach().clone() for each in ends(model)], min(size, 256)
    for each in (model, twin):
        torch.manual_seed(0)
        each.resize_token_embeddings(size, mean_resizing=name != "llama")
    for old, new, exact in zip(before, ends(model), ends(twin), strict=True):
        assert_same_bits(new[:kept], old[:kept])
        assert (len(new), new.format, new.requires_grad) == (size, old.format, False)
        assert new.nbytes < 1.1 * old.nbytes
        assert (dense(new)[kept:] - exact[kept:]).norm() <= 0.15 * exact[kept:].norm()
        if fmt != "fp8_block":
            assert_same_parts(new[:kept].clone(), old[:kept].clone())
    assert (ends(model)[0] is ends(model)[1]) == (ends(twin)[0] is ends(twin)[1])
    torch.testing.assert_close(zoo.logits(model)[..., :kept], zoo.logits(twin)[..., :kept], rtol=1e-3, atol=1e-3)
    model.save_pretrained(tmp_path)
    assert_same_logits(zoo.model_class(name).from_pretrained(tmp_path), model)


def test_resizing_an_act_order_head():
    model = zoo.build("llama")
    old = Sorted(bt.quantize(model.lm_head.weight.detach(), "q4_0"), torch.randperm(128).int()).tensor()
    model.lm_head.weight = torch.nn.Parameter(old, requires_grad=False)
    model.resize_token_embeddings(260)
    assert_same_bits(model.lm_head.weight[:256], old)
    assert model.lm_head.weight.nbytes < 1.1 * old.nbytes
    assert relative_error(dense(model.lm_head.weight[259]), dense(old).mean(0)) < 0.15


def test_a_resized_head_still_quantizes_its_inputs():
    model, _ = with_twin(lambda: zoo.build("llama"), activations="mxfp4")
    expected = zoo.logits(model)
    model.resize_token_embeddings(pad_to_multiple_of=96)
    torch.testing.assert_close(zoo.logits(model)[..., :256], expected)
