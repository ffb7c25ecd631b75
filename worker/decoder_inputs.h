#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/data/dataset.h"
#include "core/graph/graph.h"

namespace wring {

// An input that takes what an output gave in the call before.
struct CacheInput {
  std::string name;
  std::string output;
  DType dtype;
  Shape empty;         // its shape before the first call, with -1 for the rows
  int64_t axis = -1;   // that counts positions; -1 for a state of a fixed size
  bool is_of_encoder;  // its positions are not the tokens'
};

// The inputs of a model that goes on from a cache of its earlier tokens, by their parts.
struct DecoderInputs {
  InputSpec tokens;
  std::vector<std::string> beside_tokens;  // others with an entry for each new token
  std::vector<CacheInput> caches;

  // Those that follow from the tokens.
  std::optional<InputSpec> mask;             // [rows, past and new tokens]
  std::optional<InputSpec> positions;        // [rows, new tokens]
  std::optional<InputSpec> cache_positions;  // [new tokens]
  std::optional<InputSpec> has_past;         // chooses the branch of a merged model

  bool takes_one_token() const { return tokens.shape->at(1) == 1; }
};

// Absent unless the model takes tokens, and a cache that grows, and gives that cache back.
std::optional<DecoderInputs> find_decoder_inputs(const Model& model);

// The call that takes `count` tokens of the sequences in `whole`, from position `start`. `past` is
// what the caches hold by then, or empty. `whole` may lack the inputs that follow from the tokens.
// Labels are left as they are.
Batch decoder_call(const DecoderInputs& decoder, const Batch& whole, int64_t start, int64_t count,
                   const NamedTensors& past = {});

// A decoder, with nodes in place of those inputs that are not `given` and that a first call does
// not need: its cache is empty, its mask all ones, and its positions count from 0. If any of its
// cache is given, or it is no decoder, the model is left as it is.
void supply_first_call(Model& model, const std::vector<std::string>& given);

// Bool [rows, tokens], false at padding; undefined if the tokens have no mask.
Tensor real_tokens(const DecoderInputs& decoder, const Batch& whole);

}  // namespace wring
