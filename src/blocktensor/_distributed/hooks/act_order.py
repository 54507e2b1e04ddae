"""FSDP2 copies each shard into a buffer of its own, which would give an act-order weight a scale for each element."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._errors import ArgumentTypeError
from ..._ops.table import Table
from ..._tensor.act_order import ActOrderTensor
from . import frames

TABLE = Table()


def _refuse_buffer(like: Tensor, size: Any = None, *args: Any, **kwargs: Any) -> Any:
    """DTensor calls `new_zeros` too, but only for empty shards."""
    is_buffer = isinstance(like, ActOrderTensor) and isinstance(size, Sequence) and 0 not in size
    if is_buffer and frames.called_by_distributed():
        raise ArgumentTypeError(
            "fully_shard: an act-order weight would take several times its packed size; list it in ignored_params, "
            "quantize it again, or use parallelize"
        )
    return NotImplemented


TABLE.shortcut(Tensor.new_zeros, _refuse_buffer)
