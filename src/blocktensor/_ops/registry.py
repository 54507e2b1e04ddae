"""What the handlers of torch ops share: reading schemas, and checking arguments."""

import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .._errors import ArgumentValueError, GridWarning
from .._tensor import BlockTensor
from .._torch import OpOverload
from .declare import Op, tensors_in

aten = torch.ops.aten


class Call(NamedTuple):
    """A declared op with its arguments, not yet run, so that it can still be given an `out`."""

    op: Op
    args: tuple[Any, ...]


def bind(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument of a call, by name."""
    specs = _torch.arguments(func)
    return {
        spec.name: args[i] if i < len(args) else kwargs.get(spec.name, spec.default) for i, spec in enumerate(specs)
    }


def written_tensors(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    named = bind(func, args, kwargs)
    return list(tensors_in([named[spec.name] for spec in _torch.arguments(func) if spec.is_written]))


def overloads(name: str) -> list[OpOverload]:
    packet = getattr(aten, name, None)
    return [getattr(packet, overload) for overload in packet.overloads()] if packet else []


@cache
def functional_twin(func: OpOverload) -> OpOverload | None:
    """The op that returns what the `out=` or in-place op `func` writes."""

    def inputs(op: OpOverload) -> list[tuple[str, str]]:
        return [(spec.name, spec.type) for spec in _torch.arguments(op) if not spec.is_out]

    for op in overloads(_torch.op_name(func).removesuffix("_")) if func.namespace == "aten" else ():
        if inputs(op) == inputs(func) and not any(spec.is_written for spec in _torch.arguments(op)):
            return op
    return None


def wrap_dim(op: str, dim: int, rank: int) -> int:
    bound = max(rank, 1)
    if not -bound <= dim < bound:
        raise IndexError(f"{op}: dim {dim} is out of range; use one from {-bound} to {bound - 1}")
    return int(dim) % bound


def require(condition: bool, op: str, message: str) -> None:
    if not condition:
        raise ArgumentValueError(f"{op}: {message}")


def require_same_device(op: str, *tensors: Tensor | None) -> None:
    devices = {tensor.device for tensor in tensors if tensor is not None}
    if len(devices) > 1:
        raise ArgumentValueError(
            f"{op}: the tensors are on {' and '.join(sorted(map(str, devices)))}; move them to one device"
        )


def _outweighs_dense(tensor: Tensor) -> bool:
    # A handful of values is always outweighed by its scales, and costs nothing.
    return (
        isinstance(tensor, BlockTensor)
        and tensor.numel() > 8
        and tensor.nbytes > tensor.numel() * tensor.element_size()
    )


def warn_if_larger_than_dense(op: str, result: Any, args: Sequence[Any]) -> None:
    if _outweighs_dense(result) and not any(map(_outweighs_dense, tensors_in(args))):
        warnings.warn(
            f"{op}: the exact result needs block size {result.block_size} and {result.nbytes} bytes, which is larger "
            f"than the {result.numel() * result.element_size()} of a dense tensor; dequantize() or quantize() it",
            GridWarning,
            stacklevel=2,
        )
