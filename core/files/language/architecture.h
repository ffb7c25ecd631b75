#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/files/language/rope.h"
#include "core/graph/graph.h"
#include "core/graph/packed/activation_rounding.h"

namespace wring {
struct PackedFormat;
}

// A causal language model, apart from its weights and from the file that holds it.
namespace wring::language {

// Readers refuse more, so that no product of two sizes overflows.
constexpr int64_t kLargestSize = int64_t{1} << 24U;
constexpr int64_t kMostBlocks = 1024;
constexpr int64_t kWidestHead = 4096;

// A module with a weight.
enum class Part : uint8_t {
  // Outside the blocks.
  kTable,
  kPositions,
  kLastNorm,
  kHead,
  // Of attention.
  kAttentionNorm,
  kQuery,
  kKey,
  kValue,
  kQueryKeyValue,
  kQueryNorm,
  kKeyNorm,
  kOutput,
  kAfterAttentionNorm,
  // Of the feed-forward half.
  kFeedNorm,
  kAfterFeedNorm,
  kGate,
  kUp,
  kGateUp,
  kDown,
  kRouter,
  kExpertGate,
  kExpertUp,
  kExpertDown,
};

inline bool is_in_blocks(Part part) { return part > Part::kHead; }
inline bool is_of_expert(Part part) { return part > Part::kRouter; }

enum class Norm : uint8_t { kRms, kRmsPlusOne /* its gain is 1 + weight */, kLayer };
enum class Nonlinearity : uint8_t { kSilu, kGelu, kGeluTanh, kRelu };

struct Block {
  int64_t window = 0;  // how many keys a query sees, its own included; 0 for all
  double score_scale = 1;
  bool has_experts = false;

  bool operator==(const Block&) const = default;
};

struct Experts {
  int64_t count = 0;
  int64_t used = 0;  // by each token
  int64_t width = 0;
  bool renormalizes = true;  // the shares of those that are used
};

struct Architecture {
  std::string family;  // Hugging Face's `model_type`
  // Hugging Face's name for each part that the model has; so also which parts those are. In a
  // name, `#` stands for the block's number and `%` for the expert's.
  std::map<Part, std::string> names;
  std::set<Part> biased;

  int64_t vocabulary = 0;
  int64_t context = 0;  // the longest sequence that it is made for
  int64_t width = 0;
  int64_t inner_width = 0;  // of a feed-forward half without experts
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t head_width = 0;
  std::vector<Block> blocks;
  Experts experts;

  std::optional<Rope> rope;
  std::optional<Rope> window_rope;  // where blocks with a window have their own
  Norm norm = Norm::kRms;
  double epsilon = 0;
  Nonlinearity nonlinearity = Nonlinearity::kSilu;
  bool scales_table = false;         // by the root of `width`
  bool stores_inputs_first = false;  // the blocks' matrices are [inputs, outputs]
  double score_cap = 0;              // c in c·tanh(x / c); 0 for none
  double logit_cap = 0;

  bool has(Part part) const { return names.contains(part); }
  const std::optional<Rope>& rope_of(const Block& block) const {
    return block.window > 0 && window_rope ? window_rope : rope;
  }
};

// The module that holds a module or a tensor of that name.
inline std::string parent_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

// One tensor of a model.
struct Weight {
  Part part;
  int64_t block = 0;
  int64_t expert = 0;
  bool is_bias = false;
  std::string name;  // Hugging Face's
  Shape shape;

  std::string module() const { return parent_of(name); }
};

// `name` with numbers for its `#` and `%`.
std::string numbered(const std::string& name, int64_t block, int64_t expert = 0);

// What a block's keys and its values are called where they are rounded: `...self_attn.k` and `.v`.
std::array<std::string, 2> cache_names(const Architecture& model, int64_t block);

// The parts outside the blocks, then block by block; the experts of one part follow each other.
// Throws InputError if the sizes do not fit together.
void for_each_weight(const Architecture& model, const std::function<void(const Weight&)>& visit);

// In a time that does not grow with the number of experts.
int64_t count_weights(const Architecture& model);
// Of one token, by the matrices alone.
int64_t count_token_multiply_adds(const Architecture& model);
// Of a sequence, by the products of queries, keys and values that its graph computes.
int64_t count_attention_multiply_adds(const Architecture& model, int64_t length);

struct LanguageModel {
  Architecture architecture;
  NamedTensors weights;  // each of for_each_weight, row-major, in any floating type
  // The matrices that are instead rows of bytes, one for each output, however the family lays out
  // its floats.
  std::map<std::string, const PackedFormat*> packed;
  // Of a layer's input, by its module's name; or of what the cache holds, by cache_names().
  std::map<std::string, ActivationRounding> roundings;
};

// From `input_ids` [batch, sequence] to `logits`, in float32 and, but for unpacking and rounding,
// ONNX's own operators. A layer's node has its module's name.
Model build_graph(const LanguageModel& model);

// The reverse, once steps have changed the weights of a graph that build_graph gave. Throws
// InputError if they have changed what it computes with them.
LanguageModel read_graph(const Model& model);

// build_graph leaves this in Model::file_header. Only equal architectures have equal headers.
std::string header_for(const Architecture& model);
// Absent unless build_graph made the model. Steps may since have changed the graph in any way.
std::optional<Architecture> architecture_of(const Model& model);

}  // namespace wring::language
