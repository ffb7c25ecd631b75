#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "coordinator/init/published.h"
#include "core/base/error.h"
#include "core/data/beside_model.h"

namespace wring {
namespace {

using nlohmann::json;

// Null stands for a key that is not there.
template <typename T>
T setting_or(const json& config, const char* key, const T& usual) {
  const auto found = config.find(key);
  return found == config.end() || found->is_null() ? usual : found->get<T>();
}

std::vector<double> channel_values(const json& value) {
  return value.is_array() ? value.get<std::vector<double>>() : std::vector{value.get<double>()};
}

Sides sides_in(const json& size) {
  if (size.is_number()) return {size.get<int64_t>(), size.get<int64_t>()};
  if (size.is_array()) return size.get<Sides>();
  return {size.at("height").get<int64_t>(), size.at("width").get<int64_t>()};
}

bool is_of_family(const std::string& type, std::initializer_list<std::string_view> families) {
  return std::ranges::any_of(families, [&](auto family) { return type.starts_with(family); });
}

// These read a lone number as the short side, and the others as a square.
bool keeps_proportions(const std::string& type) {
  return is_of_family(
      type, {"Bit", "CLIP", "ChineseCLIP", "ConditionalDetr", "ConvNext", "DeformableDetr", "Detr",
             "Levit", "MobileNet", "MobileViT", "PoolFormer", "Yolos"});
}

void read_geometry(const json& config, const std::string& type, Published& published) {
  constexpr int64_t kConvNextWarpsFrom = 384;
  Preprocess& preprocess = published.preprocess;
  const bool crops = is_of_family(type, {"Bit", "CLIP", "ChineseCLIP", "DeiT", "Levit", "MobileNet",
                                         "MobileViT", "PoolFormer"});
  const json crop = setting_or(config, "crop_size", json());
  if (setting_or(config, "do_center_crop", crops) && !crop.is_null())
    preprocess.crop = sides_in(crop);
  const json size = setting_or(config, "size", json());
  if (!setting_or(config, "do_resize", true) || size.is_null()) return;
  if (size.contains("longest_edge") || config.contains("max_size")) {
    published.left_out.emplace_back("its limit on the long side");
  }
  if (size.is_number() ? !keeps_proportions(type) : !size.contains("shortest_edge")) {
    if (size.is_object() && !size.contains("height")) return;
    preprocess.resize = sides_in(size);
    return;
  }
  const auto side = (size.is_number() ? size : size["shortest_edge"]).get<int64_t>();
  preprocess.resize = side;
  if (is_of_family(type, {"ConvNext"}) && side >= kConvNextWarpsFrom) {
    preprocess.resize = Sides{side, side};
  } else if (is_of_family(type, {"ConvNext", "Levit", "PoolFormer"})) {
    const double share = setting_or(config, "crop_pct", type.starts_with("Pool") ? 0.9 : 0.875);
    if (share < 0.01) throw InputError("{}: 'crop_pct' is {}", published.file.string(), share);
    preprocess.resize = static_cast<int64_t>(side / share);
    if (!preprocess.crop) preprocess.crop = {side, side};
  }
}

void read_image_processor(const json& config, Published& published) {
  // By Pillow's numbers.
  constexpr std::array kResampling{Interpolation::kNearest, Interpolation::kLanczos,
                                   Interpolation::kBilinear, Interpolation::kBicubic};
  const auto type = setting_or(config, "image_processor_type",
                               setting_or<std::string>(config, "feature_extractor_type", ""));
  Preprocess& preprocess = published.preprocess;
  read_geometry(config, type, published);
  if (const auto filter = setting_or<size_t>(config, "resample", 2); filter < kResampling.size()) {
    preprocess.interpolation = kResampling.at(filter);
  } else {
    published.left_out.emplace_back("its filter for resizing");
  }
  preprocess.scale =
      setting_or(config, "do_rescale", true) ? setting_or(config, "rescale_factor", 1 / 255.0) : 1;
  const bool is_mobile_vit = type.starts_with("MobileViT");
  if (setting_or(config, "do_flip_channel_order", is_mobile_vit))
    preprocess.channels = Channels::kBgr;
  if (setting_or(config, "do_pad", false)) published.left_out.emplace_back("its padding");
  if (!setting_or(config, "do_normalize", !is_mobile_vit)) return;
  preprocess.mean = channel_values(setting_or(config, "image_mean", json(0.5)));
  preprocess.std = channel_values(setting_or(config, "image_std", json(0.5)));
  // EfficientNet's may shift the pixels first, and divide them a second time.
  if (setting_or(config, "rescale_offset", false)) {
    for (double& mean : preprocess.mean) mean += 1;
  }
  if (setting_or(config, "include_top", false)) {
    for (double& deviation : preprocess.std) deviation *= deviation;
  }
}

// As timm's transforms_imagenet_eval.
void read_timm_config(const json& config, std::optional<Sides> fixed, Published& published) {
  Preprocess& preprocess = published.preprocess;
  const auto shape = config.at("input_size").get<std::array<int64_t, 3>>();
  const Sides size = fixed.value_or(Sides{shape[1], shape[2]});
  const double share = setting_or(config, "crop_pct", 0.875);
  if (share < 0.01) throw InputError("{}: 'crop_pct' is {}", published.file.string(), share);
  const Sides scaled{static_cast<int64_t>(size[0] / share), static_cast<int64_t>(size[1] / share)};
  const auto mode = setting_or<std::string>(config, "crop_mode", "center");
  preprocess.resize = std::ranges::max(scaled);
  if (mode == "squash") preprocess.resize = scaled;
  if (mode == "border") published.left_out.emplace_back("its border");
  preprocess.crop = size;
  if (setting_or<std::string>(config, "interpolation", "") == "bicubic") {
    preprocess.interpolation = Interpolation::kBicubic;
  }
  preprocess.mean = channel_values(config.at("mean"));
  preprocess.std = channel_values(config.at("std"));
}

std::vector<std::string> class_names_in(const json& config) {
  if (const json names = setting_or(config, "label_names", json()); names.is_array()) return names;
  const json by_number = setting_or(config, "id2label", json::object());
  std::vector<std::string> names;
  while (by_number.contains(std::to_string(names.size()))) {
    names.push_back(by_number[std::to_string(names.size())]);
  }
  return names;
}

}  // namespace

void read_hugging_face_files(const std::filesystem::path& model, std::optional<Sides> fixed,
                             Published& published) {
  std::filesystem::path file = find_preprocessor_config(model);
  try {
    if (!file.empty()) {
      published.file = file;
      read_image_processor(read_preprocessor_config(file, "image_processor"), published);
    }
    file = file_beside(model, "config.json");
    if (std::error_code ignored; !std::filesystem::exists(file, ignored)) return;
    const json config = read_json_object(file);
    published.classes = class_names_in(config);
    if (!published.file.empty() || !config.contains("pretrained_cfg")) return;
    published.file = file;
    read_timm_config(config["pretrained_cfg"], fixed, published);
  } catch (const json::exception& error) {
    throw InputError("{}: a value is missing or has the wrong type ({}); copy the model's own file",
                     file.string(), error.what());
  }
}

}  // namespace wring
