#include "checked.h"

#include <algorithm>
#include <array>
#include <stdexcept>

namespace nb = nanobind;

namespace bt {
namespace {

constexpr Index kMaxSize = Index(1) << 60;

constexpr Array Operand::*kArrays[] = {&Operand::codes,       &Operand::scale,       &Operand::zero_point,
                                       &Operand::offset,      &Operand::outer_scale, &Operand::outer_divisor,
                                       &Operand::outer_offset};

Index size_of(Number type) {
    return type == Number::float32 ? 4 : type == Number::bfloat16 || type == Number::float16 ? 2 : 1;
}

bool is_float(Number type) { return size_of(type) > 1; }
bool is_integer(Number type) { return type == Number::int8 || type == Number::uint8 || type == Number::low_nibble; }

template <class Size>
std::string describe(const Size* shape, std::size_t rank) {
    std::string text;
    for (std::size_t dim = 0; dim < rank; ++dim) text += (dim ? ", " : "") + std::to_string(shape[dim]);
    return "[" + text + "]";
}

void read_grid(const GridSpec& spec, Axis* grid, Index* blocks) {
    for (const auto& [size, block, phase] : spec) {
        require(0 <= size && size <= kMaxSize && 0 <= phase && phase < block && block <= kMaxSize, "grid",
                "has an axis out of range");
        *blocks = size ? (size + phase - 1) / block + 1 : 0;
        *grid++ = {size, block, phase, *blocks++};
    }
}

void require_contiguous(const Array& array, const Index* shape, int rank) {
    Index stride = size_of(array.type);
    for (int dim = rank - 1; dim >= 0 && array.data; stride *= shape[dim--])
        require(shape[dim] == 1 || array.stride[dim] == stride, "a cache", "must be contiguous");
}

CacheSide cache_side(const States& states, const Index* shape) {
    CacheSide side{};
    if (!states.quantized) {
        require_contiguous(side.dense = states.dense, shape, 4);
        return side;
    }
    const Operand& op = side.operand = *states.quantized;
    side.is_quantized = true;
    for (int dim = 0; dim < 4; ++dim) {
        require(
            (dim == 3 || op.grid[dim].blocks == shape[dim]) && !op.grid[dim].phase && op.outer_grid[dim].blocks == 1,
            "a cache", "needs blocks inside one token, and at most one outer block");
    }
    require(!op.start, "a cache", "must start at a byte");
    Index sizes[] = {shape[0], shape[1], shape[2], op.grid[3].blocks};
    for (const Array* part : {&op.scale, &op.zero_point, &op.offset}) require_contiguous(*part, sizes, 4);
    sizes[3] = (op.columns * op.element.bits + 7) / 8;
    require_contiguous(op.codes, sizes, 4);
    return side;
}

}  // namespace

std::vector<Index> checked_indices(const Indices& indices, Index size) {
    const std::vector<Index> copy(indices.data(), indices.data() + indices.size());
    for (Index index : copy) {
        if (index < 0 || index >= size) throw nb::index_error("blocktensor kernel: index out of range");
    }
    return copy;
}

Array array_of(const char* name, const Tensor& tensor, Number type, const Index* shape, int rank) {
    if (int(tensor.ndim()) != rank || !std::equal(shape, shape + rank, tensor.shape_ptr())) {
        throw std::invalid_argument(std::string("blocktensor kernel: ") + name + " has shape " +
                                    describe(tensor.shape_ptr(), tensor.ndim()) + ", but the grid needs " +
                                    describe(shape, rank));
    }
    require(Index(tensor.itemsize()) == size_of(type), name, "has elements of the wrong size");
    require(tensor.data() || tensor.size() == 0, name, "has no memory");
    Array array;
    array.data = static_cast<Byte*>(tensor.data());
    array.type = type;
    for (int dim = 0; dim < rank; ++dim) {
        require(tensor.stride(dim) >= 0, name, "has a negative stride");
        array.stride[dim] = (shape[dim] == 1 && dim == rank - 1 ? 1 : tensor.stride(dim)) * size_of(type);
    }
    return array;
}

Array dense_array(const char* name, const Tensor& tensor, const Index* shape, int rank) {
    const nb::dlpack::dtype dtype = tensor.dtype();
    const bool brain = dtype.code == std::uint8_t(nb::dlpack::dtype_code::Bfloat);
    require(brain || dtype.code == std::uint8_t(nb::dlpack::dtype_code::Float), name, "is not a floating-point array");
    return array_of(name, tensor,
                    brain              ? Number::bfloat16
                    : dtype.bits == 16 ? Number::float16
                                       : Number::float32,
                    shape, rank);
}

Index row_count(const Tensor& tensor) {
    Index rows = 1;
    for (std::size_t dim = 0; dim + 1 < tensor.ndim(); ++dim) rows *= Index(tensor.shape(dim));
    return rows;
}

Array dense_rows(const char* name, const Tensor& tensor, Index rows, Index columns) {
    const int last = int(tensor.ndim()) - 1;
    require(0 <= last && last < kMaxRank && row_count(tensor) == rows && Index(tensor.shape(last)) == columns, name,
            "does not fit the product");
    Array array = dense_array(name, tensor, tensor.shape_ptr(), last + 1);
    Index row_stride = 0, inner = 1;
    for (int dim = last - 1; dim >= 0 && tensor.size(); inner *= Index(tensor.shape(dim--))) {
        if (tensor.shape(dim) == 1) continue;
        if (inner == 1) row_stride = array.stride[dim];
        require(array.stride[dim] == row_stride * inner, name, "has unevenly spaced rows");
    }
    array.stride[1] = array.stride[last], array.stride[0] = row_stride;
    return array;
}

CheckedOperand::CheckedOperand(const Element& element_in, Number scale_type, const GridSpec& grid_in,
                               const GridSpec& outer_in, Index start_in, const Tensor& codes_in, const Tensor& scale_in,
                               const std::optional<Tensor>& zero_point_in, const std::optional<Tensor>& offset_in,
                               const std::optional<Tensor>& outer_scale_in,
                               const std::optional<Tensor>& outer_divisor_in,
                               const std::optional<Tensor>& outer_offset_in) {
    require(!grid_in.empty() && grid_in.size() <= kMaxRank && outer_in.size() == grid_in.size(), "grid",
            "has the wrong rank");
    require(0 <= start_in && start_in < 8, "start", "is not from 0 to 7");
    require(!zero_point_in || element_in.kind == Element::integer, "zero_point", "needs integer elements");
    const bool has_offset = offset_in || scale_type == Number::low_nibble;
    require(!is_integer(scale_type) || (outer_scale_in && !outer_divisor_in && !zero_point_in), "an integer scale",
            "needs an outer scale, and takes no divisor or zero point");
    require(bool(outer_offset_in) == (has_offset && is_integer(scale_type)), "outer_offset",
            "goes with integer offsets");
    element = element_in, rank = int(grid_in.size()), start = start_in;
    Index blocks[kMaxRank], outer_blocks[kMaxRank], bytes[kMaxRank];
    read_grid(grid_in, grid, blocks);
    read_grid(outer_in, outer_grid, outer_blocks);
    rows = 1, columns = grid[rank - 1].size;
    for (int dim = 0; dim < rank; ++dim) {
        require(outer_grid[dim].size == grid[dim].size, "outer grid", "has another shape than the grid");
        bytes[dim] = shape[dim] = grid[dim].size;
        require(dim == rank - 1 || !__builtin_mul_overflow(rows, shape[dim], &rows), "grid", "has too many rows");
    }
    require(columns <= kMaxSize / 8, "grid", "has too long a row");
    bytes[rank - 1] = ((start + columns) * element.bits + 7) / 8;

    auto part = [&](const char* name, const std::optional<Tensor>& tensor, Number type, const Index* part_shape) {
        if (!tensor) return Array{};
        owners_.push_back(*tensor);
        return array_of(name, *tensor, type, part_shape, rank);
    };
    codes = part("codes", codes_in, Number::uint8, bytes);
    scale = part("scale", scale_in, scale_type, blocks);
    zero_point = part("zero_point", zero_point_in, element.min < 0 ? Number::int8 : Number::uint8, blocks);
    offset = part("offset", offset_in, scale_type, blocks);
    if (scale_type == Number::low_nibble) offset = scale, offset.type = Number::high_nibble;
    const Number outer_type = is_integer(scale_type) ? Number::float16 : Number::float32;
    outer_scale = part("outer_scale", outer_scale_in, outer_type, outer_blocks);
    outer_offset = part("outer_offset", outer_offset_in, outer_type, outer_blocks);
    outer_divisor = part("outer_divisor", outer_divisor_in, Number::float32, outer_blocks);

    codes_end = codes.data;
    if (codes_in.size() == 0) return;
    require(codes.stride[rank - 1] == 1, "codes", "must have adjacent bytes along a row");
    for (int dim = 0; dim < rank; ++dim) codes_end += (bytes[dim] - 1) * codes.stride[dim];
    codes_end += 1;
}

Plan::Plan(const CheckedOperand& operand, const std::vector<int>& buffers, const std::vector<std::uintptr_t>& addresses)
    : operand_(operand), buffers_(buffers) {
    require(buffers.size() == addresses.size(), "a plan", "needs an address for each buffer");
    operand_.owners_.clear();
    for (std::size_t i = 0; i < buffers.size(); ++i) {
        require(0 <= buffers[i] && buffers[i] < int(std::size(kArrays)), "a plan", "names an unknown buffer");
        offsets_.push_back(reinterpret_cast<std::uintptr_t>((operand.*kArrays[buffers[i]]).data) - addresses[i]);
    }
}

CheckedOperand Plan::bind(const std::vector<std::uintptr_t>& addresses) const {
    CheckedOperand bound = operand_;
    rebind(bound, addresses);
    return bound;
}

void Plan::rebind(CheckedOperand& bound, const std::vector<std::uintptr_t>& addresses) const {
    require(addresses.size() == buffers_.size(), "a plan", "needs an address for each buffer");
    for (std::size_t i = 0; i < buffers_.size(); ++i) {
        Array& array = bound.*kArrays[buffers_[i]];
        if (!array.data) continue;  // it has no elements
        require(addresses[i], "a part", "has no memory");
        array.data = reinterpret_cast<Byte*>(addresses[i] + offsets_[i]);
    }
    if (bound.scale.type == Number::low_nibble) bound.offset.data = bound.scale.data;
    bound.codes_end = bound.codes.data + (operand_.codes_end - operand_.codes.data);
}

States states_of(const char* name, const CheckedOperand* quantized, const std::optional<Tensor>& dense, Index* shape) {
    require(quantized ? !dense && quantized->rank == 4 : dense && dense->ndim() == 4, name,
            "must be one dense or quantized array of four dims");
    std::copy_n(quantized ? quantized->shape : dense->shape_ptr(), 4, shape);
    require(*std::min_element(shape, shape + 4) > 0, name, "are empty");
    States states;
    states.quantized = quantized;
    if (dense) states.dense = dense_array(name, *dense, shape, 4);
    return states;
}

Attention attention_of(const Tensor& query, const Index* key_shape, Index value_size, const Tensor& out,
                       const Scoring& scoring) {
    const auto& [scale, softcap, mask, diagonal, window, sinks] = scoring;
    Attention a;
    a.batch = key_shape[0], a.groups = key_shape[1], a.total = key_shape[2];
    a.key_size = key_shape[3], a.value_size = value_size;
    require(query.ndim() == 4 && query.size() && a.groups && query.shape(1) % a.groups == 0, "query",
            "does not fit the keys");
    a.heads = Index(query.shape(1)), a.length = Index(query.shape(2));
    const auto rows_of = [&a](Index size) { return std::array<Index, 4>{a.batch, a.heads, a.length, size}; };
    a.query = dense_array("query", query, rows_of(a.key_size).data(), 4);
    a.out = dense_array("out", out, rows_of(a.value_size).data(), 4);
    a.log_sum = a.mask = Array{};
    if (mask && mask->itemsize() == 1) a.mask = array_of("mask", *mask, Number::uint8, rows_of(a.total).data(), 4);
    else if (mask) a.mask = dense_array("mask", *mask, rows_of(a.total).data(), 4);
    require(softcap >= 0, "softcap", "is negative");
    require(window == 0 || (window > 0 && diagonal), "window", "must be positive, and needs a diagonal");
    a.scale = scale, a.softcap = softcap, a.is_causal = bool(diagonal);
    a.diagonal = std::clamp(diagonal.value_or(0), -kMaxSize, kMaxSize), a.window = std::min(window, kMaxSize);
    if (sinks) {
        const Array given = array_of("sinks", *sinks, Number::float32, &a.heads, 1);
        require(given.stride[0] == 4, "sinks", "must be adjacent");
        a.sinks = reinterpret_cast<const float*>(given.data);
    }
    return a;
}

void bind_cache(CacheLayer& layer, const CheckedOperand* quantized_keys, const std::optional<Tensor>& keys,
                const CheckedOperand* quantized_values, const std::optional<Tensor>& values,
                const std::optional<std::tuple<Tensor, Tensor, Tensor, float, bool>>& rotation, Index origin,
                nb::object owner) {
    Index k[4], v[4];
    CacheLayer bound;
    bound.keys = cache_side(states_of("keys", quantized_keys, keys, k), k);
    bound.values = cache_side(states_of("values", quantized_values, values, v), v);
    require(std::equal(k, k + 3, v), "values", "do not fit the keys");
    require(0 <= origin && origin <= kMaxSize, "origin", "is out of range");
    bound.batch = k[0], bound.groups = k[1], bound.capacity = k[2], bound.key_size = k[3], bound.value_size = v[3];
    bound.origin = origin;
    if (rotation) {
        const auto& [first_keys, centres, steady, gain, has_values] = *rotation;
        require(quantized_keys && first_keys.ndim() == 4 && first_keys.shape(2) > 1, "a rotation",
                "needs quantized keys, and two dense ones");
        bound.rotation.leading = k[2] = Index(first_keys.shape(2));
        bound.rotation.first_keys = array_of("first keys", first_keys, Number::float16, k, 4);
        require_contiguous(bound.rotation.first_keys, k, 4);
        k[2] = 1;
        const Array centre_array = array_of("centres", centres, Number::float32, k, 4);
        const Array steady_array = array_of("steady", steady, Number::float32, k + 3, 1);
        require_contiguous(centre_array, k, 4);
        require_contiguous(steady_array, k + 3, 1);
        bound.rotation.gain = gain, bound.rotation.has_values = has_values;
        bound.rotation.centres = reinterpret_cast<float*>(centre_array.data);
        bound.rotation.steady = reinterpret_cast<const float*>(steady_array.data);
    }
    bound.owner = std::make_shared<nb::object>(owner);
    layer = bound;
}

void set_cache_rule(CacheLayer& layer, bool is_keys, Rule rule, int constant,
                    const std::vector<std::tuple<float, float, bool, float>>& trials) {
    CacheSide& side = is_keys ? layer.keys : layer.values;
    require(side.is_quantized, "rule", "needs quantized data");
    check_rule(side.operand, rule, constant, !trials.empty());
    side.rule = rule, side.constant = constant;
    side.moves.clear();
    for (const auto& [scale, shift, from_best, step] : trials) side.moves.push_back({scale, shift, from_best, step});
}

void check_rule(const Operand& out, Rule rule, int constant, bool is_searched) {
    const Number scale = out.scale.type;
    const Element::Kind kind = out.element.kind;
    require(0 <= constant && constant < (is_integer(scale) ? 128 : 1 << 23), "the rule's constant", "is out of range");
    if (rule == Rule::cover) return require(!is_searched, "rule", "takes no search");
    const bool fits = rule == Rule::power_of_two   ? scale == Number::e8m0
                      : rule == Rule::two_level    ? scale == Number::e4m3
                      : rule == Rule::max_exponent ? scale == Number::exponent
                      : rule == Rule::fit          ? is_float(scale) || scale == Number::int8
                      : rule == Rule::fit_offset   ? scale == Number::uint8 || scale == Number::low_nibble
                                                   : is_float(scale);
    require(fits && (rule == Rule::max_exponent) == (kind == Element::magnitude) &&
                (kind != Element::table || rule == Rule::absmax || rule == Rule::fit),
            "rule", "does not fit the operand");
    const bool has_offset = rule == Rule::offset || rule == Rule::ggml_offset || rule == Rule::fit_offset;
    require((rule == Rule::asymmetric) == bool(out.zero_point.data) && has_offset == bool(out.offset.data), "rule",
            "does not fit the operand's parts");
    require(is_searched || (rule != Rule::fit && rule != Rule::fit_offset), "rule", "needs a search");
}

}  // namespace bt
