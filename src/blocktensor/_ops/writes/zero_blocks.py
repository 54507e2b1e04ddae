"""Blocks that hold only zeros beside the written elements, and so can move to a new scale without being split."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ... import _kernels
from ..._grid import Grid, pieces, whole_grid
from ..._grid.axis import Indices, elements_of
from ..._grid.selection import Selection
from ..._packed import Packed, places
from ..._packed.bits import raw
from ..._packed.codec import decode

# From this many elements on, a block is cheaper to visit as a box of its own than as points among those of others.
_LARGE_BLOCK = 1 << 12


class ZeroBlocks(NamedTuple):
    blocks: Sequence[Indices]  # per dim, the index of each block
    zeros: Packed  # a vector with an element per block: zero, under the block's new scales

    def hold_only_zeros(self, base: Packed, exceptions: Indices) -> NDArray[np.bool_]:
        """For each block, whether no more elements differ from its zero than the `exceptions`, which get written."""
        zero, left = raw(decode(self.zeros, self.zeros.unpack())), exceptions.copy()
        for owners, selection in self._elements(base.layout.grid, lambda: left >= 0):
            values = torch.empty(selection.shape, dtype=torch.float32, device=base.device)
            _kernels.dequantize(places.read(base, selection), values)
            differs = raw(values).view(len(owners), -1) != zero[places.as_index([owners], base.device)][:, None]
            np.subtract.at(left, owners, differs.sum(1).cpu().numpy())
        return left >= 0

    def clear(self, grid: Grid, out: Packed) -> None:
        """Fill these blocks of `grid` with their zeros. `out` may have a finer grid."""
        for owners, selection in self._elements(grid, lambda: np.ones(len(self.blocks[0]), dtype=bool)):
            rows = places.read(self.zeros, Selection.of_points(self.zeros.layout.shape, {0: owners}))
            places.store(out, selection, _widened(rows, selection.shape))

    def _elements(self, grid: Grid, wanted: Callable[[], NDArray[np.bool_]]) -> Iterator[tuple[Indices, Selection]]:
        """The elements of the blocks that are still `wanted`, in pieces, with the block that owns each row."""
        extents = [min(axis.block, axis.size) for axis in grid]
        if math.prod(extents) >= _LARGE_BLOCK:
            for owner in range(len(self.blocks[0])):
                block = Selection.of_box(elements_of(grid, [(int(along[owner]), 1) for along in self.blocks]))
                for tile in pieces.tiles(block.shape, cost=pieces.COSTLY):
                    if wanted()[owner]:
                        yield np.array([owner]), block.cut(tile)
            return
        done = 0
        while done < math.prod(extents) and len(owners := np.flatnonzero(wanted())):
            end = min(done + max(pieces.size(pieces.INDEXED) // len(owners), 1), math.prod(extents))
            offsets, done = np.unravel_index(np.arange(done, end), extents), end
            blocks = [along[owners, None] for along in self.blocks]
            points = [axis.start_of(at) + offset for axis, at, offset in zip(grid, blocks, offsets, strict=True)]
            inside = np.logical_and.reduce(
                [offset < axis.length_of(at) for axis, at, offset in zip(grid, blocks, offsets, strict=True)]
            )
            if inside.any():
                chosen = {dim: along[inside] for dim, along in enumerate(points)}
                yield owners[np.nonzero(inside)[0]], Selection.of_points([axis.size for axis in grid], chosen)


def _widened(vector: Packed, shape: Sequence[int]) -> Packed:
    """A vector with each element repeated along new dims."""
    column = (-1, *[1] * (len(shape) - 1))
    layout = vector.layout.regrid(lambda grid: (*grid, *whole_grid(shape[1:])))._replace(dim=len(shape) - 1)
    parts = {name: part.view(column) for name, part in vector.parts.items()}
    return Packed.from_codes(layout, vector.unpack().view(column).expand(shape), parts)
