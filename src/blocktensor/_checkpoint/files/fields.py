"""Reading JSON that cannot be trusted, and the limits on what a checkpoint may declare."""

import json
import math
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import DOWNLOAD_AGAIN, NotFoundError, bad_file, blaming, brief

# docs/checkpoints.md documents these limits.
MAX_HEADER_BYTES = 16_000_000
MAX_JSON_BYTES = 64_000_000
MAX_JSON_VALUES = 3_000_000
MAX_TENSORS = 500_000
MAX_RANK = 16
_MAX_ELEMENTS = 1 << 56

REQUIRED: Any = object()
NUMBER = (int, float)
_KINDS = {
    dict: "an object",
    list: "a list",
    str: "a string",
    int: "a whole number",
    float: "a float",
    bool: "true or false",
}


def first_bytes(path: Path, count: int) -> bytes:
    """The first `count` bytes of a file. Raises unless it is a readable regular file, and not a Git LFS pointer."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # a pipe would never end
            raise bad_file(path, "it is not a regular file", "pass a file or a folder on a disk")
        with path.open("rb") as file:
            start = file.read(max(count, 64))
    except FileNotFoundError:
        cause = "it is a link to nothing" if path.is_symlink() else "the file is missing"
        raise bad_file(path, cause, "download the checkpoint again", NotFoundError) from None
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "its name is no text")
        raise bad_file(path, f"it cannot be read ({cause})", "check the path and its permissions") from None
    if start.startswith(b"version https://git-lfs"):
        raise bad_file(path, "it is a Git LFS pointer, not the data", "run git lfs pull")
    return start[:count]


def read_json(path: Path) -> dict[str, Any]:
    data = first_bytes(path, MAX_JSON_BYTES + 1)
    if len(data) > MAX_JSON_BYTES:
        raise bad_file(path, f"it is longer than the limit of {MAX_JSON_BYTES} bytes")
    with blaming(path, way_out=DOWNLOAD_AGAIN):
        return parse_json(data)


def parse_json(text: str | bytes) -> dict[str, Any]:
    data = text.encode() if isinstance(text, str) else text
    if sum(map(data.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES:
        raise ValueError(f"its JSON has more than the limit of {MAX_JSON_VALUES} values")
    try:
        value = json.loads(data)
    except UnicodeError:
        raise ValueError("it is not text in UTF-8, UTF-16 or UTF-32, as JSON must be") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its JSON is damaged ({error})") from None
    if not isinstance(value, dict):
        raise ValueError(f"its JSON is {brief(value)}, not an object")
    return value


def json_bytes(value: Any, is_compact: bool = False) -> bytes:
    return (json.dumps(value, indent=None if is_compact else 2) + "\n").encode()


def field(record: Mapping[str, Any], key: str, kind: type | tuple[type, ...], default: Any = REQUIRED) -> Any:
    """The value under `key`, which must have type `kind`. A null counts as absent."""
    value = record.get(key)
    if value is None:
        if default is REQUIRED:
            raise ValueError(f"{brief(key)} is missing")
        return default
    if type(value) not in (kind if isinstance(kind, tuple) else (kind,)):
        raise ValueError(f"{brief(key)} is {brief(value)}, not {_KINDS.get(kind, 'a number')}")  # type: ignore[arg-type]
    return value


def positive(record: Mapping[str, Any], key: str, default: Any = REQUIRED) -> Any:
    value = field(record, key, int, default)
    if value is not None and not 0 < value < 1 << 32:
        raise ValueError(f"{brief(key)} is {brief(value)}, not a size")
    return value


def items(record: Mapping[str, Any], key: str, kind: type, default: Any = REQUIRED, count: int | None = None) -> Any:
    """A list of values of one type, as a tuple."""
    values = field(record, key, list, default)
    if values is default:
        return default
    if count not in (None, len(values)) or not all(type(value) is kind for value in values):
        raise ValueError(f"{brief(key)} is {brief(values)}, not a list of {count or 'items'}, each {_KINDS[kind]}")
    return tuple(values)


def check_sizes(shape: Sequence[int]) -> tuple[int, ...]:
    if len(shape) > MAX_RANK:
        raise ValueError(f"it has {len(shape)} dims, more than the limit of {MAX_RANK}")
    if min(shape, default=0) < 0 or math.prod(size or 1 for size in shape) > _MAX_ELEMENTS:
        raise ValueError(f"no file can hold its shape {brief(tuple(shape))}")
    return tuple(shape)
