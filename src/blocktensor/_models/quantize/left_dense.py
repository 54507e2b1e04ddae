"""Why each matrix of a model is still dense after `quantize_model`."""

import warnings
from collections.abc import Sequence

from torch import nn

from ..adapters import adapter_parameters
from ..weights import CONVOLUTIONS, FEWEST_CHANNELS, Weight, find_weights, holds_quantized, is_quantized
from .choices import Choices
from .summary import SKIPPED, LeftDense


def left_dense(model: nn.Module, weights: Sequence[Weight], choices: Choices) -> tuple[LeftDense, ...]:
    """A row for each dense parameter of two or more dims. `weights` are those that `choices` chose from."""
    adapters, offered = adapter_parameters(model), {id(each.parameter): each for each in weights}
    on_request = {id(each.parameter) for each in find_weights(model, include=["*"])}

    def reason(module: nn.Module, parameter: nn.Parameter) -> str:
        if id(parameter) in adapters:
            return "part of an adapter, or trained with one"
        if (weight := offered.get(id(parameter))) is not None:
            if choices.skips(weight):
                return SKIPPED
            return "newly initialized, so yet to be trained" if weight.is_new else "the mix keeps it dense"
        if id(parameter) in on_request:
            return f"{type(module).__name__} is quantized only if `include` names it"
        if nn.parameter.is_lazy(parameter):
            return "not initialized until the first call"
        if not parameter.is_floating_point() or parameter.element_size() == 1:
            return f"its dtype is {parameter.dtype}"
        if isinstance(module, CONVOLUTIONS):
            return f"a convolution over fewer than {FEWEST_CHANNELS} channels"
        if isinstance(module, nn.Embedding) and module.max_norm is not None:
            return "an embedding with max_norm rewrites its rows"
        return f"how {type(module).__name__} uses it is not known"

    return tuple(
        LeftDense(name, reason(model.get_submodule(name.rpartition(".")[0]), parameter))
        for name, parameter in model.named_parameters()
        if nn.parameter.is_lazy(parameter) or (parameter.ndim > 1 and not is_quantized(parameter))
    )


def warn_if_all_dense(op: str, model: nn.Module, reasons: Sequence[str]) -> None:
    if not holds_quantized(model):
        why = "; ".join(reasons) or "the model has no matrices"
        warnings.warn(f"{op}: nothing was quantized ({why})", stacklevel=3)
