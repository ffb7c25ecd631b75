#include "core/graph/encoding.h"

#include "core/base/error.h"
#include "core/graph/spill.h"

namespace wring {

template <typename Archive>
void serialize(Archive& archive, Node& node);

template <typename Archive>
void serialize(Archive& archive, Dimension& dimension) {
  auto& [size, symbol] = dimension;
  archive(size, symbol);
}

template <typename Archive>
void serialize(Archive& archive, TensorType& type) {
  auto& [dtype, shape] = type;
  archive(dtype, shape);
}

void save(Encoder& encoder, const Graph& graph) {
  const auto& [name, role, inputs, outputs, constants, nodes] = graph;
  encoder(name, role, inputs, outputs, constants, nodes);
}

// Large constants go to the temporary folder one by one, so a model need not fit in memory.
void load(Decoder& decoder, Graph& graph) {
  uint64_t count = 0;
  decoder(graph.name, graph.role, graph.inputs, graph.outputs, count);
  graph.constants.clear();
  Spill spill;
  for (std::string name; count > 0; --count) {
    decoder(name);
    Tensor& value = graph.constants[name];
    decoder(value);
    if (value.defined() && value.is_row_major()) spill.move_out({&value});
  }
  decoder(graph.nodes);
}

template <typename Archive>
void serialize(Archive& archive, Node& node) {
  auto& [name, op, inputs, outputs, attributes, subgraphs, domain] = node;
  archive(name, op, inputs, outputs, attributes, subgraphs, domain);
}

template <typename Archive>
void serialize(Archive& archive, Mask& mask) {
  auto& [keep, backup] = mask;
  archive(keep, backup);
}

void save(Encoder& encoder, const Model& model) {
  const auto& [graph, opset, types, file_header, masks] = model;
  encoder(graph, opset, types, file_header, masks);
}

void load(Decoder& decoder, Model& model) {
  decoder(model.graph, model.opset, model.types, model.file_header, model.masks);
  for_each_graph(model.graph, [](Graph& graph) {
    for (const auto& [name, value] : graph.constants) {
      if (value.defined()) value.freeze();
    }
  });
}

BaseConstants::BaseConstants(const Model& base) {
  for_each_graph(base.graph, [&](const Graph& graph) {
    for (const auto& [name, value] : graph.constants) {
      views_[name] = {value.storage(), value.dtype(), value.shape(), value.strides(),
                      value.offset()};
    }
  });
}

Model BaseConstants::left_out_of(Model model) const {
  for_each_graph(model.graph, [&](Graph& graph) {
    for (auto& [name, value] : graph.constants) {
      const auto found = views_.find(name);
      if (found == views_.end()) continue;
      const auto& [storage, dtype, shape, strides, offset] = found->second;
      if (storage.lock() == value.storage() && dtype == value.dtype() && shape == value.shape() &&
          strides == value.strides() && offset == value.offset()) {
        value = {};
      }
    }
  });
  return model;
}

void BaseConstants::put_back(Model& model) const {
  for_each_graph(model.graph, [&](Graph& graph) {
    for (auto& [name, value] : graph.constants) {
      if (value.defined()) continue;
      const auto found = views_.find(name);
      if (found == views_.end() || found->second.storage.expired()) {
        throw Error("a checkpoint refers to the constant '{}', which is gone; add --fresh", name);
      }
      const auto& [storage, dtype, shape, strides, offset] = found->second;
      value = {storage.lock(), dtype, shape, strides, offset};
    }
  });
}

}  // namespace wring
