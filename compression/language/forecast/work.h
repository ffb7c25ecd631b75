#pragma once

#include "compression/language/own_text.h"
#include "core/files/language/architecture.h"
#include "quant/pack/packing_plan.h"

// Counts what packing and evaluating a language model will take on CPUs, from sizes alone. All are
// collectives. bench/forecast.py compares them with runs.
namespace wring {

// Some batches of tokens, taken to be alike.
struct TextSize {
  // As its first batch. `text` may be null.
  static TextSize of(const Dataset* text);

  int64_t tokens = 0;
  int64_t batches = 0;
  int64_t length = 0;  // of a sequence
};

// `model` is as `layers` were planned for, and has an architecture. `passes` go through the whole
// of it first.
Forecast forecast_packing(const Model& model, const std::vector<LayerToPack>& layers, int passes,
                          OwnTextAmount own_text, const StepContext& context);

// Of writing so many tokens.
Forecast forecast_own_text(const language::Architecture& model, int64_t tokens, Worker& worker);

// Of the original and a result, on `text`.
Forecast forecast_evaluation(const language::Architecture& model, TextSize text, Worker& worker);

}  // namespace wring
