// Everything that follows from a choice of units.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_map>

#include "core/base/error.h"
#include "core/files/onnx.h"
#include "core/graph/edit.h"
#include "core/graph/index.h"
#include "core/runtime/cost.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "prune/trace.h"

namespace wring {
namespace {

void check_choice(const Group& group, const std::vector<int64_t>& kept) {
  const int64_t count = std::ssize(kept);
  const int64_t run = group.units / group.granularity;
  bool is_allowed = count > 0 && count % group.granularity == 0 && kept.front() >= 0 &&
                    (group.is_prunable() || count == group.units);
  for (int64_t i = 0; is_allowed && i < count; ++i) {
    is_allowed =
        (i == 0 || kept[i - 1] < kept[i]) && kept[i] / run == i / (count / group.granularity);
  }
  if (!is_allowed) {
    throw Error("the group '{}' of {} units cannot keep these {}", group.name, group.units, count);
  }
}

struct Fraction {
  int64_t numerator = 1;
  int64_t denominator = 1;

  Fraction operator*(const Fraction& other) const {
    const int64_t top = numerator * other.numerator;
    const int64_t bottom = denominator * other.denominator;
    return {top / std::gcd(top, bottom), bottom / std::gcd(top, bottom)};
  }
  bool operator==(const Fraction&) const = default;
};

// What stays of each lane.
class Survivors {
 public:
  Survivors(const ChannelGroups& groups, const KeptUnits& kept) : trace_(groups.plan->trace) {
    if (kept.size() != groups.groups.size()) {
      throw Error("units are chosen for {} groups, not {}", kept.size(), groups.groups.size());
    }
    std::vector<std::vector<bool>> stays;
    for (size_t i = 0; i < kept.size(); ++i) {
      check_choice(groups.groups[i], kept[i]);
      stays.emplace_back(groups.groups[i].units);
      for (const int64_t unit : kept[i]) stays.back()[unit] = true;
    }
    for (const Labels& labels : trace_.lanes) {
      std::vector<int64_t>& indices = indices_.emplace_back();
      for (int64_t i = 0; i < std::ssize(labels); ++i) {
        const CutPlan::Place place = groups.plan->places[labels[i]];
        if (place.group < 0 || stays[place.group][place.unit]) indices.push_back(i);
      }
    }
  }

  const std::vector<int64_t>& indices(Lane lane) const { return indices_[lane]; }
  int64_t length(Lane lane) const { return std::ssize(trace_.lanes[lane]); }
  bool is_cut(Lane lane) const { return std::ssize(indices_[lane]) < length(lane); }

  Fraction fraction(const Size& size) const {
    Fraction product;
    for (const Lane lane : size.lanes)
      product = product * Fraction{std::ssize(indices_[lane]), length(lane)};
    return product;
  }

  int64_t value(const Size& fixed) const {
    const Fraction kept = fraction(fixed);
    return fixed.factor / kept.denominator * kept.numerator;
  }

  // Whether `present` would become something other than `wanted`.
  bool is_stale(const Size& present, const Size& wanted) const {
    const Fraction change = fraction(present);
    return change != fraction(wanted) || (present.is_irregular && change != Fraction());
  }

 private:
  const Trace& trace_;
  std::vector<std::vector<int64_t>> indices_;
};

// A grouped weight as [rows of a block, blocks * columns, ...], and back.
Tensor blocks_side_by_side(const Tensor& weight, int64_t blocks) {
  const Tensor stacked = reshape(weight, {blocks, weight.dim(0) / blocks, weight.dim(1), -1});
  return reshape(swap_axes(stacked, 0, 1), {weight.dim(0) / blocks, blocks * weight.dim(1), -1});
}

Tensor blocks_stacked(const Tensor& wide, int64_t blocks, Shape shape) {
  shape[1] = wide.dim(1) / blocks;
  return reshape(swap_axes(reshape(wide, {wide.dim(0), blocks, shape[1], -1}), 0, 1), shape);
}

Tensor keep_indices(const Tensor& values, const Trace::ConstantAxis& place,
                    const std::vector<int64_t>& indices) {
  if (place.blocks == 1) return take(values, Tensor::of(indices), place.axis);
  const Tensor wide = take(blocks_side_by_side(values, place.blocks), Tensor::of(indices), 1);
  return blocks_stacked(wide, place.blocks, values.shape());
}

// Gives nodes integer inputs of their own, since others may read the old ones.
class SizeEditor {
 public:
  SizeEditor(Model& model, const Survivors& survivors)
      : model_(model), survivors_(survivors), names_(model.graph) {
    for (Node& node : model.graph.nodes) {
      nodes_[node.name] = &node;
      if (node.op == "Concat") concatenated_[node.outputs[0]] = node.inputs;
    }
  }

  void apply(const Trace::Rewrite& rewrite) {
    std::vector<bool> is_stale(rewrite.wanted.size());
    for (size_t i = 0; i < rewrite.wanted.size(); ++i) {
      is_stale[i] = survivors_.is_stale(rewrite.present[i], rewrite.wanted[i]);
    }
    if (std::ranges::count(is_stale, true) == 0) return;
    Node& node = *nodes_.at(rewrite.node);
    if (!rewrite.input) {
      node.attributes[rewrite.attribute] = survivors_.value(rewrite.wanted[0]);
      return;
    }
    node.attributes.erase(rewrite.attribute);
    node.inputs.resize(std::max(node.inputs.size(), *rewrite.input + 1));
    std::string& input = node.inputs[*rewrite.input];
    const auto type = model_.types.find(input);
    dtype_ = type == model_.types.end() ? DType::kInt64 : type->second.dtype;
    stem_ = node.name + "/sizes";
    input = model_.graph.constants.contains(input) ||
                    std::ranges::all_of(rewrite.wanted, &Size::is_fixed)
                ? all_constant(input, rewrite, is_stale)
                : piece_by_piece(input, rewrite, is_stale);
  }

  void finish() {
    std::ranges::move(added_, std::back_inserter(model_.graph.nodes));
    sort_nodes(model_.graph);
  }

 private:
  std::string add_constant(const std::vector<int64_t>& values) {
    std::string name = names_.make(stem_);
    (model_.graph.constants[name] = cast(Tensor::of(values), dtype_)).freeze();
    return name;
  }

  std::string add_node(const std::string& op, std::vector<std::string> inputs) {
    added_.push_back({names_.make(stem_ + "/" + op), op, std::move(inputs), {names_.make(stem_)}});
    if (op == "Concat") added_.back().attributes["axis"] = int64_t{0};
    return added_.back().outputs[0];
  }

  // A constant may hold a Reshape's zeros, which stand for dynamic sizes.
  std::string all_constant(const std::string& old, const Trace::Rewrite& rewrite,
                           const std::vector<bool>& is_stale) {
    const auto constant = model_.graph.constants.find(old);
    const bool was_constant = constant != model_.graph.constants.end();
    std::vector<int64_t> values =
        was_constant ? constant->second.to_vector<int64_t>() : Shape(is_stale.size());
    for (size_t i = 0; i < values.size(); ++i) {
      if (is_stale[i] || !was_constant) values[i] = survivors_.value(rewrite.wanted[i]);
    }
    return add_constant(values);
  }

  // Keeps the exporter's Concat of single sizes if there is one, since runtimes look for it.
  std::string piece_by_piece(const std::string& old, const Trace::Rewrite& rewrite,
                             const std::vector<bool>& is_stale) {
    std::vector<std::string> pieces;
    if (const auto found = concatenated_.find(old); found != concatenated_.end()) {
      pieces = found->second;
    }
    const auto is_single = [&](const std::string& piece) {
      return known_shape(model_, piece) == Shape{1};
    };
    if (!std::ranges::all_of(pieces, is_single)) pieces.clear();
    pieces.resize(is_stale.size());
    for (size_t i = 0; i < pieces.size(); ++i) {
      const Size& wanted = rewrite.wanted[i];
      if (is_stale[i] && wanted.is_fixed()) {
        pieces[i] = add_constant({survivors_.value(wanted)});
      } else if (pieces[i].empty()) {
        pieces[i] = add_node("Gather", {old, add_constant({static_cast<int64_t>(i)})});
      }
      if (is_stale[i] && !wanted.is_fixed())
        pieces[i] = scaled(pieces[i], rewrite.present[i], wanted);
    }
    return add_node("Concat", std::move(pieces));
  }

  std::string scaled(const std::string& size, const Size& present, const Size& wanted) {
    const Fraction undone = survivors_.fraction(present);
    const Fraction by =
        survivors_.fraction(wanted) * Fraction{undone.denominator, undone.numerator};
    const std::string product = add_node("Mul", {size, add_constant({by.numerator})});
    return add_node("Div", {product, add_constant({by.denominator})});
  }

  Model& model_;
  const Survivors& survivors_;
  NameMaker names_;
  std::unordered_map<std::string, Node*> nodes_;
  std::unordered_map<std::string, std::vector<std::string>> concatenated_;
  std::vector<Node> added_;
  std::string stem_;  // of the names for the input being replaced
  DType dtype_ = DType::kInt64;
};

// Ones at `indices` of the axis and zeros elsewhere, which broadcast to `shape`.
Tensor axis_mask(const Shape& shape, const Trace::ConstantAxis& place,
                 const std::vector<int64_t>& indices) {
  std::vector<float> flags(shape[place.axis] * place.blocks);
  for (const int64_t index : indices) flags[index] = 1;
  if (place.blocks == 1) return along_axis(Tensor::of(flags), place.axis, std::ssize(shape));
  Shape compact(shape.size(), 1);
  compact[0] = shape[0];
  const Shape wide{shape[0] / place.blocks, std::ssize(flags)};
  return blocks_stacked(broadcast_to(Tensor::of(flags), wide), place.blocks, compact);
}

}  // namespace

KeptUnits all_units(const ChannelGroups& groups) {
  KeptUnits kept;
  for (const Group& group : groups.groups) {
    kept.emplace_back(group.units);
    std::iota(kept.back().begin(), kept.back().end(), 0);
  }
  return kept;
}

std::vector<int64_t> best_units(const Group& group, const std::vector<double>& scores,
                                int64_t count) {
  if (std::ssize(scores) != group.units || count <= 0 || count > group.units ||
      count % group.granularity != 0) {
    throw Error("the group '{}' of {} units cannot keep {} by {} scores", group.name, group.units,
                count, scores.size());
  }
  std::vector<int64_t> kept;
  std::vector<int64_t> run(group.units / group.granularity);
  for (int64_t first = 0; first < group.units; first += std::ssize(run)) {
    std::iota(run.begin(), run.end(), first);
    std::ranges::stable_sort(run, std::greater(), [&](int64_t unit) {
      return std::isnan(scores[unit]) ? -HUGE_VAL : scores[unit];
    });
    kept.insert(kept.end(), run.begin(), run.begin() + count / group.granularity);
  }
  std::ranges::sort(kept);
  return kept;
}

Tensor unit_rows(const Member& member, const Tensor& values) {
  const Tensor view = member.blocks == 1 ? values : blocks_side_by_side(values, member.blocks);
  Tensor rows = reshape(swap_axes(view, 0, member.axis), {view.dim(member.axis), -1});
  size_t longest = 0;
  for (const auto& indices : member.indices) longest = std::max(longest, indices.size());
  const int64_t padding = rows.dim(0);
  std::vector<int64_t> order;
  for (const auto& indices : member.indices) {
    order.insert(order.end(), indices.begin(), indices.end());
    order.insert(order.end(), longest - indices.size(), padding);
  }
  if (std::ranges::count(order, padding) > 0)
    rows = pad(rows, {0, 0}, {1, 0}, full({}, 0, rows.dtype()));
  return row_major(reshape(take(rows, Tensor::of(order), 0), {std::ssize(member.indices), -1}));
}

Model cut(const Model& model, const ChannelGroups& groups, const KeptUnits& kept) {
  const Survivors survivors(groups, kept);
  const Trace& trace = groups.plan->trace;
  Model result = model;
  // Last axes first: a grouped weight's columns are chosen while its blocks are still whole.
  for (auto entry = trace.constants.rbegin(); entry != trace.constants.rend(); ++entry) {
    const Trace::ConstantAxis& place = entry->second;
    if (!survivors.is_cut(place.lane)) continue;
    Tensor& values = result.graph.constants.at(place.constant);
    values = row_major(keep_indices(values, place, survivors.indices(place.lane)));
    values.freeze();
  }
  SizeEditor editor(result, survivors);
  for (const Trace::Rewrite& rewrite : trace.rewrites) editor.apply(rewrite);
  editor.finish();
  remove_unused(result);
  infer_types(result);
  return result;
}

NamedTensors unit_masks(const Model& model, const ChannelGroups& groups, const KeptUnits& kept) {
  const Survivors survivors(groups, kept);
  NamedTensors masks;
  for (const Trace::Use& use : groups.plan->trace.uses) {
    const Trace::ConstantAxis& place = use.place;
    if (!survivors.is_cut(place.lane)) continue;
    const Shape& shape = model.graph.constants.at(place.constant).shape();
    const Tensor flags = axis_mask(shape, place, survivors.indices(place.lane));
    Tensor& mask = masks[place.constant];
    mask = mask.defined() ? mask * flags : flags;
  }
  for (auto& [name, mask] : masks)
    mask = broadcast_to(mask, model.graph.constants.at(name).shape());
  return masks;
}

std::map<std::string, std::vector<int64_t>> kept_inputs(const ChannelGroups& groups,
                                                        const KeptUnits& kept) {
  const Survivors survivors(groups, kept);
  std::map<std::string, std::vector<int64_t>> inputs;
  for (const Trace::Use& use : groups.plan->trace.uses) {
    if (use.role == MemberRole::kInput && survivors.is_cut(use.seen)) {
      inputs[use.node] = survivors.indices(use.seen);
    }
  }
  return inputs;
}

CutCost::CutCost(const Model& model, const ChannelGroups& groups,
                 const std::map<std::string, int64_t>& multiply_adds) {
  const CutPlan& plan = *groups.plan;
  // The first term holds all that no cut changes.
  const auto add_term = [&](Sum& sum, int64_t uncut, const std::vector<Lane>& lanes) {
    std::vector<Term>& terms = sum.terms;
    Term term{uncut};
    for (const Lane lane : lanes) {
      std::map<int32_t, double> lengths;
      for (const Label label : plan.trace.lanes[lane]) ++lengths[plan.places[label].group];
      const auto length = static_cast<double>(plan.trace.lanes[lane].size());
      Extent extent;
      for (const auto& [group, part] : lengths) {
        if (group < 0 || !groups.groups[group].is_prunable()) {
          extent.fixed += part / length;
        } else {
          const auto units = static_cast<double>(groups.groups[group].units);
          extent.shares.emplace_back(group, part / length / units);
          sum.terms_of_group[group].insert(terms.size());
        }
      }
      if (!extent.shares.empty()) term.extents.push_back(std::move(extent));
    }
    if (term.extents.empty()) {
      terms.front().uncut += uncut;
    } else {
      terms.push_back(std::move(term));
    }
  };

  multiply_adds_ = parameters_ = {{Term()}, std::vector<std::set<size_t>>(groups.groups.size())};
  for (const auto& [node, count] : multiply_adds) {
    const auto lanes = plan.trace.products.find(node);
    add_term(multiply_adds_, count,
             lanes == plan.trace.products.end() ? std::vector<Lane>() : lanes->second);
  }
  std::map<std::string, std::vector<Lane>> axes;
  for (const auto& [source, place] : plan.trace.constants)
    axes[place.constant].push_back(place.lane);
  parameters_.terms.front().uncut = count_parameters(model);
  for (const auto& [name, lanes] : axes) {
    const int64_t count = count_parameters(model.graph.constants.at(name));
    parameters_.terms.front().uncut -= count;
    add_term(parameters_, count, lanes);
  }
}

int64_t CutCost::Sum::total(const std::vector<int64_t>& counts, std::optional<size_t> group) const {
  int64_t sum = 0;
  const auto add = [&](const Term& term) {
    auto cost = static_cast<double>(term.uncut);
    for (const Extent& extent : term.extents) {
      double fraction = extent.fixed;
      for (const auto& [owner, share] : extent.shares) {
        fraction += static_cast<double>(counts.at(owner)) * share;
      }
      cost *= fraction;
    }
    sum += std::llround(cost);
  };
  if (group) {
    for (const size_t term : terms_of_group[*group]) add(terms[term]);
  } else {
    std::ranges::for_each(terms, add);
  }
  return sum;
}

int64_t CutCost::multiply_adds(const std::vector<int64_t>& counts,
                               std::optional<size_t> group) const {
  return multiply_adds_.total(counts, group);
}

int64_t CutCost::parameters(const std::vector<int64_t>& counts, std::optional<size_t> group) const {
  return parameters_.total(counts, group);
}

}  // namespace wring
