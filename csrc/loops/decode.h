// Codes to values, for every element type and grid.

// Codes decoded at a time. They always fill whole bytes.
constexpr int kPair = 2 * kLanes;

// Every element type is decoded through float16: a small float by moving its fields into place, an integer as a
// subnormal. What is left is one exact multiply-add.
struct CodeReader {
    Unpacker unpack;
    Halves mask, flip;
    Floats unit, addend;
    int shift;

    CodeReader(const Element& e, int first_bit) {
        const bool integer = e.kind == Element::integer;
        const int mantissa_bits = e.bits - 1 - e.exponent_bits;
        unpack.init(e.bits, first_bit);
        shift = integer ? 16 - e.bits : 5 - e.exponent_bits;
        const int kept = integer ? (1 << e.bits) - 1 : 0x8000 | ((1 << (e.bits - 1)) - 1) << (10 - mantissa_bits);
        for (int i = 0; i < kPair; ++i) mask[i] = std::uint16_t(kept), flip[i] = std::uint16_t(e.flip);
        unit = splat(integer ? e.unit * 0x1p24f : float(1 << (15 - e.bias)));
        addend = splat(integer ? -float(e.bias) * e.unit : -0.0f);
    }
    CodeReader() = default;

    // The values over `unit`, and for integers before `addend`.
    template <bool HasNanCode>
    BT_INLINE void raw(const Byte* codes, Floats* out) const {
        Halves half = Halves(Shorts(unpack(codes)) >> shift) & mask;
        if constexpr (HasNanCode) half |= (half + 0x80) & 0x4000;  // only seven ones carry into the top exponent bit
        else half ^= flip;
        halves_to_floats(half, out);
    }

    template <bool HasNanCode>
    BT_INLINE void values(const Byte* codes, Floats* out) const {
        raw<HasNanCode>(codes, out);
        out[0] = fma(out[0], unit, addend);
        out[1] = fma(out[1], unit, addend);
    }
};

class Decoder {
  public:
    explicit Decoder(const Operand& op) : op_(op) {
        const int bits = op.element.bits;
        for (int first_bit = 0; first_bit < 8; first_bit += bits & -bits)
            readers_[first_bit] = CodeReader(op.element, first_bit);
    }

    // Up to kChunk values of a row. May write a few vectors past out[count - 1].
    void operator()(const Row& row, Index first, Index count, float* out) const {
        if (stream(row, first, count, [out](Index i, Floats values) { store(out + i, values); })) return;
        const Axis& outer = op_.outer_grid[op_.rank - 1];
        while (count > 0) {
            const Index block = block_of(outer, first);
            const Index run = min(count, (block + 1) * outer.block - outer.phase - first);
            if (op_.element.has_nan_code) decode<true>(row, block, first, run, out);
            else decode<false>(row, block, first, run, out);
            first += run, count -= run, out += run;
        }
    }

    // The usual case in one pass: `use(i, vector)` gets each vector of values, straight from registers. Returns false,
    // having done nothing, unless each pair of vectors lies in one block and needs only its scale.
    template <class Use>
    BT_INLINE bool stream(const Row& row, Index first, Index count, Use use) const {
        const Axis& axis = op_.grid[op_.rank - 1];
        const bool is_single = axis.blocks == 1, is_power_of_two = (axis.block & (axis.block - 1)) == 0;
        if (count % kPair || !(is_single || (is_power_of_two && (axis.block | (first + axis.phase)) % kPair == 0)))
            return false;
        if (row.zero_point || row.offset || op_.element.kind == Element::magnitude ||
            op_.outer_grid[op_.rank - 1].blocks > 1)
            return false;
        const int shift = is_single ? 62 : __builtin_ctzll(axis.block);
        const Index position = is_single ? 0 : first + axis.phase, block = position >> shift,
                    phase = position - (block << shift);
        Buffer<float> scales;
        load_scales(op_, row, 0, block, ((phase + count - 1) >> shift) + 1, scales);
        auto scaled = [&, use](Index i, Floats low, Floats high) {
            const Floats scale = splat(scales[(phase + i) >> shift]);
            use(i, low * scale);
            use(i + kLanes, high * scale);
        };
        op_.element.has_nan_code ? read_pairs<true>(row, first, count, scaled)
                                 : read_pairs<false>(row, first, count, scaled);
        return true;
    }

  private:
    template <bool HasNanCode>
    void decode(const Row& row, Index outer, Index first, Index count, float* out) const {
        const Axis& axis = op_.grid[op_.rank - 1];
        const Index block = block_of(axis, first), blocks = block_of(axis, first + count - 1) - block + 1;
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
            read_codes<HasNanCode>(row, first, count, [out](Index i, Floats value) { store(out + i, value); });
            if (row.zero_point) {
                load_part(op_, op_.zero_point, row.zero_point, block, blocks, per_block);
                apply([](Floats value, Floats zero) { return value - zero; });
            }
            load_scales(op_, row, outer, block, blocks, per_block);
            // In a block float, what lies above infinity under the top exponent is NaN.
            const float top = op_.element.kind == Element::magnitude ? 0x1p127f : kNan;
            apply([top](Floats value, Floats scale) {
                return ((scale == top) & (abs(value) > 2)) ? splat(kNan) : value * scale;
            });
        } else {
            load_scales(op_, row, outer, block, blocks, per_block);
            const float* scale = elements();
            read_codes<HasNanCode>(row, first, count,
                                   [=](Index i, Floats value) { store(out + i, value * load<Floats>(scale + i)); });
        }
        if (row.offset) {
            load_part(op_, op_.offset, row.offset, block, blocks, per_block);
            apply([](Floats value, Floats offset) { return value + offset; });
        }
    }

    template <bool HasNanCode, class Use>
    BT_INLINE void read_codes(const Row& row, Index first, Index count, Use use) const {
        read_pairs<HasNanCode>(row, first, count,
                               [use](Index i, Floats low, Floats high) { use(i, low), use(i + kLanes, high); });
    }

    template <bool HasNanCode, class Use>
    BT_INLINE void read_pairs(const Row& row, Index first, Index count, Use use) const {
        const Index position = (op_.start + first) * op_.element.bits, step = kPair * op_.element.bits / 8;
        const CodeReader reader = readers_[position % 8];
        auto read = [&](const Byte* from, Index i) __attribute__((always_inline)) {
            Floats pair[2];
            reader.values<HasNanCode>(from, pair);
            use(i, pair[0], pair[1]);
        };
        const Byte *codes = row.codes + position / 8, *end = op_.codes_end;
        Index i = 0;
        for (; i < count && end - codes >= Unpacker::kReach; i += kPair, codes += step) {
            prefetch_ahead(codes);
            read(codes, i);
        }
        for (; i < count; i += kPair, codes += step) {
            Byte staged[Unpacker::kReach] = {};
            __builtin_memcpy(staged, codes, std::size_t(end - codes));
            read(staged, i);
        }
    }

    const Operand& op_;
    CodeReader readers_[8];  // by the bit at which the first code starts
};
