// A list of kernel calls that Python builds once for a model, and that then runs in one call for each token or chunk.
#pragma once

#include <nanobind/nanobind.h>

namespace bt {

// Adds the class `Program` to the module.
void bind_program(nanobind::module_& module);

}  // namespace bt
