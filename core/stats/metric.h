#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace wring {

// One entry of a recipe's `evaluate` or `metrics`.
struct MetricOptions {
  std::string name;
  // Empty: the first output; for `sqnr`, all floating outputs together.
  std::string output;
  // The array of labels. `perplexity` shifts it by one position, so it may be the input itself.
  std::string labels = "labels";
  std::optional<int64_t> ignore_label;  // counts in no figure
  int64_t label_offset = 0;             // added to each label, for models with a background class
  std::vector<std::string> command;     // of `command`: the program and its arguments
  bool higher_is_better = true;         // of `command`
  std::string box_format = "auto";      // of `map`: auto, yolo, yolov5 or decoded
};

// What the coordinator must know of a metric to check a recipe and to read a result.
struct MetricTraits {
  bool needs_labels;
  bool higher_is_better;
  // What the original model scores against itself, for metrics that need no labels. Infinite for
  // `sqnr`, which therefore has no drop.
  std::optional<double> perfect;
};

std::vector<std::string> metric_names();
MetricTraits metric_traits(const MetricOptions& options);

}  // namespace wring
