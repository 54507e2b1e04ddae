// The integer dot loop of the GEMV kernel, for integer-valued weights of 2, 4 or 8 bits. gemv.h describes its
// interface, and integers.h its activations.
//
// Integer sums can only be formed among elements that share a scale. So the packed codes are shuffled until each 32-bit
// lane holds codes of one cell in all vectors. A whole step then adds up in integers, and needs just one conversion to
// float and one vector of scales. For 4-bit codes, four lanes and cells A to D of 32 elements, where A0 is the 32-bit
// word with the first eight codes of A:
//
//   loaded           deinterleaved      unpacked to bytes; each lane holds these elements of its cell
//   A0 A1 A2 A3      A0 B0 C0 D0   ->   w[0]:  0  2  4  6      w[1]:  1  3  5  7
//   B0 B1 B2 B3      A1 B1 C1 D1   ->   w[2]:  8 10 12 14      w[3]:  9 11 13 15
//   C0 C1 C2 C3      A2 B2 C2 D2   ->   w[4]: 16 18 20 22      w[5]: 17 19 21 23
//   D0 D1 D2 D3      A3 B3 C3 D3   ->   w[6]: 24 26 28 30      w[7]: 25 27 29 31
//
// The activations are put into the same order once, when they are packed.
#pragma once

#include "fallback.h"
#include "integers.h"
#include "streams.h"

namespace bt::BT_ISA {
namespace {

// Codes of 2 or 4 bits become small unsigned bytes, and are multiplied by each of the `Limbs` bytes of the activations.
// Codes of 8 bits are widened to 16 bits, and are multiplied by whole 16-bit activations.
template <int Bits, int Cell, int Limbs>
class IntegerDot {
    static constexpr int kPerLane = Bits == 8 ? 16 : Cell;
    static constexpr int kLoads = kPerLane * Bits / 32;
    static constexpr int kVectors = Bits == 8 ? 8 : Cell / 4;  // of decoded weights

  public:
    static constexpr Path kPath = Path::gemv_integer;
    static constexpr int kCell = Cell;
    static constexpr int kStep = kLanes * kPerLane;
    static constexpr int kPerAddition = kStep;
    static_assert(kChunk % kStep == 0, "`pack` rounds a chunk up to whole steps");

    IntegerDot(const Pool& pool, const Product& p, const Cells& cells)
        : rows_(p.m),
          bytes_(p.weight->element),
          table_(repeat_table(p.weight->element.lookup)),
          flip_(Ints(Bytes{} + Byte(bytes_.flip))),
          has_offset_(p.weight->offset.data),
          has_extras_(has_offset_ || p.weight->zero_point.data),
          is_plain_(Bits == 8 ? is_int8(p.weight->element) : p.weight->element.lookup_is_identity),
          memory_(p.m * divide_up(cells.padded_k, kStep) * Index(sizeof(PackedStep))) {
        for_each_row_task(pool, p, [&](Index m) {
            if (!pack(p, cells, m)) __atomic_store_n(&is_accurate, false, __ATOMIC_RELAXED);
        });
    }

    bool is_accurate = true;  // whether integers represent the activations well enough

    Index overread() const { return 0; }

    BT_INLINE void prepare(Bounded<float> scales, Bounded<float> extras, Index cells) const {
        if (has_offset_) offsets_to_zero_points(scales, extras, cells);
    }

    template <bool Single>
    BT_INLINE void add(const Rows& rows, Totals& totals) const {
        if (has_extras_) is_plain_ ? add<Single, true, true>(rows, totals) : add<Single, false, true>(rows, totals);
        else is_plain_ ? add<Single, true, false>(rows, totals) : add<Single, false, false>(rows, totals);
    }

  private:
    // One step of an activation row, in the order of the decoded weights.
    struct PackedStep {
        Ints values[Limbs][kVectors];  // the low limb first
        Ints corrections;              // cancel the bias that the weights' integers carry
        Floats minus_sums;             // the negated sum of each lane's activations, for the zero points
        Floats units;

        BT_INLINE Ints dot(const Ints* w, Ints sum) const {
            if constexpr (Bits == 8) return dot_short_vectors<kVectors>(sum, w, values[0]);
            if constexpr (Limbs == 2) sum = dot_small_bytes<kVectors, 256>(sum, w, values[1]);
            return dot_small_bytes<kVectors, 1>(sum, w, values[0]);
        }
    };

    // Returns which run of kPerLane elements of a step ends up in a lane. With more than four lanes the runs are out of
    // order, because the shuffles stay within quads.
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

    PackedStep* steps() const { return static_cast<PackedStep*>(memory_.data); }

    template <bool Single, bool IsPlain, bool HasExtras>
    BT_INLINE void add(const Rows& rows, Totals& totals) const {
        constexpr int kBytes = kLoads * sizeof(Ints);
        const Index batch = Single ? 1 : rows.batch;
        const PackedStep* const first = steps() + std::size_t(rows.first) / kStep * batch;
        interleave_streams<Single ? 1 : kAnyBatch, kStep, kBytes, Cell>(
            rows, kBytes, first, batch,
            totals, [&](StepWeights step, const PackedStep* x, Floats* to) __attribute__((always_inline)) {
                Ints w[kVectors];
                decode<IsPlain>(step.codes, w);
                const Floats scales = by_lane(step.scales) * kOverflowProbe;
                Floats zero_points{};
                if constexpr (HasExtras) zero_points = by_lane(step.extras);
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
        deinterleave_quads<kLoads>(lanes);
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

    // Packs activation row m, and returns whether it is accurate as integers.
    bool pack(const Product& p, const Cells& cells, Index m) const {
        constexpr Byte kEvenFirst[] = {0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15};
        const Ints order = Bits == 8 ? repeat_table(kEvenFirst) : order_of_fields(Bits);
        const float weight_unit = Bits == 8 ? bytes_.unit : p.weight->element.lookup_step;
        const int bias = Bits == 8 ? bytes_.bias : int(p.weight->element.lookup_bias);
        Ints ones[kVectors];
        for (Ints& each : ones) each = splat(Bits == 8 ? 0x00010001 : 0x01010101);
        IntegerRow<Cell> row(p, cells, m);
        for (Index first = 0; first < cells.padded_k; first += kChunk) {
            const Index count = round_up(min<Index>(kChunk, cells.padded_k - first), kStep);
            Buffer<std::int16_t> values;
            Buffer<float> units;
            row.convert(first, count, values, units);
            for (Index k = 0; k < count; k += kStep) {
                PackedStep& x = steps()[(first + k) / kStep * rows_ + m];
                for (int limb = 0; limb < Limbs; ++limb) {
                    Ints runs[kVectors];
                    for (int v = 0; v < kVectors; ++v) {
                        const std::int16_t* const from = values + k + v * (kStep / kVectors);
                        runs[v] = look_up(Bits == 8 ? load<Ints>(from)
                                          : limb    ? limbs_of<true>(from)
                                                    : limbs_of<false>(from),
                                          order);
                    }
                    BT_UNROLL
                    for (int lane = 0; lane < kLanes; ++lane) {
                        const Byte* const from = reinterpret_cast<const Byte*>(runs) + run_of(lane) * 4 * kVectors;
                        Byte* const to = reinterpret_cast<Byte*>(x.values[limb]) + 4 * lane;
                        BT_UNROLL
                        for (int v = 0; v < kVectors; ++v) store(to + v * sizeof(Ints), load<int>(from + 4 * v));
                    }
                }
                const Ints sums = x.dot(ones, Ints{});
                x.corrections = sums * -bias;
                x.minus_sums = to_floats(-sums);
                x.units = by_lane(units + k / Cell) * weight_unit;
            }
        }
        return row.is_accurate();
    }

    const Index rows_;
    const ByteCodes bytes_;
    const Ints table_, flip_;
    const bool has_offset_, has_extras_;
    const bool is_plain_;  // whether the codes are the integers themselves, and need no conversion
    Scratch memory_;       // the packed activations, [step][row]
};

}  // namespace
}  // namespace bt::BT_ISA
