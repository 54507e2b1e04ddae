"""Quantizing the weights of a model in place, with a summary of their sizes and errors."""

import math
from collections.abc import Callable, Container

from torch import Tensor, nn
from tqdm.auto import tqdm

from ..._grid import pieces
from ..._packed.blocks import window
from ..._tensor.core import float32_values
from ..._weights.mixes import BUDGET_FORMATS
from ..._weights.recipe import Recipe
from ..weights import Weight, find_weights, parameter_bytes
from .budget import Share, allocate, byte_budget
from .calibration import Calibration
from .choices import Choices
from .driver import Job, run_jobs
from .left_dense import left_dense
from .samples import Samples, calls_of
from .summary import Summary, WeightSummary


def quantize_in_place(
    model: nn.Module,
    choices: Choices,
    samples: Callable[[], Samples] | None,
    bar: Callable[..., tqdm],
    new: Container[int] = (),
) -> Summary:
    """`new` has the ids of the parameters that have yet to be trained. A budget needs samples."""
    weights, bytes_before = find_weights(model, choices.include), parameter_bytes(model)
    for weight in weights:
        weight.is_new = id(weight.parameter) in new
    rows = {id(weight): _skipped_row(weight) for weight in weights}

    def job(weight: Weight, recipe: Recipe) -> Job:
        def read() -> Tensor:  # looked up late, so that each dense weight is freed as soon as it is replaced
            return weight.parameter.detach()

        def done(new: Tensor) -> None:
            error = None if new.is_meta else relative_error(read(), new)
            name = recipe.rounding.format.name
            rows[id(weight)] = rows[id(weight)]._replace(format=name, bytes_after=new.nbytes, error=error)
            weight.assign(new.to(weight.parameter.dtype))

        return Job(weight, recipe, read, done)

    chosen = choices.choose(weights)
    if samples is None:
        for each in bar([job(*each) for each in chosen], desc="quantizing", unit="weight"):
            each.done(each.recipe.apply(each.read()))
    else:
        shares = [_share(choices, *each) for each in chosen] if choices.bits is not None else []
        budget = byte_budget(choices.op, choices.bits, shares) if choices.bits is not None and shares else None
        calibration = Calibration(choices.op, model, calls_of(choices.op, model, samples()), bar)
        if budget is not None:
            pairs = zip(chosen, allocate(shares, budget, calibration), strict=True)
            chosen = [(weight, recipe._replace(rounding=rounding)) for (weight, recipe), rounding in pairs]
        run_jobs([job(*each) for each in chosen], calibration)
    return Summary(tuple(rows.values()), bytes_before, parameter_bytes(model), left_dense(model, weights, choices))


def _share(choices: Choices, weight: Weight, recipe: Recipe) -> Share:
    shape, is_open = weight.parameter.shape, recipe.rounding is choices.open
    roundings = choices.candidates(BUDGET_FORMATS) if is_open else [recipe.rounding]
    return Share([weight], shape.numel(), {each: recipe._replace(rounding=each).nbytes(shape) for each in roundings})


def _skipped_row(weight: Weight) -> WeightSummary:
    old = weight.parameter.detach()
    return WeightSummary(weight.names[0], tuple(old.shape), None, old.nbytes, old.nbytes, None)


def relative_error(old: Tensor, new: Tensor) -> float:
    error = energy = 0.0
    for box in pieces.tiles(old.shape):
        exact = float32_values(window(old, box))
        error += float((float32_values(window(new, box)) - exact).square_().sum())
        energy += float(exact.square().sum())
    return math.sqrt(error / energy) if energy else 0.0
