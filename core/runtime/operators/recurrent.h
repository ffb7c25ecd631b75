#pragma once

namespace wring {

// An attribute of wring's own. An LSTM that has it rounds its hidden values before each step's
// product, as DynamicQuantizeLinear would. Writing makes it ONNX Runtime's DynamicQuantizeLSTM.
inline constexpr const char* kRoundsState = "wring_rounds_state";

}  // namespace wring
