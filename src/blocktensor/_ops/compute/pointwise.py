"""Pointwise ops on large tensors, a piece at a time, in their functional, `out=` and in-place forms."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import _torch
from ..._grid import Box, pieces
from ..._packed.blocks import window
from ..._tensor import BlockTensor
from ..._tensor.core import has_values, stride_order
from ..._tensor.pieces import PieceReader, box_reader
from ..._torch import OpOverload
from ..declare import Result, tensors_in
from ..fallback import densify
from ..outputs import check_overlap, prepare, shares_memory
from ..registry import functional_twin, written_tensors
from ..writes.apply import write_computed


def is_pointwise(func: OpOverload) -> bool:
    tags = (functional_twin(func) or func).tags
    is_simple = _torch.returns_one_tensor(func) and not any(
        spec.type.startswith("List") for spec in _torch.arguments(func)
    )
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags and is_simple


def _reader(arg: Any, shape: Sequence[int]) -> Callable[[Box], Any]:
    if not isinstance(arg, Tensor) or arg.ndim == 0:  # a 0-d tensor stays one, for type promotion
        constant = densify(arg)
        return lambda box: constant
    expanded = (densify(arg) if arg.numel() <= pieces.PIECE else arg).expand(shape)
    return box_reader(expanded)


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.stride(), a.storage_offset(), a.dtype) == (b.shape, b.stride(), b.storage_offset(), b.dtype)


def pointwise(func: OpOverload, *args: Any, **kwargs: Any) -> Any:
    name = _torch.op_name(func)
    out_name = next((spec.name for spec in _torch.arguments(func) if spec.is_out), None)
    inputs = list(tensors_in([*args, *(value for key, value in kwargs.items() if key != out_name)]))
    written = written_tensors(func, args, kwargs)
    tensors = inputs + written
    if not all(has_values(tensor) and tensor.layout == torch.strided for tensor in tensors):
        return NotImplemented
    try:
        shape = np.broadcast_shapes(*(tensor.shape for tensor in inputs))
    except ValueError:
        return NotImplemented  # for torch's own message
    if math.prod(shape) <= pieces.PIECE:
        return NotImplemented

    readers = [_reader(arg, shape) for arg in args]
    keyword_readers = {key: _reader(value, shape) for key, value in kwargs.items() if key != out_name}

    def compute(box: Box, **out: Tensor) -> Tensor:
        return func(
            *(read(box) for read in readers), **{key: read(box) for key, read in keyword_readers.items()}, **out
        )

    largest = max(inputs, key=lambda tensor: (tensor.numel(), isinstance(tensor, BlockTensor)))
    order = stride_order(largest) if largest.shape == shape else list(range(len(shape)))
    if not written:
        result = None
        for box in pieces.tiles(shape, order):
            piece = compute(box)
            if result is None:
                result = torch.empty_permuted(shape, order, dtype=piece.dtype, device=piece.device)
            window(result, box).copy_(piece)
        return result

    (target,) = written
    for tensor in inputs:
        check_overlap(name, target, tensor)
        # A later piece would read what an earlier one has written.
        if shares_memory(target, tensor) and not (_is_same_view(target, tensor) and target.shape == shape):
            return NotImplemented
    if target.shape != shape and out_name is None:
        return NotImplemented
    if out_name is not None:
        # One element shows whether torch accepts the dtypes, before `out` is resized or written.
        compute([(0, 1)] * len(shape), **{out_name: torch.empty(0, dtype=target.dtype, device=target.device)})
        prepare(name, target, Result(shape, target.dtype), largest.device)
    if not isinstance(target, BlockTensor):
        for box in pieces.tiles(shape, order):
            compute(box, **({out_name: window(target, box)} if out_name else {}))
    elif out_name is None:
        write_computed(name, target, compute)
    else:
        scratch = PieceReader(target)
        write_computed(name, target, lambda box: compute(box, **{out_name: scratch.blank(box)}))
    return target
