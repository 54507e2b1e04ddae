"""What only a real GPU can show: real sizes, repeated launches, streams and CUDA graphs."""

import pytest
import torch
import torch.nn.functional as F

import blocktensor as bt

from ..helpers import assert_same_bits, assert_same_parts, relative_error
from .conftest import DEVICE

pytestmark = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def assert_is_linear(result, x, q, bias=None):
    """As accurate as the dense product."""
    exact = F.linear(x.double(), q.dequantize(torch.float32).double(), None if bias is None else bias.double())
    bound = 2e-6 if x.dtype == torch.float32 else 1.5 * relative_error(F.linear(x, q.dequantize(), bias), exact)
    assert result.shape == exact.shape
    assert relative_error(result, exact) <= bound


@pytest.mark.parametrize("shape", [(14336, 4096), (2881, 2880)], ids=str)
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "int4", "nf4", "fp8_block", "q5_1"])
def test_a_layer(name, shape):
    dense = randn(*shape)
    q = bt.quantize(dense, name)
    with bt.backend("reference"):
        expected = bt.quantize(dense, name)
        values = expected.dequantize()
    assert_same_parts(q.cpu(), expected.cpu())
    assert_same_bits(q.dequantize().cpu(), values.cpu())
    for batch in (1, 2, 7, 33, 128, 1000):
        x = randn(batch, shape[1])
        assert_is_linear(F.linear(x, q), x, q)
    for batch in (1, 600):
        x = randn(batch, shape[0])
        assert_is_linear(x @ q, x, q.t())


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "q4_0", "q4_k", "int4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_few_rows_times_four_bits(name, dtype):
    q = bt.quantize(randn(203, 4384, dtype=dtype), name)
    for batch in (1, 3, 8):
        x = randn(batch, 4384, dtype=dtype)
        assert_is_linear(F.linear(x, q), x, q)


def test_more_than_2_to_the_31_bytes():
    rows = bt.quantize(randn(1024, 8192), "q8_0")
    q, x = torch.cat([rows] * 260), randn(3, 8192)
    for batch in (x[:1], x):
        assert_is_linear(F.linear(batch, q)[:, -1024:], batch, rows)
    assert torch.equal(q.dequantize()[-1024:], rows.dequantize())
    assert torch.equal(F.embedding(torch.tensor([len(q) - 1], device=DEVICE), q), rows[-1:].dequantize())


@pytest.mark.parametrize("name", ["q4_k", "nf4", "nvfp4", "int4"])
@pytest.mark.parametrize("batch", [1, 5])
def test_a_repeated_launch_reads_the_tensors_of_each_call(name, batch):
    for _ in range(2):
        whole = bt.quantize(randn(300, 512), name)
        for q in (whole, whole[64:], whole[1:], whole[:, 256:]):
            wide, biases = randn(batch * q.shape[1] + 1), randn(len(q) + 1)
            for x in (wide[:-1].view(1, batch, -1), wide[1:].view(batch, -1), randn(q.shape[1], batch).t()):
                for bias in (None, biases[:-1], biases[1:]):
                    assert_is_linear(F.linear(x, q, bias), x, q, bias)


def test_a_cuda_graph():
    q, x = bt.quantize(randn(512, 512), "nf4"), randn(1, 512)
    F.linear(x, q)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = F.linear(x, q)
    x.copy_(randn(1, 512))
    graph.replay()
    assert_is_linear(result, x, q)


def test_compiling_to_cuda_graphs_with_a_table_that_no_kernel_has_used():
    record = bt.Format("four values", [-1, -0.3, 0.2, 0.9], 32, torch.float32, "absmax")
    q = bt.quantize(torch.randn(512, 512, dtype=torch.bfloat16), record).to(DEVICE)
    layer = torch.compile(lambda x: F.linear(x + 1, q), mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        x = randn(1, 512)
        assert_is_linear(layer(x), x + 1, q)
