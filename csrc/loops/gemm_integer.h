// The integer GEMM, for many activation rows and any of the code readers of readers.h. integers.h describes its
// activations.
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
// The sums are integers within a cell. At its end they are multiplied by the weights' scales and the activations' unit.
//
// Without a byte dot product, small weights and int8 activations are multiplied in pairs, and as many of those products
// as cannot overflow are added in 16 bits. Other operands are widened to 16 bits when they are decoded or packed. Each
// vector of the tile then becomes two, with its even and its odd bytes, which take the places of two limbs.
//
// Note [Sums that are floats already]
// Converting a sum to float32 would take the same execution ports as the byte products. With one limb on each side, a
// sum is below 2^22, so it starts from the bits of the float 1.5 * 2^23, and ends as that float plus the sum. The
// multiply-add that applies the scale then also subtracts 1.5 * 2^23 times the scale. That product must be exact, so
// scales are rounded to 22 bits, which changes only those that are stored in float32.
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

// `Limbs` is the number of bytes in an activation, and `WeightLimbs` in a weight. If both are 2, the operands are
// widened. `Together` is the number of vectors whose products add up in 16 bits, or 0 if none do.
template <int Cell, int Limbs, int WeightLimbs, int Together>
class IntegerGemm {
  public:
    IntegerGemm(const Pool& pool, const Product& p, const Cells& cells, const TileDecoder& decoder)
        : pool_(pool),
          p_(p),
          op_(*p.weight),
          cells_(cells),
          decoder_(decoder),
          extra_(extra_of(op_)),
          length_(round_up(cells.left_padding + p.k, 32)),
          depth_(length_ <= kMostDepth ? kMostDepth : kDepth),
          panels_(p.m < kLeastWideBatch ? 1 : min(divide_up(p.n, 8 * pool.threads * kPanel), kMostPanels)),
          workspace_bytes_(Index(sizeof(Tile)) + panels_ * (Index(sizeof(Parts)) + 4 * p.m * kPanel)),
          records_(length_ / Cell * p.m * Index(sizeof(Record))),
          workspaces_(pool.threads * workspace_bytes_) {
        BT_ASSERT(p.m <= kMaxBatch);
        in_runs<kRows>(p.m, [&](Index first, int) { run_starts_[runs_++] = first; });
        run_starts_[runs_] = p.m;
    }

    // Returns false, and writes nothing, if integers do not represent the activations well enough.
    bool run() const {
        bool is_accurate = true;
        for_each_task(p_.m * p_.k < kTaskElements / 2 ? Pool{} : pool_, runs_, [&](Index run, int) {
            for (Index m = run_starts_[run]; m < run_starts_[run + 1]; ++m) {
                if (!pack(run, m)) __atomic_store_n(&is_accurate, false, __ATOMIC_RELAXED);
            }
        });
        if (!is_accurate) return false;
        count_path(Path::gemm_integer);
        const Index width = panels_ * kPanel;
        for_each_task(pool_, divide_up(p_.n, width), [&](Index task, int worker) {
            multiply(static_cast<Byte*>(workspaces_.data) + worker * workspace_bytes_, task * width,
                     min(width, p_.n - task * width));
        });
        return true;
    }

  private:
    static constexpr int kRows = 4;
    static constexpr int kVectors = TileDecoder::kVectors;
    static constexpr bool kIsWidened = Limbs * WeightLimbs == 4;
    static constexpr int kPasses = kIsWidened ? 2 : Limbs * WeightLimbs;  // over a cell
    static constexpr int kGroup = WeightLimbs * kVectors;                 // the tile's vectors for four elements
    static_assert(kIsa.has_byte_dot != (kIsWidened || Together));
    static constexpr Index kPanel = kVectors * kLanes;  // outputs
    // A large batch outgrows the L2 cache, so a task then takes several panels through each range of k.
    static constexpr Index kLeastWideBatch = 48;
    static constexpr Index kMostPanels = 4;
    static constexpr Index kDepth = 512 / WeightLimbs;  // elements in a tile
    static constexpr Index kMostDepth = kDepth + 256;   // the same, if that covers a whole row
    static constexpr Index kSpan = 4096;                // elements whose scales are loaded together
    // Room for a row's scales. Three cache lines of padding hold the slack, and keep the stride off a power of two.
    static constexpr Index kPartsPadding = 48;
    static constexpr Index kPartsStride = kSpan / Cell + kPartsPadding;
    static_assert(kPartsPadding >= kCellSlack && kSpan / Cell % kLanes == 0);
    static_assert(kMostDepth <= kChunk && kSpan % kDepth == 0 && (kDepth | kMostDepth) / 4 % sizeof(Ints) == 0,
                  "`decode` fills the tile from whole vectors of codes");

    // See Note [Sums that are floats already].
    static constexpr bool kIsBiased = kPasses == 1;
    static constexpr float kBias = 0x1.8p23f;
    static constexpr int kBiasBits = 0x4B400000;

    // One cell of an activation row, with its bytes in the order of the tile.
    struct Record {
        Byte limbs[Limbs][Cell];  // the low one first
        float unit;
        float sum;  // of the integers, times `sum_factor`, and for an offset also times the unit
        int start;  // of the integer sum: cancels the bias that the weights' bytes carry, and adds any kBias
    };

    using Tile = Ints[kMostDepth / 4 * kGroup];

    // Of one cell of a panel.
    struct CellParts {
        Floats scales[kVectors], extras[kVectors];
    };
    using Parts = CellParts[kSpan / Cell];

    // What one call of the micro-kernel works on, apart from its rows.
    struct Piece {
        const Ints* tile;
        const CellParts* parts;
        Index cells;
        Index stride;   // of the sums
        bool is_first;  // whether the sums are still to be initialized
        Lookahead ahead;
        Index lines;  // to prefetch for each cell
    };

    // Calls `body` with the kind of extra as a compile-time constant.
    template <class Body>
    BT_INLINE void with_extra(Body body) const {
        if constexpr (WeightLimbs == 1 || kIsWidened) {
            if (extra_ == Extra::zero_point) return body(std::integral_constant<Extra, Extra::zero_point>{});
            if (extra_ == Extra::offset) return body(std::integral_constant<Extra, Extra::offset>{});
        }
        body(std::integral_constant<Extra, Extra::none>{});
    }

    // The records are in the order in which the micro-kernel reads them: [range of k][run][cell][row of the run].
    Record* records(Index first, Index run) const {
        const Index cells = min(depth_, length_ - first) / Cell;
        return static_cast<Record*>(records_.data) + first / Cell * p_.m + run_starts_[run] * cells;
    }

    bool pack(Index run, Index m) const {
        const int bias = decoder_.conversion.bias * (WeightLimbs == 2 && !kIsWidened ? 257 : 1);
        const Ints order = order_of_fields(decoder_.slot_bits);
        const Index rows = run_starts_[run + 1] - run_starts_[run];
        IntegerRow<Cell> row(p_, cells_, m);
        for (Index first = 0; first < length_; first += depth_) {
            const Index count = min(depth_, cells_.padded_k - first);
            Buffer<std::int16_t> values;
            Buffer<float> units;
            Buffer<Byte> limbs[Limbs];
            row.convert(first, count, values, units);
            for (Index i = 0; i < count; i += sizeof(Ints)) {
                Ints low = look_up(limbs_of<false>(values + i), order);
                Ints high = look_up(limbs_of<true>(values + i), order);
                if constexpr (kIsWidened) join_limbs(low, high);
                store(limbs[0] + i, low);
                if constexpr (Limbs == 2) store(limbs[1] + i, high);
            }
            Record* record = records(first, run) + (m - run_starts_[run]);
            for (Index c = 0; c < min(depth_, length_ - first) / Cell; ++c, record += rows) {
                int sum = 0;
                for (int i = 0; i < Cell; ++i) sum += values[c * Cell + i];
                for (int limb = 0; limb < Limbs; ++limb)
                    __builtin_memcpy(record->limbs[limb], limbs[limb] + c * Cell, Cell);
                record->unit = units[c];
                record->sum = float(sum) * sum_factor(extra_) * (extra_ == Extra::offset ? units[c] : 1);
                record->start = (kIsBiased ? kBiasBits : 0) - bias * sum;
            }
        }
        return row.is_accurate();
    }

    void multiply(Byte* workspace, Index n, Index width) const {
        Ints* const tile = reinterpret_cast<Ints*>(workspace);
        Parts* const parts = reinterpret_cast<Parts*>(workspace + sizeof(Tile));
        float* const sums = reinterpret_cast<float*>(parts + panels_);
        Piece piece{tile, nullptr, 0, panels_ * kPanel, true, {}, 0};
        // A small batch waits for memory, so its micro-kernel prefetches the rows of the next task as one stream.
        if (p_.m < kLeastWideBatch) {
            const Index calls = length_ / Cell * runs_;
            piece.lines = divide_up(kPanel * min(op_.codes.stride[0], 2 * op_.columns), 64 * calls);
            piece.ahead = Lookahead::after(op_, n, kPanel, max<Index>(calls * piece.lines, 1));
        }
        for (Index first = 0; first < length_; first += depth_, piece.is_first = false) {
            const Index count = min(depth_, length_ - first);
            piece.cells = count / Cell;
            for (Index i = 0; i < width; i += kPanel) {
                if (first % kSpan == 0)
                    load_parts(parts[i / kPanel], n + i, width - i, first, min(kSpan, cells_.padded_k - first));
                piece.parts = parts[i / kPanel] + first % kSpan / Cell;
                decoder_.decode(tile, n + i, first, count);
                if constexpr (kIsWidened) widen_tile(tile, count);
                // Otherwise the rows of the next tile are prefetched between the calls.
                const bool is_last = i + kPanel >= width;
                const bool is_end = is_last && first + depth_ >= length_;
                const Index next_row = is_last && !is_end ? n : n + i + kPanel;
                const Index next_first = is_end ? 0 : is_last ? first + depth_ : first;
                const Index per_run = piece.lines ? 0 : divide_up(kPanel, runs_);
                with_extra([&](auto kind) {
                    for (Index run = 0; run < runs_; ++run) {
                        for (Index r = run * per_run; r < min((run + 1) * per_run, kPanel); ++r)
                            prefetch_codes(next_row + r, next_first);
                        const Index m = run_starts_[run];
                        with_constant<kRows>(run_starts_[run + 1] - m, [&](auto rows) {
                            accumulate<rows, kind>(piece, records(first, run), sums + m * piece.stride + i);
                        });
                    }
                });
            }
        }
        recompute_non_finite(p_, n, width, sums, piece.stride);
        for (Index m = 0; m < p_.m; ++m) write_results(p_, m, n, width, bounded(sums + m * piece.stride, piece.stride));
    }

    // Works from the end, since the tile doubles in place.
    static void widen_tile(Ints* tile, Index count) {
        for (Index i = count / 4 - 1; i >= 0; --i) {
            BT_UNROLL
            for (int v = 0; v < kVectors; ++v) {
                const Ints bytes = tile[i * kVectors + v];
                tile[i * kGroup + v] = Ints(even_bytes(bytes));
                tile[i * kGroup + kVectors + v] = Ints(odd_bytes(bytes));
            }
        }
    }

    // Prefetches a weight row's share of a tile. The row need not exist.
    BT_INLINE void prefetch_codes(Index row, Index first) const {
        const Index bytes = min(depth_, length_ - first) / 8 * op_.element.bits;
        const Index start = row * op_.codes.stride[0] + first / 8 * op_.element.bits;
        for (Index byte = 0; byte < bytes; byte += 64) prefetch_ahead<2>(op_.codes.data, start + byte);
    }

    // Loads each cell's scales and extras, in vectors along the outputs.
    void load_parts(CellParts* parts, Index n, Index width, Index first, Index count) const {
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
                          [&](int i, Ints column) {
                              const Floats scale = Floats(column) * factor;
                              // Veltkamp's splitting, which rounds to 22 bits.
                              parts[c + i].scales[v] = kIsBiased ? 5 * scale - (5 * scale - scale) : scale;
                          });
                if (extra_ == Extra::none) continue;
                transpose([&](int i) { return load<Ints>(extras[i] + c); },
                          [&](int i, Ints column) { parts[c + i].extras[v] = Floats(column); });
            }
        }
    }

    // The integer dot products of one cell. If either operand has two limbs, it sums the high ones first, and shifts
    // that sum up by a byte.
    template <int Rows>
    static BT_INLINE void dot_cell(const Ints* tile, const Record* x, Ints (&dots)[Rows][kVectors]) {
        BT_UNROLL
        for (int pass = kPasses - 1; pass >= 0; --pass) {
            const Ints* w = tile + pass % WeightLimbs * kVectors;
            asm volatile("" : "+r"(w));  // or the compiler would keep the weights from one pass to the next, and spill
            BT_UNROLL
            for (int r = 0; r < Rows; ++r) {
                if (pass != 0) break;
                BT_UNROLL
                for (int v = 0; v < kVectors; ++v) dots[r][v] = (dots[r][v] << 8) + x[r].start;
            }
            BT_UNROLL
            for (int i = 0; i < Cell / 4; ++i) {
                BT_UNROLL
                for (int r = 0; r < Rows; ++r) {
                    const Ints four = splat(load<int>(x[r].limbs[pass % Limbs] + 4 * i));
                    BT_UNROLL
                    for (int v = 0; v < kVectors; ++v) dots[r][v] = dot_bytes(dots[r][v], w[i * kGroup + v], four);
                }
            }
        }
    }

    // The same without a byte dot product.
    template <int Rows>
    static BT_INLINE void dot_cell_in_pairs(const Ints* tile, const Record* x, Ints (&dots)[Rows][kVectors]) {
        constexpr int kTogether = kIsWidened ? 1 : Together;
        Shorts pairs[Rows][kVectors];
        BT_UNROLL
        for (int step = 0; step < Cell / 4 * Limbs; ++step) {
            Ints w[kVectors];
            BT_UNROLL
            for (int v = 0; v < kVectors; ++v) w[v] = in_register(tile[step * kVectors + v]);
            BT_UNROLL
            for (int r = 0; r < Rows; ++r) {
                const Ints four = splat(load<int>(x[r].limbs[step % Limbs] + step / Limbs * 4));
                BT_UNROLL
                for (int v = 0; v < kVectors; ++v) {
                    if constexpr (kIsWidened) {
                        const Ints sum = step ? dots[r][v] : splat(x[r].start);
                        dots[r][v] = in_register(dot_shorts(sum, Shorts(w[v]), Shorts(four)));
                    } else {
                        const Shorts sum = step % kTogether ? pairs[r][v] : Shorts{};
                        pairs[r][v] = Shorts(in_register(Ints(sum + dot_byte_pairs(w[v], four))));
                    }
                }
            }
            if (kIsWidened || (step + 1) % kTogether) continue;
            BT_UNROLL
            for (int i = 0; i < Rows * kVectors; ++i) {
                Ints& dot = dots[i / kVectors][i % kVectors];
                dot = dot_shorts(step < kTogether ? splat(x[i / kVectors].start) : dot,
                                 pairs[i / kVectors][i % kVectors], Shorts{} + 1);
            }
        }
    }

    // The micro-kernel: adds the products of `Rows` activation rows and the tile to the sums.
    template <int Rows, Extra Kind>
    static __attribute__((noinline)) void accumulate(Piece& piece, const Record* x, float* sums) {
        Floats totals[Rows][kVectors] = {};
        Lookahead ahead = piece.ahead;
        const Index lines = piece.lines;
        const Ints* tile = piece.tile;
        const CellParts* parts = piece.parts;
        for (const CellParts* const end = parts + piece.cells; parts < end; ++parts) {
            BT_ROLLED
            for (Index i = 0; i < lines; ++i) ahead();
            Ints dots[Rows][kVectors] = {};
            if constexpr (kIsa.has_byte_dot) dot_cell<Rows>(tile, x, dots);
            else dot_cell_in_pairs<Rows>(tile, x, dots);
            BT_UNROLL
            for (int r = 0; r < Rows; ++r) {
                BT_UNROLL
                for (int v = 0; v < kVectors; ++v) {
                    const Floats scale = parts->scales[v];
                    Floats dot = kIsBiased ? Floats(dots[r][v]) : to_floats(dots[r][v]);
                    // This sum is exact with 8-bit activations, where every term is an integer below 2^24.
                    if constexpr (Kind == Extra::zero_point) dot = fma(parts->extras[v], splat(x[r].sum), dot);
                    if constexpr (Kind == Extra::offset)
                        totals[r][v] = fma(parts->extras[v], splat(x[r].sum), totals[r][v]);
                    dot = kIsBiased ? fma(dot, scale, scale * -kBias) : dot * scale;
                    totals[r][v] = fma(dot, splat(x[r].unit), totals[r][v]);
                }
            }
            x += Rows;
            tile += Cell / 4 * kGroup;
        }
        piece.ahead = ahead;
        const Index stride = piece.stride;
        const bool is_first = piece.is_first;
        BT_UNROLL
        for (int r = 0; r < Rows; ++r) {
            BT_UNROLL
            for (int v = 0; v < kVectors; ++v) {
                float* const sum = sums + r * stride + v * kLanes;
                store(sum, is_first ? totals[r][v] : load<Floats>(sum) + totals[r][v]);
            }
        }
    }

    const Pool& pool_;
    const Product& p_;
    const Operand& op_;
    const Cells& cells_;
    const TileDecoder& decoder_;
    const Extra extra_;
    const Index length_;  // of a row with its padding, which here need not fill a step of the GEMV
    const Index depth_;   // elements in a tile
    const Index panels_;  // in a task
    const Index workspace_bytes_;
    Scratch records_, workspaces_;
    Index runs_ = 0;  // of activation rows, one for each call of the micro-kernel
    Index run_starts_[kMaxBatch / kRows + 2];
};

}  // namespace
}  // namespace bt::BT_ISA
