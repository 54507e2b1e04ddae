"""Tensor parallelism. Parameters become DTensors, and each sharded module computes on its local shards."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ... import _torch
from ..._distributed.agreement import Facts, agreed, grid_facts, tensor_facts
from ..._distributed.placements import all_sum, chunk_span, coordinate, from_shard
from ..._distributed.rules.execute import embed_shard
from ..._tensor import BlockTensor
from ..._tensor.act_order import ActOrderTensor
from .plan import (
    EMBEDDING,
    EXPERTS,
    GATHERED,
    LINEAR_STYLES,
    REPLICATED,
    ParameterCut,
    expert_cuts,
    module_styles,
    parameter_cuts,
    with_act_order,
)

_OP = "parallelize"


def shard_model(
    model: nn.Module, mesh: DeviceMesh, plan: Mapping[str, str] | None, whole: nn.Module | None = None
) -> None:
    """Shard `model` in place.

    If it was loaded from one rank's file, pass the full model on the meta device as `whole`. Parameters that are
    smaller than in `whole` are taken to be shards already.
    """
    coordinate(_OP, mesh)
    if mesh.ndim != 1:
        raise ValueError(f"{_OP}: the mesh has shape {tuple(mesh.shape)}; pass one of its dims, such as mesh['tp']")
    with agreed(_OP, [mesh.get_group()]) as facts:
        if not isinstance(model, nn.Module):
            raise TypeError(f"{_OP}: got a {type(model).__name__}; pass a torch.nn.Module")
        if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
            raise ValueError(f"{_OP}: the model is already sharded; call it once, and before fully_shard")
        whole = model if whole is None else whole
        styles = module_styles(whole, mesh.size(), plan)
        act_order = [name for name, each in model.named_parameters() if isinstance(each, ActOrderTensor)]
        try:
            styles = with_act_order(styles, act_order)
        except ValueError as error:
            raise ValueError(f"{_OP}: {error}") from None
        facts |= _parameter_facts(model, whole) | {f"the style of {path}": style for path, style in styles.items()}
        cuts = parameter_cuts(whole, styles)
        originals = {name: model.get_parameter(name) for name in cuts}
        done: dict[int, nn.Parameter] = {}  # by the id of a tied weight
        for name, old in originals.items():
            if id(old) not in done:
                shard = _sharded(old.detach(), whole.get_parameter(name).shape, mesh, cuts[name])
                done[id(old)] = nn.Parameter(shard, old.requires_grad)

    for name, old in originals.items():
        path, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(path), leaf, done[id(old)])

    for path, style in styles.items():
        module = model.get_submodule(path)
        if style == EXPERTS:
            twin = copy.copy(module)
            _torch.own_parameters(twin)
            module.forward = partial(_experts, module, twin, mesh, expert_cuts(module))
        elif style == EMBEDDING:
            module.forward = partial(_embedding, module, mesh)
        elif style == GATHERED:
            module.forward = partial(_gathered, module, mesh)
        elif style == REPLICATED:
            for parameter in filter(lambda each: each.requires_grad, module.parameters()):
                parameter.register_hook(partial(all_sum, mesh=mesh, mesh_dims=[0]))
        else:
            module.forward = partial(_columns if LINEAR_STYLES[style] == 0 else _rows, module, mesh, style)


def _parameter_facts(model: nn.Module, whole: nn.Module) -> Facts:
    """What the ranks must agree on.

    Parameters that are already shards differ by rank in shape and grid, so not those.
    """
    facts: Facts = {}
    shapes = {name: tuple(parameter.shape) for name, parameter in whole.named_parameters(remove_duplicate=False)}
    for name, parameter in model.named_parameters():
        owner = f"{name}'s"
        facts |= tensor_facts(parameter, owner) | {f"{owner} shape": shapes.get(name)}
        if model is whole and isinstance(parameter, BlockTensor):
            facts |= grid_facts(parameter._layout, owner)
    return facts


def _sharded(local: Tensor, shape: torch.Size, mesh: DeviceMesh, cut: ParameterCut) -> DTensor:
    """The DTensor of one parameter.

    If one dim holds both gate and up (`cut.pairs`), each rank needs a slice of both, which `Shard` cannot express. So
    the DTensor splits that dim in two, and its local shard is a view of the rank's concatenated slices.
    """
    dim, pairs = cut
    spans = cut.spans(shape[dim], mesh.size(), mesh.get_local_rank())
    size = sum(length for _, length in spans)
    if local.shape == shape:
        pieces = [local.narrow(dim, *span) for span in spans]
        local = pieces[0].clone() if len(pieces) == 1 else torch.cat(pieces, dim)
    elif local.shape != (*shape[:dim], size, *shape[dim + 1 :]):
        raise ValueError(f"{_OP}: {tuple(local.shape)} is not this rank's shard of {tuple(shape)}; shard it again")
    local = local.to(mesh.device_type)
    if pairs is None:
        return from_shard(local, mesh, [Shard(dim)], shape)
    split = [size // 2 if n == -1 else n for n in pairs]
    whole = (*shape[:dim], *(shape[dim] // 2 if n == -1 else n for n in pairs), *shape[dim + 1 :])
    return from_shard(local.unflatten(dim, split), mesh, [Shard(dim + pairs.index(-1))], whole)


def _local(parameter: Any) -> Any:
    return parameter.to_local() if isinstance(parameter, DTensor) else parameter


def _shared(value: Any, mesh: DeviceMesh) -> Any:
    """Mark a replicated input of a sharded computation, so that backward sums its gradient over the ranks."""
    if not (isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()):
        return value
    summed = DTensor.from_local(value, mesh, [Replicate()])
    return summed.to_local(grad_placements=[Partial()])


def _columns(module: Any, mesh: DeviceMesh, style: str, input: Tensor) -> Tensor:
    output = F.linear(_shared(input, mesh), _local(module.weight), _local(module.bias))
    if style == "colwise":
        return output
    return from_shard(output, mesh, [Shard(output.ndim - 1)], (*output.shape[:-1], module.out_features)).full_tensor()


def _gathered(module: Any, mesh: DeviceMesh, input: Tensor) -> Tensor:
    whole = from_shard(input, mesh, [Shard(input.ndim - 1)], (*input.shape[:-1], module.in_features)).full_tensor()
    return _columns(module, mesh, "colwise_gather_output", whole)


def _rows(module: Any, mesh: DeviceMesh, style: str, input: Tensor) -> Tensor:
    if style == "rowwise_split_input":
        input = _shared(input, mesh).narrow(-1, *chunk_span(module.in_features, mesh.size(), mesh.get_local_rank()))
    output = all_sum(F.linear(input, _local(module.weight)), mesh, [0])
    return output if module.bias is None else output + module.bias


def _embedding(module: Any, mesh: DeviceMesh, input: Tensor) -> Tensor:
    first, _ = chunk_span(module.num_embeddings, mesh.size(), mesh.get_local_rank())
    return all_sum(
        embed_shard(input, _local(module.weight), first, module.num_embeddings, module.padding_idx), mesh, [0]
    )


def _experts(
    module: Any, twin: nn.Module, mesh: DeviceMesh, cuts: Mapping[str, ParameterCut], *args: Any, **kwargs: Any
) -> Tensor:
    """Run the module's own forward on `twin`, a shallow copy that gets the local shards as its parameters."""
    shards = {}
    for name, (dim, pairs) in cuts.items():
        local = _local(getattr(module, name))
        shards[name] = local if pairs is None else local.flatten(dim, dim + 1)
    if (bias := getattr(module, "down_proj_bias", None)) is not None:
        shards["down_proj_bias"] = _shared(bias, mesh) * (mesh.get_local_rank() == 0)
    inputs = tuple(_shared(arg, mesh) for arg in args), {key: _shared(arg, mesh) for key, arg in kwargs.items()}
    return all_sum(torch.func.functional_call(twin, shards, *inputs), mesh, [0])
