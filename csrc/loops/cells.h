// How products cut the contracted dim of a weight: into cells of 16 or 32 elements, each inside one block.
// Activations are padded with zeros at both ends so that cells start where blocks do: a cut block costs nothing.
#pragma once

#include "decode.h"
#include "epilogue.h"

namespace bt::BT_ISA {
namespace {

// Elements per turn of a dot loop.
constexpr int kStep = 8 * kLanes > 64 ? 8 * kLanes : 64;

// The room that `Cells::per_cell` needs after one value per cell. One vector of zeros covers all cells of padding.
constexpr int kCellSlack = kSpreadSlack;
static_assert(kCellSlack >= kVectorSlack && kStep / 16 <= kLanes);

// A scale that can take a weight to Inf overflows when multiplied by this, and sends its row to the exact path.
constexpr float kOverflowProbe = 0x1p16f;

class Cells {
  public:
    explicit Cells(const Product& p) : p_(p), op_(*p.weight), axis_(op_.grid[1]) {
        size = axis_.blocks == 1 || axis_.block % 32 == 0 ? 32 : 16;
        // Cells should also lie inside the blocks of quantized activations.
        for (const int candidate : {size, 16}) {
            const Index padding = axis_.blocks == 1 ? op_.start : axis_.phase % candidate;
            const bool aligns =
                p.quantized_x && are_inside(p.quantized_x->grid[p.quantized_x->rank - 1], candidate, padding);
            if (aligns || candidate == size) {
                size = candidate;
                lead = padding;
            }
            if ((fit_activations = aligns)) break;
        }
        width = round_up(lead + p.k, kStep);
        shift = (op_.start - lead) * op_.element.bits / 8;
        fit_weight = are_inside(axis_, size, lead) && (op_.start - lead) * op_.element.bits % 8 == 0 &&
                     op_.outer_grid[1].blocks == 1;
    }

    int size;
    Index lead, width;  // zeros before the activations, and their padded length
    Index shift;        // bytes from the start of a row of codes to its first cell
    bool fit_weight, fit_activations;

    // Padding reads the neighbouring rows' codes and multiplies them by zero. The buffer's ends have none.
    BT_INLINE bool can_read(Index row_start, Index bytes) const {
        return row_start + shift >= 0 && row_start + shift + bytes <= op_.codes_end - op_.codes.data;
    }

    // Loads `count` padded activations of row m, from padded position `first`.
    BT_INLINE void activations(Index m, Index first, Index count, Bounded<float> out) const {
        BT_ASSERT_ROOM(out, count + kVectorSlack);
        const Index begin = max<Index>(lead - first, 0);
        const Index end = max(min(count, lead + p_.k - first), begin);
        if (begin < end) load_activations(p_, m, first + begin - lead, end - begin, out + begin);
        for (Index i = 0; i < begin; ++i) out[i] = 0;
        for (Index i = end; i < count; ++i) out[i] = 0;
    }

    // A per-block part along `axis` for each cell of `count` padded elements, through `load_blocks(first, count, out)`.
    // Cells beyond the row get zeros.
    template <int Cell, class Load>
    BT_INLINE void per_cell(const Axis& axis, Index first, Index count, Bounded<float> out, Load load_blocks) const {
        const Index cells = divide_up(min(count, lead + p_.k - first), Cell);
        BT_ASSERT(0 < cells && count / Cell - cells <= kLanes);
        BT_ASSERT_ROOM(out, count / Cell + kCellSlack);
        if (axis.blocks == 1) {
            load_blocks(0, 1, out);
            const Floats value = splat(*out);
            for (Index c = 0; c < cells; c += kLanes) store(out + c, value);
        } else if (axis.block == Cell) {
            load_blocks(first / Cell, cells, out);
        } else if (axis.block == 4 * Cell && axis.phase < Cell &&
                   first % (4 * Cell) == 0) {  // as groups of 128 are; it spares the divisions
            Buffer<float> values;
            load_blocks(first / (4 * Cell), divide_up(cells, 4), values);
            spread(values, 4, 0, cells, out);
        } else {
            const Index per_block = axis.block / Cell;
            const Index cell = (first + axis.phase) / Cell;
            const Index block = cell / per_block;
            Buffer<float> values;
            load_blocks(block, (cell + cells - 1) / per_block - block + 1, values);
            spread(values, per_block, cell % per_block, cells, out);
        }
        if (cells < count / Cell) store(out + cells, Floats{});
    }

    template <int Cell>
    BT_INLINE void scales(const Operand& op, const Row& row, Index first, Index count, Bounded<float> out) const {
        per_cell<Cell>(op.grid[op.rank - 1], first, count, out, [&](Index block, Index blocks, Bounded<float> to) {
            load_scales(op, row, 0, block, blocks, to);
        });
    }

    // The weight's zero points or offsets.
    template <int Cell>
    BT_INLINE void extras(const Row& row, Index first, Index count, Bounded<float> out) const {
        per_cell<Cell>(axis_, first, count, out, [&](Index block, Index blocks, Bounded<float> to) {
            load_part(op_, row.offset ? op_.offset : op_.zero_point, row.offset ? row.offset : row.zero_point, block,
                      blocks, to);
        });
    }

  private:
    static bool are_inside(const Axis& axis, int cell, Index padding) {
        return axis.blocks == 1 || (axis.block % cell == 0 && axis.phase % cell == padding);
    }

    const Product& p_;
    const Operand& op_;
    const Axis axis_;
};

// code * scale + offset is (code - zero_point) * scale, with a zero point that is no integer.
BT_INLINE void offsets_to_zero_points(const float* scales, Bounded<float> extras, Index cells) {
    BT_ASSERT_ROOM(extras, round_up(cells, kLanes));
    for (Index c = 0; c < cells; c += kLanes) {
        const Floats offset = load<Floats>(extras + c);
        store(extras + c, offset == 0 ? offset : -offset / load<Floats>(scales + c));
    }
}

// A row's products with the first `rows` activation rows, by decoding it. That suits every grid, and treats NaN and Inf
// as a dense product does. `activations(m, first, count)` points to some of row m.
template <class Activations>
__attribute__((noinline)) void exact_dot(const Decoder& decode, const Row& row, Index k, Index rows,
                                         Activations activations, float* sums, Index stride) {
    BT_ASSERT(rows <= kMaxBatch);
    double totals[kMaxBatch];
    for (Index m = 0; m < rows; ++m) totals[m] = 0;
    Buffer<float> w;
    for (Index first = 0; first < k; first += kChunk) {
        const Index count = min<Index>(kChunk, k - first);
        decode(row, first, count, w);
        for (Index m = 0; m < rows; ++m) {
            const float* const x = activations(m, first, count);
            Floats parts[4] = {};
            Index i = 0;
            for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
                for (int v = 0; v < 4; ++v)
                    parts[v] = fma(load<Floats>(w + i + v * kLanes), load<Floats>(x + i + v * kLanes), parts[v]);
            }
            totals[m] += sum_lanes((parts[0] + parts[1]) + (parts[2] + parts[3]));
            for (; i < count; ++i) totals[m] += w[i] * x[i];
        }
    }
    for (Index m = 0; m < rows; ++m) sums[m * stride] = float(totals[m]);
}

// For `count` outputs from n, whose sums for each activation row lie `stride` apart, in whole vectors.
inline void redo_what_is_not_finite(const Product& p, Index n, Index count, float* sums, Index stride) {
    BT_ASSERT(round_up(count, kLanes) <= stride);
    for (Index first = 0; first < count; first += kLanes) {
        Floats probe{};
        for (Index m = 0; m < p.m; ++m) probe += load<Floats>(sums + m * stride + first) * 0;
        if (sum_lanes(probe) == 0) continue;
        Buffer<float> x;
        const Decoder decode(*p.weight);
        const auto activations = [&](Index m, Index k, Index length) -> const float* {
            load_activations(p, m, k, length, x);
            return x;
        };
        for (Index i = first; i < min(first + kLanes, count); ++i) {
            if (probe[i - first] == 0) continue;
            count_path(Path::recomputed_rows);
            exact_dot(decode, Row::of_matrix(*p.weight, n + i), p.k, p.m, activations, sums + i, stride);
        }
    }
}

}  // namespace
}  // namespace bt::BT_ISA
