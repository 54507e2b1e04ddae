#include "cache.h"

#include <algorithm>
#include <cmath>

#include "element.h"

namespace bt {
namespace {

constexpr Index kLeastParallel = 1 << 14;  // numbers to convert, below which waking threads takes longer

Byte* row_of(const Array& array, Index batch, Index head, Index token) {
    return array.data + batch * array.stride[0] + head * array.stride[1] + token * array.stride[2];
}

// Contiguous float32 [batch, heads, tokens, size].
class Floats {
  public:
    Floats(Index batch, Index heads, Index tokens, Index size) : memory_(4 * batch * heads * tokens * size) {
        array.data = static_cast<Byte*>(memory_.data);
        array.type = Number::float32;
        const Index strides[] = {4 * heads * tokens * size, 4 * tokens * size, 4 * size, 4};
        std::copy_n(strides, 4, array.stride);
    }

    float* row(Index batch, Index head, Index token) const {
        return reinterpret_cast<float*>(row_of(array, batch, head, token));
    }

    Array array;

  private:
    const Scratch memory_;
};

// Calls `body(batch, head, token)` for each row of `size` numbers.
template <class Body>
void for_each_row(const Pool& pool, Index batch, Index heads, Index tokens, Index size, const Body& body) {
    const auto each_head = [&](Index task) {
        for (Index token = 0; token < tokens; ++token) body(task / heads, task % heads, token);
    };
    run_tasks(
        batch * heads * tokens * size < kLeastParallel ? Pool{} : pool, batch * heads,
        [](const void* context, Index task, int) { (*static_cast<decltype(&each_head)>(context))(task); }, &each_head);
}

// The orthonormal Hadamard transform of each run of channels, whose length is the largest power of two that divides
// `size`.
void rotate(float* row, Index size, float gain = 1) {
    const Index run = size & -size;
    const float norm = gain / std::sqrt(float(run));
    const auto butterfly = [row](Index i, Index j) {
        const float sum = row[i] + row[j];
        row[j] = row[i] - row[j];
        row[i] = sum;
    };
    // The first two rounds are together, because their loops below would be too short for vectors.
    const Index done = run >= 4 ? 4 : 1;
    for (Index i = 0; done == 4 && i < size; i += 4)
        butterfly(i, i + 1), butterfly(i + 2, i + 3), butterfly(i, i + 2), butterfly(i + 1, i + 3);
    for (Index half = done; half < run; half *= 2) {
        for (Index first = 0; first < size; first += 2 * half) {
            for (Index i = first; i < first + half; ++i) butterfly(i, i + half);
        }
    }
    for (Index i = 0; i < size; ++i) row[i] *= norm;
}

float* centre_of(const CacheLayer& layer, Index batch, Index group) {
    return layer.rotation.centres + (batch * layer.groups + group) * layer.key_size;
}

void check_span(const CacheLayer& layer, Index position, Index count) {
    require(count > 0 && position >= layer.origin && count <= layer.capacity - (position - layer.origin), "the tokens",
            "do not fit the room in the cache");
}

// Quantizes `tokens` into the slots from `slot`.
void quantize(const Kernels& kernels, const Pool& pool, const CacheSide& side, Index slot, Index count,
              const Floats& tokens) {
    Operand out = side.operand;
    for (Array* part : {&out.codes, &out.scale, &out.zero_point, &out.offset}) {
        if (part->data) part->data += slot * part->stride[2];
    }
    // The kernel is several times faster on long rows, so the tokens of a head become one row if their blocks allow.
    const Index size = out.columns, block = std::min(out.grid[3].block, size);
    const Index joined = size % block == 0 && size * out.element.bits % 8 == 0 ? count : 1;
    const Index rows = count / joined;
    out.rows = out.grid[0].size * out.grid[1].size * rows;
    out.columns = size * joined;
    out.grid[2] = {rows, 1, 0, rows};
    out.grid[3] = {out.columns, block, 0, out.grid[3].blocks * joined};
    out.outer_grid[2] = {rows, rows, 0, 1};
    out.outer_grid[3] = {out.columns, out.columns, 0, 1};
    const std::vector<float> importance(side.moves.empty() ? 0 : std::size_t(out.columns + kImportanceSlack), 1.0f);
    kernels.quantize(pool, tokens.array, out, side.rule, side.constant,
                     {side.moves.data(), Index(side.moves.size()), importance.data()}, nullptr);
}

void store(const Kernels& kernels, const Pool& pool, const CacheLayer& layer, const CacheSide& side, Index position,
           Index count, const Array& from) {
    const bool is_keys = &side == &layer.keys;
    const Index size = is_keys ? layer.key_size : layer.value_size;
    const Index slot = position - layer.origin;
    if (!side.is_quantized) {
        return for_each_row(pool, layer.batch, layer.groups, count, size, [&](Index b, Index g, Index t) {
            kernels.convert(from.type, row_of(from, b, g, t), side.dense.type, row_of(side.dense, b, g, slot + t),
                            size);
        });
    }
    const Floats staged(layer.batch, layer.groups, count, size);
    for_each_row(pool, layer.batch, layer.groups, count, size, [&](Index b, Index g, Index t) {
        float* const row = staged.row(b, g, t);
        kernels.convert(from.type, row_of(from, b, g, t), Number::float32, row, size);
        if (!layer.rotation.leading) return;
        if (!is_keys) return layer.rotation.has_values ? rotate(row, size) : void();
        const float* const centre = centre_of(layer, b, g);
        for (Index c = 0; c < size; ++c) row[c] -= centre[c];
        rotate(row, size, layer.rotation.gain);
    });
    quantize(kernels, pool, side, slot, count, staged);
}

// Stores some of the dense first keys, and with the last of them, the centres.
void store_first_keys(const Kernels& kernels, const CacheLayer& layer, Index position, Index count, const Array& keys) {
    const KeyRotation& rotation = layer.rotation;
    const Index size = layer.key_size;
    for_each_row(Pool{}, layer.batch, layer.groups, count, size, [&](Index b, Index g, Index t) {
        kernels.convert(keys.type, row_of(keys, b, g, t), Number::float16,
                        row_of(rotation.first_keys, b, g, position + t), size);
    });
    if (position + count < rotation.leading) return;
    std::vector<float> key(size);
    for_each_row(Pool{}, layer.batch, layer.groups, 1, size, [&](Index b, Index g, Index) {
        float* const centre = centre_of(layer, b, g);
        std::fill_n(centre, size, 0.0f);
        for (Index t = 1; t < rotation.leading; ++t) {
            kernels.convert(Number::float16, row_of(rotation.first_keys, b, g, t), Number::float32, key.data(), size);
            for (Index c = 0; c < size; ++c) centre[c] += key[c];
        }
        for (Index c = 0; c < size; ++c)
            centre[c] = std::isfinite(centre[c]) ? centre[c] * (rotation.steady[c] / float(rotation.leading - 1)) : 0;
    });
}

void point_at(States& states, const CacheSide& side, Index slot) {
    states.quantized = side.is_quantized ? &side.operand : nullptr;
    if (!side.is_quantized) states.dense = side.dense;
    states.first = slot;
}

// Attention over the dense first keys and over the rotated ones, merged by the sums of their shares.
void attend_rotated(const Kernels& kernels, const Pool& pool, const CacheLayer& layer, Index position,
                    const Attention& a) {
    const Index dense = std::clamp<Index>(layer.rotation.leading - position, 0, a.total);
    Attention early = a, late = a;
    early.total = dense;
    early.keys = {nullptr, layer.rotation.first_keys, position};

    const Index sharing = a.heads / a.groups;
    const auto rows = [&a](Index size) { return Floats(a.batch, a.heads, a.length, size); };
    const Floats query = rows(a.key_size), shifts = rows(1);
    for_each_row(pool, a.batch, a.heads, a.length, a.key_size, [&](Index b, Index h, Index i) {
        float* const row = query.row(b, h, i);
        kernels.convert(a.query.type, row_of(a.query, b, h, i), Number::float32, row, a.key_size);
        const float* const centre = centre_of(layer, b, h / sharing);
        double shift = 0;  // which centring has taken from each score
        for (Index c = 0; c < a.key_size; ++c) shift += double(row[c]) * centre[c];
        *shifts.row(b, h, i) = float(shift * a.scale);
        rotate(row, a.key_size);
    });

    const Floats early_out = rows(a.value_size), late_out = rows(a.value_size), early_sum = rows(1), late_sum = rows(1);
    early.out = early_out.array, early.log_sum = early_sum.array, early.sinks = nullptr;
    if (dense) kernels.attention(pool, early);
    late.query = query.array, late.out = late_out.array, late.log_sum = late_sum.array, late.sinks = nullptr;
    late.keys.first += dense, late.values.first += dense, late.total -= dense, late.diagonal -= dense;
    if (late.mask.data) late.mask.data += dense * late.mask.stride[3];
    if (late.total) kernels.attention(pool, late);

    for_each_row(pool, a.batch, a.heads, a.length, a.value_size, [&](Index b, Index h, Index i) {
        const float first = dense ? *early_sum.row(b, h, i) : -INFINITY, sink = a.sinks ? a.sinks[h] : -INFINITY;
        const float second = late.total ? *late_sum.row(b, h, i) + *shifts.row(b, h, i) : -INFINITY;
        const float largest = std::max({-__FLT_MAX__, first, second, sink});
        const float shares[] = {std::exp(first - largest), std::exp(second - largest)};
        const float total = std::max(shares[0] + shares[1] + std::exp(sink - largest), 1.0f);
        float* const row = late_out.row(b, h, i);
        const float* const other = early_out.row(b, h, i);
        for (Index c = 0; c < a.value_size; ++c) row[c] = late.total ? row[c] * (shares[1] / total) : 0;
        for (Index c = 0; dense && c < a.value_size; ++c) row[c] += other[c] * (shares[0] / total);
        if (layer.rotation.has_values) rotate(row, a.value_size);
        kernels.convert(Number::float32, row, a.out.type, row_of(a.out, b, h, i), a.value_size);
    });
}

// The heads of a single sequence, which are adjacent within each token.
void describe(Array& array, const float* data, Index size, Index token_stride) {
    array.data = reinterpret_cast<Byte*>(const_cast<float*>(data));
    array.type = Number::float32;
    const Index strides[] = {0, 4 * size, 4 * token_stride, 4};
    std::copy_n(strides, 4, array.stride);
}

}  // namespace

void append(const Kernels& kernels, const Pool& pool, const CacheLayer& layer, Index position, Index count,
            const Array& keys, const Array& values) {
    check_span(layer, position, count);
    store(kernels, pool, layer, layer.values, position, count, values);
    const Index dense = std::clamp<Index>(layer.rotation.leading - position, 0, count);
    if (dense) store_first_keys(kernels, layer, position, dense, keys);
    if (dense == count) return;
    Array rest = keys;
    rest.data += dense * keys.stride[2];
    store(kernels, pool, layer, layer.keys, position + dense, count - dense, rest);
}

void attend_cached(const Kernels& kernels, const Pool& pool, const CacheLayer& layer, Index position, Attention& a) {
    check_span(layer, position, a.total);
    point_at(a.keys, layer.keys, position - layer.origin);
    point_at(a.values, layer.values, position - layer.origin);
    if (!layer.rotation.leading) return kernels.attention(pool, a);
    const float* const steady = layer.rotation.steady;
    require(!a.softcap || std::count(steady, steady + a.key_size, 0.0f) == a.key_size, "softcap",
            "needs keys that are not centred");
    attend_rotated(kernels, pool, layer, position, a);
}

void attend(const Kernels& kernels, const Pool& pool, const CacheLayer& layer, const NewTokens& t) {
    require(layer.batch == 1 && t.heads > 0 && t.heads % layer.groups == 0, "the cache", "does not fit the query");
    const Index first = t.window ? std::max<Index>(t.position - t.window + 1, 0) : 0;
    Attention a;
    a.batch = 1, a.heads = t.heads, a.groups = layer.groups;
    a.length = t.count, a.total = t.position + t.count - first;
    a.key_size = layer.key_size, a.value_size = layer.value_size;
    check_span(layer, first, a.total);
    Array keys, values;
    describe(keys, t.key, a.key_size, t.key_stride);
    describe(values, t.value, a.value_size, t.value_stride);
    append(kernels, pool, layer, t.position, t.count, keys, values);
    describe(a.query, t.query, a.key_size, t.query_stride);
    describe(a.out, t.out, a.value_size, t.out_stride);
    a.log_sum.data = a.mask.data = nullptr;
    a.scale = t.scale, a.softcap = t.softcap, a.sinks = t.sinks;
    a.is_causal = true, a.diagonal = t.position - first, a.window = t.window;
    attend_cached(kernels, pool, layer, first, a);
}

}  // namespace bt
