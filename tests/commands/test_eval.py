import json
import math
import re

import gguf
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoTokenizer

import blocktensor as bt
from blocktensor._models.evaluate import evaluation

from ..helpers import ROOT, failure, run
from ..tiny_models import save_overflowing_model, save_tiny_model, tiny_model

TEXT = "Ünïcode first.\n" + (ROOT / "LICENSE").read_text()[:700]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eval") / "<b>modèl & $x$"
    save_tiny_model(folder)
    (folder / "text.txt").write_text(TEXT, "utf-8")
    return folder


def scores(folder, text, *flags):
    result = json.loads(run("eval", folder, "--text", text, "--window-size", 65, "--windows", 3, "--json", *flags))
    for each in (result["original"], *result["formats"]):
        assert each.pop("tokens_per_second") > 0
    return result


def test_the_figures_are_those_of_torch(folder):
    result = scores(folder, folder / "text.txt", "--format", "mxfp4,q8_0", "--skip", "embed_tokens")
    ids = torch.tensor(AutoTokenizer.from_pretrained(folder).encode(TEXT))[:715].view(11, 65)[[0, 3, 6]]
    original, model = tiny_model("llama"), tiny_model("llama")
    summary = bt.quantize_model(model, "mxfp4", skip="embed_tokens")
    with torch.no_grad():
        theirs, ours = (each(ids, labels=ids) for each in (original, model))
    p, q = (each.logits[:, :-1].log_softmax(-1) for each in (theirs, ours))
    divergences = F.kl_div(q, p, reduction="none", log_target=True).sum(-1)
    first, second = result["formats"]
    assert list(first.pop("layer_errors")) == ["model.layers.0", "model.layers.1"]
    expected = {
        "bits_per_weight": 4.256,
        "bytes": summary.bytes_after,
        "kl": float(divergences.mean()),
        "kl_standard_error": float(divergences.reshape(12, 16).mean(1).std()) / 12**0.5,
        "perplexity": float(ours.loss.exp()),
        "top1_agreement": float((p.argmax(-1) == q.argmax(-1)).float().mean()),
    }
    assert first.pop("format") == "mxfp4"
    assert first == pytest.approx(expected, rel=1e-3)
    assert second["kl"] < first["kl"] / 50
    assert (result["original"]["kl"], result["original"]["top1_agreement"]) == (0, 1)
    assert result["original"]["perplexity"] == pytest.approx(float(theirs.loss.exp()), rel=1e-4)


@pytest.mark.slow
def test_the_cost_of_a_cache(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, "utf-8")
    ids = torch.tensor(AutoTokenizer.from_pretrained(save_tiny_model(tmp_path, "wide")).encode(TEXT))
    ids, model = ids[:715].view(11, 65)[[0, 3, 6]], tiny_model("wide")
    with torch.no_grad():
        p = model(ids).logits[:, :-1].log_softmax(-1)
        for flags in ((), ("--format", "q8_0")):
            if flags:
                bt.quantize_model(model, "q8_0")
            q = model(ids, cache=bt.KVCache(model.config, "q8_0,q4_0")).logits[:, :-1].log_softmax(-1)
            result = scores(tmp_path, tmp_path / "text.txt", "--cache", "q8_0,q4_0", "--device", "cpu", *flags)
            (score,) = result["formats"]
            assert score["kl"] == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=0.05)
            assert (result["cache"], result["original"]["kl"]) == ("q8_0,q4_0", 0)
    assert "nothing to measure" in failure("eval", tmp_path, "--text", tmp_path / "text.txt")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_encodings_and_line_ends_give_the_same_figures(encoding, folder, tmp_path):
    (tmp_path / "a.txt").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert scores(folder, tmp_path / "a.txt", "--format", "int4") == scores(
        folder, folder / "text.txt", "--format", "int4"
    )


def test_existing_files_are_measured_beside_the_formats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (text := tmp_path / "text.txt").write_text(TEXT, "utf-8")
    names = ["_$a$ <i>模型.gguf", "for vllm"]
    run("quantize", save_tiny_model(tmp_path / "in", "wide"), names[0], "--format", "q4_0")
    run("quantize", "in", names[1], "--format", "q8_0", "--to", "compressed-tensors")
    result = scores("in", text, "--format", "q4_0", "--against", *names, "--report", "a.html")
    fresh, stored, served = result["formats"]
    assert [stored.pop("format"), served["format"], fresh.pop("format")] == [*names, "q4_0"]
    assert stored.pop("layer_errors") == pytest.approx(fresh.pop("layer_errors"))
    assert stored.pop("bytes") == sum(each.n_bytes for each in gguf.GGUFReader(names[0]).tensors)
    assert stored == pytest.approx({key: fresh[key] for key in stored}, rel=1e-3)
    assert 0 < served["kl"] < stored["kl"] / 20
    page = (tmp_path / "a.html").read_text("utf-8")
    assert page.count("_$a$ &lt;i&gt;模型.gguf") == 3  # in the table and in both legends
    assert "<i>" not in page
    run("quantize", "in", "k.gguf", "--format", "q4_k")  # whose scales are smaller in the file than in memory
    (mixed,) = scores("in", text, "--against", "k.gguf")["formats"]
    assert mixed["bytes"] == sum(each.n_bytes for each in gguf.GGUFReader("k.gguf").tensors)
    arguments = ("eval", "in", "--text", text, "--against")
    assert "would replace the input" in failure(*arguments, names[0], "--report", names[0], "--overwrite")
    (model := tiny_model("wide")).resize_token_embeddings(300)
    model.save_pretrained("larger")
    assert "predicts 300 tokens, and the original 256" in failure(*arguments, "larger")
    save_tiny_model(tmp_path / "swapped", "wide")
    tokens = (tmp_path / "swapped/tokenizer.json").read_text("utf-8")
    (tmp_path / "swapped/tokenizer.json").write_text(
        tokens.replace('"!": 0', '"!": 2').replace('"#": 2', '"#": 0'), "utf-8"
    )
    assert "its tokens have other ids" in failure(*arguments, "swapped")


def test_the_table_and_the_report(folder, tmp_path):
    arguments = (
        "eval",
        folder,
        "--text",
        folder / "text.txt",
        "--format",
        "nvfp4, mxfp8",
        "--report",
        tmp_path / "a.html",
    )
    lines = run(*arguments, "--calibration", folder / "text.txt").splitlines()
    assert [line.split()[0] for line in lines[:4]] == ["format", "original", "nvfp4", "mxfp8"]
    assert lines[-1] == "Measured on 1 x 512 tokens of text.txt, calibrated on text.txt."
    page = (tmp_path / "a.html").read_text("utf-8")
    assert "&lt;b&gt;modèl &amp; $x$" in page
    assert "<b>" not in page
    assert page.count("<svg") == 2
    assert f"<td>{lines[2].split()[4]}</td>" in page
    assert not re.search(r"<script|(src|href)=\"(?!#|data:)", page)
    assert "the output exists" in failure(*arguments)
    assert "would replace the input" in failure(*arguments[:-1], folder / "text.txt", "--overwrite")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "too short, with 0 tokens"),
        (b"Hello", "5 tokens; give at least 512"),
        (bytes(range(256)) * 9, "not text in UTF-8, UTF-16"),
        (None, "cannot read"),
    ],
)
def test_bad_text(data, message, folder, tmp_path):
    if data is not None:
        (tmp_path / "a.txt").write_bytes(data)
    assert message in failure("eval", folder, "--format", "mxfp4", "--text", tmp_path / "a.txt")


def test_an_original_whose_logits_are_not_finite_is_an_error(folder, tmp_path):
    save_tiny_model(tmp_path)
    model = tiny_model("llama")
    model.model.norm.weight.data[3] = math.nan
    model.save_pretrained(tmp_path)
    assert "logits hold NaN or Inf" in failure("eval", tmp_path, "--format", "q8_0", "--text", folder / "text.txt")


def test_a_format_whose_logits_are_not_finite_has_no_figures(folder, tmp_path, capsys):
    save_tiny_model(tmp_path)
    model = tiny_model("llama")
    model.model.layers[1].mlp.down_proj.weight.data[0, 0] = 1e8  # more than q8_0's float16 scale can reach
    model.save_pretrained(tmp_path)
    flags = ("--format", "q8_0,mxfp8", "--scale-rule", "published", "--report", tmp_path / "a.html")
    broken, sound = json.loads(run("eval", tmp_path, "--text", folder / "text.txt", "--json", *flags))["formats"]
    figures = ("kl", "kl_standard_error", "perplexity", "top1_agreement", "tokens_per_second")
    assert all(broken[name] is None and sound[name] is not None for name in figures)
    assert "warning: q8_0 has no figures" in capsys.readouterr().err


def test_a_model_that_overflows_float16_has_a_quality_but_no_speed(folder, tmp_path, capsys):
    arguments = ("eval", save_overflowing_model(tmp_path), "--text", folder / "text.txt", "--format", "q8_0", "--json")
    (score,) = json.loads(run(*arguments))["formats"]
    assert score["kl"] > 0
    assert score["tokens_per_second"] is None
    assert "overflow float16" in capsys.readouterr().err


def test_masked_tokens_do_not_spoil_the_figures(tmp_path):
    model, window = tiny_model("llama"), torch.randint(9, 256, (1, 33))
    model.lm_head.register_forward_hook(lambda module, args, logits: logits.index_fill(-1, torch.arange(9), -math.inf))
    with (tmp_path / "scratch").open("w+b") as scratch:
        figures = evaluation.quality(model, [window], scratch, is_original=True)
    assert all(map(math.isfinite, figures))
