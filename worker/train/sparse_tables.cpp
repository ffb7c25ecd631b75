#include "worker/train/sparse_tables.h"

#include <algorithm>
#include <cereal/types/unordered_map.hpp>
#include <mutex>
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

// Rows, and for each its part of a gradient: row-major, on the host.
using RowGradients = std::vector<std::pair<Rows, Tensor>>;

// Each row once, ascending, with the sum of its gradients in their order.
std::pair<Rows, Tensor> merge_rows(const RowGradients& gradients, int64_t width) {
  Rows all;
  for (const auto& [rows, gradient] : gradients) all.insert(all.end(), rows.begin(), rows.end());
  sort_and_deduplicate(all);
  Tensor total = full({std::ssize(all) * width}, 0, DType::kFloat32);
  float* sums = total.mutable_values<float>().data();
  for (const auto& [rows, gradient] : gradients) {
    const float* term = gradient.values<float>().data();
    for (const int64_t row : rows) {
      float* sum = sums + (std::ranges::lower_bound(all, row) - all.begin()) * width;
      std::transform(term, term + width, sum, sum, std::plus());
      term += width;
    }
  }
  return {std::move(all), std::move(total)};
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

  // Threads call it at once.
  void add_gradient(int64_t micro_batch, const Rows& rows, const Tensor& gradient) {
    auto merged = merge_rows({{rows, row_major(to_device(gradient, host()))}}, width_);
    const std::scoped_lock lock(mutex_);
    own_gradients_[micro_batch].push_back(std::move(merged));
  }

  RowGradients take_own_gradients() {
    RowGradients in_order;
    for (auto& [micro_batch, gradients] : std::exchange(own_gradients_, {})) {
      std::ranges::move(gradients, std::back_inserter(in_order));
    }
    return in_order;
  }

  void adopt(RowGradients gradients) {
    std::ranges::move(gradients, std::back_inserter(gradients_));
  }

  // The rows of the adopted gradients, which it then forgets.
  Shard take_chosen() {
    Tensor total;
    std::tie(chosen_, total) = merge_rows(std::exchange(gradients_, {}), width_);
    return {.decays = parameter_.decays,
            .rate_multiplier = parameter_.rate_multiplier,
            .values = chosen_values_ = read(chosen_, 0),
            .gradient = std::move(total),
            .first_moment = parts_ > 1 ? read(chosen_, 1) : Tensor(),
            .second_moment = parts_ > 2 ? read(chosen_, 2) : Tensor()};
  }

  void update(const Shard& rows) {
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

  std::mutex mutex_;
  std::map<int64_t, RowGradients> own_gradients_;  // of a batch, by micro-batch
  RowGradients gradients_;                         // of a step, from all ranks
  Rows chosen_;                                    // ascending
  Tensor chosen_values_;
  Rows last_updated_;
  Tensor values_before_update_;
};

class SparseTables::Lookup final : public TrainingNode {
 public:
  Lookup(Table& table, Device& device) : table_(table), device_(device) {}

  Tensors forward(Tensors& inputs, MicroBatch& batch) override {
    const Shape& table = table_.shape();
    Rows rows = normalize_indices(detach(inputs[1]), table.front()).to_vector<int64_t>();
    Shape shape = inputs[1].shape();
    shape.insert(shape.end(), table.begin() + 1, table.end());
    Tensor values = to_device(reshape(table_.values_of(rows), shape), device_);
    const auto rule = [this, number = batch.number(),
                       rows = std::move(rows)](const Tensor& gradient) {
      table_.add_gradient(number, rows, gradient);
      return Tensors();
    };
    return single(with_gradient(std::move(values), {track(Tensor::scalar(0.0F))}, rule));
  }

  void store(Model& /*model*/) const override {}

 private:
  Table& table_;
  Device& device_;
};

SparseTables::SparseTables(TrainingProblem problem, bool is_enabled, Device& device)
    : rest_(std::move(problem)) {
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

// The ranks' micro-batches follow each other, so their gradients arrive in order.
void SparseTables::share_gradients(Team& team) {
  if (tables_.empty()) return;
  std::vector<RowGradients> own(tables_.size());
  std::ranges::transform(tables_, own.begin(), &Table::take_own_gradients);
  for (const std::string& message : team.all_gather(encode(own))) {
    auto theirs = decoded<std::vector<RowGradients>>(message);
    for (size_t i = 0; i < tables_.size(); ++i) tables_[i]->adopt(std::move(theirs[i]));
  }
}

std::vector<Shard> SparseTables::take_used_rows() {
  std::vector<Shard> rows(tables_.size());
  std::ranges::transform(tables_, rows.begin(), &Table::take_chosen);
  return rows;
}

void SparseTables::update(const std::vector<Shard>& rows) {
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
