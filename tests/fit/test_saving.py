"""Saving works wherever a model holds a quantized tensor."""

import copy
import subprocess
import sys

import accelerate
import peft
import pytest
import torch
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import nn

import blocktensor as bt

from ..helpers import assert_same_tensors
from . import zoo
from .twins import assert_same_logits, quantized_names, with_twin

TABLE = [
    ("transformers", "`save_pretrained` after `quantize_model` on a submodule or a wrapper", "works"),
    ("safetensors", "`save_file`, `save_model`, `load_file` and `load_model`", "works"),
]
PARTS = {
    "layers": lambda model: model.model.layers,
    "base model": lambda model: model.model,
    "wrapper": nn.Sequential,
}


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("name", ["qwen2", "mixtral"])
@pytest.mark.covering
def test_a_model_that_was_not_told_of_its_quantized_weights(name, part, tmp_path):
    model = zoo.build(name)
    bt.quantize_model(PARTS[part](model), "q4_0")
    assert quantized_names(model)
    model.save_pretrained(tmp_path)
    for loaded in (zoo.model_class(name).from_pretrained(tmp_path), bt.load_model(tmp_path)):
        assert_same_tensors(loaded.state_dict(), model.state_dict())


def test_a_state_dict_that_is_passed_is_the_one_saved(tmp_path):
    model, _ = with_twin(lambda: zoo.build("llama"))
    state = model.state_dict() | {"model.norm.weight": torch.full([128], 3.0)}
    model.save_pretrained(tmp_path, state_dict=state)
    assert_same_tensors(bt.load(tmp_path), state)


def test_safetensors_files(tmp_path):
    weight = bt.quantize(torch.randn(48, 80), "nvfp4")
    tensors = {"weight": weight, "view": weight.t()[3:, 5:], "dense": torch.randn(3), "count": torch.tensor(7)}
    save_file(tensors, path := tmp_path / "any.safetensors", {"format": "pt"})
    assert_same_tensors(load_file(path), tensors)
    assert_same_tensors(bt.load(path), tensors)
    with pytest.raises(ValueError, match="save_file: the name 'weight:codes' is needed"):
        save_file(tensors | {"weight:codes": torch.ones(1)}, path)


def test_load_file_gives_the_parts_of_other_files(tmp_path):
    bt.save({"w": bt.quantize(torch.randn(4, 32), "q4_0")}, path := tmp_path / "own.safetensors")
    assert set(load_file(path)) == {"w", "w:codes", "w:scale"}


@pytest.mark.parametrize("name", ["qwen2", "gpt2"])
@pytest.mark.slow
def test_safetensors_models_with_tied_weights(name, tmp_path):
    (model, twin), other = with_twin(lambda: zoo.build(name)), zoo.build(name)
    save_model(model, path := tmp_path / "model.safetensors")
    assert path.stat().st_size < 1.05 * model.get_memory_footprint()
    load_model(other, path)
    assert_same_tensors(other.state_dict(), twin.state_dict())
    nn.init.normal_(other.lm_head.weight)
    bt.quantize_model(other, "q4_0")
    load_model(other, path)
    assert_same_tensors(other.state_dict(), model.state_dict())


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("is_wrapped", [True, False])
@pytest.mark.slow
def test_adapters_on_the_embedding_and_the_head(is_wrapped, tmp_path):
    (model, _), (fresh, _) = (with_twin(lambda: zoo.build("llama")) for _ in range(2))
    config = peft.LoraConfig(target_modules=["embed_tokens", "lm_head", "q_proj"], init_lora_weights=False)
    if is_wrapped:
        peft.get_peft_model(model, config).save_pretrained(tmp_path)
        peft.PeftModel.from_pretrained(fresh, tmp_path)
    else:
        model.add_adapter(config)
        model.save_pretrained(tmp_path)
        fresh.load_adapter(str(tmp_path))
    assert_same_logits(fresh.eval(), model.eval())


@pytest.mark.slow
def test_accelerates_checkpoints(tmp_path):
    accelerator = accelerate.Accelerator(cpu=True)
    model = accelerator.prepare(with_twin(lambda: zoo.build("qwen2"))[0])
    state = copy.deepcopy(model.state_dict())
    accelerator.save_state(str(tmp_path))
    with torch.no_grad():
        model.lm_head.weight.zero_()
    accelerator.load_state(str(tmp_path))
    assert_same_tensors(model.state_dict(), state)


@pytest.mark.slow
def test_a_function_that_was_imported_before_blocktensor(tmp_path):
    script = """
from safetensors.torch import load_file, save_file
import sys, torch, blocktensor as bt
weight = bt.quantize(torch.randn(4, 32), "q4_0")
save_file({"w": weight}, sys.argv[1])
assert torch.equal(load_file(sys.argv[1])["w"].codes, weight.codes)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "w.safetensors"], check=True)
