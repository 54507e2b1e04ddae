"""Each instruction set against the reference backend."""

import math
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch.utils.dlpack import to_dlpack

import blocktensor as bt
from blocktensor import _native
from blocktensor._kernels import cpu
from blocktensor._packed import Packed, bits

from ..helpers import ALL_FORMATS, DTYPES, ROOT, assert_same_bits, assert_same_parts, raw, rebuilt, varied
from ..tiers import sweep

every_format = pytest.mark.parametrize("record", ALL_FORMATS, ids=lambda record: record.name)


def on_reference(function):
    with bt.backend("reference"):
        return function()


def random_bits(shape, dtype):
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)


@every_format
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_code_under_every_scale(instruction_set, record, dtype):
    q = bt.quantize(varied(256, 320), record, block_size=32)
    codes = bits.pack((torch.arange(320) + torch.arange(256)[:, None]).remainder(1 << record.bits).byte(), record.bits)
    scale = random_bits(q.scale.shape, q.scale.dtype)
    if scale.element_size() == 1:
        raw(scale).copy_(torch.arange(256)[:, None] % (16 if record.scale_dtype == torch.uint4 else 256))
    q = rebuilt(q, codes=codes, scale=scale)
    for view in (q, q[:, 3:-5], q[:, 16:-16], q[1:, 6:].t()):
        assert_same_bits(view.dequantize(dtype), on_reference(lambda: view.dequantize(dtype)))  # noqa: B023


@every_format
def test_encoding_of_ties_and_extremes(instruction_set, record):
    values = torch.tensor(sorted(filter(math.isfinite, record._element.values)))
    middles = (values[1:] + values[:-1]) / 2
    edges = torch.cat([values, middles, middles.nextafter(values[1:]), middles.nextafter(values[:-1])])
    # Each value beside the largest one, which fixes the scale.
    pairs = torch.stack([values[-1].expand_as(edges), edges], 1)
    noise = random_bits((40, 100), torch.float32)
    sizes = varied(280, 70) * torch.exp2(torch.arange(-155.0, 125))[:, None]
    for x in (
        pairs,
        pairs * 2.0**-126,
        noise,
        noise.nan_to_num(),
        sizes,
        torch.zeros(2, 40) * torch.tensor([[1], [-1]]),
    ):
        for rule in ["floor", "ceil", "rceil", "even"] if record.scale_dtype == torch.float8_e8m0fnu else [None]:
            expected = on_reference(lambda: bt.quantize(x, record, scale_rule=rule))  # noqa: B023
            assert_same_parts(bt.quantize(x, record, scale_rule=rule), expected)


@st.composite
def layouts(draw):
    sizes = st.sampled_from([1, 2, 3, 5, 8, 16, 24, 32, 128, 1500, -1])
    shape = [*draw(st.lists(st.integers(1, 6), max_size=2)), draw(st.sampled_from([1, 7, 64, 100, 1025, 2300]))]
    return shape, [draw(sizes) for _ in shape], [draw(st.integers(0, 37)) for _ in shape]


@sweep(st.sampled_from(ALL_FORMATS), layouts(), st.sampled_from(DTYPES), fast=50, slow=250)
def test_any_grid_and_phase(instruction_set, record, layout, dtype):
    shape, block_size, starts = layout
    torch.manual_seed(0)
    base = bt.quantize(
        varied(*(size + start for size, start in zip(shape, starts, strict=True))), record, block_size=block_size
    )
    phased, x = base[tuple(slice(start, None) for start in starts)], varied(*shape, dtype=dtype)
    q = bt.quantize(x, record, out=phased.clone())
    assert_same_parts(q, on_reference(lambda: bt.quantize(x, record, out=phased.clone())))
    assert_same_bits(phased.dequantize(dtype), on_reference(lambda: phased.dequantize(dtype)))


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("name", ["mxfp4", "mxfp6_e2m3", "nvfp4", "fp8_block", "uint8"])
@pytest.mark.parametrize("shape", [(300, 700), (200_001,)])
def test_work_shared_between_threads(instruction_set, name, shape):
    x = varied(*shape)
    q = bt.quantize(x, name)
    assert_same_parts(q, on_reference(lambda: bt.quantize(x, name)))
    assert_same_bits(q.dequantize(), on_reference(q.dequantize))


@every_format
def test_row_gather(backend, record):
    q = bt.quantize(varied(150, 70), record)
    index = torch.randint(50, (3, 5))
    for table in (q, q[90:, 5:], q.t(), q.bfloat16()):
        assert_same_bits(F.embedding(index, table), table.dequantize()[index])


def test_calls_from_several_threads():
    q, inputs = bt.quantize(varied(512, 512), "mxfp4"), [torch.randn(batch, 512) for batch in (1, 3, 40, 2) * 4]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: F.linear(x, q), inputs))
    for x, result in zip(inputs, results, strict=True):
        assert torch.equal(result, F.linear(x, q))


def test_memory_may_move_between_calls():
    q = bt.quantize(varied(64, 4096), "q8_0")
    before = q.dequantize()
    old = q.codes.data_ptr()
    assert q.share_memory_().is_shared()
    assert q.codes.data_ptr() != old
    q.codes.zero_()
    assert before.any()
    assert not q.dequantize().any()


@pytest.mark.parametrize("name", ["codes", "scale", "outer_scale"])
def test_the_extension_checks_parts(name):
    packed = bt.quantize(varied(4, 64), "nvfp4")._packed
    tensors = {"codes": packed.codes, **packed.parts}
    tensors[name] = tensors[name][:, :-1]
    with pytest.raises(ValueError, match=f"{name} has shape .* but the grid needs"):
        cpu._operand(Packed(packed.layout, tensors.pop("codes"), tensors))


def test_the_extension_checks_dense_buffers():
    kernels, operand = _native.Kernels("portable", 0), cpu._operand(bt.quantize(varied(4, 64), "mxfp4")._packed)

    def buffer(*shape, dtype=torch.float32):
        return to_dlpack(torch.zeros(shape, dtype=dtype))

    for call in (
        lambda: kernels.dequantize(operand, buffer(4, 63), 1),
        lambda: kernels.dequantize(operand, buffer(4, 64, dtype=torch.float64), 1),
        lambda: kernels.quantize(buffer(3, 64), operand, _native.Rule.power_of_two, 0, [], None, None, 1),
        lambda: kernels.quantize(buffer(4, 64), operand, _native.Rule.asymmetric, 0, [], None, None, 1),
        lambda: kernels.matmul(buffer(2, 63), operand, False, buffer(2, 4), None, 1, 1, 1),
        lambda: kernels.matmul(buffer(2, 64), operand, False, buffer(1, 4), None, 1, 1, 1),
        lambda: kernels.matmul(buffer(2, 64), operand, False, buffer(2, 4), buffer(3), 1, 1, 1),
        lambda: kernels.gather(operand, buffer(3, dtype=torch.int64), buffer(2, 64), 1),
    ):
        with pytest.raises(ValueError, match="blocktensor kernel"):
            call()
    with pytest.raises(IndexError):
        kernels.gather(operand, to_dlpack(torch.tensor([4])), buffer(1, 64), 1)


def run_python(code, **environment):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)


def test_the_environment_lowers_the_instruction_set(monkeypatch):
    choose = cpu.default_instruction_set.__wrapped__
    monkeypatch.delenv("BLOCKTENSOR_ISA", raising=False)
    assert choose() == cpu.instruction_sets()[-1]
    monkeypatch.setenv("BLOCKTENSOR_ISA", "sse9")
    with pytest.raises(ValueError, match=r"'sse9', but this machine has portable"):
        choose()
    shown = run_python("import blocktensor as bt; print(bt.backend_info())", BLOCKTENSOR_ISA="portable")
    assert shown.stdout == "cpu (portable)\n"


def test_without_the_extension_it_warns_once_and_works():
    result = run_python(
        "import sys, warnings; sys.modules['blocktensor._native'] = None; warnings.simplefilter('always')\n"
        "import torch, blocktensor as bt\n"
        "print([(bt.quantize(torch.ones(1, 32), 'mxfp4') @ torch.ones(32)).item() for _ in 'ab'], bt.backend_info())"
    )
    assert result.stdout == "[32.0, 32.0] reference\n"
    assert result.stderr.count("C++ kernels are not installed") == 1


def test_backend_context():
    with bt.backend("reference"):
        assert bt.backend_info().name == "reference"
    assert bt.backend_info().name == "cpu"
    with pytest.raises(ValueError, match="use 'reference', 'cpu' or 'triton'"), bt.backend("gpu"):
        pass


@every_format
def test_joins_that_shift_codes_and_repeat_scales(instruction_set, record):
    q = bt.quantize(varied(5, 400), record, block_size=40)
    for end, start in [(131, 132), (120, 126), (3, 390), (200, 220)]:
        for tensor, dim in ((q, 1), (q.t(), 0)):
            pieces = [tensor.narrow(dim, 0, end), tensor.narrow(dim, start, 400 - start)]
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", bt.GridWarning)
                assert_same_parts(torch.cat(pieces, dim), on_reference(lambda: torch.cat(pieces, dim)))  # noqa: B023


@pytest.mark.xdist_group("native")
@pytest.mark.parametrize(
    ("name", "needs"),
    [("neon", ["/usr/bin/aarch64-linux-gnu-g++", "/usr/bin/qemu-aarch64"]), ("avx512", ["/usr/include/simde"])],
)
@pytest.mark.slow
def test_instruction_sets_that_this_machine_lacks(name, needs):
    from blocktensor._kernels import cpu

    if name in cpu.instruction_sets():
        pytest.skip(f"this machine has {name}, so every other test runs it")
    if "avx2" not in cpu.instruction_sets() or not all(map(os.path.exists, needs)):
        pytest.skip(f"needs an x86 machine with {' and '.join(needs)}; see tests/native/Makefile")
    result = subprocess.run(["make", "-s", "-j2", "-C", ROOT / "tests/native", name], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, f"{name}\n"), result.stderr[-2000:]


@pytest.mark.parametrize("activations", [None, "q8_0"])
def test_factors_that_float32_cannot_hold(activations):
    x, w, bias = torch.randn(3, 64), bt.quantize(torch.randn(5, 64), "q4_0"), torch.randn(5)
    x = bt.quantize(x, activations) if activations else x
    expected = torch.addmm(bias, x.dequantize() if activations else x, w.dequantize().t(), alpha=0.1, beta=0.3)
    torch.testing.assert_close(torch.addmm(bias, x, w.t(), alpha=0.1, beta=0.3), expected)
