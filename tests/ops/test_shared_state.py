"""Writes as other parties see them: autograd, other threads and other processes."""

import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import blocktensor as bt

from ..helpers import assert_same_bits, assert_same_parts, varied

pytestmark = pytest.mark.filterwarnings("ignore::blocktensor.GridWarning")
ONES, ROW = torch.ones(8, 64), torch.tensor([1])


def step(kind, **options):
    def write(w):
        w.grad = ONES.clone()
        kind([w], lr=0.1, **options).step()

    return write


def quantize_into(w):
    return bt.quantize(ONES, w.format, out=w) if isinstance(w, bt.BlockTensor) else w.copy_(ONES)


WRITES = {
    "mul_": lambda w: w.mul_(4),
    "copy_": lambda w: w.copy_(ONES),
    "copy_ quantized": lambda w: w.copy_(bt.quantize(ONES, "mxfp4", block_size=16)),
    "view": lambda w: w.t()[3].zero_(),
    "detached": lambda w: w.detach().add_(1),
    "setitem": lambda w: w.__setitem__(ROW, 2.0),
    "index_copy_": lambda w: w.index_copy_(0, ROW, ONES[:1]),
    "masked_fill_": lambda w: w.masked_fill_(ONES.bool(), 1),
    "tril_": lambda w: w.tril_(),
    "normal_": lambda w: w.normal_(),
    "out=": lambda w: torch.add(ONES, 1, out=w),
    "composite out=": lambda w: torch.matmul(torch.ones(1, 8, 8), ONES, out=w[None]),
    "cat out=": lambda w: torch.cat([ONES[:3], ONES[3:]], out=w),
    "quantize out=": quantize_into,
    "define_op out=": lambda w: bt.define_op("ones", lambda x: x, lambda x, out: out.fill_(1))(ONES, out=w),
    "max_norm": lambda w: F.embedding(ROW, w, max_norm=0.1),
    "max_norm, bag": lambda w: F.embedding_bag(ROW[None], w, max_norm=0.1),
    "foreach": lambda w: torch._foreach_mul_([w], 4),
    "foreach copy": lambda w: torch._foreach_copy_([w], [ONES]),
    "SGD": step(torch.optim.SGD),
    "SGD, foreach": step(torch.optim.SGD, foreach=True),
    "AdamW, foreach": step(torch.optim.AdamW, foreach=True),
    "AdamW, fused": step(torch.optim.AdamW, fused=True),
    "compiled": lambda w: torch.compile(lambda t: t.mul_(4), backend="aot_eager")(w),
    "load_state_dict": lambda w: holding(w).load_state_dict({"weight": ONES}),
}


def holding(weight):
    module = torch.nn.Module()
    module.register_buffer("weight", weight)
    return module


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_backward_refuses_a_weight_that_was_written(write, autocast):
    weight, x = bt.quantize(varied(8, 64), "mxfp4"), torch.ones(1, 64, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        y = F.linear(x, weight)
    WRITES[write](weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(
    "write",
    [
        lambda t, q: t.copy_(q),
        lambda t, q: t.add_(q),
        lambda t, q: t.addmm_(q[:, :8], q),
        lambda t, q: q.dequantize(out=t),
        lambda t, q: torch.mm(q[:, :8], q, out=t),
        lambda t, q: torch._foreach_add_([t], [q]),
    ],
)
def test_a_dense_tensor_written_from_a_quantized_one_gets_a_new_version(write):
    target = torch.zeros(8, 64)
    write(target, bt.quantize(varied(8, 64), "mxfp4"))
    assert target._version > 0


def test_a_weight_from_inference_mode_has_a_gradient_under_autocast():
    with torch.inference_mode():
        weight = bt.quantize(varied(8, 64), "mxfp4")
    x, expected = torch.ones(1, 64, requires_grad=True), weight.dequantize().sum(0, keepdim=True)
    with torch.autocast("cpu", torch.bfloat16):
        y = F.linear(x, weight)
    with torch.inference_mode():
        weight.mul_(4)
    y.sum().backward()
    torch.testing.assert_close(x.grad, expected, rtol=0.02, atol=0.02)


@pytest.mark.parametrize(
    "write",
    [
        lambda q, rows, values: q[rows].copy_(values),
        lambda q, rows, values: q.index_copy_(0, torch.arange(64)[rows].flip(0), values.flip(0)),
        lambda q, rows, values: q[rows].copy_(bt.quantize(values, "nvfp4")),
    ],
)
def test_threads_that_write_their_own_rows_lose_nothing(write):
    q, source = bt.quantize(torch.randn(64, 512) * 0.01, "nvfp4"), torch.randn(64, 512)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda rows: write(q, rows, source[rows]), [slice(i, i + 2) for i in range(0, 64, 2)]))
    finally:
        sys.setswitchinterval(interval)
    assert ((q - source).norm(dim=1) < 0.2 * source.norm(dim=1)).all()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_another_process_sees_a_write_into_shared_memory():
    q, coarser = bt.quantize(varied(4, 64), "mxfp4", block_size=16).share_memory_(), bt.quantize(varied(4, 64), "mxfp4")

    def write():
        torch.set_num_threads(1)
        q.copy_(coarser)

    child = multiprocessing.get_context("fork").Process(target=write, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert_same_bits(q, coarser)


@pytest.mark.parametrize(
    "write",
    [
        lambda q: q[0, 3].fill_(1e6),
        lambda q: q.copy_(bt.quantize(varied(4, 64), "fp8", block_size=16)),
        lambda q: q.index_fill_(1, torch.tensor([3, 9]), 1e6),
    ],
)
def test_shared_memory_refuses_a_new_grid(write):
    q = bt.quantize(varied(4, 64), "fp8").share_memory_()
    before = q.clone()
    with pytest.raises(ValueError, match=r"shared memory.*clone\(\)"):
        write(q)
    assert_same_parts(q, before)
    write(q.clone())


@pytest.mark.parametrize(
    ("path", "convention"), [("a", "blocktensor"), ("a", "compressed-tensors"), ("a.gguf", "gguf")]
)
def test_a_mapped_file_does_not_count_as_shared_memory(tmp_path, path, convention):
    bt.save({"up.weight": bt.quantize(varied(4, 64), "q8_0")}, tmp_path / path, convention)
    q = bt.load(tmp_path / path)["up.weight"]
    q[0, 3] = 127 * 1024
    assert q[0, 3].item() == pytest.approx(127 * 1024, rel=0.01)
