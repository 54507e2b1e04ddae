// What each instruction set can do, and the thresholds that suit it. The loops branch on these records with
// `if constexpr`, as `kIsa` and `kTuning`, and never ask which set they are compiled for.
#pragma once

#include "../kernels.h"

namespace bt {

// Each capability promises some functions, which active.h lists.
struct Traits {
    int lanes;      // 32-bit lanes in a vector
    int registers;  // vector registers

    bool has_masked_loads = false;  // loads of the first bytes of a vector only
    bool has_integer_dot = false;   // dot products of small integers, and table lookups of bytes
    bool has_byte_dot = false;      // a four-way dot product of bytes: VNNI on x86, SDOT on Arm
    int byte_dot_bias = 0;          // added to signed weights for that instruction: 128 if it takes them unsigned
    bool has_byte_permute = false;  // moves of bytes and of bit fields across a whole vector: VBMI
    bool has_bfloat16_dot = false;  // dot products of bfloat16 pairs, used only if Pool::has_bfloat16 is also set
};

// When each matmul kernel is chosen, and the shapes of the micro-kernels. A batch is a number of activation rows. The
// thresholds were measured on Zen 3 and, for AVX-512, on Zen 5. They have not been measured on Intel or Arm.
struct Tuning {
    bool has_integer_gemm = true;           // if not, the integer GEMV takes batches of any size
    Index max_float_gemv_batch = 8;         // larger batches go to the float GEMM
    Index min_integer_gemm_batch = 3;       // smaller batches go to the integer GEMV
    Index max_few_rows = 2;                 // for more, multiplying takes longer than decoding the weights
    Index min_gemm_outputs = 8;             // fewer outputs would leave most of a GEMM's tile empty
    Index max_short_row = 64;               // the integer GEMV would spend most of a step on padding for such rows
    Index gemv_activation_bytes = 1 << 18;  // packed activations of one integer GEMV, to stay in the L2 cache

    // The bfloat16 skinny GEMM decodes the weights again for every eight activation rows. It therefore suits more batch
    // sizes if the codes are cheap to decode (4-bit codes and int8) than if they are not.
    struct Batches {
        Index least, most;
    };
    Batches skinny_cheap_codes{2, 40};
    Batches skinny_other_codes{3, 16};

    int gemm_vectors = 2;          // vectors of outputs per row in the float GEMM's micro-kernel
    int integer_gemm_vectors = 1;  // the same for the integer GEMM
};

namespace portable {
constexpr Traits kIsa{4, 16};
constexpr Tuning kTuning;
}  // namespace portable

namespace avx2 {
constexpr Traits kIsa = [] {
    Traits isa{8, 16};
    isa.has_integer_dot = true;
    return isa;
}();
constexpr Tuning kTuning = [] {
    Tuning tuning;
    tuning.max_float_gemv_batch = 16;
    tuning.max_short_row = 128;
    tuning.min_integer_gemm_batch = 8;
    tuning.integer_gemm_vectors = 2;
    return tuning;
}();
}  // namespace avx2

namespace avx2_vnni {
constexpr Traits kIsa = [] {
    Traits isa = avx2::kIsa;
    isa.has_byte_dot = true;
    isa.byte_dot_bias = 128;
    return isa;
}();
constexpr Tuning kTuning = [] {
    Tuning tuning = avx2::kTuning;
    tuning.min_integer_gemm_batch = 3;
    tuning.integer_gemm_vectors = 1;
    return tuning;
}();
}  // namespace avx2_vnni

namespace avx512_bw {
constexpr Traits kIsa = [] {
    Traits isa{16, 32};
    isa.has_masked_loads = true;
    isa.has_integer_dot = true;
    return isa;
}();
constexpr Tuning kTuning = [] {
    Tuning tuning;
    tuning.has_integer_gemm = false;
    tuning.max_short_row = 256;
    tuning.gemm_vectors = 4;
    tuning.integer_gemm_vectors = 3;
    return tuning;
}();
}  // namespace avx512_bw

namespace avx512_vnni {
constexpr Traits kIsa = [] {
    Traits isa = avx512_bw::kIsa;
    isa.has_byte_dot = true;
    isa.byte_dot_bias = 128;
    return isa;
}();
constexpr Tuning kTuning = [] {
    Tuning tuning = avx512_bw::kTuning;
    tuning.has_integer_gemm = true;
    return tuning;
}();
}  // namespace avx512_vnni

namespace avx512 {
constexpr Traits kIsa = [] {
    Traits isa = avx512_vnni::kIsa;
    isa.has_byte_permute = true;
    isa.has_bfloat16_dot = true;
    return isa;
}();
constexpr Tuning kTuning = avx512_vnni::kTuning;
}  // namespace avx512

namespace neon {
constexpr Traits kIsa = [] {
    Traits isa{4, 32};
    isa.has_integer_dot = true;
    isa.has_byte_dot = true;
    return isa;
}();
constexpr Tuning kTuning = [] {
    Tuning tuning;
    tuning.gemm_vectors = 4;
    tuning.integer_gemm_vectors = 2;
    return tuning;
}();
}  // namespace neon

}  // namespace bt
