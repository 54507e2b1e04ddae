"""Output appears whole or not at all."""

import os
import signal
import subprocess
import sys

import pytest
import torch

import blocktensor as bt

from ..helpers import contents, failure, run, varied


@pytest.fixture
def source(tmp_path):
    bt.save({f"{index}.weight": bt.quantize(varied(256, 256), "mxfp4") for index in range(8)}, tmp_path / "in")
    return tmp_path / "in"


def convert_with(setup, *arguments):
    script = f"{setup}\nimport sys, blocktensor_cli\nsys.exit(blocktensor_cli.main(sys.argv[1:]))"
    return subprocess.run(
        [sys.executable, "-c", script, "convert", *map(str, arguments)], capture_output=True, text=True
    )


@pytest.mark.parametrize("name", ["out", "out.safetensors", "out.gguf"])
def test_an_output_is_replaced_only_on_request(name, source, tmp_path):
    out = tmp_path / "new folder" / name
    run("convert", source, out)
    assert "the output exists; choose another, or replace it with --overwrite" in failure("convert", source, out)
    with pytest.raises(FileExistsError, match=r"^save: "):
        bt.save({}, out)
    assert len(bt.load(out)) == 8
    bt.save({"a": torch.ones(1)}, source, overwrite=True)
    run("convert", source, out, "--overwrite")
    assert list(bt.load(out)) == ["a"]
    assert os.listdir(out.parent) == [name]


def test_files_get_the_usual_permissions(source):
    (source / "plain").touch()
    assert (source / "model.safetensors").stat().st_mode == (source / "plain").stat().st_mode


def test_the_input_is_never_replaced(source, tmp_path):
    before, file = contents(source), source / "model.safetensors"
    (tmp_path / "link").symlink_to(source)
    os.link(file, tmp_path / "hard.safetensors")
    for given, out in [
        *(
            (source, out)
            for out in (source, source / ".", file, tmp_path, tmp_path / "link", tmp_path / "hard.safetensors")
        ),
        *((file, out) for out in (source, file)),
    ]:
        assert "would replace the input" in failure("convert", given, out, "--overwrite")
    with pytest.raises(ValueError, match="would replace the input"):
        bt.save(bt.load(source), source, overwrite=True)
    assert contents(source) == before


def test_a_folder_of_other_things_is_not_replaced(source, tmp_path):
    (tmp_path / "papers").mkdir()
    (tmp_path / "papers/thesis.tex").write_text("years")
    assert "holds no checkpoint" in failure("convert", source, tmp_path / "papers", "--overwrite")
    assert "is no folder" in failure("convert", source, tmp_path / "papers/thesis.tex", "--overwrite")
    assert contents(tmp_path / "papers") == {"thesis.tex": b"years"}


@pytest.mark.parametrize("name", ["out", "out.gguf"])
@pytest.mark.slow
def test_a_full_disk_leaves_the_old_output(name, source, tmp_path):
    bt.save({"old": torch.ones(1)}, tmp_path / name, config=None) if name == "out" else run(
        "convert", source, tmp_path / name
    )
    before = list(bt.load(tmp_path / name))
    result = convert_with(
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000,) * 2)",
        source,
        tmp_path / name,
        "--overwrite",
    )
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert f"cannot write {tmp_path / name} (" in result.stderr
    assert sorted(os.listdir(tmp_path)) == ["in", name]
    assert list(bt.load(tmp_path / name)) == before


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.slow
def test_a_kill_leaves_no_output_and_the_next_run_tidies_up(number, source, tmp_path):
    kill_at_the_end = f"import os; os.fsync = lambda descriptor: os.kill(os.getpid(), {int(number)})"
    assert convert_with(kill_at_the_end, source, tmp_path / "out").returncode in (-number, 128 + number)
    assert not (tmp_path / "out").exists()
    assert len(os.listdir(tmp_path)) == 1 + (number == signal.SIGKILL)
    run("convert", source, tmp_path / "out")
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]
