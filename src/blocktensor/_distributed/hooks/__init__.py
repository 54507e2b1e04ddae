"""Makes stock torch.distributed carry quantized tensors as packed bytes. Importing it does not import DTensor."""

from typing import Any

from ..._ops.quantization import WRAPPER_QUANTIZERS, quantize
from . import collectives, dtensor_calls, fsdp, padding, state_dict

__all__ = ["collectives", "dtensor_calls", "fsdp", "padding", "state_dict"]


def _quantize_dtensor(*args: Any) -> Any:
    from ..sharded import quantize_sharded

    return quantize_sharded(*args)


WRAPPER_QUANTIZERS["DTensor"] = _quantize_dtensor
WRAPPER_QUANTIZERS["AsyncCollectiveTensor"] = lambda tensor, fmt, block_size, rule, importance, out: quantize(
    tensor.clone(),
    fmt,
    block_size=block_size,
    importance=importance,
    scale_rule=rule,
    out=out,  # a copy waits for the collective
)
