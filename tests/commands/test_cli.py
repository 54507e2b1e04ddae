import io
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
    with_template, without = save_tiny_model(tmp_path / "a", chat_template=template), save_tiny_model(tmp_path / "b")
    assert (
        answer(with_template, "--prompt", "hi")
        == answer(without, "--prompt", "<hi>!")
        != answer(without, "--prompt", "hi")
    )


def answer(folder, *flags):
    return run("generate", folder, "--max-new-tokens", 6, *flags).partition("\n\nsize:")[0]


def test_sampling_flags(folder):
    flags = ("--temperature", 2, "--top-k", 100, "--top-p", 0.99, "--min-p", 0.001, "--seed")
    assert answer(folder, *flags, 0) == answer(folder, *flags, 0) != answer(folder, *flags, 1)
    assert answer(folder, "--top-k", 1, "--device", "cpu") == answer(folder, "--temperature", 0) == answer(folder)


def test_the_size_of_the_cache_is_shown(tmp_path):
    out = run(
        "generate", save_tiny_model(tmp_path, "wide"), "--prompt", "x" * 99, "--max-new-tokens", 2, "--cache", "q8_0"
    )
    assert f"\ncache:   {100 * 2 * 2 * 4 * 34 / 1000} kB in q8_0\n" in out


@pytest.mark.slow
@pytest.mark.parametrize("typed", [b"one\n\ntwo\n", b"\xef\xbb\xbfone\r\ntwo", b"one\rtwo\r"])
def test_chat(typed, tmp_path, monkeypatch, capsys):
    template = "{% for m in messages %}<{{ m.role[0] }}{{ m.content }}>{% endfor %}<a"
    bt.quantize_model(model := bt.load_model(save_tiny_model(tmp_path, chat_template=template)), "q8_0")
    generator, history, answers = bt.Generator(model), "", []
    for message in ("zero", "one", "two"):
        generator.reset()
        answers.append("".join(generator.stream(history := f"{history}<u{message}><a", max_new_tokens=6)))
        history += f"{answers[-1]}>"
    capsys.readouterr()
    terminal.emit("\n\n".join(answers))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed), "utf-8"))
    assert answer(tmp_path, "--chat", "--prompt", "zero") == capsys.readouterr().out
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("one".encode("utf-16")), "utf-8"))
    assert_fails(capsys, [str(tmp_path), "--chat"], "stdin is not text in utf-8")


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
    assert_fails(capsys, [folder, "--top-p", "1.5"], "not a number from 0 to 1")
    assert_fails(capsys, [folder, "--temperature", "nan"], "not a number of at least 0")
    assert_fails(capsys, [folder, "--cache", "q9"], "--cache: .*'q9'")
    assert_fails(capsys, [folder, "--device", "gpu"], "cannot use the device 'gpu'")
    assert_fails(capsys, [folder, "--chat"], "has no chat template")
    assert_fails(capsys, [folder, "--chat", "--ranks", "2"], "needs a single process")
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
