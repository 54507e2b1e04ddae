// The GEMV kernel, for one activation row or a few: out[m, n] = sum over k of x[m, k] * weight[n, k].
//
// Such a matmul is bound by memory, so the kernel reads each weight row once, as it lies in memory, and decodes it in
// registers. Vector lanes run along k, and are added up at the end of a row. Each quarter of the weight's rows is one
// of the streams that streams.h interleaves, and a task takes the same range of rows from each quarter:
//
//   weight rows   |     stream 0     |     stream 1     |     stream 2     |     stream 3     |
//   task 0        |###               |###               |###               |###               |
//   task 1        |   ###            |   ###            |   ###            |   ###            |
//
// The arithmetic is in a DotLoop: FloatDot, Float8Dot or IntegerDot.
#pragma once

#include "cells.h"
#include "fallback.h"
#include "streams.h"

namespace bt::BT_ISA {
namespace {

// A long row is multiplied in spans of at most this many elements, each with totals of its own.
constexpr Index kMaxSpan = 16384;

// The most bytes that a dot loop reads past the codes that it uses.
constexpr Index kCodeSlack = 64;

// The four streams always advance together. One that has run out of rows reads these zeros.
constexpr Byte kNoCodes[kMaxSpan + kCodeSlack] = {};

template <int Cell>
class Gemv {
  public:
    Gemv(const Product& p, const Cells& cells, const DotLoop& dot)
        : p_(p),
          op_(*p.weight),
          cells_(cells),
          dot_(dot),
          span_(min<Index>(kMaxAdditions * dot.shape.per_addition, kMaxSpan)),
          width_(round_up(cells.padded_k, dot.shape.step)),
          row_bytes_(width_ * op_.element.bits / 8 + dot.shape.overread),
          row_cells_(has_flat_parts() ? op_.grid[1].blocks * op_.grid[1].block / Cell : 0),
          group_(row_cells_ ? max<Index>(kGroupCells / row_cells_, 1) : 1) {}

    void run(const Pool& pool) const {
        BT_ASSERT(p_.m <= kMaxGemvBatch && dot_.shape.overread <= kCodeSlack && span_ % dot_.shape.step == 0);
        // Streams that lie a large power of two apart would compete for the same sets of the caches.
        const Index quarter = divide_up(p_.n, kStreams) | (p_.n > 1024);
        const Index per_task = min(round_up(divide_up(2 * kTaskElements, kStreams * width_ * p_.m), kLanes), kMaxRows);
        for_each_task(pool, divide_up(quarter, per_task), [&](Index task, int) {
            Stream streams[kStreams];
            const Index first = task * per_task;
            const Index count = min(per_task, quarter - first);
            for (int s = 0; s < kStreams; ++s) {
                Stream& stream = streams[s];
                stream.first = s * quarter + first;
                stream.count = min(count, p_.n - stream.first);
                for (Index m = 0; m < p_.m; ++m) {
                    for (Index i = 0; i < count; i += kLanes) store(stream.sums[m] + i, Floats{});
                }
                for (Index i = 0; p_.m == 1 && i < round_up(count, kLanes); ++i) stream.lanes[i] = Floats{};
            }
            for (Index i = 0; i < count; i += group_) {
                for (Index k = 0; k < width_; k += span_) {
                    const Index end = min(i + group_, count);
                    const Index length = min(span_, width_ - k);
                    p_.m == 1 ? multiply<true>(streams, i, end, k, length)
                              : multiply<false>(streams, i, end, k, length);
                }
            }
            for (Stream& stream : streams) {
                if (stream.count <= 0) break;
                for (Index i = 0; p_.m == 1 && i < count; i += kLanes)
                    store(stream.sums[0] + i, fold_each(stream.lanes + i, [](Floats a, Floats b) { return a + b; }));
                recompute_non_finite(p_, stream.first, stream.count, stream.sums[0], kSumsStride);
                for (Index m = 0; m < p_.m; ++m) write_results(p_, m, stream.first, stream.count, stream.sums[m]);
            }
        });
    }

  private:
    // A longer chain of additions could exceed the bound on rounding errors that docs/performance.md gives.
    static constexpr Index kMaxAdditions = 128;
    static constexpr Index kMaxRows = 32;  // of a stream, in one task
    static constexpr Index kSumsStride = kMaxRows + kVectorSlack;
    static constexpr Index kGroupCells = 1024;  // the most cells of several rows whose scales are loaded together
    static_assert(kGroupCells <= kChunk && kStreams == 4);
    static_assert(kMaxSpan / Cell + kCellSlack <= Buffer<float>::kSize);

    struct Stream {
        float sums[kMaxGemvBatch][kSumsStride];
        // With one activation row, the lanes are added up only at the end, and for many weight rows at once. Short rows
        // would otherwise spend much of their time waiting for that chain of additions.
        Floats lanes[kMaxRows];
        Index first, count;  // rows
    };

    // Whether the scales and extras of consecutive rows each form one array with a value for every one, two or four
    // cells. If so, those of several rows can be loaded together.
    bool has_flat_parts() const {
        const Axis& axis = op_.grid[1];
        const bool is_small = axis.block == Cell || axis.block == 2 * Cell || axis.block == 4 * Cell;
        return is_small && axis.phase < Cell && axis.blocks > 1 && width_ <= span_ && cells_.parts.are_flat();
    }

    // Loads the scales and extras for `count` elements from k, of `rows` rows from n.
    BT_INLINE void load_parts(Parts& parts, Index n, Index rows, Index k, Index count) const {
        const Row row = Row::of_matrix(op_, n);
        const bool has_extras = row.offset || row.zero_point;
        if (k == 0) cells_.parts.prefetch(row, rows, rows);
        Index cells = count / Cell;
        if (rows == 1) {
            cells_.scales<Cell>(row, k, count, parts.scales);
            if (has_extras) cells_.extras<Cell>(row, k, count, parts.extras);
        } else {
            // A row's padding gets the next row's scales. That is harmless, because the activations there are zero.
            const Index per_block = op_.grid[1].block / Cell;
            const auto load_cells = [&](Bounded<float> out, auto load_blocks) {
                Buffer<float> values;
                load_blocks(per_block == 1 ? out : Bounded<float>(values));
                if (per_block > 1) spread(values, per_block, 0, rows * row_cells_, out);
                store(out + rows * row_cells_, Floats{});
            };
            load_cells(parts.scales, [&](Bounded<float> to) { cells_.parts.of_rows<true>(row, rows, to); });
            if (has_extras)
                load_cells(parts.extras, [&](Bounded<float> to) { cells_.parts.of_rows<false>(row, rows, to); });
            cells += (rows - 1) * row_cells_;
        }
        dot_.prepare(parts.scales, cells);
    }

    // Multiplies `count` elements from k, in the rows of each stream from `first_row` to `end_row`.
    template <bool Single>
    __attribute__((noinline)) void multiply(Stream* streams, Index first_row, Index end_row, Index k,
                                            Index count) const {
        Parts parts[kStreams];
        Byte staged[kStreams][sizeof kNoCodes];  // for rows whose padding lies outside the buffer
        const Index stride = op_.codes.stride[0];
        const Index batch = Single ? 1 : p_.m;
        bool is_regular = true;
        for (int s = 0; s < kStreams; ++s) {
            const Index n = streams[s].first + first_row;
            const Index rows = min(end_row, streams[s].count) - first_row;
            if (rows < end_row - first_row) parts[s] = {};
            if (rows > 0) load_parts(parts[s], n, rows, k, count);
            is_regular &= rows == end_row - first_row && cells_.can_read(n * stride, (rows - 1) * stride + row_bytes_);
        }
        Rows rows{{}, parts, 0, k, count, batch};
        const auto start_of = [&](int s, Index i) { return (streams[s].first + i) * stride; };
        const Index skipped = cells_.code_offset + (k >> 3) * op_.element.bits;
        for (Index i = first_row; i < end_row; ++i, rows.first_cell += row_cells_) {
            if (is_regular && i > first_row) {
                for (const Byte*& codes : rows.codes) codes += stride;
            } else {
                BT_ROLLED
                for (int s = 0; s < kStreams; ++s) {
                    if (i >= streams[s].count) {
                        rows.codes[s] = kNoCodes;
                    } else if (cells_.can_read(start_of(s, i), row_bytes_)) {
                        rows.codes[s] = op_.codes.data + (start_of(s, i) + skipped);
                    } else {
                        const Index bytes = (count >> 3) * op_.element.bits + kCodeSlack;
                        copy_codes_or_zeros(op_, start_of(s, i) + skipped, bytes, staged[s]);
                        rows.codes[s] = staged[s];
                    }
                }
            }
            // The dot loops load the scales of a step as a whole vector.
            BT_ASSERT(rows.first_cell + count / Cell + kVectorSlack <= Buffer<float>::kSize);
            Totals totals;
            dot_.add(rows, totals);
            if constexpr (Single) {
                for (int s = 0; s < kStreams; ++s) streams[s].lanes[i] += totals[s][0];
            } else {
                for (Index m = 0; m < batch; ++m) {
                    const Floats sums = sums_of_four(totals[0][m], totals[1][m], totals[2][m], totals[3][m]);
                    for (int s = 0; s < kStreams; ++s) streams[s].sums[m][i] += sums[s];
                }
            }
        }
    }

    const Product& p_;
    const Operand& op_;
    const Cells& cells_;
    const DotLoop& dot_;
    const Index span_;               // the elements that are multiplied at a time
    const Index width_, row_bytes_;  // the elements of a padded row, and the bytes that are read for it
    const Index row_cells_;          // in the blocks of a row, if the parts are flat
    const Index group_;              // rows whose parts are loaded together
};

__attribute__((noinline)) inline void gemv(const Pool& pool, const Product& p, const Cells& cells, const DotLoop& dot) {
    count_path(dot.shape.path);
    cells.size == 32 ? Gemv<32>(p, cells, dot).run(pool) : Gemv<16>(p, cells, dot).run(pool);
}

// A GEMV that uses the decoding fallback for every row. It serves grids that cannot be divided into cells, and
// activations with which the dot loops could underflow.
inline void decoding_gemv(const Pool& pool, const Product& p) {
    count_path(Path::gemv_decoding);
    const Decoder decode(*p.weight);
    BT_ASSERT(p.m <= kMaxGemvBatch);
    const Index size = p.m * p.k + kVectorSlack;
    const Scratch memory(size * Index(sizeof(float)));
    const Bounded<float> x = bounded(static_cast<float*>(memory.data), size);
    for (Index m = 0; m < p.m; ++m) load_activations(p, m, 0, p.k, x + m * p.k);
    const auto activations = [&](Index m, Index first, Index) { return x + m * p.k + first; };
    constexpr Index kRows = 32;
    for_each_task(pool, divide_up(p.n, kRows), [&](Index task, int) {
        float sums[kMaxGemvBatch][kRows + kVectorSlack];
        const Index first = task * kRows;
        const Index count = min(kRows, p.n - first);
        for (Index i = 0; i < count; ++i)
            decoding_dot(decode, Row::of_matrix(*p.weight, first + i), p.k, p.m, activations, sums[0] + i,
                         kRows + kVectorSlack);
        for (Index m = 0; m < p.m; ++m) write_results(p, m, first, count, sums[m]);
    });
}

}  // namespace
}  // namespace bt::BT_ISA
