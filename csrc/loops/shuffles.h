// Lane permutations. Their orders are compile-time constants, so the compiler picks each set's own instructions. A quad
// is four adjacent 32-bit lanes. Shuffles within quads are the cheapest on x86.
#pragma once

#include "../isa/active.h"

namespace bt::BT_ISA {
namespace {

// Lane i of the result is lane Order::of(i) of the concatenation of a and b.
template <class Order, class Vector, int... Lane>
BT_INLINE Vector pick_lanes(Vector a, Vector b, std::integer_sequence<int, Lane...>) {
    return __builtin_shufflevector(a, b, Order::of(Lane)...);
}

template <class Order, class Vector>
BT_INLINE Vector pick(Vector a, Vector b) {
    return pick_lanes<Order>(a, b, std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
}

// Selects the even (or the odd) runs of `Run` lanes, first from a and then from b.
template <int Run, int Odd>
struct EveryOther {
    static constexpr int of(int i) { return (i / Run * 2 + Odd) * Run + i % Run; }
};

// Within each quad, interleaves the low (or the high) halves of a and b. A quad holds `Count` items.
template <int Count, int High>
struct Zipped {
    static constexpr int of(int i) {
        return i / Count * Count + High * Count / 2 + i % Count / 2 + i % 2 * (kLanes / 4 * Count);
    }
};

// Within each quad, selects the even (or the odd) lanes, first from a and then from b.
template <int Odd>
struct Unzipped {
    static constexpr int of(int i) { return i / 4 * 4 + i % 2 * 2 + Odd + i % 4 / 2 * kLanes; }
};

template <int Repeats>
struct Repeated {
    static constexpr int of(int i) { return i / Repeats; }
};

// Lane i is from[i / Repeats]. The caller must make sure that a whole vector can be read.
template <int Repeats>
BT_INLINE Floats repeat_each(const float* from) {
    if constexpr (Repeats >= kLanes) return splat(*from);
    else return pick<Repeated<Repeats>>(load<Floats>(from), Floats{});
}

// Reduces kLanes vectors at once: lane i of the result is `fold` over all lanes of v[i].
template <int Count = kLanes, class Vector, class Fold>
BT_INLINE Vector fold_each(const Vector* v, Fold fold) {
    if constexpr (Count == 1) return v[0];
    else {
        const Floats a = Floats(fold_each<Count / 2>(v, fold));
        const Floats b = Floats(fold_each<Count / 2>(v + Count / 2, fold));
        if constexpr (Count <= 4) return fold(Vector(pick<Unzipped<0>>(a, b)), Vector(pick<Unzipped<1>>(a, b)));
        else return fold(Vector(pick<EveryOther<4, 0>>(a, b)), Vector(pick<EveryOther<4, 1>>(a, b)));
    }
}

BT_INLINE Ints max_of_each(const Ints* v) {
    return fold_each(v, [](Ints a, Ints b) { return max(a, b); });
}

template <int Distance>
struct Swapped {
    static constexpr int of(int i) { return i ^ Distance; }
};

// Gives each lane the largest of all lanes.
template <int Distance = kLanes / 2>
BT_INLINE Floats max_in_each_lane(Floats v) {
    if constexpr (Distance == 0) return v;
    else return max_in_each_lane<Distance / 2>(max(v, pick<Swapped<Distance>>(v, v)));
}

// The first four lanes are the sums of all lanes of a, b, c and d.
BT_INLINE Floats sums_of_four(Floats a, Floats b, Floats c, Floats d) {
    const Floats all[] = {a, b, c, d};
    Floats sums = fold_each<4>(all, [](Floats left, Floats right) { return left + right; });
    if constexpr (kLanes > 8) sums += pick<Swapped<8 % kLanes>>(sums, sums);
    if constexpr (kLanes > 4) sums += pick<Swapped<4 % kLanes>>(sums, sums);
    return sums;
}

// Deinterleaves `Count` vectors, separately for each quad. With four vectors this is a 4 x 4 transpose.
//
//   Count = 2:  a0 a1 a2 a3  ->  a0 a2 b0 b2      Count = 4:  a0 a1 a2 a3  ->  a0 b0 c0 d0
//               b0 b1 b2 b3      a1 a3 b1 b3                  b0 b1 b2 b3      a1 b1 c1 d1
//                                                             c0 c1 c2 c3      a2 b2 c2 d2
//                                                             d0 d1 d2 d3      a3 b3 c3 d3
template <int Count>
BT_INLINE void deinterleave_quads(Ints* v) {
    if constexpr (Count == 2) {
        const Floats a = Floats(v[0]);
        const Floats b = Floats(v[1]);
        v[0] = Ints(pick<Unzipped<0>>(a, b));
        v[1] = Ints(pick<Unzipped<1>>(a, b));
    } else if constexpr (Count == 4) {
        const Ints ab[] = {pick<Zipped<4, 0>>(v[0], v[1]), pick<Zipped<4, 1>>(v[0], v[1])};
        const Ints cd[] = {pick<Zipped<4, 0>>(v[2], v[3]), pick<Zipped<4, 1>>(v[2], v[3])};
        BT_UNROLL
        for (int half = 0; half < 2; ++half) {
            v[2 * half] = Ints(pick<Zipped<2, 0>>(Longs(ab[half]), Longs(cd[half])));
            v[2 * half + 1] = Ints(pick<Zipped<2, 1>>(Longs(ab[half]), Longs(cd[half])));
        }
    }
}

// Transposes a square of kLanes x kLanes values. `row(i)` returns row i, and `use(j, vector)` receives column j.
template <class Row, class Use>
BT_INLINE void transpose(Row row, Use use) {
    constexpr int kQuads = kLanes / 4;
    Ints quads[4][kQuads];
    BT_UNROLL
    for (int q = 0; q < kQuads; ++q) {
        Ints rows[] = {row(4 * q), row(4 * q + 1), row(4 * q + 2), row(4 * q + 3)};
        deinterleave_quads<4>(rows);
        BT_UNROLL
        for (int j = 0; j < 4; ++j) quads[j][q] = rows[j];
    }
    BT_UNROLL
    for (int j = 0; j < 4; ++j) {
        Ints* const v = quads[j];
        if constexpr (kQuads > 1) {
            BT_UNROLL
            for (int round = 1; round < kQuads; round *= 2) {
                Ints next[kQuads];
                BT_UNROLL
                for (int q = 0; q < kQuads / 2; ++q) {
                    next[q] = pick<EveryOther<4, 0>>(v[2 * q], v[2 * q + 1]);
                    next[kQuads / 2 + q] = pick<EveryOther<4, 1>>(v[2 * q], v[2 * q + 1]);
                }
                BT_UNROLL
                for (int q = 0; q < kQuads; ++q) v[q] = next[q];
            }
        }
        BT_UNROLL
        for (int q = 0; q < kQuads; ++q) use(4 * q + j, v[q]);
    }
}

// Repeats a table of 16 bytes to fill a vector, as `look_up` expects it.
BT_INLINE Ints repeat_table(const Byte* table) {
    Ints repeated;
    for (int i = 0; i < kLanes; ++i) repeated[i] = load<int>(table + i % 4 * 4);
    return repeated;
}

}  // namespace
}  // namespace bt::BT_ISA
