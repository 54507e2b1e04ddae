"""How tensors become the arguments of a Triton kernel."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._formats import INTEGER_SCALES, NIBBLES, Element, dtype_name
from ..._grid import Axis, Grid, counts
from ..._packed import OUTER_PARTS, Layout, Packed

RUN = 32  # as in runs.py
_DENSE = (torch.float32, torch.bfloat16, torch.float16)
_SCALE_TYPES = {
    torch.uint8: "exponent",
    **{dtype: "signed" if low else "unsigned" for dtype, (low, _) in INTEGER_SCALES.items()},
} | {NIBBLES: "nibbles"}
LONGEST = 1 << 26  # along one dim, so that positions in bits fit in 32; offsets of rows have 64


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
    has_ptx: bool = False  # whether inline assembly for sm_80 may be used


class Types(NamedTuple):
    x: str
    out: str
    bias: str


def kind_of(layout: Layout) -> tuple[Kind, int]:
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


@cache  # A CUDA graph keeps the address of a table, so none may ever be freed.
def _table(element: Element, device: torch.device) -> Tensor:
    # While torch.compile warms up a CUDA graph, this thread allocates from a pool in which nothing else may stay.
    with ThreadPoolExecutor(1) as other:
        return other.submit(torch.tensor, element.table, dtype=torch.float32, device=device).result()


def dense_matrix(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.resolve_neg(), *tensor.stride()


def _dim(stride: int, axis: Axis) -> tuple[Any, ...]:
    """A GPU has no instruction that divides integers, so the usual block sizes are compiled in."""
    if axis.blocks == 1:
        return tl.constexpr(0), 1, tl.constexpr(0)
    block = tl.constexpr(axis.block) if axis.block.bit_count() == 1 else axis.block
    return stride, block, axis.phase or tl.constexpr(0)


def block_part(part: Tensor, grid: Grid) -> tuple[Any, ...]:
    """A per-block part, with the stride, block size and phase of each dim. The last two dims come first."""
    dims = [_dim(stride, axis.tight()) for stride, axis in zip(part.stride(), grid, strict=True)]
    return part, *(number for dim in dims[-2:] + dims[:-2] for number in dim)


def codes_of(packed: Packed) -> tuple[Any, ...]:
    strides = packed.codes.stride()
    return packed.codes, strides[-2], packed.layout.start, packed.layout.shape[-1], *strides[:-2]


def part_names(layout: Layout) -> tuple[str, ...]:
    """The parts in the order in which a kernel takes them."""
    return "scale", layout.format._extra_part or "", *OUTER_PARTS


def operand_of(packed: Packed) -> tuple[Any, ...]:
    """Matrices whose codes are packed along their rows, with an empty tuple for each part that they lack."""
    layout = packed.layout
    element, names = layout.format._element, part_names(layout)
    parts = (block_part(packed.parts[name], layout.grid_of(name)) if name in packed.parts else () for name in names)
    # Triton 3.6 loses the constants in nested tuples if a tensor stands beside them, so the table gets a tuple too.
    return codes_of(packed), *parts, (_table(element, packed.device),) if element.table else ()


def matrices(packed: Packed, dense: Tensor) -> Iterator[tuple[Packed, Tensor]]:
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
        yield from matrices(packed.select(index), dense[index])


def suits(*tensors: Tensor) -> bool:
    return all(each.dtype in _DENSE and not each.is_neg() and max(each.shape) <= LONGEST for each in tensors)


def is_aligned(tensor: Tensor, row_bytes: int = 16) -> bool:
    """Whether the rows are contiguous, the first starts at a multiple of 16 bytes, and the rest at one of these."""
    *outer, last = tensor.stride()
    return last == 1 and tensor.data_ptr() % 16 == 0 and all(n * tensor.itemsize % row_bytes == 0 for n in outer)


@cache
def _has_ptx(device: torch.device) -> bool:
    if torch.version.hip is not None or triton.knobs.runtime.interpret:
        return False
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def run_kind(packed: Packed) -> Kind | None:
    """The constants for the kernels that read whole runs, or None if the rows do not consist of such runs."""
    layout = packed.layout
    (kind, lead), columns = kind_of(layout), layout.shape[-1]
    if lead or layout.start or columns % RUN or kind.cell == 1 or not is_aligned(packed.codes, 4):
        return None
    unit = 2.0 ** (15 - kind.bias) if kind.element in ("float", "magnitude") else kind.unit
    return kind._replace(unit=unit, has_ptx=_has_ptx(packed.device))
