// AVX2 with FMA and F16C. portable.cpp says what each function does.
#include <immintrin.h>

#include "../kernels.h"

namespace bt::avx2 {
namespace {

constexpr int kLanes = 8;
#include "types.h"

BT_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

BT_INLINE float sum_lanes(Floats v) {
    __m128 sum = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    sum += _mm_movehl_ps(sum, sum);
    return sum[0] + sum[1];
}

BT_INLINE Ints max_of_each(const Ints* v) {
    auto fold = [](Ints a, Ints b) {
        return max(Ints(_mm256_shuffle_ps(Floats(a), Floats(b), 0x88)),
                   Ints(_mm256_shuffle_ps(Floats(a), Floats(b), 0xDD)));
    };
    const __m256i low = __m256i(fold(fold(v[0], v[1]), fold(v[2], v[3])));
    const __m256i high = __m256i(fold(fold(v[4], v[5]), fold(v[6], v[7])));
    return max(Ints(_mm256_blend_epi32(low, high, 0xF0)), Ints(_mm256_permute2x128_si256(low, high, 0x21)));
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

// A byte shuffle fetches the two bytes that hold each code, and a product shifts it up: one decoder for every width.
struct Unpacker {
    static constexpr int kReach = 16;
    Halves bytes, factors;

    void init(int bits, int first_bit) {
        for (int i = 0; i < 2 * kLanes; ++i) {
            const int position = first_bit + i * bits;
            bytes[i] = std::uint16_t(position / 8 * 0x101 + 0x100);
            factors[i] = std::uint16_t(1 << max(16 - bits - position % 8, 0));
        }
    }

    BT_INLINE Halves operator()(const Byte* from) const {
        return Halves(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(from)), __m256i(bytes))) * factors;
    }
};

// Integer products, for loops/dot_integer.h.
#define BT_INTEGER_PRODUCTS

// Per 32-bit lane, the sum of two products of a signed byte with a 16-bit integer.
BT_INLINE Ints dot_shorts(const Byte* bytes, const std::int16_t* shorts) {
    return Ints(_mm256_madd_epi16(_mm256_cvtepi8_epi16(load<__m128i>(bytes)), load<__m256i>(shorts)));
}

BT_INLINE Ints repeat_table(const Byte* table) { return Ints(_mm256_broadcastsi128_si256(load<__m128i>(table))); }
BT_INLINE Ints look_up(Ints table, Ints nibbles) { return Ints(_mm256_shuffle_epi8(__m256i(table), __m256i(nibbles))); }

// Per 32-bit lane, weight * (a . x + b . y) over its four bytes. a and b are unsigned and below 64; x and y are signed.
BT_INLINE Ints dot_bytes(Ints a, Ints x, Ints b, Ints y, short weight) {
    const __m256i pairs =
        _mm256_add_epi16(_mm256_maddubs_epi16(__m256i(a), __m256i(x)), _mm256_maddubs_epi16(__m256i(b), __m256i(y)));
    return Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(weight)));
}

// Lane i is from[i / Repeats].
template <int Repeats>
BT_INLINE Floats repeat_each(const float* from) {
    static_assert(Repeats == 2 || Repeats == 4);
    const __m256i order =
        Repeats == 2 ? _mm256_setr_epi32(0, 0, 1, 1, 2, 2, 3, 3) : _mm256_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1);
    return _mm256_permutevar_ps(_mm256_broadcast_ps(reinterpret_cast<const __m128*>(from)), order);
}

#include "../loops/all.h"

}  // namespace

const Kernels kernels = {amax, quantize, dequantize, matmul};

}  // namespace bt::avx2
