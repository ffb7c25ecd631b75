#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "core/graph/index.h"
#include "core/graph/quantizer.h"
#include "quant/target.h"

// What turning quantizers into a target's operators is done with.
namespace wring {

inline constexpr int64_t kOpsetWithFp8 = 19;   // and with 16-bit scales
inline constexpr int64_t kOpsetWithInt4 = 21;  // and with blocks and 16-bit integers
inline constexpr int64_t kOpsetWithFp4 = 23;

// Appends nodes and constants to one graph, under fresh names.
class Writer {
 public:
  Writer(Graph& graph, NameMaker& names) : graph_(graph), names_(names) {}

  std::string constant(const std::string& name, const Tensor& values);
  std::string fresh(const std::string& name) { return names_.make(name); }

  // `output` must be fresh, or have lost its producer.
  std::string node(const std::string& op, std::vector<std::string> inputs,
                   const std::string& output, std::map<std::string, Attribute> attributes = {});
  // One that has its name and outputs already.
  void node(Node node) { added_.push_back(std::move(node)); }
  void quantizer(const std::string& input, const std::string& output, const Quantizer& quantizer);

  // A tensor of `type` that holds the codes, which are stored as int4 if `packed`.
  std::string codes(const std::string& name, const Tensor& codes, DType type, bool packed);

  // Until now, references to the graph's nodes have stayed valid.
  void finish();

 private:
  Graph& graph_;
  NameMaker& names_;
  std::vector<Node> added_;
};

using Rewrite = std::function<void(Node& node, const GraphIndex& before, Writer& writer)>;

// Calls `rewrite` on every node, with an index of the graph as it was. A node whose outputs it
// clears is removed.
void rewrite_nodes(Model& model, const Rewrite& rewrite);

// Whether the target stores a constant behind this quantizer as int4.
bool is_packed(const Quantizer& quantizer, const Target& target);

}  // namespace wring
