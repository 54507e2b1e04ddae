"""Rounding a matrix a column at a time, while the columns still to come make up for each error (GPTQ)."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ... import _kernels
from ..._formats import SEARCH, check_rule
from ..._grid import Axis
from ..._packed import Packed
from ..._packed.blocks import resample
from ..._packed.codec import decode, encode_saturating
from ..._tensor import BlockTensor
from ..._tensor.core import wrap

_DAMPING = 0.01
_RUN = 128  # columns whose errors are passed on together


@dataclass
class Moments:
    """The sum of x xᵀ over the inputs x of a matrix."""

    total: Tensor | None = None
    count: int = 0


def with_feedback(
    plain: Tensor, weight: Tensor, is_transposed: bool, moments: Sequence[Moments], rule: str | None
) -> Tensor:
    """`weight`, rounded to the grid and the outer scales of `plain`. Stacked experts have moments each."""
    assert isinstance(plain, BlockTensor)
    values = weight.dequantize(torch.float32) if isinstance(weight, BlockTensor) else weight.float()
    order = list(range(plain.ndim))
    if is_transposed:
        order[-2:] = order[:-3:-1]
    out, values = plain._packed.permute(order).clone(), values.permute(order)
    rule = check_rule("calibration", out.layout.format, out.layout.scale_dtype, rule or SEARCH)
    matrices = [(out, values)] if plain.ndim == 2 else [(out.select(index), each) for index, each in enumerate(values)]
    for (target, matrix), own in zip(matrices, moments, strict=True):
        # The moments get divided by their mean, which is zero for inputs that are zero or whose squares underflow.
        if own.total is not None and bool(own.total.diagonal().mean() > 0) and bool(matrix.isfinite().all()):
            _round(matrix, own.total, own.count, target, rule)
        else:
            _kernels.encode(matrix, target, rule)
    return wrap(out.permute(order), plain.dtype)


def _ordered_blocks(axis: Axis, energy: Tensor) -> list[tuple[int, Tensor]]:
    """The first column of each block, and its columns. Large inputs go first, while most can make up for them."""
    edges = [*axis.starts().tolist(), axis.size]
    blocks = [
        (start, start + energy[start:end].argsort(descending=True, stable=True))
        for start, end in itertools.pairwise(edges)
    ]
    return sorted(blocks, key=lambda block: -float(energy[block[1][0]]))


def _spreader(moments: Tensor, count: int) -> Tensor:
    """The upper Cholesky factor of the inverse. Row i says how the later columns best take up an error in column i."""
    size = len(moments)
    # Few inputs tell little about the directions that they miss.
    damping = min(_DAMPING * max(4 * size / count, 1), 1)
    flipped = (moments / moments.diagonal().mean()).flip(0, 1)
    flipped.diagonal().add_(damping)
    while (factored := torch.linalg.cholesky_ex(flipped)).info:
        flipped.diagonal().add_(damping := 10 * damping)
    identity = torch.eye(size, dtype=moments.dtype, device=moments.device)
    return torch.linalg.solve_triangular(factored.L.flip(0, 1), identity, upper=True)


def _one_column(block: Packed) -> Packed:
    """The parts of a block of columns, with a value for each row."""
    layout = block.layout.regrid(lambda grid: [Axis(grid[0].size, 1), Axis(1, 1)])
    parts = {
        name: resample(part, block.layout.grid_of(name), layout.grid_of(name)) for name, part in block.parts.items()
    }
    return Packed(layout, block.codes, parts)


def _round(weight: Tensor, moments: Tensor, count: int, out: Packed, rule: str) -> None:
    blocks = _ordered_blocks(out.layout.grid[1], moments.diagonal())
    order = torch.cat([columns for _, columns in blocks])
    spreader = _spreader(moments[order][:, order], count)
    costs = (
        spreader.diagonal().square().reciprocal()
    )  # of an error in each column, once the later ones have taken it up
    left, codes = weight.t()[order], torch.empty(weight.shape[::-1], dtype=torch.uint8, device=weight.device)
    first = 0
    for start, columns in blocks:
        end, block, back = first + len(columns), out.narrow(1, start, len(columns)), columns.argsort()
        _kernels.encode(left[first:end][back].t(), block, rule, costs[first:end][back] if rule == SEARCH else None)
        parts = _one_column(block)
        for run in range(first, end, _RUN):
            stop = min(run + _RUN, end)
            for index in range(run, stop):  # each column's values give way to its error
                column = left[index, :, None]
                codes[index] = (chosen := encode_saturating(column, parts))[:, 0]
                column.sub_(decode(parts, chosen)).div_(spreader[index, index])
                left[index + 1 : stop].addr_(spreader[index, index + 1 : stop], left[index], alpha=-1)
            left[stop:].addmm_(spreader[run:stop, stop:].t(), left[run:stop], alpha=-1)
        first = end
    out.store(codes[order.argsort()].t())
