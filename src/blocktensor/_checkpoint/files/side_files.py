"""The tokenizer and the other files that go along with the weights."""

import io
import math
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import charset_normalizer

from ..errors import bad_file, blaming
from .fields import parse_json, read_json

SideFiles = Mapping[str, Path | Callable[[], bytes]]

_TEXT_FILES = (".json", ".jinja", "merges.txt", "vocab.txt")  # transformers reads these as plain UTF-8 only
# Only encodings that identify themselves. A vocabulary is not prose, so a guessed code page could silently change a
# token.
_ENCODINGS = ["utf_8", "utf_16", "utf_32"]
_START = 4  # a NUL in so many first characters reveals UTF-16 or UTF-32 without a BOM, which also decodes as UTF-8


def write_side_files(files: SideFiles, folder: Path) -> None:
    """Text is written as UTF-8, and all else as it is."""
    for name, file in files.items():
        if not isinstance(file, Path):
            (folder / name).write_bytes(file())
        elif name.endswith(_TEXT_FILES):
            (folder / name).write_bytes(_text(file).encode())
        else:
            shutil.copyfile(file, folder / name)


def _text(file: Path) -> str:
    data = file.read_bytes()
    match = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf).best()
    if match is None or "\0" in (text := str(match))[:_START]:
        raise bad_file(file, "it is not text in UTF-8, or in UTF-16 with a byte order mark", "save it as UTF-8")
    return text


def side_json(files: SideFiles, name: str) -> dict[str, Any]:
    """Parse a JSON side file. The result is empty if there is no such file."""
    file = files.get(name)
    if file is None or isinstance(file, Path):
        return {} if file is None else read_json(file)
    with blaming(name):
        return parse_json(file())


def side_text(files: SideFiles, name: str) -> str | None:
    """The text of a side file with Unix line endings, as transformers reads it, or None."""
    file = files.get(name)
    return io.StringIO(_text(file), newline=None).read() if isinstance(file, Path) else None
