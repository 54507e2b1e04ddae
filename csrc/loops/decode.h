// Decodes codes to float32 values, for every element type and grid. Dequantization, the float GEMM and the decoding
// fallback of matmul are built on it.
//
// One decoder serves all element types, with shifts and masks taken from the Element. It turns each code into a
// float16, which the processor converts to float32, unless the element is a table, in which it looks the code up. It
// produces a pair of vectors at a time, with lanes in the order of the elements. For 4-bit codes and four lanes:
//
//   bytes in memory       [c1 c0] [c3 c2] [c5 c4] [c7 c6]       (the first code is in the low bits)
//   Unpacker              | c0 | c1 | c2 | c3 | c4 | c5 | c6 | c7 |   a code at the top of each 16-bit lane
//   shift and mask        | h0 | h1 | h2 | h3 | h4 | h5 | h6 | h7 |   float16
//   convert and scale     low = v0 v1 v2 v3,  high = v4 v5 v6 v7      float32
#pragma once

#include "parts.h"

namespace bt::BT_ISA {
namespace {

// The number of codes that are decoded at a time. They always fill whole bytes.
constexpr int kPair = 2 * kLanes;
static_assert(kPair % 8 == 0 && kPair <= kPairSlack && kPair <= Unpacker::kLoadBytes);

// The bytes that an Unpacker reads beyond the codes that it decodes.
BT_INLINE Index unpacker_overread(int bits) { return max(Unpacker::kLoadBytes - kPair * bits / 8, 0); }

// How codes become values: through a float16, the same with E4M3's code for NaN, or through a table.
enum class Decoding { fields, fields_with_nan, table };

template <Decoding Way>
using DecodingTag = std::integral_constant<Decoding, Way>;

// Decodes elements, without their scales. A small float becomes a float16 when its fields are moved into place, and an
// integer becomes the mantissa of a subnormal float16. One exact multiply-add then gives the element's value.
struct CodeReader {
    Unpacker unpack;
    Halves mask, flip;
    Floats unit, addend;
    int shift;
    const float* table;

    __attribute__((noinline)) CodeReader(const Element& e, int first_bit) {
        const bool integer = e.kind == Element::integer || e.kind == Element::table;
        const int mantissa_bits = e.bits - 1 - e.exponent_bits;
        unpack.init(e.bits, first_bit);
        shift = integer ? 16 - e.bits : 5 - e.exponent_bits;
        const int kept = integer ? (1 << e.bits) - 1 : 0x8000 | ((1 << (e.bits - 1)) - 1) << (10 - mantissa_bits);
        for (int i = 0; i < kPair; ++i) {
            mask[i] = std::uint16_t(kept);
            flip[i] = std::uint16_t(e.flip);
        }
        unit = splat(integer ? e.unit * 0x1p24f : float(1 << (15 - e.bias)));
        addend = splat(integer ? -float(e.bias) * e.unit : -0.0f);
        table = e.values;
    }
    CodeReader() = default;

    // Converts a pair of vectors, but leaves out the multiplication by `unit` and the addition of `addend`.
    template <bool HasNanCode>
    BT_INLINE void raw(const Byte* codes, Floats* out) const {
        Halves half = fields(codes);
        // E4M3's NaN has all seven bits set. Only then does the addition carry into the top bit of the exponent.
        if constexpr (HasNanCode) half |= (half + 0x80) & 0x4000;
        else half ^= flip;
        halves_to_floats(half, out);
    }

    // A cheaper `raw` for float and sign-magnitude elements that have no code for NaN.
    BT_INLINE void finite_floats(const Byte* codes, Floats* out) const { halves_to_floats(fields(codes), out); }

    BT_INLINE Halves fields(const Byte* codes) const { return Halves(Shorts(unpack(codes)) >> shift) & mask; }

    template <Decoding Way>
    BT_INLINE void values(const Byte* codes, Floats* out) const {
        if constexpr (Way == Decoding::table) {
            const Halves places = Halves(unpack(codes)) >> shift;
            const Byte* const bytes = reinterpret_cast<const Byte*>(&places);
            out[0] = entries(widen<std::uint16_t>(bytes));
            out[1] = entries(widen<std::uint16_t>(bytes + sizeof places / 2));
        } else {
            raw<Way == Decoding::fields_with_nan>(codes, out);
            out[0] = fma(out[0], unit, addend);
            out[1] = fma(out[1], unit, addend);
        }
    }

    // A table of up to 16 entries is faster to permute than to gather from, if it fits one or two vectors.
    BT_INLINE Floats entries(Ints places) const {
        if (kLanes < 8 || shift < 12) return gather(table, places);
        const Ints low = permute(load<Ints>(table), places);
        if constexpr (kLanes >= 16) return Floats(low);
        else return Floats(places < kLanes ? low : permute(load<Ints>(table + kLanes), places));
    }
};

// No format has both, so only the general path of the Decoder takes them together.
BT_INLINE bool is_table_with_offset(const Operand& op) { return op.element.kind == Element::table && op.offset.data; }

// Decodes rows of an operand, with their scales, zero points and offsets.
class Decoder {
  public:
    __attribute__((noinline)) explicit Decoder(const Operand& op) : op_(op), parts_(op) {
        const int bits = op.element.bits;
        for (int first_bit = 0; first_bit < 8; first_bit += bits & -bits)
            readers_[first_bit] = CodeReader(op.element, first_bit);
    }

    const BlockParts& parts() const { return parts_; }

    // Decodes up to kChunk values of a row, from column `first`.
    void operator()(const Row& row, Index first, Index count, Bounded<float> out) const {
        BT_ASSERT(count <= kChunk);
        BT_ASSERT_ROOM(out, count + kPairSlack);
        auto write = [out](Index i, Floats low, Floats high) {
            store(out + i, low);
            store(out + i + kLanes, high);
        };
        if (stream<true>(row, first, count, write)) return;
        flag_path(Path::decode_general);
        // Outer blocks whose edges cut through blocks are decoded one at a time.
        const Axis& outer = op_.outer_grid[op_.rank - 1];
        while (count > 0) {
            const Index block = parts_.is_nested ? BlockParts::kOwnOuter : block_of(outer, first);
            const Index run = parts_.is_nested ? count : min(count, (block + 1) * outer.block - outer.phase - first);
            if (op_.element.kind == Element::table) decode<Decoding::table>(row, block, first, run, out);
            else if (op_.element.has_nan_code) decode<Decoding::fields_with_nan>(row, block, first, run, out);
            else decode<Decoding::fields>(row, block, first, run, out);
            first += run;
            count -= run;
            out += run;
        }
    }

    // The fast path, which needs no buffer for the values: `use(i, low, high)` receives each pair of vectors in
    // registers. It returns false, and does nothing, unless `count` is a whole number of pairs and each vector lies in
    // one block.
    template <bool Prefetch, class Use>
    BT_INLINE bool stream(const Row& row, Index first, Index count, Use use) const {
        const Axis& axis = op_.grid[op_.rank - 1];
        const bool is_single = axis.blocks == 1;
        const bool is_power_of_two = (axis.block & (axis.block - 1)) == 0;
        if (count % kPair || !(is_single || (is_power_of_two && (axis.block | (first + axis.phase)) % kLanes == 0)))
            return false;
        if (!parts_.is_nested || is_table_with_offset(op_)) return false;
        const int shift = is_single ? 62 : __builtin_ctzll(axis.block);
        const Index position = is_single ? 0 : first + axis.phase;
        const Index block = position >> shift;
        const Index phase = position - (block << shift);
        const Index blocks = ((phase + count - 1) >> shift) + 1;
        Buffer<float> scales, extras;
        parts_.scales(row, block, blocks, scales);
        if (op_.element.kind == Element::magnitude) {
            int has_top_exponent = 0;
            for (Index b = 0; b < blocks; ++b) has_top_exponent |= scales[b] == 0x1p127f;
            if (has_top_exponent) return false;
        }
        auto run = [&](auto way, auto value_of) __attribute__((always_inline)) {
            read_pairs<way, Prefetch>(row, first, count, [=](Index i, Floats low, Floats high) {
                use(i, value_of(low, (phase + i) >> shift), value_of(high, (phase + i + kLanes) >> shift));
            });
        };
        constexpr DecodingTag<Decoding::fields> fields;
        const auto scaled = [&](Floats codes, Index b) { return codes * scales[b]; };
        if (row.zero_point || row.offset) parts_.extras(row, block, blocks, extras);
        if (row.zero_point) run(fields, [&](Floats codes, Index b) { return (codes - extras[b]) * scales[b]; });
        else if (row.offset) run(fields, [&](Floats codes, Index b) { return codes * scales[b] + extras[b]; });
        else if (op_.element.kind == Element::table) run(DecodingTag<Decoding::table>{}, scaled);
        else if (op_.element.has_nan_code) run(DecodingTag<Decoding::fields_with_nan>{}, scaled);
        else run(fields, scaled);
        return true;
    }

  private:
    // The general path, for any block size and phase. It expands each part to one value per element.
    template <Decoding Way>
    void decode(const Row& row, Index outer, Index first, Index count, float* out) const {
        const Axis& axis = op_.grid[op_.rank - 1];
        const Index block = block_of(axis, first);
        const Index blocks = block_of(axis, first + count - 1) - block + 1;
        Buffer<float> per_block, per_element;
        auto elements = [&]() -> const float* {
            if (axis.block == 1) return per_block;
            spread(per_block, axis.block, first + axis.phase - block * axis.block, count, per_element);
            return per_element;
        };
        auto apply = [&](auto update) {
            const float* part = elements();
            for (Index i = 0; i < count; i += kLanes)
                store(out + i, update(load<Floats>(out + i), load<Floats>(part + i)));
        };

        if (row.zero_point || op_.element.kind == Element::magnitude) {
            read_codes<Way>(row, first, count, [out](Index i, Floats value) { store(out + i, value); });
            if (row.zero_point) {
                parts_.extras(row, block, blocks, per_block, outer);
                apply([](Floats value, Floats zero) { return value - zero; });
            }
            parts_.scales(row, block, blocks, per_block, outer);
            // Under the top exponent of a block float, a value beyond infinity stands for NaN.
            const float top = op_.element.kind == Element::magnitude ? 0x1p127f : kNan;
            apply([top](Floats value, Floats scale) {
                return ((scale == top) & (abs(value) > 2)) ? splat(kNan) : value * scale;
            });
        } else {
            parts_.scales(row, block, blocks, per_block, outer);
            const float* scale = elements();
            read_codes<Way>(row, first, count,
                            [=](Index i, Floats value) { store(out + i, value * load<Floats>(scale + i)); });
        }
        if (row.offset) {
            parts_.extras(row, block, blocks, per_block, outer);
            apply([](Floats value, Floats offset) { return value + offset; });
        }
    }

    template <Decoding Way, class Use>
    BT_INLINE void read_codes(const Row& row, Index first, Index count, Use use) const {
        read_pairs<Way, true>(row, first, count, [use](Index i, Floats low, Floats high) {
            use(i, low);
            use(i + kLanes, high);
        });
    }

    template <Decoding Way, bool Prefetch, class Use>
    BT_INLINE void read_pairs(const Row& row, Index first, Index count, Use use) const {
        const Index position = (op_.start + first) * op_.element.bits;
        const Index step = kPair * op_.element.bits / 8;
        const CodeReader reader = readers_[position % 8];
        auto read = [&](const Byte* from, Index i) __attribute__((always_inline)) {
            Floats pair[2];
            reader.values<Way>(from, pair);
            use(i, pair[0], pair[1]);
        };
        const Byte* codes = row.codes + position / 8;
        const Byte* end = op_.codes_end;
        Index i = 0;
        for (; i < count && end - codes >= Unpacker::kLoadBytes; i += kPair, codes += step) {
            if constexpr (Prefetch) prefetch_ahead(codes);
            read(codes, i);
        }
        // Near the end of the codes the Unpacker would read past the buffer, so it reads a copy.
        for (; i < count; i += kPair, codes += step) {
            BT_ASSERT(0 < end - codes && end - codes < Unpacker::kLoadBytes);
            Byte staged[Unpacker::kLoadBytes] = {};
            __builtin_memcpy(staged, codes, std::size_t(end - codes));
            read(staged, i);
        }
    }

    const Operand& op_;
    const BlockParts parts_;
    CodeReader readers_[8];  // indexed by the bit of its byte at which the first code starts
};

}  // namespace
}  // namespace bt::BT_ISA
