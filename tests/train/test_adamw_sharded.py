"""`train.AdamW` on DTensors gives the bytes that it gives on one process, and resumes on any mesh."""

import copy
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.placement_types import _StridedShard

import blocktensor as bt
from blocktensor import train

from .optimizers import MOMENTS, assert_same, parameters, run, snapshot

SHAPES = [(5, 301), (2, 64), (1, 1), (6, 20, 3, 3), (50, 6)]


def placed_like(values, parameter):
    values = values.to(parameter.dtype)
    if not isinstance(parameter, DTensor):
        return values
    return distribute_tensor(values, parameter.device_mesh, parameter.placements, src_data_rank=None)


def distributed(values, mesh, placements):
    return [
        nn.Parameter(distribute_tensor(each.detach().clone(), mesh, placements, src_data_rank=None)) for each in values
    ]


def compare_shards(optimizer, whole):
    """Each rank's shards have the values, and so the scales, of the same part of the whole."""
    for ours, theirs in zip(*(each.param_groups[0]["params"] for each in (optimizer, whole)), strict=True):
        assert_same(ours.to_local(), placed_like(theirs.detach(), ours).to_local())
        for name in MOMENTS:
            moment, wanted = optimizer.state[ours][name], whole.state[theirs][name].dequantize()
            assert isinstance(moment.to_local(), bt.BlockTensor)
            assert_same(moment.to_local().dequantize(), placed_like(wanted, moment).to_local())


def same_as_whole(mesh, placements, bits, shapes, backend="cpu"):
    dtype = torch.float32 if bits == 8 else torch.bfloat16
    whole = run(train.AdamW(parameters(shapes, dtype), lr=0.01, state_bits=bits), range(3))
    optimizer = train.AdamW(distributed(parameters(shapes, dtype), mesh, placements), lr=0.01, state_bits=bits)
    with bt.backend(backend):
        run(optimizer, range(3), placed_like)
    compare_shards(optimizer, whole)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(
    ("mesh", "placements", "shapes"),
    [
        ("3", [Shard(0)], [*SHAPES, (301,), (2,)]),
        ("4", [Shard(1)], SHAPES),
        ("2", [Shard(2)], [(3, 20, 3, 3), (2, 3, 67)]),
        ("2", [Replicate()], [(3, 40), ()]),
        ("2x2", [Shard(0), Shard(1)], SHAPES),
        ("2x2", [Shard(1), Shard(1)], SHAPES),
        ("2x2", [Replicate(), Shard(0)], [(301,), (50, 6)]),
        ("2x2", [_StridedShard(0, split_factor=2), Shard(0)], [(300,), (12, 40)]),  # FSDP2 with tensor parallelism
        ("2", [_StridedShard(0, split_factor=3)], [(288,), (12, 40)]),  # shards with gaps
    ],
    ids=str,
)
@pytest.mark.covering
def test_the_bytes_do_not_depend_on_the_mesh(ranks, mesh, placements, shapes, bits):
    ranks.run(same_as_whole, mesh, placements, bits, shapes)


def test_the_reference_on_shards(ranks):
    ranks.run(same_as_whole, "3", [Shard(1)], 4, SHAPES, "reference")


def collectives(mesh, shapes):
    optimizer = run(train.AdamW(distributed(parameters(shapes), mesh, [Shard(0)])), [0], placed_like)
    with CommDebugMode() as mode:
        optimizer.step()
    return mode.get_total_counts()


def test_only_cut_blocks_need_a_collective_and_all_share_one(ranks):
    assert ranks.run(collectives, "2", [(7, 100), (512,)]) == 0
    assert ranks.run(collectives, "2", [(7, 100), (100,), (300,), (50, 6)]) == 1


def partial_gradients(mesh):
    def as_terms(values, parameter):
        return DTensor.from_local(values / 2, mesh, [Partial()])

    optimizer = run(train.AdamW(distributed(parameters(SHAPES), mesh, [Replicate()])), range(2), as_terms)
    compare_shards(optimizer, run(train.AdamW(parameters(SHAPES)), range(2)))


def test_partial_gradients_are_summed(ranks):
    ranks.run(partial_gradients, "2")


def setup(mesh, bits):
    """A model whose shards are uneven, empty, and cut through blocks, and its optimizer. With no mesh, it is whole."""
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Linear(131, 301), nn.Linear(5, 50), nn.Conv2d(20, 2, 3)])
    model = model if mesh is None else fully_shard(nn.Sequential(*model), mesh=mesh)
    return model, train.AdamW(model.parameters(), lr=0.01, state_bits=bits)


def save(mesh, bits, folder):
    model, optimizer = setup(mesh, bits)
    run(optimizer, range(2), placed_like)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=folder, process_group=mesh.get_group())


def resume(mesh, bits, folder):
    model, optimizer = setup(mesh, bits)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", bt.GridWarning)
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(state, checkpoint_id=folder, process_group=mesh and mesh.get_group(), no_dist=mesh is None)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    run(optimizer, [2, 3], placed_like)
    whole = run(setup(None, bits)[1], range(4))
    assert_same(snapshot(optimizer), snapshot(whole)) if mesh is None else compare_shards(optimizer, whole)


@pytest.mark.parametrize(
    ("bits", "first", "second"), [pytest.param(8, "2", "3", marks=pytest.mark.slow), (4, "3", "4")]
)
def test_a_checkpoint_resumes_on_another_world_size(ranks, tmp_path, bits, first, second):
    ranks.run(save, first, bits, tmp_path)
    ranks.run(resume, second, bits, tmp_path)
    resume(None, bits, tmp_path)


def change_placements(mesh, bits, folder):
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    model = nn.ParameterList(distributed(parameters(SHAPES), mesh, [Shard(1), Shard(1)]))
    optimizer = run(train.AdamW(model.parameters(), lr=0.01, state_bits=bits), range(2), placed_like)
    saving = dcp.async_save(get_state_dict(model, optimizer, options=options)[1], checkpoint_id=folder)
    for state in optimizer.state.values():
        state["exp_avg"].to_local().scale.zero_()  # the checkpoint has a copy
    saving.result()
    whole = run(train.AdamW(parameters(SHAPES), lr=0.01, state_bits=bits), range(2))
    warnings.simplefilter("ignore", bt.GridWarning)

    def resumed(bits):
        model = nn.ParameterList(distributed(whole.param_groups[0]["params"], mesh, [Shard(0), Shard(1)]))
        optimizer = train.AdamW(model.parameters(), state_bits=bits)
        state = get_optimizer_state_dict(model, optimizer, options=options)
        dcp.load(state, checkpoint_id=folder)
        set_optimizer_state_dict(model, optimizer, state, options=options)
        return optimizer

    with pytest.raises(ValueError, match="keep the state_bits"):
        resumed(12 - bits)
    compare_shards(run(resumed(bits), [2], placed_like), run(whole, [2]))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.slow
def test_a_checkpoint_resumes_on_other_placements(ranks, tmp_path, bits):
    ranks.run(change_placements, "2x2", bits, tmp_path)


def full_state(mesh, bits, broadcasts):
    model, optimizer = setup(mesh, bits)
    run(optimizer, range(2), placed_like)
    state = get_optimizer_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
    whole = run(setup(None, bits)[1], range(2))
    for got, wanted in zip(state["state"].values(), whole.state.values(), strict=True):
        for name in MOMENTS:
            assert_same(got[name].dequantize(), wanted[name].dequantize())
    state = {} if broadcasts and mesh.get_rank() else copy.deepcopy(state)
    model.zero_grad()
    optimizer = train.AdamW(model.parameters(), state_bits=bits)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcasts)
    set_optimizer_state_dict(model, optimizer, state, options=options)
    compare_shards(run(optimizer, [2], placed_like), run(whole, [2]))


@pytest.mark.parametrize(("bits", "broadcasts"), [(8, False), (4, True)])
@pytest.mark.slow
def test_a_full_state_dict(ranks, bits, broadcasts):
    ranks.run(full_state, "4", bits, broadcasts)
