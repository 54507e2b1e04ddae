"""Rounded activations, joined projections, and the loop of `generate`."""

import copy
import math
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from torch import nn

import blocktensor as bt
from blocktensor._kernels import cpu
from blocktensor._models.generate import engine, scope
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
    engine.prepare(joined, None)
    torch.testing.assert_close(logits(joined), logits(model), rtol=1e-3, atol=1e-2 if activations else 1e-4)
    assert greedy(joined, 4) == greedy(model, 4)
    assert parameter_bytes(joined) <= 1.01 * parameter_bytes(model)
    attention, x = joined.model.layers[0].self_attn, torch.randn(2, 64)
    assert attention.q_proj.weight._holder is attention.v_proj.weight._holder
    for layer, values in (("q_proj", x), ("k_proj", 2 * x), ("k_proj", 2 * x)):
        expected = getattr(model.model.layers[0].self_attn, layer)(values)
        torch.testing.assert_close(getattr(attention, layer)(values), expected)


def test_generate_with_rounded_activations(tmp_path, monkeypatch):
    arguments = ("generate", save_tiny_model(tmp_path), "--max-new-tokens", 4, "--prompt", "hello")
    expected = run(*arguments).partition("\n\nsize")[0]
    inputs = record_inputs(monkeypatch)
    assert run(*arguments, "--activations", "q8_0").partition("\n\nsize")[0] == expected
    assert inputs == {Packed}


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2"])
def test_generate_follows_the_settings_of_the_model(kind, tmp_path):
    model = bt.load_model(save_tiny_model(tmp_path, kind))
    tokenizer, ids = tf.AutoTokenizer.from_pretrained(tmp_path), torch.tensor([[5, 17, 99, 3, 42]])
    bt.quantize_model(model, "q8_0")
    model.generation_config.repetition_penalty = 1.5
    for length in (3, 12):  # the longer one passes Mistral's window
        expected, pieces = greedy(model, length)[5:], []
        assert engine.generate(model, tokenizer, ids, length, pieces.append).tokens == length
        assert "".join(pieces) == tokenizer.decode(expected)
    model.generation_config.eos_token_id = expected[1]
    assert engine.generate(model, tokenizer, ids, 3, pieces.append).tokens == 2


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return tf.AutoTokenizer.from_pretrained(save_tiny_model(tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture(params=["decoder", "transformers"])
def model(request):
    """A model whose logits are the bias of its head, for each of the two loops."""
    model = tiny_model("qwen2")
    model.lm_head = nn.Linear(64, 256).eval().requires_grad_(False)
    model.lm_head.weight.zero_()
    if request.param == "transformers":
        model.model.register_forward_hook(lambda *args: None)
    assert scope.suits(model, 9) == (request.param == "decoder")
    return model


def answer(model, tokenizer, **options):
    pieces = []
    engine.generate(model, tokenizer, torch.tensor([[5, 17]]), 4, pieces.append, **options)
    return "".join(pieces)


@pytest.mark.parametrize(("where", "value"), [(7, math.nan), (7, math.inf), (slice(None), -math.inf)])
@pytest.mark.parametrize("options", [{}, {"remove_invalid_values": True}, {"suppress_tokens": [7]}])
def test_logits_that_are_not_finite_are_an_error(model, tokenizer, where, value, options):
    model.lm_head.bias[where] = value
    with pytest.raises(ValueError, match=r"logits hold NaN or Inf; check"):
        answer(model, tokenizer, **options)
    assert not model._forward_hooks


def test_masked_tokens_are_no_error_unless_none_is_left(model, tokenizer):
    model.lm_head.bias.fill_(-math.inf)[[40, 41]] = torch.tensor([2.0, 1.0])
    assert answer(model, tokenizer) == tokenizer.decode([40] * 4)
    assert answer(model, tokenizer, suppress_tokens=[40]) == tokenizer.decode([41] * 4)
    with pytest.raises(ValueError, match="leave no token to choose"):
        answer(model, tokenizer, suppress_tokens=[40, 41])


def test_logits_are_checked_at_every_step(model, tokenizer):
    model.lm_head.bias[40] = 9
    model.model.embed_tokens.weight.data[40] = math.nan
    with pytest.raises(ValueError, match="logits hold NaN or Inf"):
        answer(model, tokenizer)


def test_settings_that_only_transformers_implements(model, tokenizer):
    model.lm_head.bias[40] = 9
    letter, ids = tokenizer.decode([40]), torch.tensor([[40] * 6])
    assert answer(model, tokenizer, stop_strings=[2 * letter]) == 2 * letter
    assert engine.generate(model, tokenizer, ids, 8, len, prompt_lookup_num_tokens=3).tokens == 8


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
