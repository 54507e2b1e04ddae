// The scale rules, and values to codes. blocktensor/_kernels/rules.py is the definition, operation for operation.

// What a rule chooses for a vector of blocks.
struct Choice {
    Floats scale;   // as store_vector takes it
    Floats factor;  // applied to each value; NaN for a block whose codes all stand for zero
    Floats extra;   // the zero point or the offset
};

struct Encoder {
    Element element;
    Rule rule;
    int carry;
    Number scale_type;
    bool is_searched;  // then the factor is the scale itself, and each code is the nearest under it

    // `high` and `low` are the largest magnitudes among the positive and the negative values. `first_is_negative`
    // says which of them comes first, where they are equal.
    BT_INLINE Choice choose(Floats high, Floats low, Ints first_is_negative, float outer) const {
        const Ints amax_bits = max(Ints(high), Ints(low)), finite = amax_bits < 0x7F800000;
        const Floats amax = Floats(amax_bits), nan = splat(kNan), zero{};
        auto stored = [&](Floats scale) { return finite ? round_to(scale_type, scale) : nan; };
        const Floats least = splat(scale_type == Number::float16 ? 0x1p-14f : 0x1p-126f);
        auto positive = [&](Floats scale) { return stored(max(scale, least)); };
        auto ggml = [&](Floats scale) {
            const Floats inverse = 1.0f / scale;
            return Choice{stored(scale), finite ? inverse - inverse == 0 ? inverse : zero : nan, zero};
        };
        switch (rule) {
            case Rule::power_of_two: {
                const Ints bits = amax_bits & finite,
                           normalized = bits < 0x800000 ? 2 * (bits & 0x7FFFFF) - 0x800000 : bits;
                const int emax = (load<int>(&element.max) >> 23) - 127;
                const Ints byte = min(max(((normalized + carry) >> 23) - emax, Ints{}), splat(254));
                return {finite ? to_floats(byte) : splat(255.0f), finite ? power_of_two(254 - byte) : nan, zero};
            }
            case Rule::two_level: {
                const Floats wanted = finite ? amax / element.max / outer : nan;
                const Ints byte = wanted == wanted ? FloatRounder(448, 7, 3)(max(wanted, splat(0x1p-6f))) : splat(0x7F);
                return {to_floats(byte), 1.0f / outer / from_e4m3(byte), zero};
            }
            case Rule::absmax: {
                const Floats rounded = stored(amax / element.max), scale = rounded == 0 ? least : rounded;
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
            case Rule::max_exponent: break;
        }
        return {to_floats(amax_bits >> 23), to_floats(amax_bits >> 23), zero};
    }

    // One code per byte, from values and their blocks' choices. Handles whole vectors. `ahead` is memory to fetch
    // meanwhile, at `ahead_step` bytes per element.
    void encode(const float* values, const float* factors, const float* extras, Index count, Byte* codes,
                const Byte* ahead, Index ahead_step) const {
        auto each = [=](auto code_of) {
            for (Index i = 0; i < count; i += kLanes) {
                __builtin_prefetch(reinterpret_cast<const void*>(std::uintptr_t(ahead) + i * ahead_step));
                narrow<Byte>(codes + i, code_of(load<Floats>(values + i), load<Floats>(factors + i), i));
            }
        };
        auto number = [](Floats v) { return v == v ? v : Floats{}; };
        const Element e = element;
        const int mantissa_bits = e.bits - 1 - e.exponent_bits, sign = 1 << (e.bits - 1);

        if (e.kind == Element::floating) {
            const FloatRounder round(e.max, e.bias, mantissa_bits);
            auto code = [=](Floats v) { return round(abs(v)) | (Ints(v) >> 31 & sign); };
            if (rule == Rule::absmax || is_searched)
                return each([=](Floats x, Floats scale, Index) { return code(number(x / scale)); });
            return each([=](Floats x, Floats factor, Index) { return code(number(x * factor)); });
        }
        if (e.kind == Element::magnitude) {
            return each([=, clamps = is_searched](Floats x, Floats shared, Index) {
                if (clamps) {
                    const Floats most = e.max * round_to(Number::exponent, shared);
                    x = abs(x) > most ? Floats(Ints(most) | (Ints(x) & INT32_MIN)) : x;
                }
                const Ints exponent = Ints(x) >> 23 & 0xFF,
                           significand = ((Ints(x) & 0x7FFFFF) | 0x800000) & (exponent > 0);
                const Ints aligned = significand >> ((min(truncate(shared) - exponent, splat(31))) & 31);
                const int dropped = 24 - mantissa_bits;
                const Ints rounded = (aligned + ((1 << (dropped - 1)) - 1) + (aligned >> dropped & 1)) >> dropped;
                return min(rounded, splat(sign - 1)) | (Ints(x) >> 31 & (rounded > 0) & sign);
            });
        }
        auto bounded = [=](Floats v) { return min(max(number(v), splat(-1024.0f)), splat(1024.0f)); };
        auto code = [=](Ints whole) { return min(max(whole + e.bias, Ints{}), splat(2 * sign - 1)) ^ e.flip; };
        auto nearest = [=](Floats v) { return truncate(round_even(bounded(v))); };
        if (is_searched) {
            return each([=, steps = 1 / e.unit, kind = rule](Floats x, Floats scale, Index i) {
                if (kind == Rule::offset) x -= load<Floats>(extras + i);
                return code(nearest(x / scale * steps) +
                            (kind == Rule::asymmetric ? truncate(load<Floats>(extras + i)) : Ints{}));
            });
        }
        switch (rule) {
            case Rule::asymmetric:
                return each([=](Floats x, Floats factor, Index i) {
                    return code(nearest(x * factor) + truncate(load<Floats>(extras + i)));
                });
            case Rule::offset:
                return each([=](Floats x, Floats factor, Index i) {
                    return code(nearest((x - load<Floats>(extras + i)) * factor));
                });
            case Rule::ggml_absmax:
                return each([=](Floats x, Floats factor, Index) {
                    const Floats v = number(x * factor);
                    return code(truncate(v + v) - truncate(v));  // half away from zero
                });
            case Rule::ggml_signed:
                return each([=](Floats x, Floats factor, Index) {
                    return code(truncate(number(x * factor) + (0.5f - e.min)) + int(e.min));
                });
            default:
                return each([=, steps = 1 / e.unit](Floats x, Floats factor, Index) {
                    return code(nearest(x * factor * steps));
                });
        }
    }
};

// Packs `count` codes into a row from place `first`, and leaves all other bits. May read a few vectors too many.
inline void pack_codes(const Byte* codes, Index count, int bits, Byte* row, Index first) {
    auto put = [&](Index i) {
        const Index position = (first + i) * bits;
        const unsigned mask = ((1u << bits) - 1) << position % 8, code = unsigned(codes[i]) << position % 8;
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
            const Words pairs = load<Words>(codes + i), bytes = (pairs | pairs >> 4) & 0x00FF00FF;
            narrow<std::uint16_t>(to, Ints((bytes | bytes >> 8) & 0xFFFF));
        }
    }
    // Each store is 8 bytes wide, so the last codes of the row are left to `put`.
    for (; bits < 8 && i + kCodes + 64 / bits <= count; i += kCodes) {
        Longs v = load<Longs>(codes + i);
        v = (v & 0x00FF00FF00FF00FF) | (v & 0xFF00FF00FF00FF00) >> (8 - bits);
        v = (v & 0x0000FFFF0000FFFF) | (v & 0xFFFF0000FFFF0000) >> (16 - 2 * bits);
        v = (v & 0x00000000FFFFFFFF) | (v & 0xFFFFFFFF00000000) >> (32 - 4 * bits);
        for (int j = 0; j < kCodes / 8; ++j, to += bits) store<std::uint64_t>(to, v[j]);
    }
    for (; i < count; ++i) put(i);
}
