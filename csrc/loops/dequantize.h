// Dequantizes rows of an operand into a dense array: out[r, c] = value of (index ? index[r] : r, c).
//
// Each row is cut into chunks, and a task takes a run of consecutive chunks. Lanes keep the order of the elements, as
// decode.h shows. Values go from registers straight to the output if its elements are adjacent and `Decoder::stream`
// accepts the chunk, and through a float32 buffer otherwise.
//
//   row 0   | chunk 0 | chunk 1 | 2 |       a chunk:  | low | high | low | high | ...
//   row 1   | chunk 3 | chunk 4 | 5 |                   `-- a pair of vectors
#pragma once

#include "decode.h"

namespace bt::BT_ISA {
namespace {

template <Number Type>
void dequantize_as(const Pool& pool, const Operand& op, const Index* index, Index rows, const Array& out) {
    const Decoder decode(op);
    const Index chunks = divide_up(op.columns, kChunk);
    const Index stride = out.stride[op.rank - 1];
    const Index per_task = kTaskElements / min<Index>(op.columns, kChunk);
    for_each_task(pool, divide_up(rows * chunks, per_task), [&](Index task, int) {
        Buffer<float> values;
        for (Index i = task * per_task, end = min(i + per_task, rows * chunks); i < end;) {
            const Index r = i / chunks;
            const Row row(op, index ? index[r] : r, index ? nullptr : &out);
            Byte* const start = index ? out.data + r * out.stride[0] : row.dense;
            for (Index first = i % chunks * kChunk; first < op.columns && i < end; first += kChunk, ++i) {
                const Index count = min<Index>(kChunk, op.columns - first);
                Byte* const to = start + first * stride;
                auto write = [to](Index at, Floats low, Floats high) {
                    for (int byte = 0; byte < kPair * Tag<Type>::size; byte += 64)
                        prefetch_ahead(to + at * Tag<Type>::size + byte);
                    store_vector<Type>(to + at * Tag<Type>::size, low);
                    store_vector<Type>(to + (at + kLanes) * Tag<Type>::size, high);
                };
                if (stride == Tag<Type>::size && decode.stream<true>(row, first, count, write)) continue;
                flag_path(Path::dequantize_buffered);
                decode(row, first, count, values);
                store_floats(Type, to, stride, count, values);
            }
        }
    });
}

inline void dequantize(const Pool& pool, const Operand& op, const Index* index, Index rows, const Array& out) {
    count_path(Path::dequantize);
    if (out.type == Number::float32) dequantize_as<Number::float32>(pool, op, index, rows, out);
    else if (out.type == Number::bfloat16) dequantize_as<Number::bfloat16>(pool, op, index, rows, out);
    else dequantize_as<Number::float16>(pool, op, index, rows, out);
}

// The same for numbers that are dense already.
inline void convert(Number from_type, const void* from, Number to_type, void* to, Index count) {
    const Index from_size = from_type == Number::float32 ? 4 : 2, to_size = to_type == Number::float32 ? 4 : 2;
    Buffer<float> values;
    for (Index first = 0; first < count; first += kChunk) {
        const Index length = min<Index>(kChunk, count - first);
        load_floats(from_type, static_cast<const Byte*>(from) + first * from_size, from_size, length, values);
        store_floats(to_type, static_cast<Byte*>(to) + first * to_size, to_size, length, values);
    }
}

}  // namespace
}  // namespace bt::BT_ISA
