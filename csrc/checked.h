// Turns Python's buffers into the kernels' structs. Every size, stride and type is checked here, and nowhere later.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "cache.h"
#include "element.h"

namespace bt {

using Tensor = nanobind::ndarray<nanobind::device::cpu>;
using Indices = nanobind::ndarray<const Index, nanobind::ndim<1>, nanobind::c_contig, nanobind::device::cpu>;
using GridSpec = std::vector<std::tuple<Index, Index, Index>>;  // size, block and phase per dim

// Raises IndexError unless all are below `size`. A copy, so that no other thread can change them afterwards.
std::vector<Index> checked_indices(const Indices& indices, Index size);

// An array of exactly this shape, whose items are as large as `type`.
Array array_of(const char* name, const Tensor& tensor, Number type, const Index* shape, int rank);

// A float32, bfloat16 or float16 array of exactly this shape.
Array dense_array(const char* name, const Tensor& tensor, const Index* shape, int rank);

// The product of all sizes but the last.
Index row_count(const Tensor& tensor);

// As dense_array, for a matrix whose rows may be spread over any number of dims, evenly spaced.
Array dense_rows(const char* name, const Tensor& tensor, Index rows, Index columns);

// An Operand that keeps its buffers alive.
struct CheckedOperand : Operand {
    CheckedOperand(const Element& element, Number scale_type, const GridSpec& grid, const GridSpec& outer_grid,
                   Index start, const Tensor& codes, const Tensor& scale, const std::optional<Tensor>& zero_point,
                   const std::optional<Tensor>& offset, const std::optional<Tensor>& outer_scale,
                   const std::optional<Tensor>& outer_divisor, const std::optional<Tensor>& outer_offset);

    Index shape[kMaxRank];

  private:
    friend class Plan;

    std::vector<Tensor> owners_;
};

// An operand that has been checked once, for use on any buffers of the same shapes, strides and types.
class Plan {
  public:
    // The operand lies in buffers that start at `addresses`. `buffers` says which of its arrays each one holds,
    // counted from the codes in the order of Operand.
    Plan(const CheckedOperand& operand, const std::vector<int>& buffers, const std::vector<std::uintptr_t>& addresses);

    // The operand on other buffers, which the caller keeps alive.
    CheckedOperand bind(const std::vector<std::uintptr_t>& addresses) const;
    // Moves an operand that `bind` has made. This spares copying it, which for a small matmul is a part of the time.
    void rebind(CheckedOperand& bound, const std::vector<std::uintptr_t>& addresses) const;

  private:
    CheckedOperand operand_;
    std::vector<int> buffers_;
    std::vector<std::uintptr_t> offsets_;  // of each array from the start of its buffer
};

// The keys or the values of attention. `shape` receives their four sizes.
States states_of(const char* name, const CheckedOperand* quantized, const std::optional<Tensor>& dense, Index* shape);

// The scale, softcap, mask, diagonal, window and sinks of attention. The softcap and the window are 0 if there is none.
using Scoring = std::tuple<float, float, std::optional<Tensor>, std::optional<Index>, Index, std::optional<Tensor>>;

// Attention to keys of this shape, without its keys, values and `log_sum`.
Attention attention_of(const Tensor& query, const Index* key_shape, Index value_size, const Tensor& out,
                       const Scoring&);

// Points a layer at other buffers, which `owner` keeps alive. `rotation` has the fields of KeyRotation. Each quantized
// side then needs `set_cache_rule`.
void bind_cache(CacheLayer& layer, const CheckedOperand* quantized_keys, const std::optional<Tensor>& keys,
                const CheckedOperand* quantized_values, const std::optional<Tensor>& values,
                const std::optional<std::tuple<Tensor, Tensor, Tensor, float, bool>>& rotation, Index origin,
                nanobind::object owner);
void set_cache_rule(CacheLayer& layer, bool is_keys, Rule rule, int constant,
                    const std::vector<std::tuple<float, float, bool, float>>& trials);

// That `rule` can encode into `out`.
void check_rule(const Operand& out, Rule rule, int constant, bool is_searched);

}  // namespace bt
