#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

// The files in an output folder's checkpoints/, each named by its kind and a number.
namespace wring {

inline constexpr const char* kStepKind = "step";
inline constexpr const char* kProgressKind = "progress";
inline constexpr const char* kResultKind = "result";

std::filesystem::path checkpoint_path(const std::filesystem::path& folder, const std::string& kind,
                                      int64_t number);
// Of the files of one kind, from the greatest down.
std::vector<int64_t> checkpoint_numbers(const std::filesystem::path& folder,
                                        const std::string& kind);
// All but the last `spared`.
void remove_checkpoints(const std::filesystem::path& folder, const std::string& kind,
                        size_t spared = 0);

// These take the output folder. The first throws InputError if a file that is no checkpoint has the
// name of one.
void require_only_own_checkpoints(const std::filesystem::path& output);
void discard_checkpoints(const std::filesystem::path& output);

}  // namespace wring
