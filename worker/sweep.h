#pragma once

#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "core/graph/edit.h"
#include "core/runtime/segmenter.h"
#include "worker/pass/activation_store.h"
#include "worker/worker.h"

namespace wring {

inline constexpr int64_t kActivationBytesInMemory = int64_t{128} << 20U;

// Takes a data set through a model once, segment by segment, and halts at each stop so that its
// layers can be observed and changed. A reference, with the same layers, may go along beside it.
//
// A batch stays with one rank, which keeps the tensors that cross the latest cut. No checkpoint
// holds those: a job that goes on, at any rank count, skips the stops that it has finished, and
// move_to() then catches up through their segments.
//
// From the first move on, the worker's passes and tasks show as one bar.
class Sweep {
 public:
  // The references must outlive it.
  Sweep(std::string activity, Model model, const Model* reference, const std::vector<Stop>& stops,
        const Dataset& data, Worker& worker, int64_t bytes_in_memory = kActivationBytesInMemory,
        Precision precision = Precision::kFloat32);
  ~Sweep();
  Sweep(const Sweep&) = delete;
  Sweep& operator=(const Sweep&) = delete;

  // Of the sweep's own copy of the model. A layer may change until the sweep moves past its stop.
  ConstantEditor& constants() { return constants_; }

  // From the cut through the layers of the stop. Nodes may be added, and outputs chosen.
  struct Slices {
    Model model;
    std::optional<Model> reference;
  };
  // A collective. Stops are taken in order, and any may be skipped.
  Slices move_to(size_t stop);

  // A collective, as Worker::sum. `observe` gets the outputs of the slices for each batch, which
  // itself holds no tensors. Padding is followed only in the model.
  using Observe = std::function<void(const Batch& batch, const Values& own, const Values& reference,
                                     const Worker::AddTerm& add)>;
  Tensors sum(const Slices& slices, const std::vector<Shape>& shapes, const Observe& observe);

  // The same, for what a rank keeps of its batches, as Worker::visit.
  using Visit = std::function<void(const Batch& batch, const Values& own, const Values& reference)>;
  void visit(const Slices& slices, const Visit& visit);

  int64_t batch_count() const { return data_.batch_count(); }
  int64_t sample_count() const { return data_.sample_count(); }

 private:
  // One model's way through the data.
  struct Track {
    Track(Model model, const std::vector<Stop>& stops, int64_t bytes_in_memory);
    Values run(const Segment& segment, int64_t batch) const;

    int64_t weights;  // in bytes
    Segmenter segmenter;
    ActivationStore store;
  };
  // The parts of the work at one stop, which count alike in the bar.
  enum class Phase : uint8_t { kAdvancing, kObserving, kSolving, kCount };

  void advance();
  // Gives the outputs of the slices for a batch. Threads may call it at once.
  std::function<std::pair<Values, Values>(int64_t batch)> prepare(const Slices& slices) const;
  Batch held_batch(int64_t number);
  void begin_bar();
  void enter(size_t stop, Phase phase);

  std::string activity_;
  const Dataset& data_;
  Worker& worker_;
  Precision precision_;
  std::deque<Track> tracks_;  // the model's, and then the reference's
  ConstantEditor constants_;
  size_t cuts_made_ = 0;
  std::mutex mutex_;
  std::map<int64_t, Batch> batches_;  // this rank's, without their tensors

  std::vector<int64_t> layers_before_;  // by stop, and then all of them
  std::optional<AnnouncePass> outer_announce_;
  ShowProgress show_;
  int64_t ticks_done_ = 0;
  int64_t ticks_of_phase_ = 0;
};

}  // namespace wring
