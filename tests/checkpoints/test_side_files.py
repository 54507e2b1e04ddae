"""Everything in a model's folder that is not weights goes along, and a file that cannot be read is named as such."""

import errno
import os
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

import blocktensor as bt
from blocktensor._checkpoint.files import carried
from blocktensor._checkpoint.files.output import staged

from ..helpers import failure, run
from ..tiny_models import save_tiny_model

KEPT = ["tekken.json", "source.spm", "README.md", "modules.json", "1_Pooling/config.json", "code/deep/er.py"]
KEPT += ["2_Dense/config.json", "2_Dense/model.safetensors", "tokenizer.bin"]
DROPPED = ["pytorch_model.bin", "pytorch_model.bin.index.json", "onnx/config.json", "onnx/int8/model.onnx"]
DROPPED += [".gitattributes", ".git/HEAD", "code/__pycache__/er.pyc", "adapter_config.json"]


def add(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f'"{name}"')


def tree(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def source(tmp_path):
    bt.save({"a.weight": torch.ones(2, 32)}, tmp_path / "in", "dense", config={})
    return tmp_path / "in"


def test_everything_but_other_weights_is_carried(source, tmp_path):
    add(source, KEPT + DROPPED)
    (source / "code/circle").symlink_to(source)
    os.mkfifo(source / "pipe")
    (source / "notes.json").write_bytes("été".encode("latin-1"))
    (source / "empty.json").touch()
    expected = {name: (source / name).read_bytes() for name in [*KEPT, "notes.json", "empty.json"]}
    (source / "modules.json").write_text('"modules.json"', "utf-16")
    for flags in ([], ["--overwrite"]):
        notes = run("convert", source, out := source / "out", *flags)
        assert "not copied, as it holds other weights or too many files: onnx and 1 more" in notes
        found = tree(out)
        del found["config.json"], found["model.safetensors"]
        assert found == expected
        add(out, ["1_Pooling/stale.txt"])
    assert carried.carried(KEPT + DROPPED) == KEPT


def test_a_large_subfolder_stays_behind(source, tmp_path, monkeypatch):
    monkeypatch.setattr(carried, "MAX_SUBFOLDER_FILES", 2)
    add(source, ["data/1", "data/2", "data/3", "small/1", "small/2"])
    assert "too many files: data\n" in run("convert", source, tmp_path / "out")
    assert sorted(os.listdir(tmp_path / "out")) == ["config.json", "model.safetensors", "small"]


def test_named_chat_templates_survive_every_command(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(source := save_tiny_model(tmp_path / "in"))
    tokenizer.chat_template = templates = {"default": "a", "tool_use": "b"}
    tokenizer.save_pretrained(source)
    run("quantize", source, tmp_path / "q", "--format", "q8_0")
    run("shard", tmp_path / "q", tmp_path / "ranks", "--ranks", 2)
    run("merge", tmp_path / "ranks", tmp_path / "whole")
    bt.save(bt.load(tmp_path / "whole"), tmp_path / "saved")
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").chat_template == templates


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model", "1_Pooling/config.json"])
def test_an_input_that_cannot_be_read_is_not_blamed_on_the_output(name, source, tmp_path, monkeypatch):
    add(source, [name])
    tensors, real_open = bt.load(source), Path.open

    def failing_open(path, *args, **options):
        if path == source / name:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real_open(path, *args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", failing_open)
        assert f"{source / name}: it cannot be read (Input/output error)" in failure("convert", source, tmp_path / "a")
    (source / name).unlink()
    with pytest.raises(FileNotFoundError, match=f"{name}: it cannot be read"):
        bt.save(tensors, tmp_path / "a")
    with pytest.raises(ValueError, match="it cannot be read"), staged(tmp_path / "a", False, False, [source / name]):
        (source / name).read_bytes()
    assert os.listdir(tmp_path) == ["in"]
