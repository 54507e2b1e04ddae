"""Running one call by its plan: infer, redistribute, local op, wrap."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ... import spmd
from ..._tensor import BlockTensor
from ...spmd._notation import wrap
from ...spmd._ops import REDUCTION_KINDS
from ..agreement import Groups, agreed
from ..placements import check_shard, coordinate, from_shard, local_box, placed_facts
from ..redistribution import redistribute
from . import statistics, wire
from .calls import Call

_TORCH_KINDS = {"sum": "sum", "avg": "avg", "max": "max", "min": "min", "prod": "product", "any": "max", "all": "min"}


def _substitute(value: Any, replace: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, Tensor):
        return replace(value)
    if isinstance(value, dict):
        return {key: _substitute(item, replace) for key, item in value.items()}
    return type(value)(_substitute(item, replace) for item in value) if type(value) in (list, tuple) else value


def _expressible(tensor: Tensor, mesh: DeviceMesh) -> DTensor:
    """Redistribute to placements that a `DistSpec` can describe. A plain tensor counts as replicated."""
    if not isinstance(tensor, DTensor):
        return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
    placements: list[Placement] = []
    for placement in tensor.placements:
        # A nonlinear Partial, such as max, is reduced now: a local op on it would lose indices and gradients.
        is_known = placement in (Partial("sum"), Partial("avg")) or (
            type(placement) is Shard and placement not in placements
        )
        placements.append(placement if is_known else Replicate())
    return redistributed(tensor, placements)


def groups_to_agree(mesh: DeviceMesh) -> Groups:
    """The groups over which to check a call.

    It is empty under compile, which cannot wait, and on a rank outside the mesh.
    """
    return [] if torch.compiler.is_compiling() or mesh.get_coordinate() is None else mesh.get_all_groups()


def redistributed(tensor: DTensor, placements: Sequence[Placement], by_whole_mesh: bool = True) -> DTensor:
    """Redistribute a DTensor. If that communicates, the ranks first check that they agree on the call.

    The check spans the whole mesh, or with `by_whole_mesh=False` only the mesh dims over which values move.
    """
    if tuple(placements) == tuple(tensor.placements):
        return tensor
    sends = [old != new and not old.is_replicate() for old, new in zip(tensor.placements, placements, strict=True)]
    summing = None if torch.compiler.is_compiling() else wire.innermost.get()
    if any(sends) and (groups := groups_to_agree(tensor.device_mesh)):
        with agreed("rules", groups if by_whole_mesh else list(itertools.compress(groups, sends))) as facts:
            facts |= placed_facts("rules", tensor) | {"the list of new placements": list(placements)}
            facts["the wire"] = summing and summing.fmt and summing.fmt.name
    if summing is None or summing.fmt is None:
        return redistribute(tensor, placements)
    with summing:
        return redistribute(tensor, placements)


def _spec(tensor: DTensor) -> spmd.DistSpec:
    mapping, partial = [-1] * tensor.ndim, {}
    for mesh_dim, placement in enumerate(tensor.placements):
        if isinstance(placement, Shard):
            mapping[placement.dim] = mesh_dim
        elif isinstance(placement, Partial):
            partial[mesh_dim] = placement.reduce_op
    return spmd.DistSpec(tensor.shape, mapping, partial)


def _placements(spec: spmd.DistSpec, mesh: DeviceMesh) -> list[Placement]:
    dims = map(spec.dim_cut_by, range(mesh.ndim))
    return [
        Partial(_TORCH_KINDS[spec.partial[mesh_dim]])
        if mesh_dim in spec.partial
        else Replicate()
        if dim is None
        else Shard(dim)
        for mesh_dim, dim in enumerate(dims)
    ]


def local_as(tensor: DTensor, placements: Sequence[Placement], gradients: Sequence[Placement] | None = None) -> Tensor:
    """The local shard under `placements`.

    To turn a tensor into a Partial sum, rank 0 keeps it and the others hold zeros.
    """
    new = [want.is_partial() and want != have for want, have in zip(placements, tensor.placements, strict=True)]
    reached = [Replicate() if is_new else want for want, is_new in zip(placements, new, strict=True)]
    local = redistributed(tensor, reached).to_local(grad_placements=gradients)
    for placement, is_new, index in zip(placements, new, coordinate("rules", tensor.device_mesh), strict=True):
        if is_new and index and placement in (Partial("sum"), Partial("product")):
            local = torch.where(local.new_zeros((), dtype=torch.bool), local, int(placement == Partial("product")))
    return local


def _gradient_placements(
    plan: spmd.Plan, given: spmd.DistSpec, needed: spmd.DistSpec, mesh: DeviceMesh
) -> list[Placement]:
    """The placements of an operand's gradient: how the ranks' local gradients combine into the whole one."""
    placements = _placements(needed, mesh)
    for mesh_dim, placement in enumerate(placements):
        kinds = [spec.partial.get(mesh_dim) for spec in plan.outputs]
        is_shared_out = any(kinds) or any(mesh_dim in spec.dims_mapping for spec in plan.inputs)
        if placement.is_partial() and given.partial.get(mesh_dim) == needed.partial[mesh_dim]:
            placements[mesh_dim] = Replicate()
        elif not placement.is_shard() and is_shared_out:
            placements[mesh_dim] = Partial("avg" if "avg" in kinds else "sum")
    return placements


class _ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.factor, None


def run_on_meta(func: Any, args: Sequence[Any], kwargs: dict[str, Any], call: Call) -> Any:
    """Run the call on meta tensors of the global shapes, so that all ranks get the same errors and result dtypes."""

    def on_meta(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    if call.op == "dequantize":
        return on_meta(call.operands[0])
    return func(*_substitute(args, on_meta), **_substitute(kwargs, on_meta))


def execute(func: Any, args: Sequence[Any], kwargs: dict[str, Any], call: Call, mesh: DeviceMesh) -> Any:
    sample = run_on_meta(func, args, kwargs, call)
    operands = [_expressible(value, mesh) if isinstance(value, Tensor) else None for value in call.operands]
    specs = [spmd.DistSpec(()) if operand is None else _spec(operand) for operand in operands]
    plan = spmd.infer(call.op, specs, tuple(mesh.shape), **call.attributes)

    shards = [
        value
        if operand is None
        else local_as(operand, _placements(needed, mesh), _gradient_placements(plan, given, needed, mesh))
        for value, operand, given, needed in zip(call.operands, operands, plan.given, plan.inputs, strict=True)
    ]
    # A tensor that is passed twice may be needed in two ways, so shards are handed out in the order of the operands.
    waiting = list(zip(call.operands, shards, strict=True))

    def take(tensor: Tensor) -> Any:
        return waiting.pop(next(index for index, (operand, _) in enumerate(waiting) if operand is tensor))[1]

    if mesh_dims := _reduced_mesh_dims(call, plan):
        results, spec = _reduce(
            call, plan, shards[0], mesh, mesh_dims, sample if isinstance(sample, tuple) else [sample]
        )
        outputs = [spec] * len(results)
    else:
        results = _run_locally(
            lambda: func(*_substitute(args, take), **_substitute(kwargs, take)), call, plan, shards, mesh
        )
        outputs = list(plan.outputs) * (len(results) // len(plan.outputs))  # `max` along a dim gives positions too
    wrapped = [
        from_shard(local, mesh, _placements(spec, mesh), spec.shape)
        for local, spec in zip(results, outputs, strict=True)
    ]
    return type(sample)(wrapped) if isinstance(sample, (tuple, list)) else wrapped[0]


def _run_locally(
    run: Callable[[], Any], call: Call, plan: spmd.Plan, shards: Sequence[Any], mesh: DeviceMesh
) -> list[Tensor]:
    def box(spec: spmd.DistSpec) -> list[tuple[int, int]]:
        return local_box(call.op, spec.shape, mesh, _placements(spec, mesh))

    shapes = [[size for _, size in box(spec)] for spec in plan.outputs]
    if call.op in ("reshape", "view") or (call.op == "pad" and 0 in shapes[0] and shards[0].numel() == 0):
        return [shards[0].reshape(shapes[0])]
    if call.op == "dequantize":
        return [shards[0].dequantize() if isinstance(shards[0], BlockTensor) else shards[0]]
    if call.op == "embedding":
        first, rows = box(plan.inputs[1])[0][0], plan.inputs[1].shape[0]
        return [embed_shard(shards[0], shards[1], first, rows, call.attributes["padding_idx"])]
    # These ops take global positions. If they keep a sharded dim whole, those positions do not apply to the local
    # shard.
    if call.op in ("narrow", "split", "split_with_sizes", "chunk") and [spec.shape for spec in plan.outputs] == [
        plan.inputs[0].shape
    ]:
        return [shards[0].view_as(shards[0])]
    if call.op == "slice":
        cuts = zip(
            plan.inputs[0].dims_mapping, *(call.attributes[name] for name in ("start", "end", "step")), strict=False
        )
        return [shards[0][tuple(slice(*bounds) if mesh_dim == -1 else slice(None) for mesh_dim, *bounds in cuts)]]
    result = run()
    return list(result) if isinstance(result, (tuple, list)) else [result]


def embed_shard(ids: Tensor, table: Tensor, first: int, rows: int, padding: int | None) -> Tensor:
    """Look up `ids` in a shard of rows that starts at `first`. Ids that another rank holds give zeros."""
    if ids.numel() and not 0 <= int(ids.min()) <= int(ids.max()) < rows:
        raise IndexError(f"embedding: the ids run from {int(ids.min())} to {int(ids.max())}; use 0 to {rows - 1}")
    if len(table) == 0:
        return table.sum(0).expand(*ids.shape, -1).clone()
    padding = None if padding is None or not 0 <= padding % rows - first < len(table) else padding % rows - first
    is_mine = (ids >= first) & (ids < first + len(table))
    return F.embedding(torch.where(is_mine, ids - first, 0), table, padding).masked_fill(~is_mine[..., None], 0)


def _reduced_dims(call: Call, rank: int) -> list[int]:
    return sorted(wrap(() if call.attributes["dim"] is None else call.attributes["dim"], rank)) or list(range(rank))


def _reduced_mesh_dims(call: Call, plan: spmd.Plan) -> list[int]:
    """The mesh dims over which a reduction needs more than the same op on each shard."""
    if call.op not in REDUCTION_KINDS or call.op == "sum":
        return []
    mapping = plan.inputs[0].dims_mapping
    return [mapping[dim] for dim in _reduced_dims(call, len(mapping)) if mapping[dim] != -1]


def _reduce(
    call: Call, plan: spmd.Plan, shard: Tensor, mesh: DeviceMesh, mesh_dims: list[int], samples: Sequence[Any]
) -> tuple[list[Tensor], spmd.DistSpec]:
    """The results of a reduction over sharded dims, in the dtypes of `samples`, and their `DistSpec`."""
    source, target, attributes = plan.inputs[0], plan.outputs[0], call.attributes
    dims = _reduced_dims(call, shard.ndim)
    if attributes.get("dtype") is not None:
        shard = shard.to(attributes["dtype"])
    if call.op == "mean":
        if target.partial[mesh_dims[0]] == "avg":
            values = _ScaledGradient.apply(shard.mean(dims, True), 1 / math.prod(map(mesh.size, mesh_dims)))
        else:
            values = shard.sum(dims, True, dtype=torch.promote_types(shard.dtype, torch.float32)) / math.prod(
                source.shape[dim] for dim in dims
            )
        results: Sequence[Tensor] = [values]
    else:
        placements = _placements(source, mesh)
        with agreed(call.op, groups_to_agree(mesh)) as facts:
            check_shard(call.op, shard, source.shape, mesh, placements)
            facts |= {"the shape": tuple(source.shape), "the dtype": shard.dtype, "the list of placements": placements}
            facts |= {**attributes, "dim": dims, "the number of results": len(samples)}
            facts["requires_grad"] = shard.requires_grad and torch.is_grad_enabled()
        box = local_box(call.op, source.shape, mesh, placements)
        ranks = statistics.Ranks(mesh, mesh_dims)
        results = statistics.reduce(call.op, shard, source.shape, box, dims, ranks, attributes, len(samples))
        target = spmd.DistSpec(target.shape, target.dims_mapping)
    results = [
        (values if attributes["keepdim"] else values.squeeze(dims)).to(like.dtype)
        for values, like in zip(results, samples, strict=True)
    ]
    return results, target
