#include "quant/transform/smoothing_sites.h"

#include <algorithm>

namespace wring {
namespace {

class SiteFinder {
 public:
  explicit SiteFinder(const SmoothingProblem& problem) : in_(problem) {
    // Of several, the last begins nearest to the tensor.
    for (const ChannelPath& path : find_channel_paths(in_.model, in_.index, in_.pinned)) {
      if (can_fold(path)) folds_[path.readers[0]->inputs[0]] = path;
    }
  }

  std::vector<SmoothingSite> find() const {
    std::vector<SmoothingSite> sites;
    for (const auto& [tensor, activation] : in_.activations) {
      SmoothingSite site{tensor};
      if (!find_readers(site) || site.readers.size() != activation.readers) continue;
      if (const auto fold = folds_.find(tensor); fold != folds_.end()) site.fold = fold->second;
      const bool is_fused =
          activation.replaces_float || (activation.format && follows_convolution(tensor));
      if (site.fold || !is_fused) sites.push_back(std::move(site));
    }
    return sites;
  }

 private:
  // False unless there are some, and all can be smoothed along one axis.
  bool find_readers(SmoothingSite& site) const {
    if (in_.pinned.contains(site.tensor) || in_.index.constant(site.tensor)) return false;
    for (const GraphIndex::Use& use : in_.index.uses(site.tensor)) {
      const Node& node = *use.node;
      if (!in_.layers.contains(&node) || use.input != 0) continue;
      const auto layer = find_scalable_weights(node, in_.index);
      if (!layer || in_.pinned.contains(node.inputs[1]) ||
          (node.op == "Conv" && in_.options.scope == Smoothing::kProducts)) {
        return false;
      }
      const int64_t axis = *layer->data_axis();
      if (!site.readers.empty() && axis != site.axis) return false;
      site.axis = axis;
      site.readers.push_back(&node);
    }
    return !site.readers.empty();
  }

  // No other grid may be the worse for it, and no excluded layer changes.
  bool can_fold(const ChannelPath& path) const {
    const std::string& tensor = path.readers[0]->inputs[0];
    const auto source = in_.layers.find(path.source);
    const auto is_placed = [&](const std::string& name) { return in_.activations.contains(name); };
    return !path.ceiling && in_.exclusions.exclusion(*path.source).empty() &&
           (source == in_.layers.end() || !source->second.is_per_tensor()) &&
           std::ranges::count_if(path.tensors, is_placed) == 1 &&
           std::ranges::none_of(path.constants,
                                [&](const ChannelPath::Constant& constant) {
                                  return is_placed(constant.node->inputs[constant.input]);
                                }) &&
           std::ranges::all_of(path.readers, [&](const Node* reader) {
             return in_.layers.contains(reader) && reader->inputs[0] == tensor;
           });
  }

  // A Mul there would part the convolution from the quantizer that runtimes fuse with it.
  bool follows_convolution(const std::string& tensor) const {
    const Node* node = in_.index.producer(tensor);
    if (node != nullptr && clamp_bounds(*node, in_.index)) {
      node = in_.index.producer(node->inputs[0]);
    }
    return in_.layers.contains(node) && node->op == "Conv";
  }

  const SmoothingProblem& in_;
  std::map<std::string, ChannelPath> folds_;
};

}  // namespace

std::vector<SmoothingSite> find_smoothing_sites(const SmoothingProblem& problem) {
  if (problem.options.scope == Smoothing::kNone) return {};
  return SiteFinder(problem).find();
}

}  // namespace wring
