#pragma once

#include <string>

#include "core/files/huggingface/json.h"

namespace wring::gguf {

// Which of llama.cpp's built-in tokenizers cuts text as a tokenizer.json does.
struct Splitting {
  bool is_byte_level = false;  // or else of SentencePiece's kind
  std::string rules;           // `tokenizer.ggml.pre`
  bool adds_space = false;     // before the text
};

// Throws InputError if none does.
Splitting find_splitting(const huggingface::Json& tokenizer);

// The reverse: a tokenizer.json with no tokens or merges. Throws InputError for unknown rules.
huggingface::Json stages_of(const Splitting& splitting);

// The parts of a stage, such as `normalizer`: those of a Sequence, itself, or none.
std::vector<huggingface::Json> parts_of_stage(const huggingface::Json& stage);

}  // namespace wring::gguf
