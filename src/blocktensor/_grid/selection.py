"""The elements of a tensor that a read or a write at chosen places touches."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from .axis import Axis, Box, Grid, Indices, whole_box
from .refine import refines
from .strided import Geometry, place


@dataclass(frozen=True, eq=False)
class Selection:
    """A list of points in some dims of a tensor, crossed with a range in each of the other dims.

    The selected elements form a *compact tensor*, which has a row for each point, followed by the ranged dims. In a
    matrix, `q[[5, 9], 2:]` is two points in dim 0 and a range in dim 1, and a diagonal is points in both dims. A plain
    slice has no points, and its compact tensor has a single row.
    """

    ranges: Mapping[int, tuple[int, int]]  # a start and a size, by dim
    points: Mapping[int, Indices]  # a coordinate for each row, by dim
    rows: Axis  # rows that share a block of this axis lie in the same blocks of the tensor
    is_padding: NDArray[np.bool_] | None = None  # rows that only repeat the row before them

    @classmethod
    def of_box(cls, box: Box) -> "Selection":
        return cls(dict(enumerate(box)), {}, Axis(1, 1))

    @classmethod
    def of_points(cls, shape: Sequence[int], points: Mapping[int, Indices]) -> "Selection":
        """The points, with all of each other dim."""
        ranges = {dim: span for dim, span in enumerate(whole_box(shape)) if dim not in points}
        return cls(ranges, points, Axis(len(next(iter(points.values()))), 1))

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the compact tensor."""
        return (self.rows.size, *(size for _, size in self.ranges.values()))

    def cut(self, box: Box) -> "Selection":
        """The elements in a box of the compact tensor."""
        (first, count), *spans = box
        rows = slice(first, first + count)
        return Selection(
            {dim: (old[0] + new[0], new[1]) for (dim, old), new in zip(self.ranges.items(), spans, strict=True)},
            {dim: along[rows] for dim, along in self.points.items()},
            self.rows.cut(first, count)[0],
            None if self.is_padding is None else self.is_padding[rows],
        )

    def compact_grid(self, grid: Grid, inner: Grid) -> Grid:
        """What a grid of the tensor becomes in the compact tensor. `inner` is the grid that `rows` was made for."""
        if all(grid[dim].blocks == 1 for dim in self.points):
            rows = Axis.whole(self.rows.size)
        elif all(refines(inner[dim], grid[dim]) for dim in self.points):
            rows = self.rows
        else:
            rows = Axis(self.rows.size, 1)
        return (rows, *(grid[dim].cut(*span)[0] for dim, span in self.ranges.items()))

    def block_ids(self, grid: Grid) -> Indices:
        """A number for each row, which is equal for rows that lie in the same blocks of `grid`."""
        ids = np.zeros(self.rows.size, dtype=np.int64)
        for dim, along in self.points.items():
            ids = ids * grid[dim].blocks + grid[dim].block_of(along)
        return ids

    def grouped(self, grid: Grid) -> tuple["Selection", Indices]:
        """The same distinct points, with those of each block side by side, and the old row of each new row.

        The kernels need a regular grid, so every block gets as many rows as the fullest one, by repeating its last
        point. A repeated value changes neither a block's scale nor what is stored.
        """
        ids = self.block_ids(grid)
        order = np.argsort(ids, kind="stable")
        _, firsts, counts = np.unique(ids[order], return_index=True, return_counts=True)
        places = np.arange(counts.max())
        origin = order[firsts[:, None] + np.minimum(places, counts[:, None] - 1)].ravel()
        points = {dim: along[origin] for dim, along in self.points.items()}
        is_padding = (places >= counts[:, None]).ravel()
        return replace(self, points=points, rows=Axis(len(origin), len(places)), is_padding=is_padding), origin

    def blocks_in(self, grid: Grid, compact: Grid) -> list[Indices]:
        """For each block of the `compact` grid, the block of `grid` that holds it: a broadcastable index per dim."""
        corners = np.ix_(*(axis.starts() for axis in compact))
        positions = {dim: along[corners[0]] for dim, along in self.points.items()}
        positions |= {dim: span[0] + at for (dim, span), at in zip(self.ranges.items(), corners[1:], strict=True)}
        return [axis.block_of(positions[dim]) for dim, axis in enumerate(grid)]

    def block_sizes(self, grid: Grid, compact: Grid) -> Indices:
        """For each block of the `compact` grid, how many elements, selected or not, its block of `grid` has."""
        blocks = self.blocks_in(grid, compact)
        return np.asarray(math.prod(axis.length_of(index) for axis, index in zip(grid, blocks, strict=True)))

    def selected_counts(self, compact: Grid) -> Indices:
        """For each block of the `compact` grid, how many distinct elements it holds."""
        lengths = [axis.length_of(np.arange(axis.blocks)) for axis in compact]
        if self.is_padding is not None:
            lengths[0] = lengths[0] - np.add.reduceat(self.is_padding.astype(np.int64), compact[0].starts())
        return np.asarray(math.prod(np.ix_(*lengths)))


def ranged_dims(base: tuple[int, ...], view: Geometry) -> dict[int, int]:
    """The dims of a view that are a plain range of one dim of its base, each with that dim."""
    placement = place(base, view)
    return {
        dim: placement.runs[run].start
        for dim, run in enumerate(placement.run_of)
        if run is not None
        and len(placement.runs[run]) == 1
        and placement.run_of.count(run) == 1
        and placement.steps[dim] == 1
    }


def select_in_view(base: tuple[int, ...], view: Geometry, points: Mapping[int, Indices]) -> Selection:
    """Translate points in a view to its base. The view's other dims must be `ranged_dims`, and keep their order."""
    positions = view.offset + sum(along * view.stride[dim] for dim, along in points.items())
    coordinates = dict(enumerate(np.unravel_index(positions, base)))
    ranged = ranged_dims(base, view)
    ranges = {
        ranged[dim]: (int(coordinates.pop(ranged[dim])[0]), size)
        for dim, size in enumerate(view.size)
        if dim not in points
    }
    return Selection(ranges, coordinates, Axis(np.size(positions), 1))
