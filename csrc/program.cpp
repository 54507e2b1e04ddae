// The steps of a program read and write matrices that have a row for each token. Each method checks its arguments and
// appends one step, so a run has nothing left to check but its rows. The model's structure stays in Python.
#include "program.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <memory>

#include "cache.h"
#include "checked.h"
#include "rowwise.h"
#include "sets.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace bt {
namespace {

constexpr Index kMaxHeadSize = 1024;  // a head must fit one chunk of the loops

using Addresses = std::vector<std::uintptr_t>;

// One operand for each plan that a run has met, since all layers have the same few.
class Operands {
  public:
    // It lasts until the next call with this plan.
    CheckedOperand& bound(const Plan& plan, const Addresses& addresses) {
        const auto [place, is_new] = operands_.try_emplace(&plan);
        if (is_new) place->second = std::make_unique<CheckedOperand>(plan.bind(addresses));
        else plan.rebind(*place->second, addresses);
        return *place->second;
    }

  private:
    std::map<const Plan*, std::unique_ptr<CheckedOperand>> operands_;
};

// One run of a program, on `count` rows from `first`.
struct Run {
    const Kernels& kernels;
    Pool pool;
    Operands &weights, &activations;
    Index first, count;
    Index position;  // in the sequence, of the first row's token

    Matrix rows(const Matrix& m) const { return rows(m, first, count); }

    // Quantized activations, whose rows start at 0 whatever `first` is.
    const Operand& quantized(const Plan& plan, const Addresses& addresses) const {
        Operand& op = activations.bound(plan, addresses);
        op.rows = op.grid[0].size = op.grid[0].blocks = op.outer_grid[0].size = count;
        return op;
    }

    static Matrix rows(Matrix m, Index first, Index count) {
        if (m.data) m.data += first * m.row_stride;
        m.rows = count;
        return m;
    }
};

void describe(Array& array, const Matrix& m) {
    array.data = m.data;
    array.type = m.type;
    array.stride[0] = m.row_stride;
    array.stride[1] = m.stride;
}

float* floats_of(const Matrix& m) { return reinterpret_cast<float*>(m.data); }
Index floats_per_row(const Matrix& m) { return m.row_stride / Index(sizeof(float)); }

struct Choice {
    Index row;
    float weight;
};

// For each expert, the rows that choose it. A row's weights are a softmax over its chosen logits, or else over all.
std::vector<std::vector<Choice>> route(const Matrix& logits, Index top_k, bool among_chosen) {
    std::vector<std::vector<Choice>> choices(std::size_t(logits.columns));
    std::vector<Index> order(std::size_t(logits.columns));
    for (Index row = 0; row < logits.rows; ++row) {
        const float* const scores = floats_of(logits) + row * floats_per_row(logits);
        // NaN sorts first, which keeps the order a valid one and lets the NaN reach the output.
        const auto key = [scores](Index e) { return std::isnan(scores[e]) ? HUGE_VALF : scores[e]; };
        for (Index e = 0; e < logits.columns; ++e) order[e] = e;
        std::partial_sort(order.begin(), order.begin() + top_k, order.end(),
                          [&](Index a, Index b) { return key(a) > key(b) || (key(a) == key(b) && a < b); });
        const auto share = [&](Index rank) { return std::exp(scores[order[rank]] - scores[order[0]]); };
        float total = 0;
        for (Index rank = 0; rank < (among_chosen ? top_k : logits.columns); ++rank) total += share(rank);
        for (Index rank = 0; rank < top_k; ++rank) choices[order[rank]].push_back({row, share(rank) / total});
    }
    return choices;
}

class Program {
    using Step = std::function<void(const Run&)>;

  public:
    Program(const std::string& set_name, std::uintptr_t parallel_for, Index capacity)
        : parallel_for_(reinterpret_cast<ParallelFor>(parallel_for)), capacity_(capacity) {
        for (const InstructionSet& set : available_sets()) {
            if (set.name == set_name) set_ = &set;
        }
        require(set_, set_name.c_str(), "is no instruction set of this machine");
    }

    void add(const Tensor& x, const std::optional<Tensor>& y, const Tensor& out, float factor) {
        const Matrix input = matrix(x);
        rowwise({RowOp::add, input, y ? matrix(*y, input.columns) : Matrix{}, matrix(out, input.columns), factor});
    }

    // Looks up each token's row of the table.
    void gather(const Plan& table, const Addresses& addresses, const Indices& ids, const Tensor& out) {
        const CheckedOperand sample = table.bind(addresses);
        require(sample.rank == 2 && Index(ids.size()) == capacity_, "the table", "is no matrix, or lacks ids");
        const Matrix output = matrix(out, sample.columns);
        steps_.push_back([=, &table](const Run& run) {
            const Operand& bound = run.weights.bound(table, addresses);
            const std::vector<Index> rows(ids.data() + run.first, ids.data() + run.first + run.count);
            for (Index row : rows) require(0 <= row && row < bound.rows, "a token id", "is out of range");
            Array array;
            describe(array, run.rows(output));
            run.kernels.dequantize(run.pool, bound, rows.data(), run.count, array);
        });
    }

    void norm(const Tensor& x, const Tensor& weight, const Tensor& out, float epsilon) {
        const Matrix input = matrix(x);
        RowOp op{RowOp::norm, input, vector(weight, Index(weight.size())), matrix(out, input.columns)};
        require(op.y.columns > 0 && input.columns % op.y.columns == 0, "a norm's weight", "does not divide the row");
        op.epsilon = epsilon;
        rowwise(op);
    }

    void rotate(const Tensor& x, const Tensor& angles, const Tensor& out, Index heads, Index head_size) {
        const Matrix input = matrix(x);
        RowOp op{RowOp::rotate, input, plain_floats(angles), matrix(out, input.columns)};
        require(op.y.columns <= head_size && head_size <= kMaxHeadSize, "a head", "does not fit its angles");
        require(0 <= heads && heads <= input.columns / head_size, "the heads", "do not fit the row");
        op.heads = heads;
        op.head_size = head_size;
        rowwise(op);
    }

    void gate(const Tensor& x, const Tensor& y, const Tensor& out, float factor, float cubic, float shift,
              float limit) {
        const Matrix input = matrix(x);
        RowOp op{RowOp::gate, input, matrix(y, input.columns), matrix(out, input.columns)};
        op.factor = factor;
        op.cubic = cubic;
        op.shift = shift;
        op.limit = limit;
        rowwise(op);
    }

    void quantize(const Tensor& x, const Plan& out, const Addresses& addresses, Rule rule, int constant) {
        const Matrix input = matrix(x);
        const CheckedOperand sample = quantized_rows(out, addresses, input.columns);
        check_rule(sample, rule, constant, false);
        require(input.stride == Index(x.itemsize()), "x", "must be adjacent along a row");
        steps_.push_back([=, &out](const Run& run) {
            Array values;
            describe(values, run.rows(input));
            run.kernels.quantize(run.pool, values, run.quantized(out, addresses), rule, constant, {}, nullptr);
        });
    }

    // With `quantized`, the input is what `quantize` has made of x.
    void linear(const Tensor& x, const Plan* quantized, const Addresses& quantized_addresses, const Plan& weight,
                const Addresses& addresses, bool transposed, const std::optional<Tensor>& bias, const Tensor& out) {
        const CheckedOperand sample = weight.bind(addresses);
        require(sample.rank == 2, "the weight", "is no matrix");
        const Matrix input = matrix(x, sample.shape[!transposed]), output = matrix(out, sample.shape[transposed]);
        const Matrix addend = bias ? vector(*bias, output.columns) : Matrix{};
        if (quantized) quantized_rows(*quantized, quantized_addresses, input.columns);
        steps_.push_back([=, &weight](const Run& run) {
            Product p;
            p.weight = &run.weights.bound(weight, addresses);
            p.transposed = transposed;
            p.alpha = p.beta = 1;
            p.m = run.count;
            p.n = output.columns;
            p.k = input.columns;
            describe(p.x, run.rows(input));
            describe(p.out, run.rows(output));
            describe(p.bias, addend);
            if (quantized) {
                p.quantized_x = &run.quantized(*quantized, quantized_addresses);
                p.x.type = Number::float32;
            }
            run.kernels.matmul(run.pool, p);
        });
    }

    // Appends the keys and values to the cache, and attends to it.
    void attend(const CacheLayer& cache, const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& out,
                Index heads, float scale, float softcap, Index window, const std::optional<Tensor>& sinks) {
        const Matrix q = plain_floats(query), k = plain_floats(key), v = plain_floats(value), o = plain_floats(out);
        const Matrix extra = sinks ? vector(*sinks, heads) : Matrix{};
        require(heads > 0 && window >= 0 && softcap >= 0, "attention", "has a setting out of range");
        steps_.push_back([=, &cache](const Run& run) {
            // Python may have given the cache other buffers since the last run.
            const bool fits = q.columns == heads * cache.key_size && o.columns == heads * cache.value_size &&
                              k.columns == cache.groups * cache.key_size &&
                              v.columns == cache.groups * cache.value_size;
            require(fits, "the heads", "do not fit the cache");
            NewTokens tokens;
            tokens.position = run.position;
            tokens.count = run.count;
            tokens.heads = heads;
            tokens.query = floats_of(run.rows(q));
            tokens.key = floats_of(run.rows(k));
            tokens.value = floats_of(run.rows(v));
            tokens.out = floats_of(run.rows(o));
            tokens.query_stride = floats_per_row(q);
            tokens.key_stride = floats_per_row(k);
            tokens.value_stride = floats_per_row(v);
            tokens.out_stride = floats_per_row(o);
            tokens.scale = scale;
            tokens.softcap = softcap;
            tokens.window = window;
            tokens.sinks = floats_of(extra);
            bt::attend(run.kernels, run.pool, cache, tokens);
        });
    }

    // A mixture of experts, added to `out`. The rows of x that choose an expert are copied to the first rows of
    // `expert_x`, from which that expert's program computes `expert_out`.
    void experts(const Tensor& x, const Tensor& logits, Index top_k, bool among_chosen,
                 const std::vector<const Program*>& programs, const Tensor& expert_x, const Tensor& expert_out,
                 const Tensor& out) {
        const Matrix input = matrix(x), scores = plain_floats(logits), output = matrix(out);
        const Matrix gathered = matrix(expert_x, input.columns), results = matrix(expert_out, output.columns);
        require(Index(programs.size()) == scores.columns && 0 < top_k && top_k <= scores.columns, "the experts",
                "do not fit the router");
        std::vector<std::vector<Step>> experts;
        for (const Program* program : programs) {
            require(program && program->capacity_ == capacity_, "an expert", "has another number of rows");
            experts.push_back(program->steps_);
            owners_.insert(owners_.end(), program->owners_.begin(), program->owners_.end());
        }
        steps_.push_back([=](const Run& run) {
            const auto choices = route(run.rows(scores), top_k, among_chosen);
            for (std::size_t e = 0; e < experts.size(); ++e) {
                const Index count = Index(choices[e].size());
                if (!count) continue;
                const auto chosen = [&](const Matrix& m, Index i) {
                    return run.rows(m, run.first + choices[e][i].row, 1);
                };
                for (Index i = 0; i < count; ++i)
                    run.kernels.rowwise(run.pool, {RowOp::add, chosen(input, i), {}, run.rows(gathered, i, 1)});
                for (const Step& step : experts[e])
                    step({run.kernels, run.pool, run.weights, run.activations, 0, count, run.position});
                for (Index i = 0; i < count; ++i) {
                    const Matrix sum = chosen(output, i);
                    run.kernels.rowwise(run.pool,
                                        {RowOp::add, sum, run.rows(results, i, 1), sum, choices[e][i].weight});
                }
            }
        });
    }

    void run(Index first, Index count, Index position, int threads) const {
        require(0 <= first && 0 < count && count <= capacity_ - first, "the rows", "are out of range");
        const Pool pool{parallel_for_, std::max(threads, 1), set_->has_bfloat16};
        Operands weights, activations;
        const Run run{set_->kernels, pool, weights, activations, first, count, position};
        nb::gil_scoped_release released;
        for (const Step& step : steps_) step(run);
    }

  private:
    // A matrix with a row for each token that a run may have. `columns` is checked if it is given.
    Matrix matrix(const Tensor& tensor, Index columns = 0) {
        require(tensor.ndim() == 2 && tensor.shape(1) > 0, "an operand of a step", "is no matrix");
        const Index shape[] = {capacity_, columns ? columns : Index(tensor.shape(1))};
        const Array array = dense_array("an operand of a step", tensor, shape, 2);
        owners_.push_back(tensor);
        return {array.data, array.type, shape[0], shape[1], array.stride[0], array.stride[1]};
    }

    Matrix plain_floats(const Tensor& tensor) { return checked_floats(matrix(tensor)); }

    // One row that all tokens share.
    Matrix vector(const Tensor& tensor, Index size) {
        const Array array = dense_array("a vector of a step", tensor, &size, 1);
        owners_.push_back(tensor);
        return checked_floats({array.data, array.type, 1, size, 0, array.stride[0]});
    }

    static Matrix checked_floats(const Matrix& m) {
        require(m.type == Number::float32 && m.stride == 4, "an operand of a step", "must be adjacent float32");
        return m;
    }

    CheckedOperand quantized_rows(const Plan& plan, const Addresses& addresses, Index columns) const {
        CheckedOperand op = plan.bind(addresses);
        require(op.rank == 2 && op.rows == capacity_ && op.columns == columns && op.grid[0].block == 1 &&
                    !op.outer_scale.data,
                "quantized activations", "must have a row for each token, with scales of its own");
        return op;
    }

    void rowwise(const RowOp& op) {
        steps_.push_back([op](const Run& run) {
            RowOp part = op;
            for (Matrix* m : {&part.x, &part.y, &part.out}) *m = run.rows(*m);
            run.kernels.rowwise(run.pool, part);
        });
    }

    const InstructionSet* set_ = nullptr;
    ParallelFor parallel_for_;
    Index capacity_;
    std::vector<Step> steps_;
    std::vector<Tensor> owners_;
};

}  // namespace

// The caller keeps alive the plans, the buffers at the addresses, and the caches.
void bind_program(nb::module_& module) {
    nb::class_<Program>(module, "Program")
        .def(nb::init<const std::string&, std::uintptr_t, Index>())
        .def("add", &Program::add, "x"_a, "y"_a.none(), "out"_a, "factor"_a)
        .def("gather", &Program::gather)
        .def("norm", &Program::norm)
        .def("rotate", &Program::rotate)
        .def("gate", &Program::gate)
        .def("quantize", &Program::quantize)
        .def("linear", &Program::linear, "x"_a, "quantized"_a.none(), "quantized_addresses"_a, "weight"_a,
             "addresses"_a, "transposed"_a, "bias"_a.none(), "out"_a)
        .def("attend", &Program::attend, "cache"_a, "query"_a, "key"_a, "value"_a, "out"_a, "heads"_a, "scale"_a,
             "softcap"_a, "window"_a, "sinks"_a.none())
        .def("experts", &Program::experts)
        .def("run", &Program::run);
}

}  // namespace bt
