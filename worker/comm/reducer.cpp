#include "worker/comm/reducer.h"

#include "core/tensor/layout.h"

namespace wring {

Reducer::Reducer(Communicator& world, Device& device, const ReducerOptions& options)
    : device_(device), hierarchical_(options.hierarchical) {
  const auto connect = [&](std::unique_ptr<Communicator> ranks) {
    if (&device == &host()) return ranks;
    return make_nccl_communicator(std::move(ranks), device, options.timeout_seconds);
  };
  const int group =
      options.group_size > 0 ? world.rank() / options.group_size : world.ranks_on_host().front();
  for (int i = 0; i < options.communicators; ++i) {
    Route& route = routes_.emplace_back(connect(world.split(hierarchical_ ? group : 0)));
    if (!hierarchical_) continue;
    const bool leads = route.group->rank() == 0;
    std::unique_ptr<Communicator> peers = world.split(leads ? 0 : 1);
    if (leads) route.leaders = connect(std::move(peers));
  }
  if (hierarchical_) everyone_ = connect(world.split(0));
}

void Reducer::all_reduce(Tensor& values, Reduction reduction) {
  const Route& route = routes_[turn_++ % routes_.size()];
  values = to_device(values, device_);
  route.group->all_reduce(values, reduction);
  if (route.leaders) route.leaders->all_reduce(values, reduction);
  if (hierarchical_) route.group->broadcast(values, 0);
}

}  // namespace wring
