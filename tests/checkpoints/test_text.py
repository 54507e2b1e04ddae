"""Text in a checkpoint's files and paths, and what the commands print of it."""

import json
import os
import shutil
import sys
import unicodedata

import pytest
import torch

import blocktensor as bt
from blocktensor_cli import terminal

from ..helpers import assert_same_tensors, contents, failure, run
from ..tiny_models import save_tiny_model

HIDDEN = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069\u200b\u2060\u2064\ufeff\ufff9\u3164\U000e0041\x9b"
ONLY_IN_PROSE = "\u200c\u200d\u200e\u200f\u061c\u00ad\ufe0f"
TEMPLATE = "{% for message in messages %}\n<\uff5cé\u2581\uff5c>{{ message.content }}\n{% endfor %}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    run("convert", save_tiny_model(folder / "dense", chat_template=TEMPLATE), folder / "m", "--max-shard-size", "200kB")
    (folder / "m/merges.txt").write_text("#version: 0.2\nĠ t\nâ Ģ\n", "utf-8")
    run("convert", folder / "m", folder / "m.gguf")
    return folder / "m"


def answer(model):
    return run("generate", model, "--max-new-tokens", 3).partition("\n\nsize")[0]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_files_as_editors_save_them(encoding, line_end, model, tmp_path):
    edited = shutil.copytree(model, tmp_path / "edited")
    for file in edited.iterdir():
        if file.suffix != ".safetensors":
            file.write_text(file.read_text("utf-8"), encoding, newline=line_end)
    run("convert", edited, tmp_path / "m.gguf")
    assert (tmp_path / "m.gguf").read_bytes() == model.with_suffix(".gguf").read_bytes()
    run("convert", edited, tmp_path / "m", "--max-shard-size", "200kB")
    for name, data in contents(model).items():
        copy = tmp_path / "m" / name
        assert (copy.read_bytes() if copy.suffix == ".safetensors" else copy.read_text("utf-8").encode()) == data
    assert answer(edited) == answer(model)


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        *((name, "cp1252") for name in ("config.json", "tokenizer_config.json", "chat_template.jinja", "merges.txt")),
        ("chat_template.jinja", "utf-16-le"),
        ("chat_template.jinja", "utf-16-be"),
    ],
)
def test_an_encoding_that_would_be_a_guess_is_refused(name, encoding, model, tmp_path):
    edited = shutil.copytree(model, tmp_path / "edited")
    (edited / name).write_text('{"a": "café"}' if encoding == "cp1252" else "{{ a }}", encoding)
    assert f"{name}: it is not text in UTF-8" in failure("convert", edited, tmp_path / "out")


@pytest.mark.parametrize("name", ["a.safetensors", "a.gguf"])
@pytest.mark.filterwarnings("ignore:save")
def test_inspect_hides_nothing_in_a_name(name, tmp_path):
    bt.save({f"a{each}b": torch.ones(1) for each in HIDDEN + ONLY_IN_PROSE}, tmp_path / name)
    printed, listed = run("inspect", tmp_path / name), run("inspect", tmp_path / name, "--json")
    assert printed.isascii()
    assert "a\\u202eb" in printed
    assert listed.isascii()
    assert "a\u202eb" in [each["name"] for each in json.loads(listed)["tensors"]]


def test_no_character_of_a_hidden_category_is_left_in_a_message():
    line = terminal.one_line("".join(map(chr, [*range(0x20000), *range(0xE0000, 0xE1000)])))
    assert not {unicodedata.category(each) for each in line} & {"Cc", "Cf", "Cs", "Zl", "Zp"}
    assert terminal.one_line("modèle 模型 نموذج 🙂") == "modèle 模型 نموذج 🙂"


@pytest.mark.parametrize("hidden", [*HIDDEN, "\udce9", "\r", "\u2028", "\U000e0041\U000e007f"], ids=ascii)
def test_prose_cannot_be_reordered_or_hide_text(hidden, capsys):
    terminal.emit(f"a{hidden}b")
    assert capsys.readouterr().out.replace("\\x0d", "\\r") == ascii(f"a{hidden}b")[1:-1]


def test_prose_keeps_what_its_script_needs(capsys):
    prose = (
        "مرحبا\u200f بالعالم \u0645\u06cc\u200c\u0631\u0648\u0645 \u06dd\u0661 ไป\u200bมา 葛\U000e0100\n"
        "👩\u200d💻 ❤\ufe0f\u200d🔥 1\ufe0f\u20e3 🏴\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f"
    )
    terminal.emit(prose)
    terminal.emit("a\ufe01\ufe02\ufe03")
    assert capsys.readouterr().out == prose + "a\ufe01\\ufe02\\ufe03"


@pytest.mark.parametrize("convention", ["blocktensor", "gguf"])
def test_a_name_that_is_not_unicode(convention, tmp_path):
    with pytest.raises(ValueError, match=r"^save: the name 'a\\udce9' is not valid Unicode"):
        bt.save({"a\udce9": torch.ones(1)}, tmp_path, convention)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_every_command_in_a_path_that_is_not_utf8(model, tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9 \xe2\x80\xae")
    source = shutil.copytree(model, folder / "m")
    (text := folder / f"{folder.name}.txt").write_text("some text " * 60)
    assert run("inspect", source) == run("inspect", model)
    assert answer(source) == answer(model)
    assert "caf\\udce9 \\u202e" in run("quantize", source, folder / "q", "--format", "q8_0", "--calibration", text)
    run("shard", folder / "q", folder / "ranks", "--ranks", 2)
    run("merge", folder / "ranks", folder / folder.name)
    assert contents(folder / folder.name) == contents(folder / "q")
    bt.save(bt.load(source), folder / f"{folder.name}.gguf")
    assert_same_tensors(bt.load(folder / f"{folder.name}.gguf"), bt.load(model.with_suffix(".gguf")))
    assert "caf\\udce9 \\u202e/none: there is no such file" in failure("inspect", folder / "none")
    run("eval", source, "--format", "q8_0", "--text", text, "--window-size", 8, "--report", folder / "a.html")
    page = (folder / "a.html").read_text("utf-8")
    assert (page.count("caf\\udce9 \\u202e"), "\u202e" in page) == (3, False)
