"""Quantizing a model from one checkpoint to another. Without calibration, only one tensor is in memory at a time."""

import importlib.util
import warnings

import torch

from ..._checkpoint.entries import Checkpoint
from ..._checkpoint.errors import bad_file
from ..._checkpoint.target import Notes
from ..._checkpoint.writer import Destination, write_checkpoint
from ..._tensor.core import LOGICAL_DTYPES
from ..quantize.choices import Choices
from ..weights import Weight, find_weights


def quantize_files(
    source: Checkpoint,
    destination: Destination,
    choices: Choices,
    calibrates: bool = False,
    text: str | None = None,
    device: torch.device | None = None,
) -> list[str]:
    """Write the quantized model, and return notes for the user. Calibration takes `text`, or the model's own."""
    recipes = {weight.names[0]: recipe for weight, recipe in choices.choose(_weights_in(source))}
    if not recipes:
        raise bad_file(source.path, "it has no weight to quantize", "check the model and the patterns of --skip")
    notes = Notes()
    for name in recipes:
        if source.entries[name].layout or source.entries[name].stored:
            notes.add("already quantized, so the errors of both formats add up", name)
    if not calibrates:
        return notes.lines() + write_checkpoint(source, destination, recipes=recipes)
    from .calibrated import CalibratedFiles  # this imports transformers

    files = CalibratedFiles(source, choices, text, device)
    revise = None if choices.bits is None else files.within_budget
    return notes.lines() + write_checkpoint(source, destination, recipes=recipes, revise=revise, quantize=files.entries)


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
