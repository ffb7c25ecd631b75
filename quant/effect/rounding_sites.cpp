#include "quant/effect/rounding_sites.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "core/graph/packed/activation_rounding.h"
#include "core/runtime/taps.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

using NodesByName = std::unordered_map<std::string, const Node*>;

NodesByName nodes_by_name(const Model& model) {
  NodesByName nodes;
  for_each_node(model.graph, [&](const Node& node) { nodes[node.name] = &node; });
  return nodes;
}

class SiteLister {
 public:
  explicit SiteLister(const QuantizedModel& quantized)
      : in_(quantized),
        index_(quantized.model.graph),
        float_index_(quantized.float_model.graph),
        floats_(nodes_by_name(quantized.float_model)) {}

  std::vector<RoundingSite> list() && {
    for_each_node(in_.model.graph, [&](const Node& node) {
      if (is_new_quantizer(&node)) add_activation(node);
      if (floats_.contains(node.name)) add_weights(node);
    });
    for (const auto& [tensor, place] : activations_) {
      const auto source = activations_.find(first_source(tensor));
      if (source == activations_.end() || source->second == place) continue;
      sites_[place].is_copy = true;
      const std::set<std::string>& readers = sites_[place].readers;
      sites_[source->second].readers.insert(readers.begin(), readers.end());
    }
    return std::move(sites_);
  }

 private:
  bool is_new_quantizer(const Node* node) const {
    return node != nullptr && is_quantizer(*node) && !floats_.contains(node->name);
  }

  bool is_weight(const Node& quantizer) const {
    return index_.constant(quantizer.inputs[0]) != nullptr &&
           !in_.placed.contains(quantizer.inputs[0]);
  }

  bool convolves(const std::string& node) const {
    return floats_.contains(node) && floats_.at(node)->op.starts_with("Conv");
  }

  std::string first_source(std::string tensor) const {
    // One that has a maker shares a grid, but not the values.
    while (in_.placed.contains(tensor) && !in_.placed.at(tensor).copy_of.empty() &&
           in_.placed.at(tensor).maker.empty()) {
      tensor = in_.placed.at(tensor).copy_of;
    }
    return tensor;
  }

  // Runtimes have fast dynamic kernels only for a product with a matrix of weights.
  bool takes_dynamic_input(const std::string& reader) const {
    const std::optional<Layer> layer = find_layer(*floats_.at(reader), float_index_);
    return layer && layer->matrix() && !convolves(reader);
  }

  void add_activation(const Node& node) {
    if (is_weight(node)) return;
    // The quantizer of an output takes over its name.
    RoundingSite site{in_.placed.contains(node.outputs[0]) ? node.outputs[0] : node.inputs[0]};
    site.quantizers[0] = *find_quantizer(index_, node.outputs[0]);
    if (const auto placed = in_.placed.find(site.tensor); placed != in_.placed.end()) {
      site.readers = placed->second.readers;
      site.maker = placed->second.maker;
      site.replaces_float = placed->second.replaces_float;
      site.could_be_dynamic =
          !site.replaces_float && !placed->second.is_dynamic &&
          std::ranges::all_of(site.readers, [&](auto& name) { return takes_dynamic_input(name); });
    } else {
      for (const GraphIndex::Use& use : index_.uses(node.outputs[0])) {
        site.readers.insert(use.node->name);
      }
    }
    site.has_channels_first =
        convolves(site.maker) ||
        std::ranges::any_of(site.readers, [&](auto& name) { return convolves(name); });
    activations_.emplace(site.tensor, sites_.size());
    sites_.push_back(std::move(site));
  }

  void add_weights(const Node& node) {
    RoundingSite site{.readers = {node.name}, .has_channels_first = convolves(node.name)};
    for (size_t input = 0; input < node.inputs.size(); ++input) {
      const Node* source = index_.producer(node.inputs[input]);
      if (is_new_quantizer(source) && is_weight(*source)) {
        site.quantizers[input] = *find_quantizer(index_, node.inputs[input]);
      }
    }
    if (in_.bias_changes.contains(node.name)) site.bias_change = in_.bias_changes.at(node.name);
    if (!site.quantizers.empty()) sites_.push_back(std::move(site));
  }

  const QuantizedModel& in_;
  const GraphIndex index_;
  const GraphIndex float_index_;
  const NodesByName floats_;
  std::vector<RoundingSite> sites_;
  std::map<std::string, size_t> activations_;
};

enum class Fitting : uint8_t { kValueTaps, kErrorTaps, kQuantizers };

class SiteFitter {
 public:
  SiteFitter(const Model& floats, const std::vector<RoundingSite>& sites, Fitting fitting)
      : sites_(sites), fitting_(fitting), result_{floats}, names_(floats.graph) {
    for (size_t place = 0; place < sites.size(); ++place) {
      const RoundingSite& site = sites[place];
      if (fitting == Fitting::kValueTaps ? site.is_weight() : site.is_copy) continue;
      if (site.is_weight()) {
        of_weights_[*site.readers.begin()] = place;
      } else if (site.replaces_float) {
        of_results_[site.tensor] = place;
      } else {
        for (const std::string& reader : site.readers) of_operands_[{reader, site.tensor}] = place;
      }
    }
  }

  TappedSites fit() && {
    for_each_graph(result_.model.graph, [&](Graph& graph) {
      std::map<size_t, std::string> fitted;
      for (Node& node : std::exchange(graph.nodes, {})) {
        for (std::string& input : node.inputs) {
          const auto site = of_operands_.find({node.name, input});
          if (site == of_operands_.end()) continue;
          std::string& output = fitted[site->second];
          if (output.empty()) add_for_activation(site->second, input, output = fresh(input), graph);
          input = output;
        }
        add_with_results(std::move(node), graph);
      }
    });
    return std::move(result_);
  }

 private:
  std::string fresh(const std::string& name) { return names_.make(name + "/probed"); }

  std::string rounded(const std::string& tensor, const Quantizer& quantizer, Graph& graph) {
    std::string output = fresh(tensor);
    add_quantizer(graph, names_, tensor, output, quantizer);
    return output;
  }

  void add_rounding(const RoundingSite& site, const std::string& input, const std::string& output,
                    Graph& graph) {
    if (site.runtime_block == 0)
      return add_quantizer(graph, names_, input, output, site.quantizer());
    graph.nodes.push_back(activation_rounding_node(input, output, {.group = site.runtime_block}));
  }

  void add_tap(size_t site, std::vector<std::string> inputs, const std::string& output,
               Graph& graph) {
    result_.taps.push_back(names_.make(output + "/tap"));
    result_.sites.push_back(site);
    graph.nodes.push_back(make_tap(result_.taps.back(), std::move(inputs), output));
  }

  void add_for_activation(size_t place, const std::string& input, const std::string& output,
                          Graph& graph) {
    const RoundingSite& site = sites_[place];
    if (fitting_ == Fitting::kQuantizers) {
      add_rounding(site, input, output, graph);
      return;
    }
    std::vector<std::string> shown{input};
    if (fitting_ == Fitting::kErrorTaps) {
      add_rounding(site, input, shown.emplace_back(fresh(input)), graph);
      if (site.could_be_dynamic) shown.push_back(rounded(input, dynamic_quantizer(), graph));
    }
    add_tap(place, std::move(shown), output, graph);
  }

  void add_with_weights(size_t place, Node node, Graph& graph) {
    Node twin = node;
    for (const auto& [input, quantizer] : sites_[place].quantizers) {
      twin.inputs[input] = rounded(node.inputs[input], quantizer, graph);
    }
    if (fitting_ == Fitting::kQuantizers) {
      graph.nodes.push_back(std::move(twin));
      return;
    }
    const std::vector<std::string> outputs = node.outputs;
    twin.name = fresh(node.name);
    for (Node* each : {&node, &twin}) {
      for (std::string& output : each->outputs) output = output.empty() ? "" : fresh(output);
      graph.nodes.push_back(*each);
    }
    for (size_t at = 0; at < outputs.size(); ++at) {
      if (outputs[at].empty()) continue;
      add_tap(place, {node.outputs[at], twin.outputs[at]}, outputs[at], graph);
    }
  }

  void add_with_results(Node node, Graph& graph) {
    std::map<size_t, std::string> unrounded;
    for (std::string& output : node.outputs) {
      const auto site = of_results_.find(output);
      if (site != of_results_.end()) output = unrounded[site->second] = fresh(output);
    }
    if (const auto site = of_weights_.find(node.name); site != of_weights_.end()) {
      add_with_weights(site->second, std::move(node), graph);
    } else {
      graph.nodes.push_back(std::move(node));
    }
    for (const auto& [place, tensor] : unrounded) {
      add_for_activation(place, tensor, sites_[place].tensor, graph);
    }
  }

  const std::vector<RoundingSite>& sites_;
  Fitting fitting_;
  TappedSites result_;
  NameMaker names_;
  std::map<std::string, size_t> of_weights_;                           // by node
  std::map<std::string, size_t> of_results_;                           // by tensor
  std::map<std::pair<std::string, std::string>, size_t> of_operands_;  // by reader and tensor
};

}  // namespace

std::vector<RoundingSite> find_rounding_sites(const QuantizedModel& quantized) {
  return SiteLister(quantized).list();
}

TappedSites tap_values(const Model& floats, const std::vector<RoundingSite>& sites) {
  return SiteFitter(floats, sites, Fitting::kValueTaps).fit();
}

TappedSites tap_errors(const Model& floats, const std::vector<RoundingSite>& sites) {
  return SiteFitter(floats, sites, Fitting::kErrorTaps).fit();
}

Model with_sites(const Model& floats, const std::vector<RoundingSite>& sites) {
  return SiteFitter(floats, sites, Fitting::kQuantizers).fit().model;
}

SiteEffect estimate_effect(const RoundingSite& site, const Tensors& errors, const Tensor& gradient,
                           int64_t rows) {
  const int64_t rank = gradient.rank();
  const int64_t channels =
      site.has_channels_first || (rank == 4 && !site.is_weight()) ? 1 : rank - 1;
  std::vector<int64_t> summed = all_axes(gradient);
  std::erase_if(summed, [&](int64_t axis) {
    return axis == channels || (axis == 0 && gradient.dim(0) == rows);
  });
  const auto sums = [&](const Tensor& x) {
    return cast(reduce(ReduceOp::kSum, x, summed), DType::kFloat64);
  };
  const auto product = [&](const Tensor& error) {
    return sums(cast(error, gradient.dtype()) * gradient);
  };
  const auto squared = [](const Tensor& x) {
    return reduce(ReduceOp::kSum, x * x, all_axes(x)).item<double>();
  };
  const Tensor first = product(errors.front());
  if (!site.bias_change.defined()) {
    return {squared(first), squared(errors.size() > 1 ? product(errors.back()) : first)};
  }
  const Tensor change = along_axis(cast(site.bias_change, DType::kFloat64), channels, rank);
  return {squared(first + sums(gradient) * change), squared(first)};
}

}  // namespace wring
