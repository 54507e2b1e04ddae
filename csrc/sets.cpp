#include "sets.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(BT_NEON) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace bt {
namespace {

#ifdef __x86_64__
void add_x86(std::vector<InstructionSet>& sets) {
    unsigned a = 0, b, c = 0, d;
    const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
    [[maybe_unused]] const unsigned newer = __get_cpuid_count(7, 1, &a, &b, &c, &d) ? a : 0;
    // Adds the previous set again, with another matmul.
    [[maybe_unused]] const auto add_variant = [&sets](const char* name, decltype(Kernels::matmul) matmul) {
        sets.push_back({name, sets.back().kernels});
        sets.back().kernels.matmul = matmul;
    };
#ifdef BT_AVX2
    sets.push_back({"avx2", avx2::kernels});
#endif
#ifdef BT_AVX2_VNNI
    if (newer & 1 << 4) add_variant("avx2_vnni", avx2_vnni::matmul_kernel);
#endif
    if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
        !__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("bmi2"))
        return;
#ifdef BT_AVX512_BW
    sets.push_back({"avx512_bw", avx512_bw::kernels});
#endif
    if (!__builtin_cpu_supports("avx512vnni")) return;
#ifdef BT_AVX512_VNNI
    add_variant("avx512_vnni", avx512_vnni::matmul_kernel);
#endif
#ifdef BT_AVX512
    // Intel's processors multiply bfloat16 no faster than float32.
    if (__builtin_cpu_supports("avx512vbmi"))
        sets.push_back({"avx512", avx512::kernels, (newer & 1 << 5) && __builtin_cpu_is("amd")});
#endif
}
#endif

#ifdef BT_NEON
bool has_dot_product() {
#if defined(__linux__)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
    return true;
#else
    return false;
#endif
}
#endif

}  // namespace

const std::vector<InstructionSet>& available_sets() {
    static const std::vector<InstructionSet> sets = [] {
        std::vector<InstructionSet> found{{"portable", portable::kernels}};
#ifdef __x86_64__
        add_x86(found);
#endif
#ifdef BT_NEON
        if (has_dot_product()) found.push_back({"neon", neon::kernels});
#endif
        return found;
    }();
    return sets;
}

}  // namespace bt
