"""LoRA on stacked experts, without a dense copy of them.

peft adapts a bare parameter by giving the model `W + scaling * B @ A` in its place, on every call. For quantized
experts that sum is a dense copy of the whole stack, which autograd keeps, and its gradient is another. Here the model
gets a tensor that stands for the sum, and that multiplies by its terms one at a time.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _torch
from ..._tensor import BlockTensor
from ..quantize.activations import InputRounder, rounder_of
from .slots import Slot

_RANK_STEP = 8  # grouped_mm needs strides that are multiples of 16 bytes
_PRODUCTS = (torch.mm, Tensor.mm, torch.bmm, Tensor.bmm, torch.matmul, Tensor.matmul, Tensor.__matmul__)
_TRANSPOSES = (torch.transpose, Tensor.transpose)
_PROPERTIES: tuple[Any, ...] = (Tensor.shape, Tensor.ndim, Tensor.dtype, Tensor.device, Tensor.is_cuda, Tensor.is_meta)
_METADATA = (Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, *(each.__get__ for each in _PROPERTIES))


class LowRankSum(Tensor):
    """`base + left @ right`, for one matrix or a stack.

    Selecting experts, transposing and multiplying keep the terms apart. Any other call gets the dense sum.
    """

    base: Tensor
    left: Tensor
    right: Tensor
    rounder: InputRounder | None  # of the activations that meet `base`

    @staticmethod
    def of(base: Tensor, left: Tensor, right: Tensor, rounder: InputRounder | None) -> "LowRankSum":
        self = _torch.make_wrapper(LowRankSum, base.shape, base.stride(), 0, base.numel(), base.dtype, base.device)
        self.base, self.left, self.right, self.rounder = base, left, right, rounder
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            return func(args[0].base, *args[1:], **kwargs)
        sums = [position for position, each in enumerate(args) if isinstance(each, LowRankSum)]
        if len(sums) == 1 and (result := args[sums[0]]._apart(func, sums[0], args, kwargs)) is not None:
            return result
        return func(*_dense(args), **{key: _dense(value) for key, value in kwargs.items()})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise TypeError(f"{func}: quantized experts with a LoRA adapter cannot run here; merge the adapter first")

    def _apart(self, func: Any, position: int, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """The result of a call that has this tensor as the argument at `position`, if it needs no dense sum."""
        if position == 0 and not kwargs:
            if func is Tensor.__getitem__ and self.ndim == 3 and _selects_experts(index := args[1]):
                return self.of(self.base[index], self.left[index], self.right[index], self.rounder)
            if self._is_swapped_by(func, args[1:]):
                return self._transposed()
            if func in _PRODUCTS and args[1].ndim > 1:
                return self._transposed()._after(torch.matmul, args[1].mT).mT
        if position == 1:
            if func in _PRODUCTS and not kwargs:
                return self._after(func, args[0])
            if func is F.linear and kwargs.keys() <= {"bias"}:
                bias, product = args[2] if len(args) > 2 else kwargs.get("bias"), self._transposed()
                result = product._after(lambda x, weight: F.linear(x, weight.mT), args[0])
                return result if bias is None else result + bias.to(result.dtype)
            is_plain = len(args) == 2 and all(value is None for key, value in kwargs.items() if key != "offs")
            if func in _torch.GROUPED_PRODUCTS and is_plain:
                return self._after(lambda x, weight: func(x, weight, **kwargs), args[0])
        return None

    def _is_swapped_by(self, func: Any, dims: Any) -> bool:
        if func in _TRANSPOSES:
            return {dim + self.ndim if dim < 0 else dim for dim in dims} == {self.ndim - 2, self.ndim - 1}
        return func == Tensor.mT.__get__ or (self.ndim == 2 and func in (Tensor.t, Tensor.T.__get__))  # type: ignore[attr-defined]

    def _transposed(self) -> "LowRankSum":
        return self.of(self.base.mT, self.right.mT, self.left.mT, self.rounder)

    def _after(self, multiply: Callable[[Tensor, Tensor], Tensor], x: Tensor) -> Tensor:
        """`multiply(x, self)`."""
        rounded = x if self.rounder is None else self.rounder.round(x)
        return multiply(rounded, self.base) + multiply(multiply(x, self.left), self.right)


def _selects_experts(index: object) -> bool:
    return type(index) in (int, slice) or (isinstance(index, Tensor) and index.ndim <= 1 and index.dtype != torch.bool)


def _dense(value: Any) -> Any:
    if isinstance(value, LowRankSum):
        return value.base + (value.left @ value.right).to(value.dtype)
    return type(value)(map(_dense, value)) if type(value) in (list, tuple) else value


def _factors(layer: Any, adapter: str, weight: Tensor) -> tuple[Tensor, Tensor]:
    if weight.ndim == 3:
        left, right, scaling = layer.get_delta_factors(adapter)
        return left, right * scaling
    left, right = layer.lora_B[adapter].weight, layer.lora_A[adapter].weight * layer.scaling[adapter]
    return left.to(weight.dtype), right.to(weight.dtype)


@contextmanager
def _with_adapters(slot: Slot, layer: Any, adapters: list[str]) -> Iterator[None]:
    weight = slot.get()
    lefts, rights = zip(*(_factors(layer, adapter, weight) for adapter in adapters), strict=True)
    left, right = torch.cat(lefts, -1), torch.cat(rights, -2)
    padding = -left.shape[-1] % _RANK_STEP
    left, right = F.pad(left, (0, padding)).contiguous(), F.pad(right, (0, 0, 0, padding)).contiguous()
    slot.set(LowRankSum.of(weight, left, right, rounder_of(slot.module)))
    try:
        yield
    finally:
        slot.set(weight)


def activate_lora(
    stock: Callable[..., AbstractContextManager[None]], layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> AbstractContextManager[None]:
    """The context in which peft's `ParamWrapper` calls the module that owns the parameter."""
    slot = Slot(layer.get_base_layer(), layer.parameter_name)
    adapters = [name for name in (args[0] if args else kwargs["active_adapters"]) if name in layer.lora_A]
    if adapters and isinstance(slot.get(), BlockTensor):
        return _with_adapters(slot, layer, adapters)
    return stock(*args, **kwargs)


def run_eagerly_if_quantized(wrapper_class: Any) -> None:
    """`torch.compile` cannot trace a `LowRankSum`, so it leaves out the calls of a `ParamWrapper` that makes one."""
    stock = wrapper_class.forward
    eager = torch.compiler.disable(stock)

    @wraps(stock)
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        return (eager if isinstance(layer.get_param(), BlockTensor) else stock)(layer, *args, **kwargs)

    wrapper_class.forward = forward
