#include "core/runtime/match.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

namespace wring {

const Node* Match::producer(const std::string& tensor, std::string_view op) const {
  const Node* node = index_->producer(tensor);
  if (node == nullptr || !node->domain.empty() || (!op.empty() && node->op != op)) return nullptr;
  const bool is_local = index_->scope(tensor) == index_->scope(root().outputs.front());
  return is_local && !observed_->contains(tensor) ? node : nullptr;
}

const Node* Match::absorb(const std::string& tensor, std::string_view op) {
  const Node* node = producer(tensor, op);
  const auto is_inside = [&](const GraphIndex::Use& use) {
    return std::ranges::find(nodes_, use.node) != nodes_.end();
  };
  if (node == nullptr || node->outputs.size() != 1 || index_->is_output(tensor) ||
      !std::ranges::all_of(index_->uses(tensor), is_inside)) {
    return nullptr;
  }
  nodes_.push_back(node);
  return node;
}

std::optional<double> Match::scalar(const std::string& tensor, const std::string& partner) const {
  const Tensor* value = index_->constant(tensor);
  if (value == nullptr || value->dtype() != DType::kFloat32 || value->size() != 1 ||
      value->rank() > std::ssize(known_shape(*model_, partner).value_or(Shape()))) {
    return std::nullopt;
  }
  return value->item<double>();
}

std::optional<Match::WithScalar> Match::with_scalar(const Node& node) const {
  for (size_t side : {0, 1}) {
    if (const auto value = scalar(node.input(1 - side), node.input(side))) {
      return WithScalar{node.input(side), *value};
    }
  }
  return std::nullopt;
}

namespace {

// Exporters round the constants of a formula to float32, or print them to a few digits.
bool is_near(double value, double exact) {
  return std::abs(value - exact) <= 1e-5 * std::abs(exact);
}

std::optional<Activation> read_clip(const Match& match, const Node& node) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const auto bound = [&](size_t input, double fallback) -> std::optional<double> {
    return node.input(input).empty() ? fallback : match.scalar(node.input(input), node.input(0));
  };
  const std::optional<double> lowest = bound(1, -kInfinity);
  const std::optional<double> highest = bound(2, kInfinity);
  if (!lowest || !highest || !(*lowest <= *highest)) return std::nullopt;
  return Activation{MapOp::kClamp, {*lowest, *highest}};
}

std::optional<Activation> read_activation(const Match& match, const Node& node) {
  if (node.op == "Relu") return Activation{MapOp::kRelu};
  if (node.op == "Sigmoid") return Activation{MapOp::kSigmoid};
  if (node.op == "Tanh") return Activation{MapOp::kTanh};
  if (node.op == "HardSwish") return Activation{MapOp::kHardSwish};
  if (node.op == "Clip") return read_clip(match, node);
  if (node.op == "Elu") return Activation{MapOp::kElu, {node.real("alpha", 1)}};
  if (node.op == "Swish") return Activation{MapOp::kSwish, {node.real("alpha", 1)}};
  if (node.op == "LeakyRelu") return Activation{MapOp::kLeakyRelu, {node.real("alpha", 0.01F)}};
  if (node.op == "HardSigmoid") {
    return Activation{MapOp::kHardSigmoid, {node.real("alpha", 0.2F), node.real("beta", 0.5F)}};
  }
  if (node.op == "Gelu") {
    return Activation{node.text("approximate", "none") == "tanh" ? MapOp::kGeluTanh : MapOp::kGelu};
  }
  return std::nullopt;
}

// A number times some tensors, however the multiplications were ordered and grouped.
struct Term {
  double coefficient = 1;
  std::vector<std::string> factors;

  bool is(double number, const std::string& x, size_t power) const {
    return is_near(coefficient, number) && factors == std::vector<std::string>(power, x);
  }
};

// Reads products in one match, without looking behind the tensor `x`.
class TermReader {
 public:
  TermReader(Match& match, std::string x) : match_(match), x_(std::move(x)) {}

  Term read(const std::string& tensor) {
    Term term;
    multiply(term, tensor, 0);
    return term;
  }

  // False, with `term` as it was, if the node is not a product.
  bool multiply(Term& term, const Node& node, int depth) {
    if (!is_product(node)) return false;
    if (node.op == "Pow") {
      term.factors.insert(term.factors.end(), 3, node.input(0));
    } else if (node.op == "Div") {
      term.coefficient /= *match_.scalar(node.input(1), node.input(0));
      multiply(term, node.input(0), depth + 1);
    } else if (const auto scaled = match_.with_scalar(node)) {
      term.coefficient *= scaled->scalar;
      multiply(term, scaled->tensor, depth + 1);
    } else {
      for (const std::string& input : node.inputs) multiply(term, input, depth + 1);
    }
    return true;
  }

 private:
  static constexpr int kDeepest = 3;

  bool is_product(const Node& node) const {
    const std::optional<double> second = match_.scalar(node.input(1), node.input(0));
    return node.op == "Mul" || (node.op == "Div" && second) || (node.op == "Pow" && second == 3.0);
  }

  void multiply(Term& term, const std::string& tensor, int depth) {
    const Node* node = tensor == x_ || depth >= kDeepest ? nullptr : match_.producer(tensor);
    if (node != nullptr && is_product(*node) && match_.absorb(tensor) != nullptr) {
      multiply(term, *node, depth);
    } else {
      term.factors.push_back(tensor);
    }
  }

  Match& match_;
  std::string x_;
};

// The tensor that `node` adds `number` to, or "".
std::string added_to(const Match& match, const Node* node, double number) {
  const auto sum = node != nullptr && node->op == "Add" ? match.with_scalar(*node) : std::nullopt;
  return sum && is_near(sum->scalar, number) ? sum->tensor : "";
}

// Whether `tensor` is sqrt(2 / pi) * (x + 0.044715 * x^3).
bool is_gelu_cubic(Match& match, const std::string& tensor, const std::string& x) {
  const Term outer = TermReader(match, x).read(tensor);
  if (outer.factors.size() != 1 || !is_near(outer.coefficient, std::sqrt(2 / std::numbers::pi))) {
    return false;
  }
  const Node* sum = match.absorb(outer.factors[0], "Add");
  if (sum == nullptr || (sum->input(0) != x && sum->input(1) != x)) return false;
  return TermReader(match, x).read(sum->input(sum->input(0) == x ? 1 : 0)).is(0.044715, x, 3);
}

// Each of these recognizes an activation written as coefficient * x * gate.

std::optional<Activation> gated_gelu(Match& match, double coefficient, const std::string& x,
                                     const Node& gate) {
  const Node* curve = match.absorb(added_to(match, &gate, 1));
  if (curve == nullptr || !is_near(coefficient, 0.5)) return std::nullopt;
  if (curve->op == "Erf" && TermReader(match, x).read(curve->input(0)).is(std::sqrt(0.5), x, 1)) {
    return Activation{MapOp::kGelu};
  }
  if (curve->op == "Tanh" && is_gelu_cubic(match, curve->input(0), x)) {
    return Activation{MapOp::kGeluTanh};
  }
  return std::nullopt;
}

std::optional<Activation> gated_swish(Match& match, double coefficient, const std::string& x,
                                      const Node& gate) {
  if (gate.op != "Sigmoid" || coefficient != 1) return std::nullopt;
  const Term inner = TermReader(match, x).read(gate.input(0));
  if (inner.factors != std::vector{x}) return std::nullopt;
  return Activation{MapOp::kSwish, {inner.coefficient}};
}

std::optional<Activation> gated_hard_swish(Match& match, double coefficient, const std::string& x,
                                           const Node& gate) {
  const std::optional<Activation> curve = read_activation(match, gate);
  if (!curve) return std::nullopt;
  const MapScalars& numbers = curve->scalars;
  const bool by_sigmoid = curve->op == MapOp::kHardSigmoid && coefficient == 1 &&
                          is_near(numbers.alpha, 1.0 / 6) && numbers.beta == 0.5 &&
                          gate.input(0) == x;
  const bool by_clip = curve->op == MapOp::kClamp && is_near(coefficient, 1.0 / 6) &&
                       numbers.alpha == 0 && numbers.beta == 6 &&
                       added_to(match, match.absorb(gate.input(0)), 3) == x;
  return by_sigmoid || by_clip ? std::optional(Activation{MapOp::kHardSwish}) : std::nullopt;
}

}  // namespace

std::optional<ActivationMatch> match_activation(Match& match) {
  const Node& root = match.root();
  if (const auto activation = read_activation(match, root)) {
    return ActivationMatch{*activation, root.input(0)};
  }
  Match product = match;
  Term term;
  if (!TermReader(product, "").multiply(term, root, 0) || term.factors.size() != 2) {
    return std::nullopt;
  }
  for (size_t side : {0, 1}) {
    for (const auto recognize : {gated_gelu, gated_swish, gated_hard_swish}) {
      Match attempt = product;
      const std::string& x = term.factors[side];
      const Node* gate = attempt.absorb(term.factors[1 - side]);
      if (gate == nullptr) break;
      if (const auto activation = recognize(attempt, term.coefficient, x, *gate)) {
        match = attempt;
        return ActivationMatch{*activation, x};
      }
    }
  }
  return std::nullopt;
}

}  // namespace wring
