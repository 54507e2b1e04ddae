"""Mappers and composers on a real `DeviceMesh`."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from .._tensor import BlockTensor
from .._transport.placements import check_agreement, coordinate, from_shard
from ._mappers import Composer, Mapper, ShardMapper, checked_dims


def distribute(tensor: Tensor, device_mesh: DeviceMesh, mapper: Mapper) -> DTensor:
    """A DTensor in which each rank keeps a copy of its own shard of `tensor`.

    Every rank passes the whole tensor, and no values travel. torch's `distribute_tensor` sends them from one rank.
    """
    op = "distribute"
    place, mesh_shape = coordinate(op, device_mesh), tuple(device_mesh.shape)
    if not isinstance(mapper, Mapper) or isinstance(tensor, DTensor):
        raise TypeError(
            f"{op}: got a {type(tensor).__name__} and a {type(mapper).__name__}; pass a plain tensor and a Mapper"
        )
    kind = tensor.format.name if isinstance(tensor, BlockTensor) else "dense"
    cuts = tuple(mapper.dims_for(mesh_shape))
    check_agreement(op, f"{kind} {tensor.dtype} of shape {tuple(tensor.shape)} cut along {cuts}", device_mesh)
    dims = checked_dims(mapper, tensor, mesh_shape)

    # DTensor cuts mesh dim by mesh dim, which for uneven sizes differs from ShardMapper's one cut over all ranks.
    shards = Mapper.map(mapper, tensor.detach(), mesh_shape)
    if type(mapper).map not in (Mapper.map, ShardMapper.map):
        expected, shards = [shard.shape for shard in shards], mapper.map(tensor.detach(), mesh_shape)
        if [shard.shape for shard in shards] != expected:
            raise ValueError(
                f"{op}: {type(mapper).__name__} gives other shapes than {expected}; a DTensor needs torch.chunk's"
            )
    local = shards[int(np.ravel_multi_index(place, mesh_shape))]
    local = local.to(device_mesh.device_type, copy=True, memory_format=torch.contiguous_format)
    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    result = from_shard(local, device_mesh, placements, tensor.shape)
    result.requires_grad_(tensor.requires_grad)
    return result


def aggregate(tensor: DTensor, composer: Composer | None = None) -> Tensor:
    """The whole tensor, on every rank. With a composer, what that makes of all ranks' shards."""
    if not isinstance(tensor, DTensor) or not (composer is None or isinstance(composer, Composer)):
        raise TypeError(
            f"aggregate: got a {type(tensor).__name__} and {composer!r}; pass a DTensor, and a Composer or None"
        )
    if composer is None:
        return tensor.full_tensor()
    mesh, shards = tensor.device_mesh, [tensor.to_local().detach().to("cpu", copy=True)]
    for mesh_dim in reversed(range(mesh.ndim)):
        theirs: list[Any] = [None] * mesh.size(mesh_dim)
        dist.all_gather_object(theirs, shards, mesh.get_group(mesh_dim))
        shards = [shard for group in theirs for shard in group]
    return composer.compose(shards, tuple(mesh.shape)).to(tensor.device)
