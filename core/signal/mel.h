#pragma once

#include <cstdint>
#include <span>
#include <vector>

// Mel spectrograms, as librosa and Kaldi define them.
namespace wring {

enum class MelStyle : uint8_t {
  // Frames are centred on multiples of the hop, with the signal reflected at its ends. The window
  // is periodic, and bands have equal areas on Slaney's scale.
  kLibrosa,
  // Frames lie within the signal, lose their mean and are pre-emphasized. The window is symmetric,
  // and bands have equal heights on Kaldi's scale.
  kKaldi,
};

struct MelOptions {
  MelStyle style = MelStyle::kLibrosa;
  int64_t sample_rate = 16000;
  int64_t frame_length = 400;
  int64_t hop_length = 160;
  int64_t fft_length = 400;  // at least a frame
  double window_power = 1;   // of Hann's window; Povey's is 0.85
  int64_t bands = 80;
  double lowest_hertz = 0;
  double highest_hertz = 8000;
};

// Threads may share it.
class MelSpectrogram {
 public:
  explicit MelSpectrogram(const MelOptions& options);

  const MelOptions& options() const { return options_; }
  int64_t frame_count(int64_t samples) const;
  // Row-major [frames, bands].
  std::vector<double> power(std::span<const float> signal) const;

 private:
  struct Band {
    size_t first_bin = 0;
    std::vector<double> weights;
  };

  void read_frame(std::span<const float> signal, int64_t index, std::span<double> frame) const;

  MelOptions options_;
  std::vector<double> window_;
  std::vector<Band> bands_;
};

}  // namespace wring
