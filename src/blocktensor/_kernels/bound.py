"""Kernels with their set-up done once, for small calls. Only the `cpu` backend has them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._packed import Layout, Packed
from .select import chosen_backend, cpu_backend

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def bind_linear(weight: Packed, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    """`run(x, out, bias)` for an `out` of this shape, or None.

    `x` is a `Packed`, or like `out` and any bias a plain, contiguous CPU tensor of this dtype. Nothing checks that.
    `run` returns `out`, or None if it can no longer serve.
    """
    backend = cpu_backend()
    if not hasattr(backend, "bind_linear") or dtype not in _DTYPES or 0 in (*shape, *weight.layout.shape):
        return None
    return backend.bind_linear(weight, math.prod(shape[:-1]), dtype, chosen_backend)


def bind_quantize(backend: Any, layout: Layout, dtype: torch.dtype) -> Callable[[Tensor], Packed] | None:
    """`quantize` under the published rule, for plain, contiguous CPU tensors of this dtype."""
    is_simple = not layout.has_outer and layout.shape[-1] * layout.format.bits % 8 == 0
    if not hasattr(backend, "bind_quantize") or dtype not in _DTYPES or not is_simple:
        return None
    return backend.bind_quantize(layout)
