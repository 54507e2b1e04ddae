// The inner loop of a gemv. Four weight rows from far apart take turns: a core fetches several streams much faster than
// one, and the activations are used four times while they are in the nearest cache. In its turn a row is decoded into
// registers, and stays there while the activation rows pass.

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

// Calls `add(turn, x, totals of its row)` for each `Length` elements, which are `bytes` of codes and `x_step` of x.
// `Single` says that the batch is one row, whose totals then stay in registers.
template <bool Single, int Length, int MostBytes, int Cell, class X, class Add>
BT_INLINE void take_turns(const Rows& rows, Index bytes, const X* x, Index x_step, Totals& totals, Add add) {
    constexpr Index kAhead = 1024;
    const Byte* codes[kStreams];
    Floats single[kStreams] = {};
    BT_UNROLL for (int s = 0; s < kStreams; ++s) {
        codes[s] = rows.codes[s];
        for (Index m = 0; !Single && m < rows.batch; ++m) totals[s][m] = Floats{};
    }
    const Byte* parts = reinterpret_cast<const Byte*>(rows.parts->scales.data + rows.first_cell);
    const X* const end = x + rows.count / Length * x_step;
    for (Index byte = 0; x < end; x += x_step, byte += bytes, parts += Length / Cell * sizeof(float)) {
        const auto turn = [&](int s, Floats* to) __attribute__((always_inline)) {
            BT_UNROLL for (Index i = 0; i < MostBytes; i += 64) prefetch_ahead(codes[s] + byte, kAhead + i);
            const auto part = [&](Index offset) {
                return reinterpret_cast<const float*>(parts + s * sizeof(Parts) + offset);
            };
            add(Turn{codes[s] + byte, part(0), part(offsetof(Parts, extras))}, x, to);
        };
        if constexpr (Single) {
            BT_UNROLL for (int s = 0; s < kStreams; ++s) turn(s, single + s), reload_memory();
        } else {
#pragma GCC unroll 1
            for (int s = 0; s < kStreams; ++s) turn(s, totals[s]);
        }
    }
    BT_UNROLL for (int s = 0; Single && s < kStreams; ++s) totals[s][0] = single[s];
}
