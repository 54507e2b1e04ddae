"""Pure functions between one tensor and its shards, listed in the mesh's row-major order."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._packed.blocks import window
from .placements import shard_box

Dims = Sequence[int | None]


def _check_mesh(owner: object, mesh_shape: Sequence[int]) -> tuple[int, ...]:
    if not (isinstance(mesh_shape, Sequence) and mesh_shape and all(type(n) is int and n > 0 for n in mesh_shape)):
        raise ValueError(f"{type(owner).__name__}: mesh_shape is {mesh_shape!r}; pass a tuple of positive sizes")
    return tuple(mesh_shape)


def checked_dims(owner: "Mapper | Composer", tensor: Tensor, mesh_shape: Sequence[int]) -> list[int | None]:
    """The dims that a mapper or composer gives for this mesh, validated and made non-negative."""
    name, dims = type(owner).__name__, owner.dims_for(_check_mesh(owner, mesh_shape))
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name}: got a {type(tensor).__name__}; pass tensors")
    if len(dims) != len(mesh_shape):
        raise ValueError(f"{name}: dims {tuple(dims)} do not fit mesh {tuple(mesh_shape)}; give one per mesh dim")
    for dim in dims:
        if dim is not None and not (isinstance(dim, int) and -tensor.ndim <= dim < tensor.ndim):
            raise ValueError(
                f"{name}: dim {dim!r} is out of range for shape {tuple(tensor.shape)}; use one of its dims"
            )
    return [None if dim is None else dim % tensor.ndim for dim in dims]


class Mapper:
    """Splits a tensor into one shard for each rank of a mesh. A subclass defines `dims_for`, and may override `map`."""

    def dims_for(self, mesh_shape: tuple[int, ...]) -> Dims:
        """Return, for each mesh dim, the tensor dim that it shards, or None if it replicates."""
        raise NotImplementedError(f"{type(self).__name__}: dims_for is missing; define it to say which dims are cut")

    def map(self, tensor: Tensor, mesh_shape: Sequence[int]) -> list[Tensor]:
        """Return a view for each rank, in row-major order. As with `torch.chunk`, the last may be short or empty."""
        dims = checked_dims(self, tensor, mesh_shape)
        places = itertools.product(*map(range, mesh_shape))
        return [window(tensor, shard_box(tensor.shape, dims, mesh_shape, place)) for place in places]


class ReplicateMapper(Mapper):
    """Gives every rank the whole tensor."""

    def dims_for(self, mesh_shape: tuple[int, ...]) -> Dims:
        return (None,) * len(mesh_shape)


class ShardMapper(Mapper):
    """Shards the tensor's `dim` over all ranks of the mesh."""

    def __init__(self, dim: int) -> None:
        self.dim = dim

    def dims_for(self, mesh_shape: tuple[int, ...]) -> Dims:
        return (self.dim,) * len(mesh_shape)

    def map(self, tensor: Tensor, mesh_shape: Sequence[int]) -> list[Tensor]:
        return super().map(tensor, (math.prod(_check_mesh(self, mesh_shape)),))


class Shard2dMapper(Mapper):
    """Shards the tensor's `dims[i]` over mesh dim `i`, or replicates over that mesh dim if `dims[i]` is None."""

    def __init__(self, dims: Dims) -> None:
        self.dims = tuple(dims)

    def dims_for(self, mesh_shape: tuple[int, ...]) -> Dims:
        return self.dims


class Composer:
    """Reassembles a tensor from its shards. A subclass defines `dims_for`, or overrides `compose`."""

    def dims_for(self, mesh_shape: tuple[int, ...]) -> Dims:
        """Return, for each mesh dim, the tensor dim to concatenate along, or None to take the first replica."""
        raise NotImplementedError(f"{type(self).__name__}: dims_for is missing; define it, or override compose")

    def compose(self, shards: Sequence[Tensor], mesh_shape: Sequence[int]) -> Tensor:
        """Return the whole tensor, given one shard for each rank in the mesh's row-major order."""
        shards, ranks = list(shards), math.prod(_check_mesh(self, mesh_shape))
        if len(shards) != ranks:
            raise ValueError(
                f"{type(self).__name__}: got {len(shards)} shards for mesh {tuple(mesh_shape)}; pass {ranks}"
            )
        for dim, size in reversed(list(zip(checked_dims(self, shards[0], mesh_shape), mesh_shape, strict=True))):
            groups = [shards[start : start + size] for start in range(0, len(shards), size)]
            shards = [group[0] if dim is None else torch.cat(group, dim) for group in groups]
        return shards[0]


class ConcatComposer(Composer):
    """Concatenates all shards along `dim`. It is the inverse of `ShardMapper`."""

    def __init__(self, dim: int) -> None:
        self.dim = dim

    def dims_for(self, mesh_shape: tuple[int, ...]) -> Dims:
        return (self.dim,) * len(mesh_shape)


class Concat2dComposer(Composer):
    """Concatenates over mesh dim `i` along `dims[i]`, or takes the first replica if that is None."""

    def __init__(self, dims: Dims) -> None:
        self.dims = tuple(dims)

    def dims_for(self, mesh_shape: tuple[int, ...]) -> Dims:
        return self.dims
