// Stands in for the compiler's header, so that csrc/isa/avx512.cpp runs on any x86 processor with AVX2 and F16C.
#pragma once

#include_next <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include <cstdint>
#include <cstring>

// What SIMDe 0.7.4 lacks, or names wrongly.
namespace shims {

template <class To, class From>
To as(const From& from) {
    To to{};
    std::memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
    return to;
}

template <class T>
struct Sixteen {
    T at[16];
};

template <class To, class From, class Result, class Source>
Result convert(Source source) {
    const auto from = as<Sixteen<From>>(source);
    Sixteen<To> to;
    for (int i = 0; i < 16; ++i) to.at[i] = To(from.at[i]);
    return as<Result>(to);
}

inline __m512 from_halves(__m256i halves) {
    const __m256 floats[] = {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)), _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
    return as<__m512>(floats);
}

inline __m256i to_halves(__m512 values) {
    const auto floats = as<Sixteen<float>>(values);
    return _mm256_set_m128i(_mm256_cvtps_ph(_mm256_loadu_ps(floats.at + 8), 0), _mm256_cvtps_ph(_mm256_loadu_ps(floats.at), 0));
}

inline __m512i to_bfloat16(__m512 high, __m512 low) {
    std::uint16_t result[32];
    for (int i = 0; i < 32; ++i) {
        const std::uint32_t bits = as<Sixteen<std::uint32_t>>(i < 16 ? low : high).at[i % 16];
        result[i] = std::uint16_t((bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
    }
    return as<__m512i>(result);
}

inline __m512 dot_bfloat16(__m512 sum, __m512i a, __m512i b) {
    auto sums = as<Sixteen<float>>(sum);
    const auto left = as<Sixteen<std::uint32_t>>(a), right = as<Sixteen<std::uint32_t>>(b);
    for (int i = 0; i < 16; ++i) {
        sums.at[i] += as<float>(left.at[i] & 0xFFFF0000) * as<float>(right.at[i] & 0xFFFF0000);
        sums.at[i] += as<float>(left.at[i] << 16) * as<float>(right.at[i] << 16);
    }
    return as<__m512>(sums);
}

inline __m512 gather(__m512i places, const float* table, int) {
    Sixteen<float> values;
    for (int i = 0; i < 16; ++i) values.at[i] = table[as<Sixteen<std::int32_t>>(places).at[i]];
    return as<__m512>(values);
}

inline __m512i load_masked(std::uint64_t mask, const std::uint8_t* from) {
    std::uint8_t bytes[64];
    for (int i = 0; i < 64; ++i) bytes[i] = mask >> i & 1 ? from[i] : 0;
    return as<__m512i>(bytes);
}

}  // namespace shims

#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#undef _mm512_i32gather_ps
#define _mm512_i32gather_ps shims::gather
#undef _mm512_maskz_loadu_epi8
#define _mm512_maskz_loadu_epi8 shims::load_masked
#undef _mm512_cvtps_ph
#undef _mm512_cvtph_ps
#define _mm512_cvtepu16_epi32 shims::convert<std::int32_t, std::uint16_t, __m512i>
#define _mm512_cvtepi8_epi32 shims::convert<std::int32_t, std::int8_t, __m512i>
#define _mm512_cvtepu8_epi32 shims::convert<std::int32_t, std::uint8_t, __m512i>
#define _mm512_cvtepi32_epi16 shims::convert<std::int16_t, std::int32_t, __m256i>
#define _mm512_cvtepi32_epi8 shims::convert<std::int8_t, std::int32_t, __m128i>
#define _mm512_cvtph_ps shims::from_halves
#define _mm512_cvtps_ph(values, mode) shims::to_halves(values)
#define _mm512_cvtne2ps_pbh shims::to_bfloat16
#undef _mm512_dpbf16_ps
#define _mm512_dpbf16_ps shims::dot_bfloat16
#define __m512bh __m512i
