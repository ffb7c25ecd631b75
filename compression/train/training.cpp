#include "compression/train/training.h"

#include <algorithm>

#include "compression/train/language_problem.h"
#include "compression/train/rate_choice.h"
#include "core/base/context.h"
#include "core/base/log.h"
#include "core/base/random.h"
#include "core/base/text.h"
#include "core/data/training_data.h"
#include "core/graph/edit.h"
#include "core/graph/mask.h"
#include "core/graph/packed/unpack_node.h"
#include "core/graph/quantizer.h"
#include "core/runtime/preparation.h"
#include "core/runtime/simplify.h"
#include "core/runtime/weights.h"
#include "quant/lower/qdq.h"
#include "worker/pass/pass.h"
#include "worker/train/batch_norm.h"
#include "worker/train/label_loss.h"
#include "worker/train/training.h"
#include "worker/worker.h"

namespace wring {
namespace {

// The layers whose weights must stay.
NameSet match_frozen(const std::vector<Weight>& weights, const std::vector<Mention>& patterns) {
  std::vector<std::string> layers;
  NameSet seen;
  for (const Weight& weight : weights) {
    std::ranges::copy_if(weight.layers, std::back_inserter(layers),
                         [&](const std::string& layer) { return seen.insert(layer).second; });
  }
  NameSet frozen;
  for (const Mention& pattern : patterns) {
    const auto matches = [&](const std::string& layer) {
      return matches_glob(pattern.text, layer);
    };
    if (std::ranges::none_of(layers, matches)) {
      throw InputError("{}: '{}' matches no node that has weights; {}", pattern.where, pattern.text,
                       suggest(pattern.text, layers));
    }
    std::ranges::copy_if(layers, std::inserter(frozen, frozen.end()), matches);
  }
  return frozen;
}

void initialize(Model& model, const std::vector<Weight>& weights, uint64_t seed) {
  const NamedTensors masks = find_masks(model);
  for_each_graph(model.graph, [&](Graph& graph) {
    for (size_t i = 0; i < weights.size(); ++i) {
      const auto constant = graph.constants.find(weights[i].name);
      if (constant == graph.constants.end()) continue;
      constant->second =
          initial_values(weights[i].role, constant->second.shape(), random_bits(seed, i));
      constant->second.freeze();
    }
  });
  add_masks(model, masks);
}

void add_parameters(TrainingProblem& problem, const std::vector<Weight>& weights) {
  for (const Weight& weight : weights) {
    if (weight.is_statistic()) continue;
    const WeightRole role = weight.role;
    problem.parameters.push_back({weight.name, role == WeightRole::kKernel ||
                                                   role == WeightRole::kMatrix ||
                                                   role == WeightRole::kTable});
  }
}

// Those of sub-graphs stay frozen, since micro-batches differ in how often they run.
void synchronize_batch_norms(TrainingProblem& problem, const NameSet& frozen) {
  const GraphIndex index(problem.model.graph);
  for (const Node& node : problem.model.graph.nodes) {
    if (node.op == "BatchNormalization" && !frozen.contains(node.name) &&
        index.constant(node.input(3)) != nullptr && index.constant(node.input(4)) != nullptr) {
      problem.nodes[node.name] = make_synchronized_batch_norm(node, index);
    }
  }
}

size_t count_synchronized(const TrainingProblem& problem) {
  return std::ranges::count_if(problem.model.graph.nodes, [&](const Node& node) {
    return node.op == "BatchNormalization" && problem.nodes.contains(node.name);
  });
}

std::string describe_batch_norms(const TrainingProblem& problem) {
  size_t all = 0;
  for_each_node(problem.model.graph,
                [&](const Node& node) { all += node.op == "BatchNormalization" ? 1 : 0; });
  if (all == 0) return "";
  const size_t synchronized = count_synchronized(problem);
  return fmt::format("; batch norms: {} synchronized, {} frozen", synchronized, all - synchronized);
}

// These are not errors, since a recipe may serve several models and lengths of run.
void warn_of_idle_keys(const TrainingProblem& problem, const TrainingSettings& settings,
                       int64_t iterations) {
  const auto warn = [&](const std::string& text) { log_warning(settings.where + ": " + text); };
  bool has_quantizer = false;
  for_each_node(problem.model.graph,
                [&](const Node& node) { has_quantizer |= is_quantizer(node); });
  if (settings.chooses_ranges && !has_quantizer) {
    warn(
        "the range methods have no effect, since nothing is quantized; put `quantize` before this "
        "step");
  }
  if (settings.sync_batch_norm && !settings.initialize_randomly &&
      count_synchronized(problem) == 0) {
    warn(
        "`batch_norm: sync` has no effect, since no batch norm is left to train; `quantize` and "
        "most exporters fold them away");
  }
  const ScheduleOptions& schedule = settings.loop.schedule;
  const auto steps = static_cast<double>(iterations);
  if (schedule.warmup > steps) {
    warn(fmt::format("the run ends after {} steps, within its `warmup` of {}", steps,
                     schedule.warmup));
  }
  for (const double milestone : schedule.milestones) {
    if (milestone < steps) continue;
    warn(fmt::format("the run ends after {} steps, before its milestone at {}", steps, milestone));
  }
}

// The first metric that reads labels, since the others favour whatever is most like the original.
const MetricOptions* choose_metric(const std::vector<MetricOptions>& metrics) {
  const auto labelled = std::ranges::find_if(
      metrics, [](const MetricOptions& metric) { return metric_traits(metric).needs_labels; });
  if (labelled != metrics.end()) return &*labelled;
  return metrics.empty() ? nullptr : &metrics.front();
}

std::vector<MetricOptions> metrics_for(const LabelLossOptions& loss, const Model& model) {
  std::vector<std::string> names{"top1", "perplexity"};
  if (loss.next_token.value_or(std::ranges::count(model.graph.inputs, loss.labels) > 0)) {
    names = {"perplexity"};
  }
  if (loss.kind == LossKind::kMse) names = {"rmse"};
  if (loss.kind == LossKind::kL1) names = {"mae"};
  std::vector<MetricOptions> metrics;
  metrics.reserve(names.size());
  for (const std::string& name : names) {
    metrics.push_back({name, loss.output, loss.labels, loss.ignore_label});
  }
  return metrics;
}

std::optional<Judge> make_judge(const TrainingProblem& problem, const StepContext& context,
                                const RemoveTeachers& strip) {
  if (context.tune == nullptr) return std::nullopt;
  const MetricOptions* metric = choose_metric(context.metrics);
  if (metric == nullptr) {
    return Judge{"loss", false, [&](const Model& model) {
                   return mean_loss(context.worker.pass(), problem, model, *context.tune);
                 }};
  }
  const MetricTraits traits = metric_traits(*metric);
  return Judge{metric->name, traits.higher_is_better, [&, metric, traits](Model model) {
                 if (strip) strip(model);
                 const Candidate baseline{traits.needs_labels ? &model : context.original};
                 return context.worker.evaluate(baseline, {&model}, context.tune, {*metric})
                     .front()
                     .compressed;
               }};
}

}  // namespace

TrainingProblem make_training_problem(Model model, const TrainingSettings& settings,
                                      uint64_t seed) {
  if (const std::string op = find_quantized_operator(model); !op.empty()) {
    throw InputError(
        "{}: the model's file is already quantized (it has {} nodes), so its float weights are "
        "gone; start from the float model, with a `quantize` step before this one",
        settings.where, op);
  }
  if (settings.initialize_randomly && !packed_constants(model.graph).empty()) {
    throw InputError(
        "{}: packed weights cannot start from random values; put this step before the one that "
        "packs them",
        settings.where);
  }
  const bool is_language = is_language_graph(model);
  if (!is_language) {
    widen_to_float32(model);
    leave_training_mode(model);
  }
  std::vector<Weight> weights = is_language ? language_weights(model) : separate_weights(model);
  const NameSet frozen = match_frozen(weights, settings.freeze);
  std::erase_if(weights, [&](const Weight& weight) {
    return std::ranges::any_of(weight.layers,
                               [&](const std::string& layer) { return frozen.contains(layer); });
  });

  TrainingProblem problem{std::move(model)};
  (is_language ? add_language_parameters : add_parameters)(problem, weights);
  if (settings.initialize_randomly) initialize(problem.model, weights, seed);
  if (problem.parameters.empty()) {
    throw InputError("{}: there is nothing to train: {}", settings.where,
                     frozen.empty() ? "the model has no float32 or float16 weights"
                                    : "`freeze` matches every layer");
  }
  if (settings.sync_batch_norm) synchronize_batch_norms(problem, frozen);
  add_quantizer_training(problem, settings.quantizers,
                         [&](const Node& node) { return frozen.contains(node.name); });
  return problem;
}

void add_label_loss(TrainingProblem& problem, const TrainingSettings& settings, double weight) {
  in_context(settings.where, [&] { add_label_loss(problem, settings.loss, weight); });
}

StepPlan plan_training(const TrainingProblem& problem, const TrainingSettings& settings) {
  const GraphIndex index(problem.model.graph);
  int64_t values = 0;
  for (const Parameter& parameter : problem.parameters) {
    values += index.constant(parameter.name)->size();
  }
  const TrainingOptions& loop = settings.loop;
  StepPlan plan{
      .summary = fmt::format(
          "trains {} parameters in {} tensors{}, by {} at a rate {}, {}{}", values,
          problem.parameters.size(), settings.initialize_randomly ? " from random values" : "",
          optimizer_names()[static_cast<size_t>(loop.optimizer.kind)],
          settings.finds_rate ? "that short trials find"
                              : fmt::format("of {:g}", loop.schedule.learning_rate),
          loop.iterations ? fmt::format("iterations: {}", *loop.iterations)
                          : fmt::format("epochs: {:g}", loop.epochs),
          describe_batch_norms(problem)),
      .trains = true,
      .learns_anew = true,
      .label_metrics = metrics_for(settings.loss, problem.model)};
  const std::string& labels = settings.loss.labels;
  if (labels != LabelLossOptions().labels &&
      std::ranges::count(problem.model.graph.inputs, labels) == 0) {
    plan.label_arrays.push_back(labels);
  }
  return plan;
}

void check_training_keys(const TrainingProblem& problem, const TrainingSettings& settings,
                         const StepContext& context) {
  if (context.tune == nullptr && settings.loop.tune_every) {
    throw InputError("{}: `tune_every` needs data; add `tune: PATH` under `data`", settings.where);
  }
  if (context.train == nullptr) return;
  warn_of_idle_keys(problem, settings, count_iterations(settings.loop, *context.train));
}

void rehearse_training(const TrainingProblem& problem, const TrainingSettings& settings,
                       const StepContext& context) {
  check_training_keys(problem, settings, context);
  in_context(settings.where, [&] {
    rehearse(context.worker.pass(), problem, *context.train,
             context.metrics.empty() ? context.tune : nullptr);
  });
}

StepOutcome run_training(const TrainingProblem& problem, const TrainingSettings& settings,
                         const StepContext& context, Model& result, const RemoveTeachers& strip,
                         const std::vector<Loss>& excess) {
  RatedTraining trained;
  in_context(settings.where, [&] {
    trained = train_at_chosen_rate(problem, excess, settings, context,
                                   make_judge(problem, context, strip));
  });
  const std::string& failure = trained.outcome.training->failure;
  if (!failure.empty()) log_warning(settings.where + ": " + failure);
  result = std::move(trained.model);
  if (strip) strip(result);
  remove_unused(result);
  return std::move(trained.outcome);
}

}  // namespace wring
