"""The loop that quantizes the weights of a model, with or without calibration.

Quantizing a model has three steps, which every entry point shares:

1. `Choices.choose` picks the weights, and gives each a `Recipe`.
2. `run_jobs` visits them in the order in which the model uses them, and applies GPTQ if there are samples.
3. `Recipe.apply` quantizes one tensor.

`in_memory.py` adapts a model to this loop, and `files/quantize.py` a checkpoint. Without calibration the order does not
matter, so the checkpoint writer and `from_pretrained` (`hf/quantizer.py`) call `Recipe.apply` as each tensor arrives.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from typing import NamedTuple

from torch import Tensor, nn

from ..._formats import PUBLISHED
from ..._weights.recipe import Recipe
from ..weights import Weight
from .calibration import Samples, in_order_of_use
from .gptq import Hessian, quantize_with_gptq

Step = tuple[Weight, list[Hessian] | None]


class Job(NamedTuple):
    """One tensor to quantize. A weight has several if a checkpoint stores its experts or projections apart."""

    weight: Weight  # the parameter of the model that the tensor is, or is a part of
    recipe: Recipe
    read: Callable[[], Tensor]  # the original values
    done: Callable[[Tensor], None]  # receives the result, before the model's parameter is replaced
    expert: int | None = None  # set if the tensor belongs to one expert of a stacked parameter


def run_jobs(
    op: str,
    model: nn.Module,
    jobs: Sequence[Job],
    samples: Samples | None,
    with_progress: Callable[[Iterable[Step], int], Iterable[Step]],
) -> None:
    """Quantize each job's tensor. `with_progress` wraps the steps, one per weight, given their number.

    A result that is a whole parameter replaces it in `model`, so that later layers are calibrated on inputs which
    already carry its error.
    """
    by_weight: dict[int, list[Job]] = {}
    for job in jobs:
        by_weight.setdefault(id(job.weight), []).append(job)
    weights = [own[0].weight for own in by_weight.values()]
    with closing(in_order_of_use(op, model, weights, samples)) as steps:
        for weight, hessians in with_progress(steps, len(weights)):
            for job in by_weight[id(weight)]:
                job.done(result := _quantized(job, hessians))
                if result.shape == weight.parameter.shape and job.recipe.is_transposed == weight.is_transposed:
                    weight.assign(result.to(weight.parameter.dtype))


def _quantized(job: Job, hessians: Sequence[Hessian] | None) -> Tensor:
    values, recipe = job.read(), job.recipe
    if not hessians or recipe.dims:
        return recipe.apply(values)
    # GPTQ keeps only the layout and the outer scales of this first pass, so a scale search would be wasted on it.
    first_pass = recipe.with_rule(PUBLISHED).apply(values)
    own = hessians if job.expert is None else [hessians[job.expert]]
    return quantize_with_gptq(first_pass, values, recipe.is_transposed, own, recipe.rounding.scale_rule)
