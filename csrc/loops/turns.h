// The inner loop of a gemv. Four weight rows from far apart take turns: a core fetches several streams much faster than
// one, and the activations are used four times while they are in the nearest cache. Weights are decoded in registers.
#pragma once

#include "numbers.h"

namespace bt::BT_ISA {
namespace {

constexpr int kStreams = 4;
constexpr Index kMaxGemvBatch = 32;

// The scale, and the zero point or the offset, of each cell.
struct Parts {
    Buffer<float> scales, extras;
};

// Some cells of a row from each stream.
struct Rows {
    const Byte* codes[kStreams];
    const Parts* parts;  // one for each stream
    Index first_cell;    // in the parts
    Index first, count;  // in padded elements
    Index batch;
};

// For each stream and activation row, a vector whose lanes add up to their product.
using Totals = Floats[kStreams][kMaxGemvBatch];

struct Turn {
    const Byte* codes;
    const float *scales, *extras;
};

// Keeps the compiler from sharing loads between turns, for which the registers do not suffice.
BT_INLINE void reload_memory() { asm volatile("" ::: "memory"); }

constexpr int kAnyBatch = 0;

// Calls `add(turn, x, totals of its row)` for each `Length` elements, which are `bytes` of codes and `x_step` of x.
// If `Batch` is a number of activation rows, their totals are in registers.
template <int Batch, int Length, int MostBytes, int Cell, class X, class Add>
BT_INLINE void take_turns(const Rows& rows, Index bytes, const X* x, Index x_step, Totals& totals, Add add) {
    constexpr Index kAhead = 1024;
    const Byte* codes[kStreams];
    Floats single[kStreams] = {};
    BT_UNROLL
    for (int s = 0; s < kStreams; ++s) {
        codes[s] = rows.codes[s];
        for (Index m = 0; m < (Batch ? Batch : rows.batch); ++m) totals[s][m] = Floats{};
    }
    const Byte* const parts = reinterpret_cast<const Byte*>(rows.parts->scales.data + rows.first_cell);
    const auto turn = [&](int s, Index i, Floats* to) __attribute__((always_inline)) {
        const Byte* const at = codes[s] + i * bytes;
        BT_UNROLL
        for (Index byte = 0; byte < MostBytes; byte += 64) prefetch_ahead(at, kAhead + byte);
        const auto part = [&](Index offset) {
            return reinterpret_cast<const float*>(parts + s * sizeof(Parts) + offset) + i * (Length / Cell);
        };
        add(Turn{at, part(0), part(offsetof(Parts, extras))}, x + i * x_step, to);
    };
    const Index turns = rows.count / Length;
    if constexpr (Batch == 1) {
        for (Index i = 0; i < turns; ++i) {
            BT_UNROLL
            for (int s = 0; s < kStreams; ++s) {
                turn(s, i, single + s);
                reload_memory();
            }
        }
        BT_UNROLL
        for (int s = 0; s < kStreams; ++s) totals[s][0] = single[s];
    } else if constexpr (Batch == kAnyBatch) {
        for (Index i = 0; i < turns; ++i) {
            BT_ROLLED
            for (int s = 0; s < kStreams; ++s) turn(s, i, totals[s]);
        }
    } else {
        constexpr Index kTogether = 512 / Length;  // turns that add up in registers
        for (Index first = 0; first < turns; first += kTogether) {
            BT_ROLLED
            for (int s = 0; s < kStreams; ++s) {
                Floats held[Batch] = {};
                const Index end = min(first + kTogether, turns);
                BT_ROLLED
                for (Index i = first; i < end; ++i) turn(s, i, held);
                BT_UNROLL
                for (int m = 0; m < Batch; ++m) totals[s][m] += held[m];
            }
        }
    }
}

}  // namespace
}  // namespace bt::BT_ISA
