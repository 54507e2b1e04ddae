// Products with a few activation rows, which are bound by reading the weights once.

constexpr int kMaxGemvBatch = 12;

class Gemv {
  public:
    Gemv(const Pool& pool, const Product& p)
        : pool_(pool),
          p_(p),
          op_(*p.weight),
          axis_(op_.grid[1]),
          decode_(op_),
          cell_(axis_.blocks == 1 || axis_.block % 32 == 0 ? 32 : 16),
          lead_(axis_.blocks == 1 ? op_.start : axis_.phase % cell_),
          width_(round_up(lead_ + p.k, kStep)),
          memory_((p.m * width_ + kLanes) * Index(sizeof(float))) {
        float* const x = static_cast<float*>(memory_.data);
        for (Index m = 0; m < p.m; ++m) {
            float* const row = x + m * width_;
            load_activations(p, m, 0, p.k, row + lead_);
            for (Index i = 0; i < lead_; ++i) row[i] = 0;
            for (Index i = lead_ + p.k; i < width_; ++i) row[i] = 0;
        }
        x_ = {x, p.m, width_};
    }

    void run() const {
        const bool has_cells = (axis_.blocks == 1 || axis_.block % 16 == 0) &&
                               (op_.start - lead_) * op_.element.bits % 8 == 0 && op_.outer_grid[1].blocks == 1 &&
                               !op_.offset.data;
        if (!has_cells) return for_each_row([](const Row&, float*) { return false; });
        if (op_.zero_point.data) cell_ == 32 ? choose_dot<32, true>() : choose_dot<16, true>();
        else cell_ == 32 ? choose_dot<32, false>() : choose_dot<16, false>();
    }

  private:
    // Elements summed in one set of accumulators. It bounds both the buffers and the rounding error.
    static constexpr Index kSpan = 8192;
    static constexpr Index kMaxRows = 256;  // per task

    template <int Cell, bool HasZeroPoint>
    void choose_dot() const {
        const Element& e = op_.element;
        const bool is_int8 = e.flip == 0x80 && e.bias == 128;
#ifdef BT_INTEGER_PRODUCTS
        if (p_.x.type != Number::float32 && (e.has_lookup || (is_int8 && !HasZeroPoint))) {
            const IntegerActivations x(x_, Cell, p_.x.type);
            if (x.is_accurate)
                return is_int8 ? run_fused(ByteDot<Cell>(e, x)) : run_fused(LookupDot<Cell, HasZeroPoint>(e, x));
        }
#endif
        if (is_int8) run_fused(FloatDot<Codes::int8, Cell, HasZeroPoint>(e, x_));
        else if (e.kind == Element::integer) run_fused(FloatDot<Codes::integers, Cell, HasZeroPoint>(e, x_));
        else if (e.has_nan_code && Cell == 32) run_fused(E4m3Dot(x_));
        else if (e.has_nan_code) run_fused(FloatDot<Codes::floats_with_nan, 16, false>(e, x_));
        else run_fused(FloatDot<Codes::floats, Cell, false>(e, x_));
    }

    template <class Dot>
    void run_fused(const Dot& dot) const {
        const int bits = op_.element.bits;
        const Index shift = (op_.start - lead_) * bits / 8;
        // The 4- and 8-bit loops that matter most read no further than they decode.
        const Index reach = shift + width_ * bits / 8 + (bits == 8 ? 0 : Unpacker::kReach);
        for_each_row([&](const Row& row, float* sums) {
            // Padding reads the neighbouring rows' codes and multiplies them by zero. The buffer's ends have none.
            if (row.codes - op_.codes.data < -shift || op_.codes_end - row.codes < reach) return false;
            Buffer<float> scales, zero_points;
            for (Index first = 0; first < width_; first += kSpan) {
                const Span span{row.codes + shift + first * bits / 8, scales, zero_points, first,
                                min(kSpan, width_ - first)};
                load_cells<Dot::kCell>(span, scales, [&](Index block, Index count, float* out) {
                    load_scales(op_, row, 0, block, count, out);
                });
                if (row.zero_point) {
                    load_cells<Dot::kCell>(span, zero_points, [&](Index block, Index count, float* out) {
                        load_part(op_, op_.zero_point, row.zero_point, block, count, out);
                    });
                }
                Index m = 0;
                for (; m + 4 <= p_.m; m += 4) dot.template add<4>(span, m, sums + m);
                if (p_.m & 2) dot.template add<2>(span, m, sums + m), m += 2;
                if (p_.m & 1) dot.template add<1>(span, m, sums + m);
            }
            bool finite = true;
            for (Index m = 0; m < p_.m; ++m) finite &= is_finite(sums[m]);
            return finite;
        });
    }

    // A per-block part for each cell of a span, through `load_blocks(first, count, out)`. Cells beyond the row get
    // zeros.
    template <int Cell, class Load>
    BT_INLINE void load_cells(const Span& span, float* out, Load load_blocks) const {
        const Index first = span.first / Cell, cells = divide_up(min(span.count, lead_ + p_.k - span.first), Cell);
        if (axis_.block == Cell && axis_.blocks > 1) {
            load_blocks(first, cells, out);
        } else {
            const Index per_block = axis_.blocks == 1 ? width_ : axis_.block / Cell;
            const Index cell = first + (axis_.blocks == 1 ? 0 : axis_.phase / Cell), block = cell / per_block;
            Buffer<float> values;
            load_blocks(block, (cell + cells - 1) / per_block - block + 1, values);
            spread(values, per_block, cell % per_block, cells, out);
        }
        if (cells < span.count / Cell) store(out + cells, Floats{});
    }

    // `fused(row, sums)` adds a row's products to zeroed sums, or returns false. Then the row is decoded, which suits
    // every grid and treats NaN and Inf as a dense product does.
    template <class Fused>
    BT_INLINE void for_each_row(const Fused& fused) const {
        const Index per_task = min(round_up(divide_up(2 * kTaskElements, width_ * p_.m), 16), kMaxRows);
        for_each_task(pool_, divide_up(p_.n, per_task), [&](Index task, int) {
            float results[kMaxGemvBatch][kMaxRows + kLanes];
            const Index first = task * per_task, count = min(per_task, p_.n - first);
            for (Index i = 0; i < count; ++i) {
                const Row row(op_, first + i);
                float sums[kMaxGemvBatch] = {};
                if (!fused(row, sums)) decoded_dot(row, sums);
                for (Index m = 0; m < p_.m; ++m) results[m][i] = sums[m];
            }
            for (Index m = 0; m < p_.m; ++m) finish(p_, m, first, count, results[m]);
        });
    }

    __attribute__((noinline)) void decoded_dot(const Row& row, float* sums) const {
        double totals[kMaxGemvBatch] = {};
        Buffer<float> w;
        for (Index first = 0; first < p_.k; first += kChunk) {
            const Index count = min<Index>(kChunk, p_.k - first);
            decode_(row, first, count, w);
            for (Index m = 0; m < p_.m; ++m) {
                const float* const x = x_.data + m * width_ + lead_ + first;
                Floats parts[4] = {};
                Index i = 0;
                for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
                    for (int v = 0; v < 4; ++v)
                        parts[v] = fma(load<Floats>(w + i + v * kLanes), load<Floats>(x + i + v * kLanes), parts[v]);
                }
                totals[m] += sum_lanes((parts[0] + parts[1]) + (parts[2] + parts[3]));
                for (; i < count; ++i) totals[m] += w[i] * x[i];
            }
        }
        for (Index m = 0; m < p_.m; ++m) sums[m] = float(totals[m]);
    }

    const Pool& pool_;
    const Product& p_;
    const Operand& op_;
    const Axis axis_;
    const Decoder decode_;
    const int cell_;
    const Index lead_, width_;  // zeros before the activations, and their padded length
    Scratch memory_;
    Activations x_;
};

inline void gemv(const Pool& pool, const Product& p) { Gemv(pool, p).run(); }
