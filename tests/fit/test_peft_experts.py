"""LoRA on stacked experts keeps them packed, and gives the results of peft's own code on the dense twin."""

import copy
from functools import cache

import peft
import pytest
import torch
import torch.nn.functional as F

import blocktensor as bt
from blocktensor._models.tuning.experts import LowRankSum

from ..checkpoints import foreign
from ..tiny_models import tiny_model
from .twins import with_twin

IDS = torch.tensor([[5, 17, 99]])  # few enough that some experts get no token
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
TABLE = [("peft", "LoRA on stacked experts, which stay packed; gpt-oss's MXFP4 too", "works")]


@cache
def _pair(kind, name):
    return with_twin(lambda: tiny_model(kind), name)


def adapted(model, adapters=("default",)):
    torch.manual_seed(1)
    configs = [peft.LoraConfig(r=3, lora_alpha=6, target_modules=[], target_parameters=EXPERTS) for _ in adapters]
    model = peft.get_peft_model(model, configs[0])
    for name, config in zip(adapters[1:], configs[1:], strict=True):
        model.add_adapter(name, config)
    model.base_model.set_adapter(list(adapters))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, 0.05)
    return model


def step(model):
    output = model(IDS, labels=IDS, use_cache=False)
    output.loss.backward()
    return {"logits": output.logits} | {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def packed_step(model, monkeypatch):
    """A step in which nothing is dequantized, and autograd keeps nothing dense that is as large as one expert."""
    saved = []
    with monkeypatch.context() as patch:
        patch.delattr(bt._kernels, "dequantize")
        patch.delattr("blocktensor._models.tuning.experts._dense")
        patch.setattr("blocktensor._ops.compute.products._SMALL_MATRIX", 0)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            results = step(model)
    smallest = min(each.shape[1:].numel() for name, each in model.named_parameters() if name.endswith("down_proj"))
    assert max(each.shape[-2:].numel() for each in saved if not isinstance(each, bt.BlockTensor)) < smallest
    return results


@pytest.mark.covering(implementation=["grouped_mm", "eager"], name=["mxfp4"])
@pytest.mark.parametrize("implementation", ["grouped_mm", "eager", "batched_mm"])
@pytest.mark.parametrize(("kind", "name"), [("qwen3_moe", "mxfp4"), ("gpt_oss", "mxfp4"), ("wide_moe", "nvfp4")])
def test_gradients_equal_the_twins(kind, name, implementation, monkeypatch):
    model, twin = map(adapted, copy.deepcopy(_pair(kind, name)))
    for each in (model, twin):
        each.set_experts_implementation(implementation)
    torch.testing.assert_close(packed_step(model, monkeypatch), step(twin), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["two adapters", "recomputing", "autocast", "bfloat16"])
def test_other_ways_to_train(way):
    models = copy.deepcopy(_pair("qwen3_moe", "mxfp4"))
    for each in models:
        if way == "recomputing":
            each.train().gradient_checkpointing_enable()
        elif way == "bfloat16":
            each.bfloat16()
    with torch.autocast("cpu", enabled=way == "autocast"):
        ours, theirs = (step(adapted(each, ["default", "b"][: 1 + (way == "two adapters")])) for each in models)
    for name, expected in theirs.items():
        assert (ours[name] - expected).norm() <= (0.15 if way in ("autocast", "bfloat16") else 1e-4) * expected.norm()


@pytest.mark.slow
def test_a_fresh_adapter_keeps_the_rounding_of_activations():
    model = tiny_model("qwen3_moe")
    bt.quantize_model(model, "q4_0", activations="q8_0")
    expected = model(IDS).logits
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=[], target_parameters=EXPERTS))
    torch.testing.assert_close(model(IDS).logits, expected, rtol=1e-5, atol=1e-5)
    assert all(each.any() for name, each in step(model).items() if "lora_B" in name)


@pytest.mark.slow
def test_gpt_oss_as_published_trains_saves_and_merges(tmp_path, monkeypatch):
    values = foreign.gpt_oss(tmp_path)
    model, twin = bt.load_model(tmp_path, dtype=torch.float32), tiny_model("wide_oss")
    twin.load_state_dict(model.state_dict() | values)
    model, twin = adapted(model), adapted(twin)
    before = {name: each for name, each in model.named_parameters() if isinstance(each, bt.BlockTensor)}
    assert [each.format.name for each in before.values()] == ["mxfp4"] * 4
    ours, theirs = step(model), step(twin)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)

    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(bt.load_model(tmp_path, dtype=torch.float32), tmp_path / "adapter")
    torch.testing.assert_close(loaded(IDS).logits, ours["logits"])

    model.merge_adapter()
    torch.testing.assert_close(model(IDS).logits, theirs["logits"], rtol=1e-3, atol=1e-3)
    model.unmerge_adapter()
    assert all(model.get_parameter(name) is each for name, each in before.items())


@pytest.mark.slow
def test_a_compiled_model_trains():
    class Experts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.stack = torch.nn.Parameter(torch.randn(2, 16, 32))

        def forward(self, x):
            return F.linear(x, self.stack[1])

    results, x = [], torch.ones(3, 32)
    models = with_twin(lambda: torch.nn.Sequential(Experts()))
    assert isinstance(models[0][0].stack, bt.BlockTensor)
    for model in models:
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=[], target_parameters=["stack"], init_lora_weights=False)
        model = peft.get_peft_model(model, config)
        output = (model if results else torch.compile(model, backend="aot_eager"))(x)
        results.append((output, torch.autograd.grad(output.sum(), [p for p in model.parameters() if p.requires_grad])))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


CALLS = {
    "bmm from the right": lambda w, x: torch.bmm(x, w.transpose(1, 2)),
    "bmm from the left": lambda w, x: torch.bmm(w, x.mT),
    "linear with a bias": lambda w, x: F.linear(x, w[1], bias=x[0, 0, :16]),
    "matmul": lambda w, x: x @ w[torch.tensor(1)].T,
    "some experts": lambda w, x: x[:1] @ w[1:].mT,
    "einsum": lambda w, x: torch.einsum("eti,eoi->eto", x, w),
    "rows": lambda w, x: w[:, 3:5] * 2,
    "a list": lambda w, x: torch.cat([w, x], 1),
    "itself": lambda w, x: w @ w.mT,
}


@pytest.mark.parametrize("call", CALLS)
def test_any_use_of_the_adapted_weight_is_right(call):
    torch.manual_seed(0)
    base, x = bt.quantize(torch.randn(2, 16, 32), "q4_0"), torch.randn(2, 5, 32)
    factors = torch.randn(2, 16, 8, requires_grad=True), torch.randn(2, 8, 32, requires_grad=True)
    results = []
    for weight in (LowRankSum.of(base, *factors, None), base.dequantize() + factors[0] @ factors[1]):
        result = CALLS[call](weight, x)
        results.append((result, torch.autograd.grad(result.square().mean(), factors)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
