#include "core/tensor/rounding/strip_job.h"

#include "core/base/error.h"
#include "core/tensor/device.h"

namespace wring {

void round_strip(const GridRules& rules, const Strip& strip) {
  const Shape& shape = strip.weights.shape();
  if (rules.group > kLongestGroup || rules.block > kLongestBlock || shape[0] % rules.block != 0 ||
      shape[1] % kOutputsAtOnce != 0) {
    throw Error("cannot round {} in blocks of {}", to_string(shape), rules.block);
  }
  strip.weights.device().round_strip(rules, strip);
}

}  // namespace wring
