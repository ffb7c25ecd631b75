// The sections of a run's report.html.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "coordinator/report/charts.h"
#include "coordinator/report/first_screen.h"
#include "coordinator/report/report.h"
#include "coordinator/report/runtime_text.h"
#include "core/base/text.h"

namespace wring {
namespace {

constexpr size_t kLayersShown = 15;
constexpr size_t kHistogramsShown = 12;

Markup note(const Markup& text) { return styled("p", "note", text); }
Markup name_cell(const std::string& name) { return styled("span", "name", wrappable(name)); }

std::string title_of(const Report& report, const StepRecord& step) {
  return fmt::format("{}. {}", &step - report.steps.data() + 1, step.name);
}

// What `draw` makes of each step, under the step's name.
Markup by_step(const Report& report, Markup (*draw)(const StepOutcome&)) {
  Markup all;
  for (const StepRecord& step : report.steps) {
    const Markup own = draw(step.outcome);
    if (!own.source().empty()) all += element("h3", wrappable(title_of(report, step))) + own;
  }
  return all;
}

std::string format_noise(const std::optional<double>& noise) {
  if (!noise) return "";
  return *noise == 0 ? "exact" : fmt::format("{:.1f} dB", decibels(*noise));
}

Markup all_figures(const Report& report) {
  const Table results = result_table(report);
  HtmlTable table;
  for (const std::string& title : results.front()) table.columns.push_back({title, !title.empty()});
  for (size_t row = 1; row < results.size(); ++row) {
    table.rows.emplace_back(results[row].begin(), results[row].end());
  }
  const std::string legend = describe_divergences(report);
  return element("h2", "All figures") + styled("div", "figures", table.whole()) +
         (legend.empty() ? Markup() : note(legend + "."));
}

Markup in_the_runtime(const RuntimeAccount& runtime) {
  Markup all;
  if (const std::optional<SimulationCheck>& check = runtime.check) {
    all += element("p", fmt::format("On {}, the SQNR is {:.1f} dB there, and {:.1f} dB in wring's "
                                    "own simulation.",
                                    count_of(check->samples, "sample"), check->measured_db,
                                    check->simulated_db));
  }
  if (runtime.layers.empty()) return all;
  HtmlTable table{{{"Layer"}, {"Kernel"}, {"Arithmetic"}}};
  for (const bool is_integer : {false, true}) {
    for (const LayerKernel& layer : runtime.layers) {
      if (layer.is_integer != is_integer) continue;
      table.rows.push_back({name_cell(layer.name), layer.kernel, is_integer ? "integer" : "float"});
    }
  }
  return all + element("p", describe_kernels(runtime)) + table.shortened(kLayersShown);
}

std::string describe_change(int64_t before, int64_t after, const std::string& unit) {
  if (before == after || before == 0) return abbreviate(after, unit);
  return fmt::format("{} ({:+.1f}%)", abbreviate(after, unit), 100.0 * (after - before) / before);
}

Markup step_effects(const Report& report) {
  if (report.steps.empty()) return {};
  HtmlTable table{
      {{"Step"}, {"What it did"}, {"Weights", true}, {"Multiply-adds", true}, {"Seconds", true}}};
  ModelCost before = report.costs.front();
  table.rows.push_back(
      {"The original", "", abbreviate(before.weight_bytes, "B"), abbreviate(before.multiply_adds)});
  for (size_t at = 0; at < report.steps.size(); ++at) {
    const StepRecord& step = report.steps[at];
    const ModelCost after = report.costs.at(at + 1);
    table.rows.push_back({name_cell(title_of(report, step)),
                          wrappable(describe_outcome(step.outcome)),
                          describe_change(before.weight_bytes, after.weight_bytes, "B"),
                          describe_change(before.multiply_adds, after.multiply_adds, ""),
                          fmt::format("{:.1f}", step.seconds)});
    before = after;
  }
  return table.whole();
}

Markup ranked_layers(const StepOutcome& outcome) {
  const std::map<std::string, double>& measured = outcome.output_noise;
  std::vector<std::pair<double, const LayerOutcome*>> ranking;
  for (const LayerOutcome& layer : outcome.layers) {
    if (measured.contains(layer.name)) {
      ranking.emplace_back(measured.at(layer.name), &layer);
    } else if (measured.empty() && (layer.input_noise || layer.weight_noise)) {
      ranking.emplace_back(layer.input_noise.value_or(0) + layer.weight_noise.value_or(0), &layer);
    }
  }
  if (ranking.empty()) return {};
  std::ranges::stable_sort(ranking, std::greater(), [](const auto& entry) { return entry.first; });

  HtmlTable table{{{"Layer"},
                   {"Operator"},
                   {"Error"},
                   {measured.empty() ? "Both" : "Model's output", true},
                   {"Input", true},
                   {"Weights", true},
                   {"What was done"}}};
  for (const auto& [noise, layer] : ranking) {
    const double length = noise < ranking.front().first ? noise / ranking.front().first : 1;
    table.rows.push_back({name_cell(layer->name), layer->op,
                          element("meter", {}, {{"value", fmt::format("{:.3f}", length)}}),
                          format_noise(noise), format_noise(layer->input_noise),
                          format_noise(layer->weight_noise), layer->detail});
  }
  return note(
             measured.empty()
                 ? "Ranked by what rounding does to each layer's own input and weights, since this "
                   "step did not measure their effect on the model's output."
                 : "Ranked by the error in the model's output when that layer alone is "
                   "quantized.") +
         table.shortened(kLayersShown);
}

Markup histograms(const StepOutcome& outcome) {
  std::vector<const TensorOutcome*> tensors;
  std::vector<std::string> smoothed;
  for (const TensorOutcome& tensor : outcome.tensors) {
    tensor.profile ? tensors.push_back(&tensor) : smoothed.push_back(tensor.name);
  }
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const TensorOutcome* tensor) { return tensor->profile->noise; });
  Markup worst;
  Markup others;
  for (size_t at = 0; at < tensors.size(); ++at) {
    const TensorOutcome& tensor = *tensors[at];
    std::string facts =
        fmt::format("{:.3g} to {:.3g}; {:.2g}% clipped; {}", tensor.low, tensor.high,
                    100 * tensor.profile->clipped, format_noise(tensor.profile->noise.value_or(0)));
    if (tensor.non_finite > 0) facts += fmt::format("; {} not finite", tensor.non_finite);
    (at < kHistogramsShown ? worst : others) +=
        draw_histogram(tensor, element("b", wrappable(tensor.name)) + styled("div", "note", facts));
  }
  Markup all = tensors.empty() ? Markup() : styled("div", "histograms", worst);
  if (tensors.size() > kHistogramsShown) {
    all += folded(fmt::format("{} more", tensors.size() - kHistogramsShown),
                  styled("div", "histograms", others));
  }
  if (!smoothed.empty())
    all += note(wrappable("Smoothed after being counted, so not drawn: " + join(smoothed)));
  return all;
}

Markup training_curves(const StepOutcome& outcome) {
  if (!outcome.training) return {};
  const TrainingLog& log = *outcome.training;
  Chart::Series loss{"loss", {}, true};
  Chart::Series rate{"learning rate", {}, true};
  Chart::Series metric{log.metric, {}, true};
  Chart::Series kept{"the state that was kept"};
  std::map<std::string, std::vector<Chart::Point>> terms;
  for (const CurvePoint& point : log.curve) {
    const auto step = static_cast<double>(point.iteration);
    if (point.loss) {
      loss.points.push_back({step, *point.loss});
      rate.points.push_back({step, point.learning_rate});
    }
    for (const auto& [name, value] : point.terms) terms[name].push_back({step, value});
    if (!point.metric) continue;
    metric.points.push_back({step, *point.metric});
    if (point.iteration == log.kept_iteration) kept.points.push_back(metric.points.back());
  }
  const char* steps = "optimizer steps";
  Chart losses{"Loss", steps, "", {loss}};
  if (terms.size() > 1) {
    for (const auto& [name, points] : terms) {
      losses.series.push_back({name + ", unweighted", points, true});
    }
  }
  return styled("div", "charts",
                draw_chart(losses) +
                    draw_chart({"On samples not trained on", steps, "", {metric, kept}}) +
                    draw_chart({"Learning rate", steps, "", {rate}}));
}

Markup final_trade(const Report& report) {
  const auto result = std::ranges::find_if(
      report.metrics, [](const MetricResult& each) { return std::isfinite(each.scores.baseline); });
  if (result == report.metrics.end() || !report.has_result()) return {};
  const auto score_after = [&](double drop) {
    const bool falls = metric_traits(result->entry.options).higher_is_better;
    return result->scores.baseline + (falls ? -drop : drop);
  };
  Chart::Point compressed{megabytes(report.size_bytes.compressed), result->scores.compressed};
  if (const auto& interval = result->interval) {
    compressed.span = {score_after(interval->front()), score_after(interval->back())};
  }
  Chart chart{"On the evaluation data",
              "size, MB",
              describe_metric(result->entry),
              {{"original", {{megabytes(report.size_bytes.baseline), result->scores.baseline}}},
               {result->interval ? "compressed, with the drop's 95% interval" : "compressed",
                {compressed}}}};
  if (const auto& drop = result->allowed_drop) {
    chart.limit = {score_after(*drop), describe_gate(result->entry)};
  }
  return draw_chart(chart);
}

// A search's trials, against each measure that it limits.
Markup searched_trades(const Report& report, const StepRecord& step) {
  const auto series_of = [](const char* name, const std::vector<TradeOff::Point>& points) {
    Chart::Series series{name};
    for (const TradeOff::Point& point : points) {
      series.points.push_back({point.measure, point.quality, fmt::format("trial {}", point.trial)});
    }
    return series;
  };
  Markup charts;
  for (const TradeOff& trade_off : step.outcome.trade_offs) {
    charts += draw_chart({.title = title_of(report, step) + ": the trials",
                          .x_name = trade_off.measure,
                          .y_name = trade_off.metric.value_or("SQNR, dB"),
                          .series = {series_of("trial", trade_off.trials),
                                     series_of("Pareto front", trade_off.pareto_front)},
                          .x_starts_at_zero = false});
  }
  return charts;
}

Markup trades(const Report& report) {
  Markup charts = final_trade(report);
  for (const StepRecord& step : report.steps) charts += searched_trades(report, step);
  return charts.source().empty() ? charts : styled("div", "charts", charts);
}

struct CellText {
  Markup operator()(std::monostate /*empty*/) const { return {}; }
  Markup operator()(bool flag) const { return flag ? "yes" : "no"; }
  Markup operator()(int64_t number) const { return std::to_string(number); }
  Markup operator()(double number) const { return fmt::format("{:.4g}", number); }
  Markup operator()(const std::string& text) const { return name_cell(text); }
  template <typename Number>
  Markup operator()(const std::vector<Number>& numbers) const {
    return fmt::format("{}", fmt::join(numbers, ", "));
  }
};

Markup own_table(const OutcomeTable& source) {
  HtmlTable table;
  for (const std::string& column : source.columns) table.columns.push_back({column});
  for (const std::vector<OutcomeTable::Cell>& cells : source.rows) {
    std::vector<Markup>& row = table.rows.emplace_back();
    for (const OutcomeTable::Cell& cell : cells) {
      table.columns.at(row.size()).holds_numbers |=
          std::holds_alternative<int64_t>(cell) || std::holds_alternative<double>(cell);
      row.push_back(std::visit(CellText(), cell));
    }
  }
  return folded(fmt::format("{}: {}", source.name, count_of(std::ssize(source.rows), "row")),
                table.whole());
}

Markup details(const StepOutcome& outcome) {
  Markup all;
  for (const bool compressed : {false, true}) {
    HtmlTable table{{{"Layer"}, {"Operator"}, {compressed ? "What was done" : "Why"}}};
    for (const LayerOutcome& layer : outcome.layers) {
      if (layer.compressed != compressed) continue;
      table.rows.push_back({name_cell(layer.name), layer.op, layer.detail});
    }
    if (table.rows.empty()) continue;
    all += folded(
        count_of(std::ssize(table.rows), "layer") + (compressed ? " compressed" : " left alone"),
        table.whole());
  }
  for (const OutcomeTable& table : outcome.tables) {
    if (!table.rows.empty()) all += own_table(table);
  }
  return all;
}

Markup footer(const Report& report) {
  const Timings& times = report.timings;
  return note(fmt::format("wring {}, for {}, on {}: {} of {}, on {}.", WRING_VERSION, report.target,
                          report.device, count_of(report.ranks, "rank"),
                          count_of(report.threads, "thread"), join(report.hosts))) +
         note(fmt::format("{:.1f} s: {:.1f} to check, {:.1f} in the steps, {:.1f} to write, and "
                          "{:.1f} to evaluate {}.",
                          times.total, times.checks, times.steps, times.writing, times.evaluation,
                          count_of(report.eval_samples, "sample")));
}

}  // namespace

std::string report_html(const Report& report) {
  return html_page(
      fmt::format("{}: {}", report_headline(report), report.model.filename().string()),
      first_screen(report) + all_figures(report) + section("Steps", {}, step_effects(report)) +
          section("Layers by error", note("Figures are signal-to-noise ratios: lower is worse."),
                  by_step(report, ranked_layers)) +
          section("Activations",
                  note("The calibration data's values, counted on a logarithmic scale, with the "
                       "thresholds dashed. The noisiest come first."),
                  by_step(report, histograms)) +
          section("Training", {}, by_step(report, training_curves)) +
          section("Accuracy against size", {}, trades(report)) +
          section("In ONNX Runtime", {}, in_the_runtime(report.runtime)) +
          section("Details", {}, by_step(report, details)) +
          section("This run", {}, footer(report)));
}

}  // namespace wring
