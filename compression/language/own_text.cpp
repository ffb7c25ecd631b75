#include "compression/language/own_text.h"

#include <algorithm>

#include "compression/language/own_text_opening.h"
#include "compression/shared_statistics.h"
#include "core/base/arithmetic.h"
#include "core/base/error.h"
#include "core/base/random.h"
#include "core/base/text.h"
#include "core/files/file_format.h"
#include "core/files/language/step_graph.h"
#include "core/graph/layer.h"
#include "core/graph/packed/packing.h"
#include "core/graph/packed/unpack_node.h"
#include "core/tensor/idle_memory.h"
#include "core/tensor/layout.h"
#include "worker/token_sampling.h"
#include "worker/worker.h"

namespace wring {
namespace {

constexpr int64_t kMostTokensMatched = 65536;

int64_t most_inputs_of_a_layer(const Model& model) {
  const GraphIndex index(model.graph);
  int64_t most = 0;
  for (const Node& node : model.graph.nodes) {
    if (node.op != "Gemm") continue;
    if (const auto packed = packed_weights(node, index)) {
      most = std::max(most, packed->shape()[1]);
    } else if (const Tensor* matrix = index.constant(weight_constant(node, index))) {
      most = std::max(most, matrix->dim(transposes_operand(node) ? 1 : 0));
    }
  }
  return most;
}

// `given` counts the calibration data's tokens.
int64_t usual_own_tokens(const Model& model, int64_t given) {
  const int64_t inputs = most_inputs_of_a_layer(model);
  const int64_t wanted = given > 0 ? std::clamp<int64_t>(given, 8192, kMostTokensMatched)
                                   : std::max<int64_t>(16384, 8 * inputs);
  // More rows than this for each column hardly change a layer's fit.
  return std::min(wanted, 32 * inputs);
}

OwnTextAmount possible_amount(const Model& model, OwnTextAmount wanted) {
  if (language::architecture_of(model)) return wanted;
  if (wanted.tokens.value_or(0) == 0) return {0};
  throw InputError(
      "only a Hugging Face folder or a GGUF file can write its own text; remove `own_text`");
}

// `own` is empty if there is none.
std::string describe_texts(bool is_given_data, const std::string& own) {
  std::string given = is_given_data ? "the calibration data" : "";
  if (own.empty()) return given;
  return fmt::format("{}{}{} of the model's own text", given, is_given_data ? " and " : "", own);
}

// [sequences, length]
Tensor write_own_text(const Model& model, int64_t tokens, const StepContext& context) {
  const ModelFile& source = *context.source;
  const language::LanguageModel writer = language::read_graph(model);
  const int64_t length = std::min(kOwnSequenceLength, writer.architecture.context);
  const int64_t sequences = divide_up(tokens, length);
  const std::vector<int64_t> opening = opening_tokens(source);
  const TokenStepper stepper(writer, length, context.worker.device(), context.worker.precision());
  const auto write = [&](int64_t task, Worker& /*alone*/) {
    std::vector<uint64_t> seeds;
    const int64_t end = std::min((task + 1) * kOwnSequencesOfTask, sequences);
    for (int64_t sequence = task * kOwnSequencesOfTask; sequence < end; ++sequence) {
      seeds.push_back(random_bits(context.seed, sequence));
    }
    return Tensors{sample_sequences(stepper, opening, seeds)};
  };
  Tensors parts;
  for (Tensors& part : context.worker.map("writing the model's own text",
                                          divide_up(sequences, kOwnSequencesOfTask), write)) {
    parts.push_back(std::move(part[0]));
  }
  forget_generated_kernels();  // each position had shapes of its own
  return concatenate(parts, 0);
}

class GivenAndOwnText final : public Dataset {
 public:
  GivenAndOwnText(const Dataset* given, Tensor own)
      : given_(given),
        given_samples_(given != nullptr ? given->sample_count() : 0),
        given_batches_(given != nullptr ? given->batch_count() : 0),
        own_(std::move(own)),
        own_batch_size_(
            std::clamp<int64_t>(tokens_of_own_batch(given) / own_.dim(1), 1, own_.dim(0))) {}

  int64_t sample_count() const override { return given_samples_ + own_.dim(0); }
  int64_t batch_count() const override {
    return given_batches_ + divide_up(own_.dim(0), own_batch_size_);
  }
  int64_t batch_size() const override {
    return std::max(given_ != nullptr ? given_->batch_size() : 0, own_batch_size_);
  }

  Batch read(int64_t batch) const override {
    if (batch < given_batches_) return given_->read(batch);
    const int64_t first = (batch - given_batches_) * own_batch_size_;
    const int64_t count = std::min(own_batch_size_, own_.dim(0) - first);
    return {.index = batch,
            .first_sample = given_samples_ + first,
            .samples = count,
            .rows = count,
            .inputs = {{language::kTokenIds, slice(own_, 0, first, count)}}};
  }

  bool has_labels(const std::string& /*array*/) const override { return false; }
  NamedTensors read_labels(int64_t /*batch*/) const override { return {}; }
  std::string locate_label(int64_t sample) const override {
    if (sample < given_samples_) return given_->locate_label(sample);
    return fmt::format("the model's own text: sequence {}", sample - given_samples_ + 1);
  }

 private:
  const Dataset* given_;
  int64_t given_samples_;
  int64_t given_batches_;
  Tensor own_;
  int64_t own_batch_size_;
};

}  // namespace

int64_t count_tokens(const Dataset& text, int64_t enough) {
  int64_t tokens = 0;
  for (int64_t batch = 0; batch < text.batch_count() && tokens < enough; ++batch) {
    tokens += text.read(batch).inputs.at(language::kTokenIds).size();
  }
  return tokens;
}

int64_t tokens_of_own_batch(const Dataset* given) {
  constexpr int64_t kWithNoneGiven = 512;
  return given != nullptr ? count_tokens(*given, 1) : kWithNoneGiven;
}

OwnTextAmount OwnTextAmount::read(const Settings& value) {
  if (!value.present()) return {};
  if (!value.is_flag()) return {value.integer()};
  return value.flag() ? OwnTextAmount() : OwnTextAmount{0};
}

int64_t count_own_tokens(const Model& model, const Dataset* given, OwnTextAmount amount) {
  if (const std::optional<int64_t> named = possible_amount(model, amount).tokens) return *named;
  return usual_own_tokens(model, given != nullptr ? count_tokens(*given, kMostTokensMatched) : 0);
}

MixedText with_own_text(const Model& model, const Dataset* given, OwnTextAmount amount,
                        const StepContext& context) {
  const int64_t tokens = count_own_tokens(model, given, amount);
  if (tokens == 0) {
    return {{std::shared_ptr<void>(), given}, describe_texts(given != nullptr, "")};
  }
  const auto write = [&] { return Tensors{write_own_text(model, tokens, context)}; };
  const std::string request = fmt::format("own text {} {}", tokens, context.seed);
  const Tensor own = context.statistics != nullptr
                         ? context.statistics->measure(context.worker, model, request, write)[0]
                         : write()[0];
  return {std::make_shared<GivenAndOwnText>(given, own),
          describe_texts(given != nullptr, count_of(own.size(), "token"))};
}

std::string plan_own_text(const Model& model, bool is_given_data, OwnTextAmount amount) {
  amount = possible_amount(model, amount);
  if (amount.tokens == 0) return describe_texts(is_given_data, "");
  const auto tokens_for = [&](int64_t given) {
    return amount.tokens ? *amount.tokens : usual_own_tokens(model, given);
  };
  const int64_t least = tokens_for(is_given_data ? 1 : 0);
  const int64_t most = is_given_data ? tokens_for(kMostTokensMatched) : least;
  return describe_texts(is_given_data, least == most
                                           ? count_of(least, "token")
                                           : fmt::format("as many tokens ({} to {})", least, most));
}

}  // namespace wring
