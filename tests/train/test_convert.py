"""`train.convert` on whole models: which modules change, stacked experts, and saving."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from torch import nn
from transformers.pytorch_utils import Conv1D

import blocktensor as bt
from benchmarks.training import saved_bytes
from blocktensor import train
from examples import train as example

from ..helpers import ROOT, relative_error
from ..tiny_models import logits, tiny_model
from .test_recipes import NAMES, assert_near, expected, fresh_compiler, results, without_noise  # noqa: F401

ALL_DENSE = train.Recipe(*[(None, None)] * 3)
IDS = torch.arange(60).view(2, 30) * 7 % 256


def converted(model):
    return [name for name, module in model.named_modules() if "recipe=" in module.extra_repr()]


def loss_and_gradients(model, call=None):
    model.zero_grad()
    loss = (model if call is None else call)(IDS, labels=IDS, use_cache=False).loss
    loss.backward()
    return [loss.detach(), torch.cat([each.grad.flatten() for each in model.parameters()])]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_oss", "qwen3_moe"])
def test_a_model_keeps_its_parameters_and_its_meaning(kind):
    model = tiny_model(kind)
    wanted, before = loss_and_gradients(model), model.state_dict(keep_vars=True)
    assert train.convert(model, ALL_DENSE) is model
    assert [(name, id(each)) for name, each in model.state_dict(keep_vars=True).items()] == [
        (name, id(each)) for name, each in before.items()
    ]
    assert len(converted(model)) == {"llama": 15, "gpt2": 9}.get(kind, 11)
    assert_near(loss_and_gradients(model), wanted, 1e-4)
    loss, gradients = loss_and_gradients(train.convert(model, "int8"))
    assert 0 < relative_error(loss, wanted[0]) < 0.01
    assert F.cosine_similarity(gradients, wanted[1], 0) > 0.9


@pytest.mark.parametrize("name", NAMES)
def test_conv1d_equals_a_linear_layer(name):
    recipe, layer, x, gradient = without_noise(name), Conv1D(70, 45), torch.randn(37, 45), torch.randn(37, 70)
    out, of_input, of_weight = expected(x, layer.weight.t(), gradient, recipe)
    assert_near(results(train.convert(layer, recipe), x, gradient), [out, of_input, of_weight.t(), gradient.sum(0)])


def by_single_layers(experts, recipe, x, index, weights):
    """What a stack computes, from converted linear layers that are given each expert's weights."""

    def project(rows, name, expert):
        weight = getattr(experts, name)[expert]
        weight = weight.t() if experts.is_transposed else weight
        layer = train.convert(nn.Linear(*weight.shape[::-1], bias=False), recipe)
        out = torch.func.functional_call(layer, {"weight": weight}, rows)
        return out + getattr(experts, f"{name}_bias")[expert] if experts.has_bias else out

    out = torch.zeros_like(x)
    for expert in range(len(experts.down_proj)):
        tokens, slots = torch.where(index == expert)
        rows = project(experts._apply_gate(project(x[tokens], "gate_up_proj", expert)), "down_proj", expert)
        out = out.index_add(0, tokens, rows * weights[tokens, slots, None])
    return out


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_moe"])
@pytest.mark.parametrize("name", NAMES)
def test_each_expert_is_a_layer_of_its_own(kind, name):
    recipe, experts = without_noise(name), tiny_model(kind).model.layers[0].mlp.experts
    for parameter in experts.parameters():
        nn.init.normal_(parameter, std=0.2)
    # Expert 1 gets no token, and 4 stands for an expert on another rank.
    index = torch.tensor([0, 2, 3, 4])[torch.rand(45, 4).argsort()[:, :2]]
    x, weights, gradient = torch.randn(45, 64), torch.rand(45, 2), torch.randn(45, 64)
    wanted = results(experts, x, gradient, lambda x: by_single_layers(experts, recipe, x, index, weights))
    train.convert(experts, recipe)
    assert_near(results(experts, x, gradient, lambda x: experts(x, index, weights)), wanted, 1e-5)


class OwnExperts(nn.Module):
    def __init__(self, multiply):
        super().__init__()
        self.weight, self.multiply = nn.Parameter(torch.randn(3, 24, 40)), multiply

    def forward(self, x):
        return self.multiply(x, self.weight)


MULTIPLICATIONS = {
    "bmm": lambda x, weight: torch.bmm(x, weight.mT),
    "linear": lambda x, weight: torch.stack([F.linear(x[i], weight[i]) for i in torch.arange(3)]),
    "matmul": lambda x, weight: torch.stack([rows @ each.t() for rows, each in zip(x, weight, strict=True)]),
    "grouped": lambda x, weight: F.grouped_mm(
        x.flatten(0, 1), weight.mT, offs=torch.tensor([35, 70, 105], dtype=torch.int32)
    ).view(3, 35, 24),
}


@pytest.mark.parametrize("way", MULTIPLICATIONS)
def test_experts_with_a_forward_of_their_own(way):
    recipe, model = without_noise("nvfp4"), OwnExperts(MULTIPLICATIONS[way])
    x, gradient = torch.randn(3, 35, 40), torch.randn(3, 35, 24)
    wanted = zip(*map(expected, x, model.weight, gradient, [recipe] * 3), strict=True)
    assert_near(results(train.convert(model, recipe), x, gradient), list(map(torch.stack, wanted)))


@pytest.mark.parametrize(("name", "most"), [("mxfp8", 0.55), ("fp8", 0.55), ("int8", 0.55), ("nvfp4", 0.3)])
def test_experts_save_quantized_inputs(name, most):
    model, x = train.convert(OwnExperts(MULTIPLICATIONS["bmm"]), name), torch.randn(3, 250, 40)
    assert 0 < saved_bytes(model, x) <= most * x.bfloat16().nbytes


def test_experts_that_cannot_follow_a_recipe_warn():
    model = train.convert(OwnExperts(lambda x, weight: torch.einsum("eti,eoi->eto", x, weight)), "int8")
    with pytest.warns(UserWarning, match="OwnExperts ran dense"):
        model(torch.randn(3, 5, 40))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_a_subclass_keeps_its_forward(fresh_compiler):  # noqa: F811
    layer, plain, x = train.convert(Doubled(40, 8), "mxfp8"), train.convert(nn.Linear(40, 8), "mxfp8"), torch.randn(40)
    plain.load_state_dict(layer.state_dict())
    assert torch.equal(layer(x), 2 * plain(x))
    assert torch.equal(torch.compile(layer, backend="eager")(x), 2 * plain(x))


@pytest.mark.slow
def test_a_model_with_experts_compiles_to_one_graph(fresh_compiler):  # noqa: F811
    model = train.convert(tiny_model("qwen3_moe"), "int8")
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_near(loss_and_gradients(model, compiled), loss_and_gradients(model), 1e-4)


def test_skip():
    model = train.convert(tiny_model("llama"), "fp8", skip=["lm_head", "layers.0", "*_attn"])
    assert converted(model) == [f"model.layers.1.mlp.{name}_proj" for name in ("gate", "up", "down")]
    with pytest.warns(UserWarning, match="the pattern 'head' matches no layer"):
        train.convert(model, "fp8", skip="head")
    whole, half, dense = (tiny_model("qwen3_moe") for _ in range(3))
    train.convert(whole.model.layers[0].mlp, "nvfp4")
    train.convert(half.model.layers[0].mlp, "nvfp4", skip="down_proj")
    assert len({float(logits(each).sum()) for each in (whole, half, dense)}) == 3


def test_what_cannot_be_converted_is_named():
    with pytest.warns(UserWarning, match=r"self_attn.out_proj \(MultiheadAttention does not call"):
        assert converted(train.convert(nn.TransformerEncoderLayer(16, 2), "int8")) == ["linear1", "linear2"]
    quantized, hooked = nn.Linear(32, 8), nn.Linear(32, 8)
    bt.quantize_model(quantized, "q8_0")
    hooked.forward = hooked.forward
    reasons = {
        "no linear layers or experts;": nn.ReLU(),
        "not dense floats": quantized,
        "a hook has replaced": hooked,
        "lazy": nn.LazyLinear(4),
        "parametrized": nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    }
    for message, model in reasons.items():
        with pytest.raises(ValueError, match=message):
            train.convert(model, "int8")
    with pytest.raises(TypeError, match="convert: the model is a str"):
        train.convert("gpt2", "int8")
    with pytest.raises(TypeError, match="convert: the pattern 3 is no string"):
        train.convert(nn.Linear(4, 4), "int8", skip=3)


@pytest.mark.parametrize("kind", ["gpt2", "qwen3_moe"])
def test_copies_pickles_and_folders(kind, tmp_path):
    model, file = train.convert(tiny_model(kind), "nvfp4"), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    model.save_pretrained(tmp_path)
    loaded = tf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(logits(loaded), logits(tiny_model(kind)))
    twin, wanted = copy.deepcopy(model), logits(model)
    nn.init.zeros_(model.lm_head.weight)
    for each in (twin, torch.load(file, weights_only=False), train.convert(loaded, "nvfp4")):
        assert torch.equal(logits(each), wanted)


def test_a_model_pickled_by_the_first_release_with_recipes():
    loaded = torch.load(ROOT / "tests/data/converted_v1.pt", weights_only=False)
    assert loaded["recipe"] == train.Recipe.named("nvfp4")
    torch.testing.assert_close(loaded["model"](torch.linspace(-1, 1, 16)), loaded["result"])


def test_a_trained_model_can_be_quantized_for_inference():
    model, plain = train.convert(tiny_model("qwen3_moe"), "mxfp8"), tiny_model("qwen3_moe")
    for each in (model, plain):
        bt.quantize_model(each, "q8_0")
    assert torch.equal(logits(model), logits(plain))


@pytest.mark.slow
def test_trainer(tmp_path):
    model = train.convert(tiny_model("qwen3_moe"), "nvfp4", skip="lm_head")
    options = {"max_steps": 8, "learning_rate": 1e-2, "logging_steps": 1, "save_steps": 4, "report_to": []}
    arguments = tf.TrainingArguments(tmp_path, use_cpu=True, bf16=True, gradient_checkpointing=True, **options)
    trainer = tf.Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids} for ids in IDS])
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0] / 2
    loaded = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-8")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_the_example_learns(monkeypatch, capsys):
    text, held_out = example.texts()
    monkeypatch.setattr(example, "texts", lambda: (text, held_out[:2000]))
    monkeypatch.setattr("sys.argv", ["train.py", "--recipe", "nvfp4", "--state-bits", "8", "--steps", "20"])
    example.main()
    assert float(capsys.readouterr().out.split()[2]) < 3.6  # an untrained model has 5.5
