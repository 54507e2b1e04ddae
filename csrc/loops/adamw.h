// One step of AdamW on quantized moments, in one pass over memory.
//
// A block's new scales depend on all its new moments. So a first loop decodes and updates the moments, and leaves them
// in the L1 cache. A second loop updates the parameter and encodes them, which hides the latency of the root and the
// division. The elements are mu-law codes: a code is the leading bits of the float32 `magnitude + bias`, so that
// neither loop needs a table or a search.
#pragma once

#include "../adamw.h"
#include "noise.h"

namespace bt::BT_ISA {
namespace {

constexpr int kCodeRun = 4 * kLanes;     // the codes that fill a vector, at one per byte
constexpr Index kAdamTask = 128;         // blocks
constexpr float kLeastPeak = 0x1p-100f;  // keeps decaying moments clear of subnormal numbers, which are slow
static_assert(kMaxMomentBlock % kCodeRun == 0);

// The first moment has a sign bit and the value zero, and the second has neither.
template <int Bits>
struct MomentCodes {
    static constexpr int kMantissa = Bits == 8 ? 4 : 1;
    static constexpr int kShift = 23 - kMantissa;
    static constexpr int kOne = 0x3F800000;
    static constexpr float kStep = 1.0f / (1 << kMantissa);
    static constexpr float kBias[2] = {1, 1 - kStep};
    static constexpr float kTop[2] = {(2 - kStep) * (1 << ((1 << (Bits - 1 - kMantissa)) - 1)) - kBias[0],
                                      (2 - kStep) * (1 << ((1 << (Bits - kMantissa)) - 1)) - kBias[1]};

    // Returns the codes at one per byte, in its high bits.
    static BT_INLINE const Byte* unpack(const Byte* codes, Index count, Byte* buffer) {
        if constexpr (Bits == 8) return codes;
        for (Index i = 0; i < count; i += kCodeRun) {
            Words x = Words(widen<std::uint16_t>(codes + i / 2));
            x = (x | x << 8) & 0x00FF00FF;
            store(buffer + i, (x << 4 | x << 8) & 0xF0F0F0F0);
        }
        return buffer;
    }

    // Stores codes that are in the low bits of their bytes.
    static BT_INLINE void pack(Byte* to, Words x) {
        if constexpr (Bits == 8) return store(to, x);
        x = (x | x >> 4) & 0x00FF00FF;
        narrow<std::uint16_t>(to, Ints((x | x >> 8) & 0xFFFF));
    }

    static BT_INLINE Floats first(const Byte* unpacked) {
        const Words code = Words(widen<std::int8_t>(unpacked));
        const Floats magnitude = Floats(((code & 0x7F) << (kShift + Bits - 8)) + kOne) - kBias[0];
        return Floats(Words(magnitude) | (code & 0x80000000));
    }

    static BT_INLINE Floats second(const Byte* unpacked) {
        return Floats((widen<Byte>(unpacked) << (kShift + Bits - 8)) + kOne) - kBias[1];
    }

    // Encodes kCodeRun values of each moment. Noise that is added below the last bit of the code carries into it with
    // the probability that makes the rounding unbiased.
    static BT_INLINE void encode(const float* m, const float* v, const Floats* inverse, const std::uint16_t* noise,
                                 Byte* m_codes, Byte* v_codes) {
        Ints signs[4], magnitudes[4], seconds[4];
        BT_UNROLL
        for (int i = 0; i < 4; ++i) {
            const Ints carry =
                (load_noise(noise + i * kLanes) << (kShift - kNoiseBits)) + ((1 << (kShift - kNoiseBits - 1)) - kOne);
            signs[i] = load<Ints>(m + i * kLanes);
            magnitudes[i] = (Ints(abs(Floats(signs[i])) * inverse[0] + kBias[0]) + carry) >> kShift;
            // Moved down by 128, so that saturation turns the values below the smallest code into that code.
            seconds[i] = ((Ints(load<Floats>(v + i * kLanes) * inverse[1] + kBias[1]) + carry) >> kShift) - 128;
        }
        pack(m_codes,
             Words(saturate_to_chars(magnitudes)) | (Words(saturate_to_chars(signs)) & 0x80808080) >> (8 - Bits));
        pack(v_codes, Words(saturate_to_chars(seconds)) ^ 0x80808080);
    }
};

template <int Distance = kLanes / 2>
BT_INLINE std::uint32_t max_lane(Words v) {
    if constexpr (Distance == 0) return v[0];
    else return max_lane<Distance / 2>(max(v, pick<Swapped<Distance>>(v, v)));
}

struct AdamBlock {
    Byte* parameter;
    const Byte* gradient;
    Byte* codes[2];
    Index count;
    Index number;  // its place among the scales
};

struct alignas(64) BlockMoments {
    float m[kMaxMomentBlock], v[kMaxMomentBlock];
};

// Copies the moments with zeros wherever one is not finite, so that it cannot spoil the scales of its neighbours.
inline void drop_nonfinite(const BlockMoments& from, Index count, BlockMoments& to, std::uint32_t* peaks) {
    peaks[0] = peaks[1] = 0;
    BT_ROLLED
    for (Index i = 0; i < count; ++i) {
        const bool is_sound = is_finite(from.m[i]) && is_finite(from.v[i]) && from.v[i] >= 0;
        to.m[i] = is_sound ? from.m[i] : 0;
        to.v[i] = is_sound ? from.v[i] : 0;
        peaks[0] = max(peaks[0], load<std::uint32_t>(to.m + i) & 0x7FFFFFFF);
        peaks[1] = max(peaks[1], load<std::uint32_t>(to.v + i) & 0x7FFFFFFF);
    }
}

template <Number Type>
BT_INLINE void prefetch_run(const Byte* at) {
    BT_UNROLL
    for (int byte = 0; byte < kCodeRun * Tag<Type>::size; byte += 64) prefetch_ahead(at + byte);
}

// The block's length must be a multiple of kCodeRun. `noise` is that of its elements.
template <Number Type, int Bits>
void update_block(const AdamStep& step, const AdamTensor& tensor, const AdamBlock& block, const std::uint16_t* noise) {
    using Codes = MomentCodes<Bits>;
    constexpr int kSize = Tag<Type>::size;
    // Local copies, which the stores below cannot alias.
    const Index count = block.count;
    Byte* const parameter = block.parameter;
    const Byte* const gradient = block.gradient;
    Byte* const codes[] = {block.codes[0], block.codes[1]};

    alignas(64) Byte unpacked[2][kMaxMomentBlock];
    const Byte* const m_codes = Codes::unpack(codes[0], count, unpacked[0]);
    const Byte* const v_codes = Codes::unpack(codes[1], count, unpacked[1]);
    const float m_scale = tensor.scale[0][block.number] * step.beta1, gain1 = step.gain1;
    const float v_scale = tensor.scale[1][block.number] * step.beta2, gain2 = step.gain2;
    BlockMoments exact, sound;
    Words m_peak{}, v_peak{};  // the bits of magnitudes are in their order, with infinity and NaN on top
    for (Index run = 0; run < count; run += kCodeRun) {
        prefetch_run<Type>(gradient + run * kSize);
        BT_UNROLL
        for (int lane = 0; lane < kCodeRun; lane += kLanes) {
            const Index i = run + lane;
            const Floats g = load_vector<Type>(gradient + i * kSize);
            const Floats m = Codes::first(m_codes + i) * m_scale + g * gain1;
            const Floats v = Codes::second(v_codes + i) * v_scale + g * g * gain2;
            store(exact.m + i, m);
            store(exact.v + i, v);
            m_peak = max(m_peak, Words(abs(m)));
            v_peak = max(v_peak, Words(v));
        }
    }

    std::uint32_t peaks[] = {max_lane(m_peak), max_lane(v_peak)};
    const bool is_sound = max(peaks[0], peaks[1]) < 0x7F800000;
    if (!is_sound) drop_nonfinite(exact, count, sound, peaks);
    const BlockMoments& kept = is_sound ? exact : sound;
    Floats inverse[2];
    BT_UNROLL
    for (int k = 0; k < 2; ++k) {
        float peak = max(load<float>(peaks + k), kLeastPeak);
        if (tensor.peaks) {
            float& shared = tensor.peaks[k * tensor.rows * tensor.axis.blocks + block.number];
            peak = shared = max(peak, shared);
        }
        // A little too small, so that no rounding error lifts the peak above the largest code.
        inverse[k] = splat(Codes::kTop[k] * 0x1.fffff8p-1f / peak);
        if (!step.measures) tensor.scale[k][block.number] = peak / Codes::kTop[k];
    }
    if (step.measures) return;

    const float decay = step.decay, rate = step.rate, epsilon = step.epsilon;
    for (Index run = 0; run < count; run += kCodeRun) {
        prefetch_run<Type>(parameter + run * kSize);
        BT_UNROLL
        for (int lane = 0; lane < kCodeRun; lane += kLanes) {
            const Index i = run + lane;
            const Floats change = load<Floats>(exact.m + i) * rate / (square_root(load<Floats>(exact.v + i)) + epsilon);
            const Floats value = load_vector<Type>(parameter + i * kSize) * decay - change;
            if constexpr (Type == Number::bfloat16) {
                // A NaN here has come from bfloat16 or from the processor, so its low bits are clear and cannot carry.
                narrow<std::uint16_t>(parameter + i * kSize, Ints(Words(Ints(value) + load_noise(noise + i)) >> 16));
            } else {
                store_vector<Type>(parameter + i * kSize, value);
            }
        }
        const Index byte = run * Bits >> 3;
        Codes::encode(kept.m + run, kept.v + run, inverse, noise + run, codes[0] + byte, codes[1] + byte);
    }
}

// A block of any length, which starts `lead` codes into a byte, goes through copies that are padded with zeros.
// Padding has the smallest moments that a block can have, so it does not change the peaks. `first` is the index of
// the first element in the whole tensor.
template <Number Type, int Bits>
void update_padded(const AdamStep& step, const AdamTensor& tensor, const AdamBlock& block, Index first, Index lead) {
    constexpr int kSize = Tag<Type>::size;
    alignas(64) Byte parameter[kMaxMomentBlock * kSize], gradient[kMaxMomentBlock * kSize], codes[2][kMaxMomentBlock];
    alignas(64) std::uint16_t noise[kMaxMomentBlock + kPairSlack] = {};
    const Index end = lead + block.count, padded = round_up(end, kCodeRun), bytes = divide_up(end * Bits, 8);
    const auto stage = [](Byte* to, Index room, Index offset, const Byte* from, Index size) {
        __builtin_memset(to, 0, room);
        __builtin_memcpy(to + offset, from, size);
    };
    const auto clear_spare_bits = [&](Byte* staged) {
        if (lead) staged[0] &= 0xF0;
        if (end * Bits % 8) staged[bytes - 1] &= 0x0F;
    };
    stage(parameter, padded * kSize, lead * kSize, block.parameter, block.count * kSize);
    stage(gradient, padded * kSize, lead * kSize, block.gradient, block.count * kSize);
    for (int k = 0; k < 2; ++k) {
        stage(codes[k], padded, 0, block.codes[k], bytes);
        clear_spare_bits(codes[k]);
    }
    fill_noise(tensor.seed, first, 1, block.count, Bounded<std::uint16_t>(noise) + lead);
    update_block<Type, Bits>(step, tensor, {parameter, gradient, {codes[0], codes[1]}, padded, block.number}, noise);
    if (step.measures) return;
    __builtin_memcpy(block.parameter, parameter + lead * kSize, block.count * kSize);
    for (int k = 0; k < 2; ++k) {
        clear_spare_bits(codes[k]);
        __builtin_memcpy(block.codes[k], codes[k], bytes);
    }
}

// The blocks from `begin` to `end`, counted through all rows.
template <Number Type, int Bits>
void update_blocks(const AdamStep& step, const AdamTensor& tensor, Index begin, Index end) {
    const Axis axis = tensor.axis;
    const Index start = Bits == 4 ? axis.phase % 2 : 0, row_bytes = divide_up((start + axis.size) * Bits, 8);
    Index row = begin / axis.blocks, place = begin % axis.blocks;
    for (Index number = begin; number < end; ++number, ++place) {
        if (place == axis.blocks) place = 0, ++row;
        if (step.measures && place > 0 && place < axis.blocks - 1) continue;
        const Index column = max<Index>(place * axis.block - axis.phase, 0);
        const Index element = row * axis.size + column, byte = row * row_bytes + (start + column) * Bits / 8;
        const AdamBlock block{tensor.parameter + element * Tag<Type>::size,
                              tensor.gradient + element * Tag<Type>::size,
                              {tensor.codes[0] + byte, tensor.codes[1] + byte},
                              min((place + 1) * axis.block - axis.phase, axis.size) - column,
                              number};
        const Index first = tensor.row_index ? tensor.row_index[row] + column : element;
        const Index lead = place ? 0 : start;
        if (lead || block.count % kCodeRun) {
            update_padded<Type, Bits>(step, tensor, block, first, lead);
        } else {
            alignas(64) std::uint16_t noise[kMaxMomentBlock + kPairSlack];
            fill_noise(tensor.seed, first, 1, block.count, noise);
            prefetch_ahead(block.codes[0], 1024), prefetch_ahead(block.codes[1], 1024);
            update_block<Type, Bits>(step, tensor, block, noise);
        }
    }
}

template <int Bits>
void update_tensor(const AdamStep& step, const AdamTensor& tensor, Index begin, Index end) {
    if (tensor.type == Number::float32) update_blocks<Number::float32, Bits>(step, tensor, begin, end);
    else if (tensor.type == Number::bfloat16) update_blocks<Number::bfloat16, Bits>(step, tensor, begin, end);
    else update_blocks<Number::float16, Bits>(step, tensor, begin, end);
}

// Tasks are runs of the blocks of all tensors, so that threads wake once, and share large and small tensors alike.
inline void adamw(const Pool& pool, const AdamStep& step) {
    const Scratch scratch((step.count + 1) * sizeof(Index));
    Index* const firsts = static_cast<Index*>(scratch.data);  // the number of blocks before each tensor
    firsts[0] = 0;
    for (Index i = 0; i < step.count; ++i)
        firsts[i + 1] = firsts[i] + step.tensors[i].rows * step.tensors[i].axis.blocks;

    const auto run = [&](Index task) {
        const Index begin = task * kAdamTask, end = begin + kAdamTask;
        Index i = 0;  // becomes the last tensor that starts no later than the task
        for (Index above = step.count; above - i > 1;) {
            const Index middle = (i + above) / 2;
            (firsts[middle] <= begin ? i : above) = middle;
        }
        for (; i < step.count && firsts[i] < end; ++i) {
            const Index from = max(begin, firsts[i]) - firsts[i], to = min(end, firsts[i + 1]) - firsts[i];
            if (from < to) (step.bits == 8 ? update_tensor<8> : update_tensor<4>)(step, step.tensors[i], from, to);
        }
    };
    run_tasks(
        pool, divide_up(firsts[step.count], kAdamTask),
        [](const void* context, Index task, int) { (*static_cast<decltype(&run)>(context))(task); }, &run);
}

}  // namespace
}  // namespace bt::BT_ISA
