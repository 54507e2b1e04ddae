"""A write that fails at any byte is reported, and leaves the old output as it was."""

import json
import os
import resource
from contextlib import contextmanager

import pytest
import torch

import blocktensor as bt
from blocktensor._checkpoint.safetensors import sink

from ..helpers import contents, failure, run
from ..tiny_models import save_tiny_model
from .test_lookups import sample

pytestmark = pytest.mark.filterwarnings("ignore")


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def offsets(size):
    """Spread over a file, and dense near its end, where the last bytes may still wait in a buffer."""
    ends = (size - gap for gap in (1, 2, 31, 33, 100, 500, 2000, 4095, 4097, 8193) if gap < size)
    return sorted({*range(0, size, size // 6), *ends})


@pytest.mark.parametrize(
    ("out", "convention", "name"),
    [
        ("a.safetensors", "blocktensor", "nvfp4"),
        ("a.gguf", "gguf", "q8_0"),
        ("a.gguf", "gguf", "nvfp4"),
        ("a", "gguf", "mxfp4"),
        ("a", "blocktensor", "int4"),
        ("a", "compressed-tensors", "int4"),
        ("a", "fp8", "fp8_block"),
        ("a", "dense", "q8_0"),
    ],
)
@pytest.mark.parametrize("budget", [0, sink.MEMORY_BUDGET], ids=["scratch file", "memory"])
def test_weights(out, convention, name, budget, tmp_path, monkeypatch):
    monkeypatch.setattr(sink, "MEMORY_BUDGET", budget)
    tensors, path = sample(name) | {"z": torch.ones(512)}, tmp_path / out  # no padding follows the last tensor
    bt.save(tensors, path, convention)
    folder = path if path.is_dir() else tmp_path
    before = contents(folder)
    size = max(map(len, before.values()))
    for limit in offsets(size):
        with pytest.raises(OSError, match="cannot write"), files_of_at_most(limit):
            bt.save(tensors, path, convention, overwrite=True)
        assert (contents(folder), os.listdir(tmp_path)) == (before, [out]), limit
    with files_of_at_most(size):
        bt.save(tensors, path, convention, overwrite=True)
    assert contents(folder) == before


def assert_fails_at_any_offset(largest, *arguments):
    run(*arguments)
    before = contents(arguments[2])
    assert largest in max(before, key=lambda name: len(before[name]))
    for limit in offsets(max(map(len, before.values()))):
        with files_of_at_most(limit):
            line = failure(*arguments, "--overwrite")
        assert "cannot write" in line
        assert contents(arguments[2]) == before, limit


@pytest.mark.parametrize("largest", ["index.json", "config.json", "tokenizer.json", "tokenizer.model"])
def test_the_files_beside_the_weights(largest, tmp_path):
    """The limit is per file, so each one in turn is made the largest."""
    bt.save({f"layer.{index}": torch.ones(1) for index in range(8)}, source := tmp_path / "in", config={})
    if largest != "index.json":
        (source / largest).write_text(json.dumps({"filler": "x" * 20_000}))
    assert_fails_at_any_offset(largest, "convert", source, tmp_path / "out", "--max-shard-size", 1)


def test_shard_merge_and_a_model_in_gguf(tmp_path):
    run("quantize", save_tiny_model(tmp_path / "dense"), tmp_path / "q", "--format", "q8_0")
    assert_fails_at_any_offset("rank", "shard", tmp_path / "q", tmp_path / "ranks", "--ranks", 2)
    assert_fails_at_any_offset("model", "merge", tmp_path / "ranks", tmp_path / "merged")
    assert_fails_at_any_offset("gguf", "convert", tmp_path / "q", tmp_path / "gguf", "--to", "gguf")


def test_the_report(tmp_path, monkeypatch, capsys):
    from blocktensor._models.evaluate import evaluation, report
    from blocktensor_cli import main

    (text := tmp_path / "a.txt").write_text("some text " * 9)
    (out := tmp_path / "out").mkdir()
    (out / "a.html").write_text("old")
    score = evaluation.Score("q8_0", 8.5, 1, 0.1, 0.1, 1.0, 1.0, None, {})
    monkeypatch.setattr(evaluation, "evaluate", lambda *args, **options: [score] * 2)
    monkeypatch.setattr(report, "page", lambda *args: "x" * 20_000)
    arguments = ["eval", save_tiny_model(tmp_path / "m"), "--format", "q8_0", "--text", str(text), "--window-size", "8"]
    for limit in (10_000, 19_500, 19_999):
        with files_of_at_most(limit):
            assert main([*arguments, "--report", str(out / "a.html"), "--overwrite"]) == 1
        assert f"cannot write {out / 'a.html'}" in capsys.readouterr().err
        assert contents(out) == {"a.html": b"old"}


@pytest.mark.parametrize("out", ["a", "a.safetensors", "a.gguf"])
def test_a_failure_that_only_fsync_reports(out, tmp_path, monkeypatch):
    bt.save({"old": torch.ones(1)}, tmp_path / out)
    monkeypatch.setattr(os, "fsync", lambda descriptor: os.write(-1, b""))
    with pytest.raises(OSError, match="cannot write"):
        bt.save({"new": torch.ones(1)}, tmp_path / out, overwrite=True)
    assert list(bt.load(tmp_path / out)) == ["old"]
