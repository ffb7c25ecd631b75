#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace wring {

class Team;
struct ModelFile;

enum class ExitStatus : uint8_t {
  kDone = 0,
  kFailed = 1,
  kBadInput = 2,
  kGateMissed = 3,
  kInterrupted = 75
};

// Reads the command line and does what it says, on every rank. Rank 0 prints any error.
ExitStatus run_command_line(int argc, const char* const* argv);

struct RecipeArguments {
  std::string file;
  std::vector<std::string> overrides;
  std::string output;
  bool is_fresh = false;
};

// Collectives, to be called inside Team::guard. Rank 0 prints the result.
ExitStatus run_recipe(Team& team, const RecipeArguments& arguments);
void check_recipe(Team& team, const RecipeArguments& arguments);
ExitStatus run_matrix(Team& team, const RecipeArguments& arguments);
ExitStatus check_matrix(Team& team, const RecipeArguments& arguments);

// These are for one rank.
// `data` may be empty. If the recipe would not run, it is printed all the same, and then the cause
// is thrown.
void print_first_recipe(const std::string& model_name, const std::filesystem::path& data);
std::string describe_model(const ModelFile& file);
void predict(const ModelFile& file, const std::filesystem::path& input_path,
             const std::filesystem::path& output_path, const std::string& device, int threads);
// `output` is an .onnx file, or a Paddle model's program, prefix or folder.
void convert(const ModelFile& input, const std::filesystem::path& output,
             const std::filesystem::path& output_params);

}  // namespace wring
