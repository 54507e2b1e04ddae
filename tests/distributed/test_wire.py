"""Sums that travel quantized, against dense sums and against gguf's q8_0."""

import copy
import math
from contextlib import contextmanager, nullcontext
from unittest import mock

import gguf
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

import blocktensor as bt
from blocktensor import distributed as btd

from ..helpers import ALL_FORMATS
from ..settings import DEFAULTS, low_thresholds

pytestmark = pytest.mark.xdist_group("ranks")


def terms(group, *shape):
    """Every rank's term."""
    return torch.randn(group.size(), *shape, generator=torch.Generator().manual_seed(1))


def summed(group, every, format="q8_0"):
    own = every[group.rank()].clone()
    assert btd.all_reduce(own, format, group) is None
    assert_same_on_all_ranks(own, group)
    return own


def assert_same_on_all_ranks(tensor, group):
    bits = tensor.detach().flatten().contiguous().view(torch.uint8) if tensor.numel() else torch.zeros(1)
    first = bits.clone()
    dist.broadcast(first, group=group, group_src=0)
    assert torch.equal(bits, first)


def error(result, expected, dim=None):
    return (result.double() - expected.double()).norm(dim=dim) / expected.double().norm(dim=dim)


@contextmanager
def bytes_sent():
    """The sizes of this rank's messages on the wire."""
    sizes, stock = [], dist.batch_isend_irecv

    def spy(ops):
        sizes.extend(op.tensor.nbytes for op in ops if op.op is dist.isend)
        return stock(ops)

    with mock.patch.object(dist, "batch_isend_irecv", spy):
        yield sizes


def ring_bytes(count, group):
    """What each rank sends in one half of a float32 all-reduce."""
    return 4 * count * (group.size() - 1) / group.size()


def two_roundings(mesh):
    def rounded(values):
        kind = gguf.GGMLQuantizationType.Q8_0
        return torch.from_numpy(gguf.dequantize(gguf.quantize(values.numpy(), kind), kind))

    group = mesh.get_group()
    every, expected = terms(group, group.size(), 1280), []
    for owner in range(group.size()):
        others = [rounded(every[rank, owner]) for rank in range(group.size()) if rank != owner]
        expected.append(rounded(sum(others, every[owner, owner])))
    for pieces in (nullcontext(), low_thresholds()):
        with pieces:
            for power in (1, 2.0**70, 2.0**-90):
                assert torch.equal(summed(group, every * power), torch.stack(expected) * power)


@pytest.mark.parametrize("mesh", ["2", "3", "4"])
def test_the_sum_has_the_bits_of_two_roundings_at_any_magnitude(ranks, mesh):
    ranks.run(two_roundings, mesh)


def any_format(mesh, record):
    group = mesh.get_group()
    every = terms(group, 7, 768)
    one_rounding = error(bt.quantize(every[0].flatten(), record).dequantize(), every[0].flatten())
    assert 0 < error(summed(group, every.flatten(1)[:, :-3], record), every.sum(0).flatten()[:-3]) < 1.7 * one_rounding

    every = every * torch.tensor([1e-30, 1e30, 1e-9, 1, 1e9, 1e-20, 1e5])[:, None]
    assert error(summed(group, every, record), every.sum(0), 1).max() < 2 * one_rounding
    assert not summed(group, every * 0, record).any()
    assert summed(group, terms(group, 600) * 1e-40, record).abs().max() < 1e-37

    every = terms(group, 7, 768)
    every[0, 0, 5], every[1, 2, 0], every[0, 6, 767], every[-1, 6, 100] = math.inf, math.nan, -math.inf, math.inf
    result = summed(group, every, record)
    assert not result[~every.sum(0).isfinite()].isfinite().any()
    assert error(result[[1, 3, 4, 5]], every.sum(0)[[1, 3, 4, 5]]) < 2 * one_rounding


@pytest.mark.parametrize("record", ALL_FORMATS, ids=lambda record: record.name)
def test_every_format_carries_any_magnitude_and_what_is_not_finite(ranks, record):
    ranks.run(any_format, "3", record)


def any_tensor(mesh):
    group = mesh.get_group()
    for shape in ((), (0,), (3, 0), (1,), (31,), (33,), (5, 7, 11)):
        for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
            every = terms(group, *shape).to(dtype)
            for name in ("q8_0", "nvfp4"):
                tolerance = 0.05 if name == "q8_0" else 1.5
                torch.testing.assert_close(summed(group, every, name), every.sum(0), atol=tolerance, rtol=0.01)

    every = terms(group, 40, 50)
    for view in (lambda x: x[::2, 3:].mT, lambda x: x[:, 0], lambda x: x.view(-1)[1:]):
        base, expected = nn.Parameter(every[group.rank()].clone()), every[group.rank()].clone()
        view(expected).copy_(summed(group, torch.stack([view(term) for term in every])))
        btd.all_reduce(view(base), "q8_0", group)
        assert torch.equal(base, expected)

    # Neighbouring blocks that no float16 scale could tell apart.
    every = terms(group, 61, 32) * 10.0 ** (torch.arange(61.0) * 23 % 61 - 30)[:, None]
    assert error(summed(group, every), every.sum(0), 1).max() < 0.015
    assert summed(group, torch.full((group.size(), 64), 4e4).half()).isinf().all()

    for name in ("q8_0", "q4_k"):
        expected = summed(group, every, name)
        for default in DEFAULTS.values():
            own = every[group.rank()].clone()
            with default():
                btd.all_reduce(own, name, group)
            assert torch.equal(own, expected)


def test_any_shape_dtype_and_strides(ranks):
    ranks.run(any_tensor, "3")


def traffic(mesh):
    group = mesh.get_group()
    every = terms(group, 600_001)
    with bytes_sent() as sizes:
        result = summed(group, every)
    assert 0.25 < sum(sizes) / (2 * ring_bytes(600_001, group)) < 0.267
    assert error(result, every.sum(0)) < 0.008


@pytest.mark.parametrize("mesh", ["2", "4"])
def test_little_more_than_a_quarter_of_the_bytes_travel(ranks, mesh):
    ranks.run(traffic, mesh)


def asynchronous(mesh):
    group = mesh.get_group()
    every = terms(group, 4, 3000)
    with low_thresholds(1000), torch.inference_mode():
        expected, own = [summed(group, every[:, row]) for row in range(4)], every[group.rank()].clone()
        # The last rank starts only after a barrier, which the others reach only if their calls return at once.
        is_late = group.rank() == group.size() - 1
        if is_late:
            dist.barrier(group)
        works = [btd.all_reduce(row, "q8_0", group, async_op=True) for row in own[:3]]
        if not is_late:
            dist.barrier(group)
        count = torch.ones(1)
        dist.all_reduce(count, group=group)
        btd.all_reduce(own[3], "q8_0", group)
        assert all(work.wait() and work.is_completed() for work in works)
    assert torch.equal(works[0].get_future().wait()[0], expected[0])
    assert torch.equal(own, torch.stack(expected))
    assert count == group.size()


def test_asynchronous_sums_run_beside_other_collectives(ranks):
    ranks.run(asynchronous, "3")


def mistakes(mesh):
    group, x = mesh.get_group(), torch.ones(4, 64)
    is_odd = group.rank() == 1
    for tensor, name, message in (
        (x[:3], "q8_0", r"the shape is \(3, 64\) on rank 1, but \(4, 64\) on rank 0"),
        (x.half(), "q8_0", "the dtype is torch.float16 on rank 1"),
        (x, "q4_0", "the format is q4_0 on rank 1"),
        (x, "q9", "unknown format 'q9'"),
        (x.long(), "q8_0", "use torch.distributed.all_reduce"),
        (x[:1].expand(4, 64), "q8_0", "share their memory"),
        (x.to("meta"), "q8_0", "cannot send from meta"),
        (x.to_sparse(), "q8_0", "sparse"),
        (bt.quantize(x, "q8_0"), "q8_0", "got a BlockTensor"),
        ([1.0], "q8_0", "got a list"),
    ):
        arguments = (tensor, name, group) if is_odd else (x, "q8_0", group)
        with pytest.raises((TypeError, ValueError), match=message):
            btd.all_reduce(*arguments)
        with pytest.raises((TypeError, ValueError), match=message):
            btd.all_reduce(*arguments, async_op=True).wait()
    with pytest.raises(TypeError, match="pass a ProcessGroup"):
        btd.all_reduce(x, "q8_0", mesh)
    assert (x == 1).all()
    torch.testing.assert_close(summed(group, torch.ones(3, 64)), torch.full([64], 3.0), atol=0.01, rtol=0)


def test_a_mistake_on_one_rank_raises_on_all(ranks):
    ranks.run(mistakes, "3")


def test_without_a_process_group():
    with pytest.raises(ValueError, match="init_process_group first"):
        btd.all_reduce(torch.ones(3), "q8_0")
    with pytest.raises(TypeError, match="wrap it in DistributedDataParallel"):
        btd.quantize_gradients(nn.Linear(2, 2), "q8_0")


def compiled(mesh, backend):
    def step(x, group):
        y = x * 2
        btd.all_reduce(y, "q8_0", group)
        btd.all_reduce(x, "q4_k")
        return y + 1

    group = mesh.get_group()
    every = terms(group, 9, 70)
    own = every[group.rank()].clone()
    result = torch.compile(step, backend=backend, fullgraph=True)(own, group)
    assert torch.equal(result, summed(group, every * 2) + 1)
    assert torch.equal(own, summed(group, every, "q4_k"))


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_sum_stays_in_the_graph(ranks, compiler):
    ranks.run(compiled, "4", compiler)


def network():
    return nn.Sequential(nn.Linear(70, 201), nn.GELU(), nn.Linear(201, 99), nn.GELU(), nn.Linear(99, 3))


def parallel(kind, model, mesh, **options):
    if kind == "ddp":
        return DistributedDataParallel(model, process_group=mesh.get_group(), bucket_cap_mb=0.02, **options)
    if mesh.ndim == 2:
        mesh = DeviceMesh.from_group(mesh.get_all_groups(), "cpu", mesh.mesh, mesh_dim_names=("replicas", "shards"))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh, **options)
    return model


def whole_gradients(model):
    return [getattr(p.grad, "full_tensor", p.grad.clone)() for p in model.parameters()]


def gradients(mesh, kind):
    twin, x = network(), torch.randn(mesh.size(), 6, 70)
    options = {"find_unused_parameters": True} if kind == "ddp" else {}
    model, count = parallel(kind, copy.deepcopy(twin), mesh, **options), sum(p.numel() for p in twin.parameters())
    btd.quantize_gradients(model, "q8_0")
    # The second step has DDP's final buckets.
    for scale in (1, 2.0**40, 1e-20, math.inf):
        model.zero_grad(), twin.zero_grad()
        loss = model(x[dist.get_rank()]).square().mean()
        with bytes_sent() as sizes:
            (loss * (1 if math.isinf(scale) and dist.get_rank() != 1 else scale)).backward()
        (twin(x).square().mean() * scale).backward()
        dense = ring_bytes(count, mesh.get_group(mesh.ndim - 1)) * (1 + (kind == "ddp"))
        dense += 2 * ring_bytes(count / 2, mesh.get_group(0)) if mesh.ndim == 2 else 0
        assert 0.25 < sum(sizes) / dense < 0.28
        for result, expected in zip(whole_gradients(model), whole_gradients(twin), strict=True):
            assert type(result) is torch.Tensor
            assert_same_on_all_ranks(result, mesh.get_group(0))
            if math.isinf(scale):
                assert not result.isfinite().any()
            else:
                assert 1e-5 < error(result, expected) < 0.03


@pytest.mark.parametrize(("kind", "mesh"), [("ddp", "3"), ("fsdp", "3"), ("fsdp", "2x2")])
def test_gradients_are_averaged_over_the_wire(ranks, kind, mesh):
    ranks.run(gradients, mesh, kind)


def fsdp_options(mesh):
    twin, x = network(), torch.randn(2, mesh.size(), 6, 70)
    twin(x).square().mean().backward()
    for dtype, divisor in ((torch.bfloat16, None), (torch.float16, None), (torch.float32, 16)):
        model = parallel("fsdp", copy.deepcopy(twin), mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=dtype))
        model.zero_grad()
        btd.quantize_gradients(model, "q8_0")
        for module in (model[0], model[2], model) if divisor else ():
            module.set_gradient_divide_factor(divisor)
        for step in range(2):
            model.set_requires_all_reduce(step == 1)
            (model(x[step, dist.get_rank()]).square().mean() * 512).backward()
        for result, expected in zip(whole_gradients(model), whole_gradients(twin), strict=True):
            assert 1e-5 < error(result, expected * 1024 * mesh.size() / (divisor or mesh.size())) < 0.03


def test_fsdp_with_other_dtypes_factors_and_accumulation(ranks):
    ranks.run(fsdp_options, "2x2")


def ddp_corners(mesh):
    twin, ids = nn.Sequential(nn.Embedding(9, 8, sparse=True), nn.Linear(8, 40)), torch.tensor([[1, 2], [2, 5]])
    model = parallel("ddp", copy.deepcopy(twin), mesh, gradient_as_bucket_view=True)
    btd.quantize_gradients(model, "q8_0")
    model(ids[dist.get_rank()]).square().mean().backward()
    twin(ids).square().mean().backward()
    for result, expected in zip(whole_gradients(model), whole_gradients(twin), strict=True):
        assert error(result.to_dense(), expected.to_dense()) < 0.02
    with pytest.raises(ValueError, match="has a communication hook already"):
        btd.quantize_gradients(model, "q8_0")

    for kind in ("ddp", "fsdp"):
        model = parallel(kind, network(), mesh)
        btd.quantize_gradients(model, "q4_0" if dist.get_rank() else "q8_0")
        with pytest.raises((RuntimeError, ValueError), match="the format is q4_0 on rank 1"):
            model(torch.randn(2, 70)).sum().backward()


def test_sparse_gradients_and_mistakes(ranks):
    ranks.run(ddp_corners, "2")


def partial_sums(mesh):
    group = mesh.get_group()
    every = terms(group, 64, 65)
    expected, own = summed(group, every), every[group.rank()]
    total, mean = (DTensor.from_local(own, mesh, [Partial(kind)]) for kind in ("sum", "avg"))
    with btd.rules(wire="q8_0"):
        assert torch.equal(total.full_tensor(), expected)
        assert torch.equal(btd.aggregate(total), expected)
        assert torch.equal(total.relu().full_tensor(), expected.relu())
        assert total.tolist() == expected.tolist()
        assert 1e-4 < error(mean.full_tensor(), every.mean(0)) < 0.01
        for dim in (0, 1):
            with bytes_sent() as sizes:
                shards = total.redistribute(placements=[Shard(dim)])
            assert 0.25 < sum(sizes) / ring_bytes(own.numel(), group) < 0.28
            assert 1e-4 < error(shards.full_tensor(), every.sum(0)) < 0.01
        quantized = DTensor.from_local(bt.quantize(own, "mxfp8"), mesh, [Partial()])
        assert torch.equal(quantized.full_tensor(), summed(group, bt.quantize(every, "mxfp8").dequantize()))

        columns = btd.distribute(every[0], mesh, btd.ShardMapper(1))
        with bytes_sent() as sizes:
            torch.testing.assert_close(columns.var(1).full_tensor(), every[0].var(1))
            torch.testing.assert_close(columns.sum().full_tensor(), every[0].sum())
            torch.testing.assert_close(funcol.all_reduce(own, "sum", group) + 0, every.sum(0))
            assert (DTensor.from_local(torch.ones(99).long(), mesh, [Partial()]).full_tensor() == group.size()).all()
            with btd.rules():
                torch.testing.assert_close(total.relu().full_tensor(), every.sum(0).relu())
                torch.testing.assert_close(total.full_tensor(), every.sum(0))
        assert sizes == []
    torch.testing.assert_close(total.full_tensor(), every.sum(0))
    assert torch.equal(own, terms(group, 64, 65)[group.rank()])

    with btd.rules(wire="q4_0" if group.rank() else "q8_0"):
        for call in (total.relu, total.full_tensor):
            with pytest.raises(ValueError, match="the wire is q4_0 on rank 1"):
                call()
    with pytest.raises(ValueError, match="rules: unknown format 'q9'"):
        btd.rules(wire="q9")


def test_partial_sums_travel_quantized_and_nothing_else_does(ranks):
    ranks.run(partial_sums, "3")


def on_two_mesh_dims(mesh):
    every = terms(dist.group.WORLD, 20, 33)
    total = DTensor.from_local(every[dist.get_rank()], mesh, [Partial(), Partial()])
    with btd.rules(wire="q8_0"):
        results = total.full_tensor(), total.redistribute(placements=[Shard(1), Replicate()]).full_tensor()
    for result in results:
        assert_same_on_all_ranks(result, dist.group.WORLD)
        assert 1e-4 < error(result, every.sum(0)) < 0.012


def test_a_sum_over_two_mesh_dims(ranks):
    ranks.run(on_two_mesh_dims, "2x2")


def tensor_parallel(mesh):
    twin, x = network()[:3], torch.randn(64, 70, requires_grad=True)
    model = copy.deepcopy(twin)
    bt.parallelize(model, mesh, plan={"0": "colwise", "2": "rowwise"})
    with btd.rules(wire="q8_0"):
        result = model(x)
        with bytes_sent() as sizes:
            (gradient,) = torch.autograd.grad(result.square().sum(), x, retain_graph=True)
        result.square().sum().backward()
    assert 1e-4 < error(result, twin(x)) < 0.01
    assert error(gradient, *torch.autograd.grad(twin(x).square().sum(), x)) < 0.015
    assert torch.equal(x.grad, gradient)
    if hasattr(torch.overrides, "redispatch_function"):
        assert 0.25 < sum(sizes) / (2 * ring_bytes(x.numel(), mesh.get_group())) < 0.28


def test_a_tensor_parallel_model_sums_over_the_wire_in_both_passes(ranks):
    ranks.run(tensor_parallel, "2")
