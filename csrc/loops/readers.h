// The code readers of the integer kernels, which turn packed codes into one byte per weight.
//
// A reader is a layout and a conversion. The layout loads a vector whose 32-bit lanes each hold whole codes, in slots
// of 2, 4 or 8 bits. The kernel shuffles those lanes as it needs, and then takes the codes out of their slots. The
// conversion gives each code its integer:
//
//   memory  --layout-->  slots  --kernel's shuffles-->  slots  --field_of_bytes-->  codes  --conversion-->  bytes
//
// A weight is (byte - bias) * unit. One that needs 16 bits, as those of NF4 and E3M2 do, has two bytes, called limbs as
// those of activations are, and is (256 * (high - bias) + low - bias) * unit.
#pragma once

#include "numbers.h"

namespace bt::BT_ISA {
namespace {

BT_INLINE bool is_int8(const Element& e) { return e.kind == Element::integer && e.flip == 0x80 && e.bias == 128; }

BT_INLINE Ints splat_byte(int value) { return Ints(Bytes{} + Byte(value)); }

// Extracts code j of each byte.
template <int Bits>
BT_INLINE Ints field_of_bytes(Ints bytes, int j) {
    return Ints(Words(bytes) >> j * Bits) & splat_byte((1 << Bits) - 1);
}

// The layouts. `read` loads a whole vector, and uses `stride()` bytes of it.

// Codes of 2, 4 or 8 bits are in their slots already.
template <int Bits>
struct WholeFields {
    static constexpr int kSlotBits = Bits;
    static constexpr int kMaxBits = Bits;

    explicit WholeFields(int) {}
    static constexpr Index stride() { return sizeof(Ints); }
    BT_INLINE Ints read(const Byte* from) const { return load<Ints>(from); }
};

// Codes of 3, 5 or 6 bits straddle bytes, so each is moved to a byte of its own.
//
// With a byte permute, each 64-bit lane gets the bytes of eight codes, and one instruction picks those out. Otherwise
// each quad gets the words of 16 codes, each 16-bit lane gets the two bytes that hold a pair of codes, a multiplication
// shifts the pair to the top of the lane, and two more shifts part it.
class BitStream {
  public:
    static constexpr int kSlotBits = 8;
    static constexpr int kMaxBits = 6;

    explicit BitStream(int bits) : bits_(bits), mask_(splat_byte((1 << bits) - 1)) {
        if constexpr (kIsa.has_byte_permute) {
            Bytes places, offsets;
            for (int i = 0; i < 4 * kLanes; ++i) {
                places[i] = Byte(i / 8 * bits + i % 8);
                offsets[i] = Byte(i % 8 * bits);
            }
            bytes_ = Ints(places);
            shifts_ = Ints(offsets);
        } else {
            Halves places, factors;
            for (int i = 0; i < kLanes; ++i) words_[i] = i / 4 * bits / 2 + i % 4;
            for (int i = 0; i < 2 * kLanes; ++i) {
                const int position = 2 * i * bits - 32 * words_[i / 8 * 4];
                places[i] = std::uint16_t(position / 8 * 0x101 + 0x100);
                factors[i] = std::uint16_t(1 << (16 - 2 * bits - position % 8));
            }
            bytes_ = Ints(places);
            shifts_ = Ints(factors);
        }
    }

    BT_INLINE Index stride() const { return kLanes / 2 * bits_; }

    BT_INLINE Ints read(const Byte* from) const {
        Ints packed = load<Ints>(from);
        if constexpr (kIsa.has_byte_permute) return select_bits(permute_bytes(packed, bytes_), shifts_) & mask_;
        if constexpr (kLanes > 4) packed = permute(packed, words_);
        const Halves pairs = Halves(look_up(packed, bytes_)) * Halves(shifts_);
        const Halves low = Halves(mask_) & 0xFF;
        return Ints((pairs >> (16 - 2 * bits_) & low) | (pairs >> (8 - bits_) & low << 8));
    }

  private:
    int bits_;
    Ints mask_, bytes_, shifts_, words_{};
};

// The conversions. A byte is from 0 to kMax. If kMax is kAnyByte, it is instead any signed byte plus
// Traits::byte_dot_bias. Sets without a byte dot product multiply small bytes faster than others.

constexpr int kAnyByte = 255;

struct Conversion {
    static constexpr int kLimbs = 1;
    float unit;
    int bias;
};

// For codes that count up from the least value.
template <int Max>
struct Counting : Conversion {
    static constexpr int kMax = Max;

    explicit Counting(const Element& e) : Conversion{e.multiples.step, -e.multiples.of[0]} {}
    BT_INLINE Ints operator()(Ints codes, int) const { return codes; }
};

// For any other codes of up to `Bits` bits. If `Max` is not kAnyByte, it must cover the range of their integers.
template <int Bits, int Limbs, int Max = kAnyByte>
struct Table : Conversion {
    static constexpr int kMax = Max;
    static constexpr int kLimbs = Limbs;

    explicit Table(const Element& e)
        : Conversion{e.multiples.step, Max == kAnyByte ? kIsa.byte_dot_bias : -e.multiples.least} {
        for (int limb = 0; limb < Limbs; ++limb) {
            Byte bytes[64];
            for (int code = 0; code < 64; ++code)
                bytes[code] = Byte((limb ? (e.multiples.of[code] + 128) >> 8 : e.multiples.of[code]) + bias);
            for (int i = 0; i < kVectors; ++i)
                tables_[limb][i] = kIsPermuted ? load<Ints>(bytes) : repeat_table(bytes + 16 * i);
        }
    }

    BT_INLINE Ints operator()(Ints codes, int limb) const {
        const Ints* const table = tables_[limb];
        if constexpr (kIsPermuted) return permute_bytes(table[0], codes);
        else if constexpr (kVectors == 1) return look_up(table[0], codes);
        else {
            const Ints low = codes & splat_byte(15);
            const auto part = [&](int i) { return Chars(look_up(table[i], low)); };
            const auto has_bit = [&](int bit) { return Chars(Words(codes) << (7 - bit)) < 0; };
            return Ints(has_bit(5) ? (has_bit(4) ? part(3) : part(2)) : (has_bit(4) ? part(1) : part(0)));
        }
    }

  private:
    static constexpr bool kIsPermuted = Bits > 4 && kIsa.has_byte_permute;
    static constexpr int kVectors = Bits > 4 && !kIsPermuted ? 4 : 1;

    Ints tables_[Limbs][kVectors];
};

// For 8-bit integers. Unless `Flips`, they must be the bytes that the set multiplies already.
template <bool Flips>
struct WholeBytes : Conversion {
    static constexpr int kMax = kAnyByte;

    explicit WholeBytes(const Element& e)
        : Conversion{e.unit, e.bias - 128 + kIsa.byte_dot_bias},
          flip_(splat_byte(e.flip ^ 0x80 ^ kIsa.byte_dot_bias)) {}
    BT_INLINE Ints operator()(Ints codes, int) const { return Flips ? codes ^ flip_ : codes; }

  private:
    Ints flip_;
};

// For 8-bit codes with a sign and a magnitude.
struct SignedMagnitudes : Conversion {
    static constexpr int kMax = kAnyByte;

    explicit SignedMagnitudes(const Element& e) : Conversion{e.max / 127, kIsa.byte_dot_bias} {}
    BT_INLINE Ints operator()(Ints codes, int) const {
        return Ints(Chars(codes) < 0 ? -128 - Chars(codes) : Chars(codes)) ^ splat_byte(kIsa.byte_dot_bias);
    }
};

template <class Layout, class Convert>
struct Reader {
    static constexpr int kSlotBits = Layout::kSlotBits;
    static constexpr int kMaxBits = Layout::kMaxBits;
    static constexpr int kFields = 8 / kSlotBits;  // slots in a byte
    static constexpr int kLimbs = Convert::kLimbs;
    static constexpr int kMax = Convert::kMax;

    explicit Reader(const Element& e) : layout(e.bits), convert(e) {}

    // One limb of the weights in slot j of each byte.
    BT_INLINE Ints bytes(Ints slots, int j, int limb) const {
        return convert(field_of_bytes<kSlotBits>(slots, j), limb);
    }

    Layout layout;
    Convert convert;
};

BT_INLINE bool has_code_reader(const Element& e) {
    return e.bits == 8 ? e.kind == Element::integer || e.kind == Element::magnitude : e.multiples.limbs > 0;
}

template <class Layout, class Body>
BT_INLINE auto with_narrow_reader(const Element& e, Body body) {
    constexpr int kBits = Layout::kMaxBits;
    if (e.multiples.count_up) return body(Reader<Layout, Counting<(1 << kBits) - 1>>(e));
    if (e.multiples.limbs == 2) return body(Reader<Layout, Table<kBits, 2>>(e));
    if constexpr (!kIsa.has_byte_dot) {
        constexpr int kSmall = kBits <= 4 ? 31 : 127;  // enough for FP4, and for E2M3
        if (e.multiples.most - e.multiples.least <= kSmall) return body(Reader<Layout, Table<kBits, 1, kSmall>>(e));
    }
    return body(Reader<Layout, Table<kBits, 1>>(e));
}

// Calls `body` with the reader for an element that has one.
template <class Body>
BT_INLINE auto with_reader(const Element& e, Body body) {
    if (e.bits == 2) return with_narrow_reader<WholeFields<2>>(e, body);
    if (e.bits == 4) return with_narrow_reader<WholeFields<4>>(e, body);
    if (e.bits < 8) return with_narrow_reader<BitStream>(e, body);
    if (e.kind == Element::magnitude) return body(Reader<WholeFields<8>, SignedMagnitudes>(e));
    if constexpr (!kIsa.has_byte_dot) {
        if (is_int8(e)) return body(Reader<WholeFields<8>, WholeBytes<false>>(e));
    }
    return body(Reader<WholeFields<8>, WholeBytes<true>>(e));
}

}  // namespace
}  // namespace bt::BT_ISA
