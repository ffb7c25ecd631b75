#include "coordinator/report/first_screen.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "coordinator/report/advice.h"
#include "coordinator/report/runtime_text.h"
#include "core/base/text.h"

namespace wring {
namespace {

std::pair<const char*, std::string> style_and_headline(const Report& report) {
  const ExitStatus status = exit_status(report);
  if (status == ExitStatus::kFailed) return {"bad", "Failed"};
  if (!report.runtime.fault.empty()) return {"bad", "Does not run in ONNX Runtime"};
  const auto is_ruined = [](const MetricResult& result) {
    return result.passed == false && result.entry.has_default_gate;
  };
  if (std::ranges::any_of(report.metrics, is_ruined))
    return {"bad", "Ruined: missed the default gate"};
  if (status == ExitStatus::kGateMissed) return {"bad", "Missed a gate"};
  if (report.metrics.empty()) return {"doubt", "Not evaluated"};
  const bool is_slow = is_slower(report.runtime);
  const std::string slower = "slower than the original";
  if (std::ranges::any_of(report.metrics, &MetricResult::gate_is_in_interval)) {
    return {"doubt", "Passed, but not conclusively" + (is_slow ? ", and " + slower : "")};
  }
  const auto is_gated = [](const MetricResult& result) { return result.passed.has_value(); };
  const bool has_gate = std::ranges::any_of(report.metrics, is_gated);
  if (is_slow) return {"doubt", (has_gate ? "Passed, but " : "Done, but ") + slower};
  if (has_gate) return {"good", "Passed"};
  return {"note", "Done, with no gate to pass"};
}

// What an SQNR means to most tasks.
const char* describe_sqnr(double decibels) {
  if (decibels >= 30) return "very close to";
  if (decibels >= 20) return "close to";
  return decibels >= 12 ? "noticeably unlike" : "far from";
}

std::string describe_likeness(const Report& report) {
  const std::optional<double> sqnr = whole_sqnr(report);
  // The SQNR of a language model's logits mostly measures their common offset.
  if (!report.has_result() || !sqnr || !describe_divergences(report).empty()) return "";
  const double score = *sqnr;
  if (score == HUGE_VAL) return "Its outputs are the original's.";
  if (!std::isfinite(score) || !report.outputs_line_up) return "";
  if (score <= 0) {
    return fmt::format(
        "Its outputs are far from the original's: the error is at least their size ({:.1f} dB).",
        score);
  }
  return fmt::format(
      "Its outputs are {} the original's: the error is {:.2g}% of their size ({:.1f} dB).",
      describe_sqnr(score), std::min(100 * std::pow(10, -score / 20), 99.0), score);
}

Markup sentences(std::vector<std::string> parts) {
  std::erase(parts, "");
  if (parts.empty()) return {};
  return element("p", wrappable(fmt::format("{}", fmt::join(parts, " "))));
}

Markup verdict_header(const Report& report) {
  std::vector<std::string> gates = describe_faults(report);
  // Of the gates that were passed, the user's own; or else the first.
  for (const MetricResult& result : report.metrics) {
    if (result.passed == true && (gates.empty() || !result.entry.has_default_gate)) {
      gates.push_back(describe_verdict(result));
    }
  }
  gates.push_back(describe_likeness(report));
  std::string samples = describe_samples(report);
  if (!samples.empty()) {
    samples.front() = static_cast<char>(std::toupper(samples.front()));
    samples += ".";
  }
  std::string result;
  if (!report.given.empty()) {
    result = fmt::format("The compressed model is {}.", report.given.string());
  } else if (report.steps.empty()) {
    result = "With no steps, no model was written.";
  }
  const auto [style, headline] = style_and_headline(report);
  return styled("header", style,
                element("h1", headline) + sentences(gates) +
                    sentences({report.has_result() ? describe_speed(report.runtime) : "",
                               describe_source(report.runtime), samples, result}) +
                    styled("p", "note", wrappable(report.model.string())));
}

Markup figure_card(const std::string& title, const std::string& before, const std::string& after,
                   const Markup& remark) {
  const Markup change = before.empty() ? Markup() : element("span", before + " →") + " ";
  return styled("div", "card",
                styled("div", "note", wrappable(title)) +
                    styled("div", "change", change + element("b", after)) +
                    styled("div", "note", remark));
}

// Of the first metric that missed its gate; or else the first.
Markup accuracy_card(const Report& report) {
  if (report.metrics.empty()) return figure_card("Accuracy", "", "not measured", "");
  auto result = std::ranges::find(report.metrics, false, &MetricResult::passed);
  if (result == report.metrics.end()) result = report.metrics.begin();
  const std::string title = "Accuracy: " + describe_metric(result->entry);
  const std::string samples =
      report.eval_samples > 0 ? "on " + count_of(report.eval_samples, "sample") : "";
  const auto [before, after, margin] = result->scores;
  if (result->entry.options.name == "sqnr") {
    return figure_card(title, "", after == HUGE_VAL ? "exact" : fmt::format("{:.1f} dB", after),
                       samples);
  }
  return figure_card(title, report.has_result() ? format_score(before) : "", format_score(after),
                     samples);
}

Markup size_card(const Report& report) {
  const auto [before, after] = report.size_bytes;
  if (!report.has_result()) return figure_card("Size", "", abbreviate(after, "B"), "");
  return figure_card("Size", abbreviate(before, "B"), abbreviate(after, "B"),
                     fmt::format("{:.0f}% of the original", 100.0 * after / before));
}

Markup speed_card(const Report& report) {
  const std::optional<Speeds>& speeds = report.runtime.speeds;
  if (!speeds) return figure_card("Speed", "", "not measured", "");
  const char* title = "Speed: latency";
  const std::string after = format_seconds(speeds->compressed.latency_seconds);
  const std::optional<double> ratio = speed_up(report.runtime);
  if (!ratio || !report.has_result()) return figure_card(title, "", after, "");
  Markup remark = describe_ratio(*ratio);
  if (has_longer_latency(report.runtime)) {
    remark = styled("b", "bad", remark);
  } else if (is_slower(report.runtime)) {
    remark = styled("b", "bad", describe_ratio(speed_up_in_batches(*speeds)) + " in batches");
  }
  return figure_card(title, format_seconds(speeds->baseline->latency_seconds), after, remark);
}

Markup next_steps(const Report& report) {
  std::vector<std::string> lines = advise_on_result(report);
  lines.push_back(advise_on_evidence(report));
  Markup all;
  for (const std::string& line : lines) all += sentences({line});
  return all.source().empty() ? all
                              : styled("div", "next", element("h3", "What to try next") + all);
}

}  // namespace

std::string report_headline(const Report& report) { return style_and_headline(report).second; }

Markup first_screen(const Report& report) {
  return verdict_header(report) +
         styled("div", "cards", accuracy_card(report) + size_card(report) + speed_card(report)) +
         warning_list(report.warnings) + next_steps(report);
}

}  // namespace wring
