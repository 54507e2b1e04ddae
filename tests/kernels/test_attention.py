"""The fused attention kernel, and `F.scaled_dot_product_attention` on it, against the textbook formula in float64."""

import math

import pytest
import torch
import torch.nn.functional as F

import blocktensor as bt
from blocktensor import _kernels, _native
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


def test_every_format(backend, fmt):
    for length in (1, 4):
        query, keys, values = operands(length, 70, fmt, fmt, batch=1)
        check(query, keys, values, Scoring(0.2, diagonal=70 - length))


@pytest.mark.covering
@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16, torch.float16, "q8_0", "q4_0", "q5_1"], ids=str)
@pytest.mark.parametrize(("size", "value_size"), [(1, 3), (80, 48), (96, 32), (128, 128), (1056, 32)])
@pytest.mark.parametrize(("heads", "length"), [(1, 1), (5, 1), (4, 2), (17, 1), (1, 140)])
def test_any_head_size_and_group(backend, kind, size, value_size, heads, length):
    query, keys, values = operands(length, 141, kind, kind, size, value_size, heads, groups=1, batch=1)
    check(query, keys, values, Scoring(size**-0.5, diagonal=141 - length))


@pytest.mark.parametrize("length", [1, 5])
def test_long_caches_are_shared_between_threads(backend, length):
    query, keys, values = operands(length, 1500, batch=1)
    for scoring in scorings(query, 1500):
        check(query, keys, values, scoring)


@pytest.mark.parametrize("length", [1, 5])
def test_any_grid_and_strides(backend, length):
    query, keys, values = operands(length, 70, torch.float32, torch.float32, size=96)
    for change in (
        lambda states: bt.quantize(states, "mxfp4")[..., 3:67],
        lambda states: bt.quantize(states, "q8_0", block_size=(2, 2, 1, 32))[..., 32:],
        lambda states: bt.quantize(states, "q4_0", block_size=(8, 32))[..., :64],
        lambda states: bt.quantize(states[..., :64].transpose(1, 2), "q8_0").transpose(1, 2),
        lambda states: bt.quantize(states[..., :64].mT, "q4_0").mT,
        lambda states: states[..., :64].mT.contiguous().mT,
        lambda states: states[:1, :, :, :64].double().expand(2, -1, -1, -1),
    ):
        check(query[..., :64].mT.contiguous().mT, change(keys), change(values), Scoring(0.2))


@pytest.mark.parametrize("length", [1, 20])
def test_values_that_are_not_finite(backend, length):
    query, keys, values = operands(length, 90, torch.float32, "q8_0")
    clean, _ = fused(query, keys[:, :, :80], values[:, :, :80], Scoring(0.2))
    keys[:, :, 80:] = math.nan
    mask = (torch.arange(90) < 80).expand(2, 6, length, 90)
    torch.testing.assert_close(fused(query, keys, values, Scoring(0.2, mask=mask))[0], clean)
    assert fused(query, keys, values, Scoring(0.2))[0].isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_short_queries_and_masks(backend, dtype):
    query, keys, values = operands(9, 130)
    mask = torch.full((9, 130), torch.finfo(dtype).min, dtype=dtype).triu(100).expand(2, 6, 9, 130)
    check(query.to(dtype), keys, values, Scoring(0.2, mask=mask), torch.finfo(dtype).eps)


@pytest.mark.parametrize("kind", [torch.float16, "q8_0", "q4_0", "q5_0"], ids=str)
def test_which_loop_runs(instruction_set, kind):
    for length, path in ((2, "attention_rows"), (3, "attention_panels")):
        query, keys, values = operands(length, 70, kind, kind)
        _native._take_path_counts()
        fused(query, keys, values, Scoring(0.2))
        assert set(_native._take_path_counts()) == {path, *["attention_buffered"] * (kind == "q5_0")}


def test_the_extension_checks_attention(instruction_set):
    query, keys, values = operands(2, 10)
    flags = torch.ones(2, 6, 2, 9, dtype=torch.bool)
    for arguments, message in (
        ((query[:, :5], keys, values, Scoring(1)), "query does not fit"),
        ((query[..., :32], keys, values, Scoring(1)), "query has shape"),
        ((query, keys, values[:, :, 1:], Scoring(1)), "values do not fit"),
        ((query, keys, values, Scoring(1, mask=flags)), "mask has shape"),
        ((query, keys, values, Scoring(1, window=3)), "needs a diagonal"),
        ((query, keys, values, Scoring(1, sinks=torch.ones(5))), "sinks has shape"),
    ):
        with pytest.raises(ValueError, match=message):
            fused(*arguments)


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
