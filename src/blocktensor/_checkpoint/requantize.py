"""Quantizing the weights of a checkpoint for a target convention. Each is quantized only when it is read."""

from collections.abc import Mapping, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from .._formats import PUBLISHED, SEARCH
from .._weights.recipe import Recipe, amax, row_order
from .._weights.rounding import Rounding
from .entries import Entry
from .errors import CheckpointError, brief
from .target import Target


def fitted_recipes(target: Target, entries: Mapping[str, Entry], recipes: Mapping[str, Recipe]) -> dict[str, Recipe]:
    """The recipes, adapted to the target's scale types, row lengths and fused groups.

    Weights that the target stores dense are left out, with a note. Raises if it cannot hold a recipe's format.
    """
    fitted, dense, schemes = {}, {}, {}
    for name, recipe in recipes.items():
        fitted[name] = recipe._replace(dtype=entries[name].dtype, adapt=target.own_form)
        planned = _quantized(entries[name], fitted[name])
        own = planned.kind
        if fallback := target.fallback(planned):
            # The two formats have no scale rule in common by name.
            rule = recipe.rounding.scale_rule if recipe.rounding.scale_rule in (SEARCH, PUBLISHED) else None
            fitted[name] = fitted[name]._replace(rounding=Rounding(fallback[0], None, rule))
            planned = _quantized(entries[name], fitted[name])
        schemes[name] = target.scheme(planned)
        if reason := target.dense_reason(name, planned, is_fresh=True):
            dense[name] = reason
        elif reason := target.objection(planned):
            raise CheckpointError(f"{brief(name)} cannot go to {target.name}: {reason}; choose another format")
        elif fallback:
            target.notes.add(f"{planned.kind} in place of {own}, as {fallback[1]}", name)
    for group in target.groups(entries):
        members = [name for name in group.names if name in fitted and name not in dense]
        if len(members) < len(group.names):
            dense |= dict.fromkeys(members, "vLLM joins it to a weight that is not quantized with it")
        elif len({schemes[name] for name in members}) > 1:
            cause = f"vLLM joins {group.title}, but their formats or blocks would differ"
            raise CheckpointError(f"{brief(members[0])} cannot go to {target.name}: {cause}; give them the same")
        elif group.shares_outer_scale:
            shared_amax = cache(partial(_largest, [entries[name] for name in members]))
            fitted |= {name: fitted[name]._replace(shared_amax=shared_amax) for name in members}
    for name, reason in dense.items():
        target.notes.add(f"not quantized, as {reason}", name)
    return {name: recipe for name, recipe in fitted.items() if name not in dense}


def size_in(target: Target, name: str, recipe: Recipe) -> int | None:
    """The bytes of a weight of the target's source under a recipe, or None if it cannot be held in that format."""
    entry = target.source.entries[name]
    planned = _quantized(entry, recipe._replace(dtype=entry.dtype, adapt=target.own_form))
    is_unfit = target.dense_reason(name, planned, is_fresh=True) or target.objection(planned)
    return None if is_unfit else target.stored_bytes(planned)


def quantized_entries(entries: Mapping[str, Entry], recipes: Mapping[str, Recipe]) -> dict[str, Entry]:
    """A new entry for each of the `fitted_recipes`. Tied weights stay tied."""
    twins: dict[Entry, Entry] = {}
    return {name: twins.setdefault(entries[name], _quantized(entries[name], each)) for name, each in recipes.items()}


def dense_values(entry: Entry) -> Tensor:
    """Read an entry. A quantized one is decoded to float32, which is exact."""
    return entry.read() if entry.layout is None else entry.read().dequantize(torch.float32)


def _quantized(source: Entry, recipe: Recipe) -> Entry:
    # The entry is transposed back, not the tensor: a view that is empty or 1 x 1 would lose its packed dim.
    order, upright = row_order(len(source.shape), recipe.is_transposed), recipe._replace(is_transposed=False)
    shape = tuple(source.shape[dim] for dim in order)
    layout, _ = upright.plan(shape)
    rows = Entry(shape, source.dtype, layout, lambda: upright.apply(dense_values(source).permute(order)))
    return rows.permuted(order)


def _largest(entries: Sequence[Entry]) -> Tensor:
    return torch.stack([amax(dense_values(entry)) for entry in entries if entry.numel]).amax()
