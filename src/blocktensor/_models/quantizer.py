"""Quantizing the weights of a model in place."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._checkpoint.rounding import Rounding
from .._formats import Format
from .._tensor import BlockTensor, quantize
from .._tensor.pieces import boxes, unit_grid, window
from .choices import Choices
from .summary import Summary, WeightSummary
from .weights import Weight, find_weights

_OP = "quantize_model"


def quantize_model(
    model: nn.Module,
    format: str | Format,
    *,
    block_size: int | Sequence[int] | None = None,
    scale_rule: str | None = None,
    skip: str | Iterable[str] = (),
    overrides: Mapping[str, str | Format] | None = None,
    progress: bool | None = None,
) -> Summary:
    """Replace the weights of linear layers, embeddings, `Conv1D` and stacked experts by frozen quantized ones.

    Args:
        model: changed in place. Tied weights stay tied.
        format: for every weight that no pattern names.
        block_size: for `format`, as if each weight were stored [out, in].
        scale_rule: for `format`.
        skip: patterns for weights to leave as they are. A pattern is shell-style, and matches a parameter's dotted
            name or a run of its components: "lm_head", "layers.0", "*_proj".
        overrides: patterns with the format for their weights, at its defaults. The first match counts; `skip` wins.
        progress: whether to show a bar. By default it shows if stderr is a terminal.

    Returns:
        Sizes and errors, which print as a table.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"{_OP}: got a {type(model).__name__}; pass a torch.nn.Module, or use quantize for a tensor")
    choices = Choices(_OP, format, block_size, scale_rule, skip, overrides)
    weights = find_weights(model)
    choices.warn_of_unused(weights)
    before, rows = parameter_bytes(model), []
    for weight in tqdm(
        weights, "quantizing", unit="weight", leave=False, disable=None if progress is None else not progress
    ):
        rows.append(_replace(weight, choices.of(weight)))
    if any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__):
        from .hf_quantizer import attach

        attach(model)
    return Summary(tuple(rows), before, parameter_bytes(model))


def parameter_bytes(model: nn.Module) -> int:
    """What this process holds."""
    parameters = (parameter for parameter in model.parameters() if not nn.parameter.is_lazy(parameter))
    return sum((each.to_local() if hasattr(each, "to_local") else each).nbytes for each in parameters)


def _replace(weight: Weight, rounding: Rounding | None) -> WeightSummary:
    old = weight.parameter.detach()
    if rounding is None:
        return WeightSummary(weight.names[0], tuple(old.shape), None, old.nbytes, old.nbytes, None)
    new = quantize_weight(old, weight.is_transposed, rounding)
    parameter = nn.Parameter(new, requires_grad=False)
    for module, name in weight.slots:
        setattr(module, name, parameter)
    error = None if old.is_meta else _relative_error(old, new)
    return WeightSummary(weight.names[0], tuple(old.shape), rounding.format.name, old.nbytes, new.nbytes, error)


def quantize_weight(weight: Tensor, is_transposed: bool, rounding: Rounding) -> Tensor:
    """Blocks and packing follow the contracted dim. Each expert is a matrix of its own, with its own outer scale."""
    options = rounding._asdict()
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
    for box in boxes(unit_grid(old.shape), range(old.ndim)):
        exact = values(window(old, box))
        error += float(values(window(new, box)).sub_(exact).square_().sum())
        energy += float(exact.square().sum())
    return math.sqrt(error / energy) if energy else 0.0
