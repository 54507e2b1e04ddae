"""Choosing each weight's format for a budget in bits, by what its errors in each format would cost the model."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._tensor.core import float32_values
from ..._weights.knapsack import FULL, Option, cheapest
from ..._weights.recipe import Recipe, row_order
from ..._weights.rounding import Rounding
from ..weights import Weight
from .calibration import Calibration
from .curvature import INPUT_DAMPING, OUTPUT_DAMPING, Curvature, feedback, is_usable

_MOST_SAMPLES = 8  # A cost is one number, which takes far fewer tokens to measure than a curvature does.
_ROWS = 64  # of each weight are quantized in every format
_HOPELESS = 1e30  # the cost of a format whose range the weight exceeds


class Share(NamedTuple):
    """Weights that must have the same format."""

    weights: Sequence[Weight]
    numel: int
    sizes: Mapping[Rounding, int]  # their bytes in each format that they may have


def byte_budget(op: str, bits: float, shares: Sequence[Share]) -> int:
    """Raises if the formats cannot reach the budget."""
    count = sum(share.numel for share in shares)
    least, most = (sum(end(share.sizes.values()) for share in shares) for end in (min, max))
    if not least <= (budget := bits * count / 8) <= most / FULL:
        low, high = math.ceil(800 * least / count) / 100, math.floor(800 * most / count) / 100
        possible = f"from {low:g} to {high:g}" if low < high else f"{low:g}"
        raise ValueError(f"{op}: {bits:g} bits per weight are out of reach of these weights' formats; use {possible}")
    return math.floor(budget)


def allocate(shares: Sequence[Share], budget: int, calibration: Calibration) -> list[Rounding]:
    """A format for each share."""
    offered = {id(weight): list(share.sizes) for share in shares for weight in share.weights}
    measured: dict[int, dict[Rounding, float]] = {}
    relative: dict[int, dict[Rounding, float]] = {}

    def visit(weight: Weight, curvatures: list[Curvature]) -> None:
        relative[id(weight)] = _relative_costs(weight, offered[id(weight)])
        if costs := _measured_costs(weight, curvatures, offered[id(weight)]):
            measured[id(weight)] = costs

    calls = calibration.calls[:: max(len(calibration.calls) // _MOST_SAMPLES, 1)]
    weights = [weight for share in shares if len(share.sizes) > 1 for weight in share.weights]
    if weights:
        calibration._replace(calls=calls).measure(weights, visit, "measuring sensitivities")
    # A weight that no gradient has reached is taken to be as sensitive as most, for its size.
    ratios = [max(costs.values()) / most for key, costs in measured.items() if (most := max(relative[key].values()))]
    typical = statistics.median(ratios or [1])

    def cost(weight: Weight, rounding: Rounding) -> float:
        key = id(weight)
        value = measured[key][rounding] if key in measured else typical * relative.get(key, {}).get(rounding, 0)
        return value if value < _HOPELESS else _HOPELESS

    lists = [
        [
            Option(size, sum(cost(weight, rounding) for weight in share.weights))
            for rounding, size in share.sizes.items()
        ]
        for share in shares
    ]
    return [list(share.sizes)[index] for share, index in zip(shares, cheapest(lists, budget), strict=True)]


def _matrices(weight: Weight) -> Tensor:
    """A view as [..., out, in]."""
    parameter = weight.parameter.detach()
    return parameter.permute(weight.dims or row_order(parameter.ndim, weight.is_transposed))


def _squared_errors(rows: Tensor, rounding: Rounding) -> Tensor:
    """For each column, the mean over the rows."""
    return (float32_values(Recipe(rounding).apply(rows)) - rows).square().mean(0)


def _relative_costs(weight: Weight, roundings: Sequence[Rounding]) -> dict[Rounding, float]:
    """The squared error relative to the squared values, times their number."""
    matrices = _matrices(weight)
    first = matrices[(0,) * (matrices.ndim - 2)]
    rows = float32_values(first[:: max(len(first) // _ROWS, 1)]).contiguous()
    unit = matrices.numel() / (float(rows.square().mean()) or math.inf)
    return {each: unit * float(_squared_errors(rows, each).mean()) for each in roundings}


def _measured_costs(
    weight: Weight, curvatures: Sequence[Curvature], roundings: Sequence[Rounding]
) -> dict[Rounding, float] | None:
    """What each format's errors will cost after feedback, or None if no gradient has reached the weight."""
    costs, matrices = dict.fromkeys(roundings, 0.0), _matrices(weight)
    for matrix, own in zip(matrices if matrices.ndim == 3 else [matrices], curvatures, strict=False):
        if own.rows is None or not is_usable(own.inputs):
            continue
        # Rows that are drawn in proportion to their importance count the same in the mean.
        totals, count = own.rows.double().cumsum(0), max(_ROWS // len(curvatures), 8)
        quantiles = (torch.arange(count, dtype=totals.dtype, device=totals.device) + 0.5) / count
        places = torch.searchsorted(totals, quantiles * totals[-1])
        rows = float32_values(matrix[places.clamp(max=len(matrix) - 1).to(matrix.device)]).contiguous()
        columns = _place_costs(own.inputs, own.count, INPUT_DAMPING).to(rows.device) * float(totals[-1])
        if is_usable(own.outputs):
            columns *= float(_place_costs(own.outputs, own.count, OUTPUT_DAMPING).mean())
        for rounding in roundings:
            costs[rounding] += float((columns * _squared_errors(rows, rounding)).mean())
    return costs if any(costs.values()) else None


def _place_costs(factor: Tensor, count: int, damping: tuple[float, float]) -> Tensor:
    order = factor.diagonal().argsort(descending=True, stable=True)
    return feedback(factor, order, count, damping).costs[order.argsort()]
