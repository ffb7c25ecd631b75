#include "worker/pass/language_model.h"

#include <algorithm>

#include "core/base/arithmetic.h"
#include "core/graph/edit.h"
#include "core/graph/index.h"
#include "core/graph/layer.h"
#include "core/graph/packed/packing.h"
#include "core/graph/pieces.h"
#include "core/tensor/layout.h"
#include "worker/pass/padding.h"

namespace wring {
namespace {

constexpr int64_t kMostWeightsOfPiece = int64_t{1} << 22U;

// The input or constant behind `tensor`, through whatever reshapes, widens or dequantizes it.
std::string first_source(std::string tensor, const GraphIndex& index) {
  while (const Node* node = index.producer(tensor)) {
    if (node->op == "Shape" || node->op == "Size" || node->input(0).empty()) return "";
    tensor = node->input(0);
  }
  return tensor;
}

// The sizes that the last axis of the first output may have. Exporters leave it undeclared.
Shape possible_classes(const Model& model, const GraphIndex& index) {
  const std::optional<Shape> declared = known_shape(model, model.graph.outputs.front());
  if (declared && declared->size() != 3) return {};
  if (declared && declared->back() > 0) return {declared->back()};
  Shape of_last_product;
  for_each_node(model.graph, [&](const Node& node) {
    if (!is_product(node)) return;
    const Tensor* weight = index.constant(first_source(node.input(1), index));
    of_last_product = weight != nullptr ? weight->shape() : Shape();
  });
  return of_last_product;
}

}  // namespace

int64_t vocabulary_of(const Model& model) {
  const std::string tokens = token_input(model);
  if (tokens.empty() || model.graph.outputs.empty()) return 0;
  const GraphIndex index(model.graph);
  const Shape classes = possible_classes(model, index);
  int64_t vocabulary = 0;
  for_each_node(model.graph, [&](const Node& node) {
    const bool looks_up = node.op == "Gather" || node.op == "GatherBlockQuantized";
    if (!looks_up || first_source(node.input(1), index) != tokens) return;
    const Tensor* table = index.constant(first_source(node.input(0), index));
    if (table != nullptr && table->rank() > 1 && std::ranges::count(classes, table->dim(0)) > 0) {
      vocabulary = table->dim(0);
    }
  });
  return vocabulary;
}

Model with_head_in_pieces(Model model) {
  const int64_t vocabulary = vocabulary_of(model);
  Graph& graph = model.graph;
  const auto last = std::find_if(graph.nodes.rbegin(), graph.nodes.rend(), is_product);
  if (vocabulary == 0 || last == graph.nodes.rend() || !transposes_operand(*last) ||
      !last->input(2).empty()) {
    return model;
  }
  const GraphIndex index(graph);
  const std::string name = weight_constant(*last, index);
  if (name.empty() || index.constant(name)->dim(0) != vocabulary) return model;
  const Tensor matrix = *index.constant(name);
  const std::optional<PackedMatrix> packed = packed_weights(*last, index);
  const int64_t step = divide_up(kMostWeightsOfPiece, packed ? packed->shape()[1] : matrix.dim(1));
  if (step >= vocabulary) return model;

  const Node* decoder = index.producer(last->input(1));
  NameMaker names(graph);
  std::vector<Node> added;
  const auto add_copy = [&](Node node, size_t input, const std::string& tensor) {
    node.inputs[input] = tensor;
    node.name = node.outputs[0] = names.make(node.name);
    return added.emplace_back(std::move(node)).name;
  };
  Node joined{.name = last->name, .op = "Concat", .outputs = last->outputs};
  joined.attributes["axis"] = int64_t{1};
  for (int64_t first = 0; first < vocabulary; first += step) {
    std::string rows = names.make(name);
    graph.constants[rows] =
        with_own_storage(slice(matrix, 0, first, std::min(step, vocabulary - first)));
    if (decoder != nullptr) rows = add_copy(*decoder, 0, rows);
    joined.inputs.push_back(add_copy(*last, 1, rows));
  }
  *last = std::move(joined);
  graph.nodes.insert(std::prev(last.base()), added.begin(), added.end());
  remove_unused(model);
  return model;
}

bool BatchCutter::can_cut(const Batch& batch) const {
  const auto has_rows = [&](const Tensor& x) { return x.rank() > 0 && x.dim(0) == batch.rows; };
  const auto has_free_rows = [&](const auto& input) {
    const Shape declared = known_shape(model_, input.first).value_or(Shape());
    return has_rows(input.second) && !declared.empty() && declared.front() < 0;
  };
  return vocabulary_ > 0 && batch.rows == batch.samples &&
         std::ranges::all_of(batch.inputs, has_free_rows) &&
         std::ranges::all_of(batch.labels, has_rows, &NamedTensors::value_type::second);
}

std::vector<Batch> BatchCutter::parts_of(const Batch& batch) const {
  if (!can_cut(batch)) return {batch};
  const int64_t logits = vocabulary_ * batch.inputs.at(token_input(model_)).size();
  if (logits <= kMostLogitsOfPart) return {batch};
  const int64_t step = std::max<int64_t>(batch.rows * kMostLogitsOfPart / logits, 1);
  std::vector<Batch> parts;
  for (int64_t first = 0; first < batch.rows; first += step) {
    Batch& part = parts.emplace_back(batch);
    part.first_sample += first;
    part.rows = part.samples = std::min(step, batch.rows - first);
    const auto cut = [&](Tensor& x) {
      if (x.defined()) x = slice(x, 0, first, part.rows);
    };
    for (NamedTensors* tensors : {&part.inputs, &part.labels, &part.input_masks}) {
      for (auto& [name, x] : *tensors) cut(x);
    }
    cut(part.mask);
  }
  return parts;
}

}  // namespace wring
