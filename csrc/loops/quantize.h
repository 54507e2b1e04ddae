// Quantizes a dense array, and finds the largest magnitude in one.
//
// A band is the rows that share scales, and a tile is some adjacent blocks of a band, about a chunk wide. Each tile
// takes three passes, so that its values are still in the cache for the last: `measure` finds the extremes of each
// block, `choose` turns them into scales, and `encode` writes the codes.
//
// Reducing each block across lanes would be slow. So `measure` keeps a vector of partial maxima for each block, called
// its slot, and `choose` reduces kLanes slots at once. For four lanes and blocks A to D of eight elements:
//
//   values    | a0 a1 a2 a3 | a4 a5 a6 a7 | b0 b1 b2 b3 | b4 b5 b6 b7 | ...
//   slots     | max(a0, a4) ... max(a3, a7) | max(b0, b4) ... max(b3, b7) | ...
//   reduced   | max A, max B, max C, max D |
//
// If blocks are one element wide, each lane of a slot is a block of its own, and there is nothing to reduce.
#pragma once

#include "encode.h"
#include "rows.h"
#include "search.h"
#include "stochastic.h"
#include "transposed.h"

namespace bt::BT_ISA {
namespace {

class Band {
  public:
    BT_INLINE Band(const Operand& op, Index band) : op_(op) {
        for (int dim = op.rank - 2; dim >= 0; --dim) {
            const Axis& axis = op.grid[dim];
            const Index begin = (dim ? band % axis.blocks : band) * axis.block - axis.phase;
            if (dim) band /= axis.blocks;
            first_[dim] = max<Index>(begin, 0);
            size_[dim] = min(begin + axis.block, axis.size) - first_[dim];
            rows *= size_[dim];
        }
    }

    // Returns the operand's index of the band's row i.
    BT_INLINE Index row(Index i) const {
        Index row = 0;
        Index unit = 1;
        for (int dim = op_.rank - 2; dim >= 0; unit *= op_.grid[dim--].size) {
            row += (first_[dim] + (i ? i % size_[dim] : 0)) * unit;
            if (i) i /= size_[dim];
        }
        return row;
    }

    Index rows = 1;

  private:
    const Operand& op_;
    Index first_[kMaxRank], size_[kMaxRank];
};

class TileQuantizer {
  public:
    static constexpr int kMaxBlocks = 128;
    static constexpr int kSlots = kChunk / kLanes > kMaxBlocks ? kChunk / kLanes : kMaxBlocks;

    static_assert(kSlots % kLanes == 0, "slots are reduced a whole vector at a time");

    static Index blocks_per_tile(const Axis& axis) {
        return axis.block == 1 ? kChunk : min<Index>(max<Index>(kChunk / axis.block, 1), kMaxBlocks);
    }

    TileQuantizer(const Array& values, const Operand& out, const Encoder& encoder, const Search& search,
                  const Noise* noise)
        : values_(values),
          op_(out),
          encoder_(encoder),
          search_(search),
          noise_(noise),
          axis_(out.grid[out.rank - 1]),
          stride_(values.stride[out.rank - 1]) {}

    void operator()(const Band& band, Index first_block, Index blocks) {
        select(band, first_block, blocks, 0, band.rows);
        measure();
        choose();
        encode();
    }

    // Quantizes a tensor that is a single block. There is only one tile, so the threads share its rows.
    void quantize_whole(const Pool& pool, const Band& band) {
        const Index per_task = divide_up(8 * kTaskElements, axis_.size);
        const Index tasks = divide_up(band.rows, per_task);
        auto in_parallel = [&](auto body) {
            for_each_task(pool, tasks, [&](Index task, int) {
                TileQuantizer part(values_, op_, encoder_, search_, noise_);
                part.select(band, 0, 1, task * per_task, min((task + 1) * per_task, band.rows));
                body(part, static_cast<Index>(task));
            });
        };
        const Scratch memory(2 * tasks * Index(sizeof(Ints)));
        Ints* const extremes = static_cast<Ints*>(memory.data);
        in_parallel([&](TileQuantizer& part, Index task) {
            part.measure();
            extremes[2 * task] = part.high_[0];
            extremes[2 * task + 1] = encoder_.needs_signs() ? part.low_[0] : Ints{};
        });
        select(band, 0, 1, 0, band.rows);
        for (int i = 0; i < kLanes; ++i) high_[i] = low_[i] = Ints{};
        for (Index task = 0; task < tasks; ++task) {
            high_[0] = max(high_[0], extremes[2 * task]);
            low_[0] = max(low_[0], extremes[2 * task + 1]);
        }
        choose();
        in_parallel([&](TileQuantizer& part, Index) {
            part.factors_[0] = factors_[0];
            part.extras_[0] = extras_[0];
            part.encode();
        });
    }

  private:
    friend class ScaleSearch<TileQuantizer>;

    void select(const Band& band, Index first_block, Index blocks, Index first_row, Index end_row) {
        BT_ASSERT(blocks <= (is_elementwise() ? kSlots * kLanes : kSlots));
        band_ = &band;
        first_block_ = first_block;
        blocks_ = blocks;
        first_row_ = first_row;
        end_row_ = end_row;
        begin_ = max<Index>(first_block * axis_.block - axis_.phase, 0);
        end_ = min((first_block + blocks) * axis_.block - axis_.phase, axis_.size);
    }

    Index blocks() const { return blocks_; }
    bool is_elementwise() const { return axis_.block == 1; }

    // The size of a block if the tile is one row of whole blocks of 16 or 32, and otherwise 0.
    Index small_block() const {
        const bool is_whole = end_row_ - first_row_ == 1 && end_ - begin_ == blocks_ * axis_.block;
        return is_whole && (axis_.block == 16 || axis_.block == 32) ? axis_.block : 0;
    }

    // The number of elements in a whole block, counting no more than the tensor has along each dim.
    Index block_elements() const {
        Index count = 1;
        for (int dim = 0; dim < op_.rank; ++dim) count *= min(op_.grid[dim].block, op_.grid[dim].size);
        return count;
    }

    // Calls `body(row, first, count)` for each chunk of each row of the tile. A row has several chunks only if the tile
    // is one block wide.
    template <class Body>
    BT_INLINE void for_each_chunk(Body body) {
        for (Index r = first_row_; r < end_row_; ++r) {
            const Row row(op_, band_->row(r), &values_);
            for (Index first = begin_; first < end_; first += kChunk)
                body(row, first, min<Index>(kChunk, end_ - first));
        }
    }

    // Reduces a chunk into one total per slot. For each slot it calls `start(part)`, where `part(array)` picks the
    // slot's values from a per-block array. `start` returns a function `(total, i, mask)` that adds the masked lanes of
    // the vector at element i to the total.
    template <class Start>
    BT_INLINE void for_each_slot(Index first, Index count, Ints* totals, Start start) const {
        Ints lane;
        for (int i = 0; i < kLanes; ++i) lane[i] = i;
        Index slot = 0;
        if (is_elementwise()) {
            for (Index i = 0; i < count; i += kLanes)
                totals[slot++] =
                    start([i](const float* part) { return load<Floats>(part + i); })(Ints{}, i, lane < int(count - i));
            return;
        }
        const auto whole_blocks = [&](auto size) __attribute__((always_inline)) {
            for (; (slot + 1) * size <= count; ++slot) {
                const auto fold = start([slot](const float* part) { return splat(part[slot]); });
                Ints total{};
                BT_UNROLL
                for (int i = 0; i < size.value; i += kLanes) total = fold(total, slot * size + i, splat(-1));
                totals[slot] = total;
            }
        };
        if (axis_.phase == 0 && axis_.block == 16) whole_blocks(Constant<16>{});
        if (axis_.phase == 0 && axis_.block == 32) whole_blocks(Constant<32>{});
        for (Index i = slot * axis_.block, edge = (first_block_ + slot + 1) * axis_.block - axis_.phase - first;
             i < count; i = edge, edge += axis_.block) {
            const auto fold = start([slot](const float* part) { return splat(part[slot]); });
            const Index stop = min(edge, count);
            Ints total{};
            for (; i + kLanes <= stop; i += kLanes) total = fold(total, i, splat(-1));
            totals[slot++] = i < stop ? fold(total, i, lane < int(stop - i)) : total;
        }
        for (; slot % kLanes; ++slot) totals[slot] = Ints{};
    }

    // Returns a chunk as float32, converting it into `staged_` unless it can be read in place. The result can be read
    // in whole vectors from any element at which a block starts, and in whole runs of kEncoded.
    BT_INLINE const float* fetch(const Row& row, Index first, Index count) {
        BT_ASSERT(count + kVectorSlack <= staged_.kSize);
        const Byte* const from = row.dense + first * stride_;
        const bool in_whole_vectors = (axis_.block | axis_.phase) % kLanes == 0 && count % kEncoded == 0;
        if (values_.type == Number::float32 && in_whole_vectors) return reinterpret_cast<const float*>(from);
        if (from != staged_from_ || count != staged_count_) load_floats(values_.type, from, stride_, count, staged_);
        staged_from_ = from;
        staged_count_ = count;
        return staged_;
    }

    void measure() { encoder_.needs_signs() ? measure<true>() : measure<false>(); }

    // Finds the extremes of each block. It compares bits as integers: floats of one sign then order by magnitude, and
    // NaN and Inf come out on top.
    template <bool Signs>
    void measure() {
        const bool elementwise = axis_.block == 1;
        const Index slots = elementwise ? divide_up(blocks_, kLanes) : round_up(blocks_, kLanes);
        for (Index i = 0; i < slots; ++i) {
            high_[i] = Ints{};
            if constexpr (Signs) low_[i] = Ints{};
        }
        Ints lane;
        for (int i = 0; i < kLanes; ++i) lane[i] = i;
        const Index next_row = band_->rows > 1 ? values_.stride[op_.rank - 2] : 0;
        for_each_chunk([&](const Row& row, Index first, Index count) {
            const float* const x = fetch(row, first, count);
            Index slot = 0;
            Index i = 0;
            // Includes `vector(j)` in the current slot, for each j below `vectors`.
            const auto include = [&](auto vectors, auto vector) __attribute__((always_inline)) {
                Ints high = high_[slot];
                Words low = Words(vector(0));
                BT_UNROLL
                for (int j = 0; j < vectors.value; ++j) {
                    high = max(high, Signs ? vector(j) : vector(j) & 0x7FFFFFFF);
                    low = max(low, Words(vector(j)));
                }
                high_[slot] = high;
                if constexpr (Signs) low_[slot] = max(low_[slot], Ints(low) ^ INT32_MIN);
            };
            const auto run = [&](auto size) __attribute__((always_inline)) {
                include(Constant<size / kLanes>{}, [&](int j) { return load<Ints>(x + i + j * kLanes); });
                i += size;
            };
            if (elementwise) {
                BT_UNROLL_4
                for (; i + kLanes <= count; ++slot) run(Constant<kLanes>{});
            } else if (axis_.phase == 0 && axis_.block == 16) {
                for (; i + 16 <= count; ++slot) run(Constant<16>{});
            } else if (axis_.phase == 0 && axis_.block == 32) {
                for (; i + 32 <= count; ++slot) run(Constant<32>{});
            }
            const Index width = elementwise ? kLanes : axis_.block;
            Index edge = elementwise ? i + kLanes : (first_block_ + slot + 1) * width - axis_.phase - first;
            for (; i < count; ++slot, i = edge, edge += width) {
                const Index stop = min(edge, count);
                for (; i + 128 <= stop; run(Constant<128>{})) {
                    for (Index byte = 0; next_row && byte < 128 * stride_; byte += 64)
                        prefetch_ahead(row.dense + (first + i) * stride_, next_row + byte);
                }
                while (i + kLanes <= stop) run(Constant<kLanes>{});
                if (i < stop) include(Constant<1>{}, [&](int) { return load<Ints>(x + i) & (lane < int(stop - i)); });
            }
        });
    }

    void choose() {
        const Band& band = *band_;
        const Row row(op_, band.row(0), &values_);
        load_outer(band.row(0));
        const bool has_signs = encoder_.needs_signs();
        Buffer<float> amax;
        for (Index b = 0; b < blocks_; b += kLanes) {
            Floats high = Floats(axis_.block == 1 ? high_[b / kLanes] : max_of_each(high_ + b));
            Floats low = Floats(!has_signs ? Ints{} : axis_.block == 1 ? low_[b / kLanes] : max_of_each(low_ + b));
            Ints negative{};
            if (encoder_.rule == Rule::ggml_signed && sum_lanes(Floats(high == low)) != 0) {
                for (int i = 0; i < min<Index>(kLanes, blocks_ - b); ++i) {
                    if (high[i] == low[i]) negative[i] = -first_is_negative(band, first_block_ + b + i, high[i]);
                }
            }
            store(amax + b, max(Ints(high), Ints(low)));
            if (encoder_.rule == Rule::ggml_offset && sum_lanes(Floats(high == 0 || low == 0)) != 0) {
                for (int i = 0; i < min<Index>(kLanes, blocks_ - b); ++i) {
                    if (!is_finite(amax[b + i])) continue;
                    if (low[i] == 0) low[i] = -least_magnitude(band, first_block_ + b + i);
                    else if (high[i] == 0) high[i] = -least_magnitude(band, first_block_ + b + i);
                }
            }
            const Choice choice = encoder_.rule == Rule::cover ? cover(encoder_, high, low, outer(b))
                                                               : encoder_.choose(high, low, negative, outer(b));
            store(scales_ + b, choice.scale);
            store(factors_ + b, choice.factor);
            store(extras_ + b, choice.extra);
        }
        Buffer<float> addends;
        if (search_.count) improve(amax, addends);
        const bool decodes = noise_ || encoder_.rule == Rule::cover;
        if (decodes) decode_choices(addends);
        auto save = [&](const Array& part, Byte* to, Bounded<const float> values) {
            const Index stride = part.stride[op_.rank - 1];
            if (to) store_floats(part.type, to + first_block_ * stride, stride, blocks_, values);
        };
        const bool share_bytes = op_.scale.type == Number::low_nibble;
        for (Index b = 0; share_bytes && b < blocks_; ++b) scales_[b] += 16 * extras_[b];
        save(op_.scale, row.scale, scales_);
        save(op_.zero_point, row.zero_point, extras_);
        if (!share_bytes) save(op_.offset, row.offset, extras_);
        if (op_.outer_offset.data || decodes)
            __builtin_memcpy(extras_, addends, std::size_t(round_up(blocks_, kLanes)) * sizeof(float));
    }

    void decode_choices(float* addends) {
        // The nearest code of a block float is found from the stored exponent.
        const bool keeps_exponent = !noise_ && op_.element.kind == Element::magnitude;
        for (Index b = 0; b < blocks_; b += kLanes) {
            const Choice choice =
                decoded_choice(encoder_, load<Floats>(scales_ + b), load<Floats>(extras_ + b), outer(b));
            store(factors_ + b, keeps_exponent ? choice.scale : choice.factor);
            store(addends + b, choice.extra);
        }
    }

    bool has_divisor() const { return op_.outer_divisor.data; }
    const Outer& outer(Index b) const { return outers_[has_outer_blocks() ? b / kLanes : 0]; }
    bool has_outer_blocks() const { return op_.outer_grid[op_.rank - 1].blocks > 1; }

    // Loads the outer parts at the first element of each block of the tile.
    void load_outer(Index row) {
        const int last = op_.rank - 1;
        const Index count = has_outer_blocks() ? round_up(blocks_, kLanes) : kLanes;
        const auto load_each = [&](const Array& part, Floats Outer::*member) {
            for (Index b = 0; b < count; b += kLanes) outers_[b / kLanes].*member = splat(1.0f);
            if (!part.data) return;
            const Byte* from = part.data;
            Index rest = row;
            for (int dim = last - 1; dim >= 0; rest /= op_.grid[dim--].size)
                from += block_of(op_.outer_grid[dim], rest % op_.grid[dim].size) * part.stride[dim];
            const Axis& axis = op_.outer_grid[last];
            float value[kLanes];
            if (axis.blocks == 1) {
                load_floats(part.type, from, 0, 1, value);
                outers_[0].*member = splat(value[0]);
                return;
            }
            for (Index b = 0, edge = 0; b < count; ++b) {
                const Index start = max<Index>((first_block_ + min(b, blocks_ - 1)) * axis_.block - axis_.phase, 0);
                if (start >= edge) {
                    const Index block = block_of(axis, start);
                    load_floats(part.type, from + block * part.stride[last], 0, 1, value);
                    edge = (block + 1) * axis.block - axis.phase;
                }
                (outers_[b / kLanes].*member)[b % kLanes] = value[0];
            }
        };
        load_each(op_.outer_scale, &Outer::scale);
        load_each(op_.outer_divisor, &Outer::divisor);
        load_each(op_.outer_offset, &Outer::offset);
    }

    __attribute__((noinline)) void improve(const float* amax, float* addends) {
        ScaleSearch<TileQuantizer>(*this, search_, encoder_).run(amax, scales_, extras_, factors_, addends);
        if (encoder_.rule == Rule::max_exponent)
            __builtin_memcpy(factors_, scales_, std::size_t(round_up(blocks_, kLanes)) * sizeof(float));
    }

    // Whether the first value with this magnitude in a block is negative.
    bool first_is_negative(const Band& band, Index block, float magnitude) const {
        bool is_negative = false;
        scan(band, block, [&](float x) {
            is_negative = __builtin_signbit(x);
            return x == magnitude || x == -magnitude;
        });
        return is_negative;
    }

    float least_magnitude(const Band& band, Index block) const {
        float least = __builtin_inff();
        scan(band, block, [&](float x) { return (least = min(least, __builtin_fabsf(x))) == 0; });
        return least;
    }

    // Shows the values of a block to `visit`, one by one, until it returns true. This is for rare blocks only.
    template <class Visit>
    void scan(const Band& band, Index block, Visit visit) const {
        const Index begin = block * axis_.block - axis_.phase;
        const Index end = min(begin + axis_.block, axis_.size);
        for (Index r = 0; r < band.rows; ++r) {
            const Row row(op_, band.row(r), &values_);
            for (Index first = max<Index>(begin, 0); first < end; first += kLanes) {
                float x[kLanes];
                const Index count = min<Index>(kLanes, end - first);
                load_floats(values_.type, row.dense + first * stride_, stride_, count, x);
                for (Index i = 0; i < count; ++i) {
                    if (visit(x[i])) return;
                }
            }
        }
    }

    void encode() {
        auto per_element = [&](const float* per_block, Bounded<float> out) {
            if (axis_.block == 1) return per_block;
            const Index phase = blocks_ > 1 && first_block_ == 0 ? axis_.phase : 0;
            spread(per_block, axis_.block, phase, min<Index>(end_ - begin_, kChunk), out);
            return static_cast<const float*>(out);
        };
        const float* const factors = per_element(factors_, scales_);
        const float* const extras =
            op_.zero_point.data || op_.offset.data ? per_element(extras_, spread_extras_) : nullptr;
        for_each_chunk([&](const Row& row, Index first, Index count) {
            const Byte* const next = row.dense + (first + end_ - begin_) * stride_;  // in the next tile
            BT_ASSERT(round_up(count, kEncoded) <= kChunk);
            const float* const x = fetch(row, first, count);
            if (noise_) {
                const Index step = noise_->stride[op_.rank - 1];
                fill_noise(noise_->seed, index_of(row.index) + first * step, step, round_up(count, kEncoded), bits_);
                encode_stochastic(encoder_, x, factors, extras, bits_, count, codes_, next, stride_);
            } else {
                encoder_.encode(x, factors, extras, count, codes_, next, stride_);
            }
            pack_codes(codes_, count, op_.element.bits, row.codes, op_.start + first);
        });
    }

    // The index in the whole tensor of a row's first element.
    Index index_of(Index row) const {
        Index index = noise_->first;
        for (int dim = op_.rank - 2; dim > 0; row /= op_.grid[dim--].size)
            index += row % op_.grid[dim].size * noise_->stride[dim];
        return index + row * noise_->stride[0];
    }

    const Array& values_;
    const Operand& op_;
    const Encoder& encoder_;
    const Search& search_;
    const Noise* const noise_;
    const Axis axis_;
    const Index stride_;
    const Band* band_;
    Index first_block_, blocks_, begin_, end_, first_row_, end_row_;  // the tile
    Ints high_[kSlots], low_[kSlots];
    Outer outers_[kSlots];  // one for each vector of blocks
    Buffer<float> staged_, scales_, factors_, extras_, spread_extras_;
    Buffer<Byte> codes_;
    Buffer<std::uint16_t> bits_;  // of noise
    const Byte* staged_from_ = nullptr;
    Index staged_count_ = 0;
};

inline void quantize(const Pool& pool, const Array& values, const Operand& out, Rule rule, int constant,
                     const Search& search, const Noise* noise) {
    if (values.stride[out.rank - 1] != (values.type == Number::float32 ? 4 : 2)) {
        count_path(Path::quantize_transposed);
        return quantize(pool, TransposedCopy(pool, values, out).array, out, rule, constant, search, noise);
    }
    const Encoder encoder{out.element,
                          rule,
                          constant,
                          out.scale.type,
                          search.count > 0 || rule == Rule::cover,
                          out.zero_point.data != nullptr,
                          out.offset.data != nullptr,
                          SortedTable(out.element)};
    const Axis& axis = out.grid[out.rank - 1];
    Index bands = 1;
    for (int dim = 0; dim < out.rank - 1; ++dim) bands *= out.grid[dim].blocks;
    const bool is_one_block = bands == 1 && axis.blocks == 1 && out.rows > 1;
    count_path(is_one_block ? Path::quantize_one_block : Path::quantize_tiles);
    if (search.count) count_path(Path::scale_search);
    if (is_one_block) return TileQuantizer(values, out, encoder, search, noise).quantize_whole(pool, Band(out, 0));
    // Two threads must not write one byte, so long rows are shared out only where blocks start on byte edges.
    const bool splits = (out.start - axis.phase) * out.element.bits % 8 == 0;
    Index per_tile = TileQuantizer::blocks_per_tile(axis);
    // With a scale for each column there may be a single band, and narrower tiles then give each thread a part of it.
    if (axis.block == 1 && bands < pool.threads)
        per_tile = min(per_tile, round_up(divide_up(axis.blocks, pool.threads), 128));
    const Index tiles_per_piece = per_tile * axis.block % 8 ? 32 : divide_up(32, out.rows / bands);
    const Index per_piece = splits ? tiles_per_piece * per_tile : axis.blocks;
    const Index pieces = divide_up(axis.blocks, per_piece);
    const Index per_task = max<Index>(kTaskElements / (out.rows / bands * divide_up(axis.size, pieces)), 1);
    for_each_task(pool, divide_up(bands * pieces, per_task), [&](Index task, int) {
        TileQuantizer quantize_tile(values, out, encoder, search, noise);
        for (Index i = task * per_task; i < min((task + 1) * per_task, bands * pieces); ++i) {
            const Band band(out, i / pieces);
            const Index begin = i % pieces * per_piece;
            const Index end = min(begin + per_piece, axis.blocks);
            for (Index block = begin; block < end; block += per_tile)
                quantize_tile(band, block, min(per_tile, end - block));
        }
    });
}

// Returns the largest magnitude among `count` contiguous values, or NaN if there is one.
inline float amax(const Pool& pool, const Array& values, Index count) {
    struct alignas(64) Slot {
        Ints bits;
    };
    const Scratch memory(pool.threads * Index(sizeof(Slot)));
    Slot* const slots = static_cast<Slot*>(memory.data);
    for (int worker = 0; worker < pool.threads; ++worker) slots[worker].bits = Ints{};
    // A core cannot draw its full memory bandwidth from one sequential stream, so the four quarters are read together.
    constexpr Index kRun = 32;
    constexpr Index kPerTask = kTaskElements / 4;
    const Index quarter = count / (4 * kRun) * kRun;
    with_type(values.type, [&](auto tag) {
        for_each_task(pool, divide_up(quarter, kPerTask), [&](Index task, int worker) {
            Ints best = slots[worker].bits;
            for (Index i = task * kPerTask; i < min((task + 1) * kPerTask, quarter); i += kRun) {
                for (int stream = 0; stream < 4; ++stream) {
                    const Byte* const from = values.data + (stream * quarter + i) * tag.size;
                    for (int byte = 0; byte < kRun * tag.size; byte += 64) prefetch_ahead(from, 1024 + byte);
                    for (int j = 0; j < kRun; j += kLanes)
                        best = max(best, Ints(abs(load_vector<decltype(tag)::type>(from + j * tag.size))));
                }
            }
            slots[worker].bits = best;
        });
        float tail[4 * kRun] = {};
        load_floats(values.type, values.data + 4 * quarter * tag.size, tag.size, count - 4 * quarter, tail);
        for (int i = 0; i < 4 * kRun; i += kLanes)
            slots[0].bits = max(slots[0].bits, Ints(abs(load<Floats>(tail + i))));
    });
    int best = 0;
    for (int i = 0; i < pool.threads * kLanes; ++i) best = max(best, slots[i / kLanes].bits[i % kLanes]);
    return load<float>(&best);
}

}  // namespace
}  // namespace bt::BT_ISA
