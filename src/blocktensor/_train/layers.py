"""The classes of converted modules.

A converted module keeps its parameters, hooks and attributes, and gets a subclass of its own class with another
`forward`. Pickles name `blank` and the classes here, so this file must not move.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import _torch
from .._tensor import BlockTensor
from .linear import autocast_dtype, linear
from .operands import Descriptions

_PRODUCTS = (torch.mm, Tensor.mm, torch.bmm, Tensor.bmm, torch.matmul, Tensor.matmul, Tensor.__matmul__)
_classes: dict[tuple[type, type], type["Converted"]] = {}


class Converted(nn.Module):
    unconverted_class: type[nn.Module]
    weight_recipes: dict[str, Descriptions]  # by the name of the parameter
    weights_are_transposed: bool
    recipe_name: str

    def _is_frozen(self) -> bool:
        """Whether the weights have since been quantized for good, as by `quantize_model`."""
        return any(isinstance(getattr(self, name), BlockTensor) for name in self.weight_recipes)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), f"recipe={self.recipe_name}"]))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        kind = next(each for each in (Linear, Experts, Intercepted) if isinstance(self, each))
        return blank, (kind, self.unconverted_class), self.__getstate__()


class Linear(Converted):
    """For `nn.Linear` and transformers' `Conv1D`."""

    weight: Tensor
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        if self._is_frozen():
            return super().forward(input)
        return linear(input, self.weight, self.bias, self.weight_recipes["weight"], self.weights_are_transposed)


class Experts(Converted):
    """For the stacks that follow transformers' interface for experts. This takes the place of its implementations."""

    down_proj: Tensor
    act_fn: Callable[[Tensor], Tensor]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        from .._models.hf import internals

        if self._is_frozen():
            return super().forward(hidden_states, top_k_index, top_k_weights)
        (tokens, top_k), count = top_k_index.shape, self.down_proj.shape[0]
        experts, order = top_k_index.flatten().long().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(count, dtype=torch.int64, device=experts.device), right=True)
        # Under expert parallelism, an index beyond the stack stands for an expert on another rank.
        is_absent, experts = (experts >= count)[:, None], experts.clamp(max=count - 1)

        def project(rows: Tensor, name: str) -> Tensor:
            weight, recipe = getattr(self, name), self.weight_recipes[name]
            rows = rows if autocast_dtype(weight) else rows.to(weight.dtype)
            out = linear(rows, weight, None, recipe, self.weights_are_transposed, ends)
            return out + getattr(self, f"{name}_bias")[experts].to(out.dtype) if self.has_bias else out

        rows = hidden_states[order // top_k]
        if self.has_gate:
            rows = internals.apply_gate(self, project(rows, "gate_up_proj"))
        else:
            rows = self.act_fn(project(rows, "up_proj"))
        rows = internals.normalize_experts(self, project(rows, "down_proj"), experts)
        rows = rows * top_k_weights.flatten()[order, None].masked_fill(is_absent, 0)
        unsorted = torch.empty_like(rows).index_copy(0, order, rows)
        return unsorted.view(tokens, top_k, rows.shape[-1]).sum(1).to(hidden_states.dtype)


class _Stored(NamedTuple):
    parameter: Tensor
    recipe: Descriptions


class _Interceptor(TorchFunctionMode):
    """Applies a recipe to each matmul whose second operand is a view of one of these parameters."""

    def __init__(self, weights: list[_Stored]) -> None:
        super().__init__()
        self.weights, self.has_seen_one = weights, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if len(args) > 1 and isinstance(args[1], Tensor):
            for parameter, recipe in self.weights:
                is_view = _torch.base_of(args[1]) is _torch.base_of(parameter)
                if is_view and (out := _multiply(func, recipe, *args, **kwargs)) is not None:
                    self.has_seen_one = True
                    return out
        return func(*args, **kwargs)


def _multiply(
    func: Any, recipe: Descriptions, input: Tensor, weight: Tensor, *more: Any, **named: Any
) -> Tensor | None:
    """The result of a call by the recipe, or None if it is no matmul that can follow one."""
    if func is F.linear and weight.ndim == 2:
        return linear(input, weight, more[0] if more else named.get("bias"), recipe)
    ends = named.pop("offs", None)
    if more or any(value is not None for value in named.values()):
        return None
    if func in _torch.GROUPED_PRODUCTS and ends is not None and (input.ndim, weight.ndim) == (2, 3):
        return linear(input, weight, None, recipe, True, ends)
    if func in _PRODUCTS and weight.ndim == 2:
        return linear(input, weight, None, recipe, True)
    if func in _PRODUCTS and input.ndim == weight.ndim == 3 and len(input) == len(weight):
        ends = torch.arange(1, len(input) + 1, dtype=torch.int64, device="cpu") * input.shape[1]
        return linear(input, weight, None, recipe, True, ends)
    return None


class Intercepted(Converted):
    """For a module with a `forward` of its own, which runs while its matmuls are intercepted."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        return run(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_frozen():
            return super().forward(*args, **kwargs)
        weights = [_Stored(getattr(self, name), recipe) for name, recipe in self.weight_recipes.items()]
        with _Interceptor(weights) as interceptor:
            out = super().forward(*args, **kwargs)
        if not interceptor.has_seen_one:
            warnings.warn(
                f"convert: {type(self).__name__} ran dense, since its weight was not the second operand of F.linear, "
                "matmul, mm, bmm or grouped_mm; use one of those, or name the module in skip=",
                stacklevel=2,
            )
        return out


def converted_class(kind: type[Converted], base: type[nn.Module]) -> type[Converted]:
    """It has the name of `base`, by which transformers and accelerate know many modules."""
    if (kind, base) not in _classes:
        _classes[kind, base] = type(base.__name__, (kind, base), {"unconverted_class": base, "__module__": __name__})
    return _classes[kind, base]


def blank(kind: type[Converted], base: type[nn.Module]) -> Converted:
    return object.__new__(converted_class(kind, base))
