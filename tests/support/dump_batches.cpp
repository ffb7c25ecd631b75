// Writes a data set's batches to an .npz file, for tests to compare with NumPy and Pillow.
//
//   dump_batches OUT.npz KEY=VALUE...
//
// Keys are a split's and its preprocessing's, with lists as 1,2,3, and also
//   input=NAME:DTYPE:SHAPE   a model input; -1 is a dynamic axis
//   array=INPUT:ARRAY  constant=INPUT:VALUES  label_array=ARRAY  class_file=PATH  model=PATH
//   epochs=N                 read as training data, with shuffle=0|1 and augment=crop,flip
//   at_once=N                and take at most so many samples in one read
// Arrays are named "BATCH/inputs/NAME", "BATCH/labels/NAME", "BATCH/mask" and "BATCH/counts".
// Standard output says where each label is written.

#include <algorithm>
#include <cstdio>
#include <functional>

#include "core/base/error.h"
#include "core/data/dataset.h"
#include "core/data/npz.h"
#include "core/data/training_data.h"

namespace wring {
namespace {

using Words = std::vector<std::string>;

Words split(const std::string& text, char separator) {
  Words parts(1);
  for (const char letter : text) {
    if (letter == separator) {
      parts.emplace_back();
    } else {
      parts.back() += letter;
    }
  }
  return parts;
}

template <typename T>
std::vector<T> numbers(const std::string& text) {
  std::vector<T> values;
  if (text.empty()) return values;
  for (const std::string& part : split(text, ',')) values.push_back(std::stod(part));
  return values;
}

template <typename Enum>
Enum choose(const std::string& word, const Words& names) {
  const auto found = std::ranges::find(names, word);
  if (found == names.end()) throw Error("unknown word '{}'", word);
  return static_cast<Enum>(found - names.begin());
}

InputSpec parse_input(const Words& parts) {
  Words types;
  for (int type = 0; type <= static_cast<int>(DType::kBool); ++type) {
    types.emplace_back(name_of(static_cast<DType>(type)));
  }
  return {parts.at(0), choose<DType>(parts.at(1), types), numbers<int64_t>(parts.at(2))};
}

Tensor parse_constant(const std::string& text) {
  const std::vector<double> values = numbers<double>(text);
  return values.size() == 1 ? Tensor::scalar(values[0]) : Tensor::of(values);
}

struct Request {
  TrainingDataOptions data;
  std::vector<InputSpec> inputs;
  int64_t epochs = 0;
  int64_t at_once = 1000;
};

void set(const std::string& key, const std::string& value, Request& request) {
  DatasetOptions& options = request.data.dataset;
  Preprocess& preprocess = options.preprocess;
  const Words parts = split(value, ':');
  const auto pair = [&] {
    const Shape sizes = numbers<int64_t>(value);
    return std::array{sizes.front(), sizes.back()};
  };
  const std::map<std::string, std::function<void()>> setters = {
      {"path", [&] { options.path = value; }},
      {"labels", [&] { options.labels = value; }},
      {"label_order",
       [&] { options.label_order = choose<NameOrder>(value, {"bytewise", "numeric"}); }},
      {"classes", [&] { options.classes.names = split(value, ','); }},
      {"class_file", [&] { options.classes.file = value; }},
      {"exif", [&] { preprocess.exif = value == "True"; }},
      {"batch_size", [&] { options.batch_size = std::stoll(value); }},
      {"limit", [&] { options.limit = std::stoll(value); }},
      {"model", [&] { options.text.model = value; }},
      {"sample_rate", [&] { preprocess.sound.sample_rate = std::stoll(value); }},
      {"normalize", [&] { preprocess.sound.normalize = value == "True"; }},
      {"config", [&] { preprocess.sound.config = value; }},
      {"sequence_length", [&] { options.text.sequence_length = std::stoll(value); }},
      {"field", [&] { options.text.field = value; }},
      {"seed", [&] { options.seed = std::stoull(value); }},
      {"epochs", [&] { request.epochs = std::stoll(value); }},
      {"at_once", [&] { request.at_once = std::stoll(value); }},
      {"shuffle", [&] { request.data.shuffle = value == "1"; }},
      {"augment",
       [&] { request.data.augment = {value.starts_with("crop"), value.ends_with("flip")}; }},
      {"mask", [&] { options.mask = value; }},
      {"label_array", [&] { options.label_arrays.push_back(value); }},
      {"input", [&] { request.inputs.push_back(parse_input(parts)); }},
      {"array", [&] { options.inputs[parts.at(0)] = parts.at(1); }},
      {"constant", [&] { options.inputs[parts.at(0)] = parse_constant(parts.at(1)); }},
      {"resize",
       [&] {
         preprocess.resize = pair();
         if (split(value, ',').size() == 1) preprocess.resize = pair()[0];
       }},
      {"crop", [&] { preprocess.crop = pair(); }},
      {"fit", [&] { preprocess.fit = choose<Fit>(value, {"stretch", "letterbox"}); }},
      {"interpolation",
       [&] {
         preprocess.interpolation =
             choose<Interpolation>(value, {"bilinear", "bicubic", "lanczos", "nearest"});
       }},
      {"channels", [&] { preprocess.channels = choose<Channels>(value, {"rgb", "bgr", "gray"}); }},
      {"layout", [&] { preprocess.layout = choose<ImageLayout>(value, {"nchw", "nhwc"}); }},
      {"pad_value", [&] { preprocess.pad_value = std::stod(value); }},
      {"scale", [&] { preprocess.scale = std::stod(value); }},
      {"mean", [&] { preprocess.mean = numbers<double>(value); }},
      {"std", [&] { preprocess.std = numbers<double>(value); }},
  };
  setters.at(key)();
}

void write(const std::vector<Batch>& batches, const std::string& output) {
  NamedTensors arrays;
  for (size_t index = 0; index < batches.size(); ++index) {
    const Batch& batch = batches[index];
    const std::string prefix = std::to_string(index) + "/";
    arrays[prefix + "counts"] = Tensor::of(Shape{batch.first_sample, batch.samples, batch.rows});
    for (const auto& [name, tensor] : batch.inputs) arrays[prefix + "inputs/" + name] = tensor;
    for (const auto& [name, tensor] : batch.labels) arrays[prefix + "labels/" + name] = tensor;
    if (batch.mask.defined()) arrays[prefix + "mask"] = batch.mask;
  }
  write_npz(output, arrays);
}

std::vector<Batch> read_dataset(const Request& request) {
  const auto dataset = open_dataset(request.data.dataset, request.inputs);
  std::vector<Batch> batches(dataset->batch_count());
  for (int64_t index = 0; index < dataset->batch_count(); ++index)
    batches[index] = dataset->read(index);
  for (int64_t sample = 0; sample < dataset->sample_count(); ++sample) {
    std::puts(dataset->locate_label(sample).c_str());
  }
  return batches;
}

std::vector<Batch> read_training_data(const Request& request) {
  const auto data = open_training_data(request.data, request.inputs);
  std::vector<Batch> batches;
  for (int64_t epoch = 0; epoch < request.epochs; ++epoch) {
    for (int64_t index = 0; index < data->batch_count(); ++index) {
      const auto [first, count] = data->batch(epoch, index);
      for (int64_t done = 0; done < count; done += request.at_once) {
        batches.push_back(data->read(epoch, first + done, std::min(request.at_once, count - done)));
      }
    }
    for (int64_t position = 0; position < data->sample_count(); ++position) {
      std::puts(data->locate_label(epoch, position).c_str());
    }
  }
  return batches;
}

}  // namespace
}  // namespace wring

int main(int count, char** arguments) {
  try {
    wring::Request request;
    for (int index = 2; index < count; ++index) {
      const std::string argument = arguments[index];
      const size_t equals = argument.find('=');
      wring::set(argument.substr(0, equals), argument.substr(equals + 1), request);
    }
    wring::write(
        request.epochs > 0 ? wring::read_training_data(request) : wring::read_dataset(request),
        arguments[1]);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return dynamic_cast<const wring::InputError*>(&error) != nullptr ? 2 : 1;
  }
}
