// The integer dot loop of the GEMV kernel, for any of the code readers of readers.h. streams.h describes its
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
// With 8-bit slots a lane holds only 16 elements, so that a step needs no more than four loads.
// The activations are put into the same order once, when they are packed.
#pragma once

#include "fallback.h"
#include "integers.h"
#include "streams.h"

namespace bt::BT_ISA {
namespace {

// Where the elements of a step go.
template <int SlotBits, int Cell>
struct StepOrder {
    static constexpr int kPerLane = SlotBits == 8 ? 16 : Cell;
    static constexpr int kLoads = kPerLane * SlotBits / 32;
    static constexpr int kVectors = kPerLane / 4;  // of bytes
    static constexpr int kStep = kLanes * kPerLane;
    static_assert(kChunk % kStep == 0, "`pack` rounds a chunk up to whole steps");

    // Returns which run of kPerLane elements of a step ends up in a lane. With more than four lanes the runs are out of
    // order, because the shuffles stay within quads.
    static constexpr int run_of(int lane) {
        constexpr int kPerQuad = 4 / kLoads;
        return lane % 4 / kPerQuad * (kLanes / kLoads) + lane / 4 * kPerQuad + lane % kPerQuad;
    }

    // The cell of a lane.
    static constexpr int of(int lane) { return run_of(lane) * kPerLane / Cell; }

    static BT_INLINE Floats by_lane(const float* per_cell) { return pick<StepOrder>(load<Floats>(per_cell), Floats{}); }
};

// Adds to each 32-bit lane `Factor` times the products of its bytes in `Count` pairs of vectors. `x` is signed, and `w`
// is at most `Max`. Without a byte dot product, as many vectors as cannot overflow are first added up in 16 bits.
template <int Count, int Max, int Factor>
BT_INLINE Ints dot_byte_vectors(Ints sum, const Ints* w, const Ints* x) {
    if constexpr (kIsa.has_byte_dot) {
        Ints products = Factor == 1 ? sum : Ints{};
        BT_UNROLL
        for (int i = 0; i < Count; ++i) products = dot_bytes(products, w[i], x[i]);
        return Factor == 1 ? products : sum + products * Factor;
    } else {
        constexpr int kTogether = Max < 32 ? 4 : Max < 64 ? 2 : 1;
        static_assert(Count % kTogether == 0 && kTogether * 2 * Max * 128 < 1 << 15);
        BT_UNROLL
        for (int i = 0; i < Count; i += kTogether) {
            Shorts pairs = dot_byte_pairs(w[i], x[i]);
            BT_UNROLL
            for (int j = 1; j < kTogether; ++j) pairs += dot_byte_pairs(w[i + j], x[i + j]);
            sum = dot_shorts(sum, pairs, Shorts{} + std::int16_t(Factor));
        }
        return sum;
    }
}

// Activations packed as integers, in the layout [step][row]. They are `Limbs` bytes each, or with `AsShorts` whole
// 16-bit integers.
template <int SlotBits, int Cell, int Limbs, bool AsShorts>
class IntegerActivations {
    using Order = StepOrder<SlotBits, Cell>;
    static constexpr int kVectors = Order::kVectors;
    static_assert(!AsShorts || Limbs == 2);

  public:
    // One step of an activation row, in the order of the decoded weights.
    struct Step {
        Ints values[Limbs][kVectors];  // the low limb first, or the integers that meet the even bytes first
        Ints corrections;              // cancel the bias that the weights' bytes carry
        Floats sums, units;            // see `scale_cell`
    };

    __attribute__((noinline)) IntegerActivations(const Pool& pool, const Product& p, const Cells& cells, int bias)
        : rows_(p.m), memory_(p.m * divide_up(cells.padded_k, Order::kStep) * Index(sizeof(Step))) {
        for_each_row_task(pool, p, [&](Index m) {
            if (!pack(p, cells, m, bias)) __atomic_store_n(&is_accurate, false, __ATOMIC_RELAXED);
        });
    }

    bool is_accurate = true;  // whether integers represent the activations well enough

    BT_INLINE Step* at(Index first) const {
        return static_cast<Step*>(memory_.data) + std::size_t(first) / Order::kStep * rows_;
    }

  private:
    // Packs activation row m, and returns whether it is accurate as integers.
    bool pack(const Product& p, const Cells& cells, Index m, int bias) const {
        const Ints order = order_of_fields(SlotBits);
        const float factor = sum_factor(extra_of(*p.weight));
        Ints ones[kVectors];
        for (Ints& each : ones) each = splat_byte(1);
        IntegerRow<Cell> row(p, cells, m);
        for (Index first = 0; first < cells.padded_k; first += kChunk) {
            const Index count = round_up(min<Index>(kChunk, cells.padded_k - first), Order::kStep);
            Buffer<std::int16_t> values;
            Buffer<float> units;
            row.convert(first, count, values, units);
            for (Index k = 0; k < count; k += Order::kStep) {
                Step& x = at(first + k)[m];
                for (int limb = 0; limb < Limbs; ++limb) {
                    Ints runs[kVectors];
                    for (int v = 0; v < kVectors; ++v) {
                        const std::int16_t* const from = values + k + v * sizeof(Ints);
                        runs[v] = look_up(limb ? limbs_of<true>(from) : limbs_of<false>(from), order);
                    }
                    BT_UNROLL
                    for (int lane = 0; lane < kLanes; ++lane) {
                        const Byte* const from =
                            reinterpret_cast<const Byte*>(runs) + Order::run_of(lane) * Order::kPerLane;
                        Byte* const to = reinterpret_cast<Byte*>(x.values[limb]) + 4 * lane;
                        BT_UNROLL
                        for (int v = 0; v < kVectors; ++v) store(to + v * sizeof(Ints), load<int>(from + 4 * v));
                    }
                }
                Ints sums = dot_byte_vectors<kVectors, 1, 1>(Ints{}, ones, x.values[0]);
                if constexpr (Limbs == 2) sums = dot_byte_vectors<kVectors, 1, 256>(sums, ones, x.values[1]);
                x.corrections = sums * -bias;
                x.sums = to_floats(sums) * factor;
                x.units = Order::by_lane(units + k / Cell);
                for (int v = 0; AsShorts && v < kVectors; ++v) join_limbs(x.values[0][v], x.values[Limbs - 1][v]);
            }
        }
        return row.is_accurate();
    }

    const Index rows_;
    Scratch memory_;
};

// Whether the dot loop widens a reader's bytes to 16 bits. Without a byte dot product it must, if their products would
// overflow `dot_byte_pairs`. For large bytes that is also faster than multiplying them by two limbs.
template <class Reader, int Limbs>
constexpr bool kWidens = !kIsa.has_byte_dot && Reader::kMax > (Limbs == 2 ? 63 : 127);

// `Limbs` is the number of bytes in an activation.
template <class Reader, int Cell, int Limbs>
class IntegerDot final : public DotLoop {
    using Order = StepOrder<Reader::kSlotBits, Cell>;
    using Activations = IntegerActivations<Reader::kSlotBits, Cell, Limbs, kWidens<Reader, Limbs>>;
    using Step = typename Activations::Step;
    static constexpr int kLoads = Order::kLoads;
    static constexpr int kVectors = Order::kVectors;

  public:
    IntegerDot(const Pool& pool, const Product& p, const Cells& cells, const Reader& reader)
        : DotLoop({Path::gemv_integer, Order::kStep, Order::kStep, Index(sizeof(Ints)) - reader.layout.stride()}),
          reader_(reader),
          x_(pool, p, cells, reader.convert.bias),
          extra_(extra_of(*p.weight)),
          last_step_((cells.padded_k - 1) / Order::kStep * Order::kStep) {
        const Index loads = divide_up(cells.left_padding + p.k - last_step_, Order::kStep / kLoads);
        if (kLoads == kStreams && p.m == 1 && loads < kLoads) share_last_step(int(loads));
    }

    bool is_accurate() const { return x_.is_accurate; }

    void add(const Rows& rows, Totals& totals) const override {
        rows.batch == 1 ? add<true>(rows, totals) : add<false>(rows, totals);
    }

  private:
    // Note [Shared steps]
    // A row of 576 elements would spend nearly half of its time on the padding of its second step. So if a row needs
    // only some loads of its last step, each of them becomes a shared step, which takes that load from all four
    // streams. Lane i then belongs to stream i % 4, and meets the activations that the load's own lane in that quad
    // would.
    struct Shared {
        Step x;
        Ints cells;  // of each lane, counted from the start of the last step
    };

    static BT_INLINE Ints stream_of_lanes() { return pick<PlaceInQuad>(Ints{0, 1, 2, 3}, Ints{}); }
    struct PlaceInQuad {
        static constexpr int of(int lane) { return lane % 4; }
    };

    void share_last_step(int loads) {
        const Ints* const whole = reinterpret_cast<const Ints*>(x_.at(last_step_));
        for (shared_count_ = 0; shared_count_ < loads; ++shared_count_) {
            Shared& shared = shared_[shared_count_];
            Ints lanes;
            for (int i = 0; i < kLanes; ++i) {
                lanes[i] = i / 4 * 4 + shared_count_;
                shared.cells[i] = Order::of(lanes[i]);
            }
            for (std::size_t v = 0; v < sizeof(Step) / sizeof(Ints); ++v)
                store(reinterpret_cast<Ints*>(&shared.x) + v, permute(load<Ints>(whole + v), lanes));
        }
    }

    template <bool Single>
    BT_INLINE void add(const Rows& rows, Totals& totals) const {
        const Reader reader = reader_;
        const Index stride = reader.layout.stride();
        const Index batch = Single ? 1 : rows.batch;
        const Extra extra = Reader::kLimbs == 2 ? Extra::none : extra_;
        const Floats factor = splat(kOverflowProbe * reader.convert.unit);
        // `codes(i)` is the address of load i, and `part(is_extra)` gives each lane's scale or extra.
        const auto multiply = [&](auto codes, auto part, const Step* x, Floats* to) __attribute__((always_inline)) {
            Ints slots[kLoads];
            BT_UNROLL
            for (int i = 0; i < kLoads; ++i) slots[i] = reader.layout.read(codes(i));
            deinterleave_quads<kLoads>(slots);
            Ints w[Reader::kLimbs][kVectors];
            BT_UNROLL
            for (int limb = 0; limb < Reader::kLimbs; ++limb) {
                BT_UNROLL
                for (int v = 0; v < kVectors; ++v)
                    w[limb][v] = reader.bytes(slots[v / Reader::kFields], v % Reader::kFields, limb);
            }
            const Floats scales = part(false) * factor;
            Floats extras{};
            if (extra != Extra::none) extras = part(true);
            Floats* const end = to + batch;
            do {
                Floats sums = dot(w[0], *x);
                if constexpr (Reader::kLimbs == 2) sums = fma(dot(w[1], *x), splat(256.0f), sums);
                *to = fma(scale_cell(extra, sums, scales, extras, x->sums), x->units, *to);
            } while (++x, ++to < end);
        };
        constexpr bool kMayShare = Single && kLoads == kStreams;
        const bool shares = kMayShare && shared_count_ && rows.first + rows.count > last_step_;
        const Index steps = rows.count / Order::kStep - shares;
        constexpr int kMostBytes = Order::kStep * Reader::kMaxBits / 8;
        interleave_streams<Single ? 1 : kAnyBatch, Order::kStep, kMostBytes, Cell>(
            rows, steps, kLoads * stride, x_.at(rows.first), batch,
            totals, [&](StepWeights step, const Step* x, Floats* to) __attribute__((always_inline)) {
                multiply([&](int i) { return step.codes + i * stride; },
                         [&](bool is_extra) { return Order::by_lane(is_extra ? step.extras : step.scales); }, x, to);
            });
        if constexpr (kMayShare) {
            if (!shares) return;
            const Index cell = rows.first_cell + steps * (Order::kStep / Cell);
            const Ints streams = stream_of_lanes();
            Floats sum{};
            for (int j = 0; j < shared_count_; ++j) {
                const auto codes = [&](int s) __attribute__((always_inline)) {
                    const Byte* const at = rows.codes[s] + (steps * kLoads + j) * stride;
                    prefetch_stream(at);
                    return at;
                };
                const auto part = [&](bool is_extra) __attribute__((always_inline)) {
                    Ints values{};
                    BT_UNROLL
                    for (int s = 0; s < kStreams; ++s) {
                        const Buffer<float>& of = is_extra ? rows.parts[s].extras : rows.parts[s].scales;
                        values = streams == s ? permute(load<Ints>(of.data + cell), shared_[j].cells) : values;
                    }
                    return Floats(values);
                };
                multiply(codes, part, &shared_[j].x, &sum);
            }
            BT_UNROLL
            for (int s = 0; s < kStreams; ++s) totals[s][0] += streams == s ? sum : Floats{};
        }
    }

    // The dot product of each lane's weights, without their bias, and its activations.
    static BT_INLINE Floats dot(const Ints* w, const Step& x) {
        Ints sum = x.corrections;
        if constexpr (kWidens<Reader, Limbs>) {
            BT_UNROLL
            for (int v = 0; v < kVectors; ++v) {
                sum = dot_shorts(sum, even_bytes(w[v]), Shorts(x.values[0][v]));
                sum = dot_shorts(sum, odd_bytes(w[v]), Shorts(x.values[1][v]));
            }
        } else {
            sum = dot_byte_vectors<kVectors, Reader::kMax, 1>(sum, w, x.values[0]);
            if constexpr (Limbs == 2) sum = dot_byte_vectors<kVectors, Reader::kMax, 256>(sum, w, x.values[1]);
        }
        return to_floats(sum);
    }

    const Reader reader_;
    Activations x_;
    const Extra extra_;
    const Index last_step_;  // where it starts, in padded elements
    int shared_count_ = 0;
    Shared shared_[kStreams - 1];
};

}  // namespace
}  // namespace bt::BT_ISA
