// Stack buffers, and the slack that lets loops ignore the end of their data.
//
// Note [Buffer slack]
// A loop that works in whole vectors needs no masks and no scalar tail, but it reads or writes a little past the last
// element. That is allowed only in the kernels' own buffers, never in a caller's tensor. Each such overrun has a
// constant below. A function that overruns takes a Bounded pointer, and states its needs with BT_ASSERT_ROOM.
// AddressSanitizer could not replace these assertions, because most buffers are members of larger objects.
#pragma once

#include "../debug.h"
#include "../isa/active.h"

namespace bt::BT_ISA {
namespace {

// The number of elements that a loop handles at a time, so that its buffers stay in the L1 cache.
constexpr int kChunk = 1024;

// The most elements past the last one that are touched by...
constexpr int kVectorSlack = kLanes;    // a loop over whole vectors,
constexpr int kPairSlack = 2 * kLanes;  // a loop over pairs of vectors, such as the decoder,
constexpr int kSpreadSlack = 16;        // and `spread`, which fills at least 16 elements at a time.

// The slack of a Buffer. It is the same for all sets, and keeps the size a multiple of a cache line.
constexpr int kBufferSlack = 128;

static_assert(kLanes <= kMaxLanes && kVectorSlack <= kSpreadSlack);
static_assert(kBufferSlack >= kPairSlack && kBufferSlack >= kSpreadSlack);
static_assert(kChunk % (8 * kLanes) == 0, "a full chunk must need no slack in any loop");

// A chunk and its slack, not initialized.
template <class T>
struct alignas(64) Buffer {
    static constexpr Index kSize = kChunk + kBufferSlack;

    T data[kSize];
    BT_INLINE operator T*() { return data; }
};

#ifdef BT_DEBUG
// A pointer that knows how many elements follow it. In a release build it is a plain pointer.
template <class T>
class Bounded {
  public:
    Bounded(T* data, Index room) : data_(data), room_(room) {}
    Bounded(Buffer<std::remove_const_t<T>>& buffer) : Bounded(buffer.data, buffer.kSize) {}
    template <std::size_t Size>
    Bounded(T (&array)[Size]) : Bounded(array, Size) {}
    template <class Mutable>
    Bounded(Bounded<Mutable> other) : Bounded(other, other.room()) {}

    Index room() const { return room_; }
    operator T*() const { return data_; }

    template <class Integer>
    Bounded operator+(Integer count) const {
        BT_ASSERT(0 <= count && count <= room_);
        return {data_ + count, room_ - count};
    }
    void operator+=(Index count) { *this = *this + count; }

  private:
    T* data_;
    Index room_;
};

template <class T>
Bounded<T> bounded(T* data, Index room) {
    return {data, room};
}
#else
template <class T>
using Bounded = T*;

template <class T>
BT_INLINE T* bounded(T* data, Index) {
    return data;
}
#endif

// Asserts that `count` elements from a Bounded pointer may be read and written.
#define BT_ASSERT_ROOM(pointer, count) BT_ASSERT((count) <= (pointer).room())

}  // namespace
}  // namespace bt::BT_ISA
