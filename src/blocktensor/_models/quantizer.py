"""Quantizing the weights of a model in place."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._formats import Format, check_rule, get_format
from .._tensor import BlockTensor, quantize
from .._tensor.convert import layout_for
from .._tensor.pieces import boxes, unit_grid, window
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
    default = {"format": get_format(_OP, format), "block_size": block_size, "scale_rule": scale_rule}
    _check_options(**default)  # type: ignore[arg-type]
    choices: dict[str, dict[str, Any] | None] = dict.fromkeys([skip] if isinstance(skip, str) else skip)
    for pattern, name in (overrides or {}).items():
        choices.setdefault(pattern, {"format": get_format(_OP, name)})
    weights = find_weights(model)
    for pattern in choices:
        if not isinstance(pattern, str):
            raise TypeError(f"{_OP}: the pattern {pattern!r} is no string; pass patterns such as 'lm_head' or '*_proj'")
        if not any(weight.matches(pattern) for weight in weights):
            warnings.warn(
                f"{_OP}: the pattern {pattern!r} matches no weight; see model.named_parameters()", stacklevel=2
            )

    before, rows = parameter_bytes(model), []
    for weight in tqdm(
        weights, "quantizing", unit="weight", leave=False, disable=None if progress is None else not progress
    ):
        rows.append(_replace(weight, next((choices[p] for p in choices if weight.matches(p)), default)))
    return Summary(tuple(rows), before, parameter_bytes(model))


def _check_options(format: Format, block_size: int | Sequence[int] | None, scale_rule: str | None) -> None:
    """Fail before the first weight has changed."""
    layout_for(_OP, format, (1, 1), block_size)
    check_rule(_OP, format, format.scale_dtype, scale_rule)


def parameter_bytes(model: nn.Module) -> int:
    """What this process holds."""
    parameters = (parameter for parameter in model.parameters() if not nn.parameter.is_lazy(parameter))
    return sum((each.to_local() if hasattr(each, "to_local") else each).nbytes for each in parameters)


def _replace(weight: Weight, options: dict[str, Any] | None) -> WeightSummary:
    old = weight.parameter.detach()
    if options is None:
        return WeightSummary(weight.names[0], tuple(old.shape), None, old.nbytes, old.nbytes, None)
    new = quantize_weight(old, weight.is_transposed, **options)
    parameter = nn.Parameter(new, requires_grad=False)
    for module, name in weight.slots:
        setattr(module, name, parameter)
    error = None if old.is_meta else _relative_error(old, new)
    return WeightSummary(weight.names[0], tuple(old.shape), options["format"].name, old.nbytes, new.nbytes, error)


def quantize_weight(weight: Tensor, is_transposed: bool, format: Format, **options: Any) -> Tensor:
    """Blocks and packing follow the contracted dim. Each expert is a matrix of its own, with its own outer scale."""
    rows = weight.mT if is_transposed else weight
    if rows.ndim == 3 and len(rows):
        quantized: Tensor = torch.stack([quantize(expert, format, **options) for expert in rows])
    else:
        quantized = quantize(rows, format, **options)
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
