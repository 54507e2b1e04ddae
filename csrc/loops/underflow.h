// Some fast kernels underflow where a plain float32 matmul would not. They use this file to notice that, and then leave
// the work to a slower kernel.
//
// Note [Underflow in bfloat16 matmuls]
// The processor's bfloat16 instructions read subnormal inputs as zero, and flush subnormal sums to zero. Subnormal
// activations are found while they are packed. Looking at every weight would cost time, so the other losses are bounded
// instead: a term loses at most the smallest normal number, times its activation if that is above 1. Results that lie
// far above the sum of those losses are accurate.
#pragma once

#include "numbers.h"

namespace bt::BT_ISA {
namespace {

constexpr float kSmallestNormal = 0x1p-126f;

// Tracks the smallest and the largest magnitude of some activations. It compares their bits, which also works if the
// thread flushes subnormals.
class Magnitudes {
  public:
    // Reads whole vectors.
    BT_INLINE void include(const float* values, Index count) {
        for (Index i = 0; i < count; i += kLanes) {
            const Words bits = Words(abs(load<Floats>(values + i)));
            least_ = min(least_, bits - 1);
            most_ = max(most_, bits);  // zero wraps around, and so is never the least
        }
    }

    // Whether any nonzero magnitude is below `limit`.
    bool has_any_below(float limit) const { return sum_lanes(to_floats(Ints(least_ < Words(splat(limit)) - 1))) != 0; }

    // The magnitude above which a bfloat16 dot product with `k` such activations has lost nothing that matters to
    // underflow.
    float underflow_limit(Index k) const {
        float most = 0;
        for (int lane = 0; lane < kLanes; ++lane) most = max(most, Floats(most_)[lane]);
        return most == 0 ? 0 : max(most, 1.0f) * (0x1p16f * kSmallestNormal) * float(k);
    }

  private:
    Words least_ = ~Words{};
    Words most_{};
};

// Whether all `count` sums are smaller in magnitude than `limit`. With ordinary values it returns at the first one.
BT_INLINE bool are_all_below(const float* sums, Index count, float limit) {
    for (Index i = 0; i < count; ++i) {
        if (!(-limit < sums[i] && sums[i] < limit)) return false;
    }
    return true;
}

}  // namespace
}  // namespace bt::BT_ISA
