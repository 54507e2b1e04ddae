// The arguments of the kernels that run between a model's matmuls. As in kernels.h, there is plain data only.
#pragma once

#include "kernels.h"

namespace bt {

// Dense floats, with one row for each token.
struct Matrix {
    Byte* data;  // null for one that is absent
    Number type;
    Index rows, columns;
    Index row_stride, stride;  // in bytes
};

// Computes each row of `out` from the same row of `x` and of `y`, in float32. `out` may be `x` itself.
struct RowOp {
    enum Kind {
        // out = x + factor * y, or x alone if y is absent.
        add,
        // RMS norm of each run of y.columns values. Row 0 of y is the float32 weight.
        norm,
        // RoPE on the first `heads` runs of `head_size` values, and a copy of the rest. y holds float32 cosines, and
        // then as many sines. A head's value i is paired with its value i + y.columns / 2.
        rotate,
        // out = x * sigmoid(factor * x + cubic * x^3) * (y + shift), with x at most `limit` and y within it on both
        // sides. SiLU, the tanh form of GELU and gpt-oss's gate are all of this form.
        gate,
    } kind;
    Matrix x, y, out;
    float factor = 1, epsilon = 0, cubic = 0, shift = 0, limit = 0;
    Index heads = 0, head_size = 0;
};

}  // namespace bt
