// Moving codes and scales without decoding them. These are bound by memory, so one baseline build serves every set.
#pragma once

#include "kernels.h"

namespace bt {

// Copies each row's codes to an operand of the same shape and width, whose rows may start at another bit.
void copy_codes(const Pool& pool, const Operand& from, const Operand& to);

// to[r, c] = from[r, index[c]], for items of `size` bytes that are adjacent along a row.
void take_columns(const Pool& pool, const Array& from, const Array& to, Index rows, const Index* index, Index columns,
                  Index size);

// Rearranges rows of `2 * across` items of `size` bytes into tiles. Each band of 32 rows gives `across` tiles, and a
// tile has four faces of 16 items: upper left, upper right, lower left and lower right.
void write_tiles(const Pool& pool, const Array& rows, const Array& tiles, Index bands, Index across, Index size);

// GGUF stores `count` records, each with `head` bytes of scales and then `width` bytes of codes, whereas an Operand
// keeps scales and codes apart. `half` is 0, 8 or 16. If it is not 0, byte j of each run of `half` code bytes in a
// record holds nibbles j and j + half.
struct Records {
    Byte *records, *scales, *codes;
    Index count, head, width, half;
};
// Copies in either direction. Returns false, and does nothing, unless the sizes are those of Q8_0, Q4_0, MXFP4 or
// NVFP4.
bool move_records(const Pool& pool, const Records& r, bool to_records);

// GGUF's other types scatter the bits of each code or scale over the record. Mirrors the reference backend's BitRun.
struct BitRun {
    int byte, count, shift, width, number, place, stride;
};
// `count` records of `size` bytes, and for each of them a stream of `width` bytes with numbers of `bits` bits.
struct Scattered {
    Byte *records, *stream;
    Index count, size, width;
    int bits;
    const BitRun* runs;
    Index run_count;
};
// Copies in either direction. Bits are ORed into records. Returns false, and does nothing, if a run does not fit.
bool move_bits(const Pool& pool, const Scattered& s, bool to_records);

}  // namespace bt
