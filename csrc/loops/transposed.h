// A float32 copy, with adjacent values along its rows, of an array whose values are adjacent along its columns.
//
// A task takes a strip of columns that fills one cache line in each row of the copy. It reads those columns as
// sequential streams, and transposes a square of vectors at a time.
#pragma once

#include "rows.h"

namespace bt::BT_ISA {
namespace {

class TransposedCopy {
  public:
    // `values` has the shape of `op`, whose matrices must have at least kLanes rows.
    TransposedCopy(const Pool& pool, const Array& values, const Operand& op)
        : pitch_((round_up(op.columns, kStrip) | kStrip) * 4), memory_(op.rows * pitch_) {
        const int last = op.rank - 1;
        array.data = static_cast<Byte*>(memory_.data);
        array.type = Number::float32;
        array.stride[last] = 4;
        for (Index dim = last - 1, bytes = pitch_; dim >= 0; bytes *= op.grid[dim--].size) array.stride[dim] = bytes;

        const Index rows = op.grid[last - 1].size;
        const Index strips = divide_up(op.columns, kStrip);
        const Index count = op.rows / rows * strips;
        const Index per_task = divide_up(kTaskElements, rows * kStrip);
        for_each_task(pool, divide_up(count, per_task), [&](Index task, int) {
            for (Index i = task * per_task; i < min((task + 1) * per_task, count); ++i) {
                const Index row = i / strips * rows;
                const Index first = i % strips * kStrip;
                const Byte* const matrix = Row(op, row, &values).dense;
                const Byte* from[kStrip];  // spare columns repeat the last one
                for (int j = 0; j < kStrip; ++j)
                    from[j] = matrix + min(first + j, op.columns - 1) * values.stride[last];
                Byte* const to = array.data + row * pitch_ + first * 4;
                const Index next = kStrip * values.stride[last];
                if (values.type == Number::float32) copy_strip<Number::float32>(from, next, rows, to);
                else if (values.type == Number::bfloat16) copy_strip<Number::bfloat16>(from, next, rows, to);
                else copy_strip<Number::float16>(from, next, rows, to);
            }
        });
    }

    Array array;

  private:
    static constexpr int kStrip = 16;

    // Meanwhile it prefetches the strip that lies `next` bytes further.
    template <Number Type>
    void copy_strip(const Byte* const* from, Index next, Index rows, Byte* to) const {
        const Index pitch = pitch_;
        for (Index step = 0; step < rows; step += kLanes) {
            const Index row = min(step, rows - kLanes);
            const Index offset = row * Tag<Type>::size;
            for (int j = 0; offset % 64 == 0 && j < kStrip; ++j) prefetch_ahead<2>(from[j] + offset, next);
            for (int j = 0; j < kStrip; j += kLanes) {
                transpose([&](int i) { return Ints(load_vector<Type>(from[j + i] + offset)); },
                          [&](int i, Ints vector) { store(to + (row + i) * pitch + j * 4, vector); });
            }
        }
    }

    const Index pitch_;  // in bytes: an odd number of cache lines, so that the rows fall into different cache sets
    const Scratch memory_;
};

}  // namespace
}  // namespace bt::BT_ISA
