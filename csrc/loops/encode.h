// The scale rules, and the encoding of values as codes. The Python reference backend's rules.py is the definition, and
// this file follows it operation for operation, because the results must be equal bit for bit.
//
// `choose` works on vectors with one block per lane. `encode` works on vectors with one element per lane, in order, and
// narrows four of them to one vector of bytes. `pack_codes` then removes the unused bits. For 4-bit codes and four
// lanes:
//
//   values   | v0 v1 v2 v3 | v4 v5 v6 v7 | v8 ... v11 | v12 ... v15 |
//   codes    | c0 c1 c2 c3 c4 c5 c6 c7 c8 ... c15 |                     one per byte
//   packed   [c1 c0] [c3 c2] ... [c15 c14]                              the first code in the low bits
#pragma once

#include "numbers.h"
#include "table.h"

namespace bt::BT_ISA {
namespace {

// What a rule chooses for a vector of blocks.
struct Choice {
    Floats scale;   // in the form that store_vector takes: the byte itself for a one-byte type
    Floats factor;  // applied to each value; NaN for a block whose codes all stand for zero
    Floats extra;   // the zero point or the offset
};

// The number of values that are encoded at a time. Their codes fill one vector of bytes.
constexpr int kEncoded = 4 * kLanes;
static_assert(kChunk % kEncoded == 0, "`Encoder::encode` rounds a chunk up to a multiple of this");

// The outer parts of a vector of blocks. Those that a format lacks are 1.
struct Outer {
    Floats scale, divisor, offset;
};

// Replaces NaN with zero.
BT_INLINE Floats number(Floats v) { return Floats(Ints(v) & (v == v)); }

struct Encoder {
    const Element& element;
    Rule rule;
    int constant;  // see Kernels::quantize
    Number scale_type;
    bool is_searched;  // if so, the factor is the scale itself, and each value gets the nearest code
    bool has_zero_point, has_offset;
    SortedTable table;

    // Integer scales and offsets are held as the floats that they equal.
    bool has_integer_scales() const {
        return scale_type == Number::int8 || scale_type == Number::uint8 || scale_type == Number::low_nibble;
    }

    // Returns the nearest integer that a scale or an offset can hold. NaN gives 0.
    BT_INLINE Floats to_integer_scale(Floats v) const {
        const float least = scale_type == Number::int8 ? float(-constant - 1) : 0.0f;
        return round_even(min(max(number(v), splat(least)), splat(float(constant))));
    }

    // `high` and `low` are the largest magnitudes among the positive and the negative values. `first_is_negative`
    // says which of them comes first, where they are equal. For Rule::ggml_offset, either may be negative: `high` is
    // the greatest value, and `low` is minus the least.
    BT_INLINE Choice choose(Floats high, Floats low, Ints first_is_negative, const Outer& outers) const {
        const Ints amax_bits = max(Ints(high), Ints(low));
        const Ints finite = amax_bits < 0x7F800000;
        const Floats amax = Floats(amax_bits);
        const Floats nan = splat(kNan);
        const Floats zero{};
        auto stored = [&](Floats scale) { return finite ? round_to(scale_type, scale) : nan; };
        const Floats least = splat(scale_type == Number::float16 ? 0x1p-14f : 0x1p-126f);
        auto positive = [&](Floats scale) { return stored(max(scale, least)); };
        auto ggml = [&](Floats scale) {
            const Floats inverse = 1.0f / scale;
            return Choice{stored(scale), finite ? inverse - inverse == 0 ? inverse : zero : nan, zero};
        };
        switch (rule) {
            case Rule::power_of_two: {
                const Ints bits = amax_bits & finite;
                const Ints normalized = bits < 0x800000 ? 2 * (bits & 0x7FFFFF) - 0x800000 : bits;
                const int emax = (load<int>(&element.max) >> 23) - 127;
                const Ints byte = min(max(((normalized + constant) >> 23) - emax, Ints{}), splat(254));
                return {finite ? to_floats(byte) : splat(255.0f), finite ? power_of_two(254 - byte) : nan, zero};
            }
            case Rule::two_level: {
                const Floats outer = outers.scale / outers.divisor;
                const Floats wanted = finite ? amax / element.max / outer : nan;
                const Ints byte = wanted == wanted ? FloatRounder(448, 7, 3)(max(wanted, splat(0x1p-6f))) : splat(0x7F);
                return {to_floats(byte), 1.0f / outer / from_e4m3(byte), zero};
            }
            case Rule::absmax: {
                const Floats rounded = stored(amax / max(element.max, -element.min));
                // A table may lack a zero, so its blocks of zeros keep the scale 0.
                const Ints is_too_small = element.kind == Element::table ? (rounded == 0) & (amax != 0) : rounded == 0;
                const Floats scale = is_too_small ? least : rounded;
                return {scale, scale, zero};
            }
            case Rule::symmetric: {
                const Floats scale = positive(amax / ((element.max - element.min) / 2));
                return {scale, 1.0f / scale, zero};
            }
            case Rule::asymmetric: {
                const Floats scale = positive((high + low) / (element.max - element.min));
                const Floats steps = finite ? round_even(min(low / scale, splat(1024.0f))) : zero;
                return {scale, 1.0f / scale, min(element.min + steps, splat(element.max))};
            }
            case Rule::offset: {
                const Floats scale = positive((high + low) / (element.max - element.min));
                return {scale, 1.0f / scale, stored(-low)};
            }
            case Rule::ggml_absmax: return ggml(amax / element.max);
            case Rule::ggml_signed:
                return ggml(((high == low ? first_is_negative : low > high) ? -amax : amax) / element.min);
            case Rule::ggml_offset: {
                // Until it is stored, the offset keeps all its bits, because ggml finds the codes with them.
                const Choice choice = ggml(((high + 0.0f) - (0.0f - low)) / element.max);
                const Floats offset = finite ? 0.0f - low : nan;
                return {choice.scale, choice.factor, is_searched ? stored(offset) : offset};
            }
            case Rule::fit: {
                const float end = -element.min >= element.max ? element.min : element.max;
                const Floats scale = (low > high ? -low : high) / end + 0.0f;
                return {has_integer_scales() ? to_integer_scale((finite ? scale : nan) / outers.scale) : stored(scale),
                        zero, zero};
            }
            case Rule::fit_offset: {
                const Floats offset = to_integer_scale((finite ? -low : nan) / outers.offset);
                const Floats scale = ((finite ? high : nan) - offset * outers.offset) / element.max;
                return {to_integer_scale(scale / outers.scale), zero, offset};
            }
            case Rule::cover:  // in stochastic.h
            case Rule::max_exponent: break;
        }
        return {to_floats(amax_bits >> 23), to_floats(amax_bits >> 23), zero};
    }

    // Whether `choose` tells positive from negative values. If not, `high` may be the largest magnitude and `low` zero.
    bool needs_signs() const { return has_offset || has_zero_point || rule == Rule::ggml_signed || rule == Rule::fit; }

    // Encodes values as one code per byte, given the factor and the extra of each. `count` is rounded up to a multiple
    // of kEncoded. Meanwhile it prefetches `ahead_step` bytes per element from `ahead`.
    void encode(const float* values, const float* factors, const float* extras, Index count, Byte* codes,
                const Byte* ahead, Index ahead_step) const {
        // The loop that all element types share. `scaled(x, factor, i)` returns a float with the sign of the code, and
        // `whole(scaled, factor, i)` rounds it to an integer. Both are saturated to bytes, from which `finish` makes
        // the codes.
        auto each = [=](auto scaled, auto whole, auto finish) {
            const Byte* next = ahead;
            for (Index first = 0; first < count; first += kEncoded, next += kEncoded * ahead_step) {
                for (int byte = 0; byte < 4 * kEncoded; byte += 64) prefetch_ahead(next, byte);
                Ints wholes[4], signs[4];
                BT_UNROLL
                for (int v = 0; v < 4; ++v) {
                    const Index i = first + v * kLanes;
                    const Floats factor = load<Floats>(factors + i);
                    const Floats value = scaled(load<Floats>(values + i), factor, i);
                    wholes[v] = whole(value, factor, i);
                    signs[v] = Ints(value);
                }
                store(codes + first, finish(saturate_to_chars(wholes), saturate_to_chars(signs) < 0));
            }
        };
        const auto times = [=](Floats x, Floats factor, Index) { return number(x * factor); };
        const auto over = [=](Floats x, Floats scale, Index) { return number(x / scale); };
        const struct {
            Element::Kind kind;
            int bits, exponent_bits, bias, flip;
            float unit, min, max;
        } e = {element.kind, element.bits, element.exponent_bits, element.bias,
               element.flip, element.unit, element.min,           element.max};
        const int mantissa_bits = e.bits - 1 - e.exponent_bits;
        const int sign = 1 << (e.bits - 1);
        const Chars sign_bit = Chars{} + std::int8_t(sign);
        const Chars highest = Chars{} + std::int8_t(sign - 1);

        if (e.kind == Element::table) {
            // A code is at most 255, and is moved into the range of a signed byte while it is narrowed.
            const auto whole = [this](Floats v, Floats, Index) { return table.nearest_code(v) - 128; };
            return each(over, whole, [](Chars code, Chars) { return Bytes(code) ^ 0x80; });
        }
        if (e.kind == Element::floating) {
            const auto whole = [round = FloatRounder(e.max, e.bias, mantissa_bits)](Floats v, Floats, Index) {
                return round(abs(v));
            };
            const auto finish = [=](Chars code, Chars negative) { return code | (negative & sign_bit); };
            return rule == Rule::absmax || is_searched ? each(over, whole, finish) : each(times, whole, finish);
        }
        if (e.kind == Element::magnitude) {
            const auto clamped = [=](Floats x, Floats shared, Index) {
                const Floats most = e.max * round_to(Number::exponent, shared);
                return abs(x) > most ? Floats(Ints(most) | (Ints(x) & INT32_MIN)) : x;
            };
            // The significand is shifted down to the shared exponent, and what is left of it is rounded.
            const auto whole = [magic = power_of_two(splat(127 + 23 + 24 - mantissa_bits))](Floats x, Floats shared,
                                                                                            Index) {
                const Ints bits = Ints(abs(x));
                const Ints lowered = bits - Ints(Words(shared + (0x1p23f + 512 - 150)) << 23);
                const Ints aligned = truncate(Floats(max(lowered, Ints{}) & (bits > 0x7FFFFF)));
                return Ints(to_floats(aligned) + magic) - Ints(magic);
            };
            const auto finish = [=](Chars code, Chars negative) {
                return min(code, highest) | (negative & (code > 0) & sign_bit);
            };
            return is_searched ? each(clamped, whole, finish)
                               : each([](Floats x, Floats, Index) { return x; }, whole, finish);
        }
        // Integer codes are computed relative to the middle code, so that they fit a signed byte.
        const int centre = e.bias - sign;
        const auto finish = [=](Chars code, Chars) {
            return (Bytes(min(max(code, ~highest), highest)) + Bytes(sign_bit)) ^ Byte(e.flip);
        };
        // The bound is no constant, because GCC would clamp to a constant with a comparison and a blend.
        const Floats most = splat(float(2 << e.bits));
        const auto nearest = [=, least = -most, magic = Ints(splat(0x1.8p23f)) - centre](Floats v, Floats, Index) {
            return Ints(min(max(v, least), most) + 0x1.8p23f) - magic;
        };
        const auto shifted = [=](Floats v, Floats, Index i) {
            return nearest(v, v, i) + truncate(load<Floats>(extras + i));
        };
        const float steps = 1 / e.unit;
        if (is_searched) {
            const auto scaled = [=, has_offset = has_offset](Floats x, Floats scale, Index i) {
                return number((has_offset ? x - load<Floats>(extras + i) : x) / scale * steps);
            };
            return has_zero_point ? each(scaled, shifted, finish) : each(scaled, nearest, finish);
        }
        switch (rule) {
            case Rule::asymmetric: return each(times, shifted, finish);
            case Rule::offset:
                return each(
                    [=](Floats x, Floats factor, Index i) { return number((x - load<Floats>(extras + i)) * factor); },
                    nearest, finish);
            case Rule::ggml_offset:
                return each(
                    [=](Floats x, Floats factor, Index i) { return number((x - load<Floats>(extras + i)) * factor); },
                    [=](Floats v, Floats, Index) { return truncate(min(v, splat(1024.0f)) + 0.5f) + centre; }, finish);
            case Rule::ggml_absmax:  // half away from zero
                return each(
                    times, [=](Floats v, Floats, Index) { return truncate(v + v) - truncate(v) + centre; }, finish);
            case Rule::ggml_signed:
                return each(
                    times,
                    [=](Floats v, Floats, Index) { return truncate(v + (0.5f - e.min)) + (int(e.min) + centre); },
                    finish);
            default:
                return each([=](Floats x, Floats factor, Index) { return number(x * factor * steps); }, nearest,
                            finish);
        }
    }
};

struct ThreeOfFour {
    static constexpr int of(int i) { return i + i / 3; }
};

// Packs `count` codes, one per byte, into a row from position `first`. It leaves all other bits of the row as they are.
inline void pack_codes(const Byte* codes, Index count, int bits, Byte* row, Index first) {
    auto put = [&](Index i) {
        const Index position = (first + i) * bits;
        const unsigned mask = ((1u << bits) - 1) << position % 8;
        const unsigned code = unsigned(codes[i]) << position % 8;
        Byte* const to = row + position / 8;
        to[0] = Byte((to[0] & ~mask) | code);
        if (mask >> 8) to[1] = Byte((to[1] & ~(mask >> 8)) | code >> 8);
    };
    Index i = 0;
    for (; i < count && (first + i) * bits % 8; ++i) put(i);
    Byte* to = row + (first + i) * bits / 8;
    constexpr int kCodes = sizeof(Longs);
    if (bits == 8) {
        for (; i + kCodes <= count; i += kCodes, to += kCodes) store(to, load<Longs>(codes + i));
    } else if (bits == 4) {
        for (; i + kCodes <= count; i += kCodes, to += kCodes / 2) {
            const Words pairs = load<Words>(codes + i);
            const Words bytes = (pairs | pairs >> 4) & 0x00FF00FF;
            narrow<std::uint16_t>(to, Ints((bytes | bytes >> 8) & 0xFFFF));
        }
    } else if (bits == 2) {
        for (; i + kCodes <= count; i += kCodes, to += kCodes / 4) {
            const Words fours = load<Words>(codes + i);
            const Words pairs = fours | fours >> 6;
            narrow<Byte>(to, Ints((pairs | pairs >> 12) & 0xFF));
        }
    } else if (bits == 6) {
        for (; i + kCodes <= count; i += kCodes, to += kCodes / 4 * 3) {
            const Words fours = load<Words>(codes + i);
            const Words pairs = (fours & 0x003F003F) | (fours >> 2 & 0x0FC00FC0);
            const Bytes triples = Bytes((pairs & 0xFFF) | pairs >> 16 << 12);
            const Bytes packed = pick<ThreeOfFour>(triples, triples);
            __builtin_memcpy(to, &packed, kCodes / 4 * 3);
        }
    }
    // This loop serves any width. Each store is 8 bytes wide, so the last codes of the row are left to `put`.
    for (; bits < 8 && i + kCodes + 64 / bits <= count; i += kCodes) {
        Longs v = load<Longs>(codes + i);
        v = (v & 0x00FF00FF00FF00FF) | (v & 0xFF00FF00FF00FF00) >> (8 - bits);
        v = (v & 0x0000FFFF0000FFFF) | (v & 0xFFFF0000FFFF0000) >> (16 - 2 * bits);
        v = (v & 0x00000000FFFFFFFF) | (v & 0xFFFFFFFF00000000) >> (32 - 4 * bits);
        for (int j = 0; j < kCodes / 8; ++j, to += bits) store<std::uint64_t>(to, v[j]);
    }
    for (; i < count; ++i) put(i);
}

}  // namespace
}  // namespace bt::BT_ISA
