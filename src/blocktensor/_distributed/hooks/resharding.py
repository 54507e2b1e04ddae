"""The steps of a DTensor's redistribution that quantized shards take in a way of their own.

From one sharded dim to another, stock DTensor gathers the whole tensor on a CPU. Quantized shards use an all-to-all.

A compiled graph has to know the layout of a result before anything arrives. Shards that were cut from one tensor tell
it: each rank works out the whole layout from its own, and from that the layouts of the others. The ranks compare the
whole layout when a graph first runs, and from then on send no headers.
"""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from ... import _torch
from ..._grid import Grid
from ..._grid.axis import chunk_span
from ..._ops.declare import Result
from ..._ops.table import Table
from ..._packed import Layout, Packed
from ..._tensor import BlockTensor
from ..._tensor.core import is_traced
from ..agreement import Facts, grid_facts
from . import dtensor_calls, messages
from .messages import Header

TABLE = Table()
_OP = "redistribute"
_WAY_OUT = "redistribute it outside the compiled function"

_compared: "WeakKeyDictionary[dist.ProcessGroup, set[object]]" = WeakKeyDictionary()


def _whole_layout(shard: Layout, dim: int, length: int, group: dist.ProcessGroup) -> Layout:
    start, _ = chunk_span(length, group.size(), group.rank())

    def widen(grid: Grid) -> Grid:
        axis = grid[dim]
        return (*grid[:dim], axis._replace(size=length, phase=(axis.phase - start) % axis.block), *grid[dim + 1 :])

    return shard.regrid(widen)._replace(start=0)


def _meta(shard: BlockTensor, dim: int, length: int, new_dim: int | None, name: str) -> Result:
    """The shard is cut from `length` along `dim`. The result is cut along `new_dim`, or whole."""
    group = _torch.process_group(name)
    layout = whole = _whole_layout(shard._layout, dim, length, group)
    if new_dim is not None:
        box = messages.chunk_box(whole, new_dim, whole.shape[new_dim], group.size(), group.rank())
        layout = whole.cut(box)._replace(start=0)
    return Result(layout.shape, shard.dtype, layout, args=(shard, whole, dim, new_dim, group))


def _kernel(
    shard: BlockTensor, whole: Layout, dim: int, new_dim: int | None, group: dist.ProcessGroup, out: Packed
) -> None:
    count, rank = group.size(), group.rank()
    boxes = [messages.chunk_box(whole, dim, whole.shape[dim], count, peer) for peer in range(count)]
    layouts = [whole.cut(box) for box in boxes]
    headers = [Header(layout, layout.shape, shard.dtype, may_refuse=False) for layout in layouts]

    def describe() -> Facts:
        if shard.shape != layouts[rank].shape:
            raise ValueError(f"{_OP}: the shard has shape {tuple(shard.shape)}; give it {layouts[rank].shape}")
        facts: Facts = {"the format": whole.format, "the dtype": shard.dtype, "the dims": (dim, new_dim)}
        facts |= grid_facts(whole, "in a compiled graph, the whole tensor's")
        return facts | {"the whole layout": whole}

    key, known = (whole, shard.shape, shard.dtype, dim, new_dim), _compared.setdefault(group, set())
    if key not in known:
        messages.exchange_headers(_OP, shard, group, describe)
        known.add(key)
    if new_dim is None:
        payload = messages.new_payload(messages.payload_size(headers), shard.device).zero_()
        headers[rank].view(payload).copy_(shard._packed)
        rows = messages.all_gather_bytes(payload, group)
        pieces = [header.view(row) for header, row in zip(headers, rows, strict=True)]
    else:
        pieces = [piece._packed for piece in messages.all_to_all(shard._packed, headers, new_dim, group)]
    _join_into(out, pieces, dim, [box[dim] for box in boxes])


def _join_into(out: Packed, pieces: Sequence[Packed], dim: int, spans: Sequence[tuple[int, int]]) -> None:
    pairs = [
        (out.narrow(dim, *span), piece)
        for span, piece in zip(spans, pieces, strict=True)
        if 0 not in piece.layout.shape
    ]
    for target, piece in pairs:
        target.copy_(piece)
    for target, piece in pairs[:-1]:
        for name, part in piece.parts.items():
            axis = piece.layout.grid_of(name)[dim]
            if (axis.phase + axis.size) % axis.block and not _same_bits(part, target.parts[name]):
                raise ValueError(f"{_OP}: two shards have different scales for a block that they share; {_WAY_OUT}")


def _same_bits(first: Tensor, second: Tensor) -> bool:
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[first.element_size()]
    return torch.equal(first.view(bits), second.view(bits))


RESHARD = TABLE.op("reshard", _meta, _kernel)


def _to_whole(stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
    if kwargs or not (isinstance(args[1], BlockTensor) and is_traced(args[1])):
        return stock(*args, **kwargs)
    placement, shard, mesh, mesh_dim, shape = args
    return RESHARD(shard, placement.dim, int(shape[placement.dim]), None, mesh.get_group(mesh_dim).group_name)


def _to_other_dim(stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
    if kwargs or not isinstance(args[1], BlockTensor) or args[2].get_coordinate() is None:
        return stock(*args, **kwargs)
    placement, shard, mesh, mesh_dim, shape, new_dim = args
    group, dim = mesh.get_group(mesh_dim), placement.dim
    if is_traced(shard):
        return RESHARD(shard, dim, int(shape[dim]), new_dim, group.group_name)
    describe = dtensor_calls.describer(shard, with_shape=False, gather_dim=dim, shard_dim=new_dim)
    return messages.resharded(_OP, shard, dim, new_dim, group, describe)


def wrap_steps() -> None:
    _torch.wrap_redistribution_steps(_to_whole, _to_other_dim)
