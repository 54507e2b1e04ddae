// Stochastic rounding: the scale rule that clips nothing, and the encoding of values with noise. The Python reference
// backend's stochastic.py is the definition, and this file follows it operation for operation.
//
// A value is written in fixed point, with its code above 16 bits of fraction. Adding 16 bits of noise then carries into
// the code with a probability equal to that fraction.
#pragma once

#include "encode.h"
#include "noise.h"

namespace bt::BT_ISA {
namespace {

// Magnitudes must be below 2^22.
BT_INLINE Floats ceiling(Floats v) {
    const Floats nearest = round_even(v);
    return nearest < v ? nearest + 1.0f : nearest;
}

// The bits of a positive float, rounded up to `kept` bits of mantissa, without the others.
BT_INLINE Ints leading_bits(Floats v, int kept) { return Ints((Words(v) + ((1u << (23 - kept)) - 1)) >> (23 - kept)); }

// Rounds a magnitude up to a float type.
BT_INLINE Floats round_up_to(Number type, Floats v) {
    if (type == Number::float32) return v;
    if (type == Number::bfloat16) return Floats(Words(leading_bits(v, 7)) << 16);
    return v < 0x1p-14f ? ceiling(v * 0x1p24f) * 0x1p-24f : round_to(type, Floats(Words(leading_bits(v, 10)) << 13));
}

// Rule::cover, with the arguments of `Encoder::choose`. It leaves the factor to `decoded_choice`.
inline Choice cover(const Encoder& encoder, Floats high, Floats low, const Outer& outers) {
    const Element& e = encoder.element;
    const Number type = encoder.scale_type;
    const Floats amax = Floats(max(Ints(high), Ints(low)));
    const Ints finite = Ints(amax) < 0x7F800000;
    const Floats nan = splat(kNan);
    const Floats zero{};
    const Floats one = splat(1.0f);
    const auto in_units = [&](Floats v, Floats outer) {
        return ceiling(min(number((finite ? v : nan) / abs(outer)), splat(float(encoder.constant))));
    };
    Floats need, extra{};
    if (encoder.has_zero_point) {
        const Floats all = splat(e.max - e.min);
        const Floats share = finite ? round_even(number(low / (high + low)) * all) : zero;
        const Floats below = finite ? min(max(share, low > 0 ? one : zero), high > 0 ? all - one : all) : zero;
        need = max(low / max(below, one), high / max(all - below, one));
        extra = e.min + below;
    } else if (encoder.has_offset && encoder.has_integer_scales()) {
        extra = in_units(low, outers.offset);
        need = abs(high - extra * outers.offset) / e.max;
    } else if (encoder.has_offset) {
        extra = finite ? 0.0f - round_up_to(type, low) : nan;
        need = (high - extra) / e.max;
    } else {
        need = amax / (e.min < 0 && e.max > 0 ? min(e.max, -e.min) : max(e.max, -e.min));
    }
    if (encoder.has_integer_scales()) return {in_units(need, outers.scale), zero, extra};
    need = max(need, e.kind == Element::table ? (amax == 0 ? zero : splat(0x1p-126f)) : splat(0x1p-126f));
    if (type == Number::e8m0 || type == Number::exponent) {
        const Ints byte = min(leading_bits(need, 0) + int(type == Number::exponent), splat(254));
        return {to_floats(finite ? byte : splat(255)), zero, extra};
    }
    if (type == Number::e4m3) {
        const Floats wanted = finite ? need / (outers.scale / outers.divisor) : nan;
        const Ints byte = leading_bits(min(max(wanted, splat(0x1p-6f)), splat(448.0f)), 3) - (120 << 3);
        return {to_floats(wanted == wanted ? byte : splat(0x7F)), zero, extra};
    }
    return {finite ? round_up_to(type, need) : nan, zero, extra};
}

// Sets the factor to the scale as it decodes, and the extra to the offset as it decodes, or leaves it the zero point.
// A published rule finds its codes with numbers that have not been rounded for storage, which would be a bias.
BT_INLINE Choice decoded_choice(const Encoder& encoder, Floats stored, Floats extra, const Outer& outers) {
    const bool are_integers = encoder.has_integer_scales();
    const Floats scale = (are_integers ? stored : round_to(encoder.scale_type, stored)) * outers.scale / outers.divisor;
    if (encoder.has_offset) extra = are_integers ? extra * outers.offset : round_to(encoder.scale_type, extra);
    return {stored, scale == 0 ? splat(__builtin_inff()) : scale, extra};
}

// As `Encoder::encode`, for the scales and extras of `decoded_choice`.
inline void encode_stochastic(const Encoder& encoder, const float* values, const float* scales, const float* extras,
                              const std::uint16_t* noise, Index count, Byte* codes, const Byte* ahead,
                              Index ahead_step) {
    // `whole(x, i)` rounds the vector at element i to integers, which are saturated to bytes. `finish` makes the codes
    // from those and from the signs of the values.
    const auto each = [=](auto whole, auto finish) {
        const Byte* next = ahead;
        for (Index first = 0; first < count; first += kEncoded, next += kEncoded * ahead_step) {
            for (int byte = 0; byte < 4 * kEncoded; byte += 64) prefetch_ahead(next, byte);
            Ints wholes[4], signs[4];
            BT_UNROLL
            for (int v = 0; v < 4; ++v) {
                const Index i = first + v * kLanes;
                signs[v] = load<Ints>(values + i);
                wholes[v] = whole(Floats(signs[v]), i);
            }
            store(codes + first, finish(saturate_to_chars(wholes), saturate_to_chars(signs) < 0));
        }
    };
    const auto scaled = [=](Floats x, Index i) { return x / load<Floats>(scales + i); };
    const auto carried = [=](Ints fixed, Index i) { return (fixed + load_noise(noise + i)) >> kNoiseBits; };
    const Element& e = encoder.element;
    const int sign = 1 << (e.bits - 1);
    const Chars sign_bit = Chars{} + std::int8_t(sign);

    if (e.kind == Element::table) {
        const auto whole = [=, &table = encoder.table](Floats x, Index i) {
            return table.random_code(number(scaled(x, i)), load_uniform(noise + i)) - 128;
        };
        return each(whole, [](Chars code, Chars) { return Bytes(code) ^ 0x80; });
    }
    if (e.kind != Element::integer) {
        const Floats largest = splat(e.max);
        const Floats least_normal = power_of_two(splat(128 - e.bias));
        const int shift = 23 - kNoiseBits - (e.bits - 1 - e.exponent_bits);
        const auto whole = [=](Floats x, Index i) {
            // Adding the least normal number moves the subnormal codes into one binade. The normal ones are doubled, to
            // follow it. The bits of the float32 then count codes in fixed point.
            const Floats size = min(abs(scaled(x, i)), largest);
            return carried((Ints(size + max(size, least_normal)) - Ints(least_normal)) >> shift, i);
        };
        // The zero of a block float has no sign.
        const Chars unsigned_code = e.kind == Element::magnitude ? Chars{} : ~Chars{};
        return each(whole,
                    [=](Chars code, Chars negative) { return code | (negative & (code > unsigned_code) & sign_bit); });
    }
    // As for the nearest code, integers are computed relative to the middle code.
    const Chars highest = Chars{} + std::int8_t(sign - 1);
    const auto finish = [=, flip = Byte(e.flip)](Chars code, Chars) {
        return (Bytes(min(max(code, ~highest), highest)) + Bytes(sign_bit)) ^ flip;
    };
    const Floats most = splat(float(2 << (e.bits + kNoiseBits)));  // saturates under any zero point
    const auto whole = [=, least = -most, steps = 0x1p16f / e.unit](Floats x, Index i) {
        return carried(truncate(max(min(scaled(x, i) * steps, most), least)), i);
    };
    const int centre = e.bias - sign;
    if (encoder.has_offset) {
        each([=](Floats x, Index i) { return whole(x - load<Floats>(extras + i), i) + centre; }, finish);
    } else if (encoder.has_zero_point) {
        each([=](Floats x, Index i) { return whole(x, i) + truncate(load<Floats>(extras + i)) + centre; }, finish);
    } else {
        each(whole, finish);  // only signed types go without either, and their middle code is zero
    }
}

}  // namespace
}  // namespace bt::BT_ISA
