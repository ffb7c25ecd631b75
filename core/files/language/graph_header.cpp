// A language model's graph carries its architecture, through steps and checkpoints.
#include <cereal/types/set.hpp>

#include "core/base/encoding.h"
#include "core/files/language/architecture.h"

namespace wring::language {
namespace {

// No protobuf message starts with a `w`, so ONNX's writer knows it for another format's header.
constexpr std::string_view kHeaderMark = "wring language model\n";

}  // namespace

template <typename Archive>
void serialize(Archive& archive, Rope& rope) {
  auto& [width, theta, scaling, factor, trained_length, amplitude, divisors, long_divisors,
         fast_turns, slow_turns, rounds_ramp] = rope;
  archive(width, theta, scaling, factor, trained_length, amplitude, divisors, long_divisors,
          fast_turns, slow_turns, rounds_ramp);
}

template <typename Archive>
void serialize(Archive& archive, Block& block) {
  auto& [window, score_scale, has_experts] = block;
  archive(window, score_scale, has_experts);
}

template <typename Archive>
void serialize(Archive& archive, Experts& experts) {
  auto& [count, used, width, renormalizes] = experts;
  archive(count, used, width, renormalizes);
}

template <typename Archive>
void serialize(Archive& archive, Architecture& model) {
  auto& [family, names, biased, vocabulary, context, width, inner_width, heads, key_heads,
         head_width, blocks, experts, rope, window_rope, norm, epsilon, nonlinearity, scales_table,
         stores_inputs_first, score_cap, logit_cap] = model;
  archive(family, names, biased, vocabulary, context, width, inner_width, heads, key_heads,
          head_width, blocks, experts, rope, window_rope, norm, epsilon, nonlinearity, scales_table,
          stores_inputs_first, score_cap, logit_cap);
}

std::string header_for(const Architecture& model) {
  return std::string(kHeaderMark) + encode(model);
}

std::optional<Architecture> architecture_of(const Model& model) {
  const std::string_view header = model.file_header;
  if (!header.starts_with(kHeaderMark)) return std::nullopt;
  return decoded<Architecture>(header.substr(kHeaderMark.size()));
}

}  // namespace wring::language
