// The inner loops of attention, which multiply queries by keys, and shares by values. A share is the exponential of a
// score, relative to the largest score so far. A row is one query of one head, and all rows here have the same KV head.
//
// A few rows, as in decoding, have their lanes along the channels. Each key or value is converted in registers, and
// used at once for several rows. A score then needs a sum across lanes.
//
//   query of row r     | q0 q1 q2 q3 | q4 ...         scores of row r    | key 0, key 1, key 2, key 3 | ...
//
// Many rows, as in a prompt, have their lanes along the rows. A tile of keys or values is converted once, and its
// numbers are broadcast, so nothing is transposed or summed across lanes, not even in the softmax.
//
//   channel c          | row 0, row 1, row 2, row 3 | ...        scores of key j    | row 0, row 1, row 2, row 3 | ...
#pragma once

#include "states.h"

namespace bt::BT_ISA {
namespace {

constexpr int kTogether = 4;  // keys or channels whose sums a loop keeps in registers

// As many vectors as fit the registers beside that: either one for each of a few rows, or those of a panel of rows.
constexpr int kVectors = kIsa.registers >= 32 ? 4 : 3;
constexpr int kPanel = kVectors * kLanes;

// scores[r][j] = the dot product of queries[r] and key j, with kTileTokens scores in a row. The rest of a row may get
// junk.
template <int Count, Form Kind>
__attribute__((noinline)) void score_rows(const StateTile& given, Index count, Index width, const float* queries,
                                          float* scores) {
    const StateTile keys = given;
    // The last keys are read together with some before them. If there are too few, each is read several times.
    const bool is_short = count < kTogether;
    const Index stride = is_short ? 0 : keys.stride, blocks = is_short ? 0 : keys.blocks;
    const Index step = is_short ? 1 : kTogether;
    for (Index next = 0; next < count; next += step) {
        const Index j = min(next, count - step);
        const Byte* from = keys.at<Kind>(j, 0);
        Floats sums[Count][kTogether] = {};
        BT_ROLLED
        for (Index c = 0; c < width; c += kPair, from += kPair * kBitsOf<Kind> / 8) {
            BT_UNROLL
            for (int i = 0; i < kTogether; ++i) {
                Floats pair[2];
                keys.read<Kind>(from + i * stride, keys.block_at(j, c) + i * blocks, pair);
                BT_UNROLL
                for (int r = 0; r < Count; ++r) {
                    const float* const query = queries + r * width + c;
                    sums[r][i] = fma(pair[0], load<Floats>(query), sums[r][i]);
                    sums[r][i] = fma(pair[1], load<Floats>(query + kLanes), sums[r][i]);
                }
            }
        }
        // With 16 lanes, the sums of all rows are folded into one vector, which takes fewer shuffles.
        if constexpr (kLanes == kTogether * kVectors && Count > 2) {
            Floats all[kLanes] = {};
            BT_UNROLL
            for (int i = 0; i < Count * kTogether; ++i) all[i] = sums[i / kTogether][i % kTogether];
            const Floats folded = fold_each(all, [](Floats a, Floats b) { return a + b; });
            BT_UNROLL
            for (int r = 0; r < Count; ++r)
                __builtin_memcpy(scores + r * kTileTokens + j, reinterpret_cast<const Byte*>(&folded) + 16 * r, 16);
        } else {
            BT_UNROLL
            for (int r = 0; r < Count; ++r) {
                const Floats four = sums_of_four(sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
                store(scores + r * kTileTokens + j, __builtin_shufflevector(four, four, 0, 1, 2, 3));
            }
        }
    }
}

// mixed[r] = decays[r] * mixed[r] + the sum over j of shares[r][j] * value j.
template <int Count, Form Kind>
__attribute__((noinline)) void mix_rows(const StateTile& given, Index count, Index width, const float* shares,
                                        const float* decays, float* mixed) {
    const StateTile values = given;
    for (Index c = 0; c < width; c += kPair) {
        Floats sums[Count][2] = {};
        const Byte* from = values.at<Kind>(0, c);
        Index block = values.block_at(0, c);
        BT_UNROLL_4
        for (Index j = 0; j < count; ++j, from += values.stride, block += values.blocks) {
            Floats pair[2];
            values.read<Kind>(from, block, pair);
            BT_UNROLL
            for (int r = 0; r < Count; ++r) {
                const Floats share = splat(shares[r * kTileTokens + j]);
                sums[r][0] = fma(pair[0], share, sums[r][0]);
                sums[r][1] = fma(pair[1], share, sums[r][1]);
            }
        }
        BT_UNROLL
        for (int i = 0; i < 2 * Count; ++i) {
            float* const to = mixed + i / 2 * width + c + i % 2 * kLanes;
            store(to, fma(load<Floats>(to), splat(decays[i / 2]), sums[i / 2][i % 2]));
        }
    }
}

// Both products for a panel: out[i] = the sum over k of numbers[i * across + k * along] * panel[k], where out[i] and
// panel[k] are kPanel floats, of which `Vectors` vectors are used. With `decays`, decays * out[i] is added. The loop
// rounds `count` up to a multiple of kTogether.
template <int Vectors>
__attribute__((noinline)) void multiply_panel(const float* numbers, Index across, Index along, Index count, Index depth,
                                              const float* panel, const float* decays, float* out) {
    for (Index first = 0; first < count; first += kTogether, out += kTogether * kPanel) {
        Floats sums[kTogether][Vectors] = {};
        const float* from = numbers + first * across;
        BT_UNROLL_2
        for (Index k = 0; k < depth; ++k, from += along) {
            Floats rows[Vectors];
            BT_UNROLL
            for (int v = 0; v < Vectors; ++v) rows[v] = load<Floats>(panel + k * kPanel + v * kLanes);
            BT_UNROLL
            for (int i = 0; i < kTogether; ++i) {
                const Floats number = splat(from[i * across]);
                BT_UNROLL
                for (int v = 0; v < Vectors; ++v) sums[i][v] = fma(number, rows[v], sums[i][v]);
            }
        }
        BT_UNROLL
        for (int i = 0; i < kTogether; ++i) {
            BT_UNROLL
            for (int v = 0; v < Vectors; ++v) {
                float* const to = out + i * kPanel + v * kLanes;
                store(to, decays ? fma(load<Floats>(to), load<Floats>(decays + v * kLanes), sums[i][v]) : sums[i][v]);
            }
        }
    }
}

}  // namespace
}  // namespace bt::BT_ISA
