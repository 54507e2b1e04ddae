"""torch's collective ops on quantized tensors. They complete before they return."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .. import _torch
from .._errors import ArgumentTypeError
from .._ops.pads import extend
from .._ops.registry import NAMESPACES, Handler, aten
from .._ops.views import view
from .._tensor import BlockTensor
from .._tensor.outputs import assign
from .._torch import OpOverload
from . import gathered, messages
from .messages import Header


def gather_pieces(op: str, tensor: BlockTensor, group: dist.ProcessGroup, same_shape: bool = True) -> list[BlockTensor]:
    """Every rank's tensor, without padding."""
    headers = messages.exchange_headers(op, tensor, group, same_shape)
    rows = messages.all_gather_bytes(messages.payload_of(tensor, messages.payload_size(headers)), group)
    return [header.read(row) for header, row in zip(headers, rows, strict=True)]


def _all_gather(func: OpOverload, tensor: BlockTensor, group_size: int, group: Any) -> BlockTensor:
    rows: Any = tensor if tensor.ndim else tensor[None]
    return gathered.stack(gather_pieces("all_gather", rows, _torch.process_group(group)), rows.shape)


def _all_to_all(func: OpOverload, tensor: BlockTensor, gather_dim: int, shard_dim: int, name: Any) -> Any:
    group = _torch.process_group(name)
    whole = gathered.join(gather_pieces("all_to_all", tensor, group), tensor.shape, gather_dim)
    return whole.chunk(group.size(), shard_dim)[group.rank()].clone()


def _already_complete(func: OpOverload, tensor: BlockTensor) -> Any:
    return tensor if _torch.op_name(func) == "wait_tensor" else view(aten.alias.default, tensor)


def _receive(op: str, target: BlockTensor, header: Header, payload: torch.Tensor) -> None:
    """A whole tensor takes the sender's grid without a warning: its own was only a guess."""
    values, holder = extend(header.read(payload), header.shape), target._holder
    if target.is_contiguous() and target._geometry.size == holder.packed.layout.shape:
        holder.packed, holder.unpadded = values._packed, None
    else:
        assign(op, target, values)


def _finished(work: Any) -> Any:
    work.wait()
    return work.boxed()


def _broadcast(func: OpOverload, tensors: Sequence[BlockTensor], handle: Any, root: int, *rest: Any) -> Any:
    (tensor,), group = tensors, _torch.process_group(handle)
    header = messages.exchange_headers("broadcast", tensor, group)[root]
    size, is_root = messages.payload_size([header]), group.rank() == root
    payload = messages.payload_of(tensor, size) if is_root else messages.new_payload(size, tensor.device)
    work = _finished(dist.broadcast(payload, group=group, async_op=True, group_src=root))
    if not is_root:
        _receive("broadcast", tensor, header, payload)
    return tensors, work


def _scatter(
    func: OpOverload, outputs: Sequence[Any], inputs: Sequence[Sequence[Any]], handle: Any, root: int, *rest: Any
) -> Any:
    (output,), group = outputs, _torch.process_group(handle)
    pieces = inputs[0] if group.rank() == root else [output] * group.size()
    if not all(isinstance(tensor, BlockTensor) for tensor in (output, *pieces)):
        raise ArgumentTypeError("scatter: some tensors are quantized and some dense; quantize all of them, or none")
    expected = messages.exchange_headers("scatter", output, group)
    rows = messages.encode([Header.of(piece) for piece in pieces], output.device)
    dist.broadcast(rows, group=group, group_src=root)
    headers = messages.decode("scatter", rows)
    for header in headers:
        messages.check_alike("scatter", [header, *expected[1:]])
    size = messages.payload_size(headers)
    payload = messages.new_payload(size, output.device)
    payloads = [messages.payload_of(piece, size) for piece in pieces] if group.rank() == root else None
    work = _finished(dist.scatter(payload, payloads, group=group, async_op=True, group_src=root))
    _receive("scatter", output, headers[group.rank()], payload)
    return outputs, work


def _refuse(func: OpOverload, *args: Any, **kwargs: Any) -> Any:
    raise ArgumentTypeError(
        f"{_torch.op_name(func)}: this collective cannot carry a quantized tensor; use broadcast, scatter or a "
        "DTensor, or dequantize() first"
    )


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
    return Handler("write", _refuse) if func.namespace == "c10d" else None


NAMESPACES.update(dict.fromkeys(("c10d", "_c10d_functional", "_dtensor"), _handler))
