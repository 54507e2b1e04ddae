"""Comparing the ranks' arguments to torch's own `distribute_tensor` and `redistribute`.

The collectives that these run see only one mesh dim, and shards that are already padded to one size. There, 95 columns
look like 96, and an error in one row of a mesh would leave the other rows waiting. So we look up the call's arguments.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._ops.table import Table
from ..._tensor import BlockTensor
from ..._tensor.core import is_traced
from ..agreement import Facts, agreed, format_facts, tensor_facts
from . import frames

TABLE = Table()


def _before_distribute_tensor(tensor: BlockTensor) -> Any:
    """`distribute_tensor` has no hook. It first meets the tensor by asking for `is_leaf`, before its own checks."""
    call = frames.distribute_tensor_call()
    if call is not None and call.source is not None and call.mesh.get_coordinate() is not None:
        from torch.distributed.tensor import Replicate, Shard

        with agreed("distribute_tensor", [] if is_traced(tensor) else call.mesh.get_all_groups()) as facts:
            placements = [Replicate()] * call.mesh.ndim if call.placements is None else call.placements
            facts |= tensor_facts(tensor)
            facts["the list of placements"] = [
                Shard(each.dim + tensor.ndim) if type(each) is Shard and each.dim < 0 else each for each in placements
            ]
            facts |= {"src_data_rank": call.source, "is_leaf": tensor.is_leaf, "is_meta": tensor.is_meta}
    return NotImplemented


def _redistribution_facts(call: frames.Redistribution) -> Facts:
    from ..placements import check_shard

    if call.shard is not None:
        check_shard("redistribute", call.shard, call.shape, call.mesh, call.source)
    return {
        "the whole shape": tuple(call.shape),
        "the list of placements": list(call.source),
        "the list of new placements": list(call.target),
    }


def _check_redistribution(call: frames.Redistribution, shard: BlockTensor) -> None:
    """Compare over all the mesh dims that are gathered. With only one, the exchange of headers does that."""
    pairs = enumerate(zip(call.source, call.target, strict=True))
    gathered = [dim for dim, (old, new) in pairs if old != new and not (old.is_replicate() or old.is_partial())]
    if len(gathered) > 1 and not is_traced(shard):
        with agreed("redistribute", [call.mesh.get_group(dim) for dim in gathered]) as facts:
            facts |= _redistribution_facts(call) | format_facts(shard) | {"the dtype": shard.dtype}


def describer(shard: BlockTensor, with_shape: bool = True, **arguments: int) -> Callable[[], Facts]:
    """What the ranks must agree on in a collective, with the facts of the redistribution that it may be a step of."""
    call = frames.redistribution()
    if call is not None:
        _check_redistribution(call, shard)

    def describe() -> Facts:
        own = tensor_facts(shard) if with_shape else format_facts(shard) | {"the dtype": shard.dtype}
        return {**(_redistribution_facts(call) if call else {}), **own, **arguments}

    return describe


TABLE.shortcut(Tensor.is_leaf.__get__, _before_distribute_tensor)  # type: ignore[attr-defined]
