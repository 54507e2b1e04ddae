// The arguments of the optimizer's kernel. As in kernels.h, there is plain data only.
// The Python module _kernels/reference/adamw.py defines the results.
#pragma once

#include "kernels.h"

namespace bt {

constexpr int kMaxMomentBlock = 128;

// A parameter, its gradient and its two moments, each as a contiguous matrix.
struct AdamTensor {
    Number type;  // of the parameter and the gradient
    Byte* parameter;
    const Byte* gradient;
    Index rows;
    Axis axis;        // along a row. Its block is even, and at most kMaxMomentBlock.
    Byte* codes[2];   // A row of 4-bit codes starts `axis.phase % 2` codes into its first byte.
    float* scale[2];  // [rows, axis.blocks]
    std::uint64_t seed;
    const Index* row_index;  // of each row's first element in the whole tensor, or null if this is the whole tensor
    float* peaks;            // [2, rows, axis.blocks], or null: the largest moments in other ranks' parts of each block
};

struct AdamStep {
    // In the order of `Factors` in the Python module.
    float beta1, gain1, beta2, gain2, decay, rate, epsilon;
    int bits;
    bool measures;  // whether to change nothing but the peaks, and only those of the first and last block of each row
    const AdamTensor* tensors;
    Index count;
};

}  // namespace bt
