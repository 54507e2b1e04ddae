// The arguments of the kernels. This header has plain data only: it is compiled once per instruction set, and an inline
// function here could be linked in its AVX form for every caller.
#pragma once

#include <cstddef>
#include <cstdint>

namespace bt {

using Index = std::int64_t;
using Byte = std::uint8_t;

constexpr int kMaxRank = 64;   // torch's own limit
constexpr int kMaxLanes = 16;  // 32-bit lanes in the widest vector of any instruction set

// The two nibbles are unsigned integers that share a byte: Q2_K keeps a block's scale and its offset that way.
enum class Number { float32, bfloat16, float16, e8m0, e4m3, exponent, int8, uint8, low_nibble, high_nibble };

enum class Rule {
    power_of_two,
    two_level,
    absmax,
    symmetric,
    asymmetric,
    offset,
    ggml_absmax,
    ggml_signed,
    max_exponent,
    ggml_offset,
    fit,
    fit_offset,
    cover,  // for any format
};

// The values of codes of up to 6 bits as integer multiples of one step, for the integer kernels.
struct Multiples {
    int limbs;         // signed bytes in a multiple: 1 or 2, or 0 if the values are no such multiples
    bool are_rounded;  // whether they are only close enough for a 16-bit result
    bool count_up;     // whether each code's multiple is one more than that of the code before
    int least, most;
    float step;
    std::int16_t of[64];
};

// Mirrors blocktensor._formats.Element.
struct Element {
    enum Kind { floating, magnitude, integer, table } kind;
    int bits, exponent_bits, bias, flip;
    float unit, min, max;
    bool has_nan_code;  // E4M3

    float values[256];  // of every code
    Multiples multiples;
};

// Element i is in block (i + phase) / block.
struct Axis {
    Index size, block, phase, blocks;
};

struct Array {
    Byte* data;  // null for a part that is absent
    Number type;
    Index stride[kMaxRank];  // in bytes
};

// Quantized data, seen as rows along its last dim. Codes are packed along that dim. Each stands for
// (element - zero_point) * ((scale * outer_scale) / outer_divisor) + offset * outer_offset.
// The outer parts are float16 if the scales are integers, and otherwise float32.
struct Operand {
    Element element;
    int rank;
    Index rows, columns;
    Index start;  // code positions before the first code of each row, for views that start inside a byte
    Axis grid[kMaxRank], outer_grid[kMaxRank];
    Array codes, scale, zero_point, offset, outer_scale, outer_divisor, outer_offset;
    const Byte* codes_end;  // everything from codes.data up to here may be read
};

// out[m, n] = alpha * sum over k of x[m, k] * weight[n, k], plus beta * bias[m, n].
struct Product {
    const Operand* weight;
    bool transposed;  // whether the weight's rows run along k instead of n
    Index m, n, k;
    Index first_row = 0;  // of x, out and bias
    Array x, out, bias;
    const Operand* quantized_x = nullptr;  // takes the place of x
    float alpha, beta;
};

// The keys or the values of attention, as [batch, groups, tokens, size].
struct States {
    const Operand* quantized = nullptr;  // takes the place of `dense`
    Array dense;
    Index first = 0;  // tokens that come before those attended to
};

// out[b, h, i] = the sum over j of softmax(scores)[j] * values[b, g, j], where g = h / (heads / groups). The score of
// key j is the dot product of query[b, h, i] and keys[b, g, j], changed by the fields from `scale` on, in their order.
// A query that sees no key gets zeros. No size is 0.
struct Attention {
    Index batch, heads, groups;
    Index length, total;  // the queries and the keys of a head
    Index key_size, value_size;
    Array query, out;
    States keys, values;
    Array log_sum;  // float32 [batch, heads, length], or absent: receives the logsumexp of each query's scores

    float scale;
    float softcap = 0;       // unless it is 0, a score becomes softcap * tanh(score / softcap)
    Array mask;              // [batch, heads, length, total], or absent: a zero byte hides a key, and floats are added
    bool is_causal = false;  // whether to hide the keys j > i + diagonal
    Index diagonal = 0;
    Index window = 0;              // unless it is 0, also hides the keys j <= i + diagonal - window
    const float* sinks = nullptr;  // for each head, one more score, whose value is zero
};

// One trial of a scale search.
struct Move {
    float scale;     // a factor for a float or an integer scale
    float shift;     // for the zero point or the offset
    bool from_best;  // whether this trial and the following ones start from the best scale so far
    float step;      // added to a one-byte scale
};

// The search reads importance in whole vectors, so the array must have this many readable values after the last column.
constexpr Index kImportanceSlack = kMaxLanes;

// A search for better scales than those of the published rule. With no moves, there is no search.
struct Search {
    const Move* moves = nullptr;
    Index count = 0;
    const float* importance = nullptr;  // per column, from 0 to 1, followed by kImportanceSlack more
};

// The noise of stochastic rounding. Element i of the values has the index first + dot(i, stride) in the whole tensor.
struct Noise {
    std::uint64_t seed;
    Index first;
    Index stride[kMaxRank];
};

using ParallelFor = std::int32_t (*)(Index begin, Index end, Index grain, void (*)(Index, Index, void*), void*);

struct Pool {
    ParallelFor parallel_for;  // torch's; null runs everything on the calling thread
    int threads;
    bool has_bfloat16;  // whether the processor has bfloat16 dot products that are faster than float32
};

// Calls `task(context, i, worker)` for each i below `count`. `worker` is below `pool.threads`. Tasks must not throw.
void run_tasks(const Pool& pool, Index count, void (*task)(const void*, Index, int), const void* context);

// Memory aligned to a cache line, not initialized.
class Scratch {
  public:
    explicit Scratch(Index bytes);
    ~Scratch();
    Scratch(const Scratch&) = delete;
    Scratch& operator=(const Scratch&) = delete;

    void* const data;
};

struct RowOp;     // in rowwise.h
struct AdamStep;  // in adamw.h

struct Kernels {
    float (*amax)(const Pool&, const Array& values, Index count);
    // `constant` is the carry of Rule::power_of_two, or else the largest integer scale, if scales are integers.
    // Values are adjacent along a row, or along a column of at least kMaxLanes. Without noise, they round to nearest.
    void (*quantize)(const Pool&, const Array& values, const Operand& out, Rule rule, int constant, const Search&,
                     const Noise*);
    // Row i of `out` is row index[i] of the operand, or row i without an index.
    void (*dequantize)(const Pool&, const Operand&, const Index* index, Index rows, const Array& out);
    void (*matmul)(const Pool&, const Product&);
    void (*attention)(const Pool&, const Attention&);
    // Converts `count` adjacent numbers from one float type to another.
    void (*convert)(Number from_type, const void* from, Number to_type, void* to, Index count);
    void (*rowwise)(const Pool&, const RowOp&);
    void (*adamw)(const Pool&, const AdamStep&);
};

namespace portable {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx2_vnni {
extern void (*const matmul_kernel)(const Pool&, const Product&);
}
namespace avx512_bw {
extern const Kernels kernels;
}
namespace avx512_vnni {
extern void (*const matmul_kernel)(const Pool&, const Product&);
}
namespace avx512 {
extern const Kernels kernels;
}
namespace neon {
extern const Kernels kernels;
}

}  // namespace bt
