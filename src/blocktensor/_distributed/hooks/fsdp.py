"""FSDP2's two hooks, with which it gathers the packed bytes of frozen weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._tensor import BlockTensor
from ..agreement import format_facts
from . import frames, messages
from .messages import Header


def _before_all_gather(shard: BlockTensor, mesh: Any) -> tuple[tuple[Tensor], list[Header]]:
    facts = format_facts(shard) | {"the dtype": shard.dtype, "the shape": frames.fsdp_parameter_shape()}
    headers = messages.exchange_headers("fully_shard", shard, mesh.get_group(), lambda: facts)
    return (messages.payload_of(shard, messages.payload_size(headers)),), headers


def _after_all_gather(
    shard: BlockTensor, outputs: Sequence[Tensor], headers: Sequence[Header], dtype: torch.dtype, *, out: Any = None
) -> tuple[BlockTensor, list[Tensor]] | None:
    rows = outputs[0].view(len(headers), -1)
    whole: Any = torch.cat([header.read(row) for header, row in zip(headers, rows, strict=True)])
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
