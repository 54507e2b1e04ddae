// The skinny GEMM, for a few dozen rows of bfloat16 activations at most. It needs bfloat16 dot products.
//
// With so few rows, writing a tile of decoded weights would cost more than using it. So the micro-kernel decodes three
// weight rows to bfloat16 in registers and multiplies them by up to eight activation rows, and the decoding overlaps
// the multiplications. A step is 32 elements, which are one vector. Lanes run along k, and are added up at the end.
//
// 4-bit codes are decoded by a table lookup that leaves them out of order, so the activations are packed in that order
// too:
//
//   16-bit lane     0  1  2 ...  7 |  8  9 ... 15 | 16 17 ... 23 | 24 25 ... 31
//   4-bit codes     0  4  8 ... 28 |  1  5 ... 29 |  2  6 ... 30 |  3  7 ... 31
//   other codes     0  1  2 ...  7 |  8  9 ... 15 | 16 17 ... 23 | 24 25 ... 31
#pragma once

#include "cells.h"
#include "fallback.h"
#include "integers.h"
#include "micro_kernel.h"
#include "underflow.h"

namespace bt::BT_ISA {
namespace {

constexpr Index kMaxSkinnyBatch = kTuning.skinny_cheap_codes.most;
static_assert(kTuning.skinny_other_codes.most <= kMaxSkinnyBatch);

// How the weights are decoded: 4-bit codes by table, int8 directly, and others by CodeReader, with or without a NaN
// code.
enum class Weights { nibbles, int8, any, any_with_nan };

template <Weights Kind, int Cell, bool HasExtra>
class SkinnyGemm {
  public:
    SkinnyGemm(const Pool& pool, const Product& p, const Cells& cells)
        : pool_(pool),
          p_(p),
          op_(*p.weight),
          cells_(cells),
          reader_(op_.element, 0),
          steps_(cells.padded_k / 32),
          packed_(p.m * steps_ * Index(sizeof(Ints))) {
        BT_ASSERT(p.m <= kMaxSkinnyBatch);
        // The activations of each call of the micro-kernel are packed together, in the layout [step][row].
        in_runs<kBatch>(p.m, [&](Index first, int rows) {
            for (Index m = 0; m < rows; ++m) {
                Magnitudes magnitudes;
                for (Index k = 0; k < cells.padded_k; k += kChunk) {
                    Buffer<float> x;
                    const Index count = min<Index>(kChunk, cells.padded_k - k);
                    cells.activations(first + m, k, count, x);
                    magnitudes.include(x, count);
                    for (Index i = 0; i < count; i += 32) {
                        const Halves step = Halves(to_bfloat16(load<Floats>(x + i), load<Floats>(x + i + kLanes)));
                        packed(first)[(k + i) / 32 * rows + m] =
                            Ints(Kind == Weights::nibbles ? pick<ByNibble>(step, step) : step);
                    }
                }
                has_subnormals_ |= magnitudes.has_any_below(kSmallestNormal);
                underflow_limits_[first + m] = magnitudes.underflow_limit(p.k);
            }
        });
    }

    // Returns false, and writes nothing, if some activations are subnormal. See Note [Underflow in bfloat16 matmuls].
    bool run() const {
        if (has_subnormals_) return false;
        count_path(Path::skinny_bfloat16);
        for_each_task(pool_, divide_up(p_.n, kTaskRows), [&](Index task, int) {
            const Index first = task * kTaskRows;
            const Index count = min(kTaskRows, p_.n - first);
            float sums[kMaxSkinnyBatch][kSumsStride];
            __builtin_memset(sums, 0, std::size_t(p_.m) * sizeof sums[0]);
            for (Index i = 0; i < count; i += kRows) multiply(first + i, &sums[0][i]);
            for (Index m = 0; m < p_.m; ++m) {
                if (!are_all_below(sums[m], count, underflow_limits_[m])) continue;
                // These results may have underflowed. See Note [Decoding fallback].
                for (Index i = 0; i < count; ++i) sums[m][i] = kNan;
            }
            recompute_non_finite(p_, first, count, sums[0], kSumsStride);
            for (Index m = 0; m < p_.m; ++m) write_results(p_, m, first, count, sums[m]);
        });
        return true;
    }

  private:
    static constexpr int kRows = 3;
    static constexpr int kBatch = 8;
    static constexpr Index kTaskRows = 16 * kRows;
    static constexpr Index kSumsStride = kTaskRows + kVectorSlack;
    static constexpr Index kSpan = 8192;
    static_assert(kSpan / Cell + kCellSlack <= Buffer<float>::kSize);
    static_assert(!kIsa.has_bfloat16_dot || (kPair == 32 && kRows * kBatch <= kPair), "written for 512-bit vectors");

    // The order in which `spread_nibbles` gives codes.
    struct ByNibble {
        static constexpr int of(int i) { return i % 8 * 4 + i / 8; }
    };

    struct Rows {
        const Byte* codes[kRows];
        Buffer<float> scales[kRows], extras[kRows];
    };

    Ints* packed(Index m) const { return static_cast<Ints*>(packed_.data) + m * steps_; }

    void multiply(Index n, float* sums) const {
        const int bits = op_.element.bits;
        for (Index first = 0; first < cells_.padded_k; first += kSpan) {
            const Index count = min(kSpan, cells_.padded_k - first);
            Rows rows;
            for (int r = 0; r < kRows; ++r) {
                const Row row = Row::of_matrix(op_, min(n + r, p_.n - 1));
                if (!cells_.can_read(row.codes - op_.codes.data,
                                     cells_.padded_k * bits / 8 + unpacker_overread(bits))) {
                    // The padding of this row lies outside the buffer. See Note [Decoding fallback].
                    for (int i = 0; i < kRows; ++i) sums[i] = kNan;
                    return;
                }
                if (first == 0) cells_.parts.prefetch(row, 2 * kRows, 1);
                rows.codes[r] = row.codes + cells_.code_offset + first * bits / 8;
                cells_.scales<Cell>(row, first, count, rows.scales[r]);
                if constexpr (HasExtra) cells_.extras<Cell>(row, first, count, rows.extras[r]);
            }
            in_runs<kBatch>(p_.m, [&](Index m, auto batch) {
                accumulate<batch>(rows, packed(m) + first / 32 * batch, count / 32, sums + m * (kSumsStride));
            });
        }
    }

    // The micro-kernel: adds the products of kRows weight rows and `Batch` activation rows to `sums`.
    template <int Batch>
    __attribute__((noinline)) void accumulate(const Rows& rows, const Ints* x, Index steps, float* sums) const {
        const CodeReader reader = reader_;
        const Index step_bytes = Kind == Weights::nibbles ? 16 : 4 * op_.element.bits;
        const Index ahead = kRows * op_.codes.stride[0];
        const Floats table = load<Floats>(op_.element.values);
        const Floats unit = splat(op_.element.unit);
        const bool has_offset = op_.offset.data;
        Halves shifts, second_cell;
        for (int i = 0; i < 32; ++i) {
            shifts[i] = std::uint16_t(i / 8 * 4);
            second_cell[i] = std::uint16_t(i % 8 / 4 * 16);
        }
        Floats totals[kRows][Batch] = {};
        for (Index step = 0; step < steps; ++step, x += Batch) {
            Ints w[kRows];
            BT_UNROLL
            for (int r = 0; r < kRows; ++r) {
                const Byte* const codes = rows.codes[r] + step * step_bytes;
                __builtin_prefetch(reinterpret_cast<const void*>(std::uintptr_t(codes) + ahead), 0, 2);
                const auto scaled = [&](Floats values, int half) __attribute__((always_inline)) {
                    const Index cell = Cell == 32 ? step : 2 * step + half;
                    const float scale = rows.scales[r].data[cell];
                    if constexpr (!HasExtra) return values * scale;
                    else
                        return has_offset ? values * scale + rows.extras[r].data[cell]
                                          : (values - rows.extras[r].data[cell]) * scale;
                };
                if constexpr (Kind == Weights::nibbles) {
                    // The 16 values of the element type, times a cell's scale, form a table, and the fifth bit of a
                    // place selects between the tables of two cells. If a step is one cell, both tables are the same,
                    // and that bit may be junk.
                    const Halves places = spread_nibbles(codes, shifts);
                    w[r] = look_up_halves(to_bfloat16(scaled(table, 0), scaled(table, 1)),
                                          Cell == 32 ? places : (places & 15) | second_cell);
                } else {
                    Floats values[2];
                    if constexpr (Kind == Weights::int8) {
                        values[0] = load_vector<Number::int8>(codes) * unit;
                        values[1] = load_vector<Number::int8>(codes + kLanes) * unit;
                    } else if constexpr (Kind == Weights::any_with_nan) {
                        reader.values<Decoding::fields_with_nan>(codes, values);
                    } else {
                        reader.values<Decoding::fields>(codes, values);
                    }
                    w[r] = to_bfloat16(scaled(values[0], 0), scaled(values[1], 1));
                }
            }
            BT_UNROLL
            for (int m = 0; m < Batch; ++m) {
                const Ints activations = in_register(x[m]);
                BT_UNROLL
                for (int r = 0; r < kRows; ++r) totals[r][m] = dot_bfloat16(totals[r][m], w[r], activations);
            }
        }
        Floats lanes[2 * kLanes] = {};
        BT_UNROLL
        for (int m = 0; m < Batch; ++m) {
            BT_UNROLL
            for (int r = 0; r < kRows; ++r) lanes[m * kRows + r] = totals[r][m];
        }
        float folded[2 * kLanes];
        for (int i = 0; i < kRows * Batch; i += kLanes)
            store(folded + i, fold_each(lanes + i, [](Floats a, Floats b) { return a + b; }));
        for (int m = 0; m < Batch; ++m) {
            for (int r = 0; r < kRows; ++r) sums[m * (kSumsStride) + r] += folded[m * kRows + r];
        }
    }

    const Pool& pool_;
    const Product& p_;
    const Operand& op_;
    const Cells& cells_;
    const CodeReader reader_;
    const Index steps_;  // of 32 elements, in a row
    Scratch packed_;
    bool has_subnormals_ = false;
    float underflow_limits_[kMaxSkinnyBatch];  // for each activation row
};

template <int Cell>
bool skinny_gemm(const Pool& pool, const Product& p, const Cells& cells) {
    const Element& e = p.weight->element;
    const bool has_extra = p.weight->zero_point.data || p.weight->offset.data;
    if (e.bits == 4 && has_extra) return SkinnyGemm<Weights::nibbles, Cell, true>(pool, p, cells).run();
    if (e.bits == 4) return SkinnyGemm<Weights::nibbles, Cell, false>(pool, p, cells).run();
    if (e.kind == Element::table) return false;
    if (has_extra) return SkinnyGemm<Weights::any, Cell, true>(pool, p, cells).run();
    if (is_int8(e) && Cell == 32) return SkinnyGemm<Weights::int8, 32, false>(pool, p, cells).run();
    if (e.has_nan_code) return SkinnyGemm<Weights::any_with_nan, Cell, false>(pool, p, cells).run();
    return SkinnyGemm<Weights::any, Cell, false>(pool, p, cells).run();
}

}  // namespace
}  // namespace bt::BT_ISA
