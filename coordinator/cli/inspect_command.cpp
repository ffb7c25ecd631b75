#include <algorithm>

#include "compression/pipeline.h"
#include "coordinator/commands.h"
#include "coordinator/format.h"
#include "coordinator/verdict/trial.h"
#include "core/base/error.h"
#include "core/base/text.h"
#include "core/files/foreign_values.h"
#include "core/files/model_file.h"
#include "core/graph/packed/unpack_node.h"
#include "core/runtime/cost.h"
#include "core/runtime/executor.h"
#include "prune/groups.h"

namespace wring {
namespace {

std::string describe_shape(const TensorType& type) {
  if (!type.shape) return "any shape";
  std::vector<std::string> sizes;
  for (const Dimension& axis : *type.shape) {
    const std::string dynamic = axis.symbol.empty() ? "?" : axis.symbol;
    sizes.push_back(axis.size >= 0 ? std::to_string(axis.size) : dynamic);
  }
  return "[" + join(sizes) + "]";
}

std::string describe_tensors(const Model& model, const std::vector<std::string>& names) {
  const ForeignValues foreign = foreign_outputs(model);
  Table rows;
  for (const std::string& name : names) {
    if (foreign.contains(name)) {
      rows.push_back({name, foreign.at(name)});
      continue;
    }
    const TensorType& type = model.types.at(name);
    rows.push_back({name, name_of(type.dtype), describe_shape(type)});
  }
  return format_table(rows, "  ");
}

// The commonest first.
std::string describe_operators(const Model& model) {
  std::map<std::string, int64_t> counts;
  for_each_node(model.graph, [&](const Node& node) {
    ++counts[node.domain.empty() ? node.op : node.domain + "." + node.op];
  });
  std::vector<std::pair<std::string, int64_t>> sorted(counts.begin(), counts.end());
  std::ranges::stable_sort(sorted, std::greater(), [](const auto& entry) { return entry.second; });
  Table rows;
  for (const auto& [op, count] : sorted) rows.push_back({op, std::to_string(count)});
  return format_table(rows, "  ");
}

std::string describe_bits(int64_t bytes, int64_t weights) {
  return fmt::format("{:.2f}", 8 * static_cast<double>(bytes) / static_cast<double>(weights));
}

// Empty unless some weights are packed. The type with the most weights comes first.
std::string describe_types(const Model& model) {
  struct Total {
    int64_t tensors = 0;
    int64_t weights = 0;
    int64_t bytes = 0;
  };
  const auto packed = packed_constants(model.graph);
  if (packed.empty()) return "";
  std::map<std::string, Total> totals;
  Total all;
  for (const auto& [name, constant] : model.graph.constants) {
    const PackedFormat* format = packed.contains(name) ? packed.at(name) : nullptr;
    const int64_t weights =
        format != nullptr ? format->columns_in(constant.size()) : count_parameters(constant);
    if (weights < 2) continue;  // a setting
    const std::string type = format != nullptr ? format->name : name_of(constant.dtype());
    for (Total* total : {&totals[type], &all}) {
      ++total->tensors;
      total->weights += weights;
      total->bytes += constant.byte_count();
    }
  }
  std::vector<std::pair<std::string, Total>> sorted(totals.begin(), totals.end());
  std::ranges::stable_sort(sorted, std::greater(),
                           [](const auto& entry) { return entry.second.weights; });
  sorted.emplace_back("all", all);
  Table rows;
  for (const auto& [type, total] : sorted) {
    rows.push_back({type, count_of(total.tensors, "tensor"), abbreviate(total.weights) + " weights",
                    abbreviate(total.bytes, "B"),
                    describe_bits(total.bytes, total.weights) + " bits a weight"});
  }
  return "\ntypes\n" + format_table(rows, "  ");
}

std::string describe_size(const Group& group) {
  std::string text = count_of(group.units, group.kind == GroupKind::kHeads ? "head" : "channel");
  if (group.kind == GroupKind::kFeedForward) text += ", feed-forward";
  if (group.kind != GroupKind::kHeads && group.width > 1) {
    text = fmt::format("{} of {} channels", count_of(group.units, "unit"), group.width);
  }
  if (group.granularity > 1) text += fmt::format(", {} at a time", group.granularity);
  return text;
}

std::string describe_groups(Model model) {
  Table rows;
  for (const Group& group : find_groups(model).groups) {
    rows.push_back({group.name, describe_size(group)});
    if (!group.is_prunable()) rows.back().push_back("whole: " + group.whole_because);
  }
  return rows.empty() ? "" : "\ngroups\n" + format_table(rows, "  ");
}

}  // namespace

std::string describe_model(const ModelFile& file) {
  const Model model = load_model(file);
  const std::vector<std::string> unsupported = unsupported_nodes(model);
  const int64_t parameters = count_parameters(model);
  const int64_t bytes = model_size_bytes(file);
  const int64_t multiply_adds = multiply_adds_per_sample(model, std::nullopt);
  const std::string types = describe_types(model);

  const Table facts{
      {"model", file.path.string()},
      {"opset", std::to_string(model.opset)},
      {"size", fmt::format("{} ({})", bytes, abbreviate(bytes, "B"))},
      {"parameters", fmt::format("{} ({})", parameters, abbreviate(parameters))},
      {"multiply-adds",
       fmt::format("{} ({}) a sample{}", multiply_adds, abbreviate(multiply_adds),
                   has_fixed_sample_shape(model) ? "" : ", with every dynamic axis at 1")},
      {"quantized", is_quantized(model) || !types.empty() ? "yes" : "no"}};
  std::string text =
      fmt::format("{}{}\ninputs\n{}\noutputs\n{}\noperators\n{}", format_table(facts), types,
                  describe_tensors(model, model.graph.inputs),
                  describe_tensors(model, model.graph.outputs), describe_operators(model));
  text += describe_groups(model);
  if (!unsupported.empty()) text += "\nunsupported\n";
  for (const std::string& line : unsupported) text += "  " + line + "\n";
  return text;
}

}  // namespace wring
