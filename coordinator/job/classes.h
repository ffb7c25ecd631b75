#pragma once

#include <string>
#include <vector>

#include "coordinator/recipe/recipe.h"

// One numbering of class folders for all the splits of a recipe.
namespace wring {

struct Job;

// The class folders of a split, with those of every split that shares a class with it, in bytewise
// order. It lists folders, and opens no sample.
std::vector<std::string> class_folders_around(const Recipe& recipe, const std::string& split);

// Gives each split that numbering. Call it once the steps are planned, before any split is opened.
void number_classes(Job& job);

// Throws InputError if labels that a metric or a step reads might not be the model's classes. Call
// it once the steps' splits are open. `metrics` are those of the split that measures the result.
void require_settled_classes(const Job& job, const std::string& measured,
                             const std::vector<MetricOptions>& metrics);

}  // namespace wring
