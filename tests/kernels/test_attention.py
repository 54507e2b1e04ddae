"""The fused attention kernel, and `F.scaled_dot_product_attention` on it, against the textbook formula in float64."""

import math

import pytest
import torch
import torch.nn.functional as F

import blocktensor as bt
from blocktensor import _kernels
from blocktensor._kernels import Scoring


def textbook(query, keys, values, scoring):
    """The output and the log-sum-exp, from a whole matrix of scores."""
    query, keys, values = (
        (each.dequantize(torch.float32) if isinstance(each, bt.BlockTensor) else each).double()
        for each in (query, keys, values)
    )
    keys, values = (each.repeat_interleave(query.shape[1] // keys.shape[1], 1) for each in (keys, values))
    scores = query @ keys.mT * scoring.scale
    if scoring.softcap:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    if scoring.mask is not None:
        is_bool = scoring.mask.dtype == torch.bool
        scores = scores.masked_fill(~scoring.mask, -math.inf) if is_bool else scores + scoring.mask
    seen = torch.ones(scores.shape[2:], dtype=torch.bool, device=scores.device)
    if scoring.diagonal is not None:
        seen = seen.tril(scoring.diagonal)
    if scoring.window:
        seen = seen.triu(scoring.diagonal - scoring.window + 1)
    scores = scores.masked_fill(~seen, -math.inf)
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks.view(-1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    shares = scores.softmax(-1).where(scores.amax(-1, keepdim=True) != -math.inf, 0)
    return shares[..., : keys.shape[2]] @ values, scores.logsumexp(-1)


def fused(query, keys, values, scoring):
    out = query.new_empty(*query.shape[:3], values.shape[3])
    log_sum = query.new_empty(query.shape[:3], dtype=torch.float32)
    keys, values = (each._packed if isinstance(each, bt.BlockTensor) else each for each in (keys, values))
    _kernels.attention(query, keys, values, out, scoring, log_sum)
    return out, log_sum


def stored(values, kind):
    return values.to(kind) if isinstance(kind, torch.dtype) else bt.quantize(values, kind)


def operands(length, total, keys="q8_0", values="q4_0", size=64, value_size=None, heads=6, groups=2, batch=2):
    """Keys and values are slices of larger buffers, as in a cache."""
    generator = torch.Generator().manual_seed(length * total)
    query = torch.randn(batch, length, heads, size, generator=generator).transpose(1, 2)
    return query, *(
        stored(torch.randn(batch, groups, total + 3, n, generator=generator), kind)[:, :, 1 : total + 1]
        for kind, n in ((keys, size), (values, value_size or size))
    )


def scorings(query, total):
    batch, heads, length, _ = query.shape
    generator, full = torch.Generator().manual_seed(0), (batch, heads, length, total)
    flags = torch.rand(batch, 1, length, total, generator=generator) < 0.7
    flags[0, :, 0] = False
    sinks = torch.randn(heads, generator=generator) * 3
    return [
        Scoring(0.2),
        Scoring(0.2, diagonal=total - length),
        Scoring(0.2, diagonal=-1),
        Scoring(-0.2, diagonal=total - length, window=37, sinks=sinks),
        Scoring(0.5, softcap=3.0, mask=flags.expand(full)),
        Scoring(0.2, mask=torch.randn(heads, total, length, generator=generator).mT.expand(full), diagonal=total // 2),
    ]


def check(query, keys, values, scoring, tolerance=2e-5):
    for got, expected in zip(fused(query, keys, values, scoring), textbook(query, keys, values, scoring), strict=True):
        torch.testing.assert_close(got.double(), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("length", "total"), [(1, 1), (1, 300), (2, 70), (7, 7), (45, 150)])
def test_every_kind_of_score(backend, length, total):
    query, keys, values = operands(length, total)
    for scoring in scorings(query, total):
        check(query, keys, values, scoring)


@pytest.mark.parametrize("rank", [2, 3, 4])
def test_sdpa_takes_the_kernel(rank, monkeypatch):
    query, keys, values = (each[(0,) * (4 - rank)] for each in operands(5, 40))
    calls, kernel = [], _kernels.attention
    monkeypatch.setattr(_kernels, "attention", lambda *args: calls.append(kernel(*args)))
    cases = [{}, {"is_causal": True, "scale": 0.3}, {"attn_mask": torch.arange(200).view(5, 40) % 3 > 0}]
    for options in cases:
        options["enable_gqa"] = rank > 2
        expected = F.scaled_dot_product_attention(query, keys.dequantize(), values.dequantize(), **options)
        torch.testing.assert_close(F.scaled_dot_product_attention(query, keys, values, **options), expected)
    assert len(calls) == len(cases)


def test_sdpa_has_torchs_gradient_and_errors():
    query, keys, values = operands(5, 40, heads=2)
    query.requires_grad_()
    got, expected = (
        torch.autograd.grad(F.scaled_dot_product_attention(query, *pair, is_causal=True).square().sum(), query)
        for pair in ((keys, values), (keys.dequantize(), values.dequantize()))
    )
    torch.testing.assert_close(got, expected)
    with pytest.raises(RuntimeError, match="same dtype"):
        F.scaled_dot_product_attention(query.detach().bfloat16(), keys, values)


@pytest.mark.slow
def test_sdpa_compiles():
    query, keys, values = operands(5, 40, heads=2)
    got = torch.compile(F.scaled_dot_product_attention, backend="aot_eager", fullgraph=True)(query, keys, values)
    torch.testing.assert_close(got, F.scaled_dot_product_attention(query, keys.dequantize(), values.dequantize()))
