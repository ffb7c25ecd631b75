#include "compression/train/language_distillation.h"

#include <algorithm>
#include <cmath>

#include "compression/language/own_text.h"
#include "compression/train/language_problem.h"
#include "compression/train/training_text.h"
#include "core/base/arithmetic.h"
#include "core/base/mapped_file.h"
#include "core/base/random.h"
#include "core/base/text.h"
#include "core/files/file_format.h"
#include "core/files/language/step_graph.h"
#include "core/runtime/cost.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "core/text/tokenizer_comparison.h"
#include "distill/top_tokens.h"
#include "worker/pass/padding.h"

namespace wring {
namespace {

// For a model of so many parameters, a run of so many tokens takes about 24 core-minutes.
constexpr double kParametersOfUsualRun = 135e6;
constexpr int64_t kTokensOfUsualRun = 49152;
constexpr int64_t kTokensOfUsualBatch = 1024;
constexpr int64_t kMostUsualOwnTokens = int64_t{1} << 20U;
constexpr int64_t kFewestBatchesAside = 4;
constexpr double kUsualTuningRate = 3e-4;

int64_t count_logits(const Model& model) { return known_shape(model, "logits")->back(); }

// Absent if there is none, or a GGUF file's is of a kind that wring lacks. Training needs neither.
std::optional<std::string> read_tokenizer(const ModelFile& model) {
  if (model.format->read_tokenizer != nullptr) {
    try {
      return model.format->read_tokenizer(model);
    } catch (const InputError&) {
      return std::nullopt;
    }
  }
  const std::filesystem::path file =
      (is_directory(model.path) ? model.path : model.path.parent_path()) / "tokenizer.json";
  return exists(file) ? std::optional(std::string(MappedFile(file).bytes())) : std::nullopt;
}

// A single batch may be short only because the data is.
int64_t count_batch_tokens(const TrainingData* given) {
  if (given == nullptr) return kTokensOfUsualBatch;
  const int64_t tokens =
      given->read(0, 0, given->batch(0, 0).count).inputs.at(language::kTokenIds).size();
  return given->batch_count() > 1 ? tokens : std::max(tokens, kTokensOfUsualBatch);
}

// Int64 [sequences, positions]. With a seed of its own, since earlier steps have been fitted to
// what the recipe's gives.
Tensor write_fresh_text(int64_t tokens, StepContext context) {
  const ModelFile& source = *context.source;
  if (source.format->read_language_model == nullptr) {
    throw InputError(
        "only a Hugging Face folder or a GGUF file can write its own text; set `own_text: false`, "
        "and add `train: PATH` under `data`");
  }
  context.seed = random_bits(context.seed, 1);
  const MixedText text = with_own_text(*context.original, nullptr, {tokens}, context);
  Tensors batches(text.data->batch_count());
  for (int64_t at = 0; at < std::ssize(batches); ++at) {
    batches[at] = text.data->read(at).inputs.at(language::kTokenIds);
  }
  return concatenate(batches, 0);
}

}  // namespace

// Models of one family may fill their tables up to different sizes.
void require_like_vocabularies(const Model& student, const Model& teacher) {
  const int64_t own = count_logits(student);
  const int64_t other = count_logits(teacher);
  if (std::abs(own - other) * 50 <= own) return;
  throw InputError(
      "the teacher knows {} tokens and the student {}; name a teacher with the same tokenizer",
      other, own);
}

void require_like_tokenizers(const ModelFile& student, const ModelFile& teacher) {
  const std::optional<std::string> own = read_tokenizer(student);
  const std::optional<std::string> other = read_tokenizer(teacher);
  if (!own || !other || own == other || tokenize_alike(*own, *other)) return;
  throw InputError(
      "the teacher's tokenizer turns text into other tokens than the student's; name a "
      "teacher with the same tokenizer");
}

void add_stored_teacher(TrainingProblem& problem, const Model& teacher, const std::string& term,
                        const DistillationOptions& options, double weight, Device& device) {
  for (const char* tensor : {language::kTokenIds, "logits"}) {
    if (std::ranges::count(problem.tensors, tensor) == 0) problem.tensors.emplace_back(tensor);
  }
  const auto stored = std::make_shared<StoredTeacher>(
      teacher, std::min(count_logits(problem.model), count_logits(teacher)),
      options.teacher_temperature, device);
  problem.losses.emplace_back([=](const LossInputs& inputs) {
    const Tensor& logits = inputs.tensors.at("logits");
    const Tensor divergence =
        divergence_from((*stored)(inputs.tensors.at(language::kTokenIds)),
                        options.temperature == 1 ? logits : logits * (1 / options.temperature));
    const auto [total, count] = sum_valid(
        divergence, valid_positions({logits, inputs.valid.at("logits")}, {}, divergence.shape()));
    return std::vector<LossTerm>{{term, total, count, weight}};
  });
}

int64_t usual_distillation_tokens(const Model& student) {
  const double size = static_cast<double>(count_parameters(student)) / kParametersOfUsualRun;
  return round_up(std::llround(kTokensOfUsualRun * std::sqrt(std::max(size, 1.0))),
                  kTokensOfUsualBatch);
}

TextCourse plan_course(const Model& student, TrainingSettings settings, const TrainingData* given,
                       std::optional<int64_t> own_tokens) {
  TrainingOptions& loop = settings.loop;
  const int64_t batch_tokens = count_batch_tokens(given);
  const int64_t at_hand = given != nullptr ? given->batch_count() : 0;
  const int64_t usual = divide_up(usual_distillation_tokens(student), batch_tokens);
  if (settings.has_usual_length) loop.iterations = divide_up(usual, loop.accumulate);

  // In batches. Half are the model's own, or more where the given ones would not last.
  int64_t wanted = at_hand > 0 ? 2 * at_hand : usual;
  if (loop.iterations) wanted = *loop.iterations * loop.accumulate;
  const int64_t aside = std::clamp<int64_t>(wanted / 64, kFewestBatchesAside, 64);
  if (loop.iterations) wanted += aside;
  const int64_t own = own_tokens.value_or(
      std::min(std::max(wanted / 2, wanted - at_hand) * batch_tokens, kMostUsualOwnTokens));
  const int64_t of_given = std::max(wanted - own / batch_tokens, divide_up(wanted, 2));

  settings.batches_aside = aside;
  if (settings.finds_rate && is_packed_language_graph(student)) {
    settings.finds_rate = false;
    loop.schedule.learning_rate = kUsualTuningRate;
  }
  return {std::move(settings), std::min(at_hand, of_given), own, batch_tokens};
}

StepOutcome run_course(const TrainingProblem& problem, const TextCourse& course,
                       const StepContext& context, Model& result, const RemoveTeachers& strip,
                       const std::vector<Loss>& excess) {
  if (course.own_tokens == 0) {
    return run_training(problem, course.settings, context, result, strip, excess);
  }
  const Tensor own = write_fresh_text(course.own_tokens, context);
  const std::unique_ptr<TrainingData> text = mix_training_text(
      context.train, course.given_batches, own, divide_up(course.batch_tokens, own.dim(1)));
  StepContext on_text = context;
  on_text.train = text.get();
  StepOutcome outcome = run_training(problem, course.settings, on_text, result, strip, excess);
  if (!outcome.summary.empty()) {
    outcome.summary += fmt::format("; the model wrote {} itself", count_of(own.size(), "token"));
  }
  return outcome;
}

}  // namespace wring
