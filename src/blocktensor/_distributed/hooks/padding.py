"""The buffers that torch.distributed builds around uneven shards.

It pads a shard before a collective and cuts the padding off afterwards, which must leave no trace in the grid. So when
it is the caller, padding always continues the grid and is remembered, and `new_zeros` stays quantized.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import torch.nn.functional as F
from torch import Tensor

from ... import _kernels
from ..._ops.structural.pads import extend
from ..._ops.table import Table
from ..._tensor import BlockTensor
from ..._tensor.core import Holder, is_traced, wrap
from . import frames
from .messages import unpadded

TABLE = Table()

# Those made by `new_zeros`. Each holds one shard in its first rows, and nothing that is ever read after them.
BUFFERS: WeakSet[Holder] = WeakSet()


def _pad(input: Any, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Any:
    only_at_ends = mode == "constant" and not value and not any(pad[::2]) and min(pad, default=0) >= 0 and any(pad)
    if not (only_at_ends and frames.called_by_distributed()) or is_traced(input):
        return NotImplemented
    growth = [0] * (input.ndim - len(pad) // 2) + list(pad[::-2])
    padded = extend(input, [size + more for size, more in zip(input.shape, growth, strict=True)])
    padded._holder.unpadded = tuple(unpadded(input).shape)
    return padded


def _new_zeros(like: BlockTensor, *args: Any, **kwargs: Any) -> Any:
    is_alike = len(args) == 1 and not kwargs and isinstance(args[0], Sequence) and len(args[0]) == like.ndim > 0
    if not (is_alike and frames.called_by_distributed()) or is_traced(like):
        return NotImplemented
    layout = like._layout.regrid(lambda grid: [axis._replace(size=n) for axis, n in zip(grid, args[0], strict=True)])
    zeros = wrap(_kernels.zeros(layout._replace(start=0), like.device), like.dtype)
    zeros._holder.unpadded = None if zeros.numel() == 0 else (0,) * like.ndim
    BUFFERS.add(zeros._holder)
    return zeros


TABLE.shortcut(F.pad, _pad)
TABLE.shortcut(Tensor.new_zeros, _new_zeros)
