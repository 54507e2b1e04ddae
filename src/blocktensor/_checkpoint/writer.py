"""Writing a checkpoint in any convention: what fits is kept bit for bit, and what does not is refused."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from .._formats import Format, dtype_name
from .._weights.recipe import Recipe
from .._weights.rounding import Rounding
from .conventions import block_fp8, compressed_tensors_target, dense, native
from .conventions.expert_stacks import with_stacks_cut
from .conventions.serving import Serving
from .entries import (
    INPUT_SCALES,
    Checkpoint,
    Entry,
    in_turn,
    is_activation_scale,
    leaf_of,
    module_of,
    natural_order,
    untied,
)
from .errors import CheckpointError, bad_file, brief, refusal
from .files.carried import left_behind
from .files.fields import MAX_TENSORS, json_bytes
from .files.locate import CONFIG, INDEX, WEIGHT_SUFFIXES, WEIGHTS, numbered
from .files.output import check_output, staged
from .files.side_files import write_side_files
from .requantize import fitted_recipes, quantized_entries
from .safetensors.sink import Sink
from .target import Group, Notes, Target

GGUF = "gguf"
DEFAULT_SHARD_SIZE = 5_000_000_000
_TARGETS: dict[str, type[Target]] = {
    each.name: each
    for each in (native.Native, compressed_tensors_target.CompressedTensors, block_fp8.BlockFp8, dense.Dense)
}
# These GGUF types are in most downloads, and few other conventions have them. Another target that cannot hold them
# gets dense weights and a note, where it would refuse any other format.
_DENSE_IF_UNFIT = ("q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs")
_TENSORS_PER_FILE = 50_000  # keeps a header well under its limit
_SURROGATE = re.compile("[\ud800-\udfff]")


class Destination(NamedTuple):
    path: str | os.PathLike[str]
    convention: str | None = None  # by default GGUF for a path that ends in .gguf, and otherwise ours
    overwrite: bool = False
    max_shard_size: int = DEFAULT_SHARD_SIZE
    progress: bool = True
    other_inputs: tuple[Path, ...] = ()  # what the command reads besides the checkpoint, and so may not replace

    @property
    def is_file(self) -> bool:
        return os.fspath(self.path).endswith(WEIGHT_SUFFIXES)

    def checked(self) -> "Destination":
        """Validate the fields, and return a copy with the convention filled in."""
        is_gguf = os.fspath(self.path).endswith(".gguf")
        convention = self.convention or (GGUF if is_gguf else native.NAME)
        if not isinstance(convention, str) or convention not in (*_TARGETS, GGUF):
            raise CheckpointError(f"cannot write the convention {convention!r}; use {', '.join(_TARGETS)} or {GGUF}")
        if is_gguf and convention != GGUF:
            raise bad_file(self.path, f"the name is that of a GGUF file, not of {convention}", "change one of them")
        if self.is_file and not is_gguf and (convention == GGUF or _TARGETS[convention].needs_config):
            cause = f"{convention} is not a lone safetensors file"
            raise bad_file(self.path, cause, "name a .gguf file" if convention == GGUF else "name a folder")
        if type(self.max_shard_size) is not int or self.max_shard_size <= 0:
            raise CheckpointError(f"max_shard_size is {self.max_shard_size!r}; pass a positive number of bytes")
        if not os.fspath(self.path):
            raise CheckpointError("the output's path is empty; name a file or a folder")
        return self._replace(convention=convention)


@contextmanager
def output_for(source: Checkpoint, destination: Destination) -> Iterator[Path]:
    """Yields a draft path to write to, which replaces the destination if the block succeeds."""
    beside = [file for file in source.side_files.values() if isinstance(file, Path)]
    inputs = [*source.inputs, *beside, *destination.other_inputs]
    path = check_output(destination.path, destination.is_file, destination.overwrite, inputs)
    with staged(path, destination.is_file, destination.overwrite, inputs) as draft:
        yield draft


def named_for(model: Checkpoint, destination: Destination) -> Checkpoint:
    """A model from `open_model`, with the tensors that other programs expect at a checked destination.

    The experts of a GGUF file come in stacks, but most families' safetensors files have a tensor for each expert.
    """
    if model.convention != GGUF or model.config is None or destination.convention == GGUF:
        return model
    from .gguf.model import with_experts_apart

    return with_experts_apart(model)


def write_checkpoint(
    source: Checkpoint,
    destination: Destination,
    *,
    recipes: Mapping[str, Recipe] | None = None,
    revise: Callable[[Target, Mapping[str, Recipe]], dict[str, Recipe]] | None = None,
    quantize: Callable[[Mapping[str, Entry], Mapping[str, Recipe]], dict[str, Entry]] = quantized_entries,
    requantize: Format | None = None,
) -> list[str]:
    """Write `source`, and return notes for the user.

    Args:
        recipes: for the weights to quantize on the way, by name.
        revise: changes the recipes once the target is known.
        quantize: makes their new entries, from the source's entries and the recipes as fitted to the convention.
        requantize: the format for other quantized tensors that the convention cannot hold. Without it they are refused.
    """
    destination = destination.checked()
    for name in filter(_SURROGATE.search, source.entries):
        raise CheckpointError(f"the name {brief(name)} is not valid Unicode; rename the tensor")
    with output_for(source, destination) as draft:
        notes = Notes()
        if destination.convention == GGUF:
            from .gguf.target import Gguf  # importing gguf takes a while

            target: Target = Gguf(source, notes)
        else:
            if issubclass(kind := _TARGETS[destination.convention or ""], Serving):
                source, recipes = with_stacks_cut(source, recipes or {}, kind.name)
            target = kind(source, notes)
        if source.activations and target.name != native.NAME:
            notes.add(f"the model's `activations` setting is left out, as {target.name} does not carry it")
        recipes = revise(target, recipes) if revise and recipes else recipes
        fitted = fitted_recipes(target, source.entries, recipes) if recipes else {}
        if recipes and not fitted:
            causes = ", and ".join(notes.lines())
            raise CheckpointError(f"no weight can be quantized ({causes}); choose another target or format")
        entries = natural_order(_fitted(target, quantize(source.entries, fitted), requantize))
        if len(entries) > MAX_TENSORS // 5:
            raise CheckpointError(f"there are {len(entries)} tensors; save at most {MAX_TENSORS // 5} together")
        if destination.convention == GGUF:
            target.write(entries, draft if destination.is_file else draft / "model.gguf", destination.progress)  # type: ignore[attr-defined]
        else:
            _write_safetensors(target, entries, draft, destination)
    return notes.lines()


def dense_notes(checkpoint: Checkpoint) -> list[str]:
    """A note for each GGUF type in the checkpoint that has no format here."""
    _note_dense_types(checkpoint.entries, notes := Notes())
    return notes.lines()


def _note_dense_types(entries: Mapping[str, Entry], notes: Notes) -> None:
    for name, entry in entries.items():
        if entry.stored is not None:
            notes.add(f"GGUF's {entry.stored.type.name} is read as dense", name)


def _fitted(target: Target, fresh: dict[str, Entry], requantize: Format | None) -> dict[str, Entry]:
    """The entries as the target will hold them. Those not in `fresh` are kept, requantized or made dense."""
    source, notes = target.source.entries, target.notes
    entries, misfits, reasons = source | fresh, {}, {}
    if target.name != GGUF or target.source.gguf_metadata is None:  # otherwise their bytes are copied
        _note_dense_types(entries, notes)
    for name, entry in entries.items():
        if entry.layout is None or name in fresh:
            continue
        if reason := target.dense_reason(name, entry, is_fresh=False):
            reasons[name] = reason
        elif reason := target.objection(entry):
            misfits[name] = reason
    groups = target.groups(entries)
    for group in groups:
        names = group.names
        if any(name in reasons for name in names):
            joined = "vLLM joins it to a weight that cannot stay quantized"
            reasons |= {n: joined for n in names if entries[n].layout and n not in misfits and n not in reasons}
        elif any(name in misfits for name in names) or (names[0] not in fresh and _differ(target, group, entries)):
            what = "format or outer scale" if group.shares_outer_scale else "format"
            cause = f"vLLM joins {group.title}, but they differ in {what}"
            misfits |= {name: cause for name in names if name not in misfits}
    if requantize is None:
        # The members of a fused group are all quantized or all dense.
        excused = {name for name in misfits if entries[name].kind in _DENSE_IF_UNFIT and target.name != GGUF}
        excused.update(*(group.names for group in groups if excused.intersection(group.names)))
        for name, reason in misfits.items():
            if name not in excused:
                raise refusal(name, target.name, reason)
        reasons |= {name: f"{target.name} cannot hold it in {entries[name].kind}" for name in misfits}
    if requantize is not None and misfits:
        recipes = dict.fromkeys(misfits, Recipe(Rounding(requantize)))
        again = quantized_entries(entries, fitted_recipes(target, entries, recipes))
        entries |= again
        fresh = fresh | again
        for name in again:
            notes.add(f"rounded again, to {again[name].kind}", name)
        reasons |= {
            name: f"it fits neither in {entries[name].kind} nor in {requantize.name}"
            for name in misfits
            if name not in again
        }
    twins: dict[Entry, Entry] = {}
    for name, reason in reasons.items():
        if entries[name].layout is not None:
            entries[name] = twins.setdefault(entries[name], entries[name].dense())
            notes.add(f"dequantized to {dtype_name(entries[name].dtype)}, as {reason}", name)
    return _with_usable_scales(target, entries, {name for name in fresh if fresh[name].kind != source[name].kind})


def _differ(target: Target, group: Group, entries: Mapping[str, Entry]) -> bool:
    members = [entries[name] for name in group.names]
    if len(set(map(target.scheme, members))) > 1:
        return True
    return group.shares_outer_scale and len(set(map(target.outer_scale, members))) > 1


def _with_usable_scales(target: Target, entries: dict[str, Entry], reformatted: set[str]) -> dict[str, Entry]:
    """Drop the activation scales that the target cannot store, and those made for a format that a weight has lost."""
    weights = {name: f"{module_of(name)}.weight" for name in entries if is_activation_scale(name)}
    unusable = {name for name, weight in weights.items() if leaf_of(name) in INPUT_SCALES and weight in reformatted}
    target.prepare({name: entry for name, entry in entries.items() if name not in unusable})
    for name, weight in weights.items():
        if name in unusable or not target.keeps(name, entries.get(weight)):
            target.notes.add(f"left out, as {target.name} has no use for this activation scale here", name)
            del entries[name]
    return entries


def _write_safetensors(target: Target, entries: dict[str, Entry], draft: Path, destination: Destination) -> None:
    source, folder = target.source, draft.parent if destination.is_file else draft
    unique, ties = untied(entries)
    if not target.keeps_ties:
        is_implied = (source.config or {}).get("tie_word_embeddings")
        entries = {
            name: entry for name, entry in entries.items() if not (is_implied and "lm_head" in name and name in ties)
        }
        unique, ties = entries, {}
    files: list[Path] = []
    places: dict[str, int] = {}
    total = 0
    with ExitStack() as cleanup:
        sink = Sink(folder, cleanup)

        def finish() -> None:
            files.append(draft if destination.is_file else folder / f"{len(files)}.part")
            own_ties = {name: twin for name, twin in ties.items() if twin in sink.tensors}
            sink.write(files[-1], target.metadata(list(sink.tensors), own_ties))

        for name, tensor in in_turn(unique, "writing", destination.progress):
            parts = target.flatten(name, tensor)
            size = sum(part.nbytes for part in parts.values())
            is_full = sink.nbytes + size > destination.max_shard_size or len(sink.tensors) > _TENSORS_PER_FILE
            if is_full and sink.tensors and not destination.is_file:
                finish()
                sink = Sink(folder, cleanup)
            for clash in parts.keys() & places.keys() or (parts.keys() - {name}) & entries.keys():
                raise CheckpointError(f"the name {brief(clash)} is needed for a part of {brief(name)}; rename one")
            sink.add(parts)
            places |= dict.fromkeys(parts, len(files))
            total += size
            del tensor, parts
        finish()
    if destination.is_file:
        return
    names = [WEIGHTS] if len(files) == 1 else [numbered("model", place + 1, len(files)) for place in range(len(files))]
    for file, name in zip(files, names, strict=True):
        file.rename(folder / name)
    if len(files) > 1:
        weight_map = {name: names[place] for name, place in places.items()}
        (folder / INDEX).write_bytes(json_bytes({"metadata": {"total_size": total}, "weight_map": weight_map}))
    write_config(source, target.settings(entries), folder, target.needs_config)
    if source.files and source.config is not None and source.convention != GGUF:
        for name in left_behind(source.files[0].parent, source.files):
            if (source.files[0].parent / name).resolve() != Path(destination.path).expanduser().resolve():
                target.notes.add("not copied, as it holds other weights or too many files", name)


def write_config(source: Checkpoint, settings: object, folder: Path, is_needed: bool = False) -> None:
    if source.config is not None or is_needed:
        config = (source.config or {}) | ({"quantization_config": settings} if settings else {})
        (folder / CONFIG).write_bytes(json_bytes(config))
    write_side_files(source.side_files, folder)
