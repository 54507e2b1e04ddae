// The slow path of matmul, which decodes a weight row to float32 and takes plain dot products with it.
//
// Note [Decoding fallback]
// The fast kernels apply scales late and multiply padding by zero, so they do not treat NaN and Inf as a dense matmul
// does. Instead of testing each input, they test their results, and recompute every weight row that has a result which
// is not finite. A kernel also uses this to hand over a row on purpose, by setting the row's sum to NaN: when it cannot
// read the row's padding at an end of the buffer, or when the result may have underflowed. Path::recomputed_rows counts
// all these rows.
#pragma once

#include "decode.h"
#include "epilogue.h"

namespace bt::BT_ISA {
namespace {

// A weight can overflow to Inf when it is decoded, which a kernel that scales whole sums would not notice. Those
// kernels multiply each scale by this factor, and divide it out elsewhere. A scale that is large enough to overflow a
// weight then becomes Inf, and its row is recomputed.
constexpr float kOverflowProbe = 0x1p16f;

// Computes the dot products of one weight row with the first `rows` activation rows, and stores them `stride` apart. It
// suits every grid. `activations(m, first, count)` returns a pointer to `count` elements of activation row m.
template <class Activations>
__attribute__((noinline)) void decoding_dot(const Decoder& decode, const Row& row, Index k, Index rows,
                                            Activations activations, float* sums, Index stride) {
    BT_ASSERT(rows <= kMaxBatch);
    double totals[kMaxBatch];
    for (Index m = 0; m < rows; ++m) totals[m] = 0;
    Buffer<float> w;
    for (Index first = 0; first < k; first += kChunk) {
        const Index count = min<Index>(kChunk, k - first);
        decode(row, first, count, w);
        for (Index m = 0; m < rows; ++m) {
            const float* const x = activations(m, first, count);
            Floats parts[4] = {};
            Index i = 0;
            for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
                for (int v = 0; v < 4; ++v)
                    parts[v] = fma(load<Floats>(w + i + v * kLanes), load<Floats>(x + i + v * kLanes), parts[v]);
            }
            totals[m] += sum_lanes((parts[0] + parts[1]) + (parts[2] + parts[3]));
            for (; i < count; ++i) totals[m] += w[i] * x[i];
        }
    }
    for (Index m = 0; m < rows; ++m) sums[m * stride] = float(totals[m]);
}

// Recomputes those of the `count` outputs from n that are not finite for some activation row. `sums` has a row for each
// activation row. They are `stride` apart, and are read in whole vectors.
__attribute__((noinline)) inline void recompute_non_finite(const Product& p, Index n, Index count, float* sums,
                                                           Index stride) {
    BT_ASSERT(round_up(count, kLanes) <= stride);
    for (Index first = 0; first < count; first += kLanes) {
        Floats probe{};
        for (Index m = 0; m < p.m; ++m) probe += load<Floats>(sums + m * stride + first) * 0;
        if (sum_lanes(probe) == 0) continue;
        Buffer<float> x;
        const Decoder decode(*p.weight);
        const auto activations = [&](Index m, Index k, Index length) -> const float* {
            load_activations(p, m, k, length, x);
            return x;
        };
        for (Index i = first; i < min(first + kLanes, count); ++i) {
            if (probe[i - first] == 0) continue;
            count_path(Path::recomputed_rows);
            decoding_dot(decode, Row::of_matrix(*p.weight, n + i), p.k, p.m, activations, sums + i, stride);
        }
    }
}

}  // namespace
}  // namespace bt::BT_ISA
