import copy
import runpy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import blocktensor as bt

from ..helpers import ROOT
from ..tiny_models import logits, tiny_model

IDS = torch.tensor([[5, 17, 99, 3, 42]])
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Model (has|with) `tie_word")


def with_adapter(model, targets="all-linear"):
    torch.manual_seed(1)
    model = get_peft_model(model, LoraConfig(r=4, target_modules=targets))
    for name, parameter in model.named_parameters():
        if "lora" in name:
            parameter.data.normal_(0, 0.03)
    return model


def quantized(kind, name="mxfp4", **options):
    model = tiny_model(kind, **options)
    bt.quantize_model(model, name)
    return model


@pytest.mark.parametrize("kind", ["wide", "gpt2"])
@pytest.mark.parametrize("recomputes", [False, True])
def test_gradients_equal_those_of_the_dequantized_model(kind, recomputes):
    model, twin = quantized(kind), tiny_model(kind)
    twin.load_state_dict({name: each + 0 for name, each in model.state_dict().items()})
    if recomputes:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    models = [with_adapter(each).train(kind == "wide") for each in (model, twin)]
    for each in models:
        each(IDS, labels=IDS, use_cache=False).loss.backward()
    ours, theirs = ({name: p.grad for name, p in each.named_parameters() if p.requires_grad} for each in models)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("autocast", [False, True])
def test_no_dense_copy_of_a_weight_is_kept_or_made(autocast, monkeypatch):
    model, saved = with_adapter(quantized("wide", dtype=torch.float32 if autocast else torch.bfloat16)), []
    weights = [each for each in model.parameters() if isinstance(each, bt.BlockTensor)]
    monkeypatch.delattr(bt._kernels, "dequantize")
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x),
        torch.autocast("cpu", enabled=autocast),
    ):
        loss = model(IDS, labels=IDS).loss
    loss.backward()
    assert max(each.numel() for each in saved if not isinstance(each, bt.BlockTensor)) < min(map(torch.numel, weights))
    held = {each.codes.untyped_storage().data_ptr(): each.nbytes for each in weights}
    assert {
        each._holder.packed.codes.untyped_storage().data_ptr() for each in saved if isinstance(each, bt.BlockTensor)
    } <= held.keys()
    assert sum(held.values()) < 0.35 * 2 * sum(map(torch.numel, weights))


@pytest.mark.parametrize(
    ("kind", "targets"), [("llama", ["q_proj", "embed_tokens"]), ("gpt2", ["c_attn"]), ("wide", "all-linear")]
)
@pytest.mark.parametrize("merge", [bt.merge_lora, lambda model: model.merge_and_unload(safe_merge=True)])
def test_a_merge_keeps_the_logits(kind, targets, merge, tmp_path):
    model = with_adapter(quantized(kind), targets).eval()
    expected = logits(model)
    assert not torch.allclose(expected, logits(quantized(kind)), atol=0.01)
    merged = merge(model)
    torch.testing.assert_close(logits(merged), expected, rtol=1e-4, atol=1e-4)
    assert isinstance(merged.lm_head.weight, bt.BlockTensor)
    merged.save_pretrained(tmp_path)
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["wide", "gpt2"])
def test_a_quantized_merge_warns_with_its_error(kind):
    model = with_adapter(quantized(kind))
    exact, old = bt.merge_lora(copy.deepcopy(model)).state_dict(), quantized(kind).state_dict()
    with pytest.warns(UserWarning, match="merge_lora: rounding") as caught:
        new = bt.merge_lora(model, requantize=True).state_dict()
    assert {name: getattr(each, "block_size", None) for name, each in new.items()} == {
        name: getattr(each, "block_size", None) for name, each in old.items()
    }
    error, change = (sum((each[name] - exact[name]).square().sum() for name in exact) for each in (new, old))
    assert f"an error of {(error / change).sqrt():.0%} of" in str(caught[-1].message)


def test_the_lora_example():
    result = runpy.run_path(str(ROOT / "examples/lora.py"))
    assert result["losses"][-1] < result["losses"][0] - 0.3
    torch.testing.assert_close(result["merged"], result["unmerged"], rtol=1e-4, atol=1e-4)


def test_the_example_of_quantization_aware_training():
    plain, trained = runpy.run_path(str(ROOT / "examples/qat.py"))["errors"]
    assert trained < 0.5 * plain
