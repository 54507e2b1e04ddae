"""Random chains of structural ops and writes, against a dense twin that undergoes the same."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import note
from hypothesis import strategies as st

import blocktensor as bt

from ..helpers import ALL_FORMATS, DTYPES, assert_same_bits, rebuilt, varied
from ..settings import low_thresholds
from ..tiers import sweep

pytestmark = pytest.mark.filterwarnings("ignore::blocktensor.GridWarning")


def factors(rng, count):
    shape = []
    while count > 1 and len(shape) < 3:
        shape.append(rng.choice([n for n in range(1, count + 1) if count % n == 0]))
        count //= shape[-1]
    return [*shape, count]


def random_op(rng, shape):
    """The source text of an op that is valid for a tensor `t` of this shape."""
    if not shape:
        return rng.choice(["t[None]", "t.expand(3, 5)", "torch.stack([t, t])", "t.clone()", "t.flip(0)", "t.repeat(4)"])
    rank, d = len(shape), rng.randrange(len(shape))
    n, other = shape[d], rng.randrange(rank)
    a, b = sorted(rng.randint(0, n) for _ in "ab")
    at = ":, " * d
    ops = [
        f"t[{at}{a}:]",
        f"t[{at}{a // 2}:{b + 1}]",
        f"t[{at}{a // 2}::{rng.choice([2, 3, 8, 33])}]",
        f"t.transpose({d}, {other})",
        f"t.permute({rng.sample(range(rank), rank)})",
        f"t.reshape({factors(rng, math.prod(shape))})",
        f"t.flatten({min(d, other)}, {max(d, other)})",
        f"t.unflatten({d}, {factors(rng, n)})",
        "t.squeeze()",
        "t.contiguous()",
        "t.clone()",
        f"t.flip({list({d, other})})",
        f"t.roll({rng.randint(-40, 40)}, {d})",
        f"t.roll({rng.randint(-40, 40)})",
        f"torch.cat([t[{at}{a}:], t[{at}:{b}]], {d})",
        f"torch.cat(t.tensor_split({rng.randint(1, 5)}, {d}), {d})",
        f"torch.cat([t, t.flip({other})], {d})",
        f"F.pad(t, {[rng.randint(0, 20) for _ in range(2 * min(rank, rng.randint(1, 2)))]})",
        f"t.repeat({[rng.randint(1, 2) for _ in shape]})",
        f"t.repeat_interleave({rng.randint(1, 3)}, {d})",
    ]
    if rank < 4:
        ops += [
            f"t.unsqueeze({d})",
            f"torch.stack([t, t.flip({d})], {rng.randint(0, rank)})",
            f"t[{at}None].expand({[*shape[:d], 3, *shape[d:]]})",
        ]
    if n:
        index = [rng.randrange(n) for _ in range(rng.randint(1, 12))]
        ops += [f"t.select({d}, {index[0]})", f"t[{at}{index}]", f"t.index_select({d}, torch.tensor({sorted(index)}))"]
        ops += [f"t.unfold({d}, {max(a // 2, 1)}, {rng.randint(1, 9)})"] * (rank < 4)
    if d != other:
        ops.append(f"t.diagonal({rng.randint(-2, 2)}, {d}, {other})")
    if rank in (2, 3) and all(shape):
        widths = [rng.randrange(shape[-1]) for _ in "ab"]
        ops.append(f"F.pad(t, {widths}, {rng.choice(['reflect', 'replicate', 'circular'])!r})")
    return rng.choice(ops)


def apply(source, tensor):
    return eval(source, {"t": tensor, "torch": torch, "F": F})


def random_tensor(rng, record, dtype, shape=None):
    shape = [*rng.choice([[], [6], [33], [2, 5]]), rng.choice([20, 64, 70, 96])] if shape is None else list(shape)
    blocks = rng.choice([None, None, [rng.choice([1, 4, 6, 32, -1]) for _ in shape]])
    starts = [rng.choice([0, 0, 3, 16]) for _ in shape]
    q = bt.quantize(
        varied(*(n + start for n, start in zip(shape, starts, strict=True)), dtype=dtype), record, block_size=blocks
    )
    return q[tuple(slice(start, None) for start in starts)].clone()


def write(rng, q, twin, record, alive):
    """Write through a view. The twin gets what the view then reads, so nothing else may have changed."""
    kind = rng.choice(["dense", "small", "quantized", "fill", "add", "masked"])
    note(f"write {kind}")
    values, before = varied(*q.shape, dtype=q.dtype) * (0.01 if kind == "small" else 1), twin.clone()
    if kind == "quantized":
        values = random_tensor(rng, record, q.dtype, q.shape)
        assert_same_bits(q.copy_(values), values)
    elif kind == "fill":
        values = torch.full_like(values, rng.choice([0, 1.5, -300]))
        q.fill_(values.flatten()[0])
    elif kind == "add":
        q.add_(values)
        values += twin
    elif kind == "masked":
        mask = torch.rand(q.shape) < 0.3
        q[mask] = values[mask]
        values = torch.where(mask, values, twin)
        assert_same_bits(q.dequantize()[~mask], before[~mask], signed_zeros=False)
    else:
        q.copy_(values)
    # No worse than the step of the coarsest scale around.
    largest = max(float(each.abs().max()) for each in (values, *(t for _, t in alive)) if each.numel())
    assert (q.dequantize().float() - values.float()).abs().max() <= largest * (1 if record.bits == 2 else 0.3)
    twin.copy_(q.dequantize())


CHAINS = (st.sampled_from(ALL_FORMATS), st.sampled_from(DTYPES), st.integers(0, 2**32))


@sweep(*CHAINS, fast=120, slow=1200)
def test_chains(record, dtype, seed):
    check_chain(record, dtype, seed)


@sweep(*CHAINS, fast=40, slow=150)
def test_chains_in_pieces(record, dtype, seed):
    with low_thresholds(piece=600):
        check_chain(record, dtype, seed)


def check_chain(record, dtype, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    q = random_tensor(rng, record, dtype)
    twin = q.dequantize()
    alive = [(q, twin)]
    for _ in range(6):
        note(q)
        overlaps = (
            q.numel()
            and len(torch.arange(twin.untyped_storage().nbytes()).as_strided(q.shape, q.stride()).unique()) < q.numel()
        )
        if rng.random() < 0.25 and q.numel() and not overlaps:
            write(rng, q, twin, record, alive)
        else:
            source = random_op(rng, list(q.shape))
            note(source)
            result, expected = apply(source, q), apply(source, twin)
            if expected.numel() > 30_000:
                continue
            assert isinstance(result, bt.BlockTensor)
            if expected.untyped_storage() is not twin.untyped_storage():
                # A copy may choose other strides than torch's. The twin follows, so that later views alias alike.
                expected = torch.empty_strided(result.shape, result.stride(), dtype=dtype).copy_(expected)
            q, twin = result, expected
            alive.append((q, twin))
        for each, its_twin in alive:
            assert_same_bits(each, its_twin, signed_zeros=False)
    assert_same_bits(rebuilt(q), q)
