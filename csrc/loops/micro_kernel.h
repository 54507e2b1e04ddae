// What the GEMM kernels share: splitting a batch among micro-kernels, and prefetching from inside one.
#pragma once

#include "numbers.h"

namespace bt::BT_ISA {
namespace {

// Memory that a task will need next, fetched a little in each turn of a loop that computes.
struct Lookahead {
    std::uintptr_t at = 0;
    std::uintptr_t step = 0;

    BT_INLINE void operator()() { __builtin_prefetch(reinterpret_cast<const void*>(at += step), 0, 2); }

    // For the rows that follow `rows` rows from `first`, in as many turns.
    static Lookahead after(const Operand& op, Index first, Index rows, Index turns) {
        const Index stride = op.codes.stride[0];
        if (stride > 2 * op.columns) return {std::uintptr_t(op.codes.data), 0};
        return {std::uintptr_t(op.codes.data) + (first + rows) * stride,
                std::uintptr_t(min<Index>(divide_up(rows * stride, turns), 64))};
    }
};

template <int Most, class Body>
BT_INLINE void with_constant(Index count, Body body) {
    if constexpr (Most > 1) {
        if (count < Most) return with_constant<Most - 1>(count, body);
    }
    body(Constant<Most>{});
}

// Calls `body(first, length)` for runs of at most Most rows, as even as can be. The length is a constant.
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
