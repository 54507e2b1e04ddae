#include "moves.h"

#include <algorithm>
#include <cstring>
#include <vector>

namespace bt {
namespace {

template <class Body>
void for_each_row(const Pool& pool, Index rows, Index row_bytes, const Body& body) {
    const Index per_task = std::max<Index>((1 << 16) / std::max<Index>(row_bytes, 1), 1);
    auto task = [&](Index i) {
        for (Index row = i * per_task; row < std::min((i + 1) * per_task, rows); ++row) body(row);
    };
    auto call = [](const void* context, Index i, int) { (*static_cast<const decltype(task)*>(context))(i); };
    run_tasks(pool, (rows + per_task - 1) / per_task, call, &task);
}

Byte* row_of(const Operand& op, Index row) {
    Byte* codes = op.codes.data;
    for (int dim = op.rank - 2; dim >= 0; row /= op.grid[dim--].size)
        codes += row % op.grid[dim].size * op.codes.stride[dim];
    return codes;
}

// Copies `count` bits, which lie in one byte of `to`.
void copy_within_byte(const Byte* from, Index from_bit, Byte* to, Index to_bit, Index count) {
    if (count == 0) return;
    unsigned bits = from[from_bit / 8];
    if (from_bit % 8 + count > 8) bits |= unsigned(from[from_bit / 8 + 1]) << 8;
    const unsigned mask = ((1u << count) - 1) << to_bit % 8;
    to[to_bit / 8] = Byte((to[to_bit / 8] & ~mask) | (bits >> from_bit % 8 << to_bit % 8 & mask));
}

void copy_bits(const Byte* from, Index from_bit, Byte* to, Index to_bit, Index count) {
    const Index head = std::min(-to_bit & 7, count);
    const Index bytes = (count - head) / 8;
    const Index shift = (from_bit + head) % 8;
    copy_within_byte(from, from_bit, to, to_bit, head);
    const Byte* const source = from + (from_bit + head) / 8;
    Byte* const target = to + (to_bit + head) / 8;
    Index i = 0;
    if (shift == 0) std::memmove(target, source, std::size_t(i = bytes));
    for (std::uint64_t word; i + 8 <= bytes; i += 8) {
        std::memcpy(&word, source + i, 8);
        word = word >> shift | std::uint64_t(source[i + 8]) << (64 - shift);
        std::memcpy(target + i, &word, 8);
    }
    for (; i < bytes; ++i) target[i] = Byte(source[i] >> shift | source[i + 1] << (8 - shift));
    const Index done = head + 8 * bytes;
    copy_within_byte(from, from_bit + done, to, to_bit + done, count - done);
}

struct Run {
    Index source, first, end;
};

template <class Item>
void fill_runs(const std::vector<Run>& runs, const Byte* from, Byte* to) {
    constexpr Index kItems = 16 / sizeof(Item);
    const Index columns = runs.back().end;
    for (const Run& run : runs) {
        Item item;
        std::memcpy(&item, from + run.source * sizeof item, sizeof item);
        Item items[kItems];
        std::fill_n(items, kItems, item);
        // Whole vectors may run into the next run, which is written afterwards, but not past the row.
        Index i = run.first;
        for (; i < run.end && i + kItems <= columns; i += kItems)
            std::memcpy(to + i * sizeof item, items, sizeof items);
        for (; i < run.end; ++i) std::memcpy(to + i * sizeof item, &item, sizeof item);
    }
}

// A Size of 0 stands for `size`, known only at run time.
template <Index Size>
void write_band(const Byte* rows, Index row_stride, Byte* tiles, Index tile_stride, Index across, Index size) {
    const Index bytes = Size ? Size : size;
    // Eight rows at a time: more would evict each other from the cache when the stride is a power of two.
    for (Index first = 0; first < 32; first += 8) {
        const Byte* from = rows + first * row_stride;
        Byte* to = tiles + (first / 16 * 32 + first % 16) * bytes;
        for (Index tile = 0; tile < across; ++tile, from += 2 * bytes, to += tile_stride) {
            if constexpr (Size == 1) {
                using Pairs = std::uint16_t __attribute__((vector_size(16)));
                using Column = Byte __attribute__((vector_size(8)));
                auto at = [&](Index row) {
                    return std::uint16_t(from[row * row_stride] | from[row * row_stride + 1] << 8);
                };
                const Pairs pairs{at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)};
                const Column left = __builtin_convertvector(pairs, Column);
                const Column right = __builtin_convertvector(pairs >> 8, Column);
                std::memcpy(to, &left, 8);
                std::memcpy(to + 16, &right, 8);
            } else if constexpr (Size == 4) {
                using Two = std::uint64_t __attribute__((vector_size(16)));
                using Four = std::uint32_t __attribute__((vector_size(16)));
                for (Index row = 0; row < 8; row += 4) {
                    std::uint64_t pairs[4];
                    for (Index i = 0; i < 4; ++i) std::memcpy(pairs + i, from + (row + i) * row_stride, 8);
                    const Four a = Four(Two{pairs[0], pairs[1]});
                    const Four b = Four(Two{pairs[2], pairs[3]});
                    const Four left{a[0], a[2], b[0], b[2]}, right{a[1], a[3], b[1], b[3]};
                    std::memcpy(to + row * 4, &left, 16);
                    std::memcpy(to + (16 + row) * 4, &right, 16);
                }
            } else {
                for (Index row = 0; row < 8; ++row) {
                    std::memcpy(to + row * bytes, from + row * row_stride, std::size_t(bytes));
                    std::memcpy(to + (16 + row) * bytes, from + row * row_stride + bytes, std::size_t(bytes));
                }
            }
        }
    }
}

using Bytes = Byte __attribute__((vector_size(16)));
using Words = std::uint16_t __attribute__((vector_size(16)));

// Converts between our order of nibbles and GGUF's. The same four nibbles share a pair of bytes in both orders, so this
// is a shuffle of bytes and a swap of two nibbles in each pair.
template <Index Half, bool ToRecords>
Bytes reorder_nibbles(Bytes b) {
    if constexpr (ToRecords && Half == 16)
        b = __builtin_shufflevector(b, b, 0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15);
    if constexpr (ToRecords && Half == 8)
        b = __builtin_shufflevector(b, b, 0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15);
    const Words differs = (Words(b) ^ Words(b) >> 4) & 0xF0;
    b = Bytes(Words(b) ^ differs ^ differs << 4);
    if constexpr (!ToRecords && Half == 16)
        b = __builtin_shufflevector(b, b, 0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
    if constexpr (!ToRecords && Half == 8)
        b = __builtin_shufflevector(b, b, 0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
    return b;
}

template <Index Head, Index Width, Index Half, bool ToRecords>
void move_records_of(const Pool& pool, const Records& r) {
    for_each_row(pool, r.count, Head + Width, [r](Index i) {
        Byte* const record = r.records + i * (Head + Width);
        Byte* const scales = r.scales + i * Head;
        std::memcpy(ToRecords ? record : scales, ToRecords ? scales : record, Head);
        for (Index j = 0; j < Width; j += 16) {
            Byte* const inside = record + Head + j;
            Byte* const apart = r.codes + i * Width + j;
            Bytes bytes;
            std::memcpy(&bytes, ToRecords ? apart : inside, 16);
            if constexpr (Half != 0) bytes = reorder_nibbles<Half, ToRecords>(bytes);
            std::memcpy(ToRecords ? inside : apart, &bytes, 16);
        }
    });
}

template <Index Head, Index Width, Index Half>
bool move_if_of(const Pool& pool, const Records& r, bool to_records) {
    if (r.head != Head || r.width != Width || r.half != Half) return false;
    (to_records ? move_records_of<Head, Width, Half, true> : move_records_of<Head, Width, Half, false>)(pool, r);
    return true;
}

constexpr int kMostNumbers = 256;  // in one record

// ORs a field of each of `count` bytes into a field of another byte. Shifts of 16-bit lanes serve, as a mask follows.
void or_fields(const Byte* from, Index from_stride, int down, Byte* to, Index to_stride, int up, int width, int count) {
    const int mask = (1 << width) - 1;
    int i = 0;
    for (; from_stride == 1 && to_stride == 1 && i + 16 <= count; i += 16) {
        Words source, target;
        std::memcpy(&source, from + i, 16);
        std::memcpy(&target, to + i, 16);
        target |= (source >> down & std::uint16_t(mask * 0x101)) << up;
        std::memcpy(to + i, &target, 16);
    }
    for (; i < count; ++i) to[i * to_stride] |= Byte((from[i * from_stride] >> down & mask) << up);
}

// Packs or unpacks sixteen numbers, one per byte, in three steps that each join or split neighbouring fields. Each
// half of the vector has the bit stream of eight numbers.
using Longs = std::uint64_t __attribute__((vector_size(16)));
constexpr std::uint64_t kEveryOther[] = {0x0001000100010001, 0x0000000100000001, 1};

Longs pack_sixteen(Longs v, int bits) {
    for (int step = 0; step < 3; ++step) {
        const std::uint64_t low = kEveryOther[step] * ((std::uint64_t(1) << (8 << step)) - 1);
        v = (v & low) | (v & ~low) >> ((8 - bits) << step);
    }
    return v;
}

Longs unpack_sixteen(Longs v, int bits) {
    for (int step = 2; step >= 0; --step) {
        const std::uint64_t low = kEveryOther[step] * ((std::uint64_t(1) << (bits << step)) - 1);
        v = (v & low) | (v >> (bits << step) & low) << (8 << step);
    }
    return v;
}

void move_bits_of(const Scattered& s, Index index, bool to_records) {
    Byte numbers[kMostNumbers], packed[kMostNumbers + 16];
    Byte* const record = s.records + index * s.size;
    Byte* const stream = s.stream + index * s.width;
    const int bits = s.bits;
    const Index groups = (s.width + 2 * bits - 1) / (2 * bits);
    if (to_records) {
        std::memcpy(packed, stream, std::size_t(s.width));
        std::memset(packed + s.width, 0, 16);
    }
    for (Index g = 0; g < groups; ++g) {
        std::uint64_t halves[2] = {};
        for (int h = 0; h < 2 && to_records; ++h) std::memcpy(halves + h, packed + (2 * g + h) * bits, 8);
        const Longs v = to_records ? unpack_sixteen(Longs{halves[0], halves[1]}, bits) : Longs{};
        std::memcpy(numbers + 16 * g, &v, 16);
    }
    for (const BitRun* r = s.runs; r < s.runs + s.run_count; ++r) {
        if (to_records)
            or_fields(numbers + r->number, r->stride, r->place, record + r->byte, 1, r->shift, r->width, r->count);
        else or_fields(record + r->byte, 1, r->shift, numbers + r->number, r->stride, r->place, r->width, r->count);
    }
    if (to_records) return;
    for (Index g = 0; g < groups; ++g) {
        Longs v;
        std::memcpy(&v, numbers + 16 * g, 16);
        v = pack_sixteen(v, bits);
        const std::uint64_t halves[] = {v[0], v[1]};
        for (int h = 0; h < 2; ++h) std::memcpy(packed + (2 * g + h) * bits, halves + h, 8);
    }
    std::memcpy(stream, packed, std::size_t(s.width));
}

}  // namespace

bool move_bits(const Pool& pool, const Scattered& s, bool to_records) {
    if (s.bits < 1 || s.bits > 8 || s.width * 8 % s.bits || s.width * 8 / s.bits > kMostNumbers) return false;
    const auto fits = [&](const BitRun& r) {
        return std::min({r.byte, r.shift, r.number, r.place}) >= 0 && std::min({r.count, r.width, r.stride}) > 0 &&
               Index(r.byte) + r.count <= s.size && Index(r.shift) + r.width <= 8 &&
               Index(r.place) + r.width <= s.bits && r.number + Index(r.count - 1) * r.stride < s.width * 8 / s.bits;
    };
    if (!std::all_of(s.runs, s.runs + s.run_count, fits)) return false;
    for_each_row(pool, s.count, s.size, [&](Index index) { move_bits_of(s, index, to_records); });
    return true;
}

bool move_records(const Pool& pool, const Records& r, bool to_records) {
    return move_if_of<2, 32, 0>(pool, r, to_records) || move_if_of<2, 16, 16>(pool, r, to_records) ||
           move_if_of<1, 16, 16>(pool, r, to_records) || move_if_of<4, 32, 8>(pool, r, to_records);
}

void copy_codes(const Pool& pool, const Operand& from, const Operand& to) {
    const Index bits = to.element.bits;
    for_each_row(pool, to.rows, to.columns * bits / 8, [&](Index row) {
        copy_bits(row_of(from, row), from.start * bits, row_of(to, row), to.start * bits, to.columns * bits);
    });
}

void take_columns(const Pool& pool, const Array& from, const Array& to, Index rows, const Index* index, Index columns,
                  Index size) {
    std::vector<Run> runs;
    for (Index c = 0; c < columns; ++c) {
        if (runs.empty() || runs.back().source != index[c]) runs.push_back({index[c], c, c});
        ++runs.back().end;
    }
    const auto fill = size == 1 ? fill_runs<Byte> : size == 2 ? fill_runs<std::uint16_t> : fill_runs<std::uint32_t>;
    for_each_row(pool, rows, columns * size,
                 [&](Index row) { fill(runs, from.data + row * from.stride[0], to.data + row * to.stride[0]); });
}

void write_tiles(const Pool& pool, const Array& rows, const Array& tiles, Index bands, Index across, Index size) {
    const auto write = size == 1    ? write_band<1>
                       : size == 4  ? write_band<4>
                       : size == 8  ? write_band<8>
                       : size == 16 ? write_band<16>
                                    : write_band<0>;
    for_each_row(pool, bands, 64 * across * size, [&](Index band) {
        write(rows.data + 32 * band * rows.stride[0], rows.stride[0], tiles.data + band * across * tiles.stride[0],
              tiles.stride[0], across, size);
    });
}

}  // namespace bt
