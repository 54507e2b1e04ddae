"""The tokenizer and the other files that go along with the weights."""

import io
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import charset_normalizer

from ..errors import bad_file, blaming, unreadable
from .carried import is_for_transformers
from .fields import MAX_JSON_BYTES, parse_json, read_json

SideFiles = Mapping[str, Path | Callable[[], bytes]]

_TEXT_FILES = (".json", ".jinja", "merges.txt", "vocab.txt")  # transformers reads these as plain UTF-8 only
# Only encodings that identify themselves. A vocabulary is not prose, so a guessed code page could silently change a
# token.
_ENCODINGS = ["utf_8", "utf_16", "utf_32"]
_START = 4  # a NUL in so many first characters reveals UTF-16 or UTF-32 without a BOM, which also decodes as UTF-8
_CHUNK = 1 << 20


def write_side_files(files: SideFiles, folder: Path) -> None:
    """Text is written as UTF-8, and all else as it is."""
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as output:
            output.writelines(_contents(name, file) if isinstance(file, Path) else [file()])


def _contents(name: str, file: Path) -> Iterator[bytes]:
    if not name.endswith(_TEXT_FILES):
        yield from _chunks(file)
    elif is_for_transformers(name):
        yield _text(file).encode()
    else:  # it may be no text or a large data set, and neither is a reason to refuse the model
        chunks = _chunks(file, MAX_JSON_BYTES)
        start = next(chunks, b"")
        text = _decoded(start) if len(start) < MAX_JSON_BYTES else None
        yield start if text is None else text.encode()
        yield from chunks


def _chunks(file: Path, size: int = _CHUNK) -> Iterator[bytes]:
    """A failure names the input here. `shutil.copyfile` would not tell it from a failure to write."""
    try:
        with file.open("rb") as opened:
            while chunk := opened.read(size):
                yield chunk
    except OSError as error:
        raise unreadable(file, error) from None


def _decoded(data: bytes) -> str | None:
    match = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf).best()
    return None if match is None or "\0" in (text := str(match))[:_START] else text


def _text(file: Path) -> str:
    if (text := _decoded(b"".join(_chunks(file)))) is None:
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
