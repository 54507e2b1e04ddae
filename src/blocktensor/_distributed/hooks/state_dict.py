"""Loading a state dict that only rank 0 holds, as `set_model_state_dict` does with `broadcast_from_rank0`.

torch tells the other ranks only each tensor's shape and dtype, so they would wait for dense values. We take the
quantized tensors out, let torch broadcast their headers along with the other entries, and then send their bytes. For a
state dict without quantized tensors, the messages are exactly torch's own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ... import _torch
from ..._ops.outputs import mark_written
from ..._tensor import BlockTensor
from ..agreement import agreed
from . import messages
from .messages import Header
from .receiving import receive, with_padding

_OP = "set_model_state_dict"
_HEADERS = ".blocktensor"  # a key that no module's state dict has, since no child's name is empty


def _broadcast(
    stock: Callable[..., None],
    full: dict[str, Any],
    local: dict[str, Any],
    device: torch.device,
    pg: dist.ProcessGroup | None = None,
    strict: bool = False,
    cpu_offload: bool = False,
) -> None:
    """Replace the entries of `local` with the values to load, from rank 0's `full`."""
    entries = full.items() if dist.get_rank() == 0 else ()
    sources = {name: value for name, value in entries if isinstance(value, BlockTensor) and value.ndim}
    if sources:
        full = {name: value for name, value in full.items() if name not in sources}
        full[_HEADERS] = {name: Header.of(value) for name, value in sources.items()}
    targets = dict(local)
    local[_HEADERS] = None  # torch fills in only the keys that a rank has
    try:
        stock(full, local, device, pg, strict, cpu_offload)
    finally:
        headers = local.pop(_HEADERS, None)
    if not headers:
        return

    group = pg or dist.group.WORLD
    assert group is not None
    with agreed(_OP, [group]):
        for name, header in headers.items():
            _check(name, header, sources.get(name), targets.get(name))
    # A write can be refused on one rank alone, which must still receive the tensors that follow.
    failure = None
    for name, header in headers.items():
        whole = _send(header, sources.get(name), group, _torch.message_device(group, device))
        if name in targets and failure is None:
            try:
                value = _loaded(targets[name], whole.to(device))
                local[name] = value.cpu() if cpu_offload else value
            except Exception as error:
                failure = error
    with agreed(_OP, [group]):
        if failure is not None:
            raise failure


def _check(name: str, header: Header, source: BlockTensor | None, target: Any) -> None:
    if source is not None and source.is_meta:
        raise ValueError(f"{_OP}: {name} is on the meta device in rank 0's state dict; pass one that has values")
    if isinstance(target, Tensor) and target.shape != header.shape:
        raise ValueError(
            f"{_OP}: {name} has shape {header.shape} in rank 0's state dict, but {tuple(target.shape)} in the model; "
            "load a state dict of this model"
        )


def _send(header: Header, source: BlockTensor | None, group: dist.ProcessGroup, device: torch.device) -> BlockTensor:
    size = messages.payload_size([header])
    payload = messages.new_payload(size, device) if source is None else messages.payload_of(source, size).to(device)
    dist.broadcast(payload, src=0, group=group)
    return header.read(payload)


@torch.no_grad()
def _loaded(target: Any, whole: Tensor) -> Tensor:
    """What `load_state_dict` is to get for `target`. A shard is written at once, so that none is held twice."""
    from torch.distributed.tensor import DTensor, distribute_tensor

    if not isinstance(target, DTensor):
        return whole
    shards = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
    if target.is_meta:
        return shards
    shard, values = target.to_local(), cast(BlockTensor, shards.to_local())
    if isinstance(shard, BlockTensor) and shard.format == values.format:
        receive(_OP, with_padding(shard), cast(BlockTensor, values.to(shard.device)))
        mark_written(shard)
    else:
        shard.copy_(values)
    return target


def wrap_broadcast() -> None:
    _torch.wrap_state_dict_broadcast(lambda stock: partial(_broadcast, stock))
