// Dot products of integer-valued weights with integer activations, in the shape that dot_float.h describes.
#ifdef BT_INTEGER_PRODUCTS

template <int Cell>
class IntegerActivations {
  public:
    IntegerActivations(const Product& p, const Cells& cells)
        : rows(p.m),
          width(cells.width),
          memory_(rows * width * 2 + (rows * width / Cell + 2 * kLanes) * Index(sizeof(float))) {
        values = static_cast<std::int16_t*>(memory_.data);
        units_ = reinterpret_cast<float*>(values + rows * width);
        for (Index m = 0; m < rows && is_accurate; ++m) {
            IntegerRow<Cell> row(p, cells, m);
            for (Index first = 0; first < width; first += kChunk) {
                const Index at = m * width + first, count = min<Index>(kChunk, width - first);
                Buffer<float> units;
                row.convert(first, count, values + at, units);
                __builtin_memcpy(units_ + at / Cell, units, std::size_t(count / Cell) * sizeof(float));
            }
            is_accurate = row.is_accurate();
        }
        store(units_ + rows * width / Cell, Floats{});
    }

    // For each cell of a span, its weight scale times the unit of activation row m.
    BT_INLINE void scale_cells(const Span& span, Index m, float* out) const {
        const float* const units = units_ + (m * width + span.first) / Cell;
        for (Index c = 0; c < span.count / Cell; c += kLanes) {
            store(out + c, load<Floats>(span.scales + c) * kOverflowProbe * load<Floats>(units + c));
        }
    }

    const Index rows, width;
    std::int16_t* values;
    bool is_accurate = true;

  private:
    Scratch memory_;
    float* units_;
};

enum class Signs { twos_complement, magnitude, zero_point };

// 8-bit codes, widened to meet the activations.
template <int Cell, Signs Kind>
class ByteDot {
  public:
    static constexpr int kCell = Cell;
    static constexpr bool kIsInteger = true;

    ByteDot(const Element& e, const IntegerActivations<Cell>& x) : codes_(e), x_(x) {}

    template <int Rows>
    BT_INLINE void add(const Span& span, Index m, float* sums) const {
        Buffer<float> scales[Rows];
        for (int r = 0; r < Rows; ++r) x_.scale_cells(span, m + r, scales[r]);
        const Index width = x_.width;
        const std::int16_t* x = x_.values + m * width + span.first;
        const Byte* codes = span.codes;
        const Shorts flip = Shorts{} + std::int16_t(std::int8_t(codes_.flip));
        const float bias = float(codes_.bias);
        Floats totals[Rows][2] = {};
        for (Index c = 0; c < span.count / Cell; c += kStep / Cell, codes += kStep, x += kStep) {
            BT_UNROLL for (int i = 0; i < kStep; i += kRun) {
                if (i % 64 == 0) prefetch_ahead(codes + i);
                Shorts zero{};
                if constexpr (Kind == Signs::zero_point) {
                    const Ints low = truncate(repeat_each<Cell / 2>(span.extras + c + i / Cell) + bias) & 0xFFFF;
                    zero = Shorts(low | low << 16);
                }
                Ints dots[Rows] = {};
                BT_UNROLL for (int j = i; j < i + kRun; j += kPair) {
                    Shorts w = widen_bytes(codes + j);
                    if constexpr (Kind == Signs::zero_point) w = (w ^ flip) - zero;
                    if constexpr (Kind == Signs::magnitude) w = w < 0 ? -128 - w : w;
                    for (int r = 0; r < Rows; ++r) dots[r] += dot_shorts(w, load<Shorts>(x + r * width + j));
                }
                for (int r = 0; r < Rows; ++r) {
                    Floats& total = totals[r][i / kRun % 2];
                    total = fma(to_floats(dots[r]), repeat_each<Cell / 2>(scales[r] + c + i / Cell), total);
                }
            }
        }
        for (int r = 0; r < Rows; ++r) sums[r] += sum_lanes(totals[r][0] + totals[r][1]) * codes_.unit;
    }

  private:
    static constexpr int kRun = Cell > kPair ? Cell : kPair;  // elements between conversions to float

    ByteCodes codes_;
    const IntegerActivations<Cell>& x_;
};

// 4-bit codes. A byte shuffle turns them into small unsigned integers, and activations are split into planes of bytes,
// so that weights never have to be widened.
template <int Cell, bool HasZeroPoint, int Planes>
class LookupDot {
  public:
    static constexpr int kCell = Cell;
    static constexpr bool kIsInteger = true;

    LookupDot(const Element& e, const IntegerActivations<Cell>& x)
        : table_(repeat_table(e.lookup)),
          bias_(e.lookup_bias),
          step_(e.lookup_step),
          x_(x),
          memory_(x.rows * x.width / kCodes * Index(sizeof(Step))) {
        for (Index s = 0; s < x.rows * x.width / kCodes; ++s) {
            Step& step = static_cast<Step*>(memory_.data)[s];
            const std::int16_t *const left = x.values + s * kCodes, *const right = left + kCodes / 2;
            for (int plane = 0; plane < Planes; ++plane) {
                const Bytes a = Bytes(plane ? plane_of<true>(left) : plane_of<false>(left));
                const Bytes b = Bytes(plane ? plane_of<true>(right) : plane_of<false>(right));
                step.even[plane] = Ints(pick<EveryOther<1, 0>>(a, b)),
                step.odd[plane] = Ints(pick<EveryOther<1, 1>>(a, b));
            }
            step.sums = to_floats(step.dot(splat(0x01010101), splat(0x01010101)));
        }
    }

    template <int Rows>
    BT_INLINE void add(const Span& span, Index m, float* sums) const {
        Buffer<float> scales[Rows];
        for (int r = 0; r < Rows; ++r) x_.scale_cells(span, m + r, scales[r]);
        const Ints table = table_;
        const Byte* codes = span.codes;
        const Index steps_per_row = x_.width / kCodes;
        const Step* steps = static_cast<const Step*>(memory_.data) + m * steps_per_row + span.first / kCodes;
        const Floats minus_bias = splat(-bias_);
        Floats totals[Rows] = {};
#pragma GCC unroll 2
        for (Index c = 0; c < span.count / Cell; c += kCodes / Cell, codes += kCodes / 2, ++steps) {
            prefetch_ahead(codes);
            const Ints packed = load<Ints>(codes);
            const Ints even = look_up(table, packed & 0x0F0F0F0F), odd = look_up(table, packed >> 4 & 0x0F0F0F0F);
            Floats minus_zero = minus_bias;
            if constexpr (HasZeroPoint) minus_zero -= repeat_each<Cell / 8>(span.extras + c);
            for (int r = 0; r < Rows; ++r) {
                const Step& x = steps[r * steps_per_row];
                // Exact: every term is an integer below 2^24.
                const Floats centered = fma(minus_zero, x.sums, to_floats(x.dot(even, odd)));
                totals[r] = fma(centered, repeat_each<Cell / 8>(scales[r] + c), totals[r]);
            }
        }
        for (int r = 0; r < Rows; ++r) sums[r] += sum_lanes(totals[r]) * step_;
    }

  private:
    static constexpr int kCodes = 8 * kLanes;  // in a vector

    // kCodes activations, in the order in which nibbles come out of a vector of codes.
    struct Step {
        Ints even[Planes], odd[Planes];  // the low plane first
        Floats sums;                     // of the eight integers under each 32-bit lane

        BT_INLINE Ints dot(Ints low_nibbles, Ints high_nibbles) const {
            Ints sum{};
            if constexpr (Planes == 2) sum = dot_bytes<false>(sum, low_nibbles, even[1], high_nibbles, odd[1]) << 8;
            return dot_bytes<false>(sum, low_nibbles, even[0], high_nibbles, odd[0]);
        }
    };

    Ints table_;
    float bias_, step_;
    const IntegerActivations<Cell>& x_;
    Scratch memory_;
};

#endif
