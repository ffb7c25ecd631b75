#include "quant/tables/embedding_tables.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <set>

#include "core/files/onnx.h"
#include "core/graph/layer.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/layer.h"
#include "quant/lower/rewriting.h"
#include "quant/place/shared_weights.h"

namespace wring {
namespace {

bool is_standard(const Node& node, const char* op) { return node.op == op && node.domain.empty(); }

bool reads_only_shape(const Node& node) {
  return is_standard(node, "Shape") || is_standard(node, "Size");
}

bool is_float_cast(const Node& node) {
  const auto casts_to = [&](DType dtype) { return node.integer("to", 0) == dtype_to_onnx(dtype); };
  return is_standard(node, "Cast") && (casts_to(DType::kFloat32) || casts_to(DType::kFloat16) ||
                                       casts_to(DType::kBFloat16) || casts_to(DType::kFloat64));
}

bool passes_table_on(const Node& node) {
  return is_standard(node, "Identity") || is_standard(node, "Transpose") || is_float_cast(node) ||
         is_quantizer(node);
}

// The constant that a tensor stands for.
struct Origin {
  std::string constant;
  DType dtype;  // of the tensor
  bool is_transposed = false;
  const Node* changed_by = nullptr;  // a Transpose or a quantizer on the way
};

std::optional<Origin> find_origin(const std::string& tensor, const GraphIndex& index) {
  if (const Tensor* constant = index.constant(tensor)) return Origin{tensor, constant->dtype()};
  const Node* node = index.producer(tensor);
  if (node == nullptr || !passes_table_on(*node)) return std::nullopt;
  std::optional<Origin> origin = find_origin(node->input(0), index);
  // What `quantize` chose for a table gives way to what the user chooses here.
  if (!origin || node->op == "Identity" || is_stored_weight(*node)) return origin;
  if (node->op == "Cast") {
    origin->dtype = dtype_from_onnx(node->integer("to", 0));
    return origin;
  }
  origin->changed_by = node;
  origin->is_transposed ^= node->op == "Transpose" && node->integers("perm") != Shape{0, 1};
  return origin;
}

class TableFinder {
 public:
  explicit TableFinder(const Graph& graph) : graph_(graph), index_(graph) {}

  std::vector<EmbeddingTable> find() && {
    for_each_node(graph_, [&](const Node& node) {
      if (is_standard(node, "Gather")) add_lookup(node);
    });
    for_each_node(graph_, [&](const Node& node) {
      if (!is_standard(node, "MatMul") && !is_standard(node, "Gemm")) return;
      add_projection(node, 0);
      add_projection(node, 1);
    });
    for (EmbeddingTable& table : tables_) {
      if (table.obstacle.empty()) table.obstacle = other_reader(table.name);
    }
    return std::move(tables_);
  }

 private:
  void add_lookup(const Node& node) {
    const std::optional<Origin> origin = find_origin(node.input(0), index_);
    if (!origin) return;
    const Tensor& values = *index_.constant(origin->constant);
    const bool may_hold_codes = values.rank() > 1 && size_of(values.dtype()) <= 2;
    if (values.rank() == 0 || !(is_floating(values.dtype()) || may_hold_codes)) return;

    const auto [place, is_new] = places_.try_emplace(origin->constant, tables_.size());
    if (is_new) tables_.push_back({origin->constant, values, {}, {origin->constant}});
    EmbeddingTable& table = tables_[place->second];
    table.lookups.push_back(node.name);
    table.aliases.push_back(node.name);
    if (node.input(0) != table.name) table.aliases.push_back(node.input(0));
    if (table.obstacle.empty()) table.obstacle = obstacle_to_lookup(node, *origin);
    served_.emplace(&node, 0);
  }

  std::string obstacle_to_lookup(const Node& node, const Origin& origin) const {
    const Tensor& values = *index_.constant(origin.constant);
    if (!is_floating(values.dtype())) {
      return fmt::format("it holds {} already", name_of(values.dtype()));
    }
    if (values.size() == 0) return "it is empty";
    if (origin.changed_by != nullptr) {
      return fmt::format("'{}' ({}) changes it before it is looked up", origin.changed_by->name,
                         origin.changed_by->op);
    }
    if (const int64_t axis = node.integer("axis", 0); axis != 0 && axis != -values.rank()) {
      return fmt::format("'{}' looks it up along axis {}, not by rows", node.name, axis);
    }
    const Node* reader = index_.sole_consumer(node.outputs[0]);
    if (reader != nullptr && is_row_rounding(*reader)) return "an earlier step quantized it";
    return holds_scales(node, values) ? "it holds the scales of a quantized table" : "";
  }

  // Whether it has one value for each row of an integer table that is looked up alongside.
  bool holds_scales(const Node& lookup, const Tensor& values) const {
    return values.size() == values.dim(0) &&
           std::ranges::any_of(index_.uses(lookup.input(1)), [&](const GraphIndex::Use& use) {
             const Tensor* codes = index_.constant(use.node->input(0));
             return use.node->op == "Gather" && codes != nullptr && codes->rank() > 1 &&
                    size_of(codes->dtype()) <= 2 && !is_floating(codes->dtype()) &&
                    codes->dim(0) == values.dim(0);
           });
  }

  void add_projection(const Node& node, size_t input) {
    const std::optional<Origin> origin = find_origin(node.input(input), index_);
    if (!origin || index_.constant(origin->constant)->rank() != 2) return;
    const auto tie = [&](EmbeddingTable& table, bool is_transposed_copy) {
      table.projections.push_back({node.name, input, origin->is_transposed != is_transposed_copy});
      served_.emplace(&node, input);
    };
    if (places_.contains(origin->constant)) {
      return tie(tables_[places_.at(origin->constant)], false);
    }
    const Tensor& weight = *index_.constant(origin->constant);
    for (EmbeddingTable& table : tables_) {
      if (!table.obstacle.empty()) continue;
      if (have_equal_values(table.values, weight)) return tie(table, false);
      if (have_equal_values(table.values, swap_axes(weight, 0, 1))) return tie(table, true);
    }
  }

  // Whatever else reads the floats would keep them in the file, beside the codes.
  std::string other_reader(const std::string& tensor) const {
    if (index_.is_output(tensor)) return "it is also an output, so its floats must stay";
    for (const auto& [node, input] : index_.uses(tensor)) {
      if (served_.contains({node, input})) continue;
      if (reads_only_shape(*node) && find_origin(tensor, index_)->changed_by == nullptr) continue;
      if (input != 0 || !passes_table_on(*node)) {
        return fmt::format("'{}' ({}) also reads it, so its floats must stay", node->name,
                           node->op);
      }
      if (std::string reason = other_reader(node->outputs[0]); !reason.empty()) return reason;
    }
    return "";
  }

  const Graph& graph_;
  GraphIndex index_;
  std::vector<EmbeddingTable> tables_;
  std::map<std::string, size_t> places_;
  std::set<std::pair<const Node*, size_t>> served_;  // the inputs of lookups and projections
};

// Makes `output`, of type `dtype`, from `rows` of the table.
void write_rounding(const RoundedTable& rounded, const std::string& rows, const std::string& output,
                    DType dtype, Writer& writer) {
  const bool is_cast = dtype != rounded.table.values.dtype();
  const std::string result = is_cast ? writer.fresh(output + "/rounded") : output;
  writer.node(row_rounding_node(writer.fresh(output + "/" + kRowRoundingOp), rows, result,
                                rounded.rounding));
  if (is_cast) writer.node("Cast", {result}, output, {{"to", dtype_to_onnx(dtype)}});
}

void round_lookup(Node& node, const RoundedTable& rounded, const GraphIndex& before,
                  Writer& writer) {
  const DType dtype = find_origin(node.inputs[0], before)->dtype;
  const std::string output = node.outputs[0];
  node.inputs[0] = rounded.table.name;
  node.outputs[0] = writer.fresh(output + "/rows");
  node.attributes.clear();
  write_rounding(rounded, node.outputs[0], output, dtype, writer);
}

void round_projection(Node& node, const TiedProjection& projection, const RoundedTable& rounded,
                      const GraphIndex& before, Writer& writer) {
  std::string& operand = node.inputs[projection.input];
  const DType dtype = find_origin(operand, before)->dtype;
  operand = writer.fresh(node.name + "/table");
  write_rounding(rounded, rounded.table.name, operand, dtype, writer);

  // ONNX Runtime multiplies by the codes themselves only if Gemm does not transpose them.
  bool is_transposed = projection.is_transposed;
  if (projection.input == 1 && transposes_operand(node, 1)) {
    stop_transposing_weights(node);
    is_transposed = !is_transposed;
  }
  if (is_transposed) {
    operand = writer.node("Transpose", {operand}, writer.fresh(operand + "/transposed"),
                          {{"perm", Shape{1, 0}}});
  }
  // A table's codes span all eight bits, and would saturate an integer product without VNNI.
  std::string& data = node.inputs[1 - projection.input];
  if (const Node* source = before.producer(data); source != nullptr && is_quantizer(*source)) {
    data = source->inputs[0];
  }
}

}  // namespace

std::vector<EmbeddingTable> find_tables(const Model& model) {
  return TableFinder(model.graph).find();
}

void round_tables(Model& model, const std::vector<RoundedTable>& tables) {
  std::map<std::string, const RoundedTable*> by_name;
  std::multimap<std::string, std::pair<const RoundedTable*, TiedProjection>> projections;
  for (const RoundedTable& rounded : tables) {
    const EmbeddingTable& table = rounded.table;
    by_name[table.name] = &rounded;
    for (const TiedProjection& tie : table.projections) {
      projections.insert({tie.node, {&rounded, tie}});
    }
    // In the main graph every reader can see it.
    for_each_graph(model.graph, [&](Graph& graph) { graph.constants.erase(table.name); });
    model.graph.constants[table.name] = table.values;
  }
  rewrite_nodes(model, [&](Node& node, const GraphIndex& before, Writer& writer) {
    for (auto [entry, end] = projections.equal_range(node.name); entry != end; ++entry) {
      round_projection(node, entry->second.second, *entry->second.first, before, writer);
    }
    if (!is_standard(node, "Gather") && !reads_only_shape(node)) return;
    const std::optional<Origin> origin = find_origin(node.input(0), before);
    if (!origin || !by_name.contains(origin->constant)) return;
    if (reads_only_shape(node)) {
      node.inputs[0] = origin->constant;
    } else {
      round_lookup(node, *by_name.at(origin->constant), before, writer);
    }
  });
  infer_types(model);
}

}  // namespace wring
