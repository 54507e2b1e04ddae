"""Autograd, modules, serialization and torch's modes."""

import copy
import io
import logging
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import blocktensor as bt
from blocktensor._tensor import pickling

from ..helpers import ALL_FORMATS, ROOT, assert_same_bits, assert_same_parts, varied


def quantized_linear(name="mxfp4"):
    layer = nn.Linear(70, 12)
    bt.quantize_model(layer, name)
    return layer


def test_gradients_reach_dense_inputs_and_no_dense_weight_is_saved():
    layer, x, saved = quantized_linear(), torch.randn(2, 3, 70, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (saved.append(t), t)[1], lambda t: t):
        y = layer(x)
    assert all(isinstance(t, bt.BlockTensor) for t in saved if t.numel() == 70 * 12)
    expected = F.linear(x, layer.weight.dequantize(), layer.bias)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), (x, layer.bias)) for out in (y, expected)))


@pytest.mark.parametrize(
    "function",
    [
        lambda w: F.linear(torch.ones(3, 70), w),
        lambda w: F.embedding(torch.tensor([1, 1, 4]), w),
        lambda w: torch.cat([w[:, 9:], w.flip(0)], 1)[[0, 2]].tanh(),
        lambda w: F.pad(F.pad(w, (2, 3), "circular"), (4, 0), "reflect") * 2,
        lambda w: (w.t().reshape(-1).softmax(0), w.amax(1), w.var())[1] + w.norm(),
    ],
)
@pytest.mark.filterwarnings("ignore::blocktensor.GridWarning")
def test_gradients_pass_straight_through_quantize(function):
    w = varied(6, 70).requires_grad_()
    q = bt.quantize(w, "mxfp4")
    twin = q.detach().dequantize().requires_grad_()
    function(twin).square().sum().backward()
    for start in (q, q.dequantize(torch.float64).float()):
        (gradient,) = torch.autograd.grad(function(start).square().sum(), w, retain_graph=True)
        assert type(gradient) is torch.Tensor
        torch.testing.assert_close(gradient, twin.grad, rtol=1e-4, atol=1e-3)


def test_a_write_invalidates_the_backward_pass():
    for write in (lambda q: q[0].zero_(), lambda q: bt.quantize(torch.ones(12, 70), "mxfp4", out=q)):
        layer = quantized_linear()
        loss = layer(torch.randn(70, requires_grad=True)).sum()
        write(layer.weight)
        with pytest.raises(RuntimeError, match=r"modified by an inplace operation|has been modified inplace"):
            loss.backward()


def test_an_optimizer_keeps_dense_state():
    weight = nn.Parameter(bt.quantize(torch.ones(2, 32), "mxfp8"))
    optimizer = torch.optim.Adam([weight], lr=0.25)
    weight.sum().backward()
    optimizer.step()
    assert type(weight.grad) is type(optimizer.state[weight]["exp_avg"]) is torch.Tensor
    assert weight.tolist() == [[0.75] * 32] * 2


def test_forward_mode_and_vmap():
    layer, x = quantized_linear(), torch.randn(4, 70)
    torch.testing.assert_close(torch.vmap(layer)(x), layer(x))
    torch.testing.assert_close(torch.func.jvp(layer, (x,), (x,))[1], layer(x) - layer.bias)


@pytest.mark.parametrize("assign", [False, True])
def test_state_dict(fmt, assign):
    source, target = quantized_linear(fmt), quantized_linear(fmt)
    stream = io.BytesIO()
    torch.save(source.state_dict(), stream)
    stream.seek(0)
    target.load_state_dict(torch.load(stream, weights_only=True), assign=assign)
    assert_same_parts(target.weight, source.weight)
    plain = nn.Linear(70, 12)
    plain.load_state_dict(source.state_dict())
    assert_same_bits(plain.weight, source.weight)


def test_moving_a_module():
    layer = quantized_linear("nvfp4")
    before, parameter = copy.deepcopy(layer), layer.weight
    assert layer.to(torch.bfloat16).weight is parameter
    assert parameter.dtype == torch.bfloat16
    assert_same_parts(parameter, before.weight)
    layer.float().to("meta").to_empty(device="cpu").load_state_dict(before.state_dict())
    assert_same_parts(layer.weight, before.weight)


def test_setting_data():
    layer, other = quantized_linear(), bt.quantize(varied(5, 70), "q8_0")
    layer.weight.data = other
    assert_same_parts(layer.weight, other)
    layer.weight.data.zero_()
    assert not other.any()
    with pytest.raises(TypeError, match="use copy_"):
        layer.weight.data = torch.ones(5, 70)


def saved_and_loaded(value, **options):
    stream = io.BytesIO()
    torch.save(value, stream)
    stream.seek(0)
    return torch.load(stream, weights_only=True, **options)


@pytest.mark.parametrize("record", ALL_FORMATS, ids=lambda record: record.name)
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value)), saved_and_loaded]
)
def test_copies_keep_bits_and_aliasing(record, duplicate):
    q = nn.Parameter(bt.quantize(varied(6, 70).half(), record)[:, 5:].clone())
    base, view = duplicate([q, q.detach()[1:, 3:].t()])
    assert isinstance(base, nn.Parameter)
    assert (base.requires_grad, base.dtype) == (True, torch.float16)
    assert_same_parts(base, q)
    assert_same_bits(view, q[1:, 3:].t())
    base.detach().zero_()
    assert q.any()
    assert not view.any()


def test_map_location_and_compact_clones():
    q = bt.quantize(varied(64, 4096), "mxfp4")
    assert saved_and_loaded(q, map_location="meta").is_meta
    assert len(pickle.dumps(q[:1].clone())) < q.nbytes / 20


def test_a_version_1_file_opens():
    stored = torch.load(ROOT / "tests/data/pickle_v1.pt", weights_only=True)
    assert len(stored) == 5
    for q, values in stored.values():
        assert isinstance(q, bt.BlockTensor)
        assert_same_bits(q, values)


def test_loaded_parts_are_checked():
    q = bt.quantize(varied(4, 64), "int4")
    version, record, codes, parts = pickling.reduce_holder(q._holder)[1]
    for fields, message in [
        ((3, record, codes, parts), "upgrade blocktensor"),
        ((version, record, codes[:, 1:], parts), "codes has shape"),
        ((version, record, codes, {"scale": parts["scale"]}), "needs zero_point"),
        ((version, (record[0], ((4, 1, 0), (64, 0, 0)), *record[2:]), codes, parts), "damaged"),
        ((version, (*record[:5], 2, 0), codes, parts), "damaged"),
        ((version, (*record[:6], 2), codes, parts), "damaged"),
        ((version, "junk", codes, parts), "damaged"),
    ]:
        with pytest.raises(ValueError, match=message):
            pickling.load_holder(*fields)
    for view, attributes in [(((4, 64), (64, 1), 1), {}), (((4,), (-1,), 3), {}), (((4,), (1,), 0), {"_holder": 0})]:
        with pytest.raises(ValueError, match="damaged"):
            pickling.load_tensor(version, q._holder, view, "float32", False, attributes)


@pytest.mark.parametrize("trainable", [False, True])
def test_autocast(trainable):
    layer, x = quantized_linear(), torch.randn(3, 70, requires_grad=True)
    layer.weight.requires_grad_(trainable)
    with torch.autocast("cpu", torch.bfloat16):
        results, expected = (
            [layer(x), x @ layer.weight.t() + layer.bias.bfloat16()],
            F.linear(x, layer.weight.dequantize(), layer.bias),
        )
    for result in results:
        torch.testing.assert_close(result, expected, atol=0.02, rtol=0.02)
    results[0].sum().backward()
    assert x.grad.dtype == torch.float32
    assert (layer.weight.grad is not None) == trainable


def test_inference_mode():
    outside = bt.quantize(varied(6, 64), "mxfp4")
    with torch.inference_mode():
        for q in (outside, bt.quantize(varied(6, 64), "mxfp4")):
            assert_same_parts(torch.cat(q.narrow(1, 0, 64).chunk(3, 1), 1).t().contiguous().t().to(torch.float32), q)
            torch.testing.assert_close(torch.einsum("ik,jk->ij", q, q), q.dequantize() @ q.dequantize().t())
            q[2] = 4
            assert q.reshape(-1)[130] == 4


def test_dense_fallbacks_are_logged(caplog):
    with caplog.at_level(logging.DEBUG, "blocktensor"):
        bt.quantize(varied(6, 64), "mxfp4").cumsum(0)
    assert caplog.record_tuples == [("blocktensor", logging.DEBUG, "dense fallback: aten.cumsum.default")]


def test_factories_give_dense_tensors():
    q = bt.quantize(varied(6, 64), "mxfp4").t()
    for made in (torch.zeros_like(q), torch.rand_like(q), q.new_ones(64, 6), torch.empty_like(q, dtype=torch.int32)):
        assert (type(made), made.shape) == (torch.Tensor, q.shape)
    blank = torch.empty_like(q)
    assert (blank.block_size, blank.stride()) == (q.block_size, q.stride())
