"""The weight that a converted layer sees under FSDP2: only the quantized copies that its matmuls need."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _kernels, _torch
from .operands import carve, parse

aten = torch.ops.aten


class Copies(NamedTuple):
    """What the bytes of each matrix hold."""

    forward: str  # the description of the copy for the output, which comes first
    backward: str  # that of the copy for the input's gradient
    backward_start: int  # 0 if that copy is the transpose of the first, as with square blocks
    is_transposed: bool  # the weight is stored [in, out]


class GatheredWeight(Tensor):
    """It has the shape and dtype of the master weight, and gets a dense gradient. Other ops read the forward copy."""

    packed_bytes: Tensor  # a row for each matrix
    copies: Copies

    __torch_function__ = _torch.no_torch_function

    @staticmethod
    def of(packed_bytes: Tensor, copies: Copies, shape: Sequence[int], dtype: torch.dtype) -> "GatheredWeight":
        dense = torch.empty(shape, dtype=dtype, device="meta")
        self = _torch.make_wrapper(GatheredWeight, shape, dense.stride(), 0, dense.numel(), dtype, packed_bytes.device)
        self.packed_bytes, self.copies = packed_bytes, copies
        return self

    def dense(self) -> Tensor:
        out = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        if type(self.packed_bytes) is not Tensor:
            raise TypeError(
                "compile: under FSDP2, code outside a converted layer uses its weight; name the layer in skip="
            )
        matrices = out.view(-1, *self.shape[-2:])
        for matrix, data in zip(matrices.mT if self.copies.is_transposed else matrices, self.packed_bytes, strict=True):
            _kernels.dequantize(carve(parse(self.copies.forward).layout(*matrix.shape), data)[0], matrix)
        return out

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        is_whole = func is aten.as_strided.default and (args[1], args[2]) == ([*first.shape], [*first.stride()])
        if is_whole or func in (aten.detach.default, aten.alias.default):
            return cls.of(first.packed_bytes, first.copies, first.shape, first.dtype)
        if func is aten.zeros_like.default:  # FSDP2 makes the gradient of an unused weight so, whose bytes may be freed
            return func(torch.empty(first.shape, dtype=first.dtype, device=first.device), **kwargs)
        for argument, value in zip(_torch.arguments(func), args, strict=False):
            if argument.is_written and isinstance(value, cls):
                raise TypeError(f"{func}: FSDP2 has gathered this weight quantized; call reshard(), then write to it")
        return func(*_dense(args), **{name: _dense(value) for name, value in kwargs.items()})

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatheredWeight(shape={tuple(self.shape)}, format={parse(self.copies.forward).format.name})"

    # What torch.compile needs.

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["packed_bytes"], (self.copies, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, size: Any, stride: Any) -> "GatheredWeight":
        return GatheredWeight.of(inner["packed_bytes"], context[0], size, context[1])

    def _stable_hash_for_caching(self) -> str:
        key = (self.copies, self.shape, self.dtype, self.device, self.requires_grad)
        return hashlib.sha256(repr(key).encode()).hexdigest()


def _dense(value: Any) -> Any:
    if isinstance(value, GatheredWeight):
        return value.dense()
    return type(value)(map(_dense, value)) if type(value) in (list, tuple) else value
