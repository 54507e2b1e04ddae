"""Stand-ins for the keys and values of a cache whose keys are rotated.

The attention of a transformers model gets whatever the cache returns. Rotated keys are no `BlockTensor` of the real
ones, so they travel as a tensor without memory. `F.scaled_dot_product_attention` on a pair of those goes to the fused
kernel. For any other op, they first become the tensors that they stand for.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _torch
from ..._grid.strided import row_major_strides
from ..._kernels import Scoring
from ..._ops.compute.attention import fits_kernel
from ..._tensor import BlockTensor
from .buffers import Buffers
from .store import Store

_PROPERTIES = ("shape", "ndim", "dtype", "device", "requires_grad")
_METADATA = {Tensor.size, Tensor.dim, Tensor.numel, *(getattr(Tensor, name).__get__ for name in _PROPERTIES)}
_NEW_THIRD_DIM = (slice(None), slice(None), None, slice(None), slice(None))


class Span(NamedTuple):
    """The tokens of a store from `first` to `end`, at the time of an append."""

    store: Store
    buffers: Buffers
    first: int
    end: int


class Deferred(Tensor):
    """The keys or the values of a span. Heads may be repeated, along dim 1 or in a dim of their own after it."""

    _span: Span
    _is_keys: bool

    def __new__(cls, span: Span, is_keys: bool, shape: tuple[int, ...]) -> "Deferred":
        *_, dtype, device = span.store.description
        tensor = _torch.make_wrapper(cls, shape, row_major_strides(shape), 0, math.prod(shape), dtype, device)
        tensor._span, tensor._is_keys = span, is_keys
        return tensor

    def _resolve(self) -> Tensor:
        _, held, first, end = self._span
        states = (held.real_keys if self._is_keys else held.real_values)(first, end - first)
        batch, groups, *rest = states.shape
        return states.unsqueeze(2).expand(batch, groups, self._repeats(), *rest).reshape(self.shape)

    def _repeats(self) -> int:
        return math.prod(self.shape[1:-2]) // self._span.buffers.keys.shape[1]

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        states = self._resolve()
        return states.dequantize(dtype) if isinstance(states, BlockTensor) else states.to(dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._resolve())

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with _torch.without_torch_function():
            if func in _METADATA:
                return func(*args, **kwargs)
            if func is F.scaled_dot_product_attention and (out := _attention(*args, **kwargs)) is not None:
                return out
            if not kwargs and (shape := _shape_with_repeats(func, *args)):
                return Deferred(args[0]._span, args[0]._is_keys, shape)
        return func(*resolve(args), **resolve(kwargs))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*resolve(args), **resolve(kwargs or {}))


def resolve(value: Any) -> Any:
    """Replace each stand-in by what it stands for, also inside lists, tuples and dicts."""
    if isinstance(value, dict):
        return {name: resolve(each) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(resolve, value))
    return value._resolve() if isinstance(value, Deferred) else value


def _shape_with_repeats(func: Any, tensor: Any = None, *args: Any) -> tuple[int, ...] | None:
    """The result's shape, if this is one of the three steps by which transformers repeats heads for their queries."""
    if not isinstance(tensor, Deferred):
        return None
    batch, *heads, count, size = tensor.shape
    if func is Tensor.__getitem__ and len(heads) == 1 and type(index := args[0]) is tuple:
        is_plain = all(each is None or type(each) is slice for each in index)
        return (batch, *heads, 1, count, size) if is_plain and index == _NEW_THIRD_DIM else None
    if len(heads) != 2 or not all(type(each) is int and each > 0 for each in args):
        return None
    if func is Tensor.expand and heads[1] == 1 and (*args[:2], *args[3:]) == (batch, heads[0], count, size):
        return args
    return args if func is Tensor.reshape and args == (batch, math.prod(heads), count, size) else None


def current_span(query: Tensor, key: Tensor, value: Tensor) -> Span | None:
    """The span that the store can attend to for these operands, if there is one."""
    if not (isinstance(key, Deferred) and isinstance(value, Deferred) and key._is_keys and not value._is_keys):
        return None
    span = key._span
    is_current = span is value._span and span.buffers is span.store.buffers and span.end == span.store.length
    return span if is_current and type(query) is Tensor and _torch.may_skip_dispatch(query) else None


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    span = current_span(query, key, value)
    if span is None or dropout_p or not fits_kernel(query, key, value, attn_mask, enable_gqa):
        return None
    if attn_mask is not None:
        if is_causal or type(attn_mask) is not Tensor or not _torch.may_skip_dispatch(attn_mask):
            return None
        attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
    scale = query.shape[3] ** -0.5 if scale is None else float(scale)
    return span.store.attend(query, Scoring(scale, mask=attn_mask, diagonal=0 if is_causal else None), span.first)


def states_of(store: Store, first: int) -> tuple[Tensor, Tensor]:
    """The keys and the values from position `first` on, for a model's attention."""
    held, count = store.buffers, store.length - first
    assert held is not None
    if held.rotation is None:
        views = (held.view(states, first, count) for states in (held.keys, held.values))
        keys, values = (each if isinstance(each, BlockTensor) else each.to(held.dtype) for each in views)
        return keys, values
    span, (batch, groups, key_size, value_size, *_) = Span(store, held, first, store.length), store.description
    return Deferred(span, True, (batch, groups, count, key_size)), Deferred(
        span, False, (batch, groups, count, value_size)
    )
