// Dot products of integer-valued weights with integer activations, in the shape that dot_float.h describes.
// Packed codes are shuffled so that each 32-bit lane sees one cell. A whole turn then adds up in integers, and takes
// one conversion and one vector of scales.
#pragma once

#include "integers.h"
#include "turns.h"

namespace bt::BT_ISA {
namespace {

// Codes of 2 or 4 bits become small unsigned bytes, which meet activations that are split into `Planes` of bytes. Codes
// of 8 bits are widened, and meet 16-bit activations.
template <int Bits, int Cell, int Planes>
class IntegerDot {
    static constexpr int kPerLane = Bits == 8 ? 16 : Cell;
    static constexpr int kLoads = kPerLane * Bits / 32;
    static constexpr int kVectors = Bits == 8 ? 8 : Cell / 4;  // of decoded weights

  public:
    static constexpr Path kPath = Path::gemv_integer;
    static constexpr int kCell = Cell;
    static constexpr int kTurn = kLanes * kPerLane;
    static constexpr int kPerAddition = kTurn;
    static_assert(kChunk % kTurn == 0, "`pack` rounds a chunk up to whole steps");

    IntegerDot(const Pool& pool, const Product& p, const Cells& cells)
        : rows_(p.m),
          bytes_(p.weight->element),
          table_(repeat_table(p.weight->element.lookup)),
          flip_(Ints(Bytes{} + Byte(bytes_.flip))),
          has_offset_(p.weight->offset.data),
          has_extras_(has_offset_ || p.weight->zero_point.data),
          is_plain_(Bits == 8 ? is_int8(p.weight->element) : p.weight->element.lookup_is_identity),
          memory_(p.m * divide_up(cells.width, kTurn) * Index(sizeof(Step))) {
        for_each_row_task(pool, p, [&](Index m) {
            if (!pack(p, cells, m)) __atomic_store_n(&is_accurate, false, __ATOMIC_RELAXED);
        });
    }

    bool is_accurate = true;  // whether integers can carry the activations

    Index reach() const { return 0; }

    BT_INLINE void prepare(Bounded<float> scales, Bounded<float> extras, Index cells) const {
        if (has_offset_) offsets_to_zero_points(scales, extras, cells);
    }

    template <bool Single>
    BT_INLINE void add(const Rows& rows, Totals& totals) const {
        if (has_extras_) is_plain_ ? add<Single, true, true>(rows, totals) : add<Single, false, true>(rows, totals);
        else is_plain_ ? add<Single, true, false>(rows, totals) : add<Single, false, false>(rows, totals);
    }

  private:
    // A turn of an activation row, in the order of the decoded weights.
    struct Step {
        Ints values[Planes][kVectors];  // the low plane first
        Ints corrections;               // for the bias of the weights' integers
        Floats minus_sums, units;

        BT_INLINE Ints dot(const Ints* w, Ints sum) const {
            if constexpr (Bits == 8) return dot_short_vectors<kVectors>(sum, w, values[0]);
            if constexpr (Planes == 2) sum = dot_small_bytes<kVectors, 256>(sum, w, values[1]);
            return dot_small_bytes<kVectors, 1>(sum, w, values[0]);
        }
    };

    // Which run of kPerLane elements a lane sees, since shuffles stay inside each four lanes.
    static constexpr int run_of(int lane) {
        constexpr int kPerQuad = 4 / kLoads;
        return lane % 4 / kPerQuad * (kLanes / kLoads) + lane / 4 * kPerQuad + lane % kPerQuad;
    }

    struct CellOfLane {
        static constexpr int of(int lane) { return run_of(lane) * kPerLane / Cell; }
    };

    static BT_INLINE Floats by_lane(const float* per_cell) {
        return pick<CellOfLane>(load<Floats>(per_cell), Floats{});
    }

    Step* steps() const { return static_cast<Step*>(memory_.data); }

    template <bool Single, bool IsPlain, bool HasExtras>
    BT_INLINE void add(const Rows& rows, Totals& totals) const {
        constexpr int kBytes = kLoads * sizeof(Ints);
        const Index batch = Single ? 1 : rows.batch;
        const Step* const first = steps() + std::size_t(rows.first) / kTurn * batch;
        take_turns<Single ? 1 : kAnyBatch, kTurn, kBytes, Cell>(
            rows, kBytes, first, batch,
            totals, [&](Turn turn, const Step* x, Floats* to) __attribute__((always_inline)) {
                Ints w[kVectors];
                decode<IsPlain>(turn.codes, w);
                const Floats scales = by_lane(turn.scales) * kOverflowProbe;
                Floats zero_points{};
                if constexpr (HasExtras) zero_points = by_lane(turn.extras);
                Floats* const end = to + batch;
                do {
                    Floats dot = to_floats(x->dot(w, x->corrections));
                    // Exact with 8-bit activations, where every term is an integer below 2^24.
                    if constexpr (HasExtras) dot = fma(zero_points, x->minus_sums, dot);
                    *to = fma(dot * x->units, scales, *to);
                } while (++x, ++to < end);
            });
    }

    template <bool IsPlain>
    BT_INLINE void decode(const Byte* codes, Ints* w) const {
        Ints lanes[kLoads];
        BT_UNROLL
        for (int i = 0; i < kLoads; ++i) lanes[i] = load<Ints>(codes + i * sizeof(Ints));
        deal_within_quads<kLoads>(lanes);
        if constexpr (Bits == 8) {
            if constexpr (!IsPlain) {
                BT_UNROLL
                for (int i = 0; i < kLoads; ++i)
                    lanes[i] = bytes_.is_magnitude ? from_magnitudes(lanes[i]) : lanes[i] ^ flip_;
            }
            BT_UNROLL
            for (int i = 0; i < kLoads; ++i) {
                w[2 * i] = Ints(low_bytes_times<1>(Halves(lanes[i])));
                w[2 * i + 1] = Ints(Shorts(lanes[i]) >> 8);
            }
        } else {
            BT_UNROLL
            for (int i = 0; i < kVectors; ++i) w[i] = field_of_bytes<Bits>(lanes[i / (8 / Bits)], i % (8 / Bits));
            if constexpr (IsPlain) return;
            BT_UNROLL
            for (int i = 0; i < kVectors; ++i) w[i] = look_up(table_, w[i]);
        }
    }

    bool pack(const Product& p, const Cells& cells, Index m) const {
        constexpr Byte kEvenFirst[] = {0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15};
        const Ints order = Bits == 8 ? repeat_table(kEvenFirst) : order_of_fields(Bits);
        const float step = Bits == 8 ? bytes_.unit : p.weight->element.lookup_step;
        const int bias = Bits == 8 ? bytes_.bias : int(p.weight->element.lookup_bias);
        Ints ones[kVectors];
        for (Ints& each : ones) each = splat(Bits == 8 ? 0x00010001 : 0x01010101);
        IntegerRow<Cell> row(p, cells, m);
        for (Index first = 0; first < cells.width; first += kChunk) {
            const Index count = round_up(min<Index>(kChunk, cells.width - first), kTurn);
            Buffer<std::int16_t> values;
            Buffer<float> units;
            row.convert(first, count, values, units);
            for (Index k = 0; k < count; k += kTurn) {
                Step& x = steps()[(first + k) / kTurn * rows_ + m];
                for (int plane = 0; plane < Planes; ++plane) {
                    Ints runs[kVectors];
                    for (int v = 0; v < kVectors; ++v) {
                        const std::int16_t* const from = values + k + v * (kTurn / kVectors);
                        runs[v] = look_up(Bits == 8 ? load<Ints>(from)
                                          : plane   ? plane_of<true>(from)
                                                    : plane_of<false>(from),
                                          order);
                    }
                    BT_UNROLL
                    for (int lane = 0; lane < kLanes; ++lane) {
                        const Byte* const from = reinterpret_cast<const Byte*>(runs) + run_of(lane) * 4 * kVectors;
                        Byte* const to = reinterpret_cast<Byte*>(x.values[plane]) + 4 * lane;
                        BT_UNROLL
                        for (int v = 0; v < kVectors; ++v) store(to + v * sizeof(Ints), load<int>(from + 4 * v));
                    }
                }
                const Ints sums = x.dot(ones, Ints{});
                x.corrections = sums * -bias;
                x.minus_sums = to_floats(-sums);
                x.units = by_lane(units + k / Cell) * step;
            }
        }
        return row.is_accurate();
    }

    const Index rows_;
    const ByteCodes bytes_;
    const Ints table_, flip_;
    const bool has_offset_, has_extras_;
    const bool is_plain_;  // whether the codes are the integers
    Scratch memory_;       // [turn][row]
};

}  // namespace
}  // namespace bt::BT_ISA
