#include "coordinator/report/report.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "compression/quantize/layer_sensitivity.h"
#include "coordinator/output/output_folder.h"
#include "coordinator/report/advice.h"
#include "coordinator/report/runtime_text.h"
#include "core/base/text.h"

namespace wring {
namespace {

// It writes NaN and infinity as null.
using Json = nlohmann::ordered_json;

constexpr int kReportFormat = 1;

template <typename T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json metric_json(const MetricResult& result) {
  const MetricOptions& options = result.entry.options;
  return {{"name", options.name},
          {"output", options.output.empty() ? Json() : Json(options.output)},
          {"baseline", result.scores.baseline},
          {"compressed", result.scores.compressed},
          {"drop", result.drop},
          {"drop_interval", or_null(result.interval)},
          {"higher_is_better", metric_traits(options).higher_is_better},
          {"max_drop", or_null(result.entry.max_drop)},
          {"max_relative_drop", or_null(result.entry.max_relative_drop)},
          {"at_least", or_null(result.entry.at_least)},
          {"at_most", or_null(result.entry.at_most)},
          {"default_gate", result.passed && result.entry.has_default_gate},
          {"passed", or_null(result.passed)},
          {"conclusive",
           result.allowed_drop && result.interval ? Json(!result.gate_is_in_interval) : Json()}};
}

Json training_json(const TrainingLog& log) {
  Json curve = Json::array();
  for (const CurvePoint& point : log.curve) {
    Json terms = Json::object();
    for (const auto& [name, value] : point.terms) terms[name] = value;
    curve.push_back({{"iteration", point.iteration},
                     {"epoch", point.epoch},
                     {"learning_rate", point.learning_rate},
                     {"loss", or_null(point.loss)},
                     {"terms", terms},
                     {"metric", or_null(point.metric)}});
  }
  return {{"iterations", log.iterations},
          {"kept_iteration", log.kept_iteration},
          {"failure", log.failure.empty() ? Json() : Json(log.failure)},
          {"metric", log.metric.empty() ? Json() : Json(log.metric)},
          {"curve", curve}};
}

struct CellJson {
  Json operator()(std::monostate /*empty*/) const { return {}; }
  Json operator()(const auto& value) const { return value; }
};

Json table_json(const OutcomeTable& table) {
  Json rows = Json::array();
  for (const std::vector<OutcomeTable::Cell>& cells : table.rows) {
    Json& row = rows.emplace_back(Json::object());
    for (size_t column = 0; column < cells.size(); ++column) {
      row[table.columns.at(column)] = std::visit(CellJson(), cells[column]);
    }
  }
  return rows;
}

Json sqnr_json(const std::optional<double>& noise) {
  return noise ? Json(decibels(*noise)) : Json();
}

Json step_json(const StepRecord& step, const ModelCost& cost) {
  Json layers = Json::array();
  for (const LayerOutcome& layer : step.outcome.layers) {
    layers.push_back({{"name", layer.name},
                      {"op", layer.op},
                      {"compressed", layer.compressed},
                      {"detail", layer.detail},
                      {"input_sqnr_db", sqnr_json(layer.input_noise)},
                      {"weight_sqnr_db", sqnr_json(layer.weight_noise)}});
  }
  Json tensors = Json::array();
  for (const TensorOutcome& tensor : step.outcome.tensors) {
    const std::optional<ValueProfile>& profile = tensor.profile;
    tensors.push_back({{"name", tensor.name},
                       {"observed_min", tensor.observed_min},
                       {"observed_max", tensor.observed_max},
                       {"scale", tensor.scale},
                       {"zero_point", tensor.zero_point},
                       {"non_finite", tensor.non_finite},
                       {"thresholds", {tensor.low, tensor.high}},
                       {"clipped", profile ? Json(profile->clipped) : Json()},
                       {"sqnr_db", profile ? sqnr_json(profile->noise) : Json()},
                       {"histogram", profile ? Json(profile->counts) : Json()}});
  }
  Json tables = Json::object();
  for (const OutcomeTable& table : step.outcome.tables) tables[table.name] = table_json(table);
  return {{"kind", step.kind},
          {"name", step.name},
          {"seconds", step.seconds},
          {"reused", step.is_reused},
          {"summary", describe_outcome(step.outcome)},
          {"missed", step.outcome.missed.empty() ? Json() : Json(step.outcome.missed)},
          {"weight_bytes", cost.weight_bytes},
          {"macs", cost.multiply_adds},
          {"layers", layers},
          {"tensors", tensors},
          {"tables", tables},
          {"training", step.outcome.training ? training_json(*step.outcome.training) : Json()}};
}

Json diagnosis_json(const Diagnosis& diagnosis) {
  Json layers = Json::array();
  for (const auto& [name, harm] : diagnosis.worst_layers) {
    layers.push_back({{"name", name}, {"harm", harm}});
  }
  return {{"worst_layers", layers}, {"remedies", diagnosis.remedies}};
}

Json pair_json(const BeforeAndAfter& pair) {
  return {{"baseline", pair.baseline}, {"compressed", pair.compressed}};
}

Json runtime_json(const RuntimeAccount& runtime) {
  const std::optional<Speeds>& speeds = runtime.speeds;
  const auto of_both = [&](double ModelSpeed::* figure, double unit) {
    return Json{
        {"baseline", speeds && speeds->baseline ? Json(*speeds->baseline.*figure * unit) : Json()},
        {"compressed", speeds ? Json(speeds->compressed.*figure * unit) : Json()}};
  };
  Json layers = Json::array();
  for (const auto& [name, kernel, is_integer] : runtime.layers) {
    layers.push_back({{"name", name}, {"kernel", kernel}, {"integer", is_integer}});
  }
  const std::optional<SimulationCheck>& check = runtime.check;
  return {{"name", runtime.version.empty() ? "simulated" : "onnxruntime"},
          {"version", runtime.version.empty() ? Json() : Json(runtime.version)},
          {"simulated", runtime.why_simulated.empty() ? Json() : Json(runtime.why_simulated)},
          {"fault", text_or_null(runtime.fault)},
          {"latency_ms", of_both(&ModelSpeed::latency_seconds, 1000)},
          {"samples_per_second", of_both(&ModelSpeed::samples_per_second, 1)},
          {"batch_size", speeds ? Json(speeds->batch_size) : Json()},
          {"threads", speeds ? Json(speeds->threads) : Json()},
          {"slower", speed_up(runtime) ? Json(is_slower(runtime)) : Json()},
          {"layers", layers},
          {"layers_fused_ahead", runtime.layers_fused_ahead},
          {"check", check ? Json{{"samples", check->samples},
                                 {"sqnr_db", check->measured_db},
                                 {"simulated_sqnr_db", check->simulated_db}}
                          : Json()}};
}

Json timings_json(const Timings& timings) {
  return {{"checks", timings.checks},
          {"steps", timings.steps},
          {"writing", timings.writing},
          {"evaluation", timings.evaluation},
          {"total", timings.total}};
}

std::string describe_interval(const MetricResult& result) {
  if (!result.interval) return "";
  return format_score(result.interval->front()) + " to " + format_score(result.interval->back());
}

std::vector<std::string> metric_row(const MetricResult& result) {
  const std::string name = describe_metric(result.entry);
  std::vector<std::string> row{name, format_score(result.scores.baseline),
                               format_score(result.scores.compressed), format_score(result.drop),
                               describe_interval(result)};
  if (result.entry.options.name == "sqnr") {
    row = {name, "-", fmt::format("{:.1f} dB", result.scores.compressed), "", ""};
  }
  if (result.passed) {
    row.push_back((*result.passed ? "passed " : "MISSED ") + describe_gate(result.entry));
  }
  return row;
}

}  // namespace

double bits_per_weight(const Report& report, int64_t weight_bytes) {
  if (report.parameters == 0) return NAN;
  return 8 * static_cast<double>(weight_bytes) / static_cast<double>(report.parameters);
}

std::optional<double> whole_sqnr(const Report& report) {
  const auto found = std::ranges::find_if(report.metrics, [](const MetricResult& result) {
    return result.entry.options.name == "sqnr" && result.entry.options.output.empty();
  });
  return found == report.metrics.end() ? std::nullopt : std::optional(found->scores.compressed);
}

bool misses_a_gate(const Report& report) {
  return std::ranges::any_of(report.metrics,
                             [](const MetricResult& result) { return result.passed == false; });
}

ExitStatus exit_status(const Report& report) {
  if (std::ranges::any_of(report.steps, has_failed)) return ExitStatus::kFailed;
  const auto missed_budget = [](const StepRecord& step) { return !step.outcome.missed.empty(); };
  return std::ranges::any_of(report.steps, missed_budget) || misses_a_gate(report) ||
                 !report.runtime.fault.empty()
             ? ExitStatus::kGateMissed
             : ExitStatus::kDone;
}

std::string describe_outcome(const StepOutcome& outcome) {
  const bool failed = outcome.training && !outcome.training->failure.empty();
  if (!outcome.summary.empty() && !failed) return outcome.summary;
  if (!outcome.training) {
    return fmt::format("compressed {} of {}",
                       std::ranges::count(outcome.layers, true, &LayerOutcome::compressed),
                       count_of(std::ssize(outcome.layers), "layer"));
  }
  const TrainingLog& log = *outcome.training;
  if (failed) return "FAILED: " + log.failure;
  std::string text = fmt::format("{}, last loss {}", count_of(log.iterations, "step"),
                                 format_score(log.curve.back().loss.value_or(NAN)));
  if (log.metric.empty()) return text;
  return text +
         fmt::format("; kept step {}, the best by {} on tune", log.kept_iteration, log.metric);
}

std::string describe_verdict(const MetricResult& result) {
  const MetricEntry& entry = result.entry;
  const char* side = *result.passed ? "within" : "beyond";
  if (result.is_excused) side = "too uncertain to miss";
  if (entry.max_drop || entry.max_relative_drop) {
    const bool has_bound = entry.at_least || entry.at_most;
    return fmt::format("The drop in {} is {}{}, {} {}.", describe_metric(entry),
                       format_score(result.drop),
                       has_bound ? ", to " + format_score(result.scores.compressed) : "", side,
                       describe_gate(entry));
  }
  return fmt::format("The {} is {:.4g}, {} {}.", describe_metric(entry), result.scores.compressed,
                     side, describe_gate(entry));
}

std::vector<std::string> describe_faults(const Report& report) {
  std::vector<std::string> faults;
  if (!report.runtime.fault.empty()) faults.push_back(report.runtime.fault);
  for (const StepRecord& step : report.steps) {
    const StepOutcome& outcome = step.outcome;
    if (has_failed(step)) faults.push_back(step.name + ": " + outcome.training->failure + ".");
    if (!outcome.missed.empty()) faults.push_back(step.name + ": " + outcome.missed + ".");
  }
  for (const MetricResult& result : report.metrics) {
    if (result.passed == false) faults.push_back(describe_verdict(result));
  }
  return faults;
}

std::string describe_doubt(const Report& report, const MetricResult& result) {
  return fmt::format(
      "data.{}, with {}, is too small for the gate on {}: {} lies inside the drop's 95% "
      "interval, so other samples might give the other verdict",
      report.measured_on, count_of(report.eval_samples, "sample"), describe_metric(result.entry),
      describe_gate(result.entry));
}

std::string describe_divergences(const Report& report) {
  const auto is_tail = [](const MetricResult& each) { return each.entry.options.name == "kl_p99"; };
  if (std::ranges::none_of(report.metrics, is_tail)) return "";
  return "kl is the mean KL divergence from the original, in nats; kl_p99 is its 99th percentile";
}

std::string describe_samples(const Report& report) {
  if (!report.eval_shared_with.empty()) {
    return fmt::format(
        "data.eval has samples that a step read as data.{}, which flatter the result",
        report.eval_shared_with);
  }
  if (report.measured_on == "eval" || (report.measured_on.empty() && !report.metrics.empty()))
    return "";
  if (report.measured_on.empty()) return "not evaluated: the recipe has no data.eval";
  if (report.measured_on == kOwnTextSource) {
    return "the recipe has no data, so these figures are of new text that the original wrote; add "
           "data.eval for figures on yours";
  }
  if (report.measured_on == kMadeUpSource) {
    return "the recipe has no data, so these figures are of made-up inputs, and show only that the "
           "model still works";
  }
  return fmt::format("the recipe has no data.eval, so these figures are of {} of data.{}",
                     count_of(report.eval_samples, "sample"), report.measured_on);
}

std::vector<std::string> listed_names(const FileDigests& files) {
  std::vector<std::string> names;
  for (const auto& [name, digest] : files) names.push_back(name);
  names.emplace_back(kReportFile);
  return names;
}

std::string report_json(const Report& report) {
  Json metrics = Json::array();
  for (const MetricResult& result : report.metrics) metrics.push_back(metric_json(result));
  Json steps = Json::array();
  for (size_t at = 0; at < report.steps.size(); ++at) {
    steps.push_back(step_json(report.steps[at], report.costs.at(at + 1)));
  }

  const Json json{{"format", kReportFormat},
                  {"version", WRING_VERSION},
                  {"model", report.model.string()},
                  {"compressed", report.given.empty() ? Json() : Json(report.given.string())},
                  {"target", report.target},
                  {"files", listed_names(report.files)},
                  {"digests", report.files},
                  {"exit_status", static_cast<int>(exit_status(report))},
                  {"warnings", report.warnings},
                  {"diagnosis", report.diagnosis ? diagnosis_json(*report.diagnosis) : Json()},
                  {"metric", metrics.empty() ? Json() : metrics.front()},
                  {"metrics", metrics},
                  {"sqnr_db", or_null(whole_sqnr(report))},
                  {"measured_on", report.measured_on.empty() ? Json() : Json(report.measured_on)},
                  {"eval_shared_with", text_or_null(report.eval_shared_with)},
                  {"eval_samples", report.eval_samples},
                  {"size_bytes", pair_json(report.size_bytes)},
                  {"bits_per_weight",
                   {{"baseline", bits_per_weight(report, report.weight_bytes.baseline)},
                    {"compressed", bits_per_weight(report, report.weight_bytes.compressed)}}},
                  {"macs", pair_json(report.multiply_adds)},
                  {"runtime", runtime_json(report.runtime)},
                  {"device", report.device},
                  {"ranks", report.ranks},
                  {"threads", report.threads},
                  {"hosts", report.hosts},
                  {"timings", timings_json(report.timings)},
                  {"steps", steps}};
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

Table result_table(const Report& report) {
  const bool has_interval = std::ranges::any_of(
      report.metrics, [](const MetricResult& result) { return result.interval.has_value(); });
  Table table{{"", "baseline", "compressed", report.metrics.empty() ? "" : "drop",
               has_interval ? "95% interval" : "", ""}};
  for (const MetricResult& result : report.metrics) table.push_back(metric_row(result));
  table.push_back({"size", abbreviate(report.size_bytes.baseline, "B"),
                   abbreviate(report.size_bytes.compressed, "B")});
  if (report.parameters > 0) {
    const auto bits = [&](int64_t bytes) {
      return fmt::format("{:.2f}", bits_per_weight(report, bytes));
    };
    table.push_back({"bits a weight", bits(report.weight_bytes.baseline),
                     bits(report.weight_bytes.compressed)});
  }
  table.push_back({"multiply-adds", abbreviate(report.multiply_adds.baseline),
                   abbreviate(report.multiply_adds.compressed)});
  if (const std::optional<Speeds>& speeds = report.runtime.speeds) {
    const auto add_row = [&](const char* name, const auto& describe) {
      table.push_back({name, speeds->baseline ? describe(*speeds->baseline) : "-",
                       describe(speeds->compressed)});
    };
    add_row("latency",
            [](const ModelSpeed& speed) { return format_seconds(speed.latency_seconds); });
    add_row("samples a second", [](const ModelSpeed& speed) {
      const double rate = speed.samples_per_second;
      return rate < 100 ? fmt::format("{:.3g}", rate) : abbreviate(std::llround(rate));
    });
  }
  return table;
}

std::string report_summary(const Report& report) {
  std::string text = format_table(result_table(report)) + "\n";
  if (const std::string legend = describe_divergences(report); !legend.empty())
    text += legend + "\n";
  for (const StepRecord& step : report.steps) {
    text += fmt::format("{}: {}\n", step.name, describe_outcome(step.outcome));
    if (!step.outcome.missed.empty()) text += fmt::format("  MISSED: {}\n", step.outcome.missed);
  }
  for (const MetricResult& result : report.metrics) {
    if (result.gate_is_in_interval) text += "warning: " + describe_doubt(report, result) + "\n";
  }
  if (const std::string samples = describe_samples(report); !samples.empty())
    text += samples + "\n";
  const RuntimeAccount& runtime = report.runtime;
  if (!runtime.fault.empty()) text += fmt::format("DOES NOT RUN: {}\n", runtime.fault);
  std::vector<std::string> sentences{describe_source(runtime)};
  if (report.has_result()) {
    sentences.insert(sentences.end(), {describe_speed(runtime), describe_kernels(runtime)});
  }
  std::erase(sentences, "");
  if (!sentences.empty()) text += fmt::format("{}\n", fmt::join(sentences, " "));
  for (const std::string& line : advise_on_result(report)) text += line + "\n";
  if (const std::string line = describe_idle_vnni(report); !line.empty()) text += line + "\n";
  if (!report.given.empty()) {
    text += fmt::format("scored: {}\n", report.given.string());
  } else if (report.steps.empty()) {
    text += "no steps, so no model was written\n";
  } else {
    text += fmt::format("model:  {}\n", (report.output / report.model_file).string());
  }
  return text + fmt::format("report: {}\n", (report.output / kReportFile).string()) +
         fmt::format("        {}\n", (report.output / kReportPage).string());
}

}  // namespace wring
