"""All-to-all exchanges of bytes within a group, which may run on a thread of their own.

gloo pairs the ranks' collectives by counting them. The second step of an asynchronous sum starts at no fixed point of
the caller's program, so as a collective it could be paired with one of the caller's. Sends and receives are paired by
their tag instead, so an exchange is made of those, as NCCL's own all-to-all is.
"""

import json
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from .agreement import FAILED, Facts, as_text, digest, explain
from .pending import Pending

TAG = 0x62740000
_REPORT_BYTES = 1 << 14  # enough for the definition of a format with a table
_CPU = torch.device("cpu")


def carrier(group: dist.ProcessGroup, device: torch.device) -> torch.device:
    """Where bytes must lie to be sent point to point. gloo would take an accelerator's address for the host's."""
    return _CPU if device == _CPU or f"{device.type}:gloo" in dist.get_backend_config(group) else device


class Exchange(NamedTuple):
    works: list[dist.Work]
    sent: Sequence[Tensor]  # kept alive until they have left
    arriving: Sequence[Tensor]
    device: torch.device

    def wait(self) -> list[Tensor]:
        for work in self.works:
            work.wait()
        return [message.to(self.device) for message in self.arriving]


def exchange(messages: Sequence[Tensor], sizes: Sequence[int], group: dist.ProcessGroup) -> Exchange:
    """Start to send `messages[i]` to rank `i`, and to receive `sizes[i]` bytes from it. A rank keeps its own."""
    rank, count, device = group.rank(), group.size(), messages[0].device
    place = carrier(group, device)
    sent = [message.to(place) for message in messages]
    arriving = [torch.empty(size * (peer != rank), dtype=torch.uint8, device=place) for peer, size in enumerate(sizes)]
    # Receives go first: gloo holds a message back until the receiver asks for it, and the request would otherwise
    # queue behind the receiver's own message. Each rank starts with another peer.
    ops = [
        dist.P2POp(op, tensors[peer], group=group, tag=TAG, group_peer=peer)
        for op, tensors in ((dist.irecv, arriving), (dist.isend, sent))
        for peer in (*range(rank + 1, count), *range(rank))
        if tensors[peer].numel()
    ]
    arriving[rank] = messages[rank]
    return Exchange(dist.batch_isend_irecv(ops) if ops else [], sent, arriving, device)


def agree(op: str, facts: Facts | Exception, group: dist.ProcessGroup) -> None:
    """As `agreement.agreed`, by exchanges. A rank whose own checks have failed passes the error."""

    def everyones(data: bytes) -> list[bytes]:
        message = torch.asarray(bytearray(data), dtype=torch.uint8, device="cpu")
        rows = exchange([message] * group.size(), [len(data)] * group.size(), group).wait()
        return [row.numpy().tobytes() for row in rows]

    own = FAILED if isinstance(facts, Exception) else digest(op, facts)
    if len(set(everyones(own.to_bytes(8, "little")))) > 1:
        report = f"{type(facts).__name__}: {facts}"[:1000] if isinstance(facts, Exception) else as_text(op, facts)
        reports = map(json.loads, everyones(json.dumps(report).encode().ljust(_REPORT_BYTES)))
        if not isinstance(facts, Exception):
            raise explain(op, dict(zip(dist.get_process_group_ranks(group), reports, strict=True)))
    if isinstance(facts, Exception):
        raise facts


class _Queue:
    def __init__(self) -> None:
        self.executor = futures.ThreadPoolExecutor(1, "blocktensor-wire")
        self.unfinished: set[futures.Future[list[Tensor]]] = set()


_queues: "WeakKeyDictionary[dist.ProcessGroup, _Queue]" = WeakKeyDictionary()


def wait_for_turn(group: dist.ProcessGroup) -> None:
    if queue := _queues.get(group):
        futures.wait(queue.unfinished.copy())


def in_turn(job: Callable[[], list[Tensor]], group: dist.ProcessGroup, in_background: bool) -> Pending:
    """Run a job that exchanges messages, after the group's earlier jobs, because they all share one tag."""
    if not in_background:
        wait_for_turn(group)
        with torch.no_grad():
            return Pending.done(job())
    queue, pending = _queues.get(group) or _queues.setdefault(group, _Queue()), Pending()
    queue.unfinished.add(pending.outcome)
    pending.outcome.add_done_callback(queue.unfinished.discard)
    return pending.run(job, queue.executor)
