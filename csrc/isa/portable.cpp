// The kernels for any little-endian processor. The set's own header must come first: see Note [One namespace per
// instruction set].
#include "portable.h"

#include "../loops/adamw.h"
#include "../loops/attention.h"
#include "../loops/dequantize.h"
#include "../loops/matmul.h"
#include "../loops/quantize.h"
#include "../loops/rowwise.h"

namespace bt::BT_ISA {

const Kernels kernels = {amax, quantize, dequantize, matmul<kIsa>, attention, convert, rowwise, adamw};

}  // namespace bt::BT_ISA
