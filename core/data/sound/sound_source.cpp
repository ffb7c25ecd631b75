#include "core/data/sound/sound_source.h"

#include <algorithm>
#include <cstring>

#include "core/base/context.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "core/data/beside_model.h"
#include "core/data/labels.h"
#include "core/data/padding_masks.h"
#include "core/data/sound/front_end.h"
#include "core/data/sound/sound_file.h"
#include "core/data/sound/sound_list.h"
#include "core/data/sound/vocabulary.h"
#include "core/data/text/text_source.h"
#include "core/data/text_lines.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// Attention over longer sounds takes tens of gigabytes.
constexpr int64_t kLongestSoundSeconds = 180;

// The model's inputs, by what sound gives them.
struct SoundInputs {
  InputSpec signal;
  std::vector<InputSpec> masks;
  std::vector<InputSpec> lengths;
};

bool takes_lengths(const InputSpec& input) {
  return fits({-1}, input) && std::ranges::any_of(words_in_name(input.name), [](const auto& word) {
           return word == "length" || word == "lengths" || word == "len" || word == "lens";
         });
}

SoundInputs sort_sound_inputs(const InputBinding& binding, const DatasetOptions& options) {
  SoundInputs inputs;
  std::vector<std::string> others;
  for (const InputSpec& input : binding.fed()) {
    if (is_padding_mask(input) && fits({-1, -1}, input)) {
      inputs.masks.push_back(input);
    } else if (takes_lengths(input)) {
      inputs.lengths.push_back(input);
    } else {
      inputs.signal = input;
      others.push_back(input.name);
    }
  }
  if (others.size() != 1 || !is_floating(inputs.signal.dtype)) {
    throw InputError(
        "{}: sound feeds one input of floats, its mask and its length, but the model takes {}; "
        "give "
        "the others constants under `inputs:`",
        options.path.string(), others.empty() ? "no such input" : join(others));
  }
  if (!binding.mask_array().empty() || options.inputs.contains(inputs.signal.name)) {
    throw InputError("{}: `mask` or `inputs` names an array, but sound files have none; remove it",
                     options.path.string());
  }
  return inputs;
}

// Where a model's input has its positions and its bands. Its other axes but the first are 1.
class SignalLayout {
 public:
  SignalLayout(const InputSpec& input, const FrontEnd& front, const std::string& origin)
      : width_(front.width) {
    const std::optional<int64_t> own = front.window ? std::optional(front.length(0)) : std::nullopt;
    for (const bool is_time_last : {front.is_time_last, !front.is_time_last}) {
      for (const bool has_channel : {false, true}) {
        is_time_last_ = is_time_last || width_ == 0;
        has_channel_ = has_channel;
        const Shape shape = shape_of(-1, own.value_or(-1));
        if (!fits(shape, input) ||
            (is_open_at_bands(input) && is_time_last != front.is_time_last)) {
          continue;
        }
        const int64_t declared = input.shape ? *(input.shape->end() - (is_time_last_ ? 1 : 2)) : -1;
        fixed_length_ = declared > 0 ? declared : own;
        return;
      }
    }
    is_time_last_ = front.is_time_last || width_ == 0;
    has_channel_ = false;
    throw InputError(
        "{}: the sounds become {} of shape {}, but the model's input '{}' takes {}; put the "
        "model's "
        "own preprocessor_config.json beside it, or save its inputs as .npz",
        origin, front.title, to_string(shape_of(-1, own.value_or(-1))), input.name,
        to_string(*input.shape));
  }

  std::optional<int64_t> fixed_length() const { return fixed_length_; }

  // `rows` is [samples, positions] or [samples, positions, width].
  Tensor arrange(const Tensor& rows) const {
    return reshape(row_major(width_ > 0 && is_time_last_ ? swap_axes(rows, 1, 2) : rows),
                   shape_of(rows.dim(0), rows.dim(1)));
  }

 private:
  Shape shape_of(int64_t samples, int64_t positions) const {
    Shape shape{samples};
    if (has_channel_) shape.push_back(1);
    if (width_ > 0 && is_time_last_) shape.push_back(width_);
    shape.push_back(positions);
    if (!is_time_last_) shape.push_back(width_);
    return shape;
  }

  // An axis of any size is no evidence for another order than the extractor's.
  bool is_open_at_bands(const InputSpec& input) const {
    return width_ > 0 && input.shape && *(input.shape->end() - (is_time_last_ ? 2 : 1)) < 0;
  }

  int64_t width_;
  bool is_time_last_ = true;
  bool has_channel_ = false;
  std::optional<int64_t> fixed_length_;
};

// uint8 [texts, bytes], filled up with zeros.
Tensor rows_of_bytes(const std::vector<std::string>& texts) {
  size_t width = 1;
  for (const std::string& text : texts) width = std::max(width, text.size());
  std::vector<uint8_t> bytes(texts.size() * width);
  for (size_t row = 0; row < texts.size(); ++row) {
    std::memcpy(&bytes[row * width], texts[row].data(), texts[row].size());
  }
  return Tensor::of({std::ssize(texts), static_cast<int64_t>(width)}, bytes);
}

class SoundSource final : public SampleSource {
 public:
  SoundSource(const InputBinding& binding, const DatasetOptions& options)
      : origin_(options.path.string()),
        inputs_(sort_sound_inputs(binding, options)),
        front_(make_front_end(options)),
        layout_(inputs_.signal, front_, origin_),
        entries_(list_sounds(options)),
        has_numbers_(std::ranges::all_of(entries_, [](const SoundEntry& entry) {
          return entry.transcript && parse_number(*entry.transcript);
        })) {
    // A front end that cuts its sounds is no CTC model's.
    if (entries_[0].transcript && !has_numbers_ && !front_.window) {
      const Vocabulary vocabulary = read_vocabulary(options);
      if (!vocabulary.spellings.empty()) spellings_ = rows_of_bytes(vocabulary.spellings);
      shared_files_ = vocabulary.files;
    }
    if (!front_.config.empty()) shared_files_.push_back(front_.config);
    log_info(
        fmt::format("{}: {}, each read as {} at {} Hz{}", origin_, count_of(count(), "sound"),
                    front_.title, front_.sample_rate,
                    layout_.fixed_length() ? ", and cut or padded to the model's length" : ""));
  }

  int64_t count() const override { return std::ssize(entries_); }

  std::map<std::string, std::optional<int64_t>> sample_sizes() const override {
    std::optional<int64_t> size = layout_.fixed_length();
    if (size) *size *= std::max<int64_t>(front_.width, 1);
    return {{inputs_.signal.name, size}};
  }

  void check(SampleIndices samples) const override {
    std::vector<int64_t> lengths;
    for (const int64_t sample : samples) {
      in_context(name(sample), [&] { lengths.push_back(front_.length(checked_length(sample))); });
      require_one_length(samples[0], lengths[0], sample, lengths.back());
    }
  }

  NamedTensors read_inputs(SampleIndices samples, Jitters /*jitters*/) const override {
    std::vector<Features> features;
    int64_t longest = 0;
    for (const int64_t sample : samples) {
      in_context(name(sample), [&] { features.push_back(extract(sample)); });
      longest = std::max(longest, features.back().values.dim(0));
      require_one_length(samples[0], features[0].values.dim(0), sample,
                         features.back().values.dim(0));
    }
    const int64_t length = layout_.fixed_length().value_or(longest);
    Tensors rows;
    std::vector<int64_t> real_lengths;
    std::vector<uint8_t> mask;
    for (const auto& [values, real_length] : features) {
      const Shape before(values.rank(), 0);
      Shape after = before;
      after[0] = length - values.dim(0);
      rows.push_back(
          unsqueeze(pad(values, before, after, Tensor::scalar<float>(front_.padding_value)), 0));
      real_lengths.push_back(std::min(real_length, length));
      mask.resize(mask.size() + real_lengths.back(), 1);
      mask.resize(rows.size() * length, 0);
    }
    NamedTensors tensors{
        {inputs_.signal.name, cast(layout_.arrange(concatenate(rows, 0)), inputs_.signal.dtype)}};
    for (const InputSpec& input : inputs_.masks) {
      tensors[input.name] = cast(Tensor::of({std::ssize(rows), length}, mask), input.dtype);
    }
    for (const InputSpec& input : inputs_.lengths) {
      tensors[input.name] = cast(Tensor::of(real_lengths), input.dtype);
    }
    return tensors;
  }

  bool has_labels(const std::string& array) const override {
    return array == kSoundSeconds || (array == kLabels && entries_[0].transcript) ||
           (array == kVocabulary && spellings_.defined());
  }

  NamedTensors read_labels(SampleIndices samples, Jitters /*jitters*/) const override {
    std::vector<double> seconds;
    std::vector<std::string> texts;
    std::vector<double> numbers;
    for (const int64_t sample : samples) {
      in_context(name(sample), [&] { seconds.push_back(in_seconds(checked_length(sample))); });
      texts.push_back(entries_[sample].transcript.value_or(""));
      if (has_numbers_) numbers.push_back(*parse_number(texts.back()));
    }
    NamedTensors tensors{{kSoundSeconds, Tensor::of(seconds)}};
    if (has_labels(kLabels)) {
      const auto is_whole = [](double number) { return number == std::floor(number); };
      tensors[kLabels] = has_numbers_
                             ? written_labels(numbers, std::ranges::all_of(numbers, is_whole))
                             : rows_of_bytes(texts);
    }
    if (spellings_.defined()) {
      tensors[kVocabulary] = broadcast_to(
          unsqueeze(spellings_, 0), {std::ssize(samples), spellings_.dim(0), spellings_.dim(1)});
    }
    return tensors;
  }

  std::string locate_label(int64_t sample) const override { return entries_[sample].where; }

  // `limit` may leave out any sample, so each speaks for the files that all depend on.
  void for_each_file(int64_t sample, const FileVisitor& visit) const override {
    visit(entries_[sample].file, entries_[sample].transcript.value_or(""));
    for (const std::filesystem::path& file : shared_files_) visit(file, "");
  }

 private:
  std::string name(int64_t sample) const { return entries_[sample].file.string(); }
  double in_seconds(int64_t samples) const {
    return static_cast<double>(samples) / front_.sample_rate;
  }

  // Of a waveform, the part that a model of a fixed length reads is normalized by itself.
  std::optional<int64_t> most_samples() const {
    return front_.width == 0 ? layout_.fixed_length() : front_.window;
  }

  // Throws InputError for a length that the model cannot take.
  void require_usable_length(int64_t samples) const {
    if (samples < front_.fewest_samples) {
      throw InputError("the sound lasts {:.3f} s, which is too short for a frame; remove it",
                       in_seconds(samples));
    }
    if (!most_samples() && samples > kLongestSoundSeconds * front_.sample_rate) {
      throw InputError("the sound lasts {:.0f} s, and the limit is {}; cut it into utterances",
                       in_seconds(samples), kLongestSoundSeconds);
    }
    if (spellings_.defined() &&
        front_.length(samples) > layout_.fixed_length().value_or(INT64_MAX)) {
      throw InputError(
          "the sound lasts {:.2f} s, so the model's fixed length would cut off part of what its "
          "transcript says; leave it out, or export the model with a dynamic length",
          in_seconds(samples));
    }
  }

  int64_t checked_length(int64_t sample) const {
    const int64_t samples = SoundFile(entries_[sample].file).length_at(front_.sample_rate);
    require_usable_length(samples);
    return samples;
  }

  Features extract(int64_t sample) const {
    SoundFile file(entries_[sample].file);
    require_usable_length(file.length_at(front_.sample_rate));
    std::vector<float> sound = file.read(front_.sample_rate, most_samples());
    require_usable_length(std::ssize(sound));
    return front_.extract(std::move(sound));
  }

  // Padding changes what a model makes of a sound, unless a mask marks it.
  void require_one_length(int64_t first, int64_t its_length, int64_t sample, int64_t length) const {
    if (length == its_length || layout_.fixed_length() || !inputs_.masks.empty()) return;
    throw InputError(
        "{}: the sound is not as long as {} in its batch, and the model takes no attention_mask; "
        "set batch_size to 1",
        name(sample), name(first));
  }

  std::string origin_;
  SoundInputs inputs_;
  FrontEnd front_;
  SignalLayout layout_;
  std::vector<SoundEntry> entries_;
  bool has_numbers_;  // classes or values, in the place of transcripts
  Tensor spellings_;
  std::vector<std::filesystem::path> shared_files_;
};

}  // namespace

bool is_sound(const DatasetOptions& options, const std::vector<InputSpec>& inputs) {
  const bool is_asked_for = options.preprocess.sound.any();
  const bool may_take_images = std::ranges::any_of(
      inputs, [](const InputSpec& input) { return input.shape && input.shape->size() == 4; });
  if (!is_asked_for && may_take_images && find_preprocessor_config(options.text.model).empty()) {
    return false;
  }
  std::error_code ignored;
  if (!std::filesystem::exists(options.path, ignored) || takes_tokens(options, inputs) ||
      holds_arrays(options.path)) {
    return false;
  }
  if (is_asked_for) return true;
  const bool seems_so = seems_to_hold_sounds(options.path);
  return may_take_images ? seems_so && !find_sound_config(options).empty()
                         : seems_so || !find_sound_config(options).empty();
}

SampleSet open_sounds(const DatasetOptions& options, const std::vector<InputSpec>& inputs) {
  if (options.text.sequence_length || options.text.field || options.label_order) {
    throw InputError(
        "{}: `sequence_length`, `field` and `label_order` are not for sound; remove them",
        options.path.string());
  }
  InputBinding binding(options, inputs);
  auto source = std::make_unique<SoundSource>(binding, options);
  return {std::move(source), std::move(binding), options};
}

}  // namespace wring
