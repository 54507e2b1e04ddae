"""Reductions over sharded dims that are not linear. Each rank summarizes its shard, and only summaries travel.

Results are complete on return. A Partial maximum would be reduced later by the backend, and gloo's drops NaN.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import DeviceMesh

from ..._grid import Box
from ..placements import all_reduce, all_sum, coordinate


class _Routed(torch.autograd.Function):
    """`value`, whose gradient goes to `carrier`."""

    @staticmethod
    def forward(ctx: Any, carrier: Tensor, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class Statistics:
    """One rank's shard of a reduction. Every result keeps the reduced dims."""

    def __init__(
        self, shard: Tensor, shape: Sequence[int], box: Box, dims: list[int], mesh: DeviceMesh, mesh_dims: Sequence[int]
    ) -> None:
        self.shard, self.shape, self.box, self.dims, self.mesh, self.mesh_dims = (
            shard,
            shape,
            box,
            dims,
            mesh,
            mesh_dims,
        )
        self.count = math.prod(shard.shape[dim] for dim in dims)
        self.needs_gradient = shard.requires_grad and torch.is_grad_enabled()

    def _reduce(self, values: Tensor, op: Any) -> Tensor:
        return all_reduce(values, self.mesh, self.mesh_dims, op)

    def _sum(self, values: Tensor) -> Tensor:
        return all_sum(values, self.mesh, self.mesh_dims)

    def _from_every_rank(self, values: Tensor) -> Tensor:
        """The ranks' values along a new first dim. Each has a slot of its own in a sum, which passes gradients on."""
        place, values = coordinate("rules", self.mesh), values[None]
        for mesh_dim in self.mesh_dims:
            blank = torch.zeros_like(values)
            slots = [values if rank == place[mesh_dim] else blank for rank in range(self.mesh.size(mesh_dim))]
            values = all_sum(torch.cat(slots), self.mesh, [mesh_dim])
        return values

    def _local(self, reduction: Callable[..., Tensor], neutral: float, shard: Tensor | None = None) -> Tensor:
        """An empty shard gives `neutral`, through a sum, so that the backward pass runs on every rank."""
        shard = self.shard if shard is None else shard
        return (
            reduction(shard, self.dims, keepdim=True)
            if shard.numel()
            else (shard.sum(self.dims, True) + neutral).to(shard.dtype)
        )

    def _wide(self) -> Tensor:
        return self.shard.to(torch.promote_types(self.shard.dtype, torch.float32))

    def _extreme_of(self, local: Tensor, largest: bool) -> Tensor:
        op = ReduceOp.MAX if largest else ReduceOp.MIN
        if not local.is_floating_point():
            return self._reduce(local.long(), op).to(local.dtype)
        signed = local.double() if largest else -local.double()
        value, has_nan = self._reduce(
            torch.stack([signed.nan_to_num(-math.inf, math.inf, -math.inf), signed.isnan()]), ReduceOp.MAX
        )
        return torch.where(has_nan > 0, math.nan, value if largest else -value).to(local.dtype)

    def _worst(self, largest: bool) -> Any:
        if self.shard.is_floating_point():
            return -math.inf if largest else math.inf
        if self.shard.dtype == torch.bool:
            return int(not largest)
        return torch.iinfo(self.shard.dtype).min if largest else torch.iinfo(self.shard.dtype).max

    def extreme(self, largest: bool, shard: Tensor | None = None) -> Tensor:
        shard = self.shard if shard is None else shard
        value = self._extreme_of(
            self._local(torch.amax if largest else torch.amin, self._worst(largest), shard.detach()), largest
        )
        if not self.needs_gradient:
            return value
        ties = shard == value  # they share the gradient evenly
        return _Routed.apply(
            torch.where(ties, shard, 0).sum(self.dims, True) / self._reduce(ties.sum(self.dims, True), ReduceOp.SUM),
            value,
        )

    def first_extreme(self, largest: bool) -> tuple[Tensor, Tensor]:
        """The extreme and its first position: along one dim, or else in the flattened tensor."""
        shard, dims = self.shard, self.dims
        if shard.numel() == 0:
            local = self._local(torch.amax, self._worst(largest))
            index = torch.full_like(local, math.prod(self.shape), dtype=torch.int64)
        elif len(dims) == 1:
            local, index = (shard.max if largest else shard.min)(dims[0], keepdim=True)
            index = index + self.box[dims[0]][0]
        else:
            local = self._local(torch.amax if largest else torch.amin, 0)
            place = torch.unravel_index(shard.argmax() if largest else shard.argmin(), shard.shape)
            flat = sum(
                (i + start) * math.prod(self.shape[dim + 1 :])
                for dim, (i, (start, _)) in enumerate(zip(place, self.box, strict=True))
            )
            index = torch.zeros_like(local, dtype=torch.int64) + flat
        # Floats travel as their bits, so that one message holds both the extremes and their positions.
        wide = local.detach().to(torch.float64 if local.is_floating_point() else torch.int64)
        bits, indices = self._from_every_rank(torch.stack([wide.view(torch.int64), index])).unbind(1)
        extremes = bits.view(wide.dtype)
        best = extremes.amax(0) if largest else extremes.amin(0)
        is_candidate = (extremes == best) | extremes.isnan()
        value, first = best.to(local.dtype), torch.where(is_candidate, indices, math.prod(self.shape)).amin(0)
        return _Routed.apply(torch.where(index == first, local, 0), value) if self.needs_gradient else value, first

    def truth(self, every: bool) -> Tensor:
        return self._extreme_of(
            (torch.all if every else torch.any)(self.shard, self.dims, keepdim=True), largest=not every
        )

    def product(self) -> Tensor:
        """Every rank multiplies all the ranks' factors, so that the gradient is right with zeros too."""
        result = self._wide() if self.shard.is_floating_point() else self.shard.long()
        for dim in self.dims:
            result = result.prod(dim, keepdim=True)
        return self._from_every_rank(result).prod(0)

    def moments(self, correction: float) -> tuple[Tensor, Tensor]:
        """The variance and the mean."""
        shard, total = self._wide(), math.prod(self.shape[dim] for dim in self.dims)
        local = (
            torch.var_mean(shard, self.dims, correction=0, keepdim=True)
            if shard.numel()
            else [shard.sum(self.dims, True)] * 2
        )
        spread, center = (each.double() for each in local)
        summary = torch.stack([spread, center, torch.full_like(center, self.count)])
        spreads, centers, counts = self._from_every_rank(summary).unbind(1)
        mean = (centers * counts).sum(0) / total
        # The deviations sum to zero, so no gradient passes through the mean.
        squares = ((spreads + (centers - mean.detach()).square()) * counts).sum(0)
        return squares / max(total - correction, 0), mean

    def norm(self, order: float) -> Tensor:
        shard = self._wide()

        def local(values: Tensor, dims: list[int], keepdim: bool) -> Tensor:
            return torch.linalg.vector_norm(values, order, dims, keepdim)

        if math.isinf(order):
            if self.needs_gradient:
                return self.extreme(order > 0, shard.abs())
            return self._extreme_of(self._local(local, -order, shard), order > 0)
        if order == 0:
            return self._sum(self._local(local, 0, shard).double())
        norms = self._local(local, 0, shard).double()
        total = self._sum(norms**order if shard.numel() else norms)
        # As in torch, a norm of zero has a gradient of zero.
        return torch.where(total == 0, 1, total) ** (1 / order) * (total != 0) if order > 0 else total ** (1 / order)

    def logsumexp(self) -> Tensor:
        shard = self._wide()
        local = self._local(torch.logsumexp, -math.inf, shard.detach())
        if not self.needs_gradient:
            return self._from_every_rank(local).logsumexp(0)
        # The gradient goes through these terms, since that of `local` is NaN where a whole shard is -inf.
        own = (shard - local.nan_to_num(0, 0, 0)).exp().sum(self.dims, True)
        logs, terms = self._from_every_rank(torch.stack([local, own])).unbind(1)
        shift = logs.detach().amax(0).nan_to_num(0, 0, 0)
        return (terms * (logs.detach() - shift).exp()).sum(0).log() + shift


def reduce(op: str, statistics: Statistics, attributes: dict[str, Any], results: int) -> tuple[Tensor, ...]:
    """The results of a reduction that is neither `sum` nor `mean`."""
    if op in ("argmax", "argmin") or (op in ("max", "min") and results == 2):
        return statistics.first_extreme(largest="max" in op)[-results:]
    if op in ("max", "amax", "min", "amin"):
        return (statistics.extreme(largest="max" in op),)
    if op in ("any", "all"):
        return (statistics.truth(every=op == "all"),)
    if op in ("norm", "vector_norm"):
        return (statistics.norm(attributes["ord"]),)
    if op in ("prod", "logsumexp"):
        return (statistics.product() if op == "prod" else statistics.logsumexp(),)
    variance, mean = statistics.moments(attributes["correction"])
    return (variance.sqrt() if op.startswith("std") else variance, mean)[:results]
