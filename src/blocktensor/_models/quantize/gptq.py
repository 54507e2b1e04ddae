"""GPTQ: quantize a matrix a column at a time, and adjust the remaining columns to compensate for each error.

The adjustment minimizes the error of the layer's output on the calibration inputs, which enter through their Hessian.
"""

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
from ..._weights.recipe import row_order

_DAMPING = 0.01  # the least that is added to the diagonal of the Hessian, relative to its mean
_RUN = 128  # columns whose errors are applied to all later columns in one matmul (GPTQ's lazy batch update)


@dataclass
class Hessian:
    """The sum of x xᵀ over the `count` input rows x that a matrix has seen."""

    total: Tensor | None = None
    count: int = 0


def quantize_with_gptq(
    first_pass: Tensor, weight: Tensor, is_transposed: bool, hessians: Sequence[Hessian], rule: str | None
) -> Tensor:
    """Quantize `weight` with the layout and the outer scales of `first_pass`. Each expert has its own Hessian."""
    assert isinstance(first_pass, BlockTensor)
    values = weight.dequantize(torch.float32) if isinstance(weight, BlockTensor) else weight.float()
    order = row_order(first_pass.ndim, is_transposed)
    out, values = first_pass._packed.permute(order).clone(), values.permute(order)
    rule = check_rule("calibration", out.layout.format, out.layout.scale_dtype, rule or SEARCH)
    matrices = (
        [(out, values)] if first_pass.ndim == 2 else [(out.select(index), each) for index, each in enumerate(values)]
    )
    for (target, matrix), own in zip(matrices, hessians, strict=True):
        # GPTQ divides the Hessian by its mean diagonal, which is zero if the inputs are, or their squares underflow.
        if own.total is not None and bool(own.total.diagonal().mean() > 0) and bool(matrix.isfinite().all()):
            _quantize_matrix(matrix, own.total, own.count, target, rule)
        else:
            _kernels.encode(matrix, target, rule)
    return wrap(out.permute(order), first_pass.dtype)


def _ordered_blocks(axis: Axis, energy: Tensor) -> list[tuple[int, Tensor]]:
    """Each block's first column and its columns, in the order in which to quantize them.

    Columns with the largest activations go first (GPTQ's act-order), while many columns remain to absorb their error.
    The columns of a block stay together, because they share a scale.
    """
    edges = [*axis.starts().tolist(), axis.size]
    blocks = [
        (start, start + energy[start:end].argsort(descending=True, stable=True))
        for start, end in itertools.pairwise(edges)
    ]
    return sorted(blocks, key=lambda block: -float(energy[block[1][0]]))


def _inverse_factor(hessian: Tensor, count: int) -> Tensor:
    """The upper Cholesky factor of the damped Hessian's inverse.

    Row i says how the later columns best compensate for an error in column i.
    """
    size = len(hessian)
    # A Hessian from few input rows is poorly conditioned, so the damping grows as the rows get fewer.
    damping = min(_DAMPING * max(4 * size / count, 1), 1)
    # Factoring in reverse order gives the factor of the inverse by one triangular solve.
    flipped = (hessian / hessian.diagonal().mean()).flip(0, 1)
    flipped.diagonal().add_(damping)
    while (factored := torch.linalg.cholesky_ex(flipped)).info:
        flipped.diagonal().add_(damping := 10 * damping)
    identity = torch.eye(size, dtype=hessian.dtype, device=hessian.device)
    return torch.linalg.solve_triangular(factored.L.flip(0, 1), identity, upper=True)


def _one_column(block: Packed) -> Packed:
    """The scales of a block of columns, expanded to one per row, for encoding any single column of it."""
    layout = block.layout.regrid(lambda grid: [Axis(grid[0].size, 1), Axis(1, 1)])
    parts = {
        name: resample(part, block.layout.grid_of(name), layout.grid_of(name)) for name, part in block.parts.items()
    }
    return Packed(layout, block.codes, parts)


def _quantize_matrix(weight: Tensor, hessian: Tensor, count: int, out: Packed, rule: str) -> None:
    blocks = _ordered_blocks(out.layout.grid[1], hessian.diagonal())
    order = torch.cat([columns for _, columns in blocks])
    factor = _inverse_factor(hessian[order][:, order], count)
    # The cost of a squared error in each column, after the later columns have compensated. It weights the scale search.
    costs = factor.diagonal().square().reciprocal()
    left, codes = weight.t()[order], torch.empty(weight.shape[::-1], dtype=torch.uint8, device=weight.device)
    first = 0
    for start, columns in blocks:
        end, block, back = first + len(columns), out.narrow(1, start, len(columns)), columns.argsort()
        _kernels.encode(left[first:end][back].t(), block, rule, costs[first:end][back] if rule == SEARCH else None)
        parts = _one_column(block)
        for run in range(first, end, _RUN):
            stop = min(run + _RUN, end)
            for index in range(run, stop):  # each column of `left` is overwritten by its scaled error
                column = left[index, :, None]
                codes[index] = (chosen := encode_saturating(column, parts))[:, 0]
                column.sub_(decode(parts, chosen)).div_(factor[index, index])
                left[index + 1 : stop].addr_(factor[index, index + 1 : stop], left[index], alpha=-1)
            left[stop:].addmm_(factor[run:stop, stop:].t(), left[run:stop], alpha=-1)
        first = end
    out.store(codes[order.argsort()].t())
