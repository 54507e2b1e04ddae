// The kernels for AVX-512. The set's own header must come first: see Note [One namespace per instruction set].
#include "avx512.h"

#include "../loops/adamw.h"
#include "../loops/attention.h"
#include "../loops/dequantize.h"
#include "../loops/matmul.h"
#include "../loops/quantize.h"
#include "../loops/rowwise.h"

namespace bt::BT_ISA {

#if defined(BT_WITH_VNNI) && !defined(BT_WITH_VBMI)
// Only matmul gains from VNNI, so the other kernels are those of avx512_bw.
void (*const matmul_kernel)(const Pool&, const Product&) = matmul<kIsa>;
#else
const Kernels kernels = {amax, quantize, dequantize, matmul<kIsa>, attention, convert, rowwise, adamw};
#endif

}  // namespace bt::BT_ISA
