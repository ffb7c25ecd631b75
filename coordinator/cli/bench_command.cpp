#include <fmt/ranges.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "compression/shared_statistics.h"
#include "coordinator/bench/bench_report.h"
#include "coordinator/cli/run.h"
#include "coordinator/job/job.h"
#include "coordinator/job/model_writing.h"
#include "coordinator/logging.h"
#include "coordinator/output/checkpoint_folder.h"
#include "coordinator/output/output_folder.h"
#include "coordinator/verdict/shared_baseline.h"
#include "core/base/digest.h"
#include "core/base/error.h"
#include "core/base/log.h"
#include "core/base/printable.h"
#include "worker/comm/team.h"

namespace wring {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

// Written last into a finished case's folder: its row, and a fingerprint of what that depends on.
constexpr const char* kCaseFile = "case.json";
constexpr int kCaseFormat = 1;

// Which cases an earlier run has finished. For rank 0.
class CaseRecords {
 public:
  std::string build() const { return program_; }

  // A collective.
  static std::string fingerprint(const Matrix& matrix, const Case& entry, Job& job) {
    std::string all =
        fmt::format("{:?} {} {}", entry.name(), matrix.is_timed, job.recipe.filled_in);
    for (const Dependencies& stage : job.dependencies()) {
      for (const auto& [subject, dependency] : stage) all += subject + dependency.all;
    }
    return digest_text(digest_of(all));
  }

  // Null unless the folder holds the whole result of that fingerprint.
  static CaseRow find(const fs::path& folder, const std::string& fingerprint) {
    Json record =
        Json::parse(std::ifstream(folder / kCaseFile), nullptr, /*allow_exceptions=*/false);
    if (!record.is_object() || record["fingerprint"] != fingerprint) return {};
    const EarlierResult result(folder, folder / kReportFile);
    const auto is_intact = [&](const std::string& name) { return result.is_intact(name); };
    if (result.names().empty() || !std::ranges::all_of(result.names(), is_intact)) return {};
    record["row"]["reused"] = true;
    return record["row"];
  }

  // A record that is cut short is no JSON, and so only costs a repeat.
  static void keep(const fs::path& folder, const std::string& fingerprint, const CaseRow& row) {
    const Json record{{"format", kCaseFormat}, {"fingerprint", fingerprint}, {"row", row}};
    std::ofstream(folder / kCaseFile) << record.dump(2, ' ', false, Json::error_handler_t::replace);
  }

  // Whether there is no record, or all or the start of one.
  static bool is_own(const fs::path& folder) {
    constexpr std::string_view kStart = R"({"format":1,"fingerprint":)";
    const fs::path path = folder / kCaseFile;
    std::error_code absent;
    const fs::file_status status = fs::symlink_status(path, absent);
    if (!fs::is_regular_file(status)) return !fs::exists(status);
    std::ifstream file(path);
    char letter = 0;
    return std::ranges::all_of(kStart,
                               [&](char own) { return !(file >> letter) || letter == own; });
  }

  static void require_own(const fs::path& folder) {
    if (is_own(folder)) return;
    throw InputError(
        "{}: wring did not write this file, and the case's record would overwrite it; move it",
        (folder / kCaseFile).string());
  }

  // With the checkpoints of a case that is unfinished.
  static void forget(const fs::path& folder) {
    if (std::error_code absent; is_own(folder)) fs::remove(folder / kCaseFile, absent);
    discard_checkpoints(folder);
  }

 private:
  std::string program_ = recorded_digest("/proc/self/exe");
};

// What the stages of a job know of one input, wherever they read it.
std::string content_of(Job& job, const std::string& subject) {
  for (const Dependencies& stage : job.dependencies()) {
    if (stage.contains(subject)) return stage.at(subject).all;
  }
  return "";
}

// A collective. If `work` throws on any rank, gives every rank the case's row.
CaseRow row_if_it_fails(Team& team, const Case& entry, const std::function<void()>& work) {
  try {
    team.guard(work);
    return {};
  } catch (const Error& error) {
    log_warning(fmt::format("{}: {}", entry.name(), error.what()));
    const bool is_bad_input = dynamic_cast<const InputError*>(&error) != nullptr;
    return failed_row(entry, is_bad_input ? ExitStatus::kBadInput : ExitStatus::kFailed,
                      error.what());
  }
}

void check_matrix_folder(const Matrix& matrix) {
  check_output_folder(matrix.output, {.names = bench_file_names()}, {});
}

class Bench {
 public:
  Bench(Team& team, const Matrix& matrix, bool is_fresh)
      : team_(team), matrix_(matrix), is_fresh_(is_fresh) {
    if (!team.is_coordinator()) return;
    records_.emplace();
    // All at once, since a job that is interrupted goes on without --fresh.
    if (!is_fresh) return;
    for (const Case& entry : matrix.cases) CaseRecords::forget(matrix.output / entry.folder);
  }

  // A collective, whose result is rank 0's.
  CaseRow settle(const Case& entry) {
    const WarningRecord warnings;
    CaseRecipe read = read_case(matrix_, entry);
    const Stopwatch whole;
    Job job(team_, std::move(read.recipe), records_ ? records_->build() : "");
    const fs::path folder = job.recipe.output;
    if (records_) CaseRecords::require_own(folder);
    const std::string fingerprint = CaseRecords::fingerprint(matrix_, entry, job);
    CaseRow row = records_ && !is_fresh_ ? CaseRecords::find(folder, fingerprint) : CaseRow();
    if (team_.broadcast(row.is_null() ? "" : "finished") == "finished") {
      log_info("an earlier run finished it");
      return row;
    }
    if (std::error_code absent; records_) fs::remove(folder / kCaseFile, absent);
    // Files may change between cases.
    read.calibration_key += content_of(job, "the model") + content_of(job, "data.calibration");
    // Text has a `limit` even where the recipe gives none.
    const auto split = job.recipe.splits.find("calibration");
    if (split != job.recipe.splits.end() && split->second.options.limit) {
      read.calibration_key += std::to_string(job.recipe.seed);
    }
    read.evaluation_key += content_of(job, "the model") + content_of(job, "data.eval");
    row = run(entry, read, job, whole, warnings);
    if (records_ && row["exit_status"] != ExitStatus::kFailed) {
      CaseRecords::keep(folder, fingerprint, row);
    }
    return row;
  }

  // After a failure, whose cause may have spoilt it.
  void forget_shared_work() {
    statistics_.clear();
    original_ = {};
  }

 private:
  // What the cases with one evaluation key have in common.
  struct Original {
    std::string key;
    SharedBaseline baseline;
    std::map<int, std::optional<KernelSpeed>> speed_by_threads;
  };

  CaseRow run(const Case& entry, const CaseRecipe& read, Job& job, const Stopwatch& whole,
              const WarningRecord& warnings) {
    if (std::exchange(model_, entry.model) != entry.model) statistics_.clear();
    if (original_.key != read.evaluation_key) original_ = {read.evaluation_key};
    SharedStatistics& statistics = statistics_[read.calibration_key];
    CaseExtras extras{.calibration_passes = -statistics.passes(),
                      .calibration_seconds = -statistics.seconds()};

    const RunOptions options{.is_fresh = is_fresh_,
                             .keeps_steps = false,  // its record serves a later run
                             .statistics = &statistics,
                             .baseline = &original_.baseline};
    job.assessment.is_timed = matrix_.is_timed;
    const Report report = run_job(job, options, whole, warnings);
    if (!team_.is_coordinator()) return {};
    extras.calibration_passes += statistics.passes();
    extras.calibration_seconds += statistics.seconds();
    // A language model's runtime has kernels of its own, and float ones say nothing of them.
    const bool has_own_kernels = job.recipe.model.format->read_language_model != nullptr;
    if (matrix_.is_timed && !report.runtime.speeds && !has_own_kernels &&
        job.assessment.source == "eval" && exit_status(report) != ExitStatus::kFailed)
      time_kernels(job, extras);
    return finished_row(entry, report, extras);
  }

  void time_kernels(const Job& job, CaseExtras& extras) {
    const auto measure = [&](const ModelFile& file) {
      return measure_kernel_speed(load_result(file, job.model), *job.assessment.data, job.threads);
    };
    auto& known = original_.speed_by_threads;
    if (!known.contains(job.threads)) known.emplace(job.threads, measure(job.recipe.model));
    extras.baseline_speed = known.at(job.threads);
    extras.compressed_speed =
        job.recipe.has_result()
            ? measure(job.recipe.compressed.value_or(job.recipe.model_in(job.recipe.output)))
            : extras.baseline_speed;
  }

  Team& team_;
  const Matrix& matrix_;
  bool is_fresh_;
  std::optional<CaseRecords> records_;  // on rank 0
  std::string model_;                   // of the last case that ran
  std::map<std::string, SharedStatistics> statistics_;
  Original original_;
};

}  // namespace

ExitStatus check_matrix(Team& team, const RecipeArguments& arguments) {
  const Matrix matrix = read_matrix(share_source(team, arguments));
  if (team.is_coordinator()) check_matrix_folder(matrix);
  CaseRow failures = CaseRow::array();
  Table verdicts;
  for (const Case& entry : matrix.cases) {
    const CaseRow row = row_if_it_fails(team, entry, [&] {
      const Job job(team, read_case(matrix, entry).recipe);
      if (team.is_coordinator()) CaseRecords::require_own(job.recipe.output);
    });
    verdicts.push_back({entry.name(), row.is_null() ? "ready" : row["message"].get<std::string>()});
    if (!row.is_null()) failures.push_back(row);
  }
  if (team.is_coordinator()) print_output(format_table(verdicts));
  return worst_status(failures);
}

ExitStatus run_matrix(Team& team, const RecipeArguments& arguments) {
  const Matrix matrix = read_matrix(share_source(team, arguments));
  std::optional<OutputFolder> folder;
  if (team.is_coordinator()) {
    check_matrix_folder(matrix);
    folder.emplace(matrix.output);
  }

  Bench bench(team, matrix, arguments.is_fresh);
  CaseRow rows = CaseRow::array();
  for (const Case& entry : matrix.cases) {
    clear_log_transcript();
    log_info(fmt::format("case {} of {}: {}", rows.size() + 1, matrix.cases.size(), entry.name()));
    CaseRow row;
    const CaseRow failure = row_if_it_fails(team, entry, [&] { row = bench.settle(entry); });
    rows.push_back(failure.is_null() ? row : failure);
    if (!failure.is_null() && failure["exit_status"] == ExitStatus::kFailed)
      bench.forget_shared_work();
  }

  ExitStatus status = ExitStatus::kDone;
  if (folder) {
    stage_bench_files(*folder, matrix.source.file, rows);
    folder->publish();
    print_output(bench_summary(rows) + "report: " + (matrix.output / kReportPage).string() + "\n");
    status = worst_status(rows);
  }
  return static_cast<ExitStatus>(team.broadcast({static_cast<char>(status)}).front());
}

}  // namespace wring
