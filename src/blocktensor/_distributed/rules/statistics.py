"""Nonlinear reductions over sharded dims. Each rank summarizes its shard, and only the summaries are communicated.

`_ops/compute/summaries.py` defines the summaries and how they merge. This module moves them between ranks, and routes
the gradients. Results are complete on return, never `Partial`: DTensor would leave a partial maximum to the backend,
and gloo's maximum drops NaN.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import DeviceMesh

from ..._grid import Box
from ..._ops.compute import summaries
from ..._ops.compute.summaries import REDUCTIONS, Reduction, Summary, Task
from ..placements import all_reduce, all_sum, coordinate


class Ranks(NamedTuple):
    """The ranks that hold the parts of one reduction. Each method runs one all-reduce per mesh dim."""

    mesh: DeviceMesh
    mesh_dims: Sequence[int]

    def merged(self, reduction: Reduction, summary: Summary) -> Summary:
        if reduction.merge is summaries.add:
            return (all_sum(summary[0], self.mesh, self.mesh_dims),)
        if reduction.merge in (summaries.maximum, summaries.minimum):
            return (self._extreme(summary[0], largest=reduction.merge is summaries.maximum),)
        return functools.reduce(reduction.merge, self._every_summary(summary))

    def all_reduce(self, values: Tensor, op: ReduceOp.RedOpType) -> Tensor:
        return all_reduce(values, self.mesh, self.mesh_dims, op)

    def _extreme(self, local: Tensor, largest: bool) -> Tensor:
        """Outside autograd. NaN travels as a flag beside the value, because backends do not propagate it."""
        if not local.is_floating_point():
            return self.all_reduce(local.long(), ReduceOp.MAX if largest else ReduceOp.MIN).to(local.dtype)
        signed = local.double() if largest else -local.double()
        message = torch.stack([signed.nan_to_num(-math.inf, math.inf, -math.inf), signed.isnan()])
        value, has_nan = self.all_reduce(message, ReduceOp.MAX)
        return torch.where(has_nan > 0, math.nan, value if largest else -value).to(local.dtype)

    def _every_summary(self, summary: Summary) -> list[Summary]:
        """Each rank's summary, from one message. Gradients pass only if all of its tensors have one dtype."""
        if len({each.dtype for each in summary}) == 1:
            return [row.unbind() for row in self._gather(torch.stack(summary))]
        # Floats travel as their bits, so that an int64 message holds both values and indices.
        wide = [each.detach().to(torch.float64 if each.is_floating_point() else torch.int64) for each in summary]
        rows = self._gather(torch.stack([each.view(torch.int64) for each in wide]))
        return [
            tuple(bits.view(sent.dtype).to(own.dtype) for bits, sent, own in zip(row, wide, summary, strict=True))
            for row in rows
        ]

    def _gather(self, values: Tensor) -> Tensor:
        """The ranks' values along a new first dim. Each fills its own slot of a sum, which is differentiable."""
        place, values = coordinate("rules", self.mesh), values[None]
        for mesh_dim in self.mesh_dims:
            blank = torch.zeros_like(values)
            slots = [values if rank == place[mesh_dim] else blank for rank in range(self.mesh.size(mesh_dim))]
            values = all_sum(torch.cat(slots), self.mesh, [mesh_dim])
        return values


class _Routed(torch.autograd.Function):
    """Returns `value`, and sends its gradient to `carrier`."""

    @staticmethod
    def forward(ctx: FunctionCtx, carrier: Tensor, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def reduce(
    op: str,
    shard: Tensor,
    shape: Sequence[int],
    box: Box,
    dims: list[int],
    ranks: Ranks,
    attributes: Mapping[str, Any],
    result_count: int,
) -> tuple[Tensor, ...]:
    """The results of a reduction other than `sum` and `mean`, with the reduced dims kept.

    `shard` is the part `box` of a tensor of `shape`. Ranks exchange extremes outside autograd, so their gradients are
    routed here, as torch routes them.
    """
    task = Task(shape, dims, parts_are_scratch=False, correction=attributes.get("correction"))
    needs_gradient = shard.requires_grad and torch.is_grad_enabled()
    if op in ("max", "min") and result_count == 1:
        op = f"a{op}"
    if op in ("norm", "vector_norm") and math.isinf(attributes["ord"]) and needs_gradient:
        op, shard = "amax" if attributes["ord"] > 0 else "amin", summaries.widened(shard).abs()
    if op == "logsumexp":  # an empty shard of integers needs a true -inf
        shard = summaries.widened(shard)
    reduction = summaries.norm(attributes["ord"]) if op in ("norm", "vector_norm") else REDUCTIONS[op]
    part = shard if shard.numel() else _stand_in(shard, dims, reduction.neutral)
    own = reduction.summarize(part.detach() if op in ("amax", "amin") else part, box, task)
    results = reduction.finish(ranks.merged(reduction, own), task)
    if needs_gradient and op in ("amax", "amin"):  # tied elements share the gradient evenly
        ties = shard == results[0]
        carrier = torch.where(ties, shard, 0).sum(dims, True) / ranks.all_reduce(ties.sum(dims, True), ReduceOp.SUM)
        return (_Routed.apply(carrier, results[0]),)
    if needs_gradient and op in ("max", "min"):  # the element at the index gets all of it
        value, index = results
        return _Routed.apply(torch.where(own[1] == index, own[0], 0), value), index
    return results


def _stand_in(empty: Tensor, dims: list[int], neutral: float) -> Tensor:
    """One neutral element per result, to summarize in place of an empty shard.

    It is computed from the shard, so that the backward pass runs on this rank too.
    """
    if math.isinf(neutral) and empty.dtype == torch.bool:
        neutral = int(neutral > 0)
    elif math.isinf(neutral) and not (empty.is_floating_point() or empty.is_complex()):
        neutral = torch.iinfo(empty.dtype).max if neutral > 0 else torch.iinfo(empty.dtype).min
    return (empty.sum(dims, True) + neutral).to(empty.dtype)
