// The kernels for AVX-512. The set's own header must come first: see Note [One namespace per instruction set].
#include "avx512.h"

#include "../loops/dequantize.h"
#include "../loops/matmul.h"
#include "../loops/quantize.h"

namespace bt::BT_ISA {

const Kernels kernels = {amax, quantize, dequantize, matmul<kIsa>};

}  // namespace bt::BT_ISA
