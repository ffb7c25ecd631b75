#include "prune/groups.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <set>
#include <span>
#include <unordered_map>

#include "core/runtime/weights.h"
#include "prune/trace.h"

namespace wring {
namespace {

using enum MemberRole;

// Sorts units into classes, whose units lie equally often in each list that it has been shown.
// A unit goes by its lowest label.
class Partition {
 public:
  explicit Partition(const Labels& units)
      : units_(units), classes_(units.size()), counts_(units.size()) {}

  void refine(std::span<const Label> labels) {
    for (const Label label : labels) ++counts_[units_[label]];
    std::map<std::pair<int32_t, int32_t>, int32_t> renamed;
    for (const Label label : labels) {
      const Label unit = units_[label];
      if (counts_[unit] == 0) continue;
      const auto [entry, is_new] = renamed.try_emplace({classes_[unit], counts_[unit]}, size_);
      size_ += is_new ? 1 : 0;
      classes_[unit] = entry->second;
      counts_[unit] = 0;
    }
  }

  int32_t class_of(Label label) const { return classes_[units_[label]]; }
  int32_t size() const { return size_; }  // above every class's number

 private:
  const Labels& units_;
  std::vector<int32_t> classes_;
  std::vector<int32_t> counts_;
  int32_t size_ = 1;
};

class GroupBuilder {
 public:
  GroupBuilder(const Model& model, CutPlan& plan) : plan_(plan), trace_(plan.trace) {
    for (const Node& node : model.graph.nodes) {
      if (node.op.starts_with("Conv")) convolutions_.insert(node.name);
    }
    for (Label label = 0; label < trace_.ties.size(); ++label) {
      units_.push_back(trace_.ties.find(label));
    }
  }

  std::vector<Group> build() {
    place_units();
    add_members();
    for (const Lane lane : trace_.heads) {
      for_each_group(lane, [](Group& group) { group.kind = GroupKind::kHeads; });
    }
    std::vector<bool> is_pinned(trace_.lanes.size());
    for (const Trace::Pin& pin : trace_.pins) {
      if (is_pinned[pin.lane]) continue;
      is_pinned[pin.lane] = true;
      for_each_group(pin.lane, [&](Group& group) {
        if (group.is_prunable()) group.whole_because = pin.reason;
      });
    }
    for (Group& group : groups_) {
      // Such as a classifier's scores, or a transformer's residual stream.
      if (group.kind == GroupKind::kFeedForward && !group.is_prunable()) {
        group.kind = GroupKind::kChannels;
      }
      if (!group.is_prunable() || group.units > group.granularity) continue;
      group.whole_because = group.units == 1 ? "its channels form a single unit"
                                             : "its convolution groups have no unit to spare";
    }
    number_namesakes();
    return std::move(groups_);
  }

 private:
  // The units of a group that its grouped convolutions treat alike, in order of appearance.
  struct Cells {
    std::unordered_map<int32_t, size_t> positions;
    std::vector<Labels> units;
  };

  template <typename Visit>
  void for_each_group(Lane lane, const Visit& visit) {
    for (const Label label : trace_.lanes[lane]) {
      if (plan_.places[label].group >= 0) visit(groups_[plan_.places[label].group]);
    }
  }

  // Classes that share a grouped convolution shrink together, and so are one family.
  DisjointSets families(const Partition& classes) const {
    DisjointSets sets;
    while (sets.size() < classes.size()) sets.add();
    for (const Trace::Balance& balance : trace_.balances) {
      const Labels& labels = trace_.lanes[balance.lane];
      for (const Label label : labels) {
        sets.merge(classes.class_of(label), classes.class_of(labels.front()));
      }
    }
    return sets;
  }

  Partition split_by_blocks(Partition classes) const {
    for (const auto& [lane, blocks] : trace_.balances) {
      const std::span labels(trace_.lanes[lane]);
      const size_t length = labels.size() / blocks;
      for (int64_t i = 0; i < blocks; ++i) classes.refine(labels.subspan(i * length, length));
    }
    return classes;
  }

  // Makes a group of each family that some layer produces.
  void place_units() {
    Partition classes(units_);
    for (const Labels& lane : trace_.lanes) classes.refine(lane);
    DisjointSets sets = families(classes);
    const Partition cells = split_by_blocks(classes);

    std::unordered_map<int32_t, size_t> group_of_family;
    std::vector<Cells> contents;
    std::vector<bool> is_placed(units_.size());
    const auto place = [&](Label label, const std::string* producer) {
      const int32_t family = sets.find(classes.class_of(label));
      if (producer != nullptr && group_of_family.try_emplace(family, groups_.size()).second) {
        groups_.push_back({.name = *producer, .kind = GroupKind::kFeedForward});
        contents.emplace_back();
      }
      const auto group = group_of_family.find(family);
      if (group == group_of_family.end() || is_placed[units_[label]]) return;
      is_placed[units_[label]] = true;
      Cells& content = contents[group->second];
      const auto cell = content.positions.try_emplace(cells.class_of(label), content.units.size());
      if (cell.second) content.units.emplace_back();
      content.units[cell.first->second].push_back(units_[label]);
    };
    for (const Trace::Use& use : trace_.uses) {
      if (use.role != kFilter) continue;
      for (const Label label : trace_.lanes[use.seen]) place(label, &use.node);
    }
    for (Label label = 0; label < std::ssize(units_); ++label) {
      if (units_[label] == label) place(label, nullptr);
    }
    number_units(contents);
  }

  void number_units(const std::vector<Cells>& contents) {
    plan_.places.resize(units_.size());
    for (int32_t index = 0; index < std::ssize(groups_); ++index) {
      Group& group = groups_[index];
      int64_t run = 0;
      for (const Labels& cell : contents[index].units) {
        run = std::gcd(run, std::ssize(cell));
        for (const Label unit : cell)
          plan_.places[unit] = {index, static_cast<int32_t>(group.units++)};
      }
      group.granularity = group.units / std::max<int64_t>(run, 1);
    }
    for (size_t label = 0; label < units_.size(); ++label) {
      plan_.places[label] = plan_.places[units_[label]];
    }
  }

  void add_member(const Trace::ConstantAxis& axis, const std::string& node, MemberRole role) {
    std::unordered_map<int32_t, Member> members;
    const Labels& labels = trace_.lanes[axis.lane];
    for (int64_t index = 0; index < std::ssize(labels); ++index) {
      const auto [group, unit] = plan_.places[labels[index]];
      if (group < 0) continue;
      const auto [entry, is_new] = members.try_emplace(group);
      if (is_new) {
        entry->second = {axis.constant, node, role, axis.axis, axis.blocks};
        entry->second.indices.resize(groups_[group].units);
      }
      entry->second.indices[unit].push_back(index);
    }
    for (auto& [index, member] : members) {
      Group& group = groups_[index];
      if (convolutions_.contains(node)) group.kind = GroupKind::kChannels;
      if (role == kFilter && node == group.name) {
        group.width = std::max<int64_t>(1, std::ssize(member.indices.front()));
      }
      group.members.push_back(std::move(member));
    }
  }

  void add_members() {
    std::set<std::pair<std::string, int64_t>> used;
    for (const Trace::Use& use : trace_.uses) {
      add_member(use.place, use.node, use.role);
      used.emplace(use.place.constant, use.place.axis);
    }
    for (const auto& [source, axis] : trace_.constants) {
      if (!used.contains({axis.constant, axis.axis})) add_member(axis, "", kOther);
    }
  }

  void number_namesakes() {
    std::unordered_map<std::string, std::vector<Group*>> by_name;
    for (Group& group : groups_) by_name[group.name].push_back(&group);
    for (const auto& [name, namesakes] : by_name) {
      for (size_t i = 0; namesakes.size() > 1 && i < namesakes.size(); ++i) {
        namesakes[i]->name = fmt::format("{}#{}", name, i + 1);
      }
    }
  }

  CutPlan& plan_;
  Trace& trace_;
  std::set<std::string> convolutions_;
  Labels units_;  // by label
  std::vector<Group> groups_;
};

}  // namespace

const char* name_of(GroupKind kind) {
  constexpr std::array kNames = {"channels", "feed-forward", "heads"};
  return kNames.at(static_cast<size_t>(kind));
}

ChannelGroups find_groups(Model& model) {
  separate_weights(model);
  auto plan = std::make_shared<CutPlan>(CutPlan{trace_channels(model)});
  std::vector<Group> groups = GroupBuilder(model, *plan).build();
  return {std::move(groups), std::move(plan)};
}

}  // namespace wring
