"""The grid of data that has been moved.

An edge is a position where a new block starts. Moving data leaves edges at irregular positions, but a grid has one
block size per dim. So each function here finds the coarsest regular axis that has all the edges that are needed.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .axis import Axis, Indices


def fit(size: int, edges: Indices, block: int) -> Axis:
    """The coarsest axis with these sorted edges. Where they leave a choice, it has the block size `block`."""
    if len(edges) == 0:
        return Axis(size, max(size, block))
    first = int(edges[0])
    block = max(first, size - first, block) if len(edges) == 1 else int(np.gcd.reduce(np.diff(edges)))
    return Axis(size, block, -first % block)


def with_edges(axis: Axis, edges: Indices) -> Axis:
    """Refine `axis` until it has these edges too."""
    if not np.any((edges + axis.phase) % axis.block):
        return axis
    return fit(axis.size, np.union1d(axis.edges(), edges), 1)


def refines(fine: Axis, coarse: Axis) -> bool:
    """Whether each block of `fine` lies inside one block of `coarse`."""
    if coarse.blocks <= 1:
        return True
    return (fine.phase - coarse.phase + coarse.block) % fine.block == 0 and (
        coarse.blocks == 2 or coarse.block % fine.block == 0
    )


def common(axes: Sequence[Axis]) -> Axis:
    """The common refinement of axes of one size."""
    result = axes[0]
    for axis in axes[1:]:
        if not refines(result, axis):
            result = axis if refines(axis, result) else with_edges(result, axis.edges())
    return result


def take(axis: Axis, index: Indices) -> Axis:
    """The axis of the elements at `index`, in that order."""
    if axis.block == 1:
        return Axis(len(index), 1)
    if len(index) and np.all(np.diff(index) == 1):
        return axis.cut(int(index[0]), len(index))[0]
    return fit(len(index), np.flatnonzero(np.diff(axis.block_of(index))) + 1, axis.block)


class Cycle(NamedTuple):
    """Positions that go round an axis one by one, as those of `roll`, `flip` and `repeat`, without an array of them."""

    first: int
    step: int  # 1 or -1
    length: int
    period: int  # the size of the axis

    def positions(self, start: int, count: int) -> Indices:
        return (self.first + self.step * np.arange(start, start + count, dtype=np.int64)) % self.period


def take_cycle(axis: Axis, cycle: Cycle) -> Axis:
    """As `take`. The pattern repeats, so a few edges from each of the first laps decide it."""
    if axis.block == 1 or cycle.length <= 1:
        return take(axis, cycle.positions(0, cycle.length))
    first = cycle.first
    if cycle.step < 0:
        axis, first = axis._replace(phase=-(axis.size + axis.phase) % axis.block), axis.size - 1 - first
    elif first + cycle.length <= axis.size:
        return axis.cut(first, cycle.length)[0]
    edges: set[int] = set()
    done = 0
    for _ in range(3):
        lap = axis.cut(first, min(axis.size - first, cycle.length - done))[0]
        edges |= {done + block * lap.block - lap.phase for block in (1, 2, lap.blocks - 1) if 0 < block < lap.blocks}
        first, done = 0, done + lap.size
        edges |= {done} if done < cycle.length and axis.blocks > 1 else set()
    return fit(cycle.length, np.array(sorted(edges), dtype=np.int64), axis.block)


def merge(outer: Axis, inner: Axis) -> Axis:
    """The axis of two adjacent dims flattened into one. Neither may be empty."""
    size = outer.size * inner.size
    if outer.size == 1:
        return inner
    if inner.blocks == 1:
        outer = outer.tight()
        return Axis(size, outer.block * inner.size, outer.phase * inner.size)
    return Axis(size, math.gcd(inner.size, inner.block - inner.phase, inner.block if inner.blocks > 2 else 0))


def split(axis: Axis, start: int, dims: Sequence[tuple[int, int]]) -> list[Axis]:
    """The axes of several dims that walk along one: element `(i, j, ...)` is at `start + i * step_i + j * step_j ...`.

    `dims` holds a (size, step) for each.
    """
    axes = []
    for place, (size, step) in enumerate(dims):
        others = [dim for other, dim in enumerate(dims) if other != place]
        # The other dims shift this dim's walk. Those with longer steps shift it by multiples of `cell`, so edges can
        # fall at any such multiple. Those with shorter steps make each of its elements span `reach` more positions.
        cell = math.gcd(axis.block, *(s for _, s in others if s > step))
        reach = sum((n - 1) * s for n, s in others if s <= step)
        origin = (start + axis.phase) % cell
        if axis.block == 1:
            axes.append(Axis(size, 1))
        elif axis.blocks == 1 and (others or step > 1):
            axes.append(Axis.whole(size))
        elif cell % step == 0 and origin % step + reach < step:
            axes.append(Axis(size, cell // step, origin // step))
        elif origin + reach + (size - 1) * step < cell:
            axes.append(Axis.whole(size))
        elif reach == 0 and step < cell:
            axes.append(take(Axis(origin + size * step, cell), origin + step * np.arange(size)))
        else:
            axes.append(Axis(size, 1))
    return axes


def continues(left: Axis, right: Axis) -> bool:
    """Whether `right` starts where the pattern of `left` stops."""
    return left.block == right.block and (left.phase + left.size) % left.block == right.phase


def join(axes: Sequence[Axis], healed: Sequence[bool]) -> Axis:
    """The axis of pieces laid end to end. None may be empty, unless it is the only one.

    A seam is where two pieces meet. `healed` says, for each, whether it runs through a block whose halves have the same
    scales, so that it needs no edge.
    """
    size = sum(axis.size for axis in axes)
    seams = zip(axes, axes[1:], healed, strict=False)
    if all(continues(left, right) and (right.phase == 0 or whole) for left, right, whole in seams):
        return axes[0]._replace(size=size)
    edges, start = [axes[0].edges()], axes[0].size
    for axis, whole in zip(axes[1:], healed, strict=True):
        edges += [np.array([] if whole else [start], dtype=np.int64), axis.edges() + start]
        start += axis.size
    return fit(size, np.concatenate(edges), 1)


def pad(axis: Axis, before: int, after: int, extends: tuple[bool, bool]) -> Axis:
    """The axis with new elements at its ends. At an end that `extends`, they fill up the last block."""
    padded = Axis(before + axis.size + after, axis.block, (axis.phase - before) % axis.block)
    seams = [seam for seam, shared in zip((before, before + axis.size), extends, strict=True) if not shared]
    return with_edges(padded, np.array([seam for seam in seams if 0 < seam < padded.size], dtype=np.int64))
