"""Describing a checkpoint's model to the writer, from its skeleton in transformers."""

import importlib.util
import re
from typing import Any

import torch
from torch import nn

from ..._checkpoint.entries import Checkpoint, module_of
from ..._checkpoint.errors import CheckpointError
from ..._checkpoint.structure import Structure
from ..weights import find_weights, is_pretrained_model

_IN_A_STACK = re.compile(r"(^|\.)\d+\.")
_TOWERS = ("vision_config", "audio_config")


def describe_model(checkpoint: Checkpoint) -> Structure:
    if "model_type" not in (checkpoint.config or {}) or not importlib.util.find_spec("transformers"):
        return Structure()
    from ..hf import internals, loading

    try:
        model = loading.skeleton(checkpoint)
    except CheckpointError:  # the model has code of its own, or only a part of it is saved
        return Structure()
    matrices = {name: entry for name, entry in checkpoint.entries.items() if len(entry.shape) > 1}
    parameters, state = internals.parameter_names(model, matrices), model.state_dict()
    linear = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    weights = find_weights(model)
    experts = dict.fromkeys(module_of(weight.names[0]) for weight in weights if weight.parameter.ndim == 3)
    tied = {module_of(name) for weight in weights if len(weight.names) > 1 for name in weight.names}
    towers, filled = _towers(model), set(map(module_of, parameters.values()))

    modules, not_linear, outlying = {}, set(), set()
    for name, parameter in parameters.items():
        module = module_of(parameter)
        modules[name] = [module]
        if matrices[name].numel > state[parameter].numel():  # transformers splits it, as a fused q, k and v
            modules[name] += [each for each in linear if module_of(each) == module_of(module) and each not in filled]
        if module in tied or not (module in linear or module in experts):
            not_linear.add(name)
        elif module.startswith(towers) or not _IN_A_STACK.search(module):
            outlying.add(name)
    kept = {module for name in parameters.keys() - not_linear - outlying for module in modules[name]}
    stacks = {
        f"{module_of(name)}.0.{'down' if name.endswith('down_proj') else 'gate'}_proj.weight": name
        for name, parameter in parameters.items()
        if module_of(parameter) in experts and matrices[name].shape == state[parameter].shape
    }
    restacked = internals.parameter_names(model, stacks)
    subclasses = {name for name, module in linear.items() if not internals.has_fp8_form(module)}
    return Structure(
        modules,
        [*linear, *experts],
        frozenset(not_linear),
        frozenset(outlying),
        frozenset(name for matrix, name in stacks.items() if restacked.get(matrix) == parameters[name]),
        frozenset(name for name, each in modules.items() if internals.is_kept_in_float32(model, each[0])),
        frozenset(name for name, each in modules.items() if each[0] in subclasses),
        model.base_model_prefix,
        _needs_plain_weights(model, [linear[name] for name in kept & linear.keys()]),
    )


def _towers(model: Any) -> tuple[str, ...]:
    """The prefixes of the encoders that feed images or sound to a language model."""
    if not model.can_generate():
        return ()
    parts: dict[str, Any] = {name: module for name, module in model.named_modules() if is_pretrained_model(module)}
    kinds = {type(getattr(part.config, key, None)) for part in parts.values() for key in _TOWERS}
    return tuple(f"{name}." for name, part in parts.items() if type(part.config) in kinds)


def _needs_plain_weights(model: Any, layers: list[nn.Linear]) -> bool:
    """Try the initialization that ends `from_pretrained`, on layers without a `weight`. That spoils the skeleton."""
    for layer in layers:
        del layer.weight
    try:
        with torch.device("meta"):
            model.initialize_weights()
    except Exception as error:  # any other failure comes from the meta device, and says nothing
        return isinstance(error, AttributeError) and "weight" in str(error)
    return False
