#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/data/dataset.h"

namespace wring {

// Whether `shape` is one that `input` takes. A negative size on either side matches any.
bool fits(const Shape& shape, const InputSpec& input);

// The array that marks padding even if the model does not take it.
inline constexpr const char* kUsualMask = "attention_mask";

// Sorts a model's inputs into those that the data must feed, those that `inputs:` sets to
// constants, and one that takes the labels. Threads may share it.
class InputBinding {
 public:
  // `arrays` are the names of the data's arrays, if it has any. Throws InputError for an entry of
  // `inputs:` that does not suit the model.
  InputBinding(const DatasetOptions& options, const std::vector<InputSpec>& inputs,
               const std::vector<std::string>& arrays = {});

  // In the model's order; never empty.
  const std::vector<InputSpec>& fed() const { return fed_; }
  const InputSpec& input(const std::string& name) const;  // one of fed()

  // The input named `label`, if it takes a class for each sample and no array has its name. It gets
  // the labels, or zeros if there are none.
  const std::optional<InputSpec>& label() const { return label_; }

  // The array that marks padding, if it feeds no input; otherwise "".
  const std::string& mask_array() const { return mask_array_; }

  // Adds the other inputs, and the masks, to a batch that holds the fed ones, its labels, and in
  // `mask` the rows of mask_array().
  void complete(Batch& batch) const;

 private:
  struct Constant {
    std::string name;
    Tensor value;
    Shape shape;        // to which `value` is broadcast; -1 where the batch decides
    bool follows_lead;  // whether dynamic axes are the lead's, or the one such axis counts rows
  };

  void find_masks(const DatasetOptions& options, const std::vector<std::string>& arrays);
  Tensor label_input(const Batch& batch) const;
  // The first fed input that is not a scalar.
  const InputSpec& lead() const;
  Constant make_constant(const InputSpec& input, const Tensor& value,
                         const std::string& origin) const;

  std::vector<InputSpec> fed_;
  std::vector<Constant> constants_;
  std::optional<InputSpec> label_;
  std::vector<std::string> mask_inputs_;
  std::string mask_array_;
  std::string origin_;
};

}  // namespace wring
