"""Moving data keeps every bit, and keeps grids as coarse as the values allow."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F

import blocktensor as bt

from ..helpers import CUSTOM, assert_same_bits, assert_same_parts, rebuilt, varied

pytestmark = pytest.mark.filterwarnings("ignore::blocktensor.GridWarning")

# On a tensor of shape [4, 6, 70].
CALLS = """
t[1:, 2:5, 7:61] | t[:, ::2, 3::5] | t.narrow(2, 33, 20) | t.narrow_copy(2, 33, 20) | t.select(2, 41) | t[2, 3, 50]
t[..., 70:] | t.chunk(3, 2) | t.split([5, 65], -1) | t.tensor_split(4, 1) | t.unbind(1) | t.hsplit(2)
t.unsafe_chunk(3, 2) | t.index_select(2, torch.tensor([69, 0, 1, 40])) | t[[3, -1, 0]]
t[:, torch.tensor([[1, 2], [5, 0]])] | t[[0, 2], :, [5, 66]] | t[:, [1, 2], [40, 3]]
t[torch.tensor([True, False, True, True])] | t[torch.eye(4, 6).bool()] | t[:, []] | torch.cat([t, t[:, :, 9:50]], 2)
torch.concat([t[2:], t]) | torch.hstack([t, t]) | torch.vstack([t[0, 0], t[1, 1]]) | torch.dstack([t[0], t[1]])
torch.column_stack([t[0, 0], t[1, 1]]) | torch.stack([t[0], t[3]], -1) | torch.cat([torch.empty(0), t])
t.repeat(2, 1, 1, 3) | t.tile(2) | t.repeat_interleave(3, 2) | t.repeat_interleave(torch.tensor([2, 0, 1, 3]), 0)
t.repeat_interleave(2) | t[0].t() | t.mT | t.permute(2, 0, 1) | t.movedim(0, 2) | t.swapaxes(0, 1) | t.view(24, 70)
t.view(4, 6, 7, 10) | t.reshape(70, 24) | t.mT.flatten() | t.ravel() | t[:1].squeeze() | t.unsqueeze(2)
t[:, :1].expand(2, 4, 9, 70) | t[..., :1].broadcast_to(4, 6, 5) | t.flip(2) | t.flip(0, 1) | t.fliplr()
t.rot90(1, (1, 2)) | t.roll(9, 2) | t.roll((1, -2), (0, 1)) | t.roll(100) | t.mT.contiguous() | t.mT.clone()
t[None].contiguous(memory_format=torch.channels_last) | t.diagonal(1, 1, 2) | t.unfold(2, 16, 8) | F.pad(t, (3, 40))
F.pad(t, (0, 5, 2, 0)) | F.pad(t, (-3, 4, 1, -1, 2, 2)) | F.pad(t, (-2, -2)) | F.pad(t[..., :0], (2, 2))
torch.slice_copy(t, 2, 5, 50) | torch.unbind_copy(t) | t.as_strided((3, 9), (71, 2), 4)
"""
CALLS = [call.strip() for line in CALLS.strip().splitlines() for call in line.split("|")]
CALLS += [
    f"F.pad({tensor}, {widths}, {mode!r})"
    for mode in ("reflect", "replicate", "circular")
    for tensor, widths in [("t", (5, 37)), ("t[0]", (-3, 4)), ("t", (2, 3, 4, 1)), ("t[None]", (1, 2, 3, 0, 2, 1))]
]


@pytest.mark.parametrize("block_size", [None, (4, 1), (2, 4, 16)], ids=["default", "transposed", "cuboid"])
@pytest.mark.covering
def test_every_structural_op(fmt, block_size):
    q = bt.quantize(varied(4, 7, 75), fmt, block_size=block_size)[:, 1:, 5:].clone()
    for call in CALLS:
        results, expected = (eval(call, {"t": t, "torch": torch, "F": F}) for t in (q, q.dequantize()))
        if isinstance(results, torch.Tensor):
            results, expected = [results], [expected]
        for result, twin in zip(results, expected, strict=True):
            assert isinstance(result, bt.BlockTensor), call
            assert_same_bits(result, twin, signed_zeros="pad" not in call)


def test_the_meta_device_gives_the_same_layouts():
    q = bt.quantize(varied(4, 6, 70), "int4", block_size=32)
    for call in CALLS:
        if "tensor(" in call or "eye" in call or "empty" in call:
            continue
        real, meta = (eval(call, {"t": t, "torch": torch, "F": F}) for t in (q, q.to("meta")))
        if isinstance(real, torch.Tensor):
            assert (meta.shape, meta.stride(), meta.format, meta.device.type) == (
                real.shape,
                real.stride(),
                real.format,
                "meta",
            )
            # Without values, a cut block cannot be known to heal or to hold a zero.
            assert meta.nbytes >= real.nbytes, call


@pytest.mark.parametrize("block_size", [None, (8, 1), (8, 8)])
@pytest.mark.covering(fmt=["mxfp4", "nvfp4", "int4", "fp8_block", "q2_k", "q5_k"])
def test_cat_of_chunks_restores_the_tensor(fmt, block_size):
    whole = bt.quantize(varied(21, 150), fmt, block_size=block_size)
    for q in (whole, whole[3:, 17:], whole.t()):
        for dim in (0, 1):
            for count in (1, 2, 3, 7, 20, 200):
                joined = torch.cat([piece.clone() for piece in q.chunk(count, dim)], dim)
                assert_same_parts(joined, q)
                assert (joined.nbytes, joined.outer_block_size) == (q.nbytes, q.outer_block_size)


def test_aligned_ops_never_grow_the_scales(fmt):
    q = bt.quantize(varied(256, 256), fmt)
    for result in (
        *(q.flip(0), q.flip(1), q.roll(128, 0), q.t().contiguous(), q.view(2, 128, 256), q.view(256, 2, 128), q[None]),
        *(q.repeat(2, 2), q.repeat_interleave(2, 1), q.repeat_interleave(2, 0), q.expand(3, -1, -1)),
        *(torch.cat([q, q]), torch.cat([q, q], 1), torch.stack([q, q]), torch.stack(q.unbind()), F.pad(q, (256, 256))),
    ):
        assert result.scale.numel() / result.numel() <= q.scale.numel() / q.numel()


@pytest.mark.parametrize(
    ("call", "block_size", "phase"),
    [
        ("t[:, 720:1440]", (1, 32), (0, 16)),
        ("t[:, 4::4]", (1, 8), (0, 1)),
        ("t[:, :70].flip(1)", (1, 32), (0, 26)),
        ("t.roll(8, 1)", (1, 32), (0, 24)),
        ("t.view(-1)", (32,), (0,)),
        ("t[:, 16:].reshape(-1)", (16,), (0,)),
        ("t.view(4, -1, 8)", (1, 4, 8), (0, 0, 0)),
        ("t.view(4, -1, 64)", (1, 1, 32), (0, 0, 0)),
        ("torch.cat([t[:, :72], t[:, 96:]], 1)", (1, 8), (0, 0)),
        ("torch.cat([t[:, :20], t[:, 32:44]], 1)", (1, 20), (0, 0)),
        ("torch.cat([t[:, 8:], t[:, :-8]], 0)", (1, 8), (0, 0)),
        ("torch.cat([t[:, :5], t[:, 5:40], t[:, 64:]], 1)", (1, 8), (0, 0)),
        ("F.pad(t[:, :70], (5, 40))", (1, 32), (0, 27)),
        ("F.pad(t, (5, 40))[:, 5:-40]", (1, 32), (0, 0)),
    ],
)
def test_grids(call, block_size, phase):
    result = eval(call, {"t": bt.quantize(varied(4, 2048), "mxfp4"), "torch": torch, "F": F})
    assert (result.block_size, result.phase) == (block_size, phase)


def test_whole_blocks_do_not_merge_when_their_scales_are_equal():
    q = bt.quantize(torch.ones(2, 24), "mxfp4")
    assert torch.cat([q, q, q], 1).block_size == (1, 24)


def test_a_join_widens_the_scales():
    q = bt.quantize(varied(4, 64), "fp8", block_size=32)
    pieces = [rebuilt(q, scale=q.scale.to(dtype)) for dtype in (torch.bfloat16, torch.float16, torch.float8_e8m0fnu)]
    joined = torch.cat(pieces)
    assert joined.scale.dtype == torch.float32
    assert_same_bits(joined, torch.cat([piece.dequantize() for piece in pieces]))


def test_multiplied_and_divided_outer_scales_join():
    q = bt.quantize(varied(4, 64), "nvfp4")
    pieces = [q, rebuilt(q, outer_scale=None, outer_divisor=37.3)]
    assert_same_bits(torch.stack(pieces), torch.stack([piece.dequantize() for piece in pieces]))


def test_unlike_pieces_join_as_dense():
    x = varied(4, 64)
    q = bt.quantize(x, "mxfp4")
    for other in (x, bt.quantize(x, "q4_0"), q.bfloat16()):
        joined = torch.cat([q, other])
        assert type(joined) is torch.Tensor
        assert_same_bits(joined, torch.cat([q.dequantize(), other + 0]), signed_zeros=False)
    assert_same_bits(F.pad(q, (1, 1), value=2.5), F.pad(q.dequantize(), (1, 1), value=2.5))
    assert type(F.pad(q, (1, 1), value=2.5)) is torch.Tensor


@pytest.mark.parametrize("record", [*bt.formats().values(), CUSTOM[0]], ids=lambda record: record.name)
def test_padding_is_zero_where_no_code_is(record):
    x = varied(3, 40)
    x[1, 39] = math.nan
    q = bt.quantize(x, record)
    assert_same_bits(F.pad(q, (3, 9, 1, 1)), F.pad(q.dequantize(), (3, 9, 1, 1)), signed_zeros=False)


def test_a_result_larger_than_dense_warns():
    q = bt.quantize(varied(5, 131), "int8", block_size=32)
    for call in (lambda: q.reshape(-1), lambda: q[:, ::33], lambda: torch.cat([q, q], 1), lambda: q[:, [0, 99, 1, 98]]):
        with pytest.warns(bt.GridWarning, match="larger than the .* dense"):
            call()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.cat([q, q]).flip(1)[:, 7:]


BAD_CALLS = """
torch.cat([t, t[:, 1:]]) | torch.cat([t, t], 2) | torch.cat([t[0, 0], t[0, 0]]) | torch.cat([t, t[0]])
torch.stack([t, t[1:]]) | torch.stack([t], 3) | t.view(7, -1) | t.t().view(-1) | t.narrow(1, 30, 30) | t.select(0, 4)
t[:, ::0] | t.permute(0, 0) | t.expand(5, 40) | t[[4]] | t[[0, 1], [1, 2, 3]] | t[[0], [40]] | t[torch.ones(3).bool()]
t[torch.ones(2)] | t.index_select(0, torch.tensor([4])) | t.index_select(1, torch.tensor([-1]))
t.index_select(0, torch.ones(1)) | t.index_select(0, torch.ones(1, 1).long()) | t.flip(2) | t.flip(0, 0)
t.roll((1, 2), 0) | t.roll(1, 2) | t.repeat(2) | t.repeat(1, -1) | F.pad(t, (1,)) | F.pad(t, (-30, -30))
F.pad(t, (40, 0), 'reflect') | F.pad(t, (-30, -30), 'replicate') | F.pad(t, (41, 0), 'circular')
F.pad(t[0], (1, 1), 'reflect') | t @ t | t.sum(2) | t + t.t() | t.copy_(t.t()) | t[:1].expand(4, 40).add_(1)
t[1:].copy_(t[:-1]) | t[1:].add_(t[:-1]) | t.fill_(t[0]) | torch.cat([t], out=t)
torch.add(t, 1, out=torch.empty(4, 40).long()) | torch.mm(t, t.t(), out=torch.empty(4, 4).double())
"""


@pytest.mark.parametrize("call", [call.strip() for line in BAD_CALLS.strip().splitlines() for call in line.split("|")])
def test_bad_arguments_raise_what_torch_raises(call):
    q = bt.quantize(varied(4, 40), "mxfp4")
    before = q.dequantize()
    with pytest.raises((RuntimeError, IndexError, ValueError)) as dense:
        eval(call, {"t": q.dequantize(), "torch": torch, "F": F})
    with pytest.raises(dense.type):
        eval(call, {"t": q, "torch": torch, "F": F})
    assert_same_bits(q, before)
