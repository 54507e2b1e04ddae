"""`train.convert`: which modules of a model follow a recipe."""

import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from .._models.weights import experts_are_transposed, find_weights, is_quantized, matches
from .layers import Converted, Experts, Intercepted, Linear, converted_class
from .operands import ALL_DENSE, describe
from .recipe import BUILT_IN, Recipe, get_recipe

M = TypeVar("M", bound=nn.Module)
_OP = "convert"


class _Layer(NamedTuple):
    kind: type[Converted]
    weights: list[str]
    is_transposed: bool


def _layer_of(module: nn.Module, stacks: list[str]) -> _Layer | None:
    """`stacks` names the module's parameters that hold experts."""
    classes = [each for each in type(module).__mro__ if not issubclass(each, Converted)]
    is_conv1d = any(each.__name__ == "Conv1D" for each in classes)
    if is_conv1d or isinstance(module, nn.Linear):
        owner = next(each for each in classes if "forward" in vars(each))
        return _Layer(
            Linear if owner is nn.Linear or owner.__name__ == "Conv1D" else Intercepted, ["weight"], is_conv1d
        )
    if not stacks:
        return None
    has_interface = all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed"))
    if has_interface and {*stacks} == {"gate_up_proj" if module.has_gate else "up_proj", "down_proj"}:
        return _Layer(Experts, stacks, experts_are_transposed(module))
    return _Layer(Intercepted, stacks, False)


def _obstacle(module: nn.Module, layer: _Layer, parent: nn.Module | None) -> str | None:
    if isinstance(parent, nn.MultiheadAttention):
        return "MultiheadAttention does not call its layers"
    if parametrize.is_parametrized(module):
        return "they are parametrized"
    if "forward" in vars(module):
        return "a hook has replaced their forward method"
    weights = [getattr(module, name) for name in layer.weights]
    if any(map(nn.parameter.is_lazy, weights)):
        return "they are lazy, and have not run yet"
    if any(is_quantized(each) or not each.is_floating_point() or each.element_size() == 1 for each in weights):
        return "their weights are not dense floats"
    return None


def _patterns(skip: Any) -> list[str]:
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"{_OP}: the pattern {pattern!r} is no string; pass patterns such as 'lm_head' or '*_proj'")
    return patterns


def convert(model: M, recipe: str | Recipe, *, skip: str | Iterable[str] = ()) -> M:
    """Make a model's linear layers and stacked experts run all three matmuls on quantized operands. Returns `model`.

    The model is changed in place. Its parameters stay the same dense tensors under the same names, so optimizers and
    checkpoints work as before. A layer that has already been converted gets the new recipe. See docs/recipes.md.

    Args:
        model: Any module, or a single layer.
        recipe: "mxfp8", "nvfp4", "fp8", "int8", or a `Recipe`.
        skip: Shell-style patterns for the weights to leave as they are, such as "lm_head" or "layers.3". A pattern
            matches a parameter's dotted name, or any run of its components.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"{_OP}: the model is a {type(model).__name__}; pass a torch.nn.Module")
    recipe, patterns = get_recipe(_OP, recipe), _patterns(skip)
    stacks: dict[nn.Module, dict[str, None]] = {}
    for weight in find_weights(model):
        for module, name in weight.slots if weight.parameter.ndim == 3 else ():
            stacks.setdefault(module, {})[name] = None
    modules, paths = dict(model.named_modules(remove_duplicate=False)), dict[nn.Module, list[str]]()
    for path, module in modules.items():
        paths.setdefault(module, []).append(path)

    chosen, unused, left = [], dict.fromkeys(patterns), dict[str, list[str]]()
    for module, places in paths.items():
        if (layer := _layer_of(module, [*stacks.get(module, ())])) is None:
            continue
        names = []
        for name in layer.weights:
            hits = [each for each in patterns if any(matches(f"{path}.{name}".lstrip("."), each) for path in places)]
            unused = {pattern: None for pattern in unused if pattern not in hits}
            names += [] if hits else [name]
        if names and (reason := _obstacle(module, layer, modules.get(places[0].rpartition(".")[0]))):
            left.setdefault(reason, []).append(places[0] or type(module).__name__)
        elif names:
            chosen.append((module, layer, names))
    notes = [f"{', '.join(names[:3])}{', ...' * (len(names) > 3)} ({reason})" for reason, names in left.items()]
    if not chosen:
        apart = f", apart from {' and '.join(notes)}" if notes else " outside skip=" if patterns else ""
        raise ValueError(f"{_OP}: the model has no linear layers or experts{apart}; pass one with dense layers")
    for pattern in unused:
        warnings.warn(f"{_OP}: the pattern {pattern!r} matches no layer; see model.named_parameters()", stacklevel=2)
    for note in notes:
        warnings.warn(f"{_OP}: these layers are left as they are: {note}; name them in skip=", stacklevel=2)

    descriptions = describe(recipe)
    for module, layer, names in chosen:
        if not isinstance(module, Converted):
            module.__class__ = converted_class(layer.kind, type(module))
            vars(module)["weight_recipes"] = dict.fromkeys(layer.weights, ALL_DENSE)
        vars(module).update(
            weight_recipes=vars(module)["weight_recipes"] | dict.fromkeys(names, descriptions),
            weights_are_transposed=layer.is_transposed,
            recipe_name=next((name for name, each in BUILT_IN.items() if each == recipe), "custom"),
        )
    return model
