#pragma once

#include "core/files/gguf/container.h"
#include "core/files/language/architecture.h"

// How llama.cpp names, stores and computes each family.
namespace wring::gguf {

// One value of `general.architecture`, and what llama.cpp assumes of it.
struct Dialect {
  std::string name;
  std::vector<std::string> families;  // the first is what a file is read as
  bool pairs_neighbours = false;      // RoPE does, so the rows of queries and keys are reordered
  bool has_own_head_width = false;    // or else the heads share the model's width
  bool may_have_biases = false;       // beyond those that the family always has
  bool is_always_tied = false;
  std::set<language::Rope::Scaling> tables;  // the scalings that tensors may give
  int64_t window_period = 0;                 // 0 if it ignores windows
  int64_t blocks_of_largest = 0;  // a Gemma of this depth scales its scores by width over heads
};

const std::vector<Dialect>& dialects();
const Dialect& dialect_of(const language::Architecture& model);

// Of the tensor that holds a weight. The experts of a block are stacked in one.
std::string tensor_name(const language::Weight& weight);
Shape stored_shape(const language::Architecture& model, const language::Weight& weight);

// Between a weight as Hugging Face and as GGUF lay it out. Each returns `values` itself if it can.
// They may be floats, or packed rows.
Tensor to_stored_layout(const language::Architecture& model, const language::Weight& weight,
                        const Tensor& values);
Tensor from_stored_layout(const language::Architecture& model, const language::Weight& weight,
                          const Tensor& values);

// The keys, and the tensors of RoPE's divisors.
struct Hyperparameters {
  Metadata keys;
  NamedTensors tables;
};
Hyperparameters write_architecture(const language::Architecture& model);

// What llama.cpp computes for a file. Of `tensors`, it takes RoPE's out, and otherwise goes by
// their names alone. Throws InputError, also for a key that it would not honour.
language::Architecture read_architecture(const Metadata& keys, NamedTensors& tensors);

}  // namespace wring::gguf
