"""Working through a large tensor in pieces that stay in the cache."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .. import _kernels
from .._grid import Axis, Grid
from .._grid.strided import row_major_strides
from .._kernels.packed import Box
from .core import BlockTensor

# Elements per piece.
PIECE = 1 << 20


def spans(grid: Grid, order: Sequence[int]) -> list[list[tuple[int, int]]]:
    """Per dim, the (start, size) of each piece. Pieces hold whole blocks, and are longest along the last of `order`."""
    extents = [min(axis.block, axis.size) for axis in grid]
    room = PIECE
    for extent in extents:
        room //= max(extent, 1)
    result: list[list[tuple[int, int]]] = [[] for _ in grid]
    for dim in reversed(order):
        axis, per_piece = grid[dim], max(room, 1)
        starts = Axis(axis.size, axis.block * min(per_piece, max(axis.blocks, 1)), axis.phase).starts().tolist()
        result[dim] = [(start, end - start) for start, end in itertools.pairwise([*starts, axis.size])]
        room //= max(axis.blocks, 1)
    return result


def boxes(grid: Grid, order: Sequence[int]) -> Iterator[Box]:
    return itertools.product(*spans(grid, order))


def unit_grid(shape: Sequence[int]) -> Grid:
    return tuple(Axis(size, 1) for size in shape)


def window(tensor: Tensor, box: Box) -> Tensor:
    return tensor[tuple(slice(start, start + size) for start, size in box)]


class PieceReader:
    """Dense pieces of a quantized tensor. Each call overwrites the piece before it."""

    def __init__(self, tensor: BlockTensor) -> None:
        self._packed = tensor._packed
        self._order = self._packed.layout.packed_last()
        self._buffer = torch.empty(0, dtype=tensor.dtype, device=tensor.device)

    def blank(self, box: Box) -> Tensor:
        shape = [size for _, size in box]
        if self._buffer.numel() < math.prod(shape):
            self._buffer = self._buffer.new_empty(math.prod(shape))
        strides = row_major_strides([shape[dim] for dim in self._order])
        return self._buffer.as_strided(shape, [strides[self._order.index(dim)] for dim in range(len(shape))])

    def __call__(self, box: Box) -> Tensor:
        piece = self.blank(box)
        _kernels.dequantize(self._packed.cut(box), piece)
        return piece
