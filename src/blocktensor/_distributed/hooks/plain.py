"""`all_gather`, `send` and `recv` on quantized tensors. As in a broadcast, a receiver takes the sender's grid."""

import itertools
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._errors import ArgumentTypeError, ArgumentValueError
from ..._ops.table import Table
from ..._ops.writes.apply import check_writable
from ..._tensor import BlockTensor
from ..._tensor.core import has_values
from ..._tensor.printing import summarize
from ..agreement import Facts, digest, tensor_facts
from ..link import TAG, carrier
from ..pending import Pending
from . import gathered, messages
from .messages import Header
from .receiving import receive

TABLE = Table()

# What `send` sends first: a mark, the digest, the sender, the payload's size and tag, the header, and the tensor in
# words for an error message. Each payload has a tag of its own, so several receives can wait for theirs in any order.
_ENVELOPE = struct.Struct(f"<8sQQQQ{messages.HEADER_BYTES}s120s")
_MARK = b"blocktns"
_PAYLOAD_TAGS = 1 << 24
_sent = itertools.count()


def _group(group: Any) -> dist.ProcessGroup | None:
    """None on a rank outside the group, which torch warns of."""
    group = dist.group.WORLD if group is None else group
    return group if isinstance(group, dist.ProcessGroup) else None


def _finish(job: Callable[[], list[Tensor]], device: torch.device, in_background: bool) -> Pending:
    if in_background and device.type == "cpu":
        return Pending().run(job)
    with torch.no_grad():
        return Pending.done(job())


def _check_output(op: str, output: Any, tensor: BlockTensor, shapes: Sequence[Sequence[int]]) -> None:
    if not isinstance(output, BlockTensor):
        raise ArgumentTypeError(f"{op}: an output is a {type(output).__name__}; quantize it, or dequantize() the input")
    same = output.format == tensor.format and output.dtype == tensor.dtype and output.device == tensor.device
    if not same or output.shape not in shapes:
        raise ArgumentValueError(
            f"{op}: an output is {summarize(output, output._layout)}; pass one with the input's format, dtype and "
            f"device, and shape {tuple(shapes[0])}"
        )
    check_writable(op, output)


def _gather(
    tensor: BlockTensor,
    group: dist.ProcessGroup,
    check: Callable[[], None],
    store: Callable[[list[BlockTensor]], list[Tensor]],
    async_op: bool,
) -> Pending | None:
    def describe() -> Facts:
        check()
        return tensor_facts(tensor)

    headers = messages.exchange_headers("all_gather", tensor, group, describe)
    payload = messages.payload_of(tensor, messages.payload_size(headers))
    rows = [messages.new_payload(len(payload), tensor.device) for _ in headers]
    work = dist.all_gather(rows, payload, group, async_op=True)

    def job() -> list[Tensor]:
        work.wait()
        return store([header.read(row) for header, row in zip(headers, rows, strict=True)])

    pending = _finish(job, tensor.device, async_op)
    return pending if async_op else None


def _all_gather(outputs: Any, tensor: BlockTensor, group: Any = None, async_op: bool = False) -> Any:
    op = "all_gather"
    if (group := _group(group)) is None:
        return NotImplemented

    def check() -> None:
        if not isinstance(outputs, list) or len(outputs) != group.size():
            raise ArgumentValueError(f"{op}: the outputs are no list of {group.size()}; pass one tensor for each rank")
        for output in outputs:
            _check_output(op, output, tensor, [tensor.shape])

    def store(pieces: list[BlockTensor]) -> list[Tensor]:
        for output, piece in zip(outputs, pieces, strict=True):
            receive(op, output, piece)
        return outputs

    return _gather(tensor, group, check, store, async_op)


def _all_gather_single(output: Any, tensor: BlockTensor, group: Any = None, async_op: bool = False) -> Any:
    op = "all_gather"
    if (group := _group(group)) is None:
        return NotImplemented
    shapes = [(group.size() * size, *tensor.shape[1:]) for size in tensor.shape[:1]] + [(group.size(), *tensor.shape)]

    def store(pieces: list[BlockTensor]) -> list[Tensor]:
        rows = [piece[None] if output.ndim > tensor.ndim else piece for piece in pieces]
        receive(op, output, gathered.join(rows, (len(output) // len(rows), *output.shape[1:]), 0))
        return [output]

    return _gather(tensor, group, partial(_check_output, op, output, tensor, shapes), store, async_op)


def _check_sendable(op: str, tensor: BlockTensor) -> None:
    if not has_values(tensor):
        raise ArgumentValueError(f"{op}: the tensor is traced or on the meta device; pass one that has values")


def _send(
    wait: bool, tensor: BlockTensor, dst: Any = None, group: Any = None, tag: int = 0, group_dst: Any = None
) -> Any:
    op = "send"
    if (group := _group(group)) is None:
        return NotImplemented
    _check_sendable(op, tensor)
    if dst == dist.get_rank() or group_dst == group.rank():
        raise ArgumentValueError(f"{op}: rank {dist.get_rank()} is its own destination; use copy_ for that")
    header, place = Header.of(tensor), carrier(group, tensor.device)
    payload, payload_tag = messages.payload_of(tensor, messages.payload_size([header])), next(_sent) % _PAYLOAD_TAGS
    fields = (_MARK, digest(op, tensor_facts(tensor)), group.rank(), len(payload), payload_tag)
    data = _ENVELOPE.pack(*fields, messages.encode(op, header), summarize(tensor, tensor._layout).encode())
    envelope = torch.asarray(bytearray(data), dtype=torch.uint8, device="cpu")
    works = [
        dist.isend(message.to(place), dst, group, each, group_dst)
        for message, each in ((envelope, tag), (payload, TAG + 1 + payload_tag))
    ]

    def job() -> list[Tensor]:
        for work in filter(None, works):
            work.wait()
        return [tensor]

    pending = _finish(job, place, not wait)
    return None if wait else pending


def _recv(
    wait: bool, tensor: BlockTensor, src: Any = None, group: Any = None, tag: int = 0, group_src: Any = None
) -> Any:
    op, senders = "recv", []
    if (group := _group(group)) is None:
        return NotImplemented
    _check_sendable(op, tensor)
    place = carrier(group, tensor.device)
    if not wait and place.type != "cpu":
        raise ArgumentTypeError(f"irecv: on {place} the size of a quantized tensor must arrive first; use recv")
    envelope = torch.zeros(_ENVELOPE.size, dtype=torch.uint8, device=place)
    work = dist.irecv(envelope, src, group, tag, group_src)
    assert work is not None

    def job() -> list[Tensor]:
        work.wait()
        mark, call, sender, size, payload_tag, header, words = _ENVELOPE.unpack(envelope.cpu().numpy().tobytes())
        if mark != _MARK:
            raise ArgumentTypeError(f"{op}: a dense tensor has arrived for a quantized one; quantize both, or neither")
        # The payload is taken even if it is of no use, so that the sender does not wait.
        payload = messages.new_payload(size, place)
        dist.recv(payload, group=group, tag=TAG + 1 + payload_tag, group_src=sender)
        senders.append(dist.get_global_rank(group, sender))
        if call != digest("send", tensor_facts(tensor)):
            sent, own = words.rstrip(b"\0").decode(), summarize(tensor, tensor._layout)
            raise ArgumentValueError(f"{op}: rank {senders[0]} has sent {sent}, but this is {own}; make them agree")
        check_writable(op, tensor)
        messages.encode(op, Header.of(tensor))  # which makes the format's table known
        receive(op, tensor, messages.decode(header).read(payload.to(tensor.device)))
        return [tensor]

    pending = _finish(job, place, not wait)
    return senders[0] if wait else pending


TABLE.shortcut(dist.all_gather, _all_gather)
TABLE.shortcut(getattr(dist, "all_gather_single", dist.all_gather_into_tensor), _all_gather_single)
TABLE.shortcut(dist.send, partial(_send, True))
TABLE.shortcut(dist.isend, partial(_send, False))
TABLE.shortcut(dist.recv, partial(_recv, True))
TABLE.shortcut(dist.irecv, partial(_recv, False))
