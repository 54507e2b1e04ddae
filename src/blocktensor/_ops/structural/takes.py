"""Ops that take the input at a list of positions per dim: `index_select`, `flip`, `roll`, `repeat` and indexing."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import _kernels
from ..._errors import ArgumentTypeError
from ..._grid import Axis, Grid, pieces, refine
from ..._grid.axis import Indices
from ..._grid.refine import Cycle
from ..._grid.selection import Selection
from ..._packed import Packed, places
from ..._packed.blocks import resample, select
from ..._packed.views import view_packed
from ..._tensor import BlockTensor
from ..._tensor.core import has_values
from ..._torch import OpOverload
from ..declare import Result
from ..registry import Call, aten, require, wrap_dim
from ..table import Table
from .views import view as make_view

TABLE = Table()

# Per dim: None for all positions, an array, a cycle, or a tensor whose values may not be looked at yet.
Positions = Sequence[Indices | Cycle | Tensor | None]


def _take_axis(axis: Axis, index: Indices | Cycle | Tensor | None) -> Axis:
    if isinstance(index, Tensor):
        return Axis.whole(len(index)) if axis.blocks == 1 and axis.block > 1 else Axis(len(index), 1)
    if isinstance(index, Cycle):
        return refine.take_cycle(axis, index)
    return axis if index is None else refine.take(axis, index)


def take_meta(tensor: BlockTensor, positions: Positions) -> Result:
    layout = tensor._layout.regrid(lambda grid: list(map(_take_axis, grid, positions)))
    if positions[layout.dim] is not None:
        layout = layout._replace(start=0)
    return Result(layout.shape[: tensor.ndim], tensor.dtype, layout, args=(tensor, positions))


def take_kernel(tensor: BlockTensor, positions: Positions, out: Packed) -> None:
    base, view = tensor._holder.packed, tensor._geometry
    checked = [
        checked_positions("index", index, size) if isinstance(index, Tensor) else index
        for index, size in zip(positions, view.size, strict=True)
    ]
    has_long_index = any(
        index is not None and size > pieces.size(pieces.INDEXED)
        for index, size in zip(checked, out.layout.shape, strict=True)
    )
    for box in pieces.tiles(out.layout.shape, out.layout.packed_last(), pieces.COSTLY if has_long_index else 1):
        # Each piece reads the range of the source that its positions span, and picks from that.
        spans, chosen = list(box), {}
        for dim, (index, (start, count)) in enumerate(zip(checked, box, strict=True)):
            if (
                isinstance(index, Cycle)
                and index.step == 1
                and (at := (index.first + start) % index.period) + count <= index.period
            ):
                spans[dim] = (at, count)
            elif index is not None:
                along = index.positions(start, count) if isinstance(index, Cycle) else index[start : start + count]
                spans[dim], chosen[dim] = (int(along.min()), int(np.ptp(along)) + 1), along - along.min()
        _take_piece(view_packed(base, view.cut(spans)), chosen, out.cut(box))


def _take_piece(source: Packed, chosen: dict[int, Indices], out: Packed) -> None:
    for name, part in source.parts.items():
        old, new = list(source.layout.grid_of(name)), out.layout.grid_of(name)
        for dim, index in chosen.items():
            part, old[dim] = _select(part, dim, old[dim].block_of(index[new[dim].starts()])), new[dim]
        out.parts[name].copy_(resample(part, tuple(old), new))

    packed_dim, codes, grid = source.layout.dim, source.codes, list(source.layout.grid)
    for dim, index in chosen.items():
        if dim != packed_dim:
            codes, grid[dim] = _select(codes, dim, index), Axis(len(index), 1)
    rows = Packed(source.layout._replace(grid=tuple(grid)), codes, {})
    if packed_dim in chosen:
        out.store(places.codes_along(rows, *places.as_index([chosen[packed_dim]], out.device)))
    elif chosen:
        out.store_packed(rows)
    else:
        _kernels.copy_codes(source, out)


def _select(tensor: Tensor, dim: int, index: Indices) -> Tensor:
    return select(tensor, dim, *places.as_index([index], tensor.device))


def _points_meta(tensor: BlockTensor, dims: Sequence[int], first: int, flat: Indices | Tensor) -> Result:
    """The elements at `flat` positions in several `dims` taken together, as a dim at `first` among the others."""

    def take(grid: Grid) -> list[Axis]:
        merged = reduce(lambda inner, outer: refine.merge(outer, inner), [grid[dim] for dim in reversed(dims)])
        others = [axis for dim, axis in enumerate(grid) if dim not in dims]
        return [*others[:first], _take_axis(merged, flat), *others[first:]]

    layout = tensor._layout.regrid(take)
    if layout.dim in dims:
        layout = layout._replace(dim=len(layout.grid) - 1, start=0)
    else:
        among_others = layout.dim - sum(dim < layout.dim for dim in dims)
        layout = layout._replace(dim=among_others + (among_others >= first))
    return Result(layout.shape, tensor.dtype, layout)


def _points_kernel(tensor: BlockTensor, dims: Sequence[int], first: int, flat: Indices | Tensor, out: Packed) -> None:
    sizes = [tensor.shape[dim] for dim in dims]
    flat = checked_positions("index", flat, math.prod(sizes)) if isinstance(flat, Tensor) else flat
    source = tensor._packed
    rows = out.permute([first, *(dim for dim in range(len(out.layout.grid)) if dim != first)])
    for (span,) in pieces.tiles([len(flat)], cost=pieces.INDEXED):
        points = dict(zip(dims, np.unravel_index(flat[span[0] : sum(span)], sizes), strict=True))
        places.read_into(source, Selection.of_points(source.layout.shape, points), rows.narrow(0, *span))


def checked_positions(op: str, index: Tensor, size: int, lowest: int | None = None) -> Indices:
    """The values of an index tensor, with negative ones counted from the end."""
    values = index.cpu().numpy().astype(np.int64)
    lowest = -size if lowest is None else lowest
    outside = values[(values < lowest) | (values >= size)]
    if len(outside):
        raise IndexOutOfRange(
            f"{op}: index {outside[0]} is out of range for a dim of size {size}; use {lowest} to {size - 1}"
        )
    return np.where(values < 0, values + size, values)


class IndexOutOfRange(IndexError, RuntimeError):
    """torch raises one or the other, depending on the op and the dim."""


def _along(tensor: Tensor, chosen: dict[int, Any]) -> list[Any]:
    return [chosen.get(dim) for dim in range(max(tensor.ndim, 1))]


_TAKE = TABLE.op("take", take_meta, take_kernel)
_TAKE_POINTS = TABLE.op("take_points", _points_meta, _points_kernel)


def take_flat(vector: BlockTensor, index: Tensor) -> BlockTensor:
    """`vector[index]` with a scale for each element, which spares the search for a coarser grid."""
    return make_view(aten._unsafe_view.default, _TAKE(vector, [index.reshape(-1)]), index.shape)


def _take_tensor(op: str, tensor: BlockTensor, dim: int, index: Tensor, lowest: int | None = None) -> Call:
    size = tensor.shape[dim] if tensor.ndim else 1
    positions = checked_positions(op, index, size, lowest) if has_values(index) else index
    return Call(_TAKE, (tensor, _along(tensor, {dim: positions})))


@TABLE.handles("lossless copy", aten.index_select.default)
def _index_select(func: OpOverload, tensor: Tensor, dim: int, index: Tensor) -> Any:
    if index.dtype not in (torch.int32, torch.int64):
        raise ArgumentTypeError(f"index_select: the index has dtype {index.dtype}; use int32 or int64")
    if index.ndim > 1 or (tensor.ndim == 0 and index.numel() != 1):
        raise IndexOutOfRange(
            f"index_select: the index has shape {tuple(index.shape)}; pass a vector that fits the input"
        )
    assert isinstance(tensor, BlockTensor)
    return _take_tensor("index_select", tensor, wrap_dim("index_select", dim, tensor.ndim), index.reshape(-1), lowest=0)


@TABLE.handles("lossless copy", aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(func: OpOverload, tensor: Any, indices: Sequence[Tensor | None]) -> Any:
    chosen = integer_indices(tensor, indices)
    if not chosen:
        return NotImplemented
    dims = list(chosen)
    try:
        shape = np.broadcast_shapes(*(tuple(map(int, index.shape)) for index in chosen.values()))
    except ValueError:
        shapes = ", ".join(str(tuple(index.shape)) for index in chosen.values())
        raise IndexError(f"index: the indices have shapes {shapes}; make them broadcast together") from None
    # As in NumPy, the new dims take the place of the indexed ones if those are adjacent, and come first otherwise.
    first = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    if len(dims) == 1:
        call = _take_tensor("index", tensor, first, chosen[first].reshape(-1))
    elif tensor.numel() == 0:
        flat = _flat_index(tensor, chosen, shape)
        tensor = tensor.movedim(dims, list(range(first, first + len(dims)))).flatten(first, first + len(dims) - 1)
        call = _take_tensor("index", tensor, first, flat)
    else:
        flat = _flat_index(tensor, chosen, shape)
        call = Call(_TAKE_POINTS, (tensor, dims, first, flat.cpu().numpy() if has_values(flat) else flat))
    if len(shape) == 1:
        return call
    taken = call.op(*call.args)
    return aten._unsafe_view(taken, (*taken.shape[:first], *shape, *taken.shape[first + 1 :]))


def _flat_index(tensor: Tensor, chosen: dict[int, Tensor], shape: Sequence[int]) -> Tensor:
    """Positions in the chosen dims flattened into one. Indexing a range checks each, also in a compiled graph."""
    flat = torch.zeros(shape, dtype=torch.int64, device=tensor.device)
    for dim, index in chosen.items():
        size = tensor.shape[dim]
        if has_values(index) and flat.numel():
            along = torch.from_numpy(checked_positions("index", index, size)).to(tensor.device)
        else:
            along = torch.arange(size, dtype=torch.int64, device=tensor.device)[index.expand(shape)]
        flat = flat * size + along
    return flat.reshape(-1)


def integer_indices(tensor: Tensor, indices: Sequence[Tensor | None]) -> dict[int, Tensor]:
    """The index for each indexed dim, with masks turned into positions. Empty if torch should decide."""
    chosen, dim = {}, 0
    for index in indices:
        if index is None:
            dim += 1
            continue
        is_mask = index.dtype in (torch.bool, torch.uint8)
        if is_mask and not (index.ndim and has_values(index) and index.shape == tensor.shape[dim : dim + index.ndim]):
            return {}
        if not is_mask and index.dtype not in (torch.int32, torch.int64):
            return {}
        for positions in index.nonzero().unbind(1) if is_mask else (index,):
            chosen[dim] = positions
            dim += 1
    return chosen if dim <= tensor.ndim else {}


def _flip_meta(tensor: BlockTensor, dims: Sequence[int]) -> Result:
    dims = [wrap_dim("flip", dim, tensor.ndim) for dim in dims]
    require(len(set(dims)) == len(dims), "flip", f"dims {dims} name a dim twice; name each once")
    shape = tensor._layout.shape
    return take_meta(tensor, _along(tensor, {dim: Cycle(shape[dim] - 1, -1, shape[dim], shape[dim]) for dim in dims}))


def _roll_meta(tensor: BlockTensor, shifts: Sequence[int], dims: Sequence[int]) -> Result:
    require(
        len(shifts) == len(dims),
        "roll",
        f"shifts {list(shifts)} and dims {list(dims)} differ in length; give a shift per dim",
    )
    sizes, totals = tensor._layout.shape, Counter[int]()
    for shift, dim in zip(shifts, dims, strict=True):
        totals[wrap_dim("roll", dim, tensor.ndim)] += int(shift)
    chosen = {dim: Cycle(-shift % max(sizes[dim], 1), 1, sizes[dim], sizes[dim]) for dim, shift in totals.items()}
    return take_meta(tensor, _along(tensor, chosen))


def _repeat_meta(tensor: BlockTensor, repeats: Sequence[int]) -> Result:
    require(min(repeats, default=0) >= 0, "repeat", f"repeats are {list(repeats)}; none may be negative")
    sizes = tensor._layout.shape
    chosen = {dim: Cycle(0, 1, sizes[dim] * int(count), sizes[dim]) for dim, count in enumerate(repeats) if count != 1}
    return take_meta(tensor, _along(tensor, chosen))


_FLIP = TABLE.op("flip", _flip_meta, take_kernel)
_ROLL = TABLE.op("roll", _roll_meta, take_kernel)
_REPEAT = TABLE.op("repeat", _repeat_meta, take_kernel)


@TABLE.handles("lossless copy", aten.flip.default)
def _flip(func: OpOverload, tensor: BlockTensor, dims: Sequence[int]) -> Call:
    return Call(_FLIP, (tensor, dims))


@TABLE.handles("lossless copy", aten.roll.default)
def _roll(func: OpOverload, tensor: BlockTensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    if dims or len(shifts) != 1:
        require(len(shifts) > 0, "roll", "shifts is empty; give at least one")
        return Call(_ROLL, (tensor, shifts, dims))
    return aten._unsafe_view(_ROLL(tensor.reshape(-1), shifts, [0]), tensor.shape)


@TABLE.handles("lossless copy", aten.repeat.default)
def _repeat(func: OpOverload, tensor: BlockTensor, repeats: Sequence[int]) -> Call:
    extra = len(repeats) - tensor.ndim
    require(extra >= 0, "repeat", f"repeats {list(repeats)} are fewer than the {tensor.ndim} dims; give one per dim")
    return Call(_REPEAT, (tensor[(None,) * extra], repeats))


@TABLE.handles("lossless copy", aten.rot90.default)
def _rot90(func: OpOverload, tensor: BlockTensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Any:
    func(torch.empty([0] * tensor.ndim, dtype=torch.float32, device="cpu"), k, dims)  # for torch's checks
    flipped = tensor.flip(list([(), dims[1:], dims, dims[:1]][k % 4]))
    return flipped.transpose(*dims) if k % 2 else flipped
