"""The optimizer's Triton kernel gives the reference's bytes."""

import math

import pytest
import torch

import blocktensor as bt
from blocktensor import train
from blocktensor._grid import Axis
from blocktensor._kernels.adamw import Factors, Update, adamw
from blocktensor._train.moments import Part, store

from ..train.optimizers import assert_same, gradient, parameters, run, snapshot
from .conftest import DEVICE


@pytest.mark.parametrize(("bits", "dtype"), [(8, torch.float32), (4, torch.bfloat16), (4, torch.float16)])
def test_steps(bits, dtype):
    def result(backend):
        with bt.backend(backend):
            values = parameters([(5, 131), (2, 20, 3, 3)], dtype, DEVICE)
            optimizer = run(train.AdamW(values, lr=0.01, state_bits=bits), [0])
            values[0].grad[1, :3] = torch.tensor([math.nan, math.inf, 1e30], device=DEVICE)
            optimizer.step()
        return snapshot(optimizer)

    assert_same(result("triton"), result("reference"))


@pytest.mark.parametrize("bits", [8, 4])
def test_a_shard_that_starts_inside_a_block(bits):
    def result(backend):
        parameter, values = (gradient((2, 200), step).to(DEVICE) for step in range(2))
        part = Part(1, (Axis(2, 1), Axis(200, 128, 77)), torch.tensor([205, (1 << 32) - 51], device=DEVICE))
        storage, peaks = store(part, bits, parameter, None), torch.zeros(2, 2, 3, device=DEVICE)
        update, factors = Update(parameter, values, storage.moments, 5 << 40, peaks), Factors(*[0.3] * 7)
        with bt.backend(backend):
            adamw([update], factors, measures=True)
            peaks[:, :, 0] *= 3
            adamw([update], factors)
            adamw([update], factors)
        return [parameter, peaks, *storage.moments.first.tensors(), *storage.moments.second.tensors()]

    assert_same(result("triton"), result("reference"))
