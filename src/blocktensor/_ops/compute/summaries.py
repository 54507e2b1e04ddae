"""Reductions that can be computed in parts. Each is a summary of one part, a merge of two summaries, and a last step.

The parts are the pieces of one large quantized tensor (`reductions.py`), or the shards of a DTensor on several ranks
(`_distributed/rules/statistics.py`). The variance, for example, summarizes a part as its count, mean and sum of squared
deviations, merges those pairwise, and divides at the end.

A summary is a tuple of tensors that keep the reduced dims, at size 1.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from ..._grid import Box

Summary = tuple[Tensor, ...]


class Task(NamedTuple):
    """One call of a reduction."""

    shape: Sequence[int]  # of the whole tensor
    dims: list[int]  # those to reduce, in order
    # Whether the parts are small dense buffers that a summary may overwrite. A shard is not: it may be large, quantized
    # or in need of a gradient, so its summary uses torch's reductions, which make no temporary tensor of its size.
    parts_are_scratch: bool
    correction: float | None = None  # of a variance


class Reduction(NamedTuple):
    summarize: Callable[[Tensor, Box, Task], Summary]  # the box says where the part lies in the whole tensor
    merge: Callable[[Summary, Summary], Summary]
    finish: Callable[[Summary, Task], tuple[Tensor, ...]] = lambda summary, task: summary
    neutral: float = 0  # an element that stands for an empty part. For integers, -inf and inf mean the dtype's limits.


def _elementwise(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Summary, Summary], Summary]:
    return lambda a, b: tuple(map(function, a, b))


# Ranks can do these merges with an all-reduce.
add, maximum, minimum = _elementwise(torch.add), _elementwise(torch.maximum), _elementwise(torch.minimum)


def widened(tensor: Tensor) -> Tensor:
    """In float32 at least."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def wide_sum(part: Tensor, dims: list[int], keepdim: bool = True) -> Tensor:
    """In float64, so that merging many sums adds no error of note."""
    return widened(part).sum(dims, keepdim).double()


def _by(function: Callable[..., Tensor], merge: Callable[[Summary, Summary], Summary], neutral: float = 0) -> Reduction:
    return Reduction(lambda part, box, task: (function(part, task.dims, keepdim=True),), merge, neutral=neutral)


def _prod(part: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    factors = widened(part) if part.is_floating_point() else part.long()
    return reduce(lambda values, dim: values.prod(dim, keepdim), reversed(dims), factors)


def _count(task: Task) -> int:
    return math.prod(task.shape[dim] for dim in task.dims)


def _moments(part: Tensor, box: Box, task: Task) -> Summary:
    """The count, the mean, and the sum of squared deviations from the mean, in float64."""
    count, part = math.prod(box[dim][1] for dim in task.dims), widened(part)
    if task.parts_are_scratch:
        rough = (wide_sum(part, task.dims) / count).to(part.dtype)
        rest = wide_sum(part.sub_(rough), task.dims) / count  # the error of `rough`, which is rounded
        mean, squares = rough + rest, wide_sum(part.square_(), task.dims) - count * rest.square()
    elif count and part.numel():
        variance, mean = torch.var_mean(part, task.dims, correction=0, keepdim=True)
        mean, squares = mean.double(), variance.double() * count
    else:
        mean = squares = wide_sum(part, task.dims)
    return mean.new_full((), count).expand_as(mean), mean, squares


def _merge_moments(a: Summary, b: Summary) -> Summary:
    (count_a, mean_a, squares_a), (count_b, mean_b, squares_b) = a, b
    count, step = count_a + count_b, mean_b - mean_a
    share = (count_b / count.clamp(min=1)).detach()  # both parts may be empty
    # Stepping from an infinite mean would give NaN, where the mean of the whole is infinite.
    mean = torch.where(step.isfinite(), mean_a + step * share, mean_a + mean_b)
    return count, mean, squares_a + squares_b + step.square() * (count_a.detach() * share)


def _spread(root: bool, with_mean: bool) -> Reduction:
    def finish(moments: Summary, task: Task) -> tuple[Tensor, ...]:
        _, mean, squares = moments
        variance = squares.clamp(min=0) / max(_count(task) - (1 if task.correction is None else task.correction), 0)
        result = variance.sqrt() if root else variance
        mean = mean if _count(task) else mean * math.nan
        return (result, mean) if with_mean else (result,)

    return Reduction(_moments, _merge_moments, finish)


def _first_extreme(largest: bool, with_values: bool) -> Reduction:
    """The extreme value and its first index, along one dim or else in the flattened tensor. As in torch, NaN wins."""

    def summarize(part: Tensor, box: Box, task: Task) -> Summary:
        if len(task.dims) == 1:
            values, index = (part.max if largest else part.min)(task.dims[0], keepdim=True)
            index = index + box[task.dims[0]][0]
        else:
            values = (part.amax if largest else part.amin)(task.dims, keepdim=True)
            rest = part.argmax() if largest else part.argmin()
            index, unit = torch.zeros_like(values, dtype=torch.int64), 1
            for dim in reversed(range(part.ndim)):
                index = index + (box[dim][0] + rest % part.shape[dim]) * unit
                rest, unit = rest // part.shape[dim], unit * task.shape[dim]
        is_empty = any(size == 0 for _, size in box)
        return values, torch.full_like(index, math.prod(task.shape)) if is_empty else index  # so that it loses all ties

    def merge(a: Summary, b: Summary) -> Summary:
        beats = (b[0] > a[0] if largest else b[0] < a[0]) | (b[0].isnan() & ~a[0].isnan())
        ties = (b[0] == a[0]) | (b[0].isnan() & a[0].isnan())
        wins = beats | (ties & (b[1] < a[1]))
        return torch.where(wins, b[0], a[0]), torch.where(wins, b[1], a[1])

    neutral = -math.inf if largest else math.inf
    return Reduction(summarize, merge, lambda best, task: best if with_values else best[1:], neutral)


def _exponentials(part: Tensor, box: Box, task: Task) -> Summary:
    """`(log, factor)`, which stands for the sum of exponentials `exp(log) * factor`.

    The gradient of a part's own logsumexp is NaN if the whole part is -inf. So `log` is a constant, and the gradient
    goes through `factor`, whose value is 1 wherever `log` is finite.
    """
    part = widened(part)
    log = part.detach().logsumexp(task.dims, True)
    if part.requires_grad and torch.is_grad_enabled():
        return log.double(), (part - log.nan_to_num(0, 0, 0)).exp().sum(task.dims, True).double()
    return log.double(), torch.ones_like(log, dtype=torch.float64)


def _merge_exponentials(a: Summary, b: Summary) -> Summary:
    top = torch.maximum(a[0], b[0]).detach()
    shift = top.nan_to_num(0, 0, 0)
    return top, a[1] * (a[0].detach() - shift).exp() + b[1] * (b[0].detach() - shift).exp()


def norm(order: float) -> Reduction:
    """The vector norm of this order."""

    def summarize(part: Tensor, box: Box, task: Task) -> Summary:
        if not task.parts_are_scratch:
            norms = torch.linalg.vector_norm(widened(part), order, task.dims, keepdim=True).double()
            return (norms if math.isinf(order) or order == 0 else norms**order,)
        if math.isinf(order):
            return ((torch.amax if order > 0 else torch.amin)(part.abs_(), task.dims, keepdim=True),)
        if order == 0:
            return (part.ne(0).sum(task.dims, keepdim=True),)
        return (wide_sum(widened(part).abs_().pow_(order), task.dims),)

    def root(summary: Summary, task: Task) -> tuple[Tensor, ...]:
        (total,) = summary
        if order < 0:
            return (total ** (1 / order),)
        # As in torch, a norm of zero has a gradient of zero.
        return (torch.where(total == 0, 1, total) ** (1 / order) * (total != 0),)

    neutral = math.inf if order < 0 else 0
    if math.isinf(order):
        return Reduction(summarize, maximum if order > 0 else minimum, neutral=neutral)
    return Reduction(summarize, add, root, neutral) if order else Reduction(summarize, add)


SUM = _by(wide_sum, add)
_AMAX, _AMIN = _by(torch.amax, maximum, -math.inf), _by(torch.amin, minimum, math.inf)

# By torch's names. "max" and "min" are the forms that also return an index.
REDUCTIONS = {
    "sum": SUM,
    "mean": SUM._replace(finish=lambda total, task: (total[0] / _count(task),)),
    "nansum": _by(lambda part, dims, keepdim: widened(part).nansum(dims, keepdim).double(), add),
    "prod": _by(_prod, _elementwise(torch.mul), neutral=1),
    "any": _by(torch.any, maximum),
    "all": _by(torch.all, minimum, neutral=1),
    "amax": _AMAX,
    "amin": _AMIN,
    "aminmax": Reduction(
        lambda part, box, task: _AMIN.summarize(part, box, task) + _AMAX.summarize(part, box, task),
        lambda a, b: minimum(a[:1], b[:1]) + maximum(a[1:], b[1:]),
    ),
    "max": _first_extreme(largest=True, with_values=True),
    "min": _first_extreme(largest=False, with_values=True),
    "argmax": _first_extreme(largest=True, with_values=False),
    "argmin": _first_extreme(largest=False, with_values=False),
    "var": _spread(root=False, with_mean=False),
    "std": _spread(root=True, with_mean=False),
    "var_mean": _spread(root=False, with_mean=True),
    "std_mean": _spread(root=True, with_mean=True),
    "logsumexp": Reduction(
        _exponentials, _merge_exponentials, lambda total, task: (total[1].log() + total[0].detach(),), -math.inf
    ),
}
