"""What has to be decided for a whole torch call, before torch takes it apart into aten ops."""

import threading
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _torch
from .._tensor import BlockTensor
from .._tensor.core import serials
from .compute.products import linear_under_autocast
from .declare import tensors_in
from .fallback import logger, map_quantized
from .outputs import check_no_gradient, deliver, mark_written
from .registry import overloads
from .structural.pads import circular_pad
from .table import INSTALLED, Table

TABLE = Table()


class _Call(threading.local):
    first_serial: int | None = None  # of the holders made during the torch call in progress


class _WriteToTemporary(Exception):
    pass


_call = _Call()
# These run the user's own code, whose writes are meant.
_RUN_USER_CODE = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


def check_not_temporary(targets: Sequence[Tensor]) -> None:
    """Stop a torch function that writes into its own copy of a quantized argument.

    Many do, as in `self.clone().index_fill_(...)`. That would round values which the caller did not ask to round, so
    the function is run again on dense arguments.
    """
    first = _call.first_serial
    if first is not None and any(
        isinstance(target, BlockTensor) and target._holder.serial > first for target in targets
    ):
        raise _WriteToTemporary


def call_function(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    for shortcut in INSTALLED.shortcuts.get(func, ()):
        if (result := shortcut(*args, **kwargs)) is not NotImplemented:
            return result
    if kwargs and isinstance(out := kwargs.get("out"), BlockTensor) and _writes_in_steps(func):
        check_no_gradient(func.__name__, [*args, *kwargs.values()])
        result = call_function(func, args, {key: value for key, value in kwargs.items() if key != "out"})
        mark_written(deliver(func.__name__, result, out))
        return out

    outer = _call.first_serial
    _call.first_serial = None if func in _RUN_USER_CODE else next(serials)
    try:
        return func(*args, **kwargs)
    except _WriteToTemporary:
        _call.first_serial = None
        logger.debug("dense fallback: %s", getattr(func, "__name__", func))
        return _call_on_dense(func, args, kwargs)
    finally:
        _call.first_serial = outer


def _call_on_dense(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "")
    in_place = kwargs.get("inplace") or name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    kept = list(tensors_in([kwargs.get("out"), *args[: 1 if in_place else 0]]))

    def dense(tensor: BlockTensor) -> Tensor:
        return tensor if any(tensor is target for target in kept) else tensor.dequantize()

    return func(*map_quantized(dense, args), **map_quantized(dense, kwargs))


def _embed_with_max_norm(func: Any, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The lookup reads the rescaled rows before they are rounded into the weight, so that the limit holds."""
    if kwargs.get("max_norm") is None or not isinstance(weight, BlockTensor):
        return NotImplemented
    limit = (kwargs["max_norm"], kwargs.get("norm_type", 2.0))
    if func is F.embedding:
        unlimited: dict[str, Any] = kwargs | {"max_norm": None}
        result = func(input, weight, *args, **unlimited)
        rows = result.detach().view(input.numel(), weight.shape[-1])
        torch.embedding_renorm_(rows, torch.arange(len(rows), dtype=torch.int64, device=rows.device), *limit)
    else:
        result = func(input, weight.dequantize(), *args, **kwargs)
    torch.embedding_renorm_(weight.detach(), input, *limit)
    return result


def _pad(input: Any, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Any:
    return circular_pad(input, pad) if mode == "circular" and not value else NotImplemented


@cache
def _writes_in_steps(func: Any) -> bool:
    """Whether torch may build this function's `out=` form from several writes, each of which would round."""
    if isinstance(func, _torch.OpOverload):
        return False
    forms = [op for op in overloads(func.__name__) if any(spec.is_out for spec in _torch.arguments(op))]
    return all(map(_torch.is_composite, forms))


TABLE.shortcut(F.linear, linear_under_autocast)
TABLE.shortcut(F.pad, _pad)
TABLE.shortcut(F.embedding, partial(_embed_with_max_norm, F.embedding))
TABLE.shortcut(F.embedding_bag, partial(_embed_with_max_norm, F.embedding_bag))
# For a subclass, torch rebinds `out` instead of writing it.
TABLE.shortcut(torch.linalg.matrix_rank, lambda *args, **kwargs: _call_on_dense(torch.linalg.matrix_rank, args, kwargs))
