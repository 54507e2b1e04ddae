"""Where a strided view lies in its base, and the grid that it has there.

A view is torch's (size, stride, offset) over the base's elements in row-major order. That one description covers
slices, transposes, reshapes, expansions, diagonals and any chain of them.
"""

import math
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from .axis import Axis, Box, Grid, Indices
from .refine import merge, split


class Geometry(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def row_major(cls, shape: Sequence[int]) -> "Geometry":
        return cls(tuple(shape), row_major_strides(shape), 0)

    @property
    def last(self) -> int:
        """The position of the last element."""
        return self.offset + sum((size - 1) * stride for size, stride in zip(self.size, self.stride, strict=True))

    def transposed(self) -> "Geometry":
        """With its dims in reverse order."""
        return Geometry(self.size[::-1], self.stride[::-1], self.offset)

    def cut(self, box: Box) -> "Geometry":
        offset = self.offset + sum(start * stride for (start, _), stride in zip(box, self.stride, strict=True))
        return Geometry(tuple(size for _, size in box), self.stride, offset)

    def hull(self, base: Sequence[int]) -> Box:
        """A box of the base that holds the view, and whose elements are adjacent in row-major order."""
        box, is_open = [], False
        for size, unit in zip(base, row_major_strides(base), strict=True):
            first, last = self.offset // unit % size, self.last // unit % size
            box.append((0, size) if is_open else (first, last - first + 1))
            is_open |= first != last
        return box


class Placement(NamedTuple):
    """Which dims of its base each dim of a view moves along.

    The base's dims are grouped into runs of adjacent ones, and each run is treated as one flat dim. Each view dim then
    steps through a single run. For a slice or a transpose every run is one dim; `view(-1)` makes one run of all.
    """

    size: tuple[int, ...]
    runs: tuple[range, ...]  # base dims; a run is longer than one dim only where the view crosses from one to the next
    starts: tuple[int, ...]  # per run, where the view's first element is
    run_of: tuple[int | None, ...]  # per view dim; None for a new or an expanded dim
    steps: tuple[int, ...]  # per view dim

    @property
    def is_box(self) -> bool:
        """Whether the view is a plain slice of the base, with dims permuted, dropped, added or expanded."""
        walked = [run for run in self.run_of if run is not None]
        return (
            all(len(run) == 1 for run in self.runs)
            and len(set(walked)) == len(walked)
            and all(step <= 1 for step in self.steps)
        )

    def box(self) -> list[tuple[int, int]]:
        """The start and size in each base dim, if `is_box`."""
        return [
            (start, self.size[self.run_of.index(run)] if run in self.run_of else 1)
            for run, start in enumerate(self.starts)
        ]


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= max(size, 1)
    return tuple(reversed(strides))


@lru_cache(maxsize=4096)
def place(base: tuple[int, ...], view: Geometry) -> Placement:
    """Locate a view that has elements, all of them inside `base`."""
    base_strides = row_major_strides(base)
    runs = [range(dim, dim + 1) for dim in range(len(base))]
    while True:
        sizes = [math.prod(base[run.start : run.stop]) for run in runs]
        units = [base_strides[run.stop - 1] for run in runs]
        starts = [view.offset // unit % size for unit, size in zip(units, sizes, strict=True)]
        ends = list(starts)
        run_of: list[int | None] = [None] * len(view.size)
        steps = [0] * len(view.size)
        crossed = None  # the view crosses from this run into the one before it
        for dim, (size, stride) in enumerate(zip(view.size, view.stride, strict=True)):
            if size > 1 and stride > 0:
                run = run_of[dim] = next(i for i, unit in enumerate(units) if unit <= stride)
                steps[dim], rest = divmod(stride, units[run])
                ends[run] += (size - 1) * steps[dim]
                if rest or ends[run] >= sizes[run]:
                    crossed = run + 1 if rest else run
                    break
        if crossed is None:
            break
        runs[crossed - 1 : crossed + 1] = [range(runs[crossed - 1].start, runs[crossed].stop)]
    # A dim of size 1 takes no step, but its stride tells which base dim it was cut from, and so its block and phase.
    for dim in reversed(range(len(view.size))):
        free = [run for run, unit in enumerate(units) if unit == view.stride[dim] and run not in run_of]
        if view.size[dim] == 1 and free:
            run_of[dim], steps[dim] = free[-1], 1
    # torch's `view` invents new strides for such dims. Then the dim at the same position is the best guess.
    for dim in range(len(runs)) if len(runs) == len(view.size) else ():
        if view.size[dim] == 1 and run_of[dim] is None and dim not in run_of:
            run_of[dim], steps[dim] = dim, 1
    return Placement(view.size, tuple(runs), tuple(starts), tuple(run_of), tuple(steps))


@lru_cache(maxsize=4096)
def view_grid(base: Grid, view: Geometry) -> Grid:
    if 0 in view.size:
        return _empty_view_grid(base, view)
    placement = place(tuple(axis.size for axis in base), view)
    axes = [Axis.whole(size) for size in view.size]
    for index, (run, start) in enumerate(zip(placement.runs, placement.starts, strict=True)):
        dims = [dim for dim, walked in enumerate(placement.run_of) if walked == index]
        walks = [(view.size[dim], placement.steps[dim]) for dim in dims]
        flat = reduce(lambda inner, outer: merge(outer, inner), reversed(base[run.start : run.stop]))
        for dim, axis in zip(dims, split(flat, start, walks), strict=True):
            axes[dim] = axis
    return tuple(axes)


def _empty_view_grid(base: Grid, view: Geometry) -> Grid:
    """With no elements any grid is right. Dims that come from the base keep their block size."""
    unused = list(zip(row_major_strides([axis.size for axis in base]), base, strict=True))
    axes = []
    for size, stride in zip(view.size, view.stride, strict=True):
        match = next((pair for pair in unused if pair[0] == stride), None)
        if match is None:
            axes.append(Axis.whole(size))
        else:
            unused.remove(match)
            axes.append(match[1]._replace(size=size))
    return tuple(axes)


def source_blocks(base: Grid, placement: Placement, grid: Grid) -> list[Indices]:
    """For each block of the view's `grid`, the base block that holds it: one broadcastable index per base dim."""
    indices = []
    for index, (run, start) in enumerate(zip(placement.runs, placement.starts, strict=True)):
        position = np.full([1] * len(grid), start, dtype=np.int64)
        for dim, axis in enumerate(grid):
            if placement.run_of[dim] == index:
                along = axis.starts() * placement.steps[dim]
                position = position + along.reshape([-1 if d == dim else 1 for d in range(len(grid))])
        axes = base[run.start : run.stop]
        for axis, unit in zip(axes, row_major_strides([axis.size for axis in axes]), strict=True):
            indices.append(axis.block_of(position // unit % axis.size))
    return indices
