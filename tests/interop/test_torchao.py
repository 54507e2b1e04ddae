import pytest
import torch
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.quantization import Float8Tensor, PerBlock, PerRow, PerTensor

import blocktensor as bt

from ..helpers import assert_same_bits, rebuilt, varied
from ..kernels.test_oracles import MX_FLOATS

MAKERS = {
    **{name: lambda x, kind=kind: MXTensor.to_mx(x, kind, 32) for name, kind in MX_FLOATS.items()},
    "mxfp4, swizzled": lambda x: MXTensor.to_mx(x[:200], torch.float4_e2m1fn_x2, 32, is_swizzled_scales=True),
    "nvfp4": lambda x: NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max())),
    "nvfp4, no outer scale": NVFP4Tensor.to_nvfp4,
    "nvfp4, swizzled": lambda x: NVFP4Tensor.to_nvfp4(x[:200, :96].contiguous(), is_swizzled_scales=True),
    "fp8, per row": lambda x: Float8Tensor.from_hp(x, granularity=PerRow()),
    "fp8, per tensor": lambda x: Float8Tensor.from_hp(x, granularity=PerTensor()),
    "fp8_block": lambda x: Float8Tensor.from_hp(x, granularity=PerBlock((128, 128))),
}


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("transposed", [False, True])
def test_round_trip(kind, transposed):
    theirs = MAKERS[kind](varied(256, 384).bfloat16())
    expected = theirs.dequantize(torch.float32)
    if transposed:
        theirs, expected = theirs.t(), expected.t()
    q = bt.from_torchao(theirs)
    assert (q.format.name, q.dtype) == (kind.split(",")[0], torch.bfloat16)
    assert_same_bits(q.dequantize(torch.float32), expected)
    back = bt.to_torchao(q)
    assert type(back) is type(theirs)
    assert_same_bits(back.dequantize(torch.float32), expected)
    if q.format.bits != 6:
        assert back.qdata.data_ptr() == q.data_ptr() == theirs.qdata.data_ptr()


def test_an_outer_scale_per_expert():
    q = torch.stack([bt.quantize(varied(8, 32) * size, "nvfp4") for size in (1, 30)])
    for tensor in (q, q.mT):
        theirs = bt.to_torchao(tensor)
        assert_same_bits(theirs.dequantize(), tensor)
        assert_same_bits(bt.from_torchao(theirs), tensor)


def test_what_torchao_cannot_hold():
    x = varied(64, 128)
    mx, nv = bt.quantize(x, "mxfp4"), bt.quantize(x, "nvfp4")
    for tensor, message in [
        (mx[:, 16:80], "cut at block edges"),
        (mx[:, :70], "cut at block edges"),
        (bt.quantize(x, "mxfp4", block_size=(32, 32)), "along one of the last"),
        (bt.quantize(x, "q4_0"), "no tensor for q4_0"),
        (torch.cat([nv, bt.quantize(x * 3, "nvfp4")]), "one outer scale per matrix"),
        (rebuilt(nv, outer_divisor=3.0), "cannot divide"),
    ]:
        with pytest.raises(ValueError, match=rf"{message}.*quantize\(\)"):
            bt.to_torchao(tensor)
    for convert in (bt.to_torchao, bt.from_torchao):
        with pytest.raises(TypeError, match="got a Tensor"):
            convert(x)
