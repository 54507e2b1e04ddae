"""torch's default dtype and default device change nothing about whole models."""

import json
from contextlib import contextmanager

import pytest
import torch
import transformers as tf

import blocktensor as bt

from ..helpers import ROOT, assert_same_tensors, run
from ..tiny_models import save_tiny_model


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
        assert torch.get_default_dtype() == dtype
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def default_device(device):
    torch.set_default_device(device)
    try:
        yield
        assert torch.get_default_device().type == device
    finally:
        torch.set_default_device(None)


DEFAULTS = {
    "float64": lambda: default_dtype(torch.float64),
    "bfloat16": lambda: default_dtype(torch.bfloat16),
    "a device context": lambda: torch.device("meta"),
    "a default device": lambda: default_device("meta"),
}


def under_each_default(work):
    for name, defaults in DEFAULTS.items():
        with defaults():
            result = work()
        yield name, result


@pytest.fixture(scope="module", params=["llama_yarn", "gpt2", "qwen3_moe"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    save_tiny_model(folder, request.param)
    (folder / "text.txt").write_text((ROOT / "LICENSE").read_text()[:520])
    return folder


def tensors(model):
    return model.state_dict() | dict(model.named_buffers())


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_load_model(folder, dtype, tmp_path):
    run("quantize", folder, tmp_path / "out", "--format", "nvfp4")
    for path in (folder, tmp_path / "out"):
        expected = tensors(bt.load_model(path, dtype=dtype))
        for _, model in under_each_default(lambda path=path: bt.load_model(path, dtype=dtype)):
            assert_same_tensors(tensors(model), expected)


def test_calibration(folder):
    def work():
        model = bt.load_model(folder)
        summary = bt.quantize_model(model, "int4", skip="1", calibration=folder / "text.txt")
        return summary, tensors(model)

    summary, expected = work()
    for name, result in under_each_default(work):
        assert result[0] == summary, name
        assert_same_tensors(result[1], expected)


def test_generation(folder):
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)

    def work():
        model = bt.load_model(folder)
        bt.quantize_model(model, "q8_0")
        generator = bt.Generator(model, tokenizer=tokenizer, activations="q8_0", cache="q8_0")
        return list(generator.stream("hello", max_new_tokens=8, temperature=1, seed=0))

    assert dict(under_each_default(work)) == dict.fromkeys(DEFAULTS, work())


@pytest.mark.slow
def test_eval(folder):
    def work():
        flags = ("--format", "mxfp4", "--windows", 1, "--window-size", 32, "--json")
        (score,) = json.loads(run("eval", folder, "--text", folder / "text.txt", *flags))["formats"]
        return score | {"tokens_per_second": None}

    assert dict(under_each_default(work)) == dict.fromkeys(DEFAULTS, work())
