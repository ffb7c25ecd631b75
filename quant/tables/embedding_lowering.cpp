#include "quant/tables/embedding_lowering.h"

#include <algorithm>
#include <map>
#include <utility>

#include "core/base/error.h"
#include "core/files/onnx.h"
#include "core/graph/edit.h"
#include "core/runtime/preparation.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/lower/rewriting.h"
#include "quant/tables/embedding_codes.h"

namespace wring {
namespace {

// The Gather whose rows the node rounds; null if it rounds a constant.
const Node* lookup_of(const Node& rounding, const GraphIndex& index) {
  const Node* lookup = index.producer(rounding.input(0));
  return lookup != nullptr && lookup->op == "Gather" ? lookup : nullptr;
}

const std::string& table_of(const Node& rounding, const GraphIndex& index) {
  const Node* lookup = lookup_of(rounding, index);
  const std::string& table = (lookup != nullptr ? *lookup : rounding).input(0);
  if (index.constant(table) != nullptr) return table;
  throw Error(
      "'{}' cannot be written, since a later step has made its table '{}' a variable; put "
      "`quantize_embeddings` after that step",
      rounding.name, table);
}

Shape shape_of_scales(const StoredTable& table) {
  Shape shape = table.values.shape();
  std::fill(shape.end() - table.rounding.row_rank, shape.end(), 1);
  return shape;
}

bool has_rows_along_first_axis(const StoredTable& table) {
  return table.values.rank() == table.rounding.row_rank + 1;
}

// A lookup of constant indices may have been folded, which leaves rows along any number of axes.
Tensor as_rows(const Tensor& values, int64_t row_rank) {
  Shape shape(values.shape().end() - row_rank, values.shape().end());
  shape.insert(shape.begin(), -1);
  return reshape(values, shape);
}

void add_constants(const StoredTable& table, bool fills, NamedTensors& constants) {
  const auto add = [&](const std::string& name, const Shape& shape, DType dtype) {
    if (name.empty()) return Tensor();
    constants[name] = fills ? Tensor::empty(shape, dtype) : broadcast_to(full({}, 0, dtype), shape);
    return constants[name];
  };
  const TableQuantizer& rounding = table.rounding;
  const Tensor codes = add(table.codes, rounding.format.packed_shape(table.values.shape()),
                           rounding.format.packed_type());
  const Tensor scales = add(table.scales, shape_of_scales(table), DType::kFloat32);
  if (fills) {
    const Tensor rows = as_rows(table.values, rounding.row_rank);
    encode_rows(rows, rounding, {0, rows.dim(0)},
                [&](int64_t first, const Tensor& some_codes, const Tensor& some_scales) {
                  const auto put = [&](const Tensor& whole, const Tensor& part) {
                    assign(slice(as_rows(whole, rounding.row_rank), 0, first, part.dim(0)), part);
                  };
                  put(codes, some_codes);
                  if (scales.defined()) put(scales, some_scales);
                });
  }
  codes.freeze();
  if (scales.defined()) scales.freeze();
}

// Writes the nodes that make one tensor from a table's codes.
class Decoder {
 public:
  Decoder(const StoredTable& table, std::string output, Writer& writer)
      : table_(table), output_(std::move(output)), writer_(writer) {}

  // The integer lookup takes over the name of the float one.
  void write_lookup(const Node& lookup) {
    const std::string& indices = lookup.input(1);
    const std::string codes = writer_.fresh(output_ + "/codes");
    writer_.node({lookup.name, "Gather", {table_.codes, indices}, {codes}});
    finish(floats(codes, table_.scales.empty() ? "" : node("Gather", {table_.scales, indices})));
  }

  // A runtime folds everything here but DequantizeLinear, which takes only int8 in every opset.
  void write_whole(bool is_transposed) {
    const TableQuantizer& rounding = table_.rounding;
    const auto oriented = [&](const std::string& matrix) {
      return is_transposed ? node("Transpose", {matrix}) : matrix;
    };
    if (rounding.has_codebook() || rounding.format.bits > 8 || table_.values.rank() != 2 ||
        rounding.row_rank != 1) {
      return finish(oriented(floats(table_.codes, table_.scales)));
    }
    std::string codes = table_.codes;
    if (rounding.format.bits == 4) {
      codes = cast_to(unpacked(codes), DType::kInt8);
    } else if (!is_transposed && table_.scales.empty()) {
      // ONNX Runtime fuses this form, and fails to load it if the codes are an outer graph's.
      codes = node("Reshape", {codes, integers(table_.values.shape())});
    }
    const std::string scales = table_.scales.empty()
                                   ? number(rounding.scale)
                                   : node("Reshape", {table_.scales, integers({-1})});
    finish(node("DequantizeLinear", {oriented(codes), scales},
                {{"axis", static_cast<int64_t>(is_transposed)}}));
  }

  // Of int8 codes, which nothing but this DequantizeLinear then reads.
  void write_dequantized() {
    const std::map<std::string, Attribute> by_rows{{"axis", int64_t{0}}};
    if (table_.scales.empty()) {
      finish(node("DequantizeLinear", {table_.codes, number(table_.rounding.scale)}, by_rows));
    } else if (has_rows_along_first_axis(table_)) {
      finish(node("DequantizeLinear", {table_.codes, table_.scales}, by_rows));
    } else {
      finish(node("Mul",
                  {node("DequantizeLinear", {table_.codes, number(1)}, by_rows), table_.scales}));
    }
  }

 private:
  std::string node(const std::string& op, std::vector<std::string> inputs,
                   std::map<std::string, Attribute> attributes = {}) {
    flush();
    const std::string output = writer_.fresh(output_ + "/" + op + "_output");
    last_ = {
        writer_.fresh(output_ + "/" + op), op, std::move(inputs), {output}, std::move(attributes)};
    return output;
  }
  void flush() {
    if (!last_.op.empty()) writer_.node(std::exchange(last_, {}));
  }
  // `values` are float32, and come from the last node.
  void finish(const std::string& values) {
    if (table_.values.dtype() != DType::kFloat32) cast_to(values, table_.values.dtype());
    last_.outputs = {output_};
    flush();
  }

  std::string number(float value) {
    return writer_.constant(output_ + "/number", Tensor::scalar(value));
  }
  std::string integers(const Shape& values) {
    return writer_.constant(output_ + "/integers", Tensor::of(values));
  }
  std::string cast_to(const std::string& input, DType dtype) {
    return node("Cast", {input}, {{"to", dtype_to_onnx(dtype)}});
  }

  // In float arithmetic, which is exact here, since runtimes differ in their operators on bytes.
  std::string unpacked(const std::string& packed) {
    const std::string bytes = cast_to(packed, DType::kFloat32);
    const std::string high = node("Floor", {node("Mul", {bytes, number(1.0F / 16)})});
    const std::string low = node("Sub", {bytes, node("Mul", {high, number(16)})});
    std::string both = node("Concat", {low, high}, {{"axis", int64_t{-1}}});
    if (const int64_t width = table_.values.dim(-1); width % 2 != 0) {
      both = node("Slice", {both, integers({0}), integers({width}), integers({-1})});
    }
    return node("Sub", {both, number(kPackedZero)});
  }

  std::string floats(const std::string& codes, const std::string& row_scales) {
    const TableQuantizer& rounding = table_.rounding;
    if (rounding.has_codebook()) {
      return node("Gather", {table_.dictionary, cast_to(codes, DType::kInt32)});
    }
    const std::string whole =
        rounding.format.bits == 4 ? unpacked(codes) : cast_to(codes, DType::kFloat32);
    return node("Mul", {whole, row_scales.empty() ? number(rounding.scale) : row_scales});
  }

  const StoredTable& table_;
  std::string output_;
  Writer& writer_;
  Node last_;
};

// By the name of the float constant.
using StoredTables = std::map<std::string, StoredTable>;

StoredTables store_tables(Model& model, std::vector<StoredTable>* unfilled) {
  const GraphIndex index(model.graph);
  NameMaker names(model.graph);
  StoredTables tables;
  NamedTensors constants;
  for_each_node(model.graph, [&](const Node& node) {
    if (!is_row_rounding(node) || tables.contains(table_of(node, index))) return;
    const std::string& name = table_of(node, index);
    StoredTable& table =
        tables[name] = {*index.constant(name), row_rounding_of(node), names.make(name + "/codes")};
    if (table.rounding.has_row_scales()) table.scales = names.make(name + "/scales");
    if (table.rounding.has_codebook()) {
      table.dictionary = names.make(name + "/dictionary");
      (constants[table.dictionary] = Tensor::of(table.rounding.format.codebook)).freeze();
    }
    const bool is_deferred =
        unfilled != nullptr && table.rounding.is_external && has_rows_along_first_axis(table);
    add_constants(table, !is_deferred, constants);
    if (is_deferred) unfilled->push_back(table);
  });
  model.graph.constants.merge(constants);
  return tables;
}

void write_decoder(Node& node, const StoredTables& tables, const GraphIndex& before,
                   Writer& writer) {
  const bool is_transposed = node.op == "Transpose" && node.integers("perm") == Shape{1, 0};
  const Node* rounding = is_transposed ? before.producer(node.input(0)) : &node;
  if (rounding == nullptr || !is_row_rounding(*rounding)) return;
  const Node* lookup = lookup_of(*rounding, before);
  if (lookup != nullptr && is_transposed) return;

  Decoder decoder(tables.at(table_of(*rounding, before)), node.outputs[0], writer);
  if (lookup != nullptr) {
    decoder.write_lookup(*lookup);
  } else {
    decoder.write_whole(is_transposed);
  }
  node.outputs.clear();
}

// Each table's codes become floats under the table's own name, so its lookups stay as they are.
void dequantize_tables(Model& model, const StoredTables& tables) {
  for_each_node(model.graph, [&](Node& node) {
    if (is_row_rounding(node)) node = {node.name, "Identity", node.inputs, node.outputs};
  });
  NameMaker names(model.graph);
  Writer writer(model.graph, names);
  for (const auto& [name, table] : tables) {
    for_each_graph(model.graph, [&](Graph& graph) { graph.constants.erase(name); });
    if (!table.scales.empty() && has_rows_along_first_axis(table)) {
      Tensor& scales = model.graph.constants.at(table.scales);
      scales = reshape(scales, {-1});
    }
    Decoder(table, name, writer).write_dequantized();
  }
  writer.finish();
  sort_nodes(model.graph);
}

}  // namespace

bool has_external_tables(const Model& model) {
  bool found = false;
  for_each_node(model.graph, [&](const Node& node) {
    found = found || (is_row_rounding(node) && row_rounding_of(node).is_external);
  });
  return found;
}

void lower_tables(Model& model, const Target& target, std::vector<StoredTable>* unfilled) {
  const StoredTables tables = store_tables(model, unfilled);
  if (tables.empty()) return;
  if (target.needs_codes_dequantized) return dequantize_tables(model, tables);
  rewrite_nodes(model, [&](Node& node, const GraphIndex& before, Writer& writer) {
    write_decoder(node, tables, before, writer);
  });
  evaluate_constants(model, {.may_fold = [&](const Node& node) {
                       return (node.op == "Shape" || node.op == "Size") &&
                              tables.contains(node.input(0));
                     }});
}

}  // namespace wring
