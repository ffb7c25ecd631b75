#include "compression/train/language_problem.h"

#include <algorithm>
#include <cmath>

#include "compression/train/tuned_blocks.h"
#include "core/files/language/step_graph.h"
#include "core/graph/packed/activation_rounding.h"
#include "core/graph/packed/packing.h"
#include "core/graph/quantizer.h"
#include "core/graph/spill.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

constexpr const char* kHeadNode = "lm_head";

bool is_norm(const Node& node) {
  return node.op == "RMSNormalization" || node.op == "LayerNormalization";
}

bool is_matrix(const Weight& weight) {
  return weight.role == WeightRole::kMatrix || weight.role == WeightRole::kTable;
}

// A type's rounding error, beside that of 4.5 bits a weight.
double coarseness(const PackedFormat& format) { return std::exp2(4.5 - format.bits_per_weight()); }

// A power of two cannot move a little, and 8-bit codes err by little more than their factors do.
// The copies of a shared factor must stay equal.
bool has_factors_to_tune(const PackedFormat& format) {
  return !format.scheme.shared && format.scheme.factor_type != FactorType::kPowerOfTwo &&
         format.bits_per_weight() < 8;
}

// The residual stream, wherever a norm reads it.
std::vector<std::string> residual_states(const Graph& graph) {
  const GraphIndex index(graph);
  std::vector<std::string> states;
  for (const Node& node : graph.nodes) {
    const Node* source = is_norm(node) ? index.producer(node.input(0)) : nullptr;
    if (source != nullptr && source->op == "Add") states.push_back(node.input(0));
  }
  return states;
}

void add_float_parameters(TrainingProblem& problem, const std::vector<Weight>& weights) {
  std::map<std::string, DType> types;
  Spill widened;
  for (const Weight& weight : weights) {
    Tensor& values = problem.model.graph.constants.at(weight.name);
    if (values.dtype() != DType::kFloat32) types[weight.name] = values.dtype();
    (values = cast(values, DType::kFloat32)).freeze();
    if (types.contains(weight.name)) widened.move_out({&values});
    problem.parameters.push_back({weight.name, is_matrix(weight)});
  }
  problem.settle = [types](Model& model) {
    Spill spill;
    for (const auto& [name, dtype] : types) {
      Tensor& values = model.graph.constants.at(name);
      (values = cast(values, dtype)).freeze();
      spill.move_out({&values});
    }
  };
}

// A packed constant, and the parameters that stand for its factors.
struct TunedMatrix {
  const PackedFormat* format;
  std::vector<std::string> names;
  Tensors given;
};
using TunedMatrices = std::map<std::string, TunedMatrix>;

// Makes each node that unpacks one of them read its parameters too, or their rows that were looked
// up.
void attach_factors(TrainingProblem& problem, const TunedMatrices& matrices, NameMaker& names) {
  std::map<std::string, Node> lookups;  // by their outputs
  std::vector<Node> nodes;
  for (Node& node : problem.model.graph.nodes) {
    if (node.op == "Gather" && matrices.contains(node.input(0))) lookups[node.outputs[0]] = node;
    const auto lookup = lookups.find(node.input(0));
    const auto matrix = matrices.find((lookup != lookups.end() ? lookup->second : node).input(0));
    if (is_unpacking(node) && matrix != matrices.end()) {
      for (std::string factors : matrix->second.names) {
        if (lookup != lookups.end()) {
          const std::string rows = names.make(factors + "/Gather");
          nodes.push_back({rows, "Gather", {factors, lookup->second.input(1)}, {rows}});
          factors = rows;
        }
        node.inputs.push_back(factors);
      }
      problem.nodes[node.name] = make_tuned_unpacking(*matrix->second.format);
    }
    nodes.push_back(std::move(node));
  }
  problem.model.graph.nodes = std::move(nodes);
}

void pack_factors(Model& model, const TunedMatrices& matrices) {
  const auto are_equal = [](const Tensor& a, const Tensor& b) {
    return std::ranges::equal(a.values<float>(), b.values<float>());
  };
  Spill spill;
  for (const auto& [name, matrix] : matrices) {
    Tensors values;
    for (const std::string& each : matrix.names) values.push_back(model.graph.constants.at(each));
    if (std::ranges::equal(values, matrix.given, are_equal)) continue;
    Tensor& bytes = model.graph.constants.at(name);
    (bytes = packed_with_factors({matrix.format, bytes}, values)).freeze();
    spill.move_out({&bytes});
  }
  for (Node& node : model.graph.nodes) {
    if (is_unpacking(node)) node.inputs.resize(1);
  }
}

// A gain's channels differ widely, and a bias may have a few huge entries.
Tensor units_of_vector(const Weight& weight, const GraphIndex& index) {
  const Tensor& values = *index.constant(weight.name);
  if (weight.role == WeightRole::kGain) {
    const bool is_less_one = index.uses(weight.name).front().node->op == "Add";
    return map(MapOp::kAbs, values + (is_less_one ? 1 : 0));
  }
  std::vector<float> sizes = map(MapOp::kAbs, values).to_vector<float>();
  const auto median = sizes.begin() + std::ssize(sizes) / 2;
  std::ranges::nth_element(sizes, median);
  return Tensor::scalar(*median);
}

void add_tuned_parameters(TrainingProblem& problem, const std::vector<Weight>& weights) {
  Graph& graph = problem.model.graph;
  const auto formats = packed_constants(graph);
  double total = 0;
  double count = 0;
  for (const auto& [name, format] : formats) {
    const auto size = static_cast<double>(format->columns_in(graph.constants.at(name).size()));
    total += size * coarseness(*format);
    count += size;
  }
  const GraphIndex index(graph);
  NameMaker names(graph);
  TunedMatrices matrices;
  NamedTensors added;
  for (const Weight& weight : weights) {
    if (!is_matrix(weight)) {
      problem.parameters.push_back({.name = weight.name,
                                    .decays = false,
                                    .units = units_of_vector(weight, index) * (total / count)});
      continue;
    }
    const PackedFormat& format = *formats.at(weight.name);
    const auto [values, units] = factors_to_tune({&format, graph.constants.at(weight.name)});
    TunedMatrix& matrix = matrices[weight.name] = {&format, {}, values};
    for (size_t kind = 0; kind < values.size(); ++kind) {
      const std::string& name = matrix.names.emplace_back(names.make(weight.name + "/factors"));
      (added[name] = values[kind]).freeze();
      problem.parameters.push_back(
          {.name = name, .decays = false, .units = units[kind] * coarseness(format)});
    }
  }
  graph.constants.merge(added);
  attach_factors(problem, matrices, names);
  problem.settle = [matrices](Model& model) { pack_factors(model, matrices); };
}

}  // namespace

bool is_language_graph(const Model& model) {
  const Graph& graph = model.graph;
  const auto head = std::ranges::find(graph.nodes, kHeadNode, &Node::name);
  const auto quantizes = [](const Node& node) {
    return node.domain == kWringDomain && !is_unpacking(node) && !rounds_activations(node);
  };
  return graph.inputs == std::vector<std::string>{language::kTokenIds} &&
         graph.outputs == std::vector<std::string>{"logits"} && head != graph.nodes.end() &&
         head->op == "Gemm" && std::ranges::none_of(graph.nodes, quantizes);
}

bool is_packed_language_graph(const Model& model) {
  const GraphIndex index(model.graph);
  return is_language_graph(model) && std::ranges::any_of(model.graph.nodes, [&](const Node& node) {
           return node.op == "Gemm" && node.name != kHeadNode && packed_weights(node, index);
         });
}

std::vector<Weight> language_weights(const Model& model) {
  const GraphIndex index(model.graph);
  const auto formats = packed_constants(model.graph);
  const bool is_packed = is_packed_language_graph(model);
  std::vector<Weight> weights;
  std::map<std::string, size_t> places;
  const auto add = [&](const std::string& name, WeightRole role, const Node& layer) {
    const Tensor* values = index.constant(name);
    if (values == nullptr) return;
    const auto format = formats.find(name);
    const bool is_trained =
        format != formats.end()
            ? is_packed && has_factors_to_tune(*format->second)
            : is_floating(values->dtype()) && !(is_packed && is_matrix({name, role}));
    if (!is_trained) return;
    const auto [place, is_new] = places.try_emplace(name, weights.size());
    if (is_new) weights.push_back({name, role});
    weights[place->second].layers.push_back(layer.name);
  };
  for (const Node& node : model.graph.nodes) {
    add(weight_constant(node, index),
        node.op == "Gather" ? WeightRole::kTable : WeightRole::kMatrix, node);
    if (is_norm(node)) {
      const Node* adding_one = index.producer(node.input(1));
      add(adding_one != nullptr ? adding_one->input(0) : node.input(1), WeightRole::kGain, node);
    }
    if (is_norm(node) || node.op == "Gemm") add(node.input(2), WeightRole::kBias, node);
  }
  return weights;
}

void add_language_parameters(TrainingProblem& problem, const std::vector<Weight>& weights) {
  problem.cuts = residual_states(problem.model.graph);
  (is_packed_language_graph(problem.model) ? add_tuned_parameters : add_float_parameters)(problem,
                                                                                          weights);
}

}  // namespace wring
