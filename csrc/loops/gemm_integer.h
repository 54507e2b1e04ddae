// The integer GEMM, for many activation rows and integer-valued weights of 2, 4 or 8 bits. It needs a byte dot product.
// integers.h describes its activations.
//
// As in gemm.h, a task decodes a panel of outputs into a tile whose vectors run along the outputs. Here the codes are
// transposed while they are still packed, which takes fewer shuffles, and are then unpacked to bytes. Each 32-bit lane
// holds four bytes of one weight row, and the micro-kernel multiplies them by four broadcast bytes of activations. For
// 4-bit codes:
//
//               lane 0: row n    lane 1: row n + 1
//   tile[0]   | k0 k2  k4  k6  | k0 k2  k4  k6  | ...   times x0 x2  x4  x6  in all lanes
//   tile[1]   | k1 k3  k5  k7  | k1 k3  k5  k7  | ...   times x1 x3  x5  x7
//   tile[2]   | k8 k10 k12 k14 | k8 k10 k12 k14 | ...   times x8 x10 x12 x14
//
// The sums are integers within a cell. At its end they are converted to float32 and scaled.
#pragma once

#include "fallback.h"
#include "integers.h"
#include "micro_kernel.h"

namespace bt::BT_ISA {
namespace {

// `Wide` is for 8-bit codes. Narrower ones go through the Element's lookup table.
template <int Cell, int Limbs, bool Wide>
class IntegerGemm {
  public:
    IntegerGemm(const Pool& pool, const Product& p, const Cells& cells)
        : pool_(pool),
          p_(p),
          op_(*p.weight),
          cells_(cells),
          bytes_(op_.element),
          has_extras_(op_.zero_point.data || op_.offset.data),
          records_(divide_up(cells.padded_k, kDepth) * p.m * kCells * Index(sizeof(Record))),
          workspaces_(pool.threads * Index(sizeof(Workspace))) {}

    // Returns false, and writes nothing, if integers do not represent the activations well enough.
    bool run() const {
        BT_ASSERT(p_.m <= kMaxBatch);
        bool is_accurate = true;
        for_each_row_task(pool_, p_, [&](Index m) {
            if (!pack(m)) __atomic_store_n(&is_accurate, false, __ATOMIC_RELAXED);
        });
        if (!is_accurate) return false;
        count_path(Path::gemm_integer);
        for_each_task(pool_, divide_up(p_.n, kPanel), [&](Index task, int worker) {
            multiply(static_cast<Workspace*>(workspaces_.data)[worker], task * kPanel,
                     min(kPanel, p_.n - task * kPanel));
        });
        return true;
    }

  private:
    static constexpr int kRows = 4;
    static constexpr int kVectors = kTuning.integer_gemm_vectors;
    static constexpr Index kPanel = kVectors * kLanes;  // outputs
    static constexpr Index kDepth = 512;
    static constexpr Index kCells = kDepth / Cell;
    static constexpr Index kSpan = 4096;  // elements whose scales are loaded together
    // Room for a row's scales. Three cache lines of padding hold the slack, and keep the stride off a power of two.
    static constexpr Index kPartsPadding = 48;
    static constexpr Index kPartsStride = kSpan / Cell + kPartsPadding;
    static_assert(kPartsPadding >= kCellSlack && kSpan / Cell % kLanes == 0);
    static_assert(kDepth <= kChunk && kSpan % kDepth == 0 && kDepth / 4 % sizeof(Ints) == 0,
                  "`decode` fills the tile from whole vectors of codes");

    // One cell of an activation row, with its bytes in the order of the tile.
    struct Record {
        Byte limbs[Limbs][Cell];  // the low one first
        float unit, sum;
        int correction;  // cancels the bias that the weights' bytes carry
    };

    struct alignas(64) Workspace {
        Ints tile[kDepth / 4][kVectors];
        Floats scales[kSpan / Cell][kVectors], extras[kSpan / Cell][kVectors];
        float sums[kMaxBatch][kPanel];
    };

    Record* records(Index first, Index m) const {
        return static_cast<Record*>(records_.data) + (first / kDepth * p_.m + m) * kCells;
    }

    bool pack(Index m) const {
        const int bias = Wide ? kIsa.byte_dot_bias + bytes_.bias : int(op_.element.lookup_bias);
        const Ints order = order_of_fields(op_.element.bits);
        IntegerRow<Cell> row(p_, cells_, m);
        for (Index first = 0; first < cells_.padded_k; first += kDepth) {
            const Index count = min(kDepth, cells_.padded_k - first);
            Buffer<std::int16_t> values;
            Buffer<float> units;
            Buffer<Byte> limbs[Limbs];
            row.convert(first, count, values, units);
            for (Index i = 0; i < count; i += sizeof(Ints)) {
                store(limbs[0] + i, look_up(limbs_of<false>(values + i), order));
                if constexpr (Limbs == 2) store(limbs[1] + i, look_up(limbs_of<true>(values + i), order));
            }
            Record* record = records(first, m);
            for (Index c = 0; c < count / Cell; ++c, ++record) {
                int sum = 0;
                for (int i = 0; i < Cell; ++i) sum += values[c * Cell + i];
                for (int limb = 0; limb < Limbs; ++limb)
                    __builtin_memcpy(record->limbs[limb], limbs[limb] + c * Cell, Cell);
                record->unit = units[c];
                record->sum = float(sum);
                record->correction = -bias * sum;
            }
        }
        return row.is_accurate();
    }

    void multiply(Workspace& space, Index n, Index width) const {
        Lookahead ahead = Lookahead::after(op_, n, kPanel, cells_.padded_k / 8 * Limbs * divide_up(p_.m, kRows));
        __builtin_memset(space.sums, 0, std::size_t(p_.m) * sizeof space.sums[0]);
        for (Index first = 0; first < cells_.padded_k; first += kDepth) {
            const Index count = min(kDepth, cells_.padded_k - first);
            const Index cell = first % kSpan / Cell;
            if (cell == 0) load_parts(space, n, width, first, min(kSpan, cells_.padded_k - first));
            if constexpr (Wide) decode<8>(space, n, width, first, count);
            else
                op_.element.bits == 4 ? decode<4>(space, n, width, first, count)
                                      : decode<2>(space, n, width, first, count);
            in_runs<kRows>(p_.m, [&](Index m, auto rows) {
                if (has_extras_) accumulate<rows, true>(space, records(first, m), cell, count / Cell, m, ahead);
                else accumulate<rows, false>(space, records(first, m), cell, count / Cell, m, ahead);
            });
        }
        recompute_non_finite(p_, n, width, space.sums[0], kPanel);
        for (Index m = 0; m < p_.m; ++m) write_results(p_, m, n, width, space.sums[m]);
    }

    // Loads each cell's scales, times kOverflowProbe, and its negated zero points, as vectors along the outputs.
    void load_parts(Workspace& space, Index n, Index width, Index first, Index count) const {
        const float unit = Wide ? bytes_.unit : op_.element.lookup_step;
        for (Index v = 0; v < kVectors; ++v) {
            alignas(64) float scales[kLanes][kPartsStride], extras[kLanes][kPartsStride];
            for (Index i = 0; i < kLanes; ++i) {
                const Row row = Row::of_matrix(op_, n + min(v * kLanes + i, width - 1));
                prefetch_scales(op_, n + kPanel + v * kLanes + i, first, count);
                cells_.scales<Cell>(op_, row, first, count, scales[i]);
                if (has_extras_) cells_.extras<Cell>(row, first, count, extras[i]);
                if (row.offset) offsets_to_zero_points(scales[i], extras[i], count / Cell);
            }
            for (Index c = 0; c < count / Cell; c += kLanes) {
                transpose([&](int i) { return load<Ints>(scales[i] + c); },
                          [&](int i, Ints column) { space.scales[c + i][v] = Floats(column) * kOverflowProbe * unit; });
                if (!has_extras_) continue;
                transpose([&](int i) { return load<Ints>(extras[i] + c); },
                          [&](int i, Ints column) { space.extras[c + i][v] = -Floats(column); });
            }
        }
    }

    // Fills the tile with `count` padded elements from `first`, of `width` weight rows from n.
    template <int Bits>
    __attribute__((noinline)) void decode(Workspace& space, Index n, Index width, Index first, Index count) const {
        constexpr int kPerByte = 8 / Bits;
        constexpr Index kBytes = sizeof(Ints);
        const Ints table = repeat_table(op_.element.lookup);
        const Ints flip = Ints(Bytes{} + Byte(bytes_.flip));
        const Ints bias = Ints(Bytes{} + Byte(kIsa.byte_dot_bias));
        const Index stride = op_.codes.stride[0];
        const Index size = op_.codes_end - op_.codes.data;
        const bool is_magnitude = bytes_.is_magnitude;
        for (Index v = 0; v < kVectors; ++v) {
            for (Index byte = 0; byte < count / kPerByte; byte += kBytes) {
                const Index start = (n + v * kLanes) * stride + cells_.code_offset + first / kPerByte + byte;
                // Under the padding this reads other rows' codes, which are multiplied by zero. A square that reaches
                // outside the buffer or the panel is copied first, and filled with zeros there.
                alignas(64) Byte staged[kLanes][kBytes];
                const bool is_inside =
                    start >= 0 && start + (kLanes - 1) * stride + kBytes <= size && (v + 1) * kLanes <= width;
                for (Index i = 0; !is_inside && i < kLanes; ++i) {
                    const Index at = start + i * stride;
                    const Index begin = max<Index>(-at, 0);
                    const Index end = min(kBytes, size - at);
                    store(staged[i], Ints{});
                    if (v * kLanes + i < width && begin < end)
                        __builtin_memcpy(staged[i] + begin, op_.codes.data + at + begin, std::size_t(end - begin));
                }
                const Byte* const from = is_inside ? op_.codes.data + start : staged[0];
                const Index step = is_inside ? stride : kBytes;
                Ints* const out = &space.tile[byte / 4 * kPerByte][v];
                transpose([&](int i) { return load<Ints>(from + i * step); },
                          [&](int i, Ints lanes) {
                              if constexpr (Wide) {
                                  out[i * kVectors] = (is_magnitude ? from_magnitudes(lanes) : lanes ^ flip) ^ bias;
                              } else {
                                  BT_UNROLL
                                  for (int j = 0; j < kPerByte; ++j)
                                      out[(i * kPerByte + j) * kVectors] =
                                          look_up(table, field_of_bytes<Bits>(lanes, j));
                              }
                          });
            }
        }
    }

    // The micro-kernel: adds the products of `Rows` activation rows and the tile to the sums. With two limbs it sums
    // the
    // high ones first, and shifts that sum up by a byte.
    template <int Rows, bool HasExtras>
    __attribute__((noinline)) void accumulate(Workspace& space, const Record* x, Index cell, Index cells, Index m,
                                              Lookahead& lookahead) const {
        Floats totals[Rows][kVectors] = {};
        Lookahead ahead = lookahead;
        const Ints* w = space.tile[0];
        for (const Index end = cell + cells; cell < end; ++cell, ++x, w += Cell / 4 * kVectors) {
            Ints dots[Rows][kVectors] = {};
            BT_UNROLL
            for (int limb = Limbs - 1; limb >= 0; --limb) {
                BT_UNROLL
                for (int r = 0; r < Rows; ++r) {
                    if (limb != 0) break;
                    BT_UNROLL
                    for (int v = 0; v < kVectors; ++v) dots[r][v] = (dots[r][v] << 8) + x[r * kCells].correction;
                }
                BT_UNROLL
                for (int i = 0; i < Cell / 4; i += 2) {
                    ahead();
                    BT_UNROLL
                    for (int r = 0; r < Rows; ++r) {
                        const Byte* const bytes = x[r * kCells].limbs[limb] + 4 * i;
                        const Ints a = splat(load<int>(bytes));
                        const Ints b = splat(load<int>(bytes + 4));
                        BT_UNROLL
                        for (int v = 0; v < kVectors; ++v)
                            dots[r][v] =
                                dot_bytes(dot_bytes(dots[r][v], w[i * kVectors + v], a), w[(i + 1) * kVectors + v], b);
                    }
                }
            }
            BT_UNROLL
            for (int r = 0; r < Rows; ++r) {
                BT_UNROLL
                for (int v = 0; v < kVectors; ++v) {
                    Floats dot = to_floats(dots[r][v]);
                    if constexpr (HasExtras) dot = fma(space.extras[cell][v], splat(x[r * kCells].sum), dot);
                    totals[r][v] = fma(dot * x[r * kCells].unit, space.scales[cell][v], totals[r][v]);
                }
            }
        }
        lookahead = ahead;
        BT_UNROLL
        for (int r = 0; r < Rows; ++r) {
            BT_UNROLL
            for (int v = 0; v < kVectors; ++v) {
                float* const sum = space.sums[m + r] + v * kLanes;
                store(sum, load<Floats>(sum) + totals[r][v]);
            }
        }
    }

    const Pool& pool_;
    const Product& p_;
    const Operand& op_;
    const Cells& cells_;
    const ByteCodes bytes_;
    const bool has_extras_;
    Scratch records_, workspaces_;
};

}  // namespace
}  // namespace bt::BT_ISA
