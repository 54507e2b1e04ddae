"""`quantize` for the tensor subclasses of torch.distributed."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._formats import Format
from .._ops.quantization import quantize_checked
from .._ops.table import Table
from .._tensor import BlockTensor


def _quantize_dtensor(*args: Any) -> Tensor:
    from .sharded import quantize_sharded  # imports DTensor

    return quantize_sharded(*args)


def _quantize_when_complete(
    tensor: Tensor,
    fmt: Format,
    block_size: int | Sequence[int] | None,
    rule: str | None,
    importance: Tensor | None,
    out: BlockTensor | None,
    draw_seed: Callable[[], Tensor | None],
) -> BlockTensor:
    """Quantize the result of an asynchronous collective. Copying it waits for the collective to finish."""
    return quantize_checked(tensor.clone(), fmt, block_size, rule, importance, out, draw_seed())


TABLE = Table(quantizers={"DTensor": _quantize_dtensor, "AsyncCollectiveTensor": _quantize_when_complete})
