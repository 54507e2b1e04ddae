import math
from dataclasses import replace

import pytest
import torch

import blocktensor as bt

from ..helpers import DTYPES, FORMATS, assert_same_bits, assert_same_parts, raw, varied

BITS_PER_VALUE = {
    **dict.fromkeys(["mxfp8_e4m3", "mxfp8_e5m2", "mxint8"], 8.25),
    **dict.fromkeys(["mxfp6_e2m3", "mxfp6_e3m2"], 6.25),
    **dict.fromkeys(["fp8", "int8"], 8 + 32 / 512),
    **dict.fromkeys(["bfp8", "q8_0"], 8.5),
    **dict.fromkeys(["bfp4", "q4_0"], 4.5),
    **dict.fromkeys(["mxfp4", "int4_sym"], 4.25),
    "nvfp4": 4.5 + 32 / 2**17,
    "fp8_block": 8 + 32 / 128**2,
    "bfp2": 2.5,
    "uint8": 8 + 40 / 2**17,
    "int4": 4 + 40 / 128,
    **dict.fromkeys(["iq4_nl", "nf4", "bnb_fp4"], 4.5),
    "q4_1": 5,
    "q5_0": 5.5,
    "q5_1": 6,
    "iq4_xs": 4.3125,
    "q2_k": 2.625,
    "q3_k": 3.5625,
    "q4_k": 4.625,
    "q5_k": 5.625,
    "q6_k": 6.5625,
}


def test_the_built_in_formats():
    assert sorted(FORMATS) == sorted(BITS_PER_VALUE)
    assert bt.quantize(torch.ones(2), "mxfp8").format.name == "mxfp8_e4m3"


def test_codes_are_really_packed(fmt):
    q = bt.quantize(torch.randn(256, 512), fmt)
    assert q.nbytes * 8 / q.numel() == BITS_PER_VALUE[fmt]
    assert q.codes.untyped_storage().nbytes() * 8 == q.numel() * q.format.bits


@pytest.mark.parametrize(
    ("name", "values", "data"),
    [
        ("mxfp4", [6, 0.5, -1], "17 0a"),
        ("mxfp6_e2m3", [7.5, 0.125, -1, 2, 4], "5f 80 42 18"),
        ("bfp8", [1, -0.75, 0.3, 1.999, -0.004], "40 b0 13 7f 00"),
        ("bfp4", [1, -0.75, 0.3, 1.999, -0.004], "b4 71 00"),
        ("bfp2", [1, -0.75, 0.3, 1.999, -0.004], "4d 00"),
        ("q4_0", [-8, 0, 7], "80 0f"),
    ],
)
def test_packing(backend, name, values, data):
    assert bytes(bt.quantize(torch.tensor(values, dtype=torch.float32), name).codes.tolist()).hex(" ") == data


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 40), (1,), (33,), (5, 1), (2, 3, 4, 37)])
def test_any_shape(backend, fmt, shape):
    x = torch.randn(shape)
    q = bt.quantize(x, fmt)
    assert q.shape == q.dequantize().shape == shape
    assert q.scale.ndim == q.codes.ndim == len(q.block_size) == len(shape)
    assert (q.dequantize() - x).norm() <= {"bfp2": 0.7, "q2_k": 0.35}.get(fmt, 0.25) * x.norm()


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_any_dtype_and_strides(backend, fmt, dtype):
    for x in (
        varied(70, 9, dtype=dtype).t(),
        varied(9, 140, dtype=dtype)[:, ::2],
        varied(1, 70, dtype=dtype).expand(9, 70),
    ):
        q = bt.quantize(x, fmt)
        assert_same_parts(q, bt.quantize(x.float().contiguous(), fmt))
        assert_same_bits(q.dequantize(), q.dequantize(torch.float32).to(dtype))


@pytest.mark.parametrize("block_size", [(4, 8), (8, 1), (-1, 5), (3, -1), (1, 1), (100, 1000)])
def test_each_block_is_encoded_on_its_own(backend, fmt, block_size):
    x = varied(10, 19).clamp(-20, 20)
    rows, columns = (size if block == -1 else block for size, block in zip(x.shape, block_size, strict=True))
    q = bt.quantize(x, fmt, block_size=block_size)
    assert q.block_size == (rows, columns)
    for row, column in {(0, 0), (9 // rows * rows, 18 // columns * columns)}:
        block = x[row : row + rows, column : column + columns]
        # A second block with the largest value of the outer block gives the same outer scale.
        height, width = q.outer_block_size or x.shape
        outer = x[row // height * height :, column // width * width :][:height, :width]
        alone = torch.cat([block.flatten(), outer.abs().max().expand(block.numel())])
        one_outer = replace(q.format, name="one_outer", outer_block_size=None)
        expected = bt.quantize(alone, one_outer, block_size=block.numel()).dequantize()[: block.numel()]
        assert_same_bits(q.dequantize()[row : row + rows, column : column + columns].flatten(), expected)


def test_zeros_give_zeros(backend, fmt):
    assert torch.equal(bt.quantize(torch.zeros(3, 200), fmt).dequantize(), torch.zeros(3, 200))


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_nan_and_inf_never_become_finite(backend, fmt, bad):
    x = torch.randn(2, 64)
    x[0, 5] = bad
    values = bt.quantize(x, fmt, block_size=32).dequantize()
    assert not values[0, 5].isfinite()
    if fmt == "nvfp4":
        assert values.isnan().all()
    elif bt.formats()[fmt].outer_block_size:
        assert values[0].isnan().all()
        assert values[1].isfinite().all()
    else:
        assert values.flatten()[32:].isfinite().all()
        assert fmt.startswith("bfp") or values[0, :32].isnan().all()


@pytest.mark.parametrize(
    ("rule", "scales", "values"),
    [
        ("floor", [127, 127, 127], [6, 1, 0.5]),
        ("ceil", [128, 128, 128], [8, 1, 0]),
        ("rceil", [127, 128, 128], [8, 1, 0]),
        ("even", [127, 127, 128], [8, 1, 0]),
    ],
)
def test_mx_scale_rules(backend, rule, scales, values):
    q = bt.quantize(torch.tensor([[5, 0, 0], [6.5, 0, 0], [7, 1, 0.5]]), "mxfp4", scale_rule=rule)
    assert raw(q.scale).flatten().tolist() == scales
    assert q[2].tolist() == values


@pytest.mark.parametrize("size", [4, 32, 256])
def test_a_table_of_ones_own(backend, size):
    table = torch.randn(size)
    record = bt.Format("mine", table, 20, torch.float32, "absmax")
    assert record == bt.Format("mine", record.element, 20, torch.float32, "absmax")
    x = varied(6, 60)
    q = bt.quantize(x, record)
    assert torch.equal(q.scale, x.view(6, 3, 20).abs().amax(-1) / table.abs().max())
    scale = q.scale.repeat_interleave(20, 1)
    assert_same_bits(q, table[((x / scale)[..., None] - table).abs().argmin(-1)] * scale)


@pytest.mark.parametrize(
    ("block_size", "outer"), [(None, (1, 256)), (24, (1, 240)), ((4, 32), (4, 256)), (300, (1, 300))]
)
def test_outer_blocks_are_made_of_whole_blocks(block_size, outer):
    assert bt.quantize(varied(8, 700), "q4_k", block_size=block_size).outer_block_size == outer


def test_register_format():
    record = bt.Format("test_mxfp4_by_16", "e2m1", 16, torch.float8_e8m0fnu, "rceil")
    assert bt.register_format(record) is record
    assert bt.formats()[record.name] == bt.register_format(record)
    x = varied(4, 64)
    assert_same_bits(bt.quantize(x, record.name), bt.quantize(x, "mxfp4", block_size=16, scale_rule="rceil"))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (("mxfp4", "e2m1", 16, torch.float8_e8m0fnu, "floor"), "belongs to another format"),
        (("mxfp8", "e2m1", 16, torch.float8_e8m0fnu, "floor"), "belongs to another format"),
        (("a b", "e2m1", 16, torch.float8_e8m0fnu, "floor"), "bad name"),
        (("mine", "e9m9", 16, torch.float8_e8m0fnu, "floor"), "unknown element type 'e9m9'"),
        (("mine", "e2m1", 0, torch.float8_e8m0fnu, "floor"), "bad block_size"),
        (("mine", "int4", 16, torch.float32, "floor"), "use one of symmetric"),
        (("mine", [1, 2, 3], 16, torch.float32, "absmax"), "the table has 3 values"),
        (("mine", [1, 2, 3, math.nan], 16, torch.float32, "absmax"), "give finite values"),
        (("mine", [0, 0, 0, 0], 16, torch.float32, "absmax"), "the table reaches 0.0"),
        (("mine", "nf4", 16, torch.float32, "symmetric"), "use one of absmax, fit"),
        (("mine", "int4", 16, torch.float32, "fit", 256), "has no outer scale"),
        (("mine", "int4", 16, torch.int8, "fit", 0), "bad outer_block_size"),
    ],
)
def test_bad_records(fields, message):
    with pytest.raises(ValueError, match=message):
        bt.register_format(bt.Format(*fields))
