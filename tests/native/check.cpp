// Holds an instruction set to the portable one, which the Python tests hold to the reference. It needs no Python, so it
// also runs under qemu, through an emulation of AVX-512, and with sanitizers. Every buffer ends or starts at a guard
// page.
#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <cstring>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "../../csrc/adamw.h"
#include "../../csrc/element.h"
#include "../../csrc/sets.h"

using namespace bt;

namespace {

std::mt19937 generator(0);
Index below(Index n) { return Index(generator() % n); }
Index size_of(Number type) {
    return type == Number::float32 ? 4 : type == Number::bfloat16 || type == Number::float16 ? 2 : 1;
}

class Matrix {
  public:
    Matrix(Index rows, Index columns, Number type) : bytes(rows * columns * size_of(type)) {
        const Index page = sysconf(_SC_PAGESIZE), usable = (bytes + page) / page * page;
        length_ = usable + 2 * page;
        mapping_ = static_cast<Byte*>(mmap(nullptr, length_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
        mprotect(mapping_ + page, usable, PROT_READ | PROT_WRITE);
        array.data = mapping_ + page + (below(3) ? usable - bytes : 0), array.type = type;
        array.stride[1] = size_of(type), array.stride[0] = columns * size_of(type);
    }
    Matrix(const Matrix&) = delete;
    ~Matrix() { munmap(mapping_, length_); }

    bool operator==(const Matrix& other) const { return std::memcmp(array.data, other.array.data, bytes) == 0; }

    // Fills a part with random numbers of moderate size. A byte takes any value.
    void fill_part() {
        if (array.type == Number::float32 || array.type == Number::bfloat16) return randomize();
        for (Index byte = 0; byte < bytes; ++byte) array.data[byte] = Byte(below(8) ? below(256) : 0);
        for (Index byte = 1; array.type == Number::float16 && byte < bytes; byte += 2)
            array.data[byte] = (array.data[byte] & 0x87) | 0x20;
    }

    // Of float32 or bfloat16.
    float operator[](Index i) const {
        float value = 0;
        std::memcpy(reinterpret_cast<Byte*>(&value) + 4 - array.stride[1], array.data + i * array.stride[1],
                    array.stride[1]);
        return value;
    }

    void randomize() {
        std::normal_distribution<float> normal;
        for (Index byte = 0; byte < bytes; byte += array.stride[1]) {
            const float value = normal(generator);
            std::memcpy(array.data + byte, reinterpret_cast<const Byte*>(&value) + 4 - array.stride[1],
                        array.stride[1]);
        }
    }

    const Index bytes;
    Array array{};

  private:
    Byte* mapping_;
    Index length_;
};

Element small_float(int exponent_bits, int mantissa_bits) {
    const int bits = 1 + exponent_bits + mantissa_bits, bias = exponent_bits ? (1 << (exponent_bits - 1)) - 1 : -1;
    std::vector<float> values;
    for (int code = 0; code < 1 << bits; ++code) {
        const int magnitude = code & ((1 << (bits - 1)) - 1), exponent = magnitude >> mantissa_bits;
        const int mantissa = magnitude - ((exponent - (exponent > 0)) << mantissa_bits);
        const bool is_special = exponent == 31 || (bits == 8 && exponent_bits == 4 && magnitude == 127);
        const float value =
            is_special ? NAN : std::ldexp(float(mantissa), std::max(exponent, 1) - bias - mantissa_bits);
        values.push_back(code == magnitude ? value : -value);
    }
    return make_element(exponent_bits ? "float" : "magnitude", bits, exponent_bits, bias, 0, 1,
                        bits == 8 && exponent_bits == 4, values);
}

Element integer(int bits, int bias) {
    const int flip = bias == 128 ? 0x80 : 0;
    std::vector<float> values;
    for (int code = 0; code < 1 << bits; ++code) values.push_back(float((code ^ flip) - bias));
    return make_element("int", bits, 0, bias, flip, 1, false, values);
}

Element table(const std::vector<float>& values) {
    return make_element("table", __builtin_ctz(unsigned(values.size())), 0, 0, 0, 1, false, values);
}

// With `most`, the entries are integers up to that magnitude.
Element random_table(int bits, int most = 0) {
    std::vector<float> values;
    for (int code = 0; code < 1 << bits; ++code) {
        const float magnitude =
            most ? float(below(most + 1)) : std::uniform_real_distribution<float>(0.1f, 1)(generator);
        values.push_back(below(2) ? magnitude : -magnitude);
    }
    return table(values);
}

struct Format {
    Element element;
    Number scale;
    Rule rule;
};

const Format kQ8{integer(8, 128), Number::float16, Rule::ggml_absmax};
const std::vector<Format> kFormats{
    kQ8,
    {small_float(2, 1), Number::e8m0, Rule::power_of_two},
    {small_float(2, 1), Number::e4m3, Rule::two_level},
    {small_float(3, 2), Number::e8m0, Rule::power_of_two},
    {small_float(4, 3), Number::float32, Rule::absmax},
    {small_float(5, 2), Number::e8m0, Rule::power_of_two},
    {small_float(0, 1), Number::exponent, Rule::max_exponent},
    {small_float(0, 3), Number::exponent, Rule::max_exponent},
    {small_float(0, 7), Number::exponent, Rule::max_exponent},
    {integer(4, 8), Number::float16, Rule::ggml_signed},
    {integer(4, 8), Number::float32, Rule::asymmetric},
    {integer(3, 4), Number::bfloat16, Rule::symmetric},
    {integer(8, 0), Number::float32, Rule::asymmetric},
    {integer(4, 0), Number::float16, Rule::offset},
};

Axis axis(Index size, Index block, Index phase) {
    return {size, block, phase, size ? (size + phase - 1) / block + 1 : 0};
}

struct Quantized : Operand {
    Quantized(const Format& format, Axis down, Axis across, Index first) : Operand{} {
        element = format.element, rank = 2, rows = down.size, columns = across.size, start = first;
        grid[0] = down, grid[1] = across;
        for (int dim = 0; dim < 2; ++dim) outer_grid[dim] = axis(grid[dim].size, grid[dim].size + 1, 0);
        codes = add(rows, ((start + columns) * element.bits + 7) / 8, Number::uint8);
        codes_end = codes.data + parts[0]->bytes;
        scale = add(down.blocks, across.blocks, format.scale);
        if (format.rule == Rule::asymmetric)
            zero_point = add(down.blocks, across.blocks, element.min < 0 ? Number::int8 : Number::uint8);
        if (format.rule == Rule::offset) offset = add(down.blocks, across.blocks, format.scale);
        const float outer = 0.002f;
        if (format.rule == Rule::two_level) std::memcpy((outer_scale = add(1, 1, Number::float32)).data, &outer, 4);
    }

    Array add(Index down, Index across, Number type) {
        return parts.emplace_back(new Matrix(down, across, type))->array;
    }

    std::vector<std::unique_ptr<Matrix>> parts;
};

const Pool kPlain{nullptr, 1, false};

// Operands that are filled with random bytes, not by `quantize`: any element with any parts, on any outer grid.
struct RandomOperand : Quantized {
    RandomOperand(const Element& e, Number scale_type, Axis down, Axis across, Index first)
        : Quantized({e, scale_type, Rule::absmax}, down, across, first) {
        if (scale_type == Number::low_nibble) offset = scale, offset.type = Number::high_nibble;
        else if (below(e.kind == Element::integer ? 2 : 8) == 0) offset = add(down.blocks, across.blocks, scale_type);
        const Index runs[] = {1, 3, 8, 16, 16, 128}, run = runs[below(6)];
        outer_grid[0] = below(2) ? axis(rows, 1, 0) : below(2) ? axis(rows, 7, 2) : axis(rows, rows, 0);
        if (below(8) == 0) outer_grid[1] = axis(columns, 100, below(100));
        else if (below(6))
            outer_grid[1] =
                axis(columns, run * across.block, across.phase + (below(2) ? 0 : below(run)) * across.block);
        const Number type = below(3) ? Number::float16 : Number::float32;
        if (below(8)) outer_scale = add(outer_grid[0].blocks, outer_grid[1].blocks, type);
        else if (below(2)) outer_divisor = add(outer_grid[0].blocks, outer_grid[1].blocks, Number::float32);
        if (offset.data && outer_scale.data) outer_offset = add(outer_grid[0].blocks, outer_grid[1].blocks, type);
        for (const auto& part : parts) part->fill_part();
    }

    // The definition of a value, without any code of the kernels.
    float value(Index row, Index column) const {
        const Index bit = (start + column) * element.bits;
        int code = 0;
        for (int i = 0; i < element.bits; ++i)
            code |= (codes.data[row * codes.stride[0] + (bit + i) / 8] >> (bit + i) % 8 & 1) << i;
        const auto part = [&](const Array& array, const Axis* axes) {
            if (!array.data) return 1.0f;
            const Byte* const at = array.data + (row + axes[0].phase) / axes[0].block * array.stride[0] +
                                   (column + axes[1].phase) / axes[1].block * array.stride[1];
            if (array.type == Number::low_nibble) return float(*at & 15);
            if (array.type == Number::high_nibble) return float(*at >> 4);
            if (array.type == Number::uint8) return float(*at);
            if (array.type == Number::int8) return float(std::int8_t(*at));
            if (array.type == Number::float16)
                return std::ldexp(float(1024 + (at[1] & 3) * 256 + *at), (at[1] >> 2 & 31) - 25) *
                       (at[1] < 128 ? 1 : -1);
            float number;
            std::memcpy(&number, at, 4);
            return number;
        };
        const float scaled = element.values[code] *
                             (part(scale, grid) * part(outer_scale, outer_grid) / part(outer_divisor, outer_grid));
        return offset.data ? scaled + part(offset, grid) * part(outer_offset, outer_grid) : scaled;
    }
};

bool products_agree(const Kernels& kernels, const Pool& pool, const Quantized& weight, const Matrix& decoded) {
    const Index batches[] = {1, 1, 2, 3, 7, 9, 19, 45};
    Product p;
    p.weight = &weight, p.transposed = below(4) == 0, p.alpha = p.beta = 1, p.m = batches[below(8)];
    p.n = p.transposed ? weight.columns : weight.rows, p.k = p.transposed ? weight.rows : weight.columns;
    if (p.n == 0) return true;
    const bool is_quantized = below(2), is_short = below(2);
    const Number type = is_short ? Number::bfloat16 : Number::float32;
    Matrix x(p.m, p.k, is_quantized ? Number::float32 : type), out(p.m, p.n, type), bias(p.m, p.n, type);
    x.randomize(), bias.randomize();
    const Index block = below(4) ? 32 : 16 << below(6);
    const Quantized rounded(kQ8, axis(p.m, 1, 0), axis(p.k, block, below(2) ? 0 : weight.grid[1].phase % block), 0);
    if (is_quantized && p.k) {
        portable::kernels.quantize(kPlain, x.array, rounded, kQ8.rule, 0, {}, nullptr);
        portable::kernels.dequantize(kPlain, rounded, nullptr, p.m, x.array);
        p.quantized_x = &rounded;
    }
    p.x = x.array, p.out = out.array, p.bias = bias.array;
    kernels.matmul(pool, p);
    for (Index i = 0; i < p.m * p.n; ++i) {
        double sum = bias[i], energy = sum * sum;
        for (Index k = 0; k < p.k; ++k) {
            const double term =
                double(x[i / p.n * p.k + k]) * decoded[p.transposed ? k * p.n + i % p.n : i % p.n * p.k + k];
            sum += term, energy += term * term + 1e-2;
        }
        if (!(std::abs(out[i] - sum) <= (is_short ? 0.02 : 1e-5) * (std::sqrt(energy) + std::abs(sum)))) return false;
    }
    return true;
}

// What went wrong, or null.
const char* try_one(const Kernels& kernels, bool has_bfloat16) {
    const Format& format = kFormats[below(Index(kFormats.size()))];
    const Index blocks[] = {1, 7, 16, 16, 32, 32, 32, 48, 128, 4096}, block = blocks[below(10)],
                height = below(4) ? 1 : 5;
    const Index rows = below(20) ? 1 + below(70) : 0, columns = below(3)   ? below(300)
                                                                : below(2) ? 32 * below(40)
                                                                           : below(1200);
    const Index phase = below(2) ? 0 : below(block), start = phase * format.element.bits % 8 ? phase % 8 : 0;
    const Axis down = axis(rows, height, below(height)), across = axis(columns, block, phase);
    const Quantized expected(format, down, across, format.element.bits == 4 ? start % 2 : start),
        actual(format, down, across, expected.start);
    const Pool pool{nullptr, 1 + int(below(3)), has_bfloat16 && below(2)};
    Matrix values(rows, columns, below(2) ? Number::float32 : Number::bfloat16),
        decoded(rows, columns, Number::float32);
    values.randomize();
    if (values.bytes) {
        const bool is_byte = size_of(format.scale) == 1;
        const Move moves[] = {{0.9f, 0, false, -1}, {1, is_byte ? 0.0f : 1, true, 1}};
        const std::vector<float> importance(columns + kImportanceSlack, 0.5f);
        const Search search{moves, below(3) ? 0 : 2, importance.data()};
        const Noise placed{generator(), (Index(1) << 32) - below(2000), {columns + below(2), 1 + below(2)}};
        const Noise* const noise = below(2) ? &placed : nullptr;
        const Rule rule = search.count || below(2) ? format.rule : Rule::cover;
        Array source = values.array;
        if (rows >= kMaxLanes && !below(3)) {  // reads the same memory as a transposed matrix
            source.stride[0] = values.array.stride[1];
            source.stride[1] = rows * source.stride[0];
        }
        portable::kernels.quantize(kPlain, source, expected, rule, 0, search, noise);
        kernels.quantize(pool, source, actual, rule, 0, search, noise);
        for (std::size_t i = 0; i < actual.parts.size(); ++i) {
            if (!(*actual.parts[i] == *expected.parts[i])) return "quantize";
        }
        if (kernels.amax(pool, values.array, rows * columns) !=
            portable::kernels.amax(kPlain, values.array, rows * columns))
            return "amax";
        for (const Number type : {Number::float32, Number::bfloat16, Number::float16}) {
            const Matrix ours(rows, columns, type), theirs(rows, columns, type);
            kernels.dequantize(pool, actual, nullptr, rows, ours.array);
            portable::kernels.dequantize(kPlain, expected, nullptr, rows, theirs.array);
            if (!(ours == theirs)) return "dequantize";
        }
        portable::kernels.dequantize(kPlain, expected, nullptr, rows, decoded.array);
    }
    return products_agree(kernels, pool, actual, decoded) && products_agree(kernels, pool, actual, decoded) ? nullptr
                                                                                                            : "matmul";
}

const char* try_random_operand(const Kernels& kernels, bool has_bfloat16) {
    static const std::vector<Element> elements{
        integer(2, 0),         integer(3, 4),        integer(4, 0),        integer(5, 0),       integer(5, 16),
        integer(6, 32),        integer(7, 64),       integer(8, 128),      small_float(2, 3),   small_float(3, 2),
        small_float(2, 1),     random_table(2, 100), random_table(3, 127), random_table(4, 12), random_table(4, 127),
        random_table(4, 9000), random_table(6, 127), random_table(2),      random_table(4),     random_table(5),
        random_table(8),
    };
    const Element& element = elements[below(Index(elements.size()))];
    const Number types[] = {Number::int8, Number::uint8, Number::low_nibble, Number::float16, Number::float32};
    const Index blocks[] = {1, 7, 16, 16, 16, 32, 32, 32, 64, 4096}, block = blocks[below(10)];
    const Index rows = 1 + below(50), columns = below(2) ? 256 * (1 + below(5)) : 1 + below(1200),
                phase = below(3) ? 0 : below(block);
    const RandomOperand weight(element, types[below(5)], axis(rows, 1, 0), axis(columns, block, phase), phase % 8);
    const Pool pool{nullptr, 1 + int(below(3)), has_bfloat16 && below(2)};
    const Matrix decoded(rows, columns, Number::float32);
    kernels.dequantize(pool, weight, nullptr, rows, decoded.array);
    for (Index i = 0; i < rows * columns; ++i) {
        const float expected = weight.value(i / columns, i % columns);
        if (std::memcmp(&expected, decoded.array.data + 4 * i, 4) != 0) return "dequantize of random parts";
    }
    return products_agree(kernels, pool, weight, decoded) && products_agree(kernels, pool, weight, decoded)
               ? nullptr
               : "matmul of random parts";
}

// The rows of a matrix as [batch, groups, tokens, size], with one block or one entry of a part for each row.
Array in_four_dims(Array array, Index groups, Index tokens) {
    const Index row = array.stride[0], column = array.stride[1];
    array.stride[0] = groups * tokens * row, array.stride[1] = tokens * row, array.stride[2] = row,
    array.stride[3] = column;
    return array;
}

// Keys or values, dense or in any format. `decoded` has the numbers that they stand for.
struct RandomStates : States {
    RandomStates(Index batch, Index groups, Index total, Index size)
        : tokens(total + below(3)),
          decoded(batch * groups * tokens, size, below(2) ? Number::float32 : Number::bfloat16),
          exact(batch * groups * tokens, size, Number::float32) {
        const Index rows = batch * groups * tokens, blocks[] = {7, 16, 32, 32, 32, 32, 64, 4096},
                    block = blocks[below(8)];
        first = tokens - total;
        decoded.randomize();
        dense = in_four_dims(decoded.array, groups, tokens);
        if (below(4) == 0) return;
        const Format& format = kFormats[below(3) == 0 ? 0 : below(2) ? 9 : below(Index(kFormats.size()))];
        matrix.reset(
            new Quantized(format, axis(rows, 1, 0), axis(size, block, below(6) ? 0 : below(block)), below(8) == 0));
        portable::kernels.quantize(kPlain, decoded.array, *matrix, format.rule, 0, {}, nullptr);
        portable::kernels.dequantize(kPlain, *matrix, nullptr, rows, exact.array);
        operand = *matrix, operand.rank = 4, quantized = &operand;
        operand.grid[3] = operand.grid[1], operand.outer_grid[3] = operand.outer_grid[1];
        const Index sizes[] = {batch, groups, tokens};
        for (int dim = 0; dim < 3; ++dim)
            operand.grid[dim] = axis(sizes[dim], 1, 0), operand.outer_grid[dim] = axis(sizes[dim], sizes[dim], 0);
        for (Array* part : {&operand.codes, &operand.scale, &operand.zero_point, &operand.offset, &operand.outer_scale})
            *part = in_four_dims(*part, groups, tokens);
    }

    float at(Index head, Index token, Index c, Index size) const {
        return (quantized ? exact : decoded)[(head * tokens + first + token) * size + c];
    }

    const Index tokens;
    Matrix decoded, exact;
    std::unique_ptr<Quantized> matrix;
    Operand operand;
};

const char* try_attention(const Kernels& kernels) {
    const auto any_size = [] { return below(3) ? 32 * (1 + below(3)) : 1 + below(70); };
    Attention a;
    a.batch = 1 + (below(4) == 0), a.groups = 1 + below(2), a.heads = a.groups * (1 + below(5));
    a.length = below(2) ? 1 : 1 + below(below(4) ? 5 : 40),
    a.total = 1 + below(a.length < 4 && below(3) == 0 ? 1100 : 140);
    a.key_size = any_size(), a.value_size = any_size();
    const Index rows = a.batch * a.heads * a.length;
    const RandomStates keys(a.batch, a.groups, a.total, a.key_size), values(a.batch, a.groups, a.total, a.value_size);
    Matrix query(rows, a.key_size, below(2) ? Number::float32 : Number::bfloat16),
        out(rows, a.value_size, Number::float32);
    Matrix log_sum(rows, 1, Number::float32), sinks(1, a.heads, Number::float32);
    const Number mask_types[] = {Number::uint8, Number::float32, Number::bfloat16};
    Matrix mask(rows, a.total, mask_types[below(3)]);
    query.randomize(), sinks.randomize(), mask.fill_part();
    a.keys = keys, a.values = values, a.query = in_four_dims(query.array, a.heads, a.length);
    a.out = in_four_dims(out.array, a.heads, a.length), a.log_sum = in_four_dims(log_sum.array, a.heads, a.length);
    a.mask = below(3) ? Array{} : in_four_dims(mask.array, a.heads, a.length);
    a.scale = 0.2f, a.softcap = below(4) ? 0 : 2, a.is_causal = below(3),
    a.diagonal = below(4) ? a.total - a.length : below(20) - 10;
    a.window = a.is_causal && below(3) == 0 ? 1 + below(100) : 0;
    a.sinks = below(3) ? nullptr : reinterpret_cast<const float*>(sinks.array.data);
    kernels.attention({nullptr, 1 + int(below(3)), false}, a);
    for (Index r = below(std::min<Index>(rows, 4)); r < rows; r += 1 + below(1 + rows / 4)) {
        const Index head = r / a.length / (a.heads / a.groups), last = r % a.length + a.diagonal;
        double weight = a.sinks ? std::exp(a.sinks[r / a.length % a.heads]) : 0;
        std::vector<double> mixed(a.value_size);
        for (Index j = 0; j < a.total; ++j) {
            if (a.is_causal && (j > last || (a.window && j <= last - a.window))) continue;
            if (a.mask.data && a.mask.type == Number::uint8 && !a.mask.data[r * a.total + j]) continue;
            double score = 0;
            for (Index c = 0; c < a.key_size; ++c)
                score += double(query[r * a.key_size + c]) * keys.at(head, j, c, a.key_size) * a.scale;
            if (a.softcap) score = a.softcap * std::tanh(score / a.softcap);
            const double share =
                std::exp(a.mask.data && a.mask.type != Number::uint8 ? score + mask[r * a.total + j] : score);
            weight += share;
            for (Index c = 0; c < a.value_size; ++c) mixed[c] += share * values.at(head, j, c, a.value_size);
        }
        if (!(weight ? std::abs(log_sum[r] - std::log(weight)) < 2e-5 : log_sum[r] == -INFINITY))
            return "the log-sum of attention";
        for (Index c = 0; c < a.value_size; ++c) {
            if (!(std::abs(out[r * a.value_size + c] - (weight ? mixed[c] / weight : 0)) < 2e-5)) return "attention";
        }
    }
    return nullptr;
}

const char* try_adamw(const Kernels& kernels) {
    const int bits = below(2) ? 8 : 4;
    const Number type = below(2) ? Number::float32 : Number::bfloat16;
    const Index rows = 1 + below(3), size = below(2) ? 64 * (1 + below(5)) : 1 + below(300);
    const Index block = below(2) ? kMaxMomentBlock : 2 * (1 + below(64)), phase = below(2) ? 0 : below(block);
    const Axis axis{size, block, phase, (size + phase - 1) / block + 1};
    const Index width = bits == 8 ? size : (phase % 2 + size + 1) / 2;
    const auto before = generator;
    std::vector<Byte> results[2];
    for (const Kernels* each : {&kernels, &portable::kernels}) {
        generator = before;
        Matrix parameter(rows, size, type), gradient(rows, size, type);
        Matrix m(rows, width, Number::uint8), v(rows, width, Number::uint8);
        Matrix m_scale(rows, axis.blocks, Number::float32), v_scale(rows, axis.blocks, Number::float32);
        Matrix peaks(2 * rows, axis.blocks, Number::float32);
        const auto floats = [](Matrix& matrix) { return reinterpret_cast<float*>(matrix.array.data); };
        const AdamTensor tensor{type,
                                parameter.array.data,
                                gradient.array.data,
                                rows,
                                axis,
                                {m.array.data, v.array.data},
                                {floats(m_scale), floats(v_scale)},
                                generator(),
                                nullptr,
                                below(2) ? floats(peaks) : nullptr};
        parameter.randomize();
        for (const bool measures : {false, true, false}) {
            gradient.randomize();
            each->adamw({nullptr, 1, false},
                        {0.9f, 0.1f, 0.99f, 0.01f, 0.999f, 0.01f, 1e-8f, bits, measures, &tensor, 1});
        }
        std::vector<Byte>& result = results[!results[0].empty()];
        for (const Matrix* matrix : {&parameter, &m, &v, &m_scale, &v_scale, &peaks})
            result.insert(result.end(), matrix->array.data, matrix->array.data + matrix->bytes);
    }
    return results[0] == results[1] ? nullptr : "the optimizer";
}

}  // namespace

// Usage: check ROUNDS. Prints the name of each set that has passed.
int main(int, char** arguments) {
    std::vector<InstructionSet> sets = available_sets();
#ifdef BT_EMULATED_AVX512
    sets = {{"avx512", avx512::kernels, true}};
#elif defined(BT_NEON)
    sets.erase(sets.begin());  // holding the portable set to itself would double the time under qemu
#endif
    for (const InstructionSet& set : sets) {
        for (int round = 0; round < std::stoi(arguments[1]); ++round) {
            const char* fault = (round % 2 ? try_random_operand : try_one)(set.kernels, set.has_bfloat16);
            if (!fault && round % 2) fault = try_attention(set.kernels);
            if (!fault && round % 4 == 0) fault = try_adamw(set.kernels);
            if (fault) {
                std::fprintf(stderr, "%s: %s differs in round %d\n", set.name.c_str(), fault, round);
                return 1;
            }
        }
        std::puts(set.name.c_str());
    }
}
