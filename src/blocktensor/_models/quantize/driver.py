"""The loop that quantizes the weights of a model, with or without calibration.

Quantizing a model has three steps, which every entry point shares:

1. `Choices.choose` picks the weights, and gives each a `Recipe`. Under a budget, `budget.py` then picks the formats.
2. `run_jobs` visits them, and applies error feedback if there are samples.
3. `Recipe.apply` quantizes one tensor.

`in_memory.py` adapts a model to this loop, and `files/calibrated.py` a checkpoint. Without calibration the order does
not matter, so the checkpoint writer and `from_pretrained` (`hf/quantizer.py`) call `Recipe.apply` as tensors arrive.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..._formats import PUBLISHED
from ..._weights.recipe import Recipe
from ..weights import Weight
from .calibration import Calibration
from .curvature import Curvature, is_usable
from .gptq import quantize_with_gptq


class Job(NamedTuple):
    """One tensor to quantize. A weight has several if a checkpoint stores its experts or projections apart."""

    weight: Weight  # the parameter of the model that the tensor is, or is a part of
    recipe: Recipe
    read: Callable[[], Tensor]  # the original values
    done: Callable[[Tensor], None]  # receives the result
    expert: int | None = None  # set if the tensor belongs to one expert of a stacked parameter


def run_jobs(jobs: Sequence[Job], calibration: Calibration) -> None:
    by_weight: dict[int, list[Job]] = {}
    for job in jobs:
        by_weight.setdefault(id(job.weight), []).append(job)

    def visit(weight: Weight, curvatures: list[Curvature]) -> None:
        for job in by_weight[id(weight)]:
            own = curvatures if job.expert is None else [curvatures[job.expert]]
            job.done(_quantized(job, own, calibration.device))

    calibration.measure([own[0].weight for own in by_weight.values()], visit, "calibrating")


def _quantized(job: Job, curvatures: Sequence[Curvature], device: torch.device | None) -> Tensor:
    values, recipe, parameter = job.read(), job.recipe, job.weight.parameter
    if recipe.dims or not any(is_usable(each.inputs) for each in curvatures):
        return recipe.apply(values)
    if values.shape != parameter.shape or not torch.equal(values.to(parameter.dtype), parameter):
        # transformers has joined, split or reordered the rows while loading, so the output factor is not theirs.
        curvatures = [replace(each, outputs=None) for each in curvatures]
    # Feedback keeps only the layout and the outer scales of this first pass, so a scale search would be wasted on it.
    first_pass = recipe.with_rule(PUBLISHED).apply(values).to(device)
    with torch.autocast(first_pass.device.type, enabled=False):
        return quantize_with_gptq(
            first_pass, values.to(device), recipe.is_transposed, curvatures, recipe.rounding.scale_rule
        )
