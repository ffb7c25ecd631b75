#include "prune/sparsity.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <set>

#include "core/base/error.h"
#include "core/graph/index.h"
#include "core/graph/layer.h"
#include "core/graph/quantizer.h"

namespace wring {
namespace {

using enum SparsityRule::Kind;

bool leads_to_layer(const Node& node) {
  return is_quantizer(node) || node.op == "Identity" || node.op == "Cast" || node.op == "Transpose";
}

// The constant that `tensor` is made from, or "". `axis`, which counts from the end if it is
// negative, becomes the constant's.
std::string trace_constant(const GraphIndex& index, const std::string& tensor, int64_t& axis) {
  std::vector<const Node*> transposes;
  std::string source = tensor;
  for (const Node* node = index.producer(source); node != nullptr && leads_to_layer(*node);
       node = index.producer(source)) {
    if (node->op == "Transpose") transposes.push_back(node);
    source = node->input(0);
  }
  const Tensor* constant = index.constant(source);
  if (constant == nullptr || constant->rank() == 0) return "";
  const int64_t rank = constant->rank();
  axis = std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank - 1);
  for (const Node* transpose : transposes) {
    const std::vector<int64_t> order = transpose->integers("perm");
    axis = order.empty() ? rank - 1 - axis : order.at(axis);
  }
  return source;
}

// Each input that may be a weight, with the axis that is summed over.
std::map<size_t, int64_t> weight_inputs(const Node& node) {
  if (node.op == "Conv" || node.op == "ConvTranspose") return {{1, input_axis(node)}};
  if (node.op == "MatMul") return {{0, -1}, {1, -2}};
  if (node.op == "Gemm") return {{0, input_axis(node, 0)}, {1, input_axis(node, 1)}};
  if (node.op == "RNN" || node.op == "GRU" || node.op == "LSTM") return {{1, 2}, {2, 2}};
  return {};
}

// A node that reads the values of `tensor` as something other than a layer's weight, or null.
const Node* find_other_reader(const GraphIndex& index, const std::string& tensor) {
  for (const auto& [node, input] : index.uses(tensor)) {
    if (node->op == "Shape" || weight_inputs(*node).contains(input)) continue;
    const Node* other = leads_to_layer(*node) ? find_other_reader(index, node->outputs[0]) : node;
    if (other != nullptr) return other;
  }
  return nullptr;
}

std::string why_unfit(const GraphIndex& index, const std::string& constant) {
  const Tensor& values = *index.constant(constant);
  if (!is_floating(values.dtype()) || values.size() == 0) return "it has no float weights";
  const Node* other = find_other_reader(index, constant);
  if (other == nullptr) return "";
  return fmt::format("its weight is also read by '{}' ({})", other->name, other->op);
}

std::string why_no_weight(const GraphIndex& index, const Node& layer) {
  const Node* source = index.producer(layer.input(1));
  const bool is_quantized = source != nullptr && source->op == "DequantizeLinear" &&
                            index.constant(source->input(0)) != nullptr;
  return is_quantized ? "its weight is stored as integers, so start from the float model"
                      : "it has no constant weight";
}

std::string why_no_pattern(const SparseWeight& weight, const Tensor& values) {
  const int64_t groups =
      weight.layer->op == "ConvTranspose" ? weight.layer->integer("group", 1) : 1;
  const int64_t inputs = values.dim(weight.input_axis) / groups;
  const int64_t run = weight.rule.run;
  if (inputs < run) return fmt::format("each output has {} inputs, fewer than {}", inputs, run);
  if (groups > 1 && inputs % run != 0) {
    return fmt::format("its groups have {} inputs, which is no multiple of {}", inputs, run);
  }
  return "";
}

// Elements go in the order of their keys: the bits of their magnitudes, or this if they must stay.
constexpr uint32_t kStays = std::numeric_limits<uint32_t>::max();
using Keys = std::vector<uint32_t>;

// A last run that is short keeps as many as a whole one.
void protect_largest(Keys& keys, const Shape& shape, int64_t axis, const SparsityRule& rule) {
  const int64_t inputs = shape[axis];
  const int64_t stride = element_count(Shape(shape.begin() + axis + 1, shape.end()));
  std::vector<uint32_t*> run;
  const auto goes_later = [](const uint32_t* a, const uint32_t* b) {
    return std::pair(*a, a) > std::pair(*b, b);
  };
  for (int64_t block = 0; block < std::ssize(keys); block += inputs * stride) {
    for (int64_t first = 0; first < inputs; first += rule.run) {
      for (int64_t offset = block; offset < block + stride; ++offset) {
        run.clear();
        for (int64_t input = first; input < std::min(first + rule.run, inputs); ++input) {
          run.push_back(&keys[offset + input * stride]);
        }
        std::ranges::sort(run, goes_later);
        for (int64_t i = 0; i < std::min(rule.kept, std::ssize(run)); ++i) *run[i] = kStays;
      }
    }
  }
}

Keys keys_of(const SparseWeight& weight, const Tensor& values) {
  const SparsityRule& rule = weight.rule;
  Keys keys;
  keys.reserve(values.size());
  for (const float value : values.to_vector<float>()) {
    const float magnitude = std::abs(value);
    const bool stays = rule.kind == kThreshold && !(magnitude < static_cast<float>(rule.amount));
    keys.push_back(stays ? kStays : std::bit_cast<uint32_t>(magnitude));
  }
  if (rule.kind == kPattern) protect_largest(keys, values.shape(), weight.input_axis, rule);
  return keys;
}

// Of the elements that may go.
double share_to_remove(const SparsityRule& rule, const SparsityStage& stage) {
  const double left = std::pow(1 - stage.progress, 3);
  if (rule.kind != kRatio && rule.kind != kGlobalRatio) return 1 - left;
  return rule.amount - std::max(rule.amount - stage.initial_ratio, 0.0) * left;
}

// Weights whose elements compete with one another. Only one weight's keys are in memory at a time.
class Pool {
 public:
  explicit Pool(const GraphIndex& index) : index_(index) {}

  void add(const SparseWeight& weight) { weights_.push_back(&weight); }

  void choose(const SparsityStage& stage, NamedTensors& masks) const {
    const std::vector<int64_t> high = count_halves(std::nullopt);
    const auto may_go = static_cast<double>(std::reduce(high.begin(), high.end()));
    int64_t left = std::llround(may_go * share_to_remove(weights_.front()->rule, stage));
    const uint32_t prefix = pass_over(high, left);
    const uint32_t cutoff = prefix << kHalf | pass_over(count_halves(prefix), left);

    for (const SparseWeight* weight : weights_) {
      const Tensor& values = *index_.constant(weight->constant);
      Tensor keep = Tensor::empty(values.shape(), DType::kBool);
      std::ranges::transform(
          keys_of(*weight, values), keep.mutable_values<bool>().begin(),
          [&](uint32_t key) { return key == cutoff ? left-- <= 0 : key > cutoff; });
      masks[weight->constant] = keep;
    }
  }

 private:
  static constexpr uint32_t kHalf = 16;
  static constexpr uint32_t kBins = 1U << kHalf;

  // The keys by their high halves; or those whose high half is `prefix`, by their low ones.
  std::vector<int64_t> count_halves(std::optional<uint32_t> prefix) const {
    std::vector<int64_t> counts(kBins);
    for (const SparseWeight* weight : weights_) {
      for (const uint32_t key : keys_of(*weight, *index_.constant(weight->constant))) {
        if (key == kStays || (prefix && key >> kHalf != *prefix)) continue;
        ++counts[prefix ? key % kBins : key >> kHalf];
      }
    }
    return counts;
  }

  // The bin in which `left` runs out. The earlier bins' counts are taken from it.
  static uint32_t pass_over(const std::vector<int64_t>& counts, int64_t& left) {
    uint32_t bin = 0;
    while (left > counts[bin]) left -= counts[bin++];
    return bin;
  }

  const GraphIndex& index_;
  std::vector<const SparseWeight*> weights_;
};

}  // namespace

std::vector<SparseWeight> find_sparse_weights(const Model& model) {
  const GraphIndex index(model.graph);
  std::vector<SparseWeight> weights;
  for_each_node(model.graph, [&](const Node& node) {
    const std::map<size_t, int64_t> inputs = weight_inputs(node);
    const size_t known = weights.size();
    for (auto [input, axis] : inputs) {
      const std::string constant = trace_constant(index, node.input(input), axis);
      if (!constant.empty()) weights.push_back({&node, constant, axis, why_unfit(index, constant)});
    }
    if (!inputs.empty() && weights.size() == known) {
      weights.push_back({.layer = &node, .dense_because = why_no_weight(index, node)});
    }
  });
  return weights;
}

void check_rules(const Model& model, std::vector<SparseWeight>& weights) {
  const GraphIndex index(model.graph);
  std::map<std::string, std::vector<SparseWeight*>> sharers;
  for (SparseWeight& weight : weights) {
    if (weight.dense_because.empty() && weight.rule.kind == kPattern) {
      weight.dense_because = why_no_pattern(weight, *index.constant(weight.constant));
    }
    if (!weight.constant.empty()) sharers[weight.constant].push_back(&weight);
  }
  for (const auto& [constant, readers] : sharers) {
    const SparseWeight& first = *readers.front();
    const auto odd = std::ranges::find_if(readers, [&](const SparseWeight* reader) {
      return !reader->dense_because.empty() || reader->rule != first.rule ||
             (first.rule.kind == kPattern && reader->input_axis != first.input_axis);
    });
    if (odd == readers.end()) continue;
    for (SparseWeight* reader : readers) {
      if (!reader->dense_because.empty()) continue;
      reader->dense_because =
          fmt::format("it shares its weight with '{}', which needs other zeros or none",
                      (reader == *odd ? first : **odd).layer->name);
    }
  }
}

NamedTensors choose_masks(const Model& model, const std::vector<SparseWeight>& weights,
                          const SparsityStage& stage) {
  const GraphIndex index(model.graph);
  std::set<std::string> seen;
  std::map<std::pair<SparsityRule, std::string>, Pool> pools;
  for (const SparseWeight& weight : weights) {
    if (!weight.dense_because.empty() || !seen.insert(weight.constant).second) continue;
    const std::string alone = weight.rule.kind == kGlobalRatio ? "" : weight.constant;
    pools.try_emplace({weight.rule, alone}, index).first->second.add(weight);
  }
  NamedTensors masks;
  for (const auto& [key, pool] : pools) pool.choose(stage, masks);
  return masks;
}

}  // namespace wring
