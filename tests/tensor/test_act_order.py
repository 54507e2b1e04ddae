"""Act-order weights mean what their dequantized values do, and keep their packed size where it matters."""

import copy
import io
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import blocktensor as bt
from blocktensor._tensor import act_order
from blocktensor._tensor.act_order import Sorted, sorted_form

from ..helpers import assert_same_bits, dense, rebuilt, varied


def make(*shape, fmt="int4", order=None):
    """An act-order tensor, and its values as found without it."""
    weight = bt.quantize(varied(*shape), fmt, block_size=32)
    order = torch.rand(*shape[:-2], shape[-1]).argsort().int() if order is None else order
    values = torch.empty(shape).scatter_(-1, order.long().unsqueeze(-2).expand(shape), weight.dequantize())
    return Sorted(weight, order).tensor(), values


@pytest.fixture
def stays_sorted(monkeypatch):
    monkeypatch.delattr(act_order, "_unsorted")


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4 * float(expected.detach().abs().max()))


KEEP_THE_SIZE = {
    "clone": lambda w: w.clone(),
    "dtype": lambda w: w.double(),
    "rows": lambda w: w[..., 3:11:2, :],
    "no rows": lambda w: w[..., 4:4, :] if w.ndim == 2 else w,
    "transpose": lambda w: w.mT.clone(),
    "in-place transpose": lambda w: w.clone().transpose_(-1, -2),
    "chunk and cat": lambda w: torch.cat(w.chunk(3, -2)[::-1], -2),
    "stack": lambda w: torch.stack([w, w] if w.ndim == 2 else [w[2], w[0]]),
    "index": lambda w: w[torch.tensor([2, 0, 2])],
    "expand": lambda w: w.expand(2, -1, -1) if w.ndim == 2 else w[1:2].expand(2, -1, -1),
    "parameter": lambda w: nn.Parameter(w, requires_grad=False).data,
    "deepcopy": copy.deepcopy,
    "pickle": lambda w: pickle.loads(pickle.dumps(w[1:])),
}
OTHERS = {
    "columns": lambda w: w[1:, ..., 5:70],
    "one row": lambda w: w[1, ..., 3:],
    "element": lambda w: w.flatten()[1034],
    "reshape": lambda w: w.view(-1, 48)[5:9],
    "contiguous transpose": lambda w: w.mT.contiguous(),
    "cat of columns": lambda w: torch.cat([w, w], -1),
    "cat with dense": lambda w: torch.cat([w, torch.ones(w.shape)], -2),
    "flip": lambda w: w.flip(-1),
    "pointwise": lambda w: w * 2 + w,
    "amax": lambda w: w.amax(-1),
    "integers": lambda w: w.to(torch.int32).float(),
    "zeros_like": torch.zeros_like,
    "write to its own copy": lambda w: w.index_fill(0, torch.tensor([1]), 0.3),
    "quantize": lambda w: bt.quantize(w, "q8_0"),
}


@pytest.mark.parametrize("shape", [(12, 96), (3, 12, 96)], ids=str)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
class TestOps:
    @pytest.mark.parametrize("op", KEEP_THE_SIZE)
    def test_that_keep_the_packed_size(self, op, mode, shape, stays_sorted):
        weight, values = make(*shape)
        with mode():
            result = KEEP_THE_SIZE[op](weight)
            assert sorted_form(result) is not None
            assert_same_bits(result, KEEP_THE_SIZE[op](values))

    @pytest.mark.filterwarnings("ignore::blocktensor.GridWarning")
    @pytest.mark.parametrize("op", OTHERS)
    def test_others(self, op, mode, shape):
        weight, values = make(*shape)
        with mode():
            assert_same_bits(OTHERS[op](weight), OTHERS[op](values))


@pytest.mark.parametrize("fmt", ["int4", "int8", "nvfp4"])
def test_the_public_parts_describe_the_weight_in_its_own_order(fmt):
    weight, values = make(64, 96, fmt=fmt)
    assert (weight.block_size, weight.format.name) == ((1, 1), fmt)
    assert_same_bits(rebuilt(weight), values)
    assert_same_bits(weight.dequantize(out=torch.empty(64, 96)), values)
    assert f"act_order=True, nbytes={weight.nbytes})" in " ".join(repr(weight).split())


def test_different_orders_are_concatenated_exactly_with_a_warning():
    (a, a_values), (b, b_values) = make(4, 64), make(4, 64)
    with pytest.warns(bt.GridWarning, match="larger than"):
        assert_same_bits(torch.cat([a, b]), torch.cat([a_values, b_values]))


def test_an_expert_in_plain_order_is_stacked_with_the_others(stays_sorted):
    (a, values), b = make(4, 64), bt.quantize(varied(4, 64), "int4", block_size=32)
    assert_same_bits(torch.stack([b, a]), torch.stack([b.dequantize(), values]))


PRODUCTS = {
    "linear": lambda x, w: F.linear(x, w[0], torch.ones(40)),
    "linear of a vector": lambda x, w: F.linear(x[0, 0], w[1, 8:]),
    "matmul": lambda x, w: x @ w[2].T,
    "weight first": lambda x, w: w[1] @ x[0].T,
    "addmm": lambda x, w: torch.addmm(torch.ones(40), x[0], w[1].T, alpha=2, beta=3),
    "bmm": lambda x, w: torch.bmm(x, w.mT),
    "bmm, weight first": lambda x, w: torch.bmm(w, x.mT),
    "grouped": lambda x, w: F.grouped_mm(x.flatten(0, 1), w.mT, offs=torch.tensor([4, 4, 15]).int()),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_matmuls_and_their_gradients_use_the_sorted_codes(name, stays_sorted, monkeypatch):
    weight, values = make(3, 40, 96)
    if "bmm" not in name:  # small matrices of a batch are decoded together
        monkeypatch.delattr(bt._kernels, "dequantize")
    x = torch.randn(3, 5, 96, requires_grad=True)
    ours, theirs = (PRODUCTS[name](x, each) for each in (weight, values))
    close(ours, theirs)
    gradient = torch.randn_like(theirs)
    close(*(torch.autograd.grad(each, x, gradient)[0] for each in (ours, theirs)))
    with torch.inference_mode():
        close(PRODUCTS[name](x, weight), theirs.detach())


def test_linear_takes_the_short_way(stays_sorted, monkeypatch):
    (weight, values), x = make(40, 96), bt.quantize(torch.randn(2, 96), "q8_0")
    expected, plain = F.linear(dense(x), values), dense(x)
    close(F.linear(x, weight), expected)
    monkeypatch.delattr(bt._kernels, "matmul")
    close(F.linear(plain, weight), expected)


def test_autocast_and_a_gradient_for_the_weight(stays_sorted):
    (weight, values), x = make(40, 96), torch.randn(2, 96)
    with torch.autocast("cpu"):
        result = F.linear(x, weight)
    assert result.dtype == torch.bfloat16
    assert (result - x @ values.T).norm() < 0.02 * result.norm()
    F.linear(x, weight.requires_grad_()).sum().backward()
    close(weight.grad, x.sum(0).expand(40, 96))


def test_bad_shapes_raise_as_for_any_tensor():
    weight, _ = make(8, 64)
    for size in (32, 96):
        with pytest.raises((RuntimeError, ValueError), match="cannot be multiplied"):
            F.linear(torch.ones(2, size), weight)


@pytest.mark.slow
def test_compile():
    x = torch.randn(2, 96, requires_grad=True)
    compiled = torch.compile(lambda x, weight: F.linear(x, weight).relu(), backend="aot_eager", fullgraph=True)
    for weight, values in (make(40, 96), make(40, 96)):
        ours, theirs = compiled(x, weight), F.linear(x, values).relu()
        close(ours, theirs)
        close(*(torch.autograd.grad(each.sum(), x)[0] for each in (ours, theirs)))


def test_a_module_keeps_it_through_conversions_and_state_dicts(stays_sorted):
    (weight, _), (other, values) = make(8, 64), make(8, 64)
    layer = nn.Linear(64, 8, bias=False)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    torch.save({"weight": other}, file := io.BytesIO())
    file.seek(0)
    layer.load_state_dict(torch.load(file, weights_only=True))
    assert_same_bits(weight, values)
    assert_same_bits(layer.bfloat16().weight, values.bfloat16())
    assert_same_bits(copy.deepcopy(layer).share_memory().weight, values.bfloat16())
    assert layer.to("meta").weight.nbytes == other.nbytes


def test_copy_into_rows():
    (weight, values), new = make(8, 64), varied(3, 64)
    order = sorted_form(weight).order
    weight[2:5] = new
    values[2:5, order] = bt.quantize(new[:, order], "int4", block_size=32).dequantize()
    assert_same_bits(weight, values)
    size = weight.nbytes
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        weight.copy_(rebuilt(weight))
    assert_same_bits(weight, values)
    assert weight.nbytes == size


WRITES = {
    "mul_": lambda w: w.mul_(2),
    "zero_ of a view": lambda w: w[:, 3:9].zero_(),
    "columns": lambda w: w[:, :8].copy_(torch.ones(8, 8)),
    "element": lambda w: w.__setitem__((1, 2), 5.0),
    "index": lambda w: w.__setitem__(torch.tensor([1, 2]), 5.0),
    "mask": lambda w: w.__setitem__(torch.ones(8, 64).bool(), 5.0),
    "index_copy_": lambda w: w.index_copy_(0, torch.tensor([1]), torch.ones(1, 64)),
    "out": lambda w: torch.add(torch.ones(8, 64), 1, out=w),
    "quantize": lambda w: bt.quantize(torch.ones(8, 64), "int4", out=w),
    "init": lambda w: nn.init.normal_(w),
}


@pytest.mark.parametrize("name", WRITES)
def test_other_writes_raise_and_change_nothing(name):
    weight, values = make(8, 64)
    with pytest.raises(TypeError, match=r"an act-order weight .*; write to the result of dequantize\(\)"):
        WRITES[name](weight)
    assert_same_bits(weight, values)


def test_a_pickle_with_a_bad_order_is_refused():
    weight, _ = make(8, 64, order=torch.zeros(64).int())
    with pytest.raises(ValueError, match="not a permutation"):
        pickle.loads(pickle.dumps(weight))
