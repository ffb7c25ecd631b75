#include "coordinator/runtime/simulation_check.h"

#include <algorithm>
#include <cmath>

#include "core/base/log.h"
#include "core/base/text.h"
#include "core/data/pieces.h"
#include "worker/comm/communicator.h"
#include "worker/comm/team.h"

namespace wring {
namespace {

// In dB. A value that lies between two codes may go either way, and that spreads. So on a few
// samples the two differ by chance, and a gap is confirmed on more.
constexpr double kLeastGap = 1.5;
// While this much is left, quantize_weights lets the runtime's rounding cost what it will.
constexpr double kHarmlessSqnr = 35;

// The samples that cost about so many multiply-adds.
struct CheckSize {
  double multiply_adds;
  int64_t most;
};
constexpr CheckSize kFirstCheck{2e9, 32};
constexpr CheckSize kSecondCheck{1e11, 256};

bool shows_gap(const SimulationCheck& check) {
  return std::min(check.simulated_db, check.measured_db) < kHarmlessSqnr &&
         std::abs(check.simulated_db - check.measured_db) >= kLeastGap;
}

}  // namespace

std::optional<SimulationCheck> check_simulation(const Candidate& baseline,
                                                const Candidate& compressed, Device& device,
                                                int threads, const CheckedSamples& samples) {
  Team nobody_else(make_single_process_communicator());
  Worker alone(nobody_else, device, threads);
  const auto count_for = [&](const CheckSize& size) {
    const double each = std::max(static_cast<double>(samples.multiply_adds), 1.0);
    const auto affordable = std::max<int64_t>(std::llround(size.multiply_adds / each), 1);
    return std::min({affordable, size.most, samples.data.sample_count()});
  };
  const auto check_on = [&](int64_t count) {
    constexpr int64_t kMostRows = 8;
    const std::unique_ptr<Dataset> few =
        spread_pieces(samples.data, input_specs(*baseline.model), count,
                      samples.takes_any_rows ? kMostRows : samples.data.batch_size());
    const auto sqnr_of = [&](const Candidate& model) {
      return alone.evaluate(baseline, model, few.get(), {{.name = "sqnr"}}).front().compressed;
    };
    return SimulationCheck{few->sample_count(), sqnr_of({compressed.model}), sqnr_of(compressed)};
  };

  SimulationCheck check;
  try {
    check = check_on(count_for(kFirstCheck));
    if (shows_gap(check) && count_for(kSecondCheck) > check.samples) {
      check = check_on(count_for(kSecondCheck));
    }
  } catch (const Error& error) {
    log_debug(fmt::format("the simulation is not checked: {}", error.what()));
    return std::nullopt;
  }
  if (std::isnan(check.simulated_db) || std::isnan(check.measured_db)) return std::nullopt;
  check.has_gap = shows_gap(check);
  return check;
}

std::string describe_gap(const SimulationCheck& check, const std::string& runtime) {
  return fmt::format(
      "on {}, the result has an SQNR of {:.1f} dB in {}, and {:.1f} dB in wring's simulation. The "
      "report's figures are the runtime's, but the steps and `wring predict` go by the simulation",
      count_of(check.samples, "sample"), check.measured_db, runtime, check.simulated_db);
}

}  // namespace wring
