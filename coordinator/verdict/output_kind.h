#pragma once

#include <cstdint>
#include <optional>

#include "coordinator/verdict/trial.h"

namespace wring {

// What a model's first output seems to hold. It decides the default metrics and the default gate.
enum class OutputKind : uint8_t {
  kClassScores,     // for each sample
  kScoresOrValues,  // of that shape, with nothing to say that they are a classifier's
  kEmbedding,       // a vector for each sample, or for each token
  kTokenScores,     // [samples, positions, classes]
  kLogits,          // the same, where the classes are the tokens that the model reads
  kDecisions,       // integers
  kChosenBoxes,     // what NonMaxSuppression or TopK kept, in no fixed number or order
  kVoice,           // a waveform made of tokens, whose length the model decides
  kValues,
};

OutputKind output_kind(const Model& model, const Trial& trial);

// The length of the vector that the first output holds for each sample; 0 if it holds none.
int64_t count_classes(const Model& model, const Trial& trial);

// Whether a language model's logits ignore later tokens, as a masked model's do not. Runs it.
bool is_causal(const Model& model, Device& device, const Trial& trial);

// A detector's coordinates are so large that an output which holds them hides any harm to its
// scores. This picks the scores out of it, or takes them from before boxes are chosen.
class ScoreProbe {
 public:
  static constexpr const char* kOutput = "the boxes' scores";

  // Absent if the model is no such detector.
  static std::optional<ScoreProbe> find(const Model& model, const Trial& trial);

  // `model`, or what it was compressed to, with kOutput as its one output.
  Model attach(Model model) const;

 private:
  int64_t axis_ = 0;
  std::vector<int64_t> channels_;  // along that; empty for chosen boxes
};

}  // namespace wring
