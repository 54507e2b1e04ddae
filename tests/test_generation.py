"""Rounded activations, joined projections, and the decoder that `generate` runs."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from torch import nn

import blocktensor as bt
from blocktensor._kernels import Packed
from blocktensor._models import decoder, generation
from blocktensor._models.quantizer import parameter_bytes

from .helpers import relative_error, run
from .tiny_models import greedy, logits, save_tiny_model, tiny_model


def record_inputs(monkeypatch):
    """The types of the activations that reach the kernels from now on."""
    inputs, matmul = set(), bt._kernels.matmul
    monkeypatch.setattr(bt._kernels, "bind_linear", lambda *args: None)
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
    generation.prepare(joined, None)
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


KINDS = ["llama", "llama_yarn", "qwen2", "qwen3", "qwen3_moe", "mistral"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("skip", "dtype"), [((), torch.float32), (("*k_proj", "*down_proj"), torch.float32), ((), torch.bfloat16)]
)
def test_the_decoder_gives_the_logits_of_transformers(kind, skip, dtype):
    model, ids = tiny_model(kind), torch.tensor([5, 17, 99, 3, 42, 200, 7])
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms and biases start as ones and zeros
            nn.init.uniform_(parameter, 0.5, 1.5)
    bt.quantize_model(model.to(dtype), "q4_0", skip=skip)
    with torch.inference_mode():
        expected = logits(model)[0, 3:].float()
        exact = logits(copy.deepcopy(model).float())[0, 3:]
        generation.prepare(model, None)
        assert decoder.suits(model, len(ids))
        step = decoder.Decoder(model, len(ids))
        result = torch.cat([step(part) for part in ids.split([4, 1, 1, 1])])
    assert relative_error(result, exact) <= max(1e-5, 1.5 * relative_error(expected, exact))


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2"])
def test_generate_follows_the_settings_of_the_model(kind, tmp_path):
    model = bt.load_model(save_tiny_model(tmp_path, kind))
    tokenizer, ids = tf.AutoTokenizer.from_pretrained(tmp_path), torch.tensor([[5, 17, 99, 3, 42]])
    bt.quantize_model(model, "q8_0")
    model.generation_config.repetition_penalty = 1.5
    for length in (3, 12):  # the longer one passes Mistral's window
        expected, pieces = greedy(model, length)[5:], []
        assert generation.generate(model, tokenizer, ids, length, pieces.append).tokens == length
        assert "".join(pieces) == tokenizer.decode(expected)
    model.generation_config.eos_token_id = expected[1]
    assert generation.generate(model, tokenizer, ids, 3, pieces.append).tokens == 2
