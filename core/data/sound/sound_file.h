#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

struct sf_private_tag;

namespace wring {

// With their dots, in lower case. The last few are of formats that cannot be read.
std::span<const std::string_view> sound_extensions();
bool has_sound_extension(const std::filesystem::path& path);

// An open file in any format that libsndfile knows by its content. Faults are InputErrors, to which
// the caller adds the file's name.
class SoundFile {
 public:
  explicit SoundFile(const std::filesystem::path& path);

  // How many samples read() gives, by the header.
  int64_t length_at(int64_t sample_rate) const;

  // The mean of the channels, with full scale at 1, as librosa's `load` gives it. With `most`, only
  // as much of the file is decoded as gives that many samples. Call it once.
  std::vector<float> read(int64_t sample_rate, std::optional<int64_t> most = {});

 private:
  std::vector<float> read_mono(int64_t frames);

  std::unique_ptr<sf_private_tag, int (*)(sf_private_tag*)> file_;
  int64_t frames_ = 0;
  int64_t channels_ = 0;
  int64_t rate_ = 0;
  bool has_exact_length_ = true;
};

}  // namespace wring
