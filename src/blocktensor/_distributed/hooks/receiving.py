"""Storing quantized values that have arrived from another rank."""

from ..._grid.strided import Geometry
from ..._ops.outputs import assign
from ..._ops.structural.pads import extend
from ..._tensor import BlockTensor
from ..._tensor.core import attach
from .messages import is_whole
from .padding import BUFFERS


def receive(op: str, target: BlockTensor, values: BlockTensor) -> None:
    """Write into the target's memory if it has the layout of `values`, is part of a larger tensor, or is shared.

    Otherwise it takes over their memory and their grid, without a warning: its own grid was only a guess. The version
    counter stays as it is, since torch's collectives do not bump that of a dense tensor either.
    """
    values, holder = extend(values, target.shape), target._holder
    is_new = values._layout._replace(start=0) != holder.packed.layout._replace(start=0)
    if is_whole(target) and is_new and not holder.is_shared:
        holder.replace(op, values._packed)
    else:
        assign(op, target, values)


def with_padding(shard: BlockTensor) -> BlockTensor:
    """The buffer that FSDP keeps a short shard in, or else the shard itself.

    The padding shares scales with the shard's last rows, so a write to the shard alone would refine the grid.
    """
    buffer = Geometry.row_major(shard._holder.packed.layout.shape)
    if shard._holder in BUFFERS and shard.numel() and shard._geometry._replace(size=buffer.size) == buffer:
        return attach(shard._holder, *buffer, shard.dtype)
    return shard
