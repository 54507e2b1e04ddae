"""Every collective call, against every way for one rank to differ: all ranks raise, and the group stays usable.

A call is a function of the mesh and of keywords. One rank, the odd one, gets other keywords than the rest.
"""

import math
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import blocktensor as bt
from blocktensor import distributed as btd

from ..helpers import assert_same_parts, varied

pytestmark = pytest.mark.xdist_group("ranks")


def tensor(shape=(12, 96), format="mxfp4", dtype=torch.float32, block_size=None, change=lambda q: q):
    torch.manual_seed(0)
    values = varied(*shape, dtype=dtype)
    return change(bt.quantize(values, format, block_size=block_size) if format else values)


def placed(mesh, dims):
    return [Replicate() if dim is None else Shard(dim) for dim in dims[: mesh.ndim]]


def dtensor(mesh, dims=(1, 0), short=False, **options):
    """Made without communication, so that the ranks can differ. `short` gives a shard that does not fit the shape."""
    whole = distribute_tensor(tensor(**options), mesh, placed(mesh, dims), src_data_rank=None)
    shard = whole.to_local()[:, :-1].clone() if short else whole.to_local()
    return DTensor.from_local(shard, mesh, whole.placements, shape=whole.shape, stride=whole.stride())


def model(rows=96, format="mxfp4", dtype=torch.float32, block_size=None):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(64, rows, bias=False), nn.Linear(96, 12, bias=False))
    for layer in layers:
        layer.weight = nn.Parameter(tensor(layer.weight.shape, format, dtype, block_size), requires_grad=False)
    return layers


def broadcast(mesh, source=0, **options):
    dist.broadcast(tensor(**options), group=mesh.get_group(), group_src=source)


def scatter(mesh, source=0, last=None, count=None, **options):
    pieces = [tensor(**options) for _ in range(mesh.size() * (mesh.get_local_rank() == source))]
    if last is not None:
        pieces[-1:] = [tensor(**last)]
    if count is not None:
        pieces = [tensor()] * count
    dist.scatter(tensor(**options), pieces, group=mesh.get_group(), group_src=source)


def all_gather(mesh, **options):
    gather = getattr(funcol, "all_gather_single", None) or funcol.all_gather_tensor  # its name in torch 2.11
    gather(tensor(**options), 1, mesh.get_group())


def all_to_all(mesh, dims=(0, 1), **options):
    torch.ops._dtensor.shard_dim_alltoall(tensor(**options), *dims, mesh.get_group().group_name)


def torch_distribute(mesh, dims=(1, 0), source=0, **options):
    distribute_tensor(tensor(**options), mesh, placed(mesh, dims), src_data_rank=source)


def full_tensor(mesh, **options):
    dtensor(mesh, **options).full_tensor()


def redistribute(mesh, target=(0, 1), **options):
    dtensor(mesh, **options).redistribute(placements=placed(mesh, target))


def distribute(mesh, dims=(1, 0), mapper=None, **options):
    btd.distribute(tensor(**options), mesh, mapper or btd.Shard2dMapper(dims[: mesh.ndim]))


def aggregate(mesh, composer=None, **options):
    btd.aggregate(dtensor(mesh, **options), composer)


def compose(mesh, composer=None, along=(1, 0), **options):
    btd.aggregate(dtensor(mesh, **options), composer or btd.Concat2dComposer(along[: mesh.ndim]))


def quantize(mesh, values=None, format="nvfp4", **keywords):
    bt.quantize(dtensor(mesh, **{"format": None} | (values or {})), format, **keywords)


def search(mesh, importance=None, **keywords):
    quantize(mesh, scale_rule="search", importance=torch.ones(96) if importance is None else importance, **keywords)


def quantize_into(mesh, values=None, format="nvfp4", out=None, **keywords):
    same = {"format": format if format in bt.formats() else "nvfp4"}  # the bad name is for the collective call alone
    same |= {key: value for key, value in (values or {}).items() if key == "shape"}
    quantize(mesh, values, format, out=out(mesh) if callable(out) else dtensor(mesh, **same | (out or {})), **keywords)


def quantize_in_place(mesh, **options):
    shards = dtensor(mesh, **options)
    bt.quantize(shards, shards.to_local().format, out=shards)


def rules_gather(mesh, **options):
    shards = dtensor(mesh, **options)
    with btd.rules():
        shards[1:, 1:]


def rules_value(mesh, **options):
    shards = dtensor(mesh, **options)
    with btd.rules():
        shards.tolist()


def rules_reduce(mesh, call=lambda x: x.var(1), **options):
    shards = dtensor(mesh, **options)
    with btd.rules():
        call(shards)


def rules_out(mesh, out=None, **options):
    shards, target = dtensor(mesh, **options), out(mesh) if callable(out) else dtensor(mesh, **(out or {}))
    with btd.rules():
        torch.mul(shards, 2, out=target)


def parallelize(mesh, plan=None, before=lambda layers, mesh: None, **options):
    layers = model(**options)
    before(layers, mesh)
    bt.parallelize(layers, mesh, plan={"0": "colwise", "1": "rowwise"} if plan is None else plan)


def fsdp_gather(mesh, **options):
    fully_shard(model(**options), mesh=mesh).unshard()


def load_from_rank0(mesh, **options):
    state = model().state_dict() if dist.get_rank() == 0 else {}
    settings = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model(**options), state, options=settings)


def shard_locally(layers, mesh):
    layers[0].weight = nn.Parameter(dtensor(mesh), requires_grad=False)


# 95 columns give the same padded shards as 96.
SHAPES = [{"shape": (12, 95)}, {"shape": (11, 96)}, {"shape": (12, 48)}]
KINDS = [{"format": "q8_0"}, {"dtype": torch.bfloat16}]
TENSORS = [*SHAPES, *KINDS]
DENSE, BLOCKS, PLACEMENTS, SHORT = {"format": None}, {"block_size": 16}, {"dims": (0, 1)}, {"short": True}
UNSENDABLE = [{"change": lambda q: q.to("meta")}, {"shape": (1,) * 40}, {"shape": (1, 12, 96)}]
EXPANDED, TRAINED = {"change": lambda q: q[:1].expand(12, 96)}, {"change": torch.Tensor.requires_grad_}
BAD_OUTS = [*SHAPES, PLACEMENTS, {"dims": (None, None)}, SHORT, DENSE, *KINDS, TRAINED, lambda mesh: tensor()]
BAD_IMPORTANCE = [torch.arange(96.0), torch.full([96], math.nan), torch.ones(95), [1.0]]
QUANTIZE = [
    *({"values": each} for each in (*SHAPES, PLACEMENTS, SHORT, {"dims": (None, None)})),
    *({"values": each} for each in ({"dtype": torch.bfloat16}, {"format": "mxfp4"})),
    *({"format": "mxfp4"}, {"block_size": 32}, {"block_size": 0}, {"block_size": "wide"}),
    *({"scale_rule": "search"}, {"scale_rule": "best"}),
    *({"format": "fp3"}, {"format": 4}, {"values": {"dtype": torch.int32}}, {"importance": torch.ones(96)}),
]

ON_ANY_MESH = {
    torch_distribute: [*TENSORS, PLACEMENTS, {"dims": (None, None)}, {"dims": (5, 0)}, {"dims": ()}, {"source": 1}],
    full_tensor: [*TENSORS, PLACEMENTS, SHORT],
    distribute: [*TENSORS, DENSE, BLOCKS, PLACEMENTS, {"dims": (5, 0)}, {"mapper": "rows"}, {"change": lambda q: [1]}],
    aggregate: [*TENSORS, DENSE, PLACEMENTS, {"dims": (None, None)}, SHORT, {"composer": btd.ConcatComposer(1)}],
    compose: [*KINDS, DENSE, PLACEMENTS, {"shape": (8, 96)}, {"along": (0, 1)}, {"along": (5, 0)}, {"composer": "cat"}],
    quantize: [*QUANTIZE, {"out": "no tensor"}],
    quantize_into: [*QUANTIZE, *({"out": each} for each in BAD_OUTS)],
    quantize_in_place: [*TENSORS, PLACEMENTS, SHORT],
    search: [*({"importance": each} for each in BAD_IMPORTANCE), {"block_size": 32}],
    rules_gather: [*TENSORS, DENSE, PLACEMENTS, SHORT],
    rules_value: [*TENSORS, DENSE, PLACEMENTS, SHORT],
    rules_reduce: [
        *(*SHAPES, {"dtype": torch.bfloat16}, SHORT, TRAINED),
        *({"call": call} for call in (lambda x: x.var(), lambda x: x.amax(1), lambda x: x.var(1, correction=0))),
    ],
    rules_out: [*TENSORS, DENSE, PLACEMENTS, SHORT, *({"out": each} for each in BAD_OUTS)],
}
ON_ONE_GROUP = {
    broadcast: [*TENSORS, *UNSENDABLE, {"source": 1}, {"source": 7}, {"source": None}],
    scatter: [
        *(*TENSORS, *UNSENDABLE, EXPANDED, {"source": 1}, {"source": 7}, {"count": 1}, {"count": 4}),
        *({"last": each} for each in (*TENSORS, DENSE, *UNSENDABLE)),
    ],
    all_gather: [*TENSORS, *UNSENDABLE],
    all_to_all: [*TENSORS, *UNSENDABLE, {"dims": (1, 0)}],
    redistribute: [*TENSORS, SHORT, {"target": (None,)}],
    parallelize: [
        *(*KINDS, DENSE, BLOCKS, {"rows": 95}, {"before": shard_locally}),
        *({"plan": plan} for plan in ({"0": "rowwise", "1": "colwise"}, {"0": "colwise"}, {}, ["colwise"])),
    ],
    fsdp_gather: [*KINDS, {"rows": 95}],
}
# These are mistakes only on the source, or only on a receiver.
ON_ONE_RANK = [
    (broadcast, 2, EXPANDED),
    (scatter, 0, {"count": 0}),
    (scatter, 2, {"count": 3}),
]


def assert_usable(mesh):
    q = tensor()
    assert_same_parts(distribute_tensor(q.clone(), mesh, placed(mesh, (1, 0))).full_tensor(), q)


def all_raise(mesh, call, odd, difference):
    try:
        call(mesh, **(difference if dist.get_rank() == odd else {}))
    except (TypeError, ValueError):
        assert_usable(mesh)
    else:
        raise AssertionError(f"{call.__name__} accepted {difference} on rank {odd}")


def sweep(mesh, call):
    call(mesh)
    for difference in (ON_ANY_MESH | ON_ONE_GROUP)[call]:
        for odd in (0, mesh.size() - 1):
            all_raise(mesh, call, odd, difference)


@pytest.mark.parametrize(
    ("call", "mesh"), [*((call, "3") for call in ON_ANY_MESH | ON_ONE_GROUP), *((call, "2x2") for call in ON_ANY_MESH)]
)
@pytest.mark.covering(
    call=[
        "broadcast",
        "torch_distribute",
        "full_tensor",
        "aggregate",
        "search",
        "rules_gather",
        "parallelize",
        "fsdp_gather",
    ]
)
def test_all_ranks_raise(ranks, call, mesh):
    ranks.run(sweep, mesh, call)


def mistakes_of_one_role(mesh):
    for call, odd, difference in ON_ONE_RANK:
        all_raise(mesh, call, odd, difference)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="torch 2.11 checks these arguments before blocktensor sees them")
def test_mistakes_of_the_source_or_of_a_receiver(ranks):
    ranks.run(mistakes_of_one_role, "3")


def mismatched_models(mesh):
    load_from_rank0(mesh)
    for odd in (0, 3):
        all_raise(mesh, load_from_rank0, odd, {"rows": 95})


def test_loading_into_another_model(ranks):
    ranks.run(mismatched_models, "4")


def refused_on_arrival(mesh):
    """A view cannot take a finer grid without a warning, which is an error here."""
    warnings.simplefilter("error", bt.GridWarning)
    for call in (broadcast, scatter):
        with pytest.raises(bt.GridWarning if dist.get_rank() == 2 else ValueError, match="do not fit the scales"):
            call(mesh, **({"shape": (12, 99), "change": lambda q: q[:, 3:]} if dist.get_rank() == 2 else {}))
        assert_usable(mesh)


def test_a_write_that_one_receiver_refuses(ranks):
    ranks.run(refused_on_arrival, "3")


def messages(mesh):
    is_odd = dist.get_rank() == 3
    expected = r"distribute_tensor: the shape is \(12, 95\) on rank 3, but \(12, 96\) on rank 0; make them agree"
    with pytest.raises(ValueError, match=expected):
        torch_distribute(mesh, shape=(12, 95 if is_odd else 96))
    with pytest.raises(ValueError, match=("^quantize: " if is_odd else "failed on rank 3 .*") + "nvfp4 has no scale"):
        quantize(mesh, scale_rule="best" if is_odd else None)
    namesake = bt.Format("custom", "e2m1", (32,), torch.float8_e8m0fnu, "rceil" if is_odd else "floor")
    for call in (torch_distribute, full_tensor, distribute, quantize):
        with pytest.raises(ValueError, match=r"the format's definition is .* on rank 3"):
            call(mesh, format=namesake)


def test_the_error_names_the_rank_and_the_difference(ranks):
    ranks.run(messages, "2x2")


def harmless_differences(mesh):
    """A receiver's grid is only a guess, and shards may have grids of their own."""
    q, mine = tensor(), tensor(block_size=16 if dist.get_rank() else None)
    assert_same_parts(distribute_tensor(mine.clone(), mesh, [Shard(-1 if dist.get_rank() else 1)]).full_tensor(), q)
    expected = torch.cat([q, *[tensor(block_size=16)] * 2])
    assert_same_parts(DTensor.from_local(mine, mesh, [Shard(0)]).full_tensor(), expected)
    dist.broadcast(mine, group=mesh.get_group(), group_src=0)
    assert_same_parts(mine, q)


def test_ranks_may_differ_in_their_grids(ranks):
    ranks.run(harmless_differences, "3")


def refusals(mesh):
    group, rank = mesh.get_group(), dist.get_rank()
    receive = getattr(torch.ops._c10d_functional, "irecv", None)  # torch 2.11 lacks it
    for difference in ({}, *TENSORS):
        q = tensor(**(difference if rank else {}))
        pair, double = [q.clone(), q.clone()], torch.cat([q, q])
        for call, *args in (
            (dist.gather, q, None if rank else pair, 0, group),
            (dist.all_to_all, pair, [q, q], group),
            (dist.all_to_all_single, double.clone(), double, None, None, group),
            (dist.reduce, q, 0, dist.ReduceOp.SUM, group),
            (dist.all_reduce, q, dist.ReduceOp.SUM, group),
            (dist.reduce_scatter, q, pair, dist.ReduceOp.SUM, group),
            (dist.reduce_scatter, q.dequantize(), pair, dist.ReduceOp.SUM, group),
            *([(receive, q, 1 - rank, 0, group.group_name)] if receive else []),
            (torch.ops._c10d_functional.broadcast_, q, 0, group.group_name),
            (torch.ops._c10d_functional.all_reduce_, q, "sum", group.group_name),
        ):
            with pytest.raises(TypeError, match="cannot carry a quantized tensor"):
                call(*args)
        if rank == 0:
            with pytest.raises(TypeError, match="the pieces are quantized but the output is dense"):
                dist.scatter(q.dequantize(), pair, 0, group)
        assert_usable(mesh)


def test_other_collectives_are_refused_before_anything_is_sent(ranks):
    ranks.run(refusals, "2")
