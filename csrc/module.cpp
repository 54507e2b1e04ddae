// The Python module: picks an instruction set, checks the arguments, and calls a kernel without the GIL.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>

#include "adamw.h"
#include "checked.h"
#include "moves.h"
#include "paths.h"
#include "program.h"
#include "sets.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace bt {
namespace {

Byte* contiguous_bytes(const Tensor& tensor, Index count, Index size) {
    const Index shape[] = {count, size};
    const Array array = array_of("records", tensor, Number::uint8, shape, 2);
    require((count < 2 || array.stride[0] == size) && (size < 2 || array.stride[1] == 1), "records",
            "must be contiguous");
    return array.data;
}

class CheckedKernels {
  public:
    CheckedKernels(const std::string& name, std::uintptr_t parallel_for)
        : parallel_for_(reinterpret_cast<ParallelFor>(parallel_for)) {
        for (const InstructionSet& set : available_sets()) {
            if (set.name == name) kernels_ = &set.kernels, has_bfloat16_ = set.has_bfloat16;
        }
        require(kernels_, name.c_str(), "is no instruction set of this machine");
    }

    float amax(const Tensor& values, int threads) const {
        const Index count = Index(values.size());
        const Array array = dense_array("values", values, &count, 1);
        require(array.stride[0] == Index(values.itemsize()), "values", "must be adjacent");
        nb::gil_scoped_release released;
        return kernels_->amax(pool(threads), array, count);
    }

    void quantize(const Tensor& values, const CheckedOperand& out, Rule rule, int constant,
                  const std::vector<std::tuple<float, float, bool, float>>& trials,
                  const std::optional<Tensor>& importance,
                  const std::optional<std::tuple<Index, Index, std::vector<Index>>>& noise, int threads) const {
        const Array array = dense_array("values", values, out.shape, out.rank);
        if (values.size() == 0) return;
        check_rule(out, rule, constant, !trials.empty());
        const auto are_adjacent = [&](int dim) { return array.stride[dim] == Index(values.itemsize()); };
        const int last = out.rank - 1;
        require(are_adjacent(last) || (last && are_adjacent(last - 1) && out.shape[last - 1] >= kMaxLanes), "values",
                "must be adjacent along a row, or along a long column");
        Noise placed;
        if (noise) {
            const auto& [seed, first, strides] = *noise;
            const auto is_valid = [](Index i) { return i >= 0; };
            require(Index(strides.size()) == out.rank && first >= 0 &&
                        std::all_of(strides.begin(), strides.end(), is_valid),
                    "noise", "does not fit the values");
            placed.seed = std::uint64_t(seed), placed.first = first;
            std::copy(strides.begin(), strides.end(), placed.stride);
        }
        std::vector<Move> moves;
        for (const auto& [scale, shift, from_best, step] : trials) moves.push_back({scale, shift, from_best, step});
        std::vector<float> weights(moves.empty() ? 0 : std::size_t(out.columns + kImportanceSlack), 1.0f);
        if (importance && !moves.empty()) {
            const Array given = dense_array("importance", *importance, &out.columns, 1);
            require(given.type == Number::float32 && given.stride[0] == 4, "importance", "must be adjacent float32");
            std::memcpy(weights.data(), given.data, std::size_t(out.columns) * sizeof(float));
        }
        nb::gil_scoped_release released;
        kernels_->quantize(pool(threads), array, out, rule, constant,
                           {moves.data(), Index(moves.size()), weights.data()}, noise ? &placed : nullptr);
    }

    void dequantize(const CheckedOperand& op, const Tensor& out, int threads) const {
        const Array array = dense_array("out", out, op.shape, op.rank);
        nb::gil_scoped_release released;
        if (out.size()) kernels_->dequantize(pool(threads), op, nullptr, op.rows, array);
    }

    void copy_codes(const CheckedOperand& from, const CheckedOperand& to, int threads) const {
        const bool alike = from.rank == to.rank && std::equal(from.shape, from.shape + from.rank, to.shape);
        require(alike && from.element.bits == to.element.bits, "a copy", "needs operands of one shape and width");
        nb::gil_scoped_release released;
        if (to.rows && to.columns) bt::copy_codes(pool(threads), from, to);
    }

    void take_columns(const Tensor& from, const Indices& index, const Tensor& to, int threads) const {
        require(from.ndim() == 2, "a part", "is no matrix");
        const std::vector<Index> columns = checked_indices(index, Index(from.shape(1)));
        const Index rows = Index(from.shape(0)), size = Index(from.itemsize());
        const Index to_shape[] = {rows, Index(columns.size())};
        const Number type = size == 1 ? Number::uint8 : size == 2 ? Number::float16 : Number::float32;
        const Array source = array_of("a part", from, type, from.shape_ptr(), 2),
                    target = array_of("out", to, type, to_shape, 2);
        if (to.size() == 0) return;
        require(source.stride[1] == size && target.stride[1] == size, "a part", "must be adjacent along a row");
        nb::gil_scoped_release released;
        bt::take_columns(pool(threads), source, target, rows, columns.data(), to_shape[1], size);
    }

    void write_tiles(const Tensor& rows, const Tensor& tiles, int threads) const {
        require(rows.ndim() == 2 && tiles.ndim() == 2 && tiles.shape(1) >= 64, "tiles",
                "and their rows must be matrices");
        const Index size = Index(tiles.shape(1)) / 64, bands = Index(rows.shape(0)) / 32,
                    across = Index(rows.shape(1)) / (2 * size);
        const Index rows_shape[] = {32 * bands, 2 * across * size}, tiles_shape[] = {bands * across, 64 * size};
        const Array from = array_of("rows", rows, Number::uint8, rows_shape, 2),
                    to = array_of("tiles", tiles, Number::uint8, tiles_shape, 2);
        if (rows.size() == 0) return;
        require(from.stride[1] == 1 && to.stride[1] == 1, "tiles", "and their rows must have adjacent bytes");
        nb::gil_scoped_release released;
        bt::write_tiles(pool(threads), from, to, bands, across, size);
    }

    void move_records(const Tensor& records, const Tensor& scales, const Tensor& codes, Index half, bool to_records,
                      int threads) const {
        require(records.ndim() == 2 && scales.ndim() == 2 && codes.ndim() == 2, "records", "must be matrices");
        const Index count = Index(records.shape(0)), head = Index(scales.shape(1)), width = Index(codes.shape(1));
        const auto bytes = [count](const Tensor& tensor, Index size) { return contiguous_bytes(tensor, count, size); };
        const Records r{
            bytes(records, head + width), bytes(scales, head), bytes(codes, width), count, head, width, half};
        nb::gil_scoped_release released;
        require(bt::move_records(pool(threads), r, to_records), "records", "are of no known type");
    }

    void move_bits(const Tensor& records, const Tensor& stream, int bits, const std::vector<std::array<int, 7>>& fields,
                   bool to_records, int threads) const {
        require(records.ndim() == 2 && stream.ndim() == 2, "records", "must be matrices");
        const Index count = Index(records.shape(0)), size = Index(records.shape(1)), width = Index(stream.shape(1));
        std::vector<BitRun> runs;
        for (const auto& f : fields) runs.push_back({f[0], f[1], f[2], f[3], f[4], f[5], f[6]});
        const Scattered s{contiguous_bytes(records, count, size),
                          contiguous_bytes(stream, count, width),
                          count,
                          size,
                          width,
                          bits,
                          runs.data(),
                          Index(runs.size())};
        nb::gil_scoped_release released;
        require(bt::move_bits(pool(threads), s, to_records), "runs of bits", "do not fit the records");
    }

    void gather(const CheckedOperand& op, const Indices& index, const Tensor& out, int threads) const {
        require(op.rank == 2, "the table", "is no matrix");
        const std::vector<Index> rows = checked_indices(index, op.rows);
        const Index shape[] = {Index(rows.size()), op.columns};
        const Array array = dense_array("out", out, shape, 2);
        nb::gil_scoped_release released;
        if (out.size()) kernels_->dequantize(pool(threads), op, rows.data(), shape[0], array);
    }

    template <class Activations>
    void matmul(const Activations& x, const CheckedOperand& weight, bool transposed, const Tensor& out,
                const std::optional<Tensor>& bias, float alpha, float beta, int threads) const {
        require(weight.rank == 2, "the weight", "is no matrix");
        Product p;
        p.weight = &weight, p.transposed = transposed, p.alpha = alpha, p.beta = beta;
        p.m = row_count(out), p.n = weight.shape[transposed], p.k = weight.shape[!transposed];
        if constexpr (std::is_same_v<Activations, Tensor>) {
            p.x = dense_rows("x", x, p.m, p.k);
        } else {
            require(x.rows == p.m && x.columns == p.k, "x", "does not fit the product");
            p.quantized_x = &x, p.x.type = Number::float32;
        }
        p.out = dense_rows("out", out, p.m, p.n);
        p.bias.data = nullptr;
        if (bias && bias->ndim() == 1) {
            p.bias = dense_array("bias", *bias, &p.n, 1);
            p.bias.stride[1] = p.bias.stride[0], p.bias.stride[0] = 0;
        } else if (bias) {
            p.bias = dense_rows("bias", *bias, p.m, p.n);
        }
        nb::gil_scoped_release released;
        if (out.size()) kernels_->matmul(pool(threads), p);
    }

    // `F.linear` on bare addresses, for matmuls so small that describing their buffers would take most of the time.
    // The caller vouches that x, out and any bias are contiguous arrays of `type`, with `rows` rows that fit the
    // weight. `quantized_x` may take the place of x.
    void linear(const Plan& plan, const std::vector<std::uintptr_t>& addresses, bool transposed, Number type,
                Index rows, std::uintptr_t x, const CheckedOperand* quantized_x, std::uintptr_t out,
                std::uintptr_t bias, int threads) const {
        const CheckedOperand weight = plan.bind(addresses);
        require(weight.rank == 2 && rows > 0, "a product", "has no matrix or no rows");
        Product p;
        p.weight = &weight;
        p.transposed = transposed;
        p.alpha = p.beta = 1;
        p.m = rows;
        p.n = weight.shape[transposed];
        p.k = weight.shape[!transposed];
        const auto describe = [type](Array& array, std::uintptr_t address, Index columns) {
            array.data = reinterpret_cast<Byte*>(address);
            array.type = type;
            array.stride[1] = type == Number::float32 ? 4 : 2;
            array.stride[0] = columns * array.stride[1];
        };
        describe(p.x, x, p.k);
        describe(p.out, out, p.n);
        describe(p.bias, bias, 0);
        if (quantized_x) {
            require(quantized_x->rows == rows && quantized_x->columns == p.k, "x", "does not fit the product");
            p.quantized_x = quantized_x;
            p.x.type = Number::float32;
        } else {
            require(x, "x", "has no memory");
        }
        nb::gil_scoped_release released;
        kernels_->matmul(pool(threads), p);
    }

    // Keys and values are each given either quantized or dense.
    void attention(const Tensor& query, const CheckedOperand* quantized_keys, const std::optional<Tensor>& keys,
                   const CheckedOperand* quantized_values, const std::optional<Tensor>& values, const Tensor& out,
                   const std::optional<Tensor>& log_sum, const Scoring& scoring, int threads) const {
        Index k[4], v[4];
        const States key_states = states_of("keys", quantized_keys, keys, k);
        const States value_states = states_of("values", quantized_values, values, v);
        require(std::equal(k, k + 3, v), "values", "do not fit the keys");
        Attention a = attention_of(query, k, v[3], out, scoring);
        a.keys = key_states, a.values = value_states;
        if (log_sum) a.log_sum = array_of("log_sum", *log_sum, Number::float32, query.shape_ptr(), 3);
        nb::gil_scoped_release released;
        kernels_->attention(pool(threads), a);
    }

    void append(const CacheLayer& layer, Index position, const Tensor& keys, const Tensor& values, int threads) const {
        require(keys.ndim() == 4, "keys", "must have four dims");
        Index shape[] = {layer.batch, layer.groups, Index(keys.shape(2)), layer.key_size};
        const Array key_array = dense_array("keys", keys, shape, 4);
        shape[3] = layer.value_size;
        const Array value_array = dense_array("values", values, shape, 4);
        require(key_array.stride[3] == Index(keys.itemsize()) && value_array.stride[3] == Index(values.itemsize()),
                "keys and values", "must be adjacent along a row");
        nb::gil_scoped_release released;
        bt::append(*kernels_, pool(threads), layer, position, shape[2], key_array, value_array);
    }

    void attend_cached(const CacheLayer& layer, Index position, Index count, const Tensor& query, const Tensor& out,
                       const Scoring& scoring, int threads) const {
        const Index shape[] = {layer.batch, layer.groups, count, layer.key_size};
        Attention a = attention_of(query, shape, layer.value_size, out, scoring);
        require(a.query.stride[3] == Index(query.itemsize()) && a.out.stride[3] == Index(out.itemsize()),
                "query and out", "must be adjacent along a row");
        nb::gil_scoped_release released;
        bt::attend_cached(*kernels_, pool(threads), layer, position, a);
    }

    // The type, the rows, the size, block and phase of a row, the seed, and the addresses of an AdamTensor.
    using AdamFields = std::tuple<Number, Index, Index, Index, Index, std::uint64_t, std::array<std::uintptr_t, 8>>;

    // As in `linear`, the caller vouches for the buffers, since a model may have thousands of small parameters.
    void adamw(const std::vector<AdamFields>& fields, const std::array<float, 7>& f, int bits, bool measures,
               int threads) const {
        require(bits == 8 || bits == 4, "moments", "must have 8 or 4 bits");
        std::vector<AdamTensor> tensors;
        tensors.reserve(fields.size());
        for (const auto& [type, rows, size, block, phase, seed, at] : fields) {
            require(rows > 0 && size > 0 && block % 2 == 0 && block <= kMaxMomentBlock && 0 <= phase && phase < block,
                    "moments", "have a bad grid");
            require(std::all_of(at.begin(), at.begin() + 6, [](std::uintptr_t address) { return address; }),
                    "a parameter or its state", "has no memory");
            tensors.push_back({type,
                               reinterpret_cast<Byte*>(at[0]),
                               reinterpret_cast<const Byte*>(at[1]),
                               rows,
                               {size, block, phase, (size + phase - 1) / block + 1},
                               {reinterpret_cast<Byte*>(at[2]), reinterpret_cast<Byte*>(at[3])},
                               {reinterpret_cast<float*>(at[4]), reinterpret_cast<float*>(at[5])},
                               seed,
                               reinterpret_cast<const Index*>(at[6]),
                               reinterpret_cast<float*>(at[7])});
        }
        nb::gil_scoped_release released;
        kernels_->adamw(pool(threads), {f[0], f[1], f[2], f[3], f[4], f[5], f[6], bits, measures, tensors.data(),
                                        Index(tensors.size())});
    }

  private:
    Pool pool(int threads) const { return {parallel_for_, std::max(threads, 1), has_bfloat16_}; }

    ParallelFor parallel_for_;
    const Kernels* kernels_ = nullptr;
    bool has_bfloat16_ = false;
};

}  // namespace
}  // namespace bt

NB_MODULE(_native, m) {
    using namespace bt;
    nb::set_leak_warnings(false);  // torch keeps tensors, and so operands, alive past the interpreter's end

    nb::enum_<Number>(m, "Number")
        .value("float32", Number::float32)
        .value("bfloat16", Number::bfloat16)
        .value("float16", Number::float16)
        .value("e8m0", Number::e8m0)
        .value("e4m3", Number::e4m3)
        .value("exponent", Number::exponent)
        .value("int8", Number::int8)
        .value("uint8", Number::uint8)
        .value("low_nibble", Number::low_nibble);

    nb::enum_<Rule>(m, "Rule")
        .value("power_of_two", Rule::power_of_two)
        .value("two_level", Rule::two_level)
        .value("absmax", Rule::absmax)
        .value("symmetric", Rule::symmetric)
        .value("asymmetric", Rule::asymmetric)
        .value("offset", Rule::offset)
        .value("ggml_absmax", Rule::ggml_absmax)
        .value("ggml_signed", Rule::ggml_signed)
        .value("max_exponent", Rule::max_exponent)
        .value("ggml_offset", Rule::ggml_offset)
        .value("fit", Rule::fit)
        .value("fit_offset", Rule::fit_offset)
        .value("cover", Rule::cover);

    nb::class_<Element>(m, "Element").def(nb::new_(&make_element));

    using Part = const std::optional<Tensor>&;
    nb::class_<CheckedOperand>(m, "Operand")
        .def(nb::init<const Element&, Number, const GridSpec&, const GridSpec&, Index, const Tensor&, const Tensor&,
                      Part, Part, Part, Part, Part>(),
             "element"_a, "scale_type"_a, "grid"_a, "outer_grid"_a, "start"_a, "codes"_a, "scale"_a,
             "zero_point"_a.none(), "offset"_a.none(), "outer_scale"_a.none(), "outer_divisor"_a.none(),
             "outer_offset"_a.none());

    nb::class_<Plan>(m, "Plan")
        .def(nb::init<const CheckedOperand&, const std::vector<int>&, const std::vector<std::uintptr_t>&>())
        .def("bind", &Plan::bind);

    nb::class_<CacheLayer>(m, "CacheLayer")
        .def(nb::init<>())
        .def("bind", &bind_cache, "quantized_keys"_a.none(), "keys"_a.none(), "quantized_values"_a.none(),
             "values"_a.none(), "rotation"_a.none(), "origin"_a, "owner"_a)
        .def("set_rule", &set_cache_rule);

    nb::class_<CheckedKernels>(m, "Kernels")
        .def(nb::init<const std::string&, std::uintptr_t>())
        .def("amax", &CheckedKernels::amax)
        .def("quantize", &CheckedKernels::quantize, "values"_a, "out"_a, "rule"_a, "constant"_a, "moves"_a,
             "importance"_a.none(), "noise"_a.none(), "threads"_a)
        .def("dequantize", &CheckedKernels::dequantize)
        .def("copy_codes", &CheckedKernels::copy_codes)
        .def("take_columns", &CheckedKernels::take_columns)
        .def("write_tiles", &CheckedKernels::write_tiles)
        .def("move_records", &CheckedKernels::move_records)
        .def("move_bits", &CheckedKernels::move_bits)
        .def("gather", &CheckedKernels::gather)
        .def("attention", &CheckedKernels::attention, "query"_a, "quantized_keys"_a.none(), "keys"_a.none(),
             "quantized_values"_a.none(), "values"_a.none(), "out"_a, "log_sum"_a.none(), "scoring"_a, "threads"_a)
        .def("adamw", &CheckedKernels::adamw)
        .def("append", &CheckedKernels::append)
        .def("attend_cached", &CheckedKernels::attend_cached)
        // No overloads: nanobind would try the arguments twice, and the first try uses up a DLPack capsule.
        .def("matmul_quantized", &CheckedKernels::matmul<CheckedOperand>, "x"_a, "weight"_a, "transposed"_a, "out"_a,
             "bias"_a.none(), "alpha"_a, "beta"_a, "threads"_a)
        .def("matmul", &CheckedKernels::matmul<Tensor>, "x"_a, "weight"_a, "transposed"_a, "out"_a, "bias"_a.none(),
             "alpha"_a, "beta"_a, "threads"_a)
        .def("linear", &CheckedKernels::linear, "weight"_a, "addresses"_a, "transposed"_a, "type"_a, "rows"_a, "x"_a,
             "quantized_x"_a.none(), "out"_a, "bias"_a, "threads"_a);

    bind_program(m);

    m.def("instruction_sets", [] {
        std::vector<std::string> names;
        for (const auto& set : available_sets()) names.push_back(set.name);
        return names;
    });

    m.def("_take_path_counts", [] {
        nb::dict counts;
        for (int index = 0; index < kPaths; ++index) {
            const PathCount path = take_path_count(index);
            if (path.count) counts[path.name] = path.count;
        }
        return counts;
    });
}
