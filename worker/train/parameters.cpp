#include "worker/train/parameters.h"

#include <algorithm>
#include <map>

#include "core/base/arithmetic.h"
#include "core/graph/index.h"
#include "core/graph/mask.h"
#include "core/tensor/autodiff.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "core/tensor/storage.h"
#include "core/tensor/strides.h"
#include "worker/comm/communicator.h"
#include "worker/comm/team.h"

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
                               Team& team, Device& device)
    : team_(team), device_(device), places_(parameters.size()) {
  const GraphIndex index(model.graph);
  for (const std::vector<size_t>& members : group_parameters(index, parameters)) {
    Bucket bucket{members};
    Tensors values;
    Tensors units;
    for (const size_t member : members) {
      const Tensor& constant = values.emplace_back(*index.constant(parameters[member].name));
      units.push_back(parameters[member].units);
      places_[member] = {parameters[member].name, constant.shape(), buckets_.size(), bucket.size};
      bucket.size += aligned_size(constant);
    }
    bucket.values = joined(bucket, std::move(values), 0, DType::kFloat32);
    const Parameter& first = parameters[members.front()];
    Shard& shard = shards_.emplace_back(Shard{first.decays, first.rate_multiplier});
    shard.earlier_values = shard.values = own_copy(bucket.values);
    if (std::ranges::any_of(units, &Tensor::defined)) {
      shard.units = own_copy(joined(bucket, std::move(units), 1, DType::kFloat32));
    }
    buckets_.push_back(std::move(bucket));
  }
  adopt_masks(model);
}

Tensor ParameterStore::part_of(const Tensor& vector, int rank) const {
  const int64_t runs = divide_up(vector.size(), kElementsOfRun);
  const auto start_of = [&](int64_t holder) {
    return std::min(runs * holder / team_.size() * kElementsOfRun, vector.size());
  };
  const int64_t count = start_of(rank + 1) - start_of(rank);
  return slice(vector, 0, count > 0 ? start_of(rank) : 0, count);
}

Tensor ParameterStore::own_copy(const Tensor& vector) const {
  if (!vector.defined()) return vector;
  if (team_.size() == 1) return to_device(vector, device_);
  const Tensor part = part_of(vector, team_.rank());
  Tensor copy = Tensor::empty(part.shape(), part.dtype(), device_);
  assign(copy, part);
  return copy;
}

Tensor ParameterStore::joined(const Bucket& bucket, Tensors members, double otherwise,
                              DType dtype) const {
  if (Tensor& only = members.front(); only.defined() && only.size() == bucket.size &&
                                      &only.device() == &device_ && only.is_row_major() &&
                                      only.dtype() == dtype && is_reusable(only)) {
    return reshape(std::exchange(only, {}), {-1});
  }
  Tensor vector = Tensor::empty({bucket.size}, dtype, device_);
  const Tensor filling = full({}, otherwise, dtype, device_);
  for (size_t at = 0; at < members.size(); ++at) {
    const Place& place = places_[bucket.members[at]];
    const Tensor own = place.in(vector);
    assign(own, members[at].defined() ? std::exchange(members[at], {}) : filling);
    if (const int64_t gap = aligned_size(own) - own.size(); gap > 0) {
      assign(slice(vector, 0, place.offset + own.size(), gap), filling);
    }
  }
  return vector;
}

Tensors ParameterStore::leaves() const {
  Tensors leaves;
  for (const Place& place : places_)
    leaves.push_back(track(place.in(buckets_[place.bucket].values)));
  return leaves;
}

void ParameterStore::share_values() {
  std::vector<Transfer> sent;
  std::vector<Transfer> received;
  int64_t bytes = 0;
  for (size_t at = 0; at < buckets_.size(); ++at) {
    Tensor& whole = buckets_[at].values;
    bytes += whole.byte_count();
    if (team_.size() == 1) {
      whole = shards_[at].values;
      continue;
    }
    assign(part_of(whole, team_.rank()), shards_[at].values);
    for (int rank = 0; rank < team_.size(); ++rank) {
      if (rank == team_.rank()) continue;
      if (shards_[at].values.size() > 0) sent.push_back({rank, shards_[at].values});
      if (Tensor room = part_of(whole, rank); room.size() > 0) received.push_back({rank, room});
    }
  }
  const WorkTrace::Span span(team_.trace(), WorkTrace::Kind::kAllGather, bytes);
  if (team_.size() > 1) team_.exchange(sent, received, device_);
}

void ParameterStore::adopt_masks(const Model& model) {
  const NamedTensors masks = find_masks(model);
  for (size_t at = 0; at < buckets_.size(); ++at) {
    Bucket& bucket = buckets_[at];
    Tensors own;
    for (const size_t member : bucket.members) {
      const auto mask = masks.find(places_[member].name);
      own.push_back(mask != masks.end() ? mask->second : Tensor());
    }
    if (std::ranges::none_of(own, &Tensor::defined)) continue;
    const Tensor keep = joined(bucket, std::move(own), 1, DType::kBool);
    bucket.values = masked(bucket.values, keep);
    shards_[at].keep = own_copy(keep);
    shards_[at].earlier_values = shards_[at].values = own_copy(bucket.values);
  }
}

void ParameterStore::write(Model& model) const {
  for_each_graph(model.graph, [&](Graph& graph) {
    for (const Place& place : places_) {
      const auto constant = graph.constants.find(place.name);
      if (constant == graph.constants.end()) continue;
      constant->second = Tensor::empty(place.shape, DType::kFloat32);
      assign(constant->second, to_device(place.in(buckets_[place.bucket].values), host()));
      constant->second.freeze();
    }
  });
}

Tensors ParameterStore::gather_state(size_t bucket) {
  const Shard& shard = shards_[bucket];
  Tensors state{buckets_[bucket].values, shard.first_moment, shard.second_moment,
                shard.earlier_values};
  if (team_.size() == 1) return state;
  std::vector<Transfer> sent;
  std::vector<Transfer> received;
  for (Tensor& part : std::span(state).subspan(1)) {
    if (!part.defined()) continue;
    const Tensor own = to_device(part, host());
    if (!team_.is_coordinator()) {
      sent.push_back({0, own});
      continue;
    }
    part = Tensor::empty({buckets_[bucket].size}, DType::kFloat32);
    assign(part_of(part, 0), own);
    for (int rank = 1; rank < team_.size(); ++rank) received.push_back({rank, part_of(part, rank)});
  }
  team_.exchange(sent, received, host());
  return state;
}

void ParameterStore::restore(size_t bucket, const Tensors& state) {
  buckets_.at(bucket).values = to_device(state.at(0), device_);
  Shard& shard = shards_[bucket];
  shard.values = own_copy(buckets_[bucket].values);
  shard.first_moment = own_copy(state.at(1));
  shard.second_moment = own_copy(state.at(2));
  shard.earlier_values = own_copy(state.at(3));
}

ParameterStore::Gradients::Gradients(ParameterStore& store, const Seating& seating,
                                     int64_t micro_batches)
    : store_(store),
      seating_(seating),
      micro_batches_(micro_batches),
      branches_(store.buckets_.size()) {
  const int64_t own = seating.share(store.team_.rank(), micro_batches).size();
  while (sums_.size() < store.places_.size()) sums_.emplace_back(micro_batches);
  for (const Bucket& bucket : store.buckets_)
    awaited_.emplace_back(own * std::ssize(bucket.members));
}

std::optional<size_t> ParameterStore::Gradients::add(int64_t micro_batch, size_t parameter,
                                                     Tensor gradient) {
  sums_[parameter].add({micro_batch, micro_batch + 1}, std::move(gradient));
  const size_t place = store_.places_[parameter].bucket;
  if (--awaited_[place] > 0) return std::nullopt;

  const Bucket& bucket = store_.buckets_[place];
  std::vector<Tensors> by_branch;
  for (const size_t member : bucket.members) {
    Tensors own = sums_[member].take_branches();
    by_branch.resize(own.size());
    for (size_t at = 0; at < own.size(); ++at) by_branch[at].push_back(std::move(own[at]));
  }
  for (Tensors& members : by_branch) {
    branches_[place].push_back(store_.joined(bucket, std::move(members), 0, DType::kFloat32));
  }
  return place;
}

void ParameterStore::Gradients::send(size_t bucket) {
  Team& team = store_.team_;
  std::vector<SumForOwner> parts;
  for (int rank = 0; rank < team.size(); ++rank) {
    parts.push_back({rank, store_.part_of(store_.buckets_[bucket].values, rank).shape()});
    for (const Tensor& branch : branches_[bucket]) {
      parts.back().branches.push_back(store_.part_of(branch, rank));
    }
  }
  branches_[bucket].clear();
  Tensor sum = std::move(
      sum_to_owners(team, seating_, micro_batches_, std::move(parts), store_.device_)[team.rank()]);
  // A view would keep the whole bucket's gradient.
  if (sum.storage()->bytes() > static_cast<size_t>(sum.byte_count())) sum = sum * 1;
  Tensor& gradient = store_.shards_[bucket].gradient;
  gradient = gradient.defined() ? std::move(gradient) + std::move(sum) : std::move(sum);
}

}  // namespace wring
