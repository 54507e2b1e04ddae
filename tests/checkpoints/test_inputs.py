"""No command touches a file that it reads."""

import shutil

import pytest

import blocktensor as bt
from blocktensor._checkpoint.files import locate

from ..helpers import contents, failure, run
from ..tiny_models import save_tiny_model

REFUSED = "would replace the input"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    run(
        "convert", save_tiny_model(folder / "dense", chat_template="{{ a }}"), folder / "m", "--max-shard-size", "200kB"
    )
    (folder / "m/hf_quant_config.json").write_text('{"quantization": {}}')
    return folder / "m"


@pytest.fixture
def model(original, tmp_path):
    for name in ("text.txt", "calibration.txt"):
        (tmp_path / name).write_text("some text " * 60)
    return shutil.copytree(original, tmp_path / "m")


def checkpoint_at(folder):
    """A folder that --overwrite would otherwise replace."""
    folder.mkdir(parents=True)
    (folder / "old.gguf").touch()
    return folder


def test_the_report_replaces_no_input(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    before = contents(model)
    arguments = ("eval", model, "--format", "q8_0", "--text", "~/text.txt", "--calibration", "~/calibration.txt")
    assert {"model.safetensors.index.json", "chat_template.jinja"} <= before.keys()
    for file in (*model.iterdir(), *tmp_path.glob("*.txt")):
        (link := tmp_path / f"{file.name}.html").symlink_to(file)
        for report in (file, link):
            assert REFUSED in failure(*arguments, "--report", report, "--overwrite")
    assert contents(model) == before


def test_a_report_that_cannot_be_written_fails_before_the_work(model, tmp_path):
    text = tmp_path / "text.txt"
    assert "cannot write" in failure("eval", model, "--format", "q8_0", "--text", text, "--report", text / "a.html")


@pytest.mark.parametrize("way", ["inside", "deep inside", "link to it", "link on the way", "folder link on the way"])
def test_calibration_text_in_the_output(way, model, tmp_path):
    out, text, given = checkpoint_at(tmp_path / "out"), tmp_path / "calibration.txt", tmp_path / "given.txt"
    if way == "link on the way":
        (out / "link").symlink_to("../calibration.txt")
        given.symlink_to("out/link")
    elif way == "folder link on the way":
        (out / "link").symlink_to(tmp_path)
        given = out / "link/calibration.txt"
    elif way == "link to it":
        given.symlink_to(text.rename(out / "a.txt"))
    else:
        given = text.rename((out if way == "inside" else checkpoint_at(out / "a/b")) / "a.txt")
    assert REFUSED in failure("quantize", model, out, "--format", "q8_0", "--calibration", given, "--overwrite")
    assert given.read_text().startswith("some text")


@pytest.mark.parametrize(
    "command", [("convert",), ("quantize", "--format", "q8_0"), ("shard", "--ranks", 2)], ids=lambda each: each[0]
)
def test_any_file_of_the_model_behind_a_link(command, model, tmp_path):
    (model / "hf_quant_config.json").unlink()
    blobs = checkpoint_at(tmp_path / "cache/blobs")
    (blobs.parent / "old.gguf").touch()
    for file in list(model.iterdir()):
        file.symlink_to(blob := file.rename(blobs / "blob"))
        for out in (blobs, blobs.parent):
            assert REFUSED in failure(command[0], model, out, *command[1:], "--overwrite"), file
        blob.replace(file)


def test_save_knows_its_inputs_from_any_working_directory(model, monkeypatch):
    monkeypatch.chdir(model.parent)
    tensors = bt.load("m")
    monkeypatch.chdir(model)
    with pytest.raises(ValueError, match=REFUSED):
        bt.save(tensors, ".", overwrite=True)


def test_an_input_in_what_a_killed_writer_left(model, tmp_path):
    draft = shutil.copytree(model, tmp_path / ".out.partial-abcdefgh/new")
    run("convert", draft, tmp_path / "out")
    assert contents(draft) == contents(model)


def test_a_hub_name_is_no_path_in_the_working_directory(model, tmp_path, monkeypatch):
    monkeypatch.setattr(locate, "_from_hub", lambda *arguments: locate.locate(model))
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    run("convert", "owner/model", ".")
    assert bt.load(".").keys() == bt.load(model).keys()
