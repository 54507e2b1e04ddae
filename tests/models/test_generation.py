"""Rounded activations, joined projections, and `generate` on them."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from torch import nn

import blocktensor as bt
from blocktensor import _native
from blocktensor._kernels import cpu
from blocktensor._models.generate.preparing import prepare
from blocktensor._models.weights import parameter_bytes
from blocktensor._packed import Packed

from ..helpers import failure, run
from ..tiny_models import greedy, logits, save_overflowing_model, save_tiny_model, tiny_model


def record_inputs(monkeypatch):
    """The types of the activations that reach the kernels from now on."""
    inputs, matmul = set(), bt._kernels.matmul
    monkeypatch.setattr(cpu.Backend, "linear", lambda *args: None)
    monkeypatch.setattr(bt._kernels, "matmul", lambda x, *rest: (inputs.add(type(x)), matmul(x, *rest)))
    return inputs


def test_inputs_are_rounded_and_gradients_pass_through():
    model, x = nn.Sequential(nn.Linear(64, 40), nn.Linear(40, 8)), torch.randn(3, 64, requires_grad=True)
    bt.quantize_model(model, "q4_0", skip="1", activations="mxfp4")
    bt.quantize_model(model, "q4_0", skip="1", activations="q8_0")
    expected = model[1](F.linear(bt.quantize(x, "q8_0") + 0, model[0].weight + 0, model[0].bias))
    for each in (model, pickle.loads(pickle.dumps(model)), torch.compile(model, backend="aot_eager", fullgraph=True)):
        result = each(x)
        torch.testing.assert_close(result, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x, retain_graph=True) for y in (result, expected)))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_oss", "qwen3_moe"])
@pytest.mark.parametrize("experts", [{}, {"experts_implementation": "eager"}])
def test_every_product_of_a_model_gets_rounded_inputs(kind, experts, monkeypatch):
    model = tiny_model(kind, **experts)
    bt.quantize_model(model, "q4_0")
    expected = logits(model)
    bt.quantize_model(model, "q4_0", activations="q8_0")
    inputs = record_inputs(monkeypatch)
    assert 0 < (logits(model) - expected).norm() < 0.1 * expected.norm()
    assert inputs == {Packed}


@pytest.mark.parametrize(
    ("kind", "name"), [("llama", "nvfp4"), ("qwen2", "q4_0"), ("llama", "fp8_block"), ("gpt_oss", "int4")]
)
@pytest.mark.parametrize("activations", [None, "q8_0"])
def test_joined_projections_change_nothing_but_the_number_of_products(kind, name, activations):
    model = tiny_model(kind)
    bt.quantize_model(model, name, activations=activations)
    joined = copy.deepcopy(model)
    prepare(joined, None)
    torch.testing.assert_close(logits(joined), logits(model), rtol=1e-3, atol=1e-2 if activations else 1e-4)
    assert greedy(joined, 4) == greedy(model, 4)
    assert parameter_bytes(joined) <= 1.01 * parameter_bytes(model)
    attention, x = joined.model.layers[0].self_attn, torch.randn(2, 64)
    assert attention.q_proj.weight._holder is attention.v_proj.weight._holder
    for layer, values in (("q_proj", x), ("k_proj", 2 * x), ("k_proj", 2 * x)):
        expected = getattr(model.model.layers[0].self_attn, layer)(values)
        torch.testing.assert_close(getattr(attention, layer)(values), expected)


def test_generate_with_rounded_activations(tmp_path):
    save_tiny_model(tmp_path, "wide")
    arguments, texts = ("generate", tmp_path, "--max-new-tokens", 4, "--prompt", "hello"), set()
    for flags in ((), ("--activations", "q8_0")):
        _native._take_path_counts()
        texts.add(run(*arguments, *flags).partition("\n\nsize")[0])
        has_integers = bool({"gemv_integer", "gemm_integer"} & _native._take_path_counts().keys())
        assert has_integers == (bool(flags) and bt.backend_info().instruction_set != "portable")
    assert len(texts) == 1


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_command_names_an_overflow_of_float16(kind, tmp_path):
    arguments = ("generate", save_overflowing_model(tmp_path, kind), "--max-new-tokens", 2)
    assert "overflow float16; use --dtype bfloat16" in failure(*arguments)
    run(*arguments, "--dtype", "bfloat16")


@pytest.mark.slow
def test_ranks_name_an_overflow_of_float16(tmp_path):
    command = [sys.executable, "-m", "blocktensor_cli", "generate", save_overflowing_model(tmp_path), "--ranks", "2"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "overflow float16; use --dtype bfloat16" in result.stderr


@pytest.mark.slow
def test_a_compiled_step_of_generate_is_one_graph():
    bt.quantize_model(model := tiny_model("llama"), "q4_0")
    ids, mask = torch.tensor([[0, 0, 5, 17], [99, 3, 42, 7]]), torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]])
    options = {"attention_mask": mask, "max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(ids, **options).logits
    model.set_attn_implementation("blocktensor")
    compiling = tf.CompileConfig(fullgraph=True, backend="aot_eager", mode="default")
    compiling._compile_all_devices = True
    result = model.generate(ids, cache_implementation="static", compile_config=compiling, **options).logits
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)
