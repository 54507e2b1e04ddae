"""What a call over several ranks does to the tensor that it writes, and what it does under global defaults."""

import contextlib
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import blocktensor as bt
from blocktensor import distributed as btd

from ..helpers import assert_same_parts, assert_same_tensors, varied
from .test_state_dict import load, model, sharded

pytestmark = pytest.mark.xdist_group("ranks")


def broadcast(mesh, target, source):
    dist.broadcast(target if dist.get_rank() else source, group=mesh.get_group(), group_src=0)


def scatter(mesh, target, source):
    dist.scatter(target, None if dist.get_rank() else [source] * mesh.size(), group=mesh.get_group(), group_src=0)


def receives_in_place(mesh, name):
    source = bt.quantize(varied(5, 70), name)
    for collective in (broadcast, scatter):
        for is_shared in (False, True):
            target = bt.quantize(varied(5, 70), name)
            addresses = [
                part.data_ptr() for part in (target.share_memory_() if is_shared else target)._packed.tensors()
            ]
            collective(mesh, target, source)
            assert [part.data_ptr() for part in target._packed.tensors()] == addresses
            if dist.get_rank():
                assert_same_parts(target, source)


@pytest.mark.parametrize("name", ["mxfp6_e2m3", "nvfp4", "int4"])
def test_a_receiver_with_the_senders_layout_keeps_its_memory(ranks, name):
    ranks.run(receives_in_place, "2", name)


def is_stale_after(write, target):
    """Whether autograd refuses a backward pass that needs the target's old values."""
    factor = torch.ones_like(target).requires_grad_()
    product = (factor * target).sum()
    with torch.no_grad():
        write(target)
    try:
        product.backward()
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        return True
    return False


def versions(mesh):
    x = varied(6, 96)
    q, values = bt.quantize(x, "mxfp4"), distribute_tensor(x, mesh, [Shard(1)])
    for collective in (broadcast, scatter):
        expected = is_stale_after(lambda target: collective(mesh, target, x), x.clone())  # noqa: B023
        for target in (q.clone(), bt.quantize(x, "mxfp4", block_size=16), torch.cat([q, q])[6:]):
            assert is_stale_after(lambda target: collective(mesh, target, q), target) == expected  # noqa: B023

    def by_rules(out):
        with btd.rules():
            torch.mul(values, 2, out=out)

    def move_by_rules(out):
        with btd.rules():
            torch.cat([distribute_tensor(q, mesh, [Shard(1)])], out=out)

    for whole in (x, q):
        for write in (by_rules, move_by_rules):
            assert is_stale_after(write, whole.clone())
            assert is_stale_after(write, distribute_tensor(whole, mesh, [Shard(0)]))
    for rule in (None, "search"):
        out = distribute_tensor(q, mesh, [Shard(0)])
        assert is_stale_after(lambda out: bt.quantize(values, "mxfp4", scale_rule=rule, out=out), out)  # noqa: B023
    for name in (None, "mxfp4"):
        layers = sharded(model(0, name), mesh)
        assert is_stale_after(lambda _: load(layers, model(1, name)), layers[0].weight.detach())  # noqa: B023


def test_autograd_notices_a_write_where_it_does_for_dense_tensors(ranks):
    ranks.run(versions, "4")


@contextlib.contextmanager
def default(setting):
    with torch.device(setting) if isinstance(setting, str) else contextlib.nullcontext():
        torch.set_default_dtype(setting if isinstance(setting, torch.dtype) else torch.float32)
        try:
            yield
        finally:
            torch.set_default_dtype(torch.float32)


def results_under(mesh, setting):
    torch.manual_seed(0)
    x, importance, ids = varied(11, 75), torch.rand(75), torch.tensor([0, 10, 4])
    q, received, scattered = (bt.quantize(varied(11, 75), "nvfp4", block_size=size) for size in (None, None, 8))
    source, layers = model(1, "nvfp4")[:3], model(0, "nvfp4", 32)[:3]
    for layer in (*source, *layers):
        layer.bias = None  # torch cannot load a dense tensor while the default device is meta
    pair, inputs = nn.Sequential(*model(2, "mxfp4")[:2]), torch.randn(2, 70)
    with default(setting), torch.no_grad():
        broadcast(mesh, received, q)
        scatter(mesh, scattered, q)
        results = {"broadcast": received, "scatter": scattered}
        values, shards = distribute_tensor(x, mesh, [Shard(1)]), distribute_tensor(q, mesh, [Shard(1)])
        results["shard"] = shards.to_local()
        for placement in (Shard(0), Replicate()):
            results[f"to {placement}"] = shards.redistribute(placements=[placement]).to_local()
        results["composed"] = btd.aggregate(btd.distribute(q, mesh, btd.ShardMapper(0)), btd.ConcatComposer(0))
        for name in ("q4_0", "nvfp4", "int4"):
            results[name] = bt.quantize(values, name).full_tensor()
        results["search"] = bt.quantize(values, "q4_0", scale_rule="search", importance=importance).full_tensor()
        results["out"] = bt.quantize(values, "nvfp4", out=shards.clone()).full_tensor()
        with btd.rules():
            reductions = [shards.mean(), shards.var(1), shards.argmax(), shards.amin(1), shards.prod(1)]
            reductions += [shards.logsumexp(1), shards.norm(), shards.norm(math.inf), (shards > 0).sum(1)]
            reductions += [shards @ values.t(), nn.functional.embedding(ids, shards.t())]
        results |= {f"rule {index}": result.full_tensor() for index, result in enumerate(reductions)}
        results["parallel"] = bt.parallelize(pair, mesh, plan={"0": "colwise", "1": "rowwise"})(inputs)
        load(sharded(layers, mesh), source)
        results["loaded"] = layers[0].weight.full_tensor()
        with pytest.raises(ValueError, match="make them agree"):
            distribute_tensor(q[dist.get_rank() :], mesh, [Shard(1)])
    return results


def defaults_change_nothing(mesh):
    expected = results_under(mesh, None)
    for setting in (torch.float64, torch.bfloat16, "meta"):
        assert_same_tensors(results_under(mesh, setting), expected)


def test_no_result_depends_on_the_default_dtype_or_device(ranks):
    ranks.run(defaults_change_nothing, "4")
