"""Writes and reads at chosen places, against dense tensors, and on both sides of the size thresholds."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, note, settings
from hypothesis import strategies as st

import blocktensor as bt
from blocktensor._grid import Axis, refine

from ..helpers import ALL_FORMATS, assert_same_bits, assert_same_parts, raw, varied
from ..random_writes import random_case
from ..settings import low_thresholds
from ..tiers import sweep

pytestmark = pytest.mark.filterwarnings("ignore::blocktensor.GridWarning", "ignore:index_reduce")
CASES = (st.sampled_from(ALL_FORMATS), st.integers(0, 2**32))


def case(record, seed):
    torch.default_generator.manual_seed(seed)
    q, description, write, is_exact = random_case(random.Random(seed), record)
    note(description)
    return q, write, is_exact


@sweep(*CASES, fast=150, slow=600)
def test_a_write_rounds_its_own_places_and_keeps_the_rest(record, seed):
    q, write, is_exact = case(record, seed)
    before, expected = q.dequantize(), write(q.dequantize())
    # A place is written if its new value does not follow from its old one alone, or differs from that.
    probe = torch.full_like(before, 12345.0)
    is_written = (raw(write(probe.clone())) != raw(probe)) | (raw(expected) != raw(before))
    after = write(q).dequantize()
    if is_exact:
        assert_same_bits(after, expected)
    else:
        step = max(float(before.abs().max()), float(expected.abs().max())) * (1 if record.bits == 2 else 0.3)
        assert (after - expected).abs().max() <= step
        assert ((raw(after) == raw(before)) | is_written).all() or "reduce" in write.kind


@sweep(*CASES, fast=50, slow=200)
def test_a_write_in_pieces_equals_the_write_in_one(record, seed):
    q, write, _ = case(record, seed)
    whole = write(q.clone())
    with low_thresholds(piece=400):
        write(q)
    assert_same_bits(q, whole)
    assert q.nbytes == whole.nbytes


COPIES = {
    "scatter_": lambda t, source: t.scatter_(0, torch.arange(2)[:, None].expand(2, 64), source),
    "masked_scatter_": lambda t, source: t.masked_scatter_(torch.arange(4)[:, None] < 2, source),
    "put_": lambda t, source: t.put_(torch.arange(128), source),
    "index_copy_": lambda t, source: t.index_copy_(1, torch.arange(63, -1, -1), source.repeat(2, 1)),
    "index_put_": lambda t, source: t.index_put_((torch.tensor([3, 0]),), source),
    "index_fill_": lambda t, source: t.index_fill_(0, torch.tensor([1]), source[0, 5]),
    "masked_fill_": lambda t, source: t.masked_fill_(torch.arange(64) < 32, source[0, 5]),
    "fill_": lambda t, source: t[1].fill_(source[0, 5]),
}


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("call", COPIES)
@pytest.mark.covering
def test_values_of_the_same_format_arrive_bit_for_bit(call, fmt):
    q, source = bt.quantize(varied(4, 64) * 20, fmt), bt.quantize(varied(2, 64), fmt)
    expected = q.dequantize()
    COPIES[call](q, source)
    COPIES[call](expected, source.dequantize())
    assert_same_bits(q, expected)


@pytest.mark.parametrize("call", ["scatter_", "masked_scatter_", "put_", "index_put_"])
def test_they_arrive_so_in_a_compiled_graph_too(call):
    q, source = (bt.quantize(varied(rows, 64) * rows, "int4_sym", block_size=32) for rows in (4, 2))
    expected = COPIES[call](q.dequantize(), source.dequantize())
    torch.compiler.reset()
    torch.compile(COPIES[call], backend="aot_eager", fullgraph=True)(q, source)
    assert_same_bits(q, expected)


@pytest.mark.parametrize("name", ["uint8", "q4_0", "nvfp4"])
def test_a_block_larger_than_a_piece_is_rounded_as_a_whole(name, small_pieces):
    values = varied(12, 100).clamp(-1, 1)  # under a signed scale, the first of two equal extremes decides
    q = bt.quantize(torch.zeros(12, 100), name, block_size=(-1, -1))
    assert_same_parts(torch.mul(values, 1, out=q), bt.quantize(values, name, block_size=(-1, -1)))


@pytest.mark.parametrize(
    "call",
    [
        lambda t: t.index_copy_(0, torch.tensor([-1]), torch.ones(1, 64)),
        lambda t: t.index_copy_(0, torch.tensor([1]), torch.ones(2, 64)),
        lambda t: t.index_copy_(0, torch.tensor([1]), torch.ones(1, 64).double()),
        lambda t: t.index_add_(2, torch.tensor([1]), torch.ones(1, 64)),
        lambda t: t.index_fill_(0, torch.tensor([4]), 1),
        lambda t: t.index_put_((torch.tensor([0, 1]),), torch.ones(3, 64)),
        lambda t: t.scatter_(1, torch.tensor([[64]]), 1),
        lambda t: t.scatter_(1, torch.zeros(5, 1).long(), 1),
        lambda t: t.scatter_reduce_(1, torch.tensor([[0]]), torch.ones(1, 1), "median"),
        lambda t: t.put_(torch.tensor([256]), torch.ones(1)),
        lambda t: t.put_(torch.tensor([-257]), torch.ones(1)),
        lambda t: t.masked_scatter_(torch.ones(64).bool(), torch.ones(255)),
        lambda t: t.masked_fill_(torch.ones(63).bool(), 1),
        lambda t: t.masked_fill_(torch.ones(64).bool(), 1e39),
        lambda t: t.__setitem__(torch.ones(4, 64).bool(), torch.ones(7)),
    ],
)
def test_what_torch_refuses_is_refused_and_changes_nothing(call):
    q = bt.quantize(varied(4, 64), "mxfp4")
    before = q.clone()
    with pytest.raises((IndexError, RuntimeError)) as dense_error:
        call(q.dequantize())
    with pytest.raises(dense_error.type):
        call(q)
    assert_same_parts(q, before)


READS = {
    "points": lambda t: t.t()[torch.arange(12) * 7, torch.arange(12)],
    "gather": lambda t: t.gather(1, torch.arange(24).view(12, 2) * 4),
    "take": lambda t: t.t().take(torch.tensor([[0, -1], [700, 3]])),
    "masked_select": lambda t: t.masked_select(torch.arange(100) % 7 == 0),
    "roll": lambda t: t.roll(5),
    "roll by dims": lambda t: t.roll((7, -33), (0, 1)),
    "flip": lambda t: t.view(-1).flip(0),
    "embedding": lambda t: F.embedding(torch.tensor([99, 3]), t.t()),
    "float64": lambda t: t.double() + 0,
    "quantize": lambda t: bt.quantize(t, "nvfp4"),
    "quantize transposed": lambda t: bt.quantize(t.t(), "q4_0"),
}


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("call", READS)
def test_reads(call):
    for record in ALL_FORMATS:
        q = bt.quantize(varied(12, 103), record)[:, 3:].clone()
        assert_same_bits(READS[call](q), READS[call](q.dequantize()))


@pytest.mark.usefixtures("either_way")
def test_equal():
    q = bt.quantize(varied(12, 100), "mxfp4")
    other = q.dequantize()
    assert torch.equal(q, q.clone())
    assert torch.equal(other, q)
    assert not torch.equal(q, q[1:])
    other[-1, -1] += 1e-6 + other[-1, -1].abs() * 1e-6
    assert not torch.equal(q, other)
    assert torch.allclose(q, other, atol=1e-5)


def test_equal_at_a_real_size():
    q = bt.quantize(torch.randn(1025, 1024), "mxfp4")
    assert torch.equal(q, q.clone())


@settings(max_examples=1000)
@given(st.integers(1, 40), st.integers(1, 12), st.integers(0, 99), st.integers(0, 99), st.integers(0, 5), st.booleans())
def test_the_grid_of_a_cycle_is_that_of_its_positions(size, block, phase, first, laps, backwards):
    axis = Axis(size, block, phase % block)
    cycle = refine.Cycle(size - 1, -1, size, size) if backwards else refine.Cycle(first % size, 1, size * laps, size)
    positions = (cycle.first + cycle.step * np.arange(cycle.length)) % size
    assert refine.take_cycle(axis, cycle) == refine.take(axis, positions)
