#include "element.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace bt {
namespace {

// The largest relative error of the values as multiples of `step`, or any error of at least `enough`.
double rounding_error(const std::vector<float>& values, float step, double enough) {
    double error = 0;
    for (double value : values) {
        if (value != 0) error = std::max(error, std::abs(std::round(value / step) * step / value - 1));
        if (error >= enough) break;
    }
    return error;
}

// Finds the largest step of which all values are multiples, within float32's rounding. Failing that, it takes the step
// that comes closest, if its error is at most a quarter of that of rounding the values to float16.
Multiples find_multiples(const std::vector<float>& values) {
    constexpr int kMost = 127 * 256 + 127;
    constexpr double kExact = 0x1p-23, kClose = 0x1p-13;
    Multiples multiples{};
    float largest = 0;
    for (float value : values) largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : INFINITY;
    // Beyond this range, the step could make the kernels' scales underflow or overflow.
    if (values.size() > std::size(multiples.of) || !(0x1p-15f <= largest && largest <= 0x1p30f)) return multiples;
    double least_error = kClose;
    for (int most = 1; most <= kMost && least_error > kExact; ++most) {
        const float step = largest / float(most);
        const double error = rounding_error(values, step, least_error);
        if (error < least_error) least_error = error, multiples.step = step;
    }
    if (multiples.step == 0) return multiples;
    multiples.are_rounded = least_error > kExact;
    multiples.count_up = true;
    for (int code = 0; code < int(values.size()); ++code) {
        const int multiple = multiples.of[code] = std::int16_t(std::lround(double(values[code]) / multiples.step));
        multiples.least = std::min(multiples.least, multiple);
        multiples.most = std::max(multiples.most, multiple);
        multiples.count_up &= multiple == multiples.of[0] + code;
    }
    multiples.limbs = -128 <= multiples.least && multiples.most <= 127 ? 1 : 2;
    multiples.count_up &= multiples.limbs == 1;
    return multiples;
}

}  // namespace

void require(bool condition, const char* subject, const char* problem) {
    if (!condition) throw std::invalid_argument(std::string("blocktensor kernel: ") + subject + " " + problem);
}

Element make_element(const std::string& kind, int bits, int exponent_bits, int bias, int flip, float unit,
                     bool has_nan_code, const std::vector<float>& values) {
    require(2 <= bits && bits <= 8 && values.size() == std::size_t(1) << bits, "element",
            "needs 2 to 8 bits and a value per code");
    require(kind == "int" || kind == "float" || kind == "magnitude" || kind == "table", "element",
            "is of no known kind");
    require(0 <= exponent_bits && exponent_bits <= std::min(5, bits - 2), "element", "has too many exponent bits");
    require(kind == "int" || (-1 <= bias && bias <= 15), "element", "has an exponent bias out of range");
    Element element{};
    element.kind = kind == "int"     ? Element::integer
                   : kind == "table" ? Element::table
                   : kind == "float" ? Element::floating
                                     : Element::magnitude;
    element.bits = bits;
    element.exponent_bits = exponent_bits;
    element.bias = bias;
    element.flip = flip;
    element.unit = unit;
    element.has_nan_code = has_nan_code;
    for (float value : values) {
        if (std::isfinite(value)) {
            element.min = std::min(element.min, value);
            element.max = std::max(element.max, value);
        }
    }
    std::copy(values.begin(), values.end(), element.values);
    element.multiples = find_multiples(values);
    return element;
}

}  // namespace bt
