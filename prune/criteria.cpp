#include "prune/criteria.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "core/base/error.h"
#include "core/graph/index.h"
#include "core/graph/layer.h"
#include "core/graph/quantizer.h"
#include "core/tensor/autodiff.h"
#include "core/tensor/layers.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

bool is_scored(const Member& member, Criterion criterion) {
  if (criterion == Criterion::kBnScale) return member.role == MemberRole::kNormGain;
  if (criterion == Criterion::kTaylor) return member.role == MemberRole::kInput;
  return member.role == MemberRole::kFilter || member.role == MemberRole::kDepthwise;
}

Tensor row_sums(const Tensor& rows) { return reduce(ReduceOp::kSum, rows, {1}); }

// Each row's summed distance to the others, a band of rows at a time.
Tensor summed_distances(const Tensor& rows) {
  constexpr int64_t kBand = 256;
  const Tensor centred = rows - mean(rows, {0});
  const Tensor squares = row_sums(map(MapOp::kSquare, centred));
  Tensors sums;
  for (int64_t start = 0; start < rows.dim(0); start += kBand) {
    const int64_t count = std::min(kBand, rows.dim(0) - start);
    const Tensor products = matmul(slice(centred, 0, start, count), swap_axes(centred, 0, 1));
    Tensor squared = slice(squares, 0, start, count) + swap_axes(squares, 0, 1) + products * -2.0;
    sums.push_back(row_sums(map(MapOp::kSqrt, map(MapOp::kRelu, std::move(squared)))));
  }
  return concatenate(sums, 0);
}

Tensor score_rows(const Tensor& rows, Criterion criterion) {
  if (criterion == Criterion::kFpgm) return summed_distances(rows);
  if (criterion == Criterion::kL2) return map(MapOp::kSqrt, row_sums(map(MapOp::kSquare, rows)));
  return row_sums(map(MapOp::kAbs, rows));
}

// Hands its first input on. Its second, [rows, channels], gets the gradient that a factor of 1 for
// each sample and channel would.
class Gate : public TrainingNode {
 public:
  explicit Gate(int64_t axis) : axis_(axis) {}

  Tensors forward(Tensors& inputs, MicroBatch& /*batch*/) override {
    const Tensor x = detach(inputs[0]);
    const int64_t axis = normalize_axis(std::max(axis_, -x.rank()), x.rank());
    return single(with_gradient(x, inputs, [x, axis, rows = inputs[1].dim(0)](Tensor gradient) {
      Tensor slopes = by_sample(gradient * x, axis, rows);
      return Tensors{std::move(gradient), std::move(slopes)};
    }));
  }

  void store(Model& /*model*/) const override {}

 private:
  // Where the first axis does not hold the samples, they count as one.
  static Tensor by_sample(const Tensor& terms, int64_t axis, int64_t rows) {
    const int64_t channels = terms.dim(axis);
    const int64_t samples = axis > 0 && terms.dim(0) % rows == 0 ? rows : 1;
    std::vector<int64_t> places = all_axes(terms);
    std::erase_if(places, [&](int64_t other) { return other == axis || other == 0; });
    const Tensor sums = reshape(swap_axes(reduce(ReduceOp::kSum, terms, places), axis, -1),
                                {samples, -1, channels});
    return pad(reduce(ReduceOp::kSum, sums, {1}, false), {0, 0}, {rows - samples, 0},
               full({}, 0, terms.dtype(), terms.device()));
  }

  int64_t axis_;
};

struct Reading {
  size_t input;
  int64_t axis;
};

// Where a layer whose weight is `constant` takes the channels.
Reading find_reading(const Node& layer, const std::string& constant, const GraphIndex& index) {
  if (layer.op == "Conv" || layer.op == "ConvTranspose") return {0, 1};
  if (layer.op == "Einsum")
    throw InputError("no gate can stand before the Einsum '{}'", layer.name);
  std::string source = layer.input(0);
  for (const Node* node = index.producer(source);
       node != nullptr &&
       (node->op == "Identity" || node->op == "Transpose" || is_quantizer(*node));
       node = index.producer(source)) {
    source = node->input(0);
  }
  if (source == constant) return {1, transposes_operand(layer, 1) ? -1 : -2};
  return {0, transposes_operand(layer, 0) ? 0 : -1};
}

}  // namespace

std::vector<std::string> criterion_names() { return {"l1", "l2", "fpgm", "bn_scale", "taylor"}; }

bool can_score(const Group& group, Criterion criterion) {
  return std::ranges::any_of(group.members,
                             [&](const Member& member) { return is_scored(member, criterion); });
}

std::vector<double> weight_scores(const NamedTensors& constants, const Group& group,
                                  Criterion criterion) {
  std::vector<double> scores(group.units);
  std::set<std::pair<std::string, int64_t>> seen;
  for (const Member& member : group.members) {
    if (!is_scored(member, criterion) || !seen.emplace(member.constant, member.axis).second)
      continue;
    const Tensor rows = cast(unit_rows(member, constants.at(member.constant)), DType::kFloat32);
    const auto own = score_rows(rows, criterion).to_vector<double>();
    const double average = std::reduce(own.begin(), own.end()) / static_cast<double>(group.units);
    if (!(average > 0 && std::isfinite(average))) continue;
    for (size_t unit = 0; unit < own.size(); ++unit) scores[unit] += own[unit] / average;
  }
  return scores;
}

std::vector<bool> masked_units(const NamedTensors& masks, const Group& group) {
  std::vector<bool> masked(group.units, true);
  for (const Member& member : group.members) {
    if (member.role != MemberRole::kFilter && member.role != MemberRole::kInput) continue;
    const auto mask = masks.find(member.constant);
    if (mask == masks.end()) return std::vector(group.units, false);
    const auto live =
        row_sums(unit_rows(member, cast(mask->second, DType::kFloat32))).to_vector<float>();
    for (size_t unit = 0; unit < live.size(); ++unit)
      masked[unit] = masked[unit] && live[unit] == 0;
  }
  return masked;
}

TaylorGates::TaylorGates(Model model, const ChannelGroups& groups) : groups_(groups) {
  std::map<std::string, const Member*> readers;
  for (const Group& group : groups.groups) {
    if (!group.is_prunable()) continue;
    if (!can_score(group, Criterion::kTaylor)) {
      throw InputError("no layer with weights reads the group '{}'", group.name);
    }
    for (const Member& member : group.members) {
      if (member.role == MemberRole::kInput) readers[member.node] = &member;
    }
  }
  const GraphIndex index(model.graph);
  NameMaker names(model.graph);
  std::vector<Node> nodes;
  for (Node node : model.graph.nodes) {
    if (const auto reader = readers.find(node.name); reader != readers.end()) {
      const Member& member = *reader->second;
      const Reading reading = find_reading(node, member.constant, index);
      const std::string gate = gates_[node.name] = names.make(node.name + "/gate");
      const std::string gated = names.make(node.name + "/gated");
      channels_[gate] = index.constant(member.constant)->dim(member.axis) * member.blocks;
      nodes.push_back(
          {gated, "Mul", {std::exchange(node.inputs[reading.input], gated), gate}, {gated}});
      model.types[gate] = {};
      problem_.parameters.push_back({gate});
      problem_.nodes[gated] = std::make_shared<Gate>(reading.axis);
    }
    nodes.push_back(std::move(node));
  }
  model.graph.nodes = std::move(nodes);
  problem_.model = std::move(model);
}

Tensor TaylorGates::leaf(const Parameter& gate, int64_t rows, Device& device) const {
  return track(full({rows, channels_.at(gate.name)}, 1, DType::kFloat32, device));
}

void TaylorGates::require_slopes(const NamedTensors& gradients) const {
  const auto has_slope = [&](const Member& member) {
    return member.role == MemberRole::kInput && gradients.contains(gates_.at(member.node));
  };
  for (const Group& group : groups_.groups) {
    if (!group.is_prunable() || std::ranges::any_of(group.members, has_slope)) continue;
    throw InputError("none reaches the group '{}', which `exclude` can leave out", group.name);
  }
}

Tensors TaylorGates::squared_slopes(const NamedTensors& gradients, int64_t rows) const {
  Tensors squares;
  for (const Group& group : groups_.groups) {
    std::vector<double> slopes(rows * group.units);
    for (const Member& member : group.members) {
      if (!group.is_prunable() || member.role != MemberRole::kInput) continue;
      const auto gradient = gradients.find(gates_.at(member.node));
      if (gradient == gradients.end()) continue;
      const auto values = gradient->second.to_vector<double>();
      const int64_t channels = gradient->second.dim(1);
      for (int64_t at = 0; at < std::ssize(slopes); ++at) {
        for (const int64_t channel : member.indices[at % group.units]) {
          slopes[at] += values[at / group.units * channels + channel];
        }
      }
    }
    for (double& slope : slopes) slope = std::isfinite(slope) ? slope * slope : 0;
    squares.push_back(reduce(ReduceOp::kSum, Tensor::of({rows, group.units}, slopes), {0}, false));
  }
  return squares;
}

}  // namespace wring
