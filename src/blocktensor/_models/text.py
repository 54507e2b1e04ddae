"""From a text file to windows of tokens."""

import io
import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

WINDOW, CALIBRATION_WINDOWS = 512, 32
_MOST_CHARACTERS = 4_000_000  # far more than the windows need


def read_text(op: str, path: str | os.PathLike[str]) -> str:
    """UTF-8 or UTF-16, with or without a byte order mark, and with any line ends."""
    try:
        with Path(path).expanduser().open("rb") as file:
            encoding = json.detect_encoding(file.peek(4)[:4])
            return io.TextIOWrapper(file, encoding).read(_MOST_CHARACTERS)
    except OSError as error:
        raise ValueError(f"{op}: cannot read {path} ({error.strerror}); pass the path of a text file") from None
    except UnicodeError:
        raise ValueError(f"{op}: {path} is not text in UTF-8 or UTF-16; save it as one of those") from None


def tokenize(tokenizer: Any, text: str) -> tuple[Tensor, Tensor]:
    """The ids of the text, and those that the tokenizer puts before any text."""
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    start = [each for each in tokenizer("a")["input_ids"][:1] if each == tokenizer.bos_token_id]
    return torch.tensor(ids, dtype=torch.int64), torch.tensor(start, dtype=torch.int64)


def windows(op: str, tokens: tuple[Tensor, Tensor], config: Any, count: int, size: int = WINDOW) -> list[Tensor]:
    """At most `count` batches of one row, spread evenly over the text. They are no longer than the model's context."""
    ids, start = tokens
    size = min(size, getattr(config.get_text_config(), "max_position_embeddings", None) or size) - len(start)
    if len(ids) < size:
        raise ValueError(f"{op}: the text is too short, with {len(ids)} tokens; give at least {size}")
    rows = ids[: len(ids) // size * size].view(-1, size)
    return [torch.cat([start, row])[None] for row in rows[:: max(len(rows) // count, 1)][:count]]


def calibration_windows(op: str, tokens: tuple[Tensor, Tensor], config: Any) -> list[Tensor]:
    return windows(op, tokens, config, CALIBRATION_WINDOWS)
