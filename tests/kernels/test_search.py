"""The scale rule "search"."""

import math

import numpy as np
import pytest
import torch

import blocktensor as bt
from blocktensor import _kernels
from blocktensor._packed.blocks import reduce_blocks

from ..helpers import ALL_FORMATS, assert_same_bits, assert_same_parts, raw, rebuilt, varied

every_format = pytest.mark.parametrize("record", ALL_FORMATS, ids=lambda record: record.name)


def block_errors(q, x, importance):
    errors = (q.dequantize(torch.float64) - x.double()).square() * (1 if importance is None else importance.double())
    return reduce_blocks(errors, q._layout.grid, torch.sum)


def cases():
    x = varied(12, 300)
    x[0, :140], x[1], x[2], x[3, 7], x[4] = 0, x[1] * 1e-38, x[2] * 1e30, 500, x[4].abs()
    importance = torch.rand(300) ** 8 * 1e9
    yield from ((x[3:], None, None), (x, None, importance), (x[3:].bfloat16(), 24, importance), (x, 16, None))
    yield from ((x[3:], (4, 1), None), (x[3:], (5, 7), importance), (varied(3, 2500), (-1, -1), None))


@every_format
def test_the_kernels_equal_the_reference(record, instruction_set):
    odd = varied(4, 100)
    odd[0, 3], odd[1, 70] = math.nan, math.inf
    for x, block_size, importance in (*cases(), (odd, 32, None)):
        options = {"block_size": block_size, "scale_rule": "search", "importance": importance}
        with bt.backend("reference"):
            expected = bt.quantize(x, record, **options)
        assert_same_parts(bt.quantize(x, record, **options), expected)


@every_format
def test_no_block_is_worse_than_under_the_published_rule(record):
    for x, block_size, importance in cases():
        plain = bt.quantize(x, record, block_size=block_size)
        _kernels.quantize(x, plain._packed, record.scale_rule)  # only the first guess of a rule that always searches
        searched = bt.quantize(x, record, block_size=block_size, scale_rule="search", importance=importance)
        before, after = block_errors(plain, x, importance), block_errors(searched, x, importance)
        assert ((after <= before * (1 + 1e-6)) | ~before.isfinite()).all()
        assert plain.outer_scale is None or torch.equal(raw(plain.outer_scale), raw(searched.outer_scale))
        assert searched.nbytes == plain.nbytes
        assert_same_bits(rebuilt(searched), searched)


@pytest.mark.parametrize(
    ("name", "most"), [("mxfp4", 0.97), ("nvfp4", 0.8), ("int4", 0.92), ("mxfp8", 0.85), ("q4_0", 0.92), ("q8_0", 0.9)]
)
def test_it_lowers_the_error_and_importance_steers_it(name, most):
    x, importance = torch.randn(256, 512), torch.rand(512) ** 20
    plain, searched = bt.quantize(x, name), bt.quantize(x, name, scale_rule="search")
    weighted = bt.quantize(x, name, scale_rule="search", importance=importance)
    assert block_errors(searched, x, None).sum() < most * block_errors(plain, x, None).sum()
    if name != "mxfp8":  # where one scale is best for every column
        assert block_errors(weighted, x, importance).sum() < block_errors(searched, x, importance).sum()


# The squared errors of `ggml_quantize_chunk` in ggml 0.12 on the weights below, without and with their importance.
GGML_ERRORS = {
    "q4_1": (0.2938297, 0.3413238),
    "q5_0": (0.1019515, 0.1493445),
    "q5_1": (0.06884513, 0.07952467),
    "q2_k": (4.106709, 4.376434),
    "q3_k": (1.120384, 1.57197),
    "q4_k": (0.2483605, 0.355536),
    "q5_k": (0.06380398, 0.09286445),
    "q6_k": (0.01626757, 0.02409459),
    "iq4_nl": (0.2836264, 0.4217496),
    "iq4_xs": (0.2883927, 0.4336301),
}


@pytest.mark.parametrize("name", GGML_ERRORS)
def test_the_error_is_no_larger_than_ggmls(name):
    rng = np.random.RandomState(0)  # whose stream is frozen
    x = torch.from_numpy(rng.standard_t(6, (32, 2048)) * 0.02).float()
    importance = torch.from_numpy(rng.lognormal(size=2048)).float()
    plain, weighted = bt.quantize(x, name), bt.quantize(x, name, scale_rule="search", importance=importance)
    assert block_errors(plain, x, None).sum() <= GGML_ERRORS[name][0] * (1 + 1e-6)  # the table has seven digits
    assert block_errors(weighted, x, importance).sum() <= GGML_ERRORS[name][1]


def test_a_format_that_always_searches_takes_importance_by_itself():
    x, importance = varied(4, 300), torch.rand(300)
    expected = bt.quantize(x, "q4_k", scale_rule="search", importance=importance)
    assert_same_parts(bt.quantize(x, "q4_k", importance=importance), expected)
    compiled = torch.compile(
        lambda x: bt.quantize(x, "q4_k", importance=importance), backend="aot_eager", fullgraph=True
    )
    assert_same_parts(compiled(x), expected)


def test_it_finds_the_best_of_all_mx_scales():
    x = torch.randn(200, 32)
    q = bt.quantize(x, "mxfp4", scale_rule="search")
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]) * torch.exp2(torch.arange(-8.0, 4))[:, None]
    best = (x.abs()[..., None, None] - grid).square().amin(-1).sum(1).amin(1)
    torch.testing.assert_close((q - x).square().sum(1), best, rtol=5e-3, atol=0)


def test_out_and_compile():
    x, importance = varied(8, 100), torch.rand(100)
    expected = bt.quantize(x, "int4", scale_rule="search")
    assert_same_parts(bt.quantize(x, "int4", scale_rule="search", out=bt.quantize(-x, "int4")), expected)
    weighted = bt.quantize(x, "int4", scale_rule="search", importance=importance)
    assert_same_parts(bt.quantize(x, "int4", scale_rule="search", importance=importance, out=expected), weighted)
    compiled = torch.compile(
        lambda x: bt.quantize(x, "int4", scale_rule="search", importance=importance) + 0,
        backend="aot_eager",
        fullgraph=True,
    )
    assert_same_bits(compiled(x), weighted)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"importance": torch.ones(8)}, "needs scale_rule='search'"),
        ({"importance": torch.ones(7), "scale_rule": "search"}, r"has shape \(7,\); give one number for each of the 8"),
        ({"importance": -torch.ones(8), "scale_rule": "search"}, "finite and not negative"),
    ],
)
def test_bad_importance(options, message):
    with pytest.raises(ValueError, match=f"quantize: importance .*{message}"):
        bt.quantize(torch.ones(2, 8), "mxfp4", **options)
