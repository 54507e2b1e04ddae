"""One dim of a grid."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Box = Sequence[tuple[int, int]]  # a start and a size per dim

# Leaves room in 64 bits for `index + phase`.
_MAX_BLOCK = 1 << 60


class Axis(NamedTuple):
    """`size` elements, of which element `i` is in block `(i + phase) // block`, with `0 <= phase < block`."""

    size: int
    block: int
    phase: int = 0

    @classmethod
    def whole(cls, size: int) -> "Axis":
        return cls(size, max(size, 1))

    @property
    def blocks(self) -> int:
        return (self.size + self.phase - 1) // self.block + 1 if self.size else 0

    def edges(self) -> Indices:
        """The first element of each block but the first."""
        return np.arange(self.block - self.phase, self.size, self.block, dtype=np.int64)

    def starts(self) -> Indices:
        """The first element of each block."""
        return np.maximum(np.arange(self.blocks, dtype=np.int64) * self.block - self.phase, 0)

    def block_of(self, index: Indices) -> Indices:
        return (index + self.phase) // self.block

    def start_of(self, block: Indices) -> Indices:
        return np.clip(block * self.block - self.phase, 0, self.size)

    def length_of(self, block: Indices) -> Indices:
        """How many elements each of these blocks has. The first and the last may be partial."""
        return self.start_of(block + 1) - self.start_of(block)

    def cut(self, start: int, size: int) -> tuple["Axis", int]:
        """The axis of `size` elements from `start`, and which of our blocks is its first."""
        first, phase = divmod(start + self.phase, self.block)
        return Axis(size, self.block, phase), first if size else 0

    def cover(self, start: int, size: int) -> tuple[int, int]:
        """Widen a range to the blocks that it touches. Returns its start and size."""
        begin = max(start - (start + self.phase) % self.block, 0)
        end = min(start + size + -(start + size + self.phase) % self.block, self.size)
        return begin, end - begin

    def tight(self) -> "Axis":
        """The same partition, with a block no longer than the axis."""
        if self.block <= self.size:
            return self
        head = self.block - self.phase
        return Axis(self.size, self.size, self.size - head) if head < self.size else Axis.whole(self.size)


Grid = tuple[Axis, ...]


def chunk_span(size: int, parts: int, index: int) -> tuple[int, int]:
    """The start and size of a chunk, cut as `torch.chunk` cuts, with empty ones at the end."""
    step = -(-size // parts)
    start = min(index * step, size)
    return start, min(step, size - start)


def counts(grid: Grid) -> tuple[int, ...]:
    """The shape of the scales."""
    return tuple(axis.blocks for axis in grid)


def whole_grid(shape: Sequence[int]) -> Grid:
    return tuple(Axis.whole(size) for size in shape)


def whole_box(shape: Sequence[int]) -> Box:
    return [(0, size) for size in shape]


def cut_grid(grid: Grid, box: Box) -> Grid:
    return tuple(axis.cut(*span)[0] for axis, span in zip(grid, box, strict=True))


def elements_of(grid: Grid, blocks: Box) -> Box:
    """The box of elements that a box of blocks covers."""
    ends = [axis.start_of(np.array([first, first + n])) for axis, (first, n) in zip(grid, blocks, strict=True)]
    return [(int(start), int(end - start)) for start, end in ends]


def make_grid(
    op: str,
    shape: Sequence[int],
    block_size: int | Sequence[int] | None,
    phase: int | Sequence[int] = (),
    prefix: str = "",
) -> Grid:
    """Check a caller's block size and phase. Short tuples count from the last dim; -1 is a whole dim, None all dims."""
    if block_size is None:
        block_size = (-1,) * len(shape)
    blocks = _per_dim(op, f"{prefix}block_size", block_size, shape, fill=1)
    phases = _per_dim(op, f"{prefix}phase", phase, shape, fill=0)
    if not all(0 < block <= _MAX_BLOCK or block == -1 for block in blocks):
        raise ValueError(f"{op}: {prefix}block_size is {block_size!r}; use positive sizes, or -1 for a whole dim")
    grid = tuple(
        Axis(size, max(size, 1) if block == -1 else block, shift)
        for size, block, shift in zip(shape, blocks, phases, strict=True)
    )
    if not all(0 <= axis.phase < axis.block for axis in grid):
        raise ValueError(f"{op}: {prefix}phase is {phase!r}; each entry must be at least 0 and below its block size")
    return grid


def _per_dim(op: str, name: str, given: int | Sequence[int], shape: Sequence[int], fill: int) -> tuple[int, ...]:
    try:
        values = tuple(map(operator.index, given)) if isinstance(given, Sequence) else (operator.index(given),)
    except TypeError:
        raise TypeError(f"{op}: {name} is {given!r}; pass an integer or a tuple of integers") from None
    if len(values) > len(shape):
        raise ValueError(f"{op}: {name} {given!r} has more entries than shape {tuple(shape)} has dims; shorten it")
    return (fill,) * (len(shape) - len(values)) + values
