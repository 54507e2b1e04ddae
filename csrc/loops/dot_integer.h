// Dot products of integer-valued weights with bfloat16 or float16 activations, which are carried as 16-bit integers
// under one power of two per cell.
#ifdef BT_INTEGER_PRODUCTS

class IntegerActivations {
  public:
    IntegerActivations(const Activations& x, int cell, Number type)
        : rows(x.rows),
          width(x.width),
          memory_(rows * width * 2 + (rows * width / cell + kLanes) * Index(sizeof(float))) {
        values = static_cast<std::int16_t*>(memory_.data);
        units_ = reinterpret_cast<float*>(values + rows * width);
        store(units_ + rows * width / cell, Floats{});
        // A third or less of the error that rounding the result to `type` adds anyway.
        const float tolerance = type == Number::bfloat16 ? 0x1p-11f : 0x1p-14f;
        for (Index m = 0; m < rows && is_accurate; ++m) {
            is_accurate =
                cell == 32 ? convert<32>(x.data, m * width, tolerance) : convert<16>(x.data, m * width, tolerance);
        }
    }

    // For each cell of a span, its weight scale times the unit of activation row m.
    template <int Cell>
    BT_INLINE void scale_cells(const Span& span, Index m, float* out) const {
        const float* const units = units_ + (m * width + span.first) / Cell;
        for (Index c = 0; c < span.count / Cell; c += kLanes) {
            store(out + c, load<Floats>(span.scales + c) * kOverflowProbe * load<Floats>(units + c));
        }
    }

    const Index rows, width;
    std::int16_t* values;
    // False if there is NaN, Inf or an extreme exponent, or if outliers would drown the other values of their cells.
    bool is_accurate = true;

  private:
    template <int Cell>
    bool convert(const float* x, Index first, float tolerance) const {
        Floats error{}, energy{};
        for (Index c = first; c < first + width; c += Cell) {
            int amax_bits = 0;
            for (int i = 0; i < Cell; ++i) amax_bits = max(amax_bits, load<int>(x + c + i) & 0x7FFFFFFF);
            // The headroom keeps the rounded high byte at 127 or less.
            const int exponent = amax_bits ? (min(amax_bits, 0x7F000000) + (1 << 16)) >> 23 : 127;
            if (exponent < 127 - 60 || exponent > 127 + 40) return false;
            const Floats unit = power_of_two(splat(exponent - 14)), inverse = power_of_two(splat(254 + 14 - exponent));
            units_[c / Cell] = unit[0] * (1 / kOverflowProbe);
            for (Index i = c; i < c + Cell; i += kLanes) {
                const Floats value = load<Floats>(x + i), rounded = round_even(value * inverse),
                             lost = value - rounded * unit;
                narrow<std::uint16_t>(reinterpret_cast<Byte*>(values + i), truncate(rounded) & 0xFFFF);
                error = fma(lost, lost, error);
                energy += Ints(abs(value)) == amax_bits ? Floats{} : value * value;
            }
        }
        return sum_lanes(error) <= tolerance * tolerance * sum_lanes(energy);
    }

    Scratch memory_;
    float* units_;  // per cell, over kOverflowProbe
};

// Signed 8-bit codes.
template <int Cell>
class ByteDot {
  public:
    static constexpr int kCell = Cell;

    ByteDot(const Element& e, const IntegerActivations& x) : unit_(e.unit), x_(x) {}

    template <int Rows>
    BT_INLINE void add(const Span& span, Index m, float* sums) const {
        Buffer<float> scales[Rows];
        for (int r = 0; r < Rows; ++r) x_.scale_cells<Cell>(span, m + r, scales[r]);
        const Index width = x_.width;
        const std::int16_t* x = x_.values + m * width + span.first;
        const Byte* codes = span.codes;
        Floats totals[Rows][2] = {};
        for (Index c = 0; c < span.count / Cell; c += kStep / Cell, codes += kStep, x += kStep) {
            prefetch_ahead(codes);
            for (int r = 0; r < Rows; ++r) {
                for (int cell = 0; cell < kStep / Cell; ++cell) {
                    Ints dot{};
                    for (int i = cell * Cell; i < (cell + 1) * Cell; i += kPair)
                        dot += dot_shorts(codes + i, x + r * width + i);
                    totals[r][cell % 2] = fma(to_floats(dot), splat(scales[r][c + cell]), totals[r][cell % 2]);
                }
            }
        }
        for (int r = 0; r < Rows; ++r) sums[r] += sum_lanes(totals[r][0] + totals[r][1]) * unit_;
    }

  private:
    float unit_;
    const IntegerActivations& x_;
};

// 4-bit codes. A byte shuffle turns them into small unsigned integers, and activations are split into a high and a
// low byte, so that weights never have to be widened.
template <int Cell, bool HasZeroPoint>
class LookupDot {
  public:
    static constexpr int kCell = Cell;

    LookupDot(const Element& e, const IntegerActivations& x)
        : table_(repeat_table(e.lookup)),
          bias_(e.lookup_bias),
          step_(e.lookup_step),
          x_(x),
          memory_(x.rows * x.width / kStep * Index(sizeof(Step))) {
        for (Index s = 0; s < x.rows * x.width / kStep; ++s) {
            Byte high[2][kStep / 2], low[2][kStep / 2];
            for (int i = 0; i < kStep / 2; ++i) {
                for (int half = 0; half < 2; ++half) {
                    const std::int16_t value = x.values[s * kStep + 2 * i + half];
                    high[half][i] = Byte((value + 128) >> 8), low[half][i] = Byte(value);
                }
            }
            Step& step = static_cast<Step*>(memory_.data)[s];
            for (int half = 0; half < 2; ++half)
                step.high[half] = load<Ints>(high[half]), step.low[half] = load<Ints>(low[half]);
            step.sums = to_floats(step.dot(splat(0x01010101), splat(0x01010101)));
        }
    }

    template <int Rows>
    BT_INLINE void add(const Span& span, Index m, float* sums) const {
        Buffer<float> scales[Rows];
        for (int r = 0; r < Rows; ++r) x_.scale_cells<Cell>(span, m + r, scales[r]);
        const Ints table = table_;
        const Byte* codes = span.codes;
        const Index steps_per_row = x_.width / kStep;
        const Step* steps = static_cast<const Step*>(memory_.data) + m * steps_per_row + span.first / kStep;
        const Floats minus_bias = splat(-bias_);
        Floats totals[Rows] = {};
#pragma GCC unroll 2
        for (Index c = 0; c < span.count / Cell; c += kStep / Cell, codes += kStep / 2, ++steps) {
            prefetch_ahead(codes);
            const Ints packed = load<Ints>(codes);
            const Ints even = look_up(table, packed & 0x0F0F0F0F), odd = look_up(table, packed >> 4 & 0x0F0F0F0F);
            Floats minus_zero = minus_bias;
            if constexpr (HasZeroPoint) minus_zero -= repeat_each<Cell / 8>(span.zero_points + c);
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
    // kStep activations, in the order in which nibbles come out of a vector of codes.
    struct Step {
        Ints high[2], low[2];  // [0] meets the low nibbles
        Floats sums;           // of the eight integers under each 32-bit lane

        BT_INLINE Ints dot(Ints even, Ints odd) const {
            return dot_bytes(even, high[0], odd, high[1], 256) + dot_bytes(even, low[0], odd, low[1], 1);
        }
    };

    Ints table_;
    float bias_, step_;
    const IntegerActivations& x_;
    Scratch memory_;
};

#endif
