"""From a text file to windows of tokens."""

import itertools
import math
import os
import re
import warnings
from pathlib import Path
from typing import Any

import charset_normalizer
import torch
from torch import Tensor

from .tokens import Tokens

WINDOW, CALIBRATION_WINDOWS = 512, 16
_MOST_CHARACTERS = 4_000_000  # far more than the windows need
_MOST_BYTES = 4 * _MOST_CHARACTERS

# Given more code pages to choose from, charset-normalizer takes much text in Windows-1252 for one of its neighbours.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be", "cp1252"]
_MOST_CHAOS = 0.2  # charset-normalizer's own default, for its measure of how garbled a reading looks
_CONTROLS = re.compile(r"[\x00-\x06\x0e-\x1a\x1c-\x1f]")  # those that are not for layout or for a terminal


def read_text(op: str, path: str | os.PathLike[str]) -> str:
    """The start of a file in any of `_ENCODINGS`, with every line end as a newline."""
    # Without a threshold, the library keeps valid UTF-8 among its readings, even if it is all symbols or emoji.
    readings = charset_normalizer.from_bytes(
        _first_bytes(op, path), cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    reading = min(filter(_is_text, readings), key=lambda each: each.encoding != "utf_8", default=None)
    if reading is None:
        raise ValueError(f"{op}: {path} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252; save it as UTF-8 text")
    if reading.encoding == "cp1252":  # other code pages, and damaged UTF-8, can look the same
        warnings.warn(
            f"{op}: {path} is not valid UTF-8, and is read as Windows-1252; if that is wrong, save it as UTF-8",
            stacklevel=2,
        )
    return re.sub(r"\r\n?", "\n", str(reading))[:_MOST_CHARACTERS]


def _first_bytes(op: str, path: str | os.PathLike[str]) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_MOST_BYTES + 2)
    except OSError as error:
        raise ValueError(f"{op}: cannot read {path} ({error.strerror}); pass the path of a text file") from None
    if len(data) <= _MOST_BYTES:
        return data

    def safety(end: int) -> tuple[bool, ...]:
        """Score a place to truncate the file.

        Splitting a character would make the file's true encoding fail to decode.
        """
        continues_utf8 = 0x80 <= data[end] < 0xC0
        may_be_low_surrogate = any(0xDC <= byte < 0xE0 for byte in data[end : end + 2])
        return not continues_utf8, end % 2 == 0, not may_be_low_surrogate, end % 4 == 0

    return data[: max(range(_MOST_BYTES, _MOST_BYTES - 4096, -1), key=safety)]


def _is_text(reading: charset_normalizer.CharsetMatch) -> bool:
    """Binary data decodes to many control characters, or to a jumble in an encoding that accepts almost any bytes."""
    is_certain = reading.encoding == "utf_8" or reading.bom
    if not is_certain and reading.chaos >= _MOST_CHAOS:
        return False
    sample = str(reading)[: 1 << 16]
    return len(_CONTROLS.findall(sample)) <= len(sample) // 20  # text may have a few, such as a NUL on each line


def tokenize(tokenizer: Any, text: str) -> Tokens:
    """Wrap the text for `windows` and `calibration_windows`, which tokenize as much of it as they need."""
    return Tokens(tokenizer, text)


def _capped(size: int, config: Any) -> int:
    return min(size, getattr(config.get_text_config(), "max_position_embeddings", None) or size)


def windows(op: str, tokens: Tokens, config: Any, count: int, size: int = WINDOW) -> list[Tensor]:
    """At most `count` batches of one row, spread evenly over the text. They are no longer than the model's context.

    Their places are counted in tokens, so the whole text goes through the tokenizer.
    """
    ids, prefix = tokens.whole(), tokens.prefix()
    size = _capped(size, config) - len(prefix)
    if len(ids) < size:
        raise ValueError(f"{op}: the text is too short, with {len(ids)} tokens; give at least {size}")
    rows = ids[: len(ids) // size * size].view(-1, size)
    return [torch.cat([prefix, row])[None] for row in rows[:: max(len(rows) // count, 1)][:count]]


def calibration_windows(op: str, tokens: Tokens, config: Any) -> list[Tensor]:
    """One window from each of `CALIBRATION_WINDOWS` equal parts of the text. The rest of a part is never tokenized."""
    prefix, rows = tokens.prefix(), []
    edges = [len(tokens.text) * part // CALIBRATION_WINDOWS for part in range(CALIBRATION_WINDOWS + 1)]
    for start, stop in itertools.pairwise(edges):
        if (row := tokens.run(start, stop, _capped(WINDOW, config) - len(prefix))) is None:
            return windows(op, tokens, config, CALIBRATION_WINDOWS)  # a short text has no tokens to spare
        rows.append(torch.cat([prefix, row])[None])
    return rows
