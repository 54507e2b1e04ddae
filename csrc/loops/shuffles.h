// Moving lanes. The orders are constants, so the compiler picks each set's own instructions.
#pragma once

#include "../isa/active.h"

namespace bt::BT_ISA {
namespace {

// Lane i of the result is lane Order::of(i) of a and b laid end to end.
template <class Order, class Vector, int... Lane>
BT_INLINE Vector pick_lanes(Vector a, Vector b, std::integer_sequence<int, Lane...>) {
    return __builtin_shufflevector(a, b, Order::of(Lane)...);
}

template <class Order, class Vector>
BT_INLINE Vector pick(Vector a, Vector b) {
    return pick_lanes<Order>(a, b, std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
}

// The even runs of `Run` lanes of a and then of b, or the odd ones.
template <int Run, int Odd>
struct EveryOther {
    static constexpr int of(int i) { return (i / Run * 2 + Odd) * Run + i % Run; }
};

// Within each four lanes, the low or the high half of a and b, alternating in runs.
template <int Run, int High>
struct Zipped {
    static constexpr int of(int i) {
        return i / 4 * 4 + 2 * High + (Run == 1 ? i % 4 / 2 : i % 2) + i / Run % 2 * kLanes;
    }
};

// Within each four lanes, the even or the odd ones of a, and then those of b.
template <int Odd>
struct Unzipped {
    static constexpr int of(int i) { return i / 4 * 4 + i % 2 * 2 + Odd + i % 4 / 2 * kLanes; }
};

template <int Repeats>
struct Repeated {
    static constexpr int of(int i) { return i / Repeats; }
};

// Lane i is from[i / Repeats]. May read a whole vector.
template <int Repeats>
BT_INLINE Floats repeat_each(const float* from) {
    if constexpr (Repeats >= kLanes) return splat(*from);
    else return pick<Repeated<Repeats>>(load<Floats>(from), Floats{});
}

// Lane i is `fold` over all lanes of v[i].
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

// Takes the first four lanes of each vector in turn, and deals them out to the vectors like cards. And so on.
template <int Count>
BT_INLINE void deal_within_quads(Ints* v) {
    if constexpr (Count == 2) {
        const Floats a = Floats(v[0]);
        const Floats b = Floats(v[1]);
        v[0] = Ints(pick<Unzipped<0>>(a, b));
        v[1] = Ints(pick<Unzipped<1>>(a, b));
    } else if constexpr (Count == 4) {
        const Ints ab[] = {pick<Zipped<1, 0>>(v[0], v[1]), pick<Zipped<1, 1>>(v[0], v[1])};
        const Ints cd[] = {pick<Zipped<1, 0>>(v[2], v[3]), pick<Zipped<1, 1>>(v[2], v[3])};
        BT_UNROLL
        for (int half = 0; half < 2; ++half) {
            v[2 * half] = pick<Zipped<2, 0>>(ab[half], cd[half]);
            v[2 * half + 1] = pick<Zipped<2, 1>>(ab[half], cd[half]);
        }
    }
}

// Calls `use(j, vector)` with each column of the square whose rows `row(i)` gives.
template <class Row, class Use>
BT_INLINE void transpose(Row row, Use use) {
    constexpr int kQuads = kLanes / 4;
    Ints quads[4][kQuads];
    BT_UNROLL
    for (int q = 0; q < kQuads; ++q) {
        Ints rows[] = {row(4 * q), row(4 * q + 1), row(4 * q + 2), row(4 * q + 3)};
        deal_within_quads<4>(rows);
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

// 16 bytes, repeated to fill a vector, as `look_up` takes them.
BT_INLINE Ints repeat_table(const Byte* table) {
    Ints repeated;
    for (int i = 0; i < kLanes; ++i) repeated[i] = load<int>(table + i % 4 * 4);
    return repeated;
}

}  // namespace
}  // namespace bt::BT_ISA
