"""The `activations` key of a saved model's quantization config, as docs/file-format.md specifies it."""

from typing import Any

from torch import nn

from ..._checkpoint.conventions import native
from ..._checkpoint.files.fields import field, items
from ..._formats import Format, get_format
from ..quantize.activations import quantized_layers, round_inputs, round_inputs_of, rounder_of

_OP = "activations"


def describe(model: nn.Module) -> list[dict[str, object]]:
    """The layers that quantize their inputs, in a group for each format."""
    groups: dict[Format, dict[str, nn.Module]] = {}
    for name, module in model.named_modules():
        if (rounder := rounder_of(module)) is not None:
            groups.setdefault(rounder.format, {})[name] = module
    usual = set(quantized_layers(model))
    return [
        {"format": native.format_json(fmt)} | ({} if set(layers.values()) == usual else {"modules": list(layers)})
        for fmt, layers in groups.items()
    ]


def restore(model: Any, settings: object) -> None:
    """`settings` is a result of `describe`, or the one format of a `BlockTensorConfig`."""
    if isinstance(settings, (str, Format)):
        return round_inputs(model, get_format(_OP, settings))
    # The same files load with or without a head, and so with or without this prefix.
    prefix = f"{model.base_model_prefix}."
    by_name = {name.removeprefix(prefix): module for name, module in model.named_modules()}
    for group in items({_OP: settings}, _OP, dict):
        fmt = native.format_of(field(group, "format", dict))
        if "modules" not in group:
            round_inputs(model, fmt)
        for name in items(group, "modules", str, ()):
            if (module := by_name.get(name.removeprefix(prefix))) is not None:
                round_inputs_of(module, fmt)
    return None
