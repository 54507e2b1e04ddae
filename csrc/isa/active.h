// The instruction set that this translation unit is compiled for, and the interface that the loops expect of it.
//
// Note [One namespace per instruction set]
// The loops are compiled once for each set, with that set's compiler flags. If two of those builds defined the same
// inline function or template, the linker would keep one copy, and a processor without AVX could end up running the
// AVX one. So every header in isa/ and loops/ puts its code in an unnamed namespace inside bt::BT_ISA, and calls no
// function of the standard library. For a similar reason they have no static initializers, which would run before the
// processor has been checked.
//
// A source file selects its set by including that set's header first, which defines BT_ISA. A header that is compiled
// by itself gets the portable set.
//
// Every set defines the functions of portable.h, where they are documented. The ones below are optional.
#pragma once

#ifndef BT_ISA
#include "portable.h"
#endif

// These declarations let the loops compile for a set that lacks a capability, and are never defined. A set that has the
// capability defines functions of the same names in its unnamed namespace, which hide these. A loop that calls one
// without checking the trait fails to link.
#pragma GCC visibility push(hidden)
namespace bt::BT_ISA {

// With Traits::has_masked_loads.

// Reads only `count` bytes, which are fewer than a vector holds. The other bytes are zero.
Ints load_first(const Byte* from, Index count);

// With Traits::has_integer_dot.

// Each byte of `places` selects one of the 16 bytes in the same 128 bits of `table`.
Ints look_up(Ints table, Ints places);

// With Traits::has_integer_dot, but without Traits::has_byte_dot.

// Adds to each 32-bit lane of `sum` the two products of its 16-bit integers.
Ints dot_shorts(Ints sum, Shorts a, Shorts b);
// Each 16-bit lane is the sum of the two products of its bytes. `w` is unsigned and `x` is signed.
Shorts dot_byte_pairs(Ints w, Ints x);

// With Traits::has_byte_dot.

// Adds to each 32-bit lane of `sum` the four products of its bytes. `x` is signed. `w` is from 0 to 127, or any signed
// byte plus Traits::byte_dot_bias.
Ints dot_bytes(Ints sum, Ints w, Ints x);

// With Traits::has_byte_permute.

// Each byte of `places` selects any byte of `values`.
Ints permute_bytes(Ints values, Ints places);
// Each byte of `offsets` selects the eight bits that start at that bit of the same 64-bit lane of `values`.
Ints select_bits(Ints values, Ints offsets);

// With Traits::has_bfloat16_dot.

// Rounds two vectors to bfloat16, keeping their order.
Ints to_bfloat16(Floats low, Floats high);
// Adds to each 32-bit lane of `sum` the two products of its bfloat16 values.
Floats dot_bfloat16(Floats sum, Ints a, Ints b);
// Reads 32 codes of 4 bits. The 16-bit lane i gets the 16-bit word i % 8, shifted right by shifts[i], so that a code is
// in its low bits and the other bits are junk.
Halves spread_nibbles(const Byte* from, Halves shifts);
// The low five bits of each place select one of the table's 16-bit lanes.
Ints look_up_halves(Ints table, Halves places);

// With Traits::has_bfloat16_dot, or with Tuning::has_integer_gemm and no byte dot product.

// Returns `value`, and keeps the compiler from loading it again for each use, or reordering the sum that it is part of.
Ints in_register(Ints value);

}  // namespace bt::BT_ISA
#pragma GCC visibility pop
