// Counters of the code paths that calls have taken. All paths give right results, so only these counters let a test
// notice that a call has fallen to a slow one. Python reads them with `_native._take_path_counts()`.
#pragma once

#include "kernels.h"

namespace bt {

// A kernel is counted each time that it runs on a batch. A flag is set to 1, however often its path is taken.
enum class Path {
    gemv_float,       // Gemv with FloatDot
    gemv_float8,      // Gemv with Float8Dot
    gemv_integer,     // Gemv with IntegerDot
    gemv_decoding,    // the decoding fallback, for a whole batch
    gemm_float32,     // Gemm<Float32Lanes>
    gemm_bfloat16,    // Gemm<Bfloat16Lanes>
    gemm_integer,     // IntegerGemm
    skinny_bfloat16,  // SkinnyGemm
    recomputed_rows,  // the decoding fallback, counted once per weight row that a fast kernel left to it
    dequantize,
    dequantize_buffered,  // flag: some values went through a float32 buffer, not straight to the output
    decode_general,       // flag: some scales were expanded to one per element, by Decoder's general path
    quantize_tiles,
    quantize_one_block,   // a tensor that is a single block
    quantize_transposed,  // the values were adjacent along their columns
    scale_search,
    attention_rows,      // attention with lanes along the channels
    attention_panels,    // attention with lanes along the rows
    attention_buffered,  // flag: quantized keys or values went through the Decoder
};

constexpr int kPaths = int(Path::attention_buffered) + 1;

// Shared by all threads, and accessed only with atomic operations.
extern Index path_counts[kPaths];

struct PathCount {
    const char* name;
    Index count;
};

// Returns the counter with this index, and resets it.
PathCount take_path_count(int index);

}  // namespace bt
