#include "quant/tables/remaining_weights.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <map>
#include <set>

#include "core/base/arithmetic.h"
#include "core/graph/edit.h"
#include "core/runtime/operators/recurrent.h"
#include "core/tensor/finite.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/layer.h"
#include "quant/place/shared_weights.h"

namespace wring {
namespace {

// Simulating a table takes a float copy of it.
constexpr int64_t kLargestCopiedTableBytes = int64_t{1} << 30U;
// A layer that keeps to fewer codes was given fewer bits, which were not meant for its twins.
constexpr int64_t kLeastSharedLimit = 63;
// Measured in ONNX Runtime on AVX2: at this size its integer LSTM is a fifth faster than the float
// one, and at 48 hardly as fast.
constexpr int64_t kLeastIntegerLstmSize = 64;

// The most noise that 8 bits may leave in the usual column of a table or of a recurrent layer.
constexpr double kMostColumnNoise = 0.005;

// A float32 constant, and the inputs that read it as a weight with no quantizer between.
struct FloatWeight {
  std::string name;
  Tensor values;
  std::vector<GraphIndex::Use> readers;
  std::optional<int64_t> axis;  // that has a scale for each entry
  std::string left_float;       // the reason, or ""
  Quantizer quantizer;
};

// What the file can hold as one.
struct Twins {
  std::vector<FloatWeight*> floats;
  std::vector<Quantizer> grids;  // that layers have laid over the same values already
};

bool is_recurrent(const Node& node) {
  return node.op == "LSTM" || node.op == "GRU" || node.op == "RNN";
}

// With lengths, the runtime takes its ranges over other steps than the operator's definition has.
bool suits_integer_lstm(const Node& node, const Target& target) {
  return target.has_integer_lstm && node.op == "LSTM" && node.input(4).empty() &&
         node.integer("layout", 0) == 0 && node.integer("hidden_size", 0) >= kLeastIntegerLstmSize;
}

Quantizer stored_quantizer(const Tensor& scale, int64_t limit, int64_t axis, int64_t block = 0) {
  return {
      .scale = row_major(scale),
      .zero_point = full(scale.shape(), 0, DType::kFloat32),
      .codes = {-limit, limit},
      .axis = axis,
      .ranging = Ranging::kFixed,
      .block = block,
      .is_weight_only = true,
      .format = limit > range_of(DType::kInt8).highest ? kWideWeightFormat : kStoredWeightFormat};
}

// Such a table holds numbers to be looked up, such as ids, and not learned values.
bool holds_whole_numbers(const Tensor& table) {
  const auto is_whole = [](const Tensor& x) {
    return reduce(ReduceOp::kAbsMax, x - map(MapOp::kRound, x), all_axes(x)).item<float>() == 0;
  };
  return is_whole(slice(table, 0, table.dim(0) / 2, 1)) && is_whole(table);
}

// Whether a few large columns set each row's scale, so that the usual one is rounded away. Nothing
// smooths such weights, and some steps have no data to find the harm by.
bool has_uneven_columns(const Tensor& weights) {
  constexpr int64_t kMostRows = 1024;
  const Tensor all = reshape(weights, {-1, weights.dim(-1)});
  const int64_t stride = divide_up(all.dim(0), kMostRows);
  const Tensor rows = slice(all, 0, 0, divide_up(all.dim(0), stride), stride);
  const Tensor steps = reduce(ReduceOp::kAbsMax, rows, {1}) * (1.0 / 127);
  const double noise = reduce(ReduceOp::kSum, steps * steps, {0, 1}).item<double>() / 12;
  std::vector<double> energies = reduce(ReduceOp::kSum, rows * rows, {0}).to_vector<double>();
  std::erase(energies, 0);
  std::ranges::sort(energies);
  return !energies.empty() && noise > kMostColumnNoise * energies[energies.size() / 2];
}

// The scales of a weight, at any limit on its codes.
class ScaleFitter {
 public:
  explicit ScaleFitter(const FloatWeight& weight) : axis_(weight.axis.value_or(0)) {
    const Tensor& x = weight.values;
    if (is_recurrent(*weight.readers.front().node) && x.rank() == 3) {
      axis_ = 2;  // one block is all that a gate of one direction sums over
      block_ = x.dim(axis_);
      magnitudes_ = reduce(ReduceOp::kAbsMax, x, {axis_});
    } else if (weight.axis && x.size() >= kFewestValuesForScale * x.dim(axis_)) {
      magnitudes_ = reshape(reduce(ReduceOp::kAbsMax, x, axes_but(x, axis_)), {-1});
    } else {
      magnitudes_ = reshape(reduce(ReduceOp::kAbsMax, x, all_axes(x)), {});
    }
    if (magnitudes_.size() == 1) magnitudes_ = reshape(magnitudes_, {});
  }

  Quantizer fit(int64_t limit) const {
    const Tensor scale = balanced_format(limit).fit(reshape(magnitudes_, {-1, 1}), {1}).scale;
    return stored_quantizer(reshape(scale, magnitudes_.shape()), limit, axis_, block_);
  }

 private:
  int64_t axis_;
  int64_t block_ = 0;
  Tensor magnitudes_;
};

class WeightStorer {
 public:
  WeightStorer(const Model& model, const Target& target, const Selection<LayerSettings>& selection,
               const QuantizeOptions& options)
      : graph_(model.graph),
        index_(model.graph),
        target_(target),
        selection_(selection),
        options_(options) {
    for_each_node(graph_, [&](const Node& node) { find_weights(node); });
    for (auto& [name, weight] : weights_) weight.left_float = objection(weight);
    for (const auto& [likeness, twins] : find_twins()) fit(twins);
  }

  std::vector<LayerOutcome> outcomes() const {
    std::vector<LayerOutcome> layers;
    for_each_node(graph_, [&](const Node& node) {
      const std::vector<const FloatWeight*> own = weights_of(node);
      if (own.empty() || !may_store(node)) return;
      const auto stored = std::ranges::find_if(own, is_stored);
      layers.push_back({node.name, node.op, stored != own.end(),
                        stored != own.end() ? describe(node, **stored) : own.front()->left_float});
    });
    return layers;
  }

  // `graph` is the one that was read, so nothing else may be asked afterwards.
  void insert(Graph& graph) && {
    std::set<std::string> integer_lstms;
    for_each_node(graph_, [&](const Node& node) {
      const std::vector<const FloatWeight*> own = weights_of(node);
      if (runs_in_integers(node, own)) integer_lstms.insert(node.name);
    });
    NameMaker names(graph);
    std::map<std::string, std::string> outputs;  // by constant
    for (const auto& [name, weight] : weights_) {
      if (is_stored(&weight)) outputs[name] = names.make(name + "/stored");
    }
    for_each_graph(graph, [&](Graph& scope) {
      Graph added;
      for (Node& node : scope.nodes) {
        for (const WeightInput& read : weight_inputs_of(node)) {
          const auto output = outputs.find(node.input(read.input));
          if (output == outputs.end() || !reads_.contains({node.name, read.input})) continue;
          node.inputs[read.input] = output->second;
        }
        if (!integer_lstms.contains(node.name)) continue;
        const std::string rounded = names.make(node.name + "/input");
        add_quantizer(added, names, node.inputs[0], rounded, dynamic_quantizer());
        node.inputs[0] = rounded;
        node.attributes[kRoundsState] = int64_t{1};
      }
      // Beside its constant, a quantizer is within reach of every reader.
      for (const auto& [name, value] : scope.constants) {
        if (!outputs.contains(name)) continue;
        add_quantizer(added, names, name, outputs.at(name), weights_.at(name).quantizer);
      }
      scope.constants.merge(added.constants);
      std::ranges::move(added.nodes, std::back_inserter(scope.nodes));
    });
    if (!outputs.empty()) sort_nodes(graph);
  }

 private:
  static bool is_stored(const FloatWeight* weight) { return weight->left_float.empty(); }

  // `ops` can name only products, so one that leaves any out leaves out tables and recurrent
  // layers.
  bool may_store(const Node& node) const {
    const auto is_listed = [&](const std::string& op) {
      return std::ranges::count(options_.ops, op) > 0;
    };
    if (!selection_.exclusion(node).empty()) return false;
    if (!is_product(node)) return std::ranges::all_of(layer_ops(), is_listed);
    // Only its weights say whether one with groups is depthwise.
    return is_listed(selection_.original_op(node)) &&
           (node.op != "Conv" || node.integer("group", 1) == 1 || is_listed("DepthwiseConv"));
  }

  void find_weights(const Node& node) {
    if (node.op == "Gather" && !has_unquantizable_weights(node, index_)) return;
    for (const auto& [input, axis] : weight_inputs_of(node)) {
      const std::string& name = node.input(input);
      const Tensor* values = index_.constant(name);
      if (values == nullptr || values->dtype() != DType::kFloat32 || values->rank() < 2) continue;
      FloatWeight& weight = weights_.try_emplace(name, FloatWeight{name, *values}).first->second;
      // Only scales along its rows let a table be looked up as codes.
      if (weight.readers.empty() || node.op == "Gather") {
        const bool exists = axis >= -values->rank() && axis < values->rank();
        weight.axis = exists ? std::optional(normalize_axis(axis, values->rank())) : std::nullopt;
      }
      weight.readers.push_back({&node, input});
      reads_.emplace(node.name, input);
    }
  }

  std::vector<const FloatWeight*> weights_of(const Node& node) const {
    std::vector<const FloatWeight*> own;
    for (auto read = reads_.lower_bound({node.name, 0});
         read != reads_.end() && read->first == node.name; ++read) {
      own.push_back(&weights_.at(node.inputs[read->second]));
    }
    return own;
  }

  std::string objection(const FloatWeight& weight) const {
    if (!target_.folds_scaled_codes) {
      return fmt::format("{} takes 8-bit weights only for its integer layers", target_.name);
    }
    if (weight.values.size() < kFewestStoredValues) {
      return fmt::format("it has only {} weights", weight.values.size());
    }
    if (index_.is_output(weight.name)) return "its weights are also an output";
    for (const auto& [node, input] : index_.uses(weight.name)) {
      if (is_quantizer(*node) || node->op == "Shape" || node->op == "Size") continue;
      if (!reads_.contains({node->name, input}) || !may_store(*node)) {
        return fmt::format("'{}' ({}) also reads its weights, and keeps them float", node->name,
                           node->op);
      }
      if (node->op == "Gather" && weight.values.byte_count() > kLargestCopiedTableBytes) {
        return "it is over 1 GiB; quantize_embeddings takes such a table without copying it";
      }
      if (node->op == "Gather" && holds_whole_numbers(weight.values))
        return "it holds whole numbers";
    }
    return is_finite(weight.values) ? "" : "its weights are not finite";
  }

  std::map<Likeness, Twins> find_twins() {
    std::map<Likeness, Twins> found;
    for (auto& [name, weight] : weights_) {
      if (weight.values.size() < kFewestStoredValues) continue;
      found[likeness_of(weight.values)].floats.push_back(&weight);
    }
    if (found.empty()) return found;
    for_each_node(graph_, [&](const Node& node) {
      const Tensor* values = is_quantizer(node) ? index_.constant(node.inputs[0]) : nullptr;
      if (values == nullptr || values->size() < kFewestStoredValues) return;
      const auto twins = found.find(likeness_of(*values));
      if (twins == found.end()) return;
      twins->second.grids.push_back(*find_quantizer(index_, node.outputs[0]));
    });
    return found;
  }

  void fit(const Twins& twins) const {
    const auto kept = std::ranges::find_if_not(twins.floats, is_stored);
    for (FloatWeight* weight : twins.floats) {
      if (!is_stored(weight)) continue;
      if (kept == twins.floats.end()) {
        weight->quantizer = choose_grid(*weight, twins.grids);
      } else {
        weight->left_float = fmt::format("it is tied to '{}', which stays float", (*kept)->name);
      }
    }
  }

  // The narrower range of a twin's integer layer costs a bit, and saves a copy of the codes.
  Quantizer choose_grid(const FloatWeight& weight, const std::vector<Quantizer>& others) const {
    const ScaleFitter fitter(weight);
    const bool is_wide = std::ranges::any_of(weight.readers, [&](const GraphIndex::Use& use) {
      return selection_.settings(*use.node).weight_bits == kWideWeightBits;
    });
    if (is_wide) return fitter.fit(range_of(DType::kInt16).highest);
    for (const Quantizer& other : others) {
      const int64_t limit = other.codes.highest;
      if (limit < kLeastSharedLimit || limit != -other.codes.lowest) continue;
      Quantizer shared = fitter.fit(limit);
      if (have_equal_values(shared.scale, other.scale)) return shared;
    }
    const Node& reader = *weight.readers.front().node;
    const bool has_rows = (reader.op == "Gather" && weight.axis == 0) || is_recurrent(reader);
    if (has_rows && has_uneven_columns(weight.values)) {
      return fitter.fit(range_of(DType::kInt16).highest);
    }
    const bool is_integer = std::ranges::any_of(
        weight.readers, [&](const GraphIndex::Use& use) { return wants_integers(*use.node); });
    return fitter.fit(is_integer ? target_.weight_limit : range_of(DType::kInt8).highest);
  }

  bool wants_integers(const Node& node) const {
    return suits_integer_lstm(node, target_) && selection_.settings(node).ranges != Ranges::kNone;
  }

  bool runs_in_integers(const Node& node, const std::vector<const FloatWeight*>& own) const {
    const auto serves = [&](const FloatWeight* weight) {
      return is_stored(weight) && weight->quantizer.block != 0 &&
             weight->quantizer.codes.highest <= target_.weight_limit;
    };
    return wants_integers(node) && std::ranges::count_if(own, serves) == 2;
  }

  std::string describe(const Node& node, const FloatWeight& weight) const {
    const char* unit = node.op == "Gather" ? "row" : "channel";
    return fmt::format("{} activations; weights within ±{}, per {}",
                       runs_in_integers(node, weights_of(node)) ? "8-bit dynamic" : "float",
                       weight.quantizer.codes.highest,
                       weight.quantizer.scale.rank() == 0 ? "tensor" : unit);
  }

  const Graph& graph_;
  const GraphIndex index_;
  const Target& target_;
  const Selection<LayerSettings>& selection_;
  const QuantizeOptions& options_;
  std::map<std::string, FloatWeight> weights_;
  std::set<std::pair<std::string, size_t>> reads_;  // their readers' names and inputs
};

void note_outcomes(const std::vector<LayerOutcome>& stored, std::vector<LayerOutcome>& layers) {
  std::map<std::string, size_t> places;
  for (size_t place = 0; place < layers.size(); ++place) places[layers[place].name] = place;
  for (const LayerOutcome& outcome : stored) {
    const auto place = places.find(outcome.name);
    if (place == places.end()) {
      layers.push_back(outcome);
      continue;
    }
    LayerOutcome& layer = layers[place->second];
    // Why a product does not compute in integers is worth keeping.
    if (std::ranges::count(layer_ops(), layer.op) == 0) {
      layer = outcome;
    } else if (outcome.compressed) {
      layer.compressed = true;
      layer.detail = outcome.detail + "; " + layer.detail;
    }
  }
}

}  // namespace

void store_remaining_weights(Model& model, const Target& target,
                             const Selection<LayerSettings>& selection,
                             const QuantizeOptions& options, std::vector<LayerOutcome>& layers) {
  WeightStorer storer(model, target, selection, options);
  note_outcomes(storer.outcomes(), layers);
  std::move(storer).insert(model.graph);
}

}  // namespace wring
