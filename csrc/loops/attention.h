// Fused attention with an online softmax, in float32. `Attention` in kernels.h says what it computes.
//
// The rows of a KV head are its queries, with the heads of one token adjacent. A task takes a block of those rows over
// a span of keys, so each key is read once for all heads that share it. It walks the span in tiles, and keeps for each
// row the largest score, the sum of the shares, and the values mixed by those shares. The keys are cut into several
// spans only if the blocks are too few to keep the threads busy, and those results are then merged.
//
//   rows of one KV head    | token 0: head 0, 1, 2 | token 1: head 0, 1, 2 | ...
//   keys                   | tile | tile | tile | tile | tile | tile |
//                          |<------ span ------>|<------ span ------>|
#pragma once

#include "attention_products.h"
#include "exp.h"
#include "micro_kernel.h"

namespace bt::BT_ISA {
namespace {

constexpr int kFewRows = 8;  // more rows than this have their lanes along the rows
constexpr int kBlockRows = 128 / kPanel * kPanel;
constexpr float kHidden = -__builtin_inff();
constexpr float kLeastScore = -__FLT_MAX__;  // stands for the largest of no scores, since inf - inf would be NaN

struct Range {
    Index begin, end;

    Index size() const { return end - begin; }
    Range operator&(Range other) const { return {max(begin, other.begin), min(end, other.end)}; }
};

// Some rows of one KV head, and which keys they see.
class RowBlock {
  public:
    RowBlock(const Attention& a, Index head, Range rows)
        : batch(head / a.groups), group(head % a.groups), count(rows.size()), a_(a) {
        const Index sharing = a.heads / a.groups;
        for (Index r = 0, token = rows.begin / sharing, h = rows.begin % sharing; r < count; ++r) {
            tokens_[r] = token;
            heads_[r] = group * sharing + h;
            if (++h == sharing) h = 0, ++token;
        }
    }

    const Index batch, group, count;

    Index head(Index r) const { return heads_[r]; }

    // Where row r starts in an array of [batch, heads, queries, ...].
    Byte* in(const Array& array, Index r) const {
        return array.data + batch * array.stride[0] + heads_[r] * array.stride[1] + tokens_[r] * array.stride[2];
    }

    // The keys that the diagonal and the window leave to any of these rows.
    Range keys(Range rows) const {
        if (!a_.is_causal) return {0, a_.total};
        const Index begin = a_.window ? tokens_[rows.begin] + a_.diagonal - a_.window + 1 : 0;
        return Range{begin, tokens_[rows.end - 1] + a_.diagonal + 1} & Range{0, a_.total};
    }

    bool mask_hides_all(Range rows, Range tile) const {
        if (!a_.mask.data || a_.mask.type != Number::uint8 || a_.mask.stride[3] != 1) return false;
        for (Index r = rows.begin; r < rows.end; ++r) {
            if (!are_all(0, in(a_.mask, r) + tile.begin, tile.size())) return false;
        }
        return true;
    }

    // Applies the mask, the diagonal and the window to the score of each row i and key j, counted from those given.
    __attribute__((noinline)) void hide(Range rows, Range tile, float* scores, Index i_stride, Index j_stride) const {
        const Index count = tile.size();
        const bool sees_all =
            keys({rows.begin, rows.begin + 1}).end >= tile.end && keys({rows.end - 1, rows.end}).begin <= tile.begin;
        if (sees_all && !a_.mask.data) return;
        for (Index r = rows.begin; r < rows.end; ++r, scores += i_stride) {
            if (a_.mask.data) apply_mask(in(a_.mask, r) + tile.begin * a_.mask.stride[3], count, scores, j_stride);
            const Range seen = keys({r, r + 1});
            for (Index j = 0; j < min(seen.begin - tile.begin, count); ++j) scores[j * j_stride] = kHidden;
            for (Index j = max<Index>(seen.end - tile.begin, 0); j < count; ++j) scores[j * j_stride] = kHidden;
        }
    }

  private:
    static bool are_all(Byte value, const Byte* bytes, Index count) {
        std::uint64_t differences = 0;
        Index i = 0;
        for (; i + 8 <= count; i += 8) differences |= load<std::uint64_t>(bytes + i) ^ value * 0x0101010101010101u;
        for (; i < count; ++i) differences |= bytes[i] ^ value;
        return !differences;
    }

    // Most tiles of a mask change nothing, which is quick to see if their entries are adjacent.
    void apply_mask(const Byte* mask, Index count, float* scores, Index stride) const {
        const Index step = a_.mask.stride[3];
        if (a_.mask.type == Number::uint8) {
            if (step == 1 && are_all(1, mask, count)) return;
            for (Index j = 0; j < count; ++j) {
                if (!mask[j * step]) scores[j * stride] = kHidden;
            }
            return;
        }
        if (step == (a_.mask.type == Number::float32 ? 4 : 2) && are_all(0, mask, count * step)) return;
        float addends[kTileTokens];
        load_floats(a_.mask.type, mask, step, count, addends);
        for (Index j = 0; j < count; ++j) scores[j * stride] += addends[j];
    }

    const Attention& a_;
    Index tokens_[kBlockRows], heads_[kBlockRows];
};

// The softmax of a block of rows over a span of keys, in one thread's memory.
class OnlineSoftmax {
  public:
    // A row's result is its largest score, the sum of its shares, and then its mixed values.
    static constexpr Index kMixed = 2;

    OnlineSoftmax(const Attention& a, const StateReader& keys, const StateReader& values, Index most_rows,
                  float* memory)
        : a_(a), keys_(keys), values_(values), is_few_(most_rows <= kFewRows) {
        const Index rows = is_few_ ? most_rows : round_up(most_rows, kPanel);
        const auto take = [&](Index floats) {
            float* const start = memory ? memory + size : nullptr;
            size += round_up(floats, kMaxLanes);
            return start;
        };
        queries_ = take(rows * keys.width);
        mixed_ = take(rows * values.width);
        largest_ = take(rows);
        weights_ = take(is_few_ ? rows * kLanes : rows);
        scores_ = take((is_few_ ? rows : kPanel) * kTileTokens);
        tile_ = take(buffer_size());
        second_tile_ = is_few_ ? nullptr : take(buffer_size());
        spare_ = is_few_ ? tile_ : take(buffer_size());
    }

    Index size = 0;  // of the memory, in floats

    __attribute__((noinline)) void run(const RowBlock& block, Range span) {
        start(block);
        for (Index first = span.begin; first < span.end; first += kTileTokens) {
            const Range tile{first, min(first + kTileTokens, span.end)};
            is_few_ ? add_to_rows(block, tile) : add_to_panels(block, tile);
        }
    }

    void result(Index r, float* out) const {
        out[0] = largest_[r];
        out[1] = is_few_ ? sum_lanes(load<Floats>(weights_ + r * kLanes)) : weights_[r];
        const float* const mixed = mixed_ + offset(r, values_.width);
        for (Index c = 0; c < values_.size; ++c) out[kMixed + c] = mixed[values_.place(c) * step()];
    }

    // A buffer for a result or a query, between runs.
    Bounded<float> spare() const { return buffer(spare_); }

  private:
    // Channel c of row r is at offset(r, width) + c * step(), in the queries and in the mixed values.
    Index offset(Index r, Index width) const { return is_few_ ? r * width : r / kPanel * kPanel * width + r % kPanel; }
    Index step() const { return is_few_ ? 1 : kPanel; }

    Index buffer_size() const { return max(keys_.buffer_size(), values_.buffer_size()); }
    Bounded<float> buffer(float* start) const { return bounded(start, buffer_size()); }

    void start(const RowBlock& block) {
        const Index rows = is_few_ ? block.count : round_up(block.count, kPanel);
        __builtin_memset(queries_, 0, std::size_t(rows * keys_.width) * sizeof(float));
        __builtin_memset(mixed_, 0, std::size_t(rows * values_.width) * sizeof(float));
        __builtin_memset(weights_, 0, std::size_t(is_few_ ? rows * kLanes : rows) * sizeof(float));
        for (Index r = 0; r < rows; ++r) largest_[r] = kLeastScore;
        const float scale = a_.softcap ? a_.scale / a_.softcap : a_.scale;
        for (Index r = 0; r < block.count; ++r) {
            load_floats(a_.query.type, block.in(a_.query, r), a_.query.stride[3], keys_.size, spare());
            float* const query = queries_ + offset(r, keys_.width);
            for (Index c = 0; c < keys_.size; ++c) query[keys_.place(c) * step()] = spare_[c] * scale;
        }
    }

    __attribute__((noinline)) void cap(float* scores, Index count) const {
        for (Index i = 0; i < count; i += kLanes) store(scores + i, tanh(load<Floats>(scores + i)) * a_.softcap);
    }

    void add_to_rows(const RowBlock& block, Range tile) {
        const Range rows{0, block.count};
        if (block.mask_hides_all(rows, tile)) return;
        const Index count = tile.size();
        const StateTile keys = keys_.tile(block.batch, block.group, tile.begin, count, buffer(tile_));
        with_form(keys.form, [&](auto form) {
            in_runs<kVectors>(block.count, [&](Index r, auto run) {
                score_rows<run, decltype(form)::value>(keys, count, keys_.width, queries_ + r * keys_.width,
                                                       scores_ + r * kTileTokens);
            });
        });
        for (Index r = 0; r < block.count && a_.softcap; ++r) cap(scores_ + r * kTileTokens, count);
        block.hide(rows, tile, scores_, kTileTokens, 1);

        alignas(64) float decays[kMaxLanes] = {};
        for (Index r = 0; r < block.count; ++r) {
            float* const scores = scores_ + r * kTileTokens;
            for (Index j = count; j < kTileTokens; ++j) scores[j] = kHidden;
            Floats largest = splat(largest_[r]);
            for (int j = 0; j < kTileTokens; j += kLanes) largest = max(load<Floats>(scores + j), largest);
            largest = max_in_each_lane(largest);
            const Floats decay = exp(largest_[r] - largest);
            Floats weight = load<Floats>(weights_ + r * kLanes) * decay;
            BT_UNROLL_4
            for (int j = 0; j < kTileTokens; j += kLanes) {
                const Floats share = exp(load<Floats>(scores + j) - largest);
                store(scores + j, share);
                weight += share;
            }
            store(weights_ + r * kLanes, weight);
            largest_[r] = largest[0];
            decays[r] = decay[0];
        }

        const StateTile values = values_.tile(block.batch, block.group, tile.begin, count, buffer(tile_));
        with_form(values.form, [&](auto form) {
            in_runs<kVectors>(block.count, [&](Index r, auto run) {
                mix_rows<run, decltype(form)::value>(values, count, values_.width, scores_ + r * kTileTokens,
                                                     decays + r, mixed_ + r * values_.width);
            });
        });
    }

    void add_to_panels(const RowBlock& block, Range whole) {
        bool is_read = false;
        for (Index r = 0; r < block.count; r += kPanel) {
            const Range rows{r, min(r + kPanel, block.count)};
            const Range tile = whole & block.keys(rows);
            if (tile.size() <= 0 || block.mask_hides_all(rows, tile)) continue;
            if (!is_read) {
                keys_.floats(block.batch, block.group, whole.begin, whole.size(), buffer(tile_), spare());
                values_.floats(block.batch, block.group, whole.begin, whole.size(), buffer(second_tile_), spare());
                // The products round the number of keys up, and junk might be subnormal, which is slow.
                const Index junk = (round_up(whole.size(), kTogether) - whole.size()) * keys_.width;
                __builtin_memset(tile_ + whole.size() * keys_.width, 0, std::size_t(junk) * sizeof(float));
                is_read = true;
            }
            const Range aligned{whole.begin + (tile.begin - whole.begin) / kTogether * kTogether, tile.end};
            with_constant<kVectors>(divide_up(rows.size(), kLanes), [&](auto vectors) {
                add_to_panel<vectors>(block, rows, aligned, aligned.begin - whole.begin);
            });
        }
    }

    // `skipped` tokens of the buffers come before this tile.
    template <int Vectors>
    void add_to_panel(const RowBlock& block, Range rows, Range tile, Index skipped) {
        const Index count = tile.size();
        multiply_panel<Vectors>(tile_ + skipped * keys_.width, keys_.width, 1, count, keys_.width,
                                queries_ + rows.begin * keys_.width, nullptr, scores_);
        for (Index j = 0; j < count && a_.softcap; ++j) cap(scores_ + j * kPanel, Vectors * kLanes);
        block.hide(rows, tile, scores_, 1, kPanel);

        float* const scores = scores_;
        Floats largest[Vectors], weights[Vectors] = {}, decays[Vectors];
        BT_UNROLL
        for (int v = 0; v < Vectors; ++v) largest[v] = load<Floats>(largest_ + rows.begin + v * kLanes);
        for (Index j = 0; j < count; ++j) {
            BT_UNROLL
            for (int v = 0; v < Vectors; ++v)
                largest[v] = max(load<Floats>(scores + j * kPanel + v * kLanes), largest[v]);
        }
        for (Index j = 0; j < count; ++j) {
            BT_UNROLL
            for (int v = 0; v < Vectors; ++v) {
                const Floats share = exp(load<Floats>(scores + j * kPanel + v * kLanes) - largest[v]);
                store(scores + j * kPanel + v * kLanes, share);
                weights[v] += share;
            }
        }
        BT_UNROLL
        for (int v = 0; v < Vectors; ++v) {
            const Index r = rows.begin + v * kLanes;
            decays[v] = exp(load<Floats>(largest_ + r) - largest[v]);
            store(weights_ + r, fma(load<Floats>(weights_ + r), decays[v], weights[v]));
            store(largest_ + r, largest[v]);
        }
        multiply_panel<Vectors>(second_tile_ + skipped * values_.width, 1, values_.width, values_.width, count, scores,
                                reinterpret_cast<const float*>(decays), mixed_ + rows.begin * values_.width);
    }

    const Attention& a_;
    const StateReader &keys_, &values_;
    const bool is_few_;
    float *queries_, *mixed_, *largest_, *weights_, *scores_, *tile_, *second_tile_, *spare_;
};

// Merges the results of row r over `count` spans, which are `stride` floats apart, and writes its outputs. This
// overwrites the first result, which must be followed by a vector of slack.
inline void finish_row(const Attention& a, const RowBlock& block, Index r, float* results, Index count, Index stride) {
    const float sink = a.sinks ? a.sinks[block.head(r)] : kHidden;
    float largest = max(sink, kLeastScore);
    for (Index s = 0; s < count; ++s) largest = max(results[s * stride], largest);
    float weight = a.sinks ? exp(splat(sink - largest))[0] : 0;
    for (Index s = 0; s < count; ++s) {
        float* const result = results + s * stride;
        result[0] = exp(splat(result[0] - largest))[0];
        weight += result[0] * result[1];
    }
    float* const mixed = results + OnlineSoftmax::kMixed;
    for (Index c = 0; c < a.value_size; c += kLanes) {
        Floats sum{};
        for (Index s = 0; s < count; ++s)
            sum = fma(load<Floats>(mixed + s * stride + c), splat(results[s * stride]), sum);
        store(mixed + c, weight == 0 ? sum : sum / weight);
    }
    store_floats(a.out.type, block.in(a.out, r), a.out.stride[3], a.value_size,
                 bounded(mixed, round_up(a.value_size, kLanes)));
    if (a.log_sum.data) store(block.in(a.log_sum, r), largest + __builtin_logf(weight));
}

inline void attend_with(const Pool& pool, const Attention& a, const StateReader& keys, const StateReader& values) {
    const Index rows = a.heads / a.groups * a.length;
    const Index most_rows = min<Index>(rows, kBlockRows);
    const Index per_head = divide_up(rows, kBlockRows);
    const Index blocks = a.batch * a.groups * per_head;
    const bool is_few = rows <= kFewRows;
    count_path(is_few ? Path::attention_rows : Path::attention_panels);

    // The spans do not depend on the number of threads, unless that is large, and so neither does the rounding.
    const Index wanted = max<Index>(is_few ? 24 : 8, 2 * pool.threads);
    const Index seen = a.is_causal && a.window ? min(a.total, a.window + a.length) : a.total;
    const Index spans = min(divide_up(wanted, blocks), max<Index>(seen / (is_few ? 128 : 512), 1));

    const Index result_size = round_up(OnlineSoftmax::kMixed + values.width, kMaxLanes);
    const Index per_worker = OnlineSoftmax(a, keys, values, most_rows, nullptr).size;
    const Index all_results = spans > 1 ? blocks * most_rows * spans * result_size : 0;
    const Scratch memory((pool.threads * per_worker + all_results) * Index(sizeof(float)));
    float* const results = static_cast<float*>(memory.data) + pool.threads * per_worker;

    // Late queries see the most keys, so they go first.
    const auto block_at = [&](Index b) {
        const Index first = (per_head - 1 - b % per_head) * kBlockRows;
        return RowBlock(a, b / per_head, {first, min(first + kBlockRows, rows)});
    };
    const auto results_of = [&](Index b, Index r) { return results + (b * most_rows + r) * spans * result_size; };
    // Waking other threads takes longer than a few tiles do.
    const Pool chosen = blocks * most_rows * seen * (keys.width + values.width) < 2 * kTaskElements ? Pool{} : pool;
    for_each_task(chosen, blocks * spans, [&](Index task, int worker) {
        const Index b = task / spans, s = task % spans;
        const RowBlock block = block_at(b);
        const Range all = block.keys({0, block.count});
        const Index tiles = divide_up(max<Index>(all.size(), 0), kTileTokens);
        const auto edge = [&](Index i) { return all.begin + tiles * i / spans * kTileTokens; };
        OnlineSoftmax softmax(a, keys, values, most_rows, static_cast<float*>(memory.data) + worker * per_worker);
        softmax.run(block, all & Range{edge(s), edge(s + 1)});
        for (Index r = 0; r < block.count; ++r) {
            float* const result = spans > 1 ? results_of(b, r) + s * result_size : &softmax.spare()[0];
            softmax.result(r, result);
            if (spans == 1) finish_row(a, block, r, result, 1, 0);
        }
    });
    if (spans == 1) return;
    for_each_task(all_results < kTaskElements ? Pool{} : pool, blocks, [&](Index b, int) {
        const RowBlock block = block_at(b);
        for (Index r = 0; r < block.count; ++r) finish_row(a, block, r, results_of(b, r), spans, result_size);
    });
}

inline void attention(const Pool& pool, const Attention& a) {
    StateReader keys(a.keys, a.key_size), values(a.values, a.value_size);
    keys.prepared([&] { values.prepared([&] { attend_with(pool, a, keys, values); }); });
}

}  // namespace
}  // namespace bt::BT_ISA
