"""Codes and scales against other people's encoders, bit for bit."""

import gfloat
import gfloat.formats
import gguf
import numpy as np
import pytest
import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.quantization import Float8Tensor, PerBlock, PerRow, PerTensor
from torchao.quantization import quant_primitives as primitives

import blocktensor as bt

from ..helpers import assert_same_bits, raw, shared_file, varied

pytestmark = pytest.mark.usefixtures("backend")

MX_FLOATS = {
    "mxfp8_e4m3": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxfp6_e2m3": "fp6_e2m3",
    "mxfp6_e3m2": "fp6_e3m2",
    "mxfp4": torch.float4_e2m1fn_x2,
}


def samples(rows=24, columns=256):
    """Rows with full mantissas, and rows with few mantissa bits, which are full of ties."""
    x = varied(rows, columns)
    x[::3] = x[::3].bfloat16().float()
    x[1::6] = x[1::6].to(torch.float8_e5m2).float()
    return x


def unpacked(q):
    """One code per element, read as docs/formats.md specifies."""
    stream = np.unpackbits(q.codes.numpy(), axis=-1, bitorder="little")[..., : q.shape[-1] * q.format.bits]
    return stream.reshape(*q.shape, q.format.bits) @ (1 << np.arange(q.format.bits))


@pytest.mark.parametrize("name", [*MX_FLOATS, "mxint8"])
def test_mx_equals_gfloat(name):
    info = getattr(gfloat.formats, "format_info_" + {"mxfp4": "mxfp4_e2m1"}.get(name, name))
    x = samples(12, 96).reshape(-1, 32)
    x[0], x[1], x[2, 0], x[3] = 2 - 2.0**-23, 2.0**-120, 1023.99994, x[3] * 2.0**-128
    x[4], x[5, 0] = x[4] * 2.0**100, -(2.0**20) * 1.999
    q = bt.quantize(x, name)
    for block, codes, scale, values in zip(x.double().numpy(), unpacked(q), raw(q.scale), q.dequantize(), strict=True):
        wanted = gfloat.compute_scale_amax(info.etype.emax, block)
        assert [int(scale), *codes] == list(gfloat.encode_block(info, wanted, block / wanted))
        assert np.array_equal(
            values.numpy(), gfloat.quantize_block(info, block, gfloat.compute_scale_amax).astype(np.float32)
        )


@pytest.mark.parametrize("rule", ["floor", "ceil", "rceil", "even"])
@pytest.mark.parametrize("name", MX_FLOATS)
def test_mx_rules_equal_torchao(name, rule):
    x = samples()
    q, theirs = (
        bt.quantize(x, name, scale_rule=rule),
        MXTensor.to_mx(x, MX_FLOATS[name], 32, ScaleCalculationMode(rule)),
    )
    assert torch.equal(raw(q.scale), raw(theirs.scale))
    assert np.array_equal(unpacked(q) if q.format.bits == 6 else q.codes, raw(theirs.qdata))
    assert_same_bits(q, theirs.dequantize(torch.float32))


def test_where_torchao_is_wrong():
    def block(value, rule):
        return bt.quantize(torch.full((32,), value), "mxfp4", scale_rule=rule)

    assert int(raw(block(6144.0005, "rceil").scale)) == 138
    assert int(raw(block(6144.0, "rceil").scale)) == 137
    for rule in ("floor", "rceil"):
        assert block(2.0**-125, rule).dequantize()[0] == 2.0**-125


def test_nvfp4_equals_torchao():
    x = samples()
    x[2, :16], x[3, :16] = 0, x[3, :16] * 1e-7
    q, theirs = (
        bt.quantize(x, "nvfp4"),
        NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max())),
    )
    assert torch.equal(q.codes, raw(theirs.qdata))
    assert torch.equal(raw(q.scale), raw(theirs.scale))
    assert q.outer_scale.item() == theirs.per_tensor_scale.item()
    assert_same_bits(q, theirs.dequantize(torch.float32))


@pytest.mark.parametrize(
    ("name", "block_size", "granularity"),
    [("fp8_block", None, PerBlock((128, 128))), ("fp8", None, PerRow()), ("fp8", (-1, -1), PerTensor())],
)
def test_fp8_equals_torchao(name, block_size, granularity):
    x = samples(256, 384)
    q, theirs = bt.quantize(x, name, block_size=block_size), Float8Tensor.from_hp(x, granularity=granularity)
    assert torch.equal(q.codes, raw(theirs.qdata))
    assert torch.equal(q.scale.flatten(), theirs.scale.flatten())
    assert_same_bits(q, theirs.dequantize(torch.float32))


@pytest.mark.parametrize(
    ("name", "mapping", "block", "low", "high"),
    [
        ("int8", "SYMMETRIC", (1, 256), -128, 127),
        ("uint8", "ASYMMETRIC", (24, 256), 0, 255),
        ("int4", "ASYMMETRIC", (1, 128), -8, 7),
        ("int4_sym", "SYMMETRIC", (1, 128), -8, 7),
    ],
)
def test_affine_equals_torchao(name, mapping, block, low, high):
    x = samples()
    x[2], x[4], x[5] = 0, x[4].abs(), -x[5].abs()
    scale, zero = primitives.choose_qparams_affine(x, primitives.MappingType[mapping], block, torch.int32, low, high)
    integers = primitives.quantize_affine(x, block, scale, zero, torch.int32, low, high)
    q = bt.quantize(x, name)
    assert torch.equal(q.scale.flatten(), scale.flatten())
    assert q.zero_point is None if mapping == "SYMMETRIC" else torch.equal(q.zero_point.flatten().int(), zero.flatten())
    assert np.array_equal(unpacked(q), integers + 8 if q.format.bits == 4 else integers % 256)
    assert_same_bits(q, primitives.dequantize_affine(integers, block, scale, zero, torch.int32, low, high))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_ggml_formats_equal_gguf(name):
    x = samples().reshape(-1, 32)
    x[0], x[1], x[2], x[3] = 0, -0.0, x[2] * 1e-7, x[3] * 1e7
    x[4, 3], x[4, 20], x[5, 3], x[5, 20] = 999, -999, -999, 999
    x[6] = torch.arange(32) - 15.5
    x[6, 0] = 127
    kind = gguf.GGMLQuantizationType[name.upper()]
    records, q = gguf.quantize(x.numpy(), kind), bt.quantize(x, name)
    codes = records[:, 2:] if name == "q8_0" else np.concatenate([records[:, 2:] & 15, records[:, 2:] >> 4], 1)
    assert np.array_equal(q.scale.view(torch.uint8), records[:, :2])
    assert np.array_equal(unpacked(q), codes)
    assert_same_bits(q, torch.from_numpy(gguf.dequantize(records, kind)))


@pytest.mark.parametrize("name", ["q4_1", "q5_0", "q5_1"])
def test_the_other_closed_forms_of_ggml_equal_gguf(name):
    x = samples().reshape(-1, 32)
    x[0], x[1], x[2], x[3], x[4], x[5] = 0, 1.5, x[2] * 1e-7, x[3].abs() + 3, -x[4].abs(), x[5].abs() - x[5].abs().min()
    kind = gguf.GGMLQuantizationType[name.upper()]
    records, q = gguf.quantize(x.numpy(), kind), bt.quantize(x, name)
    assert np.array_equal(q.scale.view(torch.uint8), records[:, :2])
    assert_same_bits(q, torch.from_numpy(gguf.dequantize(records, kind)))


@pytest.mark.parametrize(("name", "kind"), [("nf4", "nf4"), ("bnb_fp4", "fp4")])
def test_tables_equal_bitsandbytes(name, kind):
    functional = pytest.importorskip("bitsandbytes.functional", reason="needs bitsandbytes")
    x = samples()
    pairs, state = functional.quantize_4bit(x, blocksize=64, quant_type=kind)
    theirs, q = functional.dequantize_4bit(pairs, state), bt.quantize(x, name)
    assert torch.equal(q.scale.flatten(), state.absmax)
    assert_same_bits(
        bt.from_parts((pairs >> 4 | pairs << 4).flatten(), state.absmax, name, shape=x.shape), theirs, False
    )
    # The two round `x / scale` differently, so a value at a midpoint may go either way.
    assert ((q - x).abs() <= (theirs - x).abs() + 2e-7 * q.scale.repeat_interleave(64, 1)).all()


@pytest.mark.parametrize("name", ["bfp8", "bfp4", "bfp2"])
@pytest.mark.parametrize("case", ["normal", "edge", "nonfinite", "randbits", "bf16", "ragged", "vector"])
def test_block_floats_equal_ttnn(name, case):
    data = np.load(shared_file("reference/tenstorrent_bfp.npz"))
    assert_same_bits(
        bt.quantize(torch.from_numpy(data[f"{case}_x"]), name), torch.from_numpy(data[f"{case}_{name}_decoded"])
    )
