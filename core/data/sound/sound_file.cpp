#include "core/data/sound/sound_file.h"

#include <sndfile.h>
#include <soxr.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <mutex>
#include <numeric>

#include "core/base/arithmetic.h"
#include "core/base/error.h"
#include "core/data/file_bytes.h"
#include "core/data/sound/sound_options.h"

namespace wring {
namespace {

constexpr auto kSoundExtensions = std::to_array<std::string_view>(
    {".wav", ".flac", ".mp3", ".ogg", ".opus", ".oga", ".aiff", ".aif", ".aifc", ".au", ".caf",
     ".sph", ".w64", ".rf64", ".wave", ".m4a", ".aac", ".wma", ".amr"});
constexpr int64_t kFramesAtOnce = 4096;
// libsndfile gives the greatest count for a stream that does not state its length.
constexpr int64_t kMostFrames = int64_t{1} << 40;

}  // namespace

std::span<const std::string_view> sound_extensions() { return kSoundExtensions; }

bool has_sound_extension(const std::filesystem::path& path) {
  return std::ranges::count(kSoundExtensions, lowercase_extension(path)) > 0;
}

SoundFile::SoundFile(const std::filesystem::path& path) : file_(nullptr, sf_close) {
  SF_INFO info{};
  {
    static std::mutex opening;  // libsndfile keeps the cause of a failure in a global
    const std::scoped_lock held(opening);
    file_.reset(sf_open(path.c_str(), SFM_READ, &info));
    if (!file_) {
      throw InputError("the sound cannot be read ({}); convert it to WAV, FLAC, Ogg or MP3",
                       sf_strerror(nullptr));
    }
  }
  frames_ = info.frames;
  channels_ = info.channels;
  rate_ = info.samplerate;
  has_exact_length_ = (info.format & SF_FORMAT_TYPEMASK) != SF_FORMAT_MPEG;
  if (frames_ <= 0) throw InputError("the file holds no sound; remove it");
  if (frames_ > kMostFrames) {
    throw InputError("the file does not state its length; it may be cut short, so save it again");
  }
  if (rate_ < kLowestSampleRate || rate_ > kHighestSampleRate) {
    throw InputError("its sample rate is {}; convert it to one from {} to {}", rate_,
                     kLowestSampleRate, kHighestSampleRate);
  }
}

int64_t SoundFile::length_at(int64_t sample_rate) const {
  return divide_up(frames_ * sample_rate, rate_);
}

std::vector<float> SoundFile::read_mono(int64_t frames) {
  std::vector<float> mono;
  std::vector<float> block(kFramesAtOnce * channels_);
  while (std::ssize(mono) < frames) {
    const int64_t count = sf_readf_float(file_.get(), block.data(),
                                         std::min(kFramesAtOnce, frames - std::ssize(mono)));
    if (count <= 0) break;
    for (int64_t frame = 0; frame < count; ++frame) {
      const auto first = block.begin() + frame * channels_;
      mono.push_back(std::accumulate(first, first + channels_, 0.0) / channels_);
    }
  }
  if (mono.empty() || (has_exact_length_ && std::ssize(mono) < frames)) {
    throw InputError("the sound is damaged: it ends after {} of its {} samples; copy it again",
                     mono.size(), frames_);
  }
  if (!std::ranges::all_of(mono, [](float value) { return std::isfinite(value); })) {
    throw InputError("the sound holds NaN or infinity; remove the file");
  }
  return mono;
}

std::vector<float> SoundFile::read(int64_t sample_rate, std::optional<int64_t> most) {
  // A second more than is needed keeps the resampler's edge out of the result.
  const int64_t needed = most ? divide_up(*most * rate_, sample_rate) + rate_ : frames_;
  std::vector<float> sound = read_mono(std::min(needed, frames_));
  if (sample_rate != rate_) {
    std::vector<float> resampled(divide_up(std::ssize(sound) * sample_rate, rate_));
    const soxr_quality_spec_t quality = soxr_quality_spec(SOXR_HQ, 0);
    const soxr_runtime_spec_t one_thread = soxr_runtime_spec(1);
    static std::mutex resampling;  // soxr shares its tables, with locks only for OpenMP's threads
    const std::scoped_lock held(resampling);
    size_t written = 0;
    if (const soxr_error_t failure = soxr_oneshot(rate_, sample_rate, 1, sound.data(), sound.size(),
                                                  nullptr, resampled.data(), resampled.size(),
                                                  &written, nullptr, &quality, &one_thread)) {
      throw Error("cannot resample from {} to {} Hz: {}", rate_, sample_rate, failure);
    }
    sound = std::move(resampled);
  }
  if (most && std::ssize(sound) > *most) sound.resize(*most);
  return sound;
}

}  // namespace wring
