// Dot products of 4-bit weights with bfloat16 or float16 activations, in integers.
//
// A byte shuffle turns codes into small unsigned integers. Each cell of activations becomes 16-bit integers under a
// power of two, split into a high and a low byte, so that weights never have to be widened.
#ifdef BT_BYTE_PRODUCTS

// kStep activations, in the order in which nibbles come out of a vector of codes.
struct SplitStep {
    Ints high[2], low[2];  // [0] meets the low nibbles
    Floats sums;           // of the eight integers under each 32-bit lane
};

class SplitActivations {
  public:
    SplitActivations(const Activations& x, int cell, Number type)
        : steps_per_row(x.width / kStep), cells_per_row(x.width / cell), step_memory_(x.rows * steps_per_row * Index(sizeof(SplitStep))),
          unit_memory_((x.rows * cells_per_row + kLanes) * Index(sizeof(float))) {
        steps = static_cast<SplitStep*>(step_memory_.data);
        units = static_cast<float*>(unit_memory_.data);
        store(units + x.rows * cells_per_row, Floats{});
        // A third or less of the error that rounding the result to `type` adds anyway.
        const float tolerance = type == Number::bfloat16 ? 0x1p-11f : 0x1p-14f;
        for (Index m = 0; m < x.rows && is_accurate; ++m) {
            is_accurate = split_row(x.data + m * x.width, cell, tolerance, steps + m * steps_per_row, units + m * cells_per_row);
        }
    }

    const Index steps_per_row, cells_per_row;
    SplitStep* steps;
    float* units;  // per cell, over kOverflowProbe
    // False if there is NaN, Inf or an extreme exponent, or if outliers would drown the other values of their cells.
    bool is_accurate = true;

  private:
    bool split_row(const float* x, int cell, float tolerance, SplitStep* out, float* unit_out) const {
        Floats error{}, energy{};
        for (Index s = 0; s < steps_per_row; ++s) {
            int whole[kStep];
            for (int c = 0; c < kStep; c += cell, x += cell) {
                int amax_bits = 0;
                for (int i = 0; i < cell; ++i) amax_bits = max(amax_bits, load<int>(x + i) & 0x7FFFFFFF);
                // The headroom keeps the high byte at 127 or less.
                const int exponent = amax_bits ? (min(amax_bits, 0x7F000000) + (1 << 16)) >> 23 : 127;
                if (exponent < 127 - 60 || exponent > 127 + 40) return false;
                const Floats unit = power_of_two(splat(exponent - 14)), inverse = power_of_two(splat(254 + 14 - exponent));
                *unit_out++ = unit[0] / kOverflowProbe;
                for (int i = 0; i < cell; i += kLanes) {
                    const Floats value = load<Floats>(x + i), rounded = round_even(value * inverse), lost = value - rounded * unit;
                    store(whole + c + i, truncate(rounded));
                    error = fma(lost, lost, error);
                    energy += Ints(abs(value)) == amax_bits ? Floats{} : value * value;
                }
            }
            Byte high[2][kStep / 2], low[2][kStep / 2];
            for (int i = 0; i < kStep / 2; ++i) {
                for (int half = 0; half < 2; ++half) {
                    high[half][i] = Byte((whole[2 * i + half] + 128) >> 8);
                    low[half][i] = Byte(whole[2 * i + half]);
                }
            }
            SplitStep& step = out[s];
            for (int half = 0; half < 2; ++half) step.high[half] = load<Ints>(high[half]), step.low[half] = load<Ints>(low[half]);
            const Ints ones = splat(0x01010101);
            step.sums = to_floats(dot_bytes(ones, step.high[0], ones, step.high[1], 256) + dot_bytes(ones, step.low[0], ones, step.low[1], 1));
        }
        return sum_lanes(error) <= tolerance * tolerance * sum_lanes(energy);
    }

    Scratch step_memory_, unit_memory_;
};

template <int Cell, bool HasZeroPoint>
class LookupDot {
  public:
    static constexpr int kCell = Cell;

    LookupDot(const Element& e, const SplitActivations& x) : table_(repeat_table(e.lookup)), bias_(e.lookup_bias), step_(e.lookup_step), x_(x) {}

    template <int Rows>
    BT_INLINE void add(const Span& span, Index m, float* sums) const {
        Buffer<float> scales[Rows];
        for (int r = 0; r < Rows; ++r) {
            const float* const units = x_.units + (m + r) * x_.cells_per_row + span.first / Cell;
            for (Index c = 0; c < span.count / Cell; c += kLanes) {
                store(scales[r] + c, load<Floats>(span.scales + c) * kOverflowProbe * load<Floats>(units + c));
            }
        }
        const Ints table = table_;
        const Byte* codes = span.codes;
        const Index steps_per_row = x_.steps_per_row;
        const SplitStep* steps = x_.steps + m * steps_per_row + span.first / kStep;
        const Floats minus_bias = splat(-bias_);
        Floats totals[Rows] = {};
#pragma GCC unroll 2
        for (Index c = 0; c < span.count / Cell; c += kStep / Cell, codes += kStep / 2, ++steps) {
            prefetch_codes(codes);
            const Ints packed = load<Ints>(codes);
            const Ints even = look_up(table, packed & 0x0F0F0F0F), odd = look_up(table, packed >> 4 & 0x0F0F0F0F);
            Floats minus_zero = minus_bias;
            if constexpr (HasZeroPoint) minus_zero -= repeat_each<Cell / 8>(span.zero_points + c);
            for (int r = 0; r < Rows; ++r) {
                const SplitStep& x = steps[r * steps_per_row];
                const Ints dot = dot_bytes(even, x.high[0], odd, x.high[1], 256) + dot_bytes(even, x.low[0], odd, x.low[1], 1);
                // Exact: every term is an integer below 2^24.
                const Floats centered = fma(minus_zero, x.sums, to_floats(dot));
                totals[r] = fma(centered, repeat_each<Cell / 8>(scales[r] + c), totals[r]);
            }
        }
        for (int r = 0; r < Rows; ++r) sums[r] += sum_lanes(totals[r]) * step_;
    }

  private:
    Ints table_;
    float bias_, step_;
    const SplitActivations& x_;
};

#endif
