"""Merging LoRA adapters of peft, and quantizing the result again if asked to."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from .._tensor import BlockTensor
from .._tensor.act_order import sorted_form, take_columns
from .._weights.recipe import Recipe
from .._weights.rounding import Rounding


def _slot(layer: Any) -> tuple[nn.Module, str]:
    return layer.get_base_layer(), getattr(layer, "parameter_name", "weight")


def merge_lora(model: Any, *, requantize: bool = False) -> nn.Module:
    """Merge the LoRA adapters of a peft model into its weights, and return the base model.

    Args:
        model: A model from `peft.get_peft_model`.
        requantize: By default the weights that had an adapter become dense, as with `merge_and_unload()`. If True, they
            are quantized to their formats again, and a warning gives the error relative to the size of the adapters.
    """
    if not hasattr(model, "merge_and_unload"):
        raise TypeError(f"merge_lora: got a {type(model).__name__}; pass a model from peft.get_peft_model")
    slots = dict.fromkeys(_slot(layer) for layer in model.modules() if hasattr(layer, "lora_A"))
    before = {slot: weight for slot in slots if requantize and isinstance(weight := getattr(*slot, None), BlockTensor)}
    merged = model.merge_and_unload()
    error = change = 0.0
    for slot, old in before.items():
        if (current := getattr(*slot)) is old:  # no active adapter was on this layer
            continue
        exact = current.detach()
        new = _rounded_like(old, exact)
        setattr(*slot, nn.Parameter(new, requires_grad=False))
        error, change = error + _squared_distance(new, exact), change + _squared_distance(old, exact)
    if change:
        warnings.warn(
            f"merge_lora: rounding the merged weights has added an error of {math.sqrt(error / change):.0%} of the "
            "size of the adapters; merge without requantize to keep them whole",
            stacklevel=2,
        )
    return merged


def _rounded_like(old: BlockTensor, values: Tensor) -> Any:
    if (form := sorted_form(old)) is not None:
        rows = take_columns(values.mT if form.is_transposed else values, form.order)
        return form._replace(weight=_rounded_like(form.weight, rows), order=form.order.clone()).tensor()
    is_transposed = old._layout.dim != old.ndim - 1
    block_size = (old.mT if is_transposed else old).block_size[-2:]  # type: ignore[attr-defined]
    return Recipe(Rounding(old.format, block_size), is_transposed).apply(values)


def _squared_distance(a: Tensor, b: Tensor) -> float:
    return float(torch.linalg.vector_norm(a.detach().float() - b.float())) ** 2
