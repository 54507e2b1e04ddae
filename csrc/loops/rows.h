// Addressing the rows of an operand, and handing work to threads. A part is any array of an operand other than its
// codes: scales, zero points, offsets, and the outer scales, divisors and offsets.
#pragma once

#include "../paths.h"
#include "numbers.h"

namespace bt::BT_ISA {
namespace {

// The least number of elements worth a task of its own.
constexpr Index kTaskElements = 1 << 15;

template <class Body>
void for_each_task(const Pool& pool, Index count, const Body& body) {
    run_tasks(
        pool, count, [](const void* context, Index i, int worker) { (*static_cast<const Body*>(context))(i, worker); },
        &body);
}

BT_INLINE void count_path(Path path) { __atomic_fetch_add(&path_counts[int(path)], 1, __ATOMIC_RELAXED); }

// For paths inside loops, where threads that counted would contend for the cache line. This writes only once.
BT_INLINE void flag_path(Path path) {
    Index* const flag = &path_counts[int(path)];
    if (!__atomic_load_n(flag, __ATOMIC_RELAXED)) __atomic_store_n(flag, 1, __ATOMIC_RELAXED);
}

BT_INLINE Index block_of(const Axis& axis, Index i) {
    return axis.blocks == 1 ? 0 : axis.block == 1 ? i : (i + axis.phase) / axis.block;
}

// Where a row starts in each part of an operand, and in a dense array of the same shape.
struct Row {
    Byte *codes, *scale, *zero_point, *offset, *outer_scale, *outer_divisor, *outer_offset, *dense;
    Index index;

    BT_INLINE Row(const Operand& op, Index row, const Array* array = nullptr) : Row(op, row, array, op.rank) {}
    static BT_INLINE Row of_matrix(const Operand& op, Index row) { return Row(op, row, nullptr, 2); }

  private:
    BT_INLINE Row(const Operand& op, Index row, const Array* array, int rank)
        : codes(op.codes.data),
          scale(op.scale.data),
          zero_point(op.zero_point.data),
          offset(op.offset.data),
          outer_scale(op.outer_scale.data),
          outer_divisor(op.outer_divisor.data),
          outer_offset(op.outer_offset.data),
          dense(array ? array->data : nullptr),
          index(row) {
        for (int dim = rank - 2; dim >= 0; --dim) {
            const Index i = dim ? row % op.grid[dim].size : row;
            const Index block = block_of(op.grid[dim], i);
            if (dim) row /= op.grid[dim].size;
            codes += i * op.codes.stride[dim];
            scale += block * op.scale.stride[dim];
            if (array) dense += i * array->stride[dim];
            if (zero_point) zero_point += block * op.zero_point.stride[dim];
            if (offset) offset += block * op.offset.stride[dim];
            if (outer_scale) outer_scale += block_of(op.outer_grid[dim], i) * op.outer_scale.stride[dim];
            if (outer_divisor) outer_divisor += block_of(op.outer_grid[dim], i) * op.outer_divisor.stride[dim];
            if (outer_offset) outer_offset += block_of(op.outer_grid[dim], i) * op.outer_offset.stride[dim];
        }
    }
};

}  // namespace
}  // namespace bt::BT_ISA
