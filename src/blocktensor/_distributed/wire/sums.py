"""Reduce-scatter and all-reduce over a quantized wire.

A ring would round a partial sum again at every rank. Here rank `i` gets chunk `i` of every other rank in one
all-to-all, and adds them in float32, so each term is rounded once. An all-reduce then rounds the sum, and gathers it.

The chunks travel in pieces, and each step is a generator over them. A step runs a few pieces ahead of the next, so the
link is busy while the processor encodes and adds.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..._formats import Format
from ..link import Exchange, exchange
from .codec import codec_for, granule

T = TypeVar("T")

# The elements of a piece, over all ranks. On a CPU they stay in the cache from one pass to the next. An accelerator
# needs larger pieces to repay its launches.
PIECE = 1 << 19
_ACCELERATOR_FACTOR = 64
_MOST_PARTS = 8  # with more ranks than this a piece grows, so that its messages do not shrink further
_LEAD = 3


def _ahead(items: Iterable[T]) -> Iterator[T]:
    started: deque[T] = deque()
    for item in items:
        started.append(item)
        if len(started) > _LEAD:
            yield started.popleft()
    yield from started


def _rounded_up(count: int, parts: int, fmt: Format) -> int:
    """The length of one of so many parts, in whole blocks."""
    return -(-count // (parts * granule(fmt))) * granule(fmt)


def _pieces(chunks: Sequence[Tensor], fmt: Format) -> Iterator[list[Tensor]]:
    total = PIECE if chunks[0].is_cpu else PIECE * _ACCELERATOR_FACTOR
    step = _rounded_up(total, min(len(chunks), _MOST_PARTS), fmt)
    for start in range(0, max(map(len, chunks)), step):
        yield [chunk[start : start + step] for chunk in chunks]


def _sums(
    chunks: Sequence[Tensor], fmt: Format, group: dist.ProcessGroup, factor: float
) -> Iterator[tuple[list[Tensor], Tensor]]:
    """Each piece of all the chunks, with the float32 sum of this rank's part of it. Its own term is not rounded."""
    rank = group.rank()

    def scatter(piece: list[Tensor]) -> tuple[list[Tensor], Exchange]:
        parts = [part[:0] if peer == rank else part for peer, part in enumerate(piece)]
        messages = [codec_for(fmt, len(part)).encode(part) for part in parts]
        return piece, exchange(messages, [codec_for(fmt, len(piece[rank])).nbytes] * len(piece), group)

    for piece, arriving in _ahead(map(scatter, _pieces(chunks, fmt))):
        total = piece[rank].to(torch.float32, copy=True)
        codec, term = codec_for(fmt, len(total)), torch.empty_like(total)
        for peer, message in enumerate(arriving.wait()):
            if peer != rank:
                total += codec.decode(message, term)
        yield piece, total if factor == 1 else total.mul_(factor)


def reduce_scatter(out: Tensor, terms: Tensor, fmt: Format, group: dist.ProcessGroup, factor: float = 1) -> None:
    """Fill the contiguous `out` with `factor` times this rank's equal share of the sum of `terms`."""
    flat, start = out.view(-1), 0
    for _, total in _sums(terms.contiguous().view(group.size(), len(flat)).unbind(), fmt, group, factor):
        flat[start : start + len(total)] = total
        start += len(total)


def all_reduce(tensor: Tensor, fmt: Format, group: dist.ProcessGroup, factor: float = 1) -> None:
    """Replace `tensor` by `factor` times the sum. A chunk's owner decodes its own message, so all get the same bits."""
    count = group.size()
    if count == 1:
        tensor.mul_(factor)
        return
    values = tensor.contiguous()
    flat, length = values.view(-1), _rounded_up(values.numel(), count, fmt)
    chunks = [flat[rank * length : (rank + 1) * length] for rank in range(count)]

    def gather(piece: list[Tensor], total: Tensor) -> tuple[list[Tensor], Exchange]:
        sizes = [codec_for(fmt, len(part)).nbytes for part in piece]
        return piece, exchange([codec_for(fmt, len(total)).encode(total)] * count, sizes, group)

    for piece, arriving in _ahead(gather(*each) for each in _sums(chunks, fmt, group, factor)):
        for part, message in zip(piece, arriving.wait(), strict=True):
            codec_for(fmt, len(part)).decode(message, part)
    if values is not tensor:
        tensor.copy_(values)
