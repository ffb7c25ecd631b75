#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/data/dataset.h"

namespace wring {

// Whether `shape` is one that `input` takes. A negative size on either side matches any.
bool fits(const Shape& shape, const InputSpec& input);

// Sorts a model's inputs into those that the data must feed and those that `inputs:` sets to
// constants. Threads may share it.
class InputBinding {
 public:
  // Throws InputError for an entry of `inputs:` that does not suit the model.
  InputBinding(const DatasetOptions& options, const std::vector<InputSpec>& inputs);

  // In the model's order; never empty.
  const std::vector<InputSpec>& fed() const { return fed_; }
  const InputSpec& input(const std::string& name) const;  // one of fed()

  // Completes a batch of `rows` samples that holds the fed inputs.
  void add_constants(int64_t rows, NamedTensors& inputs) const;

 private:
  struct Constant {
    std::string name;
    Tensor value;
    Shape shape;        // to which `value` is broadcast; -1 where the batch decides
    bool follows_lead;  // whether dynamic axes are the lead's, or the one such axis counts rows
  };

  // The first fed input that is not a scalar.
  const InputSpec& lead() const;
  Constant make_constant(const InputSpec& input, const Tensor& value,
                         const std::string& origin) const;

  std::vector<InputSpec> fed_;
  std::vector<Constant> constants_;
};

}  // namespace wring
