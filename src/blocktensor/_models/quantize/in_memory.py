"""Quantizing the weights of a model in place, with a summary of their sizes and errors."""

import math
from collections.abc import Container, Iterable

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..._grid import pieces
from ..._packed.blocks import window
from ..._tensor import BlockTensor
from ..._weights.recipe import Recipe
from ..weights import Weight, find_weights, parameter_bytes
from .calibration import Samples
from .choices import Choices
from .driver import Job, Step, run_jobs
from .left_dense import left_dense
from .summary import Summary, WeightSummary


def quantize_in_place(
    model: nn.Module, choices: Choices, samples: Samples | None, progress: bool | None, new: Container[int] = ()
) -> Summary:
    """`new` has the ids of the parameters that have yet to be trained."""
    weights, bytes_before = find_weights(model, choices.include), parameter_bytes(model)
    for weight in weights:
        weight.is_new = id(weight.parameter) in new
    rows = {id(weight): _skipped_row(weight) for weight in weights}

    def job(weight: Weight, recipe: Recipe) -> Job:
        def read() -> Tensor:  # looked up late, so that each dense weight is freed as soon as it is replaced
            return weight.parameter.detach()

        def done(new: Tensor) -> None:
            error = None if new.is_meta else _relative_error(read(), new)
            name = recipe.rounding.format.name
            rows[id(weight)] = rows[id(weight)]._replace(format=name, bytes_after=new.nbytes, error=error)

        return Job(weight, recipe, read, done)

    def with_progress(steps: Iterable[Step], count: int) -> Iterable[Step]:
        is_hidden = None if progress is None else not progress
        return tqdm(steps, "quantizing", count, unit="weight", leave=False, disable=is_hidden)

    run_jobs(choices.op, model, [job(*chosen) for chosen in choices.choose(weights)], samples, with_progress)
    return Summary(tuple(rows.values()), bytes_before, parameter_bytes(model), left_dense(model, weights, choices))


def _skipped_row(weight: Weight) -> WeightSummary:
    old = weight.parameter.detach()
    return WeightSummary(weight.names[0], tuple(old.shape), None, old.nbytes, old.nbytes, None)


def _relative_error(old: Tensor, new: Tensor) -> float:
    def values(tensor: Tensor) -> Tensor:
        return tensor.dequantize(torch.float32) if isinstance(tensor, BlockTensor) else tensor.float()

    error = energy = 0.0
    for box in pieces.tiles(old.shape):
        exact = values(window(old, box))
        error += float(values(window(new, box)).sub_(exact).square_().sum())
        energy += float(exact.square().sum())
    return math.sqrt(error / energy) if energy else 0.0
