// The integer GEMM, for many activation rows and any of the code readers of readers.h. It needs a byte dot product.
// integers.h describes its activations.
//
// As in gemm.h, a task decodes a panel of outputs into a tile whose vectors run along the outputs. Here the codes are
// transposed while they are still in their slots, which takes fewer shuffles, and are then unpacked to bytes. Each 32-bit lane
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

// Fills the tiles of an integer GEMM. It hides the type of the reader, so that all readers share the micro-kernels.
class TileDecoder {
  public:
    static constexpr int kVectors = kTuning.integer_gemm_vectors;

    const Conversion conversion;
    const int slot_bits;

    // Decodes `count` padded elements from `first`, of `width` weight rows from n. The tile's layout is
    // [four elements][limb][vector], and it must have room for a multiple of 16 * kLanes elements.
    virtual void decode(Ints* tile, Index n, Index width, Index first, Index count) const = 0;

  protected:
    TileDecoder(Conversion given, int bits) : conversion(given), slot_bits(bits) {}
    ~TileDecoder() = default;

    // Copies a vector from each of `rows` rows, starting at byte `start` of the codes, as far as they exist.
    static __attribute__((noinline)) void stage(const Operand& op, Index start, Index rows, Byte (*to)[sizeof(Ints)]) {
        for (Index i = 0; i < kLanes; ++i, start += op.codes.stride[0]) {
            const Index begin = max<Index>(-start, 0);
            const Index end = min<Index>(sizeof(Ints), op.codes_end - op.codes.data - start);
            store(to[i], Ints{});
            if (i < rows && begin < end)
                __builtin_memcpy(to[i] + begin, op.codes.data + start + begin, std::size_t(end - begin));
        }
    }
};

template <class Reader>
class ReaderTiles final : public TileDecoder {
  public:
    ReaderTiles(const Operand& op, const Cells& cells, const Reader& reader)
        : TileDecoder(reader.convert, Reader::kSlotBits), op_(op), cells_(cells), reader_(reader) {}

    void decode(Ints* tile, Index n, Index width, Index first, Index count) const override {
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
                // outside the buffer or the panel is copied first, and filled with zeros there.
                alignas(64) Byte staged[kLanes][kBytes];
                const bool is_inside =
                    start >= 0 && start + (kLanes - 1) * stride + kBytes <= size && (v + 1) * kLanes <= width;
                if (!is_inside) stage(op_, start, width - v * kLanes, staged);
                const Byte* const from = is_inside ? op_.codes.data + start : staged[0];
                const Index step = is_inside ? stride : kBytes;
                Ints* const out = tile + k / 4 * kLimbs * kVectors + v;
                transpose([&](int i) __attribute__((always_inline)) { return reader.layout.read(from + i * step); },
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
    static constexpr int kPasses = Limbs * WeightLimbs;  // over a cell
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
        float unit, sum;  // as `add_cell` takes them
        int correction;  // cancels the bias that the weights' bytes carry
    };

    struct alignas(64) Workspace {
        Ints tile[kDepth / 4 * WeightLimbs * kVectors];
        Floats scales[kSpan / Cell][kVectors], extras[kSpan / Cell][kVectors];
        float sums[kMaxBatch][kPanel];
    };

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
        Lookahead ahead = Lookahead::after(op_, n, kPanel, cells_.padded_k / 8 * kPasses * divide_up(p_.m, kRows));
        __builtin_memset(space.sums, 0, std::size_t(p_.m) * sizeof space.sums[0]);
        for (Index first = 0; first < cells_.padded_k; first += kDepth) {
            const Index count = min(kDepth, cells_.padded_k - first);
            const Index cell = first % kSpan / Cell;
            if (cell == 0) load_parts(space, n, width, first, min(kSpan, cells_.padded_k - first));
            decoder_.decode(space.tile, n, width, first, count);
            in_runs<kRows>(p_.m, [&](Index m, auto rows) {
                const Record* const x = records(first, m);
                if constexpr (WeightLimbs == 1) {
                    if (extra_ == Extra::zero_point)
                        return accumulate<rows, Extra::zero_point>(space, x, cell, count / Cell, m, ahead);
                    if (extra_ == Extra::offset)
                        return accumulate<rows, Extra::offset>(space, x, cell, count / Cell, m, ahead);
                }
                accumulate<rows, Extra::none>(space, x, cell, count / Cell, m, ahead);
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

    // The micro-kernel: adds the products of `Rows` activation rows and the tile to the sums. If either operand has two
    // limbs, it sums the high ones first, and shifts that sum up by a byte.
    template <int Rows, Extra Kind>
    __attribute__((noinline)) void accumulate(Workspace& space, const Record* x, Index cell, Index cells, Index m,
                                              Lookahead& lookahead) const {
        constexpr int kGroup = WeightLimbs * kVectors;  // the vectors of four elements
        Floats totals[Rows][kVectors] = {};
        Lookahead ahead = lookahead;
        const Ints* tile = space.tile;
        for (const Index end = cell + cells; cell < end; ++cell, ++x, tile += Cell / 4 * kGroup) {
            Ints dots[Rows][kVectors] = {};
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
                for (int i = 0; i < Cell / 4; i += 2) {
                    ahead();
                    BT_UNROLL
                    for (int r = 0; r < Rows; ++r) {
                        const Byte* const bytes = x[r * kCells].limbs[pass % Limbs] + 4 * i;
                        const Ints a = splat(load<int>(bytes));
                        const Ints b = splat(load<int>(bytes + 4));
                        BT_UNROLL
                        for (int v = 0; v < kVectors; ++v)
                            dots[r][v] = dot_bytes(dot_bytes(dots[r][v], w[i * kGroup + v], a), w[(i + 1) * kGroup + v], b);
                    }
                }
            }
            BT_UNROLL
            for (int r = 0; r < Rows; ++r) {
                const Record& record = x[r * kCells];
                BT_UNROLL
                for (int v = 0; v < kVectors; ++v) {
                    const Floats extra = Kind == Extra::none ? Floats{} : space.extras[cell][v];
                    totals[r][v] = add_cell(Kind, totals[r][v], to_floats(dots[r][v]), space.scales[cell][v], extra,
                                            splat(record.sum), splat(record.unit));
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
    const TileDecoder& decoder_;
    const Extra extra_;
    Scratch records_, workspaces_;
};

}  // namespace
}  // namespace bt::BT_ISA
