#include "element.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace bt {
namespace {

void add_lookup(Element& element, const std::vector<float>& values) {
    float step = element.max;
    for (float value : values) {
        if (value > 0) step = std::min(step, value);
    }
    element.lookup_step = step;
    element.lookup_bias = -element.min / step;
    element.has_lookup = (element.bits == 4 || element.bits == 2) && (element.max - element.min) / step < 32;
    element.lookup_is_identity = true;
    for (int code = 0; element.has_lookup && code < int(values.size()); ++code) {
        element.lookup[code] = Byte((values[code] - element.min) / step);
        element.lookup_is_identity &= element.lookup[code] == code;
    }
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
    if (bits == 4) std::copy(values.begin(), values.end(), element.nibble_values);
    std::copy(values.begin(), values.end(), element.values);
    if (element.kind != Element::table) add_lookup(element, values);
    return element;
}

}  // namespace bt
