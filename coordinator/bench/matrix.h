#pragma once

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "coordinator/recipe/recipe.h"

namespace wring {

// One model, by one recipe, with one value of each swept key.
struct Case {
  std::string model;
  std::string recipe;
  std::string settings;           // "calibrator=kl,target=arm"; empty with no sweep
  std::string folder;             // of its result, from the matrix's output folder
  std::vector<Settings> entries;  // each overrides those before it
  std::vector<std::pair<std::string, Settings>> swept;

  std::string name() const;  // "model/recipe/settings"
};

struct Matrix {
  RecipeSource source;  // its overrides apply to every case
  std::filesystem::path output;
  bool is_timed = true;
  std::vector<Case> cases;  // those of one model together, and without the skipped ones
};

// Throws InputError for a mistake in the matrix's own keys. Those of recipes wait for read_case.
Matrix read_matrix(const RecipeSource& source);

struct CaseRecipe {
  Recipe recipe;
  // Equal for cases that show one model the same calibration batches; and the same for evaluation.
  std::string calibration_key;
  std::string evaluation_key;
};

// Throws InputError.
CaseRecipe read_case(const Matrix& matrix, const Case& entry);

// The top level of a matrix's file.
const Key& matrix_key();

}  // namespace wring
