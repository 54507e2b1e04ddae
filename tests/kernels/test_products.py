import logging
import math
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import blocktensor as bt
from blocktensor._kernels import cpu

from ..helpers import ALL_FORMATS, DTYPES, dense, rebuilt, relative_error, varied


@pytest.fixture(autouse=True)
def _no_dense_fallback(caplog):
    with caplog.at_level(logging.DEBUG, "blocktensor"):
        yield
    assert not caplog.get_records("call")


def assert_accurate(x, weight):
    """`F.linear` against the float64 product, under the bounds that the docs promise."""
    exact = x.double() @ weight.dequantize(torch.float32).double().T
    bound = 2e-6 if x.dtype == torch.float32 else 1.5 * relative_error(F.linear(x, weight.dequantize()), exact)
    result = F.linear(x, weight)
    assert result.dtype == x.dtype
    assert relative_error(result, exact) <= bound


@pytest.mark.parametrize("record", ALL_FORMATS, ids=lambda record: record.name)
@pytest.mark.parametrize("dtype", DTYPES)
def test_accuracy_with_partial_blocks(backend, record, dtype):
    q = bt.quantize(varied(140, 330, dtype=dtype), record)
    for weight in (q, q[:, :256], q[3:, 16:-9], q[:, 6:], q[:, 37:], q.t(), q[7:, 5:].t(), q[:, 3:].clone()):
        for batch in (1, 7, 35):
            assert_accurate(torch.randn(batch, weight.shape[1]).to(dtype), weight)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "mxfp8", "q8_0", "int4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_accuracy_of_long_sums_and_large_batches(instruction_set, name, dtype):
    q = bt.quantize((torch.rand(48, 40_000) + 0.5).to(dtype), name)
    for batch in (1, 4, 20):
        x = torch.rand(batch, 40_000).to(dtype)
        assert_accurate(x, q)
        assert_accurate(x, bt.quantize(q.dequantize().t(), name).t())
    assert_accurate(torch.randn(401, 300).to(dtype), bt.quantize(varied(205, 300, dtype=dtype), name))


@pytest.mark.parametrize("name", ["q4_0", "nvfp4", "fp8", "mxfp6_e2m3", "int4"])
def test_accuracy_of_sums_whose_roundings_all_lean_one_way(instruction_set, name):
    q = bt.quantize(torch.rand(16, 1).expand(16, 16384), name)
    for batch in (1, 2, 8):
        assert_accurate(torch.rand(batch, 1).expand(batch, 16384).contiguous(), q)


@pytest.mark.parametrize("name", ["q4_0", "bfp2", "q8_0", "mxfp8", "mxfp6_e3m2", "q5_0", "q6_k", "bnb_fp4"])
def test_few_rows_and_short_rows(instruction_set, name):
    """Rows are dealt to four streams, and short ones share a load of scales."""
    for rows in (*range(1, 10), 63, 130):
        for width in (32, 64, 288, 1056):
            q, x = bt.quantize(varied(rows, width), name), torch.randn(2, width)
            for each in (x[:1], x, bt.quantize(x[:1], "q8_0"), bt.quantize(x, "q8_0")):
                exact, limit = (
                    f(dense(each)).double() @ f(q.dequantize()).double().T for f in (torch.clone, torch.abs)
                )
                assert ((F.linear(each, q) - exact).abs() <= 1e-6 * limit).all()


@pytest.mark.parametrize("name", ["mxfp8_e4m3", "mxfp8_e5m2", "fp8"])
@pytest.mark.parametrize("exponent", [-90, 30, 90])
def test_very_small_and_very_large_8_bit_floats(instruction_set, name, exponent):
    for batch in (1, 3):
        assert_accurate(torch.randn(batch, 128), bt.quantize(torch.randn(16, 128) * 2.0**exponent, name))


@pytest.mark.parametrize("block_size", [(32, 32), (32, 1), (1, 8), (1, 48), (5, 7), (-1, -1)])
def test_any_grid(backend, fmt, block_size):
    q = bt.quantize(varied(70, 200, dtype=torch.bfloat16), fmt, block_size=block_size)[2:, 18:]
    assert_accurate(torch.randn(3, 182).bfloat16(), q)
    assert_accurate(torch.randn(3, 182), q.float())


def test_outer_scales_that_change_along_either_dim(backend):
    pieces = [bt.quantize(varied(48, 48) * 10**i, "nvfp4") for i in range(3)]
    for dim in (0, 1):
        q = torch.cat(pieces, dim)
        for batch in (1, 20):
            assert_accurate(torch.randn(batch, q.shape[1]), q)
    for widths in ((256, 256, 256), (96, 96, 208), (48, 464)):
        q = torch.cat([bt.quantize(varied(70, width) * 3**i, "nvfp4") for i, width in enumerate(widths)], 1)
        for batch in (1, 20):
            assert_accurate(torch.randn(batch, q.shape[1]).bfloat16(), q.bfloat16())


@pytest.mark.parametrize("name", ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs"])
def test_super_blocks_in_short_long_and_cut_rows(instruction_set, name):
    """Short rows share a load of scales, and long ones take several."""
    q = bt.quantize(varied(9, 16896), name)
    cuts = (q[:, :256], q[:, :768], q[:, 96:1632], q[:, 200:2300])
    for weight in (q, *cuts, *(cut.clone() for cut in cuts)):
        with bt.backend("reference"):
            expected = weight.dequantize()
        assert torch.equal(weight.dequantize().view(torch.int32), expected.view(torch.int32))
        for batch in (1, 9):
            x = torch.randn(batch, weight.shape[1]) + 1
            assert_accurate(x.bfloat16(), weight.bfloat16())
            rounded = bt.quantize(x, "q8_0")
            assert relative_error(F.linear(rounded, weight), dense(rounded).double() @ expected.double().T) <= 2e-6


TABLES = {
    "bytes": lambda size: torch.randperm(256)[:size] - 128.0,
    "short integers": lambda size: torch.randperm(2000)[:size] - 900.0,
    "any": torch.randn,
    "many exponents": lambda size: torch.randn(size) * 10 ** torch.linspace(-6, 0, size),
    "tiny": lambda size: torch.randn(size).sign() * (1 + torch.rand(size)) * 2.0**-16,
}


@pytest.mark.parametrize("bits", range(2, 9))
def test_any_table(instruction_set, bits):
    for entries in TABLES.values():
        q = bt.quantize(
            varied(20, 640), bt.Format("entries", entries(1 << bits).tolist(), (32,), torch.float32, "absmax")
        )
        with bt.backend("reference"):
            expected = q.dequantize()
        assert torch.equal(q.dequantize(), expected)
        for batch in (1, 2, 9):
            x = bt.quantize(torch.randn(batch, 640), "q8_0")
            assert relative_error(F.linear(x, q), dense(x).double() @ expected.double().T) <= 2e-6
            for dtype in DTYPES:
                assert_accurate(torch.randn(batch, 640).to(dtype), q.to(dtype))


@pytest.mark.parametrize("name", ["mxfp4", "q4_0", "q8_0", "mxfp8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_outlier_does_not_drown_its_neighbours(backend, name, dtype):
    weight, x = torch.randn(64, 384), torch.randn(1, 384) / 8
    weight[:, ::16], x[:, ::16] = 0, 30_000
    assert_accurate(x.to(dtype), bt.quantize(weight.to(dtype), name))


@pytest.mark.parametrize("name", ["mxfp4", "mxfp8", "q8_0"])
@pytest.mark.parametrize("exponent", [-100, -40, 60])
def test_very_small_and_very_large_activations(backend, name, exponent):
    assert_accurate(torch.randn(2, 384).bfloat16() * 2.0**exponent, bt.quantize(torch.randn(64, 384).bfloat16(), name))


def assert_each_row_is_accurate(x, weight):
    """As `assert_accurate`, but against a dense product in float32, since torch's in bfloat16 may flush subnormals."""
    values = dense(x)
    exact = values.double() @ weight.dequantize(torch.float32).double().T
    plain = F.linear(values.float(), weight.dequantize().float()).to(x.dtype)
    ours, theirs = ((each - exact).norm(dim=1) for each in (F.linear(x, weight), plain))
    assert (ours <= torch.maximum(2e-6 * exact.norm(dim=1), 2 * theirs)).all()


def in_each_form(x, weight):
    """Pairs of operands for each kind of activations."""
    yield x, weight
    yield x.bfloat16(), weight.bfloat16()
    yield bt.quantize(x, "mxint8"), weight


@pytest.mark.parametrize("record", ALL_FORMATS, ids=lambda record: record.name)
def test_activations_of_every_exponent(instruction_set, record):
    values = torch.randn(64, 288)
    q, turned = bt.quantize(values, record), bt.quantize(values.t(), record).t()
    for exponent in (-130, -126, -122, -115, -100, -92, -75, -59, 33, 41, 100, 118):
        for weight, batch in ((q, 1), (q, 2), (q, 4), (q, 41), (turned, 2)):
            x = torch.randn(batch, 288)
            x[-1] *= 2.0**exponent
            for operands in in_each_form(x, weight):
                assert_each_row_is_accurate(*operands)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("name", ["mxfp4", "mxfp8", "mxfp6_e2m3", "mxint8", "int4"])
@pytest.mark.parametrize(("activations", "weights"), [(-65, -62), (-20, -105), (-100, -25), (30, -124), (-124, 60)])
def test_activations_and_weights_that_underflow_together(instruction_set, name, activations, weights):
    values = torch.randn(192, 288) * 2.0**weights
    q, turned = bt.quantize(values, name), bt.quantize(values.t(), name).t()
    for weight, batch in ((q, 1), (q, 4), (q, 41), (turned, 4)):
        for operands in in_each_form(torch.randn(batch, 288) * 2.0**activations, weight):
            assert_each_row_is_accurate(*operands)


@pytest.mark.parametrize("name", ["mxfp4", "mxfp8", "q8_0"])
@pytest.mark.parametrize("exponent", [-80, -124])
def test_an_outlier_does_not_drown_tiny_neighbours(instruction_set, name, exponent):
    for batch in (1, 4, 41):
        weight, x = torch.randn(64, 384), torch.randn(batch, 384) * 2.0**exponent
        weight[:, ::16], x[:, ::16] = 0, 1
        assert_each_row_is_accurate(x.bfloat16(), bt.quantize(weight.bfloat16(), name))


@pytest.mark.parametrize("batch", [4, 41])
def test_outputs_that_are_done_again_get_their_addend_once(instruction_set, batch):
    """Some panels of this weight are zero, which looks like an underflow."""
    weight, x, out = (torch.randn(shape).bfloat16() for shape in ((256, 64), (batch, 64), (batch, 256)))
    weight[64:192] = 0
    q = bt.quantize(weight, "mxfp4")
    expected = torch.addmm(out.float(), x.float(), q.dequantize(torch.float32).t()).bfloat16()
    torch.testing.assert_close(out.addmm_(x, q.t()), expected)


@pytest.mark.parametrize("flush", [False, True])
def test_subnormal_e4m3_codes_count(instruction_set, flush):
    q = rebuilt(bt.quantize(torch.ones(8, 64), "mxfp8"), codes=torch.randint(8, (8, 64), dtype=torch.uint8))
    torch.set_flush_denormal(flush)
    try:
        assert_accurate(torch.randn(1, 64), q)
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("batch", "width"), [(3, 100), (20, 100), (2, 300), (20, 300)])
def test_nan_and_inf_reach_the_output(backend, fmt, dtype, batch, width):
    weight, x = torch.randn(12, width), torch.randn(batch, width)
    weight[3, 40], weight[5, 99], weight[7, 3] = (math.nan, math.inf, 0) if fmt != "nvfp4" else (0, 0, 0)
    q = bt.quantize(weight.to(dtype), fmt, block_size=32)
    if q.format.element == "e4m3":
        q.codes[9, 0] = 0x7F
    if q.format.element == "e5m2":
        q.codes[9, 0], q.codes[10, 77] = 0x7D, 0xFC
    for bad in (0, math.inf, math.nan):
        x[1, 3] = bad
        expected = (x.to(dtype).float()[:, None] * q.dequantize(torch.float32)).sum(-1)
        result = F.linear(x.to(dtype), q).float()
        assert torch.equal(result.isnan(), expected.isnan())
        assert torch.equal(result.isinf() * result.nan_to_num().sign(), expected.isinf() * expected.nan_to_num().sign())


CALLS = {
    "linear": (F.linear, (2, 3, 40), (9, 40), (9,)),
    "linear of a vector": (F.linear, (40,), (9, 40)),
    "linear, empty batch": (F.linear, (0, 40), (9, 40), (9,)),
    "mm": (torch.mm, (5, 40), (40, 9)),
    "mm, nothing to contract": (torch.mm, (5, 0), (0, 9)),
    "addmm": (lambda c, a, b: torch.addmm(c, a, b, alpha=0.5, beta=-2), (5, 9), (5, 40), (40, 9)),
    "addmm, column": (lambda c, a, b: torch.addmm(c, a, b, beta=3), (20, 1), (20, 40), (40, 9)),
    "addmm, scalar": (torch.addmm, (), (5, 40), (40, 9)),
    "mv": (torch.mv, (5, 40), (40,)),
    "addmv": (lambda c, a, b: torch.addmv(c, a, b, alpha=2, beta=3), (5,), (5, 40), (40,)),
    "dot": (torch.dot, (40,), (40,)),
    "bmm": (torch.bmm, (3, 5, 40), (3, 40, 9)),
    "bmm, large": (torch.bmm, (2, 5, 130), (2, 130, 140)),
    "baddbmm": (lambda c, a, b: torch.baddbmm(c, a, b, alpha=2, beta=0.5), (5, 9), (3, 5, 40), (3, 40, 9)),
    "matmul, broadcast": (torch.matmul, (2, 1, 5, 64), (3, 64, 32)),
    "matmul, folded": (torch.matmul, (2, 5, 40), (40, 9)),
    "matmul, on the left": (torch.matmul, (5, 40), (2, 40, 9)),
    "einsum": (lambda a, b: torch.einsum("bik,bjk->bij", a, b), (3, 5, 40), (3, 9, 40)),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("which", [(-1,), (-2,), (-1, -2), (0, -1)])
def test_every_form_of_product(backend, call, which):
    function, *shapes = CALLS[call]
    operands = [torch.randn(shape) for shape in shapes]
    if call.startswith("linear") and len(shapes) == 3:
        which = [*which, 1]
    for index in {index % len(shapes) for index in which}:
        operands[index] = bt.quantize(operands[index], "q4_0")
    result = function(*operands)
    assert type(result) is torch.Tensor
    torch.testing.assert_close(result, function(*map(dense, operands)), atol=3e-5, rtol=1e-5)


@pytest.mark.parametrize("function", [F.linear, lambda x, q, **out: torch.matmul(x, q.t(), **out)])
@pytest.mark.parametrize("shape", [(40,), (5, 40), (2, 5, 40)])
def test_out_forms_run_on_the_kernels_too(function, shape, monkeypatch):
    q, x, out = bt.quantize(torch.randn(9, 40), "mxfp4"), torch.randn(shape), torch.empty(*shape[:-1], 9)
    expected = F.linear(x, q.dequantize())
    monkeypatch.delattr(bt._kernels, "dequantize")
    assert function(x, q, out=out) is out
    torch.testing.assert_close(out, expected)


def test_beta_zero_ignores_the_bias(backend):
    q, x = bt.quantize(torch.randn(40, 9), "mxfp4"), torch.randn(5, 40)
    assert torch.equal(torch.addmm(torch.full((9,), math.nan), x, q, beta=0), x @ q)


def test_float64(backend):
    q, x = bt.quantize(torch.randn(9, 40), "nvfp4").double(), torch.randn(5, 40, dtype=torch.float64)
    torch.testing.assert_close(F.linear(x, q), F.linear(x, q.dequantize()))


def test_grouped_mm_reads_only_the_routed_experts(backend, monkeypatch):
    experts, x = bt.quantize(torch.randn(4, 24, 64), "mxfp4"), torch.randn(7, 64)
    ends = torch.tensor([2, 2, 7, 7], dtype=torch.int32)
    expected, read = torch._grouped_mm(x, experts.dequantize().mT, ends), []
    matmul = bt._kernels.matmul
    monkeypatch.setattr(
        bt._kernels, "matmul", lambda x, w, *rest: (read.append(w.codes.data_ptr()), matmul(x, w, *rest))
    )
    monkeypatch.delattr(bt._kernels, "dequantize")
    torch.testing.assert_close(torch._grouped_mm(x, experts.mT, ends), expected)
    assert read == [experts.codes[0].data_ptr(), experts.codes[2].data_ptr()]
    with pytest.raises(ValueError, match="must rise"):
        torch._grouped_mm(x, experts.mT, ends.flip(0))


def test_bad_operands():
    q = bt.quantize(torch.randn(9, 40), "mxfp4")
    with pytest.raises(RuntimeError, match=r"mm: shapes \(2, 41\) and \(40, 9\)"):
        F.linear(torch.randn(2, 41), q)
    with pytest.raises(RuntimeError, match="same dtype"):
        F.linear(torch.randn(2, 40).bfloat16(), q)
    with pytest.raises(RuntimeError, match="must broadcast"):
        F.linear(torch.randn(2, 40), q, torch.randn(8))
    for index in (9, -1):
        with pytest.raises(IndexError, match=f"embedding: index {index} is out of range"):
            F.embedding(torch.tensor([index]), q)


@pytest.mark.parametrize("record", ALL_FORMATS, ids=lambda record: record.name)
def test_q8_0_activations_give_the_product_of_the_dequantized_operands(backend, record):
    whole = bt.quantize(varied(70, 700), record)
    for batch in (1, 2, 9):
        x = bt.quantize(varied(batch, 700), "q8_0")
        x.codes[0, :64] = 0x80 if batch == 2 else x.codes[0, :64]
        for a, w in ((x, whole), (x[:, :640], whole[:, 48:688]), (x[:, 6:], whole[1:, 6:]), (x[:, :-5], whole[:, 5:])):
            exact = a.dequantize().double() @ w.dequantize().double().T
            assert relative_error(F.linear(a, w), exact) <= 2e-6
            assert relative_error(a @ w.T, exact) <= 2e-6
            assert relative_error(F.linear(a.bfloat16(), w.bfloat16()), exact) <= 1.1 * relative_error(
                exact.bfloat16(), exact
            )


@pytest.mark.parametrize("name", ["q4_0", "int4", "q4_k", "q6_k", "q2_k"])
def test_int8_activations_in_blocks_of_any_length(instruction_set, name):
    """Cells that share the activations' scale are added up before it is applied."""
    w = bt.quantize(varied(40, 1400), name)
    for block in (16, 64, 96, 256, 1024, -1):
        x = bt.quantize(varied(5, 1400), "q8_0", block_size=block)
        for start in (0, 16, 36, 256):
            exact = x[:, start:].dequantize().double() @ w[:, start:].dequantize().double().T
            assert relative_error(F.linear(x[:, start:], w[:, start:]), exact) <= 2e-6


@pytest.mark.parametrize("batch", [1, 9])
def test_nan_and_inf_with_q8_0_activations(backend, batch):
    weight, x = torch.randn(40, 352), torch.randn(2, batch, 352)
    x[1, 0, 50] = math.nan
    q = bt.quantize(weight, "q4_0")
    q.scale[3, 1], q.scale[20, 0] = math.inf, math.nan
    for rounded in bt.quantize(x, "q8_0"):
        expected = (rounded.dequantize()[:, None] * q.dequantize()).sum(-1)
        torch.testing.assert_close(F.linear(rounded, q), expected, equal_nan=True, atol=1e-4, rtol=1e-5)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("name", ["q4_0", "int4", "mxfp8", "bfp8"])
def test_every_batch_size_around_a_change_of_kernel(instruction_set, name):
    q = bt.quantize(varied(100, 9000, dtype=torch.bfloat16), name)
    for batch in (2, 3, 4, 5, 8, 9, 16, 17, 33, 40, 41):
        assert_accurate(torch.randn(batch, 9000).bfloat16(), q)
    for weight in (q[:, :200], q[:5, :200], q[:, :600].t()):
        assert_accurate(torch.randn(1030, weight.shape[1]).bfloat16(), weight)


def test_torch_multiplies_panels_where_it_has_matrix_units(monkeypatch):
    monkeypatch.setattr(cpu, "TILE_ROWS", 4)
    monkeypatch.setattr(cpu, "_PANEL", 64 * 300)
    q, c = bt.quantize(varied(150, 300, dtype=torch.bfloat16), "nvfp4"), torch.randn(5, 150).bfloat16()
    for weight in (q, q.t(), q[3:, 7:]):
        assert_accurate(torch.randn(2, 5, weight.shape[1]).bfloat16(), weight)
    x = torch.randn(5, 300).bfloat16()
    torch.testing.assert_close(
        torch.addmm(c, x, q.t(), alpha=2, beta=3), torch.addmm(c, x, q.dequantize().t(), alpha=2, beta=3)
    )


@pytest.mark.usefixtures("two_threads")
def test_calls_from_several_threads_at_once():
    q = bt.quantize(varied(300, 1000, dtype=torch.bfloat16), "q4_0")

    def work(batch):
        x = torch.arange(batch * 1000.0).sin().view(batch, 1000).bfloat16()
        return torch.cat(
            [
                F.linear(x, q),
                F.linear(bt.quantize(x, "q8_0"), q[:]),
                x[:, :300] @ q[:, :300],
                q[:batch, :300].dequantize(),
            ]
        )

    batches = [1, 3, 50, 8] * 10
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(work, batches), map(work, batches)))


@pytest.mark.skipif("LARGE_TESTS" not in os.environ, reason="needs 6 GB of memory; set LARGE_TESTS=1")
def test_more_than_2_to_the_31_elements():
    values = torch.zeros(66_000, 32_768, dtype=torch.bfloat16)
    values[-2:] = torch.randn(2, 32_768)
    q, tail = bt.quantize(values, "nvfp4"), bt.quantize(values[-2:], "nvfp4")
    assert torch.equal(q.dequantize(out=values)[-2:], tail.dequantize())
    assert torch.equal(F.embedding(torch.tensor([65_999]), q), tail[1:].dequantize())
    for batch in (1, 4, 41):
        x = torch.randn(batch, 32_768).bfloat16()
        for a in (x, bt.quantize(x, "q8_0")):
            torch.testing.assert_close(F.linear(a, q)[:, -2:], F.linear(a, tail), rtol=0.02, atol=2)
    torch.testing.assert_close(values.new_ones(1, 66_000) @ q, values.new_ones(1, 2) @ tail)


@pytest.mark.covering
@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q8_0", "q6_k", "int4"])
@pytest.mark.parametrize("rounds", [False, True])
def test_one_row_by_weights_that_end_anywhere_in_a_step(name, rounds, instruction_set):
    whole = bt.quantize(torch.randn(37, 1024).bfloat16(), name)
    for columns in (288, 400, 528, 576, 640, 700, 896, 900):
        weight, x = whole[:, :columns], torch.randn(1, columns).bfloat16()
        x = bt.quantize(x, "q8_0") if rounds else x
        values = x.dequantize(torch.float32) if rounds else x
        exact = values.double() @ weight.dequantize(torch.float32).double().T
        assert relative_error(F.linear(x, weight), exact) < 2**-8
