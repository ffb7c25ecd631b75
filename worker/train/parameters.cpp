#include "worker/train/parameters.h"

#include <algorithm>
#include <map>

#include "core/base/arithmetic.h"
#include "core/graph/index.h"
#include "core/graph/mask.h"
#include "core/tensor/autodiff.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// Long enough to use a network's bandwidth, and short enough to stay in cache while it is updated.
constexpr int64_t kBucketElements = int64_t{1} << 20;
// Each parameter starts where a tensor of its own might. The gaps hold zeros.
constexpr int64_t kAlignment = 16;

int64_t aligned_size(const Tensor& values) { return round_up(values.size(), kAlignment); }

// The members of each bucket, which the optimizer treats alike.
std::vector<std::vector<size_t>> group_parameters(const GraphIndex& index,
                                                  const std::vector<Parameter>& parameters) {
  struct Open {
    size_t group = 0;
    int64_t size = 0;
  };
  std::map<std::pair<bool, double>, Open> open_by_kind;
  std::vector<std::vector<size_t>> groups;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const int64_t size = aligned_size(*index.constant(parameters[i].name));
    Open& open = open_by_kind[{parameters[i].decays, parameters[i].rate_multiplier}];
    if (open.size == 0 || open.size + size > kBucketElements) {
      open = {groups.size(), 0};
      groups.emplace_back();
    }
    groups[open.group].push_back(i);
    open.size += size;
  }
  std::ranges::reverse(groups);
  return groups;
}

}  // namespace

Tensor ParameterStore::Place::in(const Tensor& vector) const {
  return reshape(slice(vector, 0, offset, element_count(shape)), shape);
}

ParameterStore::ParameterStore(const Model& model, const std::vector<Parameter>& parameters,
                               Device& device)
    : places_(parameters.size()) {
  const GraphIndex index(model.graph);
  for (const std::vector<size_t>& members : group_parameters(index, parameters)) {
    int64_t size = 0;
    for (const size_t member : members) {
      const Tensor& constant = *index.constant(parameters[member].name);
      places_[member] = {parameters[member].name, constant.shape(), buckets_.size(), size};
      size += aligned_size(constant);
    }
    const Parameter& first = parameters[members.front()];
    buckets_.push_back({first.decays, first.rate_multiplier, members.size(),
                        full({size}, 0, DType::kFloat32, device),
                        full({size}, 0, DType::kFloat32, device)});
  }
  for (const Place& place : places_) {
    assign(place.in(buckets_[place.bucket].values), *index.constant(place.name));
  }
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (!parameters[i].units.defined()) continue;
    Bucket& bucket = buckets_[places_[i].bucket];
    if (!bucket.units.defined()) {
      bucket.units = full(bucket.values.shape(), 1, DType::kFloat32, device);
    }
    assign(places_[i].in(bucket.units), parameters[i].units);
  }
  adopt_masks(model);
}

void ParameterStore::adopt_masks(const Model& model) {
  const NamedTensors masks = find_masks(model);
  for (const Place& place : places_) {
    const auto mask = masks.find(place.name);
    if (mask == masks.end()) continue;
    Bucket& bucket = buckets_[place.bucket];
    Device& device = bucket.values.device();
    if (!bucket.keep.defined()) bucket.keep = full(bucket.values.shape(), 1, DType::kBool, device);
    assign(place.in(bucket.keep), to_device(mask->second, device));
  }
  apply_masks(&Bucket::values);
}

void ParameterStore::apply_masks(Tensor Bucket::* part) {
  for (Bucket& bucket : buckets_) {
    if (bucket.keep.defined()) bucket.*part = masked(bucket.*part, bucket.keep);
  }
}

Tensors ParameterStore::leaves() const {
  Tensors leaves;
  for (const Place& place : places_)
    leaves.push_back(track(place.in(buckets_[place.bucket].values)));
  return leaves;
}

void ParameterStore::set_gradient(size_t parameter, const Tensor& gradient) {
  const Place& place = places_[parameter];
  assign(place.in(buckets_[place.bucket].gradient),
         gradient.defined() ? gradient : Tensor::scalar(0.0F));
}

void ParameterStore::add_gradient(size_t parameter, const Tensor& gradient) {
  if (!gradient.defined()) return;
  const Place& place = places_[parameter];
  set_gradient(parameter, place.in(buckets_[place.bucket].gradient) + gradient);
}

Tensors ParameterStore::values() const {
  Tensors values(buckets_.size());
  std::ranges::transform(buckets_, values.begin(), &Bucket::values);
  return values;
}

void ParameterStore::write(const Tensors& values, Model& model) const {
  for_each_graph(model.graph, [&](Graph& graph) {
    for (const Place& place : places_) {
      const auto constant = graph.constants.find(place.name);
      if (constant == graph.constants.end()) continue;
      constant->second = Tensor::empty(place.shape, DType::kFloat32);
      assign(constant->second, to_device(place.in(values[place.bucket]), host()));
      constant->second.freeze();
    }
  });
}

}  // namespace wring
