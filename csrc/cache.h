// One layer of a KV cache: appending tokens to it, and attending to them. This is compiled for the baseline instruction
// set, and calls the kernels for the heavy work. `_models/cache/store.py` owns the memory, and defines the results.
#pragma once

#include <memory>
#include <vector>

#include "kernels.h"

namespace bt {

// The room for keys or for values, as [batch, groups, capacity, size]. It is contiguous, and no block spans two tokens.
struct CacheSide {
    bool is_quantized = false;
    Operand operand;
    Array dense;
    Rule rule;
    int constant;
    std::vector<Move> moves;
};

// Keys of few bits are centred and rotated before they are quantized, except the first ones, which stay dense.
struct KeyRotation {
    Index leading = 0;    // the number of dense keys, or 0 if the keys are stored as they are
    Array first_keys;     // float16 [batch, groups, leading, size], contiguous
    float* centres;       // [batch, groups, size]: the mean of the first keys but one, times `steady`
    const float* steady;  // [size]: 1 for the channels to centre, and otherwise 0
    float gain;           // on the rotated keys, since quantizing shrinks them
    bool has_values;      // whether all values are rotated too
};

struct CacheLayer {
    Index batch = 0, groups = 0, capacity = 0, key_size = 0, value_size = 0;
    Index origin = 0;  // the position of the token in the first slot
    CacheSide keys, values;
    KeyRotation rotation;
    std::shared_ptr<void> owner;  // of the memory
};

// All three functions throw std::invalid_argument, before they write anything, if the positions are not in the layer.

// Stores `count` tokens from `position`. The arrays are [batch, groups, count, size], and adjacent along the last dim.
void append(const Kernels&, const Pool&, const CacheLayer&, Index position, Index count, const Array& keys,
            const Array& values);

// Attends to `a.total` tokens from `position`. This fills in the keys and values of `a`. The query and the output must
// be adjacent along their last dim, and there must be no `log_sum`.
void attend_cached(const Kernels&, const Pool&, const CacheLayer&, Index position, Attention& a);

// The next tokens of a single sequence, as [count][heads * size]. Strides are in floats, from one token to the next.
struct NewTokens {
    Index position, count;
    Index heads;  // of the query
    const float *query, *key, *value;
    float* out;
    Index query_stride, key_stride, value_stride, out_stride;
    float scale, softcap = 0;  // as in Attention, like the next two
    Index window = 0;
    const float* sinks = nullptr;
};

// Appends the tokens, and computes their causal attention.
void attend(const Kernels&, const Pool&, const CacheLayer&, const NewTokens&);

}  // namespace bt
