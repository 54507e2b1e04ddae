// Dot products of a weight row with a few activation rows, decoded in registers and summed in float32.
//
// A row is cut into cells of 16 or 32 elements, each inside one block. Activations are padded with zeros at both
// ends so that cells start where blocks do: a cut block costs nothing. gemv.h drives any class of this shape.

// Elements per turn of a dot loop.
constexpr int kStep = kLanes > 8 ? 8 * kLanes : 64;

// A scale that can take a weight to Inf overflows when multiplied by this, and sends its row to the exact path.
constexpr float kOverflowProbe = 0x1p16f;

// Some cells of one weight row.
struct Span {
    const Byte* codes;
    const float *scales, *zero_points;  // per cell
    Index first, count;                 // in padded elements; multiples of kStep
};

// Padded float32 activations.
struct Activations {
    const float* data;
    Index rows, width;
};

enum class Codes { floats, floats_with_nan, integers, int8 };

template <Codes Kind, int Cell, bool HasZeroPoint>
class FloatDot {
  public:
    static constexpr int kCell = Cell;

    FloatDot(const Element& e, const Activations& x) : reader_(e, 0), x_(x), bits_(e.bits) {
        unit_ = Kind == Codes::int8 ? e.unit : Kind == Codes::integers ? 1 : reader_.unit[0];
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
        const Index width = x_.width, pair_bytes = Kind == Codes::int8 ? kPair : kPair * bits_ / 8;
        Floats totals[Rows] = {};
        for (Index c = 0; c < span.count / Cell; c += 32 / Cell, x += 32) {
            prefetch_ahead(codes);
            Floats w[32 / kLanes];
            for (int v = 0; v < 32 / kLanes; v += 2, codes += pair_bytes) read(reader, codes, w + v);
            for (int cell = 0; cell < 32 / Cell; ++cell) {
                constexpr int kVectors = Cell / kLanes;
                Floats* const cell_w = w + cell * kVectors;
                if constexpr (HasZeroPoint) {
                    for (int v = 0; v < kVectors; ++v) cell_w[v] -= span.zero_points[c + cell];
                }
                for (int r = 0; r < Rows; ++r) {
                    const float* const cell_x = x + r * width + cell * Cell;
                    Floats sum = cell_w[0] * load<Floats>(cell_x);
                    for (int v = 1; v < kVectors; ++v) sum = fma(cell_w[v], load<Floats>(cell_x + v * kLanes), sum);
                    totals[r] = fma(sum, splat(scales[c + cell]), totals[r]);
                }
            }
        }
        for (int r = 0; r < Rows; ++r) sums[r] += sum_lanes(totals[r]);
    }

  private:
    static BT_INLINE void read(const CodeReader& reader, const Byte* codes, Floats* out) {
        if constexpr (Kind == Codes::int8) {
            out[0] = load_vector<Number::int8>(codes);
            out[1] = load_vector<Number::int8>(codes + kLanes);
        } else if constexpr (Kind == Codes::integers) reader.values<false>(codes, out);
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

    explicit E4m3Dot(const Activations& x) : width_(x.width), memory_(x.rows * x.width * Index(sizeof(float))) {
        float* const out = static_cast<float*>(memory_.data);
        for (Index i = 0; i < x.rows * x.width; i += 4 * kLanes) {
            for (int lane = 0; lane < kLanes; ++lane) {
                for (int byte = 0; byte < 4; ++byte)
                    out[i + byte * kLanes + lane] = x.data[i + 4 * lane + byte] * 0x1p96f;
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
        for (Index c = 0; c < span.count / kCell; c += 2) {
            prefetch_ahead(codes);
            for (int i = 0; i < 2 * kCell; i += sizeof(Bytes), codes += sizeof(Bytes), x += sizeof(Bytes)) {
                const Halves pairs = load<Halves>(codes);
                highest = max(highest, Bytes(pairs) | 0x80);
                const Words even = Words(low_bytes_times_16(pairs)), odd = Words(Shorts(pairs) >> 4);
                const Words fields[] = {even << 16, odd << 16, even, odd};
                for (int r = 0; r < Rows; ++r) {
                    Floats sum = Floats(fields[0] & 0x87F00000) * load<Floats>(x + r * width);
                    for (int v = 1; v < 4; ++v)
                        sum = fma(Floats(fields[v] & 0x87F00000), load<Floats>(x + r * width + v * kLanes), sum);
                    totals[r][i / kCell] = fma(sum, splat(scales[c + i / kCell]), totals[r][i / kCell]);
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
