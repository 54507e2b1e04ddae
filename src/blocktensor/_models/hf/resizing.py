"""Resizing a quantized embedding or head. The old rows keep their bits, and only the new ones are rounded."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._tensor import BlockTensor
from ..._tensor.act_order import sorted_form, take_columns
from ..hooks.wrapping import Stock
from ..quantize.activations import round_inputs_of, rounder_of


def resize(stock: Stock, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Wraps a method that takes a module and returns it, or a new one, with another number of tokens.

    transformers works on a dense copy, so that it initializes the new rows as it would for the dense model.
    """
    module = args[0] if args else kwargs.get("old_embeddings") or kwargs["old_lm_head"]
    old = dict(module.named_parameters(recurse=False)).get("weight")
    if not isinstance(old, BlockTensor):
        return stock(*args, **kwargs)
    module.weight = nn.Parameter(old.detach().dequantize(), requires_grad=False)
    try:
        resized = stock(*args, **kwargs)
        values = resized.weight.detach()
    finally:
        module.weight = old
    if values.shape != old.shape:
        is_transposed = len(values) == len(old)
        new = _with_rows(old.detach().t(), values.t()).t() if is_transposed else _with_rows(old.detach(), values)
        if resized is module:
            old.data = new  # so that a tied head follows
        else:
            resized.weight = nn.Parameter(new, requires_grad=False)
            if (rounder := rounder_of(module)) is not None:
                round_inputs_of(resized, rounder.format)
    return resized


@torch.no_grad()
def _with_rows(old: Tensor, values: Tensor) -> Tensor:
    """`old` cut to the length of `values`, or extended by its further rows."""
    if len(values) < len(old):
        return old[: len(values)].clone()
    if (form := sorted_form(old)) is not None:
        return form._replace(weight=_with_rows(form.weight, take_columns(values, form.order))).tensor()  # type: ignore[arg-type]
    new = F.pad(old, (0, 0, 0, len(values) - len(old)))
    with warnings.catch_warnings(action="ignore"):  # of a finer grid, if new rows exceed a scale that old ones share
        new[len(old) :] = values[len(old) :]
    return new
