"""The Triton attention kernel against the textbook formula in float64."""

import math

import pytest
import torch

import blocktensor as bt
from blocktensor._kernels import Scoring, reference

from ..kernels.test_attention import fused, operands, scorings, textbook
from .conftest import DEVICE


@pytest.fixture
def check(monkeypatch):
    def compare(query, keys, values, scoring, tolerance=2e-5):
        expected = textbook(query, keys, values, scoring)
        scoring = Scoring(*(each.to(DEVICE) if isinstance(each, torch.Tensor) else each for each in scoring))
        with bt.backend("triton"):
            results = fused(*(each.to(DEVICE) for each in (query, keys, values)), scoring)
        for got, exact in zip(results, expected, strict=True):
            torch.testing.assert_close(got.cpu().double(), exact.cpu(), atol=tolerance, rtol=tolerance)

    monkeypatch.setattr(reference, "attention", None)
    return compare


@pytest.mark.parametrize(("length", "total"), [(2, 70), (1, 300), (45, 100)])
@pytest.mark.parametrize("kind", range(6))
@pytest.mark.slow
def test_every_kind_of_score(check, length, total, kind):
    query, keys, values = operands(length, total, torch.float32, torch.float32, size=24, batch=1)
    check(query, keys, values, scorings(query, total)[kind])


@pytest.mark.parametrize(
    ("keys", "values", "size", "dtype"),
    [
        ("q8_0", "q4_0", 64, torch.float32),
        pytest.param("nvfp4", "q4_1", 96, torch.bfloat16, marks=pytest.mark.slow),
        pytest.param("mxfp6_e2m3", "nf4", 40, torch.float16, marks=pytest.mark.slow),
        pytest.param("fp8", torch.bfloat16, 256, torch.bfloat16, marks=pytest.mark.slow),
        pytest.param("q4_k", "uint8", 256, torch.float32, marks=pytest.mark.slow),
    ],
)
def test_quantized_keys_and_values(check, keys, values, size, dtype):
    query, keys, values = operands(2, 20, keys, values, size=size, batch=2 if size == 96 else 1)
    tolerance = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[dtype]
    check(query.to(dtype), keys, values, Scoring(size**-0.5, diagonal=18), tolerance)


def test_a_hidden_key_has_no_effect(check):
    query, keys, values = operands(1, 9, torch.float32, torch.float32, batch=1)
    keys[:, :, 4] = math.nan
    check(query, keys, values, Scoring(0.2, mask=(torch.arange(9) != 4).expand(1, 6, 1, 9)))


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU: the interpreter is too slow for real sizes")
@pytest.mark.parametrize(("length", "total"), [(1, 32768), (5, 3000), (700, 1500)])
def test_real_sizes(check, length, total):
    query, keys, values = (each.to(DEVICE) for each in operands(length, total, size=128, heads=32, groups=8, batch=1))
    check(query.bfloat16(), keys, values, Scoring(128**-0.5, diagonal=total - length), 2e-2)
    check(query, keys, values, Scoring(128**-0.5, diagonal=total - length, window=1000))
