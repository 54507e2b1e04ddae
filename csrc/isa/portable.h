// Four lanes in the compiler's generic vectors, for any little-endian processor. Every instruction set defines the
// functions of this file, with the meanings given here.
#pragma once

#define BT_ISA portable
#include "vectors.h"

namespace bt::BT_ISA {
namespace {

// a * b + c. The other sets round only once.
BT_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
BT_INLINE float sum_lanes(Floats v) { return (v[0] + v[1]) + (v[2] + v[3]); }

// Correctly rounded.
BT_INLINE Floats square_root(Floats v) {
    return Floats{__builtin_sqrtf(v[0]), __builtin_sqrtf(v[1]), __builtin_sqrtf(v[2]), __builtin_sqrtf(v[3])};
}

// Loads kLanes integers of type T, which is a byte of either signedness or an unsigned 16-bit integer.
template <class T>
BT_INLINE Ints widen(const Byte* from) {
    auto at = [from](int i) { return int(load<T>(from + i * sizeof(T))); };
    return Ints{at(0), at(1), at(2), at(3)};
}

// Stores kLanes integers as T, which is unsigned. The values must fit it.
template <class T>
BT_INLINE void narrow(Byte* to, Ints values) {
    for (int i = 0; i < kLanes; ++i) store(to + i * sizeof(T), T(values[i]));
}

// Packs four vectors into one, in order, clamping each value to a signed byte.
BT_INLINE Chars saturate_to_chars(const Ints* v) {
    Chars chars;
    for (int i = 0; i < 4; ++i)
        narrow<Byte>(reinterpret_cast<Byte*>(&chars) + 4 * i, min(max(v[i], splat(-128)), splat(127)));
    return chars;
}

// Only this set has this helper, which converts the bits of a float16 in each lane.
BT_INLINE Floats from_half_bits(Ints half) {
    const Ints magnitude = half & 0x7FFF;
    const Ints normal = (magnitude << 13) + (magnitude >= 0x7C00 ? splat(224 << 23) : splat(112 << 23));
    const Ints subnormal = Ints(to_floats(magnitude) * 0x1p-24f);
    return Floats((magnitude < 0x400 ? subnormal : normal) | Ints(Words(half & 0x8000) << 16));
}

// Loads kLanes float16 values.
BT_INLINE Floats load_halves(const Byte* from) { return from_half_bits(widen<std::uint16_t>(from)); }

// Stores kLanes float16 values, rounded to nearest even.
BT_INLINE void store_halves(Byte* to, Floats values) {
    const Floats magnitude = min(abs(values), splat(65536.0f));
    const Ints bits = Ints(magnitude);
    const Ints normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
    const Ints subnormal = Ints(magnitude + 0.5f) - Ints(splat(0.5f));
    const Ints half = values != values ? splat(0x7E00) : magnitude < 0x1p-14f ? subnormal : normal;
    narrow<std::uint16_t>(to, half | (Ints(values) >> 16 & 0x8000));
}

// Converts 2 * kLanes float16 values to two vectors, in order.
BT_INLINE void halves_to_floats(Halves h, Floats* out) {
    out[0] = from_half_bits(Ints{h[0], h[1], h[2], h[3]});
    out[1] = from_half_bits(Ints{h[4], h[5], h[6], h[7]});
}

// The signed low byte of each lane, times a small power of two.
template <int Factor>
BT_INLINE Halves low_bytes_times(Halves pairs) {
    return Halves(Shorts(pairs << 8) >> (8 - __builtin_ctz(Factor)));
}

// Lane i is values[places[i] % kLanes].
BT_INLINE Ints permute(Ints values, Ints places) {
    places &= 3;
    return Ints{values[places[0]], values[places[1]], values[places[2]], values[places[3]]};
}

// Lane i is table[places[i]].
BT_INLINE Floats gather(const float* table, Ints places) {
    return Floats{table[places[0]], table[places[1]], table[places[2]], table[places[3]]};
}

// Reads 2 * kLanes codes that start `shift` bits into a byte. Each code ends up in the top bits of a 16-bit lane, and
// the bits below it are junk.
struct Unpacker {
    static constexpr int kLoadBytes = 8;  // bytes read per call, however few the codes need
    int bits, shift;

    void init(int code_bits, int first_bit) {
        bits = code_bits;
        shift = first_bit;
    }

    BT_INLINE Halves operator()(const Byte* from) const {
        const std::uint64_t stream = load<std::uint64_t>(from) >> shift;
        auto at = [&](int i) { return std::uint16_t(stream >> i * bits); };
        return Halves{at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)} << (16 - bits);
    }
};

}  // namespace
}  // namespace bt::BT_ISA
