// 64-bit Arm with the dot-product extension. portable.h and active.h document the functions.
#pragma once

#include <arm_neon.h>

#define BT_ISA neon
#include "vectors.h"

namespace bt::BT_ISA {
namespace {

BT_INLINE Floats fma(Floats a, Floats b, Floats c) {
    return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}

BT_INLINE Floats square_root(Floats v) { return Floats(vsqrtq_f32(float32x4_t(v))); }
BT_INLINE float sum_lanes(Floats v) { return vaddvq_f32(float32x4_t(v)); }

template <class T>
BT_INLINE Ints widen(const Byte* from) {
    if constexpr (sizeof(T) == 2) return Ints(vmovl_u16(load<uint16x4_t>(from)));
    const uint32x2_t bytes = vdup_n_u32(load<std::uint32_t>(from));
    if constexpr (T(-1) < 0) return Ints(vmovl_s16(vget_low_s16(vmovl_s8(int8x8_t(bytes)))));
    else return Ints(vmovl_u16(vget_low_u16(vmovl_u8(uint8x8_t(bytes)))));
}

template <class T>
BT_INLINE void narrow(Byte* to, Ints values) {
    const uint16x4_t words = vmovn_u32(uint32x4_t(values));
    if constexpr (sizeof(T) == 2) store(to, words);
    else store(to, vget_lane_u32(uint32x2_t(vmovn_u16(vcombine_u16(words, words))), 0));
}

BT_INLINE Chars saturate_to_chars(const Ints* v) {
    const auto shorts = [v](int i) { return vqmovn_high_s32(vqmovn_s32(int32x4_t(v[i])), int32x4_t(v[i + 1])); };
    return Chars(vqmovn_high_s16(vqmovn_s16(shorts(0)), shorts(2)));
}

BT_INLINE Floats load_halves(const Byte* from) { return Floats(vcvt_f32_f16(load<float16x4_t>(from))); }
BT_INLINE void store_halves(Byte* to, Floats values) { store(to, vcvt_f16_f32(float32x4_t(values))); }

BT_INLINE void halves_to_floats(Halves h, Floats* out) {
    out[0] = Floats(vcvt_f32_f16(vget_low_f16(float16x8_t(h))));
    out[1] = Floats(vcvt_high_f32_f16(float16x8_t(h)));
}

template <int Factor>
BT_INLINE Halves low_bytes_times(Halves pairs) {
    return Halves(Shorts(pairs << 8) >> (8 - __builtin_ctz(Factor)));
}

struct Unpacker : ShuffledCodes {
    static constexpr int kLoadBytes = 8;

    BT_INLINE Halves operator()(const Byte* from) const {
        return Halves(vqtbl1q_u8(vcombine_u8(load<uint8x8_t>(from), vdup_n_u8(0)), uint8x16_t(bytes))) * factors;
    }
};

BT_INLINE Ints permute(Ints values, Ints places) {
    return Ints(vqtbl1q_u8(uint8x16_t(values), uint8x16_t((places & 3) * 0x04040404 + 0x03020100)));
}

BT_INLINE Floats gather(const float* table, Ints places) {
    return Floats{table[places[0]], table[places[1]], table[places[2]], table[places[3]]};
}

BT_INLINE Ints look_up(Ints table, Ints places) { return Ints(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(places))); }
BT_INLINE Ints dot_bytes(Ints sum, Ints w, Ints x) {
    return Ints(vdotq_s32(int32x4_t(sum), int8x16_t(w), int8x16_t(x)));
}

}  // namespace
}  // namespace bt::BT_ISA
