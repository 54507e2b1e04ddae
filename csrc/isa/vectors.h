// The vector types of the set that BT_ISA names, and the functions on them that need only the compiler's own operators.
#pragma once

#include <type_traits>
#include <utility>

#include "traits.h"

#ifndef BT_ISA
#define BT_ISA portable
#endif

namespace bt::BT_ISA {
namespace {

constexpr int kLanes = kIsa.lanes;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = std::int16_t __attribute__((vector_size(4 * kLanes)));
using Halves = std::uint16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = std::uint8_t __attribute__((vector_size(4 * kLanes)));
using Chars = std::int8_t __attribute__((vector_size(4 * kLanes)));
using Longs = std::uint64_t __attribute__((vector_size(4 * kLanes)));

// BT_INLINE forces inlining. The other macros go before a loop, and say how far to unroll it.
#define BT_INLINE inline __attribute__((always_inline))
#define BT_UNROLL _Pragma("GCC unroll 16")
#define BT_UNROLL_2 _Pragma("GCC unroll 2")
#define BT_UNROLL_4 _Pragma("GCC unroll 4")
#define BT_ROLLED _Pragma("GCC unroll 1")

template <class T>
BT_INLINE T load(const void* from) {
    T value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
BT_INLINE void store(void* to, T value) {
    __builtin_memcpy(to, &value, sizeof value);
}

template <class T>
BT_INLINE T min(T a, T b) {
    return a < b ? a : b;
}

template <class T>
BT_INLINE T max(T a, T b) {
    return a > b ? a : b;
}

BT_INLINE Floats splat(float value) { return value - Floats{}; }  // subtracting keeps the sign of zero
BT_INLINE Ints splat(int value) { return value + Ints{}; }
BT_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
BT_INLINE Ints truncate(Floats values) { return __builtin_convertvector(values, Ints); }
BT_INLINE Floats abs(Floats values) { return Floats(Ints(values) & 0x7FFFFFFF); }

// The constants of an Unpacker that has a byte shuffle. The shuffle copies the two bytes that hold each code into its
// 16-bit lane, and a multiplication by a power of two then shifts the code to the top.
struct ShuffledCodes {
    Halves bytes, factors;

    void init(int bits, int first_bit) {
        for (int i = 0; i < 2 * kLanes; ++i) {
            const int position = first_bit + i * bits;
            bytes[i] = std::uint16_t(position / 8 * 0x101 + 0x100);
            factors[i] = std::uint16_t(1 << max(16 - bits - position % 8, 0));
        }
    }
};

}  // namespace
}  // namespace bt::BT_ISA
