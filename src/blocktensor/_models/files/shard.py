"""Sharding a model's checkpoint for tensor parallelism, a tensor at a time."""

from ..._checkpoint import ranks
from ..._checkpoint.conventions.native import Native
from ..._checkpoint.entries import Checkpoint
from ..._checkpoint.errors import CheckpointError, bad_file
from ..._checkpoint.target import Notes
from ..._checkpoint.writer import Destination, output_for, write_config


def shard_files(source: Checkpoint, destination: Destination, count: int) -> None:
    """Write one file per rank, with the shards that `parallelize` would give that rank."""
    from ..hf import internals, loading
    from ..parallel.plan import module_styles, parameter_cuts, with_act_order

    if destination.is_file:
        raise bad_file(destination.path, "shards need a folder", "name one")
    model = loading.skeleton(source)
    try:
        styles = module_styles(model, count, None)
    except ValueError:
        raise bad_file(source.path, f"{type(model).__name__} has no tensor-parallel plan", "run it whole") from None
    sources: dict[str, list[str]] = {}
    for name, target in internals.parameter_names(model, source.entries).items():
        sources.setdefault(target, []).append(name)
    act_order = [target for target, names in sources.items() if any(source.entries[n].sorted_layout for n in names)]
    try:
        planned = parameter_cuts(model, with_act_order(styles, act_order))
    except ValueError as error:
        raise CheckpointError(f"{source.path}: {error}") from None
    cuts: dict[str, ranks.Cut] = {}
    for target in planned.keys() & sources.keys():
        cut, names, whole = planned[target], sources[target], tuple(model.get_parameter(target).shape)
        shapes = {source.entries[name].shape for name in names}
        if len(whole) == 3 and cut.pairs in (None, (2, -1)) and len(names) == whole[0] * (2 if cut.pairs else 1):
            # The model stacks its experts, but the file has a tensor per expert, with gate and up apart.
            whole = tuple(size // 2 if cut.pairs and dim == cut.dim else size for dim, size in enumerate(whole))[1:]
            cut = cut._replace(dim=cut.dim - 1, pairs=None)
        elif len(names) > 1:
            continue
        # A tensor that transformers rearranges in any other way is stored whole, and sharded when it is loaded.
        if shapes == {whole}:
            spans = [cut.spans(whole[cut.dim], count, rank) for rank in range(count)]
            cuts |= dict.fromkeys(names, ranks.Cut(cut.dim, spans))
    with output_for(source, destination) as folder:
        ranks.write(source, cuts, count, folder, destination.progress)
        write_config(source, Native(source, Notes()).settings(source.entries), folder)
