"""Rounded activations and joined projections."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import blocktensor as bt
from blocktensor._kernels import Packed
from blocktensor._models import _transformers, generation
from blocktensor._models.quantizer import parameter_bytes

from .helpers import run
from .tiny_models import greedy, logits, save_tiny_model, tiny_model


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
    model, inputs, matmul = tiny_model(kind, **experts), [], bt._kernels.matmul
    bt.quantize_model(model, "q4_0")
    expected = logits(model)
    bt.quantize_model(model, "q4_0", activations="q8_0")
    monkeypatch.delattr(bt._kernels, "linear")
    monkeypatch.setattr(bt._kernels, "matmul", lambda x, *rest: (inputs.append(x), matmul(x, *rest)))
    assert 0 < (logits(model) - expected).norm() < 0.1 * expected.norm()
    assert {type(each) for each in inputs} == {Packed}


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
    assert (_transformers.attention_of(joined) == "blocktensor_grouped") == (kind != "gpt_oss")
    attention, x = joined.model.layers[0].self_attn, torch.randn(2, 64)
    assert attention.q_proj.weight._holder is attention.v_proj.weight._holder
    for layer, values in (("q_proj", x), ("k_proj", 2 * x), ("k_proj", 2 * x)):
        expected = getattr(model.model.layers[0].self_attn, layer)(values)
        torch.testing.assert_close(getattr(attention, layer)(values), expected)


def test_generate_with_rounded_activations(tmp_path, monkeypatch):
    arguments = ("generate", save_tiny_model(tmp_path), "--max-new-tokens", 4, "--prompt", "hello")
    expected = run(*arguments).partition("\n\nsize")[0]
    monkeypatch.delattr(bt._kernels, "linear")  # which dense activations take
    assert run(*arguments, "--activations", "q8_0").partition("\n\nsize")[0] == expected
