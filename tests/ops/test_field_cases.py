"""Faults that users of other quantized tensors meet, each with its right result."""

import pytest
import torch
import torch.nn.functional as F

import blocktensor as bt

from ..helpers import assert_same_bits, assert_same_parts, raw, varied

pytestmark = pytest.mark.usefixtures("backend")


def filled(shape, value, name, **options):
    return bt.quantize(torch.full(shape, float(value)), name, **options)


def test_a_shard_boundary_inside_a_block():
    q = bt.quantize(torch.randn(1152, 128) * torch.arange(1, 10).repeat_interleave(128)[:, None], "fp8_block")
    first, second = q.chunk(2)
    assert_same_bits(first, q.dequantize()[:576])
    assert_same_bits(second, q.dequantize()[576:])
    assert torch.equal(first.scale, q.scale[:5])
    assert torch.equal(second.scale, q.scale[4:])
    assert second.phase == (64, 0)


def test_fusing_parts_smaller_than_a_block():
    parts = [(384, 448), (64, 1344), (64, 2240)]
    q = torch.cat([filled((rows, 128), value, "fp8_block") for rows, value in parts])
    assert q.block_size == (64, 128)
    assert_same_bits(q, torch.cat([torch.full((rows, 128), float(value)) for rows, value in parts]))


def test_a_row_that_is_no_multiple_of_the_block():
    q, x = bt.quantize(torch.randn(64, 172), "q8_0"), torch.randn(3, 172)
    assert (q.scale.shape, q.dequantize().shape) == ((64, 6), (64, 172))
    torch.testing.assert_close(F.linear(x, q), F.linear(x, q.dequantize()), atol=1e-4, rtol=1e-5)


def test_the_block_size_is_not_inferred_from_the_scales():
    ones, scale = torch.ones(576, 256).to(torch.float8_e4m3fn), torch.arange(1.0, 11).view(5, 2)
    q = bt.from_parts(ones, scale, "fp8_block", shape=(576, 256))
    assert [q[place].item() for place in ((127, 0), (511, 0), (512, 0), (575, 255))] == [1, 7, 9, 10]


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4"])
def test_basic_shape_ops(name):
    whole = bt.quantize(varied(4, 128), name)
    for q, long in ((whole, 1), (whole.t(), 0)):
        for dim, sizes in ((long, 64), (1 - long, 2), (long, [32, 96])):
            for piece, expected in zip(q.split(sizes, dim), q.dequantize().split(sizes, dim), strict=True):
                assert_same_bits(piece.dequantize(), expected)
            assert_same_parts(torch.cat(q.split(sizes, dim), dim), q)


def test_fusing_keeps_each_outer_scale():
    q = torch.cat([filled((1, 16), 2688, "nvfp4"), filled((1, 16), 8064, "nvfp4")])
    assert q.outer_scale.tolist() == [[1], [3]]
    assert q.tolist() == [[2688] * 16, [8064] * 16]


def test_both_end_codes_of_e8m0():
    codes, scale = torch.full((3, 32), 0x38, dtype=torch.uint8), torch.tensor([[0], [134], [255]], dtype=torch.uint8)
    expected = torch.tensor([[2.0**-127], [128], [torch.nan]]).expand(3, 32)
    assert_same_bits(bt.from_parts(codes, scale, "mxfp8", shape=(3, 32)), expected)


@pytest.mark.parametrize(("value", "byte", "decoded"), [(2 - 2.0**-23, 119, 1.75), (2.0**-120, 0, 2.0**-120)])
def test_scale_selection_at_the_edges(value, byte, decoded):
    q = filled((32,), value, "mxfp8")
    assert (raw(q.scale).item(), q.tolist()) == (byte, [decoded] * 32)


@pytest.mark.parametrize(("rule", "byte", "first"), [("floor", 127, 6), ("rceil", 128, 8)])
def test_the_caller_chooses_the_scale_rule(rule, byte, first):
    q = bt.quantize(torch.tensor([7.5, 1] + [0] * 30), "mxfp4", scale_rule=rule)
    assert (raw(q.scale).item(), q.tolist()) == (byte, [first, 1] + [0] * 30)


def test_padding_takes_no_part_in_the_shared_exponent():
    q = bt.quantize(torch.tensor([[1.0, 2, 4, 8]]), "bfp8")
    assert q.reciprocal_().tolist() == [[1, 0.5, 0.25, 0.125]]


def test_a_composite_op_writes_its_output():
    a, b, c = (filled((1, 32), value, "mxfp8") for value in (1, 6, 2))
    for buffer in (torch.zeros(1, 32), filled((1, 32), 0, "mxfp8")):
        view, address = buffer[0, 3:], buffer.data_ptr()
        assert torch.addcdiv(a, b, c, value=0.5, out=buffer) is buffer
        assert buffer.data_ptr() == address != 0
        assert (buffer.tolist(), view.tolist()) == ([[2.5] * 32], [2.5] * 29)
