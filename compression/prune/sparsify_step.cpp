#include "compression/prune/sparsify_step.h"

#include <algorithm>
#include <charconv>
#include <set>

#include "compression/mentions.h"
#include "compression/train/training.h"
#include "core/base/error.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "core/graph/index.h"
#include "core/graph/mask.h"
#include "core/graph/selection.h"
#include "core/settings/settings_checks.h"
#include "prune/budget.h"
#include "prune/sparsity.h"

namespace wring {
namespace {

using enum SparsityRule::Kind;

constexpr int64_t kLongestRun = 256;

SparsityRule read_pattern(const Settings& value) {
  const std::string text = value.text();
  const char* const end = text.data() + text.size();
  SparsityRule rule{kPattern};
  const char* const colon = std::from_chars(text.data(), end, rule.kept).ptr;
  if (colon == end || *colon != ':' || std::from_chars(colon + 1, end, rule.run).ptr != end ||
      rule.kept < 1 || rule.kept >= rule.run || rule.run > kLongestRun) {
    value.fail(fmt::format(
        "'{}' is no pattern; write \"N:M\", in quotes, to keep N of every M weights, with N less "
        "than M and M at most {}",
        text, kLongestRun));
  }
  return rule;
}

SparsityRule read_rule(const Settings& keys, bool is_required) {
  const std::string given = sole_key(keys, {"ratio", "threshold", "pattern"}, "what to zero");
  if (given.empty() && is_required) keys.fail("give a `ratio`, a `threshold` or a `pattern`");
  if (given.empty() || given == "ratio") {
    const bool is_global = keys["scope"].choice() == "global";
    return {is_global ? kGlobalRatio : kRatio, read_removed_share(keys["ratio"])};
  }
  if (keys["scope"].present()) keys["scope"].fail("this applies only with `ratio`");
  if (given == "pattern") return read_pattern(keys["pattern"]);
  return {kThreshold, keys["threshold"].real()};
}

std::string describe(const SparsityRule& rule) {
  if (rule.kind == kPattern) return fmt::format("{}:{}", rule.kept, rule.run);
  if (rule.kind == kThreshold) return fmt::format("threshold {:g}", rule.amount);
  return fmt::format("{}ratio {:g}", rule.kind == kGlobalRatio ? "global " : "", rule.amount);
}

// The names in `ops` that select the layer.
std::vector<std::string> op_names(const Node& layer, const Tensor& weight) {
  if (layer.op != "Conv" || weight.rank() < 3) return {layer.op};
  if (layer.integer("group", 1) > 1 && weight.dim(1) == 1) return {"DepthwiseConv"};
  if (weight.size() == weight.dim(0) * weight.dim(1)) return {"Conv", "PointwiseConv"};
  return {"Conv"};
}

int64_t count_zeros(const Tensor& values) {
  return std::ranges::count(values.to_vector<float>(), 0.0F);
}

// Counts the zeros that the weights have in fact.
StepOutcome account(const Model& model, const std::vector<SparseWeight>& weights) {
  const GraphIndex index(model.graph);
  StepOutcome outcome;
  OutcomeTable table{"weights", {"weight", "layer", "elements", "zeros", "sparsity"}};
  std::set<std::string> counted;
  int64_t elements = 0;
  int64_t zeros = 0;
  for (const SparseWeight& weight : weights) {
    const Node& node = *weight.layer;
    if (outcome.layers.empty() || outcome.layers.back().name != node.name) {
      outcome.layers.push_back({node.name, node.op});
    }
    LayerOutcome& layer = outcome.layers.back();
    layer.detail += (layer.detail.empty() ? "" : "; ") + weight.dense_because;
    const Tensor* values = index.constant(weight.constant);
    if (values == nullptr || values->size() == 0) continue;
    const int64_t own = count_zeros(*values);
    const double sparsity = share(own, values->size());
    if (weight.dense_because.empty()) {
      layer.compressed = true;
      layer.detail += fmt::format("{:.1f}% zeros, by {}", 100 * sparsity, describe(weight.rule));
    }
    if (!counted.insert(weight.constant).second) continue;
    table.rows.push_back({weight.constant, node.name, values->size(), own, sparsity});
    elements += values->size();
    zeros += own;
  }
  outcome.summary = fmt::format("{} of {} layers; {:.1f}% of all layers' {} weights are zero",
                                std::ranges::count_if(outcome.layers, &LayerOutcome::compressed),
                                outcome.layers.size(), 100 * share(zeros, elements), elements);
  outcome.tables = {
      {"sparsity", {"elements", "zeros", "sparsity"}, {{elements, zeros, share(zeros, elements)}}},
      std::move(table)};
  return outcome;
}

class SparsifyStep : public Step {
 public:
  explicit SparsifyStep(const Settings& keys)
      : rule_(read_rule(keys, false)),
        ops_(read_choices(keys["ops"])),
        exclude_(read_mentions(keys["exclude"])),
        exclude_after_(read_mentions(keys["exclude_after"])),
        where_(keys.where()) {
    for (const Settings& entry : keys["overrides"].items()) {
      const std::vector<Mention> patterns = read_match(entry);
      overrides_.emplace_back(patterns, read_rule(entry, true));
    }
    read_schedule(keys);
  }

  StepPlan plan(Model& model, const Target& /*target*/) const override {
    StepPlan plan;
    if (training_) {
      plan = plan_training(make_problem(model, 0), *training_);
      plan.summary = fmt::format(", in {} rounds while it {}", schedule_.rounds, plan.summary);
    }
    StepOutcome outcome = sparsify(model);
    plan.summary = fmt::format("{}: {}{}", describe(rule_), outcome.summary, plan.summary);
    plan.layers = std::move(outcome.layers);
    return plan;
  }

  void rehearse(const Model& model, const StepContext& context) const override {
    if (training_) rehearse_training(make_problem(model, context.seed), *training_, context);
  }

  StepOutcome run(Model& model, const StepContext& context) const override {
    StepOutcome outcome = training_ ? sparsify_gradually(model, context) : sparsify(model);
    warn_of_empty_layers(model);
    return outcome;
  }

 private:
  void read_schedule(const Settings& keys) {
    if (!keys["epochs"].present() && !keys["iterations"].present()) {
      refuse_keys(keys, {"rounds", "ramp", "initial_ratio", "learning_rate", "optimizer"},
                  "this is for training; add `epochs` or `iterations`");
      return;
    }
    training_ = read_training_settings(keys);
    schedule_.rounds = keys["rounds"].integer();
    schedule_.ramp = keys["ramp"].real();
    const Settings initial = keys["initial_ratio"];
    if (rule_.kind == kRatio || rule_.kind == kGlobalRatio) {
      initial_ratio_ = read_removed_share(initial);
      if (initial_ratio_ > rule_.amount) initial.fail("this must not be above `ratio`");
    } else if (initial.present()) {
      initial.fail("this applies only with `ratio`");
    }
  }

  void apply_overrides(const Model& model, std::vector<SparseWeight>& weights) const {
    for (const auto& [patterns, rule] : overrides_) {
      for (const Mention& pattern : patterns) {
        const Exclusions matches(model.graph, {pattern}, {});
        bool has_effect = false;
        for (SparseWeight& weight : weights) {
          if (matches.exclusion(*weight.layer).empty()) continue;
          weight.rule = rule;
          has_effect = true;
        }
        if (has_effect) continue;
        throw InputError("{}: '{}' matches no convolution, product or recurrent layer",
                         pattern.where, pattern.text);
      }
    }
  }

  std::string why_unwanted(const SparseWeight& weight, const Tensor& values) const {
    const std::vector<std::string> names = op_names(*weight.layer, values);
    if (std::ranges::find_first_of(names, ops_) == names.end()) {
      return fmt::format("{} is not in `ops`", names.front());
    }
    const bool is_idle = weight.rule.kind != kPattern && weight.rule.amount == 0;
    return is_idle ? "it has " + describe(weight.rule) : "";
  }

  std::vector<SparseWeight> select(const Model& model) const {
    std::vector<SparseWeight> weights = find_sparse_weights(model);
    for (SparseWeight& weight : weights) weight.rule = rule_;
    apply_overrides(model, weights);
    const Exclusions exclusions(model.graph, exclude_, exclude_after_);
    const GraphIndex index(model.graph);
    for (SparseWeight& weight : weights) {
      std::string& reason = weight.dense_because;
      if (reason.empty()) reason = exclusions.exclusion(*weight.layer);
      if (reason.empty()) reason = why_unwanted(weight, *index.constant(weight.constant));
    }
    check_rules(model, weights);
    if (weights.empty()) {
      throw InputError("{}: the model has no convolution, product or recurrent layer", where_);
    }
    if (std::ranges::none_of(weights, &std::string::empty, &SparseWeight::dense_because)) {
      throw InputError("{}: this step would zero nothing. For '{}', the reason is: {}", where_,
                       weights.front().layer->name, weights.front().dense_because);
    }
    return weights;
  }

  StepOutcome sparsify(Model& model) const {
    const std::vector<SparseWeight> weights = select(model);
    add_masks(model, choose_masks(model, weights));
    return account(model, weights);
  }

  StepOutcome sparsify_gradually(Model& model, const StepContext& context) const {
    const TrainingProblem problem = make_problem(std::move(model), context.seed);
    StepOutcome trained = run_training(problem, *training_, context, model);
    StepOutcome outcome = account(model, select(model));
    outcome.training = std::move(trained.training);
    if (!trained.summary.empty()) outcome.summary += "; " + trained.summary;
    std::ranges::move(trained.tables, std::back_inserter(outcome.tables));
    return outcome;
  }

  // A threshold or a global ratio can take all of a layer whose weights are merely small.
  void warn_of_empty_layers(const Model& model) const {
    const GraphIndex index(model.graph);
    std::vector<std::string> layers;
    for (const SparseWeight& weight : select(model)) {
      if (!weight.dense_because.empty()) continue;
      const Tensor& values = *index.constant(weight.constant);
      if (count_zeros(values) == values.size()) layers.push_back(weight.layer->name);
    }
    if (layers.empty()) return;
    log_warning(
        fmt::format("{}: every weight is now zero in {}; ask for fewer zeros, or use `exclude`",
                    where_, join(layers, 4)));
  }

  // Training never sees a frozen weight change, so those get their whole masks beforehand.
  TrainingProblem make_problem(Model model, uint64_t seed) const {
    TrainingProblem problem = make_training_problem(std::move(model), *training_, seed);
    NamedTensors fixed = choose_masks(problem.model, select(problem.model));
    for (const Parameter& parameter : problem.parameters) fixed.erase(parameter.name);
    add_masks(problem.model, fixed);
    add_label_loss(problem, *training_);
    problem.masking = schedule_;
    problem.masking.grow = [this](Model& current, double progress) {
      add_masks(current, choose_masks(current, select(current), {progress, initial_ratio_}));
    };
    return problem;
  }

  SparsityRule rule_;
  std::vector<std::string> ops_;
  std::vector<Mention> exclude_;
  std::vector<Mention> exclude_after_;
  std::string where_;
  std::vector<std::pair<std::vector<Mention>, SparsityRule>> overrides_;  // the last decides
  std::optional<TrainingSettings> training_;
  MaskSchedule schedule_;
  double initial_ratio_ = 0;
};

}  // namespace

std::unique_ptr<Step> make_sparsify_step(const Settings& settings, const Target& /*target*/) {
  return std::make_unique<SparsifyStep>(settings);
}

}  // namespace wring
