// The first and the last step of every matmul kernel: loading activations, and writing results.
#pragma once

#include "decode.h"

namespace bt::BT_ISA {
namespace {

// The most activation rows that a kernel takes at a time.
constexpr Index kMaxBatch = 512;

// Writes `count` results of output row m, from column n. It applies alpha, beta and the bias in float32, and then
// rounds once to the output's type. It overwrites `sums`.
inline void write_results(const Product& p, Index m, Index n, Index count, Bounded<float> sums) {
    BT_ASSERT(count <= kChunk);
    BT_ASSERT_ROOM(sums, round_up(count, kLanes));
    m += p.first_row;
    if (p.alpha != 1) {
        for (Index i = 0; i < count; i += kLanes) store(sums + i, load<Floats>(sums + i) * p.alpha);
    }
    if (p.bias.data) {
        Buffer<float> bias;
        load_floats(p.bias.type, p.bias.data + m * p.bias.stride[0] + n * p.bias.stride[1], p.bias.stride[1], count,
                    bias);
        for (Index i = 0; i < count; i += kLanes)
            store(sums + i, load<Floats>(sums + i) + load<Floats>(bias + i) * p.beta);
    }
    store_floats(p.out.type, p.out.data + m * p.out.stride[0] + n * p.out.stride[1], p.out.stride[1], count, sums);
}

__attribute__((noinline)) inline void decode_activations(const Operand& x, Index m, Index k, Index count, float* out) {
    const Decoder decode(x);
    const Row row(x, m);
    Buffer<float> values;
    for (Index i = 0; i < count; i += kChunk) {
        decode(row, k + i, min<Index>(kChunk, count - i), values);
        __builtin_memcpy(out + i, values, std::size_t(min<Index>(kChunk, count - i)) * sizeof(float));
    }
}

// Calls `body(m)` for each activation row, on several threads if there is enough work.
template <class Body>
void for_each_row_task(const Pool& pool, const Product& p, const Body& body) {
    const Index per_task = divide_up(kTaskElements / 4, p.k + 1);
    for_each_task(pool, divide_up(p.m, per_task), [&](Index task, int) {
        for (Index m = task * per_task; m < min(p.m, (task + 1) * per_task); ++m) body(m);
    });
}

// Loads `count` activations of row m, from column k, as float32. Writes whole vectors.
BT_INLINE void load_activations(const Product& p, Index m, Index k, Index count, Bounded<float> out) {
    BT_ASSERT_ROOM(out, round_up(count, kLanes));
    m += p.first_row;
    if (p.quantized_x) return decode_activations(*p.quantized_x, m, k, count, out);
    load_floats(p.x.type, p.x.data + m * p.x.stride[0] + k * p.x.stride[1], p.x.stride[1], count, out);
}

}  // namespace
}  // namespace bt::BT_ISA
