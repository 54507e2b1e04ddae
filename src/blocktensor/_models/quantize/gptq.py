"""Quantizing a matrix with error feedback: what is not yet rounded is adjusted to compensate for each error.

Along the columns this is GPTQ, under the input factor of the `Curvature`. The rows are taken in a few groups, and each
group's errors go to the later ones under the output factor. YAQA does that row by row, which takes far more steps.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ... import _kernels
from ..._formats import SEARCH, check_rule
from ..._grid import Axis
from ..._packed import OUTER_PARTS, Packed
from ..._packed.blocks import resample
from ..._tensor import BlockTensor
from ..._tensor.core import float32_values, wrap
from ..._weights.recipe import row_order
from .block import round_block
from .curvature import INPUT_DAMPING, OUTPUT_DAMPING, Curvature, Feedback, feedback, is_usable

_ROW_GROUPS, _LEAST_ROWS = 8, 32


def quantize_with_gptq(
    first_pass: Tensor, weight: Tensor, is_transposed: bool, curvatures: Sequence[Curvature], rule: str | None
) -> Tensor:
    """Quantize `weight` with the layout and the outer scales of `first_pass`. Each expert has its own curvature."""
    assert isinstance(first_pass, BlockTensor)
    order = row_order(first_pass.ndim, is_transposed)
    out, values = first_pass._packed.permute(order).clone(), float32_values(weight).permute(order)
    rule = check_rule("calibration", out.layout.format, out.layout.scale_dtype, rule or SEARCH)
    matrices = (
        [(out, values)] if first_pass.ndim == 2 else [(out.select(index), each) for index, each in enumerate(values)]
    )
    for (target, matrix), own in zip(matrices, curvatures, strict=True):
        if is_usable(own.inputs) and matrix.numel() and bool(matrix.isfinite().all()):
            _quantize_matrix(matrix, own, target, rule)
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


def _quantize_matrix(weight: Tensor, curvature: Curvature, out: Packed, rule: str) -> None:
    assert curvature.inputs is not None
    layout, size = out.layout, len(weight)
    blocks = _ordered_blocks(layout.grid[1], curvature.inputs.diagonal())
    columns = torch.cat([each for _, each in blocks])
    along = feedback(curvature.inputs, columns, curvature.count, INPUT_DAMPING)
    rows, across, groups = torch.arange(size, dtype=torch.int64, device=weight.device), None, 1
    if layout.grid[0].block == 1 and size >= 2 * _LEAST_ROWS and is_usable(outputs := curvature.outputs):
        rows, groups = outputs.diagonal().argsort(descending=True, stable=True), size // _LEAST_ROWS
        across, groups = feedback(outputs, rows, curvature.count, OUTPUT_DAMPING), min(groups, _ROW_GROUPS)
    # With an outer scale for each block, the rows can be sorted and any block can be cut out.
    work = Packed.empty(layout._replace(outer_grid=layout.grid) if layout.has_outer else layout, weight.device)
    for name in work.parts.keys() & OUTER_PARTS:
        outer = resample(out.parts[name], layout.outer_grid, layout.grid)
        work.parts[name].copy_(outer[rows] if across else outer)
    left = weight[rows][:, columns]
    codes = torch.empty_like(left, dtype=torch.uint8)
    for start, end in itertools.pairwise(size * group // groups for group in range(groups + 1)):
        group = work.narrow(0, start, end - start)
        codes[start:end], decoded = _round_rows(left[start:end], group, blocks, along, rule)
        if across and end < size:
            shares, errors = across.shares[start:end], (left[start:end] - decoded).nan_to_num_(0, 0, 0)
            errors = torch.linalg.solve_triangular(shares[:, start:end].t(), errors, upper=False)
            left[end:].addmm_(shares[:, end:].t(), errors, alpha=-1)
    for name in work.parts.keys() - OUTER_PARTS:
        out.parts[name].copy_(work.parts[name][rows.argsort()] if across else work.parts[name])
    out.store(codes[rows.argsort()][:, columns.argsort()])


def _round_rows(
    rows: Tensor, out: Packed, blocks: Sequence[tuple[int, Tensor]], along: Feedback, rule: str
) -> tuple[Tensor, Tensor]:
    """GPTQ on rows whose columns are in the order of `blocks`. Fills `out`'s scales, and returns codes and values."""
    left = rows.t().clone(memory_format=torch.contiguous_format)
    codes, first = torch.empty_like(left, dtype=torch.uint8), 0
    for start, columns in blocks:
        own, later = slice(first, first + len(columns)), slice(first + len(columns), None)
        inside = Feedback(along.shares[own, own], along.costs[own])
        codes[own], left[own], errors = round_block(left[own], out.narrow(1, start, len(columns)), inside, rule)
        left[later].addmm_(along.shares[own, later].t(), errors, alpha=-1)
        first = own.stop
    return codes.t(), left.t()
