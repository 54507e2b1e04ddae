"""Converting GGUF's blocks to and from our separate tensors of codes and scales.

GGUF stores each block, or each super-block of 256 values, as one record. In the simple types that is its scales
followed by its codes. The others scatter the bits of each number over the record, to suit ggml's vector kernels.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from ... import _kernels
from ..._formats import INT6, Format, formats
from ..._kernels import BitRun
from ..._packed.memory import prefer_huge_pages
from ..safetensors.stored import as_bytes

_Q = GGMLQuantizationType
DENSE = {
    _Q.F32: torch.float32,
    _Q.F16: torch.float16,
    _Q.BF16: torch.bfloat16,
    _Q.F64: torch.float64,
    _Q.I8: torch.int8,
    _Q.I16: torch.int16,
    _Q.I32: torch.int32,
    _Q.I64: torch.int64,
}


class _Field(NamedTuple):
    """Where a record holds the numbers of one part."""

    bits: int
    runs: Sequence[BitRun]

    @property
    def width(self) -> int:
        """The bytes that the part takes for each record."""
        return max(run.number + (run.length - 1) * run.stride + 1 for run in self.runs) * self.bits // 8


class RecordType(NamedTuple):
    type: GGMLQuantizationType
    format: Format
    fields: Mapping[str, _Field] | None = None  # by the name of the part; None for the simple types

    @property
    def block(self) -> int:
        """The elements under one scale."""
        return (self.format.block_size or ())[0]

    @property
    def elements(self) -> int:
        return GGML_QUANT_SIZES[self.type][0]

    @property
    def size(self) -> int:
        return GGML_QUANT_SIZES[self.type][1]

    def _widths(self) -> dict[str, int]:
        if self.fields is not None:
            return {name: field.width for name, field in self.fields.items()}
        codes = self.elements * self.format.bits // 8
        return {"codes": codes, "scale": self.size - codes}

    def _move(self, records: Tensor, parts: Mapping[str, Tensor], to_records: bool) -> None:
        if not len(records):
            return
        rows = {name: part.view(len(records), -1) for name, part in parts.items()}
        if self.fields is None:
            # In each block of nibbles, byte j holds elements j and j + block / 2.
            half = self.block // 2 if self.format.bits == 4 else 0
            return _kernels.move_records(records, rows["scale"], rows["codes"], half, to_records)
        if to_records:
            records.zero_()
        for name, field in self.fields.items():
            _kernels.move_bits(records, rows[name], field.bits, field.runs, to_records)

    def _converted(self, parts: dict[str, Tensor], to_records: bool) -> dict[str, Tensor]:
        """ggml adds 32 to signed 6-bit scales, and subtracts the offsets that we add. All parts are bytes here."""
        if self.format.scale_dtype == INT6:
            parts["scale"] = parts["scale"] + 32 if to_records else parts["scale"] - 32
        if "outer_offset" in parts:
            parts["outer_offset"] = (parts["outer_offset"].view(torch.int16) ^ -0x8000).view(torch.uint8)
        return parts

    def split(self, data: Tensor) -> dict[str, Tensor]:
        """The codes and each other part of the records, as flat tensors."""
        records = data.view(-1, self.size)
        parts = {name: prefer_huge_pages(data.new_empty(len(records) * n)) for name, n in self._widths().items()}
        self._move(records, parts, to_records=False)
        has_halves = self.format.scale_dtype == torch.float16
        return {
            name: part.view(torch.float16) if name.startswith("outer") or (has_halves and name != "codes") else part
            for name, part in self._converted(parts, to_records=False).items()
        }

    def join(self, parts: Mapping[str, Tensor]) -> Tensor:
        """The inverse of `split`."""
        flat = self._converted({name: as_bytes(part).view(-1) for name, part in parts.items()}, to_records=True)
        records = flat["codes"].new_empty(len(flat["codes"]) // self._widths()["codes"], self.size)
        self._move(prefer_huge_pages(records), flat, to_records=True)
        return records


def _bytes(start: int, count: int = 2) -> _Field:
    return _Field(8, [BitRun(start, count, 0, 8, 0)])


def _planes(start: int, run: int, width: int, numbers: int, place: int = 0) -> list[BitRun]:
    """Groups of `run` bytes. The lowest `width` bits of a group hold `run` numbers, its next bits the next ones."""
    per_byte = 8 // width
    return [
        BitRun(start + i // per_byte * run, run, i % per_byte * width, width, i * run, place)
        for i in range(numbers // run)
    ]


def _in_order(start: int, width: int, numbers: int, place: int = 0) -> list[BitRun]:
    """`width` bits of each number, as a plain bit stream."""
    per_byte = 8 // width
    return [BitRun(start, numbers // per_byte, i * width, width, i, place, per_byte) for i in range(per_byte)]


def _five_bits(start: int) -> _Field:
    return _Field(5, _in_order(start, 1, 32, 4) + _planes(start + 4, 16, 4, 32))


def _six_bit_scales(start: int, shift: int) -> _Field:
    """Four numbers fill the low six bits of four bytes, and the spare bits there complete the nibbles of four more."""
    return _Field(8, [BitRun(start, 4, 0, 6, 0), BitRun(12, 4, shift, 4, 4), BitRun(start, 4, 6, 2, 4, 4)])


_HEAD_OF_K = {
    "outer_scale": _bytes(0),
    "outer_offset": _bytes(2),
    "scale": _six_bit_scales(4, 0),
    "offset": _six_bit_scales(8, 4),
}
_FIELDS: dict[str, dict[str, _Field] | None] = {
    **dict.fromkeys(["q8_0", "q4_0", "mxfp4", "nvfp4", "iq4_nl"], None),
    "q4_1": {"scale": _bytes(0), "offset": _bytes(2), "codes": _Field(4, _planes(4, 16, 4, 32))},
    "q5_0": {"scale": _bytes(0), "codes": _five_bits(2)},
    "q5_1": {"scale": _bytes(0), "offset": _bytes(2), "codes": _five_bits(4)},
    "q2_k": {
        "scale": _bytes(0, 16),
        "codes": _Field(2, _planes(16, 32, 2, 256)),
        "outer_scale": _bytes(80),
        "outer_offset": _bytes(82),
    },
    "q3_k": {
        "codes": _Field(3, _planes(0, 32, 1, 256, 2) + _planes(32, 32, 2, 256)),
        "scale": _Field(8, _planes(96, 8, 4, 16) + _planes(104, 4, 2, 16, 4)),
        "outer_scale": _bytes(108),
    },
    "q4_k": _HEAD_OF_K | {"codes": _Field(4, _planes(16, 32, 4, 256))},
    "q5_k": _HEAD_OF_K | {"codes": _Field(5, _planes(16, 32, 1, 256, 4) + _planes(48, 32, 4, 256))},
    "q6_k": {
        "codes": _Field(6, _planes(0, 64, 4, 256) + _planes(128, 32, 2, 256, 4)),
        "scale": _bytes(192, 16),
        "outer_scale": _bytes(208),
    },
    "iq4_xs": {
        "outer_scale": _bytes(0),
        "scale": _Field(8, _in_order(2, 2, 8, 4) + _in_order(4, 4, 8)),
        "codes": _Field(4, _planes(8, 16, 4, 256)),
    },
}
_TYPES = {kind.name.lower(): kind for kind in GGMLQuantizationType}
RECORD_TYPES = {_TYPES[name]: RecordType(_TYPES[name], formats()[name], fields) for name, fields in _FIELDS.items()}
