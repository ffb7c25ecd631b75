#include "quant/place/shared_weights.h"

#include <algorithm>
#include <bit>

#include "core/graph/edit.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/layer.h"

namespace wring {
namespace {

// Four bits cannot be sliced.
Tensor addressable(const Tensor& x) { return is_four_bits(x.dtype()) ? cast(x, DType::kInt8) : x; }

// The bits of some elements, from all over it.
std::vector<uint64_t> sample_elements(const Tensor& x) {
  constexpr int64_t kSamples = 32;
  constexpr int64_t kPrimeStep = 1000003;
  std::vector<uint64_t> samples;
  for (int64_t sample = 0; sample < kSamples; ++sample) {
    int64_t position = sample * (kPrimeStep + x.size() / kSamples) % x.size();
    Tensor element = x;
    for (int64_t axis = x.rank() - 1; axis >= 0; position /= x.dim(axis--)) {
      element = slice(element, axis, position % x.dim(axis), 1);
    }
    samples.push_back(std::bit_cast<uint64_t>(element.item<double>()));
  }
  return samples;
}

}  // namespace

bool only_rearranges(const Node& node) {
  return node.domain.empty() &&
         (node.op == "Identity" || node.op == "Transpose" || node.op == "Cast");
}

void merge_shared_weights(Model& model) {
  const GraphIndex index(model.graph);
  using Making = std::tuple<const Graph*, std::string, std::string, Shape, int64_t>;
  std::map<Making, std::string> first_made;
  std::unordered_map<std::string, std::string> standing_for;  // of each tensor on such a run
  for_each_node(model.graph, [&](const Node& node) {
    if (!only_rearranges(node)) return;
    const auto earlier = standing_for.find(node.input(0));
    if (earlier == standing_for.end() && index.constant(node.input(0)) == nullptr) return;
    std::string same = earlier == standing_for.end() ? node.input(0) : earlier->second;
    const std::string& output = node.outputs[0];
    if (node.op != "Identity") {
      const Making making{index.scope(output), same, node.op, node.integers("perm"),
                          node.integer("to", 0)};
      same = first_made.try_emplace(making, output).first->second;
    }
    standing_for[output] = same;
  });
  std::erase_if(standing_for, [](const auto& entry) { return entry.first == entry.second; });
  if (standing_for.empty()) return;
  redirect_inputs(model.graph, standing_for);
  remove_unused(model);
}

Likeness likeness_of(const Tensor& values) {
  const auto describe = [&](const Tensor& x) {
    return Likeness{values.dtype(), x.shape(), sample_elements(x)};
  };
  const Tensor x = addressable(values);
  return x.rank() == 2 ? std::min(describe(x), describe(swap_axes(x, 0, 1))) : describe(x);
}

// Compares a few rows at a time, since tensors that differ mostly do so at once.
bool have_equal_values(const Tensor& a, const Tensor& b) {
  constexpr int64_t kElementsAtOnce = 1 << 16;
  if (a.shape() != b.shape() || a.dtype() != b.dtype()) return false;
  if (a.size() == 0) return true;
  const auto with_rows = [](const Tensor& x) {
    return addressable(x.rank() == 0 ? unsqueeze(x, 0) : x);
  };
  const Tensor left = with_rows(a);
  const Tensor right = with_rows(b);
  const int64_t rows = left.dim(0);
  const int64_t step = std::max<int64_t>(kElementsAtOnce / (a.size() / rows), 1);
  for (int64_t first = 0; first < rows; first += step) {
    const auto part = [&](const Tensor& x) {
      return row_major(slice(x, 0, first, std::min(step, rows - first)));
    };
    const Tensor same = cast(map(MapOp::kEqual, part(left), part(right)), DType::kFloat32);
    if (reduce(ReduceOp::kMin, same, all_axes(same)).item<float>() == 0) return false;
  }
  return true;
}

std::set<std::string> find_tied_weights(const Graph& graph, const GraphIndex& index) {
  std::map<Likeness, std::set<std::string>> alike;
  for_each_node(graph, [&](const Node& node) {
    for (const WeightInput& read : weight_inputs_of(node)) {
      const Tensor* weight = index.constant(node.input(read.input));
      if (weight == nullptr || weight->size() < kFewestStoredValues) continue;
      alike[likeness_of(*weight)].insert(node.input(read.input));
    }
  });
  std::set<std::string> tied;
  for (const auto& [likeness, names] : alike) {
    const Graph* scope = index.scope(*names.begin());
    const auto ties = [&](const std::string& name) {
      return is_looked_up(name, index) || index.scope(name) != scope;
    };
    if (std::ranges::any_of(names, ties)) tied.insert(names.begin(), names.end());
  }
  return tied;
}

}  // namespace wring
