"""A tensor as a header of fixed size and a payload of bytes.

Headers go first, to every rank. gloo aborts the process if message sizes differ, and ranks have different grids, so
they must agree on the payload's size. Each header travels with a digest of the call, as `agreement.py` describes.
"""

import json
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ... import _torch
from ..._formats import dtype_name, dtype_named
from ..._grid import Box, counts
from ..._grid.axis import chunk_span
from ..._packed import Layout, Packed
from ..._packed.memory import prefer_huge_pages
from ..._tensor import BlockTensor
from ..._tensor.core import is_traced, wrap
from ..agreement import FAILED, Facts, digest, disagreement, report_failure

HEADER_BYTES = 392
_DIGEST_BYTES = 8
_ALIGNMENT = 4  # of each part in a payload

# A table does not fit in a header, so a digest stands for it. Ranks decode a header only once they have agreed on the
# format, and by then each has encoded one of its own.
_tables: dict[str, str] = {}


class Header(NamedTuple):
    layout: Layout  # of the data, without the padding that torch.distributed has added
    shape: tuple[int, ...]
    dtype: torch.dtype
    may_refuse: bool  # whether receiving into the tensor can fail, because it cannot simply take the sender's grid

    @classmethod
    def of(cls, tensor: BlockTensor) -> "Header":
        may_refuse = not is_whole(tensor) or (tensor.is_cpu and tensor.is_shared())
        return cls(unpadded(tensor)._layout, tuple(tensor.shape), tensor.dtype, may_refuse)

    def sections(self) -> list[tuple[str, tuple[int, ...], torch.dtype]]:
        layout = self.layout
        parts = [(name, counts(layout.grid_of(name)), dtype) for name, dtype in layout.part_dtypes.items()]
        return [("codes", layout.codes_shape, torch.uint8), *parts]

    @property
    def nbytes(self) -> int:
        return sum(_aligned(math.prod(shape) * dtype.itemsize) for _, shape, dtype in self.sections())

    def view(self, payload: Tensor) -> Packed:
        """The data in a payload's own memory."""
        order, tensors, start = self.layout.packed_last(), {}, 0
        for name, shape, dtype in self.sections():
            size = math.prod(shape) * dtype.itemsize
            flat = payload[start : start + size].view(dtype) if size else payload.new_empty(0, dtype=dtype)
            tensors[name] = flat.view([shape[dim] for dim in order]).movedim(-1, self.layout.dim)
            start += _aligned(size)
        return Packed(self.layout, tensors.pop("codes"), tensors)

    def read(self, payload: Tensor) -> BlockTensor:
        return wrap(self.view(payload), self.dtype, scalar=not self.shape)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def is_whole(tensor: BlockTensor) -> bool:
    """Whether the tensor is all of its holder, in the holder's order."""
    return tensor.is_contiguous() and tensor._geometry.size == tensor._holder.packed.layout.shape


def unpadded(tensor: BlockTensor) -> Any:
    """`tensor` without the padding that torch.distributed has added for a collective."""
    shape = tensor._holder.unpadded
    return tensor[tuple(map(slice, shape))] if shape is not None and is_whole(tensor) else tensor


def payload_size(headers: Sequence[Header]) -> int:
    return max(_ALIGNMENT, *(header.nbytes for header in headers))


def new_payload(size: int, device: torch.device) -> Tensor:
    return prefer_huge_pages(torch.empty(size, dtype=torch.uint8, device=device))


def payload_of(tensor: BlockTensor, size: int) -> Tensor:
    header, payload = Header.of(tensor), new_payload(size, tensor.device).zero_()
    header.view(payload).copy_(unpadded(tensor)._packed)
    return payload


def encode(op: str, header: Header) -> bytes:
    (name, element, *rest), *layout = header.layout.record()
    if header.layout.format._element.kind == "table":
        element = f"#{digest('table', {'values': element}):x}"
        _tables[element] = header.layout.format.element
    fields = [((name, element, *rest), *layout), header.shape, dtype_name(header.dtype), int(header.may_refuse)]
    data = json.dumps(fields, separators=(",", ":")).encode()
    if len(data) > HEADER_BYTES:
        raise ValueError(
            f"{op}: the tensor's grid takes over {HEADER_BYTES} bytes to describe; flatten some of its dims"
        )
    return data.ljust(HEADER_BYTES)


def decode(data: bytes) -> Header:
    record, shape, dtype, may_refuse = json.loads(data)
    record[0][1] = _tables.get(record[0][1], record[0][1])
    return Header(Layout.from_record(record), tuple(shape), dtype_named(dtype), bool(may_refuse))


def _as_tensor(data: bytes, group: dist.ProcessGroup) -> Tensor:
    return torch.asarray(bytearray(data), dtype=torch.uint8, device="cpu").to(_torch.message_device(group))


def _as_bytes(rows: Tensor) -> list[bytes]:
    return [row.tobytes() for row in rows.cpu().numpy()]


def all_gather_bytes(data: Tensor, group: dist.ProcessGroup) -> Tensor:
    """A row per rank."""
    rows = new_payload(group.size() * data.numel(), data.device).view(group.size(), -1)
    dist.all_gather(list(rows), data.view(-1), group)
    return rows


def broadcast_headers(op: str, headers: Sequence[Header] | None, root: int, group: dist.ProcessGroup) -> list[Header]:
    """The root's list, which has a header per rank. The other ranks pass None."""
    data = bytes(group.size() * HEADER_BYTES) if headers is None else b"".join(encode(op, each) for each in headers)
    rows = _as_tensor(data, group).view(group.size(), -1)
    dist.broadcast(rows, group=group, group_src=root)
    return [decode(row) for row in _as_bytes(rows)]


class _Exchanges(threading.local):
    begun = 0


_exchanges = _Exchanges()


def exchange_headers(
    op: str, tensor: BlockTensor, group: dist.ProcessGroup, describe: Callable[[], Facts]
) -> list[Header]:
    """Every rank's header. All ranks raise if `describe` raises on one of them, or gives them different facts."""
    _exchanges.begun += 1
    if is_traced(tensor):
        raise ValueError(
            f"{op}: a compiled graph cannot send a quantized tensor whose grid is known only on arrival; "
            "call it outside the compiled function"
        )
    with failing_together(group):
        facts = describe()
        if tensor.is_meta:
            raise ValueError(f"{op}: the tensor is on the meta device; pass one that has values")
        header = encode(op, Header.of(tensor))
    rows = _exchange(digest(op, facts), header, group)
    if len({row[:_DIGEST_BYTES] for row in rows}) > 1:
        raise disagreement(op, facts, [group])
    return [decode(row[_DIGEST_BYTES:]) for row in rows]


def all_gather_tensors(
    op: str, tensor: BlockTensor, group: dist.ProcessGroup, describe: Callable[[], Facts]
) -> list[BlockTensor]:
    """Every rank's tensor, each with its own shape and grid. `describe` is as for `exchange_headers`."""
    headers = exchange_headers(op, tensor, group, describe)
    rows = all_gather_bytes(payload_of(tensor, payload_size(headers)), group)
    return [header.read(row) for header, row in zip(headers, rows, strict=True)]


def chunk_box(layout: Layout, dim: int, length: int, parts: int, index: int) -> Box:
    """A chunk of `length` along one dim, less the padding that `layout` leaves out."""
    start, size = chunk_span(length, parts, index)
    start, end = (min(edge, layout.shape[dim]) for edge in (start, start + size))
    return [(start, end - start) if d == dim else (0, n) for d, n in enumerate(layout.shape)]


def all_to_all(data: Packed, headers: Sequence[Header], dim: int, group: dist.ProcessGroup) -> list[BlockTensor]:
    """This rank's chunk along `dim` of every rank's data. A chunk's layout follows from its owner's header."""

    def box(header: Header, rank: int) -> Box:
        return chunk_box(header.layout, dim, header.shape[dim], group.size(), rank)

    def chunk(header: Header, rank: int) -> Header:
        return header._replace(layout=header.layout.cut(box(header, rank)))

    own = headers[group.rank()]
    leaving, arriving = [chunk(own, rank) for rank in range(group.size())], [chunk(h, group.rank()) for h in headers]
    sent_sizes, sizes = ([header.nbytes for header in side] for side in (leaving, arriving))
    sent, received = new_payload(sum(sent_sizes), data.device).zero_(), new_payload(sum(sizes), data.device)
    for rank, (header, payload) in enumerate(zip(leaving, sent.split(sent_sizes), strict=True)):
        header.view(payload).copy_(data.cut(box(own, rank)))
    dist.all_to_all_single(received, sent, sizes, sent_sizes, group)
    return [header.read(payload) for header, payload in zip(arriving, received.split(sizes), strict=True)]


def resharded(
    op: str, shard: BlockTensor, dim: int, new_dim: int, group: dist.ProcessGroup, describe: Callable[[], Facts]
) -> Tensor:
    """This rank's shard along `new_dim`, of a tensor that is cut along `dim`. `describe` is as for the headers."""
    pieces = all_to_all(unpadded(shard)._packed, exchange_headers(op, shard, group, describe), new_dim, group)
    return torch.cat([piece for piece in pieces if piece.numel()] or [*pieces], dim)


@contextmanager
def failing_together(group: dist.ProcessGroup) -> Iterator[None]:
    """If the body raises before it reaches `exchange_headers`, tell the ranks that wait there."""
    begun = _exchanges.begun
    try:
        yield
    except Exception as error:
        if _exchanges.begun == begun:
            _exchange(FAILED, bytes(HEADER_BYTES), group)
            report_failure(error, [group])
        raise


def _exchange(call: int, header: bytes, group: dist.ProcessGroup) -> list[bytes]:
    return _as_bytes(all_gather_bytes(_as_tensor(call.to_bytes(_DIGEST_BYTES, "little") + header, group), group))
