// Products with a few activation rows that contract across the operand's rows: each row is decoded, scaled by an
// activation and added up.

constexpr int kMaxTransposedBatch = 8;

inline void gemv_transposed(const Pool& pool, const Product& p) {
    constexpr Index kDepth = 128;  // rows summed before they join the total, which bounds the rounding error
    constexpr Index kRowsAhead = 4;
    const Operand& op = *p.weight;
    const Decoder decode(op);
    const Index width = min<Index>(round_up(divide_up(p.n, 2 * pool.threads), 128), p.m > 4 ? kChunk / 2 : kChunk);
    for_each_task(pool, divide_up(p.n, width), [&](Index task, int) {
        const Index first = task * width, count = min(width, p.n - first), padded = round_up(count, kLanes);
        Buffer<float> totals[kMaxTransposedBatch], sums[kMaxTransposedBatch], w;
        float x[kMaxTransposedBatch][kDepth + kLanes];
        for (Index m = 0; m < p.m; ++m) __builtin_memset(totals[m], 0, padded * sizeof(float));
        for (Index k = 0; k < p.k; k += kDepth) {
            const Index depth = min(kDepth, p.k - k);
            for (Index m = 0; m < p.m; ++m) {
                load_activations(p, m, k, depth, x[m]);
                __builtin_memset(sums[m], 0, padded * sizeof(float));
            }
            for (Index i = 0; i < depth; ++i) {
                const Row row(op, k + i);
                if (k + i + kRowsAhead < p.k) {
                    const Byte* const ahead = row.codes + kRowsAhead * op.codes.stride[0] + first * op.element.bits / 8;
                    for (Index byte = 0; byte < count * op.element.bits / 8; byte += 64)
                        __builtin_prefetch(ahead + byte);
                }
                auto add_to = [&](Index m) {
                    return [sum = sums[m].data, factor = splat(x[m][i])](Index at, Floats values) {
                        store(sum + at, fma(values, factor, load<Floats>(sum + at)));
                    };
                };
                if (p.m == 1 && decode.stream(row, first, count, add_to(0))) continue;
                decode(row, first, count, w);
                for (Index m = 0; m < p.m; ++m) {
                    const auto add = add_to(m);
                    for (Index at = 0; at < count; at += kLanes) add(at, load<Floats>(w + at));
                }
            }
            for (Index m = 0; m < p.m; ++m) {
                for (Index at = 0; at < padded; ++at) totals[m][at] += sums[m][at];
            }
        }
        for (Index m = 0; m < p.m; ++m) finish(p, m, first, count, totals[m]);
    });
}
