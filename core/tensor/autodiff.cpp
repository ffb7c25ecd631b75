#include "core/tensor/autodiff.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <map>
#include <unordered_map>

#include "core/base/error.h"
#include "core/tensor/gradients.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "core/tensor/strides.h"

namespace wring {
namespace {

bool is_broadcast(const Tensor& x) {
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    if (x.shape()[axis] > 1 && x.strides()[axis] == 0) return true;
  }
  return false;
}

uint64_t next_sequence() {
  static std::atomic<uint64_t> count = 0;
  return count++;
}

}  // namespace

// One tracked tensor, without its values.
struct GradientNode {
  GradientNode(const Tensor& x, Links links)
      : shape(x.shape()),
        order(memory_order(x)),
        keeps_order(!is_broadcast(x)),
        dtype(x.dtype()),
        device(&x.device()),
        is_leaf(links.empty()),
        inputs(std::move(links)) {}
  GradientNode(const GradientNode&) = delete;
  GradientNode& operator=(const GradientNode&) = delete;

  // Frees a chain in a loop, since recursion would overflow the stack.
  ~GradientNode() {
    Links orphans = release();
    while (!orphans.empty()) {
      const std::shared_ptr<GradientNode> node = std::move(orphans.back());
      orphans.pop_back();
      if (node.use_count() == 1) std::ranges::move(node->release(), std::back_inserter(orphans));
    }
  }

  // Drops what the rules saved, and gives up the inputs.
  Links release() {
    rule = nullptr;
    accumulating_rule = nullptr;
    return std::exchange(inputs, {});
  }

  uint64_t sequence = next_sequence();  // greater than that of every input
  Shape shape;
  std::vector<int64_t> order;
  bool keeps_order;
  DType dtype;
  Device* device;
  bool is_leaf;
  Links inputs;
  GradientRule rule;  // at most one of the two is set
  AccumulatingRule accumulating_rule;
  std::string refusal;  // if not empty, why no gradient may arrive here
};

namespace {

Tensor filled_like(const GradientNode& node, const Tensor& values) {
  Shape sizes;
  for (const int64_t axis : node.order) sizes.push_back(node.shape[axis]);
  Tensor result =
      permute(Tensor::empty(sizes, node.dtype, *node.device), inverse_order(node.order));
  assign(result, values);
  return result;
}

// Gradients follow their tensors' layout, so that one row-major or broadcast gradient does not cost
// a copy before every convolution that follows.
Tensor in_order_of(const GradientNode& node, Tensor gradient) {
  if (!node.keeps_order) return gradient;
  int64_t outer_stride = INT64_MAX;
  for (const int64_t axis : node.order) {
    if (node.shape[axis] <= 1) continue;
    const int64_t stride = std::abs(gradient.strides()[axis]);
    if (stride == 0 || stride > outer_stride) return filled_like(node, gradient);
    outer_stride = stride;
  }
  return gradient;
}

class BackwardPass {
 public:
  using Deliver = std::function<void(size_t, Tensor)>;

  BackwardPass(const Tensors& leaves, const Deliver& deliver)
      : leaves_(leaves), deliver_(deliver) {}

  void run(const Tensor& loss) {
    if (is_tracked(loss)) count_uses(loss.gradient_node().get());
    for (size_t leaf = 0; leaf < leaves_.size(); ++leaf) {
      const auto found = states_.find(leaves_[leaf].gradient_node().get());
      if (found == states_.end()) {
        deliver_(leaf, {});
      } else {
        found->second.leaves.push_back(leaf);
      }
    }
    if (is_tracked(loss)) {
      add(*loss.gradient_node(), full(loss.shape(), 1, loss.dtype(), loss.device()));
      finish_use(loss.gradient_node());
    }
    while (!ready_.empty()) go_through(*ready_.extract(std::prev(ready_.end())).mapped());
  }

 private:
  struct State {
    int64_t pending_uses = 0;
    Tensor gradient;
    std::vector<size_t> leaves;
  };

  void count_uses(const GradientNode* root) {
    states_[root].pending_uses = 1;
    for (std::vector<const GradientNode*> open = {root}; !open.empty();) {
      const GradientNode* node = open.back();
      open.pop_back();
      if (!node->is_leaf && node->inputs.empty()) {
        throw Error("cannot go back twice through one operation: its record has been freed");
      }
      for (const auto& input : node->inputs) {
        if (input != nullptr && states_[input.get()].pending_uses++ == 0)
          open.push_back(input.get());
      }
    }
  }

  Tensor& total_of(const GradientNode& node) {
    if (!node.refusal.empty()) throw InputError(node.refusal);
    return states_.at(&node).gradient;
  }

  void add(const GradientNode& node, Tensor gradient) {
    Tensor& total = total_of(node);
    gradient =
        to_device(cast(sum_to(detach(std::move(gradient)), node.shape), node.dtype), *node.device);
    total = total.defined() ? std::move(total) + std::move(gradient) : std::move(gradient);
  }

  void accumulate(const GradientNode& node, const AccumulatingRule& rule, const Tensor& gradient) {
    Tensor& total = total_of(node);
    if (!total.defined()) total = filled_like(node, Tensor::scalar(0.0F));
    if (!is_reusable(total)) total = filled_like(node, total);
    total = rule(std::move(total), to_device(gradient, *node.device));
  }

  // Delivers the node's gradient to whoever asked for it, and forgets the node.
  Tensor take_gradient(const GradientNode& node) {
    State state = std::move(states_.extract(&node).mapped());
    Tensor gradient =
        state.gradient.defined() ? in_order_of(node, std::move(state.gradient)) : Tensor();
    for (const size_t leaf : state.leaves) {
      const bool is_last_use = node.is_leaf && leaf == state.leaves.back();
      deliver_(leaf, is_last_use ? std::exchange(gradient, {}) : gradient);
    }
    return gradient;
  }

  void finish_use(const std::shared_ptr<GradientNode>& node) {
    if (node == nullptr || --states_.at(node.get()).pending_uses > 0) return;
    if (node->is_leaf) {
      take_gradient(*node);
    } else {
      ready_.emplace(node->sequence, node);
    }
  }

  void go_through(GradientNode& node) {
    Tensor gradient = take_gradient(node);
    Tensors gradients;
    if (gradient.defined() && node.rule) {
      gradients = node.rule(std::move(gradient));
    } else if (gradient.defined()) {
      accumulate(*node.inputs.front(), node.accumulating_rule, gradient);
    }
    const Links inputs = node.release();
    gradients.resize(inputs.size());
    // Unwanted gradients go first, since they may share storage with one that can then be reused.
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i] == nullptr) gradients[i] = {};
    }
    for (size_t i = inputs.size(); i-- > 0;) {
      if (gradients[i].defined()) add(*inputs[i], std::move(gradients[i]));
      finish_use(inputs[i]);
    }
  }

  const Tensors& leaves_;
  const Deliver& deliver_;
  std::unordered_map<const GradientNode*, State> states_;
  std::map<uint64_t, std::shared_ptr<GradientNode>> ready_;  // by sequence
};

}  // namespace

Tensor track(Tensor x) {
  if (!is_floating(x.dtype())) throw InputError("{} values have no gradient", name_of(x.dtype()));
  x.gradient_node() = std::make_shared<GradientNode>(x, Links{});
  return x;
}

bool any_tracked(const Tensors& tensors) { return std::ranges::any_of(tensors, is_tracked); }

Tensor detach(Tensor x) {
  x.gradient_node() = nullptr;
  return x;
}

Links take_links(Tensors& inputs) {
  Links links;
  for (Tensor& input : inputs) links.push_back(std::exchange(input.gradient_node(), nullptr));
  return links;
}

Tensor record(Tensor result, Links inputs, GradientRule rule) {
  std::shared_ptr<GradientNode>& node = result.gradient_node();
  node = nullptr;
  if (!is_floating(result.dtype())) {
    for (const auto& input : inputs) {
      const bool is_marked_integer = input != nullptr && !is_floating(input->dtype);
      if (is_marked_integer && result.dtype() != DType::kBool) node = input;
    }
  } else if (std::ranges::count(inputs, nullptr) < std::ssize(inputs)) {
    node = std::make_shared<GradientNode>(result, std::move(inputs));
    node->rule = std::move(rule);
  }
  return result;
}

Tensor with_refused_gradient(Tensor result, std::string message) {
  if (result.dtype() == DType::kBool) return result;
  result.gradient_node() = std::make_shared<GradientNode>(result, Links{});
  result.gradient_node()->refusal = std::move(message);
  return result;
}

Tensor with_gradient(Tensor result, const Tensors& inputs, GradientRule rule) {
  Links links;
  for (const Tensor& input : inputs) links.push_back(input.gradient_node());
  return record(std::move(result), std::move(links), std::move(rule));
}

Tensor with_accumulated_gradient(Tensor result, const Tensor& input, AccumulatingRule rule) {
  result = record(std::move(result), {input.gradient_node()}, nullptr);
  if (is_floating(result.dtype())) result.gradient_node()->accumulating_rule = std::move(rule);
  return result;
}

Tensor sum_to(Tensor gradient, const Shape& shape) {
  if (gradient.shape() == shape) return gradient;
  if (broadcast_shapes(shape, gradient.shape()) != gradient.shape()) {
    throw Error("a gradient of shape {} does not fit a tensor of shape {}",
                to_string(gradient.shape()), to_string(shape));
  }
  const int64_t added = gradient.rank() - std::ssize(shape);
  std::vector<int64_t> axes;
  for (int64_t axis = 0; axis < gradient.rank(); ++axis) {
    const int64_t size = axis < added ? 1 : shape[axis - added];
    if (size != gradient.dim(axis)) axes.push_back(axis);
  }
  return reshape(reduce(ReduceOp::kSum, gradient, axes), shape);
}

void require_untracked(const Tensor& x, const char* operation) {
  if (is_tracked(x)) throw Error("{} has no gradient, but was given a tracked tensor", operation);
}

void backward(const Tensor& loss, const Tensors& leaves,
              const std::function<void(size_t leaf, Tensor gradient)>& deliver) {
  if (loss.size() != 1) throw Error("a loss must be one number, got {}", to_string(loss.shape()));
  BackwardPass(leaves, deliver).run(loss);
}

}  // namespace wring
