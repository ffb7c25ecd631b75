// The quickstart recipe, from reading its images to scoring its model, on each device.
#include "coordinator/job/job.h"
#include "core/base/mapped_file.h"
#include "tests/support/devices.h"
#include "worker/comm/team.h"

namespace wring {
namespace {

class Calibration : public test::DeviceTest {
 protected:
  static Recipe quickstart(const std::string& calibrator) {
    const std::string file = WRING_SOURCE_DIR "/configs/quickstart/recipe.yaml";
    return read_recipe({.file = file,
                        .text = std::string(MappedFile(file).bytes()),
                        .overrides = {"device=cpu", "steps.quantize.calibrator=" + calibrator,
                                      "data.calibration.limit=12", "data.calibration.batch_size=5",
                                      "data.eval.limit=8"},
                        .output = testing::TempDir() + "/never-written"});
  }

  static double output_sqnr(Job& job, Device& where) {
    Worker worker(job.team, where, 3);
    Model model = job.model;
    run_step(model, job.recipe.steps.at(0),
             {worker, *job.recipe.target, job.data.calibration.get(), 0});
    model = deployable(std::move(model), *job.recipe.target);
    return worker.evaluate({&job.model}, {&model}, job.assessment.data.get(), {{"sqnr"}})
        .front()
        .compressed;
  }
};
INSTANTIATE_TEST_SUITE_P(Devices, Calibration, testing::Values("emulated", "cuda"),
                         [](const auto& test) { return test.param; });

TEST_P(Calibration, GivesAModelAsGoodAsTheCpuDoes) {
  const std::unique_ptr<Team> team = Team::join();
  for (const char* calibrator : {"mse", "avg"}) {
    Job job(*team, quickstart(calibrator));
    const double expected = output_sqnr(job, host());
    EXPECT_GT(expected, 15) << calibrator;
    EXPECT_NEAR(output_sqnr(job, device()), expected, 0.2) << calibrator;
  }
}

}  // namespace
}  // namespace wring
