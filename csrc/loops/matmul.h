// Which loop does a product. The thresholds were measured on Zen 5.

// Calls `body` with the product of each run of at most `most` activation rows.
template <class Body>
BT_INLINE void in_batches(const Product& p, Index most, Body body) {
    if (p.m <= most) return body(p);
    Product part = p;
    const Index rows = divide_up(p.m, divide_up(p.m, most));
    for (Index m = 0; m < p.m; m += rows) {
        part.first_row = p.first_row + m, part.m = min(rows, p.m - m);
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

#ifdef BT_INTEGER_PRODUCTS
template <int Planes>
bool integer_gemm(const Pool& pool, const Product& p, const Cells& cells) {
    if (p.weight->element.has_lookup) {
        return cells.size == 32 ? IntegerGemm<32, Planes, false>(pool, p, cells).run()
                                : IntegerGemm<16, Planes, false>(pool, p, cells).run();
    }
    if constexpr (kHasWideDot || Planes == 1) {
        return cells.size == 32 ? IntegerGemm<32, Planes, true>(pool, p, cells).run()
                                : IntegerGemm<16, Planes, true>(pool, p, cells).run();
    }
    return false;
}

// Whether it has done the product.
inline bool try_integer_gemm(const Pool& pool, const Product& p, const Cells& cells) {
    const Operand& op = *p.weight;
    const bool suits = op.element.has_lookup || ByteCodes::suit(op.element);
    if (!suits || !cells.fit_weight || !has_integer_activations(p, cells)) return false;
    if (p.quantized_x) return integer_gemm<1>(pool, p, cells);
    return !takes_bfloat16(pool, p) && integer_gemm<2>(pool, p, cells);
}
#endif

inline void multiply_batch(const Pool& pool, const Product& p) {
    if (!p.transposed && p.k) {
        const Cells cells(p);
#ifdef BT_BFLOAT16_PRODUCTS
        // It decodes again for every eight rows, which costs little only for some codes.
        const bool is_cheap = p.weight->element.bits == 4 || is_int8(p.weight->element);
        if (takes_bfloat16(pool, p) && cells.fit_weight && p.m >= (is_cheap ? 2 : 3) &&
            p.m <= (is_cheap ? kMaxDotBatch : 16))
            return cells.size == 32 ? bfloat16_dot<32>(pool, p, cells) : bfloat16_dot<16>(pool, p, cells);
#endif
        // Tiles have many outputs, so a few would leave them mostly empty.
        const bool is_narrow = p.m < 3 || p.n < 8;
#ifdef BT_INTEGER_PRODUCTS
        if (!is_narrow && try_integer_gemm(pool, p, cells)) return;
#endif
        if (is_narrow || p.m <= kMaxGemvBatch) {
            return in_batches(p, kMaxGemvBatch, [&](const Product& part) { Gemv(pool, part, Cells(part)).run(); });
        }
    }
#ifdef BT_BFLOAT16_PRODUCTS
    if (takes_bfloat16(pool, p)) return Gemm<Bfloat16Lanes>(pool, p).run();
#endif
    Gemm<Float32Lanes>(pool, p).run();
}

void matmul(const Pool& pool, const Product& p) {
    in_batches(p, kMaxBatch, [&](const Product& part) { multiply_batch(pool, part); });
}
