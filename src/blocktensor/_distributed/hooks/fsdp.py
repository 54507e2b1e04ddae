"""FSDP2's two hooks, with which it gathers the packed bytes of frozen weights.

Only a weight's first all-gather exchanges headers. If a shard's layout changes after that, its rank marks the payload,
and all ranks gather that weight again, with headers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from ..._tensor import BlockTensor
from ..agreement import Facts, format_facts
from . import frames, messages
from .messages import Header

_OP = "fully_shard"
_MARK_BYTES = 4  # which keeps the rows aligned

_headers: WeakKeyDictionary[object, list[Header]] = WeakKeyDictionary()


class _Gather(NamedTuple):
    headers: list[Header]
    group: dist.ProcessGroup
    facts: Facts


def _before_all_gather(shard: BlockTensor, mesh: Any) -> tuple[tuple[Tensor], _Gather]:
    (parameter, shape), group = frames.fsdp_parameter(), mesh.get_group()
    facts = format_facts(shard) | {"the dtype": shard.dtype, "the shape": shape}
    headers = _headers.get(parameter) if parameter is not None else None
    if headers is None:
        headers = messages.exchange_headers(_OP, shard, group, lambda: facts)
        if parameter is not None:
            _headers[parameter] = headers
    size, is_current = messages.payload_size(headers) + _MARK_BYTES, Header.of(shard) == headers[group.rank()]
    payload = messages.payload_of(shard, size) if is_current else messages.new_payload(size, shard.device).fill_(1)
    return (payload,), _Gather(headers, group, facts)


def _after_all_gather(
    shard: BlockTensor, outputs: Sequence[Tensor], gather: _Gather, dtype: torch.dtype, *, out: Any = None
) -> tuple[BlockTensor, list[Tensor]] | None:
    rows = outputs[0].view(len(gather.headers), -1)
    if rows[:, -1].any():
        moved: Any = shard.to(rows.device)
        pieces = messages.all_gather_tensors(_OP, moved, gather.group, lambda: gather.facts)
    else:
        pieces = [header.read(row) for header, row in zip(gather.headers, rows, strict=True)]
    whole: Any = torch.cat([*pieces])
    if out is None:
        # FSDP frees the storage of these tensors after use, and allocates it again before the next call.
        whole = whole.to(dtype)
        return whole, whole._packed.tensors()
    target = out.to_local() if hasattr(out, "to_local") else out
    if target._holder.packed.layout != whole._layout:
        raise ValueError(
            "fully_shard: the grid of a quantized weight has changed since it was first gathered; keep it frozen"
        )
    with torch.no_grad(), target._holder.lock:
        target._holder.packed.copy_(whole._packed)
    return None


def add_methods() -> None:
    BlockTensor.fsdp_pre_all_gather = _before_all_gather  # type: ignore[attr-defined]
    BlockTensor.fsdp_post_all_gather = _after_all_gather  # type: ignore[attr-defined]
