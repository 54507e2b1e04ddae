// Whole rows to a dense array.

void dequantize(const Pool& pool, const Operand& op, const Index* index, Index rows, const Array& out) {
    const Decoder decode(op);
    const Index chunks = divide_up(op.columns, kChunk), stride = out.stride[op.rank - 1];
    const Index per_task = kTaskElements / min<Index>(op.columns, kChunk);
    for_each_task(pool, divide_up(rows * chunks, per_task), [&](Index task, int) {
        Buffer<float> values;
        for (Index i = task * per_task, end = min(i + per_task, rows * chunks); i < end;) {
            const Index r = i / chunks;
            const Row row(op, index ? index[r] : r, &out);
            Byte* const to = index ? out.data + r * out.stride[0] : row.dense;
            for (Index first = i % chunks * kChunk; first < op.columns && i < end; first += kChunk, ++i) {
                const Index count = min<Index>(kChunk, op.columns - first);
                decode(row, first, count, values);
                store_floats(out.type, to + first * stride, stride, count, values);
            }
        }
    });
}
