"""Changing the placements of a DTensor, for the package's own calls.

Stock DTensor pads uneven shards to one size before it sends them, and `hooks` can recognize that padding only by
inspecting torch's frames. Here quantized shards travel as they are, since their headers tell their sizes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from .._tensor import BlockTensor
from .agreement import format_facts
from .hooks.messages import all_gather_tensors, resharded
from .placements import cut_dims, from_shard


def redistribute(tensor: DTensor, placements: Sequence[Placement]) -> DTensor:
    """Like `tensor.redistribute`. The ranks must already have agreed on the tensor's shape, format and placements."""
    if _has_quantized_shards(tensor) and (mesh_dims := _mesh_dims_to_gather(tensor.placements, placements)):
        tensor = _Gather.apply(tensor, mesh_dims, cut_dims(placements))
    return tensor.redistribute(placements=placements)


def full_tensor(tensor: DTensor, gradients: Sequence[Placement] | None = None) -> Tensor:
    """Like `tensor.full_tensor`, after the same agreement."""
    if _has_quantized_shards(tensor):
        tensor = redistribute(tensor, [Replicate()] * tensor.device_mesh.ndim)
    return tensor.full_tensor(grad_placements=gradients)


def _has_quantized_shards(tensor: DTensor) -> bool:
    """Whether there are codes to send. Sums, strided shards and compiled graphs are left to torch."""
    if torch.compiler.is_compiling() or tensor.device_mesh.get_coordinate() is None or not tensor.numel():
        return False
    with torch.no_grad():
        is_quantized = isinstance(tensor.to_local(), BlockTensor)
    return is_quantized and all(type(placement) in (Shard, Replicate) for placement in tensor.placements)


def _mesh_dims_to_gather(source: Sequence[Placement], target: Sequence[Placement]) -> list[int]:
    """After these are gathered, each rank can cut its new shard from what it has.

    Mesh dims cut a tensor one after another. So if the cuts along a dim change, all later cuts along it are undone too.
    """
    gathered: list[int] = []
    changed: set[int | None] = set()
    for mesh_dim, (old, new) in enumerate(zip(cut_dims(source), cut_dims(target), strict=True)):
        if old != new or old in changed:
            changed |= {old, new} - {None}
            if old is not None:
                gathered.append(mesh_dim)
    return gathered


class _Gather(torch.autograd.Function):
    """Undoes the cuts of some mesh dims.

    If one of them is to cut a dim that no other cuts, before or after, an all-to-all makes that cut in the same step.
    """

    @staticmethod
    def forward(ctx: Any, tensor: DTensor, mesh_dims: Sequence[int], new_dims: Sequence[int | None]) -> DTensor:
        ctx.placements = tensor.placements
        mesh, placements, dims = tensor.device_mesh, list(tensor.placements), cut_dims(tensor.placements)
        shard: Any = tensor.to_local()
        facts = format_facts(shard) | {"the dtype": shard.dtype, "the whole shape": tuple(tensor.shape)}
        for mesh_dim in reversed(mesh_dims):
            group, dim, new_dim = mesh.get_group(mesh_dim), dims[mesh_dim] or 0, new_dims[mesh_dim]
            if new_dim is not None and new_dim not in dims and new_dims.count(new_dim) == 1:
                shard = resharded("redistribute", shard, dim, new_dim, group, lambda: facts)
                placements[mesh_dim] = Shard(new_dim)
                continue
            pieces: list[Tensor] = [*all_gather_tensors("redistribute", shard, group, lambda: facts)]
            shard = torch.cat([piece for piece in pieces if piece.numel()] or pieces, dim)
            placements[mesh_dim] = Replicate()
        return from_shard(shard, mesh, placements, tensor.shape)

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[DTensor, None, None]:
        return gradient.redistribute(placements=ctx.placements), None, None
