"""Fused matmuls. Weights are decoded in registers, and sums are float32."""

import triton
import triton.language as tl

from .decode import decode_tile, dot, load_float, rounded, store_float
from .runs import RUN, decode_runs, dense_value, element, load_cell, load_words, table_of, value


@triton.jit
def _load_matrix(matrix, rows, columns, mask, TYPE: tl.constexpr):
    pointer, row_stride, stride = matrix
    return load_float(pointer + rows[:, None] * row_stride + columns.to(tl.int64)[None, :] * stride, mask, TYPE)


@triton.jit(do_not_specialize=["m"])
def matmul(
    operand,
    lead,
    x,
    out,
    bias,
    m,
    n,
    k,
    alpha,
    beta,
    KIND: tl.constexpr,
    TYPES: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
):
    """A tile of M x N results. With M = 1 it uses no tensor cores, which is faster for a few rows.

    If IS_TRANSPOSED, the operand's rows run along the depth. `lead` columns come before its first, so that tiles start
    where blocks do.
    """
    # Triton 3.6 can pass on a string field only as a named constant.
    X_TYPE: tl.constexpr = TYPES.x
    DOT_TYPE: tl.constexpr = X_TYPE if TYPES.out == X_TYPE else "float32"
    down, tile = tl.cdiv(m, M), tl.program_id(0).to(tl.int64)
    n_lead, k_lead = (lead, 0) if IS_TRANSPOSED else (0, lead)
    batch, first_output = tile % down * M + tl.arange(0, M), tile // down * N - n_lead
    outputs = first_output + tl.arange(0, N)
    has_batch, has_output = batch < m, (outputs >= 0) & (outputs < n)
    sums = tl.zeros((K if M == 1 else M, N), tl.float32)
    for step in range(tl.cdiv(k_lead + k, K)):
        first = step * K - k_lead
        depth = first + tl.arange(0, K)
        has_depth = (depth >= 0) & (depth < k)
        activations = _load_matrix(x, batch, depth, has_batch[:, None] & has_depth[None, :], X_TYPE)
        if IS_TRANSPOSED:
            weights = decode_tile(operand, depth.to(tl.int64), has_depth, first_output, K, N, KIND)
        else:
            weights = tl.trans(decode_tile(operand, outputs, has_output, first, N, K, KIND))
        if M == 1:
            sums = tl.fma(tl.broadcast_to(tl.trans(activations), (K, N)), weights, sums)
        else:
            sums = dot(rounded(activations, DOT_TYPE), rounded(weights, DOT_TYPE), sums)
    results = tl.sum(sums, 0)[None, :] if M == 1 else sums
    finish(results, batch, outputs, has_batch[:, None] & has_output[None, :], out, bias, alpha, beta, TYPES)


@triton.jit
def finish(sums, batch, outputs, mask, out, bias, alpha, beta, TYPES: tl.constexpr):
    OUT_TYPE: tl.constexpr = TYPES.out
    BIAS_TYPE: tl.constexpr = TYPES.bias
    results = sums * alpha
    if bias is not None:
        results += _load_matrix(bias, batch, outputs, mask, BIAS_TYPE) * beta
    store_float(out[0] + batch[:, None] * out[1] + outputs[None, :] * out[2], results, mask, OUT_TYPE)


@triton.jit(do_not_specialize=["m"])
def gemv(
    operand,
    x,
    out,
    bias,
    m,
    n,
    k,
    alpha,
    beta,
    KIND: tl.constexpr,
    TYPES: tl.constexpr,
    N: tl.constexpr,
    RUNS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """N results for one row of activations, without tensor cores. A scale multiplies the sum of its cell."""
    X_TYPE: tl.constexpr = TYPES.x
    CELL: tl.constexpr = KIND.cell
    pointer, stride, _, columns = operand[0]
    tile = tl.program_id(0)
    batch, outputs = (tile % m + tl.arange(0, 1)).to(tl.int64), (tile // m).to(tl.int64) * N + tl.arange(0, N)
    # Triton lays threads along the first dim, so the runs come first, and a thread reuses its inputs for N rows.
    rows, count = tl.minimum(outputs, n - 1)[None, :], k // RUN
    table, nothing = table_of(operand, KIND), (columns >> 31).to(tl.uint32)
    sums = tl.zeros((RUNS, N), tl.float32)
    for step in tl.range(0, count, RUNS, num_stages=STAGES):
        wanted = step + tl.arange(0, RUNS)[:, None]
        runs = tl.minimum(wanted, count - 1)
        words = load_words(pointer + rows * stride, runs, KIND.bits)
        inputs = load_words(x[0] + batch[None, :] * x[1], runs, RUN if X_TYPE == "float32" else RUN // 2)
        more = sums
        for first in tl.static_range(0, RUN, CELL):
            cell = load_cell(operand, rows, runs * RUN + first, KIND)
            products, total = tl.zeros((RUNS, N), tl.float32), tl.zeros((RUNS, 1), tl.float32)
            for place in tl.static_range(first, first + CELL):
                each = dense_value(inputs, place, X_TYPE)
                if KIND.element == "magnitude":
                    more = tl.fma(value(words, cell, table, nothing, place, KIND), each, more)
                else:
                    products = tl.fma(element(words, cell, table, nothing, place, KIND), each, products)
                total += each
            if KIND.element != "magnitude":
                more = tl.fma(products * KIND.unit, cell[0], more)
            if KIND.extra == "offset":
                more = tl.fma(cell[2], total, more)
        sums = tl.where(wanted < count, more, sums)
    finish(tl.sum(sums, 0)[None, :], batch, outputs, (outputs < n)[None, :], out, bias, alpha, beta, TYPES)


@triton.jit(do_not_specialize=["m"])
def gemm(
    operand,
    x,
    out,
    bias,
    m,
    n,
    k,
    alpha,
    beta,
    KIND: tl.constexpr,
    TYPES: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    RUNS: tl.constexpr,
    STAGES: tl.constexpr,
    IS_EVEN: tl.constexpr,
):
    """M x N results on tensor cores, with weights rounded as those of the dense product are."""
    X_TYPE: tl.constexpr = TYPES.x
    down, tile = tl.cdiv(m, M), tl.program_id(0)
    batch = (tile % down).to(tl.int64) * M + tl.arange(0, M)
    outputs = (tile // down).to(tl.int64) * N + tl.arange(0, N)
    places, count = tl.arange(0, N * RUNS), k // RUN
    rows = tl.minimum((tile // down).to(tl.int64) * N + places // RUNS, n - 1)
    starts = x[0] + batch * x[1]
    sums = tl.zeros((N, M), tl.float32)
    for step in tl.range(0, count, RUNS, num_stages=STAGES):
        weights = decode_runs(operand, rows, tl.minimum(step + places % RUNS, count - 1), KIND, X_TYPE)
        weights, depth = tl.reshape(weights, (N, RUNS * RUN)), tl.arange(0, RUNS * RUN) + step * RUN
        if not IS_EVEN:
            weights = tl.where((depth < k)[None, :], weights, tl.zeros_like(weights))
        inputs = tl.load(starts[None, :] + depth[:, None], (batch < m)[None, :] & (depth < k)[:, None], 0.0)
        sums = dot(weights, inputs, sums)  # Only the left operand can stay in registers.
    mask = (batch < m)[:, None] & (outputs < n)[None, :]
    finish(tl.trans(sums), batch, outputs, mask, out, bias, alpha, beta, TYPES)
