// The inner loop of the GEMV kernel. A core cannot draw its full memory bandwidth from one sequential stream, so this
// loop alternates between four weight rows that lie far apart. That has a second benefit: the activations are used four
// times while they are in the L1 cache. A step is the piece of one row that a dot loop decodes in registers at a time.
// The steps of a single activation row run in this order:
//
//                   k ->
//   stream 0      | 0 | 4 |  8 | ...
//   stream 1      | 1 | 5 |  9 |
//   stream 2      | 2 | 6 | 10 |
//   stream 3      | 3 | 7 | 11 |
#pragma once

#include "../paths.h"
#include "numbers.h"

namespace bt::BT_ISA {
namespace {

constexpr int kStreams = 4;
constexpr Index kMaxGemvBatch = 32;

// A core can have far more misses pending in its L2 cache than in its L1 cache. On Zen 4, prefetching the weights only
// that far reads them half again as fast.
BT_INLINE void prefetch_stream(const Byte* at) { prefetch_ahead<2>(at, 2048); }

// The scale, and the zero point or the offset, of each cell.
struct Parts {
    Buffer<float> scales, extras;
};

// The work of one call: a range of cells, in one weight row from each stream.
struct Rows {
    const Byte* codes[kStreams];
    const Parts* parts;  // one for each stream
    Index first_cell;    // the index of the range's first cell in `parts`
    Index first, count;  // in padded elements
    Index batch;         // activation rows
};

// For each stream and activation row, a vector whose lanes add up to their dot product.
using Totals = Floats[kStreams][kMaxGemvBatch];

// The arithmetic of the GEMV kernel, which also holds the packed activations. It is called once for four weight rows,
// so a virtual call costs little, and the rest of the kernel is compiled only once.
class DotLoop {
  public:
    struct Shape {
        Path path;         // its counter
        int step;          // the elements in a step
        int per_addition;  // the elements for each float addition to a lane of a total
        Index overread;    // the bytes that it reads past the codes that it uses
    };
    const Shape shape;

    // Adjusts the scales of some cells in place, before `add` gets them.
    virtual void prepare(Bounded<float>, Index) const {}
    virtual void add(const Rows& rows, Totals& totals) const = 0;

  protected:
    explicit DotLoop(Shape given) : shape(given) {}
    ~DotLoop() = default;
};

// The weights of one step.
struct StepWeights {
    const Byte* codes;
    const float *scales, *extras;
};

// Keeps the compiler from holding activations in registers from one step to the next, which would make it spill.
BT_INLINE void reload_memory() { asm volatile("" ::: "memory"); }

constexpr int kAnyBatch = 0;

// Calls `add(step, x, totals of its weight row)` for `steps` steps of `Length` elements. A step takes `bytes` of codes,
// at most `MostBytes`, and `x_step` items of x. If `Batch` is not kAnyBatch, it is the number of activation rows, and
// their totals stay in registers.
template <int Batch, int Length, int MostBytes, int Cell, class X, class Add>
BT_INLINE void interleave_streams(const Rows& rows, Index steps, Index bytes, const X* x, Index x_step, Totals& totals,
                                  Add add) {
    const Byte* codes[kStreams];
    Floats single[kStreams] = {};
    BT_UNROLL
    for (int s = 0; s < kStreams; ++s) {
        codes[s] = rows.codes[s];
        for (Index m = 0; Batch != 1 && m < (Batch ? Batch : rows.batch); ++m) totals[s][m] = Floats{};
    }
    const Byte* const parts = reinterpret_cast<const Byte*>(rows.parts->scales.data + rows.first_cell);
    const auto run_step = [&](int s, Index i, Floats* to) __attribute__((always_inline)) {
        const Byte* const at = codes[s] + i * bytes;
        BT_UNROLL
        for (Index byte = 0; byte < MostBytes; byte += 64) prefetch_stream(at + byte);
        const auto part = [&](Index offset) {
            return reinterpret_cast<const float*>(parts + s * sizeof(Parts) + offset) + i * (Length / Cell);
        };
        add(StepWeights{at, part(0), part(offsetof(Parts, extras))}, x + i * x_step, to);
    };
    if constexpr (Batch == 1) {
        // The activations of a step stay in registers for all streams, if they take well under half of them.
        constexpr bool kHoldsActivations = std::is_class_v<X> && sizeof(X) / sizeof(Ints) <= kIsa.registers * 3 / 8;
        for (Index i = 0; i < steps; ++i) {
            BT_UNROLL
            for (int s = 0; s < kStreams; ++s) {
                run_step(s, i, single + s);
                if (!kHoldsActivations || s == kStreams - 1) reload_memory();
            }
        }
        BT_UNROLL
        for (int s = 0; s < kStreams; ++s) totals[s][0] = single[s];
    } else if constexpr (Batch == kAnyBatch) {
        for (Index i = 0; i < steps; ++i) {
            BT_ROLLED
            for (int s = 0; s < kStreams; ++s) run_step(s, i, totals[s]);
        }
    } else {
        constexpr Index kTogether = 512 / Length;  // steps of one stream whose totals add up in registers
        for (Index first = 0; first < steps; first += kTogether) {
            BT_ROLLED
            for (int s = 0; s < kStreams; ++s) {
                Floats held[Batch] = {};
                const Index end = min(first + kTogether, steps);
                BT_ROLLED
                for (Index i = first; i < end; ++i) run_step(s, i, held);
                BT_UNROLL
                for (int m = 0; m < Batch; ++m) totals[s][m] += held[m];
            }
        }
    }
}

}  // namespace
}  // namespace bt::BT_ISA
