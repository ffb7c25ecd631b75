#include "compression/effect/segmented_taps.h"

#include <ranges>

#include "core/graph/downstream.h"
#include "core/graph/index.h"
#include "core/graph/weight_bytes.h"
#include "core/tensor/autodiff.h"
#include "core/tensor/math.h"
#include "worker/pass/activation_store.h"

namespace wring {
namespace {

constexpr int64_t kCrossingBytesInMemory = int64_t{16} << 20U;

std::vector<Model> slices_of(const Model& model, const std::vector<std::string>& cuts) {
  const std::string& output = model.graph.outputs.front();
  std::vector<Stop> stops;
  stops.reserve(cuts.size());
  for (const std::string& node : cuts) stops.push_back({node});
  stops.back().push_back(GraphIndex(model.graph).producer(output)->name);
  const Segmenter segmenter(model, stops);
  std::vector<Model> slices;
  slices.reserve(stops.size() + 1);
  for (size_t stop = 0; stop < stops.size(); ++stop) slices.push_back(segmenter.leading_to(stop));
  slices.push_back(segmenter.through(stops.size() - 1));
  slices.back().graph.outputs = {output};
  return slices;
}

}  // namespace

SegmentedTaps::SegmentedTaps(const Model& model, const std::vector<std::string>& cuts,
                             const std::vector<NodeTap>& taps, Device& device)
    : device_(device), weight_bytes_(weight_bytes(model)), slices_(slices_of(model, cuts)) {
  for (size_t place = 0; place < taps.size(); ++place) {
    taps_[taps[place].node] = {place, taps[place].input};
  }
  for (const Node& node : model.graph.nodes) {
    if (taps_.contains(node.name)) after_taps_.insert(node.outputs[0]);
  }
  follow(model.graph, after_taps_, [](const Node& /*node*/) {});
}

void SegmentedTaps::run(const NamedTensors& inputs, const TappedModel::OnTap& on_tap,
                        const Start& start) const {
  ActivationStore store(kCrossingBytesInMemory);
  const auto fetch = [&](const std::string& tensor) {
    return inputs.contains(tensor) ? Value{inputs.at(tensor)} : store.get(tensor, 0);
  };
  const BatchOrigin origin(weight_bytes_, inputs, {});
  for (const Model& slice : std::span(slices_).first(slices_.size() - 1)) {
    const Values values = Segment(slice, weight_bytes_, device_).run(fetch, origin);
    for (size_t at = 0; at < values.size(); ++at) store.put(slice.graph.outputs[at], 0, values[at]);
  }

  NamedTensors gradients;
  for (const Model& slice : std::views::reverse(slices_)) {
    Tensors own;
    for (const std::string& tensor : slice.graph.inputs) own.push_back(fetch(tensor).tensor);
    go_back(slice, own, on_tap, &slice == &slices_.back() ? start : Start(), gradients);
  }
}

SegmentedTaps::TappedSlice SegmentedTaps::tapped(Model slice) const {
  NameMaker names(slice.graph);
  TappedSlice result;
  std::vector<Node> nodes;
  std::vector<std::string> at_inputs;
  for (std::string& input : slice.graph.inputs) {
    if (!after_taps_.contains(input)) continue;
    result.crossing.push_back(std::exchange(input, names.make(input + "/crossing")));
    at_inputs.push_back(names.make(input + "/tap"));
    nodes.push_back(make_tap(at_inputs.back(), {input}, result.crossing.back()));
  }
  for (const Node& node : slice.graph.nodes) {
    nodes.push_back(node);
    const auto tap = taps_.find(node.name);
    if (tap == taps_.end()) continue;
    const auto [place, input] = tap->second;
    const std::string untapped = nodes.back().outputs[0] = names.make(node.name + "/untapped");
    result.taps.push_back(names.make(node.name + "/tap"));
    result.places.push_back(place);
    nodes.push_back(make_tap(result.taps.back(), {untapped, node.inputs[input]}, node.outputs[0]));
  }
  result.taps.insert(result.taps.end(), at_inputs.begin(), at_inputs.end());
  slice.graph.nodes = std::move(nodes);
  result.model = std::move(slice);
  return result;
}

void SegmentedTaps::go_back(const Model& slice, const Tensors& inputs,
                            const TappedModel::OnTap& on_tap, const Start& start,
                            NamedTensors& gradients) const {
  TappedSlice own = tapped(slice);
  std::vector<std::string>& outputs = own.model.graph.outputs;
  Tensors arriving;
  if (!start) {
    std::erase_if(outputs, [&](const std::string& tensor) { return !gradients.contains(tensor); });
    for (const std::string& tensor : outputs)
      arriving.push_back(gradients.extract(tensor).mapped());
  }
  if (outputs.empty()) return;

  const auto at_tap = [&](size_t tap, const Tensors& shown,
                          const Tensor& marks) -> TappedModel::OnGradient {
    if (tap < own.places.size()) return on_tap(own.places[tap], shown, marks);
    return [&, tap](const Tensor& gradient) {
      Tensor& total = gradients[own.crossing[tap - own.places.size()]];
      total = total.defined() ? total + gradient : gradient;
    };
  };
  const auto loss = [&](const std::vector<MarkedTensor>& given) {
    if (start) arriving = {start(detach(given.front().value))};
    Tensors values;
    for (const MarkedTensor& output : given) values.push_back(output.value);
    return with_gradient(Tensor::scalar(0.0F), values,
                         [&](const Tensor& /*one*/) { return std::move(arriving); });
  };
  NamedTensors named;
  for (size_t at = 0; at < inputs.size(); ++at) named[own.model.graph.inputs[at]] = inputs[at];
  TappedModel(own.model, own.taps, device_).run(named, {}, at_tap, loss);
}

}  // namespace wring
