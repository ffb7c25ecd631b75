#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/graph/index.h"
#include "quant/layer.h"
#include "quant/options.h"

// Where a factor for each channel can move from one layer to the next and change no result.
namespace wring {

// The tensors between a node that can scale its output channels (a layer, a normalization or a Mul
// by a constant) and the layers that read them. Everything on the way, such as Relu or pooling,
// commutes with a positive factor. It points into the graph.
struct ChannelPath {
  // An input of a node on the path, which broadcasts along the channels.
  struct Constant {
    const Node* node;
    size_t input;
    int64_t axes_after_channels;
  };

  const Node* source = nullptr;
  int64_t channels = 0;
  std::vector<std::string> tensors;  // the source's output first
  std::vector<Constant> constants;   // which are divided with them
  std::vector<const Node*> readers;
  // The bound of a Clip, such as ReLU6, right after the source. It does not commute, so a channel
  // may be scaled only if it stays below this both before and after.
  std::optional<float> ceiling;
};

// In the execution order of their sources. They may overlap. None holds a pinned tensor.
std::vector<ChannelPath> find_channel_paths(const Model& model, const GraphIndex& index,
                                            const std::set<std::string>& pinned);

// The node's weights, if it alone reads them and their input channels can be scaled.
std::optional<Layer> find_scalable_weights(const Node& node, const GraphIndex& index);

// Those that `options` gives a scale or ties, so that their values must stay as they are.
std::set<std::string> pinned_tensors(const QuantizeOptions& options);

// Makes a rescaled copy of a model. The model and its index must outlive it.
class ChannelScaler {
 public:
  ChannelScaler(const Model& model, const GraphIndex& index);
  ChannelScaler(const ChannelScaler&) = delete;
  ChannelScaler& operator=(const ChannelScaler&) = delete;

  // Divides the path's tensors by `factors`, and multiplies its readers' weights by them.
  void divide(const ChannelPath& path, const std::vector<float>& factors);

  // The same for the input that `readers` share, with a new Mul, which it returns.
  Node divide_input(const std::vector<const Node*>& readers, const std::vector<float>& factors);

  // Takes `amounts` off the source's bias, and adds what the readers make of them to theirs. All
  // must be able to have a Layer::bias().
  void move_bias(const ChannelPath& path, const std::vector<float>& amounts);

  Model finish() &&;

 private:
  const Tensor& constant(const Node& node, size_t input) const;
  void replace(const Node& node, size_t input, const Tensor& values);
  void multiply_weights(const Node& reader, const Tensor& factors);
  void add_to_bias(const Node& layer, const Tensor& addend);

  const GraphIndex& index_;
  Model result_;
  NameMaker names_;
  std::map<std::string, Node*> nodes_;
  std::map<std::string, Tensor*> constants_;
  std::map<std::string, Node> added_;  // by the name of the node that each goes before
};

}  // namespace wring
