"""`F.linear` and `quantize` keep plans for small calls. Whatever changes between two calls must be noticed."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import blocktensor as bt
from blocktensor._kernels import plans

from ..helpers import ALL_FORMATS, DTYPES, dense, varied


@pytest.fixture
def operands():
    x, q, bias = torch.randn(3, 64), bt.quantize(torch.randn(64, 64), "q4_0"), torch.randn(64)
    F.linear(x, q, bias)
    assert plans.plan_for(q._holder.packed, q._geometry).native is not None
    return x, q, bias


def assert_right(*args):
    torch.testing.assert_close(F.linear(*args), F.linear(*map(dense, args)), atol=1e-4, rtol=1e-5)


INPUTS = {
    "other values": lambda x: 2 * x,
    "fewer rows": lambda x: x[:2],
    "more dims": lambda x: x[None],
    "strided": lambda x: x.t().contiguous().t(),
    "expanded": lambda x: x[:1].expand(3, 64),
    "negated": torch._neg_view,
    "sparse": lambda x: x.to_sparse(),
    "quantized": lambda x: bt.quantize(x, "q8_0"),
    "quantized the other way": lambda x: bt.quantize(x.t().contiguous(), "q8_0").t(),
}


@pytest.mark.parametrize("change", INPUTS)
def test_another_input(operands, change):
    x, q, bias = operands
    for each in (INPUTS[change](x), bt.quantize(x, "mxfp8"), INPUTS[change](x), x):
        assert_right(each, q, bias)


def test_another_bias(operands):
    x, q, bias = operands
    for each in (None, torch.randn(128)[::2], torch._neg_view(bias), bias[:1], x, bt.quantize(bias, "q8_0")):
        assert_right(x, q, each)


def test_what_does_not_fit_is_refused(operands):
    x, q, bias = operands
    for args in ((x.bfloat16(), q), (x[:, :32], q), (x, q, bias[:9]), (x, q, bias.half()), (x.to("meta"), q)):
        with pytest.raises(RuntimeError):
            F.linear(*args)


WEIGHTS = {
    "written": lambda q: q.copy_(torch.randn(64, 64)),
    "refined": lambda q: q[:, 5:9].copy_(bt.quantize(1000 * torch.randn(64, 4), "q4_0")),
    "transposed": lambda q: q.t_(),
    "rebound": lambda q: setattr(q, "data", bt.quantize(torch.randn(64, 64), "mxfp4")),
    "moved": lambda q: q.share_memory_().copy_(torch.randn(64, 64)),
    "swapped": lambda q: torch.utils.swap_tensors(q, bt.quantize(torch.randn(64, 64), "int8")),
}


@pytest.mark.filterwarnings("ignore:.*refine")
@pytest.mark.parametrize("change", WEIGHTS)
def test_a_changed_weight(operands, change):
    x, q, bias = operands
    WEIGHTS[change](q)
    assert_right(x, q, bias)


def test_a_view_that_is_read_through_a_copy():
    x, q = torch.randn(3, 32), bt.quantize(torch.randn(8, 64), "q4_0")
    view = q[:, ::2]
    for _ in range(2):
        assert_right(x, view)
        q.copy_(torch.randn(8, 64))


@pytest.mark.parametrize("which", range(3))
def test_a_gradient_that_is_wanted_later(operands, which):
    operands[which].requires_grad_()
    assert F.linear(*operands).requires_grad


def test_modes_that_begin_later(operands, monkeypatch):
    x, q, _ = operands
    with torch.autocast("cpu"):
        assert F.linear(x, q).dtype == torch.bfloat16
    with FlopCounterMode(display=False) as counter:
        F.linear(x, q)
    assert counter.get_total_flops() == 2 * 3 * 64 * 64
    with torch.inference_mode():
        assert F.linear(x, q).is_inference()
    monkeypatch.setattr(bt._kernels.reference, "matmul", lambda x, weight, out, *rest: out.fill_(7))
    with bt.backend("reference"):
        assert F.linear(x, q).unique() == 7


def test_copies_leave_the_plan_behind(operands):
    x, q, bias = operands
    copies = [copy.deepcopy(q), pickle.loads(pickle.dumps(q))]
    q.zero_()
    for each in copies:
        assert_right(x, each, bias)


@pytest.mark.parametrize("record", ALL_FORMATS, ids=lambda record: record.name)
@pytest.mark.parametrize("dtype", DTYPES)
def test_quantize_gives_what_the_long_path_does(record, dtype):
    for shape in ((96,), (2, 3, 40), (2, 3, 40), (1, 33)):
        values = varied(*shape, dtype=dtype)
        short, long = bt.quantize(values, record), bt.quantize(values, record, scale_rule=record.scale_rule)
        assert (short._layout, short.stride(), short.dtype) == (long._layout, long.stride(), long.dtype)
        assert all(map(torch.equal, short._packed.tensors(), long._packed.tensors()))
