import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import blocktensor as bt
from blocktensor._models.generate import engine
from blocktensor_cli import main, terminal

from ..fit import zoo
from ..helpers import run
from ..tiny_models import save_tiny_model

COMMAND = str(Path(sys.executable).with_name("blocktensor"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("a modèl"))


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["generate", "--help"], ["convert", "--help"]])
def test_help_and_version_do_not_import_torch(arguments):
    result = subprocess.run(
        [COMMAND, *arguments], env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0
    assert "blocktensor_cli" in result.stderr
    assert "torch" not in result.stderr
    assert result.stdout.startswith("usage: " if "--help" in arguments else f"blocktensor {bt.__version__}")


def test_generate(folder, capsys):
    assert main(["generate", folder, "--format", "mxfp4", "--prompt", "hi", "--max-new-tokens", "9"]) == 0
    out, err = capsys.readouterr()
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    bt.quantize_model(model, "mxfp4")
    ids = model.generate(**tokenizer("hi", return_tensors="pt"), max_new_tokens=9)[0, 2:]
    text, report = out.rsplit("\n\n", 1)
    capsys.readouterr()
    terminal.emit(tokenizer.decode(ids))
    assert text == capsys.readouterr().out
    assert re.fullmatch(
        r"size: +435\.5 kB -> 59\.0 kB in mxfp4\nspeed: +[\d.]+ tokens/s, first of 9 tokens after [\d.]+ s\n"
        rf"kernels: {re.escape(str(bt.backend_info()))}, \d+ threads?\n",
        report,
    )
    assert err == ""


def test_the_chat_template_is_used(tmp_path):
    template = "{% for m in messages %}<{{ m.content }}>{% endfor %}{% if add_generation_prompt %}!{% endif %}"
    tokenizer = AutoTokenizer.from_pretrained(save_tiny_model(tmp_path, chat_template=template))
    assert tokenizer.decode(engine.encode_prompt(tokenizer, "hi")[0]) == "<hi>!"


def test_generation_stops_at_the_end_of_the_context(tmp_path, capsys):
    folder = save_tiny_model(tmp_path, "gpt2")
    assert main(["generate", folder, "--prompt", "x" * 60]) == 0
    assert "of 4 tokens" in capsys.readouterr().out
    assert_fails(capsys, [folder, "--prompt", "x" * 64], "context is 64")


@pytest.mark.slow
def test_a_hub_model(hub_model):
    result = subprocess.run([COMMAND, "generate", hub_model, "--max-new-tokens", "12"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "Paris" in result.stdout


def assert_fails(capsys, arguments, message):
    capsys.readouterr()
    try:
        status = main(["generate", *arguments])
    except SystemExit as stop:
        status = stop.code
    out, err = capsys.readouterr()
    assert status in (1, 2)
    assert out == ""
    assert re.fullmatch(rf"blocktensor generate: .*{message}.*\n", err)


def test_bad_arguments(folder, tmp_path, capsys):
    assert_fails(capsys, [folder, "--format", "fp3"], "unknown format 'fp3'; use one of mxfp8_e4m3")
    assert_fails(capsys, [folder, "--max-new-tokens", "0"], "not a positive whole number")
    assert_fails(capsys, [folder, "--prompt", ""], "has no tokens")
    assert_fails(capsys, [str(tmp_path / "absent")], "no such file or folder")
    assert_fails(capsys, [str(tmp_path)], "holds no .safetensors or .gguf file")
    assert_fails(capsys, ["not a name"], "not a name: there is no such file or folder")


def test_damaged_models(tmp_path, capsys):
    folder, weights = save_tiny_model(tmp_path), tmp_path / "model.safetensors"
    save_file({name: t for name, t in load_file(weights).items() if "1.mlp.up" not in name}, tmp_path / "fewer")
    (tmp_path / "fewer").replace(weights)
    assert_fails(capsys, [folder], "lacks 1 weights, such as model.layers.1.mlp.up_proj.weight")
    weights.write_bytes(b"junk")
    assert_fails(capsys, [folder], "model.safetensors: it is neither safetensors nor GGUF")


def test_text_cannot_drive_the_terminal(capsys):
    terminal.emit("a\x1b[2J\tb\n")
    terminal.report("c\n\x07d")
    assert capsys.readouterr() == ("a\\x1b[2J\tb\n", "c \\x07d\n")


@pytest.mark.parametrize("name", ["bert", "whisper"])
def test_a_model_that_continues_no_text_is_refused(name, tmp_path, capsys):
    assert_fails(capsys, [str(zoo.save(name, tmp_path))], "does not generate text from text")


@pytest.mark.parametrize("as_list", [False, True])
def test_stop_strings_in_the_generation_config(as_list, tmp_path):
    arguments = ("generate", save_tiny_model(tmp_path), "--max-new-tokens", 40, "--prompt", "hello")
    whole = run(*arguments).partition("\n\nsize:")[0]
    stop = re.search("[A-Z]", whole[:-1])[0]
    (tmp_path / "generation_config.json").write_text(json.dumps({"stop_strings": [stop] if as_list else stop}))
    assert run(*arguments).partition("\n\nsize:")[0] == whole[: whole.index(stop) + 1]
