"""Going between one value per element and one per block, in plain torch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .._grid import Grid


def spread(part: Tensor, grid: Grid) -> Tensor:
    """Per-block values as a tensor that broadcasts to the elements."""
    for dim, axis in enumerate(grid):
        if axis.block > 1 and axis.blocks > 1:
            part = part.index_select(dim, (torch.arange(axis.size, device=part.device) + axis.phase) // axis.block)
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
    """A part on a finer or a coarser grid: each new block takes the value at its first element."""
    for dim, (source, target) in enumerate(zip(old, new, strict=True)):
        if source.blocks != target.blocks:
            part = part.index_select(dim, torch.from_numpy(source.block_of(target.starts())).to(part.device))
    return part
