#include "core/graph/mask.h"

#include <algorithm>
#include <set>

#include "core/base/error.h"
#include "core/graph/edit.h"
#include "core/graph/index.h"
#include "core/graph/quantizer.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

using Reader = std::pair<std::string, size_t>;

// Such nodes come and go between a weight and its layer, so masks belong to the layer.
bool leads_to_layer(const Node& node) {
  static const std::set<std::string> kOps{"Identity", "Cast",    "CastLike", "Transpose",
                                          "Reshape",  "Flatten", "Squeeze",  "Unsqueeze"};
  return node.domain == kWringDomain || kOps.contains(node.op);
}

void collect_readers(const GraphIndex& index, const std::string& tensor,
                     std::vector<Reader>& readers) {
  for (const auto& [node, input] : index.uses(tensor)) {
    if (!leads_to_layer(*node)) {
      readers.emplace_back(node->name, input);
    } else if (input == 0) {
      collect_readers(index, node->outputs[0], readers);
    }
  }
}

// The mask of each masked input that still exists and is a constant, with that constant's name.
std::vector<std::pair<std::string, Mask>> resolve(const Model& model, const GraphIndex& index) {
  std::vector<std::pair<std::string, Mask>> found;
  for_each_node(model.graph, [&](const Node& node) {
    for (auto entry = model.masks.lower_bound({node.name, 0});
         entry != model.masks.end() && entry->first.first == node.name; ++entry) {
      std::string tensor = node.input(entry->first.second);
      while (index.producer(tensor) != nullptr && leads_to_layer(*index.producer(tensor))) {
        tensor = index.producer(tensor)->input(0);
      }
      if (index.constant(tensor) != nullptr) found.emplace_back(tensor, entry->second);
    }
  });
  return found;
}

Tensor zero_of(const Tensor& values) { return full({}, 0, values.dtype()); }

Tensor is_zero(const Tensor& values) { return map(MapOp::kEqual, values, zero_of(values)); }

// Whether `values` is zero wherever the mask says so.
bool still_fits(const Mask& mask, const Tensor& values) {
  if (mask.keep.shape() != values.shape()) return false;
  const Tensor agrees = row_major(map(MapOp::kOr, mask.keep, is_zero(values)));
  return std::ranges::all_of(agrees.values<bool>(), std::identity());
}

}  // namespace

Tensor masked(const Tensor& values, const Tensor& keep) {
  return map(MapOp::kSelect, keep, values, zero_of(values));
}

NamedTensors find_masks(const Model& model) {
  if (model.masks.empty()) return {};
  const GraphIndex index(model.graph);
  NamedTensors found;
  for (auto& [name, mask] : resolve(model, index)) {
    const Tensor& values = *index.constant(name);
    if (!still_fits(mask, values)) {
      // A bias may well be zero by itself, so its zeros say nothing.
      if (std::ranges::count_if(values.shape(), [](int64_t size) { return size > 1; }) < 2)
        continue;
      mask.keep = map(MapOp::kNot, is_zero(values));
    }
    Tensor& keep = found[name];
    keep = row_major(keep.defined() ? map(MapOp::kAnd, keep, mask.keep) : mask.keep);
  }
  return found;
}

void add_masks(Model& model, const NamedTensors& masks) {
  if (masks.empty()) return;
  const GraphIndex index(model.graph);
  const NamedTensors held = find_masks(model);
  std::map<std::string, Mask> earlier;
  for (const auto& [name, mask] : resolve(model, index)) earlier[name] = mask;
  NamedTensors zeroed;
  for (const auto& [name, wanted] : masks) {
    const Tensor* values = index.constant(name);
    if (values == nullptr) throw Error("'{}' is not a constant, so it cannot be masked", name);
    Tensor keep = broadcast_to(to_device(wanted, host()), values->shape());
    if (held.contains(name)) keep = map(MapOp::kAnd, keep, held.at(name));
    Mask mask{row_major(keep), *values};
    zeroed[name] = masked(*values, mask.keep);
    if (const auto old = earlier.find(name); old != earlier.end()) {
      mask.backup = still_fits(old->second, zeroed[name]) ? old->second.backup : Tensor();
    }
    std::vector<Reader> readers;
    collect_readers(index, name, readers);
    for (const Reader& reader : readers) model.masks[reader] = mask;
  }
  replace_constants(model, zeroed);
}

void restore_masked(Model& model) {
  const GraphIndex index(model.graph);
  const std::vector<std::pair<std::string, Mask>> masks = resolve(model, index);
  bool possible = masks.size() == model.masks.size();
  for_each_node(model.graph, [&](const Node& node) { possible &= !is_quantizer(node); });
  for (const auto& [name, mask] : masks) {
    possible &= mask.backup.defined() && still_fits(mask, *index.constant(name));
  }
  if (!possible) {
    throw InputError(
        "the masked weights cannot be restored, since their layers have been quantized, folded or "
        "cut; restore them before the step that does that");
  }
  NamedTensors restored;
  for (const auto& [name, mask] : masks) {
    const Tensor& values = *index.constant(name);
    restored[name] = map(MapOp::kSelect, mask.keep, values, cast(mask.backup, values.dtype()));
  }
  replace_constants(model, restored);
  model.masks.clear();
}

}  // namespace wring
