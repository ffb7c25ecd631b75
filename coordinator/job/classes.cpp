#include "coordinator/job/classes.h"

#include <algorithm>

#include "coordinator/job/job.h"
#include "coordinator/verdict/evaluation.h"
#include "core/base/context.h"
#include "core/base/text.h"
#include "core/data/class_numbers.h"
#include "core/data/image_files.h"
#include "core/data/name_order.h"
#include "core/data/sound/sound_source.h"
#include "core/data/text/text_source.h"

namespace wring {
namespace {

using ClassNames = std::vector<std::string>;  // in bytewise order

constexpr std::string_view kListTheClasses =
    "list the model's classes in order under `data`, as `classes: [NAME, ...]` or `classes: FILE`";

ClassNames names_not_in(const ClassNames& names, const ClassNames& others) {
  ClassNames rest;
  std::ranges::set_difference(names, others, std::back_inserter(rest));
  return rest;
}

// The class folders of each split that has them.
class ClassFolders {
 public:
  explicit ClassFolders(const Recipe& recipe) {
    for (const auto& [name, split] : recipe.splits) {
      by_split_[name] =
          split.options.labels.empty() ? find_class_folders(split.options.path) : ClassNames();
    }
  }

  const ClassNames& of(const std::string& split) const { return by_split_.at(split); }

  // Folders with nothing in common, such as `day` and `night` for calibration, are another matter.
  ClassNames around(const std::string& split) const {
    ClassNames all = of(split);
    for (size_t round = 1; round < by_split_.size(); ++round) {
      for (const auto& [name, folders] : by_split_) {
        const ClassNames more = names_not_in(folders, all);
        if (more.size() == folders.size()) continue;
        all.insert(all.end(), more.begin(), more.end());
        std::ranges::sort(all);
      }
    }
    return all;
  }

  // Whether no split among `all` has a gap, so that each would number its classes alike by itself.
  bool lack_only_last_ones(const ClassNames& all) const {
    return std::ranges::all_of(by_split_, [&](const auto& split) {
      const ClassNames& own = split.second;
      return !names_not_in(own, all).empty() || std::equal(own.begin(), own.end(), all.begin());
    });
  }

 private:
  std::map<std::string, ClassNames> by_split_;
};

// How many classes an output scores for each sample, or 0 if it does not show.
int64_t classes_in_output(const Tensor& output, int64_t rows) {
  if (!is_floating(output.dtype()) || output.size() % rows != 0) return 0;
  const int64_t columns = output.size() / rows;
  if (columns == 1) return 2;
  return std::ranges::count(output.shape(), columns) > 0 ? columns : 0;
}

// Something that reads a split's labels.
struct LabelUse {
  std::string split;
  std::vector<int64_t> class_counts;  // of the outputs that it may compare them with
};

class LabelUses {
 public:
  LabelUses(const Job& job, const std::string& measured, const std::vector<MetricOptions>& metrics)
      : job_(job), trial_(*job.data.trial) {
    const auto or_calibration = [&](const char* split) {
      return job.recipe.splits.contains(split) ? split : "calibration";
    };
    add_metrics(measured, metrics);
    if (job.data.tune) add_metrics("tune", job.data.tune_metrics);
    if (job.data.scoring) add_metrics(or_calibration("tune"), {job.data.scoring_metric});
    if (std::ranges::any_of(job.plans, &StepPlan::learns_from_labels)) {
      add_training(or_calibration("train"));
    }
  }

  const std::vector<LabelUse>& all() const { return uses_; }

 private:
  void add_metrics(const std::string& split, const std::vector<MetricOptions>& metrics) {
    const std::vector<std::string>& outputs = job_.model.graph.outputs;
    for (const MetricOptions& metric : metrics) {
      if (!metric_traits(metric).needs_labels) continue;
      const size_t output =
          metric.output.empty() ? 0 : std::ranges::find(outputs, metric.output) - outputs.begin();
      LabelUse& use = uses_.emplace_back(LabelUse{split, {}});
      if (output < trial_.outputs.size()) add_output(output, metric.label_offset, use);
    }
  }

  void add_training(const std::string& split) {
    LabelUse& use = uses_.emplace_back(LabelUse{split, {}});
    for (size_t output = 0; output < trial_.outputs.size(); ++output) add_output(output, 0, use);
  }

  void add_output(size_t output, int64_t label_offset, LabelUse& use) const {
    const int64_t count = classes_in_output(trial_.outputs[output], trial_.rows);
    if (count > 0) use.class_counts.push_back(count - label_offset);
  }

  const Job& job_;
  Trial trial_;
  std::vector<LabelUse> uses_;
};

// As 0 to 11 are, or class_0 to class_11, perhaps beside a few such as `other`.
bool are_numbered(const ClassNames& names) {
  std::map<std::string_view, size_t> by_prefix;
  for (const std::string& name : names) {
    const std::optional<NumberedName> parts = split_numbered_name(name);
    if (parts && ++by_prefix[parts->prefix] * 2 > names.size()) return true;
  }
  return false;
}

// Whether the folders are 0, 1, 2..., and would keep their places if the rest of `count` were
// there.
bool are_their_own_numbers(const ClassNames& names, int64_t count) {
  const size_t digits = std::to_string(count - 1).size();
  for (size_t place = 0; place < names.size(); ++place) {
    const std::string& name = names[place];
    if (name != fmt::format("{:0{}}", place, std::max(digits, name.size()))) return false;
  }
  return true;
}

void require_one_order(const ClassNames& names) {
  if (!are_numbered(names)) return;
  const auto name_of = [&](int64_t index) { return names[index]; };
  const std::vector<int64_t> places = find_numeric_places(std::ssize(names), name_of);
  if (places.empty()) return;
  throw InputError(
      "the class folders could be numbered in two ways; under `data`, write `classes: numeric` if "
      "the number in a folder's name is its class, or `classes: bytewise` if {}, as in "
      "torchvision's ImageFolder",
      describe_disorder(places, name_of));
}

void require_all_classes(const ClassNames& names, int64_t count) {
  if (std::ssize(names) >= count || are_their_own_numbers(names, count)) return;
  throw InputError(
      "the model scores {} classes, but the recipe's data have {} ({}), so it is not known which "
      "they are; {}; or there write `classes: numeric` if a folder's name gives its class, or "
      "`classes: bytewise` if these are the first. If the folders are not the model's classes, "
      "name a metric that needs no labels, as in `evaluate: cosine`",
      count, count_of(std::ssize(names), "class folder"), join(names, 5), kListTheClasses);
}

void require_settled_folders(const ClassFolders& folders, const LabelUse& use, bool is_bytewise) {
  const ClassNames all = folders.around(use.split);
  if (!is_bytewise) require_one_order(all);
  if (use.class_counts.empty() || std::ranges::count(use.class_counts, std::ssize(all)) > 0) return;
  const int64_t count = use.class_counts.front();
  if (!is_bytewise) require_all_classes(all, count);
  // Folders after the model's last class may be meant for `ignore_label`; labels are checked
  // singly.
  if (std::ssize(all) <= count || folders.lack_only_last_ones(all)) return;
  throw InputError(
      "the model scores {} classes, but the recipe's splits have {} class folders between them "
      "({}); give a class one name in every split, or {}",
      count, all.size(), join(all, 12), kListTheClasses);
}

// A heading or a lost line would shift every class after it.
void require_whole_class_file(const ClassOptions& classes, const LabelUse& use) {
  const int64_t listed = ClassNumbers(classes).listed_count();
  if (use.class_counts.empty() || std::ranges::count(use.class_counts, listed) > 0) return;
  throw InputError(
      "{}: the file names {} classes, but the model scores {}; write one name for each, a line "
      "each, with no heading",
      classes.file.string(), listed, use.class_counts.front());
}

}  // namespace

std::vector<std::string> class_folders_around(const Recipe& recipe, const std::string& split) {
  return recipe.splits.contains(split) ? ClassFolders(recipe).around(split) : ClassNames();
}

void number_classes(Job& job) {
  auto& splits = job.recipe.splits;
  const ClassFolders folders(job.recipe);
  for (auto& [name, split] : splits) {
    ClassNames all = folders.around(name);
    if (all != folders.of(name)) split.options.classes.folders = std::move(all);
  }
  const bool stands_in = std::ranges::any_of(job.plans, [&](const StepPlan& plan) {
    return (plan.scores && !splits.contains("tune")) ||
           (plan.learns_from_labels() && !splits.contains("train"));
  });
  if (splits.contains("calibration"))
    splits.at("calibration").options.classes.are_unused = !stands_in;
}

void require_settled_classes(const Job& job, const std::string& measured,
                             const std::vector<MetricOptions>& metrics) {
  const auto& splits = job.recipe.splits;
  const ClassFolders folders(job.recipe);
  const bool has_names = std::ranges::any_of(splits, [&](const auto& split) {
    return !folders.of(split.first).empty() || !split.second.options.classes.file.empty();
  });
  if (!has_names) return;

  std::string first;  // the first split whose class folders are read
  const LabelUses uses(job, measured, metrics);
  for (const LabelUse& use : uses.all()) {
    const Split& split = splits.at(use.split);
    // Folders of text or of sounds are no classes.
    const std::vector<InputSpec> inputs = input_specs(job.model);
    if (takes_tokens(split.options, inputs) || is_sound(split.options, inputs)) continue;
    const ClassOptions& classes = split.options.classes;
    in_context(split.where, [&] {
      if (!classes.file.empty()) return require_whole_class_file(classes, use);
      if (!classes.names.empty() || classes.order == NameOrder::kNumeric) return;
      if (folders.of(use.split).empty()) return;
      if (first.empty()) first = use.split;
      if (folders.around(use.split) != folders.around(first)) {
        throw InputError(
            "its class folders ({}) have none in common with those of `{}` ({}); give a class one "
            "name in every split, or {}",
            join(folders.of(use.split), 5), first, join(folders.of(first), 5), kListTheClasses);
      }
      require_settled_folders(folders, use, classes.order == NameOrder::kBytewise);
    });
  }
}

}  // namespace wring
