// Products with a few activation rows, which are bound by reading the weights once.

constexpr int kMaxGemvBatch = 8;

class Gemv {
  public:
    Gemv(const Pool& pool, const Product& p, const Cells& cells)
        : pool_(pool),
          p_(p),
          op_(*p.weight),
          cells_(cells),
          decode_(op_),
          memory_((p.m * cells.width + kLanes) * Index(sizeof(float))) {
        float* const x = static_cast<float*>(memory_.data);
        for (Index m = 0; m < p.m; ++m) cells.activations(m, 0, cells.width, x + m * cells.width);
        x_ = {x, p.m, cells.width};
    }

    void run() const {
        if (!cells_.fit_weight) return for_each_row([](const Row&, float*) { return false; });
        if (op_.zero_point.data || op_.offset.data) cells_.size == 32 ? choose_dot<32, true>() : choose_dot<16, true>();
        else cells_.size == 32 ? choose_dot<32, false>() : choose_dot<16, false>();
    }

  private:
    // Elements summed in one set of accumulators. It bounds both the buffers and the rounding error.
    static constexpr Index kSpan = 8192;
    static constexpr Index kMaxRows = 256;  // per task

    template <int Cell, bool HasExtra>
    void choose_dot() const {
        const Element& e = op_.element;
#ifdef BT_INTEGER_PRODUCTS
        const bool has_nibbles = e.has_lookup && e.bits == 4, has_bytes = ByteCodes::suit(e) && !op_.offset.data;
        if ((has_nibbles || has_bytes) && has_integer_activations(p_, cells_)) {
            const IntegerActivations<Cell> x(p_, cells_);
            if (x.is_accurate) {
                if (has_nibbles && p_.quantized_x) return run_fused(LookupDot<Cell, HasExtra, 1>(e, x));
                if (has_nibbles) return run_fused(LookupDot<Cell, HasExtra, 2>(e, x));
                if (HasExtra) return run_fused(ByteDot<Cell, Signs::zero_point>(e, x));
                if (is_int8(e)) return run_fused(ByteDot<Cell, Signs::twos_complement>(e, x));
                return run_fused(ByteDot<Cell, Signs::magnitude>(e, x));
            }
        }
#endif
        if (op_.offset.data) run_fused(FloatDot<Codes::offset, Cell, true>(e, x_));
        else if (e.kind == Element::integer) run_fused(FloatDot<Codes::integers, Cell, HasExtra>(e, x_));
        else if (e.has_nan_code && Cell == 32) run_fused(E4m3Dot(x_));
        else if (e.has_nan_code) run_fused(FloatDot<Codes::floats_with_nan, 16, false>(e, x_));
        else if (e.exponent_bits == 5) run_fused(FloatDot<Codes::e5m2, Cell, false>(e, x_));
        else run_fused(FloatDot<Codes::floats, Cell, false>(e, x_));
    }

    template <class Dot>
    void run_fused(const Dot& dot) const {
        const int bits = op_.element.bits;
        const Index shift = cells_.shift, width = cells_.width;
        for_each_row([&](const Row& row, float* sums) {
            if (!cells_.can_read(row)) return false;
            Buffer<float> scales, extras;
            for (Index first = 0; first < width; first += kSpan) {
                const Span span{row.codes + shift + first * bits / 8, scales, extras, first, min(kSpan, width - first)};
                prefetch_ahead(row.scale, 512);
                prefetch_ahead(row.scale, 576);
                cells_.scales<Dot::kCell>(op_, row, first, span.count, scales);
                if (row.zero_point || row.offset) cells_.extras<Dot::kCell>(row, first, span.count, extras);
                if (row.offset && Dot::kIsInteger) offsets_to_zero_points(scales, extras, span.count / Dot::kCell);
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

    // `fused(row, sums)` adds a row's products to zeroed sums, or returns false to have it done exactly.
    template <class Fused>
    BT_INLINE void for_each_row(const Fused& fused) const {
        const Index per_task = min(round_up(divide_up(2 * kTaskElements, cells_.width * p_.m), 16), kMaxRows);
        const auto activations = [x = x_, lead = cells_.lead](Index m, Index first, Index) {
            return x.data + m * x.width + lead + first;
        };
        for_each_task(pool_, divide_up(p_.n, per_task), [&](Index task, int) {
            float results[kMaxGemvBatch][kMaxRows + kLanes];
            const Index first = task * per_task, count = min(per_task, p_.n - first);
            for (Index i = 0; i < count; ++i) {
                const Row row = Row::of_matrix(op_, first + i);
                float sums[kMaxGemvBatch] = {};
                if (!fused(row, sums)) exact_dot(decode_, row, p_.k, p_.m, activations, sums, 1);
                for (Index m = 0; m < p_.m; ++m) results[m][i] = sums[m];
            }
            for (Index m = 0; m < p_.m; ++m) finish(p_, m, first, count, results[m]);
        });
    }

    const Pool& pool_;
    const Product& p_;
    const Operand& op_;
    const Cells& cells_;
    const Decoder decode_;
    Scratch memory_;
    Activations x_;
};
