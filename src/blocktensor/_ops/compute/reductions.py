"""Reductions of large quantized tensors, which decode a piece at a time so that no dense copy is ever made."""

import itertools
from functools import partial, reduce
from typing import Any

import torch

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
from .summaries import REDUCTIONS, SUM, Reduction, Summary, Task, norm, wide_sum

TABLE = Table()

_OVERLOADS = {
    "sum": (aten.sum.default, aten.sum.dim_IntList),
    "mean": (aten.mean.default, aten.mean.dim),
    "nansum": (aten.nansum.default,),
    "prod": (aten.prod.default, aten.prod.dim_int),
    "any": (aten.any.default, aten.any.dim, aten.any.dims),
    "all": (aten.all.default, aten.all.dim, aten.all.dims),
    "amax": (aten.amax.default, aten.max.default),
    "amin": (aten.amin.default, aten.min.default),
    "aminmax": (aten.aminmax.default,),
    "max": (aten.max.dim,),
    "min": (aten.min.dim,),
    "argmax": (aten.argmax.default,),
    "argmin": (aten.argmin.default,),
    "var": (aten.var.correction,),
    "std": (aten.std.correction,),
    "var_mean": (aten.var_mean.correction,),
    "std_mean": (aten.std_mean.correction,),
    "logsumexp": (aten.logsumexp.default,),
}
_REDUCTIONS = {func: REDUCTIONS[name] for name, overloads in _OVERLOADS.items() for func in overloads}
# The argument that holds each norm's order.
_NORMS = {aten.linalg_vector_norm.default: "ord", aten.norm.Scalar: "p", aten.norm.ScalarOpt_dim: "p"}


def _summarize(reduction: Reduction, read: PieceReader, dtype: torch.dtype, task: Task, box: Box) -> Summary:
    return reduction.summarize(read(box).to(dtype), box, task)


def _product_dim(tensor: BlockTensor, dims: list[int], dtype: torch.dtype) -> int | None:
    """The dim of a matrix to sum by a matmul with ones, or None.

    The matmul is faster, as it decodes in registers. It does not round the values to the logical dtype, so it serves
    only where that rounding changes nothing.
    """
    layout = tensor._layout
    is_exact = tensor.dtype == torch.float32 or (
        tensor.dtype == torch.bfloat16 and layout.scale_dtype in (E8M0, torch.uint8)
    )
    dim = layout.dim if layout.dim in dims else dims[0]
    fits = tensor.ndim == 2 and dtype in (tensor.dtype, torch.float32) and tensor.shape[dim] <= pieces.PIECE
    return dim if is_exact and fits else None


def _sum_by_product(tensor: BlockTensor, dim: int, task: Task, box: Box) -> Summary:
    matrix = tensor._packed.cut(box).permute([1 - dim, dim])
    rows, depth = matrix.layout.shape
    sums = torch.empty(1, rows, dtype=torch.float32, device=tensor.device)
    _kernels.matmul(torch.ones(1, depth, dtype=torch.bfloat16, device=tensor.device), matrix, sums)
    return (wide_sum(sums.T if dim else sums, task.dims),)


@TABLE.handles("in pieces", *_REDUCTIONS, *_NORMS)
def _reduce(func: OpOverload, tensor: BlockTensor, *args: Any, **kwargs: Any) -> Any:
    options = bind(func, (tensor, *args), kwargs)
    dtype, dims = options.get("dtype") or tensor.dtype, options.get("dim")
    reduces_nothing = dims == [] and _torch.op_name(func) in ("any", "all")
    if tensor.numel() <= pieces.PIECE or not has_values(tensor) or not dtype.is_floating_point or reduces_nothing:
        return NotImplemented
    # Running the op on one element lets torch check the arguments and choose the results' dtypes.
    stand_in = torch.zeros([1] * tensor.ndim, dtype=tensor.dtype, device=tensor.device)
    sample = func(stand_in, *args, **({**kwargs, "correction": 0} if "correction" in options else kwargs))
    dims = sorted(dim % tensor.ndim for dim in ([dims] if isinstance(dims, int) else dims or range(tensor.ndim)))
    order = options.get(_NORMS.get(func, ""))
    reduction = _REDUCTIONS.get(func) or norm(2 if order is None else order)

    task = Task(tensor.shape, dims, parts_are_scratch=True, correction=options.get("correction"))
    read = PieceReader(tensor)
    summarize = partial(_summarize, reduction, read, dtype, task)
    spans = pieces.spans(pieces.unit_grid(tensor.shape), tensor._layout.packed_last())
    if reduction.summarize is SUM.summarize and (summed := _product_dim(tensor, dims, dtype)) is not None:
        summarize = partial(_sum_by_product, tensor, summed, task)
        rows = tensor.shape[1 - summed]
        spans = [[(start, min(pieces.PIECE, rows - start)) for start in range(0, rows, pieces.PIECE)]]
        spans.insert(summed, [(0, tensor.shape[summed])])
    shape = [1 if dim in dims else size for dim, size in enumerate(tensor.shape)]
    results = [each.new_empty(shape) for each in (sample if isinstance(sample, tuple) else (sample,))]
    for kept in itertools.product(*([(0, 1)] if dim in dims else along for dim, along in enumerate(spans))):
        boxes = itertools.product(*(along if dim in dims else [kept[dim]] for dim, along in enumerate(spans)))
        summary = reduce(reduction.merge, map(summarize, boxes))
        for result, values in zip(results, reduction.finish(summary, task), strict=True):
            window(result, kept).copy_(values)
    if not options.get("keepdim"):
        results = [result.squeeze(dims) for result in results]
    return tuple(results) if isinstance(sample, tuple) else results[0]
