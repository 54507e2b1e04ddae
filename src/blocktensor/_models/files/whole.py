"""Checking that what a command has read from another program's files is a whole model, before it is written."""

import importlib.util
import warnings

import torch

from ..._checkpoint.conventions import dense, mlx, native
from ..._checkpoint.entries import Checkpoint
from ..._checkpoint.errors import bad_file, brief


def check_whole(model: Checkpoint) -> None:
    """Raise if some weights of a result of `open_model` are in a form that we do not know.

    They would be copied as they are, and the output would load with random weights in their place, or not at all.
    """
    if model.config is None or model.convention in (dense.NAME, native.NAME):
        return
    for name, entry in model.entries.items():
        is_codes = entry.dtype == torch.uint32 or (entry.dtype.itemsize == 1 and entry.dtype != torch.bool)
        if is_codes and entry.layout is None and len(entry.shape) in (2, 3):
            raise bad_file(model.path, f"{brief(name)} holds {entry.kind} codes in a layout that is unknown to us")
    if model.convention == mlx.NAME:
        _check_against_transformers(model)


def _check_against_transformers(model: Checkpoint) -> None:
    """MLX rearranges each family in its own way."""
    unchecked = "MLX may have rearranged this model's tensors, and transformers does not have it to check them against"
    if importlib.util.find_spec("transformers") is None:
        return warnings.warn(unchecked, stacklevel=1)
    from ..hf import internals, loading

    if not loading.is_known(model):
        return warnings.warn(unchecked, stacklevel=1)
    skeleton = loading.skeleton(model)
    state, targets = skeleton.state_dict(), internals.parameter_names(skeleton, model.entries)
    ties, present = skeleton.all_tied_weights_keys, set(targets.values())
    present |= {name for pair in ties.items() if present.intersection(pair) for name in pair}
    misfits = {name for name, own in targets.items() if own == name and model.entries[name].shape != state[name].shape}
    for name in sorted(state.keys() - present | misfits):
        raise bad_file(model.path, f"MLX has left out {brief(name)}, or stores it in a way that we do not know")
