"""The moments of a DTensor parameter, on the blocks that the whole parameter would have.

A shard boundary may run through a block. The ranks that share such a block agree on its scales before they encode it,
in one small all-reduce for all parameters.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from .._distributed.placements import all_reduce, coordinate, from_shard
from .._grid import Axis
from .._grid.strided import row_major_strides
from .moments import Part, block_of, grid_around

_OP = "AdamW"


class Shard:
    """This rank's place in a DTensor parameter."""

    def __init__(self, parameter: DTensor) -> None:
        self.mesh, self.placements, self.shape = parameter.device_mesh, parameter.placements, parameter.shape
        coordinate(_OP, self.mesh)
        if any(placement.is_partial() for placement in self.placements):
            raise ValueError(f"{_OP}: a parameter has the placements {self.placements}; shard or replicate it")
        shape, local = tuple(self.shape) or (1,), parameter.to_local().detach()
        self._device = local.device
        self._cut_dims = [getattr(placement, "dim", None) for placement in self.placements]
        indices = [self._indices(shape, dim) for dim in range(len(shape))]
        sizes = tuple(map(len, indices))
        if sizes != (local.shape or (1,)) and (local.numel() or 0 not in sizes):
            raise ValueError(
                f"{_OP}: this rank's shard has shape {tuple(local.shape)}, but its part of {shape} under "
                f"{self.placements} has {sizes}; make them agree"
            )

        dim, block = block_of(shape)
        # The ranks along these mesh dims have the same rows, and different parts of them.
        self.mesh_dims = tuple(each for each, cut in enumerate(self._cut_dims) if cut is not None and cut >= dim)
        self._rows, self._whole = math.prod(sizes[:dim]), Axis(shape[dim], block)
        axis = _local_axis(indices[dim], block)
        self._owners = indices[dim].numpy()[axis.starts()] // block  # the whole parameter's block for each of ours
        self._is_partial = axis.length_of(np.arange(axis.blocks)) < self._whole.length_of(self._owners)
        self._is_partial |= sizes[dim + 1 :] != shape[dim + 1 :]
        if 0 in sizes:
            self._owners, self._is_partial = self._owners[:0], self._is_partial[:0]
            self.part = Part.whole(local.shape)
            return

        strides = row_major_strides(shape)
        rows, columns = _offsets(indices[:dim], strides[:dim]), _offsets(indices[dim:], strides[dim:])
        has_gaps = not bool((columns.diff() == 1).all()) or sizes[dim + 1 :] != shape[dim + 1 :]
        self.part = Part(
            dim,
            grid_around(sizes, dim, axis),
            (rows + columns[0]).to(local.device),
            (columns - columns[0]).to(local.device) if has_gaps else None,
        )

    def _indices(self, shape: Sequence[int], dim: int) -> Tensor:
        """Our elements' positions along one dim. DTensor itself cuts them, so that every kind of placement works."""
        whole = torch.arange(shape[dim], dtype=torch.int64, device="cpu")
        if dim not in self._cut_dims:
            return whole
        placements = [
            each if cut == dim else Replicate() for each, cut in zip(self.placements, self._cut_dims, strict=True)
        ]
        line = whole.view([-1 if d == dim else 1 for d in range(len(shape))])
        return distribute_tensor(line, self.mesh, placements, src_data_rank=None).to_local().flatten().cpu()

    def local(self, tensor: Tensor) -> Tensor:
        """Our part of a gradient or a moment, which may be placed differently or be whole."""
        if not isinstance(tensor, DTensor):
            return distribute_tensor(tensor, self.mesh, self.placements, src_data_rank=None).to_local()
        if tensor.placements != self.placements or tensor.device_mesh != self.mesh:
            tensor = tensor.redistribute(self.mesh, self.placements)
        return tensor.to_local()

    def placed(self, local: Tensor) -> DTensor:
        return from_shard(local, self.mesh, self.placements, self.shape)

    @cached_property
    def cuts(self) -> tuple[int, Tensor, Tensor]:
        """How many blocks of a row are shared, which of ours are parts of those, and of which. This is a collective."""
        is_cut = torch.zeros(self._whole.blocks, dtype=torch.int32, device="cpu")
        is_cut[self._owners[self._is_partial]] = 1
        is_cut = all_reduce(is_cut.to(self._device), self.mesh, self.mesh_dims, dist.ReduceOp.MAX).cpu()
        ours = torch.from_numpy(np.flatnonzero(self._is_partial))
        places = is_cut.cumsum(0)[self._owners[self._is_partial]] - 1
        return int(is_cut.sum()), ours.to(self._device), places.to(self._device)

    def new_peaks(self) -> Tensor | None:
        """Zeros for `Update.peaks`, if any ranks share a block."""
        if not self.mesh_dims or not self.cuts[0]:
            return None
        return torch.zeros((2, self._rows, len(self._owners)), dtype=torch.float32, device=self._device)


def _local_axis(indices: Tensor, block: int) -> Axis:
    """The largest blocks of a shard that each lie in one block of the whole."""
    if len(indices) == 0 or bool((indices.diff() == 1).all()):
        return Axis(len(indices), block, int(indices[0]) % block if len(indices) else 0)
    edges = ((indices // block).diff().nonzero().flatten() + 1).tolist()
    length = math.gcd(block, *edges)
    return Axis(len(indices), length)


def _offsets(indices: Sequence[Tensor], strides: Sequence[int]) -> Tensor:
    offsets = torch.zeros((), dtype=torch.int64, device="cpu")
    for index, stride in zip(indices, strides, strict=True):
        offsets = offsets[..., None] + index * stride
    return offsets.flatten()


def share_peaks(measured: Sequence[tuple[Shard, Tensor]]) -> None:
    """Raise the peak of each shared block to the largest that any rank has measured."""
    batches: dict[tuple[DeviceMesh, tuple[int, ...]], list[tuple[Shard, Tensor]]] = {}
    for shard, peaks in measured:
        batches.setdefault((shard.mesh, shard.mesh_dims), []).append((shard, peaks))
    for (mesh, mesh_dims), batch in sorted(batches.items(), key=lambda item: item[0][1]):
        tables = []
        for shard, peaks in batch:
            count, ours, places = shard.cuts
            own = peaks.index_select(2, ours)
            tables.append(
                peaks.new_zeros(*peaks.shape[:2], count).scatter_reduce_(2, places.expand_as(own), own, "amax")
            )
        joined = all_reduce(torch.cat([table.flatten() for table in tables]), mesh, mesh_dims, dist.ReduceOp.MAX)
        for (shard, peaks), table, agreed in zip(
            batch, tables, joined.split([*map(Tensor.numel, tables)]), strict=True
        ):
            _, ours, places = shard.cuts
            peaks.index_copy_(2, ours, agreed.view_as(table).index_select(2, places))
