#include "coordinator/bench/bench_report.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>
#include <span>
#include <sstream>

#include "coordinator/output/output_folder.h"
#include "coordinator/report/charts.h"
#include "coordinator/report/runtime_text.h"
#include "core/base/text.h"

namespace wring {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kBenchFormat = 1;
constexpr const char* kCsvFile = "report.csv";
constexpr const char* kJunitFile = "junit.xml";

// NaN for null.
double number(const CaseRow& row, const std::string& key) {
  return row.at(key).is_number() ? row.at(key).get<double>() : NAN;
}

std::string text(const CaseRow& row, const std::string& key) {
  return row.at(key).is_string() ? row.at(key).get<std::string>() : "";
}

ExitStatus status_of(const CaseRow& row) { return row.at("exit_status").get<ExitStatus>(); }

int64_t count_with(const CaseRow& rows, ExitStatus status) {
  return std::count_if(rows.begin(), rows.end(),
                       [&](const CaseRow& row) { return status_of(row) == status; });
}

// The first that missed its gate, or else the first that has one, or else the first.
const MetricResult& deciding_metric(const std::vector<MetricResult>& metrics) {
  return *std::ranges::min_element(metrics, {}, [](const MetricResult& result) {
    return result.passed ? static_cast<int>(*result.passed) : 2;
  });
}

void add_accuracy(CaseRow& row, const std::vector<MetricResult>& metrics) {
  const MetricResult& result = deciding_metric(metrics);
  row.update({{"metric", describe_metric(result.entry)},
              {"baseline", result.scores.baseline},
              {"compressed", result.scores.compressed},
              {"drop", result.drop}});
  if (result.interval) {
    row.update({{"drop_low", result.interval->front()}, {"drop_high", result.interval->back()}});
  }
  if (result.passed) row["gate"] = describe_gate(result.entry);
  if (result.allowed_drop) row["max_drop"] = *result.allowed_drop;
  if (result.allowed_drop && result.interval) row["conclusive"] = !result.gate_is_in_interval;
  for (const MetricResult& each : metrics) {
    const std::string name = describe_metric(each.entry);
    if (name == "sqnr") row["sqnr_db"] = each.scores.compressed;
    if (name == "kl" || name == "kl_p99" || name == "agreement") row[name] = each.scores.compressed;
    if (name != "perplexity") continue;
    row.update({{"baseline_perplexity", each.scores.baseline},
                {"compressed_perplexity", each.scores.compressed}});
  }
}

void add_speed(CaseRow& row, const std::string& model, const auto& speed) {
  row[model + "_latency_ms"] = 1000 * speed.latency_seconds;
  row[model + "_samples_per_second"] = speed.samples_per_second;
}

constexpr const char* kBareKernels = "oneDNN's kernels";

void add_kernel_speeds(CaseRow& row, const CaseExtras& extras) {
  if (extras.baseline_speed) add_speed(row, "baseline", *extras.baseline_speed);
  const std::optional<KernelSpeed>& speed = extras.compressed_speed;
  if (!speed) return;
  add_speed(row, "compressed", *speed);
  row.update({{"timed_in", kBareKernels},
              {"products", speed->products},
              {"integer_products", speed->integer_products},
              {"kernels", join(speed->kernels)}});
}

void add_runtime_speeds(CaseRow& row, const RuntimeAccount& runtime) {
  if (runtime.speeds->baseline) add_speed(row, "baseline", *runtime.speeds->baseline);
  add_speed(row, "compressed", runtime.speeds->compressed);
  std::set<std::string> kernels;
  for (const LayerKernel& layer : runtime.layers) kernels.insert(layer.kernel);
  row.update({{"timed_in", runtime_title(runtime)},
              {"products", runtime.layers.size()},
              {"integer_products", count_integer_layers(runtime)},
              {"kernels", join({kernels.begin(), kernels.end()})}});
}

std::string verdict_of(const CaseRow& row) {
  if (status_of(row) == ExitStatus::kBadInput) return "BAD INPUT";
  if (status_of(row) == ExitStatus::kFailed) return "FAILED";
  if (status_of(row) == ExitStatus::kGateMissed) return "MISSED";
  return row.at("gate").is_null() ? "done" : "passed";
}

std::string headline(const CaseRow& rows) {
  std::vector<std::string> faults;
  for (const auto& [status, what] : {std::pair(ExitStatus::kBadInput, "had bad input"),
                                     {ExitStatus::kFailed, "failed"},
                                     {ExitStatus::kGateMissed, "missed a gate"}}) {
    const int64_t count = count_with(rows, status);
    if (count > 0) faults.push_back(fmt::format("{} {}", count, what));
  }
  return fmt::format("{}: {}", count_of(std::ssize(rows), "case"),
                     faults.empty() ? "none failed or missed a gate" : join(faults));
}

// "before -> after", or nothing unless both are known.
std::string change(const CaseRow& row, const std::string& suffix, std::string (*format)(double)) {
  const double before = number(row, "baseline" + suffix);
  const double after = number(row, "compressed" + suffix);
  return std::isnan(before + after) ? "" : format(before) + " -> " + format(after);
}

std::string three_digits(double value) {
  return value < 1000 ? fmt::format("{:.3g}", value) : abbreviate(std::llround(value));
}

std::vector<std::string> cells_of(const CaseRow& row) {
  const auto score = [&](const char* key) {
    return std::isfinite(number(row, key)) ? format_score(number(row, key)) : "";
  };
  return {text(row, "case"),
          verdict_of(row) + (row.at("conclusive") == false ? "?" : ""),
          text(row, "metric"),
          score("baseline"),
          score("compressed"),
          score("drop"),
          score("drop_low").empty() ? "" : score("drop_low") + " to " + score("drop_high"),
          score("max_drop"),
          change(row, "_bytes", [](double bytes) { return abbreviate(std::llround(bytes), "B"); }),
          change(row, "_macs", [](double count) { return abbreviate(std::llround(count)); }),
          change(row, "_latency_ms", three_digits),
          change(row, "_samples_per_second", three_digits)};
}

constexpr size_t kFirstNumericColumn = 3;

Table case_table(const CaseRow& rows) {
  Table table{{"case", "verdict", "metric", "baseline", "compressed", "drop", "95% interval",
               "max_drop", "size", "multiply-adds", "latency, ms", "samples/s"}};
  for (const CaseRow& row : rows) table.push_back(cells_of(row));
  return table;
}

// The cases of language models, under a row of titles; empty if there are none.
Table language_table(const CaseRow& rows) {
  Table table{{"case", "bits a weight", "kl", "kl_p99", "agreement", "perplexity"}};
  for (const CaseRow& row : rows) {
    if (std::isnan(number(row, "kl_p99"))) continue;
    const auto score = [&](const char* key) {
      return std::isnan(number(row, key)) ? "" : format_score(number(row, key));
    };
    table.push_back({text(row, "case"),
                     fmt::format("{:.2f}", number(row, "compressed_bits_per_weight")), score("kl"),
                     score("kl_p99"), score("agreement"),
                     change(row, "_perplexity", format_score)});
  }
  return table.size() > 1 ? table : Table();
}

Markup language_html(const CaseRow& rows) {
  const Table cells = language_table(rows);
  if (cells.empty()) return {};
  HtmlTable table;
  for (const std::string& title : cells.front()) {
    table.columns.push_back({title, !table.columns.empty()});
  }
  for (const auto& line : std::span(cells).subspan(1)) {
    table.rows.emplace_back(line.begin(), line.end());
  }
  return table.whole();
}

// For each text under `key`, the cases that have it, in words.
std::map<std::string, std::string> cases_by(const CaseRow& rows, const std::string& key) {
  constexpr size_t kCasesNamed = 3;
  std::map<std::string, std::vector<std::string>> names;
  for (const CaseRow& row : rows) {
    if (!text(row, key).empty()) names[text(row, key)].push_back(text(row, "case"));
  }
  std::map<std::string, std::string> cases;
  for (const auto& [value, own] : names) {
    cases[value] = own.size() == rows.size() ? "every case" : join(own, kCasesNamed);
  }
  return cases;
}

std::vector<std::string> footnotes(const CaseRow& rows) {
  const auto any_has = [&](const char* key, const auto& test) {
    return std::any_of(rows.begin(), rows.end(),
                       [&](const CaseRow& row) { return test(row.at(key)); });
  };
  std::vector<std::string> notes;
  if (any_has("conclusive", [](const Json& value) { return value == false; })) {
    notes.emplace_back(
        "? The gate lies inside the interval, so other samples might give the other verdict.");
  }
  for (const auto& [reason, cases] : cases_by(rows, "simulated")) {
    notes.push_back(fmt::format("The accuracy of {} is simulated, since {}.", cases, reason));
  }
  for (const auto& [place, cases] : cases_by(rows, "timed_in")) {
    notes.push_back(
        place != kBareKernels
            ? fmt::format("The times of {} are of whole models, in {}.", cases, place)
            : fmt::format("The times of {} are of the convolutions and matrix products alone, on "
                          "oneDNN: in integers where both operands are quantized, and otherwise in "
                          "float32.",
                          cases));
  }
  if (any_has("reused", [](const Json& value) { return value == true; })) {
    notes.emplace_back(
        "Cases that an earlier run had finished were not run again; --fresh repeats them.");
  }
  return notes;
}

// A spreadsheet takes text that starts like a formula for one, quoted or not.
std::string csv_cell(const Json& value) {
  if (!value.is_string()) return value.dump() == "null" ? "" : value.dump();
  const std::string content = value;
  std::string cell = content.find_first_of("=+-@\t\r") == 0 ? "\"'" : "\"";
  for (const char letter : content) cell.append(letter == '"' ? 2 : 1, letter);
  return cell + '"';
}

std::string bench_csv(const CaseRow& rows) {
  std::string csv;
  const auto end_line = [&] { csv.replace(csv.size() - 1, 1, "\r\n"); };
  for (const auto& column : rows.front().items()) csv += column.key() + ",";
  end_line();
  for (const CaseRow& row : rows) {
    for (const Json& value : row) csv += csv_cell(value) + ",";
    end_line();
  }
  return csv;
}

std::string bench_junit(const std::string& matrix, const CaseRow& rows) {
  const Table table = case_table(rows);
  Markup cases = "\n";
  for (size_t at = 0; at < rows.size(); ++at) {
    const CaseRow& row = rows[at];
    const std::string message = text(row, "message");
    Markup content;
    if (status_of(row) != ExitStatus::kDone) {
      content = element(status_of(row) == ExitStatus::kGateMissed ? "failure" : "error", message,
                        {{"message", message}, {"type", verdict_of(row)}});
    }
    content += element("system-out", format_table({table.front(), table[at + 1]}));
    cases += element("testcase", content,
                     {{"classname", text(row, "model")},
                      {"name", text(row, "case")},
                      {"time", fmt::format("{:.3f}", number(row, "seconds"))}}) +
             "\n";
  }
  const int64_t errors =
      count_with(rows, ExitStatus::kBadInput) + count_with(rows, ExitStatus::kFailed);
  const Markup suite =
      element("testsuite", cases,
              {{"name", matrix},
               {"tests", std::to_string(rows.size())},
               {"failures", std::to_string(count_with(rows, ExitStatus::kGateMissed))},
               {"errors", std::to_string(errors)}});
  return "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n" + element("testsuites", suite).source() +
         "\n";
}

void add_to_chart(std::vector<Chart>& charts, const CaseRow& row, const std::string& metric,
                  double baseline, double compressed) {
  auto chart = std::ranges::find_if(charts, [&](const Chart& each) {
    return each.title == text(row, "model") && each.y_name == metric;
  });
  if (chart == charts.end()) {
    const Chart::Point original{megabytes(row.at("baseline_bytes")), baseline, "original"};
    chart =
        charts.insert(chart, {text(row, "model"), "size, MB", metric, {{"original", {original}}}});
  }
  if (chart->series.back().name != text(row, "recipe"))
    chart->series.push_back({text(row, "recipe")});
  chart->series.back().points.push_back(
      {megabytes(row.at("compressed_bytes")), compressed, text(row, "case")});
}

// A sweep is one of sizes if each case is clearly larger than the one before.
void join_if_sizes_differ(Chart::Series& series) {
  constexpr double kLeastGrowth = 1.01;
  std::ranges::stable_sort(series.points, {}, &Chart::Point::x);
  const auto are_alike = [](double size, double next) { return next < kLeastGrowth * size; };
  series.is_curve =
      series.points.size() > 1 &&
      std::ranges::adjacent_find(series.points, are_alike, &Chart::Point::x) == series.points.end();
}

// One for each model and metric, with a series for each recipe. KL has one whatever decides.
Markup trade_charts(const CaseRow& rows) {
  std::vector<Chart> charts;
  for (const CaseRow& row : rows) {
    if (row.at("metric").is_null()) continue;
    add_to_chart(charts, row, text(row, "metric"), number(row, "baseline"),
                 number(row, "compressed"));
    if (text(row, "metric") != "kl" && !std::isnan(number(row, "kl"))) {
      add_to_chart(charts, row, "kl", 0, number(row, "kl"));
    }
  }
  Markup all;
  for (Chart& chart : charts) {
    std::ranges::for_each(chart.series, join_if_sizes_differ);
    all += draw_chart(chart);
  }
  return charts.empty() ? all : styled("div", "charts", all);
}

std::vector<std::string> warnings_of(const CaseRow& rows) {
  std::vector<std::string> warnings;
  for (const CaseRow& row : rows) {
    std::istringstream lines(text(row, "warnings"));
    for (std::string line; std::getline(lines, line);) {
      warnings.push_back(text(row, "case") + ": " + line);
    }
  }
  return warnings;
}

std::string bench_html(const std::string& matrix, const CaseRow& rows) {
  constexpr size_t kFaultsShown = 10;
  const Table cells = case_table(rows);
  HtmlTable table;
  for (const std::string& title : cells.front()) {
    table.columns.push_back({title, table.columns.size() >= kFirstNumericColumn});
  }
  HtmlTable faults{{{"case"}, {"why"}}};
  for (size_t at = 0; at < rows.size(); ++at) {
    const CaseRow& row = rows[at];
    std::vector<Markup>& line = table.rows.emplace_back(cells[at + 1].begin(), cells[at + 1].end());
    line[0] = wrappable(text(row, "case"));
    if (row.at("folder").is_string()) {
      line[0] = element("a", line[0], {{"href", text(row, "folder") + "/" + kReportPage}});
    }
    line[0] = styled("span", "name", line[0]);
    const bool is_done = status_of(row) == ExitStatus::kDone;
    line[1] = styled("b", is_done ? "good" : "bad", line[1]);
    if (!is_done)
      faults.rows.push_back({line[0], styled("span", "name", wrappable(text(row, "message")))});
  }
  Markup notes;
  for (const std::string& note : footnotes(rows)) notes += styled("p", "note", note);
  return html_page(headline(rows),
                   styled("header", faults.rows.empty() ? "good" : "bad",
                          element("h1", headline(rows)) + styled("p", "note", matrix)) +
                       (faults.rows.empty() ? Markup() : faults.shortened(kFaultsShown)) +
                       warning_list(warnings_of(rows)) +
                       section("Cases", notes, styled("div", "dense", table.whole())) +
                       section("Language models", {}, language_html(rows)) +
                       section("Accuracy against size", {}, trade_charts(rows)));
}

}  // namespace

CaseRow failed_row(const Case& entry, ExitStatus status, const std::string& message) {
  CaseRow row{{"case", entry.name()},       {"model", entry.model},  {"recipe", entry.recipe},
              {"settings", entry.settings}, {"exit_status", status}, {"message", message}};
  for (const char* key : {"metric",
                          "baseline",
                          "compressed",
                          "drop",
                          "drop_low",
                          "drop_high",
                          "max_drop",
                          "conclusive",
                          "sqnr_db",
                          "baseline_bytes",
                          "compressed_bytes",
                          "baseline_macs",
                          "compressed_macs",
                          "baseline_latency_ms",
                          "compressed_latency_ms",
                          "baseline_samples_per_second",
                          "compressed_samples_per_second",
                          "products",
                          "integer_products",
                          "kernels",
                          "calibration_passes",
                          "calibration_seconds",
                          "folder"}) {
    row[key] = nullptr;
  }
  row.update({{"seconds", 0}, {"reused", false}, {"gate", nullptr}, {"warnings", ""}});
  for (const char* key :
       {"baseline_bits_per_weight", "compressed_bits_per_weight", "kl", "kl_p99", "agreement",
        "baseline_perplexity", "compressed_perplexity", "simulated", "timed_in"}) {
    row[key] = nullptr;
  }
  return row;
}

CaseRow finished_row(const Case& entry, const Report& report, const CaseExtras& extras) {
  std::string message;
  for (const std::string& fault : describe_faults(report))
    message += (message.empty() ? "" : " ") + fault;
  CaseRow row = failed_row(entry, exit_status(report), message);
  if (!report.metrics.empty()) add_accuracy(row, report.metrics);
  row.update(
      {{"baseline_bytes", report.size_bytes.baseline},
       {"compressed_bytes", report.size_bytes.compressed},
       {"baseline_bits_per_weight", bits_per_weight(report, report.weight_bytes.baseline)},
       {"compressed_bits_per_weight", bits_per_weight(report, report.weight_bytes.compressed)},
       {"baseline_macs", report.multiply_adds.baseline},
       {"compressed_macs", report.multiply_adds.compressed},
       {"calibration_passes", extras.calibration_passes},
       {"calibration_seconds", extras.calibration_seconds},
       {"folder", exit_status(report) == ExitStatus::kFailed ? Json() : Json(entry.folder)},
       {"seconds", report.timings.total},
       {"warnings", fmt::to_string(fmt::join(report.warnings, "\n"))}});
  if (!report.runtime.why_simulated.empty()) row["simulated"] = report.runtime.why_simulated;
  if (report.runtime.speeds) {
    add_runtime_speeds(row, report.runtime);
  } else {
    add_kernel_speeds(row, extras);
  }
  return row;
}

ExitStatus worst_status(const CaseRow& rows) {
  for (const ExitStatus status :
       {ExitStatus::kBadInput, ExitStatus::kFailed, ExitStatus::kGateMissed}) {
    if (count_with(rows, status) > 0) return status;
  }
  return ExitStatus::kDone;
}

std::string bench_summary(const CaseRow& rows) {
  std::string summary = format_table(case_table(rows)) + "\n";
  if (const Table table = language_table(rows); !table.empty())
    summary += format_table(table) + "\n";
  for (const std::string& note : footnotes(rows)) summary += note + "\n";
  for (const CaseRow& row : rows) {
    if (status_of(row) == ExitStatus::kDone) continue;
    summary += fmt::format("{}: {}\n", text(row, "case"), text(row, "message"));
  }
  return summary + headline(rows) + "\n";
}

std::vector<std::string> bench_file_names() {
  return {kJunitFile, kCsvFile, kReportPage, kReportFile};
}

void stage_bench_files(const OutputFolder& folder, const std::string& matrix, const CaseRow& rows) {
  folder.stage(kCsvFile, bench_csv(rows));
  folder.stage(kJunitFile, bench_junit(matrix, rows));
  folder.stage(kReportPage, bench_html(matrix, rows));
  const FileDigests files = folder.staged_files();
  const Json report{{"format", kBenchFormat},
                    {"version", WRING_VERSION},
                    {"matrix", matrix},
                    {"files", listed_names(files)},
                    {"digests", files},
                    {"exit_status", worst_status(rows)},
                    {"warnings", warnings_of(rows)},
                    {"cases", rows}};
  folder.stage(kReportFile, report.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
}

}  // namespace wring
