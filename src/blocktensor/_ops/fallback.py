"""What every op without code of its own does: run on dequantized inputs, and round only into quantized outputs."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._errors import ArgumentTypeError
from .._tensor import BlockTensor
from .._torch import OpOverload
from .declare import tensors_in
from .outputs import DEQUANTIZE, check_overlap, reallocate
from .registry import written_tensors
from .writes.apply import check_writable, write

logger = logging.getLogger("blocktensor")


def map_quantized(function: Callable[[BlockTensor], Any], value: Any) -> Any:
    """`value` with each quantized tensor in it replaced."""
    if isinstance(value, BlockTensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_quantized(function, item) for key, item in value.items()}
    if isinstance(value, (list, tuple)) and any(isinstance(item, (BlockTensor, list, tuple)) for item in value):
        return (list if isinstance(value, list) else tuple)(map_quantized(function, item) for item in value)
    return value


def densify(value: Any) -> Any:
    return map_quantized(lambda tensor: DEQUANTIZE(tensor, tensor.dtype), value)


def dense_fallback(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = _torch.op_name(func)
    if func.is_view or torch.Tag.inplace_view in func.tags:
        raise ArgumentTypeError(
            f"{name}: this op would share memory that a quantized tensor does not have; dequantize() first"
        )
    logger.debug("dense fallback: %s", func)
    targets = [tensor for tensor in written_tensors(func, args, kwargs) if isinstance(tensor, BlockTensor)]
    inputs = list(tensors_in([*args, *kwargs.values()]))
    for target in targets:
        check_writable(name, target)
        for tensor in inputs if torch.Tag.pointwise in func.tags else ():
            check_overlap(name, target, tensor)

    # A tensor that is passed twice is dense once, so that torch sees the same aliasing.
    dense = {id(tensor): tensor for tensor in inputs if isinstance(tensor, BlockTensor)}
    dense = {key: densify(tensor) for key, tensor in dense.items()}
    result = func(*map_quantized(lambda t: dense[id(t)], args), **map_quantized(lambda t: dense[id(t)], kwargs))
    if not targets:
        return result

    for target in targets:
        values = dense[id(target)]
        if values.shape != target.shape:
            reallocate(name, target, values.shape)
        write(name, target, values)
    originals: dict[int, Tensor] = {id(dense[id(target)]): target for target in targets}
    if isinstance(result, (list, tuple)):
        return type(result)(originals.get(id(item), item) for item in result)
    return originals.get(id(result), result)
