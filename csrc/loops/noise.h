// The noise of stochastic rounding: 16 random bits for each element, which depend only on a seed and on the element's
// index in the whole tensor. The Python module _kernels/noise.py is the definition, and explains the hash.
#pragma once

#include "numbers.h"

namespace bt::BT_ISA {
namespace {

constexpr int kNoiseBits = 16;

// The hash for one segment of 2^32 elements.
class NoiseHash {
  public:
    static constexpr std::uint32_t kStep = 0x9E3779B9;

    BT_INLINE NoiseHash(std::uint64_t seed, Index segment) {
        std::uint64_t key = seed + std::uint64_t(segment + 1) * 0x9E3779B97F4A7C15;
        key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9;
        key = (key ^ key >> 27) * 0x94D049BB133111EB;
        key ^= key >> 31;
        start_ = std::uint32_t(key);
        key_ = std::uint32_t(key >> 32);
    }

    // The counters of the elements first, first + 2 * stride, and so on. Adding `advance(stride)` gives the next ones.
    BT_INLINE Words counters(Index first, Index stride) const {
        Words lane;
        for (int i = 0; i < kLanes; ++i) lane[i] = i;
        return lane * (std::uint32_t(stride) * kStep) + ((std::uint32_t(first) >> 1) * kStep + start_);
    }
    static BT_INLINE std::uint32_t advance(Index stride) { return std::uint32_t(stride) * kStep * kLanes; }

    // Each lane has the noise of an even element in its low half, and that of the next element in its high half.
    BT_INLINE Words operator()(Words x) const {
        x = (x ^ x >> 16) * 0x21F0AAAD + key_;
        x = (x ^ x >> 15) * 0x735A2D97;
        return x ^ x >> 15;
    }

  private:
    std::uint32_t start_, key_;
};

// out[j] = the noise of element first + j * stride, for each j below `count`. Writes up to kPairSlack more.
inline void fill_noise(std::uint64_t seed, Index first, Index stride, Index count, Bounded<std::uint16_t> out) {
    BT_ASSERT_ROOM(out, count + kPairSlack);
    while (count > 0) {
        const Index left = (Index(1) << 32) - std::uint32_t(first);  // in this segment
        const Index run = (count - 1) * stride < left ? count : divide_up(left, stride);
        const NoiseHash hash(seed, first >> 32);
        const std::uint32_t advance = hash.advance(stride);
        Words even = hash.counters(first, stride);
        if (stride == 1 && first % 2 == 0) {
            BT_UNROLL_2
            for (Index j = 0; j < run; j += 2 * kLanes, even += advance) store(out + j, hash(even));
        } else {
            // Neighbours in `out` come from different hashes. Every other one takes the same half of its hash.
            Words odd = hash.counters(first + stride, stride);
            const int down = first % 2 * kNoiseBits;
            const int up = (first + stride + 1) % 2 * kNoiseBits;
            for (Index j = 0; j < run; j += 2 * kLanes, even += advance, odd += advance)
                store(out + j, (hash(even) >> down & 0xFFFF) | (hash(odd) << up & 0xFFFF0000));
        }
        first += run * stride;
        count -= run;
        out += run;
    }
}

// Loads the noise of kLanes elements, as integers below 2^16.
BT_INLINE Ints load_noise(const std::uint16_t* from) {
    return widen<std::uint16_t>(reinterpret_cast<const Byte*>(from));
}

// The same as floats in [0, 1).
BT_INLINE Floats load_uniform(const std::uint16_t* from) { return to_floats(load_noise(from)) * 0x1p-16f; }

}  // namespace
}  // namespace bt::BT_ISA
