#include "distill/pairing.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "core/base/error.h"
#include "core/base/text.h"
#include "core/graph/index.h"
#include "core/graph/quantizer.h"
#include "core/runtime/registry.h"

namespace wring {
namespace {

using Names = std::set<std::string>;

// These keep their first input's values, to rounding, and their order.
const Names kCopies{"Identity", "Cast",      "Dropout",    "Reshape",        "Flatten",
                    "Squeeze",  "Unsqueeze", kQuantizerOp, "QuantizeLinear", "DequantizeLinear"};

// After these, an element of the student's need not stand for the same thing as the teacher's.
const Names kChoices{"NonMaxSuppression", "TopK",   "NonZero", "Unique",
                     "Compress",          "ArgMax", "ArgMin",  "Range"};

std::vector<std::string> all_inputs(const Node& node) {
  std::vector<std::string> inputs = captured_inputs(node);
  inputs.insert(inputs.begin(), node.inputs.begin(), node.inputs.end());
  return inputs;
}

// One model's main graph, with the questions that both student and teacher are asked.
class Side {
 public:
  Side(const Model& model, std::string role)
      : model_(model), index_(model.graph), role_(std::move(role)) {}

  const Model& model() const { return model_; }
  const Node* producer(const std::string& tensor) const { return index_.producer(tensor); }

  bool computes(const std::string& tensor) const {
    return producer(tensor) != nullptr && index_.scope(tensor) == &model_.graph;
  }

  // A tensor of unknown type is taken to be.
  bool is_float(const std::string& tensor) const {
    const auto type = model_.types.find(tensor);
    return type == model_.types.end() || is_floating(type->second.dtype);
  }

  void require(const std::string& tensor) const {
    if (computes(tensor)) {
      if (is_float(tensor)) return;
      throw InputError("the {}'s '{}' does not hold floats; name a tensor before it", role_,
                       tensor);
    }
    if (producer(tensor) != nullptr) {
      throw InputError("the {}'s '{}' is inside an If, Loop or Scan; name a tensor outside it",
                       role_, tensor);
    }
    std::vector<std::string> computed;
    for (const Node& node : model_.graph.nodes) {
      if (node.name == tensor) {
        throw InputError("the {}'s '{}' is a node; name its output, '{}'", role_, tensor,
                         node.outputs.front());
      }
      computed.push_back(node.outputs.front());
    }
    throw InputError("the {} computes no tensor '{}'; {}", role_, tensor,
                     suggest(tensor, computed));
  }

  // The Softmax or LogSoftmax that `tensor` is the result of, or null.
  const Node* softmax(const std::string& tensor) const {
    const Node* node = origin(tensor);
    return node != nullptr && (node->op == "Softmax" || node->op == "LogSoftmax") ? node : nullptr;
  }

  bool holds_class_scores(const std::string& output) const {
    if (!is_float(output)) return false;
    if (softmax(output) != nullptr) return true;
    const Shape shape = known_shape(model_, output).value_or(Shape{});
    if (shape.size() < 2 || shape[shape.size() > 3 ? 1 : shape.size() - 1] == 1) return false;
    return output.find("logit") != std::string::npos || (shape.size() == 2 && is_linear(output));
  }

 private:
  const Node* origin(const std::string& tensor) const {
    const Node* node = producer(tensor);
    while (node != nullptr && kCopies.contains(node->op)) node = producer(node->input(0));
    return node;
  }

  // Whether a product makes it, perhaps with a bias.
  bool is_linear(const std::string& tensor) const {
    const auto is_product = [&](const std::string& name) {
      const Node* node = origin(name);
      return node != nullptr && (node->op == "Gemm" || node->op == "MatMul" || node->op == "Conv");
    };
    const Node* node = origin(tensor);
    return is_product(tensor) ||
           (node != nullptr && node->op == "Add" && std::ranges::any_of(node->inputs, is_product));
  }

  const Model& model_;
  GraphIndex index_;
  std::string role_;
};

// How a tensor depends on the parameters. A node's outputs take the greatest of its inputs'.
enum class Dependence : uint8_t { kNone, kStepwise, kSmooth, kBroken };

class Dependences {
 public:
  Dependences(const Side& student, const std::vector<Parameter>& parameters) {
    const Graph& graph = student.model().graph;
    for (const Parameter& parameter : parameters) kinds_[parameter.name] = Dependence::kSmooth;
    from_data_.insert(graph.inputs.begin(), graph.inputs.end());
    for (const Node& node : graph.nodes) {
      const std::vector<std::string> inputs = all_inputs(node);
      Dependence greatest = of_own_constants(node);
      for (const std::string& input : inputs) greatest = std::max(greatest, of(input));
      const bool reads_data =
          std::ranges::any_of(inputs, [&](const auto& name) { return from_data_.contains(name); });
      for (const std::string& output : node.outputs) {
        if (output.empty()) continue;
        kinds_[output] = through(node, greatest, student.is_float(output));
        if (reads_data) from_data_.insert(output);
      }
    }
  }

  Dependence of(const std::string& tensor) const {
    const auto found = kinds_.find(tensor);
    return found == kinds_.end() ? Dependence::kNone : found->second;
  }

  // Whether both the data and the parameters bear on it.
  bool is_activation(const std::string& tensor) const {
    return of(tensor) != Dependence::kNone && from_data_.contains(tensor);
  }

 private:
  Dependence of_own_constants(const Node& node) const {
    Dependence greatest = Dependence::kNone;
    for (const Graph& subgraph : node.subgraphs) {
      for_each_graph(subgraph, [&](const Graph& graph) {
        for (const auto& [name, value] : graph.constants) greatest = std::max(greatest, of(name));
      });
    }
    return greatest;
  }

  static Dependence through(const Node& node, Dependence input, bool gives_floats) {
    if (input == Dependence::kNone || input == Dependence::kBroken) return input;
    if (node.op == "Shape" || node.op == "Size") return Dependence::kNone;
    if (kChoices.contains(node.op)) return Dependence::kBroken;
    if (input == Dependence::kStepwise || !gives_floats) return Dependence::kStepwise;
    return has_gradient(node) ? Dependence::kSmooth : Dependence::kBroken;
  }

  std::unordered_map<std::string, Dependence> kinds_;
  Names from_data_;
};

class Pairing {
 public:
  Pairing(const TrainingProblem& student, const Model& teacher)
      : student_(student.model, "student"),
        teacher_(teacher, "teacher"),
        dependences_(student_, student.parameters) {}

  Comparison named(Comparison comparison) const {
    const bool teacher_is_named = !comparison.teacher.empty();
    for (const std::string& tensor : comparison.student) {
      student_.require(tensor);
      if (dependences_.of(tensor) < Dependence::kSmooth) {
        throw InputError("no gradient leads from the student's '{}' to a weight that is trained",
                         tensor);
      }
      if (!teacher_is_named) comparison.teacher.push_back(counterpart(tensor));
    }
    for (const std::string& tensor : comparison.teacher) teacher_.require(tensor);
    if (comparison.loss->reads_logits) use_logits(comparison);
    return comparison;
  }

  std::vector<Comparison> unnamed(const Comparison& wanted) const {
    const bool needs_scores = wanted.loss != nullptr && wanted.loss->reads_logits;
    const std::vector<std::string>& outputs = student_.model().graph.outputs;
    std::vector<Comparison> comparisons;
    for (const std::string& tensor : last_differentiable()) {
      Comparison comparison{wanted.loss, {tensor}, {counterpart(tensor)}, wanted.options};
      const bool is_scores = student_.holds_class_scores(tensor);
      if (needs_scores && !is_scores && outputs != std::vector{tensor}) continue;
      if (wanted.loss == nullptr) {
        comparison.loss = &find_distillation_loss(is_scores ? "soft_label" : "l2");
      }
      use_logits(comparison);
      comparisons.push_back(std::move(comparison));
    }
    if (comparisons.empty()) {
      throw InputError(
          "found no {} that the student (outputs: {}) and the teacher (outputs: {}) share; name "
          "them with `tensor` and `teacher_tensor` under `losses`",
          needs_scores ? "class scores" : "differentiable tensors", join(outputs),
          join(teacher_.model().graph.outputs));
    }
    if (wanted.loss == nullptr && comparisons.size() > 1) {
      for (Comparison& comparison : comparisons) comparison.options.relative = true;
    }
    return comparisons;
  }

 private:
  // The tensor's own name, unless the teacher lacks it and has an output in its place.
  std::string counterpart(const std::string& tensor) const {
    const std::vector<std::string>& own = student_.model().graph.outputs;
    const std::vector<std::string>& others = teacher_.model().graph.outputs;
    const auto place = std::ranges::find(own, tensor);
    if (place == own.end() || own.size() != others.size() ||
        std::ranges::count(others, tensor) > 0) {
      return tensor;
    }
    return others[place - own.begin()];
  }

  // Goes back from the outputs, to the first tensors that can be compared.
  std::vector<std::string> last_differentiable() const {
    const std::vector<std::string>& outputs = student_.model().graph.outputs;
    std::vector<std::string> queue = outputs;
    std::vector<std::string> found;
    Names seen;
    for (size_t next = 0; next < queue.size(); ++next) {
      const std::string tensor = queue[next];
      if (!dependences_.is_activation(tensor) || !seen.insert(tensor).second) continue;
      const Node& producer = *student_.producer(tensor);
      if (dependences_.of(tensor) == Dependence::kSmooth) {
        const std::string other = counterpart(tensor);
        if (teacher_.computes(other) && teacher_.is_float(other)) {
          found.push_back(tensor);
          continue;
        }
        if (!kCopies.contains(producer.op)) continue;
      }
      std::ranges::copy(all_inputs(producer), std::back_inserter(queue));
    }
    return found;
  }

  void use_logits(Comparison& comparison) const {
    const auto replace = [&](const Side& side, std::string& tensor) {
      const Node* softmax = side.softmax(tensor);
      if (softmax == nullptr) return;
      tensor = softmax->input(0);
      if (!comparison.options.class_axis) {
        comparison.options.class_axis = softmax->integer("axis", -1);
      }
    };
    replace(student_, comparison.student[0]);
    replace(teacher_, comparison.teacher[0]);
  }

  Side student_;
  Side teacher_;
  Dependences dependences_;
};

std::string describe(const std::vector<std::string>& names, const Tensors& values) {
  std::vector<std::string> parts;
  parts.reserve(names.size());
  for (size_t operand = 0; operand < names.size(); ++operand) {
    parts.push_back(fmt::format("'{}' {}", names[operand], to_string(values[operand].shape())));
  }
  return join(parts);
}

}  // namespace

std::vector<Comparison> pair_tensors(const TrainingProblem& student, const Model& teacher,
                                     const Comparison& wanted) {
  const Pairing pairing(student, teacher);
  return wanted.student.empty() ? pairing.unnamed(wanted) : std::vector{pairing.named(wanted)};
}

LossSum compare(const Comparison& comparison, const Operands& operands) {
  const std::string remedy = comparison.loss->misfit(operands, comparison.options);
  if (!remedy.empty()) {
    throw InputError("{} cannot compare the student's {} with the teacher's {}; {}",
                     comparison.loss->name, describe(comparison.student, operands.student),
                     describe(comparison.teacher, operands.teacher), remedy);
  }
  return comparison.loss->compute(operands, comparison.options);
}

}  // namespace wring
