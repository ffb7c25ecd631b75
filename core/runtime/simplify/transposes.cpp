#include <algorithm>
#include <numeric>
#include <set>
#include <unordered_map>

#include "core/graph/edit.h"
#include "core/graph/index.h"
#include "core/runtime/simplify/passes.h"
#include "core/tensor/layout.h"

namespace wring {
namespace {

using Order = std::vector<int64_t>;

bool is_element_wise(const Node& node) {
  // clang-format off
  static const std::set<std::string_view> ops{
      "Abs", "Add", "And", "Cast", "Ceil", "Celu", "Clip", "Cos", "Div", "Elu", "Equal", "Erf",
      "Exp", "Floor", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "Identity",
      "LeakyRelu", "Less", "LessOrEqual", "Log", "Max", "Mean", "Min", "Mish", "Mul", "Neg", "Not",
      "Or", "PRelu", "Pow", "Reciprocal", "Relu", "Round", "Selu", "Sigmoid", "Sign", "Sin",
      "Softplus", "Softsign", "Sqrt", "Sub", "Sum", "Swish", "Tanh", "ThresholdedRelu", "Where"};
  // clang-format on
  return node.domain.empty() && ops.contains(node.op);
}

// A Transpose's permutation; empty for other nodes, or if it is not known or not valid.
Order order_of(const Node& node, const Model& model) {
  if (!is_op(node, "Transpose")) return {};
  Order order = node.integers("perm");
  Order axes(order.empty() ? known_shape(model, node.input(0)).value_or(Shape{}).size()
                           : order.size());
  std::iota(axes.rbegin(), axes.rend(), 0);
  if (order.empty()) return axes;
  return std::ranges::is_permutation(order, axes) ? order : Order{};
}

Order inverse(const Order& order) {
  Order result(order.size());
  for (int64_t axis = 0; axis < std::ssize(order); ++axis) result[order[axis]] = axis;
  return result;
}

void make_identity(Node& node, const std::string& input) {
  node = {node.name, "Identity", {input}, node.outputs};
}

// A tensor that equals `source` transposed by `order`.
struct Transposed {
  std::string source;
  Order order;
};

void merge_consecutive(Model& model) {
  std::unordered_map<std::string, Transposed> transposed;
  for_each_node(model.graph, [&](Node& node) {
    Order order = order_of(node, model);
    if (order.empty()) return;
    const auto earlier = transposed.find(node.input(0));
    if (earlier != transposed.end() && earlier->second.order.size() == order.size()) {
      for (int64_t& axis : order) axis = earlier->second.order[axis];
      node.inputs[0] = earlier->second.source;
    }
    transposed[node.outputs[0]] = {node.inputs[0], order};
    node.attributes["perm"] = order;
    if (std::ranges::is_sorted(order)) make_identity(node, node.inputs[0]);
  });
  remove_unused(model);
}

// A region is a connected set of element-wise nodes that read only constants, each other, and
// tensors transposed by one order. It can as well work on those tensors as they were before.
class RegionMover {
 public:
  RegionMover(Graph& graph, const Model& model, const GraphIndex& index, NameMaker& names)
      : graph_(graph), model_(model), index_(index), names_(names) {}

  // Returns the transposes that give the moved tensors back to their other readers.
  std::vector<Node> run() {
    for (Node& node : graph_.nodes) visit(node);
    std::vector<int64_t> savings(members_.size(), 0);
    std::vector<bool> cancels(members_.size(), false);
    for (size_t member = 0; member < members_.size(); ++member) {
      savings[region_of(member)] +=
          std::ssize(members_[member].exits) - (has_other_readers(members_[member]) ? 1 : 0);
      if (!members_[member].exits.empty()) cancels[region_of(member)] = true;
    }
    std::vector<Node> restorers;
    for (size_t member = 0; member < members_.size(); ++member) {
      const size_t region = region_of(member);
      if (cancels[region] && savings[region] >= 0) restorers.push_back(move(members_[member]));
    }
    return restorers;
  }

 private:
  struct Member {
    Node* node;
    size_t parent;             // towards the member that stands for the region
    std::vector<Node*> exits;  // transposes that undo the region's order
    size_t inner_uses = 0;
  };

  size_t region_of(size_t member) {
    while (members_[member].parent != member) {
      member = members_[member].parent = members_[members_[member].parent].parent;
    }
    return member;
  }

  bool has_other_readers(const Member& member) const {
    const std::string& output = member.node->outputs[0];
    return index_.is_output(output) ||
           index_.uses(output).size() > member.inner_uses + member.exits.size();
  }

  // The order that all of the node's computed inputs have; empty if there is none.
  Order shared_order(const Node& node) const {
    Order order;
    int64_t constant_rank = 0;
    for (const std::string& input : node.inputs) {
      if (const Tensor* constant = index_.constant(input)) {
        constant_rank = std::max(constant_rank, constant->rank());
      } else if (!input.empty()) {
        const auto found = transposed_.find(input);
        if (found == transposed_.end() || (!order.empty() && order != found->second.order))
          return {};
        order = found->second.order;
      }
    }
    return constant_rank <= std::ssize(order) ? order : Order{};
  }

  void visit(Node& node) {
    if (const Order order = order_of(node, model_); !order.empty()) {
      transposed_[node.outputs[0]] = {node.inputs[0], order};
      const auto maker = makers_.find(node.inputs[0]);
      if (maker != makers_.end() && transposed_.at(node.inputs[0]).order == inverse(order)) {
        members_[maker->second].exits.push_back(&node);
      }
      return;
    }
    const Order order = is_element_wise(node) ? shared_order(node) : Order{};
    if (order.empty()) return;
    const size_t member = members_.size();
    members_.push_back({&node, member});
    for (const std::string& input : node.inputs) {
      const auto maker = makers_.find(input);
      if (maker == makers_.end()) continue;
      ++members_[maker->second].inner_uses;
      members_[region_of(maker->second)].parent = member;
    }
    makers_[node.outputs[0]] = member;
    transposed_[node.outputs[0]].order = order;  // it has a source once it is moved
  }

  std::string move_constant(const std::string& name, const Order& order) {
    Tensor value = *index_.constant(name);
    if (value.size() == 1) return name;
    while (value.rank() < std::ssize(order)) value = unsqueeze(value, 0);
    std::string moved = names_.make(name + "_transposed");
    (graph_.constants[moved] = row_major(permute(value, inverse(order)))).freeze();
    return moved;
  }

  Node move(const Member& member) {
    Node& node = *member.node;
    const std::string output = node.outputs[0];
    Transposed& result = transposed_.at(output);
    for (std::string& input : node.inputs) {
      if (input.empty()) continue;
      input = index_.constant(input) != nullptr ? move_constant(input, result.order)
                                                : transposed_.at(input).source;
    }
    node.outputs[0] = result.source = names_.make(output + "_transposed");
    for (Node* exit : member.exits) make_identity(*exit, result.source);
    return {names_.make(node.name + "_transpose"),
            "Transpose",
            {result.source},
            {output},
            {{"perm", result.order}}};
  }

  Graph& graph_;
  const Model& model_;
  const GraphIndex& index_;
  NameMaker& names_;
  std::vector<Member> members_;  // in execution order
  std::unordered_map<std::string, size_t> makers_;
  std::unordered_map<std::string, Transposed> transposed_;
};

}  // namespace

void cancel_transposes(Model& model) {
  merge_consecutive(model);
  const GraphIndex index(model.graph);
  NameMaker names(model.graph);
  std::vector<std::pair<Graph*, std::vector<Node>>> additions;
  for_each_graph(model.graph, [&](Graph& graph) {
    additions.emplace_back(&graph, RegionMover(graph, model, index, names).run());
  });
  // Innermost first, since adding nodes to a graph may move its sub-graphs.
  for (auto addition = additions.rbegin(); addition != additions.rend(); ++addition) {
    std::ranges::move(addition->second, std::back_inserter(addition->first->nodes));
  }
  sort_nodes(model.graph);
  remove_unused(model);
}

}  // namespace wring
