// Which loop does a product. The thresholds were measured on Zen 3 and, for AVX-512, on Zen 5.

// Calls `body` with the product of each run of at most `most` activation rows.
template <class Body>
BT_INLINE void in_batches(const Product& p, Index most, Body body) {
    if (p.m <= most) return body(p);
    Product part = p;
    const Index rows = divide_up(p.m, divide_up(p.m, most));
    for (Index m = 0; m < p.m; m += rows) {
        part.first_row = p.first_row + m;
        part.m = min(rows, p.m - m);
        body(part);
    }
}

// Weights are then rounded to bfloat16, as those of the dense product are.
BT_INLINE bool takes_bfloat16([[maybe_unused]] const Pool& pool, [[maybe_unused]] const Product& p) {
#ifdef BT_BFLOAT16_PRODUCTS
    return pool.has_bfloat16 && !p.quantized_x && p.x.type == Number::bfloat16 && p.out.type == Number::bfloat16;
#else
    return false;
#endif
}

// Calls `body` with the size of a cell as a constant.
template <class Body>
BT_INLINE auto with_cell(const Cells& cells, Body body) {
    return cells.size == 32 ? body(Constant<32>{}) : body(Constant<16>{});
}

inline void float_gemv(const Pool& pool, const Product& p, const Cells& cells) {
    if (!cells.fit_weight) return exact_gemv(pool, p);
    const auto run = [&](const auto& dot) { dot.could_underflow() ? exact_gemv(pool, p) : gemv(pool, p, cells, dot); };
    with_cell(cells, [&](auto cell) {
        const Operand& op = *p.weight;
        if (op.offset.data) run(FloatDot<Codes::offset, cell>(p, cells));
        else if (op.zero_point.data) run(FloatDot<Codes::zero_point, cell>(p, cells));
        else if (op.element.kind == Element::integer) run(FloatDot<Codes::integers, cell>(p, cells));
        else if (op.element.has_nan_code) run(Float8Dot<4, cell>(p, cells));
        else if (op.element.exponent_bits == 5) run(Float8Dot<5, cell>(p, cells));
        else run(FloatDot<Codes::floats, cell>(p, cells));
    });
}

inline void float_product(const Pool& pool, const Product& p) {
    // Tiles have many outputs, so a few would leave them mostly empty.
    if (!p.transposed && p.k && (p.m <= (kLanes == 8 ? 2 : 1) * kMaxFloatBatch || p.n < 8))
        return in_batches(p, kMaxFloatBatch, [&](const Product& part) { float_gemv(pool, part, Cells(part)); });
#ifdef BT_BFLOAT16_PRODUCTS
    if (takes_bfloat16(pool, p)) return bfloat16_gemm(pool, p);
#endif
    Gemm<Float32Lanes>(pool, p).run();
}

#ifdef BT_INTEGER_PRODUCTS
// These return whether they have done the product.

template <int Planes>
bool integer_gemv(const Pool& pool, const Product& p, const Cells& cells) {
    const auto run = [&](const auto& dot) {
        if (dot.is_accurate) gemv(pool, p, cells, dot);
        return dot.is_accurate;
    };
    return with_cell(cells, [&](auto cell) {
        const int bits = p.weight->element.bits;
        return bits == 8   ? run(IntegerDot<8, cell, 1>(pool, p, cells))
               : bits == 4 ? run(IntegerDot<4, cell, Planes>(pool, p, cells))
                           : run(IntegerDot<2, cell, Planes>(pool, p, cells));
    });
}

#ifdef BT_BYTE_PRODUCTS
template <int Planes>
bool integer_gemm(const Pool& pool, const Product& p, const Cells& cells) {
    return with_cell(cells, [&](auto cell) {
        return p.weight->element.has_lookup ? IntegerGemm<cell, Planes, false>(pool, p, cells).run()
                                            : IntegerGemm<cell, Planes, true>(pool, p, cells).run();
    });
}
#endif

inline bool integer_product(const Pool& pool, const Product& p, const Cells& cells) {
    const Element& e = p.weight->element;
    if (!(e.has_lookup || ByteCodes::suit(e)) || !has_integer_activations(p, cells)) return false;
#ifdef BT_BYTE_PRODUCTS
    if (p.m >= 3 && p.n >= 8)
        return p.quantized_x ? integer_gemm<1>(pool, p, cells)
                             : !takes_bfloat16(pool, p) && integer_gemm<2>(pool, p, cells);
#endif
    if (cells.width <= 16 * kLanes) return false;  // most of a turn would be padding
    // The activations of a part should stay in the second-level cache.
    const Index row_bytes = p.quantized_x && e.has_lookup ? p.k : 2 * p.k;
    in_batches(p, min(max<Index>((1 << 18) / row_bytes, 8), kMaxGemvBatch), [&](const Product& part) {
        const Cells own(part);
        if (!(p.quantized_x ? integer_gemv<1>(pool, part, own) : integer_gemv<2>(pool, part, own)))
            float_product(pool, part);
    });
    return true;
}
#endif

inline void multiply_batch(const Pool& pool, const Product& p) {
    if (p.transposed || !p.k) return float_product(pool, p);
    [[maybe_unused]] const Cells cells(p);
#ifdef BT_BFLOAT16_PRODUCTS
    // It decodes again for every eight rows, which costs little only for some codes.
    const bool is_cheap = p.weight->element.bits == 4 || is_int8(p.weight->element);
    if (takes_bfloat16(pool, p) && cells.fit_weight && p.m >= (is_cheap ? 2 : 3) &&
        p.m <= (is_cheap ? kMaxDotBatch : 16) &&
        with_cell(cells, [&](auto cell) { return bfloat16_dot<cell>(pool, p, cells); }))
        return;
#endif
#ifdef BT_INTEGER_PRODUCTS
    if (cells.fit_weight && integer_product(pool, p, cells)) return;
#endif
    float_product(pool, p);
}

void matmul(const Pool& pool, const Product& p) {
    in_batches(p, kMaxBatch, [&](const Product& part) { multiply_batch(pool, part); });
}
