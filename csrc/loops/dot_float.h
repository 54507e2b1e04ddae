// The float32 dot loops of the GEMV kernel, which take any weight and any activations. streams.h describes their
// interface.
//
// A step is eight vectors. FloatDot decodes them with CodeReader, so its lanes are in the order of the elements.
// Float8Dot takes one byte from each 32-bit lane of the codes for each vector, and so permutes the activations to match
// when it packs them. These are the elements of the first four vectors, with four lanes:
//
//                FloatDot         Float8Dot
//   vector 0    0  1  2  3       0  4  8 12
//   vector 1    4  5  6  7       1  5  9 13
//   vector 2    8  9 10 11       2  6 10 14
//   vector 3   12 13 14 15       3  7 11 15
//
// With one activation row, both multiply by the scale after they have summed some products. With more rows, they scale
// the weights first, and all rows share that work.
#pragma once

#include "cells.h"
#include "fallback.h"
#include "streams.h"
#include "underflow.h"

namespace bt::BT_ISA {
namespace {

constexpr Index kMaxFloatBatch = 8;

// Activations packed as float32, in the layout [step][row][vector]. The batch is padded with zeros to 1, 2, 4 or 8
// rows.
class FloatActivations {
  public:
    static constexpr int kVectors = 8;
    static constexpr int kStep = kVectors * kLanes;

    // `arrange(vectors)` may change the eight vectors of each step in place.
    template <class Arrange>
    FloatActivations(const Product& p, const Cells& cells, Arrange arrange)
        : rows_(p.m > 4   ? 8
                : p.m > 2 ? 4
                          : p.m),
          memory_(rows_ * cells.padded_k * Index(sizeof(float))) {
        BT_ASSERT(p.m <= kMaxFloatBatch && cells.padded_k % kStep == 0);
        for (Index m = 0; m < rows_; ++m) {
            for (Index first = 0; first < cells.padded_k; first += kChunk) {
                Buffer<float> x;
                const Index count = min<Index>(kChunk, cells.padded_k - first);
                if (m < p.m) {
                    cells.activations(m, first, count, x);
                    if (p.m == 1) single_row_.include(x, count);
                }
                for (Index i = 0; i < count; i += kStep) {
                    Floats* const run = at(first + i) + m * kVectors;
                    BT_UNROLL
                    for (int v = 0; v < kVectors; ++v) run[v] = m < p.m ? load<Floats>(x + i + v * kLanes) : Floats{};
                    arrange(run);
                }
            }
        }
    }

    // A single activation row is multiplied by unscaled weights, which can be as small as 2^-33. Its products underflow
    // if it has a nonzero value below 2^-93.
    bool could_underflow() const { return single_row_.has_any_below(0x1p33f * kSmallestNormal); }

    // Runs `interleave_streams` on these activations. `add` receives the number of rows, as a constant, before its
    // other arguments.
    template <bool Single, int Cell, class Add>
    BT_INLINE void for_each_step(const Rows& weights, Index bytes, Totals& totals, Add add) const {
        const auto run = [&](auto batch) __attribute__((always_inline)) {
            interleave_streams<batch, kStep, kStep, Cell>(
                weights, weights.count / kStep, bytes, at(weights.first), kVectors * batch,
                totals, [&](auto... rest) __attribute__((always_inline)) { add(batch, rest...); });
        };
        if constexpr (Single) run(Constant<1>{});
        else rows_ == 2 ? run(Constant<2>{}) : rows_ == 4 ? run(Constant<4>{}) : run(Constant<8>{});
    }

    // Multiplies one vector of scaled weights by the matching vector of each activation row, and adds to their totals.
    template <int Batch>
    static BT_INLINE void multiply_add(Floats w, const Floats* x, Floats* totals) {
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

// Multiplies the scales by `factor`. A scale that could overflow a weight becomes Inf: see kOverflowProbe.
BT_INLINE void multiply_scales(Bounded<float> scales, Index cells, float factor) {
    BT_ASSERT_ROOM(scales, round_up(cells, kLanes));
    for (Index c = 0; c < cells; c += kLanes)
        store(scales + c, load<Floats>(scales + c) * kOverflowProbe * (factor / kOverflowProbe));
}

// What FloatDot decodes: float or sign-magnitude codes, a table's, or integers, which may have a zero point or an
// offset.
enum class Codes { floats, table, integers, zero_point, offset };

template <Codes Kind, int Cell>
class FloatDot final : public DotLoop {
  public:
    FloatDot(const Product& p, const Cells& cells)
        : DotLoop({Path::gemv_float, FloatActivations::kStep, Cell, unpacker_overread(p.weight->element.bits)}),
          reader_(p.weight->element, 0),
          x_(p, cells, [](Floats*) {}),
          bits_(p.weight->element.bits) {}

    bool could_underflow() const { return x_.could_underflow(); }

    void prepare(Bounded<float> scales, Index cells) const override {
        multiply_scales(scales, cells, Kind == Codes::floats ? reader_.unit[0] : 1);
    }

    void add(const Rows& rows, Totals& totals) const override {
        rows.batch == 1 ? add<true>(rows, totals) : add<false>(rows, totals);
    }

  private:
    template <bool Single>
    BT_INLINE void add(const Rows& rows, Totals& totals) const {
        // A table's entries can have any magnitude, so they are scaled before they meet the activations.
        constexpr bool kScalesSums = Single && Kind != Codes::offset && Kind != Codes::table;
        constexpr int kVectors = FloatActivations::kVectors;
        constexpr int kPerCell = Cell / kLanes;
        constexpr int kGroup = kPerCell > 2 ? kPerCell : 2;
        const CodeReader reader = reader_;
        const Index pair_bytes = kPair * bits_ / 8;
        x_.for_each_step<Single, Cell>(
            rows, kVectors / 2 * pair_bytes,
            totals, [&](auto batch, StepWeights step, const Floats* x, Floats* to) __attribute__((always_inline)) {
                Floats w[kVectors];
                BT_UNROLL
                for (int first = 0; first < kVectors; first += kGroup) {
                    BT_UNROLL
                    for (int v = first; v < first + kGroup; v += 2, step.codes += pair_bytes) {
                        if constexpr (Kind == Codes::floats) reader.finite_floats(step.codes, w + v);
                        else if constexpr (Kind == Codes::table) reader.values<Decoding::table>(step.codes, w + v);
                        else reader.values<Decoding::fields>(step.codes, w + v);
                    }
                    Floats sum;
                    BT_UNROLL
                    for (int v = first; v < first + kGroup; ++v) {
                        const float scale = step.scales[v / kPerCell];
                        if constexpr (Kind == Codes::zero_point) w[v] -= step.extras[v / kPerCell];
                        if constexpr (Kind == Codes::offset) w[v] = w[v] * scale + step.extras[v / kPerCell];
                        else if constexpr (!kScalesSums) w[v] *= scale;
                        if constexpr (Single) {
                            sum = v % kPerCell ? fma(w[v], x[v], sum) : w[v] * x[v];
                            if ((v + 1) % kPerCell == 0) *to = kScalesSums ? fma(sum, splat(scale), *to) : *to + sum;
                        } else {
                            FloatActivations::multiply_add<batch>(w[v], x + v, to);
                        }
                    }
                }
            });
    }

    CodeReader reader_;
    FloatActivations x_;
    int bits_;
};

// The dot loop for E4M3 and E5M2. A code's fields are shifted straight into those of a float32, which takes half the
// time of a conversion through float16. The exponent is not rebiased, so the result is the code's value times 2^-120
// (E4M3) or 2^-112 (E5M2). That also holds for subnormal codes.
template <int ExponentBits, int Cell>
class Float8Dot final : public DotLoop {
  public:
    // The inverse of that tiny factor normally goes into the scales. A single activation row is multiplied by the
    // weights before they are scaled, and those products would underflow, so the activations take 2^96 of it.
    Float8Dot(const Product& p, const Cells& cells)
        : DotLoop({Path::gemv_float8, FloatActivations::kStep, 4 * kLanes, 0}),
          x_(p, cells,
             [factor = p.m == 1 ? 0x1p96f : 1](Floats* run) {
                 by_byte(run, factor);
                 by_byte(run + 4, factor);
             }),
          factor_((ExponentBits == 4 ? 0x1p24f : 0x1p16f) * (p.m == 1 ? 1 : 0x1p96f)) {}

    bool could_underflow() const { return x_.could_underflow(); }

    // If this thread reads subnormals as zero, subnormal codes would be lost, so NaN scales hand all rows to the
    // fallback.
    void prepare(Bounded<float> scales, Index cells) const override {
        static const volatile float subnormal = 0x1p-130f;
        multiply_scales(scales, cells, subnormal == 0 ? kNan : factor_);
    }

    void add(const Rows& rows, Totals& totals) const override {
        rows.batch == 1 ? add<true>(rows, totals) : add<false>(rows, totals);
    }

  private:
    template <bool Single>
    BT_INLINE void add(const Rows& rows, Totals& totals) const {
        constexpr unsigned kFields = 0x80000000 | 0x7F << (16 + ExponentBits);
        Bytes highest{};
        x_.for_each_step<Single, Cell>(
            rows, FloatActivations::kStep,
            totals, [&](auto batch, StepWeights step, const Floats* x, Floats* to) __attribute__((always_inline)) {
                BT_UNROLL
                for (int first = 0; first < 8; first += 4) {
                    const Halves pairs = load<Halves>(step.codes + first * kLanes);
                    highest = max(highest, Bytes(pairs) | 0x80);
                    const Words even = Words(low_bytes_times<1 << ExponentBits>(pairs));
                    const Words odd = Words(Shorts(pairs) >> (8 - ExponentBits));
                    const Words fields[] = {even << 16, odd << 16, even, odd};
                    const Floats scale = repeat_each<Cell / 4>(step.scales + first * kLanes / Cell);
                    if constexpr (Single) {
                        Floats sum = Floats(fields[0] & kFields) * x[first];
                        BT_UNROLL
                        for (int v = 1; v < 4; ++v) sum = fma(Floats(fields[v] & kFields), x[first + v], sum);
                        *to = fma(sum, scale, *to);
                    } else {
                        BT_UNROLL
                        for (int v = 0; v < 4; ++v)
                            FloatActivations::multiply_add<batch>(Floats(fields[v] & kFields) * scale, x + first + v,
                                                                  to);
                    }
                }
            });
        // The shifts step the codes for NaN and Inf into finite numbers. If there was one, make the totals NaN, so that
        // the fallback recomputes these rows.
        const Floats special = Floats(Ints(highest >= Byte(ExponentBits == 4 ? 0xFF : 0xFC)) != 0);
        for (int s = 0; s < kStreams; ++s) totals[s][0] += special;
    }

    // Permutes four vectors of activations into the order of `fields`, and multiplies them by `factor`.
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
