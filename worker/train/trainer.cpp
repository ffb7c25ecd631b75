#include "worker/train/trainer.h"

#include <algorithm>
#include <cmath>

#include "core/graph/encoding.h"
#include "core/stats/metric.h"
#include "core/tensor/autodiff.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// This rank's part of `importance` times the loss of a global batch.
Tensor own_part(const std::vector<LossTerm>& own, const LossSums& whole, double importance) {
  Tensor loss = Tensor::scalar(0.0F);
  for (size_t i = 0; i < own.size(); ++i) {
    const double count = whole.terms[i].count;
    loss = loss + own[i].total * (count > 0 ? own[i].weight * importance / count : 0);
  }
  return loss;
}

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
                 const OptimizerOptions& options, Team& team, Device& device, int threads)
    : problem_(problem),
      data_(data),
      padding_(problem.model),
      exchange_(team, threads),
      tables_(problem, options.sparse_tables, team, device),
      executor_(tables_.rest(), device, exchange_),
      parameters_(problem.model, executor_.parameters(), device),
      optimizer_(options, parameters_.buckets()),
      values_before_update_(parameters_.values()) {
  if (executor_.parameters().empty() && tables_.empty()) {
    throw InputError("the loss depends on no weight that may change; check `output` and `freeze`");
  }
}

Trainer::Outcome Trainer::step(int64_t batches, const std::function<Share()>& next_share,
                               double learning_rate) {
  Outcome outcome;
  exchange_.run([&] { outcome = compute_step(batches, next_share, learning_rate); });
  return outcome;
}

Trainer::Outcome Trainer::compute_step(int64_t batches, const std::function<Share()>& next_share,
                                       double learning_rate) {
  Outcome outcome;
  double total_importance = 0;
  for (int64_t batch = 0; batch < batches; ++batch) {
    const Share share = next_share();
    const Tensors leaves = parameters_.leaves();
    std::vector<LossTerm> own = forward(share, leaves);
    const LossSums whole = sum_over_ranks(own);
    outcome.losses.add(whole);
    if (!std::isfinite(whole.loss())) return {outcome.losses, "loss"};

    // The counts of later batches are not known yet, so the division comes at the end. That has
    // room for one count: several terms have only the samples in common.
    double importance = 1;
    if (batches > 1) {
      importance =
          own.size() == 1 ? whole.terms[0].count : static_cast<double>(share.global_samples);
    }
    total_importance += importance;
    const Tensor loss = own_part(own, whole, importance);
    own.clear();
    gather_gradients(loss, leaves, batch == 0, batch + 1 == batches);
  }
  std::vector<Bucket> rows = tables_.take_used_rows(exchange_);
  exchange_.finish_sums();
  parameters_.apply_masks(&Bucket::gradient);

  Tensors values = parameters_.values();
  if (!optimizer_.step(learning_rate, total_importance > 0 ? 1 / total_importance : 1, rows)) {
    return {outcome.losses, "gradient"};
  }
  parameters_.apply_masks(&Bucket::values);  // momentum outlasts a new mask
  values_before_update_ = std::move(values);
  tables_.update(rows);
  for (const auto& [name, node] : problem_.nodes) node->end_step(exchange_);
  return outcome;
}

std::vector<LossTerm> Trainer::forward(const Share& share, const Tensors& leaves) {
  std::vector<LossTerm> sums;
  for (const auto& [batch, stands_in] : share.pieces) {
    exchange_.begin_pass(stands_in ? 0 : batch.samples);
    std::vector<LossTerm> terms;
    try {
      const Batch fed = with_extra_inputs(problem_, batch);
      const MarkedTensors tensors = executor_.run(fed.inputs, padding_.trace(fed), leaves);
      terms = loss_terms(problem_, loss_inputs(tensors, batch));
    } catch (const LabelError& error) {
      throw InputError("{}: {}", data_.locate_label(share.epoch, batch.first_sample + error.row()),
                       error.what());
    }
    for (size_t i = 0; i < terms.size(); ++i) {
      // A stand-in still goes back through the model, to join the reductions on the way.
      if (stands_in) terms[i] = {terms[i].name, terms[i].total * 0.0, 0, terms[i].weight};
      if (i >= sums.size()) continue;
      terms[i].total = terms[i].total + sums[i].total;
      terms[i].count += sums[i].count;
    }
    sums = std::move(terms);
  }
  return sums;
}

LossSums Trainer::sum_over_ranks(const std::vector<LossTerm>& own) {
  std::vector<double> numbers;
  for (const LossTerm& term : own) {
    numbers.insert(numbers.end(), {term.total.item<double>(), term.count});
  }
  numbers = exchange_.sum(Tensor::of(numbers)).to_vector<double>();
  LossSums whole;
  for (size_t i = 0; i < own.size(); ++i) {
    whole.terms.push_back({own[i].name, own[i].weight, numbers[2 * i], numbers[2 * i + 1]});
  }
  return whole;
}

// In a step's last batch, each bucket sets out as soon as it and those before it are whole.
void Trainer::gather_gradients(const Tensor& loss, const Tensors& leaves, bool is_first,
                               bool is_last) {
  std::vector<Bucket>& buckets = parameters_.buckets();
  std::vector<size_t> delivered(buckets.size());
  size_t sent = 0;
  backward(loss, leaves, [&](size_t parameter, const Tensor& gradient) {
    if (is_first) {
      parameters_.set_gradient(parameter, gradient);
    } else {
      parameters_.add_gradient(parameter, gradient);
    }
    ++delivered[parameters_.bucket_of(parameter)];
    while (is_last && sent < buckets.size() && delivered[sent] == buckets[sent].members) {
      exchange_.start_sum(buckets[sent++].gradient);
    }
  });
}

void Trainer::undo_last_update() {
  tables_.undo_last_update();
  std::vector<Bucket>& buckets = parameters_.buckets();
  for (size_t i = 0; i < buckets.size(); ++i) buckets[i].values = values_before_update_[i];
}

void Trainer::grow_masks(double progress) {
  // Not model(), in which the nodes have stored their state and given up their parameters.
  Model grown = with_grown_masks_.value_or(problem_.model);
  parameters_.write(parameters_.values(), grown);
  problem_.masking.grow(grown, progress);
  parameters_.adopt_masks(grown);
  values_before_update_ = parameters_.values();
  with_grown_masks_ = std::move(grown);
}

Model Trainer::model() const {
  Model model = with_grown_masks_.value_or(problem_.model);
  parameters_.write(parameters_.values(), model);
  tables_.write(model);
  for (const auto& [name, node] : problem_.nodes) node->store(model);
  if (problem_.settle) problem_.settle(model);
  return model;
}

std::string Trainer::state() const {
  std::optional<Model> grown;
  if (with_grown_masks_) grown = BaseConstants(problem_.model).left_out_of(*with_grown_masks_);
  std::vector<Tensors> buckets;
  for (const Bucket& bucket : parameters_.buckets()) {
    buckets.push_back({bucket.values, bucket.first_moment, bucket.second_moment,
                       values_before_update_[buckets.size()]});
  }
  std::map<std::string, Tensors> nodes;
  for (const auto& [name, node] : problem_.nodes) nodes[name] = node->state();
  return encode(grown, buckets, nodes, tables_.state(), optimizer_.steps());
}

void Trainer::restore(std::string_view state) {
  std::vector<Tensors> buckets;
  std::map<std::string, Tensors> nodes;
  std::vector<std::string> tables;
  int64_t steps = 0;
  decode(state, with_grown_masks_, buckets, nodes, tables, steps);
  if (with_grown_masks_) {
    BaseConstants(problem_.model).put_back(*with_grown_masks_);
    parameters_.adopt_masks(*with_grown_masks_);
  }
  for (size_t i = 0; i < parameters_.buckets().size(); ++i) {
    Bucket& bucket = parameters_.buckets()[i];
    auto saved = buckets.at(i).begin();
    for (Tensor* part :
         {&bucket.values, &bucket.first_moment, &bucket.second_moment, &values_before_update_[i]}) {
      *part = saved->defined() ? to_device(*saved, bucket.gradient.device()) : Tensor();
      ++saved;
    }
  }
  for (const auto& [name, node] : problem_.nodes) node->restore(nodes.at(name));
  tables_.restore(tables);
  optimizer_.set_steps(steps);
}

}  // namespace wring
