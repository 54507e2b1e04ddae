// AVX-512, built three times: for Skylake, with VNNI for Cascade Lake, and with VBMI too for Ice Lake, Zen 4 and later.
// portable.h and active.h document the functions.
#pragma once

#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns of its own intrinsics
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>

#if defined(BT_WITH_VBMI)
#define BT_ISA avx512
#elif defined(BT_WITH_VNNI)
#define BT_ISA avx512_vnni
#else
#define BT_ISA avx512_bw
#endif
#include "vectors.h"

namespace bt::BT_ISA {
namespace {

BT_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
BT_INLINE Floats square_root(Floats v) { return _mm512_sqrt_ps(v); }

BT_INLINE float sum_lanes(Floats v) {
    const auto eight = __builtin_shufflevector(v, v, 0, 1, 2, 3, 4, 5, 6, 7) +
                       __builtin_shufflevector(v, v, 8, 9, 10, 11, 12, 13, 14, 15);
    auto four = __builtin_shufflevector(eight, eight, 0, 1, 2, 3) + __builtin_shufflevector(eight, eight, 4, 5, 6, 7);
    four += __builtin_shufflevector(four, four, 2, 3, 2, 3);
    return four[0] + four[1];
}

template <class T>
BT_INLINE Ints widen(const Byte* from) {
    if constexpr (sizeof(T) == 2) return Ints(_mm512_cvtepu16_epi32(load<__m256i>(from)));
    else return Ints(T(-1) < 0 ? _mm512_cvtepi8_epi32(load<__m128i>(from)) : _mm512_cvtepu8_epi32(load<__m128i>(from)));
}

template <class T>
BT_INLINE void narrow(Byte* to, Ints values) {
    if constexpr (sizeof(T) == 2) store(to, _mm512_cvtepi32_epi16(__m512i(values)));
    else store(to, _mm512_cvtepi32_epi8(__m512i(values)));
}

BT_INLINE Chars saturate_to_chars(const Ints* v) {
    const auto shorts = [v](int i) { return _mm512_packs_epi32(__m512i(v[i]), __m512i(v[i + 1])); };
    const __m512i chars = _mm512_packs_epi16(shorts(0), shorts(2));
    return Chars(_mm512_permutexvar_epi32(__m512i(Ints{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}), chars));
}

BT_INLINE Floats load_halves(const Byte* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
BT_INLINE void store_halves(Byte* to, Floats values) { store(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)); }

BT_INLINE void halves_to_floats(Halves h, Floats* out) {
    out[0] = _mm512_cvtph_ps(_mm512_castsi512_si256(__m512i(h)));
    out[1] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(__m512i(h), 1));
}

template <int Factor>
BT_INLINE Halves low_bytes_times(Halves pairs) {
    return Halves(_mm512_maddubs_epi16(_mm512_set1_epi16(Factor), __m512i(pairs)));
}

BT_INLINE Ints permute(Ints values, Ints places) {
    return Ints(_mm512_permutexvar_epi32(__m512i(places), __m512i(values)));
}

BT_INLINE Floats gather(const float* table, Ints places) { return _mm512_i32gather_ps(__m512i(places), table, 4); }

BT_INLINE Ints load_first(const Byte* from, Index count) {
    return Ints(_mm512_maskz_loadu_epi8((std::uint64_t(1) << count) - 1, from));
}

BT_INLINE Ints look_up(Ints table, Ints places) { return Ints(_mm512_shuffle_epi8(__m512i(table), __m512i(places))); }

#ifdef BT_WITH_VNNI
BT_INLINE Ints dot_bytes(Ints sum, Ints w, Ints x) {
#ifdef __AVX512VNNI__
    // Around the intrinsic, GCC copies the sum to another register for one instruction in three.
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "vm"(x));
    return sum;
#else
    return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(w), __m512i(x)));
#endif
}
#else
BT_INLINE Ints dot_shorts(Ints sum, Shorts a, Shorts b) {
    return sum + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}

BT_INLINE Shorts dot_byte_pairs(Ints w, Ints x) { return Shorts(_mm512_maddubs_epi16(__m512i(w), __m512i(x))); }
#endif

#ifndef BT_WITH_VBMI
// Bytes move only within 128 bits, so each 128 bits first get the four 32-bit words that hold their eight codes.
struct Unpacker : ShuffledCodes {
    static constexpr int kLoadBytes = 32;
    Ints words;

    void init(int bits, int first_bit) {
        ShuffledCodes::init(bits, first_bit);
        for (int i = 0; i < kLanes; ++i) words[i] = i / 4 * bits / 4 + i % 4;
        for (int i = 0; i < 2 * kLanes; ++i) bytes[i] -= std::uint16_t(i / 8 * bits / 4 * 4 * 0x101);
    }

    BT_INLINE Halves operator()(const Byte* from) const {
        return Halves(look_up(permute(Ints(_mm512_castsi256_si512(load<__m256i>(from))), words), Ints(bytes))) *
               factors;
    }
};
#else
BT_INLINE Ints permute_bytes(Ints values, Ints places) {
    return Ints(_mm512_permutexvar_epi8(__m512i(places), __m512i(values)));
}

BT_INLINE Ints select_bits(Ints values, Ints offsets) {
    return Ints(_mm512_multishift_epi64_epi8(__m512i(offsets), __m512i(values)));
}

struct Unpacker : ShuffledCodes {
    static constexpr int kLoadBytes = 32;

    BT_INLINE Halves operator()(const Byte* from) const {
        return Halves(permute_bytes(Ints(_mm512_castsi256_si512(load<__m256i>(from))), Ints(bytes))) * factors;
    }
};

BT_INLINE Ints to_bfloat16(Floats low, Floats high) { return Ints(_mm512_cvtne2ps_pbh(high, low)); }

BT_INLINE Floats dot_bfloat16(Floats sum, Ints a, Ints b) { return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b)); }

BT_INLINE Halves spread_nibbles(const Byte* from, Halves shifts) {
    return Halves(_mm512_srlv_epi16(_mm512_broadcast_i32x4(load<__m128i>(from)), __m512i(shifts)));
}

BT_INLINE Ints look_up_halves(Ints table, Halves places) {
    return Ints(_mm512_permutexvar_epi16(__m512i(places), __m512i(table)));
}

BT_INLINE Ints in_register(Ints value) {
#ifdef __AVX512F__
    asm("" : "+v"(value));
#endif
    return value;
}
#endif

}  // namespace
}  // namespace bt::BT_ISA
