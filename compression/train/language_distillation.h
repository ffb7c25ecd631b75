#pragma once

#include <memory>
#include <optional>
#include <string>

#include "compression/train/training.h"
#include "distill/losses.h"

// What `distill` does differently for the graph of a language model.
namespace wring {

// Throws InputError unless the two graphs give logits for about as many tokens.
void require_like_vocabularies(const Model& student, const Model& teacher);
// Throws InputError if both have a tokenizer.json, and those give different tokens.
void require_like_tokenizers(const ModelFile& student, const ModelFile& teacher);

// Adds the divergence from the likeliest tokens of `teacher`, which stays out of the problem's
// model.
void add_stored_teacher(TrainingProblem& problem, const Model& teacher, const std::string& term,
                        const DistillationOptions& options, double weight, Device& device);

// How long a run is, and what it reads.
struct TextCourse {
  TrainingSettings settings;  // with a length, samples to set aside and, to tune by, a rate
  int64_t given_batches = 0;
  int64_t own_tokens = 0;  // if none, it reads the given data as it is
  int64_t batch_tokens = 0;
};

// `given` may be null. `own_tokens` is absent for the default.
TextCourse plan_course(const Model& student, TrainingSettings settings, const TrainingData* given,
                       std::optional<int64_t> own_tokens);

// How many tokens a run reads, unless the recipe gives its length.
int64_t usual_distillation_tokens(const Model& student);

// A collective. As run_training(), after the original model has written the course's own text.
StepOutcome run_course(const TrainingProblem& problem, const TextCourse& course,
                       const StepContext& context, Model& result, const RemoveTeachers& strip,
                       const std::vector<Loss>& excess);

}  // namespace wring
