#include "quant/transform/equalization.h"

#include <algorithm>
#include <cmath>

#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/transform/channel_paths.h"

namespace wring {
namespace {

constexpr int kMostSweeps = 40;
constexpr float kSettled = 1.02F;
constexpr float kLargestFactor = 1e4F;
// A calibrated channel is trusted to stay within this many times its observed span.
constexpr float kHeadroom = 1.25F;

// A path, and the factors that divide its channels.
struct Link {
  ChannelPath path;
  std::vector<float> factors;
  std::vector<float> least;  // of each factor; zero pins it to 1
  std::vector<float> absorbed;
};

// As shares of the greatest.
std::vector<float> shares(const Tensor& ranges) {
  return (ranges / reduce(ReduceOp::kMax, ranges, all_axes(ranges))).to_vector<float>();
}

class Balancer {
 public:
  Balancer(const std::vector<Link>& links, const GraphIndex& index) {
    const auto add = [&](const Node* layer) {
      const Tensor weights = grouped_weights(*layer, *index.constant(layer->inputs[1]));
      peaks_.try_emplace(layer, reduce(ReduceOp::kAbsMax, weights, {3}, false));
    };
    for (const Link& link : links) {
      add(link.path.source);
      std::ranges::for_each(link.path.readers, add);
    }
  }

  // Returns whether the link was out of balance.
  bool balance(Link& link) {
    Tensor& source = peaks_.at(link.path.source);
    Tensor read = full({link.path.channels}, 0, DType::kFloat32);
    for (const Node* reader : link.path.readers) {
      const Tensor ranges = Tensor::of(shares(reduce(ReduceOp::kMax, peaks_.at(reader), {1})));
      read = map(MapOp::kMax, std::move(read), ranges);
    }
    const std::vector<float> first = shares(reduce(ReduceOp::kMax, source, {2}));
    const std::vector<float> second = read.to_vector<float>();

    std::vector<float> steps(first.size(), 1);
    for (size_t channel = 0; channel < steps.size(); ++channel) {
      const float step = std::sqrt(first[channel] / second[channel]);
      if (!std::isnormal(step) || link.least[channel] == 0) continue;
      float& factor = link.factors[channel];
      const float next = std::clamp(factor * step, link.least[channel], kLargestFactor);
      steps[channel] = next / factor;
      factor = next;
    }
    const Tensor vector = Tensor::of(steps);
    const Tensor by_filter = reshape(vector, {source.dim(0), -1, 1});
    source = std::move(source) / by_filter;
    for (const Node* reader : link.path.readers) {
      Tensor& peaks = peaks_.at(reader);
      const Tensor aligned = reshape(vector, {peaks.dim(0), 1, -1});
      peaks = std::move(peaks) * aligned;
    }
    return std::ranges::any_of(steps,
                               [](float step) { return std::max(step, 1 / step) > kSettled; });
  }

 private:
  // Each layer's greatest magnitudes, as [groups, outputs of a group, inputs of a group].
  std::map<const Node*, Tensor> peaks_;
};

float least_factor(float share) { return std::fmin(std::fmax(share, 1 / kLargestFactor), 1.0F); }

// A channel with tiny weights is mostly bias, which must not grow to swamp the other channels. With
// no data, their sizes are judged for inputs of about 1.
void limit_by_bias(Link& link, const GraphIndex& index) {
  const Node& source = *link.path.source;
  Tensor biases = full({link.path.channels}, 0, DType::kFloat32);
  for (const auto& [node, input, after] : link.path.constants) {
    const Tensor& bias = *index.constant(node->inputs[input]);
    if ((node == &source && input == 1) || bias.size() != link.path.channels) continue;
    biases = std::move(biases) + reshape(bias, {-1});
  }
  biases = map(MapOp::kAbs, std::move(biases));
  const Tensor squares =
      map(MapOp::kSquare, grouped_weights(source, *index.constant(source.inputs[1])));
  const Tensor norms = map(MapOp::kSqrt, reshape(reduce(ReduceOp::kSum, squares, {2, 3}), {-1}));
  link.least = (biases / reduce(ReduceOp::kMax, biases + norms, {0})).to_vector<float>();
  std::ranges::transform(link.least, link.least.begin(), least_factor);
}

// The source's output, after its Relu or Clip if it has one.
const std::string& activated(const ChannelPath& path, const GraphIndex& index) {
  const Node* next = index.sole_consumer(path.tensors[0]);
  return next != nullptr && clamp_bounds(*next, index) ? next->outputs[0] : path.tensors[0];
}

// Padding would stay zero where the values around it have moved.
bool can_move_bias(const ChannelPath& path, const GraphIndex& index) {
  const auto has_bias = [&](const Node* node) {
    return find_layer(*node, index)->bias(index).defined();
  };
  return has_bias(path.source) && std::ranges::all_of(path.readers, [&](const Node* reader) {
           return has_bias(reader) && reader->inputs[0] == activated(path, index) &&
                  !reader->text("auto_pad", "").starts_with("SAME") &&
                  std::ranges::all_of(reader->integers("pads"), [](int64_t n) { return n == 0; });
         });
}

void limit_by_values(Link& link, const TensorStats& seen, const GraphIndex& index) {
  const bool moves_bias = can_move_bias(link.path, index);
  const float ceiling = link.path.ceiling.value_or(std::numeric_limits<float>::infinity());
  const float top =
      std::min(std::max(-seen.histogram.min, seen.histogram.max), ceiling / kHeadroom);
  link.least.assign(link.path.channels, 0);
  if (moves_bias) link.absorbed.assign(link.path.channels, 0);
  for (size_t channel = 0; channel < link.least.size(); ++channel) {
    const float low = seen.channel_minima[channel];
    const float high = seen.channel_maxima[channel];
    if (high * kHeadroom > ceiling || top == 0) continue;
    // The part of the bias that keeps the channel from ever reaching the Relu's bend.
    const float absorbed = moves_bias ? std::max(0.0F, high - (high - low) * kHeadroom) : 0;
    if (moves_bias) link.absorbed[channel] = absorbed;
    link.least[channel] = least_factor(std::max(-low, high - absorbed) / top);
  }
}

StatsByTensor observe(const Model& model, const GraphIndex& index,
                      const std::vector<ChannelPath>& paths, const Collect& collect) {
  std::vector<StatsRequest> requests;
  requests.reserve(paths.size());
  for (const ChannelPath& path : paths) {
    requests.push_back({.tensor = activated(path, index),
                        .channel_axis = path.source->op == "Conv" ? 1 : -1,
                        .channel_spread = true});
  }
  return requests.empty() ? StatsByTensor() : collect(model, requests);
}

}  // namespace

Remarks equalize(Model& model, const QuantizeOptions& options, const Collect& collect) {
  if (options.equalize == Equalization::kNone) return {};
  const GraphIndex index(model.graph);
  std::vector<ChannelPath> paths = find_channel_paths(model, index, pinned_tensors(options));
  std::erase_if(paths, [](const ChannelPath& path) { return !is_product(*path.source); });
  const bool is_calibrated = options.equalize == Equalization::kCalibrated;
  const StatsByTensor stats =
      is_calibrated ? observe(model, index, paths, collect) : StatsByTensor();

  Remarks remarks;
  std::vector<Link> links;
  for (const ChannelPath& path : paths) {
    Link link{path, std::vector<float>(path.channels, 1)};
    const auto seen = stats.find(activated(path, index));
    if (seen != stats.end() && has_channel_spread(seen->second)) {
      limit_by_values(link, seen->second, index);
    } else if (!path.ceiling) {
      limit_by_bias(link, index);
    } else {
      if (!is_calibrated)
        remarks[path.source->name] = "only `equalize: calibrated` crosses its Clip";
      continue;
    }
    remarks[path.source->name] = "equalized";
    links.push_back(std::move(link));
  }

  Balancer balancer(links, index);
  bool is_moving = true;
  for (int sweep = 0; is_moving && sweep < kMostSweeps; ++sweep) {
    is_moving = false;
    for (Link& link : links) is_moving |= balancer.balance(link);
  }
  ChannelScaler scaler(model, index);
  for (const Link& link : links) {
    if (!link.absorbed.empty()) scaler.move_bias(link.path, link.absorbed);
  }
  for (const Link& link : links) scaler.divide(link.path, link.factors);
  model = std::move(scaler).finish();
  return remarks;
}

}  // namespace wring
