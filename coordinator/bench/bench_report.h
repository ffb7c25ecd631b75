#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "coordinator/bench/kernel_speed.h"
#include "coordinator/bench/matrix.h"
#include "coordinator/output/output_folder.h"
#include "coordinator/report/report.h"

// The account of a matrix. A case's row is a flat JSON object, and every row has the same keys.
namespace wring {

using CaseRow = nlohmann::ordered_json;

// What a bench measures beside a run's own report.
struct CaseExtras {
  std::optional<KernelSpeed> baseline_speed;
  std::optional<KernelSpeed> compressed_speed;
  int64_t calibration_passes = 0;  // that no earlier case had made
  double calibration_seconds = 0;
};

CaseRow finished_row(const Case& entry, const Report& report, const CaseExtras& extras);
CaseRow failed_row(const Case& entry, ExitStatus status, const std::string& message);

// The following take an array of rows.
//
// The worst of them: bad input, then a failure, then a missed gate.
ExitStatus worst_status(const CaseRow& rows);
std::string bench_summary(const CaseRow& rows);
// The names of the files for the output folder, and their writing.
std::vector<std::string> bench_file_names();
void stage_bench_files(const OutputFolder& folder, const std::string& matrix, const CaseRow& rows);

}  // namespace wring
