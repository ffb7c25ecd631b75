#include "coordinator/verdict/shared_baseline.h"

namespace wring {
namespace {

// On each rank. Beyond it, the original runs again beside every job's model.
constexpr int64_t kMostKeptBytes = int64_t{256} << 20;

}  // namespace

std::vector<Scores> SharedBaseline::compare(Worker& worker, Candidate original,
                                            const Candidate& compressed, const Dataset* data,
                                            const std::vector<MetricOptions>& metrics) {
  if (data != nullptr) {
    const std::string engine = original.engine != nullptr ? original.engine->name : "";
    if (!outputs_.contains(engine)) {
      outputs_.emplace(engine, worker.predict(original, *data, kMostKeptBytes));
    }
    if (const auto& kept = outputs_.at(engine)) original.predictions = &*kept;
  }
  std::vector<MetricOptions> on_data = metrics;
  std::erase_if(on_data, [](const MetricOptions& metric) { return !metric.command.empty(); });
  std::vector<Scores> scores = worker.evaluate(original, compressed, data, on_data, Margins::kFind);

  for (int64_t at = 0; at < std::ssize(metrics); ++at) {
    const MetricOptions& metric = metrics[at];
    if (metric.command.empty()) continue;
    const auto score = [&](const Candidate& model) {
      return worker.evaluate(model, model, nullptr, {metric}).front().baseline;
    };
    if (!by_command_.contains(metric.command)) by_command_.emplace(metric.command, score(original));
    const double before = by_command_.at(metric.command);
    scores.insert(scores.begin() + at,
                  {before, compressed.model == original.model ? before : score(compressed)});
  }
  return scores;
}

}  // namespace wring
