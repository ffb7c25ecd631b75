#include "compression/quantize_step.h"

#include "compression/quantization.h"
#include "compression/quantize_settings.h"

namespace wring {
namespace {

class QuantizeStep : public Step {
 public:
  QuantizeStep(QuantizeOptions options, std::string where)
      : options_(std::move(options)), where_(std::move(where)) {}

  StepPlan plan(Model& model, const Target& target) const override {
    return plan_quantization(model, options_, target, where_);
  }

  StepOutcome run(Model& model, const StepContext& context) const override {
    return adopt(quantize(std::move(model), options_, context), model);
  }

 private:
  QuantizeOptions options_;
  std::string where_;
};

}  // namespace

std::unique_ptr<Step> make_quantize_step(const Settings& settings, const Target& target) {
  return std::make_unique<QuantizeStep>(read_quantize_options(settings, target), settings.where());
}

}  // namespace wring
