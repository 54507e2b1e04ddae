"""Going between one value per element and one per block, in plain torch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .._grid import Box, Grid, pieces
from .._grid.axis import cut_grid, elements_of


def select(tensor: Tensor, dim: int, index: Tensor) -> Tensor:
    """`index_select`. Along the innermost dim, torch copies each element with a call of its own, and `gather` wins."""
    if tensor.stride(dim) != 1 or tensor.ndim == 1:
        return tensor.index_select(dim, index)
    shape = [len(index) if d == dim else size for d, size in enumerate(tensor.shape)]
    return tensor.gather(dim, index.view([-1 if d == dim else 1 for d in range(tensor.ndim)]).expand(shape))


def spread(part: Tensor, grid: Grid) -> Tensor:
    """Per-block values as a tensor that broadcasts to the elements."""
    for dim, axis in enumerate(grid):
        if axis.block > 1 and axis.blocks > 1:
            part = select(
                part, dim, (torch.arange(axis.size, dtype=torch.int64, device=part.device) + axis.phase) // axis.block
            )
    return part


def reduce_blocks(values: Tensor, grid: Grid, reduction: Callable[..., Tensor], neutral: float = 0) -> Tensor:
    """Reduce each block of a tensor that has elements. Places outside the tensor count as `neutral`."""
    for dim in reversed(range(len(grid))):
        axis = grid[dim].tight()
        if axis.block > 1:
            tail = axis.blocks * axis.block - axis.phase - axis.size
            if axis.phase or tail:
                values = F.pad(values, (0, 0) * (len(grid) - 1 - dim) + (axis.phase, tail), value=neutral)
            values = reduction(values.unflatten(dim, (axis.blocks, axis.block)), dim + 1)
    return values


def resample(part: Tensor, old: Grid, new: Grid) -> Tensor:
    """A part on another grid: each new block takes the value at its first element."""
    for dim, (source, target) in enumerate(zip(old, new, strict=True)):
        if source.tight() != target.tight():
            part = select(part, dim, torch.from_numpy(source.block_of(target.starts())).to(part.device))
    return part


def resample_into(part: Tensor, old: Grid, new: Grid, out: Tensor) -> None:
    """`out.copy_(resample(part, old, new))` in pieces, because a part on a fine grid is as large as a dense tensor."""
    if all(source.tight() == target.tight() for source, target in zip(old, new, strict=True)):
        out.copy_(part)
        return
    for blocks in pieces.tiles(out.shape, cost=pieces.COSTLY):
        box = elements_of(new, blocks)
        window(out, blocks).copy_(resample(block_window(part, old, box), cut_grid(old, box), cut_grid(new, box)))


def window(tensor: Tensor, box: Box) -> Tensor:
    return tensor[tuple(slice(start, start + size) for start, size in box)]


def block_window(part: Tensor, grid: Grid, box: Box) -> Tensor:
    """The entries of a part that belong to a box of elements."""
    cuts = [axis.cut(*span) for axis, span in zip(grid, box, strict=True)]
    return window(part, [(first, axis.blocks) for axis, first in cuts])
