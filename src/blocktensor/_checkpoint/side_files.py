"""The tokenizer and the other files that go along with the weights."""

import codecs
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .errors import blaming
from .fields import parse_json, read_json

SideFiles = Mapping[str, Path | Callable[[], bytes]]


def write_side_files(files: SideFiles, folder: Path) -> None:
    """JSON loses its byte order mark, which transformers cannot read."""
    for name, file in files.items():
        if not isinstance(file, Path):
            (folder / name).write_bytes(file())
            continue
        with file.open("rb") as source, (folder / name).open("wb") as copy:
            start = source.read(3)
            copy.write(b"" if start == codecs.BOM_UTF8 and name.endswith((".json", ".jinja")) else start)
            shutil.copyfileobj(source, copy)


def side_json(files: SideFiles, name: str) -> dict[str, Any]:
    """Empty if there is no such file."""
    file = files.get(name)
    if file is None or isinstance(file, Path):
        return {} if file is None else read_json(file)
    with blaming(name):
        return parse_json(file())


def side_text(files: SideFiles, name: str) -> str | None:
    file = files.get(name)
    return file.read_text("utf-8-sig") if isinstance(file, Path) else None
