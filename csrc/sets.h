// The instruction sets that this build has and this processor runs.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace bt {

struct InstructionSet {
    std::string name;
    Kernels kernels;
    bool has_bfloat16 = false;  // as in Pool
};

// Narrowest first.
const std::vector<InstructionSet>& available_sets();

}  // namespace bt
