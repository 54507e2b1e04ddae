"""An existing folder is filled, and neither a kill nor another writer can leave a false checkpoint in it."""

import errno
import itertools
import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import blocktensor as bt
from blocktensor._checkpoint.files.output import staged

from ..helpers import contents, run

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

STEPS = ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "fcntl.flock")
NOBODY = 65534


def save(path, version, shards=2, **options):
    tensors = {str(index): torch.full([2], version) for index in range(shards)}
    bt.save(tensors, path, config={"version": version}, max_shard_size=1, **options)


def version_in(path):
    """None if nothing loads. What loads must be all of one version."""
    try:
        tensors = bt.load(path)
    except ValueError:
        return None
    assert {int(each[0]) for each in tensors.values()} == {tensors.config["version"]}
    return tensors.config["version"]


def in_child(action):
    """The exit status of a forked process."""
    if not (child := os.fork()):
        try:
            action()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def is_killed_at(step, action):
    """Run `action` in a process that dies just before it changes a folder or takes a lock for the `step`th time."""

    def doomed():
        count = itertools.count()
        sys.addaudithook(lambda event, details: event in STEPS and next(count) == step and os._exit(9))
        action()

    status = in_child(doomed)
    assert status in (0, 9)
    return status == 9


@pytest.mark.parametrize("is_empty", [True, False])
@pytest.mark.parametrize("convention", ["blocktensor", "gguf"])
def test_the_folder_stays_the_same_one(is_empty, convention, tmp_path, monkeypatch):
    bt.save({"new": torch.ones(1)}, tmp_path / "in")
    (out := tmp_path / "out").mkdir(0o710)
    (out / "lost+found").mkdir()
    if not is_empty:
        save(out, 1)
        (out / "notes").mkdir()
    before = out.stat()
    monkeypatch.chdir(out)
    run("convert", tmp_path / "in", ".", "--to", convention, *["--overwrite"] * (not is_empty))
    assert sorted(os.listdir()) == ["lost+found", "model.gguf" if convention == "gguf" else "model.safetensors"]
    assert (out.stat().st_ino, out.stat().st_mode, list(bt.load("."))) == (before.st_ino, before.st_mode, ["new"])


def test_a_replaced_file_keeps_its_mode(tmp_path):
    bt.save({}, path := tmp_path / "a.safetensors")
    path.chmod(0o600)
    bt.save({}, path, overwrite=True)
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_mount_point(tmp_path, monkeypatch):
    rename = os.rename

    def within_one_mount(source, target):
        if (tmp_path in Path(source).parents) != (tmp_path in Path(target).parents) or tmp_path in (source, target):
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        rename(source, target)

    monkeypatch.setattr(os, "rename", within_one_mount)
    save(tmp_path, 1)
    save(tmp_path, 2, overwrite=True)
    assert version_in(tmp_path) == 2


def test_a_folder_in_a_read_only_parent(tmp_path):
    save(tmp_path, 0)  # imports all that is needed, while the package can still be read
    with tempfile.TemporaryDirectory() as parent:
        (out := Path(parent, "out")).mkdir()
        out.chmod(0o777)
        os.chmod(parent, 0o555)

        def twice():
            if os.getuid() == 0:  # root may write anywhere
                os.setuid(NOBODY)
            save(out, 1)
            save(out, 2, overwrite=True)

        assert (in_child(twice), version_in(out)) == (0, 2)


@pytest.mark.parametrize(
    ("start", "shards"), [("absent", 2), ("empty", 1), ("empty", 2), ("full", 1), ("full", 2)], ids=str
)
@pytest.mark.covering(start=["full"], shards=[2])
def test_a_kill_at_any_step(start, shards, tmp_path):
    save(tmp_path / "new", 2, shards)
    out, old = tmp_path / "parent/out", None
    for step in itertools.count():
        shutil.rmtree(out.parent, ignore_errors=True)
        (out.parent if start == "absent" else out).mkdir(parents=True)
        if start == "full":
            save(out, 1)
            old = contents(out)
        if not is_killed_at(step, lambda: save(out, 2, shards, overwrite=True)):
            break
        found = version_in(out)
        with suppress(FileExistsError):
            save(out, 2, shards)
        assert os.listdir(out.parent) == ["out"]
        assert contents(out) == (old if old and found != 2 else contents(tmp_path / "new")), step
    assert step > 4


def half_filled(out):
    """As a kill leaves it when the new config has arrived, but not the weights."""
    for step in itertools.count():
        shutil.rmtree(out, ignore_errors=True)
        save(out, 1)
        assert is_killed_at(step, lambda: save(out, 2, overwrite=True))
        if (out / "config.json").exists() and "2" in (out / "config.json").read_text():
            return out


def test_a_kill_while_the_old_files_are_put_back(tmp_path):
    save(tmp_path / "old", 1)
    half_filled(tmp_path / "half")

    def refused():
        with pytest.raises(FileExistsError):
            save(out, 3)

    for step in itertools.count():
        out = shutil.copytree(tmp_path / "half", tmp_path / str(step))
        if not is_killed_at(step, refused):
            break
        assert version_in(out) in (None, 1)
        refused()
        assert contents(out) == contents(tmp_path / "old")


def test_what_was_put_there_after_a_kill_is_left_alone(tmp_path):
    save(tmp_path / "other", 300)
    out = shutil.copytree(tmp_path / "other", half_filled(tmp_path / "out"), dirs_exist_ok=True)
    with pytest.raises(FileExistsError):
        save(out, 3)
    assert contents(out) == contents(tmp_path / "other")


@pytest.mark.parametrize("error", [PermissionError, KeyboardInterrupt])
def test_a_rename_that_fails_brings_the_old_files_back(error, tmp_path, monkeypatch):
    save(tmp_path, 1)
    before, rename = contents(tmp_path), os.rename
    for step in range(1 + 2 * len(before)):
        count = itertools.count()

        def failing(source, target, step=step, count=count):
            if next(count) == step:
                raise error
            rename(source, target)

        monkeypatch.setattr(os, "rename", failing)
        with pytest.raises((OSError, KeyboardInterrupt)):
            save(tmp_path, 2, overwrite=True)
        assert contents(tmp_path) == before


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_live_writer_is_left_alone(exists, overwrite, tmp_path):
    out = tmp_path if exists else tmp_path / "out"
    with suppress(FileExistsError), staged(out, False, overwrite) as draft:
        (draft / "model.gguf").write_text("slow")
        save(out, 1)
        assert contents(draft) == {"model.gguf": b"slow"}
    assert contents(out) == {"model.gguf": b"slow"} if overwrite else version_in(out) == 1


@pytest.mark.parametrize("overwrite", [False, True])
def test_writers_take_turns(overwrite, tmp_path):
    def attempt(out, version):
        with suppress(FileExistsError):
            save(out, version, 1 + version % 3, overwrite=overwrite)
            return version

    with ThreadPoolExecutor(6) as threads:
        for out in (tmp_path / str(index) for index in range(8)):
            winners = set(threads.map(attempt, [out] * 6, range(1, 7))) - {None}
            assert version_in(out) in winners
            assert len(winners) == (6 if overwrite else 1)
    assert not list(tmp_path.rglob(".*"))


def test_a_long_name(tmp_path):
    save(out := tmp_path / ("é" * 125), 1)
    assert version_in(out) == 1
