"""Which C++ kernel each kind of call takes. All kernels give right results, so other tests miss a fall to a slow one.

docs/kernels.md describes the kernels, and csrc/paths.h their counters.
"""

from functools import cache
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import blocktensor as bt
from blocktensor import _native

OUTPUTS, DEPTH = 128, 512
BATCHES = [1, 2, 3, 7, 8, 9, 16, 17, 40, 41]  # both sides of every threshold
ACTIVATIONS = ["float32", "bfloat16", "float16", "q8_0", "q8_0 in bfloat16"]

FLOAT8 = ["mxfp8_e4m3", "mxfp8_e5m2", "fp8_block", "fp8"]
FLOAT6 = ["mxfp6_e2m3", "mxfp6_e3m2"]
TWO_LIMBS = ["nf4", "bnb_fp4", "mxfp6_e3m2"]  # whose values are integers of more than 8 bits, times a step
# The skinny GEMM decodes 4-bit codes and int8 cheaply, and so takes more batch sizes for them.
FOUR_BITS = ["mxfp4", "nvfp4", "bfp4", "int4", "int4_sym", "q4_0", "q4_1", "q4_k", "iq4_nl", "iq4_xs", "nf4", "bnb_fp4"]
CHEAP = [*FOUR_BITS, "mxint8", "int8", "q8_0"]
FORMATS = [*CHEAP, *FLOAT8, *FLOAT6, "bfp8", "bfp2", "uint8", "q5_0", "q5_1", "q2_k", "q3_k", "q5_k", "q6_k"]
BUILT_IN = set(bt.formats())

# The skinny GEMM leaves rows to the fallback if it would read past an end of the codes: up to three rows at each end.
EDGE_ROWS = 6

CPU_INFO = Path("/proc/cpuinfo")
CPU = set(CPU_INFO.read_text().split()) if CPU_INFO.exists() else set()


def multiplies_bfloat16(instruction_set):
    return instruction_set == "avx512" and {"AuthenticAMD", "avx512_bf16"} <= CPU


def expected_gemm(instruction_set, activations):
    return "gemm_bfloat16" if activations == "bfloat16" and multiplies_bfloat16(instruction_set) else "gemm_float32"


def expected_integer_kernel(instruction_set, name, activations, batch):
    is_quantized = activations.startswith("q8_0")
    if instruction_set == "portable" or name in FLOAT8 or activations == "float32":
        return None
    if name == "nf4" and activations == "q8_0":  # its table is rounded, which a float32 result would show
        return None
    if batch >= 3 and instruction_set not in ("avx2", "avx512_bw"):
        return "gemm_integer" if is_quantized or name not in TWO_LIMBS else None
    if batch >= 3 and name in TWO_LIMBS:
        return None
    if batch >= 8 and instruction_set == "avx2":
        return "gemm_integer"
    if name in FLOAT6 and instruction_set != "avx512" and not (is_quantized and batch >= 3):
        return None
    return "gemv_integer"


def expected_kernel(instruction_set, name, activations, batch):
    """The table of docs/kernels.md, for a weight whose blocks lie along the contracted dim."""
    if activations == "bfloat16" and multiplies_bfloat16(instruction_set):
        least, most = (2, 40) if name in CHEAP else (3, 16)
        if batch >= least:
            return "skinny_bfloat16" if batch <= most else "gemm_bfloat16"
    if kernel := expected_integer_kernel(instruction_set, name, activations, batch):
        return kernel
    if batch <= (16 if instruction_set in ("avx2", "avx2_vnni") else 8):
        return "gemv_float8" if name in FLOAT8 else "gemv_float"
    return "gemm_float32"


def paths_of(function, *args, **kwargs):
    """The path counters of a call. It is made twice, because a repeated call can take a cached plan."""
    counts = []
    for _ in range(2):
        _native._take_path_counts()
        function(*args, **kwargs)
        counts.append(_native._take_path_counts())
    assert counts[0] == counts[1]
    return counts[0]


def fast_paths_of(function, *args):
    """The names of a matmul's paths. Only the rows at the edges may be recomputed."""
    counts = paths_of(function, *args)
    recomputed = counts.pop("recomputed_rows", 0)
    assert recomputed <= EDGE_ROWS * counts.get("skinny_bfloat16", 0)
    return set(counts)


def dtype_of(activations):
    return torch.float32 if activations == "q8_0" else getattr(torch, activations.split()[-1])


def inputs(activations, batch, depth=DEPTH):
    x = torch.randn(batch, depth).to(dtype_of(activations))
    return bt.quantize(x, "q8_0") if activations.startswith("q8_0") else x


@cache
def quantized(name, shape, **options):
    """Made once, because the K-quants' encoders are slow under the sanitizers."""
    return bt.quantize(torch.randn(shape, generator=torch.Generator().manual_seed(0)), name, **options)


def weight(name, activations="float32", shape=(OUTPUTS, DEPTH), **options):
    return quantized(name, shape, **options).to(dtype_of(activations))


def test_every_format_is_listed():
    assert set(FORMATS) == BUILT_IN


@pytest.mark.parametrize("activations", ACTIVATIONS)
def test_linear(instruction_set, activations):
    for name in FORMATS:
        w = weight(name, activations)
        taken = {batch: fast_paths_of(F.linear, inputs(activations, batch), w) for batch in BATCHES}
        assert taken == {batch: {expected_kernel(instruction_set, name, activations, batch)} for batch in BATCHES}, name


@pytest.mark.parametrize("activations", ACTIVATIONS)
def test_blocks_along_the_outputs(instruction_set, activations):
    for name in FORMATS:
        w = weight(name, activations, (DEPTH, OUTPUTS))
        for batch in (1, 41):
            taken = fast_paths_of(torch.matmul, inputs(activations, batch), w)
            assert taken == {expected_gemm(instruction_set, activations)}, (name, batch)


@pytest.mark.parametrize("activations", ACTIVATIONS)
def test_prefill(instruction_set, activations):
    allowed = [{expected_kernel(instruction_set, "q4_0", activations, 600)}]
    if activations == "bfloat16" and "amx_bf16" in CPU:
        allowed.append({"dequantize"})  # torch multiplies the decoded weight, if the system lets it use AMX
    assert fast_paths_of(F.linear, inputs(activations, 600), weight("q4_0", activations)) in allowed


@pytest.mark.parametrize("batch", [1, 8])
def test_other_forms_of_linear(instruction_set, batch):
    x, w, bias = inputs("bfloat16", batch), weight("q4_0", "bfloat16"), torch.randn(OUTPUTS).bfloat16()
    for call in (
        lambda: F.linear(x[None], w, bias),
        lambda: x @ w.t(),
        lambda: torch.addmm(bias, x, w.t(), alpha=2),
        lambda: torch.mm(x, w.t(), out=x.new_empty(batch, OUTPUTS)),
    ):
        assert fast_paths_of(call) == {expected_kernel(instruction_set, "q4_0", "bfloat16", batch)}


@pytest.mark.parametrize("activations", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "q8_0", "int4", "mxfp8_e4m3", "q4_k", "q6_k", "nf4"])
def test_shards_that_cut_blocks_keep_their_kernel(instruction_set, name, activations):
    w = weight(name, activations)[:, 20:500]
    for batch in (1, 8, 41):
        taken = fast_paths_of(F.linear, inputs(activations, batch, 480), w) - {"decode_general"}
        assert taken == {expected_kernel(instruction_set, name, activations, batch)}, batch


@pytest.mark.parametrize("activations", ["float32", "bfloat16", "q8_0"])
def test_outer_scales_along_the_contracted_dim_keep_their_kernel(instruction_set, activations):
    for widths in ((256, 256), (96, 96, 96, 224), (48, 464)):
        w = torch.cat([bt.quantize(torch.randn(OUTPUTS, width), "nvfp4") for width in widths], 1)
        w = w.to(dtype_of(activations))
        assert w.outer_scale.shape[1] > 1
        assert paths_of(w.dequantize) == {"dequantize": 1}
        for batch in (1, 8, 41):
            taken = fast_paths_of(F.linear, inputs(activations, batch), w)
            assert taken == {expected_kernel(instruction_set, "nvfp4", activations, batch)}, (widths, batch)


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("name", ["q4_1", "q2_k", "q4_k"])
def test_an_offset_with_a_scale_of_zero_stays_on_the_fast_path(instruction_set, name, batch):
    values = torch.randn(16, DEPTH)
    values[:, 32:64] = -1
    w = bt.quantize(values, name)
    assert (w.dequantize()[:, 32:48].diff() == 0).all()
    assert fast_paths_of(F.linear, inputs("q8_0", batch), w) == {expected_kernel(instruction_set, name, "q8_0", batch)}


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6])
def test_a_table_of_small_integers_takes_the_integer_kernels(instruction_set, bits):
    entries = (torch.randperm(255)[: 1 << bits] - 127) * 0.375
    w = weight(bt.Format("entries", entries.tolist(), (32,), torch.float32, "absmax"))
    for batch in (1, 8):
        taken = fast_paths_of(F.linear, inputs("q8_0", batch), w)
        assert taken == {expected_kernel(instruction_set, "iq4_nl", "q8_0", batch)}


def test_few_outputs_take_a_gemv(instruction_set):
    assert fast_paths_of(F.linear, inputs("float32", 41), weight("q4_0", shape=(7, DEPTH))) == {"gemv_float"}


def test_short_rows_take_the_float_gemv(instruction_set):
    w = weight("q4_0", "float16", (OUTPUTS, 64))
    assert fast_paths_of(F.linear, inputs("float16", 1, 64), w) == {"gemv_float"}


def test_blocks_that_are_no_multiple_of_16_are_decoded(instruction_set):
    w = weight("mxfp4", block_size=(24,))
    assert paths_of(F.linear, inputs("float32", 1), w).keys() == {"gemv_decoding", "decode_general"}
    assert paths_of(F.linear, inputs("float32", 41), w).keys() == {"gemm_float32", "decode_general"}


@pytest.mark.parametrize(("activations", "batch"), [("float32", 1), ("float16", 1), ("bfloat16", 8), ("q8_0", 8)])
@pytest.mark.parametrize("name", ["mxfp4", "mxfp8_e4m3"])
def test_only_rows_that_are_not_finite_are_recomputed(instruction_set, name, activations, batch):
    x = inputs(activations, batch)
    values = torch.randn(OUTPUTS, DEPTH, dtype=x.dtype)
    usual = paths_of(F.linear, x, bt.quantize(values, name))
    values[[10, 70], 100] = torch.nan
    expected = usual | {"recomputed_rows": usual.get("recomputed_rows", 0) + 2}
    assert paths_of(F.linear, x, bt.quantize(values, name)) == expected


def test_an_activation_that_is_not_finite_has_every_row_recomputed(instruction_set):
    x = inputs("float32", 1)
    x[0, 5] = torch.inf
    assert paths_of(F.linear, x, weight("q4_0")) == {"gemv_float": 1, "recomputed_rows": OUTPUTS}


@pytest.mark.parametrize(("name", "usual"), [("q4_0", "gemv_float"), ("mxfp8_e4m3", "gemv_float8")])
def test_a_single_row_with_a_tiny_activation_is_decoded(instruction_set, name, usual):
    x, w = inputs("float32", 1), weight(name)
    for value, kernel in [(0, usual), (2.0**-93, usual), (2.0**-94, "gemv_decoding")]:
        x[0, 5] = value
        assert fast_paths_of(F.linear, x, w) == {kernel}, value


@pytest.mark.parametrize("batch", [1, 8])
def test_outliers_keep_activations_from_becoming_integers(instruction_set, batch):
    x = inputs("float16", batch)
    x[:, ::32] = 30000
    assert fast_paths_of(F.linear, x, weight("q4_0", "float16")) == {"gemv_float"}


@pytest.mark.parametrize(("batch", "kernel"), [(8, "gemv_float8"), (41, "gemm_float32")])
def test_subnormal_activations_are_multiplied_in_float32(instruction_set, batch, kernel):
    x = inputs("bfloat16", batch)
    x[1, 5] = 2.0**-130
    assert fast_paths_of(F.linear, x, weight("mxfp8_e4m3", "bfloat16")) == {kernel}


def test_tiny_bfloat16_results_are_computed_again(instruction_set):
    if not multiplies_bfloat16(instruction_set):
        pytest.skip("only AMD's processors with AVX-512 multiply in bfloat16")
    w = bt.quantize(torch.randn(OUTPUTS, DEPTH).bfloat16() * 2.0**-115, "mxfp4")
    assert paths_of(F.linear, inputs("bfloat16", 8), w) == {"skinny_bfloat16": 1, "recomputed_rows": OUTPUTS}
    assert paths_of(F.linear, inputs("bfloat16", 41), w) == {"gemm_bfloat16": 1, "gemm_float32": 1}


@pytest.mark.parametrize("batch", [1, 8, 41])
def test_zero_activations_stay_on_the_fast_path(instruction_set, batch):
    x, w = torch.zeros(batch, DEPTH, dtype=torch.bfloat16), weight("q4_0", "bfloat16")
    assert fast_paths_of(F.linear, x, w) == {expected_kernel(instruction_set, "q4_0", "bfloat16", batch)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_quantize_and_dequantize(instruction_set, dtype):
    """A call that fell to the reference backend would count nothing."""
    for name in FORMATS:
        is_searched = name.endswith("_k") or name.startswith("iq")
        x = torch.randn(8 if is_searched else 256, DEPTH, dtype=dtype)
        expected = {"quantize_one_block" if name == "uint8" else "quantize_tiles": 1}
        assert paths_of(bt.quantize, x, name) == expected | ({"scale_search": 1} if is_searched else {}), name
        q = bt.quantize(x, name)
        assert paths_of(q.dequantize) == {"dequantize": 1}, name
        assert paths_of(F.embedding, torch.tensor([3, 1]), q) == {"dequantize": 1}, name


def test_the_scale_search_is_native(instruction_set):
    taken = paths_of(bt.quantize, torch.randn(8, DEPTH), "q4_0", scale_rule="search")
    assert taken == {"quantize_tiles": 1, "scale_search": 1}


def test_the_slower_ways_to_dequantize(instruction_set):
    q = weight("q8_0")
    assert paths_of(q[:, 16:464].dequantize).keys() == {"dequantize"}
    assert paths_of(q[:, 3:].dequantize).keys() == {"dequantize", "dequantize_buffered", "decode_general"}
    strided = torch.empty(DEPTH, OUTPUTS).t()
    assert paths_of(q.dequantize, out=strided).keys() == {"dequantize", "dequantize_buffered"}
