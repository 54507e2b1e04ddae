"""`rules()`: the mode that routes torch calls on DTensors to their plans."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.overrides import TorchFunctionMode

from ..._formats import Format, get_format
from ..._ops.declare import tensors_in
from ..._ops.outputs import check_no_gradient, deliver, mark_written
from ..._ops.writes.apply import check_writable
from ..._tensor import BlockTensor
from ..agreement import agreed, tensor_facts
from ..placements import placed_facts
from ..sharded import write_sharded
from . import calls
from .execute import execute, groups_to_agree, local_as, redistributed, run_on_meta
from .wire import Wire, handling, innermost

# These return a value to Python, so they need the whole tensor.
_NEED_THE_VALUE = frozenset(
    ("item", "tolist", "numpy", "is_nonzero", "__array__", "__bool__", "__float__", "__index__", "__int__")
)


class _Rules(TorchFunctionMode):
    def __init__(self, fmt: Format | None) -> None:
        super().__init__()
        self.wire = Wire(fmt)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_compiling() or innermost.get() is not None:
            return self._run(func, args, kwargs or {})
        if self.wire.takes(func):
            return self.wire.__torch_function__(func, types, args, kwargs)
        with handling(self.wire):
            return self._run(func, args, kwargs or {})

    def _run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        rest = {key: value for key, value in kwargs.items() if key != "out"}
        meshes = {tensor.device_mesh for tensor in tensors_in([*args, *rest.values()]) if isinstance(tensor, DTensor)}
        if len(meshes) != 1:
            return func(*args, **kwargs)
        if getattr(func, "__name__", "") in _NEED_THE_VALUE:
            whole = _whole(args[0])
            return func(whole.dequantize() if isinstance(whole, BlockTensor) else whole, *args[1:], **kwargs)
        call = calls.read(func, args, rest)
        if call is None:
            return func(*args, **kwargs)
        out = kwargs.get("out")
        if out is None:
            return execute(func, args, rest, call, meshes.pop())
        mesh = meshes.pop()
        with agreed(call.op, groups_to_agree(mesh)) as facts:
            check_no_gradient(call.op, [*args, *kwargs.values()])
            for index, operand in enumerate(tensors_in(call.operands)):
                facts |= placed_facts(call.op, operand, f"input {index}'s")
            pairs = _with_outs(call.op, run_on_meta(func, args, rest, call), out)
            for index, (sample, target) in enumerate(pairs):
                _check_out(call.op, sample, target, mesh)
                facts |= tensor_facts(sample, f"result {index}'s") | placed_facts(call.op, target, f"out {index}'s")
        result = execute(func, args, rest, call, mesh)
        stored = [_store(call.op, each, target) for each, target in _with_outs(call.op, result, out)]
        return stored[0] if isinstance(out, Tensor) else type(result)(stored)


def _whole(tensor: DTensor) -> Tensor:
    return redistributed(tensor, [Replicate()] * tensor.device_mesh.ndim, by_whole_mesh=False).full_tensor()


def _with_outs(op: str, result: Any, out: Any) -> list[tuple[Any, Tensor]]:
    results = result if isinstance(result, (tuple, list)) else [result]
    outs = out if isinstance(out, (tuple, list)) else [out]
    if len(outs) != len(results) or not all(isinstance(each, Tensor) for each in outs):
        raise TypeError(f"{op}: out is a {type(out).__name__}; pass a tensor for each of the {len(results)} results")
    return list(zip(results, outs, strict=True))


def _check_out(op: str, result: Tensor, out: Tensor, mesh: DeviceMesh) -> None:
    if not isinstance(out, DTensor):
        return
    if out.shape != result.shape or out.device_mesh != mesh:
        raise ValueError(
            f"{op}: out has shape {tuple(out.shape)}; pass a DTensor of shape {tuple(result.shape)} on the inputs' mesh"
        )
    if not torch.can_cast(result.dtype, out.dtype):
        raise TypeError(f"{op}: out has dtype {out.dtype}; pass one that can hold {result.dtype}")
    check_writable(op, out.to_local())


def _store(op: str, result: DTensor, out: Tensor) -> Tensor:
    """Write a result into `out`. A DTensor keeps its placements, and a plain tensor gets the whole result."""
    if not isinstance(out, DTensor):
        mark_written(deliver(op, _whole(result), out))
        return out
    shard, values = out.to_local(), result.to_local()
    if isinstance(shard, BlockTensor) and not (isinstance(values, BlockTensor) and values.format == shard.format):
        complete = [Replicate() if placement.is_partial() else placement for placement in result.placements]
        return write_sharded(out, redistributed(result, complete))
    shard.copy_(local_as(result, out.placements))
    mark_written(out)  # a DTensor's version counter is not its shard's
    return out


def rules(wire: str | Format | None = None) -> TorchFunctionMode:
    """Return a context manager in which torch calls on DTensors follow the plans of `blocktensor.spmd`.

    It applies to quantized and dense DTensors. Calls that have no rule are left to DTensor, and calls on other tensors
    are not affected.

    Args:
        wire: A format in which Partial sums travel, as in `all_reduce`. The default leaves them dense.
    """
    return _Rules(None if wire is None else get_format("rules", wire))
