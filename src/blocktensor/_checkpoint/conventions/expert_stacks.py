"""Cutting stacked experts into a matrix each, which is the only form in which servers take them quantized."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial
from operator import itemgetter

from ..._weights.recipe import Recipe
from .. import structure
from ..derived import derived
from ..entries import Checkpoint, Entry, natural_order

_GATE_UP, _DOWN = "experts.gate_up_proj", "experts.down_proj"


def with_stacks_cut(source: Checkpoint, recipes: Mapping[str, Recipe]) -> tuple[Checkpoint, dict[str, Recipe]]:
    """Cut the stacks that are or will be quantized, if the model's loader stacks such matrices again."""
    entries, recipes = dict(source.entries), dict(recipes)
    pairs = [(name, name.removesuffix(_GATE_UP) + _DOWN) for name in entries if name.endswith(_GATE_UP)]
    pairs = [pair for pair in pairs if pair[1] in entries and any(n in recipes or entries[n].layout for n in pair)]
    separable = structure.describe_model(source).separable if pairs else frozenset()
    read = lru_cache(maxsize=2)(lambda entry: entry.read())  # a layer's experts are written one after another

    def cut(name: str, rows: Mapping[str, slice]) -> None:
        whole, recipe = entries.pop(name), recipes.pop(name, None)
        stack: Entry = replace(whole, read=partial(read, whole))
        for expert in range(stack.shape[0]):
            for projection, span in rows.items():
                part = f"{name.rpartition('.')[0]}.{expert}.{projection}.weight"
                entries[part] = derived(itemgetter((expert, span)), stack)
                if recipe is not None:
                    recipes[part] = recipe

    for gate_up, down in filter(separable.issuperset, pairs):
        half = entries[gate_up].shape[1] // 2
        cut(gate_up, {"gate_proj": slice(half), "up_proj": slice(half, None)})
        cut(down, {"down_proj": slice(None)})
    return replace(source, entries=natural_order(entries)), recipes
