"""What `quantize_model` leaves dense, and what it says about that."""

import peft
import pytest
import torch
import transformers as tf
from torch import nn

import blocktensor as bt

from ..helpers import assert_same_tensors
from . import zoo
from .twins import quantized_names

TARGETS = {"target_modules": ["q_proj", "v_proj"]}
ADAPTERS = {
    "lora": lambda: peft.LoraConfig(**TARGETS, use_dora=True, modules_to_save=["lm_head"]),
    "frozen lora": lambda: peft.LoraConfig(**TARGETS, inference_mode=True, modules_to_save=["lm_head"]),
    "prefix": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4, prefix_projection=True),
    "frozen prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4, inference_mode=True),
}
TABLE = [
    ("peft", "`quantize_model` on a model that has adapters, which stay dense and trainable", "works"),
    ("transformers", "A newly initialized head, which stays dense and trainable", "works"),
]


@pytest.mark.parametrize("method", ADAPTERS)
def test_adapters_stay_as_they_are(method):
    base, alone = zoo.build("llama"), zoo.build("llama")
    originals = list(base.parameters())
    model = peft.get_peft_model(base, ADAPTERS[method]())
    added = {name: (p, p.requires_grad) for name, p in model.named_parameters() if not any(p is o for o in originals)}
    bt.quantize_model(model, "q4_0", overrides={"q_proj": "q8_0"})
    bt.quantize_model(alone, "q4_0")
    assert added
    assert all(model.get_parameter(name) is p and p.requires_grad == learns for name, (p, learns) in added.items())
    assert len(quantized_names(base)) == len(quantized_names(alone))


def test_what_is_trained_beside_adapters_stays_dense():
    model = zoo.build("llama")
    model.add_adapter(peft.LoraConfig(**TARGETS))
    model.lm_head.requires_grad_()
    both = nn.ModuleDict({"adapted": model, "other": nn.Linear(32, 32)})
    bt.quantize_model(both, "q4_0")
    assert "other.weight" in quantized_names(both)
    assert not any("lora" in name or "lm_head" in name for name in quantized_names(both))


@pytest.mark.parametrize(
    ("name", "new"), [("llama", {"score.weight"}), ("bert", {"classifier.weight", "bert.pooler.dense.weight"})]
)
def test_a_new_head_stays_dense_however_the_model_is_quantized(name, new, tmp_path):
    def load(folder, **options):
        torch.manual_seed(0)
        return tf.AutoModelForSequenceClassification.from_pretrained(tmp_path / folder, **options)

    base = zoo.build(name)
    base.save_pretrained(tmp_path / "dense")
    bt.quantize_model(base, "q4_0")
    base.save_pretrained(tmp_path / "quantized")
    model, forced = load("dense"), load("dense")
    bt.quantize_model(nn.Sequential(model), "q4_0")
    assert {key for key, p in model.named_parameters() if p.ndim == 2 and p.requires_grad} == new
    for other in (load("dense", quantization_config=bt.BlockTensorConfig("q4_0")), load("quantized")):
        assert_same_tensors(other.state_dict(), model.state_dict())
        assert all(other.get_parameter(key).requires_grad for key in new)
    bt.quantize_model(forced, "q4_0", overrides=dict.fromkeys(new, "q8_0"))
    assert new <= quantized_names(forced)
