"""The header of a GGUF file.

`gguf.GGUFReader` trusts the counts in a file, so a damaged one can keep it busy without end, and it takes seconds over
a vocabulary. This parser checks each count against the bytes that are left, and decodes arrays on demand.
"""

import math
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType
from torch import Tensor

from ..errors import DOWNLOAD_AGAIN, bad_file, blaming, brief
from ..files.fields import check_sizes, first_bytes
from ..files.mapping import MappedFile, Opener, TensorFile

# docs/checkpoints.md documents these limits.
MAX_HEADER_BYTES = 100_000_000
MAX_STRINGS = 2_000_000
MAX_ITEMS = 50_000  # the limit on keys, and also on tensors
MAX_RANK = 4

_T = GGUFValueType
_CODES = {
    _T.UINT8: "B",
    _T.INT8: "b",
    _T.UINT16: "H",
    _T.INT16: "h",
    _T.UINT32: "I",
    _T.INT32: "i",
    _T.UINT64: "Q",
    _T.INT64: "q",
    _T.FLOAT32: "f",
    _T.FLOAT64: "d",
    _T.BOOL: "?",
}
_LENGTH = struct.Struct("<Q")


class Value(NamedTuple):
    type: GGUFValueType
    item_type: GGUFValueType | None  # set only for an array
    size: int
    data: memoryview

    def decode(self) -> Any:
        if self.type not in (_T.ARRAY, _T.STRING):
            return struct.unpack(f"<{_CODES[self.type]}", self.data)[0]
        if self.type == _T.ARRAY and self.item_type != _T.STRING:
            return np.frombuffer(self.data, f"<{_CODES[self.item_type or self.type]}").tolist()
        data, end, texts = bytes(self.data), 0, []
        for _ in range(self.size):  # the lengths were checked when the header was read
            start = end + 8
            end = start + _LENGTH.unpack_from(data, end)[0]
            texts.append(data[start:end].decode("utf-8", "surrogateescape"))
        return texts if self.type == _T.ARRAY else texts[0]


class Metadata(Mapping[str, Any]):
    """The keys of a file, with plain Python values."""

    def __init__(self, stored: dict[str, Value]) -> None:
        self.stored = stored

    def __getitem__(self, key: str) -> Any:
        return self.stored[key].decode()

    def __contains__(self, key: object) -> bool:
        return key in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)


class GgufTensor(NamedTuple):
    path: Path
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # outermost dim first, as in torch
    nbytes: int
    file: TensorFile
    start: int

    def read(self) -> Tensor:
        """The tensor's raw bytes."""
        return self.file.read(self.start, self.nbytes)


class _Cursor:
    def __init__(self, file: TensorFile) -> None:
        self.file, self.place, self.strings_left = file, 0, MAX_STRINGS
        self.data = file.peek(0, min(file.first_look, MAX_HEADER_BYTES)).data

    def skip(self, count: int) -> memoryview:
        start, self.place = self.place, self.place + count
        if self.place > len(self.data):
            self._reach(self.place)
        return self.data[start : self.place]

    def _reach(self, end: int) -> None:
        """Look further into the file. Only one on the hub starts with less than any header may take."""
        if end > len(self.file):
            raise ValueError("it is truncated or damaged: its header declares data beyond the end of the file")
        if end > MAX_HEADER_BYTES:
            raise ValueError("its header declares data beyond the limit for a header")
        self.data = self.file.peek(0, min(2 * end, MAX_HEADER_BYTES)).data

    def number(self, code: str) -> int:
        return struct.unpack(f"<{code}", self.skip(struct.calcsize(code)))[0]

    def text(self) -> str:
        return str(self.skip(self.number("Q")), "utf-8", "surrogateescape")

    def kind(self) -> GGUFValueType:
        if (number := self.number("I")) not in (*_CODES, _T.STRING, _T.ARRAY):
            raise ValueError(f"its header has a value of the unknown type {number}")
        return GGUFValueType(number)

    def value(self) -> Value:
        kind = self.kind()
        item_type, count = (self.kind(), self.number("Q")) if kind == _T.ARRAY else (None, 1)
        item, start = kind if item_type is None else item_type, self.place
        if item == _T.ARRAY:
            raise ValueError("its header has an array of arrays")
        if item == _T.STRING:
            self._skip_strings(count)
        else:
            self.skip(count * struct.calcsize(_CODES[item]))
        return Value(kind, item_type, count, self.data[start : self.place])

    def _skip_strings(self, count: int) -> None:
        self.strings_left -= count
        if self.strings_left < 0:
            raise ValueError(f"its header declares more than the limit of {MAX_STRINGS} strings")
        data, place, last, length_at = self.data, self.place, len(self.data) - 8, _LENGTH.unpack_from
        for _ in range(count):
            if place > last:
                self._reach(place + 8)
                data, last = self.data, len(self.data) - 8
            place += 8 + length_at(data, place)[0]
        self.skip(place - self.place)


def read_header(path: Path, opener: Opener = MappedFile) -> tuple[Metadata, list[GgufTensor]]:
    if first_bytes(path, 4) != b"GGUF":
        raise bad_file(path, "it is not a GGUF file", DOWNLOAD_AGAIN)
    file = opener(path)
    cursor, size = _Cursor(file), len(file)
    with blaming(path, way_out=DOWNLOAD_AGAIN):
        cursor.skip(4)
        if (version := cursor.number("I")) not in (2, 3):
            cause = "it is big-endian" if version and version % 65536 == 0 else f"it is in version {version} of GGUF"
            raise bad_file(path, cause, "use a little-endian file of version 2 or 3, or upgrade blocktensor")
        tensor_count, key_count = cursor.number("Q"), cursor.number("Q")
        if max(tensor_count, key_count) > MAX_ITEMS:
            raise ValueError(f"it declares {tensor_count} tensors and {key_count} keys, over the limit of {MAX_ITEMS}")
        metadata = Metadata({cursor.text(): cursor.value() for _ in range(key_count)})
        tensors = [_tensor(path, file, cursor) for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 8 or alignment & (alignment - 1):
            raise ValueError(f"its alignment is {brief(alignment)}, not a power of two from 8 up")
        first, end = cursor.place + -cursor.place % alignment, 0
        for tensor in sorted(tensors, key=lambda tensor: (tensor.start, tensor.nbytes)):
            if tensor.start < end or tensor.start % alignment:
                raise ValueError(f"{brief(tensor.name)} is misaligned, or overlaps another tensor")
            end = tensor.start + tensor.nbytes
            if tensor.nbytes and first + end > size:
                raise ValueError(f"it is truncated: {brief(tensor.name)} ends at byte {first + end} of {size}")
    return metadata, [tensor._replace(start=first + tensor.start) for tensor in tensors]


def _tensor(path: Path, file: TensorFile, cursor: _Cursor) -> GgufTensor:
    name, rank = cursor.text(), cursor.number("I")
    if rank > MAX_RANK:
        raise ValueError(f"{brief(name)} has {rank} dims, more than the limit of {MAX_RANK}")
    shape = check_sizes([cursor.number("Q") for _ in range(rank)][::-1])
    if (number := cursor.number("I")) not in GGML_QUANT_SIZES:
        raise bad_file(path, f"{brief(name)} has the unknown type {number}", "upgrade the gguf package")
    kind = GGMLQuantizationType(number)
    block, size = GGML_QUANT_SIZES[kind]
    if (shape or (1,))[-1] % block:
        raise ValueError(f"{brief(name)} of shape {list(shape)} has no whole blocks of {kind.name}")
    return GgufTensor(path, name, kind, shape, math.prod(shape) // block * size, file, cursor.number("Q"))
