// Reading the keys or the values of attention, which are called states here, a tile of tokens at a time.
//
// The usual forms of a KV cache are converted in registers, a pair of vectors at a time: dense floats, int8 codes and
// 4-bit codes. Any other form is first decoded into a float32 buffer. The pairs of 4-bit codes come out with the even
// channels first, which saves a shuffle. The caller orders its queries and outputs to match. For four lanes:
//
//   bytes in memory    [c1 c0] [c3 c2] [c5 c4] [c7 c6]
//   pair               | c0 c2 c4 c6 | c1 c3 c5 c7 |
#pragma once

#include "decode.h"
#include "readers.h"

namespace bt::BT_ISA {
namespace {

constexpr int kTileTokens = 64;

enum class Form { float32, bfloat16, float16, bytes, nibbles };

template <Form Kind>
constexpr int kBitsOf = Kind == Form::float32   ? 32
                        : Kind == Form::bytes   ? 8
                        : Kind == Form::nibbles ? 4
                                                : 16;

// Some consecutive tokens of one head.
struct StateTile {
    Form form;
    const Byte* data;
    Index stride;         // bytes between tokens
    Index ahead;          // bytes from here to the memory to prefetch
    const float* scales;  // [token][block]
    Index blocks;
    int block_shift;
    Floats table;  // the values of the 4-bit codes if a vector holds them all, and else that of code 0 in each lane

    // Where channel c of token j is, and which scale it has.
    template <Form Kind>
    BT_INLINE const Byte* at(Index j, Index c) const {
        return data + j * stride + (c * kBitsOf<Kind> >> 3);
    }
    BT_INLINE Index block_at(Index j, Index c) const { return j * blocks + (c >> block_shift); }

    // Reads a pair of vectors.
    template <Form Kind>
    BT_INLINE void read(const Byte* from, Index block, Floats* pair) const {
        constexpr int kBytes = kLanes * kBitsOf<Kind> / 8;  // of one vector
        BT_UNROLL
        for (int byte = 0; byte < 2 * kBytes; byte += 64) prefetch_ahead<2>(from, ahead + byte);
        if constexpr (Kind == Form::nibbles) {
            const Floats scale = splat(scales[block]);
            const Ints codes = widen<Byte>(from);
            if constexpr (kLanes == 16) {
                pair[0] = Floats(permute(Ints(table * scale), codes));
                pair[1] = Floats(permute(Ints(table * scale), codes >> 4));
            } else {
                pair[0] = fma(to_floats(codes & 15), scale, table * scale);
                pair[1] = fma(to_floats(codes >> 4), scale, table * scale);
            }
        } else if constexpr (Kind == Form::bytes) {
            const float scale = scales[block];
            pair[0] = load_vector<Number::int8>(from) * scale;
            pair[1] = load_vector<Number::int8>(from + kBytes) * scale;
        } else {
            constexpr Number kType = Kind == Form::float32    ? Number::float32
                                     : Kind == Form::bfloat16 ? Number::bfloat16
                                                              : Number::float16;
            pair[0] = load_vector<kType>(from);
            pair[1] = load_vector<kType>(from + kBytes);
        }
    }
};

// Calls `body` with the form as a compile-time constant.
template <class Body>
BT_INLINE void with_form(Form form, Body body) {
    switch (form) {
        case Form::float32: return body(std::integral_constant<Form, Form::float32>{});
        case Form::bfloat16: return body(std::integral_constant<Form, Form::bfloat16>{});
        case Form::float16: return body(std::integral_constant<Form, Form::float16>{});
        case Form::bytes: return body(std::integral_constant<Form, Form::bytes>{});
        case Form::nibbles: return body(std::integral_constant<Form, Form::nibbles>{});
    }
}

class StateReader {
  public:
    StateReader(const States& states, Index size)
        : size(size), width(round_up(size, kPair)), states_(states), op_(states.quantized) {
        if (size == width) op_ ? choose_for_codes() : choose_for_floats();
    }

    const Index size;   // channels
    const Index width;  // the same, padded with zeros to whole pairs

    // The floats that `tile` and `floats` need in their buffer.
    Index buffer_size() const { return kTileTokens * width + kBufferSlack; }

    // Where channel c comes in a token that has been read.
    BT_INLINE Index place(Index c) const {
        return form_ == Form::nibbles ? (c & -kPair) + (c & (kPair - 1)) / 2 + (c & 1) * kLanes : c;
    }

    // Calls `body` while this reader is usable. A Decoder takes too long to build for the calls that need none.
    template <class Body>
    BT_INLINE void prepared(Body body) {
        if (!op_ || is_direct_) return body();
        flag_path(Path::attention_buffered);
        Operand joined = *op_;
        if (is_flat_) op_ = &join_tokens(joined);
        const Decoder decoder(*op_);
        decoder_ = &decoder;
        body();
        decoder_ = nullptr;
        op_ = states_.quantized;
    }

    // Up to kTileTokens tokens from `first`, of one KV head of one sequence.
    __attribute__((noinline)) StateTile tile(Index batch, Index group, Index first, Index count,
                                             Bounded<float> buffer) const {
        constexpr Index kAhead = 4096;
        BT_ASSERT(count <= kTileTokens);
        first += states_.first;
        const auto start = [=](const Array& array) {
            return array.data + batch * array.stride[0] + group * array.stride[1] + first * array.stride[2];
        };
        if (!is_direct_) {
            if (op_) decode(batch * op_->grid[1].size + group, first, count, buffer);
            for (Index j = 0; j < count && !op_; ++j) {
                const Array& dense = states_.dense;
                load_floats(dense.type, start(dense) + j * dense.stride[2], dense.stride[3], size, buffer + j * width);
            }
            for (Index j = 0; j < count && size < width; ++j) {
                for (Index c = size; c < width; ++c) buffer[j * width + c] = 0;
            }
            return {Form::float32, reinterpret_cast<const Byte*>(&buffer[0]), 4 * width, 0, nullptr, 0, 0, Floats{}};
        }
        if (!op_) return {form_, start(states_.dense), states_.dense.stride[2], kAhead, nullptr, 0, 0, Floats{}};
        const Index blocks = op_->grid[3].blocks;
        const Array& scale = op_->scale;
        const Byte* const scales = scale.data + block_of(op_->grid[0], batch) * scale.stride[0] +
                                   block_of(op_->grid[1], group) * scale.stride[1] + first * scale.stride[2];
        const Index bytes = kTileTokens * scale.stride[2];
        for (Index byte = 0; byte < bytes; byte += 64) prefetch_ahead(scales, 2 * bytes + byte);
        load_floats(scale.type, scales, scale.stride[3], count * blocks, buffer);
        for (Index i = 0; unit_ != 1 && i < count * blocks; ++i) buffer[i] *= unit_;
        const int shift = blocks == 1 ? 62 : __builtin_ctzll(op_->grid[3].block);
        return {form_, start(op_->codes), op_->codes.stride[2], kAhead, buffer, blocks, shift, table_};
    }

    // The same tokens as float32, `width` apart in `buffer`. `spare` is a second buffer.
    __attribute__((noinline)) void floats(Index batch, Index group, Index first, Index count, Bounded<float> buffer,
                                          Bounded<float> spare) const {
        const StateTile from = tile(batch, group, first, count, is_direct_ ? spare : buffer);
        if (!is_direct_) return;
        with_form(form_, [&, width = width](auto form) {
            for (Index j = 0; j < count; ++j) {
                BT_ROLLED
                for (Index c = 0; c < width; c += kPair) {
                    Floats pair[2];
                    from.read<form>(from.at<form>(j, c), from.block_at(j, c), pair);
                    store(buffer + (j * width + c), pair[0]);
                    store(buffer + (j * width + c + kLanes), pair[1]);
                }
            }
        });
    }

  private:
    void choose_for_floats() {
        const Number type = states_.dense.type;
        is_direct_ = states_.dense.stride[3] == (type == Number::float32 ? 4 : 2);
        if (is_direct_ && type != Number::float32) form_ = type == Number::bfloat16 ? Form::bfloat16 : Form::float16;
    }

    void choose_for_codes() {
        const Operand& op = *op_;
        const Element& e = op.element;
        const Axis& axis = op.grid[3];
        const auto continues = [&](const Array& part) {
            return !part.data || part.stride[2] == axis.blocks * part.stride[3];
        };
        const bool has_whole_blocks = axis.blocks == 1 || (axis.phase == 0 && size % axis.block == 0);
        if (op.start || op.grid[2].block != 1 || !has_whole_blocks || !continues(op.scale)) return;
        is_flat_ = op.codes.stride[2] == size * e.bits / 8 && continues(op.zero_point) && continues(op.offset) &&
                   op.outer_grid[2].blocks == 1 && op.outer_grid[3].blocks == 1;
        if (op.zero_point.data || op.offset.data || op.outer_scale.data || op.outer_divisor.data) return;
        if (axis.blocks > 1 && (axis.block < kPair || (axis.block & (axis.block - 1)))) return;
        if (is_int8(e)) {
            form_ = Form::bytes;
            unit_ = e.unit;
        } else if (e.bits == 4 && kLanes == 16 && e.kind != Element::magnitude) {
            form_ = Form::nibbles;
            table_ = load<Floats>(e.values);
        } else if (e.bits == 4 && e.kind == Element::integer && e.multiples.count_up) {
            form_ = Form::nibbles;
            unit_ = e.multiples.step;
            table_ = splat(float(e.multiples.of[0]));
        }
        is_direct_ = form_ != Form::float32;
    }

    // Makes all tokens of a head one row, since the Decoder is much faster on long rows.
    const Operand& join_tokens(Operand& op) const {
        const Index tokens = op.grid[2].size;
        const Index blocks = op.grid[3].blocks;
        op.rows /= tokens;
        op.columns *= tokens;
        op.grid[2] = op.outer_grid[2] = {1, 1, 0, 1};
        op.grid[3] = {op.columns, size / blocks, 0, tokens * blocks};
        op.outer_grid[3] = {op.columns, op.columns, 0, 1};
        return op;
    }

    void decode(Index head, Index first, Index count, Bounded<float> buffer) const {
        const Index rows = is_flat_ ? 1 : count;
        const Index length = is_flat_ ? count * size : size;
        for (Index j = 0; j < rows; ++j) {
            const Row row(*op_, is_flat_ ? head : head * op_->grid[2].size + first + j);
            for (Index c = 0; c < length; c += kChunk)
                (*decoder_)(row, (is_flat_ ? first * size : 0) + c, min<Index>(kChunk, length - c),
                            buffer + (j * width + c));
        }
    }

    const States& states_;
    const Operand* op_;
    const Decoder* decoder_ = nullptr;
    Form form_ = Form::float32;
    bool is_direct_ = false;  // whether `StateTile::read` takes the caller's memory as it is
    bool is_flat_ = false;    // whether the codes and the parts of each token follow those of the token before
    float unit_ = 1;
    Floats table_{};
};

}  // namespace
}  // namespace bt::BT_ISA
