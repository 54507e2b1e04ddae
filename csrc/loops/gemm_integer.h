// The integer GEMM, for many activation rows and any of the code readers of readers.h. It needs a byte dot product.
// integers.h describes its activations.
//
// As in gemm.h, a task decodes a panel of outputs into a tile whose vectors run along the outputs. Here the codes are
// transposed while they are still in their slots, which takes fewer shuffles, and are then unpacked to bytes. Each
// 32-bit lane holds four bytes of one weight row, and the micro-kernel multiplies them by four broadcast bytes of
// activations. For 4-bit codes:
//
//               lane 0: row n    lane 1: row n + 1
//   tile[0]   | k0 k2  k4  k6  | k0 k2  k4  k6  | ...   times x0 x2  x4  x6  in all lanes
//   tile[1]   | k1 k3  k5  k7  | k1 k3  k5  k7  | ...   times x1 x3  x5  x7
//   tile[2]   | k8 k10 k12 k14 | k8 k10 k12 k14 | ...   times x8 x10 x12 x14
//
// The sums are integers within a cell. At its end they are converted to float32 and multiplied by the weights' scales.
// Those multiplications take the same execution ports as the byte products, so the activations' unit is applied only
// once to two cells of 16 that share it.
#pragma once

#include "fallback.h"
#include "integers.h"
#include "micro_kernel.h"

namespace bt::BT_ISA {
namespace {

// Fills the tiles of an integer GEMM. It hides the type of the reader, so that all readers share the micro-kernels.
class TileDecoder {
  public:
    static constexpr int kVectors = kTuning.integer_gemm_vectors;

    const Conversion conversion;
    const int slot_bits;

    // Decodes `count` padded elements from `first`, of the panel from weight row n. The tile's layout is
    // [four elements][limb][vector], and it must have room for a multiple of 16 * kLanes elements.
    virtual void decode(Ints* tile, Index n, Index first, Index count) const = 0;

  protected:
    TileDecoder(Conversion given, int bits) : conversion(given), slot_bits(bits) {}
    ~TileDecoder() = default;
};

template <class Reader>
class ReaderTiles final : public TileDecoder {
  public:
    ReaderTiles(const Operand& op, const Cells& cells, const Reader& reader)
        : TileDecoder(reader.convert, Reader::kSlotBits), op_(op), cells_(cells), reader_(reader) {}

    void decode(Ints* tile, Index n, Index first, Index count) const override {
        constexpr int kFields = Reader::kFields;
        constexpr int kLimbs = Reader::kLimbs;
        constexpr Index kBytes = sizeof(Ints);
        const Reader reader = reader_;
        const Index stride = op_.codes.stride[0];
        const Index size = op_.codes_end - op_.codes.data;
        for (Index v = 0; v < kVectors; ++v) {
            Index start = (n + v * kLanes) * stride + cells_.code_offset + first / 8 * op_.element.bits;
            for (Index k = 0; k < count; k += kBytes * kFields, start += reader.layout.stride()) {
                // Under the padding this reads other rows' codes, which are multiplied by zero. A square that reaches
                // outside the buffer is copied first. The results of rows beyond the last are never written.
                alignas(64) Byte staged[kLanes][kBytes];
                const bool is_inside = start >= 0 && start + (kLanes - 1) * stride + kBytes <= size;
                if (!is_inside) {
                    BT_ROLLED
                    for (int i = 0; i < kLanes; ++i) copy_codes_or_zeros(op_, start + i * stride, kBytes, staged[i]);
                }
                const Byte* const from = is_inside ? op_.codes.data + start : staged[0];
                const Index step = is_inside ? stride : kBytes;
                Ints* const out = tile + k / 4 * kLimbs * kVectors + v;
                transpose(
                    [&](int i) __attribute__((always_inline)) { return reader.layout.read(from + i * step); },
                    [&](int i, Ints slots) __attribute__((always_inline)) {
                        BT_UNROLL
                        for (int j = 0; j < kFields * kLimbs; ++j)
                            out[(i * kFields * kLimbs + j) * kVectors] = reader.bytes(slots, j / kLimbs, j % kLimbs);
                    });
            }
        }
    }

  private:
    const Operand& op_;
    const Cells& cells_;
    const Reader reader_;
};

// `Limbs` is the number of bytes in an activation, and `WeightLimbs` in a weight.
template <int Cell, int Limbs, int WeightLimbs>
class IntegerGemm {
  public:
    IntegerGemm(const Pool& pool, const Product& p, const Cells& cells, const TileDecoder& decoder)
        : pool_(pool),
          p_(p),
          op_(*p.weight),
          cells_(cells),
          decoder_(decoder),
          extra_(extra_of(op_)),
          are_paired_(p.quantized_x &&
                      Cells::are_inside(p.quantized_x->grid[p.quantized_x->rank - 1], 2 * Cell, cells.left_padding)),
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
    static constexpr int kVectors = TileDecoder::kVectors;
    static constexpr int kPasses = Limbs * WeightLimbs;    // over a cell
    static constexpr int kGroup = WeightLimbs * kVectors;  // the tile's vectors for four elements
    static constexpr bool kCanPair = Cell == 16 && kPasses == 1;
    static_assert(kPasses <= 2, "the sum of a cell must fit 32 bits");
    static constexpr Index kPanel = kVectors * kLanes;  // outputs
    static constexpr Index kDepth = 512 / WeightLimbs;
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
        float unit, sum;          // see `add_cell`
        int correction;           // cancels the bias that the weights' bytes carry
    };

    struct alignas(64) Workspace {
        Ints tile[kDepth / 4 * kGroup];
        Floats scales[kSpan / Cell][kVectors], extras[kSpan / Cell][kVectors];
        float sums[kMaxBatch][kPanel];
    };

    // Calls `body` with the kind of extra as a compile-time constant.
    template <class Body>
    BT_INLINE void with_extra(Body body) const {
        if constexpr (WeightLimbs == 1) {
            if (extra_ == Extra::zero_point) return body(std::integral_constant<Extra, Extra::zero_point>{});
            if (extra_ == Extra::offset) return body(std::integral_constant<Extra, Extra::offset>{});
        }
        body(std::integral_constant<Extra, Extra::none>{});
    }

    Record* records(Index first, Index m) const {
        return static_cast<Record*>(records_.data) + (first / kDepth * p_.m + m) * kCells;
    }

    bool pack(Index m) const {
        const int bias = decoder_.conversion.bias * (WeightLimbs == 2 ? 257 : 1);
        const Ints order = order_of_fields(decoder_.slot_bits);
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
                record->sum = float(sum) * sum_factor(extra_);
                record->correction = -bias * sum;
            }
        }
        return row.is_accurate();
    }

    void multiply(Workspace& space, Index n, Index width) const {
        Lookahead ahead = Lookahead::after(op_, n, kPanel, cells_.padded_k / 4 * kPasses * divide_up(p_.m, kRows));
        __builtin_memset(space.sums, 0, std::size_t(p_.m) * sizeof space.sums[0]);
        for (Index first = 0; first < cells_.padded_k; first += kDepth) {
            const Index count = min(kDepth, cells_.padded_k - first);
            const Index cell = first % kSpan / Cell;
            if (cell == 0) load_parts(space, n, width, first, min(kSpan, cells_.padded_k - first));
            decoder_.decode(space.tile, n, first, count);
            in_runs<kRows>(p_.m, [&](Index m, auto rows) {
                with_extra([&](auto kind) {
                    const Record* const x = records(first, m);
                    if (kCanPair && are_paired_)
                        accumulate<rows, kind, kCanPair ? 2 : 1>(space, x, cell, count / Cell, m, ahead);
                    else accumulate<rows, kind, 1>(space, x, cell, count / Cell, m, ahead);
                });
            });
        }
        recompute_non_finite(p_, n, width, space.sums[0], kPanel);
        for (Index m = 0; m < p_.m; ++m) write_results(p_, m, n, width, space.sums[m]);
    }

    // Loads each cell's scales and extras as `add_cell` takes them, in vectors along the outputs.
    void load_parts(Workspace& space, Index n, Index width, Index first, Index count) const {
        const float factor = kOverflowProbe * decoder_.conversion.unit;
        for (Index v = 0; v < kVectors; ++v) {
            alignas(64) float scales[kLanes][kPartsStride], extras[kLanes][kPartsStride];
            for (Index i = 0; i < kLanes; ++i) {
                const Row row = Row::of_matrix(op_, n + min(v * kLanes + i, width - 1));
                if (first == 0) cells_.parts.prefetch(row, kPanel, 1);
                cells_.scales<Cell>(row, first, count, scales[i]);
                if (extra_ != Extra::none) cells_.extras<Cell>(row, first, count, extras[i]);
            }
            for (Index c = 0; c < count / Cell; c += kLanes) {
                transpose([&](int i) { return load<Ints>(scales[i] + c); },
                          [&](int i, Ints column) { space.scales[c + i][v] = Floats(column) * factor; });
                if (extra_ == Extra::none) continue;
                transpose([&](int i) { return load<Ints>(extras[i] + c); },
                          [&](int i, Ints column) { space.extras[c + i][v] = Floats(column); });
            }
        }
    }

    // The integer dot products of one cell. If either operand has two limbs, it sums the high ones first, and shifts
    // that sum up by a byte.
    template <int Rows>
    static BT_INLINE void dot_cell(const Ints* tile, const Record* x, Ints (&dots)[Rows][kVectors], Lookahead& ahead) {
        BT_UNROLL
        for (int pass = kPasses - 1; pass >= 0; --pass) {
            const Ints* const w = tile + pass % WeightLimbs * kVectors;
            BT_UNROLL
            for (int r = 0; r < Rows; ++r) {
                if (pass != 0) break;
                BT_UNROLL
                for (int v = 0; v < kVectors; ++v) dots[r][v] = (dots[r][v] << 8) + x[r * kCells].correction;
            }
            BT_UNROLL
            for (int i = 0; i < Cell / 4; ++i) {
                ahead();
                BT_UNROLL
                for (int r = 0; r < Rows; ++r) {
                    const Ints four = splat(load<int>(x[r * kCells].limbs[pass % Limbs] + 4 * i));
                    BT_UNROLL
                    for (int v = 0; v < kVectors; ++v) dots[r][v] = dot_bytes(dots[r][v], w[i * kGroup + v], four);
                }
            }
        }
    }

    // The micro-kernel: adds the products of `Rows` activation rows and the tile to the sums. `Run` cells share a unit.
    template <int Rows, Extra Kind, int Run>
    __attribute__((noinline)) void accumulate(Workspace& space, const Record* x, Index cell, Index cells, Index m,
                                              Lookahead& lookahead) const {
        Floats totals[Rows][kVectors] = {};
        Lookahead ahead = lookahead;
        const Ints* tile = space.tile;
        for (const Index end = cell + cells; cell < end; cell += Run, x += Run, tile += Run * Cell / 4 * kGroup) {
            Floats in_run[Rows][kVectors] = {};
            BT_UNROLL
            for (int c = 0; c < Run; ++c) {
                Ints dots[Rows][kVectors] = {};
                dot_cell<Rows>(tile + c * Cell / 4 * kGroup, x + c, dots, ahead);
                BT_UNROLL
                for (int r = 0; r < Rows; ++r) {
                    BT_UNROLL
                    for (int v = 0; v < kVectors; ++v) {
                        const Floats extra = Kind == Extra::none ? Floats{} : space.extras[cell + c][v];
                        const Floats products = to_floats(dots[r][v]);
                        const Floats sum = splat(x[r * kCells + c].sum);
                        const Floats scale = space.scales[cell + c][v];
                        in_run[r][v] = c == 0 ? scale_cell(Kind, products, scale, extra, sum)
                                              : add_cell(Kind, in_run[r][v], products, scale, extra, sum);
                    }
                }
            }
            BT_UNROLL
            for (int r = 0; r < Rows; ++r) {
                BT_UNROLL
                for (int v = 0; v < kVectors; ++v)
                    totals[r][v] = fma(in_run[r][v], splat(x[r * kCells].unit), totals[r][v]);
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
    const TileDecoder& decoder_;
    const Extra extra_;
    const bool are_paired_;  // whether each two cells lie in one block of the activations
    Scratch records_, workspaces_;
};

}  // namespace
}  // namespace bt::BT_ISA
