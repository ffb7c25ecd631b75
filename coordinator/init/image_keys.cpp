#include "coordinator/init/image_keys.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "coordinator/init/published.h"
#include "coordinator/init/rehearsal.h"
#include "coordinator/verdict/default_gate.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "core/data/beside_model.h"
#include "core/data/class_numbers.h"
#include "core/data/image_files.h"
#include "core/data/image_transform.h"
#include "core/data/text_lines.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kImagesTried = 64;
constexpr int64_t kImageNetSide = 224;
constexpr Sides kTextLine{48, 192};  // as PP-OCR has it

struct ImageShape {
  std::optional<Sides> fixed;
  bool is_gray = false;
};

ImageShape image_shape_of(const InputSpec& input, const fs::path& data) {
  const bool is_flat = input.shape && input.shape->size() < 4;
  const ImageTransform transform(
      {.channels = is_flat ? std::optional(Channels::kGray) : std::nullopt}, input, false, data);
  const std::optional<ImageSize> size = transform.fixed_size();
  return {size ? std::optional(Sides{size->height, size->width}) : std::nullopt,
          transform.channels() == 1};
}

// Those that most models were trained with, the commonest first.
std::vector<Preprocess> usual_preprocessing(const InputSpec& input, const ImageShape& shape) {
  Preprocess plain;
  const auto [height, width] = shape.fixed.value_or(Sides{kImageNetSide, kImageNetSide});
  if (height == width && height >= kImageNetSide) {
    plain.resize = height * 8 / 7;
    plain.crop = {height, width};
  } else {
    plain.resize = Sides{height, width};
  }
  if (input.shape && input.shape->size() == 2) plain = {};  // rows of pixels have no sides
  if (!is_floating(input.dtype)) return {plain};
  const auto with = [&](std::vector<double> mean, std::vector<double> deviation,
                        std::optional<double> scale = {}, std::optional<Channels> channels = {}) {
    Preprocess result = plain;
    result.mean = std::move(mean);
    result.std = std::move(deviation);
    result.scale = scale;
    result.channels = channels;
    return result;
  };
  if (shape.is_gray) return {plain, with({0.5}, {0.5}), with({}, {}, 1)};
  return {with({0.485, 0.456, 0.406}, {0.229, 0.224, 0.225}), with({0.5}, {0.5}), plain,
          with({}, {}, 1), with({103.939, 116.779, 123.68}, {}, 1, Channels::kBgr)};
}

// The draft with no step, on a few images, with a metric that reads no labels.
std::unique_ptr<Job> try_images(Team& alone, Draft draft, const fs::path& data) {
  draft.calibration = draft.step = {};
  draft.eval = {fmt::format("eval: {{path: {}, limit: {}}}", yaml_text(data), kImagesTried)};
  draft.evaluate = {"evaluate: cosine"};
  return rehearse_draft(alone, draft);
}

// Some published Paddle models do not run at the size that they declare.
bool runs_at(Team& alone, Sides size, const fs::path& data, Draft draft) {
  draft.preprocess = {yaml_of({.resize = size})};
  try {
    try_images(alone, draft, data);
    return true;
  } catch (const InputError&) {  // any other cause shows again at the next size
    return false;
  }
}

bool names_all(const ClassOptions& options, const std::vector<std::string>& folders,
               int64_t count) {
  try {
    const ClassNumbers numbers(options);
    for (const std::string& folder : folders) numbers.of_listed(folder);
    return numbers.listed_count() == count;
  } catch (const InputError&) {  // a file of that name may be anything
    return false;
  }
}

// The line that tells which of the model's classes each folder is. Absent if nothing does.
std::optional<Draft::Line> number_folders(const std::vector<std::string>& folders, int64_t count,
                                          const fs::path& model, const Published& published) {
  if (!published.classes.empty() && names_all({.names = published.classes}, folders, count)) {
    if (published.classes == folders) return Draft::Line();
    std::vector<std::string> names(published.classes.size());
    std::ranges::transform(published.classes, names.begin(), yaml_text);
    return {{fmt::format("classes: [{}]", fmt::join(names, ", ")),
             "In the order of the model's outputs, as its config has them."}};
  }
  for (const char* name :
       {"labels.txt", "classes.txt", "label_list.txt", "synset.txt", "imagenet_classes.txt"}) {
    const fs::path file = file_beside(model, name);
    if (names_all({.file = file}, folders, count)) return {{"classes: " + yaml_text(file)}};
  }
  const auto is_class_number = [&](const std::string& name) {
    return name.find_first_not_of("0123456789") == std::string::npos && parse_number(name) < count;
  };
  if (std::ranges::all_of(folders, is_class_number)) {
    return {{"classes: numeric", "A folder's name is the number of its class."}};
  }
  if (std::ssize(folders) != count) return std::nullopt;
  return {{"classes: bytewise",
           "The folders are taken to be the model's classes in sorted order, as in torchvision's "
           "ImageFolder. For another order, list their names here."}};
}

// Returns whether the images have labels that are the model's classes.
bool draft_classes(const Job& job, const fs::path& data, const Published& published, Draft& draft) {
  const Trial& trial = *job.data.trial;
  const bool is_embedding = output_kind(job.model, trial) == OutputKind::kEmbedding;
  const int64_t count = count_classes(job.model, trial);
  const std::vector<std::string> folders = find_class_folders(data);
  if (count == 0 || !job.assessment.data->has_labels("labels")) return false;
  if (folders.empty()) return !is_embedding;
  if (const auto line = number_folders(folders, count, job.recipe.model.path, published)) {
    draft.classes = *line;
    return true;
  }
  draft.evaluate.text = is_embedding ? "evaluate: cosine" : "evaluate: agreement";
  draft.evaluate.comment = fmt::format(
      "The model gives {} values, and there are {}, so the result is only compared with the "
      "original. For accuracy, list the model's classes in order under `data`, as `classes: FILE`, "
      "and write `evaluate: top1`.",
      count, count_of(std::ssize(folders), "class folder"));
  return false;
}

// Absent if the labels turn out to be no classes of the model's.
std::optional<double> accuracy_of(Job& job) {
  try {
    const std::vector<MetricOptions> top1{{.name = "top1"}};
    job.worker.exchange_announcer({});
    job.worker.check_metrics(job.model, *job.assessment.data, top1);
    const Candidate model{&job.model};
    return job.worker.evaluate(model, model, job.assessment.data.get(), top1).front().baseline;
  } catch (const InputError&) {  // the checks of the finished recipe explain it
    return std::nullopt;
  }
}

void choose_by_accuracy(Team& alone, const std::vector<Preprocess>& choices, const fs::path& data,
                        Draft& draft) {
  // On so few images, a smaller lead over a commoner choice may be luck.
  constexpr double kClearLead = 0.05;
  double best = -1;
  Draft trying = draft;
  for (const Preprocess& choice : choices) {
    trying.preprocess.text = yaml_of(choice);
    const std::unique_ptr<Job> job = try_images(alone, trying, data);
    const std::optional<double> accuracy = accuracy_of(*job);
    if (!accuracy || *accuracy < best + kClearLead) continue;
    best = *accuracy;
    draft.preprocess = {
        trying.preprocess.text,
        fmt::format("A guess, since no file beside the model gives it: the best of {} usual ones, "
                    "with {:.0f}% right of {} images. Check it against the model's training.",
                    choices.size(), 100 * best, job->assessment.data->sample_count())};
  }
}

}  // namespace

void draft_image_keys(Team& alone, const ModelFile& model, const InputSpec& input,
                      const fs::path& data, Draft& draft) {
  ImageShape shape = image_shape_of(input, data);
  const bool is_free = model.format->may_free_input_sizes;
  Published published = read_published(model.path, is_free ? std::nullopt : shape.fixed);
  if (is_free && shape.fixed && published.file.empty() &&
      !runs_at(alone, *shape.fixed, data, draft)) {
    shape.fixed =
        shape.fixed->at(1) > 2 * shape.fixed->at(0) ? std::optional(kTextLine) : std::nullopt;
  }
  const std::vector<Preprocess> usual = usual_preprocessing(input, shape);
  if (published.file.empty()) {
    draft.preprocess = {yaml_of(usual.front()),
                        "A guess, since no file beside the model gives it. Check it against the "
                        "model's training: a wrong one spoils the calibration."};
  } else {
    std::string comment = fmt::format("From {}.", published.file.filename().string());
    if (published.preprocess.resize.index() == 0 && !published.preprocess.crop) {
      published.preprocess.resize = usual.front().resize;
      published.preprocess.crop = usual.front().crop;
      comment += " It gives no size that wring can follow, so that is a guess.";
    }
    if (!published.left_out.empty()) comment += " Left out: " + join(published.left_out) + ".";
    draft.preprocess = {yaml_of(published.preprocess), comment};
  }
  const bool has_classes = draft_classes(*try_images(alone, draft, data), data, published, draft);
  if (!published.file.empty()) return;
  if (has_classes && usual.size() > 1) choose_by_accuracy(alone, usual, data, draft);
  log_warning("no file beside the model gives its preprocessing, so the recipe's is a guess");
}

}  // namespace wring
