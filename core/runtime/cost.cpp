#include "core/runtime/cost.h"

#include <algorithm>
#include <array>
#include <span>
#include <unordered_map>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/files/fused_domain.h"
#include "core/files/onnx.h"
#include "core/graph/index.h"
#include "core/graph/packed/unpack_node.h"
#include "core/runtime/executor.h"
#include "core/runtime/limits.h"
#include "core/runtime/operators/attention.h"
#include "core/runtime/preparation.h"
#include "core/runtime/scaled_products.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// The shapes that decide a node's cost: those of some inputs, then of its first output.
using Shapes = std::vector<Shape>;

struct CostRule {
  std::vector<size_t> inputs;
  int64_t (*count)(const Node& node, const Shapes& shapes);
  bool reads_output = true;
};

// The elements for each index of the first axis.
int64_t row_size(const Shape& shape) {
  return shape.empty() ? 1 : element_count({shape.begin() + 1, shape.end()});
}

// Each element of the last tensor meets one row of the weight.
int64_t count_conv(const Node& /*node*/, const Shapes& shapes) {
  return row_size(shapes[0]) * element_count(shapes[1]);
}

int64_t count_matmul(const Node& /*node*/, const Shapes& shapes) {
  return shapes[0].empty() ? 0 : shapes[0].back() * element_count(shapes[1]);
}

int64_t count_gemm(const Node& /*node*/, const Shapes& shapes) {
  return element_count(shapes[0]) * row_size(shapes[1]);
}

// Every weight is used once for each step of each sequence.
int64_t count_recurrent(const Node& /*node*/, const Shapes& shapes) {
  if (shapes[0].size() != 3) return 0;
  return shapes[0][0] * shapes[0][1] * (element_count(shapes[1]) + element_count(shapes[2]));
}

// For two operands, one for each combination of the labels' values.
int64_t count_einsum(const Node& node, const Shapes& shapes) {
  std::string equation = node.text("equation", "");
  std::erase(equation, ' ');
  equation = equation.substr(0, equation.find("->"));
  const size_t comma = equation.find(',');
  const std::array terms = {equation.substr(0, comma), equation.substr(comma + 1)};
  // An axis under an ellipsis is labelled by its distance from the ellipsis's end.
  std::map<int64_t, int64_t> sizes;
  for (size_t operand = 0; operand < terms.size(); ++operand) {
    const std::string& term = terms[operand];
    const int64_t rank = std::ssize(shapes[operand]);
    const size_t ellipsis = term.find("...");
    const int64_t before = ellipsis == std::string::npos ? term.size() : ellipsis;
    const int64_t after = ellipsis == std::string::npos ? 0 : term.size() - ellipsis - 3;
    for (int64_t axis = 0; axis < rank; ++axis) {
      int64_t label = axis - (rank - after);
      if (label >= 0) label = static_cast<uint8_t>(term[term.size() - after + label]);
      if (axis < before) label = static_cast<uint8_t>(term[axis]);
      int64_t& size = sizes.try_emplace(label, 1).first->second;
      if (size == 1) size = shapes[operand][axis];
    }
  }
  int64_t count = 1;
  for (const auto& [label, size] : sizes) count *= size;
  return count;
}

// Each element of the queries, and each of the result, meets every key, past ones included.
int64_t count_attention(const Node& /*node*/, const Shapes& shapes) {
  int64_t keys = 0;
  for (const Shape& part : std::span(shapes).subspan(1, shapes.size() - 2)) {
    keys += part.size() < 2 ? 0 : part.end()[-2];
  }
  return keys * (element_count(shapes.front()) + element_count(shapes.back()));
}

// As if each query met every key, which is how the other forms of attention count.
int64_t count_grouped_attention(const Node& /*node*/, const Shapes& shapes) {
  if (shapes.front().size() != 3) return 0;
  const int64_t past = shapes.size() > 2 && shapes[1].size() == 4 ? shapes[1][2] : 0;
  return 2 * (past + shapes.front()[1]) * element_count(shapes.back());
}

const CostRule* find_rule(const Node& node) {
  static const std::unordered_map<std::string, CostRule> kRules = {
      {"Conv", {{1}, count_conv}},
      {"ConvInteger", {{1}, count_conv}},
      {"QLinearConv", {{3}, count_conv}},
      {"ConvTranspose", {{1, 0}, count_conv, false}},
      {"MatMul", {{0}, count_matmul}},
      {"MatMulInteger", {{0}, count_matmul}},
      {"QLinearMatMul", {{0}, count_matmul}},
      {"Gemm", {{0}, count_gemm}},
      {"Einsum", {{0, 1}, count_einsum, false}},
      {"RNN", {{0, 1, 2}, count_recurrent, false}},
      {"DynamicQuantizeLSTM", {{0, 1, 2}, count_recurrent, false}},
      {"GRU", {{0, 1, 2}, count_recurrent, false}},
      {"LSTM", {{0, 1, 2}, count_recurrent, false}},
  };
  if (node.op == attention::kOp && node.domain == kFusedDomain) {
    using namespace attention;
    static const CostRule kAlone{{kQuery, kKey}, count_attention};
    static const CostRule kWithPast{{kQuery, kKey, kPastKey}, count_attention};
    return node.input(kPastKey).empty() ? &kAlone : &kWithPast;
  }
  if (node.op == attention::kGroupedOp && node.domain == kFusedDomain) {
    static const CostRule kAlone{{0}, count_grouped_attention};
    static const CostRule kWithPast{{0, 3}, count_grouped_attention};
    return node.input(3).empty() ? &kAlone : &kWithPast;
  }
  if (node.op == "Einsum" && node.inputs.size() != 2) return nullptr;
  const auto found = kRules.find(node.op);
  return (node.domain.empty() || node.domain == "com.microsoft") && found != kRules.end()
             ? &found->second
             : nullptr;
}

const std::string& first_output(const Node& node) {
  return *std::ranges::find_if(node.outputs, [](const std::string& name) { return !name.empty(); });
}

std::vector<std::string> deciding_tensors(const Node& node, const CostRule& rule) {
  std::vector<std::string> names;
  names.reserve(rule.inputs.size() + 1);
  for (size_t input : rule.inputs) names.push_back(node.input(input));
  if (rule.reads_output) names.push_back(first_output(node));
  return names;
}

Model expanded(Model model) {
  prune(model.graph, {});
  expand_functions(model);
  dequantize_scaled_products(model);
  prune(model.graph, {});
  return model;
}

Model with_inputs_fixed(Model model, int64_t free_size) {
  for (const std::string& input : model.graph.inputs) {
    auto& shape = model.types.at(input).shape;
    for (size_t axis = 0; shape && axis < shape->size(); ++axis) {
      const int64_t size = (*shape)[axis].size;
      if (size < 0) (*shape)[axis] = {axis == 0 ? 1 : free_size};
    }
  }
  // Inference keeps what an output declares, dynamic axes included.
  const GraphIndex declared(model.graph);
  for (const std::string& output : model.graph.outputs) {
    if (declared.producer(output) != nullptr) model.types.at(output).shape.reset();
  }
  infer_types(model);
  return model;
}

// One is a valid token, mask, length and divisor.
NamedTensors inputs_of_ones(const Model& model) {
  NamedTensors inputs;
  for (const std::string& input : model.graph.inputs) {
    inputs[input] =
        full(known_shape(model, input).value_or(Shape()), 1, model.types.at(input).dtype);
  }
  return inputs;
}

}  // namespace

std::map<std::string, int64_t> count_multiply_adds(const Model& model, const NamedTensors& inputs) {
  const Model counted = expanded(model);
  // A node is counted when its output appears, from the latest shapes of its inputs.
  std::vector<std::string> observed;
  std::vector<const Node*> completed_by;
  std::map<std::string, int64_t> counts;
  for_each_node(counted.graph, [&](const Node& node) {
    const CostRule* rule = find_rule(node);
    if (rule == nullptr) return;
    counts[node.name] = 0;
    for (size_t input : rule->inputs) observed.push_back(node.input(input));
    observed.push_back(first_output(node));
    completed_by.resize(observed.size());
    completed_by.back() = &node;
  });
  std::unordered_map<std::string, Shape> latest;
  const Executor executor(counted, host(), observed, WeightCopies::kPerUse);
  executor.run(inputs, [&](size_t position, const Tensor& value) {
    latest[observed[position]] = value.shape();
    const Node* node = completed_by[position];
    if (node == nullptr) return;
    const CostRule& rule = *find_rule(*node);
    Shapes shapes;
    for (const std::string& name : deciding_tensors(*node, rule)) shapes.push_back(latest.at(name));
    counts[node->name] += rule.count(*node, shapes);
  });
  return counts;
}

std::map<std::string, int64_t> count_multiply_adds(const Model& model, int64_t free_size) {
  const Model counted = with_inputs_fixed(expanded(model), free_size);
  const GraphIndex index(counted.graph);
  std::map<std::string, int64_t> counts;
  bool is_complete = true;
  for_each_node(counted.graph, [&](const Node& node) {
    const CostRule* rule = find_rule(node);
    if (rule == nullptr) return;
    Shapes shapes;
    for (const std::string& name : deciding_tensors(node, *rule)) {
      const Tensor* constant = index.constant(name);
      const auto shape = constant != nullptr ? constant->shape() : known_shape(counted, name);
      if (!shape || std::ranges::count(*shape, -1) > 0) {
        is_complete = false;
        return;
      }
      shapes.push_back(*shape);
    }
    counts[node.name] = rule->count(node, shapes);
  });
  if (is_complete) return counts;
  // Inference loses the shapes that a transformer computes.
  try {
    // These inputs are made up, so their sizes earn no memory.
    const MemoryAllowance allowance = allowance_for_run(weight_bytes(model), {});
    return count_multiply_adds(model, inputs_of_ones(counted));
  } catch (const InputError& error) {
    log_debug(fmt::format("some multiply-adds are not counted: {}", error.what()));
    return counts;
  }
}

bool has_fixed_sample_shape(const Model& model) {
  return std::ranges::all_of(model.graph.inputs, [&](const std::string& input) {
    const std::optional<Shape> shape = known_shape(model, input);
    return shape &&
           (shape->empty() || std::find(shape->begin() + 1, shape->end(), -1) == shape->end());
  });
}

int64_t count_parameters(const Tensor& constant) {
  const bool is_trained = constant.dtype() != DType::kInt64 && constant.dtype() != DType::kBool;
  return is_trained ? constant.size() : 0;
}

int64_t count_parameters(const Model& model) {
  const auto packed = packed_constants(model.graph);
  int64_t count = 0;
  for_each_graph(model.graph, [&](const Graph& graph) {
    for (const auto& [name, constant] : graph.constants) {
      count += packed.contains(name) ? packed.at(name)->columns_in(constant.size())
                                     : count_parameters(constant);
    }
  });
  return count;
}

}  // namespace wring
