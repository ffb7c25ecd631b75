#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/data/dataset.h"

namespace wring {

struct Augmentation {
  bool crop = false;  // at a random place; a random shift where nothing is cropped
  bool flip = false;  // left to right, half the time

  bool any() const { return crop || flip; }
};

struct TrainingDataOptions {
  DatasetOptions dataset;
  bool shuffle = true;
  Augmentation augment;
};

// Consecutive positions in an epoch's order.
struct Positions {
  int64_t first = 0;
  int64_t count = 0;
};

// Samples in an order that is drawn afresh for each epoch. A sample's place and its augmentation
// depend only on the seed, the epoch and the sample: never on who reads it, or beside which others.
// Threads may read at once.
class TrainingData {
 public:
  virtual ~TrainingData() = default;

  virtual int64_t sample_count() const = 0;
  virtual int64_t batch_size() const = 0;   // of the largest global batch
  virtual int64_t batch_count() const = 0;  // in an epoch
  // A global batch. An epoch's last may be short, and in a folder of .npz files each is one file.
  virtual Positions batch(int64_t epoch, int64_t index) const = 0;

  // The model's batch size, if it is fixed. A read then takes at most this many samples, and is
  // filled up to it as Batch::rows describes; a global batch may still be larger.
  virtual std::optional<int64_t> fixed_rows() const = 0;

  // Why a batch can only be read whole, as a message for the user; "" if it can be divided.
  virtual std::string why_indivisible() const = 0;

  // One or more positions within one global batch; Batch::first_sample is `first`. Throws
  // InputError for a file that is damaged or does not fit the model.
  virtual Batch read(int64_t epoch, int64_t first, int64_t count) const = 0;

  // The same samples, or those of the whole if this is a part, neither shuffled nor augmented.
  virtual std::shared_ptr<const Dataset> in_file_order() const = 0;

  // What the order shuffles: the samples, or the files of a folder of .npz files.
  virtual int64_t unit_count() const = 0;
  // Of data that is not itself a part. `units` ascend, and the part must not be empty.
  // These units alone, neither shuffled nor augmented; and all the others.
  virtual std::unique_ptr<TrainingData> only(std::vector<int64_t> units) const = 0;
  virtual std::unique_ptr<TrainingData> without(std::vector<int64_t> units) const = 0;

  virtual bool has_labels(const std::string& array) const = 0;
  // Where the label at a position is written, for messages: "train.txt:17".
  virtual std::string locate_label(int64_t epoch, int64_t position) const = 0;
  virtual void for_each_file(const FileVisitor& visit) const = 0;  // as in Dataset
};

// Takes every kind of data that open_dataset takes, and makes the same checks. Throws InputError.
std::unique_ptr<TrainingData> open_training_data(const TrainingDataOptions& options,
                                                 const std::vector<InputSpec>& inputs);

}  // namespace wring
