import runpy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import blocktensor as bt
from blocktensor._formats import registry

from ..helpers import ROOT, assert_same_bits


@pytest.fixture
def example(monkeypatch):
    monkeypatch.setattr(registry, "_FORMATS", bt.formats())
    return runpy.run_path(str(ROOT / "examples/extend.py"))


def test_every_form_of_the_example_op(example):
    op, q, weight = example["row_errors"], example["q"], example["weight"]
    expected = (q.dequantize() - weight).norm(dim=1)
    assert q.nbytes * 8 / q.numel() == 3.375
    torch.testing.assert_close(op(q, original=weight), expected)
    for out in (torch.empty(8), torch.empty(0), torch.empty(8, 2, dtype=torch.float64)[:, 1]):
        assert op(q, weight, out=out) is out
        torch.testing.assert_close(out.float(), expected)
    assert_same_bits(op(q, weight, out=bt.quantize(torch.zeros(8), "mxfp8")), bt.quantize(expected, "mxfp8"))
    assert op(q.to("meta"), weight.to("meta")).shape == (8,)
    torch.testing.assert_close(torch.compile(lambda: op(q, weight) + 1, backend="aot_eager")(), expected + 1)


def test_misuse(example):
    op, q, weight = example["row_errors"], example["q"], example["weight"]
    with pytest.raises(ValueError, match="two equal matrices"):
        op(q[1:], weight)
    with pytest.raises(TypeError, match=r"row_errors: out has dtype torch.int64"):
        op(q, weight, out=torch.empty(8, dtype=torch.int64))
    with pytest.raises(RuntimeError, match="no gradient"):
        op(q, weight.requires_grad_()).sum().backward()
    with pytest.raises(TypeError, match=r"return \(shape, dtype\)"):
        bt.define_op("bad", lambda x: x.shape, print)(q)


def test_ops_of_one_name_keep_their_own_kernels():
    ops = [bt.define_op("twin", lambda x: x, lambda x, out, n=n: out.fill_(n)) for n in (1, 2, 3)]
    q = bt.quantize(torch.zeros(4), "mxfp4")
    with FlopCounterMode(display=False):
        assert [op(q).tolist() for op in ops] == [[1] * 4, [2] * 4, [3] * 4]
