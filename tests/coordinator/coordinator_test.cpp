#include <gmock/gmock.h>

#include <cmath>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "coordinator/job/dependencies.h"
#include "coordinator/output/output_folder.h"
#include "coordinator/report/advice.h"
#include "coordinator/report/report.h"
#include "coordinator/report/runtime_text.h"
#include "coordinator/runtime/timing.h"
#include "core/base/mapped_file.h"

namespace wring {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;

Recipe recipe_of(const std::string& text) {
  return read_recipe({.file = "r.yaml", .text = "model: m.onnx\n" + text, .working_folder = "/"});
}

TEST(Recipe, ASplitOverridesSharedKeysOneByOne) {
  const Recipe recipe = recipe_of(R"(
data:
  preprocess: {resize: 256, crop: 224, mean: [1, 2, 3], interpolation: bicubic}
  inputs: {ids: y, rate: 16000}
  mask: attention
  calibration: a
  eval: {path: b, preprocess: {resize: [32, 48], crop: null}, inputs: {rate: [[1, 2], [3, 4]]}}
)");
  // The filled-in recipe must mean the same.
  const Recipe again =
      read_recipe({.file = "f.yaml", .text = recipe.filled_in, .working_folder = "/"});
  for (const Recipe* each : {&recipe, &again}) {
    const DatasetOptions& calibration = each->splits.at("calibration").options;
    EXPECT_EQ(std::get<int64_t>(calibration.preprocess.resize), 256);
    EXPECT_THAT(calibration.preprocess.crop.value(), ElementsAre(224, 224));
    EXPECT_EQ(std::get<Tensor>(calibration.inputs.at("rate")).item<int64_t>(), 16000);

    const DatasetOptions& eval = each->splits.at("eval").options;
    EXPECT_THAT(std::get<2>(eval.preprocess.resize), ElementsAre(32, 48));
    EXPECT_FALSE(eval.preprocess.crop);
    EXPECT_THAT(eval.preprocess.mean, ElementsAre(1, 2, 3));
    EXPECT_EQ(eval.preprocess.interpolation, Interpolation::kBicubic);
    EXPECT_EQ(std::get<std::string>(eval.inputs.at("ids")), "y");
    EXPECT_THAT(std::get<Tensor>(eval.inputs.at("rate")).shape(), ElementsAre(2, 2));
    EXPECT_EQ(eval.mask, "attention");
  }
}

TEST(Recipe, ACommandIsSplitAtSpacesOutsideQuotes) {
  const Recipe recipe = recipe_of(R"(evaluate:
  command: score  --name="a b" '' 'it"s')");
  EXPECT_THAT(recipe.metrics.at(0).options.command,
              ElementsAre("score", "--name=a b", "", "it\"s"));
}

TEST(Recipe, TimesMeanWhatPeopleMeanByThem) {
  const std::map<std::string, double> seconds{{"90", 90},      {"0.5", 0.5},       {"'90'", 90},
                                              {"10m", 600},    {"1h30m", 5400},    {"2 min", 120},
                                              {"250ms", 0.25}, {"1.5 Hours", 5400}};
  for (const auto& [text, expected] : seconds) {
    EXPECT_EQ(recipe_of("checkpoint: {every: " + text + "}").checkpoint.every_seconds, expected)
        << text;
  }
}

TEST(Dependency, DiffersOnlyByWhatWasGiven) {
  const Dependency before{"bits: 4\n", "bits: 4\nblock: 32\n"};
  EXPECT_TRUE(before.agrees_with({"bits: 4\n", "bits: 4\nblock: 32\nnew_key: 1\n"}));
  EXPECT_TRUE(before.agrees_with({"bits: 4\n", "bits: 4\nblock: 64\n"}));
  EXPECT_TRUE(before.agrees_with({before.all, before.all}));
  EXPECT_FALSE(before.agrees_with({"bits: 4\nblock: 64\n", "bits: 4\nblock: 64\n"}));
  EXPECT_FALSE(before.agrees_with({"", "bits: 8\nblock: 32\n"}));
}

TEST(Gate, PassesUpToItsLimitAndMissesOnNan) {
  const MetricEntry top1{.options = {.name = "top1"}, .max_drop = 0.01};
  for (int right = 1; right <= 100; ++right) {
    EXPECT_EQ(judge(top1, {right / 100.0, (right - 1) / 100.0}).passed, true);
    EXPECT_EQ(judge(top1, {right / 100.0, (right - 1.0001) / 100.0}).passed, false);
  }
  EXPECT_EQ(judge(top1, {0.9, NAN}).passed, false);

  const MetricEntry rmse{.options = {.name = "rmse"}, .max_relative_drop = 0.1};
  EXPECT_EQ(judge(rmse, {2, 3}).drop, 1);
  EXPECT_EQ(judge(rmse, {2, 2.2}).passed, true);
  EXPECT_EQ(judge(rmse, {2, 2.3}).passed, false);
  EXPECT_EQ(judge(rmse, {0, 0}).passed, true);
}

TEST(Speed, IsSlowerByASampleOrByABatch) {
  const auto is_slow = [](ModelSpeed before, ModelSpeed after) {
    return is_slower({.speeds = Speeds{before, after, 1, 32}});
  };
  EXPECT_TRUE(is_slow({1e-3, 1000}, {1.2e-3, 1000}));
  EXPECT_TRUE(is_slow({2e-5, 90'000}, {8e-5, 10'000}));
  EXPECT_FALSE(is_slow({2e-5, 90'000}, {8e-5, 85'000}));
  EXPECT_FALSE(is_slow({5e-6, 2e6}, {1e-5, 1e6}));
}

TEST(Speed, ASlowModelIsRunUntilItSettles) {
  const auto runs_within = [](const RunBudget& budget) {
    int runs = 0;
    const auto run = [&] {
      ++runs;
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    };
    least_seconds(run, budget);
    return runs;
  };
  EXPECT_EQ(runs_within({.most_runs = 9, .seconds = 1e-3, .seconds_to_settle = 1e6}), 3);
  EXPECT_EQ(runs_within({.most_runs = 9, .seconds = 1e-3, .seconds_to_settle = 1e-3}), 1);
  EXPECT_EQ(runs_within({.most_runs = 9, .seconds = 1e6, .seconds_to_settle = 1e6}), 9);
}

TEST(Advice, BlamesRoundingOnlyIfTheRuntimeDoesWorse) {
  Report report{.target = "onnxruntime"};
  report.steps.emplace_back().kind = "quantize_weights";
  report.runtime.check = {.simulated_db = 30, .measured_db = 20, .has_gap = true};
  EXPECT_THAT(advise_on_result(report), ElementsAre(HasSubstr("rounds the inputs")));
  report.runtime.check->measured_db = 33;
  EXPECT_THAT(advise_on_result(report), ElementsAre());
}

TEST(Report, IsValidJsonWhateverItHolds) {
  Report report{.costs = {{}, {}}};
  report.steps.push_back({.outcome = {.tensors = {{.name = "caf\xE9", .observed_max = INFINITY}}}});
  EXPECT_THAT(report_json(report), HasSubstr("\"caf\uFFFD\""));
  EXPECT_THAT(report_json(report), HasSubstr("\"observed_max\": null"));
}

class OutputFolderTest : public testing::Test {
 protected:
  void SetUp() override {
    std::string name = testing::TempDir() + "wring-XXXXXX";
    folder_ = mkdtemp(name.data());
  }
  void TearDown() override { fs::remove_all(folder_); }

  static void stage(const OutputFolder& output, const std::vector<std::string>& names,
                    const std::string& content) {
    for (const std::string& name : names) output.stage(name, content);
    output.stage(kReportFile, report_json({.files = output.staged_files()}));
  }

  void publish(const std::vector<std::string>& names, const std::string& content) const {
    const OutputFolder output(folder_);
    stage(output, names, content);
    output.publish();
  }

  std::string read(const std::string& name) const {
    return std::string(MappedFile(folder_ / name).bytes());
  }

  fs::path folder_;
};

TEST_F(OutputFolderTest, RemovesStaleFilesOnlyIfItWroteThem) {
  publish({"model.onnx", "model.onnx.data"}, "first");
  publish({"model.onnx"}, "second");
  EXPECT_FALSE(fs::exists(folder_ / "model.onnx.data"));

  std::ofstream(folder_ / "model.onnx.data") << "the user's";
  publish({"model.onnx"}, "third");
  EXPECT_EQ(read("model.onnx"), "third");
  EXPECT_EQ(read("model.onnx.data"), "the user's");
}

TEST_F(OutputFolderTest, CompletesAMoveThatWasCutShort) {
  publish({"a", "b"}, "old");
  {
    const OutputFolder output(folder_);
    stage(output, {"b", "c"}, "new");
    fs::rename(staging_folder(folder_), folder_ / ".wring-ready");
  }
  fs::create_directories(folder_ / "c/obstacle");
  EXPECT_THROW(OutputFolder{folder_}, InputError);
  EXPECT_FALSE(fs::exists(folder_ / kReportFile));

  fs::remove_all(folder_ / "c");
  const OutputFolder next_run(folder_);
  EXPECT_FALSE(fs::exists(folder_ / "a"));
  EXPECT_EQ(read("b") + read("c"), "newnew");
  EXPECT_THAT(EarlierResult(folder_, folder_ / kReportFile).names(),
              ElementsAre("b", "c", kReportFile));
}

}  // namespace
}  // namespace wring
