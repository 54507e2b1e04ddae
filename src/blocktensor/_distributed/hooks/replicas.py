"""Making replicas equal, as DistributedDataParallel does with a model's parameters and buffers.

torch concatenates the tensors, broadcasts the result, and copies it back. A quantized tensor would come back dense and
be rounded again, even on the rank that sent it. So each of those travels by itself, bit for bit.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from ... import _torch
from ..._tensor import BlockTensor
from ..._tensor.act_order import ActOrderTensor


def _broadcast(
    stock: Callable[..., None],
    process_group: dist.ProcessGroup,
    tensors: Sequence[Tensor],
    buffer_size: int,
    src: int = 0,
) -> None:
    dense = [each for each in tensors if not isinstance(each, BlockTensor)]
    if dense or not tensors:
        stock(process_group, dense, buffer_size, src)
    with torch.no_grad():
        for tensor in tensors:
            if isinstance(tensor, BlockTensor):
                for part in (tensor._sorted, tensor._order) if isinstance(tensor, ActOrderTensor) else (tensor,):
                    dist.broadcast(part, group=process_group, group_src=src)


def wrap_broadcast() -> None:
    _torch.wrap_coalesced_broadcast(lambda stock: partial(_broadcast, stock))
