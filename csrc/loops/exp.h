// The exponential and the hyperbolic tangent of a vector, to a few units in the last place.
#pragma once

#include "numbers.h"

namespace bt::BT_ISA {
namespace {

// For arguments up to 88. Results below 10^-30 become zero, so that products with them do not turn subnormal, which
// would be slow. NaN stays NaN.
BT_INLINE Floats exp(Floats x) {
    constexpr float kLog2E = 1.44269504f, kRounder = 0x1.8p23f + 127;
    // The low bits of `shifted` are the biased exponent of the nearest power of two.
    const Floats shifted = fma(x, splat(kLog2E), splat(kRounder));
    const Floats rest = fma(x, splat(kLog2E), kRounder - shifted);
    Floats power = fma(rest, splat(1.3264727e-3f), splat(9.6715130e-3f));  // 2^rest, for rest from -1/2 to 1/2
    power = fma(power, rest, splat(5.5507337e-2f));
    power = fma(power, rest, splat(2.4022242e-1f));
    power = fma(power, rest, splat(6.9314698e-1f));
    power = fma(power, rest, splat(1.0f));
    return x < -69.0f ? Floats{} : power * Floats(Words(shifted) << 23);
}

BT_INLINE Floats tanh(Floats x) {
    const Floats e = exp(abs(x) * -2.0f);
    const Floats far = Floats(Ints((1.0f - e) / (1.0f + e)) | (Ints(x) & INT32_MIN));
    // That difference cancels near zero, where the Taylor series is accurate.
    const Floats square = x * x;
    Floats series = fma(square, splat(62.0f / 2835), splat(-17.0f / 315));
    series = fma(fma(series, square, splat(2.0f / 15)), square, splat(-1.0f / 3));
    return abs(x) < 0.25f ? fma(series * square, x, x) : far;
}

}  // namespace
}  // namespace bt::BT_ISA
