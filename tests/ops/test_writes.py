import math
import warnings

import pytest
import torch
import torch.nn.functional as F

import blocktensor as bt

from ..helpers import assert_same_bits, assert_same_parts, raw, rebuilt, varied

pytestmark = pytest.mark.filterwarnings("error::blocktensor.GridWarning")


def test_a_whole_write_equals_quantize(fmt):
    q, x = bt.quantize(varied(6, 150), fmt), varied(6, 150) * 100
    address = q.codes.data_ptr()
    assert_same_parts(q.copy_(x), bt.quantize(x, fmt))
    expected = bt.quantize(q.dequantize() * 3 + 1, fmt)
    assert_same_parts(torch.add(q * 3, 1, out=q), expected)
    assert_same_parts(q.t().mul_(0.3).t(), bt.quantize(expected * 0.3, fmt))
    assert_same_parts(q.view(-1).fill_(2.5).view(6, 150), bt.quantize(torch.full((6, 150), 2.5), fmt))
    assert not q.zero_().any()
    assert q.codes.data_ptr() == address


def test_whole_blocks_get_fresh_scales():
    q, x = bt.quantize(varied(4, 100), "mxfp4"), varied(2, 68) * 1000
    expected = q.dequantize()
    expected[1:3, 32:] = bt.quantize(x, "mxfp4")
    q[1:3, 32:] = x
    assert_same_bits(q, expected)
    assert q.block_size == (1, 32)


def test_part_of_a_block_keeps_its_scale(fmt):
    q = bt.quantize(varied(4, 100), fmt, block_size=32)
    expected, scale = q.dequantize(), q.scale.clone()
    expected[1, 35:40] = expected[1, 50:55]
    q[1, 35:40] = expected[1, 50:55]
    assert_same_bits(q, expected, signed_zeros=False)
    assert torch.equal(raw(q.scale), raw(scale))


@pytest.mark.parametrize("value", [1e4, math.nan])
def test_values_out_of_range_refine_the_grid(fmt, value):
    q = bt.quantize(varied(4, 96), fmt, block_size=32)
    expected, earlier_view = q.dequantize(), q[:, 30:]
    earlier_view.dequantize()
    with pytest.warns(bt.GridWarning, match=r"block size goes from \(1, 32\) to \(1, 8\)"):
        q[1, 40:48] = value
    expected[1, 40:48] = bt.quantize(torch.full((8,), value), fmt)
    assert_same_bits(q, expected)
    assert_same_bits(earlier_view, expected[:, 30:])


def test_a_row_beyond_the_outer_scale_refines_the_outer_grid():
    q, row = bt.quantize(varied(4, 64), "nvfp4"), varied(64) * 1e4
    expected = q.dequantize()
    q[1] = expected[2]
    expected[1] = expected[2]
    with pytest.warns(bt.GridWarning, match="outer block size"):
        q[3] = row
    expected[3] = bt.quantize(row, "nvfp4")
    assert_same_bits(q, expected)
    assert q.block_size == (1, 16)


def test_zeros_follow_their_block_to_a_new_scale():
    q = bt.quantize(torch.zeros(2, 64), "mxfp8")
    q[0, 3] = 96
    assert q.block_size == (1, 32)
    assert q.sum() == q[0, 3] == 96


def test_quantized_values_arrive_bit_for_bit(fmt):
    source = bt.quantize(varied(6, 150) * 50, fmt)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for place in (
            (),
            (slice(1, 4), slice(7, 90)),
            (slice(None), slice(0, None, 3)),
            ([4, 0],),
            (slice(None), [9, 140]),
        ):
            q = bt.quantize(varied(6, 150), fmt)
            expected = q.dequantize()
            q[place], expected[place] = source[place], source[place].dequantize()
            assert_same_bits(q, expected)


def test_a_whole_copy_takes_the_grid_of_its_source(fmt):
    source, q = bt.quantize(varied(6, 150), fmt, block_size=32)[:, 22:], bt.quantize(varied(6, 128), fmt, block_size=32)
    alias = q.detach()
    q.t().copy_(source.t())
    assert_same_parts(alias, source)
    source.zero_()
    assert alias.any()


def test_putting_back_a_slice_changes_nothing(fmt):
    q = bt.quantize(varied(6, 150), fmt)
    before = q.clone()
    q[2:, 37:99] = before[2:, 37:99]
    assert_same_parts(q, before)


def test_a_write_widens_the_scales():
    source = bt.quantize(varied(4, 64), "fp8")
    q = rebuilt(source, scale=source.scale.bfloat16()).clone()
    expected = torch.cat([q[:2].dequantize(), source[2:].dequantize()])
    q[2:] = source[2:]
    assert_same_bits(q, expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda t: t.index_fill_(0, torch.tensor([1]), 0.5),
        lambda t: t.index_copy_(0, torch.tensor([1]), torch.full((1, 128), 0.5)),
        lambda t: t.index_add_(0, torch.tensor([1]), 0.5 - t[1:2]),
        lambda t: t.masked_fill_(torch.arange(4)[:, None] == 1, 0.5),
        lambda t: t.scatter_(0, torch.ones(1, 128).long(), 0.5),
        lambda t: t.__setitem__([1], 0.5),
    ],
)
def test_writes_at_chosen_places_leave_the_rest(call):
    q = bt.quantize(varied(4, 128), "int4_sym")  # rounding again would shrink every value
    before = q.dequantize()
    call(q)
    assert_same_bits(q.dequantize()[[0, 2, 3]], before[[0, 2, 3]])
    torch.testing.assert_close(q.dequantize()[1], bt.quantize(torch.full((128,), 0.5), "int4_sym").dequantize())


def test_a_write_that_fails_changes_nothing():
    q = bt.quantize(varied(4, 64), "mxfp4")
    before = q.clone()
    with pytest.raises(IndexError):
        q[[0, 9]] = 1.0
    with pytest.raises(bt.GridWarning):
        q[:, 5:40] = 1e9
    assert_same_parts(q, before)


def test_a_copy_shares_nothing():
    q = bt.quantize(varied(4, 64), "mxfp4")
    before = q.dequantize()
    for copy in (
        q.clone(),
        q.bfloat16(),
        q.t().contiguous(),
        torch.cat([q]),
        q.repeat(1, 1),
        F.pad(q, (0, 0)),
        q.flip([]),
    ):
        copy.zero_()
    assert_same_bits(q, before)


def test_initializers(fmt):
    layer = torch.nn.Linear(128, 64)
    bt.quantize_model(layer, fmt)
    for initialize in (
        layer.reset_parameters,
        lambda: torch.nn.init.normal_(layer.weight),
        lambda: torch.nn.init.eye_(layer.weight),
    ):
        torch.manual_seed(1)
        initialize()
        quantized, layer.weight = layer.weight, torch.nn.Parameter(torch.empty(64, 128))
        torch.manual_seed(1)
        initialize()
        assert_same_bits(quantized, bt.quantize(layer.weight, fmt))
        layer.weight = quantized


def test_functions_that_write_into_their_own_copy_do_not_round():
    q = bt.quantize(varied(4, 64), "mxfp4")
    for call in (
        lambda t: F.dropout(t, 0.3),
        lambda t: t.index_fill(1, torch.tensor([3]), 0.123),
        lambda t: F.rrelu(t, training=True),
    ):
        torch.manual_seed(1)
        result = call(q)
        torch.manual_seed(1)
        assert type(result) is torch.Tensor
        assert_same_bits(result, call(q.dequantize()))


def test_changing_the_shape_in_place():
    q = bt.quantize(varied(4, 64), "mxfp4")
    twin = q.dequantize()
    for call in (lambda t: t.t_(), lambda t: t.unsqueeze_(1), lambda t: t.squeeze_(), lambda t: t.resize_(3, 20)):
        assert call(q) is q
        assert_same_bits(q, call(twin))
    with pytest.raises(ValueError, match="cannot grow"):
        q.resize_(9, 64)
