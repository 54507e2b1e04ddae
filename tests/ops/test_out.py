"""`out=`, and the ops that work in pieces. The second half shrinks the pieces so that small tensors have many."""

import logging
import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import blocktensor as bt

from ..helpers import assert_same_bits, assert_same_parts, dense, varied

aten = torch.ops.aten
CALLS = {
    "add": lambda a, b, **out: torch.add(a, b[0], alpha=2, **out),
    "addcdiv": lambda a, b, **out: torch.addcdiv(a, b, b.abs() + 1, value=0.5, **out),
    "addcmul": lambda a, b, **out: torch.addcmul(a, a, b, **out),
    "lerp": lambda a, b, **out: torch.lerp(a, b, 0.25, **out),
    "where": lambda a, b, **out: torch.where(a > 0, a, b, **out),
    "clamp": lambda a, b, **out: torch.clamp(a, max=b[:, :1], **out),
    "addmm": lambda a, b, **out: torch.addmm(a[:, :12], a, b.t(), beta=2, **out),
    "matmul": lambda a, b, **out: torch.matmul(a[None], b.t(), **out),
    "linear": lambda a, b, **out: F.linear(a[None], b, a[:, 0], **out),
    "sum": lambda a, b, **out: torch.sum(a, 0, **out),
    "cumsum": lambda a, b, **out: torch.cumsum(a, 1, **out),
    "normalize": lambda a, b, **out: F.normalize(a, **out),
    "cat": lambda a, b, **out: torch.cat([a, b], **out),
    "vstack": lambda a, b, **out: torch.vstack([a, b], **out),
    "index_select": lambda a, b, **out: torch.index_select(a, 0, torch.tensor([3, 1]), **out),
    "reflection_pad1d": lambda a, b, **out: aten.reflection_pad1d(a, [32, 32], **out),
}


@pytest.mark.filterwarnings("ignore::blocktensor.GridWarning")
@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_out(call, name):
    function, a, b = CALLS[call], bt.quantize(varied(12, 96), name), bt.quantize(varied(12, 96), name)
    result = function(a, b)
    torch.testing.assert_close(dense(result), function(dense(a), dense(b)), rtol=1e-4, atol=1e-3)

    gaps = torch.zeros(*result.shape, 2)
    for out in (torch.empty(result.shape), gaps[..., 0]):
        address = out.data_ptr()
        assert function(a, b, out=out) is out
        assert out.data_ptr() == address
        torch.testing.assert_close(out, dense(result))
    assert not gaps[..., 1].any()
    torch.testing.assert_close(function(a, b, out=torch.empty(0)), dense(result))

    rounded = result if isinstance(result, bt.BlockTensor) else bt.quantize(result, name)
    for out in (bt.quantize(torch.ones(result.shape), name), bt.quantize(torch.empty(0), name)):
        assert function(a, b, out=out) is out
        assert_same_bits(out, rounded)
    out = bt.quantize(torch.ones(result.shape), "q8_0")
    earlier_view, address = out[1:], out.codes.data_ptr()
    function(a, b, out=out)
    assert out.codes.data_ptr() == address
    assert_same_bits(earlier_view, bt.quantize(dense(result), "q8_0")[1:])


@pytest.mark.usefixtures("either_way")
def test_casting_resizing_and_overlap():
    q = bt.quantize(varied(12, 96), "mxfp4")
    x = q.dequantize()
    assert_same_bits(torch.mul(q, 3, out=torch.empty(12, 96).double()), (x * 3).double())
    assert_same_bits(torch.cat([q, q], out=torch.empty(24, 96).half()), torch.cat([x, x]).half())
    assert torch.equal(torch.gt(q, 0, out=torch.empty(0).bool()), x > 0)
    for out in (torch.empty(3), bt.quantize(torch.ones(3), "mxfp4")):
        with pytest.warns(UserWarning, match="An output with one or more elements was resized"):
            assert_same_bits(torch.neg(q, out=out), -x)
    square = x[:, :12].clone()
    expected = square @ x[:, 12:24]
    torch.testing.assert_close(torch.mm(square, q[:, 12:24], out=square), expected)
    assert_same_bits(torch.add(q, x, out=q), x * 2)
    with pytest.raises(RuntimeError, match="single memory location"):
        torch.neg(q[1:], out=q[:-1])


def test_a_product_writes_straight_into_out(monkeypatch):
    q, x, out, seen = bt.quantize(varied(12, 96), "mxfp4"), torch.randn(3, 12), torch.empty(3, 96), []
    monkeypatch.setattr(bt._kernels, "matmul", lambda x, weight, out, *rest: seen.append(out.data_ptr()))
    torch.mm(x, q, out=out)
    assert seen == [out.data_ptr()]


def test_the_in_place_form_of_a_product():
    q, x, total = bt.quantize(varied(12, 96), "mxfp4"), torch.randn(3, 12), torch.randn(3, 96)
    expected = torch.addmm(total, x, q, beta=2)
    assert torch.equal(total.addmm_(x, q, beta=2), expected)


@pytest.fixture
def largest_decode(monkeypatch, small_pieces):
    sizes, dequantize = [0], bt._kernels.dequantize
    monkeypatch.setattr(
        bt._kernels, "dequantize", lambda packed, out: (sizes.append(out.numel()), dequantize(packed, out))
    )
    return lambda: max(sizes)


def test_pointwise_ops_decode_a_piece_at_a_time(largest_decode, caplog):
    q, other = bt.quantize(varied(30, 100), "nvfp4")[:, 3:], bt.quantize(varied(97, 30), "q4_0").t()
    out = bt.quantize(torch.ones(30, 97), "nvfp4")
    with caplog.at_level(logging.DEBUG, "blocktensor"):
        results = [
            q.exp(),
            q * other,
            torch.addcdiv(q, q, other.abs() + 1, out=out).clone(),
            out.mul_(2),
            torch.zeros(30, 97).add_(q),
        ]
    assert largest_decode() <= 200
    assert not caplog.records
    x, y = q.dequantize(), other.dequantize()
    third = bt.quantize(torch.addcdiv(x, x, y.abs() + 1), "nvfp4")
    for result, expected in zip(
        results, [x.exp(), x * y, third, bt.quantize(third.dequantize() * 2, "nvfp4"), x], strict=True
    ):
        torch.testing.assert_close(dense(result), dense(expected))


REDUCTIONS = {
    **{
        name: getattr(torch, name)
        for name in [
            "sum",
            "nansum",
            "mean",
            "amax",
            "amin",
            "any",
            "all",
            "var",
            "std",
            "var_mean",
            "std_mean",
            "logsumexp",
        ]
    },
    "var, correction 0": lambda t, **options: torch.var(t, correction=0, **options),
    **{
        f"norm {p}": lambda t, p=p, **options: torch.linalg.vector_norm(t, p, **options)
        for p in (0, 1, 2, 3.5, math.inf, -math.inf)
    },
    "norm": torch.norm,
}
ONE_DIM = {name: getattr(torch, name) for name in ["max", "min", "aminmax", "argmax", "argmin", "prod"]}


@pytest.mark.parametrize("name", REDUCTIONS | ONE_DIM)
@pytest.mark.parametrize("spoiled", [False, True])
def test_reductions_decode_a_piece_at_a_time(largest_decode, name, spoiled):
    x = (torch.randn(3, 9, 250) / 20 + 1) * torch.randn(3, 9, 250).sign()
    x[1, 4, 200] = x[2, 1, 7] = math.nan if spoiled else 0
    whole, function = bt.quantize(x, "mxfp8"), (REDUCTIONS | ONE_DIM)[name]
    for q in (whole[..., 5:], whole.permute(2, 0, 1), whole[1, :, 3:], whole[2].t()):
        twin = twin_of(q)
        options = (
            [{"dim": 0}, {"dim": -1, "keepdim": True}]
            + [{"dim": (0, -1)}] * (name in REDUCTIONS)
            + [{}] * (name != "logsumexp")
        )
        for each in options:
            torch.testing.assert_close(
                function(q, **each), function(twin, **each), equal_nan=True, rtol=1e-4, atol=1e-4
            )
    assert largest_decode() <= 200


def twin_of(q):
    """Decoded past the kernel that `largest_decode` watches."""
    out = torch.empty(q.shape)
    bt._kernels.reference.dequantize(q._packed, out)
    return out


@pytest.mark.usefixtures("small_pieces")
def test_reductions_in_other_dtypes():
    q = bt.quantize(varied(30, 100) + 1000, "int8")
    for tensor in (q, q.bfloat16(), q.half(), q.double()):
        for call in (
            lambda t: t.mean(1),
            lambda t: t.sum(0, dtype=torch.float64),
            lambda t: t.var(),
            lambda t: t.sum(dtype=torch.int64),
        ):
            torch.testing.assert_close(call(tensor), call(tensor.dequantize()))
    values, index = torch.empty(0), torch.empty(0).long()
    assert torch.max(q, 1, out=(values, index)).indices is index
    assert torch.equal(index, q.dequantize().argmax(1))


@pytest.mark.usefixtures("either_way")
def test_places_outside_the_tensor_do_not_count():
    x = torch.full((20, 64), 3.0)
    x[:, :5], x[:, 45:] = -96, 96
    q = bt.quantize(x, "mxfp8")[:, 5:45].clone()
    assert (q.amax(), q.amin(), q.mean(), q.var(), q.all()) == (3, 3, 3, 0, True)
    assert_same_parts(q.mul_(1)[:, 27:], bt.quantize(torch.full((20, 13), 3.0), "mxfp8"))


def test_a_dispatch_mode_sees_the_product():
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    q, x = bt.quantize(varied(12, 96), "mxfp4"), torch.randn(3, 96)
    with Recorder():
        result = F.linear(x, q)
    assert aten.mm.default in seen
    assert torch.equal(result, F.linear(x, q))
