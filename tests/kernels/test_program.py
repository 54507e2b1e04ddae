"""The steps of a `Program` against torch, at sizes that end inside a vector and beyond a chunk."""

import math

import pytest
import torch
import torch.nn.functional as F

import blocktensor as bt
from blocktensor._kernels.program import Gate, Program

from ..helpers import relative_error

ROWS = 5


@pytest.mark.covering
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [2, 38, 1000, 1030])
def test_the_steps_on_rows(dtype, size, instruction_set):
    both, weight = (3 * torch.randn(ROWS, 6 * size)).to(dtype), torch.randn(size)
    x, y, half, head = both[:, ::2], both[:, 1::2], max(size // 4, 1), min(size, 1024)
    program, angles = Program(instruction_set, ROWS), torch.randn(ROWS, 2 * half)
    outs = torch.full((7, ROWS, 3 * size + 1), math.nan, dtype=dtype)
    copied, added, normed, turned, silu, gelu, clamped = outs[..., :-1]
    program.add(x, None, copied)
    program.add(x, y, added, 0.5)
    program.norm(x, weight, 0.1, normed)
    program.rotate(x, angles, 2, head, turned)
    program.gate(x, y, Gate(), silu)
    program.gate(x, y, Gate(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)), gelu)
    program.gate(x, y, Gate(1.7, 0, 1, 2), clamped)
    program.run(1, 3, 0)

    x, y = x.double(), y.double()
    rotated, (cos, sin), limited = x.clone(), angles.chunk(2, 1), x.clamp(max=2)
    for start in (0, head):
        low, high = x[:, start : start + 2 * half].chunk(2, 1)
        rotated[:, start : start + 2 * half] = torch.cat([low * cos - high * sin, high * cos + low * sin], 1)
    expected = [
        *(x, x + 0.5 * y, F.rms_norm(x.view(ROWS, 3, size), [size], weight.double(), 0.1).flatten(1), rotated),
        *(F.silu(x) * y, F.gelu(x, approximate="tanh") * y, limited * (1.7 * limited).sigmoid() * (y.clamp(-2, 2) + 1)),
    ]
    for out, exact in zip(outs, expected, strict=True):
        assert relative_error(out[1:4, :-1], exact[1:4]) < max(torch.finfo(dtype).eps, 1e-6)
    assert outs[:, [0, 4]].isnan().all()
    assert outs[..., -1].isnan().all()


def test_the_gate_takes_extremes_and_hides_no_overflow(instruction_set):
    x = torch.tensor([[math.nan, math.inf, 1e30, -1e30, -200, 0, 1]])
    y, out, program = torch.tensor([[1, 1, 1, 1, 1, 1, math.nan]]), torch.empty(1, 7), Program(instruction_set, 1)
    program.gate(x, y, Gate(), out)
    program.run(0, 1, 0)
    assert not out[0, [0, 1, 6]].isfinite().any()
    torch.testing.assert_close(out[:, 2:6], F.silu(x[:, 2:6]))


def test_operands_that_do_not_fit_are_refused():
    program, x = Program("portable", ROWS), torch.zeros(ROWS, 64)
    weight, ids = bt.quantize(torch.randn(8, 64), "q4_0")._packed, torch.arange(ROWS) + 4
    calls = [
        lambda: program.add(x[1:], None, x[1:]),
        lambda: program.add(x, x[:, 1:], x),
        lambda: program.norm(x, torch.ones(5), 0.1, x),
        lambda: program.rotate(x, x[:, :8], 9, 8, x),
        lambda: program.rotate(x, x[:, :16], 1, 8, x),
        lambda: program.linear(x, None, weight, None, x),
        lambda: program.linear(x, weight, weight, None, x[:, :8]),
        lambda: program.quantize(x, weight),
        lambda: program.experts(x, x[:, :2], 1, True, [], x, x, x),
        lambda: program.run(3, 3, 0),
        lambda: (program.gather(weight, ids, x), program.run(0, ROWS, 0)),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="blocktensor kernel"):
            call()
