#include "worker/train/sparse_tables.h"

#include <algorithm>
#include <cereal/types/unordered_map.hpp>
#include <numeric>
#include <unordered_map>
#include <utility>

#include "core/graph/index.h"
#include "core/graph/mask.h"
#include "core/runtime/training_executor.h"
#include "core/tensor/autodiff.h"
#include "core/tensor/encoding.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "worker/comm/team.h"

namespace wring {
namespace {

using Rows = std::vector<int64_t>;

void sort_and_deduplicate(Rows& rows) {
  std::ranges::sort(rows);
  rows.erase(std::unique(rows.begin(), rows.end()), rows.end());
}

bool is_lookup(const GraphIndex::Use& use, const Tensor& table) {
  const int64_t axis = use.node->integer("axis", 0);
  return use.node->op == "Gather" && use.input == 0 && (axis == 0 || axis == -table.rank());
}

// The nodes that look rows up; none if something else reads the parameter's values.
std::vector<std::string> find_lookups(const std::string& parameter, const GraphIndex& index) {
  std::vector<std::string> lookups;
  for (const GraphIndex::Use& use : index.uses(parameter)) {
    if (use.node->op == "Shape" || use.node->op == "Size") continue;
    if (!is_lookup(use, *index.constant(parameter)) || index.is_output(parameter)) return {};
    lookups.push_back(use.node->name);
  }
  return lookups;
}

}  // namespace

class SparseTables::Table {
 public:
  Table(Parameter parameter, const Tensor& original)
      : parameter_(std::move(parameter)),
        original_(row_major(original)),
        width_(original.size() / original.dim(0)) {}

  const std::string& name() const { return parameter_.name; }
  const Shape& shape() const { return original_.shape(); }

  // The rows end to end.
  Tensor values_of(const Rows& rows) const { return read(rows, 0); }

  void add_gradient(Rows rows, const Tensor& gradient) {
    gradients_.emplace_back(std::move(rows), row_major(to_device(gradient, host())));
  }

  Rows rows_with_gradients() const {
    Rows all;
    for (const auto& [rows, gradient] : gradients_) all.insert(all.end(), rows.begin(), rows.end());
    sort_and_deduplicate(all);
    return all;
  }

  // `rows` must include this rank's own.
  void choose(Rows rows) {
    sort_and_deduplicate(rows);
    chosen_ = std::move(rows);
  }

  // The chosen rows, with this rank's gradients, which it then forgets.
  Bucket take_chosen() {
    Tensor total = full({std::ssize(chosen_) * width_}, 0, DType::kFloat32);
    for (const auto& [rows, gradient] : std::exchange(gradients_, {})) {
      const float* term = gradient.values<float>().data();
      float* sums = total.mutable_values<float>().data();
      for (const int64_t row : rows) {
        float* sum = sums + (std::ranges::lower_bound(chosen_, row) - chosen_.begin()) * width_;
        std::transform(term, term + width_, sum, sum, std::plus());
        term += width_;
      }
    }
    return {.decays = parameter_.decays,
            .rate_multiplier = parameter_.rate_multiplier,
            .values = chosen_values_ = read(chosen_, 0),
            .gradient = std::move(total),
            .first_moment = parts_ > 1 ? read(chosen_, 1) : Tensor(),
            .second_moment = parts_ > 2 ? read(chosen_, 2) : Tensor()};
  }

  void update(const Bucket& rows) {
    Tensors parts{rows.values, rows.first_moment, rows.second_moment};
    std::erase_if(parts, [](const Tensor& part) { return !part.defined(); });
    parts_ = std::ssize(parts);
    for (int64_t part = 0; part < parts_; ++part) store(chosen_, part, parts[part]);
    last_updated_ = std::move(chosen_);
    values_before_update_ = std::move(chosen_values_);
  }

  void undo_last_update() {
    if (!last_updated_.empty()) store(last_updated_, 0, values_before_update_);
  }

  Tensor whole() const {
    if (trained_.empty()) return original_;
    Tensor table = Tensor::copy_of(original_.address(), shape(), DType::kFloat32);
    float* values = table.mutable_values<float>().data();
    for (const auto& [row, state] : trained_)
      std::copy_n(state.data(), width_, values + row * width_);
    table.freeze();
    return table;
  }

  std::string state() const {
    return encode(parts_, trained_, last_updated_, values_before_update_);
  }
  void restore(std::string_view state) {
    decode(state, parts_, trained_, last_updated_, values_before_update_);
  }

 private:
  // A row's state has these parts: its values, then as many moments as the optimizer keeps.
  Tensor read(const Rows& rows, int64_t part) const {
    Tensor result = Tensor::empty({std::ssize(rows) * width_}, DType::kFloat32);
    const float* originals = original_.values<float>().data();
    float* next = result.mutable_values<float>().data();
    for (const int64_t row : rows) {
      if (const auto state = trained_.find(row); state != trained_.end()) {
        next = std::copy_n(state->second.data() + part * width_, width_, next);
      } else {
        next = part == 0 ? std::copy_n(originals + row * width_, width_, next)
                         : std::fill_n(next, width_, 0.0F);
      }
    }
    return result;
  }

  void store(const Rows& rows, int64_t part, const Tensor& values) {
    const float* next = values.values<float>().data();
    for (const int64_t row : rows) {
      std::vector<float>& state = trained_.try_emplace(row, parts_ * width_).first->second;
      std::copy_n(next, width_, state.data() + part * width_);
      next += width_;
    }
  }

  Parameter parameter_;
  Tensor original_;
  int64_t width_;
  int64_t parts_ = 1;
  std::unordered_map<int64_t, std::vector<float>> trained_;  // states, by row

  std::vector<std::pair<Rows, Tensor>> gradients_;  // of this rank's lookups
  Rows chosen_;                                     // ascending
  Tensor chosen_values_;
  Rows last_updated_;
  Tensor values_before_update_;
};

class SparseTables::Lookup final : public TrainingNode {
 public:
  Lookup(Table& table, Device& device) : table_(table), device_(device) {}

  Tensors forward(Tensors& inputs, StepReducer& ranks) override {
    const Shape& table = table_.shape();
    Rows rows = normalize_indices(detach(inputs[1]), table.front()).to_vector<int64_t>();
    Shape shape = inputs[1].shape();
    shape.insert(shape.end(), table.begin() + 1, table.end());
    Tensor values = to_device(reshape(table_.values_of(rows), shape), device_);
    // A stand-in sample uses no row, but must go back through the model like any other.
    const bool is_real = ranks.local_samples() > 0;
    return single(with_gradient(std::move(values), {track(Tensor::scalar(0.0F))},
                                [this, is_real, rows = std::move(rows)](const Tensor& gradient) {
                                  if (is_real) table_.add_gradient(rows, gradient);
                                  return Tensors();
                                }));
  }

  void store(Model& /*model*/) const override {}

 private:
  Table& table_;
  Device& device_;
};

SparseTables::SparseTables(TrainingProblem problem, bool is_enabled, const Team& team,
                           Device& device)
    : rest_(std::move(problem)), rank_(team.rank()), rank_count_(team.size()) {
  if (!is_enabled) return;
  const Model needed = computing(rest_.model, rest_.tensors);
  const GraphIndex index(needed.graph);
  const NamedTensors masks = find_masks(rest_.model);
  TrainingNodes lookups;
  for (const Parameter& parameter : std::exchange(rest_.parameters, {})) {
    const std::vector<std::string> nodes = find_lookups(parameter.name, index);
    if (nodes.empty() || masks.contains(parameter.name) || parameter.units.defined()) {
      rest_.parameters.push_back(parameter);
      continue;
    }
    tables_.push_back(std::make_unique<Table>(parameter, *index.constant(parameter.name)));
    for (const std::string& node : nodes) {
      lookups[node] = std::make_shared<Lookup>(*tables_.back(), device);
    }
  }
  // So that the executor does not copy the tables to its device.
  for_each_node(rest_.model.graph, [&](Node& node) {
    if (lookups.contains(node.name)) node.inputs[0].clear();
  });
  rest_.nodes.merge(lookups);
}

SparseTables::~SparseTables() = default;

// Each rank fills its own part of a message, so that the sum holds every rank's rows.
void SparseTables::agree_on_rows(StepReducer& ranks) {
  std::vector<Rows> own;
  std::vector<int64_t> starts(tables_.size() * rank_count_ + 1);  // by table, then by rank
  for (size_t i = 0; i < tables_.size(); ++i) {
    own.push_back(tables_[i]->rows_with_gradients());
    starts[i * rank_count_ + rank_ + 1] = std::ssize(own.back());
  }
  starts = ranks.sum(Tensor::of(starts)).to_vector<int64_t>();
  std::partial_sum(starts.begin(), starts.end(), starts.begin());

  Rows all(starts.back());
  for (size_t i = 0; i < tables_.size(); ++i) {
    std::ranges::copy(own[i], all.begin() + starts[i * rank_count_ + rank_]);
  }
  if (!all.empty()) all = ranks.sum(Tensor::of(all)).to_vector<int64_t>();
  for (size_t i = 0; i < tables_.size(); ++i) {
    tables_[i]->choose(
        {all.begin() + starts[i * rank_count_], all.begin() + starts[(i + 1) * rank_count_]});
  }
}

std::vector<Bucket> SparseTables::take_used_rows(StepReducer& ranks) {
  if (tables_.empty()) return {};
  agree_on_rows(ranks);
  std::vector<Bucket> buckets;
  Tensors gradients;
  for (const std::unique_ptr<Table>& table : tables_) {
    gradients.push_back(buckets.emplace_back(table->take_chosen()).gradient);
  }
  Tensor sums = concatenate(gradients, 0);
  if (sums.size() > 0) sums = ranks.sum(std::move(sums));
  int64_t start = 0;
  for (Bucket& bucket : buckets) {
    bucket.gradient = slice(sums, 0, start, bucket.gradient.size());
    start += bucket.gradient.size();
  }
  return buckets;
}

void SparseTables::update(const std::vector<Bucket>& rows) {
  for (size_t i = 0; i < tables_.size(); ++i) tables_[i]->update(rows[i]);
}

void SparseTables::undo_last_update() {
  for (const std::unique_ptr<Table>& table : tables_) table->undo_last_update();
}

std::vector<std::string> SparseTables::state() const {
  std::vector<std::string> state(tables_.size());
  std::ranges::transform(tables_, state.begin(), &Table::state);
  return state;
}

void SparseTables::restore(const std::vector<std::string>& state) {
  for (size_t i = 0; i < tables_.size(); ++i) tables_[i]->restore(state.at(i));
}

void SparseTables::write(Model& model) const {
  for_each_graph(model.graph, [&](Graph& graph) {
    for (const std::unique_ptr<Table>& table : tables_) {
      const auto constant = graph.constants.find(table->name());
      if (constant != graph.constants.end()) constant->second = table->whole();
    }
  });
}

}  // namespace wring
