#pragma once

#include <string>
#include <vector>

#include "core/data/dataset.h"

// Which of a model's inputs mark padding, and in which of the other inputs.
namespace wring {

// Those of an input's name, in lower case, and without TensorFlow's ":0".
std::vector<std::string> words_in_name(const std::string& name);

// Whether an input is a padding mask by its name, such as `attention_mask`, `decoder_input_mask:0`
// or `src_key_padding_mask`, and by its type.
bool is_padding_mask(const InputSpec& input);

// `mask` [rows, ...] without the axes of size 1 that follow its rows.
Tensor without_unit_axes(const Tensor& mask);

// Sets `batch.mask` and `batch.input_masks`. `masks` are those of the `inputs` that mark padding.
// With none, `batch.mask` may come in as the rows of an array that the model does not take.
void assign_masks(Batch& batch, const std::vector<InputSpec>& inputs,
                  const std::vector<std::string>& masks);

}  // namespace wring
