"""Stochastic rounding: its noise, its lack of bias, and that its bytes depend on nothing but the seed."""

import io
import math

import pytest
import torch

import blocktensor as bt
from blocktensor import _kernels, _native
from blocktensor._kernels import Noise

from ..helpers import ALL_FORMATS, assert_same_bits, assert_same_parts, rebuilt, varied

LONG_TABLE = bt.Format("long", torch.linspace(-2, 3, 64).sinh().flip(0).tolist(), 16, torch.bfloat16, "absmax")
every_format = pytest.mark.parametrize("record", [*ALL_FORMATS, LONG_TABLE], ids=lambda record: record.name)


def rounded(x, fmt, seed=0, **options):
    return bt.quantize(x, fmt, rounding="stochastic", generator=torch.Generator().manual_seed(seed), **options)


def on_reference(function, *args, **kwargs):
    with bt.backend("reference"):
        return function(*args, **kwargs)


def neighbours(q, x):
    """The values next to `x` that the scales of `q` can express, by decoding every code; or else infinity."""
    bits, width = q.format.bits, q.codes.shape[-1]
    below, above = torch.full_like(x, -math.inf), torch.full_like(x, math.inf)
    for code in range(1 << bits):
        stream = sum(code << bits * i for i in range(q.shape[-1])).to_bytes(width, "little")
        codes = torch.tensor(list(stream), dtype=torch.uint8).expand(q.codes.shape).contiguous()
        value = rebuilt(q, codes=codes).dequantize()
        below, above = (
            below.where(~((value <= x) & (value > below)), value),
            above.where(~((value >= x) & (value < above)), value),
        )
    return below, above


def hashed(seed, index):
    """The noise of one element, in Python's integers."""
    key = (seed + ((index >> 32) + 1) * 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        key = (key ^ key >> shift) * factor % 2**64
    x = (index % 2**32 // 2 * 0x9E3779B9 + key) % 2**32
    x = ((x ^ x >> 16) * 0x21F0AAAD + (key >> 32)) % 2**32
    x = (x ^ x >> 15) * 0x735A2D97 % 2**32
    return (x ^ x >> 15) >> index % 2 * 16 & 0xFFFF


@pytest.mark.parametrize(("seed", "first"), [(0, 0), (-3, 2**32 - 7), (2**62, 2**40 + 1)])
def test_the_noise_is_the_hash_of_the_global_index(seed, first):
    bits = Noise(torch.tensor(seed), first, (100, 1)).cut([(1, 2), (3, 9)]).permute([1, 0]).bits([9, 2])
    assert bits.tolist() == [[hashed(seed, first + 100 * row + column) for row in (1, 2)] for column in range(3, 12)]


def test_the_noise_is_uniform_and_independent():
    """A chi-squared test of pairs, with 255 degrees of freedom, of which the bounds are five deviations."""
    count = 1 << 15
    first = Noise(torch.tensor(1), 0, (1,))
    others = [
        first._replace(seed=torch.tensor(2)),
        *(first._replace(first=lag) for lag in (1, 2, 32, 2**16, 2**31, 2**32)),
    ]
    pairs = [(first, other) for other in others]
    pairs += [(first._replace(strides=(2**n,)), first._replace(first=2**n, strides=(2**n,))) for n in (10, 16)]
    for pair in pairs:
        a, b = (noise.bits([count]) for noise in pair)
        for shift in (0, 12):
            counts = torch.bincount((a >> shift & 15) * 16 + (b >> shift & 15), minlength=256)
            assert 142 < ((counts - count / 256) ** 2).sum() / (count / 256) < 368


@every_format
@pytest.mark.covering(record=["mxfp4", "nvfp4", "bfp2", "int4", "q4_0", "q4_1", "q2_k", "iq4_xs", "bnb_fp4"])
@pytest.mark.parametrize("rule", [None, "published"])
def test_each_value_goes_to_a_neighbour_and_is_right_on_average(record, rule):
    draws, x = 1024, varied(1, 256)
    x[0, 32:64], x[0, 64:96] = x[0, 32:64].abs() + 1, -x[0, 64:96].abs()
    q = rounded(x.expand(draws, -1), record, scale_rule=rule)
    (below, above), values, slop = neighbours(q[:1], x), q.dequantize(), 1e-6 * x.abs().max()
    clipped = torch.where(below.isinf(), above, torch.where(above.isinf(), below, x))
    if rule is None:
        assert (clipped - x).abs().max() <= slop
    else:
        assert_same_bits(q.scale[:1].float(), bt.quantize(x, record).scale.float())
    below, above = below.where(below.isfinite(), above), above.where(above.isfinite(), below)
    assert ((values == below) | (values == above)).all()
    deviation = ((clipped - below) * (above - clipped) / draws).sqrt()
    error = values.double().mean(0) - clipped
    assert (error.abs() <= 5 * deviation + 3 * (above - below) / draws + slop).all()
    assert error.sum().abs() <= 4 * deviation.norm()


@every_format
@pytest.mark.covering(record=["mxfp8_e4m3", "int4", "q3_k"])
def test_the_default_scales_waste_little_range(record):
    x = torch.randn(16, 512)
    nearest, stochastic = ((q - x).norm() for q in (bt.quantize(x, record), rounded(x, record)))
    assert stochastic < 2.6 * nearest  # the noise alone costs a factor of 1.41


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4"])
def test_the_default_for_mx_is_rceil_and_keeps_values_that_it_can_express(name):
    x = varied(8, 96)
    q = rounded(x, name)
    assert_same_parts(q, rounded(x, name, scale_rule="rceil"))
    assert_same_bits(rounded(q, name, 1), q)


@every_format
@pytest.mark.covering(record=["mxfp8_e4m3", "nvfp4", "bfp4", "uint8", "q5_1", "q2_k", "q6_k", "nf4", "long"])
def test_backends_agree(record, instruction_set):
    x = varied(19, 301)
    x[0, :70], x[2], x[3], x[5], x[6] = 0, x[2] * 1e-38, x[3] * 1e-6, x[5].abs() + 1, -x[6].abs()
    odd = x.clone()
    odd[3, 5], odd[4, 140], odd[7, 9], odd[8] = math.nan, math.inf, -math.inf, odd[8] * 1e30
    for values, options in [
        (x, {}),
        (odd, {}),
        (odd, {"scale_rule": "published"}),
        (x[:3], {"scale_rule": "search"}),
        (x.bfloat16().t(), {"block_size": (16, 1)}),
        (x[:18].half().view(2, 9, 301).mT, {"block_size": (4, 5)}),
        (varied(2, 1500), {"block_size": -1}),
        (x[1, 0], {}),
        (torch.zeros(2, 40), {}),
    ]:
        assert_same_parts(rounded(values, record, **options), on_reference(rounded, values, record, **options))


@pytest.mark.parametrize("strides", [(2**32, 1), (70, 1), (1, 3), (5, 2**31)])
def test_indices_beyond_2_to_the_32(strides, instruction_set):
    def encoded():
        out = bt.quantize(x, "q8_0")
        _kernels.quantize(x, out._packed, "cover", None, Noise(torch.tensor(-5), 2**32 - 37, strides))
        return out

    x = varied(1, 70).expand(3, -1)
    q = encoded()
    assert_same_parts(q, on_reference(encoded))
    assert not torch.equal(q[0], q[1])


@pytest.mark.parametrize("name", ["nvfp4", "int8", "q4_k"])
@pytest.mark.covering(name=["nvfp4"])
def test_strides_threads_and_pieces_do_not_matter(name, either_way, two_threads):
    x = varied(70, 1100)
    for block_size in (None, (-1, 1), (33, 33)):
        expected = on_reference(rounded, x[:, :300], name, block_size=block_size)
        assert_same_parts(rounded(x.t().contiguous().t()[:, :300], name, block_size=block_size), expected)
    q = bt.quantize(x, "q8_0")
    expected = rounded(q.dequantize(), name)
    torch.set_num_threads(1)
    assert_same_parts(rounded(q, name), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_transposed_inputs_are_read_in_vectors(dtype, instruction_set):
    for x in (
        varied(37, 50, dtype=dtype).t(),
        varied(2, 3, 17, dtype=dtype).mT,
        varied(70, 40, dtype=dtype)[::2, 3:].t(),
    ):
        _native._take_path_counts()
        q = bt.quantize(x, "nvfp4")
        assert _native._take_path_counts()["quantize_transposed"] == 1
        assert_same_parts(q, on_reference(bt.quantize, x, "nvfp4"))


def test_generators():
    x, generator = varied(4, 64), torch.Generator().manual_seed(0)
    first, second = (bt.quantize(x, "mxfp4", rounding="stochastic", generator=generator) for _ in range(2))
    assert not torch.equal(first, second)
    torch.manual_seed(0)
    assert_same_parts(bt.quantize(x, "mxfp4", rounding="stochastic"), first)
    state = torch.get_rng_state()
    bt.quantize(x, "mxfp4"), rounded(x, "mxfp4")
    assert torch.equal(torch.get_rng_state(), state)
    assert bt.quantize(x.to("meta"), "nvfp4", rounding="stochastic").is_meta
    assert rounded(x[:0], "nvfp4").shape == (0, 64)
    rounded(x.requires_grad_(), "mxfp4").sum().backward()
    assert torch.equal(x.grad, torch.ones_like(x))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rounding": "up"}, ValueError, "unknown rounding 'up'"),
        ({"generator": torch.Generator()}, ValueError, "needs rounding='stochastic'"),
        ({"rounding": "stochastic", "generator": 3}, TypeError, "generator is a int"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        bt.quantize(torch.ones(4), "mxfp4", **options)


@pytest.mark.parametrize("name", ["nvfp4", "q4_k"])
def test_out(name, backend):
    x = varied(20, 256)
    out = bt.quantize(x * 3, name)
    address = out.codes.data_ptr()
    assert rounded(x, name, out=out) is out
    assert out.codes.data_ptr() == address
    out, weights = bt.quantize(x.t(), "q8_0").t(), torch.rand(256)
    assert_same_bits(rounded(x, "q8_0", out=out), rounded(x, "q8_0", block_size=(32, 1)))
    for options in ({}, {"scale_rule": "published"}, {"scale_rule": "search", "importance": weights}):
        assert_same_parts(rounded(x, name, out=bt.quantize(x * 3, name), **options), rounded(x, name, **options))
    assert_same_parts(bt.quantize(x, name, scale_rule="published", out=bt.quantize(-x, name)), bt.quantize(x, name))


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "int4", "bfp4", "q4_k"])
def test_out_that_cuts_blocks_keeps_their_scales_and_the_other_values(name):
    draws, old, x = 512, torch.linspace(-4, 4, 256), torch.zeros(256)
    old[::8], old[1::8], x[5:200] = 4, -4, torch.rand(195) * 2 - 1
    q = bt.quantize(old.expand(draws, -1), name)
    before = q.clone()
    rounded(x[5:200].expand(draws, -1), name, out=q[:, 5:200])
    assert q.block_size == before.block_size
    assert_same_bits(q[:, :5], before[:, :5])
    assert_same_bits(q[:, 200:], before[:, 200:])
    assert (q[:, 5:200].mean(0) - x[5:200]).abs().max() < 5 * 0.5 / math.sqrt(draws)


def both_forms(x, out):
    bt.quantize(x, "mxfp4", rounding="stochastic", out=out)
    return [bt.quantize(x, "nvfp4", rounding="stochastic") for _ in range(2)]


def test_compiled():
    torch.compiler.reset()
    x, results = varied(6, 64), []
    for function in (both_forms, torch.compile(both_forms, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(0)
        outs = [bt.quantize(x, "mxfp4") for _ in range(2)]
        results.append([*function(x, outs[0]), *function(x, outs[1]), *outs])
    for eager, compiled in zip(*results, strict=True):
        assert_same_parts(compiled, eager)
    assert not torch.equal(results[1][0], results[1][1])


def test_exported():
    class Rounding(torch.nn.Module):
        def forward(self, x):
            return bt.quantize(x, "mxfp4", rounding="stochastic").dequantize()

    x, file = varied(6, 64), io.BytesIO()
    torch.export.save(torch.export.export(Rounding(), (x,)).run_decompositions(), file)
    file.seek(0)
    module = torch.export.load(file).module()
    for seed in (0, 1):
        torch.manual_seed(seed)
        assert_same_bits(module(x), rounded(x, "mxfp4", seed))
