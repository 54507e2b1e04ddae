// The kernels for AVX2. The set's own header must come first: see Note [One namespace per instruction set].
#include "avx2.h"

#include "../loops/adamw.h"
#include "../loops/attention.h"
#include "../loops/dequantize.h"
#include "../loops/matmul.h"
#include "../loops/quantize.h"
#include "../loops/rowwise.h"

namespace bt::BT_ISA {

#ifdef __AVXVNNI__
// Only matmul gains from VNNI, so the other kernels are not built a second time.
void (*const matmul_kernel)(const Pool&, const Product&) = matmul<kIsa>;
#else
const Kernels kernels = {amax, quantize, dequantize, matmul<kIsa>, attention, convert, rowwise, adamw};
#endif

}  // namespace bt::BT_ISA
