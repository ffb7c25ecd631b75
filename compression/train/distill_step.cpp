#include "compression/train/distill_step.h"

#include <algorithm>
#include <functional>

#include "compression/language/own_text.h"
#include "compression/model_key.h"
#include "compression/train/language_distillation.h"
#include "compression/train/language_problem.h"
#include "compression/train/train_keys.h"
#include "compression/train/training.h"
#include "core/base/context.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "core/files/file_format.h"
#include "core/graph/edit.h"
#include "core/runtime/executor.h"
#include "core/tensor/math.h"
#include "distill/merge.h"
#include "distill/pairing.h"
#include "worker/pass/padding.h"
#include "worker/worker.h"

namespace wring {
namespace {

// What feeds one of a teacher's inputs.
struct Feed {
  std::string name;                // of the student's input, or of the array
  bool is_array = false;           // of the data
  std::optional<double> constant;  // serves unless the student has an input of that name
};

struct Teacher {
  std::string name;
  std::optional<Model> model;  // absent for the original
  ModelFile file;
  std::map<std::string, Feed> inputs;
  std::string where;
};

struct LossEntry {
  Comparison wanted;
  std::string teacher;  // empty for every one
  double weight = 1;
  std::string where;
};

Feed read_feed(const Settings& value) {
  if (value.is_mapping()) return {value["array"].text(), true};
  Feed feed{value.text()};
  if (value.is_flag()) feed.constant = value.flag() ? 1 : 0;
  if (value.is_number()) feed.constant = value.real();
  return feed;
}

Teacher read_teacher(const Settings& item, size_t number) {
  const Settings keys = item.expanded();
  Teacher teacher{
      .name = keys["name"].text(number == 1 ? "teacher" : fmt::format("teacher{}", number)),
      .where = item.where()};
  for (const std::string& input : keys["inputs"].keys()) {
    teacher.inputs[input] = read_feed(keys["inputs"][input]);
  }
  if (!keys["model"].present()) return teacher;
  teacher.file = read_model_key(keys["model"]);
  in_context(teacher.where, [&] {
    teacher.model = load_model(teacher.file, InputSizes::kFreeIfSure);
    // A language model's weights stay in their file, unless it comes to be merged.
    if (!is_language_graph(*teacher.model)) teacher.model = as_teacher(*std::move(teacher.model));
    require_supported(*teacher.model);
  });
  return teacher;
}

std::vector<Teacher> read_teachers(const Settings& list, const std::string& step) {
  std::vector<Teacher> teachers;
  for (const Settings& item : list.items()) {
    Teacher teacher = read_teacher(item, teachers.size() + 1);
    if (std::ranges::count(teachers, teacher.name, &Teacher::name) > 0) {
      item.fail(fmt::format("two teachers are named '{}'; give each its own `name`", teacher.name));
    }
    teachers.push_back(std::move(teacher));
  }
  if (teachers.empty()) teachers.push_back({.name = "teacher", .where = step});
  return teachers;
}

// A key that the loss has no use for stays unread, and so is refused.
DistillationOptions read_loss_options(const Settings& keys, const DistillationLoss& loss) {
  const auto takes = [&](const std::string& key) {
    return std::ranges::count(loss.options, key) > 0;
  };
  DistillationOptions options;
  if (takes("temperature")) options.temperature = keys["temperature"].real();
  if (takes("teacher_temperature")) {
    options.teacher_temperature = keys["teacher_temperature"].real(options.temperature);
  }
  if (takes("alpha")) options.alpha = keys["alpha"].real();
  if (takes("beta")) options.beta = keys["beta"].real();
  if (takes("relative")) options.relative = keys["relative"].flag();
  if (takes("class_axis") && keys["class_axis"].present()) {
    options.class_axis = keys["class_axis"].integer();
  }
  return options;
}

std::vector<std::string> read_operands(const Settings& list, const DistillationLoss& loss,
                                       bool is_required) {
  if (!list.present() && !is_required) return {};
  std::vector<std::string> tensors = list.texts();
  if (tensors.size() != loss.operands) {
    list.fail(fmt::format("{} takes {} from each model", loss.name,
                          loss.operands == 1 ? "one tensor" : "a list of two tensors"));
  }
  return tensors;
}

LossEntry read_loss(const Settings& item, const std::vector<Teacher>& teachers) {
  const Settings keys = item.expanded();
  const DistillationLoss& loss = find_distillation_loss(keys["kind"].choice());
  const bool needs_names = loss.operands > 1 || keys["teacher_tensor"].present();
  LossEntry entry{
      .wanted = {&loss, read_operands(keys["tensor"], loss, needs_names),
                 read_operands(keys["teacher_tensor"], loss, false), read_loss_options(keys, loss)},
      .weight = keys["weight"].real(),
      .where = item.where()};
  if (keys["teacher"].present()) {
    std::vector<std::string> names;
    std::ranges::transform(teachers, std::back_inserter(names), &Teacher::name);
    entry.teacher = keys["teacher"].text();
    keys["teacher"].choice_among(names);
  }
  return entry;
}

// To be read before the shared keys, which fill in their defaults.
double read_label_weight(const Settings& keys) {
  const std::vector<std::string> label_keys{
      "loss", "output", "labels", "ignore_label", "class_axis", "next_token", "label_smoothing"};
  const bool describes_labels =
      std::ranges::any_of(label_keys, [&](const std::string& key) { return keys[key].present(); });
  return keys["label_weight"].real(describes_labels ? 1 : 0);
}

// An epoch of a calibration set is too short to win much back.
TrainingSettings default_settings() {
  TrainingSettings settings;
  settings.loop.iterations = kDistillationSteps;
  settings.quantizers.weight_ranges = "fixed";
  settings.quantizers.activation_ranges = "fixed";
  return settings;
}

Tensors look_up(const NamedTensors& tensors, const std::vector<std::string>& names) {
  Tensors values;
  for (const std::string& name : names) values.push_back(cast(tensors.at(name), DType::kFloat32));
  return values;
}

FindValid find_valid(const LossInputs& inputs, const std::string& tensor) {
  return [output = CountedTensor{inputs.tensors.at(tensor), inputs.valid.at(tensor)}](
             const Shape& shape) { return valid_positions(output, {}, shape); };
}

// What a perfect student would lose: with soft labels, the teacher's entropy.
Tensor least_total(Comparison comparison, const Operands& operands) {
  comparison.options.temperature = comparison.options.teacher_temperature;
  return compare(comparison, {operands.teacher, operands.teacher, operands.valid}).total;
}

struct Lesson {
  TrainingProblem problem;
  std::vector<Loss> excess;  // as run_training() takes it
};

// `merged` has the names that the teacher's tensors were given.
void add_term(Lesson& lesson, const std::string& name, const Comparison& comparison,
              const NameMap& merged, double weight) {
  TrainingProblem& problem = lesson.problem;
  std::vector<std::string> teacher;
  teacher.reserve(comparison.teacher.size());
  for (const std::string& tensor : comparison.teacher) teacher.push_back(merged.at(tensor));
  for (const auto& tensors : {comparison.student, teacher}) {
    for (const std::string& tensor : tensors) {
      if (std::ranges::count(problem.tensors, tensor) == 0) problem.tensors.push_back(tensor);
    }
  }
  const auto loss = [=](bool is_excess, const LossInputs& inputs) {
    const Operands operands{look_up(inputs.tensors, comparison.student),
                            look_up(inputs.tensors, teacher),
                            find_valid(inputs, comparison.student.front())};
    const auto [total, count] = compare(comparison, operands);
    return std::vector<LossTerm>{
        {name, is_excess ? total - least_total(comparison, operands) : total, count, weight}};
  };
  problem.losses.emplace_back(std::bind_front(loss, false));
  lesson.excess.emplace_back(std::bind_front(loss, true));
}

// Returns the names that the tensors of the teacher's `model` were given.
NameMap add_teacher(TrainingProblem& problem, const Teacher& teacher, Model model) {
  const std::string prefix = teacher.name + "/";
  NameMap shared;
  for (const auto& [input, feed] : teacher.inputs) {
    if (feed.is_array) {
      shared[input] = add_input_for(problem.model, model, prefix, input);
      problem.extra_inputs[shared[input]] = {feed.name, known_shape(model, input)};
    } else if (feed.constant && std::ranges::count(problem.model.graph.inputs, feed.name) == 0) {
      make_input_constant(model, input, *feed.constant);
    } else {
      shared[input] = feed.name;
    }
  }
  return merge_teacher(problem.model, std::move(model), prefix, shared);
}

// The problem's model without what its nodes added for training, such as learned ranges.
Model plain_model(const TrainingProblem& problem) {
  Model model = problem.model;
  for (const auto& [name, node] : problem.nodes) node->store(model);
  if (!problem.settle) return model;
  problem.settle(model);
  remove_unused(model);
  return model;
}

// 0 if it is dynamic or unknown.
int64_t fixed_batch_size(const Model& model) {
  if (model.graph.inputs.empty()) return 0;
  const Shape shape = known_shape(model, model.graph.inputs.front()).value_or(Shape());
  return shape.empty() ? 0 : std::max<int64_t>(shape.front(), 0);
}

// Not an error, since many such graphs do not rely on the size that they declare.
void warn_of_fixed_batch_size(const Teacher& teacher, const Model& student) {
  if (!teacher.model || fixed_batch_size(*teacher.model) == 0 || fixed_batch_size(student) > 0)
    return;
  log_warning(fmt::format(
      "{}: the teacher's batch size is fixed at {}, but it is given the student's batches; if they "
      "do not fit, export it with a dynamic batch axis",
      teacher.where, fixed_batch_size(*teacher.model)));
}

bool is_unchanged(const Model& model, const Model& original) {
  const auto are_one = [](const auto& first, const auto& second) {
    return first.second.address() == second.second.address() &&
           first.second.shape() == second.second.shape();
  };
  return model.graph.nodes.size() == original.graph.nodes.size() &&
         std::ranges::equal(model.graph.constants, original.graph.constants, are_one);
}

class DistillStep : public Step {
 public:
  explicit DistillStep(const Settings& keys)
      : teachers_(read_teachers(keys["teacher"], keys.where())),
        label_weight_(read_label_weight(keys)),
        settings_(read_training_settings(keys, default_settings())),
        iterations_(keys["iterations"]),
        own_tokens_(OwnTextAmount::read(keys["own_text"]).tokens) {
    if (keys["temperature"].present()) {
      keys["temperature"].fail(
          "this is a key of a loss; write `losses: {kind: soft_label, temperature: ...}`");
    }
    for (const Settings& item : keys["losses"].items()) {
      losses_.push_back(read_loss(item, teachers_));
    }
    if (losses_.empty()) losses_.push_back({.where = keys.where()});
    for (const Teacher& teacher : teachers_) {
      const auto listens = [&](const LossEntry& entry) { return learns_from(entry, teacher); };
      if (std::ranges::none_of(losses_, listens)) {
        throw InputError("{}: no loss names the teacher '{}'; add one, or remove the teacher",
                         teacher.where, teacher.name);
      }
    }
  }

  StepPlan plan(Model& model, const Target& /*target*/) const override {
    const TrainingProblem student = student_problem(model, 0);
    StepPlan plan =
        is_language_graph(model) ? plan_for_language(student, model) : plan_for_other(student);
    plan.learns_anew = label_weight_ > 0 || std::ranges::any_of(teachers_, [](const Teacher& each) {
                         return each.model.has_value();
                       });
    if (label_weight_ == 0) plan.label_metrics.clear();
    plan.needs_labels = false;
    for (const Teacher& teacher : teachers_) {
      for (const auto& [input, feed] : teacher.inputs) {
        if (feed.is_array) plan.label_arrays.push_back(feed.name);
      }
    }
    model = plain_model(student);
    return plan;
  }

  void rehearse(const Model& model, const StepContext& context) const override {
    for (const Teacher& teacher : teachers_) warn_of_fixed_batch_size(teacher, model);
    const TrainingProblem student = student_problem(model, context.seed);
    const TrainingSettings settings =
        is_language_graph(model) ? course_for(model, context).settings : settings_;
    // A step of a language model is costly, and only labels or inner tensors can hold a mistake.
    if (learns_from_text_alone(model)) {
      require_tokenizer_of(teachers_.front(), context);
      return check_training_keys(student, settings, context);
    }
    rehearse_training(with_teachers(student, context).problem, settings, context);
  }

  StepOutcome run(Model& model, const StepContext& context) const override {
    if (learns_only_from_the_original() && is_unchanged(model, *context.original)) {
      log_warning(settings_.where +
                  ": the student is the same as its teacher, so it has nothing to learn; compress "
                  "it in an earlier step, or name a `teacher`");
    }
    std::optional<TextCourse> course;
    if (is_language_graph(model)) course = course_for(model, context);
    const TrainingProblem student = student_problem(std::move(model), context.seed);
    const Model plain = plain_model(student);
    const Lesson lesson = with_teachers(student, context);
    const RemoveTeachers strip = [&](Model& merged) { merged = without_teachers(plain, merged); };
    if (course) return run_course(lesson.problem, *course, context, model, strip, lesson.excess);
    return run_training(lesson.problem, settings_, context, model, strip, lesson.excess);
  }

 private:
  static bool learns_from(const LossEntry& entry, const Teacher& teacher) {
    return entry.teacher.empty() || entry.teacher == teacher.name;
  }

  bool learns_only_from_the_original() const {
    return label_weight_ == 0 && !settings_.initialize_randomly &&
           std::ranges::none_of(teachers_,
                                [](const Teacher& teacher) { return teacher.model.has_value(); });
  }

  // Whether the teacher's likeliest tokens are all that the losses need of it.
  bool stores_teacher(const Model& student) const {
    const Teacher& teacher = teachers_.front();
    const Comparison& wanted = losses_.front().wanted;
    return is_language_graph(student) && teachers_.size() == 1 && teacher.inputs.empty() &&
           (!teacher.model || is_language_graph(*teacher.model)) && losses_.size() == 1 &&
           (wanted.loss == nullptr || wanted.loss->name == "soft_label") &&
           wanted.student.empty() && !wanted.options.class_axis;
  }

  bool learns_from_text_alone(const Model& student) const {
    return label_weight_ == 0 && stores_teacher(student);
  }

  void refuse_own_text() const {
    if (own_tokens_.value_or(0) == 0) return;
    throw InputError(
        "{}: `own_text` serves only a language model that learns from one teacher's logits, and "
        "from no labels; remove it",
        settings_.where);
  }

  StepPlan plan_for_other(const TrainingProblem& student) const {
    refuse_own_text();
    // So that a checkpoint records the default.
    if (settings_.has_usual_length) iterations_.integer(kDistillationSteps);
    return plan_training(student, settings_);
  }

  StepPlan plan_for_language(const TrainingProblem& student, const Model& model) const {
    if (!learns_from_text_alone(model)) refuse_own_text();
    if (const Teacher& teacher = teachers_.front(); teacher.model && stores_teacher(model)) {
      in_context(teacher.where, [&] { require_like_vocabularies(model, *teacher.model); });
    }
    StepPlan plan = plan_training(student, plan_course(model, settings_, nullptr, 0).settings);
    plan.writes_own_text = learns_from_text_alone(model) && own_tokens_ != 0;
    if (settings_.has_usual_length) {
      plan.summary +=
          fmt::format(", or as many as read {} tokens", usual_distillation_tokens(model));
    }
    if (plan.writes_own_text) plan.summary += "; also on the model's own text";
    return plan;
  }

  TextCourse course_for(const Model& student, const StepContext& context) const {
    const bool can_write = context.source->format->read_language_model != nullptr;
    const bool is_left_out = !learns_from_text_alone(student) ||
                             (!can_write && !own_tokens_ && context.train != nullptr);
    return plan_course(student, settings_, context.train, is_left_out ? 0 : own_tokens_);
  }

  static void require_tokenizer_of(const Teacher& teacher, const StepContext& context) {
    if (!teacher.model) return;
    in_context(teacher.where, [&] { require_like_tokenizers(*context.source, teacher.file); });
  }

  TrainingProblem student_problem(Model model, uint64_t seed) const {
    TrainingProblem problem = make_training_problem(std::move(model), settings_, seed);
    if (label_weight_ > 0) add_label_loss(problem, settings_, label_weight_);
    return problem;
  }

  // The parameters and training nodes stay the student's, which is what keeps the teachers frozen.
  Lesson with_teachers(const TrainingProblem& student, const StepContext& context) const {
    if (stores_teacher(student.model)) return with_stored_teacher(student, context);
    Lesson lesson{student, student.losses};
    std::map<std::string, int> uses;
    for (const Teacher& teacher : teachers_) {
      Model model = teacher.model.value_or(*context.original);
      if (!teacher.model || is_language_graph(model)) model = as_teacher(std::move(model));
      NameMap merged;
      in_context(teacher.where, [&] { merged = add_teacher(lesson.problem, teacher, model); });
      for (const LossEntry& entry : losses_) {
        if (!learns_from(entry, teacher)) continue;
        std::vector<Comparison> comparisons;
        in_context(entry.where, [&] { comparisons = pair_tensors(student, model, entry.wanted); });
        for (const Comparison& comparison : comparisons) {
          std::string name =
              fmt::format("{}({}, {}/{})", comparison.loss->name, comparison.student.back(),
                          teacher.name, comparison.teacher.back());
          if (const int use = ++uses[name]; use > 1) name += fmt::format(" {}", use);
          add_term(lesson, name, comparison, merged, entry.weight);
        }
      }
    }
    return lesson;
  }

  Lesson with_stored_teacher(TrainingProblem student, const StepContext& context) const {
    const Teacher& teacher = teachers_.front();
    const LossEntry& entry = losses_.front();
    require_tokenizer_of(teacher, context);
    add_stored_teacher(student, teacher.model ? *teacher.model : *context.original,
                       fmt::format("soft_label(logits, {}/logits)", teacher.name),
                       entry.wanted.options, entry.weight, context.worker.device());
    return {std::move(student)};
  }

  std::vector<Teacher> teachers_;
  double label_weight_;
  TrainingSettings settings_;
  Settings iterations_;
  std::optional<int64_t> own_tokens_;  // absent for the default
  std::vector<LossEntry> losses_;
};

}  // namespace

std::unique_ptr<Step> make_distill_step(const Settings& settings, const Target& /*target*/) {
  return std::make_unique<DistillStep>(settings);
}

}  // namespace wring
