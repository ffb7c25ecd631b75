#include "worker/model_data.h"

#include <algorithm>

#include "core/base/arithmetic.h"
#include "core/base/log.h"
#include "core/base/random.h"
#include "core/base/text.h"
#include "core/data/sample_set.h"
#include "core/graph/edit.h"
#include "core/runtime/executor.h"
#include "core/tensor/cpu/threads.h"
#include "core/tensor/device.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "worker/decoder_inputs.h"
#include "worker/worker.h"

namespace wring {
namespace {

// A merged model has a branch that only later calls reach, so few samples get more of them.
constexpr int64_t kLaterTokensWanted = 64;
constexpr int64_t kMostLaterCalls = 4;

// A decoder whose cache the data leaves out, and the inputs that the data must feed.
struct UnfedDecoder {
  DecoderInputs inputs;
  std::vector<InputSpec> fed;
};

std::optional<UnfedDecoder> find_unfed_decoder(const Model& model, const DatasetOptions& options) {
  const std::optional<DecoderInputs> decoder = find_decoder_inputs(model);
  if (!decoder) return std::nullopt;
  const std::vector<std::string> arrays = array_names(options);
  const auto is_given = [&](const std::string& input) {
    return options.inputs.contains(input) || std::ranges::count(arrays, input) > 0;
  };
  if (std::ranges::any_of(decoder->caches, is_given, &CacheInput::name)) return std::nullopt;

  std::vector<InputSpec> fed = input_specs(model);
  const auto leave_out = [&](const std::string& name) {
    std::erase_if(fed, [&](const InputSpec& input) { return input.name == name; });
  };
  for (const CacheInput& cache : decoder->caches) leave_out(cache.name);
  for (const auto& input : {decoder->mask, decoder->positions}) {
    if (input && !is_given(input->name)) leave_out(input->name);
  }
  // What was saved for these describes one call only.
  for (const auto& input : {decoder->cache_positions, decoder->has_past}) {
    if (input && options.inputs.contains(input->name)) {
      throw InputError(
          "{}: `inputs:` sets '{}', which differs from call to call while wring fills the cache; "
          "leave it out, or give the cache in the data too",
          options.path.string(), input->name);
    }
    if (input) leave_out(input->name);
  }
  for (InputSpec& input : fed) {
    const bool is_sequence = input.name == decoder->tokens.name ||
                             std::ranges::count(decoder->beside_tokens, input.name) > 0;
    if (is_sequence && input.shape && input.shape->size() > 1) input.shape->at(1) = -1;
  }
  return UnfedDecoder{*decoder, std::move(fed)};
}

int64_t length_of_tokens(const DecoderInputs& decoder, const Batch& whole) {
  return whole.inputs.at(decoder.tokens.name).dim(1);
}

// Labels with an entry for each token go with their tokens.
Batch labelled_call(const DecoderInputs& decoder, const Batch& whole, int64_t start, int64_t count,
                    const NamedTensors& past = {}) {
  Batch call = decoder_call(decoder, whole, start, count, past);
  for (auto& [name, labels] : call.labels) {
    if (labels.rank() > 1 && labels.dim(1) == length_of_tokens(decoder, whole)) {
      labels = row_major(slice(labels, 1, start, count));
    }
  }
  return call;
}

Batch first_call(const DecoderInputs& decoder, const Batch& whole) {
  const int64_t length = length_of_tokens(decoder, whole);
  if (length == 0) {
    throw InputError("'{}' has no tokens; give each sample at least one", decoder.tokens.name);
  }
  return labelled_call(decoder, whole, 0, decoder.takes_one_token() ? 1 : length);
}

// A lone token is followed by itself, so that there is a later call.
Batch with_two_tokens(const DecoderInputs& decoder, Batch whole) {
  if (length_of_tokens(decoder, whole) > 1) return whole;
  std::vector<std::string> names = decoder.beside_tokens;
  names.push_back(decoder.tokens.name);
  if (decoder.mask) names.push_back(decoder.mask->name);
  const auto repeat = [](Tensor& x) { x = concatenate({x, x}, 1); };
  for (auto& [name, input] : whole.inputs) {
    if (std::ranges::count(names, name) > 0) repeat(input);
  }
  for (auto& [name, labels] : whole.labels) {
    if (labels.rank() > 1 && labels.dim(1) == 1) repeat(labels);
  }
  return whole;
}

// Makes the cache that a later call meets. Threads may share it.
class CacheFiller {
 public:
  CacheFiller(const Model& model, DecoderInputs decoder)
      : decoder_(std::move(decoder)),
        executor_(with_outputs(model, cache_outputs()), host(), {}, WeightCopies::kPerUse) {}

  // On one thread, so that the values do not depend on who asks.
  NamedTensors before(const Batch& whole, int64_t position) const {
    const OneThread one;
    const int64_t step = decoder_.takes_one_token() ? 1 : position;
    NamedTensors past;
    for (int64_t start = 0; start < position; start += step) {
      const Tensors outputs =
          executor_.run(decoder_call(decoder_, whole, start, step, past).inputs);
      for (size_t at = 0; at < outputs.size(); ++at) {
        // A merged model computes the encoder's part once, and then gives back an empty one.
        if (start == 0 || outputs[at].size() > 0) {
          past[decoder_.caches[at].name] = row_major(outputs[at]);
        }
      }
    }
    return past;
  }

 private:
  struct OneThread {
    OneThread() { set_cpu_threads(1); }
    OneThread(const OneThread&) = delete;
    OneThread& operator=(const OneThread&) = delete;
    ~OneThread() { set_cpu_threads(usual); }

    int usual = cpu::threads();
  };

  std::vector<std::string> cache_outputs() const {
    std::vector<std::string> names(decoder_.caches.size());
    std::ranges::transform(decoder_.caches, names.begin(), &CacheInput::output);
    return names;
  }

  DecoderInputs decoder_;
  Executor executor_;
};

// All first calls come first, and then each round of later ones, so that evenly spaced batches are
// of both kinds.
class DecoderDataset final : public Dataset {
 public:
  DecoderDataset(std::shared_ptr<const Dataset> sequences, DecoderInputs decoder)
      : sequences_(std::move(sequences)), decoder_(std::move(decoder)) {}

  // Returns how many each sample gets. The label of a whole sequence fits no single token of it.
  int64_t add_later_calls(const Model& model, uint64_t seed) {
    const Batch first = sequences_->read(0);
    for (const auto& [name, labels] : first.labels) {
      if (labels.rank() < 2 || labels.dim(1) != length_of_tokens(decoder_, first)) return 0;
    }
    filler_.emplace(model, decoder_);
    seed_ = seed;
    later_ = std::min(divide_up(kLaterTokensWanted, sequences_->sample_count()), kMostLaterCalls);
    return later_;
  }

  int64_t sample_count() const override { return (1 + later_) * sequences_->sample_count(); }
  int64_t batch_count() const override { return (1 + later_) * sequences_->batch_count(); }
  int64_t batch_size() const override { return sequences_->batch_size(); }
  bool has_labels(const std::string& array) const override { return sequences_->has_labels(array); }
  void for_each_file(const FileVisitor& visit) const override { sequences_->for_each_file(visit); }
  std::string locate_label(int64_t sample) const override {
    return sequences_->locate_label(sample % sequences_->sample_count());
  }

  Batch read(int64_t batch) const override { return call(batch, true); }
  NamedTensors read_labels(int64_t batch) const override { return call(batch, false).labels; }

 private:
  Batch call(int64_t batch, bool fills_cache) const {
    const int64_t round = batch / sequences_->batch_count();
    Batch whole = sequences_->read(batch % sequences_->batch_count());
    whole.index = batch;
    whole.first_sample += round * sequences_->sample_count();
    if (round == 0) return first_call(decoder_, whole);
    whole = with_two_tokens(decoder_, std::move(whole));
    const int64_t position = choose_position(whole, round - 1);
    return labelled_call(decoder_, whole, position, 1,
                         fills_cache ? filler_->before(whole, position) : NamedTensors());
  }

  // Each round draws from its own stretch of the places where some row has a token after another.
  int64_t choose_position(const Batch& whole, int64_t stretch) const {
    const int64_t length = length_of_tokens(decoder_, whole);
    const Tensor mask = real_tokens(decoder_, whole);
    const std::vector<uint8_t> real =
        mask.defined() ? mask.to_vector<uint8_t>() : std::vector<uint8_t>(length, 1);
    std::vector<int64_t> places;
    for (int64_t place = 1; place < length; ++place) {
      for (int64_t at = place; at < std::ssize(real); at += length) {
        if (real[at] == 0 || real[at - 1] == 0) continue;
        places.push_back(place);
        break;
      }
    }
    if (places.empty()) return length - 1;
    const size_t drawn = random_bits(seed_, whole.index) % places.size();
    return places[(stretch * places.size() + drawn) / later_];
  }

  std::shared_ptr<const Dataset> sequences_;
  DecoderInputs decoder_;
  std::optional<CacheFiller> filler_;
  int64_t later_ = 0;
  uint64_t seed_ = 0;
};

class DecoderTrainingData final : public TrainingData {
 public:
  DecoderTrainingData(std::unique_ptr<const TrainingData> sequences, DecoderInputs decoder)
      : sequences_(std::move(sequences)), decoder_(std::move(decoder)) {}

  Batch read(int64_t epoch, int64_t first, int64_t count) const override {
    return first_call(decoder_, sequences_->read(epoch, first, count));
  }
  std::shared_ptr<const Dataset> in_file_order() const override {
    return std::make_shared<DecoderDataset>(sequences_->in_file_order(), decoder_);
  }
  std::unique_ptr<TrainingData> only(std::vector<int64_t> units) const override {
    return std::make_unique<DecoderTrainingData>(sequences_->only(std::move(units)), decoder_);
  }
  std::unique_ptr<TrainingData> without(std::vector<int64_t> units) const override {
    return std::make_unique<DecoderTrainingData>(sequences_->without(std::move(units)), decoder_);
  }

  int64_t sample_count() const override { return sequences_->sample_count(); }
  int64_t batch_size() const override { return sequences_->batch_size(); }
  int64_t batch_count() const override { return sequences_->batch_count(); }
  int64_t unit_count() const override { return sequences_->unit_count(); }
  Positions batch(int64_t epoch, int64_t index) const override {
    return sequences_->batch(epoch, index);
  }
  std::optional<int64_t> fixed_rows() const override { return sequences_->fixed_rows(); }
  std::string why_indivisible() const override { return sequences_->why_indivisible(); }
  bool has_labels(const std::string& array) const override { return sequences_->has_labels(array); }
  std::string locate_label(int64_t epoch, int64_t position) const override {
    return sequences_->locate_label(epoch, position);
  }
  void for_each_file(const FileVisitor& visit) const override { sequences_->for_each_file(visit); }

 private:
  std::unique_ptr<const TrainingData> sequences_;
  DecoderInputs decoder_;
};

}  // namespace

std::unique_ptr<Dataset> open_dataset_for(const Model& model, const DatasetOptions& options,
                                          DecoderCalls calls) {
  const std::optional<UnfedDecoder> decoder = find_unfed_decoder(model, options);
  if (!decoder) return open_dataset(options, input_specs(model));
  auto data =
      std::make_unique<DecoderDataset>(open_dataset(options, decoder->fed), decoder->inputs);
  const int64_t later =
      calls == DecoderCalls::kAll ? data->add_later_calls(model, options.seed) : 0;
  log_info(fmt::format(
      "{}: the data has no cache, so each sample makes a first call with an empty one{}",
      options.path.string(),
      later == 0 ? ""
                 : fmt::format(", and {} with the model's own", count_of(later, "later call"))));
  return data;
}

std::unique_ptr<TrainingData> open_training_data_for(const Model& model,
                                                     const TrainingDataOptions& options) {
  const std::optional<UnfedDecoder> decoder = find_unfed_decoder(model, options.dataset);
  if (!decoder) return open_training_data(options, input_specs(model));
  return std::make_unique<DecoderTrainingData>(open_training_data(options, decoder->fed),
                                               decoder->inputs);
}

}  // namespace wring
