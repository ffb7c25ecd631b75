// Einsum, as matrix products from left to right.
#include "core/runtime/operators/einsum.h"

#include <algorithm>
#include <cctype>

#include "core/base/error.h"
#include "core/runtime/registry.h"
#include "core/tensor/layers.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

constexpr char kEllipsis = '.';

// A letter, or for an axis under the ellipsis, its negative place from the ellipsis's end.
using Labels = std::vector<int64_t>;

// Letters, and at most one kEllipsis, for each operand and the result.
struct Equation {
  std::vector<std::string> operands;
  std::string result;
};

// The ellipsis, then the letters that appear once, in alphabetical order.
std::string implicit_result(const std::string& operands) {
  std::string result(1, kEllipsis);
  for (const char letter : operands) {
    if (std::isalpha(letter) != 0 && std::ranges::count(operands, letter) == 1) result += letter;
  }
  std::ranges::sort(result);
  return result;
}

Equation read_equation(NodeReader& node) {
  const auto original = node.require<std::string>("equation");
  const auto parse_term = [&](std::string term) {
    const size_t ellipsis = term.find("...");
    if (ellipsis != std::string::npos) term.erase(ellipsis, 3);
    if (!std::ranges::all_of(term, [](unsigned char c) { return std::isalpha(c) != 0; })) {
      node.refuse("equation",
                  fmt::format("'{}' has a term that is not letters and one '...'", original));
    }
    return ellipsis == std::string::npos ? term : term.insert(ellipsis, 1, kEllipsis);
  };
  std::string text = original;
  std::erase(text, ' ');
  const size_t arrow = text.find("->");
  const std::string left = text.substr(0, arrow);
  Equation equation;
  for (size_t start = 0; start <= left.size();) {
    const size_t end = std::min(left.find(',', start), left.size());
    equation.operands.push_back(parse_term(left.substr(start, end - start)));
    start = end + 1;
  }
  equation.result =
      arrow == std::string::npos ? implicit_result(left) : parse_term(text.substr(arrow + 2));
  for (const char letter : equation.result) {
    const bool is_known = letter == kEllipsis || left.find(letter) != std::string::npos;
    if (!is_known || std::ranges::count(equation.result, letter) > 1) {
      node.refuse("equation", fmt::format("'{}' has an unknown or repeated '{}' in its result",
                                          original, letter));
    }
  }
  if (equation.operands.size() != node.node().inputs.size()) {
    node.refuse("equation", fmt::format("'{}' does not have one term for each input", original));
  }
  return equation;
}

Labels labels_of(const std::string& term, int64_t ellipsis_axes) {
  Labels labels;
  for (const char letter : term) {
    if (letter != kEllipsis) {
      labels.push_back(static_cast<unsigned char>(letter));
      continue;
    }
    for (int64_t place = -ellipsis_axes; place < 0; ++place) labels.push_back(place);
  }
  return labels;
}

// Keeps one axis for each label: the diagonal, where it is repeated.
Tensor take_diagonals(Tensor x, Labels& labels) {
  for (int64_t axis = x.rank() - 1; axis > 0; --axis) {
    const int64_t first = std::ranges::find(labels, labels[axis]) - labels.begin();
    if (first == axis) continue;
    if (x.dim(first) != x.dim(axis)) throw InputError("axes with one label differ in size");
    Shape along_first(x.rank(), 1);
    along_first[first] = x.dim(first);
    x = squeeze(gather(x, reshape(iota(x.dim(first)), along_first), axis), axis);
    labels.erase(labels.begin() + axis);
  }
  return x;
}

// A view with an axis for each of `all`, of size 1 where `x` has none.
Tensor align(Tensor x, Labels labels, const Labels& all) {
  x = take_diagonals(std::move(x), labels);
  std::vector<int64_t> order;
  for (const int64_t label : all) {
    order.push_back(std::ranges::find(labels, label) - labels.begin());
    if (order.back() == x.rank()) {
      labels.push_back(label);
      x = unsqueeze(x, x.rank());
    }
  }
  return permute(x, order);
}

// `x` as [batch, rows, columns], each of which merges some of its axes.
Tensor as_matrices(const Tensor& x, const Labels& batch, const Labels& rows, const Labels& columns,
                   const Labels& absent) {
  std::vector<int64_t> order = absent;
  Shape shape;
  for (const Labels* group : {&batch, &rows, &columns}) {
    shape.push_back(1);
    for (const int64_t axis : *group) {
      order.push_back(axis);
      shape.back() *= x.dim(axis);
    }
  }
  return reshape(permute(x, order), shape);
}

// The product of aligned operands, summed over the axes that both have and that are not needed.
Tensor contract(const Tensor& a, const Tensor& b, const std::vector<bool>& is_needed) {
  const Shape sizes = broadcast_shapes(a.shape(), b.shape());
  std::vector<int64_t> batch;
  std::vector<int64_t> rows;
  std::vector<int64_t> columns;
  std::vector<int64_t> summed;
  for (int64_t axis = 0; axis < a.rank(); ++axis) {
    if (b.dim(axis) == 1) {
      rows.push_back(axis);
    } else if (a.dim(axis) == 1) {
      columns.push_back(axis);
    } else {
      (is_needed[axis] ? batch : summed).push_back(axis);
    }
  }
  if (summed.empty()) return a * b;
  const Tensor product = matmul(as_matrices(a, batch, rows, summed, columns),
                                as_matrices(b, batch, summed, columns, rows));
  Shape shape;
  std::vector<int64_t> order(a.rank());
  for (const std::vector<int64_t>* group : {&summed, &batch, &rows, &columns}) {
    for (const int64_t axis : *group) {
      order[axis] = std::ssize(shape);
      shape.push_back(group == &summed ? 1 : sizes[axis]);
    }
  }
  return permute(reshape(product, shape), order);
}

// The operands are aligned, and the first `kept` axes are the result's.
Tensor sum_of_products(const Tensors& operands, int64_t kept) {
  const int64_t rank = operands[0].rank();
  const auto is_needed_from = [&](size_t next) {
    std::vector<bool> is_needed(rank);
    for (int64_t axis = 0; axis < rank; ++axis) {
      is_needed[axis] = axis < kept || std::any_of(
                                           operands.begin() + next, operands.end(),
                                           [&](const Tensor& x) { return x.dim(axis) != 1; });
    }
    return is_needed;
  };
  Tensor result = operands[0];
  for (size_t next = 1; next <= operands.size(); ++next) {
    const std::vector<bool> is_needed = is_needed_from(next);
    std::vector<int64_t> finished = all_axes(result);
    std::erase_if(finished, [&](int64_t axis) { return is_needed[axis] || result.dim(axis) == 1; });
    result = reduce(ReduceOp::kSum, result, finished);
    if (next < operands.size()) result = contract(result, operands[next], is_needed_from(next + 1));
  }
  return reshape(result, {result.shape().begin(), result.shape().begin() + kept});
}

EinsumLabels label_axes(const Equation& equation, const std::vector<int64_t>& ranks) {
  std::vector<Labels> labels;
  int64_t ellipsis_axes = 0;
  for (size_t index = 0; index < ranks.size(); ++index) {
    const std::string& term = equation.operands[index];
    const int64_t unnamed = ranks[index] - std::ssize(labels_of(term, 0));
    labels.push_back(labels_of(term, unnamed));
    if (std::ssize(labels.back()) != ranks[index]) {
      throw InputError("the equation does not name the {} axes of input {}", ranks[index], index);
    }
    ellipsis_axes = std::max(ellipsis_axes, unnamed);
  }
  return {labels, labels_of(equation.result, ellipsis_axes)};
}

Tensor einsum(const Equation& equation, Tensors operands) {
  std::vector<int64_t> ranks;
  for (const Tensor& operand : operands) ranks.push_back(operand.rank());
  auto [labels, all] = label_axes(equation, ranks);
  const int64_t kept = std::ssize(all);
  for (const Labels& operand : labels) {
    for (const int64_t label : operand) {
      if (std::ranges::count(all, label) == 0) all.push_back(label);
    }
  }
  for (size_t index = 0; index < operands.size(); ++index) {
    operands[index] = align(operands[index], labels[index], all);
  }
  return sum_of_products(operands, kept);
}

Kernel build_einsum(NodeReader& node) {
  return [equation = read_equation(node)](Tensors& inputs) {
    return single(einsum(equation, inputs));
  };
}

}  // namespace

EinsumLabels einsum_labels(NodeReader& node, const std::vector<int64_t>& ranks) {
  return label_axes(read_equation(node), ranks);
}

OperatorTable einsum_operators() { return {{"Einsum", build_einsum}}; }

}  // namespace wring
