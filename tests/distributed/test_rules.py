"""`btd.rules()` against the same calls on whole tensors, on real processes."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import blocktensor as bt
from blocktensor import distributed as btd
from blocktensor import spmd

from ..helpers import assert_same_bits, assert_same_parts, dense
from .test_dtensor import placements_of, traffic

pytestmark = pytest.mark.xdist_group("ranks")

# On matrices a and b of one shape, with c = b.t() as a tensor of its own, and a vector v as long as a row.
CALLS = """
a.sum() | a.sum(0, keepdim=True) | a.mean() | a.mean(1) | a.amax(0) | a.amin() | a.max() | a.min(1) | a.max(0, True)
a.argmax() | a.argmin(1) | a.prod(0) | (a > 1).any(1) | (a > -9).all() | a.var() | torch.var(a, 1, False) | a.std(1)
torch.var_mean(a, 1) | a.norm() | a.norm(1, dim=0) | torch.linalg.vector_norm(a, math.inf, 1) | torch.linalg.norm(a)
a.logsumexp(1) | a @ c | F.linear(a, b) | F.linear(c, c, v) | torch.addmm(v, c, a, alpha=2) | a @ v | (a @ c).sum(0)
(a @ c) * (b @ c) | (a @ c + b @ c) / 2 + 1 | (a.mean(0) * v).sum() | (a.sum(0) * v).relu() | a + b | 2 - a * v | a * a
torch.where(a > 0, a, v) | a.where(b > 0, 0.0) | a.clamp(max=b) | a.t() | a.permute(1, 0) | a.reshape(-1)
a.reshape(-1, 2, 3) | torch.cat([a, b, a], 1) | a.split(4, 1) | a.chunk(2) | a[:, 2:5] | a[:9] | a.narrow(1, 0, 6)
F.pad(a, (1, 2)) | F.pad(a, (2, 1), 'reflect') | F.pad(a.sum(0), (1, 1), value=3.0) | a.softmax(1) | F.log_softmax(a, 0)
F.layer_norm(a, v.shape, v, v) | F.embedding(torch.tensor([[0, 5], [3, 3]]), c) | a.cumsum(0)
torch.div(other=(a * a).sum(0) + 1, input=v) | torch.where(other=v, input=a.sum(0), condition=v > 0)
"""
CALLS = [call.strip() for line in CALLS.strip().splitlines() for call in line.split("|")]


def evaluate(call, tensors):
    result = eval(call, {"torch": torch, "F": F, "math": math, **dict(zip("abcv", tensors, strict=True))})
    return list(result) if isinstance(result, (tuple, list)) else [result]


def calls_agree(mesh, rows, quantized):
    rng = random.Random(rows)
    a, b, v = torch.randn(rows, 6), torch.randn(rows, 6), torch.randn(6)
    whole = [bt.quantize(t, "mxfp8", block_size=4) if quantized else t for t in (a, b, b.t().contiguous(), v)]
    for call, first in itertools.product(CALLS, placements_of(mesh)):
        if mesh.ndim == 2 and rng.random() < 0.6:
            continue
        chosen = [first, *(rng.choice(placements_of(mesh, t.ndim)) for t in whole[1:])]
        twins = [dense(t).clone().requires_grad_() for t in whole]
        shards = [
            distribute_tensor(t.clone(), mesh, p, src_data_rank=None).requires_grad_()
            for t, p in zip(whole, chosen, strict=True)
        ]
        expected = evaluate(call, twins)
        with btd.rules():
            results = evaluate(call, shards)
        results = [dense(result.full_tensor()) for result in results]
        explain = lambda message: f"{call} on {chosen}: {message}"  # noqa: B023, E731
        torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4, msg=explain)
        # The gradient of cumsum flips, and the stock DTensor of torch 2.11 cannot.
        if expected[0].requires_grad and not ("cumsum" in call and torch.__version__ < "2.12"):
            for each in (results, expected):
                sum(
                    (t * torch.arange(1, t.numel() + 1).view(t.shape)).sum() for t in each if t.requires_grad
                ).backward()
            gradients = [None if t.grad is None else t.grad.full_tensor() for t in shards]
            torch.testing.assert_close(gradients, [t.grad for t in twins], rtol=1e-3, atol=1e-3, msg=explain)


@pytest.mark.parametrize(
    ("mesh", "rows", "quantized"), [("3", 4, False), ("3", 7, True), ("2x2", 4, True), ("2x2", 1, False)]
)
@pytest.mark.covering(mesh=["3"], quantized=[True])
def test_values_and_gradients(ranks, mesh, rows, quantized):
    ranks.run(calls_agree, mesh, rows, quantized)


def stock_faults(mesh):
    def shard(x, dim=0):
        return distribute_tensor(x, mesh, [Shard(dim)])

    x, ties, spoiled = shard(torch.arange(8)), torch.zeros(2, 8), torch.arange(8.0)
    ties[0, 6] = ties[1, 1] = ties[1, 7] = 1
    spoiled[5] = math.nan
    ties, spoiled, few = shard(ties, 1), shard(spoiled), shard(torch.tensor([3.0, -1]))
    with btd.rules():
        assert x.sum().item() == 28
        assert bool((x > 6).any())
        assert int((x > 0).any().sum()) == 1
        assert math.isnan(spoiled.max())
        assert (spoiled.argmin().item(), ties.argmax().item(), ties.argmax(1).tolist()) == (5, 6, [6, 1])
        assert (few.max().item(), few.amin().item(), x.amax().item(), (x + 1).prod().item()) == (3, -1, 7, 40320)


def test_the_faults_of_stock_dtensor(ranks):
    ranks.run(stock_faults, "4")


REDUCTIONS = """
a.amax(0) | a.max(0) | a.min(0) | a.argmax() | a.argmin(0) | a.prod(0) | a.any(0) | a.all(0) | a.logsumexp(0)
"""
FLOAT_REDUCTIONS = """
a.var(0, correction=0) | a.norm(0, 0) | a.norm(-1, 0) | a.norm(3, 0) | a.norm(math.inf, 0) | a.norm(-math.inf, 0)
"""


def reductions_with_empty_shards(mesh):
    inf, nan = math.inf, math.nan
    special = torch.tensor([[-inf, inf, nan, 0, 2, -inf, 1], [-inf, 1, 3, 0, 2, 5, nan]])
    integers = torch.tensor([[-9, 0, 4], [-9, 3, 2]])
    cases = [
        (special, f"{REDUCTIONS}|{FLOAT_REDUCTIONS}"),
        (integers, REDUCTIONS),
        (integers > 0, "a.max(0)|a.amin(0)"),
    ]
    for whole, calls in cases:
        sharded = distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None)
        for call in map(str.strip, calls.split("|")):
            with btd.rules():
                results = evaluate(call, [sharded] * 4)
            results, expected = [result.full_tensor() for result in results], evaluate(call, [whole] * 4)
            torch.testing.assert_close(results, expected, equal_nan=True, msg=f"{call}: {results}, not {expected}")
    masked = torch.tensor([-inf, 1.0])
    sharded = distribute_tensor(masked, mesh, [Shard(0)], src_data_rank=None).requires_grad_()
    with btd.rules():
        total = sharded.logsumexp(0)
    total.full_tensor().backward()
    assert sharded.grad.full_tensor().tolist() == [0, 1]


def test_reductions_with_empty_shards_and_values_that_are_not_finite(ranks):
    ranks.run(reductions_with_empty_shards, "4")


def communication(mesh):
    q = bt.quantize(torch.randn(5, 1001), "mxfp4")
    x, y = distribute_tensor(q, mesh, [Shard(1)]), distribute_tensor(q.dequantize(), mesh, [Shard(0)])

    def collectives(call):
        with traffic() as sent, CommDebugMode() as mode, btd.rules():
            result = call()
        assert all("reduce" in str(op) for op in mode.get_comm_counts())
        assert all(size < 100 for _, size in sent)
        return result, mode.get_total_counts()

    for call in (lambda: (x.sum(1) * 2 + x.mean(1)).sum(), lambda: F.linear(x, x).t()[1:]):
        result, count = collectives(call)
        assert (result.placements, count) == ((Partial(),), 0)
    assert collectives(lambda: F.pad(y, (2, 2), "reflect"))[1] == 0
    for call in (x.var, lambda: x.std(1), x.norm, lambda: x.logsumexp(1), x.argmax):
        assert 1 <= collectives(call)[1] <= 2


def test_what_is_communicated(ranks):
    ranks.run(communication, "3")


def outputs(mesh):
    a, b = torch.randn(5, 70), torch.randn(5, 70)
    x, y = distribute_tensor(bt.quantize(a, "mxfp8"), mesh, [Shard(0)]), distribute_tensor(b, mesh, [Shard(1)])
    expected = bt.quantize(a, "mxfp8") * b
    for placement in (Replicate(), Shard(0), Shard(1)):
        plain, rounded = (
            distribute_tensor(t, mesh, [placement]) for t in (torch.zeros(5, 70), bt.quantize(a, "nvfp4"))
        )
        address = plain.to_local().data_ptr()
        with btd.rules():
            assert torch.mul(x, y, out=plain) is plain
            assert torch.mul(x, y, out=rounded) is rounded
        assert plain.to_local().data_ptr() == address
        assert_same_bits(plain.full_tensor(), expected)
        assert_same_parts(rounded.full_tensor(), bt.quantize(expected, "nvfp4"))
    pending = DTensor.from_local(torch.ones(5), mesh, [Partial()])
    with btd.rules():
        torch.testing.assert_close(torch.sum(y, 1, out=torch.empty(0)), b.sum(1))
        torch.testing.assert_close(torch.amax(y, 1, out=pending).full_tensor(), b.amax(1))
        assert_same_bits(x.dequantize().full_tensor(), bt.quantize(a, "mxfp8"))
        with pytest.raises(RuntimeError):
            x @ y


def test_out(ranks):
    ranks.run(outputs, "3")


def users_rule(mesh):
    if "outer" not in spmd._infer._RULES:
        spmd.register_rule("outer", spmd.Rule("i,j->ij", linear=[[0], [1]]))
    a, b = torch.randn(5), torch.randn(4)
    with btd.rules():
        result = torch.outer(
            distribute_tensor(a, mesh, [Shard(0), Replicate()]), distribute_tensor(b, mesh, [Replicate(), Shard(0)])
        )
    assert result.placements == (Shard(0), Shard(1))
    assert torch.equal(result.full_tensor(), torch.outer(a, b))


def test_a_users_rule_runs(ranks):
    ranks.run(users_rule, "2x2")
