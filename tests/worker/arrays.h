#pragma once

#include <fmt/format.h>

#include <algorithm>

#include "core/data/dataset.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {

// Arrays in memory, whose input is "x".
struct Arrays final : Dataset {
  Arrays(Tensor inputs, int64_t batch) : x(std::move(inputs)), size(batch) {}

  int64_t sample_count() const override { return x.dim(0); }
  int64_t batch_count() const override { return (x.dim(0) + size - 1) / size; }
  int64_t batch_size() const override { return size; }
  bool has_labels(const std::string& array) const override {
    return labels.defined() && array == "labels";
  }
  std::string locate_label(int64_t sample) const override {
    return fmt::format("list.txt:{}", sample + 1);
  }

  NamedTensors read_labels(int64_t batch) const override {
    if (!labels.defined()) return {};
    return {{"labels", slice(labels, 0, batch * size, samples_in(batch))}};
  }

  Batch read(int64_t batch) const override {
    if (on_read) on_read(batch);
    const int64_t samples = samples_in(batch);
    const int64_t rows = fills_last_batch ? size : samples;
    const Tensor picks =
        map(MapOp::kMin, iota(rows), Tensor::scalar(samples - 1)) + Tensor::scalar(batch * size);
    return {batch,
            batch * size,
            samples,
            rows,
            {{"x", take(x, picks, 0)}},
            read_labels(batch),
            mask.defined() ? take(mask, picks, 0) : Tensor()};
  }

  int64_t samples_in(int64_t batch) const { return std::min(size, x.dim(0) - batch * size); }

  Tensor x;
  int64_t size;
  Tensor labels;
  Tensor mask;
  bool fills_last_batch = false;
  std::function<void(int64_t batch)> on_read;
};

}  // namespace wring
