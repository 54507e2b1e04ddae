"""Reductions of large tensors, a piece at a time. Each is a summary of one piece, a merge of two, and a last step."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _kernels, _torch
from ..._formats import E8M0
from ..._grid import Box, pieces
from ..._packed.blocks import window
from ..._tensor import BlockTensor
from ..._tensor.core import has_values
from ..._tensor.pieces import PieceReader
from ..._torch import OpOverload
from ..registry import aten, bind
from ..table import Table

TABLE = Table()


class Task(NamedTuple):
    shape: Sequence[int]
    dims: list[int]
    options: dict[str, Any]  # the op's arguments by name

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.shape[dim] for dim in self.dims)


class Reduction(NamedTuple):
    """Summaries keep the reduced dims. `summarize` may overwrite its piece."""

    summarize: Callable[[Tensor, Box, Task], Any]
    merge: Callable[[Any, Any], Any]
    finish: Callable[[Any, Task], Any] = lambda summary, task: summary


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _by(function: Callable[..., Tensor], merge: Callable[[Tensor, Tensor], Tensor]) -> Reduction:
    return Reduction(lambda piece, box, task: function(piece, task.dims, keepdim=True), merge)


def _sum(piece: Tensor, dims: list[int], keepdim: bool = True) -> Tensor:
    return _wide(piece).sum(dims, keepdim).double()


def _prod(piece: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    return reduce(lambda values, dim: values.prod(dim, keepdim), reversed(dims), _wide(piece))


def _moments(piece: Tensor, box: Box, task: Task) -> tuple[int, Tensor, Tensor]:
    """The count, the mean, and the sum of squared deviations from it."""
    count, piece = math.prod(box[dim][1] for dim in task.dims), _wide(piece)
    rough = (_sum(piece, task.dims) / count).to(piece.dtype)
    rest = _sum(piece.sub_(rough), task.dims) / count  # what the rounded mean misses
    return count, rough + rest, _sum(piece.square_(), task.dims) - count * rest.square()


def _merge_moments(a: tuple[int, Tensor, Tensor], b: tuple[int, Tensor, Tensor]) -> tuple[int, Tensor, Tensor]:
    count, step = a[0] + b[0], b[1] - a[1]
    return count, a[1] + step * (b[0] / count), a[2] + b[2] + step.square() * (a[0] * b[0] / count)


def _spread(root: bool, with_mean: bool) -> Reduction:
    def finish(moments: tuple[int, Tensor, Tensor], task: Task) -> Any:
        count, mean, squares = moments
        correction = task.options["correction"]
        variance = squares.clamp(min=0) / max(count - (1 if correction is None else correction), 0)
        result = variance.sqrt() if root else variance
        return (result, mean) if with_mean else result

    return Reduction(_moments, _merge_moments, finish)


def _extreme(largest: bool, with_values: bool) -> Reduction:
    """The extreme value and the first position that has it. As in torch, NaN beats every number."""

    def summarize(piece: Tensor, box: Box, task: Task) -> tuple[Tensor, Tensor]:
        if len(task.dims) == 1:
            values, index = (piece.max if largest else piece.min)(task.dims[0], keepdim=True)
            return values, index + box[task.dims[0]][0]
        rest, flat, unit = int(piece.argmax() if largest else piece.argmin()), 0, 1
        value = piece.flatten()[rest].clone()
        for (start, size), full in zip(reversed(box), reversed(task.shape), strict=True):
            rest, place = divmod(rest, size)
            flat, unit = flat + (start + place) * unit, unit * full
        return value, torch.tensor(flat, dtype=torch.int64, device=piece.device)

    def merge(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        beats = (b[0] > a[0] if largest else b[0] < a[0]) | (b[0].isnan() & ~a[0].isnan())
        ties = (b[0] == a[0]) | (b[0].isnan() & a[0].isnan())
        wins = beats | (ties & (b[1] < a[1]))
        return torch.where(wins, b[0], a[0]), torch.where(wins, b[1], a[1])

    return Reduction(summarize, merge, lambda best, task: best if with_values else best[1])


def _norm(order: float) -> Reduction:
    if math.isinf(order):
        extreme, merge = (torch.amax, torch.maximum) if order > 0 else (torch.amin, torch.minimum)
        return Reduction(lambda piece, box, task: extreme(piece.abs_(), task.dims, keepdim=True), merge)
    if order == 0:
        return Reduction(lambda piece, box, task: piece.ne(0).sum(task.dims, keepdim=True), torch.add)
    return Reduction(
        lambda piece, box, task: _sum(_wide(piece).abs_().pow_(order), task.dims),
        torch.add,
        lambda total, task: total ** (1 / order),
    )


_AMAX, _AMIN, _SUM = _by(torch.amax, torch.maximum), _by(torch.amin, torch.minimum), _by(_sum, torch.add)
_REDUCTIONS: dict[OpOverload, Reduction] = {
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList), _SUM),
    **dict.fromkeys((aten.mean.default, aten.mean.dim), _SUM._replace(finish=lambda total, task: total / task.count)),
    **dict.fromkeys((aten.amax.default, aten.max.default), _AMAX),
    **dict.fromkeys((aten.amin.default, aten.min.default), _AMIN),
    **dict.fromkeys((aten.prod.default, aten.prod.dim_int), _by(_prod, torch.mul)),
    **dict.fromkeys((aten.any.default, aten.any.dim, aten.any.dims), _by(torch.any, torch.logical_or)),
    **dict.fromkeys((aten.all.default, aten.all.dim, aten.all.dims), _by(torch.all, torch.logical_and)),
    aten.aminmax.default: Reduction(
        lambda *args: (_AMIN.summarize(*args), _AMAX.summarize(*args)),
        lambda a, b: (torch.minimum(a[0], b[0]), torch.maximum(a[1], b[1])),
    ),
    aten.nansum.default: Reduction(lambda piece, box, task: _wide(piece).nansum(task.dims, True).double(), torch.add),
    aten.logsumexp.default: Reduction(
        lambda piece, box, task: _wide(piece).logsumexp(task.dims, True).double(), torch.logaddexp
    ),
    aten.var.correction: _spread(root=False, with_mean=False),
    aten.std.correction: _spread(root=True, with_mean=False),
    aten.var_mean.correction: _spread(root=False, with_mean=True),
    aten.std_mean.correction: _spread(root=True, with_mean=True),
    aten.argmax.default: _extreme(largest=True, with_values=False),
    aten.argmin.default: _extreme(largest=False, with_values=False),
    aten.max.dim: _extreme(largest=True, with_values=True),
    aten.min.dim: _extreme(largest=False, with_values=True),
}
# The name of each norm's order.
_NORMS = {aten.linalg_vector_norm.default: "ord", aten.norm.Scalar: "p", aten.norm.ScalarOpt_dim: "p"}


def _summarize(reduction: Reduction, read: PieceReader, dtype: torch.dtype, task: Task, box: Box) -> Any:
    return reduction.summarize(read(box).to(dtype), box, task)


def _product_dim(tensor: BlockTensor, dims: list[int], dtype: torch.dtype) -> int | None:
    """The dim of a matrix to sum by a product with ones, which decodes in registers but skips the logical rounding."""
    layout = tensor._layout
    is_exact = tensor.dtype == torch.float32 or (
        tensor.dtype == torch.bfloat16 and layout.scale_dtype in (E8M0, torch.uint8)
    )
    dim = layout.dim if layout.dim in dims else dims[0]
    fits = tensor.ndim == 2 and dtype in (tensor.dtype, torch.float32) and tensor.shape[dim] <= pieces.PIECE
    return dim if is_exact and fits else None


def _sum_by_product(tensor: BlockTensor, dim: int, task: Task, box: Box) -> Tensor:
    matrix = tensor._packed.cut(box).permute([1 - dim, dim])
    rows, depth = matrix.layout.shape
    sums = torch.empty(1, rows, dtype=torch.float32, device=tensor.device)
    _kernels.matmul(torch.ones(1, depth, dtype=torch.bfloat16, device=tensor.device), matrix, sums)
    return _sum(sums.T if dim else sums, task.dims)


@TABLE.handles("in pieces", *_REDUCTIONS, *_NORMS)
def _reduce(func: OpOverload, tensor: BlockTensor, *args: Any, **kwargs: Any) -> Any:
    options = bind(func, (tensor, *args), kwargs)
    dtype, dims = options.get("dtype") or tensor.dtype, options.get("dim")
    reduces_nothing = dims == [] and _torch.op_name(func) in ("any", "all")
    if tensor.numel() <= pieces.PIECE or not has_values(tensor) or not dtype.is_floating_point or reduces_nothing:
        return NotImplemented
    # torch checks the arguments on a stand-in, and tells the results' dtypes.
    stand_in = torch.zeros([1] * tensor.ndim, dtype=tensor.dtype, device=tensor.device)
    sample = func(stand_in, *args, **({**kwargs, "correction": 0} if "correction" in options else kwargs))
    dims = sorted(dim % tensor.ndim for dim in ([dims] if isinstance(dims, int) else dims or range(tensor.ndim)))
    order = options.get(_NORMS.get(func, ""))
    reduction = _REDUCTIONS.get(func) or _norm(2 if order is None else order)

    task, read = Task(tensor.shape, dims, options), PieceReader(tensor)
    summarize = partial(_summarize, reduction, read, dtype, task)
    spans = pieces.spans(pieces.unit_grid(tensor.shape), tensor._layout.packed_last())
    if reduction.summarize is _SUM.summarize and (summed := _product_dim(tensor, dims, dtype)) is not None:
        summarize = partial(_sum_by_product, tensor, summed, task)
        rows = tensor.shape[1 - summed]
        spans = [[(start, min(pieces.PIECE, rows - start)) for start in range(0, rows, pieces.PIECE)]]
        spans.insert(summed, [(0, tensor.shape[summed])])
    shape = [1 if dim in dims else size for dim, size in enumerate(tensor.shape)]
    results = [each.new_empty(shape) for each in (sample if isinstance(sample, tuple) else (sample,))]
    for kept in itertools.product(*([(0, 1)] if dim in dims else along for dim, along in enumerate(spans))):
        boxes = itertools.product(*(along if dim in dims else [kept[dim]] for dim, along in enumerate(spans)))
        summary = reduce(reduction.merge, map(summarize, boxes))
        finished = reduction.finish(summary, task)
        for result, values in zip(results, finished if isinstance(finished, tuple) else (finished,), strict=True):
            window(result, kept).copy_(values)
    if not options.get("keepdim"):
        results = [result.squeeze(dims) for result in results]
    return tuple(results) if isinstance(sample, tuple) else results[0]
