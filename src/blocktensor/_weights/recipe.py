"""Quantizing one weight, whether it comes from a model in memory, from `from_pretrained` or from a file.

Blocks and packing follow the dim that a matmul contracts, so a weight stored [..., in, out] is quantized as its
transpose. Each expert of a stack is a matrix of its own: no block spans two experts, and each has its own outer scale.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import _kernels
from .._formats import check_rule
from .._grid import make_grid, whole_grid
from .._ops.quantization import quantize
from .._packed import Layout, Packed
from .._tensor.core import LOGICAL_DTYPES, wrap
from .._tensor.layouts import layout_for
from .rounding import Rounding

_OP = "quantize"


class Recipe(NamedTuple):
    """How to quantize one weight."""

    rounding: Rounding
    is_transposed: bool = False  # stored [..., in, out]
    # The remaining fields serve checkpoints, which pass their values as plain dense tensors.
    dtype: torch.dtype | None = None  # the result's logical dtype, if it is not that of the values
    adapt: Callable[[Layout], Layout] | None = None  # changes the types of the scales to those that a convention stores
    shared_amax: Callable[[], Tensor] | None = None  # of all the weights that must share one outer divisor
    # For a convolution, the permutation to [*kernel, out, in], in which each place of the kernel is a matrix.
    dims: tuple[int, ...] | None = None

    def with_rule(self, scale_rule: str) -> "Recipe":
        return self._replace(rounding=self.rounding._replace(scale_rule=scale_rule))

    def nbytes(self, shape: Sequence[int]) -> int:
        """The size of the result for a weight of this shape."""
        return self.plan([shape[dim] for dim in self.dims or row_order(len(shape), self.is_transposed)])[0].nbytes

    def apply(self, weight: Tensor) -> Tensor:
        if self.dims is not None:
            matrices = self._replace(dims=None).apply(weight.permute(self.dims).contiguous())
            return matrices.permute([self.dims.index(dim) for dim in range(weight.ndim)]).contiguous()
        rows = weight.mT if self.is_transposed else weight
        is_plain = type(rows) in (Tensor, nn.Parameter) and rows.layout == torch.strided
        result = self._by_kernels(rows.detach()) if is_plain and rows.dtype in LOGICAL_DTYPES else self._by_op(rows)
        return result.mT if self.is_transposed else result

    def plan(self, shape: Sequence[int]) -> tuple[Layout, str]:
        """The layout and the scale rule for a weight of shape [..., out, in]. Raises if the rounding does not fit."""
        fmt = self.rounding.format
        matrix = layout_for(_OP, fmt, shape[-2:], self.rounding.block_size)
        layout = Layout.of(fmt, make_grid(_OP, shape or [1], [axis.block for axis in matrix.grid]))
        if layout.has_outer and fmt.outer_block_size is None:
            layout = layout._replace(outer_grid=make_grid(_OP, layout.shape, [-1] * len(matrix.grid)))
        if self.adapt is not None:
            layout = self.adapt(layout)
        return layout, check_rule(_OP, fmt, layout.scale_dtype, self.rounding.rule)

    def _by_kernels(self, rows: Tensor) -> Tensor:
        layout, rule = self.plan(rows.shape)
        values, out = rows.reshape(layout.shape), Packed.empty(layout, rows.device)
        if layout.has_divisor and values.numel():
            largest = amax(values) if self.shared_amax is None else self.shared_amax()
            out.parts["outer_scale"].fill_(1)
            out.parts["outer_divisor"].copy_(_kernels.outer_divisor(largest, layout.format))
            _kernels.encode(values, out, rule)
        elif values.ndim > 2:  # an expert at a time, which bounds the temporary tensors
            for index in range(len(values)):
                _kernels.quantize(values[index : index + 1], out.narrow(0, index, 1), rule)
        else:
            _kernels.quantize(values, out, rule)
        return wrap(out, self.dtype or rows.dtype, scalar=not rows.ndim)

    def _by_op(self, rows: Tensor) -> Tensor:
        """Kernels read only plain tensors. `quantize` also reads a DTensor or a BlockTensor, and refuses the rest."""
        assert (self.dtype, self.adapt, self.shared_amax) == (None, None, None)
        if rows.ndim >= 3 and len(rows):
            return torch.stack([self._by_op(expert) for expert in rows])
        return quantize(rows, self.rounding.format, block_size=self.rounding.block_size, scale_rule=self.rounding.rule)


def row_order(rank: int, is_transposed: bool) -> list[int]:
    """The permutation that makes a weight [..., out, in]. It is its own inverse."""
    return [*range(rank - 2), rank - 1, rank - 2] if is_transposed else list(range(rank))


def amax(values: Tensor) -> Tensor:
    """The largest magnitude, as a float32 scalar."""
    return _kernels.block_amax(values, whole_grid(values.shape)).reshape(())
