#include "prune/subnet.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>

#include "core/base/error.h"
#include "core/base/text.h"
#include "core/graph/mask.h"
#include "core/runtime/weights.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

using Axis = SliceRequest::Axis;

// One axis of one weight.
struct Slice {
  const SliceRequest* request;
  std::string constant;
  int64_t axis;  // kNoAxis if the weight has no such axis in any group
  int64_t size = 0;
  int64_t kept = 0;

  std::string describe() const {
    return fmt::format("the first {} of {} along axis {} of '{}'", kept, size, axis, constant);
  }
  [[noreturn]] void fail(const std::string& problem) const {
    throw InputError("{}: cannot keep {}: {}", request->where, describe(), problem);
  }
};
constexpr int64_t kNoAxis = -1;

struct Place {
  size_t group;
  const Member* member;
};
using Places = std::map<std::string, std::vector<Place>>;  // by constant

bool is_matched(const std::string& pattern, const Member& member) {
  return matches_glob(pattern, member.constant) ||
         (!member.node.empty() && matches_glob(pattern, member.node));
}

int64_t find_axis(SliceRequest::Axis wanted, const std::vector<Place>& places) {
  if (wanted == Axis::kFirst || wanted == Axis::kSecond) return wanted == Axis::kFirst ? 0 : 1;
  for (const auto& [group, member] : places) {
    const bool is_input = member->role == MemberRole::kInput;
    if (member->role == MemberRole::kDepthwise || is_input == (wanted == Axis::kInput)) {
      return member->axis;
    }
  }
  return kNoAxis;
}

[[noreturn]] void refuse_unmatched(const SliceRequest& request, const Places& places) {
  std::vector<std::string> names;
  for (const auto& [constant, own] : places) {
    names.push_back(constant);
    for (const Place& place : own) {
      if (std::ranges::count(names, place.member->node) == 0) names.push_back(place.member->node);
    }
  }
  std::erase(names, "");
  throw InputError("{}: '{}' matches no weight or layer that has such channels; {}", request.where,
                   request.pattern, suggest(request.pattern, names));
}

std::vector<Slice> resolve(const Model& model, const Places& places,
                           const std::vector<SliceRequest>& requests) {
  std::map<std::pair<std::string, int64_t>, Slice> slices;
  for (const SliceRequest& request : requests) {
    const bool is_for_matrices = request.axis == Axis::kInput || request.axis == Axis::kSecond;
    bool has_effect = false;
    for (const auto& [constant, own] : places) {
      const auto matches = [&](const Place& at) { return is_matched(request.pattern, *at.member); };
      const Tensor& values = model.graph.constants.at(constant);
      if (std::ranges::none_of(own, matches) || (is_for_matrices && values.rank() < 2)) continue;
      has_effect = true;
      Slice slice{&request, constant, find_axis(request.axis, own)};
      if (slice.axis != kNoAxis) {
        constexpr double kRounding = 1e-9;
        slice.size = values.dim(slice.axis);
        slice.kept =
            static_cast<int64_t>(static_cast<double>(slice.size) * request.ratio + kRounding);
      }
      slices.insert_or_assign({constant, slice.axis}, slice);
    }
    if (!has_effect) refuse_unmatched(request, places);
  }
  std::vector<Slice> result;
  for (const auto& [key, slice] : slices) {
    if (slice.axis != kNoAxis) {
      result.push_back(slice);
    } else if (slice.request->ratio < 1) {
      throw InputError("{}: the {} of '{}' cannot be cut, since no layer's channels decide it",
                       slice.request->where,
                       slice.request->axis == Axis::kInput ? "input" : "output", slice.constant);
    }
  }
  return result;
}

// What the slices so far have decided of each unit.
class Decisions {
 public:
  explicit Decisions(const std::vector<Group>& groups) : groups_(groups) {
    for (const Group& group : groups) units_.emplace_back(group.units);
  }

  // `slice` must outlive this object.
  void add(const Slice& slice, const std::vector<Place>& places) {
    if (slice.kept == 0) slice.fail("that leaves nothing; raise the ratio");
    std::vector<bool> is_decided(slice.size);
    for (const auto& [group, member] : places) {
      if (member->axis != slice.axis) continue;
      for (size_t unit = 0; unit < member->indices.size(); ++unit) {
        const std::vector<int64_t>& indices = member->indices[unit];
        if (indices.empty()) continue;
        for (const int64_t index : indices) is_decided[index % slice.size] = true;
        const int64_t inside = std::ranges::count_if(
            indices, [&](int64_t index) { return index % slice.size < slice.kept; });
        if (inside != 0 && inside != std::ssize(indices)) {
          slice.fail(fmt::format(
              "that would split a unit of the group '{}', whose {} entries here, from {} to {}, go "
              "together; choose another ratio, or name another weight of the group",
              groups_[group].name, indices.size(), indices.front(), indices.back()));
        }
        decide(group, unit, {&slice, inside > 0});
      }
    }
    if (std::find(is_decided.begin() + slice.kept, is_decided.end(), false) != is_decided.end()) {
      slice.fail("no layer's channels decide that size; keep this axis whole");
    }
  }

  KeptUnits kept() const {
    KeptUnits kept(groups_.size());
    for (size_t group = 0; group < groups_.size(); ++group) {
      const Slice* cutter = nullptr;
      for (int64_t unit = 0; unit < groups_[group].units; ++unit) {
        const Decision& decision = units_[group][unit];
        if (decision.stays) kept[group].push_back(unit);
        if (!decision.stays) cutter = decision.by;
      }
      if (cutter != nullptr) check_cut(groups_[group], kept[group], *cutter);
    }
    return kept;
  }

 private:
  struct Decision {
    const Slice* by = nullptr;
    bool stays = true;
  };

  void decide(size_t group, size_t unit, const Decision& decision) {
    const Decision& earlier = units_[group][unit];
    if (earlier.by != nullptr && earlier.stays != decision.stays) {
      decision.by->fail(fmt::format(
          "those channels are tied, in the group '{}', to {}, which '{}' asks for; make the ratios "
          "agree, or leave one out",
          groups_[group].name, earlier.by->describe(), earlier.by->request->pattern));
    }
    units_[group][unit] = decision;
  }

  static void check_cut(const Group& group, const std::vector<int64_t>& kept, const Slice& cutter) {
    if (!group.is_prunable()) {
      cutter.fail(
          fmt::format("the group '{}' must stay whole: {}", group.name, group.whole_because));
    }
    if (kept.empty()) cutter.fail(fmt::format("that leaves nothing of the group '{}'", group.name));
    std::vector<int64_t> by_run(group.granularity);
    for (const int64_t unit : kept) ++by_run[unit * group.granularity / group.units];
    if (std::ranges::min(by_run) == std::ranges::max(by_run)) return;
    cutter.fail(fmt::format(
        "a grouped convolution needs as many channels in each of the {} parts of the group '{}'",
        group.granularity, group.name));
  }

  const std::vector<Group>& groups_;
  std::vector<std::vector<Decision>> units_;
};

Tensor leading_part(Tensor source, const Tensor& like, const std::string& name) {
  if (!is_floating(source.dtype()) || source.rank() != like.rank() ||
      !std::ranges::equal(source.shape(), like.shape(), std::greater_equal())) {
    throw InputError("its '{}' is {}, but the model needs floats of at least {}", name,
                     to_string(source.shape()), to_string(like.shape()));
  }
  for (int64_t axis = 0; axis < like.rank(); ++axis)
    source = slice(source, axis, 0, like.dim(axis));
  source = row_major(cast(source, like.dtype()));
  source.freeze();
  return source;
}

}  // namespace

KeptUnits leading_units(const Model& model, const ChannelGroups& groups,
                        const std::vector<SliceRequest>& requests) {
  Places places;
  for (size_t group = 0; group < groups.groups.size(); ++group) {
    for (const Member& member : groups.groups[group].members) {
      places[member.constant].push_back({group, &member});
    }
  }
  const std::vector<Slice> slices = resolve(model, places, requests);
  Decisions decisions(groups.groups);
  for (const Slice& slice : slices) decisions.add(slice, places.at(slice.constant));
  return decisions.kept();
}

std::vector<std::string> take_weights(Model& model, const NamedTensors& source) {
  const std::vector<Weight> weights = separate_weights(model);
  if (weights.empty()) {
    throw InputError(
        "only float32 weights can be replaced, and the model has none; export it as float32");
  }
  const NamedTensors masks = find_masks(model);
  std::vector<std::string> missing;
  for_each_graph(model.graph, [&](Graph& graph) {
    for (const Weight& weight : weights) {
      const auto constant = graph.constants.find(weight.name);
      if (constant == graph.constants.end()) continue;
      if (source.contains(weight.name)) {
        constant->second = leading_part(source.at(weight.name), constant->second, weight.name);
      } else {
        missing.push_back(weight.name);
      }
    }
  });
  if (missing.size() == weights.size()) {
    throw InputError("it has none of the model's weights, which go by name: {}", join(missing, 4));
  }
  add_masks(model, masks);
  return missing;
}

}  // namespace wring
