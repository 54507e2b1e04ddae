// How the matmul kernels divide k, the contracted dim.
//
// The inner loops want one scale for a fixed number of elements, but blocks come in many sizes, and a slice of a weight
// can start or end inside one. So k is divided into cells: runs of 16 or 32 elements that each lie inside one block.
// The activations are padded with zeros at both ends, so that cells start where blocks do and a partial block costs
// nothing extra. For blocks of 64 and a phase of 40:
//
//   weight row            |-- block 0 --|--------- block 1 ---------|-- block 2 --|
//   cells           |      cell 0       |   cell 1    |   cell 2    |     cell 3      | ...
//   activations     |0 0 0|x x x x x x x x x x x x x x x x x x x x x x x x x x x x|0 0 0 0 0 0|
//                   |<--->| left_padding
//                   |<------------------------------ padded_k ------------------------------->|
//
// A block's zero point or offset, whichever the format has, is called its extra.
#pragma once

#include "decode.h"
#include "epilogue.h"

namespace bt::BT_ISA {
namespace {

// Rows are padded to a multiple of this many elements, which is at least one step of the float GEMV.
constexpr int kPadMultiple = 8 * kLanes > 64 ? 8 * kLanes : 64;

// The room that `Cells::per_cell` needs after one value per cell. One vector of zeros covers all cells of padding.
constexpr int kCellSlack = kSpreadSlack;
static_assert(kCellSlack >= kVectorSlack && kPadMultiple / 16 <= kLanes);

class Cells {
  public:
    __attribute__((noinline)) explicit Cells(const Product& p)
        : parts(*p.weight), p_(p), op_(*p.weight), axis_(op_.grid[1]) {
        size = axis_.blocks == 1 || axis_.block % 32 == 0 ? 32 : 16;
        // Cells should also lie inside the blocks of quantized activations.
        for (const int candidate : {size, 16}) {
            const Index padding = axis_.blocks == 1 ? op_.start : axis_.phase % candidate;
            const bool aligns =
                p.quantized_x && are_inside(p.quantized_x->grid[p.quantized_x->rank - 1], candidate, padding);
            if (aligns || candidate == size) {
                size = candidate;
                left_padding = padding;
            }
            if ((fit_activations = aligns)) break;
        }
        padded_k = round_up(left_padding + p.k, kPadMultiple);
        code_offset = (op_.start - left_padding) * op_.element.bits / 8;
        fit_weight = are_inside(axis_, size, left_padding) && (op_.start - left_padding) * op_.element.bits % 8 == 0 &&
                     parts.is_nested && !is_table_with_offset(op_);
    }

    const BlockParts parts;  // of the weight
    int size;                // elements in a cell
    Index left_padding;      // zeros before the activations
    Index padded_k;          // the length of a padded row
    Index code_offset;       // bytes from the start of a row of codes to its first cell; may be negative
    bool fit_weight;       // whether cells start on bytes and each has one scale; the kernels that use cells require it
    bool fit_activations;  // whether the activations are quantized, and each cell also lies inside one of their blocks

    // Under the padding, a kernel reads the codes of neighbouring rows and multiplies them by zero. Rows at the ends of
    // the buffer have no such neighbours, so this says whether `bytes` can be read from a row's first cell.
    BT_INLINE bool can_read(Index row_start, Index bytes) const {
        return row_start + code_offset >= 0 && row_start + code_offset + bytes <= op_.codes_end - op_.codes.data;
    }

    // Loads `count` padded activations of row m, from padded position `first`.
    __attribute__((noinline)) void activations(Index m, Index first, Index count, Bounded<float> out) const {
        BT_ASSERT_ROOM(out, count + kVectorSlack);
        const Index begin = max<Index>(left_padding - first, 0);
        const Index end = max(min(count, left_padding + p_.k - first), begin);
        if (begin < end) load_activations(p_, m, first + begin - left_padding, end - begin, out + begin);
        for (Index i = 0; i < begin; ++i) out[i] = 0;
        for (Index i = end; i < count; ++i) out[i] = 0;
    }

    // Gives each cell of `count` padded elements the value of its block along `axis`. `load_blocks(first, count, out)`
    // loads the values of some blocks. Cells beyond the end of the row get zeros.
    template <int Cell, class Load>
    BT_INLINE void per_cell(const Axis& axis, Index first, Index count, Bounded<float> out, Load load_blocks) const {
        const Index cells = divide_up(min(count, left_padding + p_.k - first), Cell);
        BT_ASSERT(0 < cells && count / Cell - cells <= kLanes);
        BT_ASSERT_ROOM(out, count / Cell + kCellSlack);
        if (axis.blocks == 1) {
            load_blocks(0, 1, out);
            const Floats value = splat(*out);
            for (Index c = 0; c < cells; c += kLanes) store(out + c, value);
        } else if (axis.block == Cell) {
            load_blocks(first / Cell, cells, out);
        } else if (axis.block == 4 * Cell && axis.phase < Cell && first % (4 * Cell) == 0) {
            // Groups of 128 and of 64 are common, and these cases spare them the divisions below.
            Buffer<float> values;
            load_blocks(first / (4 * Cell), divide_up(cells, 4), values);
            spread(values, 4, 0, cells, out);
        } else if (axis.block == 2 * Cell && axis.phase < Cell && first % (2 * Cell) == 0) {
            Buffer<float> values;
            load_blocks(first / (2 * Cell), divide_up(cells, 2), values);
            spread(values, 2, 0, cells, out);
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

    // Loads the weight's scale for each cell.
    template <int Cell>
    __attribute__((noinline)) void scales(const Row& row, Index first, Index count, Bounded<float> out) const {
        per_cell<Cell>(axis_, first, count, out,
                       [&](Index block, Index blocks, Bounded<float> to) { parts.scales(row, block, blocks, to); });
    }

    // Loads the weight's zero point or offset for each cell.
    template <int Cell>
    __attribute__((noinline)) void extras(const Row& row, Index first, Index count, Bounded<float> out) const {
        per_cell<Cell>(axis_, first, count, out,
                       [&](Index block, Index blocks, Bounded<float> to) { parts.extras(row, block, blocks, to); });
    }

    // Whether each run of `length` padded elements lies inside one block.
    static bool are_inside(const Axis& axis, Index length, Index padding) {
        return axis.blocks == 1 || (axis.block % length == 0 && axis.phase % length == padding);
    }

  private:
    const Product& p_;
    const Operand& op_;
    const Axis axis_;
};

// Copies `count` bytes from byte `start` of the codes. Those that lie outside the buffer become zeros.
__attribute__((noinline)) inline void copy_codes_or_zeros(const Operand& op, Index start, Index count, Byte* to) {
    const Index begin = max<Index>(-start, 0);
    const Index end = min<Index>(count, op.codes_end - op.codes.data - start);
    __builtin_memset(to, 0, std::size_t(count));
    if (begin < end) __builtin_memcpy(to + begin, op.codes.data + (start + begin), std::size_t(end - begin));
}

}  // namespace
}  // namespace bt::BT_ISA
