"""Quantizing and sharding a model from file to file, a tensor at a time."""

import importlib.util
import re
import warnings
from collections.abc import Mapping
from contextlib import closing
from functools import partial

from .._checkpoint import ranks
from .._checkpoint.conventions.native import Native
from .._checkpoint.entries import Checkpoint, Entry
from .._checkpoint.errors import bad_file
from .._checkpoint.files.progress import Bar
from .._checkpoint.target import Notes
from .._checkpoint.writer import Destination, output_for, write_checkpoint, write_config
from .._models.corpus.text import calibration_windows, tokenize
from .._models.quantize.calibration import in_order_of_use
from .._models.quantize.choices import Choices
from .._models.quantize.gptq import with_feedback
from .._models.weights import Weight, find_weights
from .._tensor.core import LOGICAL_DTYPES


def _weights_in(checkpoint: Checkpoint) -> dict[str, Weight]:
    """Those that `quantize_model` would find, by their names in the files."""
    matrices = {
        name: entry
        for name, entry in checkpoint.entries.items()
        if entry.dtype in LOGICAL_DTYPES and len(entry.shape) > 1
    }
    if checkpoint.config is not None and importlib.util.find_spec("transformers"):
        from .._models.hf import internals, loading

        if loading.is_known(checkpoint):
            model, weights = loading.skeleton(checkpoint), {}
            by_name = {name: weight for weight in find_weights(model) for name in weight.names}
            for name, target in internals.parameter_names(model, matrices).items():
                if weight := by_name.get(target):
                    shape, whole = matrices[name].shape, tuple(weight.parameter.shape)
                    is_turned = shape != whole and shape == (*whole[:-2], *whole[:-3:-1])
                    # An expert with a tensor of its own is a linear layer.
                    is_transposed = len(shape) == len(whole) and weight.is_transposed != is_turned
                    weights[name] = Weight(is_transposed, [name, *weight.names])
            return weights
    if checkpoint.config is not None:
        warnings.warn(
            "transformers does not have this model, so each matrix named weight is taken as [out, in]", stacklevel=1
        )
    return {
        name: Weight(False, [name])
        for name, entry in matrices.items()
        if len(entry.shape) == 2 and (checkpoint.config is None or name.endswith("weight"))
    }


def quantize_files(
    source: Checkpoint, destination: Destination, choices: Choices, text: str | None = None
) -> list[str]:
    """With the `text` to calibrate on, the whole model is loaded. Returns notes for the user."""
    weights = _weights_in(source)
    choices.warn_of_unused(list(weights.values()))
    chosen = {name: weight.is_transposed for name, weight in weights.items() if choices.of(weight)}
    if not chosen:
        raise bad_file(source.path, "it has no weight to quantize", "check the model and the patterns of --skip")
    notes = Notes()
    for name in chosen:
        if source.entries[name].layout or source.entries[name].stored:
            notes.add("already quantized, so the errors of both formats add up", name)
    improve = None if text is None else partial(_calibrated, source, chosen, choices.default.scale_rule, text)
    return notes.lines() + write_checkpoint(
        source, destination, weights=chosen, rounding=choices.default, improve=improve
    )


def _calibrated(
    source: Checkpoint, is_transposed: Mapping[str, bool], rule: str | None, text: str, fresh: dict[str, Entry]
) -> dict[str, Entry]:
    from .._models.hf import internals, loading

    samples = calibration_windows(
        "--calibration", tokenize(loading.tokenizer_from(source), text), loading.skeleton(source).config
    )
    model = loading.model_from(source)
    targets, result = internals.parameter_names(model, fresh), dict(fresh)
    sources = {id(w): (w, [name for name in fresh if targets.get(name) in w.names]) for w in find_weights(model)}
    weights = [weight for weight, names in sources.values() if names]
    with closing(in_order_of_use("--calibration", model, weights, samples)) as steps:
        for weight, moments in Bar(steps, desc="calibrating", total=len(weights), unit="weight"):
            for name in sources[id(weight)][1]:
                tensor = fresh[name].read()
                if moments:
                    expert = re.search(r"experts\.(\d+)\.", name) if tensor.ndim < weight.parameter.ndim else None
                    own = [moments[int(expert[1])]] if expert else moments
                    tensor = with_feedback(tensor, source.entries[name].read(), is_transposed[name], own, rule)
                result[name] = Entry.of(tensor)
                if tensor.shape == weight.parameter.shape and is_transposed[name] == weight.is_transposed:
                    weight.assign(tensor.to(weight.parameter.dtype))  # so that later layers make up for its errors
    twins: dict[Entry, Entry] = {}
    return {name: twins.setdefault(fresh[name], entry) for name, entry in result.items()}


def shard_files(source: Checkpoint, destination: Destination, count: int) -> None:
    """One file per rank, cut as `parallelize` cuts."""
    from .._models.hf import internals, loading
    from .._models.parallel.plan import module_styles, parameter_cuts

    if destination.is_file:
        raise bad_file(destination.path, "shards need a folder", "name one")
    model = loading.skeleton(source)
    try:
        planned = parameter_cuts(model, module_styles(model, count, None))
    except ValueError:
        raise bad_file(source.path, f"{type(model).__name__} has no tensor-parallel plan", "run it whole") from None
    sources: dict[str, list[str]] = {}
    for name, target in internals.parameter_names(model, source.entries).items():
        sources.setdefault(target, []).append(name)
    cuts: dict[str, ranks.Cut] = {}
    for target in planned.keys() & sources.keys():
        cut, names, whole = planned[target], sources[target], tuple(model.get_parameter(target).shape)
        shapes = {source.entries[name].shape for name in names}
        if len(whole) == 3 and cut.pairs in (None, (2, -1)) and len(names) == whole[0] * (2 if cut.pairs else 1):
            # A tensor for each expert, with gate and up apart.
            whole = tuple(size // 2 if cut.pairs and dim == cut.dim else size for dim, size in enumerate(whole))[1:]
            cut = cut._replace(dim=cut.dim - 1, pairs=None)
        elif len(names) > 1:
            continue
        # What transformers rearranges in other ways stays whole, and is cut when it is loaded.
        if shapes == {whole}:
            spans = [cut.spans(whole[cut.dim], count, rank) for rank in range(count)]
            cuts |= dict.fromkeys(names, ranks.Cut(cut.dim, spans))
    with output_for(source, destination) as folder:
        ranks.write(source, cuts, count, folder, destination.progress)
        write_config(source, Native(source, Notes()).settings(source.entries), folder)
