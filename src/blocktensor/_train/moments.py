"""How the optimizer stores the moments of one parameter: their formats, their blocks, and a shard's part of those."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _kernels
from .._formats import Format
from .._grid import Axis, Grid, counts
from .._grid.strided import row_major_strides
from .._kernels.adamw import Moments
from .._packed import Layout, Packed
from .._packed.blocks import resample, spread
from .._tensor import BlockTensor
from .._tensor.core import Holder, attach, float32_values

BLOCK = 128
_SHORT_ROW = 32  # a float32 scale for fewer elements would cost more than a bit for each

FORMATS = {
    bits: tuple(Format(name, name, (BLOCK,), torch.float32, "absmax") for name in (f"mu{bits}", f"umu{bits}"))
    for bits in (8, 4)
}


def block_of(shape: Sequence[int]) -> tuple[int, int]:
    """The dim that blocks divide, and their length along it. They span all later dims, so each is a run of memory.

    That dim is the last one, unless rows are short, as those of a convolution's weight are. A block has an even number
    of elements, so that it fills whole bytes.
    """
    dim = len(shape) - 1
    while dim and math.prod(shape[dim:]) < _SHORT_ROW:
        dim -= 1
    inner = max(math.prod(shape[dim + 1 :]), 1)
    return dim, BLOCK // inner // (1 + inner % 2) * (1 + inner % 2)


class Part(NamedTuple):
    """The elements of a parameter that a rank holds, and the blocks that they are in. A scalar counts as a vector."""

    dim: int  # as `block_of` gives it
    grid: Grid
    row_index: Tensor | None = None  # as in `Moments`, like the next
    column_index: Tensor | None = None

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Part":
        shape = tuple(shape) or (1,)
        dim, block = block_of(shape)
        return cls(dim, grid_around(shape, dim, Axis(shape[dim], block)))


def grid_around(shape: Sequence[int], dim: int, axis: Axis) -> Grid:
    return (*(Axis(size, 1) for size in shape[:dim]), axis, *map(Axis.whole, shape[dim + 1 :]))


@dataclass(slots=True)
class Storage:
    """The same memory twice: as matrices for the kernels, and as BlockTensors of the parameter's shape."""

    moments: Moments
    tensors: list[BlockTensor]
    held: list[Packed]  # by the tensors, at first

    def is_intact(self) -> bool:
        """False once a write to one of the tensors has moved it to another grid, and so to other memory."""
        first, second = self.tensors
        return first._holder.packed is self.held[0] and second._holder.packed is self.held[1]


def store(part: Part, bits: int, like: Tensor, sources: Sequence[Tensor] | None) -> Storage:
    """New moments for the parameter or shard `like`, which are copies of `sources` or else zero."""
    leading, axis = part.grid[: part.dim], part.grid[part.dim]
    inner = math.prod(each.size for each in part.grid[part.dim + 1 :])
    row = Axis(axis.size * inner, axis.block * max(inner, 1), axis.phase * inner)
    rows = Axis(math.prod(each.size for each in leading), 1)
    matrices, held = [], []
    for place, fmt in enumerate(FORMATS[bits]):
        start = row.phase % 2 if bits == 4 and row.size else 0
        matrix = Packed.empty(Layout.of(fmt, (rows, row))._replace(start=start), like.device)
        for tensor in matrix.tensors():
            tensor.zero_()
        if sources is not None and like.numel():
            _fill(matrix, part.grid, sources[place].to(like.device))
        layout = Layout.of(fmt, (*leading, row))._replace(start=start)
        matrices.append(matrix)
        scale = matrix.parts["scale"].view(counts(layout.grid))
        held.append(Packed(layout, matrix.codes.view(layout.codes_shape), {"scale": scale}))
    tensors = [attach(Holder(each), like.shape, row_major_strides(like.shape), 0, torch.float32) for each in held]
    return Storage(Moments(matrices[0], matrices[1], part.row_index, part.column_index), tensors, held)


def _fill(matrix: Packed, grid: Grid, source: Tensor) -> None:
    """Take the bits of `source` if each block of `grid` has one scale there, and otherwise round its values."""
    if isinstance(source, BlockTensor) and source.format == matrix.layout.format:
        packed = source._packed
        given, given_grid = packed.parts["scale"].float(), packed.layout.grid
        scale = resample(given, given_grid, grid)
        if given_grid == grid or bool((spread(given, given_grid) == spread(scale, grid)).all()):
            matrix.store(packed.unpack().reshape(matrix.layout.shape))
            matrix.parts["scale"].copy_(scale.reshape(matrix.parts["scale"].shape))
            return
    _kernels.quantize(float32_values(source).detach().reshape(matrix.layout.shape), matrix, "absmax")
