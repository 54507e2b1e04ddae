// Chooses the kernel for a matmul. The first that suits the call is taken, and the thresholds are in isa/traits.h:
//
//   skinny GEMM     gemm_skinny.h            bfloat16 activations and results, and up to a few dozen rows
//   integer GEMM    gemm_integer.h           weights with a reader, 16-bit or int8 activations, and several rows
//   integer GEMV    gemv.h, dot_integer.h    the same with fewer rows
//   float GEMV      gemv.h, dot_float.h      a few rows, or a few outputs
//   float GEMM      gemm.h                   everything else, including every transposed weight
//
// A kernel may still decline when it sees the activations' values, and the work then goes to a later one.
#pragma once

#include "dot_float.h"
#include "dot_integer.h"
#include "gemm.h"
#include "gemm_integer.h"
#include "gemm_skinny.h"
#include "gemv.h"

namespace bt::BT_ISA {
namespace {

// Splits a matmul into batches of at most `most` activation rows, as evenly as possible, and calls `body` with each.
template <class Body>
BT_INLINE void in_batches(const Product& p, Index most, Body body) {
    if (p.m <= most) return body(p);
    Product part = p;
    const Index rows = divide_up(p.m, divide_up(p.m, most));
    for (Index m = 0; m < p.m; m += rows) {
        part.first_row = p.first_row + m;
        part.m = min(rows, p.m - m);
        body(part);
    }
}

// Whether to multiply in bfloat16. The weights are then rounded to it, as those of the dense matmul are.
BT_INLINE bool takes_bfloat16(const Pool& pool, const Product& p) {
    return kIsa.has_bfloat16_dot && pool.has_bfloat16 && !p.quantized_x && p.x.type == Number::bfloat16 &&
           p.out.type == Number::bfloat16;
}

// Calls `body` with the size of a cell as a compile-time constant.
template <class Body>
BT_INLINE auto with_cell(const Cells& cells, Body body) {
    return cells.size == 32 ? body(Constant<32>{}) : body(Constant<16>{});
}

inline void float_gemv(const Pool& pool, const Product& p, const Cells& cells) {
    if (!cells.fit_weight) return decoding_gemv(pool, p);
    const auto run = [&](const auto& dot) {
        dot.could_underflow() ? decoding_gemv(pool, p) : gemv(pool, p, cells, dot);
    };
    with_cell(cells, [&](auto cell) {
        const Operand& op = *p.weight;
        if (op.offset.data) run(FloatDot<Codes::offset, cell>(p, cells));
        else if (op.zero_point.data) run(FloatDot<Codes::zero_point, cell>(p, cells));
        else if (op.element.kind == Element::table) run(FloatDot<Codes::table, cell>(p, cells));
        else if (op.element.kind == Element::integer) run(FloatDot<Codes::integers, cell>(p, cells));
        else if (op.element.has_nan_code) run(Float8Dot<4, cell>(p, cells));
        else if (op.element.exponent_bits == 5) run(Float8Dot<5, cell>(p, cells));
        else run(FloatDot<Codes::floats, cell>(p, cells));
    });
}

template <const Traits& Isa>
void float_matmul(const Pool& pool, const Product& p) {
    if (!p.transposed && p.k && (p.m <= kTuning.max_float_gemv_batch || p.n < kTuning.min_gemm_outputs))
        return in_batches(p, kMaxFloatBatch, [&](const Product& part) { float_gemv(pool, part, Cells(part)); });
    if constexpr (Isa.has_bfloat16_dot) {
        if (takes_bfloat16(pool, p)) return gemm_with_float32_fallback<Bfloat16Lanes>(pool, p);
    }
    Gemm<Float32Lanes>(pool, p).run();
}

// The integer kernels return whether they have done the matmul. If not, they have written nothing.

template <int Cell, int Limbs, class Reader>
bool integer_gemv(const Pool& pool, const Product& p, const Cells& cells, const Reader& reader) {
    const IntegerDot<Reader, Cell, kWidens<Reader, Limbs> ? 2 : Limbs> dot(pool, p, cells, reader);
    if (dot.is_accurate()) gemv(pool, p, cells, dot);
    return dot.is_accurate();
}

template <int Limbs>
bool integer_gemv(const Pool& pool, const Product& p, const Cells& cells) {
    return with_reader(p.weight->element, [&](const auto& reader) {
        return with_cell(cells, [&](auto cell) { return integer_gemv<cell, Limbs>(pool, p, cells, reader); });
    });
}

template <int Limbs, int WeightLimbs, int Together = 0>
__attribute__((noinline)) bool integer_gemm(const Pool& pool, const Product& p, const Cells& cells,
                                            const TileDecoder& decoder) {
    return with_cell(cells, [&](auto cell) {
        constexpr int kTogether = Together < cell / 4 ? Together : cell / 4;
        return IntegerGemm<cell, Limbs, WeightLimbs, kTogether>(pool, p, cells, decoder).run();
    });
}

// The integer GEMM declines what would take as long as multiplying floats: two limbs on both sides, or without a byte
// dot product, two limbs in the weights.
template <const Traits& Isa>
bool integer_gemm(const Pool& pool, const Product& p, const Cells& cells) {
    return with_reader(p.weight->element, [&](const auto& reader) {
        constexpr int kLimbs = std::decay_t<decltype(reader)>::kLimbs;
        constexpr int kMax = std::decay_t<decltype(reader)>::kMax;
        if constexpr (Isa.has_byte_dot) {
            const ReaderTiles decoder(*p.weight, cells, reader);
            if (p.quantized_x) return integer_gemm<1, kLimbs>(pool, p, cells, decoder);
            return kLimbs == 1 && !takes_bfloat16(pool, p) && integer_gemm<2, 1>(pool, p, cells, decoder);
        } else if constexpr (kLimbs == 1) {
            const ReaderTiles decoder(*p.weight, cells, reader);
            if constexpr (kMax < 64) {
                if (p.quantized_x)
                    return integer_gemm < 1, 1, kMax < 16 ? 8 : 128 / (kMax + 1) > (pool, p, cells, decoder);
            }
            return integer_gemm<2, 2>(pool, p, cells, decoder);
        } else {
            return false;
        }
    });
}

// Whether the integer GEMV is faster than the float kernels, for operands that it can take.
inline bool suits_integer_gemv(const Product& p, const Cells& cells) {
    const Element& e = p.weight->element;
    if (cells.padded_k <= kTuning.max_short_row) return false;
    const bool is_few = p.m <= kTuning.max_few_rows;
    // Two limbs are cheaper to decode than a float, but dearer to multiply.
    if (e.multiples.limbs == 2 && !is_few) return false;
    // Without a byte permute, a table of 64 entries takes longer than converting small floats such as FP6 does. Only
    // cheaper multiplications can make up for that.
    const bool is_small_float = e.kind == Element::floating || e.kind == Element::magnitude;
    return kIsa.has_byte_permute || !is_small_float || 8 % e.bits == 0 || (p.quantized_x && !is_few);
}

template <const Traits& Isa>
bool integer_matmul(const Pool& pool, const Product& p, const Cells& cells) {
    const Element& e = p.weight->element;
    if (!has_integer_operands(p, cells)) return false;
    if constexpr (Isa.has_integer_dot && kTuning.has_integer_gemm) {
        if (p.m >= kTuning.min_integer_gemm_batch && p.n >= kTuning.min_gemm_outputs)
            return integer_gemm<Isa>(pool, p, cells);
    }
    if (!suits_integer_gemv(p, cells)) return false;
    const Index row_bytes = p.quantized_x && e.bits < 8 ? p.k : 2 * p.k;
    const Index batch = min(max<Index>(kTuning.gemv_activation_bytes / row_bytes, 8), kMaxGemvBatch);
    in_batches(p, batch, [&](const Product& part) {
        const Cells own(part);
        if (!(p.quantized_x ? integer_gemv<1>(pool, part, own) : integer_gemv<2>(pool, part, own)))
            float_matmul<Isa>(pool, part);
    });
    return true;
}

template <const Traits& Isa>
void multiply_batch(const Pool& pool, const Product& p) {
    if (p.transposed || !p.k) return float_matmul<Isa>(pool, p);
    [[maybe_unused]] const Cells cells(p);
    if constexpr (Isa.has_bfloat16_dot) {
        const bool is_cheap = p.weight->element.bits == 4 || is_int8(p.weight->element);
        const Tuning::Batches batches = is_cheap ? kTuning.skinny_cheap_codes : kTuning.skinny_other_codes;
        const bool suits = takes_bfloat16(pool, p) && cells.fit_weight && batches.least <= p.m && p.m <= batches.most;
        if (suits && with_cell(cells, [&](auto cell) { return skinny_gemm<cell>(pool, p, cells); })) return;
    }
    if constexpr (Isa.has_integer_dot) {
        if (cells.fit_weight && integer_matmul<Isa>(pool, p, cells)) return;
    }
    float_matmul<Isa>(pool, p);
}

// `Isa` is always kIsa. It is a template parameter so that `if constexpr` keeps the kernels that the set cannot run
// from being instantiated.
template <const Traits& Isa>
void matmul(const Pool& pool, const Product& p) {
    in_batches(p, kMaxBatch, [&](const Product& part) { multiply_batch<Isa>(pool, part); });
}

}  // namespace
}  // namespace bt::BT_ISA
