"""Fused matmuls. Weights are decoded in registers, and sums are float32."""

import triton
import triton.language as tl

from .decode import bfloat16_bits, decode_tile, load_float, store_float

# The interpreter has no arithmetic in bfloat16, so there its values are multiplied as float32.
IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _load_matrix(matrix, rows, columns, mask, TYPE: tl.constexpr):
    pointer, row_stride, stride = matrix
    return load_float(pointer + rows[:, None] * row_stride + columns.to(tl.int64)[None, :] * stride, mask, TYPE)


@triton.jit
def _dot(x, w, TYPE: tl.constexpr):
    """On tensor cores for 16-bit activations, with weights rounded as those of the dense product are."""
    if TYPE == "float16":
        return tl.dot(x.to(tl.float16), w.to(tl.float16))
    elif TYPE == "bfloat16" and not IS_INTERPRETED:
        return tl.dot(x.to(tl.bfloat16), w.to(tl.bfloat16))
    elif TYPE == "bfloat16":
        return tl.dot(x, bfloat16_bits(w).to(tl.float32, bitcast=True), input_precision="ieee")
    else:
        return tl.dot(x, w, input_precision="ieee")


@triton.jit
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
    OUT_TYPE: tl.constexpr = TYPES.out
    BIAS_TYPE: tl.constexpr = TYPES.bias
    DOT_TYPE: tl.constexpr = X_TYPE if X_TYPE == OUT_TYPE else "float32"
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
            sums += _dot(activations, weights, DOT_TYPE)
    results = (tl.sum(sums, 0)[None, :] if M == 1 else sums) * alpha
    mask = has_batch[:, None] & has_output[None, :]
    if bias is not None:
        results += _load_matrix(bias, batch, outputs, mask, BIAS_TYPE) * beta
    store_float(out[0] + batch[:, None] * out[1] + outputs[None, :] * out[2], results, mask, OUT_TYPE)
