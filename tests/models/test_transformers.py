"""`from_pretrained` and `save_pretrained`."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import blocktensor as bt
from blocktensor._models.hf import internals

from ..helpers import CUSTOM, assert_same_tensors, run
from ..tiny_models import logits, save_tiny_model, tiny_model

KINDS = ["llama", "gpt2", "gpt_oss", "qwen3_moe"]


def python(script, *arguments):
    return subprocess.run([sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True)


@pytest.mark.parametrize("name", ["nvfp4", "fp8_block"])
@pytest.mark.parametrize("kind", KINDS)
def test_quantize_while_loading_then_save_and_load_twice(kind, name, tmp_path):
    options = {"skip": ["0.self_attn", "0.attn"][kind == "gpt2"], "overrides": {"1.mlp": CUSTOM[1]}}
    expected = tiny_model(kind)
    bt.quantize_model(expected, name, **options)
    config = bt.BlockTensorConfig(name, **options)
    model = AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path, kind), quantization_config=config)
    for folder in (tmp_path / "once", tmp_path / "twice"):
        assert_same_tensors(model.state_dict(), expected.state_dict())
        assert [each.requires_grad for each in model.parameters()] == [
            each.requires_grad for each in expected.parameters()
        ]
        assert torch.equal(logits(model), logits(expected))
        model.save_pretrained(folder, max_shard_size="20KB")
        assert set(bt.load(folder)) == set(bt.load(tmp_path))
        model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == model.config.tie_word_embeddings
    assert json.loads((folder / "config.json").read_text())["quantization_config"]["format"] == name
    assert_same_tensors(bt.load_model(folder).state_dict(), expected.state_dict())


@pytest.mark.parametrize("kind", KINDS)
def test_files_of_the_quantize_command_open_in_any_dtype(kind, tmp_path):
    run("quantize", save_tiny_model(tmp_path, kind), tmp_path / "out", "--format", "int4")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.bfloat16)
    assert model.lm_head.weight.scale.dtype == torch.float32
    assert {each.dtype for each in model.parameters() if isinstance(each, bt.BlockTensor)} == {torch.bfloat16}
    assert_same_tensors(model.state_dict(), bt.load_model(tmp_path / "out", dtype=torch.bfloat16).state_dict())


def test_a_tied_weight_is_skipped_by_either_name(tmp_path):
    config = bt.BlockTensorConfig("mxfp4", skip="lm_head")
    model = AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path), quantization_config=config)
    assert not isinstance(model.model.embed_tokens.weight, bt.BlockTensor)


LOAD = """
import sys, torch
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
torch.save((model.state_dict(), model(torch.tensor([[5, 17, 99, 3, 42, 200, 7]])).logits.detach()), sys.argv[2])
"""


@pytest.mark.parametrize("imports", ["blocktensor, transformers", "transformers.modeling_utils, blocktensor"])
@pytest.mark.slow
def test_a_round_trip_through_a_new_process(imports, tmp_path):
    model = tiny_model("llama")
    bt.quantize_model(model, "mxfp4")
    copy.deepcopy(model).save_pretrained(tmp_path)
    result = python(f"import {imports}{LOAD}", tmp_path, tmp_path / "state.pt")
    assert result.returncode == 0, result.stderr
    state, scores = torch.load(tmp_path / "state.pt")
    assert_same_tensors(state, model.state_dict())
    torch.testing.assert_close(scores, logits(model))


@pytest.mark.slow
def test_without_the_import_loading_fails(tmp_path):
    """Even where the codes have the weight's shape, and where only experts are quantized."""
    for index, (kind, skip) in enumerate([("llama", []), ("qwen3_moe", ["self_attn", "lm_head", "embed_tokens"])]):
        model = tiny_model(kind)
        bt.quantize_model(model, "q8_0", skip=skip)
        model.save_pretrained(tmp_path / str(index))
    script = """
import sys, pytest, transformers
for folder in sys.argv[1:]:
    with pytest.raises(RuntimeError):
        transformers.AutoModelForCausalLM.from_pretrained(folder)
assert "blocktensor" not in sys.modules
"""
    result = python(script, tmp_path / "0", tmp_path / "1")
    assert result.returncode == 0, result.stderr
    assert "Unknown quantization type, got blocktensor" in result.stderr


def test_importing_blocktensor_imports_neither_transformers_nor_gguf():
    assert python("import sys, blocktensor; print({'transformers', 'gguf'} & set(sys.modules))").stdout == "set()\n"


def test_a_model_that_is_dense_again_saves_as_dense(tmp_path):
    model = tiny_model("qwen3_moe")
    bt.quantize_model(model, "mxfp4")
    model.save_pretrained(tmp_path / "quantized")
    model.load_state_dict({name: each + 0 for name, each in model.state_dict().items()}, assign=True)
    model.save_pretrained(tmp_path / "dense")
    assert "quantization_config" not in json.loads((tmp_path / "dense/config.json").read_text())
    assert set(load_file(tmp_path / "dense/model.safetensors")) == set(bt.load(tmp_path / "quantized"))


def test_bad_configs_fail_at_once():
    with pytest.raises(ValueError, match="BlockTensorConfig: unknown format 'fp3'"):
        bt.BlockTensorConfig("fp3")
    with pytest.raises(TypeError, match=r"load_model: dtype is torch\.int8"):
        bt.load_model("anything", dtype=torch.int8)


def test_names_in_files_map_to_parameters():
    names = ["model.layers.1.mlp.experts.2.up_proj.weight", "norm.weight", "unknown"]
    assert internals.parameter_names(tiny_model("qwen3_moe"), names) == {
        names[0]: "model.layers.1.mlp.experts.gate_up_proj",
        names[1]: "model.norm.weight",
    }
