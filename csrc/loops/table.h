// Finding the nearest entry of a table element, or a random one of the two nearest, for a vector of values.
//
// The entries are sorted, and a value passes every midpoint that lies below it. A tie goes to the lower entry, and
// equal entries to the first code, as in the reference backend's `nearest_in_table`.
#pragma once

#include "numbers.h"

namespace bt::BT_ISA {
namespace {

class SortedTable {
  public:
    explicit SortedTable(const Element& element) {
        const int size = element.kind == Element::table ? 1 << element.bits : 0;
        for (int code = 0; code < size; ++code) {
            const float value = element.values[code];
            int place = 0;
            while (place < count_ && values_[place] < value) ++place;
            if (place < count_ && values_[place] == value) continue;
            for (int i = count_++; i > place; --i) values_[i] = values_[i - 1], codes_[i] = codes_[i - 1];
            values_[place] = value, codes_[place] = code;
        }
        // Short tables are filled up with entries that no value reaches, so that one unrolled loop serves them.
        for (int i = 1; i < (size ? max(count_, kShort) : 0); ++i) {
            midpoints_[i] = i < count_ ? (values_[i - 1] + values_[i]) * 0.5f : __builtin_inff();
            if (i >= count_) values_[i] = 0, codes_[i] = 0;
        }
        for (int i = 0; i < (size ? max(count_, kShort) : 0); ++i) {
            starts_[i] = i + 1 < count_ ? values_[i] : kNan;
            gaps_[i] = i + 1 < count_ ? values_[i + 1] - values_[i] : kNan;
            float_codes_[i] = float(codes_[i]);
        }
    }

    // The values must not be NaN.
    BT_INLINE Floats nearest_value(Floats v) const { return nearest<Floats>(v, values_); }
    BT_INLINE Ints nearest_code(Floats v) const { return nearest<Ints>(v, codes_); }

    // The code of one of the two entries around each value: the upper one if the value is more than the fraction
    // `uniform` of the way to it.
    BT_INLINE Ints random_code(Floats v, Floats uniform) const {
        Ints place{};
        BT_UNROLL
        for (int i = 1; i < kShort - 1; ++i) place -= v >= starts_[i];
        for (int i = kShort - 1; i < count_ - 1; ++i) place -= v >= starts_[i];
        place -= v - entry(starts_, place) > uniform * entry(gaps_, place);
        return truncate(entry(float_codes_, place));
    }

  private:
    static constexpr int kShort = 16;

    // A short table fits one or two wide vectors, and permuting those is faster than a gather.
    BT_INLINE Floats entry(const float* table, Ints place) const {
        if (2 * kLanes < kShort || count_ > kShort) return gather(table, place);
        const Ints first = permute(load<Ints>(table), place);
        if constexpr (kLanes == kShort) return Floats(first);
        else return Floats(place < kLanes ? first : permute(load<Ints>(table + kLanes), place));
    }

    template <class Vector, class T>
    BT_INLINE Vector nearest(Floats v, const T* entries) const {
        Vector result = splat(entries[0]);
        BT_UNROLL
        for (int i = 1; i < kShort; ++i) result = v > midpoints_[i] ? splat(entries[i]) : result;
        for (int i = kShort; i < count_; ++i) result = v > midpoints_[i] ? splat(entries[i]) : result;
        return result;
    }

    int count_ = 0;
    float values_[256], midpoints_[256];  // midpoint i lies between entries i - 1 and i
    int codes_[256];
    float starts_[256], gaps_[256], float_codes_[256];  // NaN where no interval starts at the entry
};

}  // namespace
}  // namespace bt::BT_ISA
