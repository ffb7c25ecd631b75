#pragma once

#include "core/files/language/architecture.h"
#include "core/files/language/graph_writer.h"

// The nodes of attention that have no weights. Heads are laid out as [batch, sequence, heads of
// keys, heads that share them, values], and `length` names the sequence's length, a scalar.
namespace wring::language {

// What RoPE multiplies by, at each position.
struct Turns {
  int64_t width = 0;
  std::string cosines;
  std::string sines;
};

Turns write_turns(const GraphWriter& out, const Rope& rope, const std::string& positions,
                  const std::string& length);
std::string write_rotation(const GraphWriter& out, const std::string& heads, int64_t head_width,
                           const Turns& turns);

struct Heads {
  std::string queries;
  std::string keys;
  std::string values;
};

// Gives [tokens, all heads' values]. It is a Loop over runs of queries, each of which meets only
// the keys that it may see; so in any runtime, memory grows in step with the length. ONNX's
// Attention could give a window only by a mask as large as the length squared. `types` receives
// those of the body's inputs and outputs.
std::string write_attention(const GraphWriter& out, const Architecture& model, const Block& block,
                            const Heads& heads, const std::string& length,
                            std::map<std::string, TensorType>& types);

struct CachedAttention {
  std::string attended;  // [batch, all heads' values]
  std::string entry;     // for the cache
};

// The same for one token of each sequence, which also sees all of `cache`; see step_graph.h.
CachedAttention write_cached_attention(const GraphWriter& out, const Architecture& model,
                                       const Block& block, const Heads& heads,
                                       const std::string& cache);

}  // namespace wring::language
