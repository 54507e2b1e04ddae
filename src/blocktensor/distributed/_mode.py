"""`rules()`: the mode that routes torch calls on DTensors to their plans."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.overrides import TorchFunctionMode

from .._tensor import BlockTensor
from .._tensor.declare import tensors_in
from .._tensor.outputs import check_no_gradient, deliver
from .._transport.sharded import write_sharded
from . import _calls
from ._execute import execute, local_as

# These hand a value to Python, so they need all of it.
_NEED_THE_VALUE = frozenset(
    ("item", "tolist", "numpy", "is_nonzero", "__array__", "__bool__", "__float__", "__index__", "__int__")
)


class _Rules(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        rest = {key: value for key, value in kwargs.items() if key != "out"}
        meshes = {tensor.device_mesh for tensor in tensors_in([*args, *rest.values()]) if isinstance(tensor, DTensor)}
        if len(meshes) != 1:
            return func(*args, **kwargs)
        if getattr(func, "__name__", "") in _NEED_THE_VALUE:
            return func(args[0].full_tensor(), *args[1:], **kwargs)
        call = _calls.read(func, args, rest)
        if call is None:
            return func(*args, **kwargs)
        out = kwargs.get("out")
        if out is None:
            return execute(func, args, rest, call, meshes.pop())
        check_no_gradient(call.op, [*args, *kwargs.values()])
        result = execute(func, args, rest, call, meshes.pop())
        if isinstance(out, Tensor):
            return _store(call.op, result, out)
        return type(result)([_store(call.op, each, target) for each, target in zip(result, out, strict=True)])


def _store(op: str, result: DTensor, out: Tensor) -> Tensor:
    """`out` keeps its placements. A plain tensor gets the whole result."""
    if not isinstance(out, DTensor):
        return deliver(op, result.full_tensor(), out)
    if out.shape != result.shape or out.device_mesh != result.device_mesh:
        raise ValueError(
            f"{op}: out has shape {tuple(out.shape)}; pass a DTensor of shape {tuple(result.shape)} on the inputs' mesh"
        )
    if not torch.can_cast(result.dtype, out.dtype):
        raise TypeError(f"{op}: out has dtype {out.dtype}; pass one that can hold {result.dtype}")
    shard, values = out.to_local(), result.to_local()
    if isinstance(shard, BlockTensor) and not (isinstance(values, BlockTensor) and values.format == shard.format):
        complete = [Replicate() if placement.is_partial() else placement for placement in result.placements]
        return write_sharded(out, result.redistribute(placements=complete))
    shard.copy_(local_as(result, out.placements))
    return out


def rules() -> TorchFunctionMode:
    """A context in which torch calls on DTensors, quantized or dense, run by the plans of `blocktensor.spmd`.

    Calls that have no rule are left to DTensor, and other tensors are not affected.
    """
    return _Rules()
