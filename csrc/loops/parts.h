// Loading the scale and the extra of each block as float32, with their outer factors applied:
//
//   scale = (scale * outer_scale) / outer_divisor        extra = zero_point, or offset * outer_offset
//
// The outer grid may change along a row, as in a K-quant or a join of NVFP4 tensors. The loops do not notice, as long
// as it is nested, which means that every block lies inside one outer block. For outer blocks of four, after a cut:
//
//   blocks            | 0 | 1 | 2 | 3 | 4 | 5 | 6 | 7 |
//   outer blocks  |       0       |       1       |   2
//                 |<->| shift     |<---- run ---->|
#pragma once

#include "rows.h"

namespace bt::BT_ISA {
namespace {

class BlockParts {
  public:
    // Stands for the outer block in which each block lies. The grid must then be nested.
    static constexpr Index kOwnOuter = -1;

    explicit BlockParts(const Operand& op)
        : op_(op), dim_(op.rank - 1), extras_(op.offset.data ? op.offset : op.zero_point) {
        const Axis& axis = op.grid[dim_];
        const Axis& outer = op.outer_grid[dim_];
        if (outer.blocks <= 1) return;
        const Index edge = outer.block - outer.phase + axis.phase;
        is_nested = edge % axis.block == 0 && (outer.blocks == 2 || outer.block % axis.block == 0);
        run_ = outer.block % axis.block == 0 ? outer.block / axis.block : axis.blocks;
        shift_ = run_ - edge / axis.block;
        if (run_ > kLongestRun || (run_ & (run_ - 1))) return;
        log_run_ = __builtin_ctzll(run_);
        for (int i = 0; i < run_ + kLanes; ++i) places_[i] = i >> log_run_;
    }

    bool is_nested = true;

    // Loads the scales of `count` blocks of a row, from block `first`. Writes whole vectors.
    BT_INLINE void scales(const Row& row, Index first, Index count, Bounded<float> out, Index outer = kOwnOuter) const {
        load_times(op_.scale, row.scale, op_.outer_scale, row.outer_scale, {first, count, outer}, out);
        if (row.outer_divisor) divide(row.outer_divisor, {first, count, outer}, out);
    }

    // The same for the zero points or the offsets.
    BT_INLINE void extras(const Row& row, Index first, Index count, Bounded<float> out, Index outer = kOwnOuter) const {
        load_times(extras_, row.offset ? row.offset : row.zero_point, op_.outer_offset, row.outer_offset,
                   {first, count, outer}, out);
    }

    // Whether each part of a matrix continues from one row to the next, or is the same for all rows.
    bool are_flat() const {
        const Index blocks = op_.grid[1].blocks;
        const Index outer_blocks = op_.outer_grid[1].blocks;
        const auto is_flat = [](const Array& part, Index count) {
            return !part.data || part.stride[0] == count * part.stride[1];
        };
        if (op_.grid[0].block != 1 || !is_flat(op_.scale, blocks) || !is_flat(extras_, blocks)) return false;
        if (!run_ || op_.outer_grid[0].blocks == 1) return op_.outer_grid[0].blocks == 1;
        return op_.outer_grid[0].block == 1 && shift_ == 0 && blocks == outer_blocks * run_ &&
               is_flat(op_.outer_scale, outer_blocks) && is_flat(op_.outer_offset, outer_blocks) &&
               is_flat(op_.outer_divisor, outer_blocks);
    }

    // Loads the scales, or else the extras, of `rows` whole rows from `row`, one after another. The parts must be flat.
    template <bool Scales>
    BT_INLINE void of_rows(Row row, Index rows, Bounded<float> out) const {
        // Outer factors that change along a row, but that all rows share, start again with each row.
        const Index together = run_ && op_.outer_grid[0].blocks == 1 ? 1 : rows;
        const Index count = together * op_.grid[1].blocks;
        for (Index i = 0; i < rows; i += together, out += count) {
            Scales ? scales(row, 0, count, out) : extras(row, 0, count, out);
            row.scale += op_.scale.stride[0];
            if (row.offset) row.offset += op_.offset.stride[0];
            if (row.zero_point) row.zero_point += op_.zero_point.stride[0];
        }
    }

    // Prefetches the parts of `rows` rows of a matrix, which start `ahead` rows after `row` and need not exist. Rows
    // that share their parts with their neighbours need no prefetching.
    BT_INLINE void prefetch(const Row& row, Index ahead, Index rows) const {
        if (op_.grid[0].block != 1) return;
        const auto fetch = [=](const Array& part, const Byte* start, Index blocks) __attribute__((always_inline)) {
            if (!start) return;
            const Index bytes = rows * min(part.stride[0], blocks * part.stride[1]);
            // The bytes need not start at a cache line, so they may reach into one more.
            for (Index byte = 0; byte < bytes + 63; byte += 64)
                prefetch_ahead<2>(start, ahead * part.stride[0] + byte);
        };
        fetch(op_.scale, row.scale, op_.grid[1].blocks);
        if (extras_.type != Number::high_nibble)
            fetch(extras_, row.offset ? row.offset : row.zero_point, op_.grid[1].blocks);
        if (!run_ || op_.outer_grid[0].block != 1) return;
        fetch(op_.outer_scale, row.outer_scale, op_.outer_grid[1].blocks);
        fetch(op_.outer_offset, row.outer_offset, op_.outer_grid[1].blocks);
        fetch(op_.outer_divisor, row.outer_divisor, op_.outer_grid[1].blocks);
    }

  private:
    static constexpr int kLongestRun = 64;  // that `places_` serves

    struct Blocks {
        Index first, count, outer;
    };

    BT_INLINE void load_times(const Array& part, const Byte* row, const Array& outer_part, const Byte* outer_row,
                              Blocks blocks, Bounded<float> out) const {
        const Index stride = part.stride[dim_];
        if (outer_row) multiply(part.type, row + blocks.first * stride, stride, outer_part, outer_row, blocks, out);
        else load_floats(part.type, row + blocks.first * stride, stride, blocks.count, out);
    }

    // An outer part's value for each of some blocks. Block i has values[(i + phase) >> log_run].
    struct Factors {
        const float* values;
        const int* places;  // i >> log_run, for i up to mask + kLanes
        Index phase, mask;
        int log_run;

        // For the vector of blocks from i.
        BT_INLINE Floats operator()(Index i) const {
            i += phase;
            return Floats(permute(load<Ints>(values + (i >> log_run)), load<Ints>(places + (i & mask))));
        }
    };

    __attribute__((noinline)) void multiply(Number type, const Byte* from, Index stride, const Array& outer_part,
                                            const Byte* outer_row, Blocks blocks, Bounded<float> out) const {
        Buffer<float> values;
        const Factors factors = load_factors(outer_part, outer_row, blocks, values);
        // Scales of one byte under whole outer blocks are the usual case, and need no addresses to be computed.
        const auto whole_vectors = [&](auto tag) __attribute__((always_inline)) {
            const Ints first = load<Ints>(factors.places);
            const Ints step = splat(kLanes >> factors.log_run);
            const float* next = factors.values;
            for (Index i = 0; i < blocks.count; next += kLanes) {
                const Ints outer = load<Ints>(next);
                const Index end = min(i + (kLanes << factors.log_run), blocks.count);
                for (Ints places = first; i < end; i += kLanes, places += step)
                    store(out + i, load_vector<decltype(tag)::type>(from + i) * Floats(permute(outer, places)));
            }
        };
        if (stride == 1 && blocks.count % kLanes == 0 && factors.phase == 0 && factors.mask < kLanes) {
            if (type == Number::uint8) return whole_vectors(Tag<Number::uint8>{});
            if (type == Number::int8) return whole_vectors(Tag<Number::int8>{});
            if (type == Number::low_nibble) return whole_vectors(Tag<Number::low_nibble>{});
            if (type == Number::high_nibble) return whole_vectors(Tag<Number::high_nibble>{});
            if (type == Number::e4m3) return whole_vectors(Tag<Number::e4m3>{});
        }
        load_floats(type, from, stride, blocks.count, out, [factors](Index i, Floats v) { return v * factors(i); });
    }

    __attribute__((noinline)) void divide(const Byte* divisors, Blocks blocks, Bounded<float> out) const {
        Buffer<float> values;
        const Factors factors = load_factors(op_.outer_divisor, divisors, blocks, values);
        for (Index i = 0; i < blocks.count; i += kLanes) store(out + i, load<Floats>(out + i) / factors(i));
    }

    BT_INLINE Factors load_factors(const Array& part, const Byte* row, Blocks blocks, Buffer<float>& values) const {
        static constexpr int kFirstLane[kMaxLanes] = {};
        static constexpr int kOwnLane[kMaxLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
        BT_ASSERT(blocks.count <= kChunk && (is_nested || blocks.outer != kOwnOuter));
        const Index stride = part.stride[dim_];
        if (!run_ || blocks.outer != kOwnOuter) {
            const Byte* const at = row + max<Index>(blocks.outer, 0) * stride;
            if (part.type == Number::float32) store(values, splat(load<float>(at)));
            else load_floats(part.type, at, stride, 1, values);
            return {values, kFirstLane, 0, 0, __builtin_ctz(kChunk)};  // one run covers all blocks
        }
        const Index position = blocks.first + shift_;
        if (log_run_ >= 0) {
            const Index phase = position & (run_ - 1);
            const Index count = ((phase + blocks.count - 1) >> log_run_) + 1;
            load_floats(part.type, row + (position >> log_run_) * stride, stride, count, values);
            return {values, places_, phase, run_ - 1, log_run_};
        }
        Buffer<float> per_outer;
        const Index phase = position % run_;
        load_floats(part.type, row + position / run_ * stride, stride, divide_up(phase + blocks.count, run_),
                    per_outer);
        spread(per_outer, run_, phase, blocks.count, values);
        return {values, kOwnLane, 0, 0, 0};
    }

    const Operand& op_;
    const int dim_;
    const Array& extras_;
    Index run_ = 0;                                 // blocks in an outer block, or 0 if a row has only one outer block
    Index shift_ = 0;                               // blocks that the first outer block lacks
    int log_run_ = -1;                              // if the run is a short power of two
    alignas(64) int places_[kLongestRun + kLanes];  // then i / run_
};

}  // namespace
}  // namespace bt::BT_ISA
