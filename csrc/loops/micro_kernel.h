// What the GEMM kernels share: splitting a batch among calls of a micro-kernel, and prefetching from inside one. A
// micro-kernel is the innermost loop, which keeps the sums of a small block of outputs in registers.
#pragma once

#include "numbers.h"

namespace bt::BT_ISA {
namespace {

// Prefetches the weights that a task will need next, a little in each iteration of a micro-kernel, so that the memory
// traffic overlaps the arithmetic.
struct Lookahead {
    std::uintptr_t at = 0;
    std::uintptr_t step = 0;

    BT_INLINE void operator()() { __builtin_prefetch(reinterpret_cast<const void*>(at += step), 0, 2); }

    // Covers the `rows` weight rows that follow the `rows` rows from `first`, in the given number of iterations.
    static Lookahead after(const Operand& op, Index first, Index rows, Index iterations) {
        const Index stride = op.codes.stride[0];
        if (stride > 2 * op.columns) return {std::uintptr_t(op.codes.data), 0};
        return {std::uintptr_t(op.codes.data) + (first + rows) * stride,
                std::uintptr_t(min<Index>(divide_up(rows * stride, iterations), 64))};
    }
};

// Calls `body` with `count`, which is from 1 to Most, as a compile-time constant.
template <int Most, class Body>
BT_INLINE void with_constant(Index count, Body body) {
    if constexpr (Most > 1) {
        if (count < Most) return with_constant<Most - 1>(count, body);
    }
    body(Constant<Most>{});
}

// Splits `count` rows into runs of at most Most, as evenly as possible, and calls `body(first, length)` for each. The
// length is a compile-time constant.
template <int Most, class Body>
BT_INLINE void in_runs(Index count, Body body) {
    for (Index first = 0, runs = divide_up(count, Most); runs; --runs) {
        const Index length = divide_up(count - first, runs);
        with_constant<Most>(length, [&](auto tag) { body(first, tag); });
        first += length;
    }
}

}  // namespace
}  // namespace bt::BT_ISA
