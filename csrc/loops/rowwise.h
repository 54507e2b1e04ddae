// The kernels that run between a model's matmuls, which ../rowwise.h defines. Each converts a chunk of a row to
// float32, works on it there, and stores it in the output's type.
#pragma once

#include "../rowwise.h"
#include "exp.h"
#include "rows.h"

namespace bt::BT_ISA {
namespace {

BT_INLINE void load_part(const Matrix& m, Index row, Index first, Index count, Bounded<float> out) {
    load_floats(m.type, m.data + row * m.row_stride + first * m.stride, m.stride, count, out);
}

BT_INLINE void store_part(const Matrix& m, Index row, Index first, Index count, Bounded<const float> values) {
    store_floats(m.type, m.data + row * m.row_stride + first * m.stride, m.stride, count, values);
}

// Stores `combine(x, y)` for each vector of the columns from `begin` to `end`. y starts at column 0 of `y_row`.
template <class Combine>
BT_INLINE void combine_row(const RowOp& op, Index row, Index begin, Index end, Index y_row, Combine combine) {
    Buffer<float> x, y;
    for (Index first = begin; first < end; first += kChunk) {
        const Index count = min<Index>(kChunk, end - first);
        store(x + count / kLanes * kLanes, Floats{});
        store(y + count / kLanes * kLanes, Floats{});
        load_part(op.x, row, first, count, x);
        load_part(op.y, y_row, first - begin, count, y);
        for (Index i = 0; i < count; i += kLanes) store(x + i, combine(load<Floats>(x + i), load<Floats>(y + i)));
        store_part(op.out, row, first, count, x);
    }
}

inline void copy_row(const RowOp& op, Index row, Index begin) {
    Buffer<float> x;
    for (Index first = begin; first < op.x.columns; first += kChunk) {
        const Index count = min<Index>(kChunk, op.x.columns - first);
        load_part(op.x, row, first, count, x);
        store_part(op.out, row, first, count, x);
    }
}

inline void norm_row(const RowOp& op, Index row) {
    const Index size = op.y.columns;
    for (Index begin = 0; begin < op.x.columns; begin += size) {
        Buffer<float> x;
        Floats squares{};
        for (Index first = 0; first < size; first += kChunk) {
            const Index count = min<Index>(kChunk, size - first);
            load_part(op.x, row, begin + first, count, x);
            store(x + count, Floats{});
            for (Index i = 0; i < count; i += kLanes) squares = fma(load<Floats>(x + i), load<Floats>(x + i), squares);
        }
        const float factor = 1 / __builtin_sqrtf(sum_lanes(squares) / float(size) + op.epsilon);
        combine_row(op, row, begin, begin + size, 0, [factor](Floats v, Floats weight) { return v * factor * weight; });
    }
}

inline void rotate_row(const RowOp& op, Index row) {
    const Index half = op.y.columns / 2;
    const float* const cosines = reinterpret_cast<const float*>(op.y.data + row * op.y.row_stride);
    const float* const sines = cosines + half;
    const Index end = op.heads * op.head_size;
    const Index together = kChunk / op.head_size * op.head_size;
    Buffer<float> x;
    for (Index first = 0; first < end; first += together) {
        const Index count = min(together, end - first);
        load_part(op.x, row, first, count, x);
        for (float* head = x; head < x + count; head += op.head_size) {
            const auto turn = [&](Index i, auto zero) {
                using T = decltype(zero);
                const T low = load<T>(head + i), high = load<T>(head + half + i);
                store(head + i, low * load<T>(cosines + i) - high * load<T>(sines + i));
                store(head + half + i, high * load<T>(cosines + i) + low * load<T>(sines + i));
            };
            Index i = 0;
            for (; i + kLanes <= half; i += kLanes) turn(i, Floats{});
            BT_ROLLED
            for (; i < half; ++i) turn(i, 0.0f);
        }
        store_part(op.out, row, first, count, x);
    }
    copy_row(op, row, end);
}

inline void gate_row(const RowOp& op, Index row) {
    const Floats limit = splat(op.limit), factor = splat(op.factor), cubic = splat(op.cubic), shift = splat(op.shift);
    combine_row(op, row, 0, op.x.columns, row, [=](Floats x, Floats y) {
        // In this order of operands, min and max keep a NaN.
        x = min(limit, x);
        y = max(-limit, min(limit, y));
        const Floats z = x * fma(cubic * x, x, factor);
        const Floats small = exp(-abs(z));
        return x * ((z < 0 ? small : splat(1.0f)) / (1 + small)) * (y + shift);
    });
}

inline void rowwise(const Pool& pool, const RowOp& op) {
    const Index per_task = divide_up(kTaskElements / 4, op.x.columns);
    for_each_task(pool, divide_up(op.x.rows, per_task), [&](Index task, int) {
        for (Index row = task * per_task; row < min((task + 1) * per_task, op.x.rows); ++row) {
            if (op.kind == RowOp::norm) norm_row(op, row);
            else if (op.kind == RowOp::rotate) rotate_row(op, row);
            else if (op.kind == RowOp::gate) gate_row(op, row);
            else if (!op.y.data) copy_row(op, row, 0);
            else combine_row(op, row, 0, op.x.columns, row, [f = op.factor](Floats x, Floats y) { return x + f * y; });
        }
    });
}

}  // namespace
}  // namespace bt::BT_ISA
