#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/tensor/tensor.h"

namespace wring {

struct DistillationOptions {
  double temperature = 1;
  double teacher_temperature = 1;
  std::optional<int64_t> class_axis;  // absent: usual_class_axis()
  double alpha = 1;                   // dkd's weight of the teacher's best class
  double beta = 1;                    // and of the other classes
  bool relative = false;              // l2 over the teacher's own sum of squares
};

// The loss is all ranks' totals over all ranks' counts.
struct LossSum {
  Tensor total;
  double count;
};

// Bool, false at padding, which broadcasts to `shape`; undefined if there is no padding.
using FindValid = std::function<Tensor(const Shape& shape)>;

// Of the elements that are not padding.
LossSum sum_valid(const Tensor& values, const Tensor& valid);

// One rank's float32 tensors, as many from each model as the loss has operands.
struct Operands {
  Tensors student;
  Tensors teacher;
  FindValid valid;
};

struct DistillationLoss {
  std::string name;
  LossSum (*compute)(const Operands&, const DistillationOptions&);
  // What is wrong with the shapes, as a remedy; empty if compute() can take them.
  std::string (*misfit)(const Operands&, const DistillationOptions&);
  size_t operands;
  bool reads_logits;
  std::vector<std::string> options;  // the members of DistillationOptions that it reads
};

std::vector<std::string> distillation_loss_names();
// `name` is one of those.
const DistillationLoss& find_distillation_loss(std::string_view name);

}  // namespace wring
