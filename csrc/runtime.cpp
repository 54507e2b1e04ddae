// Threads, memory and diagnostics for the kernels, compiled for the baseline instruction set.
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <iterator>
#include <new>

#include "debug.h"
#include "kernels.h"
#include "paths.h"

namespace bt {

void run_tasks(const Pool& pool, Index count, void (*task)(const void*, Index, int), const void* context) {
    const Index workers = pool.parallel_for ? std::min<Index>(pool.threads, count) : 1;
    if (workers <= 1) {
        for (Index i = 0; i < count; ++i) task(context, i, 0);
        return;
    }
    // Workers claim shrinking runs of adjacent tasks: long runs stream well from memory, and short ones at the end
    // keep a delayed thread from holding up the others.
    std::atomic<Index> next{0};
    auto work = [&](int worker) {
        for (Index first = next.load(std::memory_order_relaxed); first < count;) {
            const Index last = first + std::max<Index>((count - first) / (2 * workers), 1);
            if (!next.compare_exchange_weak(first, last, std::memory_order_relaxed)) continue;
            for (; first < last; ++first) task(context, first, worker);
        }
    };
    auto call = [](Index worker, Index, void* body) { (*static_cast<decltype(work)*>(body))(int(worker)); };
    pool.parallel_for(0, workers, 1, call, &work);
    work(0);  // nothing is left, unless the pool failed
}

constexpr std::align_val_t kCacheLine{64};

Scratch::Scratch(Index bytes) : data(::operator new(std::size_t(bytes), kCacheLine)) {}
Scratch::~Scratch() { ::operator delete(data, kCacheLine); }

alignas(64) Index path_counts[kPaths];

PathCount take_path_count(int index) {
    static constexpr const char* kNames[] = {
        "gemv_float",          "gemv_float8",    "gemv_integer",     "gemv_decoding",      "gemm_float32",
        "gemm_bfloat16",       "gemm_integer",   "skinny_bfloat16",  "recomputed_rows",    "dequantize",
        "dequantize_buffered", "decode_general", "quantize_tiles",   "quantize_one_block", "quantize_transposed",
        "scale_search",        "attention_rows", "attention_panels", "attention_buffered",
    };
    static_assert(std::size(kNames) == kPaths);
    return {kNames[index], __atomic_exchange_n(&path_counts[index], 0, __ATOMIC_RELAXED)};
}

void fail_assertion(const char* file, int line, const char* condition) {
    std::fprintf(stderr, "%s:%d: blocktensor kernel: assertion failed: %s\n", file, line, condition);
    std::abort();
}

}  // namespace bt
