// Dot products in float32, for any weight and any activations. gemv.h drives any class of this shape.
#pragma once

#include "cells.h"
#include "turns.h"
#include "underflow.h"

namespace bt::BT_ISA {
namespace {

constexpr Index kMaxFloatBatch = 8;

// Float32 activations in runs of eight vectors, [run][row], padded with zeros to 1, 2, 4 or 8 rows.
class FloatActivations {
  public:
    static constexpr int kVectors = 8;
    static constexpr int kRun = kVectors * kLanes;

    // `arrange(vectors)` may change each run in place.
    template <class Arrange>
    FloatActivations(const Product& p, const Cells& cells, Arrange arrange)
        : rows_(p.m > 4   ? 8
                : p.m > 2 ? 4
                          : p.m),
          memory_(rows_ * cells.width * Index(sizeof(float))) {
        BT_ASSERT(p.m <= kMaxFloatBatch && cells.width % kRun == 0);
        for (Index m = 0; m < rows_; ++m) {
            for (Index first = 0; first < cells.width; first += kChunk) {
                Buffer<float> x;
                const Index count = min<Index>(kChunk, cells.width - first);
                if (m < p.m) {
                    cells.activations(m, first, count, x);
                    if (p.m == 1) single_row_.include(x, count);
                }
                for (Index i = 0; i < count; i += kRun) {
                    Floats* const run = at(first + i) + m * kVectors;
                    BT_UNROLL
                    for (int v = 0; v < kVectors; ++v) run[v] = m < p.m ? load<Floats>(x + i + v * kLanes) : Floats{};
                    arrange(run);
                }
            }
        }
    }

    // A single row meets the weights before their scales do, when they can be as small as 2^-33.
    bool could_underflow() const { return single_row_.has_any_below(0x1p33f * kSmallestNormal); }

    // As `take_turns`, with a run for a turn. `add` first gets the number of rows as a constant.
    template <bool Single, int Cell, class Add>
    BT_INLINE void in_turns(const Rows& weights, Index bytes, Totals& totals, Add add) const {
        const auto run = [&](auto batch) __attribute__((always_inline)) {
            take_turns<batch, kRun, kRun, Cell>(
                weights, bytes, at(weights.first), kVectors * batch,
                totals, [&](auto... rest) __attribute__((always_inline)) { add(batch, rest...); });
        };
        if constexpr (Single) run(Constant<1>{});
        else rows_ == 2 ? run(Constant<2>{}) : rows_ == 4 ? run(Constant<4>{}) : run(Constant<8>{});
    }

    // Adds a vector of scaled weights times the same vector of each row's run.
    template <int Batch>
    static BT_INLINE void meet(Floats w, const Floats* x, Floats* totals) {
        BT_UNROLL
        for (int m = 0; m < Batch; ++m) totals[m] = fma(w, x[m * kVectors], totals[m]);
    }

  private:
    BT_INLINE Floats* at(Index first) const {
        return reinterpret_cast<Floats*>(static_cast<float*>(memory_.data) + first * rows_);
    }

    const Index rows_;
    Scratch memory_;
    Magnitudes single_row_;
};

// A scale that takes a weight to Inf comes out as Inf.
BT_INLINE void multiply_scales(Bounded<float> scales, Index cells, float factor) {
    BT_ASSERT_ROOM(scales, round_up(cells, kLanes));
    for (Index c = 0; c < cells; c += kLanes)
        store(scales + c, load<Floats>(scales + c) * kOverflowProbe * (factor / kOverflowProbe));
}

enum class Codes { floats, integers, zero_point, offset };

template <Codes Kind, int Cell>
class FloatDot {
  public:
    static constexpr Path kPath = Path::gemv_float;
    static constexpr int kCell = Cell;
    static constexpr int kTurn = FloatActivations::kRun;
    static constexpr int kPerAddition = Cell;  // elements for each time that a total grows

    FloatDot(const Product& p, const Cells& cells)
        : reader_(p.weight->element, 0), x_(p, cells, [](Floats*) {}), bits_(p.weight->element.bits) {}

    bool could_underflow() const { return x_.could_underflow(); }

    // Bytes read beyond the codes that are used.
    Index reach() const { return reach_beyond(bits_); }

    BT_INLINE void prepare(Bounded<float> scales, Bounded<float>, Index cells) const {
        multiply_scales(scales, cells, Kind == Codes::floats ? reader_.unit[0] : 1);
    }

    template <bool Single>
    BT_INLINE void add(const Rows& rows, Totals& totals) const {
        constexpr int kVectors = FloatActivations::kVectors;
        constexpr int kPerCell = Cell / kLanes;
        constexpr int kGroup = kPerCell > 2 ? kPerCell : 2;
        const CodeReader reader = reader_;
        const Index pair_bytes = kPair * bits_ / 8;
        x_.in_turns<Single, Cell>(
            rows, kVectors / 2 * pair_bytes,
            totals, [&](auto batch, Turn turn, const Floats* x, Floats* to) __attribute__((always_inline)) {
                Floats w[kVectors];
                BT_UNROLL
                for (int first = 0; first < kVectors; first += kGroup) {
                    BT_UNROLL
                    for (int v = first; v < first + kGroup; v += 2, turn.codes += pair_bytes) {
                        if constexpr (Kind == Codes::floats) reader.finite_floats(turn.codes, w + v);
                        else reader.values<false>(turn.codes, w + v);
                    }
                    Floats sum;
                    BT_UNROLL
                    for (int v = first; v < first + kGroup; ++v) {
                        const float scale = turn.scales[v / kPerCell];
                        if constexpr (Kind == Codes::zero_point) w[v] -= turn.extras[v / kPerCell];
                        if constexpr (Kind == Codes::offset) w[v] = w[v] * scale + turn.extras[v / kPerCell];
                        else if constexpr (!Single) w[v] *= scale;
                        if constexpr (Single) {
                            sum = v % kPerCell ? fma(w[v], x[v], sum) : w[v] * x[v];
                            if ((v + 1) % kPerCell == 0)
                                *to = Kind == Codes::offset ? *to + sum : fma(sum, splat(scale), *to);
                        } else {
                            FloatActivations::meet<batch>(w[v], x + v, to);
                        }
                    }
                }
            });
    }

  private:
    CodeReader reader_;
    FloatActivations x_;
    int bits_;
};

// E4M3 or E5M2. Moved into place, the fields of a code are a float32 of a tiny multiple of its value, subnormals
// included, which takes half the time of a conversion through float16.
template <int ExponentBits, int Cell>
class Float8Dot {
  public:
    static constexpr Path kPath = Path::gemv_float8;
    static constexpr int kCell = Cell;
    static constexpr int kTurn = FloatActivations::kRun;
    static constexpr int kPerAddition = 4 * kLanes;

    // One row meets the weights before their scales do, so it takes a part of the factor that undoes the tiny one.
    Float8Dot(const Product& p, const Cells& cells)
        : x_(p, cells,
             [factor = p.m == 1 ? 0x1p96f : 1](Floats* run) {
                 by_byte(run, factor);
                 by_byte(run + 4, factor);
             }),
          factor_((ExponentBits == 4 ? 0x1p24f : 0x1p16f) * (p.m == 1 ? 1 : 0x1p96f)) {}

    bool could_underflow() const { return x_.could_underflow(); }

    Index reach() const { return 0; }

    // The exact path takes over if this thread reads subnormals as zero.
    BT_INLINE void prepare(Bounded<float> scales, Bounded<float>, Index cells) const {
        static const volatile float subnormal = 0x1p-130f;
        multiply_scales(scales, cells, subnormal == 0 ? kNan : factor_);
    }

    template <bool Single>
    BT_INLINE void add(const Rows& rows, Totals& totals) const {
        constexpr unsigned kFields = 0x80000000 | 0x7F << (16 + ExponentBits);
        Bytes highest{};
        x_.in_turns<Single, Cell>(
            rows, FloatActivations::kRun,
            totals, [&](auto batch, Turn turn, const Floats* x, Floats* to) __attribute__((always_inline)) {
                BT_UNROLL
                for (int first = 0; first < 8; first += 4) {
                    const Halves pairs = load<Halves>(turn.codes + first * kLanes);
                    highest = max(highest, Bytes(pairs) | 0x80);
                    const Words even = Words(low_bytes_times<1 << ExponentBits>(pairs));
                    const Words odd = Words(Shorts(pairs) >> (8 - ExponentBits));
                    const Words fields[] = {even << 16, odd << 16, even, odd};
                    const Floats scale = repeat_each<Cell / 4>(turn.scales + first * kLanes / Cell);
                    if constexpr (Single) {
                        Floats sum = Floats(fields[0] & kFields) * x[first];
                        BT_UNROLL
                        for (int v = 1; v < 4; ++v) sum = fma(Floats(fields[v] & kFields), x[first + v], sum);
                        *to = fma(sum, scale, *to);
                    } else {
                        BT_UNROLL
                        for (int v = 0; v < 4; ++v)
                            FloatActivations::meet<batch>(Floats(fields[v] & kFields) * scale, x + first + v, to);
                    }
                }
            });
        // A code for NaN or Inf makes the totals NaN, and so calls for the exact path.
        const Floats special = Floats(Ints(highest >= Byte(ExponentBits == 4 ? 0xFF : 0xFC)) != 0);
        for (int s = 0; s < kStreams; ++s) totals[s][0] += special;
    }

  private:
    // Four vectors into the order of `fields`.
    static BT_INLINE void by_byte(Floats* v, float factor) {
        const Floats even[] = {pick<EveryOther<1, 0>>(v[0], v[1]), pick<EveryOther<1, 0>>(v[2], v[3])};
        const Floats odd[] = {pick<EveryOther<1, 1>>(v[0], v[1]), pick<EveryOther<1, 1>>(v[2], v[3])};
        v[0] = pick<EveryOther<1, 0>>(even[0], even[1]) * factor;
        v[1] = pick<EveryOther<1, 0>>(odd[0], odd[1]) * factor;
        v[2] = pick<EveryOther<1, 1>>(even[0], even[1]) * factor;
        v[3] = pick<EveryOther<1, 1>>(odd[0], odd[1]) * factor;
    }

    FloatActivations x_;
    float factor_;
};

}  // namespace
}  // namespace bt::BT_ISA
