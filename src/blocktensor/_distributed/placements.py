"""The position of a rank's shard, what the ranks must agree on about it, and small reductions over a mesh."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._grid.axis import chunk_span
from .._grid.strided import row_major_strides
from .._tensor.core import stride_order
from .agreement import Facts, format_facts, tensor_facts


def cut_dims(placements: Sequence[Placement]) -> list[int | None]:
    return [placement.dim if type(placement) is Shard else None for placement in placements]


def shard_box(
    shape: Sequence[int], dims: Sequence[int | None], mesh_shape: Sequence[int], place: Sequence[int]
) -> list[tuple[int, int]]:
    """The start and size per dim of the shard at `place`. A dim that several mesh dims cut is cut by each in turn."""
    box = [(0, size) for size in shape]
    for dim, parts, index in zip(dims, mesh_shape, place, strict=True):
        if dim is not None:
            start, size = chunk_span(box[dim][1], parts, index)
            box[dim] = (box[dim][0] + start, size)
    return box


def coordinate(op: str, mesh: DeviceMesh) -> Sequence[int]:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"{op}: the mesh is a {type(mesh).__name__}; pass a DeviceMesh, as init_device_mesh makes")
    place = mesh.get_coordinate()
    if place is None:
        raise ValueError(f"{op}: rank {dist.get_rank()} is not in {mesh}; call it on the mesh's ranks only")
    return place


def local_box(
    op: str, shape: Sequence[int], mesh: DeviceMesh, placements: Sequence[Placement]
) -> list[tuple[int, int]]:
    return shard_box(shape, cut_dims(placements), mesh.shape, coordinate(op, mesh))


def from_shard(local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]) -> DTensor:
    """A DTensor whose shards may be uneven. Its strides are in the order of the shard's."""
    order = stride_order(local)
    strides = row_major_strides([shape[dim] for dim in order])
    stride = tuple(strides[order.index(dim)] for dim in range(len(shape)))
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)


def all_reduce(values: Tensor, mesh: DeviceMesh, mesh_dims: Iterable[int], op: dist.ReduceOp.RedOpType) -> Tensor:
    """A reduced copy, outside autograd."""
    values = values.detach().clone(memory_format=torch.contiguous_format)
    for mesh_dim in mesh_dims:
        dist.all_reduce(values, op, mesh.get_group(mesh_dim))
    return values


def all_sum(values: Tensor, mesh: DeviceMesh, mesh_dims: Sequence[int]) -> Tensor:
    """The sum over some mesh dims. Every rank's term gets the sum's gradient."""
    placements = [Partial() if mesh_dim in mesh_dims else Replicate() for mesh_dim in range(mesh.ndim)]
    return DTensor.from_local(values, mesh, placements).full_tensor()


def check_shard(
    op: str, shard: Tensor, shape: Sequence[int], mesh: DeviceMesh, placements: Sequence[Placement]
) -> None:
    """Raise if the shard has the wrong shape.

    `DTensor.from_local` does not check, and a collective would pad or abort.
    """
    dims = [dim for dim in cut_dims(placements) if dim is not None]
    is_plain = all(type(each) is Shard or each.is_replicate() or each.is_partial() for each in placements)
    if not is_plain or len(set(dims)) < len(dims):  # the order of nested cuts is not part of the placements
        return
    expected = tuple(size for _, size in local_box(op, shape, mesh, placements))
    if shard.shape != expected and (shard.numel() or 0 not in expected):
        raise ValueError(
            f"{op}: this rank's shard has shape {tuple(shard.shape)}, but its part of {tuple(shape)} under "
            f"{list(placements)} has {expected}; make them agree"
        )


def placed_facts(op: str, tensor: Tensor, owner: str = "the") -> Facts:
    """What the ranks must agree on before they move a DTensor, or combine a plain tensor with one."""
    if not isinstance(tensor, DTensor):
        return tensor_facts(tensor, owner)
    with torch.no_grad():
        shard = tensor.to_local()
    check_shard(op, shard, tensor.shape, tensor.device_mesh, tensor.placements)
    facts = tensor_facts(tensor, owner) | {f"{owner} list of placements": list(tensor.placements)}
    # The terms of a sum are added as dense tensors, so some of them may be quantized and some not.
    is_sum = any(placement.is_partial() for placement in tensor.placements)
    return facts | {f"{owner} device": shard.device.type} | ({} if is_sum else format_facts(shard, owner))
