// Dot products of a weight row with a few activation rows, decoded in registers and summed in float32.
// gemv.h drives any class of this shape.

// Some cells of one weight row.
struct Span {
    const Byte* codes;
    const float *scales, *extras;  // per cell: the scale, and the zero point or the offset
    Index first, count;            // in padded elements; multiples of kStep
};

// Padded float32 activations.
struct Activations {
    const float* data;
    Index rows, width;
};

enum class Codes { floats, floats_with_nan, e5m2, integers, offset };

template <Codes Kind, int Cell, bool HasExtra>
class FloatDot {
  public:
    static constexpr int kCell = Cell;
    static constexpr bool kIsInteger = false;

    FloatDot(const Element& e, const Activations& x) : reader_(e, 0), x_(x), bits_(e.bits) {
        unit_ = e.kind == Element::integer ? 1 : reader_.unit[0];
    }

    template <int Rows>
    BT_INLINE void add(const Span& span, Index m, float* sums) const {
        Buffer<float> scales;
        for (Index c = 0; c < span.count / Cell; c += kLanes) {
            store(scales + c, load<Floats>(span.scales + c) * kOverflowProbe * (unit_ / kOverflowProbe));
        }
        const CodeReader reader = reader_;
        const Byte* codes = span.codes;
        const float* x = x_.data + m * x_.width + span.first;
        const Index width = x_.width, pair_bytes = Kind == Codes::e5m2 ? kPair : kPair * bits_ / 8;
        constexpr int kVectors = Cell / kLanes, kChains = Rows > 2 ? 1 : 2;
        Floats totals[Rows][kChains] = {};
        for (Index c = 0; c < span.count / Cell; x += 64) {
            prefetch_ahead(codes);
            BT_UNROLL for (int i = 0; i < 64; i += 32) {
                Floats w[32 / kLanes];
                for (int v = 0; v < 32 / kLanes; v += 2, codes += pair_bytes) read(reader, codes, w + v);
                BT_UNROLL for (int cell = 0; cell < 32 / Cell; ++cell, ++c) {
                    Floats* const cell_w = w + cell * kVectors;
                    for (int v = 0; v < kVectors && HasExtra; ++v)
                        cell_w[v] =
                            Kind == Codes::offset ? cell_w[v] * scales[c] + span.extras[c] : cell_w[v] - span.extras[c];
                    for (int r = 0; r < Rows; ++r) {
                        const float* const cell_x = x + r * width + i + cell * Cell;
                        Floats sum = cell_w[0] * load<Floats>(cell_x);
                        for (int v = 1; v < kVectors; ++v) sum = fma(cell_w[v], load<Floats>(cell_x + v * kLanes), sum);
                        Floats& total = totals[r][(i / Cell + cell) % kChains];
                        total = Kind == Codes::offset ? total + sum : fma(sum, splat(scales[c]), total);
                    }
                }
            }
        }
        for (int r = 0; r < Rows; ++r)
            sums[r] += sum_lanes(kChains == 1 ? totals[r][0] : totals[r][0] + totals[r][kChains - 1]);
    }

  private:
    static BT_INLINE void read(const CodeReader& reader, const Byte* codes, Floats* out) {
        if constexpr (Kind == Codes::integers || Kind == Codes::offset) reader.values<false>(codes, out);
        else if constexpr (Kind == Codes::e5m2) halves_to_floats(reader.unpack(codes), out);
        else reader.raw<Kind == Codes::floats_with_nan>(codes, out);
    }

    CodeReader reader_;
    Activations x_;
    int bits_;
    float unit_;
};

// E4M3 in cells of 32. Moved into place, the fields of a code are a float32 of 2^-120 times its value, subnormals
// included, which takes half the time of a conversion through float16.
class E4m3Dot {
  public:
    static constexpr int kCell = 32;
    static constexpr bool kIsInteger = false;

    explicit E4m3Dot(const Activations& x) : width_(x.width), memory_(x.rows * x.width * Index(sizeof(float))) {
        float* const out = static_cast<float*>(memory_.data);
        for (Index i = 0; i < x.rows * x.width; i += 4 * kLanes) {
            Floats halves[2][2];
            for (int j = 0; j < 2; ++j) {
                const Floats a = load<Floats>(x.data + i + j * kPair),
                             b = load<Floats>(x.data + i + j * kPair + kLanes);
                halves[0][j] = pick<EveryOther<1, 0>>(a, b) * 0x1p96f,
                halves[1][j] = pick<EveryOther<1, 1>>(a, b) * 0x1p96f;
            }
            for (int j = 0; j < 2; ++j) {
                store(out + i + j * kLanes, pick<EveryOther<1, 0>>(halves[j][0], halves[j][1]));
                store(out + i + (j + 2) * kLanes, pick<EveryOther<1, 1>>(halves[j][0], halves[j][1]));
            }
        }
    }

    template <int Rows>
    BT_INLINE void add(const Span& span, Index m, float* sums) const {
        Buffer<float> scales;
        for (Index c = 0; c < span.count / kCell; c += kLanes)
            store(scales + c, load<Floats>(span.scales + c) * 0x1p24f);
        const Byte* codes = span.codes;
        const Index width = width_;
        const float* x = static_cast<const float*>(memory_.data) + m * width + span.first;
        Floats totals[Rows][2] = {};
        Bytes highest{};
        for (Index c = 0; c < span.count / kCell; c += kStep / kCell) {
            BT_UNROLL for (int i = 0; i < kStep; i += sizeof(Bytes), codes += sizeof(Bytes), x += sizeof(Bytes)) {
                if (i % 64 == 0) prefetch_ahead(codes);
                const Halves pairs = load<Halves>(codes);
                highest = max(highest, Bytes(pairs) | 0x80);
                const Words even = Words(low_bytes_times_16(pairs)), odd = Words(Shorts(pairs) >> 4);
                const Words fields[] = {even << 16, odd << 16, even, odd};
                for (int r = 0; r < Rows; ++r) {
                    Floats sum = Floats(fields[0] & 0x87F00000) * load<Floats>(x + r * width);
                    for (int v = 1; v < 4; ++v)
                        sum = fma(Floats(fields[v] & 0x87F00000), load<Floats>(x + r * width + v * kLanes), sum);
                    Floats& total = totals[r][i / (kStep / 2)];
                    total = fma(sum, repeat_each<kCell / 4>(scales + c + i / kCell), total);
                }
            }
        }
        // The exact path takes over if there was a NaN code, or if this thread reads subnormals as zero.
        static const volatile float subnormal = 0x1p-130f;
        totals[0][0] += subnormal == 0 ? splat(kNan) : Floats(Ints(highest == 0xFF) != 0);
        for (int r = 0; r < Rows; ++r) sums[r] += sum_lanes(totals[r][0] + totals[r][1]);
    }

  private:
    Index width_;
    Scratch memory_;  // the activations times 2^96, in the order of `fields`
};
