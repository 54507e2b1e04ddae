"""Calibrating a checkpoint whose model may be larger than memory.

Files back the model's weights and the results, so the system keeps in memory only those that are in use.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from ..._checkpoint.entries import Checkpoint, Entry, leaf_of, module_of, untied
from ..._checkpoint.errors import CheckpointError
from ..._checkpoint.files.progress import Bar
from ..._checkpoint.files.scratch import on_disk
from ..._checkpoint.requantize import dense_values, quantized_entries, size_in
from ..._checkpoint.target import Target
from ..._weights.recipe import Recipe
from ..._weights.rounding import Rounding
from ..corpus.text import calibration_windows, tokenize
from ..hf import internals, loading
from ..quantize.budget import Share, allocate, byte_budget
from ..quantize.calibration import Calibration
from ..quantize.choices import Choices
from ..quantize.driver import Job, run_jobs
from ..quantize.samples import calls_of, with_own_samples
from ..weights import Weight, find_weights

_OP = "--calibration"


class CalibratedFiles:
    """The two steps of `write_checkpoint` that need the model."""

    def __init__(self, source: Checkpoint, choices: Choices, text: str | None, device: torch.device | None) -> None:
        self._choices, self._device = choices, device
        self._windows: list[Tensor] = []
        if text is not None:
            tokens = tokenize(loading.tokenizer_from(source), text)
            self._windows = calibration_windows(_OP, tokens, loading.skeleton(source).config)
        self._model = loading.model_on_disk(source)

    @cached_property
    def _calibration(self) -> Calibration:
        samples = with_own_samples(_OP, self._model, self._windows, Bar)
        return Calibration(_OP, self._model, calls_of(_OP, self._model, samples), Bar, self._device)

    def _weights_of(self, names: Sequence[str]) -> dict[str, Weight]:
        by_name = {name: weight for weight in find_weights(self._model) for name in weight.names}
        targets = internals.parameter_names(self._model, names)
        return {name: by_name[targets[name]] for name in names if targets.get(name) in by_name}

    def within_budget(self, target: Target, recipes: Mapping[str, Recipe]) -> dict[str, Recipe]:
        """The recipes, with a format that the target holds for each that `Choices` has left open."""
        choices, entries = self._choices, target.source.entries
        assert choices.bits is not None
        weights, unique = self._weights_of(list(recipes)), untied(entries)[0]
        groups, shares = [], []
        for names in _joined(target, weights, list(recipes)):
            # An override for one member of a group decides for all.
            fixed = [recipes[name].rounding for name in names if recipes[name].rounding is not choices.open]
            own = [name for name in names if name in unique] or names[:1]
            sizes = {}
            for rounding in fixed[:1] or choices.candidates(target.budget_formats):
                each = [size_in(target, name, recipes[name]._replace(rounding=rounding)) for name in own]
                if None not in each:
                    sizes[rounding] = sum(filter(None, each))
            if sizes:
                groups.append(names)
                members = {id(weights[name]): weights[name] for name in names if name in weights}
                shares.append(Share(list(members.values()), sum(entries[name].numel for name in own), sizes))
            elif not fixed:
                for name in names:
                    target.notes.add(f"not quantized, as {target.name} holds it in no quantized format", name)
        if not any(share.numel for share in shares):
            raise CheckpointError(f"{target.name} can hold none of these weights quantized; choose another target")
        chosen = allocate(shares, byte_budget("--bits", choices.bits, shares), self._calibration)
        _note_choice(target, groups, shares, chosen)
        fitted = {name: recipe for name, recipe in recipes.items() if recipe.rounding is not choices.open}
        pairs = zip(groups, chosen, strict=True)
        return {name: recipes[name]._replace(rounding=each) for names, each in pairs for name in names} | fitted

    def entries(self, entries: Mapping[str, Entry], recipes: Mapping[str, Recipe]) -> dict[str, Entry]:
        """Like `quantized_entries`, but the results are computed now."""
        results = quantized_entries(entries, recipes)
        firsts: dict[Entry, str] = {}  # tied weights stay tied
        for name in recipes:
            firsts.setdefault(entries[name], name)

        def job(name: str, weight: Weight) -> Job:
            def done(result: Tensor) -> None:
                results[name] = Entry.of(on_disk(result))

            is_one_expert = len(entries[name].shape) < weight.parameter.ndim
            expert = re.search(r"experts\.(\d+)\.", name) if is_one_expert else None
            read = partial(dense_values, entries[name])
            return Job(weight, recipes[name], read, done, int(expert[1]) if expert else None)

        run_jobs([job(*each) for each in self._weights_of(list(firsts.values())).items()], self._calibration)
        return {name: results[firsts[entries[name]]] for name in recipes}


def _joined(target: Target, weights: Mapping[str, Weight], names: Sequence[str]) -> list[list[str]]:
    """The names in groups that need one format: the tensors of one parameter, and those that the target fuses."""
    by_weight = defaultdict(list)
    for name in names:
        by_weight[id(weights[name]) if name in weights else name].append(name)
    group_of = {name: group for group in by_weight.values() for name in group}
    for fused in target.groups(target.source.entries):
        parts = {id(group_of[name]): group_of[name] for name in fused.names if name in group_of}
        if len(parts) > 1:
            joined = [name for part in parts.values() for name in part]
            group_of |= dict.fromkeys(joined, joined)
    return list({id(group): group for group in group_of.values()}.values())


def _note_choice(
    target: Target, groups: Sequence[Sequence[str]], shares: Sequence[Share], chosen: Sequence[Rounding]
) -> None:
    total = sum(share.numel for share in shares)
    counts, kinds, nbytes = Counter[str](), defaultdict[str, Counter[str]](Counter), 0
    for names, share, rounding in zip(groups, shares, chosen, strict=True):
        counts[rounding.format.name] += share.numel
        kinds[rounding.format.name].update(leaf_of(module_of(n) if leaf_of(n) == "weight" else n) for n in names)
        nbytes += share.sizes[rounding]
    target.notes.add(f"the quantized weights take {8 * nbytes / total:.3f} bits each")
    for name, count in counts.most_common():
        members = ", ".join(f"{number} {kind}" for kind, number in kinds[name].most_common())
        target.notes.add(f"{name} for {count / total:.1%} of them: {members}")
