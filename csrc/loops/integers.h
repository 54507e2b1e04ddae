// What the integer GEMV and the integer GEMM share: converting activations to integers, and scaling the sums.
// readers.h turns the weights into integers.
//
// An activation is represented as an integer times its cell's unit, which is a float. Activations that are quantized to
// int8 keep their codes, and the unit is their scale. bfloat16 and float16 activations are rounded to 16-bit integers,
// and the unit is a power of two.
//
// Byte dot products cannot take a 16-bit integer, so it is split into two signed bytes, called limbs, and multiplied
// twice: integer = 256 * high limb + low limb. Activations in int8 have a single limb.
#pragma once

#include "cells.h"
#include "fallback.h"
#include "readers.h"

namespace bt::BT_ISA {
namespace {

// Whether the activations are int8 codes that the integer kernels can take as they are.
inline bool has_byte_activations(const Product& p, const Cells& cells) {
    const Operand* const x = p.quantized_x;
    return x && cells.fit_activations && is_int8(x->element) && !x->zero_point.data && !x->offset.data &&
           BlockParts(*x).is_nested;
}

// Whether the integer kernels can take both operands.
inline bool has_integer_operands(const Product& p, const Cells& cells) {
    const Operand& op = *p.weight;
    const Multiples& multiples = op.element.multiples;
    if (!has_code_reader(op.element)) return false;
    if (multiples.are_rounded && p.out.type == Number::float32) return false;
    if (multiples.limbs == 2 && (op.offset.data || op.zero_point.data)) return false;
    return p.quantized_x ? has_byte_activations(p, cells) : p.x.type != Number::float32;
}

// The integer kernels take a block's extra out of the sum over its cell:
//
//   sum of (w - zero_point) * scale * x = (dot(w, x) - zero_point * sum of x) * scale
//   sum of (w * scale + offset) * x     = dot(w, x) * scale + offset * sum of x
enum class Extra { none, zero_point, offset };

BT_INLINE Extra extra_of(const Operand& op) {
    return op.offset.data ? Extra::offset : op.zero_point.data ? Extra::zero_point : Extra::none;
}

// What to multiply the sum of a cell's activations by, for `scale_cell`.
BT_INLINE float sum_factor(Extra extra) { return extra == Extra::offset ? kOverflowProbe : -1; }

// The products of a cell, which must still be multiplied by the activations' unit. `scale` includes kOverflowProbe, and
// the unit its inverse.
BT_INLINE Floats scale_cell(Extra kind, Floats dot, Floats scale, Floats extra, Floats sum) {
    if (kind == Extra::offset) return fma(dot, scale, extra * sum);
    // The sum is exact with 8-bit activations, where every term is an integer below 2^24.
    return (kind == Extra::zero_point ? fma(extra, sum, dot) : dot) * scale;
}

// Converts one activation row to integers, a chunk at a time, and keeps track of the rounding error.
template <int Cell>
class IntegerRow {
  public:
    IntegerRow(const Product& p, const Cells& cells, Index m) : p_(p), cells_(cells), m_(m) {}

    // Converts `count` elements from padded position `first`. The units come divided by kOverflowProbe.
    void convert(Index first, Index count, std::int16_t* values, Bounded<float> units) {
        BT_ASSERT(count <= kChunk && count % Cell == 0);
        BT_ASSERT_ROOM(units, count / Cell + kCellSlack);
        p_.quantized_x ? from_codes(first, count, values, units) : from_floats(first, count, values, units);
    }

    // Whether the integers represent the row well enough. They do not if it has NaN, Inf or an extreme exponent, or if
    // outliers leave too few bits for the other values of their cells.
    bool is_accurate() const {
        // The tolerance is at most a third of the error that rounding the result to the activations' type adds anyway.
        const float tolerance = p_.x.type == Number::bfloat16 ? 0x1p-11f : 0x1p-14f;
        // The squares of tiny losses underflow, so any loss counts as an error that is safely above that range.
        const float least_error = sum_lanes(losses_) == 0 ? 0 : 0x1p-110f;
        return sum_lanes(error_) + least_error <= tolerance * tolerance * sum_lanes(energy_);
    }

  private:
    void from_codes(Index first, Index count, std::int16_t* values, Bounded<float> units) {
        const Operand& x = *p_.quantized_x;
        const Row row(x, p_.first_row + m_);
        const Index begin = max<Index>(cells_.left_padding - first, 0);
        const Index end = max(min(count, cells_.left_padding + p_.k - first), begin);
        const auto* const codes =
            reinterpret_cast<const std::int8_t*>(row.codes) + x.start + first + begin - cells_.left_padding;
        for (Index i = 0; i < begin; ++i) values[i] = 0;
        for (Index i = begin; i < end; ++i) values[i] = codes[i - begin];
        for (Index i = end; i < count; ++i) values[i] = 0;
        const BlockParts parts(x);
        cells_.per_cell<Cell>(
            x.grid[x.rank - 1], first, count, units,
            [&](Index block, Index blocks, Bounded<float> to) { parts.scales(row, block, blocks, to); });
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
            // A largest value just below a power of two takes the next exponent, so that its high limb stays at most
            // 127.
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
    Floats error_{};   // the sum of squared rounding errors, or NaN if the row cannot be converted
    Floats losses_{};  // the sum of their magnitudes
    Floats energy_{};  // the sum of squared values, without the largest of each cell
};

// Returns the low or the high limbs of 4 * kLanes integers.
template <bool High>
BT_INLINE Ints limbs_of(const std::int16_t* values) {
    const Shorts a = load<Shorts>(values);
    const Shorts b = load<Shorts>(values + kPair);
    return Ints(pick<EveryOther<1, High>>(Bytes(High ? a + 128 : a), Bytes(High ? b + 128 : b)));
}

// The even and the odd bytes of a vector, as signed 16-bit integers.
BT_INLINE Shorts even_bytes(Ints bytes) { return Shorts(low_bytes_times<1>(Halves(bytes))); }
BT_INLINE Shorts odd_bytes(Ints bytes) { return Shorts(bytes) >> 8; }

// Replaces the low and the high limbs of some integers by the integers themselves: the even ones, and the odd ones.
BT_INLINE void join_limbs(Ints& first, Ints& second) {
    const Ints low = first, high = second;
    first = Ints(even_bytes(low) + even_bytes(high) * 256);
    second = Ints(odd_bytes(low) + odd_bytes(high) * 256);
}

// Returns the places with which `look_up` puts each 16 bytes of activations into the order of the weights. For each
// 32-bit lane of codes, `field_of_bytes` gives code 0 of its four bytes, then code 1 of them, and so on.
BT_INLINE Ints order_of_fields(int bits) {
    const int per_byte = 8 / bits;
    Byte places[16];
    for (int i = 0; i < 16; ++i)
        places[i] = Byte(i / (4 * per_byte) * 4 * per_byte + i % 4 * per_byte + i / 4 % per_byte);
    return repeat_table(places);
}

}  // namespace
}  // namespace bt::BT_ISA
