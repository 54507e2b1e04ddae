"""`cat` and `stack`. Blocks that were cut are restored where the pieces allow it; otherwise the grid is refined."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _kernels
from ..._grid import Axis, Grid, refine, whole_grid
from ..._packed import OUTER_PARTS, Layout, Packed
from ..._packed.bits import raw
from ..._packed.blocks import resample
from ..._packed.widen import common_types, widen
from ..._tensor import BlockTensor
from ..._tensor.core import has_values
from ..._torch import OpOverload
from ..declare import Result
from ..registry import Call, aten, require, require_same_device, wrap_dim
from ..table import Table

TABLE = Table()


def _joined_grid(grids: Sequence[Grid], dim: int, healed: Sequence[bool]) -> Grid:
    return tuple(
        refine.join(axes, healed) if d == dim else refine.common(axes)
        for d, axes in enumerate(zip(*grids, strict=True))
    )


def _cat_meta(pieces: Sequence[BlockTensor], dim: int, healed: Sequence[bool], outer_healed: Sequence[bool]) -> Result:
    layouts = [piece._layout for piece in pieces]
    grid = _joined_grid([each.grid for each in layouts], dim, healed)
    layout = common_types(layouts)._replace(grid=grid, outer_grid=whole_grid([axis.size for axis in grid]))
    if layout.has_outer:
        layout = layout._replace(outer_grid=_joined_grid([each.outer_grid for each in layouts], dim, outer_healed))
    return Result(layout.shape, pieces[0].dtype, layout, args=(pieces, dim))


def _cat_kernel(pieces: Sequence[BlockTensor], dim: int, out: Packed) -> None:
    start = 0
    for piece in pieces:
        source, size = widen(piece._packed, out.layout), piece.shape[dim]
        target = out.narrow(dim, start, size)
        _kernels.copy_codes(source, target)
        for name, part in source.parts.items():
            old, new = source.layout.grid_of(name), target.layout.grid_of(name)
            part = resample(part, old, _with_axis(new, dim, old[dim]))
            if old[dim].blocks == new[dim].blocks:
                target.parts[name].copy_(part)
            else:
                _kernels.take(part, dim, old[dim].block_of(new[dim].starts()), target.parts[name])
        start += size


def _with_axis(grid: Grid, dim: int, axis: Axis) -> Grid:
    return (*grid[:dim], axis, *grid[dim + 1 :])


_CAT = TABLE.op("cat", _cat_meta, _cat_kernel)


def _is_healed(left: BlockTensor, right: BlockTensor, dim: int, types: Layout, outer: bool) -> bool:
    """Whether the seam cuts a block whose two halves hold the same bits in every part."""
    grids = [piece._layout.outer_grid if outer else piece._layout.grid for piece in (left, right)]
    if not (grids[1][dim].phase and refine.continues(grids[0][dim], grids[1][dim]) and has_values(left)):
        return False
    halves = [
        widen(left._packed.narrow(dim, left.shape[dim] - 1, 1), types),
        widen(right._packed.narrow(dim, 0, 1), types),
    ]
    for name in (name for name in types.part_dtypes if (name in OUTER_PARTS) == outer):
        grids = [_with_axis(half.layout.grid_of(name), dim, Axis(1, 1)) for half in halves]
        shared = tuple(map(refine.common, zip(*grids, strict=True)))
        if not torch.equal(
            *(raw(resample(half.parts[name], grid, shared)) for half, grid in zip(halves, grids, strict=True))
        ):
            return False
    return True


def _are_alike(tensors: Sequence[Tensor]) -> bool:
    first = tensors[0]
    return isinstance(first, BlockTensor) and all(
        isinstance(tensor, BlockTensor) and tensor.format == first.format for tensor in tensors
    )


@TABLE.handles("lossless copy", aten.cat.default)
def _cat(func: OpOverload, tensors: Sequence[Any], dim: int = 0) -> Any:
    if len({tensor.dtype for tensor in tensors}) > 1:
        return NotImplemented
    require_same_device("cat", *tensors)
    require(all(tensor.ndim for tensor in tensors), "cat", "a 0-d tensor cannot be concatenated; use stack")
    # torch lets an empty vector join tensors of any rank.
    tensors = [tensor for tensor in tensors if tensor.shape != (0,)] or tensors
    dim = wrap_dim("cat", dim, tensors[0].ndim)
    for index, tensor in enumerate(tensors):
        require(
            tensor.ndim == tensors[0].ndim
            and all(a == b or d == dim for d, (a, b) in enumerate(zip(tensor.shape, tensors[0].shape, strict=True))),
            "cat",
            f"input {index} has shape {tuple(tensor.shape)} but input 0 has {tuple(tensors[0].shape)}; "
            f"sizes must match except in dim {dim}",
        )
    pieces = [tensor for tensor in tensors if tensor.shape[dim]] or tensors[:1]
    if not _are_alike(pieces):
        return NotImplemented
    types, seams = common_types([piece._layout for piece in pieces]), list(itertools.pairwise(pieces))
    healed = [_is_healed(*seam, dim, types, outer=False) for seam in seams]
    outer_healed = [types.has_outer and _is_healed(*seam, dim, types, outer=True) for seam in seams]
    return Call(_CAT, (pieces, dim, healed, outer_healed))


@TABLE.handles("lossless copy", aten.stack.default)
def _stack(func: OpOverload, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    shapes = sorted({tuple(tensor.shape) for tensor in tensors})
    require(len(shapes) == 1, "stack", f"the inputs have shapes {shapes}; make them equal, or use cat")
    dim = wrap_dim("stack", dim, tensors[0].ndim + 1)
    return _cat(func, [tensor.unsqueeze(dim) for tensor in tensors], dim)
