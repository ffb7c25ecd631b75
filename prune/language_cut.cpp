#include "prune/language_cut.h"

#include <algorithm>

#include "core/graph/edit.h"
#include "core/graph/spill.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

using language::Architecture;
using language::LanguageModel;
using language::Part;

bool reads_units(Part part) {
  return part == Part::kOutput || part == Part::kDown || part == Part::kExpertDown;
}

int64_t unit_axis(const Architecture& model, Part part) {
  return reads_units(part) != model.stores_inputs_first ? 1 : 0;
}

Group group_of_parts(const Architecture& model, std::initializer_list<Part> parts, int64_t units,
                     int64_t block, int64_t expert = 0) {
  Group group{.units = units};
  for (const Part part : parts) {
    if (!model.has(part)) continue;
    const std::string node = module_name(model, part, block, expert);
    if (group.members.empty()) group.name = node;
    Member member{node + ".weight", node,
                  reads_units(part) ? MemberRole::kInput : MemberRole::kFilter,
                  unit_axis(model, part)};
    for (int64_t unit = 0; unit < units; ++unit) {
      member.indices.push_back(unit_indices(model, part, {unit}));
    }
    group.members.push_back(std::move(member));
  }
  return group;
}

const std::vector<int64_t>& units_kept_in(const KeptBlock& kept, const language::Weight& weight) {
  if (weight.part == Part::kKey || weight.part == Part::kValue) return kept.key_heads;
  if (weight.part <= Part::kOutput) return kept.heads;
  return weight.part == Part::kRouter ? kept.experts : kept.channels[weight.expert];
}

// The stream as a block finds it; or after the last block.
const std::string& stream_before(const Architecture& model, const GraphIndex& index,
                                 int64_t block) {
  const Part norm = block < std::ssize(model.blocks) ? Part::kAttentionNorm : Part::kLastNorm;
  return index.producer(module_name(model, norm, block))->input(0);
}

}  // namespace

std::string module_name(const Architecture& model, Part part, int64_t block, int64_t expert) {
  return language::numbered(model.names.at(part), block, expert);
}

std::vector<int64_t> unit_indices(const Architecture& model, Part part,
                                  const std::vector<int64_t>& units) {
  const int64_t width = part <= Part::kOutput ? model.head_width : 1;
  std::vector<int64_t> indices;
  for (int64_t half = 0; half < (part == Part::kGateUp ? 2 : 1); ++half) {
    for (const int64_t unit : units) {
      for (int64_t at = 0; at < width; ++at) {
        indices.push_back(half * model.inner_width + unit * width + at);
      }
    }
  }
  return indices;
}

Group head_group(const Architecture& model, int64_t block) {
  return group_of_parts(model, {Part::kQuery, Part::kOutput}, model.heads, block);
}

Group expert_group(const Architecture& model, int64_t block) {
  return group_of_parts(model, {Part::kRouter}, model.experts.count, block);
}

Group channel_group(const Architecture& model, int64_t block, int64_t expert) {
  using enum language::Part;
  if (!model.blocks[block].has_experts) {
    return group_of_parts(model, {kGate, kUp, kGateUp, kDown}, model.inner_width, block);
  }
  return group_of_parts(model, {kExpertGate, kExpertUp, kExpertDown}, model.experts.width, block,
                        expert);
}

BlockSums find_block_sums(const Architecture& model, const GraphIndex& index, int64_t block) {
  const Node& feed = *index.producer(stream_before(model, index, block + 1));
  return {*index.producer(feed.input(0)), feed};
}

void bypass_lost_parts(Model& graph, const Architecture& model,
                       const std::vector<KeptBlock>& kept) {
  std::unordered_map<std::string, std::string> bypassed;
  const GraphIndex index(graph.graph);
  for (int64_t block = 0; block < std::ssize(model.blocks); ++block) {
    if (std::ranges::binary_search(kept, block, {}, &KeptBlock::block)) continue;
    bypassed[stream_before(model, index, block + 1)] = stream_before(model, index, block);
  }
  redirect_inputs(graph.graph, bypassed);
  remove_unused(graph);

  ConstantEditor constants(graph);
  for (const KeptBlock& own : kept) {
    if (!model.blocks[own.block].has_experts) continue;
    constexpr float kNeverChosen = -1e30F;
    std::vector<float> bias(model.experts.count, kNeverChosen);
    for (const int64_t expert : own.experts) bias[expert] = 0;
    constants.set_input(module_name(model, Part::kRouter, own.block), 2, Tensor::of(bias));
  }
}

LanguageModel cut(const LanguageModel& model, const LanguageSizes& sizes,
                  const std::vector<KeptBlock>& kept) {
  const Architecture& whole = model.architecture;
  LanguageModel result{resized(whole, sizes)};
  Spill spill;
  for_each_weight(result.architecture, [&](const language::Weight& weight) {
    const KeptBlock& own = kept[weight.block];
    const std::string module =
        module_name(whole, weight.part, own.block, own.experts[weight.expert]);
    Tensor& values = result.weights[weight.name] =
        model.weights.at(module + (weight.is_bias ? ".bias" : ".weight"));
    if (values.shape() == weight.shape) return;
    const Tensor indices = Tensor::of(unit_indices(whole, weight.part, units_kept_in(own, weight)));
    values = row_major(take(values, indices, weight.is_bias ? 0 : unit_axis(whole, weight.part)));
    spill.move_out({&values});
  });
  return result;
}

LanguageModel placeholder_cut(const LanguageModel& model, const LanguageSizes& sizes) {
  LanguageModel result{resized(model.architecture, sizes)};
  for_each_weight(result.architecture, [&](const language::Weight& weight) {
    const Tensor whole = row_major(model.weights.at(weight.name));
    result.weights[weight.name] =
        Tensor::borrow(whole.storage(), whole.address(), weight.shape, whole.dtype());
  });
  return result;
}

}  // namespace wring
