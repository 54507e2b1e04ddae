// Moving codes and scales without decoding them. These are bound by memory, so one baseline build serves every set.
#pragma once

#include "kernels.h"

namespace bt {

// Copies each row's codes to an operand of the same shape and width, whose rows may start at another bit.
void copy_codes(const Pool& pool, const Operand& from, const Operand& to);

// to[r, c] = from[r, index[c]], for items of `size` bytes that are adjacent along a row.
void take_columns(const Pool& pool, const Array& from, const Array& to, Index rows, const Index* index, Index columns,
                  Index size);

// Rows of `2 * across` items of `size` bytes, 32 rows to a band, into tiles of four faces of 16 items each.
void write_tiles(const Pool& pool, const Array& rows, const Array& tiles, Index bands, Index across, Index size);

// Between `count` records of `head` bytes of scales and `width` bytes of codes, and the two apart. With `half`, which
// is 8 or 16, byte j of each run of `half` code bytes in a record holds nibbles j and j + half.
struct Records {
    Byte *records, *scales, *codes;
    Index count, head, width, half;
};
// False, with nothing done, unless the sizes are those of Q8_0, Q4_0, MXFP4 or NVFP4.
bool move_records(const Pool& pool, const Records& r, bool to_records);

}  // namespace bt
