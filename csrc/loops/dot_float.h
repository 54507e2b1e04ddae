// Dot products of a weight row with a few activation rows, decoded in registers and summed in float32.
//
// A row is cut into cells of 16 or 32 elements, each inside one block. Activations are padded with zeros at both
// ends so that cells start where blocks do: a cut block costs nothing. gemv.h drives any class of this shape.

// Elements per turn of a dot loop.
constexpr int kStep = kLanes > 8 ? 8 * kLanes : 64;

// How far ahead codes are fetched, in bytes.
constexpr int kPrefetch = 2048;

// A scale that can take a weight to Inf overflows when multiplied by this, and sends its row to the exact path.
constexpr float kOverflowProbe = 0x1p16f;

BT_INLINE void prefetch_codes(const Byte* codes) { __builtin_prefetch(reinterpret_cast<const void*>(std::uintptr_t(codes) + kPrefetch)); }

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
        const Index width = x_.width, pair_bytes = kPair * bits_ / 8;
        Floats totals[Rows] = {};
        for (Index c = 0; c < span.count / Cell; c += 32 / Cell, x += 32) {
            prefetch_codes(codes);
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
