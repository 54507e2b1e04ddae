// The scale search: tries other scales for the blocks of a tile, and keeps those with the least weighted squared error.
// The Python reference backend's search.py is the definition, and this file follows it operation for operation.
//
// Every backend must choose the same scales, but a float sum depends on the order of its terms. So each squared error
// is scaled and truncated to an integer before it is added, and a new scale is taken only if it wins by more than the
// truncation can hide.
//
// Errors are computed with one element per lane, and summed in one slot per block, as quantize.h shows. Trials are made
// and compared with one block per lane. Summing across lanes would take most of the time for blocks of 16 or 32, so a
// tile of those is transposed once, and its errors are also computed with one block per lane:
//
//   values       | a0 a1 a2 a3 | ... | b0 b1 b2 b3 | ... | c0 ... | d0 ... |
//   transposed   | a0 b0 c0 d0 | a1 b1 c1 d1 | a2 b2 c2 d2 | ...
#pragma once

#include "encode.h"
#include "rows.h"

namespace bt::BT_ISA {
namespace {

// The candidate for each block of a tile: what would be stored, and the scale that it decodes to, with its inverse.
struct Trial {
    Buffer<float> stored, extra;  // as in Choice
    Buffer<float> scale, inverse;
    Buffer<float> addend;  // the zero point, or the offset under its outer factor
};

template <class Tile>
class ScaleSearch {
  public:
    ScaleSearch(Tile& tile, const Search& search, const Encoder& encoder)
        : tile_(tile),
          search_(search),
          encoder_(encoder),
          blocks_(round_up(tile.blocks(), kLanes)),
          width_(tile.small_block()) {
        if (width_) transpose();
    }

    // Improves the published rule's choices in `stored` and `extra` in place, and writes the scales and the
    // zero points or offsets that they decode to.
    void run(const float* amax, float* stored, float* extra, float* scale, float* addend) {
        for (Index b = 0; b < blocks_; b += kLanes) {
            const Ints exponent = min(max(load<Ints>(amax + b) >> 23, splat(1)), splat(253));
            store(unit_ + b, power_of_two(254 - exponent));
            store(weight_ + b, splat(1.0f));
            set(b, load<Floats>(stored + b), load<Floats>(extra + b));
        }
        measure<true>();
        for (Index b = 0; b < blocks_; b += kLanes)
            store(weight_ + b, power_of_two(min(254 + kErrorBits - (load<Ints>(worst_ + b) >> 23), splat(254)) & 0xFF));
        measure<false>();
        const bool is_fitted = encoder_.rule == Rule::fit || encoder_.rule == Rule::fit_offset;
        const double margin = double(max<Index>(tile_.block_elements(), is_fitted ? 32 : 1));
        for (Index b = 0; b < blocks_; ++b) {
            const float size = trial_.scale[b] < 0 ? -trial_.scale[b] : trial_.scale[b];
            const bool is_sound = is_finite(amax[b]) && is_finite(size) && size >= kLeastScale;
            best_[b] = is_sound ? sums_[b] - sums_[b] * 0x1p-16 - margin : 0;
        }
        Buffer<float> base_stored, base_extra;
        for (const Move* move = search_.moves; move < search_.moves + search_.count; ++move) {
            if (move == search_.moves || move->from_best) {
                __builtin_memcpy(base_stored, stored, std::size_t(blocks_) * sizeof(float));
                __builtin_memcpy(base_extra, extra, std::size_t(blocks_) * sizeof(float));
            }
            for (Index b = 0; b < blocks_; b += kLanes)
                apply(*move, b, load<Floats>(base_stored + b), load<Floats>(base_extra + b));
            for (Index b = 0; b < blocks_; ++b) worst_[b] = 0;
            measure<false>();
            bool may_be_capped = false;
            for (Index b = 0; b < blocks_ && margin > kSmallBlock; ++b)
                may_be_capped |= kCap <= sums_[b] && sums_[b] < best_[b];
            if (may_be_capped) measure<true>();
            keep_better(stored, extra);
        }
        for (Index b = 0; b < blocks_; b += kLanes) {
            set(b, load<Floats>(stored + b), load<Floats>(extra + b));
            store(scale + b, load<Floats>(trial_.scale + b));
            store(addend + b, load<Floats>(trial_.addend + b));
        }
    }

  private:
    // Errors are scaled so that a block's worst one under the published rule has the exponent kErrorBits, and are
    // capped at kCap. In a block of up to kSmallBlock elements, one capped error exceeds the published rule's whole
    // sum, so such a trial loses by itself. Larger blocks need a check for capped errors.
    static constexpr int kErrorBits = 12;
    static constexpr int kSmallBlock = 128;
    static constexpr float kCap = 0x1p20f;
    static constexpr float kLeastScale = 0x1p-100f;  // below it, subnormal numbers would make the errors wrong

    void transpose() {
        BT_ASSERT(blocks_ * width_ <= kChunk);
        tile_.for_each_chunk([&](const Row& row, Index first, Index count) {
            const float* const x = tile_.fetch(row, first, count);
            for (Index b = 0; b < blocks_; ++b) {
                const Index from = min(b * width_, count - width_);  // spare lanes repeat the last block
                const Index to = b / kLanes * width_;
                for (Index i = 0; i < width_; ++i) {
                    values_[to + i][b % kLanes] = x[from + i];
                    importance_[to + i][b % kLanes] = search_.importance[first + from + i];
                }
            }
        });
    }

    void keep_better(float* __restrict stored, float* __restrict extra) {
        for (Index b = 0; b < blocks_; ++b) {
            const bool is_better = (sums_[b] < best_[b]) & (worst_[b] < kCap);
            best_[b] = is_better ? sums_[b] : best_[b];
            stored[b] = is_better ? trial_.stored[b] : stored[b];
            extra[b] = is_better ? trial_.extra[b] : extra[b];
        }
    }

    BT_INLINE void set(Index b, Floats stored, Floats extra) {
        const Outer& outer = tile_.outer(b);
        Floats scale = (encoder_.has_integer_scales() ? stored : round_to(encoder_.scale_type, stored)) * outer.scale;
        if (tile_.has_divisor()) scale /= outer.divisor;
        store(trial_.addend + b, extra * outer.offset);
        store(trial_.stored + b, stored);
        store(trial_.extra + b, extra);
        store(trial_.scale + b, scale);
        store(trial_.inverse + b, 1.0f / scale);
    }

    BT_INLINE void apply(const Move& move, Index b, Floats stored, Floats extra) {
        const Number type = encoder_.scale_type;
        const Element& e = encoder_.element;
        // The zero point or the offset moves with the scale, so that the middle of the range stays where it is.
        const float middle = (e.min + e.max) / 2;
        if (encoder_.has_integer_scales()) {
            const Floats scale = encoder_.to_integer_scale(round_even(stored * move.scale) + move.step);
            const Floats ratio = tile_.outer(b).scale / tile_.outer(b).offset;
            if (encoder_.has_offset)
                extra = encoder_.to_integer_scale(extra + middle * (stored - scale) * ratio + move.shift);
            return set(b, scale, extra);
        }
        if (type == Number::e8m0 || type == Number::e4m3 || type == Number::exponent) {
            const Floats least = splat(type == Number::e8m0 ? 0.0f : 1.0f);
            const Floats most = splat(type == Number::e4m3 ? 126.0f : 254.0f);
            return set(b, min(max(stored + move.step, least), most), extra);
        }
        const Floats scale = round_to(type, stored * move.scale);
        if (encoder_.rule == Rule::asymmetric)
            extra =
                min(max(round_even(middle + (extra - middle) / move.scale) + move.shift, splat(e.min)), splat(e.max));
        else if (encoder_.has_offset)
            extra = round_to(type, extra + middle * (stored - scale) + move.shift / 4 * scale);
        set(b, scale, extra);
    }

    // Measures the current trial: the worst error of each block into `worst_`, or the sum of its errors into `sums_`.
    template <bool Worst>
    void measure() {
        const Element& e = encoder_.element;
        if (e.kind == Element::table) {
            return measure<Worst>([&table = encoder_.table](Floats x, Floats scale, Floats inverse, Floats) {
                return x - table.nearest_value(number(x * inverse)) * scale;
            });
        }
        if (e.kind != Element::integer) {
            const Floats largest = splat(e.max);
            const Ints least = splat((128 - e.bias) << 23);
            const Ints step = splat((23 - (e.bits - 1 - e.exponent_bits)) << 23);
            return measure<Worst>([=](Floats x, Floats scale, Floats inverse, Floats) {
                const Floats size = min(abs(x) * inverse, largest);
                const Floats magic = Floats(max(Ints(size) & 0x7F800000, least) + step);
                return abs(x) - ((size + magic) - magic) * scale;
            });
        }
        const Floats low = splat(e.min);
        const Floats high = splat(e.max);
        const Floats magic = splat(0x1.8p23f * e.unit);
        auto nearest = [=](Floats v, Floats zero) { return (min(max(v, low - zero), high - zero) + magic) - magic; };
        if (encoder_.has_offset) {
            return measure<Worst>([=](Floats x, Floats scale, Floats inverse, Floats offset) {
                return x - (nearest((x - offset) * inverse, Floats{}) * scale + offset);
            });
        }
        measure<Worst>([=](Floats x, Floats scale, Floats inverse, Floats zero) {
            return x - nearest(x * inverse, zero) * scale;
        });
    }

    template <bool Worst, class Error>
    __attribute__((noinline)) void measure(Error error) {
        for (Index b = 0; b < blocks_; ++b) Worst ? void(worst_[b] = 0) : void(sums_[b] = 0);
        const auto combine = [](Ints a, Ints b) { return Worst ? max(a, b) : a + b; };
        // Gives a function that returns the terms of some values, for the blocks that `part` picks from each array.
        const auto terms_for = [&](auto part) __attribute__((always_inline)) {
            const Floats scale = part(trial_.scale);
            const Floats inverse = part(trial_.inverse);
            const Floats extra = part(trial_.addend);
            const Floats unit = part(unit_);
            const Floats weight = part(weight_);
            return [=](Floats x, Floats importance) __attribute__((always_inline)) {
                const Floats lost = error(x, scale, inverse, extra) * unit;
                const Floats term = min(lost * lost * importance * weight, splat(kCap));
                return Worst ? Ints(term) : truncate(term);
            };
        };
        const auto include = [&](Index b, Ints totals) __attribute__((always_inline)) {
            if constexpr (Worst) store(worst_ + b, max(totals, load<Ints>(worst_ + b)));
            else {
                for (int i = 0; i < kLanes; ++i) sums_[b + i] += totals[i];
            }
        };
        if (width_) {
            for (Index b = 0, at = 0; b < blocks_; b += kLanes) {
                const auto terms = terms_for([b](const float* part) { return load<Floats>(part + b); });
                Ints totals{};
                for (const Index end = at + width_; at < end; ++at)
                    totals = combine(totals, terms(values_[at], importance_[at]));
                include(b, totals);
            }
            return;
        }
        tile_.for_each_chunk([&](const Row& row, Index first, Index count) {
            const float* const x = tile_.fetch(row, first, count);
            static_assert(kImportanceSlack >= kVectorSlack);
            const float* const importance = search_.importance + first;
            Ints slots[Tile::kSlots];
            tile_.for_each_slot(first, count, slots, [&](auto part) {
                return [=, terms = terms_for(part)](Ints total, Index i, Ints mask) {
                    return combine(total, terms(load<Floats>(x + i), load<Floats>(importance + i)) & mask);
                };
            });
            for (Index b = 0; b < blocks_; b += kLanes)
                include(b, tile_.is_elementwise() ? slots[b / kLanes] : fold_each(slots + b, combine));
        });
    }

    Tile& tile_;
    const Search& search_;
    const Encoder& encoder_;
    const Index blocks_;
    const Index width_;  // of a block if the tile is transposed, and otherwise 0
    Floats values_[kChunk / kLanes], importance_[kChunk / kLanes];
    Trial trial_;
    Buffer<float> unit_, weight_, worst_;
    Buffer<double> sums_, best_;
};

}  // namespace
}  // namespace bt::BT_ISA
