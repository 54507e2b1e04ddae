"""Quantized tensors in plain all-gathers, sends and receives, in an all-to-all, and where no header is needed."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import blocktensor as bt
from blocktensor._distributed.hooks import messages
from blocktensor._distributed.redistribution import redistribute

from ..helpers import ALL_FORMATS, assert_same_bits, assert_same_parts, varied
from .test_dtensor import assert_same_tensor, traffic

pytestmark = pytest.mark.xdist_group("ranks")
needs_dispatch = pytest.mark.skipif(torch.__version__ < "2.13", reason="these calls must reach a tensor subclass")


def blank(q, *shape):
    return bt.quantize(torch.zeros(shape or q.shape, dtype=q.dtype), q.format)


def header_exchanges():
    return mock.patch.object(messages, "exchange_headers", wraps=messages.exchange_headers)


def gathers(mesh, record):
    group = mesh.get_group()
    q = bt.quantize(varied(5, 45 * group.size()), record)
    shards, rows = q.chunk(group.size(), 1), q.t().chunk(group.size())
    for async_op in (False, True):
        outputs, joined, stacked = [blank(shard) for shard in shards], blank(q.t()), blank(q, group.size(), 5, 45)
        works = [
            dist.all_gather(outputs, shards[group.rank()], group, async_op),
            dist.all_gather_single(joined, rows[group.rank()], group, async_op),
            dist.all_gather_single(stacked, shards[group.rank()], group, async_op),
        ]
        assert all(work.wait() if async_op else work is None for work in works)
        assert_same_tensor(torch.cat(outputs, 1), q)
        assert_same_parts(joined, q.t().clone())
        assert_same_bits(stacked, torch.stack(q.dequantize().chunk(group.size(), 1)))


def sends(mesh, record):
    group, rank, count = mesh.get_group(), dist.get_rank(), mesh.size()
    messages._tables.clear()  # a receiver need not have sent this format before
    q = bt.quantize(varied(count, 5, 99).bfloat16(), record)
    for tensor in (q[0], q[1, 1:, 21:].t(), q[0, 0, 0], q[0, :0]):
        target = blank(tensor)
        if rank == 1:
            dist.send(tensor, 0, group, tag=5)
        elif rank == 0:
            assert dist.recv(target, group=group, tag=5) == 1
            assert_same_bits(target, tensor)
            assert target.nbytes == tensor.nbytes or not tensor.numel()

    # A ring, in which every rank has several messages of one tag under way, and waits for its sends first.
    before, after = (rank - 1) % count, (rank + 1) % count
    sent = [q[rank], torch.full([3], rank), q[rank, :, 7:]]
    targets = [blank(sent[0]), sent[1] * 0, blank(sent[2])]
    ops = [dist.P2POp(dist.isend, tensor, after, group) for tensor in sent]
    for work in dist.batch_isend_irecv(ops + [dist.P2POp(dist.irecv, tensor, before, group) for tensor in targets]):
        work.wait()
    assert_same_parts(targets[0], q[before].clone())
    assert targets[1].tolist() == [before] * 3
    assert_same_parts(targets[2], q[before, :, 7:].clone())


@needs_dispatch
@pytest.mark.parametrize("call", [gathers, sends])
@pytest.mark.parametrize("record", ALL_FORMATS, ids=lambda record: record.name)
@pytest.mark.covering(record=["nvfp4", "q5_k", "curve3"])
def test_the_bits_and_the_grid_arrive(ranks, call, record):
    ranks.run(call, "3", record)


def mistakes(mesh):
    group, rank, q = mesh.get_group(), dist.get_rank(), bt.quantize(varied(4, 64), "mxfp4")
    others = [q[:3].clone(), q.bfloat16(), bt.quantize(q, "q8_0"), q[:1].expand(4, 64)]
    for outputs in ([blank(q)], *([blank(q), other] for other in (*others, q.dequantize()))):
        with pytest.raises((TypeError, ValueError), match="all_gather: "):
            dist.all_gather(outputs if rank else [blank(q), blank(q)], q, group)
    with pytest.raises(ValueError, match=r"and shape \(8, 64\)"):
        dist.all_gather_single(blank(q, 8 + rank, 64), q, group)
    with pytest.raises(TypeError, match="quantized outputs need a quantized input"):
        dist.all_gather([blank(q), blank(q)], q.dequantize(), group)
    for sent, target in (*((q, other) for other in others), (torch.ones(3), blank(q))):
        if rank:
            dist.send(sent, 0, group)
        else:
            with pytest.raises((TypeError, ValueError), match="recv: "):
                dist.irecv(target, 1, group).wait()
    with pytest.raises(ValueError, match="its own destination"):
        dist.isend(q, rank, group)
    with pytest.raises(ValueError, match="meta device"):
        dist.send(q.to("meta"), 1 - rank, group)
    sends(mesh, "mxfp4")


@needs_dispatch
def test_mistakes_raise_and_leave_no_rank_waiting(ranks):
    ranks.run(mistakes, "2")


def all_to_all(mesh):
    q, count = bt.quantize(varied(126, 2001), "mxfp4"), mesh.size()
    start, expected = (distribute_tensor(q, mesh, [Shard(dim)], src_data_rank=None) for dim in (0, 1))
    for move in (
        lambda: start.redistribute(placements=[Shard(1)]).to_local(),
        lambda: redistribute(start, [Shard(1)]).to_local(),
        lambda: torch.ops._dtensor.shard_dim_alltoall(start.to_local(), 0, 1, mesh.get_group().group_name),
    ):
        with traffic() as gathered, mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
            assert_same_tensor(move(), expected.to_local())
        assert sum(size for _, size in gathered) <= 400  # the header
        ((received, *_),) = [call.args for call in spy.call_args_list]
        assert received.nbytes < 1.02 * q.nbytes / count


def test_resharding_receives_only_the_new_shard(ranks):
    ranks.run(all_to_all, "3")


def compiled(mesh, backend, name, pairs):
    q = bt.quantize(varied(11, 149), name)
    for source, target in pairs:
        torch.compiler.reset()
        move = torch.compile(lambda x, to=target: x.redistribute(placements=to), backend=backend, fullgraph=True)
        start, expected = (distribute_tensor(q, mesh, each, src_data_rank=None) for each in (source, target))
        move(start)
        with header_exchanges() as spy:
            assert_same_tensor(move(start).to_local(), expected.to_local())
        spy.assert_not_called()


def test_a_compiled_redistribution_sends_no_headers(ranks):
    ranks.run(compiled, "3", "aot_eager", "nvfp4", [([Shard(1)], [Replicate()]), ([Shard(0)], [Shard(1)])])


@pytest.mark.slow
@pytest.mark.parametrize(("mesh", "compiler", "name"), [("3", "inductor", "q4_0"), ("2x2", "aot_eager", "q5_k")])
def test_other_compiled_redistributions(ranks, mesh, compiler, name):
    flat = [([Shard(0)], [Shard(1)]), ([Shard(1)], [Shard(0)])]
    nested = itertools.product([[Shard(1), Shard(1)], [Shard(0), Shard(1)]], [[Replicate()] * 2, [Shard(1), Shard(0)]])
    ranks.run(compiled, mesh, compiler, name, flat if mesh == "3" else list(nested))


def compiled_gathers(mesh):
    group, x = mesh.get_group(), varied(2, 3, 48)
    gather = getattr(funcol, "all_gather_single", None) or funcol.all_gather_tensor  # its name in torch 2.11
    rows = torch.compile(lambda x: gather(bt.quantize(x, "nvfp4"), 0, group) + 0, backend="aot_eager", fullgraph=True)
    assert torch.equal(rows(x[group.rank()]), torch.cat([bt.quantize(each, "nvfp4") for each in x]).dequantize())

    # Shards that were not cut from one tensor: first their phases do not continue, and then their scales do not.
    whole = torch.compile(lambda x: x.full_tensor(), backend="aot_eager", fullgraph=True)
    own = bt.quantize(varied(2, 3, 96)[group.rank()], "q8_0").chunk(2, 1)
    for shard, message in ((own[0], "the whole tensor's phase is"), (own[group.rank()], "different scales")):
        with pytest.raises(ValueError, match=message):
            whole(DTensor.from_local(shard.clone(), mesh, [Shard(1)]))


def test_a_compiled_gather_checks_what_it_has_assumed(ranks):
    ranks.run(compiled_gathers, "2")


def frozen_weights(mesh):
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 9, bias=False)), varied(2, 64)
    bt.quantize_model(model, "mxfp4")
    twin = copy.deepcopy(model)
    fully_shard(model, mesh=mesh, reshard_after_forward=True)
    with torch.no_grad():
        for exchanges in (1, 0, 0):
            with header_exchanges() as spy:
                assert torch.equal(model(x), twin(x))
            assert spy.call_count == exchanges
        if mesh.get_local_rank() == 1:
            shard = model[0].weight.to_local()
            with pytest.warns(bt.GridWarning):
                shard[:, :16] = bt.quantize(shard[:, :16] * 64, "mxfp4")
        with pytest.raises(ValueError, match="has changed since it was first gathered"):
            model(x)


def test_fsdp_exchanges_headers_once(ranks):
    ranks.run(frozen_weights, "3")
