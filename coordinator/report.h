#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "coordinator/evaluation.h"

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
  std::filesystem::path output;
  std::vector<std::string> files;  // that the run wrote in `output`
  std::vector<MetricResult> metrics;
  int64_t eval_samples = 0;
  BeforeAndAfter size_bytes;
  BeforeAndAfter multiply_adds;  // of one sample
  std::vector<StepRecord> steps;
  std::string target;
  std::string device;
  int ranks = 1;
  int threads = 1;
  std::vector<std::string> hosts;
  Timings timings;
};

// The content of report.json.
std::string report_json(const Report& report);

// The short table for standard output.
std::string report_summary(const Report& report);

// The `files` of a report.json; none if it is missing or not one of wring's.
std::vector<std::string> files_in_report(const std::filesystem::path& path);

}  // namespace wring
