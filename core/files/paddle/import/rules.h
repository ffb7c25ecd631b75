#pragma once

#include <span>
#include <string>
#include <string_view>

#include "core/files/paddle/program.h"

namespace wring::paddle {

class OperatorReader;

inline constexpr std::string_view kPirPrefix = "pd_op.";

// How one of Paddle's operators becomes ONNX nodes.
struct Rule {
  std::string_view type;  // in a .pdmodel; empty if there is none
  // Its name in Paddle 3, if it has one, and then a slot for each operand, unless X is the only
  // one.
  std::string_view pir;
  void (*translate)(OperatorReader&);
  std::string_view outputs = "Out";  // the slots of the results that it computes, in PIR's order
};

using Rules = std::span<const Rule>;
Rules control_flow_rules();
Rules elementwise_rules();
Rules indexing_rules();
Rules layer_rules();
Rules quantization_rules();
Rules reduction_rules();
Rules shape_rules();
Rules window_rules();

// By Operator::type. Null if there is none.
const Rule* find_rule(const std::string& type);

std::vector<std::string> words_of(std::string_view text);

// The only variable in a slot; empty if there is none, or several.
const std::string& sole_variable(const Slots& slots, const std::string& slot);

// Rewrites that keep a block's results, for what no operator can translate alone.
//
// Makes one operator of the two conditional blocks of an if-else and the selections after them.
void join_branches(Block& block);
// Where an older quantized model scales a layer's integer result, scales its two inputs instead.
void dequantize_before_layers(Block& block);

}  // namespace wring::paddle
