import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import blocktensor as bt

from ..helpers import ROOT, assert_same_bits, assert_same_parts, dense, varied

pytestmark = pytest.mark.filterwarnings("ignore::blocktensor.GridWarning")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, backend=backend)


FUNCTIONS = {
    "linear": lambda q, x: F.linear(x, q, x[0, :12]).relu(),
    "views": lambda q, x: x[:, 7:] @ q[2:, 7:].t() + q.view(-1)[5],
    "a view as the result": lambda q, x: q[:, 9:].t(),
    "embedding": lambda q, x: F.embedding(x.argmax(1) % 12, q),
    "join": lambda q, x: torch.cat([q[:, :37], q[:, 37:]], 1),
    "gather and pad": lambda q, x: F.pad(F.pad(q.flip(1)[x.argmax(1) % 12], (3, 4)), (2, 2), "reflect"),
    "fallback": lambda q, x: (q.softmax(1) * q).sum(0) + x,
    "writes to a copy": lambda q, x: F.hinge_embedding_loss(q, x[0].sign()) + q.index_fill(0, x.argmin(0), 0.123),
    "quantize": lambda q, x: F.linear(bt.quantize(x, "mxfp8", scale_rule="rceil"), q),
    "quantize as the result": lambda q, x: bt.quantize(x * 2, "nvfp4", block_size=8),
    "dequantize": lambda q, x: q.dequantize(torch.float16) + q.bfloat16().dequantize(),
    "out": lambda q, x: torch.mm(x, q.t(), out=x.new_empty(3, 12)) + q.dequantize(out=x.new_empty(12, 70)).sum(1),
}


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("name", ["nvfp4", "int4"])
def test_compiled_equals_eager(function, name):
    q, x = bt.quantize(varied(12, 75), name)[:, 5:].clone(), torch.randn(3, 70)
    result, expected = compiled(FUNCTIONS[function])(q, x), FUNCTIONS[function](q, x)
    assert type(result) is type(expected)
    assert_same_bits(result, expected, signed_zeros=False)


def test_the_kernel_is_in_the_graph_and_the_batch_may_vary():
    from torch._dynamo.backends.common import aot_autograd

    graphs = []
    backend = aot_autograd(fw_compiler=lambda graph, inputs: (graphs.append(graph.code), graph)[1])
    q, function = bt.quantize(varied(12, 70), "mxfp4"), compiled(F.linear, backend)
    for batch in (2, 3, 5, 20):
        x = torch.randn(batch, 70)
        assert torch.equal(function(x, q), F.linear(x, q))
    assert len(graphs) == 2
    assert all("blocktensor.linear.default(" in code and "dequantize" not in code for code in graphs)


def test_other_tensors_get_other_graphs():
    function, base, x = compiled(lambda q, x: F.linear(x, q)), bt.quantize(varied(12, 128), "mxfp4"), torch.randn(3, 64)
    for q in (base[:, :64], base[:, 16:80], base[2:, 17:81].clone(), bt.quantize(varied(5, 64), "q4_0")):
        assert torch.equal(function(q, x), F.linear(x, q))


def test_gradients():
    def loss(w, x, frozen):
        return F.linear(F.linear(x, frozen), bt.quantize(w, "mxfp4")).square().sum()

    inputs = (
        torch.randn(5, 12, requires_grad=True),
        torch.randn(3, 70, requires_grad=True),
        bt.quantize(varied(12, 70), "q4_0"),
    )
    torch.testing.assert_close(*(torch.autograd.grad(f(*inputs), inputs[:2]) for f in (compiled(loss), loss)))


WRITES = {
    "in place": lambda q, x: q.mul_(0.3),
    "copy": lambda q, x: q.copy_(x),
    "rows": lambda q, x: q.__setitem__(slice(1, 3), x[:2]),
    "a cut block": lambda q, x: q[1, 5:9].zero_(),
    "out": lambda q, x: torch.add(x, x, out=q),
    "quantize": lambda q, x: bt.quantize(x, "q4_0", out=q),
    "quantized values": lambda q, x: q.copy_(bt.quantize(x, "q4_0")),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_compiled_write_lands(write):
    def function(q, x):
        WRITES[write](q, x)
        return q.dequantize()

    q, x = bt.quantize(varied(4, 70), "q4_0"), varied(4, 70)
    eager, stepped = q.clone(), q[:, ::3]
    stepped.dequantize()
    assert_same_bits(compiled(function)(q, x), function(eager, x))
    assert_same_parts(q, eager)
    assert_same_bits(stepped, dense(eager)[:, ::3])


def test_a_compiled_write_that_needs_another_grid_raises():
    q = bt.quantize(varied(4, 70), "q4_0")
    before = q.clone()
    with pytest.raises(RuntimeError, match="a compiled graph cannot"):
        compiled(lambda q: q[1, 5:9].fill_(1e4).sum())(q)
    assert_same_parts(q, before)


def inductor_run(start):
    """Tensors that differ in nothing but their phase must not share a cached graph."""
    torch.manual_seed(0)
    q, x = bt.quantize(varied(12, 128), "mxfp4")[:, start : start + 64].clone(), torch.randn(3, 64)

    def function(q, x):
        q[0].zero_()
        return F.linear(x * 2, q) + q.t().flip(0).sum(0)

    eager = q.clone()
    torch.testing.assert_close(compiled(function, "inductor")(q, x), function(eager, x))
    assert_same_parts(q, eager)


@pytest.mark.slow
def test_inductor_on_a_warm_cache(tmp_path):
    for starts in ([8], [16, 8]):
        code = f"from tests.ops.test_compile import *\nfor start in {starts}: inductor_run(start)"
        subprocess.run(
            [sys.executable, "-c", code],
            cwd=ROOT,
            env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)},
            check=True,
        )
