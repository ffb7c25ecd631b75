#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "coordinator/commands.h"
#include "coordinator/format.h"
#include "coordinator/output/own_files.h"
#include "coordinator/runtime/account.h"
#include "coordinator/verdict/diagnosis.h"
#include "coordinator/verdict/evaluation.h"

namespace wring {

struct BeforeAndAfter {
  int64_t baseline = 0;
  int64_t compressed = 0;
};

struct Timings {  // in seconds
  double checks = 0;
  double steps = 0;
  double writing = 0;
  double evaluation = 0;
  double total = 0;
};

// The account of one run.
struct Report {
  std::filesystem::path model;
  std::filesystem::path given;  // the recipe's `compressed`, if it has one
  std::filesystem::path output;
  std::string model_file;  // within `output`
  FileDigests files;       // that the run wrote in `output`, but for report.json
  std::vector<std::string> warnings;
  std::vector<MetricResult> metrics;
  std::optional<Diagnosis> diagnosis;  // if a gate was missed
  std::string measured_on;             // as Assessment::source
  std::string eval_shared_with;        // as Assessment::shared_with
  bool outputs_line_up = true;         // as in Assessment
  int64_t eval_samples = 0;
  RuntimeAccount runtime;  // on rank 0
  BeforeAndAfter size_bytes;
  BeforeAndAfter multiply_adds;  // of one sample
  BeforeAndAfter weight_bytes;
  int64_t parameters = 0;  // of the original
  std::vector<StepRecord> steps;
  std::vector<ModelCost> costs;  // on rank 0: of the original, and then after each step
  std::string target;
  std::string device;
  int ranks = 1;
  int threads = 1;
  std::vector<std::string> hosts;
  Timings timings;

  bool has_result() const { return !steps.empty() || !given.empty(); }
};

// For each parameter of the original, given one of Report::weight_bytes. NaN if it has none.
double bits_per_weight(const Report& report, int64_t weight_bytes);

// Of all the outputs together, if it was measured.
std::optional<double> whole_sqnr(const Report& report);

bool misses_a_gate(const Report& report);
ExitStatus exit_status(const Report& report);

// The content of report.json and of report.html.
std::string report_json(const Report& report);
std::string report_html(const Report& report);

// The short account for standard output.
std::string report_summary(const Report& report);

// The rest are parts that those have in common.
//
// The metrics, size, bits a weight, multiply-adds and speed, under a row of titles.
Table result_table(const Report& report);
std::string describe_outcome(const StepOutcome& outcome);
// A sentence for each reason why the exit status is not 0.
std::vector<std::string> describe_faults(const Report& report);
// For a metric with a gate: how it fared, and that the gate lies in the drop's interval.
std::string describe_verdict(const MetricResult& result);
std::string describe_doubt(const Report& report, const MetricResult& result);

// What a language model's figures mean; empty if there are none.
std::string describe_divergences(const Report& report);
// Which samples the figures are of, if those are not held-out `eval`; otherwise empty.
std::string describe_samples(const Report& report);
// The names for a report's `files`, which has its own last.
std::vector<std::string> listed_names(const FileDigests& files);

}  // namespace wring
