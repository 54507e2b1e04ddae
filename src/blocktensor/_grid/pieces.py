"""Cutting a large tensor into pieces, so that an op's temporary tensors stay small and stay in the cache."""

import itertools
from collections.abc import Iterator, Sequence

from .axis import Axis, Box, Grid

# Elements per piece. Read it as `pieces.PIECE`, so that tests can lower it for the whole package.
PIECE = 1 << 20

# How many times smaller to make the pieces of a step that holds many temporary values for each element.
COSTLY = 6
# The same for a step that also holds 64-bit coordinates for each element.
INDEXED = 16


def size(cost: int = 1) -> int:
    return max(PIECE // cost, 1)


def spans(grid: Grid, order: Sequence[int], cost: int = 1) -> list[list[tuple[int, int]]]:
    """Per dim, the (start, size) of each piece. Pieces hold whole blocks, and are longest along the last of `order`."""
    room = size(cost)
    for axis in grid:
        room //= max(min(axis.block, axis.size), 1)
    result: list[list[tuple[int, int]]] = [[] for _ in grid]
    for dim in reversed(order):
        axis, per_piece = grid[dim], max(room, 1)
        starts = Axis(axis.size, axis.block * min(per_piece, max(axis.blocks, 1)), axis.phase).starts().tolist()
        result[dim] = [(start, end - start) for start, end in itertools.pairwise([*starts, axis.size])]
        room //= max(axis.blocks, 1)
    return result


def boxes(grid: Grid, order: Sequence[int], cost: int = 1) -> Iterator[Box]:
    return itertools.product(*spans(grid, order, cost))


def tiles(shape: Sequence[int], order: Sequence[int] | None = None, cost: int = 1) -> Iterator[Box]:
    """Pieces that pay no heed to blocks. By default they come in row-major order."""
    return boxes(unit_grid(shape), range(len(shape)) if order is None else order, cost)


def unit_grid(shape: Sequence[int]) -> Grid:
    return tuple(Axis(size, 1) for size in shape)
