#include "worker/sweep.h"

#include <algorithm>
#include <set>

#include "core/runtime/limits.h"
#include "worker/pass/padding.h"

namespace wring {
namespace {

constexpr int64_t kTicksOfPhase = 100;  // for each layer

}  // namespace

Sweep::Track::Track(Model model, const std::vector<Stop>& stops, int64_t bytes_in_memory)
    : weights(weight_bytes(model)), segmenter(std::move(model), stops), store(bytes_in_memory) {}

Values Sweep::Track::run(const Segment& segment, int64_t batch) const {
  return segment.run([&](const std::string& tensor) { return store.get(tensor, batch); },
                     store.origin(batch));
}

Sweep::Sweep(std::string activity, Model model, const Model* reference,
             const std::vector<Stop>& stops, const Dataset& data, Worker& worker,
             int64_t bytes_in_memory, Precision precision)
    : activity_(std::move(activity)),
      data_(data),
      worker_(worker),
      precision_(precision),
      constants_(tracks_.emplace_back(std::move(model), stops, bytes_in_memory).segmenter.model()),
      layers_before_{0} {
  if (reference != nullptr) tracks_.emplace_back(*reference, stops, bytes_in_memory);
  // A stop may also name the sum that a layer's output goes into, which is no layer.
  std::set<std::string> sums;
  for (const Node& node : tracks_.front().segmenter.model().graph.nodes) {
    if (node.op == "Add") sums.insert(node.name);
  }
  for (const Stop& stop : stops) {
    const int64_t layers =
        std::ranges::count_if(stop, [&](const std::string& node) { return !sums.contains(node); });
    layers_before_.push_back(layers_before_.back() + std::max<int64_t>(layers, 1));
  }
}

Sweep::~Sweep() {
  if (outer_announce_) worker_.exchange_announcer(*std::move(outer_announce_));
}

Sweep::Slices Sweep::move_to(size_t stop) {
  enter(stop, Phase::kAdvancing);
  if (!outer_announce_) begin_bar();
  if (cuts_made_ < stop) ticks_of_phase_ = 0;
  while (cuts_made_ <= stop) advance();
  Slices slices{tracks_.front().segmenter.through(stop)};
  if (tracks_.size() > 1) slices.reference = tracks_.back().segmenter.through(stop);
  return slices;
}

void Sweep::advance() {
  const bool is_first = cuts_made_ == 0;
  std::vector<Segment> segments;
  std::vector<std::vector<std::string>> outputs;
  for (const Track& track : tracks_) {
    Model slice = track.segmenter.leading_to(cuts_made_);
    outputs.push_back(slice.graph.outputs);
    segments.emplace_back(std::move(slice), track.weights, worker_.device(), precision_);
  }
  std::optional<PaddingFinder> padding;
  if (is_first) padding.emplace(tracks_.front().segmenter.model());

  const auto enter_model = [&](size_t at, const Batch& batch) {
    const BatchOrigin origin(tracks_[at].weights, batch.inputs,
                             at == 0 ? padding->trace(batch) : PaddingTrace());
    tracks_[at].store.put_origin(batch.index, origin);
    const auto fetch = [&](const std::string& input) {
      return argument(input, batch.inputs.at(input), host(), origin.padding);
    };
    return segments[at].run(fetch, origin);
  };
  const auto read = [&](int64_t number) {
    if (!is_first) return held_batch(number);
    Batch batch = data_.read(number);
    const std::scoped_lock lock(mutex_);
    batches_[number] = {batch.index, batch.first_sample, batch.samples, batch.rows};
    return batch;
  };
  worker_.visit("running a segment", data_, read, [&](const Batch& batch) {
    for (size_t at = 0; at < tracks_.size(); ++at) {
      const Values values =
          is_first ? enter_model(at, batch) : tracks_[at].run(segments[at], batch.index);
      for (size_t output = 0; output < values.size(); ++output) {
        tracks_[at].store.put(outputs[at][output], batch.index, values[output]);
      }
    }
  });
  for (Track& track : tracks_) track.store.end_segment(track.segmenter.spent_at(cuts_made_));
  ++cuts_made_;
}

std::function<std::pair<Values, Values>(int64_t)> Sweep::prepare(const Slices& slices) const {
  const auto segment = [&](const Model& slice, const Track& track) {
    return std::make_shared<const Segment>(slice, track.weights, worker_.device(), precision_);
  };
  return [this, own = segment(slices.model, tracks_.front()),
          reference = slices.reference ? segment(*slices.reference, tracks_.back())
                                       : nullptr](int64_t batch) {
    return std::pair(tracks_.front().run(*own, batch),
                     reference ? tracks_.back().run(*reference, batch) : Values());
  };
}

void Sweep::visit(const Slices& slices, const Visit& visit) {
  const auto run = prepare(slices);
  ticks_of_phase_ = 0;
  worker_.visit(
      "observing layers", data_, [this](int64_t number) { return held_batch(number); },
      [&](const Batch& batch) {
        const auto [own, reference] = run(batch.index);
        visit(batch, own, reference);
      });
}

Tensors Sweep::sum(const Slices& slices, const std::vector<Shape>& shapes, const Observe& observe) {
  const auto run = prepare(slices);
  const auto process = [&](const Batch& batch, const Worker::AddTerm& add) {
    const auto [own, reference] = run(batch.index);
    observe(batch, own, reference, add);
  };
  enter(cuts_made_ - 1, Phase::kObserving);
  Tensors sums = worker_.sum("observing layers", data_, shapes, DType::kFloat32, process,
                             [this](int64_t number) { return held_batch(number); });
  enter(cuts_made_ - 1, Phase::kSolving);
  return sums;
}

Batch Sweep::held_batch(int64_t number) {
  const std::scoped_lock lock(mutex_);
  return batches_.at(number);
}

void Sweep::begin_bar() {
  outer_announce_ = worker_.exchange_announcer([this](const Workload& pass, int64_t /*done*/) {
    return [this, samples = std::max<int64_t>(pass.samples, 1)](int64_t done) {
      if (show_) show_(ticks_done_ + ticks_of_phase_ * done / samples);
    };
  });
  if (!*outer_announce_) return;
  const int64_t layers = layers_before_.back();
  const Workload whole{.activity = activity_,
                       .batches = data_.batch_count(),
                       .samples = layers * static_cast<int64_t>(Phase::kCount) * kTicksOfPhase,
                       .layers = layers};
  show_ = (*outer_announce_)(whole, ticks_done_);
}

void Sweep::enter(size_t stop, Phase phase) {
  ticks_of_phase_ = (layers_before_[stop + 1] - layers_before_[stop]) * kTicksOfPhase;
  ticks_done_ = layers_before_[stop] * static_cast<int64_t>(Phase::kCount) * kTicksOfPhase +
                ticks_of_phase_ * static_cast<int64_t>(phase);
}

}  // namespace wring
