// AVX2 with FMA and F16C, and built again with AVX-VNNI. portable.h and active.h document the functions.
#pragma once

#include <immintrin.h>

#ifdef __AVXVNNI__
#define BT_ISA avx2_vnni
#else
#define BT_ISA avx2
#endif
#include "vectors.h"

namespace bt::BT_ISA {
namespace {

BT_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
BT_INLINE Floats square_root(Floats v) { return _mm256_sqrt_ps(v); }

BT_INLINE float sum_lanes(Floats v) {
    __m128 sum = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    sum += _mm_movehl_ps(sum, sum);
    return sum[0] + sum[1];
}

template <class T>
BT_INLINE Ints widen(const Byte* from) {
    if constexpr (sizeof(T) == 2) return Ints(_mm256_cvtepu16_epi32(load<__m128i>(from)));
    const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(from));
    return Ints(T(-1) < 0 ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
}

template <class T>
BT_INLINE void narrow(Byte* to, Ints values) {
    const __m256i wide = __m256i(values);
    const __m128i words = _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
    if constexpr (sizeof(T) == 2) store(to, words);
    else store(to, _mm_cvtsi128_si64(_mm_packus_epi16(words, words)));
}

BT_INLINE Chars saturate_to_chars(const Ints* v) {
    const auto shorts = [v](int i) { return _mm256_packs_epi32(__m256i(v[i]), __m256i(v[i + 1])); };
    const __m256i chars = _mm256_packs_epi16(shorts(0), shorts(2));
    return Chars(_mm256_permutevar8x32_epi32(chars, __m256i(Ints{0, 4, 1, 5, 2, 6, 3, 7})));
}

BT_INLINE Floats load_halves(const Byte* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
BT_INLINE void store_halves(Byte* to, Floats values) { store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)); }

BT_INLINE void halves_to_floats(Halves h, Floats* out) {
    out[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(__m256i(h)));
    out[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(__m256i(h), 1));
}

template <int Factor>
BT_INLINE Halves low_bytes_times(Halves pairs) {
    return Halves(_mm256_maddubs_epi16(_mm256_set1_epi16(Factor), __m256i(pairs)));
}

struct Unpacker : ShuffledCodes {
    static constexpr int kLoadBytes = 16;

    BT_INLINE Halves operator()(const Byte* from) const {
        return Halves(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(from)), __m256i(bytes))) * factors;
    }
};

BT_INLINE Ints permute(Ints values, Ints places) {
    return Ints(_mm256_permutevar8x32_epi32(__m256i(values), __m256i(places)));
}

BT_INLINE Floats gather(const float* table, Ints places) { return _mm256_i32gather_ps(table, __m256i(places), 4); }

BT_INLINE Ints look_up(Ints table, Ints places) { return Ints(_mm256_shuffle_epi8(__m256i(table), __m256i(places))); }

#ifdef __AVXVNNI__
BT_INLINE Ints dot_bytes(Ints sum, Ints w, Ints x) {
    return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(w), __m256i(x)));
}
#else
BT_INLINE Ints dot_shorts(Ints sum, Shorts a, Shorts b) {
    return sum + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

BT_INLINE Shorts dot_byte_pairs(Ints w, Ints x) { return Shorts(_mm256_maddubs_epi16(__m256i(w), __m256i(x))); }

BT_INLINE Ints in_register(Ints value) {
    asm volatile("" : "+x"(value));
    return value;
}
#endif

}  // namespace
}  // namespace bt::BT_ISA
