"""Quantizing the weights of a model in place."""

import math
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..._checkpoint.requantize import Rounding
from ..._formats import PUBLISHED
from ..._grid import pieces
from ..._ops.quantization import quantize
from ..._packed.blocks import window
from ..._tensor import BlockTensor
from ..weights import Weight, find_weights
from .calibration import in_order_of_use
from .choices import Choices
from .gptq import Moments, with_feedback
from .summary import Summary, WeightSummary


def quantize_in_place(
    model: nn.Module, choices: Choices, samples: Iterable[Any] | None, progress: bool | None
) -> Summary:
    weights = find_weights(model)
    choices.warn_of_unused(weights)
    chosen = [weight for weight in weights if choices.of(weight)]
    before, rows = parameter_bytes(model), {id(w): _replace(w, None, None) for w in weights if not choices.of(w)}
    is_hidden = None if progress is None else not progress
    with closing(in_order_of_use(choices.op, model, chosen, samples)) as steps:
        for weight, moments in tqdm(steps, "quantizing", len(chosen), unit="weight", leave=False, disable=is_hidden):
            rows[id(weight)] = _replace(weight, choices.of(weight), moments)
    return Summary(tuple(rows[id(weight)] for weight in weights), before, parameter_bytes(model))


def parameter_bytes(model: nn.Module) -> int:
    """What this process holds."""
    parameters = (parameter for parameter in model.parameters() if not nn.parameter.is_lazy(parameter))
    return sum((each.to_local() if hasattr(each, "to_local") else each).nbytes for each in parameters)


def _replace(weight: Weight, rounding: Rounding | None, moments: Sequence[Moments] | None) -> WeightSummary:
    old = weight.parameter.detach()
    if rounding is None:
        return WeightSummary(weight.names[0], tuple(old.shape), None, old.nbytes, old.nbytes, None)
    new = quantize_weight(old, weight.is_transposed, rounding._replace(scale_rule=PUBLISHED) if moments else rounding)
    if moments:
        new = with_feedback(new, old, weight.is_transposed, moments, rounding.scale_rule)
    weight.assign(new)
    error = None if old.is_meta else _relative_error(old, new)
    return WeightSummary(weight.names[0], tuple(old.shape), rounding.format.name, old.nbytes, new.nbytes, error)


def quantize_weight(weight: Tensor, is_transposed: bool, rounding: Rounding) -> Tensor:
    """Blocks and packing follow the contracted dim. Each expert is a matrix of its own, with its own outer scale."""
    options: dict[str, Any] = {
        "format": rounding.format,
        "block_size": rounding.block_size,
        "scale_rule": rounding.rule,
    }
    rows = weight.mT if is_transposed else weight
    if rows.ndim == 3 and len(rows):
        quantized: Tensor = torch.stack([quantize(expert, **options) for expert in rows])
    else:
        quantized = quantize(rows, **options)
    return quantized.mT if is_transposed else quantized


def _relative_error(old: Tensor, new: Tensor) -> float:
    def values(tensor: Tensor) -> Tensor:
        return tensor.dequantize(torch.float32) if isinstance(tensor, BlockTensor) else tensor.float()

    error = energy = 0.0
    for box in pieces.tiles(old.shape):
        exact = values(window(old, box))
        error += float(values(window(new, box)).sub_(exact).square_().sum())
        energy += float(exact.square().sum())
    return math.sqrt(error / energy) if energy else 0.0
