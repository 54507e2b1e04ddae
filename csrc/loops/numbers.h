// Loading dense values and scales of any type as float32, and storing them again.
#pragma once

#include "buffers.h"
#include "shuffles.h"

namespace bt::BT_ISA {
namespace {

constexpr float kNan = __builtin_nanf("");

BT_INLINE Index divide_up(Index a, Index b) { return (a + b - 1) / b; }
BT_INLINE Index round_up(Index a, Index b) { return divide_up(a, b) * b; }
BT_INLINE bool is_finite(float value) { return value - value == 0; }

// Prefetches the memory `bytes` past `at`. The address need not be valid. A locality of 3 is for the L1 cache, and 2
// for the L2 cache.
template <int Locality = 3>
BT_INLINE void prefetch_ahead(const Byte* at, Index bytes = 3072) {
    __builtin_prefetch(reinterpret_cast<const void*>(std::uintptr_t(at) + bytes), 0, Locality);
}

// Rounds to the nearest integer, with ties to even. Magnitudes must be below 2^22.
BT_INLINE Floats round_even(Floats values) { return (values + 0x1.8p23f) - 0x1.8p23f; }

// 2^(byte - 127), which is subnormal for 0.
BT_INLINE Floats power_of_two(Ints byte) { return Floats(max(byte << 23, splat(1 << 22))); }

template <int Value>
using Constant = std::integral_constant<int, Value>;

template <Number Type>
struct Tag {
    static constexpr Number type = Type;
    static constexpr int size = Type == Number::float32                               ? 4
                                : Type == Number::bfloat16 || Type == Number::float16 ? 2
                                                                                      : 1;
};

// Calls `body` with the Tag of `type`, which turns the run-time type into a compile-time one.
template <class Body>
BT_INLINE void with_type(Number type, Body body) {
    switch (type) {
        case Number::float32: return body(Tag<Number::float32>{});
        case Number::bfloat16: return body(Tag<Number::bfloat16>{});
        case Number::float16: return body(Tag<Number::float16>{});
        case Number::e8m0: return body(Tag<Number::e8m0>{});
        case Number::e4m3: return body(Tag<Number::e4m3>{});
        case Number::exponent: return body(Tag<Number::exponent>{});
        case Number::int8: return body(Tag<Number::int8>{});
        case Number::uint8: return body(Tag<Number::uint8>{});
        case Number::low_nibble: return body(Tag<Number::low_nibble>{});
        case Number::high_nibble: return body(Tag<Number::high_nibble>{});
    }
}

// Clamps a magnitude, rounds it to a small float type, and returns the code. The float32 adder does the rounding: we
// add a number whose unit in the last place is the small type's spacing at that magnitude.
struct FloatRounder {
    Floats largest;
    Ints least_exponent;  // shifted to the position of a float32's exponent field
    int mantissa_bits;

    BT_INLINE FloatRounder(float max, int bias, int mantissa)
        : largest(splat(max)), least_exponent(splat((128 - bias) << 23)), mantissa_bits(mantissa) {}

    BT_INLINE Ints operator()(Floats magnitude) const {
        magnitude = min(magnitude, largest);
        const Ints exponent = max(Ints(magnitude) & 0x7F800000, least_exponent);
        const Ints magic = exponent + ((23 - mantissa_bits) << 23);
        return Ints(magnitude + Floats(magic)) - magic + ((exponent - least_exponent) >> (23 - mantissa_bits));
    }
};

BT_INLINE Floats from_e4m3(Ints byte) {
    const Ints magnitude = byte & 0x7F;
    const Floats value = magnitude < 8 ? to_floats(magnitude) * 0x1p-9f : Floats((magnitude << 20) + (120 << 23));
    return Floats(Ints(magnitude == 0x7F ? splat(kNan) : value) | Ints(Words(byte & 0x80) << 24));
}

template <Number Type>
BT_INLINE Floats load_vector(const Byte* from) {
    if constexpr (Type == Number::float32) return load<Floats>(from);
    else if constexpr (Type == Number::bfloat16) return Floats(Words(widen<std::uint16_t>(from)) << 16);
    else if constexpr (Type == Number::float16) return load_halves(from);
    else if constexpr (Type == Number::int8) return to_floats(widen<std::int8_t>(from));
    else {
        const Ints byte = widen<Byte>(from);
        if constexpr (Type == Number::e8m0) return Floats(Ints(power_of_two(byte)) | ((byte == 255) & 1 << 22));
        else if constexpr (Type == Number::e4m3) return from_e4m3(byte);
        else if constexpr (Type == Number::exponent) return byte == 0 ? splat(0x1p-128f) : power_of_two(byte - 1);
        else if constexpr (Type == Number::low_nibble) return to_floats(byte & 15);
        else if constexpr (Type == Number::high_nibble) return to_floats(byte >> 4);
        else return to_floats(byte);
    }
}

// Float types are rounded to nearest even. For a one-byte type, `values` must hold the byte to store, as a float.
template <Number Type>
BT_INLINE void store_vector(Byte* to, Floats values) {
    if constexpr (Type == Number::float32) store(to, values);
    else if constexpr (Type == Number::float16) store_halves(to, values);
    else if constexpr (Type == Number::bfloat16) {
        const Words bits = Words(values);
        narrow<std::uint16_t>(to, values == values ? Ints((bits + 0x7FFF + (bits >> 16 & 1)) >> 16) : splat(0x7FC0));
    } else narrow<Byte>(to, truncate(values) & 0xFF);
}

// Converts exactly `count` numbers, `stride` bytes apart, to float32. Writes whole vectors. `finish(i, vector)` returns
// what to write for the vector that starts at number i.
template <class Finish>
BT_INLINE void load_floats(Number type, const Byte* from, Index stride, Index count, Bounded<float> out,
                           Finish finish) {
    BT_ASSERT_ROOM(out, round_up(count, kLanes));
    with_type(
        type, [&](auto tag) __attribute__((always_inline)) {
            const auto convert = [&](Index i, const Byte* vector) __attribute__((always_inline)) {
                store(out + i, finish(i, load_vector<decltype(tag)::type>(vector)));
            };
            if (stride == tag.size && count >= kLanes) {
                const Index last = count - kLanes;
                BT_UNROLL_4
                for (Index i = 0; i < last; i += kLanes) convert(i, from + i * tag.size);
                return convert(last, from + last * tag.size);
            }
            if constexpr (kIsa.has_masked_loads) {
                if (stride == tag.size && count > 0) {
                    const Ints first = load_first(from, count * tag.size);
                    return convert(0, reinterpret_cast<const Byte*>(&first));
                }
            }
            for (Index i = 0; i < count; i += kLanes) {
                Byte staged[sizeof(Floats)] = {};
                const Index length = min<Index>(kLanes, count - i);
                BT_ROLLED
                for (Index j = 0; j < length; ++j)
                    __builtin_memcpy(staged + j * tag.size, from + (i + j) * stride, tag.size);
                convert(i, staged);
            }
        });
}

inline void load_floats(Number type, const Byte* from, Index stride, Index count, Bounded<float> out) {
    load_floats(type, from, stride, count, out, [](Index, Floats values) { return values; });
}

// Writes exactly `count` numbers, `stride` bytes apart. Reads whole vectors of `values`.
inline void store_floats(Number type, Byte* to, Index stride, Index count, Bounded<const float> values) {
    BT_ASSERT_ROOM(values, round_up(count, kLanes));
    with_type(type, [&](auto tag) {
        Index i = 0;
        if (stride == tag.size) {
            for (; i + kLanes <= count; i += kLanes)
                store_vector<decltype(tag)::type>(to + i * tag.size, load<Floats>(values + i));
        }
        for (; i < count; i += kLanes) {
            Byte staged[sizeof(Floats)];
            store_vector<decltype(tag)::type>(staged, load<Floats>(values + i));
            for (Index j = 0; j < min<Index>(kLanes, count - i); ++j) {
                __builtin_memcpy(to + (i + j) * stride, staged + j * tag.size, tag.size);
            }
        }
    });
}

// Returns what `values` become when they are stored as `type` and loaded again.
BT_INLINE Floats round_to(Number type, Floats values) {
    with_type(type, [&](auto tag) {
        Byte staged[sizeof(Floats)];
        store_vector<decltype(tag)::type>(staged, values);
        values = load_vector<decltype(tag)::type>(staged);
    });
    return values;
}

// Repeats each value over its block: out[i] = values[(i + phase) / block].
inline void spread(const float* values, Index block, Index phase, Index count, Bounded<float> out) {
    BT_ASSERT_ROOM(out, count + kSpreadSlack);
    if (phase == 0 && (block == 16 || block == 32)) {
        for (Index i = 0, shift = block == 16 ? 4 : 5; i < count; i += 16) {
            for (int j = 0; j < 16; j += kLanes) store(out + i + j, splat(values[i >> shift]));
        }
        return;
    }
    if (phase == 0 && block == 4) {
        BT_UNROLL_4
        for (Index i = 0; i < count; i += kLanes, values += kLanes / 4) store(out + i, repeat_each<4>(values));
        return;
    }
    if (phase == 0 && block == 2) {
        BT_UNROLL_4
        for (Index i = 0; i < count; i += kLanes, values += kLanes / 2) store(out + i, repeat_each<2>(values));
        return;
    }
    for (Index i = 0, edge = block - phase; i < count; i = edge, edge += block) {
        const Floats value = splat(*values++);
        for (Index j = i; j < min(edge, count); j += kLanes) store(out + j, value);
    }
}

}  // namespace
}  // namespace bt::BT_ISA
