"""The Triton kernels against the reference: on a GPU if there is one, and otherwise in Triton's interpreter."""

import math
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import blocktensor as bt
from blocktensor import _kernels
from blocktensor._kernels import Noise, reference

from ..helpers import ALL_FORMATS, DTYPES, ROOT, assert_same_bits, assert_same_parts, rebuilt, relative_error, varied
from .conftest import DEVICE

every_format = pytest.mark.parametrize("record", ALL_FORMATS, ids=lambda record: record.name)
SOME_FORMATS = ["nvfp4", "q4_0", "q2_k", "iq4_xs"]  # for the fast tier, as the interpreter is slow
SEARCHING = [record for record in ALL_FORMATS if record.scale_rule.startswith("fit")]


@pytest.fixture
def on_triton(monkeypatch):
    """Calls a function with its tensors on the device, where it may not fall back on the reference."""

    def call(function, *args, **kwargs):
        args = [arg.to(DEVICE) if isinstance(arg, torch.Tensor) else arg for arg in args]
        with monkeypatch.context() as patch, bt.backend("triton"):
            assert bt.backend_info(DEVICE).name == "triton"
            for name in ("quantize", "dequantize", "matmul", "gather"):
                patch.setattr(reference, name, None)
            return function(*args, **kwargs).cpu()

    return call


@pytest.mark.parametrize("record", SEARCHING, ids=lambda record: record.name)
def test_a_search_runs_in_plain_torch_on_the_device(record):
    x = varied(5, 300)
    with bt.backend("triton"):
        q = bt.quantize(x.to(DEVICE), record)
    assert_same_parts(q.cpu(), bt.quantize(x, record))


@pytest.mark.parametrize("record", [each for each in ALL_FORMATS if each not in SEARCHING], ids=lambda each: each.name)
@pytest.mark.covering(record=["nvfp4", "q4_1", "nf4"])
def test_quantize(record, on_triton):
    x = varied(9, 150)
    x[0, :40], x[1, 3], x[1, 9], x[2] = 0, 99, -99, x[2] * 1e-38
    x[5], x[6] = x[5].abs() + 1, -x[6].abs()
    odd = x.clone()
    odd[3, 5], odd[4, 140] = math.nan, math.inf
    cases = [(x, None), (odd, None), (x[:4].bfloat16().view(2, 2, 150), 24), (x.half().t(), 5), (x[0], None)]
    for values, block_size in cases + [(x, (4, 32))] * (record.scale_rule != "ggml_signed"):
        if not (record.block_size is None and values.ndim == 3):
            assert_same_parts(
                on_triton(bt.quantize, values, record, block_size=block_size),
                bt.quantize(values, record, block_size=block_size),
            )
    out = bt.quantize(x, record, block_size=32)[:, 13:141].clone()
    expected = bt.quantize(3 * x[:, :128], record, out=out.clone())
    assert_same_parts(
        on_triton(lambda values, out: bt.quantize(values, record, out=out), 3 * x[:, :128], out), expected
    )


@every_format
@pytest.mark.covering(record=SOME_FORMATS)
def test_dequantize(record, on_triton):
    q = bt.quantize(varied(20, 160), record, block_size=(2, 32))
    scale = torch.randint(256, (*q.scale.shape, q.scale.itemsize), dtype=torch.uint8).view(q.scale.dtype)[..., 0]
    scale = scale % 16 if record.scale_dtype == torch.uint4 else scale
    anything = rebuilt(q, codes=torch.randint_like(q.codes, 256), scale=scale)
    pieces = torch.cat([bt.quantize(varied(3, 40) * n, record) for n in (1, 9)], 1)
    for tensor in (anything, q[3:, 13:], q[:, 16:-1].bfloat16(), q.half().t(), q.view(2, 10, 160)[:, 1:], q[0], pieces):
        assert_same_bits(on_triton(bt.BlockTensor.dequantize, tensor), tensor.dequantize())
    index = torch.tensor([[19, 0], [7, 7]])
    assert_same_bits(on_triton(F.embedding, index, q), q.dequantize()[index])


def check_product(on_triton, q, batch, dtype):
    x, q, bias = torch.randn(batch, q.shape[1]).to(dtype), q.to(dtype), torch.randn(len(q)).to(dtype)
    exact = F.linear(x.double(), q.dequantize(torch.float32).double(), bias.double())
    bound = 2e-6 if dtype == torch.float32 else 1.5 * relative_error(F.linear(x, q.dequantize(), bias), exact)
    assert relative_error(on_triton(F.linear, x, q, bias), exact) <= bound


@every_format
@pytest.mark.covering(record=SOME_FORMATS)
def test_products(record, on_triton):
    whole = bt.quantize(varied(24, 150), record)
    for number, (batch, q) in enumerate(
        (batch, q) for batch in (1, 12) for q in (whole, whole[1:, 6:], whole[:, 37:].t())
    ):
        check_product(on_triton, q, batch, DTYPES[(number + number // 3 + ALL_FORMATS.index(record)) % 3])


@every_format
@pytest.mark.covering(record=["nvfp4", "q2_k"])
def test_products_of_whole_runs(record, on_triton):
    q, turn = bt.quantize(varied(7, 160), record), ALL_FORMATS.index(record)
    check_product(on_triton, q, 1, DTYPES[turn % 3])
    check_product(on_triton, q, 11, (torch.bfloat16, torch.float16)[turn % 2])


@pytest.mark.parametrize(
    ("name", "dtype", "batch"),
    [
        ("nvfp4", torch.bfloat16, 1),
        ("mxfp4", torch.float16, 2),
        ("q4_k", torch.bfloat16, 3),
        ("int4", torch.float16, 1),
    ],
)
@pytest.mark.slow
def test_a_few_rows_times_four_bits(name, dtype, batch, on_triton):
    check_product(on_triton, bt.quantize(varied(13, 288), name), batch, dtype)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_many_rows_go_through_dense_panels(is_transposed, on_triton, monkeypatch):
    monkeypatch.setattr("blocktensor._kernels.triton.multiply._PANEL", 1)
    q = bt.quantize(varied(5, 288), "q4_0").t() if is_transposed else bt.quantize(varied(260, 32), "q4_0")
    check_product(on_triton, q, 300, torch.float32)
    x = torch.randn(300, q.shape[1])
    torch.testing.assert_close(on_triton(F.linear, x, q), F.linear(x, q.dequantize()), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("batch", [2, 6])
def test_nan_and_inf_and_quantized_activations(batch, on_triton):
    weight, x = torch.randn(8, 100), torch.randn(batch, 100)
    weight[3, 40], x[1, 3] = math.nan, math.inf
    q = bt.quantize(weight, "mxfp8")[:, 3:]
    torch.testing.assert_close(on_triton(F.linear, x[:, 3:], q), F.linear(x[:, 3:], q.dequantize()), equal_nan=True)
    x, c = bt.quantize(torch.randn(batch, 97), "q8_0"), torch.randn(batch, 1)
    expected = torch.addmm(c, x.dequantize(), q[:3].dequantize().t(), alpha=2, beta=3)
    torch.testing.assert_close(on_triton(torch.addmm, c, x, q[:3].t(), alpha=2, beta=3), expected)


@pytest.mark.slow
def test_every_kernel_compiles_for_sm_80_and_sm_90(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.gpu.compile_ahead", "nvfp4", "q2_k", "nf4"]
    result = subprocess.run(
        command, cwd=ROOT, env=environment | {"TRITON_CACHE_DIR": str(tmp_path)}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    kernels = "extremes encode dequantize dequantize_runs matmul gemv nibble_gemv gemm attend merge update"
    assert {tuple(line.split()[1:3]) for line in result.stdout.splitlines()} == {
        (kernel, f"sm_{capability}") for kernel in kernels.split() for capability in (80, 90)
    }


@every_format
@pytest.mark.covering(record=["nvfp4", "nf4", "q4_k"])
def test_stochastic_rounding(record, on_triton):
    x = varied(6, 150)
    x[0, :40], x[1, 5], x[2] = 0, 99, x[2].abs() + 1
    odd = x.clone()
    odd[3, 5], odd[4, 140] = math.nan, -math.inf
    cases = [(odd, {}), (x.bfloat16().view(2, 3, 150).mT[:, :9], {"block_size": (4, 2)}), (x[1], {})]
    for values, options in cases + [(x, {"scale_rule": "published"})] * (record not in SEARCHING):
        ours, theirs = (
            call(
                bt.quantize,
                values,
                record,
                rounding="stochastic",
                generator=torch.Generator().manual_seed(1),
                **options,
            )
            for call in (on_triton, lambda function, *args, **kwargs: function(*args, **kwargs))
        )
        assert_same_parts(ours, theirs)


def test_noise_beyond_2_to_the_32(on_triton):
    def rounded(x):
        out = bt.quantize(x, "q8_0")
        _kernels.quantize(x, out._packed, "cover", None, Noise(torch.tensor(-5).to(x.device), 2**32 - 9, (2**33, 3)))
        return out

    x = varied(3, 64)
    assert_same_parts(on_triton(rounded, x), rounded(x))
