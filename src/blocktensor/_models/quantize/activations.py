"""Quantizing the inputs of quantized layers, so that their matmuls can run on integers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from ... import _torch
from ..._formats import Format
from ..._ops.quantization import quantize
from ..._tensor import BlockTensor
from ..weights import find_weights, is_quantized

# The matmul functions whose arguments are an input and then a weight.
PRODUCTS = (F.linear, torch.mm, torch.bmm, torch.matmul, Tensor.matmul, Tensor.__matmul__, *_torch.GROUPED_PRODUCTS)


class InputRounder:
    """A forward pre-hook for a linear layer. Gradients pass straight through it."""

    def __init__(self, fmt: Format) -> None:
        self.format = fmt
        self.handle: RemovableHandle | None = None

    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return (self.round(args[0]), *args[1:]) if args else args

    def round(self, value: Any) -> Any:
        is_dense = isinstance(value, Tensor) and not isinstance(value, BlockTensor) and not value.is_nested
        return quantize(value, self.format) if is_dense else value


class _RoundingProducts(TorchFunctionMode):
    def __init__(self, rounder: InputRounder) -> None:
        super().__init__()
        self.rounder = rounder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in PRODUCTS and len(args) > 1:
            if isinstance(args[1], BlockTensor):
                args = (self.rounder.round(args[0]), *args[1:])
            elif isinstance(args[0], BlockTensor) and func is torch.bmm:  # weights first, and activations as columns
                args = (args[0], self.rounder.round(args[1].mT).mT, *args[2:])
        return func(*args, **(kwargs or {}))


class _ExpertRounder(InputRounder):
    """Stacked experts call matmul functions directly, so this hook intercepts those calls while the module runs."""

    leave_handle: RemovableHandle | None = None

    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        _RoundingProducts(self).__enter__()
        return args

    def leave(self, *ignored: Any) -> None:
        _RoundingProducts(self).__exit__(None, None, None)


def rounder_of(module: nn.Module) -> InputRounder | None:
    return vars(module).get("_input_rounder")


def quantized_layers(model: nn.Module) -> list[nn.Module]:
    """The modules that multiply their input by a quantized weight."""
    weights = (weight for weight in find_weights(model) if is_quantized(weight.parameter))
    return [module for weight in weights for module, _ in weight.slots if not isinstance(module, nn.Embedding)]


def round_inputs(model: nn.Module, fmt: Format) -> None:
    for module in quantized_layers(model):
        round_inputs_of(module, fmt)


def round_inputs_of(module: nn.Module, fmt: Format) -> None:
    if (rounder := rounder_of(module)) is not None:
        rounder.format = fmt
        return
    has_experts = any(parameter.ndim == 3 for parameter in module.parameters(recurse=False))
    rounder = vars(module)["_input_rounder"] = (_ExpertRounder if has_experts else InputRounder)(fmt)
    rounder.handle = module.register_forward_pre_hook(rounder)
    if isinstance(rounder, _ExpertRounder):
        rounder.leave_handle = module.register_forward_hook(rounder.leave, always_call=True)


def stop_rounding(model: nn.Module) -> None:
    for module in model.modules():
        if (rounder := vars(module).pop("_input_rounder", None)) is not None:
            for handle in filter(None, [rounder.handle, getattr(rounder, "leave_handle", None)]):
                handle.remove()
