"""Reading text files, and cutting them into windows of tokens."""

import random
import struct
import zlib

import pytest
import torch
import transformers as tf
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from blocktensor._models.corpus import text, tokens

from ..helpers import ROOT

LICENSE = (ROOT / "LICENSE").read_text()
WESTERN = {
    "English": "The café’s “special” costs €4 – that isn’t much.\n",  # noqa: RUF001
    "French": "Où est passé le garçon qui rêvait d'être à Noël chez sa mère ?\n",
    "German": "Die Größe der Häuser überrascht jeden, der die Straße entlanggeht.\n",
    "Spanish": "¿Cuándo llegará el niño? Mañana, según dijo su tía.\n",
}
PROSE = WESTERN | {
    "Russian": "Привет, мир. Это обычный текст.\n",
    "Greek": "Το πλοίο φεύγει αύριο νωρίς το πρωί.\n",  # noqa: RUF001
    "Hindi": "आज मौसम बहुत अच्छा है और हम बाहर जाएंगे।\n",
    "Chinese": "今天的天气很好。我们一起去公园看看。",
    "Japanese": "明日は朝から雨が降るそうです。\n",
}
ODD = {
    "colours": "\x1b[31mERROR\x1b[0m the disk is full\n",
    "emoji": "😀🎉 ok 👍🏽\n",
    "mathematics": "∀x∈S: ∑λ≤∫β²→∞\n",
    "boxes": "┌──┬──┐\n│a │b │\n",
    "accents": "éèêë àâä ÉÈÊ\n",
    "punctuation": "{[(<>)]};;!?#$%&*\n",
    "a wrong declaration": "# coding: cp1252\nvoilà\n",
    "mojibake": "cafÃ© au lait\n",
    "zeros after lines": "The record ends with a zero.\0\n",
}


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "a.txt").write_bytes(data)
        return text.read_text("--text", tmp_path / "a.txt")

    return read


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("language", PROSE)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
def test_unicode_with_any_line_ends(read, language, encoding):
    for repeats, line_end in ((2, "\n"), (21, "\r\n"), (400, "\r")):
        assert read((PROSE[language] * repeats).replace("\n", line_end).encode(encoding)) == PROSE[language] * repeats


@pytest.mark.parametrize("language", WESTERN)
def test_windows_1252_is_read_with_a_warning(read, language):
    for sample in (WESTERN[language] * 2, WESTERN[language] * 400, LICENSE + WESTERN[language]):
        with pytest.warns(UserWarning, match="--text: .* is read as Windows-1252"):
            assert read(sample.encode("cp1252")) == sample


@pytest.mark.parametrize("name", ODD)
def test_valid_utf8_comes_out_right_however_odd_it_looks(read, name):
    for repeats in (1, 2, 301):
        assert read((ODD[name] * repeats).encode()) == ODD[name] * repeats


NOT_TEXT = {
    "zeros": bytes(5000),
    "noise": random.Random(0).randbytes(5000),
    "small numbers": bytes(random.Random(0).choices(range(16), k=5000)),
    "token ids": struct.pack("<2000H", *random.Random(0).choices(range(50_000), k=2000)),
    "an archive": zlib.compress(LICENSE.encode()),
    "a checkpoint": (ROOT / "tests/data/checkpoint_v1.safetensors").read_bytes(),
    "a pickle": (ROOT / "tests/data/pickle_v1.pt").read_bytes(),
    "another code page": (PROSE["Russian"] * 30).encode("cp1251"),
}


@pytest.mark.parametrize("name", NOT_TEXT)
def test_what_is_not_text_is_refused(read, name):
    with pytest.raises(ValueError, match=r"--text: .* is not text in UTF-8, .*; save it as UTF-8"):
        read(NOT_TEXT[name])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
@pytest.mark.parametrize("unit", [PROSE["Chinese"], PROSE["Russian"], "😀", "é", "a😀"])
def test_the_size_limit_cuts_no_character(read, encoding, unit, monkeypatch):
    monkeypatch.setattr(text, "_MOST_CHARACTERS", 2000)
    monkeypatch.setattr(text, "_MOST_BYTES", 8016)
    for sample in ("a" * shift + unit * 5000 for shift in range(4)):
        assert read(sample.encode(encoding)) == sample[:2000]


def test_only_the_start_of_a_huge_file_is_read(tmp_path):
    with (tmp_path / "a.txt").open("wb") as file:
        file.write(LICENSE.encode() * 1500)
        file.seek(1 << 30)
        file.write(b"\xff")
    assert text.read_text("--text", tmp_path / "a.txt") == (LICENSE * 1500)[:4_000_000]


def trained(style):
    """Tokenizers that split a text as GPT-2, Llama 3, Llama 2, T5 and BERT do."""
    options = {"vocab_size": 700, "special_tokens": ["<s>", "<unk>"], "show_progress": False}
    core, trainer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True)), trainers.BpeTrainer(**options)
    if style == "bytes":
        core.pre_tokenizer, core.post_processor = pre_tokenizers.ByteLevel(), processors.ByteLevel(trim_offsets=True)
    elif style == "digits in threes":
        words = pre_tokenizers.Split(Regex(r"\d{1,3}| ?\p{L}+|\s+"), "isolated")
        core.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    elif style == "no words":
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    elif style == "unigram":
        core, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(**options, unk_token="<unk>")
        core.normalizer, core.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
    else:
        core, trainer = Tokenizer(models.WordPiece(unk_token="<unk>")), trainers.WordPieceTrainer(**options)
        core.normalizer, core.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    core.train_from_iterator([*LICENSE.splitlines(), *list(PROSE.values()) * 9, *["aaaaaaaa 0123456789"] * 9], trainer)
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")


@pytest.fixture(scope="module", params=["bytes", "digits in threes", "no words", "unigram", "wordpiece"])
def tokenizer(request):
    return trained(request.param)


TEXTS = {
    "prose": LICENSE,
    "no spaces": "".join(LICENSE.split()),
    "Chinese": PROSE["Chinese"] * 300,
    "languages": "<s>".join([*PROSE.values(), *ODD.values()]) * 6,
    "one letter": "b" + "a" * 5000,
    "digits": "x" + "0123456789" * 500,
    "long gaps": (" " * 1500 + "word" + "\n" * 1500) * 2,
    "unknown letters": "ᚠ" * 3000 + LICENSE[:900],
    "nothing": "",
}


@pytest.mark.parametrize("name", TEXTS)
def test_pieces_give_the_ids_of_the_whole_text(tokenizer, name, monkeypatch):
    monkeypatch.setattr(tokens, "_PIECE", 1001)
    monkeypatch.setattr(tokens, "_OVERLAP", 256)
    assert text.tokenize(tokenizer, TEXTS[name]).whole().tolist() == tokenizer.encode(
        TEXTS[name], add_special_tokens=False
    )


def test_a_tokenizer_without_offsets():
    tokenizer = tf.ByT5Tokenizer()
    assert text.tokenize(tokenizer, LICENSE).whole().tolist() == tokenizer.encode(LICENSE, add_special_tokens=False)


@pytest.fixture
def calls(monkeypatch):
    """The texts that tokenizers get from now on."""
    seen, call = [], tf.PreTrainedTokenizerBase.__call__
    monkeypatch.setattr(
        tf.PreTrainedTokenizerBase, "__call__", lambda self, text, **rest: seen.append(text) or call(self, text, **rest)
    )
    return seen


@pytest.mark.parametrize("name", ["prose", "no spaces", "Chinese"])
def test_windows_are_rows_of_the_whole_text_and_never_tokenize_it_at_once(name, calls):
    tokenizer, sample = trained("no words"), (TEXTS[name] * 30)[:120_000]
    ids = torch.tensor(tokenizer.encode(sample)[1:])
    rows = ids[: len(ids) // 511 * 511].view(-1, 511)
    result = torch.cat(text.windows("", text.tokenize(tokenizer, sample), tf.LlamaConfig(), 8))
    assert torch.equal(result[:, 1:], rows[:: len(rows) // 8][:8])
    assert (result[:, 0] == tokenizer.bos_token_id).all()
    assert max(map(len, calls)) < 40_000


@pytest.mark.parametrize("filler", ["prose", "no spaces", "Chinese"])
def test_calibration_tokenizes_little_and_draws_from_all_over(filler, calls):
    tokenizer = trained("digits in threes")
    body = " ".join(TEXTS[filler].split())[300:340]
    sample = "".join(f"<{part:02}>{body}" * 2500 for part in range(16))
    samples = text.calibration_windows("", text.tokenize(tokenizer, sample), tf.LlamaConfig())
    assert sum(map(len, calls)) < len(sample) / 20
    assert [each.shape for each in samples] == [(1, 512)] * 16
    for part, each in enumerate(samples):
        number = tokenizer.encode(f"{part:02}")
        assert (each[0].unfold(0, len(number), 1) == torch.tensor(number)).all(1).sum() >= 3


def test_calibration_takes_all_of_a_short_text(tokenizer):
    short, config = text.tokenize(tokenizer, LICENSE), tf.LlamaConfig()
    assert torch.equal(
        torch.cat(text.calibration_windows("", short, config)), torch.cat(text.windows("", short, config, 16))
    )
