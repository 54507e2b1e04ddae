"""The memory that it takes to draw calibration windows from a long text."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from .harness import Row, in_new_process, peak_rise

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHARACTERS = 4_000_000


def _extra_megabytes(whole: bool) -> float:
    from transformers import AutoConfig, AutoTokenizer

    from blocktensor._models.corpus import text

    tokenizer, config = AutoTokenizer.from_pretrained(MODEL), AutoConfig.from_pretrained(MODEL)
    licence = (Path(__file__).parents[1] / "LICENSE").read_text("utf-8")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "text")).write_text((licence * (CHARACTERS // len(licence) + 1))[:CHARACTERS], "utf-8")
        rise, _ = peak_rise(
            (lambda: tokenizer(path.read_text("utf-8"), verbose=False))
            if whole
            else lambda: text.calibration_windows("", text.tokenize(tokenizer, text.read_text("", path)), config)
        )
    return rise / 1e6


def calibration_text(options) -> Iterator[Row]:
    ours, theirs = (in_new_process(_extra_megabytes, whole) for whole in (False, True))
    yield Row("extra memory of calibration windows from 4 MB of text", "", ours, "tokenizing all of it", theirs, "MB")
