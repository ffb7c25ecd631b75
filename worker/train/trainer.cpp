#include "worker/train/trainer.h"

#include <algorithm>
#include <cmath>

#include "core/graph/encoding.h"
#include "core/stats/metric.h"
#include "core/tensor/autodiff.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "worker/comm/communicator.h"
#include "worker/comm/team.h"

namespace wring {
namespace {

Tensor read_extra_input(const std::string& name, const ExtraInput& input, const Batch& batch) {
  const auto found = batch.labels.find(input.array);
  if (found == batch.labels.end()) {
    throw InputError(
        "the data has no array '{}' for the input '{}'; save one in the .npz file, with a row for "
        "each sample",
        input.array, name);
  }
  const Tensor rows = map(MapOp::kMin, iota(batch.rows), Tensor::scalar(batch.samples - 1));
  Tensor values = take(found->second, rows, 0);
  if (!input.shape) return values;
  // Reading drops the second axis of a column.
  if (values.rank() == 1 && input.shape->size() == 2) values = unsqueeze(values, 1);
  const auto fits = [](int64_t given, int64_t wanted) { return wanted < 0 || given == wanted; };
  if (std::ranges::equal(values.shape(), *input.shape, fits)) return values;
  throw InputError(
      "a batch of the array '{}' is {}, but the input '{}' takes {}; save it in that shape",
      input.array, to_string(values.shape()), name, to_string(*input.shape));
}

}  // namespace

void LossSums::add(const LossSums& more) {
  if (terms.empty()) {
    terms = more.terms;
    return;
  }
  for (size_t i = 0; i < more.terms.size(); ++i) {
    terms[i].total += more.terms[i].total;
    terms[i].count += more.terms[i].count;
  }
}

double LossSums::loss() const {
  double loss = 0;
  for (const Term& term : terms) loss += term.weight * term.mean();
  return loss;
}

bool LossSums::counts_anything() const {
  return std::ranges::any_of(terms, [](const Term& term) { return term.count > 0; });
}

Batch with_extra_inputs(const TrainingProblem& problem, Batch batch) {
  for (const auto& [name, input] : problem.extra_inputs) {
    batch.inputs[name] =
        cast(read_extra_input(name, input, batch), problem.model.types.at(name).dtype);
    batch.input_masks[name] = {};
  }
  return batch;
}

LossInputs loss_inputs(const MarkedTensors& tensors, const Batch& batch) {
  LossInputs inputs{.labels = batch.labels, .mask = mask_of_samples(batch)};
  for (const auto& [name, tensor] : tensors) {
    auto [value, valid] = without_repeats(tensor, batch);
    inputs.tensors[name] = std::move(value);
    inputs.valid[name] = std::move(valid);
  }
  return inputs;
}

LossFeeder::LossFeeder(const TrainingProblem& problem, const Model& model, Device& device)
    : problem_(problem),
      padding_(model),
      executor_(computing(model, problem.tensors), device, {}, problem.copies()) {}

LossInputs LossFeeder::operator()(const Batch& batch) const {
  const Batch fed = with_extra_inputs(problem_, batch);
  PaddingTrace trace = padding_.trace(fed);
  const std::vector<MarkedTensor> values = executor_.run(fed.inputs, trace);
  MarkedTensors tensors;
  for (size_t i = 0; i < values.size(); ++i) tensors[problem_.tensors[i]] = values[i];
  return loss_inputs(tensors, batch);
}

std::vector<LossTerm> loss_terms(const TrainingProblem& problem, const LossInputs& inputs) {
  std::vector<LossTerm> terms;
  for (const Loss& loss : problem.losses)
    std::ranges::move(loss(inputs), std::back_inserter(terms));
  return terms;
}

Trainer::Trainer(const TrainingProblem& problem, const TrainingData& data,
                 const OptimizerOptions& options, const Pass& pass, const Seating& seating)
    : problem_(problem),
      data_(data),
      team_(pass.team),
      seating_(seating),
      padding_(problem.model),
      exchange_(pass),
      tables_(problem, options.sparse_tables, pass.device),
      executor_(tables_.rest(), pass.device, exchange_),
      parameters_(problem.model, executor_.parameters(), pass.team, pass.device),
      optimizer_(options, parameters_.shards(), pass) {
  if (executor_.parameters().empty() && tables_.empty()) {
    throw InputError("the loss depends on no weight that may change; check `output` and `freeze`");
  }
}

Trainer::Outcome Trainer::step(int64_t batches, const std::function<Share()>& next_share,
                               double learning_rate) {
  Outcome outcome;
  double importance = 0;
  for (int64_t batch = 0; batch < batches; ++batch) {
    const Share share = next_share();
    const LossSums losses = run_batch(share);
    outcome.losses.add(losses);
    if (!std::isfinite(losses.loss())) return {outcome.losses, "loss"};
    importance += losses.terms.size() == 1 ? losses.terms[0].count
                                           : static_cast<double>(share.global_samples);
  }
  std::vector<Shard> rows = tables_.take_used_rows();
  if (!optimizer_.step(learning_rate, importance > 0 ? 1 / importance : 1, rows)) {
    return {outcome.losses, "gradient"};
  }
  parameters_.share_values();
  tables_.update(rows);
  end_step();
  return outcome;
}

// Each bucket sets out as soon as it and those before it are whole.
LossSums Trainer::run_batch(const Share& share) {
  const Stretch own = seating_.share(team_.rank(), share.micro_batches);
  ParameterStore::Gradients gradients(parameters_, seating_, share.micro_batches);
  std::vector<std::vector<LossSums::Term>> losses(own.size());
  const auto compute = [&](int64_t number) {
    const Tensors leaves = parameters_.leaves();
    std::vector<LossTerm> terms = forward(share, share.own[number - own.first], leaves);
    for (const auto& [name, total, count, weight] : terms) {
      losses[number - own.first].push_back({name, weight, total.item<double>(), count});
    }
    const Tensor loss = weigh(std::exchange(terms, {}), share.global_samples);
    backward(loss, leaves, [&](size_t parameter, Tensor gradient) {
      const auto completed = gradients.add(number, parameter, std::move(gradient));
      if (completed) exchange_.mark_ready(*completed);
    });
  };
  {
    const WorkTrace::Span span(team_.trace(), WorkTrace::Kind::kBatches, share.micro_batches,
                               "training");
    exchange_.run({share.micro_batches, own, compute, parameters_.shards().size(),
                   [&](size_t bucket) { gradients.send(bucket); }});
  }
  tables_.share_gradients(team_);

  LossSums whole;
  for (const std::string& message : team_.all_gather(encode(losses))) {
    for (auto& terms : decoded<decltype(losses)>(message)) whole.add({std::move(terms)});
  }
  return whole;
}

std::vector<LossTerm> Trainer::forward(const Share& share, const Batch& batch,
                                       const Tensors& leaves) const {
  try {
    const Batch fed = with_extra_inputs(problem_, batch);
    const MarkedTensors tensors = executor_.run(fed.inputs, padding_.trace(fed), leaves);
    return loss_terms(problem_, loss_inputs(tensors, batch));
  } catch (const LabelError& error) {
    throw InputError("{}: {}", data_.locate_label(share.epoch, batch.first_sample + error.row()),
                     error.what());
  }
}

// A step divides its gradients only at its end, so one term need not wait for the batch's count.
// Several must, since they have only the samples in common.
Tensor Trainer::weigh(const std::vector<LossTerm>& terms, int64_t global_samples) {
  if (terms.size() == 1) return terms[0].total * terms[0].weight;
  std::vector<double> counts(terms.size());
  std::ranges::transform(terms, counts.begin(), &LossTerm::count);
  counts = exchange_.sum_over_batch(Tensor::of(counts)).to_vector<double>();
  Tensor loss = Tensor::scalar(0.0F);
  for (size_t i = 0; i < terms.size(); ++i) {
    const double weight = terms[i].weight * static_cast<double>(global_samples);
    loss = loss + terms[i].total * (counts[i] > 0 ? weight / counts[i] : 0);
  }
  return loss;
}

void Trainer::end_step() {
  std::vector<TrainingNode*> watchers;
  Tensors sightings;
  for (const auto& [name, node] : problem_.nodes) {
    if (Tensor own = node->take_sightings(); own.defined()) {
      watchers.push_back(node.get());
      sightings.push_back(std::move(own));
    }
  }
  if (watchers.empty()) return;
  Tensor greatest = concatenate(sightings, 0) + 0.0;
  team_.reduce(greatest, Reduction::kMax);
  for (int64_t at = 0, first = 0; at < std::ssize(watchers); first += sightings[at++].size()) {
    watchers[at]->end_step(slice(greatest, 0, first, sightings[at].size()));
  }
}

void Trainer::undo_last_update() {
  tables_.undo_last_update();
  for (Shard& shard : parameters_.shards()) shard.values = shard.earlier_values;
  parameters_.share_values();
}

void Trainer::grow_masks(double progress) {
  // Not model(), in which the nodes have stored their state and given up their parameters.
  Model grown = with_grown_masks_.value_or(problem_.model);
  parameters_.write(grown);
  problem_.masking.grow(grown, progress);
  parameters_.adopt_masks(grown);
  for (Shard& shard : parameters_.shards()) shard.earlier_values = shard.values;
  with_grown_masks_ = std::move(grown);
}

Model Trainer::model() const {
  Model model = with_grown_masks_.value_or(problem_.model);
  parameters_.write(model);
  tables_.write(model);
  for (const auto& [name, node] : problem_.nodes) node->store(model);
  if (problem_.settle) problem_.settle(model);
  return model;
}

// A bucket at a time, so that no rank holds another's whole state.
Journal::Save Trainer::gather_state() {
  const auto state = std::make_shared<BlobEncoder>();
  // A full temporary folder fails the checkpoint, and not the job.
  std::exception_ptr failure;
  const auto keep = [&](const auto&... values) {
    try {
      if (team_.is_coordinator() && !failure) (*state)(values...);
    } catch (const Error&) {
      failure = std::current_exception();
    }
  };
  std::optional<Model> grown;
  if (with_grown_masks_) grown = BaseConstants(problem_.model).left_out_of(*with_grown_masks_);
  const uint64_t buckets = parameters_.shards().size();
  keep(grown, buckets);
  for (size_t bucket = 0; bucket < buckets; ++bucket) keep(parameters_.gather_state(bucket));
  std::map<std::string, Tensors> nodes;
  for (const auto& [name, node] : problem_.nodes) nodes[name] = node->state();
  keep(nodes, tables_.state(), optimizer_.steps());
  return [state, failure] {
    if (failure) std::rethrow_exception(failure);
    return std::move(*state).finish();
  };
}

void Trainer::restore(std::string_view state) {
  ByteReader read(state);
  uint64_t buckets = 0;
  read(with_grown_masks_, buckets);
  if (with_grown_masks_) {
    BaseConstants(problem_.model).put_back(*with_grown_masks_);
    parameters_.adopt_masks(*with_grown_masks_);
  }
  for (size_t bucket = 0; bucket < buckets; ++bucket) {
    Tensors saved;
    read(saved);
    parameters_.restore(bucket, saved);
  }
  std::map<std::string, Tensors> nodes;
  std::vector<std::string> tables;
  int64_t steps = 0;
  read(nodes, tables, steps);
  for (const auto& [name, node] : problem_.nodes) node->restore(nodes.at(name));
  tables_.restore(tables);
  optimizer_.set_steps(steps);
}

}  // namespace wring
