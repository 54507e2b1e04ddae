"""The triton backend, for CUDA tensors. With TRITON_INTERPRET=1 it runs on CPU tensors too, slowly."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ..._formats import INTEGER_SCALES, NIBBLES, Element, dtype_name
from ..._grid import Axis, Grid, counts
from ..._packed import OUTER_PARTS, Layout, Packed
from ..._packed.blocks import reduce_blocks
from ..._packed.codec import sorted_table
from .. import reference
from ..reference import amax, attention, copy_codes, move_bits, move_records, take, write_tiles
from ..reference.rules import RULES, Blocks
from . import decode, encode, products

__all__ = [
    "amax",
    "attention",
    "copy_codes",
    "dequantize",
    "gather",
    "matmul",
    "move_bits",
    "move_records",
    "quantize",
    "take",
    "write_tiles",
]

_DENSE = (torch.float32, torch.bfloat16, torch.float16)
_SCALE_TYPES = {
    torch.uint8: "exponent",
    **{dtype: "signed" if low else "unsigned" for dtype, (low, _) in INTEGER_SCALES.items()},
} | {NIBBLES: "nibbles"}
_SMALL_BATCH = 4
instruction_set: str | None = None
_LONGEST = 1 << 26  # along one dim, so that positions in bits fit in 32; offsets of rows have 64


class Kind(NamedTuple):
    """What a kernel is compiled for."""

    element: str
    bits: int
    exponent_bits: int
    bias: int
    flip: int
    unit: float
    max: float
    has_nan: bool
    scale_type: str
    extra: str
    has_outer: bool
    has_divisor: bool
    has_outer_offset: bool
    cell: int  # the length of a cell: a run of columns that always lies in one block


class Types(NamedTuple):
    x: str
    out: str
    bias: str


def launch(kernel: Any, programs: int, device: torch.device, *args: Any, **constants: Any) -> None:
    # Codes and values must equal the reference's bit for bit, so no product may be fused with a sum.
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        kernel[(programs,)](*args, **constants, enable_fp_fusion=False)


def _kind(layout: Layout) -> tuple[Kind, int]:
    """The constants to compile a kernel for, and how far the first cell starts before column 0."""
    axis, e = layout.grid[-1], layout.format._element
    cell = 32 if axis.blocks == 1 else math.gcd(axis.block, 32)
    lead = layout.start if axis.blocks == 1 else axis.phase % cell
    outer = layout.outer_grid[-1]
    has_one_outer = outer.blocks == 1 or (outer.block % cell == 0 and outer.phase % cell == lead)
    if cell < 8 or (layout.start - lead) * e.bits % 8 or not has_one_outer:
        cell, lead = 1, 0
    scale_type = _SCALE_TYPES.get(layout.scale_dtype) or dtype_name(layout.scale_dtype)
    fields = (e.kind, e.bits, e.exponent_bits, e.bias, e.flip, e.unit, e.max, e.nonfinite == "nan")
    outers = (layout.has_outer, layout.has_divisor, "outer_offset" in layout.part_dtypes)
    return Kind(*fields, scale_type, layout.format._extra_part or "", *outers, cell), lead


@lru_cache(maxsize=64)
def _table(element: Element, device: torch.device) -> Tensor:
    return torch.tensor(element.table, dtype=torch.float32, device=device)


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor


def _matrix(tensor: Tensor) -> tuple[Any, ...]:
    return _bits(tensor.resolve_neg()), *tensor.stride()


def _part(part: Tensor, grid: Grid) -> tuple[Any, ...]:
    rows, columns = (axis.tight() for axis in grid)
    return _bits(part), part.stride(0), *rows[1:], part.stride(1), *columns[1:]


def _data(packed: Packed) -> tuple[Any, ...]:
    return packed.codes, packed.codes.stride(0), packed.layout.start, packed.layout.shape[1]


def _operand(packed: Packed) -> tuple[Any, ...]:
    """A matrix whose codes are packed along its rows. The scale stands in for parts that it lacks."""
    layout = packed.layout
    element, names = layout.format._element, ("scale", layout.format._extra_part, *OUTER_PARTS)
    present = [name if name in packed.parts else "scale" for name in names]
    table = _table(element, packed.device) if element.table else packed.codes
    # Triton 3.6 loses the constants in nested tuples if a tensor stands beside them, so the table gets a tuple too.
    return _data(packed), *(_part(packed.parts[name], layout.grid_of(name)) for name in present), (table,)


def _matrices(packed: Packed, dense: Tensor) -> Iterator[tuple[Packed, Tensor]]:
    """Views of both as matrices, with the packed dim last."""
    order = packed.layout.packed_last()
    packed, dense = packed.permute(order), dense.permute(order)
    layout, rank = packed.layout, dense.ndim
    if rank == 2:
        yield packed, dense
        return
    rows = math.prod(layout.shape[:-1])
    merged = layout.regrid(
        lambda grid: [Axis(rows, 1) if math.prod(counts(grid[:-1])) == rows else Axis.whole(rows), grid[-1]]
    )
    is_even = all(math.prod(counts(grid[:-1])) in (1, rows) for grid in (layout.grid, layout.outer_grid))
    if rank == 1 or (is_even and all(each.is_contiguous() for each in (dense, *packed.tensors()))):
        parts = {name: part.reshape(-1, part.shape[-1]) for name, part in packed.parts.items()}
        yield Packed(merged._replace(dim=1), packed.codes.reshape(rows, -1), parts), dense.reshape(rows, -1)
        return
    for index in range(len(dense)):
        yield from _matrices(packed.select(index), dense[index])


def _suits(*tensors: Tensor) -> bool:
    return all(each.dtype in _DENSE and not each.is_neg() and max(each.shape) <= _LONGEST for each in tensors)


def _dequantize_rows(packed: Packed, index: Tensor | None, out: Tensor) -> None:
    (kind, lead), rows, columns = _kind(packed.layout), 16, 128
    programs = triton.cdiv(len(out), rows) * triton.cdiv(lead + out.shape[1], columns)
    arguments = (_operand(packed), lead, index, _matrix(out), len(out), kind, dtype_name(out.dtype), rows, columns)
    launch(decode.dequantize, programs, out.device, *arguments)


def dequantize(packed: Packed, out: Tensor) -> None:
    if not _suits(out):
        return reference.dequantize(packed, out)
    for matrix, target in _matrices(packed, out):
        _dequantize_rows(matrix, None, target)


def gather(packed: Packed, index: Tensor, out: Tensor) -> None:
    if packed.layout.dim == 0 or not _suits(out):
        return reference.gather(packed, index, out)
    # The kernel does not check the indices, so they go through torch's `index_select`, which does.
    _dequantize_rows(
        packed,
        torch.arange(packed.layout.shape[0], dtype=torch.int64, device=index.device).index_select(0, index),
        out,
    )


def matmul(x: Tensor | Packed, weight: Packed, out: Tensor, bias: Tensor | None, alpha: float, beta: float) -> None:
    (n, k), is_transposed = weight.layout.shape, weight.layout.dim == 0
    if not (k and _suits(out) and k <= _LONGEST):
        return reference.matmul(x, weight, out, bias, alpha, beta)
    if isinstance(x, Packed):
        dequantize(x, x := torch.empty(x.layout.shape, dtype=torch.float32, device=out.device))
    x, flat, matrix = (
        x.reshape(-1, k),
        out if out.ndim == 2 else out.view(-1, n),
        weight.permute(weight.layout.packed_last()),
    )
    bias = None if bias is None else bias.expand(out.shape).reshape(flat.shape)
    (kind, lead), m = _kind(matrix.layout), len(x)
    small_tile = (1, 128, 32) if is_transposed else (1, 8, 512)
    tile = small_tile if m <= _SMALL_BATCH else (16 if m <= 16 else 64, 64, 64)
    programs = triton.cdiv(m, tile[0]) * triton.cdiv(n + lead * is_transposed, tile[1])
    types = Types(*(dtype_name(each.dtype) for each in (x, out, out if bias is None else bias)))
    matrices = (_matrix(x), _matrix(flat), None if bias is None else _matrix(bias))
    arguments = (
        _operand(matrix),
        lead,
        *matrices,
        m,
        n,
        k,
        float(alpha),
        float(beta),
        kind,
        types,
        is_transposed,
        *tile,
    )
    launch(products.matmul, programs, out.device, *arguments)


class _Statistics(Blocks):
    """Lets the reference's rules choose scales from the extremes that a kernel has found, without seeing the values.

    Each block stands as a single value. The multiplier that a rule would apply is recorded for the encoding kernel.
    """

    factor: Tensor | None = None
    origin: Tensor | None = None

    def __init__(self, extremes: Tensor, target: Packed) -> None:
        high, low = (reduce_blocks(extremes[..., i], (target.layout.grid[0], Axis(0, 1)), torch.amax) for i in (0, 1))
        super().__init__(torch.maximum(high, low).view(torch.float32), target)
        self.amax, self.range = self.values, (-low.view(torch.float32), high.contiguous().view(torch.float32))
        least = reduce_blocks(extremes[..., 3], (target.layout.grid[0], Axis(0, 1)), torch.amin, 2**31 - 1)
        least = least.contiguous().view(torch.float32)
        self.ends = torch.where(low == 0, least, self.range[0]), torch.where(high == 0, -least, self.range[1])
        self.leads_negative = extremes[..., 2] == 1

    def spread(self, part: Tensor) -> Tensor:
        return part

    def times(self, multiplier: Tensor, origin: Tensor | None = None) -> Tensor:
        self.factor, self.origin = self.poison(multiplier), origin
        return super().times(multiplier)


def quantize(values: Tensor, out: Packed, rule: str, importance: Tensor | None = None) -> None:
    *others, last = (min(axis.block, axis.size) for axis in out.layout.permute(out.layout.packed_last()).grid)
    spans_matrices = math.prod(others[:-1]) > 1 or (rule == "ggml_signed" and math.prod(others) > 1)
    if rule not in RULES or spans_matrices or not _suits(values):
        return reference.quantize(values, out, rule, importance)
    for target, matrix in _matrices(out, values):
        (rows, axis), dtype, device = target.layout.grid, dtype_name(values.dtype), values.device
        axis, width = axis.tight(), min(triton.next_power_of_2(last), 1024)
        extremes = torch.empty(rows.size, axis.blocks, 4, dtype=torch.int32, device=device)
        arguments = (_matrix(matrix), extremes, rows.size, *axis, axis.blocks, dtype, 1024 // width, width)
        launch(encode.extremes, triton.cdiv(rows.size * axis.blocks, 1024 // width), device, *arguments)

        statistics = _Statistics(extremes, target)
        parts = RULES[rule](statistics)[1]
        for name, part in parts.items():
            target.parts[name].copy_(part)
        scale, extra = (
            parts["scale"].float(),
            next((part.float() for name, part in parts.items() if name != "scale"), None),
        )
        factor = (
            statistics.factor if statistics.factor is not None else scale.reciprocal() if rule == "offset" else scale
        )
        extra, element = extra if statistics.origin is None else statistics.origin, target.layout.format._element
        per_block = (None if each is None else _part(each, target.layout.grid) for each in (factor, extra))
        programs = triton.cdiv(rows.size, 8) * triton.cdiv(target.codes.shape[1], 128)
        kind = _kind(target.layout)[0]._replace(cell=1)
        launch(
            encode.encode,
            programs,
            device,
            _matrix(matrix),
            *per_block,
            sorted_table(element, device)[1:] if element.table else None,
            _data(target),
            rows.size,
            kind,
            rule,
            dtype,
            8,
            128,
        )
