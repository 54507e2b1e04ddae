// Some fast loops underflow where a plain float32 product would not. They use this file to notice that, and then leave
// the work to a slower loop.
//
// Note [Underflow in bfloat16 products]
// The processor's bfloat16 instructions take subnormal inputs as zero, and flush subnormal sums to zero. Subnormal
// activations are found while they are packed. Looking at every weight would cost time, so the other losses are bounded
// instead: a term loses at most the smallest normal number, times its activation if that is above 1. Results that lie
// far above the sum of those losses are accurate.
#pragma once

#include "numbers.h"

namespace bt::BT_ISA {
namespace {

constexpr float kSmallestNormal = 0x1p-126f;

// The extremes of some activations. They are compared as bits, which also works if the thread flushes subnormals.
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

    // Zeros do not count.
    bool has_any_below(float limit) const { return sum_lanes(to_floats(Ints(least_ < Words(splat(limit)) - 1))) != 0; }

    // The size from which a bfloat16 product of a row of `k` such activations has lost nothing that matters.
    float least_sure_result(Index k) const {
        float most = 0;
        for (int lane = 0; lane < kLanes; ++lane) most = max(most, Floats(most_)[lane]);
        return most == 0 ? 0 : max(most, 1.0f) * (0x1p16f * kSmallestNormal) * float(k);
    }

  private:
    Words least_ = ~Words{};
    Words most_{};
};

// Whether all `count` sums are smaller than `limit`. With ordinary values, the first one says that they are not.
BT_INLINE bool are_all_below(const float* sums, Index count, float limit) {
    for (Index i = 0; i < count; ++i) {
        if (!(-limit < sums[i] && sums[i] < limit)) return false;
    }
    return true;
}

}  // namespace
}  // namespace bt::BT_ISA
