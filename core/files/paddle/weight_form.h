#pragma once

namespace wring::paddle {

// What will carry out a dequantize_linear of constant codes. The operator's own kernel takes any.
// Weights that a pass would fail on, or scale wrongly, are written as a cast and a product instead,
// which Paddle folds into the same floats.
struct WeightForm {
  bool is_folded_by_pass = false;
  bool pass_guesses_axis = false;  // of the scales, by their number, trying the first axis first
};

}  // namespace wring::paddle
