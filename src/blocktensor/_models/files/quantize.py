"""Quantizing a model from one checkpoint to another. Without calibration, only one tensor is in memory at a time."""

import importlib.util
import re
import warnings
from collections.abc import Iterable, Mapping
from functools import partial

from torch import Tensor

from ..._checkpoint.entries import Checkpoint, Entry
from ..._checkpoint.errors import bad_file
from ..._checkpoint.files.progress import Bar
from ..._checkpoint.requantize import dense_values, quantized_entries
from ..._checkpoint.target import Notes
from ..._checkpoint.writer import Destination, write_checkpoint
from ..._tensor.core import LOGICAL_DTYPES
from ..._weights.recipe import Recipe
from ..corpus.text import calibration_windows, tokenize
from ..quantize.choices import Choices
from ..quantize.driver import Job, Step, run_jobs
from ..weights import Weight, find_weights


def quantize_files(
    source: Checkpoint, destination: Destination, choices: Choices, text: str | None = None
) -> list[str]:
    """Write the quantized model, and return notes for the user. Calibrating on `text` loads the whole model."""
    recipes = {weight.names[0]: recipe for weight, recipe in choices.choose(_weights_in(source))}
    if not recipes:
        raise bad_file(source.path, "it has no weight to quantize", "check the model and the patterns of --skip")
    notes = Notes()
    for name in recipes:
        if source.entries[name].layout or source.entries[name].stored:
            notes.add("already quantized, so the errors of both formats add up", name)
    quantize = quantized_entries if text is None else partial(_calibrated_entries, source, text)
    return notes.lines() + write_checkpoint(source, destination, recipes=recipes, quantize=quantize)


def _weights_in(checkpoint: Checkpoint) -> list[Weight]:
    """The tensors that hold the weights which `quantize_model` would find.

    Each has its name in the file first, and then its names in the model, so that a pattern may match either.
    """
    matrices = {
        name: entry
        for name, entry in checkpoint.entries.items()
        if entry.dtype in LOGICAL_DTYPES and len(entry.shape) > 1
    }
    if checkpoint.config is not None and importlib.util.find_spec("transformers"):
        from ..hf import internals, loading

        if loading.is_known(checkpoint):
            model, weights = loading.skeleton(checkpoint), []
            by_name = {name: weight for weight in find_weights(model) for name in weight.names}
            for name, target in internals.parameter_names(model, matrices).items():
                if weight := by_name.get(target):
                    shape, whole = matrices[name].shape, tuple(weight.parameter.shape)
                    is_transposed_on_load = shape != whole and shape == (*whole[:-2], *whole[:-3:-1])
                    # An expert that has a tensor of its own is stored [out, in], like a linear layer.
                    is_transposed = len(shape) == len(whole) and weight.is_transposed != is_transposed_on_load
                    weights.append(Weight(is_transposed, [name, *weight.names], weight.slots))
            return weights
    if checkpoint.config is not None:
        warnings.warn(
            "transformers does not have this model, so each matrix named weight is taken as [out, in]", stacklevel=1
        )
    return [
        Weight(False, [name])
        for name, entry in matrices.items()
        if len(entry.shape) == 2 and (checkpoint.config is None or name.endswith("weight"))
    ]


def _calibrated_entries(
    source: Checkpoint, text: str, entries: Mapping[str, Entry], recipes: Mapping[str, Recipe]
) -> dict[str, Entry]:
    """Like `quantized_entries`, but with GPTQ, so the results are computed now and held in memory."""
    from ..hf import internals, loading

    op = "--calibration"
    samples = calibration_windows(op, tokenize(loading.tokenizer_from(source), text), loading.skeleton(source).config)
    model = loading.model_from(source)
    targets, results = internals.parameter_names(model, recipes), quantized_entries(entries, recipes)

    def job(weight: Weight, name: str) -> Job:
        def done(result: Tensor) -> None:
            results[name] = Entry.of(result)

        is_one_expert = len(entries[name].shape) < weight.parameter.ndim
        expert = re.search(r"experts\.(\d+)\.", name) if is_one_expert else None
        read = partial(dense_values, entries[name])
        return Job(weight, recipes[name], read, done, int(expert[1]) if expert else None)

    def with_progress(steps: Iterable[Step], count: int) -> Iterable[Step]:
        return Bar(steps, desc="calibrating", total=count, unit="weight")

    jobs = [
        job(weight, name) for weight in find_weights(model) for name in recipes if targets.get(name) in weight.names
    ]
    run_jobs(op, model, jobs, samples, with_progress)
    twins: dict[Entry, Entry] = {}  # tied weights stay tied
    return {name: twins.setdefault(entries[name], result) for name, result in results.items()}
