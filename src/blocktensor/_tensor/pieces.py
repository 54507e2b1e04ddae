"""Decoding a large tensor a piece at a time."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .. import _kernels
from .._grid import Box
from .._grid.strided import row_major_strides
from .._packed.blocks import window
from .._packed.views import view_layout, view_packed
from .core import BlockTensor


class PieceReader:
    """Dense pieces of a quantized tensor. Each call overwrites the piece before it."""

    def __init__(self, tensor: BlockTensor, dtype: torch.dtype | None = None) -> None:
        self._base, self._view = tensor._holder.packed, tensor._geometry
        self._order = view_layout(self._base.layout, self._view).packed_last()
        self._buffer = torch.empty(0, dtype=dtype or tensor.dtype, device=tensor.device)

    def blank(self, box: Box) -> Tensor:
        shape = [size for _, size in box]
        if self._buffer.numel() < math.prod(shape):
            self._buffer = self._buffer.new_empty(math.prod(shape))
        strides = row_major_strides([shape[dim] for dim in self._order])
        return self._buffer.as_strided(shape, [strides[self._order.index(dim)] for dim in range(len(shape))])

    def __call__(self, box: Box) -> Tensor:
        piece = self.blank(box)
        _kernels.dequantize(view_packed(self._base, self._view.cut(box)), piece)
        return piece


def box_reader(tensor: Tensor) -> Callable[[Box], Tensor]:
    """Dense pieces of a tensor that may be quantized."""
    return PieceReader(tensor) if isinstance(tensor, BlockTensor) else partial(window, tensor)
