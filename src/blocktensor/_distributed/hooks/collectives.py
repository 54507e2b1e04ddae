"""torch's collective ops on quantized tensors. They complete before they return."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ... import _torch
from ..._errors import ArgumentTypeError, ArgumentValueError
from ..._grid.axis import chunk_span
from ..._ops.registry import aten, written_tensors
from ..._ops.structural.views import view
from ..._ops.table import Handler, Table
from ..._ops.writes.apply import check_writable
from ..._tensor import BlockTensor
from ..._tensor.core import is_traced
from ..._tensor.printing import summarize
from ..._torch import OpOverload
from ..agreement import Facts, agreed, tensor_facts
from . import dtensor_calls, frames, gathered, messages
from .messages import Header
from .receiving import receive
from .resharding import RESHARD

TABLE = Table()


def _all_gather(func: OpOverload, tensor: BlockTensor, group_size: int, name: Any) -> BlockTensor:
    rows: Any = tensor if tensor.ndim else tensor[None]
    group = _torch.process_group(name)
    if is_traced(rows):
        return RESHARD(rows, 0, len(rows) * group_size, None, group.group_name)
    pieces = messages.all_gather_tensors("all_gather", rows, group, dtensor_calls.describer(rows))
    return gathered.stack(pieces, rows.shape)


def _all_to_all(func: OpOverload, tensor: BlockTensor, gather_dim: int, shard_dim: int, name: Any) -> Any:
    op, group = "all_to_all", _torch.process_group(name)
    describe = dtensor_calls.describer(tensor, gather_dim=gather_dim, shard_dim=shard_dim)
    headers, shape = messages.exchange_headers(op, tensor, group, describe), list(tensor.shape)
    shape[shard_dim] = chunk_span(shape[shard_dim], group.size(), group.rank())[1]
    pieces = messages.all_to_all(messages.unpadded(tensor)._packed, headers, shard_dim % tensor.ndim, group)
    return gathered.join(pieces, shape, gather_dim % tensor.ndim)


def _already_complete(func: OpOverload, tensor: BlockTensor) -> Any:
    return tensor if _torch.op_name(func) == "wait_tensor" else view(aten.alias.default, tensor)


def _receiving(op: str, receivers: Sequence[Header], group: dist.ProcessGroup) -> AbstractContextManager[Facts]:
    """Tells every rank if one of them refuses what has arrived. Where none can, nothing is sent."""
    return agreed(op, [group] if any(header.may_refuse for header in receivers) else [])


def _rooted_facts(op: str, tensor: BlockTensor, root: int, group: dist.ProcessGroup) -> Facts:
    if not 0 <= root < group.size():
        raise ArgumentValueError(f"{op}: the source is rank {root} of the group; use 0 to {group.size() - 1}")
    if op == "scatter" or group.rank() != root:
        check_writable(op, tensor)
    return tensor_facts(tensor) | {"the source's rank in the group": root}


def _finished(work: Any) -> Any:
    work.wait()
    return work.boxed()


def _broadcast(func: OpOverload, tensors: Sequence[BlockTensor], handle: Any, root: int, *rest: Any) -> Any:
    (tensor,), group = tensors, _torch.process_group(handle)
    op = "broadcast"
    headers = messages.exchange_headers(op, tensor, group, lambda: _rooted_facts(op, tensor, root, group))
    header = headers.pop(root)
    size, is_root = messages.payload_size([header]), group.rank() == root
    payload = messages.payload_of(tensor, size) if is_root else messages.new_payload(size, tensor.device)
    work = _finished(dist.broadcast(payload, group=group, async_op=True, group_src=root))
    with _receiving(op, headers, group):
        if not is_root:
            receive(op, tensor, header.read(payload))
    return tensors, work


def _scatter(
    func: OpOverload, outputs: Sequence[Any], inputs: Sequence[Sequence[Any]], handle: Any, root: int, *rest: Any
) -> Any:
    (output,), group = outputs, _torch.process_group(handle)
    op, pieces = "scatter", inputs[0] if inputs and group.rank() == root else []

    def describe() -> Facts:
        if not all(isinstance(tensor, BlockTensor) for tensor in (output, *pieces)):
            raise ArgumentTypeError(f"{op}: some tensors are quantized and some dense; quantize all of them, or none")
        if group.rank() == root:
            _check_pieces(op, pieces, output, group.size())
        return _rooted_facts(op, output, root, group)

    receivers = messages.exchange_headers(op, output, group, describe)
    headers = messages.broadcast_headers(op, [Header.of(piece) for piece in pieces] or None, root, group)
    size = messages.payload_size(headers)
    payload = messages.new_payload(size, output.device)
    payloads = [messages.payload_of(piece, size) for piece in pieces] or None
    work = _finished(dist.scatter(payload, payloads, group=group, async_op=True, group_src=root))
    with _receiving(op, receivers, group):
        receive(op, output, headers[group.rank()].read(payload))
    return outputs, work


def _check_pieces(op: str, pieces: Sequence[BlockTensor], output: BlockTensor, count: int) -> None:
    if len(pieces) != count:
        raise ArgumentValueError(f"{op}: got {len(pieces)} pieces for {count} ranks; pass one for each rank")
    for index, piece in enumerate(pieces):
        if tensor_facts(piece) != tensor_facts(output) or piece.device != output.device:
            given, wanted = summarize(piece, piece._layout), summarize(output, output._layout)
            raise ArgumentValueError(f"{op}: piece {index} is {given}, but the output is {wanted}; make them agree")
        messages.encode(op, Header.of(piece))


def _sharing_errors(collective: Callable[..., Any], tensor: Tensor, **arguments: Any) -> Any:
    """torch checks some arguments before it dispatches to us, and would then raise on one rank alone."""
    group = arguments.get("group") or dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        return NotImplemented
    with messages.failing_together(group):
        return collective(tensor, **arguments)


def _refuse_unseen_inputs(piece: BlockTensor) -> Any:
    """torch does not dispatch on a collective's list of inputs, so gloo would read them as dense memory, and crash.

    It does ask each of them for its dtype. If the output of a scatter is dense, those of the other ranks are likely to
    be dense as well, so there is no exchange of headers that could tell them.
    """
    match frames.collective_checking_dtypes():
        case "scatter" if not isinstance(frames.scatter_output(), BlockTensor):
            raise ArgumentTypeError(
                "scatter: the pieces are quantized but the output is dense; quantize it, or dequantize() the pieces"
            )
        case "all_gather":
            raise ArgumentTypeError(
                "all_gather: quantized outputs need a quantized input, and torch 2.13; pass that, or dense tensors"
            )
        case "reduce_scatter":
            raise _cannot_carry("reduce_scatter")
    return NotImplemented


def _cannot_carry(op: str) -> ArgumentTypeError:
    return ArgumentTypeError(
        f"{op}: this collective cannot carry a quantized tensor; use a DTensor, or dequantize() first"
    )


def _refuse(func: OpOverload, *args: Any, **kwargs: Any) -> Any:
    raise _cannot_carry(_torch.op_name(func))


def _refuse_to_write(func: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """The dense fallback would round a result into the tensor before that result has arrived."""
    is_written = any(isinstance(tensor, BlockTensor) for tensor in written_tensors(func, args, kwargs))
    return _refuse(func) if is_written else NotImplemented


_HANDLERS: dict[str, Callable[..., Any]] = {
    "all_gather_into_tensor": _all_gather,
    "shard_dim_alltoall": _all_to_all,
    "wait_tensor": _already_complete,
    "_wrap_tensor_autograd": _already_complete,
    "broadcast_": _broadcast,
    "scatter_": _scatter,
}


def _handler(func: OpOverload) -> Handler | None:
    name = _torch.op_name(func)
    if name in _HANDLERS and (name != "broadcast_" or func.namespace == "c10d"):
        return Handler("view", _HANDLERS[name])
    # These write to their arguments without saying so in their schemas, so the dense fallback would lose the write.
    if func.namespace == "c10d" or name in ("irecv", "batch_p2p_ops"):
        return Handler("write", _refuse)
    return Handler("write", _refuse_to_write) if any(spec.is_written for spec in _torch.arguments(func)) else None


TABLE.namespaces.update(dict.fromkeys(("c10d", "_c10d_functional", "_dtensor"), _handler))
TABLE.shortcut(dist.broadcast, partial(_sharing_errors, dist.broadcast))
TABLE.shortcut(dist.scatter, partial(_sharing_errors, dist.scatter))
TABLE.shortcut(Tensor.dtype.__get__, _refuse_unseen_inputs)  # type: ignore[attr-defined]
