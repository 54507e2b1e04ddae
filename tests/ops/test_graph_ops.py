"""The typed ops that stand for quantized calls in a traced graph, and programs that `torch.export` has saved."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import blocktensor as bt
from blocktensor._kernels import plans
from blocktensor._tensor.operands import operand

from ..helpers import ROOT, assert_same_bits, varied

pytestmark = pytest.mark.filterwarnings("ignore::blocktensor.GridWarning", "ignore::FutureWarning")
ops = torch.ops.blocktensor
IDS = torch.tensor([1, 7, 3])


class Recorder(TorchDispatchMode):
    """Notes our ops on plain tensors. It lets the subclass go first, as a tracer does."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if bt.BlockTensor in types:
            return NotImplemented
        if func.namespace == "blocktensor":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


def experts(q):
    return q.view(2, 6, 96).mT


CALLS = {
    "linear": (ops.linear.default, lambda q, x: F.linear(x[None], q, x[0, :12])),
    "linear on a cut": (ops.linear.default, lambda q, x: F.linear(x[:, 5:], q[2:, 5:])),
    "linear on a stepped view": (ops.linear.default, lambda q, x: F.linear(x[:, ::3], q[:, ::3])),
    "the gradient's matmul": (ops.linear.default, lambda q, x: x[:, :12] @ q),
    "linear, quantized input": (ops.linear.quantized, lambda q, x: F.linear(bt.quantize(x, "q8_0"), q)),
    "quantize": (ops.quantize.packed, lambda q, x: bt.quantize(x, q.format)),
    "quantize a scalar": (ops.quantize.packed, lambda q, x: bt.quantize(x[0, 0], q.format)),
    "search": (ops.quantize.packed, lambda q, x: bt.quantize(x, q.format, scale_rule="search", importance=x[0].abs())),
    "dequantize": (ops.dequantize.packed, lambda q, x: q.t()[3:].dequantize(torch.bfloat16)),
    "embedding": (ops.embedding.default, lambda q, x: F.embedding(IDS[None], q)),
    "grouped": (ops.grouped_mm.default, lambda q, x: F.grouped_mm(x, experts(q), offs=torch.tensor([1, 3]).int())),
}


@pytest.mark.parametrize("name", ["nvfp4", "int4"])
@pytest.mark.parametrize("call", CALLS)
def test_a_traced_call_is_a_typed_op_that_passes_opcheck(call, name):
    (op, function), q, x = CALLS[call], bt.quantize(varied(12, 96), name), torch.randn(3, 96)
    with Recorder() as recorder:
        result = function(q, x)
    assert_same_bits(result, function(q, x))
    assert ops.run.default not in dict(recorder.calls)
    torch.library.opcheck(op, dict(recorder.calls)[op], atol=0, rtol=0)


def test_eager_and_traced_calls_share_a_plan():
    plans._plans.clear()
    x, first, second = torch.randn(3, 96), *(bt.quantize(varied(12, 96), "q4_0") for _ in "ab")
    F.linear(x, first)
    before = set(plans._plans.values())
    assert_same_bits(ops.linear(x, *operand(second), None), F.linear(x, second))
    assert set(plans._plans.values()) == before


@pytest.mark.parametrize(
    "change",
    [
        lambda x, codes, parts, text: (x[:, 1:], codes, parts, text),
        lambda x, codes, parts, text: (x.half(), codes, parts, text),
        lambda x, codes, parts, text: (x, codes[:6], parts, text),
        lambda x, codes, parts, text: (x, codes, [parts[0][:6]], text),
        lambda x, codes, parts, text: (x, codes, [parts[0].float()], text),
        lambda x, codes, parts, text: (x, codes, [], text),
        lambda x, codes, parts, text: (x, codes, parts, text[:-9]),
        lambda x, codes, parts, text: (x, codes, parts, text.replace('"version":1', '"version":2')),
        lambda x, codes, parts, text: (x, codes, parts, text.replace("[96,1],0]", "[96,1],96]")),
    ],
)
def test_arguments_that_do_not_fit_are_refused_even_with_a_warm_plan(change):
    arguments = (torch.randn(3, 96), *operand(bt.quantize(varied(12, 96), "q4_0")))
    ops.linear(*arguments, None)
    with pytest.raises((ValueError, TypeError)):
        ops.linear(*change(*arguments), None)


class Model(nn.Module):
    """The programs in tests/data were exported from this, so it must not change."""

    def __init__(self):
        super().__init__()
        self.table, self.up = nn.Embedding(8, 32), nn.Linear(32, 4)
        with torch.no_grad():
            for index, parameter in enumerate(self.parameters()):
                parameter.copy_((torch.arange(parameter.numel()) * (7 + 4 * index) % 23 - 11).view(parameter.shape) / 8)
        bt.quantize_model(self, "nvfp4", scale_rule="published", progress=False)

    def forward(self, ids):
        x, w = self.table(ids), self.up.weight
        moved = x @ w.roll(1, 0).flip(1).t() + torch.cat([w[2:], w[:2]]).dequantize().sum(1)
        return self.up(x) + self.up(bt.quantize(x, "q8_0")) + moved + w[ids % 4, ids].dequantize()[:, None]


@pytest.mark.parametrize("file", ["program_run.pt2", "program_subclasses.pt2", "program_v1.pt2"])
def test_programs_that_released_versions_have_saved(file):
    torch.testing.assert_close(torch.export.load(ROOT / "tests/data" / file).module()(IDS), Model()(IDS))


@pytest.mark.slow
def test_exported_programs_run_in_a_new_process(tmp_path):
    model = Model()
    for strict in (False, True):
        program = torch.export.export(model, (IDS,), strict=strict)
        decomposed = program.run_decompositions()
        typed = {ops.linear.default, ops.linear.quantized, ops.quantize.packed, ops.dequantize.packed}
        assert typed | {ops.embedding.default} <= {node.target for node in decomposed.graph.nodes}
        torch.export.save(program, tmp_path / f"whole_{strict}.pt2")
        torch.export.save(decomposed, tmp_path / f"decomposed_{strict}.pt2")
    torch.save((IDS, model(IDS)), tmp_path / "expected.pt")
    script = (
        "import glob, torch, blocktensor\n"
        "ids, expected = torch.load('expected.pt')\n"
        "print([torch.equal(torch.export.load(path).module()(ids), expected) for path in glob.glob('*.pt2')])"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == f"{[True] * 4}\n", result.stderr


def test_an_exported_program_takes_any_batch():
    layer = nn.Linear(32, 4)
    bt.quantize_model(layer, "q4_0", progress=False)
    program = torch.export.export(layer, (torch.randn(3, 32),), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    x = torch.randn(9, 32)
    assert_same_bits(program.run_decompositions().module()(x), layer(x))
