"""Cutting stacked experts into a matrix each, which is the only form in which servers take them quantized.

Llama 4 is a special case. Its stacks are [experts, in, out], and transformers expects a matrix for each expert in
compressed-tensors, even a dense one, but stacks in every other convention.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial
from itertools import count
from operator import itemgetter

import torch
from torch import Tensor

from ..._weights.recipe import Recipe
from .. import structure
from ..derived import alike, derived, permuted
from ..entries import Checkpoint, module_of, natural_order
from ..errors import bad_file, brief
from . import compressed_tensors

_GATE_UP, _DOWN = "experts.gate_up_proj", "experts.down_proj"
_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_TRANSPOSED = [0, 2, 1]


def _is_llama4(model: Checkpoint, convention: str) -> bool:
    return convention == compressed_tensors.NAME and (model.config or {}).get("model_type") in ("llama4", "llama4_text")


def with_stacks_cut(
    source: Checkpoint, recipes: Mapping[str, Recipe], convention: str
) -> tuple[Checkpoint, dict[str, Recipe]]:
    """Cut the stacks that are or will be quantized, if the model's loaders take the matrices."""
    entries, fitted, is_llama4 = dict(source.entries), dict(recipes), _is_llama4(source, convention)
    pairs = [(name, name.removesuffix(_GATE_UP) + _DOWN) for name in entries if name.endswith(_GATE_UP)]
    pairs = [pair for pair in pairs if all(name in entries and len(entries[name].shape) == 3 for name in pair)]
    if not is_llama4:
        pairs = [pair for pair in pairs if any(name in recipes or entries[name].layout for name in pair)]
        pairs = list(filter(structure.describe_model(source).separable.issuperset, pairs)) if pairs else []
    read = lru_cache(maxsize=2)(lambda entry: entry.read())  # a layer's experts are written one after another
    for name in (name for pair in pairs for name in pair):
        whole, recipe = entries.pop(name), fitted.pop(name, None)
        whole = permuted(whole, _TRANSPOSED) if is_llama4 else whole
        stack, projections = replace(whole, read=partial(read, whole)), _PROJECTIONS[name.rpartition(".")[2]]
        rows = stack.shape[1] // len(projections)
        for expert in range(stack.shape[0] if stack.numel else 0):
            for place, projection in enumerate(projections):
                part = f"{module_of(name)}.{expert}.{projection}.weight"
                entries[part] = derived(itemgetter((expert, slice(place * rows, (place + 1) * rows))), stack)
                if recipe is not None:
                    fitted[part] = recipe._replace(is_transposed=False)
    return replace(source, entries=natural_order(entries)) if pairs else source, fitted


def with_llama4_stacked(source: Checkpoint) -> Checkpoint:
    """Llama 4 in compressed-tensors, with the stacks that its model has. Any other checkpoint stays as it is."""
    if not _is_llama4(source, source.convention):
        return source
    entries, first = dict(source.entries), ".0.down_proj.weight"
    for module in [name.removesuffix(first) for name in entries if name.endswith(f".experts{first}")]:
        total = next(expert for expert in count() if f"{module}.{expert}.down_proj.weight" not in entries)
        for stack, projections in _PROJECTIONS.items():
            names = [f"{module}.{expert}.{each}.weight" for expert in range(total) for each in projections]
            parts = [entries.pop(name) for name in names if name in entries]
            if len(parts) < len(names) or len({part.shape for part in parts}) > 1 or len(parts[0].shape) != 2:
                raise bad_file(source.path, f"the experts of {brief(module)} differ in their matrices")
            upright = derived(partial(_stacked, len(projections)), *alike(parts))
            entries[f"{module}.{stack}"] = permuted(upright, _TRANSPOSED)
    return replace(source, entries=natural_order(entries))


def _stacked(per_expert: int, *matrices: Tensor) -> Tensor:
    return torch.stack([torch.cat(matrices[i : i + per_expert]) for i in range(0, len(matrices), per_expert)])
