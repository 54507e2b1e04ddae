"""Stock DTensor with quantized shards, on real processes."""

import itertools
import math
import warnings
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import blocktensor as bt
from blocktensor import distributed as btd

from ..helpers import ALL_FORMATS, FORMATS, assert_same_bits, assert_same_parts, varied

pytestmark = pytest.mark.xdist_group("ranks")
every_mesh = pytest.mark.parametrize("mesh", ["2", "3", "2x2"])


def placements_of(mesh, rank=2):
    return list(itertools.product([Replicate(), *map(Shard, range(rank))], repeat=mesh.ndim))


@contextmanager
def traffic():
    """Collects the dtype and size of what this rank hands to torch.distributed's own functions."""
    sent, originals = [], {name: getattr(dist, name) for name in ("all_gather", "all_reduce")}

    def spy(name, position):
        return lambda *args, **kwargs: (
            sent.append((args[position].dtype, args[position].nbytes)),
            originals[name](*args, **kwargs),
        )[1]

    dist.all_gather, dist.all_reduce = spy("all_gather", 1), spy("all_reduce", 0)
    try:
        yield sent
    finally:
        vars(dist).update(originals)


def assert_same_tensor(result, q):
    assert_same_parts(result, q)
    assert (result.nbytes, result.outer_block_size, result.outer_phase) == (q.nbytes, q.outer_block_size, q.outer_phase)


def round_trips(mesh, q):
    for source in placements_of(mesh, q.ndim):
        start = distribute_tensor(q.clone(), mesh, source)
        for target in placements_of(mesh, q.ndim):
            moved = start.redistribute(placements=target)
            assert isinstance(moved.to_local(), bt.BlockTensor)
            try:
                assert_same_tensor(moved.full_tensor(), q)
            except AssertionError as error:
                raise AssertionError(f"{q} from {source} to {target}: {error}") from None


def every_pair(mesh, name):
    round_trips(mesh, bt.quantize(varied(11, 149), name, block_size=(4, 32) if name == "fp8_block" else None))


@every_mesh
@pytest.mark.covering(mesh=["2", "3"], fmt=["nvfp4", "q5_k", "fp8_block"])
def test_every_pair_of_placements(ranks, mesh, fmt):
    ranks.run(every_pair, mesh, fmt)


def awkward_tensors(mesh):
    spoiled = varied(5, 41)
    spoiled[-1, -1] = math.nan
    for q in (
        bt.quantize(varied(1, 70), "mxfp4"),  # empty shards, and shards of one row
        bt.quantize(varied(2, 2), "nvfp4", block_size=(32, 32)),
        bt.quantize(varied(9, 90).bfloat16(), "mxfp6_e2m3", block_size=(4, 16))[2:, 19:].clone(),
        bt.quantize(varied(50, 7), "int4").t().contiguous(),
        bt.quantize(spoiled, "q4_0"),
        bt.quantize(varied(101), "bfp2"),
        bt.quantize(varied(5, 41), ALL_FORMATS[-5]),
    ):
        round_trips(mesh, q)
    q = bt.quantize(varied(2, 5, 40), "nvfp4")
    assert_same_tensor(distribute_tensor(q.clone(), mesh, [Shard(2), Shard(1)][: mesh.ndim]).full_tensor(), q)


@every_mesh
@pytest.mark.covering(mesh=["3"])
def test_awkward_tensors(ranks, mesh):
    ranks.run(awkward_tensors, mesh)


def packed_bytes_travel(mesh):
    q = bt.quantize(varied(128, 1000), "mxfp4")
    sharded = distribute_tensor(q, mesh, [Shard(1)])
    with traffic() as sent:
        sharded.full_tensor()
    assert {dtype for dtype, _ in sent} == {torch.uint8}
    assert sum(size for _, size in sent) * mesh.size() <= 1.05 * q.nbytes


def test_packed_bytes_travel(ranks):
    ranks.run(packed_bytes_travel, "3")


def round_stochastically(mesh, record):
    x = varied(11, 300)
    x[3, 7] = 0

    def rounded(values, seed=0, **options):
        generator = torch.Generator().manual_seed(seed)
        return bt.quantize(values, record, rounding="stochastic", generator=generator, **options)

    options = [{}, {"block_size": (4, 16), "scale_rule": "published"}]
    for index, placements in enumerate(placements_of(mesh)):
        sharded = distribute_tensor(x, mesh, placements)
        for each in options:  # The ranks' generators differ, and that of the first counts.
            result = rounded(sharded, dist.get_rank(), **each)
            assert_same_parts(result.full_tensor(), rounded(x, **each))
        assert rounded(sharded, 1, out=result) is result
        assert_same_parts(result.full_tensor(), rounded(x, 1, block_size=(4, 16)))
        if index == 1:
            search = {"scale_rule": "search", "importance": torch.arange(300.0)}
            assert_same_parts(rounded(sharded, **search).full_tensor(), rounded(x, **search))
    with pytest.raises(ValueError, match="rounding"):
        bt.quantize(sharded, record, rounding="nearest" if dist.get_rank() else "stochastic")


@pytest.mark.parametrize(
    ("mesh", "name"), [("3", "nvfp4"), ("2", "q4_k"), pytest.param("2x2", "int4", marks=pytest.mark.slow)]
)
def test_stochastic_rounding_does_not_depend_on_the_mesh(ranks, mesh, name):
    ranks.run(round_stochastically, mesh, name)


def quantize_sharded(mesh, record):
    ties = varied(11, 75).bfloat16().float()
    ties[:, 33], ties[:, 40], ties[3] = -500, 500, 0
    for x, block_size in ((ties, None), (varied(11, 75), (4, 16)), (varied(1, 5).half(), None)):
        expected = bt.quantize(x, record, block_size=block_size)
        for placements in placements_of(mesh):
            q = bt.quantize(distribute_tensor(x, mesh, placements, src_data_rank=None), record, block_size=block_size)
            assert q.placements == placements
            assert_same_tensor(q.full_tensor(), expected)


@pytest.mark.parametrize("mesh", ["3", "2x2"])
@pytest.mark.parametrize("record", ALL_FORMATS, ids=lambda record: record.name)
@pytest.mark.covering(mesh=["3"], record=["nvfp4", "q4_0", "q4_k"])
def test_quantizing_shards_gives_the_bytes_of_the_whole(ranks, mesh, record):
    ranks.run(quantize_sharded, mesh, record)


def search_sharded(mesh):
    x, options = varied(11, 75), {"scale_rule": "search", "importance": torch.rand(75)}
    expected = bt.quantize(x, "nvfp4", **options)
    for placements in placements_of(mesh):
        sharded = distribute_tensor(x.clone(), mesh, placements, src_data_rank=None).requires_grad_()
        q = bt.quantize(sharded, "nvfp4", **options)
        assert_same_tensor(q.detach().full_tensor(), expected)
        (q.to_local() * 3).sum().backward()
        assert torch.equal(sharded.grad.full_tensor(), torch.full_like(x, 3))


def test_a_search_gives_the_bytes_of_the_whole(ranks):
    ranks.run(search_sharded, "2x2")


def only_statistics_travel(mesh):
    x = varied(8, 4096)
    x[2, 2050] = math.nan
    for name, width, most in (("mxfp4", 4096, 0), ("mxfp4", 4090, 8 * 16), ("nvfp4", 4096, 4)):
        sharded = distribute_tensor(x[:, :width], mesh, [Shard(1)])
        with traffic() as sent:
            q = bt.quantize(sharded, name)
        assert sum(size for _, size in sent) == most
        assert_same_bits(q.full_tensor(), bt.quantize(x[:, :width], name))


def test_only_statistics_travel(ranks):
    ranks.run(only_statistics_travel, "2")


def quantized_activations(mesh):
    x, weight = varied(7, 70).requires_grad_(), bt.quantize(varied(9, 70), "mxfp4")
    expected = F.linear(bt.quantize(x, "mxfp8"), weight)
    expected.square().sum().backward()
    for dim in (0, 1):
        shard = distribute_tensor(x.detach(), mesh, [Shard(dim)]).requires_grad_()
        gathered = bt.quantize(shard, "mxfp8").redistribute(placements=[Replicate()])
        assert gathered.to_local().block_size == (1, 32)
        result = F.linear(gathered, distribute_tensor(weight, mesh, [Shard(0)])).full_tensor()
        result.square().sum().backward()
        torch.testing.assert_close((result, shard.grad.full_tensor()), (expected, x.grad), rtol=1e-4, atol=1e-2)


def test_quantized_activations(ranks):
    ranks.run(quantized_activations, "3")


def field_cases(mesh):
    rows = bt.quantize(torch.tensor([[1.0], [2], [6]]).expand(3, 32), "mxfp8")
    with btd.rules():
        assert [btd.distribute(q, mesh, btd.ShardMapper(0)).mean().item() for q in (rows, rows[:1])] == [3, 1]
    x = torch.tensor([[2688.0], [1000]]).repeat(1, 16)
    q = bt.quantize(distribute_tensor(x, mesh, [Shard(0)]), "nvfp4")
    assert q.to_local().outer_scale.item() == 1
    assert_same_tensor(q.full_tensor(), bt.quantize(x, "nvfp4"))
    assert q.full_tensor()[:, 0].tolist() == [2688, 960]


def test_field_cases(ranks):
    ranks.run(field_cases, "2")


def distribute_and_aggregate(mesh):
    q = bt.quantize(varied(10, 70), "nvfp4")
    for mapper, composer in [
        (btd.ShardMapper(-1), btd.ConcatComposer(1)),
        (btd.Shard2dMapper((1, 0)), btd.Concat2dComposer((1, 0))),
        (btd.Shard2dMapper((None, 0)), btd.Concat2dComposer((None, 0))),
        (btd.ReplicateMapper(), btd.Concat2dComposer((None, None))),
    ]:
        sharded = btd.distribute(q, mesh, mapper)
        assert sharded.to_local().codes.untyped_storage().nbytes() <= sharded.to_local().nbytes + 10
        assert_same_tensor(btd.aggregate(sharded), q)
        assert_same_tensor(btd.aggregate(sharded, composer), q)
        assert_same_bits(btd.aggregate(btd.distribute(q.dequantize(), mesh, mapper)), q)


def test_distribute_and_aggregate(ranks):
    ranks.run(distribute_and_aggregate, "2x2")


def disagreements(mesh):
    from torch.distributed.tensor import DTensor

    odd = mesh.get_local_rank() == 1
    x = varied(6, 64)
    for q in (bt.quantize(x, "q8_0" if odd else "mxfp4"), bt.quantize(x[:, : 32 if odd else 64], "mxfp4")):
        for call in (
            lambda q: distribute_tensor(q, mesh, [Shard(0)]),
            lambda q: distribute_tensor(q, mesh, [Replicate()]),
            lambda q: DTensor.from_local(q, mesh, [Shard(0)]).full_tensor(),
            lambda q: btd.distribute(q, mesh, btd.ShardMapper(0)),
        ):
            with pytest.raises(ValueError, match="make them agree"):
                call(q)
    with pytest.raises(ValueError, match="make them agree"):
        bt.quantize(distribute_tensor(x, mesh, [Shard(1)]), "nvfp4" if odd else "mxfp4")
    with pytest.raises(TypeError, match="cannot carry a quantized tensor"):
        dist.all_reduce(q, group=mesh.get_group())


def test_ranks_that_disagree_raise(ranks):
    ranks.run(disagreements, "3")


def checkpoint_state(mesh, seed):
    torch.manual_seed(seed)
    whole = {f"{name} {dim}": bt.quantize(varied(150, 170), name) for name in FORMATS for dim in (0, 1)}
    return whole, {
        key: distribute_tensor(q, mesh, [Shard(int(key[-1]))], src_data_rank=None) for key, q in whole.items()
    }


def save_checkpoint(mesh, folder):
    dcp.save(checkpoint_state(mesh, 0)[1], checkpoint_id=folder, process_group=mesh.get_group())


def load_checkpoint(mesh, folder):
    expected, state = checkpoint_state(mesh, 0)[0], checkpoint_state(mesh, 1)[1]
    warnings.simplefilter("ignore", bt.GridWarning)
    dcp.load(state, checkpoint_id=folder, process_group=mesh.get_group())
    for key, q in expected.items():
        assert_same_tensor(state[key].full_tensor(), q)


def test_a_checkpoint_loads_on_another_world_size(ranks, tmp_path):
    ranks.run(save_checkpoint, "4", tmp_path)
    for mesh in ("2", "3"):
        ranks.run(load_checkpoint, mesh, tmp_path)


def train_adapters(mesh, name):
    import copy

    from torch.distributed.fsdp import fully_shard

    model = torch.nn.Sequential(
        torch.nn.Linear(8, 70), torch.nn.Linear(70, 200), torch.nn.Linear(200, 2), torch.nn.Linear(2, 3)
    )
    bt.quantize_model(model, name, skip=["0", "3"])
    twin, x = copy.deepcopy(model), torch.randn(5, 8)
    warnings.simplefilter("error", bt.GridWarning)
    for module in (model[1], model):
        fully_shard(module, mesh=mesh)
    for each in (model, twin):
        optimizer = torch.optim.SGD([p for p in each.parameters() if p.requires_grad], lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            each(x).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(model[0].weight.full_tensor(), twin[0].weight)
    for layer in (1, 2):
        assert_same_tensor(model[layer].weight.full_tensor(), twin[layer].weight)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "fp8_block"])
@pytest.mark.covering(name=["nvfp4"])
def test_fsdp_trains_beside_frozen_weights(ranks, name):
    ranks.run(train_adapters, "3", name)


def pending_collectives(mesh):
    x = varied(6, 70)
    pending = distribute_tensor(x, mesh, [Shard(0)]).redistribute(placements=[Replicate()], async_op=True)
    assert type(pending.to_local()).__name__ == "AsyncCollectiveTensor"
    for q in (bt.quantize(pending, "mxfp4").to_local(), bt.quantize(pending.to_local(), "mxfp4")):
        assert_same_parts(q, bt.quantize(x, "mxfp4"))


def test_quantize_waits_for_a_collective(ranks):
    ranks.run(pending_collectives, "2")
