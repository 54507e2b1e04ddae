// AVX2 with FMA and F16C, and built again with AVX-VNNI. portable.cpp says what the basic functions do.
#include <immintrin.h>

#include <utility>

#include "../kernels.h"

#ifdef __AVXVNNI__
namespace bt::avx2_vnni {
#else
namespace bt::avx2 {
#endif
namespace {

constexpr int kLanes = 8, kRegisters = 16;
#include "types.h"

BT_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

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

// The values must fit T, which is unsigned.
template <class T>
BT_INLINE void narrow(Byte* to, Ints values) {
    const __m256i wide = __m256i(values);
    const __m128i words = _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
    if constexpr (sizeof(T) == 2) store(to, words);
    else store(to, _mm_cvtsi128_si64(_mm_packus_epi16(words, words)));
}

BT_INLINE Floats load_halves(const Byte* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
BT_INLINE void store_halves(Byte* to, Floats values) { store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)); }

BT_INLINE void halves_to_floats(Halves h, Floats* out) {
    out[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(__m256i(h)));
    out[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(__m256i(h), 1));
}

BT_INLINE Halves low_bytes_times_16(Halves pairs) {
    return Halves(_mm256_maddubs_epi16(_mm256_set1_epi16(16), __m256i(pairs)));
}

struct Unpacker : ShuffledCodes {
    static constexpr int kReach = 16;

    BT_INLINE Halves operator()(const Byte* from) const {
        return Halves(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(from)), __m256i(bytes))) * factors;
    }
};

#define BT_INTEGER_PRODUCTS

// Signed bytes as 16-bit integers.
BT_INLINE Shorts widen_bytes(const Byte* from) { return Shorts(_mm256_cvtepi8_epi16(load<__m128i>(from))); }

// Per 32-bit lane, the sum of its two products.
BT_INLINE Ints dot_shorts(Shorts a, Shorts b) { return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))); }

// Each byte of `places` picks one of the 16 bytes of `table` that lie beside it.
BT_INLINE Ints look_up(Ints table, Ints places) { return Ints(_mm256_shuffle_epi8(__m256i(table), __m256i(places))); }

// Per 32-bit lane, sum + a . x + b . y over its four bytes. x and y are signed. a and b are from 0 to 63 or, if Wide,
// any signed byte plus kWideBias. Without kHasWideDot, Wide is slower and x and y may not be -128.
#ifdef __AVXVNNI__
constexpr bool kHasWideDot = true;
constexpr int kWideBias = 128;

template <bool Wide>
BT_INLINE Ints dot_bytes(Ints sum, Ints a, Ints x, Ints b, Ints y) {
    const __m256i first = _mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(a), __m256i(x));
    return Ints(_mm256_dpbusd_avx_epi32(first, __m256i(b), __m256i(y)));
}
#else
constexpr bool kHasWideDot = false;
constexpr int kWideBias = 0;

template <bool Wide>
BT_INLINE Ints dot_bytes(Ints sum, Ints a, Ints x, Ints b, Ints y) {
    auto pairs = [](__m256i w, __m256i v) {
        return Shorts(Wide ? _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(v, w))
                           : _mm256_maddubs_epi16(w, v));
    };
    const Shorts first = pairs(__m256i(a), __m256i(x)), second = pairs(__m256i(b), __m256i(y)), ones = Shorts{} + 1;
    return sum + (Wide ? dot_shorts(first, ones) + dot_shorts(second, ones) : dot_shorts(first + second, ones));
}
#endif

#include "../loops/all.h"

}  // namespace

#ifdef __AVXVNNI__
// Only products gain from VNNI, so the other loops are not built twice.
void (*const product)(const Pool&, const Product&) = matmul;
#else
const Kernels kernels = {amax, quantize, dequantize, matmul};
#endif

}  // namespace
