// Element types for the kernels, from their records.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace bt {

// Raises ValueError unless `condition` holds.
void require(bool condition, const char* subject, const char* problem);

Element make_element(const std::string& kind, int bits, int exponent_bits, int bias, int flip, float unit,
                     bool has_nan_code, const std::vector<float>& values);

}  // namespace bt
