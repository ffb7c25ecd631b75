#pragma once

#include <string_view>

#include "core/data/array_file.h"
#include "core/data/labels.h"

// Reads an .npy or IDX file in each way that a data set does.
inline void read_array(std::string_view bytes) {
  const wring::ArrayFile file("array", {nullptr, bytes});
  const wring::Array array = file.open(file.names()[0]);
  const wring::Tensor whole = array.whole();
  whole.to_vector<double>();
  if (whole.rank() == 0 || whole.dim(0) == 0) return;
  const int64_t samples[] = {whole.dim(0) - 1, 0, whole.dim(0) / 2};
  wring::as_labels(array.rows(samples));
  wring::convert_for_input(array.rows({samples, 1}), wring::DType::kInt32, "array", "input");
}
