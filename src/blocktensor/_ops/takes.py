"""Ops that take the input at a list of positions per dim: `index_select`, `flip`, `roll`, `repeat` and indexing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._errors import ArgumentTypeError
from .._grid import Axis, Grid, refine
from .._grid.axis import Indices
from .._kernels import Packed
from .._tensor import BlockTensor
from .._tensor.core import has_values
from .._tensor.declare import Op, Result
from .._torch import OpOverload
from .registry import Call, aten, handles, require, wrap_dim

# Per dim: None for all positions, an array, or a tensor whose values may not be looked at yet.
Positions = Sequence[Indices | Tensor | None]


def take_meta(tensor: BlockTensor, positions: Positions) -> Result:
    def take(axis: Axis, index: Indices | Tensor | None) -> Axis:
        if isinstance(index, Tensor):
            return Axis.whole(len(index)) if axis.blocks == 1 and axis.block > 1 else Axis(len(index), 1)
        return axis if index is None else refine.take(axis, index)

    def take_all(grid: Grid) -> list[Axis]:
        return [take(axis, index) for axis, index in zip(grid, positions, strict=True)]

    layout = tensor._layout.regrid(take_all)
    if positions[layout.dim] is not None:
        layout = layout._replace(start=0)
    return Result(layout.shape[: tensor.ndim], tensor.dtype, layout, args=(tensor, positions))


def take_kernel(tensor: BlockTensor, positions: Positions, out: Packed) -> None:
    source = tensor._packed
    chosen = {
        dim: checked_positions("index", index, source.layout.shape[dim]) if isinstance(index, Tensor) else index
        for dim, index in enumerate(positions)
        if index is not None
    }
    for name, part in source.parts.items():
        for dim, index in chosen.items():
            blocks = source.layout.grid_of(name)[dim].block_of(index[out.layout.grid_of(name)[dim].starts()])
            part = _select(part, dim, blocks)
        out.parts[name].copy_(part)

    packed_dim, codes, grid = source.layout.dim, source.codes, list(source.layout.grid)
    for dim, index in chosen.items():
        if dim != packed_dim:
            codes, grid[dim] = _select(codes, dim, index), Axis(len(index), 1)
    rows = Packed(source.layout._replace(grid=tuple(grid)), codes, {})
    if packed_dim in chosen:
        out.store(_select(rows.unpack(), packed_dim, chosen[packed_dim]))
    else:
        out.store_packed(rows)


def _select(tensor: Tensor, dim: int, index: Indices) -> Tensor:
    return tensor.index_select(dim, torch.from_numpy(index).to(tensor.device))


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


_TAKE = Op("take", take_meta, take_kernel)


def _take_tensor(op: str, tensor: BlockTensor, dim: int, index: Tensor, lowest: int | None = None) -> Call:
    size = tensor.shape[dim] if tensor.ndim else 1
    positions = checked_positions(op, index, size, lowest) if has_values(index) else index
    return Call(_TAKE, (tensor, _along(tensor, {dim: positions})))


@handles("lossless copy", aten.index_select.default)
def _index_select(func: OpOverload, tensor: Tensor, dim: int, index: Tensor) -> Any:
    if index.dtype not in (torch.int32, torch.int64):
        raise ArgumentTypeError(f"index_select: the index has dtype {index.dtype}; use int32 or int64")
    if index.ndim > 1 or (tensor.ndim == 0 and index.numel() != 1):
        raise IndexOutOfRange(
            f"index_select: the index has shape {tuple(index.shape)}; pass a vector that fits the input"
        )
    assert isinstance(tensor, BlockTensor)
    return _take_tensor("index_select", tensor, wrap_dim("index_select", dim, tensor.ndim), index.reshape(-1), lowest=0)


@handles("lossless copy", aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(func: OpOverload, tensor: Any, indices: Sequence[Tensor | None]) -> Any:
    chosen = _integer_indices(tensor, indices)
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
    flat = chosen[dims[0]].expand(shape).reshape(-1)
    if len(dims) > 1:
        flat = torch.zeros_like(flat, dtype=torch.int64)
        for dim, index in chosen.items():
            size = tensor.shape[dim]
            flat = flat * size + torch.arange(size, device=index.device)[index.expand(shape).reshape(-1)]
        tensor = tensor.movedim(dims, list(range(first, first + len(dims)))).flatten(first, first + len(dims) - 1)
    call = _take_tensor("index", tensor, first, flat)
    if len(shape) == 1:
        return call
    return aten._unsafe_view(call.op(*call.args), (*tensor.shape[:first], *shape, *tensor.shape[first + 1 :]))


def _integer_indices(tensor: Tensor, indices: Sequence[Tensor | None]) -> dict[int, Tensor]:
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
    return take_meta(tensor, _along(tensor, {dim: np.arange(shape[dim] - 1, -1, -1) for dim in dims}))


def _roll_meta(tensor: BlockTensor, shifts: Sequence[int], dims: Sequence[int]) -> Result:
    require(
        len(shifts) == len(dims),
        "roll",
        f"shifts {list(shifts)} and dims {list(dims)} differ in length; give a shift per dim",
    )
    chosen: dict[int, Indices] = {}
    for shift, dim in zip(shifts, dims, strict=True):
        dim = wrap_dim("roll", dim, tensor.ndim)
        chosen[dim] = np.roll(chosen.get(dim, np.arange(tensor._layout.shape[dim])), int(shift))
    return take_meta(tensor, _along(tensor, chosen))


def _repeat_meta(tensor: BlockTensor, repeats: Sequence[int]) -> Result:
    require(min(repeats, default=0) >= 0, "repeat", f"repeats are {list(repeats)}; none may be negative")
    sizes = tensor._layout.shape
    chosen = {dim: np.tile(np.arange(sizes[dim]), int(count)) for dim, count in enumerate(repeats) if count != 1}
    return take_meta(tensor, _along(tensor, chosen))


_FLIP = Op("flip", _flip_meta, take_kernel)
_ROLL = Op("roll", _roll_meta, take_kernel)
_REPEAT = Op("repeat", _repeat_meta, take_kernel)


@handles("lossless copy", aten.flip.default)
def _flip(func: OpOverload, tensor: BlockTensor, dims: Sequence[int]) -> Call:
    return Call(_FLIP, (tensor, dims))


@handles("lossless copy", aten.roll.default)
def _roll(func: OpOverload, tensor: BlockTensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    if dims or len(shifts) != 1:
        require(len(shifts) > 0, "roll", "shifts is empty; give at least one")
        return Call(_ROLL, (tensor, shifts, dims))
    return aten._unsafe_view(_ROLL(tensor.reshape(-1), shifts, [0]), tensor.shape)


@handles("lossless copy", aten.repeat.default)
def _repeat(func: OpOverload, tensor: BlockTensor, repeats: Sequence[int]) -> Call:
    extra = len(repeats) - tensor.ndim
    require(extra >= 0, "repeat", f"repeats {list(repeats)} are fewer than the {tensor.ndim} dims; give one per dim")
    return Call(_REPEAT, (tensor[(None,) * extra], repeats))


@handles("lossless copy", aten.rot90.default)
def _rot90(func: OpOverload, tensor: BlockTensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Any:
    func(torch.empty([0] * tensor.ndim), k, dims)  # for torch's checks
    flipped = tensor.flip(list([(), dims[1:], dims, dims[:1]][k % 4]))
    return flipped.transpose(*dims) if k % 2 else flipped
