#include "core/data/sound/front_end.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "core/base/context.h"
#include "core/base/text.h"
#include "core/data/beside_model.h"
#include "core/signal/mel.h"

namespace wring {
namespace {

using nlohmann::json;

constexpr int64_t kUsualSampleRate = 16000;
constexpr int64_t kMostBands = 1024;
constexpr double kLeastVariance = 1e-7;

int64_t whole_setting(const json& config, const char* key, int64_t usual, int64_t least,
                      int64_t most) {
  const double value = config.value(key, static_cast<double>(usual));
  if (value >= least && value <= most && value == std::floor(value)) return value;
  throw InputError("'{}' is {}; it must be a whole number from {} to {}", key, value, least, most);
}

struct Standardizing {
  bool centres = true;
  bool scales = true;
  double added_variance = 0;
  int64_t lost_freedom = 0;
};

// Each column of row-major `values`, over its rows.
template <typename T>
void standardize(std::vector<T>& values, size_t columns, const Standardizing& how) {
  const int64_t rows = values.size() / columns;
  for (size_t column = 0; column < columns; ++column) {
    double mean = 0;
    double squares = 0;
    for (size_t at = column; at < values.size(); at += columns) mean += values[at];
    mean /= rows;
    for (size_t at = column; at < values.size(); at += columns) {
      squares += std::pow(values[at] - mean, 2);
    }
    const double variance = squares / (rows - how.lost_freedom) + how.added_variance;
    const double deviation = how.scales && variance > 0 ? std::sqrt(variance) : 1;
    for (size_t at = column; at < values.size(); at += columns) {
      values[at] = (values[at] - (how.centres ? mean : 0)) / deviation;
    }
  }
}

Features in_rows(const std::vector<double>& values, int64_t width, int64_t real_length) {
  return {Tensor::of({std::ssize(values) / width, width},
                     std::vector<float>(values.begin(), values.end())),
          real_length};
}

void set_waveform(bool normalizes, FrontEnd& front) {
  front.title = normalizes ? "a normalized waveform" : "a waveform";
  front.length = std::identity();
  front.extract = [normalizes](std::vector<float> sound) {
    if (normalizes) standardize(sound, 1, {.added_variance = kLeastVariance});
    return Features{Tensor::of(sound), std::ssize(sound)};
  };
}

void set_wav2vec2(const json& config, FrontEnd& front) {
  set_waveform(config.value("do_normalize", true), front);
}

void set_whisper(const json& config, FrontEnd& front) {
  constexpr double kDecadesKept = 8;
  const int64_t frame = whole_setting(config, "n_fft", 400, 16, 1 << 14);
  const int64_t hop = whole_setting(config, "hop_length", 160, 16, 1000);
  const int64_t bands = whole_setting(config, "feature_size", 80, 1, kMostBands);
  const int64_t samples = whole_setting(config, "chunk_length", 30, 1, 600) * front.sample_rate;
  const MelSpectrogram mel({.sample_rate = front.sample_rate,
                            .frame_length = frame,
                            .hop_length = hop,
                            .fft_length = frame,
                            .bands = bands});
  const int64_t frames = mel.frame_count(samples) - 1;
  front.title = "Whisper's log-mel spectrogram";
  front.width = bands;
  front.is_time_last = true;
  front.window = samples;
  front.length = [frames](int64_t /*samples*/) { return frames; };
  front.extract = [=, silence = front.padding_value](std::vector<float> sound) {
    const int64_t real_length = std::min(frames, (std::ssize(sound) + hop - 1) / hop);
    sound.resize(samples, silence);
    std::vector<double> values = mel.power(sound);
    values.resize(frames * bands);
    for (double& value : values) value = std::log10(std::max(value, 1e-10));
    const double floor = std::ranges::max(values) - kDecadesKept;
    for (double& value : values) value = (std::max(value, floor) + 4) / 4;
    return in_rows(values, bands, real_length);
  };
}

// Kaldi's log filter bank: frames of 25 ms, every 10 ms.
class FilterBank {
 public:
  FilterBank(int64_t sample_rate, int64_t bands, double window_power, double full_scale)
      : mel_({.style = MelStyle::kKaldi,
              .fft_length = 512,
              .window_power = window_power,
              .bands = bands,
              .lowest_hertz = 20}),
        gain_(full_scale * full_scale) {
    if (sample_rate == kUsualSampleRate) return;
    throw InputError(
        "'sampling_rate' is {}, and at any rate but {} this extractor's result depends on what is "
        "installed; save the features as .npz",
        sample_rate, kUsualSampleRate);
  }

  int64_t frame_count(int64_t samples) const { return mel_.frame_count(samples); }
  int64_t samples_for(int64_t frames) const {
    return mel_.options().frame_length + (frames - 1) * mel_.options().hop_length;
  }
  std::vector<double> operator()(std::span<const float> sound) const {
    std::vector<double> values = mel_.power(sound);
    for (double& value : values) {
      value = std::log(std::max<double>(gain_ * value, std::numeric_limits<float>::epsilon()));
    }
    return values;
  }

 private:
  MelSpectrogram mel_;
  double gain_;
};

FilterBank filter_bank_of_integers(const FrontEnd& front, int64_t bands) {
  constexpr double kPoveyPower = 0.85;
  return {front.sample_rate, bands, kPoveyPower, 1 << 15};
}

void set_spectrogram_transformer(const json& config, FrontEnd& front) {
  const int64_t bands = whole_setting(config, "num_mel_bins", 128, 1, kMostBands);
  const int64_t frames = whole_setting(config, "max_length", 1024, 1, 1 << 16);
  const bool normalizes = config.value("do_normalize", true);
  const double mean = normalizes ? config.value("mean", -4.2677393) : 0;
  const double spread = normalizes ? 2 * config.value("std", 4.5689974) : 1;
  const FilterBank bank(front.sample_rate, bands, 1, 1);
  front.title = "AST's log-mel spectrogram";
  front.width = bands;
  front.fewest_samples = bank.samples_for(1);
  front.window = bank.samples_for(frames);
  front.length = [frames](int64_t /*samples*/) { return frames; };
  front.extract = [=](const std::vector<float>& sound) {
    std::vector<double> values = bank(sound);
    const int64_t real_length = std::ssize(values) / bands;
    values.resize(frames * bands);
    for (double& value : values) value = (value - mean) / spread;
    return in_rows(values, bands, real_length);
  };
}

void set_speech_to_text(const json& config, FrontEnd& front) {
  const int64_t bands = whole_setting(config, "num_mel_bins", 80, 1, kMostBands);
  const bool normalizes = config.value("do_ceptral_normalize", true);
  const Standardizing how{normalizes && config.value("normalize_means", true),
                          normalizes && config.value("normalize_vars", true)};
  const FilterBank bank = filter_bank_of_integers(front, bands);
  front.title = "Speech2Text's log-mel spectrogram";
  front.width = bands;
  front.fewest_samples = bank.samples_for(1);
  front.length = [bank](int64_t samples) { return bank.frame_count(samples); };
  front.extract = [=](const std::vector<float>& sound) {
    std::vector<double> values = bank(sound);
    standardize(values, bands, how);
    return in_rows(values, bands, std::ssize(values) / bands);
  };
}

// Frames are padded to an even number, and then stacked by `stride`. A position is real if its
// second frame is.
void set_seamless(const json& config, FrontEnd& front) {
  const int64_t bands = whole_setting(config, "num_mel_bins", 80, 1, kMostBands);
  const int64_t stride = whole_setting(config, "stride", 2, 2, 16);
  const FilterBank bank = filter_bank_of_integers(front, bands);
  const auto positions = [stride](int64_t frames) { return (frames + frames % 2) / stride; };
  front.title = "SeamlessM4T's stacked log-mel spectrogram";
  front.width = bands * stride;
  front.fewest_samples = bank.samples_for(stride);
  front.length = [=](int64_t samples) { return positions(bank.frame_count(samples)); };
  front.extract = [=, filling = front.padding_value](const std::vector<float>& sound) {
    std::vector<double> values = bank(sound);
    const int64_t frames = std::ssize(values) / bands;
    standardize(values, bands, {.added_variance = kLeastVariance, .lost_freedom = 1});
    values.resize(positions(frames) * stride * bands, filling);
    return in_rows(values, bands * stride,
                   std::min(positions(frames), (frames + stride - 2) / stride));
  };
}

void follow_config(json config, const SoundOptions& given, FrontEnd& front) {
  static const std::map<std::string, void (*)(const json&, FrontEnd&)> kExtractors{
      {"ASTFeatureExtractor", set_spectrogram_transformer},
      {"SeamlessM4TFeatureExtractor", set_seamless},
      {"Speech2TextFeatureExtractor", set_speech_to_text},
      {"Wav2Vec2FeatureExtractor", set_wav2vec2},
      {"WhisperFeatureExtractor", set_whisper}};
  // The oldest configs name no type.
  const bool is_waveform = config.value("feature_size", 0) == 1 && !config.contains("num_mel_bins");
  const std::string type =
      config.value("feature_extractor_type", is_waveform ? "Wav2Vec2FeatureExtractor" : "");
  const auto extractor = kExtractors.find(type);
  if (extractor == kExtractors.end()) {
    std::vector<std::string> known;
    known.reserve(kExtractors.size());
    for (const auto& [name, set] : kExtractors) known.push_back(name);
    throw InputError(
        "its 'feature_extractor_type' is '{}', and wring has only {}; save the features as .npz",
        type, join(known));
  }
  front.sample_rate = whole_setting(config, "sampling_rate", kUsualSampleRate, kLowestSampleRate,
                                    kHighestSampleRate);
  if (given.sample_rate.value_or(front.sample_rate) != front.sample_rate) {
    throw InputError(
        "the model takes {} Hz, but `sample_rate` is {}; leave that key out, since it is the "
        "model's rate, and files at any other are resampled",
        front.sample_rate, *given.sample_rate);
  }
  if (given.normalize) {
    if (extractor->second != set_wav2vec2) {
      throw InputError("`normalize` is for waveforms, and this gives a spectrogram; remove it");
    }
    config["do_normalize"] = *given.normalize;
  }
  front.padding_value = config.value("padding_value", 0.0);
  extractor->second(config, front);
}

json read_sound_config(const std::filesystem::path& file) {
  return read_preprocessor_config(file, "feature_extractor");
}

}  // namespace

std::filesystem::path find_sound_config(const DatasetOptions& options) {
  if (!options.preprocess.sound.config.empty()) return options.preprocess.sound.config;
  const std::filesystem::path file = find_preprocessor_config(options.text.model);
  return !file.empty() && read_sound_config(file).contains("sampling_rate") ? file : "";
}

FrontEnd make_front_end(const DatasetOptions& options) {
  const SoundOptions& given = options.preprocess.sound;
  FrontEnd front{.config = find_sound_config(options)};
  if (front.config.empty()) {
    if (!given.sample_rate) {
      throw InputError(
          "{}: the model's sample rate is not known; put its preprocessor_config.json beside it, "
          "or "
          "for a model that takes a waveform write `preprocess: {{sample_rate: 16000}}`, with its "
          "own rate",
          options.path.string());
    }
    front.sample_rate = *given.sample_rate;
    set_waveform(given.normalize.value_or(false), front);
    return front;
  }
  const json config = read_sound_config(front.config);
  in_context(front.config.string(), [&] {
    try {
      follow_config(config, given, front);
    } catch (const json::exception& error) {
      throw InputError("a value has the wrong type ({}); copy the model's own file", error.what());
    }
  });
  return front;
}

}  // namespace wring
