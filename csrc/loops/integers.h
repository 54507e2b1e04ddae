// Activations as integers under a float unit per cell: the codes of 8-bit ones as they are, and bfloat16 or float16
// ones as 16-bit integers under a power of two.
#pragma once

#include "cells.h"

namespace bt::BT_ISA {
namespace {

BT_INLINE bool is_int8(const Element& e) { return e.flip == 0x80 && e.bias == 128; }

// Per 32-bit lane, adds the products of 16-bit integers in `Count` pairs of vectors.
template <int Count>
BT_INLINE Ints dot_short_vectors(Ints sum, const Ints* w, const Ints* x) {
    BT_UNROLL
    for (int i = 0; i < Count; ++i) sum = dot_shorts(sum, Shorts(w[i]), Shorts(x[i]));
    return sum;
}

// Adds to each 32-bit lane `Factor` times the products of its bytes in `Count` pairs of vectors. `x` is signed. `w` is
// below 32, so that without a byte dot product the products of four vectors still add up in 16 bits.
template <int Count, int Factor>
BT_INLINE Ints dot_small_bytes(Ints sum, const Ints* w, const Ints* x) {
    if constexpr (kIsa.has_byte_dot) {
        Ints products{};
        BT_UNROLL
        for (int i = 0; i < Count; ++i) products = dot_bytes(products, w[i], x[i]);
        return sum + products * Factor;
    } else {
        static_assert(Count % 4 == 0);
        const auto pairs = [=](int i) { return dot_byte_pairs(w[i], x[i]); };
        BT_UNROLL
        for (int i = 0; i < Count; i += 4) {
            sum =
                dot_shorts(sum, pairs(i) + pairs(i + 1) + pairs(i + 2) + pairs(i + 3), Shorts{} + std::int16_t(Factor));
        }
        return sum;
    }
}

// Whether the activations are 8-bit codes that integer products can take.
inline bool has_byte_activations(const Product& p, const Cells& cells) {
    const Operand* const x = p.quantized_x;
    return x && cells.fit_activations && is_int8(x->element) && !x->zero_point.data;
}

inline bool has_integer_activations(const Product& p, const Cells& cells) {
    // An offset is taken as a fractional zero point, which is not exact enough for a float32 result.
    if (p.weight->offset.data && p.out.type == Number::float32) return false;
    return p.quantized_x ? has_byte_activations(p, cells) : p.x.type != Number::float32;
}

// One activation row, a chunk at a time.
template <int Cell>
class IntegerRow {
  public:
    IntegerRow(const Product& p, const Cells& cells, Index m) : p_(p), cells_(cells), m_(m) {}

    // Up to kChunk padded elements. Units come divided by kOverflowProbe, and may get a vector too many.
    void convert(Index first, Index count, std::int16_t* values, Bounded<float> units) {
        BT_ASSERT(count <= kChunk && count % Cell == 0);
        BT_ASSERT_ROOM(units, count / Cell + kCellSlack);
        p_.quantized_x ? from_codes(first, count, values, units) : from_floats(first, count, values, units);
    }

    // False if there was NaN, Inf or an extreme exponent, or if outliers drown the other values of their cells.
    bool is_accurate() const {
        // A third or less of the error that rounding the result to the activations' type adds anyway.
        const float tolerance = p_.x.type == Number::bfloat16 ? 0x1p-11f : 0x1p-14f;
        // The squares of tiny losses underflow, so any loss counts as an error that is safely above that range.
        const float least_error = sum_lanes(losses_) == 0 ? 0 : 0x1p-110f;
        return sum_lanes(error_) + least_error <= tolerance * tolerance * sum_lanes(energy_);
    }

  private:
    void from_codes(Index first, Index count, std::int16_t* values, Bounded<float> units) {
        const Operand& x = *p_.quantized_x;
        const Row row(x, p_.first_row + m_);
        const Index begin = max<Index>(cells_.lead - first, 0);
        const Index end = max(min(count, cells_.lead + p_.k - first), begin);
        const auto* const codes =
            reinterpret_cast<const std::int8_t*>(row.codes) + x.start + first + begin - cells_.lead;
        for (Index i = 0; i < begin; ++i) values[i] = 0;
        for (Index i = begin; i < end; ++i) values[i] = codes[i - begin];
        for (Index i = end; i < count; ++i) values[i] = 0;
        cells_.scales<Cell>(x, row, first, count, units);
        for (Index c = 0; c < count / Cell; ++c) {
            const float size = units[c] < 0 ? -units[c] : units[c];
            if (size != 0 && !(0x1p-74f <= size && size <= 0x1p26f)) error_ = splat(kNan);
            units[c] *= x.element.unit / kOverflowProbe;
        }
    }

    void from_floats(Index first, Index count, std::int16_t* values, Bounded<float> units) {
        Buffer<float> x;
        cells_.activations(m_, first, count, x);
        for (Index c = 0; c < count / Cell; c += kLanes) {
            const int cells = int(min<Index>(kLanes, count / Cell - c));
            Ints largest[kLanes] = {};
            for (int j = 0; j < cells; ++j) {
                for (int i = 0; i < Cell; i += kLanes)
                    largest[j] = max(largest[j], Ints(abs(load<Floats>(x + (c + j) * Cell + i))));
            }
            // The headroom keeps the rounded high byte at 127 or less.
            const Ints amax = max_of_each(largest);
            const Ints exponent = amax != 0 ? (min(amax, splat(0x7F000000)) + (1 << 16)) >> 23 : splat(127);
            error_ += Floats((exponent < 127 - 60) | (exponent > 127 + 40));  // all ones is a NaN
            const Floats unit = power_of_two(exponent - 14);
            const Floats inverse = power_of_two(254 + 14 - exponent);
            store(units + c, unit * (1 / kOverflowProbe));
            for (int j = 0; j < cells; ++j) {
                for (Index i = (c + j) * Cell; i < (c + j + 1) * Cell; i += kLanes) {
                    const Floats value = load<Floats>(x + i);
                    const Floats shifted = value * inverse[j] + 0x1.8p23f;
                    const Floats lost = value - (shifted - 0x1.8p23f) * unit[j];
                    narrow<std::uint16_t>(reinterpret_cast<Byte*>(values + i), Ints(shifted) & 0xFFFF);
                    error_ = fma(lost, lost, error_);
                    losses_ += abs(lost);
                    energy_ += Ints(abs(value)) == amax[j] ? Floats{} : value * value;
                }
            }
        }
    }

    const Product& p_;
    const Cells& cells_;
    const Index m_;
    Floats error_{}, losses_{}, energy_{};
};

// A vector of the low or the high bytes of 16-bit integers, where an integer is 256 * high + low with both signed.
template <bool High>
BT_INLINE Ints plane_of(const std::int16_t* values) {
    const Shorts a = load<Shorts>(values);
    const Shorts b = load<Shorts>(values + kPair);
    return Ints(pick<EveryOther<1, High>>(Bytes(High ? a + 128 : a), Bytes(High ? b + 128 : b)));
}

// Code j of each byte.
template <int Bits>
BT_INLINE Ints field_of_bytes(Ints bytes, int j) {
    return Ints(Words(bytes) >> j * Bits) & ((1 << Bits) - 1) * 0x01010101;
}

// For `look_up`: puts 16 bytes into the order in which `field_of_bytes` gives the codes of 32-bit lanes.
BT_INLINE Ints order_of_fields(int bits) {
    const int per_byte = 8 / bits;
    Byte places[16];
    for (int i = 0; i < 16; ++i)
        places[i] = Byte(i / (4 * per_byte) * 4 * per_byte + i % 4 * per_byte + i / 4 % per_byte);
    return repeat_table(places);
}

// Bytes of a sign and a magnitude, to two's complement.
BT_INLINE Ints from_magnitudes(Ints bytes) { return Ints(Chars(bytes) < 0 ? -128 - Chars(bytes) : Chars(bytes)); }

// 8-bit codes as signed bytes that differ from their values over `unit` by `bias`.
struct ByteCodes {
    explicit ByteCodes(const Element& e)
        : is_magnitude(e.kind == Element::magnitude),
          flip(e.flip ^ 0x80),
          bias(is_magnitude ? 0 : e.bias - 128),
          unit(is_magnitude ? e.max / 127 : e.unit) {}

    static bool suit(const Element& e) { return e.bits == 8 && e.kind != Element::floating; }

    bool is_magnitude;
    int flip, bias;
    float unit;
};

}  // namespace
}  // namespace bt::BT_ISA
