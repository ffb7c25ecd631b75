#include <fmt/format.h>

#include <algorithm>

#include "coordinator/recipe/recipe.h"
#include "core/settings/settings_enum.h"

namespace wring {
namespace {

std::array<int64_t, 2> read_height_and_width(const Settings& value) {
  const std::vector<Settings> sides = value.items();
  if (sides.empty() || sides.size() > 2) value.fail("expected one size, or [height, width]");
  return {sides.front().integer(), sides.back().integer()};
}

std::vector<double> read_per_channel(const Settings& value) { return value.reals(); }

// `result` with the keys of `settings` applied. A key set to null gives up what it inherited.
Preprocess read_preprocess(const Settings& settings, Preprocess result) {
  const std::vector<std::string> written = settings.keys();
  const auto update = [&](const std::string& key, auto& field, const auto& read) {
    const Settings value = settings[key];
    if (std::ranges::find(written, key) != written.end())
      field = std::remove_reference_t<decltype(field)>();
    if (value.present()) field = read(value);
  };
  update("resize", result.resize, [](const Settings& value) -> decltype(Preprocess::resize) {
    if (value.is_list() && value.items().size() > 1) return read_height_and_width(value);
    return read_height_and_width(value).front();
  });
  update("crop", result.crop, read_height_and_width);
  update("channels", result.channels,
         [](const Settings& value) { return read_enum<Channels>(value); });
  update("layout", result.layout,
         [](const Settings& value) { return read_enum<ImageLayout>(value); });
  update("scale", result.scale, [](const Settings& value) { return value.real(); });
  update("exif", result.exif, [](const Settings& value) { return value.flag(); });
  update("mean", result.mean, read_per_channel);
  update("std", result.std, read_per_channel);
  if (std::ranges::find(result.std, 0.0) != result.std.end()) {
    settings["std"].fail("pixels are divided by it, so it cannot be 0");
  }

  SoundOptions& sound = result.sound;
  update("sample_rate", sound.sample_rate, [](const Settings& value) { return value.integer(); });
  update("normalize", sound.normalize, [](const Settings& value) { return value.flag(); });
  update("config", sound.config, [](const Settings& value) { return value.path(); });
  update("vocabulary", sound.vocabulary, [](const Settings& value) { return value.path(); });

  if (written.empty() || sound.any()) return result;  // keeps images' defaults out of other recipes
  result.fit = read_enum<Fit>(settings["fit"], result.fit);
  result.pad_value = settings["pad_value"].real(result.pad_value);
  result.interpolation = read_enum<Interpolation>(settings["interpolation"], result.interpolation);
  return result;
}

void flatten(const Settings& value, const Shape& shape, size_t axis, std::vector<double>& numbers) {
  const bool is_leaf = axis == shape.size();
  if (value.is_list() == is_leaf || (!is_leaf && std::ssize(value.items()) != shape[axis])) {
    value.fail("the lists of a constant must all have the same length and depth");
  }
  if (is_leaf) {
    numbers.push_back(value.is_flag() ? value.flag() : value.real());
    return;
  }
  for (const Settings& item : value.items()) flatten(item, shape, axis + 1, numbers);
}

// A number, a flag, or nested lists of them. The data set converts it to the input's type.
Tensor read_constant(const Settings& value) {
  Shape shape;
  for (Settings level = value; level.is_list();) {
    const std::vector<Settings> items = level.items();
    shape.push_back(std::ssize(items));
    if (items.empty()) break;
    level = items.front();
  }
  std::vector<double> numbers;
  flatten(value, shape, 0, numbers);
  return Tensor::of(shape, numbers);
}

// A list of names, one of the two orders, or a file of names.
ClassOptions read_classes(const Settings& value) {
  ClassOptions classes;
  if (value.is_list()) {
    classes.names = value.texts();
    if (classes.names.empty()) value.fail("name the model's classes in order, or remove this");
  } else if (value.present()) {
    const std::string text = value.text();
    if (text == "bytewise") classes.order = NameOrder::kBytewise;
    if (text == "numeric") classes.order = NameOrder::kNumeric;
    if (!classes.order) classes.file = value.path();
  }
  return classes;
}

// The keys that may stand under `data`, for every split, or under one split.
DatasetOptions read_shared_keys(const Settings& settings, DatasetOptions options) {
  options.preprocess = read_preprocess(settings["preprocess"], options.preprocess);
  for (const std::string& input : settings["inputs"].keys()) {
    const Settings value = settings["inputs"][input];
    if (value.is_list() || value.is_number() || value.is_flag()) {
      options.inputs[input] = read_constant(value);
    } else {
      options.inputs[input] = value.text();
    }
  }
  if (const Settings mask = settings["mask"]; mask.present()) {
    options.finds_masks = !mask.is_flag() || mask.flag();
    options.mask = mask.is_flag() ? "" : mask.text();
  }
  return options;
}

DatasetOptions read_split(const Settings& split, DatasetOptions options) {
  if (split.is_list()) split.fail("a split has one path; put the files in a folder, and name that");
  options.path = split.expanded()["path"].path();
  if (split["labels"].present()) options.labels = split["labels"].path();
  if (const Settings order = split["label_order"]; order.present()) {
    options.label_order = read_enum<NameOrder>(order);
    if (options.labels.empty()) {
      order.fail("this is the order of a `labels` file; for class folders, give `data.classes`");
    }
  }
  if (split["batch_size"].present()) {
    options.batch_size = split["batch_size"].integer();
  }
  if (split["limit"].present()) options.limit = split["limit"].integer();
  if (split["skip"].present()) options.skip = split["skip"].integer();
  if (split["sequence_length"].present()) {
    options.text.sequence_length = split["sequence_length"].integer();
  }
  if (split["field"].present()) options.text.field = split["field"].text();
  return read_shared_keys(split, std::move(options));
}

void read_training_keys(const Settings& settings, Split& split) {
  split.shuffle = settings["shuffle"].flag();
  settings["augment"].texts();  // so that the filled-in recipe shows the key
  for (const Settings& item : settings["augment"].items()) {
    (item.choice() == "crop" ? split.augment.crop : split.augment.flip) = true;
  }
}

}  // namespace

std::map<std::string, Split> read_splits(const Settings& data, uint64_t seed) {
  if (data.present() && !data.is_mapping()) {
    data.fail("say what the data is for, as in `data: {calibration: PATH, eval: PATH}`");
  }
  const DatasetOptions shared =
      read_shared_keys(data, {.classes = read_classes(data["classes"]), .seed = seed});
  std::map<std::string, Split> splits;
  for (const char* name : {"calibration", "train", "tune", "eval"}) {
    const Settings split = data[name];
    if (!split.present()) continue;
    splits[name] = {read_split(split, shared),
                    split.where(),
                    {data["preprocess"], data["inputs"], data["mask"], split}};
    if (data["classes"].present()) splits[name].settings.push_back(data["classes"]);
  }
  if (splits.contains("train")) read_training_keys(data["train"], splits.at("train"));
  return splits;
}

}  // namespace wring
