"""Mappers and composers on a real `DeviceMesh`."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from .._tensor import BlockTensor
from .agreement import agreed, format_facts, grid_facts, tensor_facts
from .mappers import Composer, Mapper, ShardMapper, checked_dims
from .placements import coordinate, from_shard, placed_facts
from .redistribution import full_tensor


def distribute(tensor: Tensor, device_mesh: DeviceMesh, mapper: Mapper) -> DTensor:
    """Make a DTensor in which each rank keeps a copy of its own shard of `tensor`, as `mapper` assigns them.

    Every rank passes the whole tensor, so no values are sent. To send them from one rank, use `distribute_tensor`.
    """
    op = "distribute"
    place, mesh_shape = coordinate(op, device_mesh), tuple(device_mesh.shape)
    with agreed(op, device_mesh.get_all_groups()) as facts:
        if not (isinstance(mapper, Mapper) and isinstance(tensor, Tensor)) or isinstance(tensor, DTensor):
            raise TypeError(
                f"{op}: got a {type(tensor).__name__} and a {type(mapper).__name__}; pass a plain tensor and a Mapper"
            )
        dims = checked_dims(mapper, tensor, mesh_shape)
        facts |= tensor_facts(tensor) | (grid_facts(tensor._layout) if isinstance(tensor, BlockTensor) else {})
        facts["the list of dims to cut"] = dims
        local = _shards(op, tensor.detach(), mapper, mesh_shape)[int(np.ravel_multi_index(place, mesh_shape))]
        local = local.to(device_mesh.device_type, copy=True, memory_format=torch.contiguous_format)
    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    result = from_shard(local, device_mesh, placements, tensor.shape)
    result.requires_grad_(tensor.requires_grad)
    return result


def _shards(op: str, tensor: Tensor, mapper: Mapper, mesh_shape: tuple[int, ...]) -> list[Tensor]:
    # DTensor cuts mesh dim by mesh dim, which for uneven sizes differs from ShardMapper's one cut over all ranks.
    shards = Mapper.map(mapper, tensor, mesh_shape)
    if type(mapper).map not in (Mapper.map, ShardMapper.map):
        expected, shards = [shard.shape for shard in shards], mapper.map(tensor, mesh_shape)
        if [shard.shape for shard in shards] != expected:
            raise ValueError(
                f"{op}: {type(mapper).__name__} gives other shapes than {expected}; a DTensor needs torch.chunk's"
            )
    return shards


def aggregate(tensor: DTensor, composer: Composer | None = None) -> Tensor:
    """Gather a DTensor, and return the whole tensor on every rank. Quantized shards stay quantized.

    With a `composer`, the result is what it makes of all the ranks' shards, whatever the placements say.
    """
    op = "aggregate"
    if not isinstance(tensor, DTensor):
        raise TypeError(f"{op}: got a {type(tensor).__name__}; pass a DTensor, and a Composer or None")
    mesh = tensor.device_mesh
    with agreed(op, [] if mesh.get_coordinate() is None else mesh.get_all_groups()) as facts:
        if not (composer is None or isinstance(composer, Composer)):
            raise TypeError(f"{op}: the composer is {composer!r}; pass a DTensor, and a Composer or None")
        facts["the composer"] = composer and type(composer).__name__
        if composer is None:
            facts |= placed_facts(op, tensor)
        else:
            shards = [tensor.to_local().detach().to("cpu", copy=True)]
            facts |= format_facts(shards[0]) | {"the dtype": tensor.dtype}
            facts["the list of placements"] = list(tensor.placements)
            if type(composer).compose is Composer.compose:
                facts["the list of dims to join"] = checked_dims(composer, shards[0], tuple(mesh.shape))
    if composer is None:
        return full_tensor(tensor)
    for mesh_dim in reversed(range(mesh.ndim)):
        theirs: list[Any] = [None] * mesh.size(mesh_dim)
        dist.all_gather_object(theirs, shards, mesh.get_group(mesh_dim))
        shards = [shard for group in theirs for shard in group]
    # A composer may accept shards of any shapes, so the ranks check that their results agree, not their shards.
    with agreed(op, mesh.get_all_groups()) as facts:
        whole = composer.compose(shards, tuple(mesh.shape)).to(tensor.device)
        facts |= tensor_facts(whole, "the result's")
    return whole
