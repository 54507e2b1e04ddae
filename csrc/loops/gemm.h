// The float GEMM, for many activation rows, any weight and either orientation of it.
//
// A task computes some outputs for the whole batch. For each chunk of k it decodes their weights into a tile that stays
// in the cache, and all activation rows then reuse that tile. The tile's vectors run along the outputs, so the
// micro-kernel broadcasts each activation and never has to add across lanes. A panel is the outputs that it covers:
//
//                      n ->   vector 0      vector 1
//   tile      k = 0        | n0 n1 n2 n3 | n4 n5 n6 n7 |   times x[m, 0] in all lanes
//             k = 1        | n0 n1 n2 n3 | n4 n5 n6 n7 |   times x[m, 1] in all lanes
//                          |<--------- panel --------->|
//
// A 32-bit lane holds one float32, or the two bfloat16 values of k and k + 1.
#pragma once

#include "epilogue.h"
#include "micro_kernel.h"
#include "underflow.h"

namespace bt::BT_ISA {
namespace {

// The most activation rows in one call of the micro-kernel.
constexpr Index kRowsPerBlock = 6;

// What a lane of a tile holds. `put` stores a pair of vectors that run along k, `join` makes lanes from vectors that
// run along the outputs at k and k + 1, and `add` is the multiply-add. kValues is the number of values in a lane.
struct Float32Lanes {
    static constexpr Path kPath = Path::gemm_float32;
    static constexpr int kValues = 1;
    static constexpr bool kFlushesSubnormals = false;

    static BT_INLINE void put(Byte* to, Floats low, Floats high) {
        store(to, low);
        store(to + sizeof low, high);
    }
    static BT_INLINE Ints join(Floats first, Floats) { return Ints(first); }
    static BT_INLINE Floats add(Floats sum, Ints w, Ints x) { return fma(Floats(w), Floats(x), sum); }
};

struct Bfloat16Lanes {
    static constexpr Path kPath = Path::gemm_bfloat16;
    static constexpr int kValues = 2;
    static constexpr bool kFlushesSubnormals = true;  // see Note [Underflow in bfloat16 matmuls]

    struct Alternating {
        static constexpr int of(int i) { return i / 2 + i % 2 * kLanes; }
    };

    static BT_INLINE void put(Byte* to, Floats low, Floats high) { store(to, to_bfloat16(low, high)); }
    static BT_INLINE Ints join(Floats first, Floats second) {
        return Ints(pick<Alternating>(Halves(to_bfloat16(first, second)), Halves{}));
    }
    static BT_INLINE Floats add(Floats sum, Ints w, Ints x) { return dot_bfloat16(sum, w, x); }
};

template <class Lanes>
class Gemm {
  public:
    Gemm(const Pool& pool, const Product& p)
        : pool_(pool),
          p_(p),
          op_(*p.weight),
          decode_(op_),
          depth_(p.transposed ? kDepth / 2 : kDepth),
          chunks_(divide_up(p.k, depth_ * kValues)),
          width_(p.transposed ? min(round_up(divide_up(p.n, pool.threads), kPanel), kWidest) : kPanel),
          workspace_bytes_((depth_ + p.m) * width_ * 4),
          packed_(chunks_ * p.m * kRowBytes),
          workspaces_(pool.threads * workspace_bytes_) {}

    Index tasks() const { return divide_up(p_.n, width_); }

    // Returns whether every result was written. With lanes that flush subnormals, a task writes nothing if that could
    // have changed its results. The tasks that did write are marked in `is_done`. A Gemm with other lanes has the same
    // tasks, and can be run on the same array to do the rest.
    bool run(bool* is_done = nullptr) {
        BT_ASSERT(p_.m <= kMaxBatch);
        bool is_complete = true;
        for_each_row_task(pool_, p_, [&](Index m) {
            if (!pack(m)) __atomic_store_n(&is_complete, false, __ATOMIC_RELAXED);
        });
        if (!is_complete) return false;
        count_path(Lanes::kPath);
        for_each_task(pool_, tasks(), [&](Index task, int worker) {
            if (is_done && is_done[task]) return;
            Ints* const tile =
                reinterpret_cast<Ints*>(static_cast<Byte*>(workspaces_.data) + worker * workspace_bytes_);
            if (!multiply(tile, reinterpret_cast<float*>(tile) + depth_ * width_, task * width_,
                          min(width_, p_.n - task * width_)))
                __atomic_store_n(&is_complete, false, __ATOMIC_RELAXED);
            else if (is_done) is_done[task] = true;
        });
        return is_complete;
    }

  private:
    static constexpr int kValues = Lanes::kValues;
    static constexpr int kVectors = kTuning.gemm_vectors;
    static_assert((kRowsPerBlock + 1) * kVectors < kIsa.registers, "the micro-kernel must fit the registers");
    static constexpr Index kPanel = kVectors * kLanes;
    static constexpr Index kWidest = 512;  // outputs
    static constexpr Index kDepth = 256;   // lanes along k in a tile
    // Rows that lie a power of two apart would compete for the same cache sets, so each is a cache line longer.
    static constexpr Index kRowPadding = 64;
    static constexpr Index kRowBytes = 4 * kDepth + kRowPadding;
    static_assert(kDepth / 2 % kPair == 0, "`put` rounds a row up to whole pairs of vectors");
    static_assert(kDepth * kValues <= kChunk && kWidest <= kChunk && kWidest % kPanel == 0);

    Byte* packed(Index chunk, Index m) const {
        return static_cast<Byte*>(packed_.data) + (chunk * p_.m + m) * kRowBytes;
    }

    // Stores `count` floats as lanes, padded with zeros to a whole pair of vectors.
    static BT_INLINE void put(Bounded<float> values, Index count, Byte* to) {
        BT_ASSERT_ROOM(values, count + kPairSlack);
        BT_ASSERT(round_up(count, kPair) * 4 / kValues <= kRowBytes);
        store(values + count, Floats{});
        store(values + count + kLanes, Floats{});
        for (Index i = 0; i < count; i += kPair)
            Lanes::put(to + i * 4 / kValues, load<Floats>(values + i), load<Floats>(values + i + kLanes));
    }

    // Packs activation row m. Returns false if the lanes would flush some of its values to zero.
    bool pack(Index m) {
        Buffer<float> x;
        Magnitudes magnitudes;
        for (Index chunk = 0, k = 0; chunk < chunks_; ++chunk, k += depth_ * kValues) {
            const Index count = min(depth_ * kValues, p_.k - k);
            load_activations(p_, m, k, count, x);
            put(x, count, packed(chunk, m));
            if constexpr (Lanes::kFlushesSubnormals) magnitudes.include(x, count);
        }
        if constexpr (!Lanes::kFlushesSubnormals) return true;
        underflow_limits_[m] = magnitudes.underflow_limit(p_.k);
        return !magnitudes.has_any_below(kSmallestNormal);
    }

    // Computes `width` outputs from n. Returns false, and writes nothing, if the results are so small that flushing may
    // have lost a part of them.
    bool multiply(Ints* tile, float* sums, Index n, Index width) const {
        const Index panels = divide_up(width, kPanel);
        const Index iterations = divide_up(p_.k, kValues) * divide_up(p_.m, kRowsPerBlock);
        Lookahead ahead = p_.transposed || !iterations ? Lookahead{std::uintptr_t(tile)}
                                                       : Lookahead::after(op_, n, kPanel, iterations);
        __builtin_memset(sums, 0, std::size_t(p_.m * width_) * sizeof(float));
        for (Index chunk = 0, k = 0; chunk < chunks_; ++chunk, k += depth_ * kValues) {
            const Index count = min(depth_ * kValues, p_.k - k);
            p_.transposed ? decode_across(tile, n, width, k, count) : decode_along(tile, n, width, k, count);
            for (Index panel = 0; panel < panels; ++panel) {
                in_runs<kRowsPerBlock>(p_.m, [&](Index m, auto rows) {
                    accumulate<rows>(tile + panel * depth_ * kVectors, packed(chunk, m), divide_up(count, kValues),
                                     sums + m * width_ + panel * kPanel, ahead);
                });
            }
        }
        for (Index m = 0; Lanes::kFlushesSubnormals && m < p_.m; ++m) {
            if (are_all_below(sums + m * width_, width, underflow_limits_[m])) return false;
        }
        for (Index m = 0; m < p_.m; ++m) write_results(p_, m, n, width, bounded(sums + m * width_, width_));
        return true;
    }

    // Fills the tile from a weight whose rows are outputs. It decodes kLanes rows, and transposes them a square at a
    // time.
    void decode_along(Ints* tile, Index n, Index width, Index k, Index count) const {
        alignas(64) Byte rows[kLanes][kRowBytes];
        for (Index v = 0; v < kVectors; ++v) {
            for (Index i = 0; i < kLanes; ++i) {
                Byte* const to = rows[i];
                if (v * kLanes + i >= width) {
                    __builtin_memset(to, 0, kRowBytes);
                    continue;
                }
                const Row row = Row::of_matrix(op_, n + v * kLanes + i);
                if (k == 0) decode_.parts().prefetch(row, kPanel, 1);
                const Byte* const codes = row.codes + k * op_.element.bits / 8;
                for (Index byte = 0; byte < count * op_.element.bits / 8; byte += 64)
                    prefetch_ahead(codes + byte, 2 * op_.codes.stride[0]);
                auto write = [to](Index at, Floats low, Floats high) { Lanes::put(to + at * 4 / kValues, low, high); };
                if (decode_.stream<false>(row, k, count, write)) continue;
                Buffer<float> values;
                decode_(row, k, count, values);
                put(values, count, to);
            }
            for (Index j = 0; j * kValues < count; j += kLanes) {
                transpose([&](int i) { return load<Ints>(rows[i] + 4 * j); },
                          [&](int i, Ints column) { tile[(j + i) * kVectors + v] = column; });
            }
        }
    }

    // Fills the tile from a transposed weight. Its rows run along the outputs, as the tile's vectors do.
    void decode_across(Ints* tile, Index n, Index width, Index k, Index count) const {
        constexpr Index kRowsAhead = 8;
        Buffer<float> values[kValues];
        const Index padded = round_up(width, kPanel);
        const Index bits = op_.element.bits;
        for (Index j = 0; j * kValues < count; ++j) {
            for (Index i = 0, r = k + j * kValues; i < kValues; ++i, ++r) {
                const Row later = Row::of_matrix(op_, min(r + kRowsAhead, p_.k - 1));
                for (Index byte = 0; byte < width * bits / 8; byte += 64)
                    __builtin_prefetch(later.codes + n * bits / 8 + byte);
                __builtin_prefetch(later.scale + block_of(op_.grid[1], n) * op_.scale.stride[1]);
                if (r < k + count) decode_(Row::of_matrix(op_, r), n, width, values[i]);
                for (Index at = r < k + count ? width : 0; at < padded; ++at) values[i][at] = 0;
            }
            for (Index v = 0; v < padded / kLanes; ++v) {
                tile[(v / kVectors * depth_ + j) * kVectors + v % kVectors] =
                    Lanes::join(load<Floats>(values[0] + v * kLanes), load<Floats>(values[kValues - 1] + v * kLanes));
            }
        }
    }

    // The micro-kernel: adds the products of `Rows` activation rows and one panel to `sums`.
    template <int Rows>
    __attribute__((noinline)) void accumulate(const Ints* w, const Byte* x, Index depth, float* sums,
                                              Lookahead& lookahead) const {
        Floats totals[Rows][kVectors] = {};
        Lookahead ahead = lookahead;
        BT_UNROLL_2
        for (const Byte* const end = x + 4 * depth; x < end; x += 4, w += kVectors) {
            ahead();
            BT_UNROLL
            for (int r = 0; r < Rows; ++r) {
                const Ints value = splat(load<int>(x + r * kRowBytes));
                BT_UNROLL
                for (int v = 0; v < kVectors; ++v) totals[r][v] = Lanes::add(totals[r][v], w[v], value);
            }
        }
        lookahead = ahead;
        BT_UNROLL
        for (int r = 0; r < Rows; ++r) {
            BT_UNROLL
            for (int v = 0; v < kVectors; ++v) {
                float* const sum = sums + r * width_ + v * kLanes;
                store(sum, load<Floats>(sum) + totals[r][v]);
            }
        }
    }

    const Pool& pool_;
    const Product& p_;
    const Operand& op_;
    const Decoder decode_;
    const Index depth_, chunks_, width_;  // lanes per chunk of k, chunks of k, and outputs per task
    const Index workspace_bytes_;
    Scratch packed_, workspaces_;
    float underflow_limits_[kMaxBatch];  // for each activation row, if the lanes flush subnormals
};

// Runs the GEMM with lanes that flush subnormals, and again in float32 for any tasks that this leaves undone.
template <class Lanes>
void gemm_with_float32_fallback(const Pool& pool, const Product& p) {
    Gemm<Lanes> gemm(pool, p);
    const Scratch memory(gemm.tasks() * Index(sizeof(bool)));
    bool* const is_done = static_cast<bool*>(memory.data);
    for (Index task = 0; task < gemm.tasks(); ++task) is_done[task] = false;
    if (!gemm.run(is_done)) Gemm<Float32Lanes>(pool, p).run(is_done);
}

}  // namespace
}  // namespace bt::BT_ISA
