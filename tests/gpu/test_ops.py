"""Torch ops on quantized tensors on the device, against the same ops on the CPU."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F

import blocktensor as bt

from ..helpers import assert_same_bits, assert_same_parts, dense, varied
from .conftest import DEVICE

# Between them, these formats have every kind of part, and codes that straddle bytes.
FORMATS = ["mxfp4", "nvfp4", "mxfp6_e2m3", "q4_0", "uint8", "fp8_block"]
pytestmark = [
    pytest.mark.parametrize("name", FORMATS),
    pytest.mark.covering,
    pytest.mark.filterwarnings("ignore::blocktensor.GridWarning"),
]


def on_device(function, *tensors):
    """The result of a call on copies of the tensors, with the Triton backend."""
    with bt.backend("triton"):
        result = function(*(tensor.to(DEVICE, copy=True) for tensor in tensors))
        assert result.device.type == DEVICE
        return result.cpu()


def operands(name):
    return bt.quantize(varied(6, 96), name), varied(6, 96)


MOVES = {
    "clone of a slice": lambda q: q[1:, 5:70].clone(),
    "transpose": lambda q: q.t().contiguous(),
    "reshape": lambda q: q.reshape(2, 3, 96)[1],
    "step": lambda q: q[::2, ::3],
    "cat": lambda q: torch.cat([q[:, :37], q[:, 50:]], 1),
    "stack": lambda q: torch.stack([q, q]),
    "flip": lambda q: q.flip(1),
    "roll": lambda q: q.roll(7, 1),
    "pad": lambda q: F.pad(q, (3, 5, 1, 0)),
    "index": lambda q: q[torch.tensor([4, 0, 4], device=q.device)],
    "index_select": lambda q: q.index_select(1, torch.tensor([95, 2, 33], device=q.device)),
    "embedding": lambda q: F.embedding(torch.tensor([[5, 1]], device=q.device), q),
}


@pytest.mark.parametrize("op", MOVES)
def test_ops_that_move_values_are_exact(name, op):
    q, _ = operands(name)
    assert_same_bits(on_device(lambda q: dense(MOVES[op](q)), q), MOVES[op](q.dequantize()), signed_zeros=False)


COMPUTATIONS = {
    "pointwise": lambda q, x: (q * x + q).relu(),
    "sum": lambda q, x: q.sum(1),
    "amax": lambda q, x: q.amax(0),
    "softmax": lambda q, x: q.softmax(1),
    "linear": lambda q, x: F.linear(x, q, x[:, 0]),
    "matmul with a transpose": lambda q, x: x[:1] @ q.t(),
    "matmul along the rows": lambda q, x: x[:, :6] @ q,
    "bmm": lambda q, x: torch.bmm(x.view(2, 3, 96), q.view(2, 3, 96).mT),
    "gradient of linear": lambda q, x: torch.autograd.grad(F.linear(x.requires_grad_(), q).sum(), x)[0],
}


@pytest.mark.parametrize("op", COMPUTATIONS)
def test_ops_that_compute(name, op):
    q, x = operands(name)
    exact = COMPUTATIONS[op](q.dequantize().double(), x.double())
    result = on_device(lambda q, x: dense(COMPUTATIONS[op](q, x)), q, x)
    torch.testing.assert_close(result.double(), exact, rtol=1e-5, atol=1e-5 * float(exact.abs().max()))


WRITES = {
    "copy_": lambda q, x: q.copy_(x),
    "copy_ into rows": lambda q, x: q[2:4].copy_(x[:2]),
    "copy_ into parts of blocks": lambda q, x: q[:, 7:50].copy_(x[:, :43]),
    "add_": lambda q, x: q.add_(x),
    "zero_": lambda q, x: q[1].zero_(),
    "index_copy_": lambda q, x: q.index_copy_(0, torch.tensor([5, 0], device=q.device), x[:2]),
}


@pytest.mark.parametrize("op", WRITES)
def test_writes_give_the_same_bytes_as_on_the_cpu(name, op):
    def written(q, x):
        WRITES[op](q, x)
        return q

    q, x = operands(name)
    assert_same_parts(on_device(written, q, x), written(q.clone(), x))


def test_copies_and_pickles_stay_on_the_device(name):
    def reloaded(q):
        torch.save(copy.deepcopy(q), file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))

    q, _ = operands(name)
    assert_same_parts(on_device(reloaded, q), q)


@pytest.mark.covering(name=["nvfp4"])
def test_a_compiled_linear(name):
    q, x = operands(name)
    torch.compiler.reset()
    compiler = "inductor" if DEVICE == "cuda" else "aot_eager"
    function = torch.compile(lambda q, x: F.linear(2 * x, q).relu(), fullgraph=True, backend=compiler)
    exact = F.linear(2 * x.double(), q.dequantize().double()).relu()
    torch.testing.assert_close(on_device(function, q, x).double(), exact, rtol=1e-5, atol=1e-5 * float(exact.max()))
