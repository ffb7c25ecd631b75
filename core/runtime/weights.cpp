#include "core/runtime/weights.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "core/graph/edit.h"
#include "core/graph/index.h"
#include "core/graph/quantizer.h"
#include "core/runtime/preparation.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

using enum WeightRole;
using Roles = std::map<size_t, WeightRole>;  // by input

Roles layer_roles(const Node& node) {
  static const std::map<std::string, Roles> kRoles{
      {"Conv", {{1, kKernel}, {2, kBias}}},
      {"ConvTranspose", {{1, kKernel}, {2, kBias}}},
      {"DeformConv", {{1, kKernel}, {3, kBias}}},
      {"Gemm", {{0, kMatrix}, {1, kMatrix}, {2, kBias}}},
      {"MatMul", {{0, kMatrix}, {1, kMatrix}}},
      {"Einsum", {{0, kMatrix}, {1, kMatrix}, {2, kMatrix}}},
      {"RNN", {{1, kMatrix}, {2, kMatrix}, {3, kBias}}},
      {"GRU", {{1, kMatrix}, {2, kMatrix}, {3, kBias}}},
      {"LSTM", {{1, kMatrix}, {2, kMatrix}, {3, kBias}, {7, kBias}}},
      {"BatchNormalization", {{1, kGain}, {2, kBias}, {3, kRunningMean}, {4, kRunningVariance}}},
      {"InstanceNormalization", {{1, kGain}, {2, kBias}}},
      {"GroupNormalization", {{1, kGain}, {2, kBias}}},
      {"LayerNormalization", {{1, kGain}, {2, kBias}}},
      {"RMSNormalization", {{1, kGain}}},
      {"SimplifiedLayerNormalization", {{1, kGain}}},
      {"SkipLayerNormalization", {{1, kTable}, {2, kGain}, {3, kBias}, {4, kBias}}},
      {"SkipSimplifiedLayerNormalization", {{2, kGain}, {3, kBias}}},
      {"BiasGelu", {{1, kBias}}},
      {"FastGelu", {{1, kBias}}},
      {"MultiHeadAttention", {{3, kBias}}},
      {"PRelu", {{1, kSlope}}},
      {"Gather", {{0, kTable}}},
  };
  const auto found = kRoles.find(node.op);
  return found == kRoles.end() ? Roles() : found->second;
}

// Whether the values of its output are those of its first input, more or less.
bool passes_values_on(const Node& node) {
  static const NameSet kOps{"Identity", "Cast",    "CastLike",  "Transpose", "Reshape",
                            "Flatten",  "Squeeze", "Unsqueeze", "Expand",    "Tile",
                            "Slice",    "Split",   "Resize"};
  return node.domain == kWringDomain || kOps.contains(node.op);
}

bool is_uniform(const Tensor& values) {
  const Tensor dense = row_major(values);
  return std::ranges::adjacent_find(dense.values<float>(), std::not_equal_to()) ==
         dense.values<float>().end();
}

// Whether a formula made it: a mask, a grid of anchors, or sines and cosines of positions.
bool is_designed(const Tensor& table) {
  const Tensor dense = row_major(table);
  const std::span<const float> values = dense.values<float>();
  const auto is_round = [](float value) { return value * 2 == std::round(value * 2); };
  if (std::ranges::all_of(values, is_round)) return !is_uniform(dense);

  // The first positions come first, and among millions of learned values some match by chance.
  constexpr size_t kMostSearched = 1 << 16;
  const auto has_wave_at = [&](float angle) {
    return std::ranges::any_of(values.first(std::min(values.size(), kMostSearched)),
                               [&](float value) {
                                 return std::abs(value - std::sin(angle)) < 2e-7F ||
                                        std::abs(value - std::cos(angle)) < 2e-7F;
                               });
  };
  return has_wave_at(1) && has_wave_at(2) && has_wave_at(3) &&
         std::ranges::all_of(values, [](float value) { return std::abs(value) <= 1; });
}

// The edge by which a constant sets out for a layer.
struct Read {
  const Node* reader;
  size_t input;
  WeightRole role;
  std::vector<std::string> layers;

  const std::string& constant() const { return reader->inputs[input]; }
};

class WeightFinder {
 public:
  explicit WeightFinder(const Graph& graph) : index_(graph) {
    for_each_graph(graph, [&](const Graph& inner) {
      activations_.insert(inner.inputs.begin(), inner.inputs.end());
      if (&inner != &graph) past_a_layer_.insert(inner.inputs.begin(), inner.inputs.end());
    });
    for_each_node(graph, [&](const Node& node) { visit(node); });
  }

  const GraphIndex& index() const { return index_; }
  const std::vector<Read>& reads() const { return reads_; }

 private:
  static bool reads_any(const Node& node, const NameSet& tensors) {
    if (node.op == "Shape" || node.op == "Size") return false;
    if (passes_values_on(node)) return tensors.contains(node.input(0));
    return !node.subgraphs.empty() || std::ranges::any_of(node.inputs, [&](const auto& input) {
      return tensors.contains(input);
    });
  }

  void visit(const Node& node) {
    if (!reads_any(node, activations_)) return;
    activations_.insert(node.outputs.begin(), node.outputs.end());
    const size_t known = reads_.size();
    for (const auto& [input, role] : layer_roles(node)) {
      for (const GraphIndex::Use& use : origins(node, input)) {
        if (role == kTable && (value_of(use).rank() < 2 || is_designed(value_of(use)))) continue;
        reads_.push_back({use.node, use.input, role, {node.name}});
      }
    }
    // What is applied to the input before any layer is its normalization.
    const bool past_a_layer = reads_any(node, past_a_layer_);
    if (past_a_layer && (node.op == "Add" || node.op == "Mul" || node.op == "Concat")) {
      for (size_t input = 0; input < node.inputs.size(); ++input) add_operand(node, input);
    }
    if (past_a_layer || reads_.size() > known) {
      past_a_layer_.insert(node.outputs.begin(), node.outputs.end());
    }
  }

  void add_operand(const Node& node, size_t input) {
    const Node* product = node.op == "Add" ? product_behind(node.input(1 - input)) : nullptr;
    for (const GraphIndex::Use& use : origins(node, input)) {
      const Tensor& value = value_of(use);
      const auto long_axes = std::ranges::count_if(value.shape(), [](int64_t n) { return n > 1; });
      if (product != nullptr && value.rank() == 1 && (long_axes == 1 || has_one_column(*product))) {
        reads_.push_back({use.node, use.input, kBias, {node.name, product->name}});
        continue;
      }
      const bool is_padding = node.op == "Concat" && is_uniform(value);
      if (long_axes == 0 || is_padding || is_designed(value)) continue;
      const WeightRole added = long_axes == 1 && node.op == "Add" ? kBias : kTable;
      reads_.push_back({use.node, use.input, node.op == "Mul" ? kGain : added, {node.name}});
    }
  }

  // The MatMul with a weight that makes `tensor`, if one does.
  const Node* product_behind(const std::string& tensor) const {
    const Node* node = index_.producer(tensor);
    if (node != nullptr && is_quantizer(*node)) node = index_.producer(node->input(0));
    return node != nullptr && node->op == "MatMul" && !origins(*node, 1).empty() ? node : nullptr;
  }

  bool has_one_column(const Node& product) const {
    const Tensor& matrix = value_of(origins(product, 1).front());
    return std::ranges::count(matrix.shape(), matrix.size()) > 0;
  }

  // Where the float32 constants are read whose values make up an input that is not an activation.
  std::vector<GraphIndex::Use> origins(const Node& node, size_t input) const {
    const std::string& tensor = node.input(input);
    if (tensor.empty() || activations_.contains(tensor)) return {};
    if (const Tensor* constant = index_.constant(tensor)) {
      if (constant->dtype() != DType::kFloat32 || constant->size() == 0) return {};
      return {{&node, input}};
    }
    const Node* producer = index_.producer(tensor);
    if (producer == nullptr) return {};
    if (passes_values_on(*producer) || producer->op == "Gather") return origins(*producer, 0);
    static const NameSet kCombining{"Concat", "Add", "Sub", "Mul", "Div"};
    std::vector<GraphIndex::Use> found;
    for (size_t i = 0; kCombining.contains(producer->op) && i < producer->inputs.size(); ++i) {
      std::ranges::copy_if(origins(*producer, i), std::back_inserter(found),
                           [&](const GraphIndex::Use& use) { return value_of(use).size() > 1; });
    }
    return found;
  }

  const Tensor& value_of(const GraphIndex::Use& use) const {
    return *index_.constant(use.node->inputs[use.input]);
  }

  GraphIndex index_;
  NameSet activations_;   // tensors that depend on the values of an input
  NameSet past_a_layer_;  // those that depend on a weight too
  std::vector<Read> reads_;
};

// Returns whether it must be called again.
bool copy_accidentally_shared(Model& model) {
  const Graph original = model.graph;
  const WeightFinder finder(original);
  const GraphIndex& index = finder.index();
  NameSet identities;
  std::set<std::pair<std::string, size_t>> edges;
  for (const Read& read : finder.reads()) {
    const bool is_statistic = Weight{.role = read.role}.is_statistic();
    if (read.reader->op == "Identity" && !index.is_output(read.reader->outputs[0])) {
      identities.insert(read.reader->name);
    } else if (index.uses(read.constant()).size() > 1 &&
               (is_statistic || is_uniform(*index.constant(read.constant())))) {
      edges.emplace(read.reader->name, read.input);
    }
  }

  NameMaker names(original);
  for_each_graph(model.graph, [&](Graph& graph) {
    for (Node& node : graph.nodes) {
      if (identities.contains(node.name)) {
        graph.constants[node.outputs[0]] = *index.constant(node.inputs[0]);
      }
      // While Identity nodes remain, a constant that keeps its name may only seem to be shared.
      for (size_t input = 0; identities.empty() && input < node.inputs.size(); ++input) {
        if (!edges.contains({node.name, input})) continue;
        const Tensor& value = *index.constant(node.inputs[input]);
        node.inputs[input] = names.make(node.name + "/" + node.inputs[input]);
        graph.constants[node.inputs[input]] = value;
      }
    }
    std::erase_if(graph.nodes, [&](const Node& node) { return identities.contains(node.name); });
  });
  return !identities.empty();
}

Tensor uniform_within(double bound, const Shape& shape, uint64_t seed) {
  return map(MapOp::kAffine, random_uniform(shape, seed), {2 * bound, -bound});
}

}  // namespace

std::vector<Weight> separate_weights(Model& model) {
  while (copy_accidentally_shared(model)) {
  }
  remove_unused(model);
  const WeightFinder finder(model.graph);
  std::map<std::string, size_t> places;
  std::vector<Weight> weights;
  for (const Read& read : finder.reads()) {
    const auto [place, is_new] = places.try_emplace(read.constant(), weights.size());
    if (is_new) weights.push_back({read.constant(), read.role});
    std::ranges::copy(read.layers, std::back_inserter(weights[place->second].layers));
  }
  return weights;
}

Tensor initial_values(WeightRole role, const Shape& shape, uint64_t seed) {
  const auto count = static_cast<double>(element_count(shape));
  // He's bound, and Glorot's, which is the same whichever way round a matrix is stored.
  if (role == kKernel && !shape.empty()) {
    return uniform_within(std::sqrt(6 * static_cast<double>(shape[0]) / count), shape, seed);
  }
  if (role == kMatrix && !shape.empty()) {
    const int64_t rows = shape.size() < 2 ? 1 : shape[shape.size() - 2];
    return uniform_within(std::sqrt(6 / static_cast<double>(rows + shape.back())), shape, seed);
  }
  constexpr double kTableDeviation = 0.02;
  if (role == kTable) return uniform_within(kTableDeviation * std::sqrt(3), shape, seed);
  if (role == kSlope) return full(shape, 0.25, DType::kFloat32);
  return full(shape, role == kBias || role == kRunningMean ? 0 : 1, DType::kFloat32);
}

void leave_training_mode(Model& model) {
  for_each_node(model.graph, [](Node& node) {
    if (node.op == "Dropout") node.inputs.resize(1);
    if (node.op == "BatchNormalization" && node.attributes.erase("training_mode") > 0) {
      node.outputs.resize(1);
    }
  });
}

}  // namespace wring
