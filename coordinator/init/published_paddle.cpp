#include <yaml-cpp/yaml.h>

#include <set>

#include "coordinator/init/published.h"
#include "core/base/error.h"
#include "core/data/beside_model.h"
#include "core/data/file_bytes.h"

namespace wring {
namespace {

// A null node if it is not there.
YAML::Node child_of(const YAML::Node& node, const char* key) {
  return node.IsMap() && node[key] ? node[key] : YAML::Node();
}

// A side, [width, height] as PaddleClas has it, or [height, width] as PaddleDetection does.
Sides paddle_sides(const YAML::Node& size, bool is_width_first) {
  if (size.IsScalar()) return {size.as<int64_t>(), size.as<int64_t>()};
  const auto sides = size.as<Sides>();
  return is_width_first ? Sides{sides[1], sides[0]} : sides;
}

// It may be written as a quotient, such as 1./255.
double paddle_scale(const YAML::Node& scale) {
  if (scale.IsNull() || scale.Scalar().empty()) return 1 / 255.0;
  const std::string& text = scale.Scalar();
  const size_t slash = text.find('/');
  if (slash == std::string::npos) return scale.as<double>();
  const auto number = [](const std::string& part) { return YAML::Load(part).as<double>(); };
  return number(text.substr(0, slash)) / number(text.substr(slash + 1));
}

void read_paddle_resizing(const YAML::Node& keys, Published& published) {
  Preprocess& preprocess = published.preprocess;
  if (const YAML::Node side = child_of(keys, "resize_short"); !side.IsNull()) {
    preprocess.resize = side.as<int64_t>();
  } else if (const YAML::Node target = child_of(keys, "target_size"); !target.IsNull()) {
    preprocess.resize = paddle_sides(target, /*is_width_first=*/false);
  } else {
    preprocess.resize = paddle_sides(keys["size"], /*is_width_first=*/true);
  }
  if (child_of(keys, "keep_ratio").as<bool>(false)) published.left_out.emplace_back("keep_ratio");
  // OpenCV's number for it is 2.
  if (child_of(keys, "interpolation").Scalar() == "bicubic" ||
      child_of(keys, "interp").Scalar() == "2") {
    preprocess.interpolation = Interpolation::kBicubic;
  }
}

void read_paddle_operation(const std::string& name, const YAML::Node& keys, Published& published) {
  static const std::set<std::string> kWithoutEffect{"ToCHWImage", "Permute", "KeepKeys",
                                                    "DetLabelEncode"};
  Preprocess& preprocess = published.preprocess;
  if (name == "ResizeImage" || name == "Resize") {
    read_paddle_resizing(keys, published);
  } else if (name == "CropImage") {
    preprocess.crop = paddle_sides(keys["size"], /*is_width_first=*/true);
  } else if (name == "NormalizeImage") {
    preprocess.scale =
        child_of(keys, "is_scale").as<bool>(true) ? paddle_scale(child_of(keys, "scale")) : 1;
    if (child_of(keys, "norm_type").Scalar() == "none") return;
    preprocess.mean =
        child_of(keys, "mean").as<std::vector<double>>(std::vector{0.485, 0.456, 0.406});
    preprocess.std =
        child_of(keys, "std").as<std::vector<double>>(std::vector{0.229, 0.224, 0.225});
  } else if (name == "DecodeImage") {
    if (child_of(keys, "img_mode").Scalar() == "BGR" || !child_of(keys, "to_rgb").as<bool>(true)) {
      preprocess.channels = Channels::kBgr;
    }
  } else if (name == "RecResizeImg" || name == "ClsResizeImg") {
    const auto shape = keys["image_shape"].as<std::array<int64_t, 3>>();
    preprocess.resize = Sides{shape[1], shape[2]};
    preprocess.scale.reset();
    preprocess.mean = preprocess.std = {0.5};
    published.left_out.emplace_back("the padding of narrow images, which are stretched");
  } else if (!kWithoutEffect.contains(name)) {
    published.left_out.push_back(name);
  }
}

void read_paddle_config(const std::filesystem::path& file, Published& published) {
  const YAML::Node config = YAML::Load(std::string(load_file(file).view));
  const YAML::Node named = child_of(child_of(config, "PreProcess"), "transform_ops");
  const YAML::Node typed = child_of(config, "Preprocess");
  if (!named.IsSequence() && !typed.IsSequence()) return;
  published.file = file;
  published.preprocess.scale = 1;
  for (const YAML::Node& step : named) {
    for (const auto& entry : step)
      read_paddle_operation(entry.first.Scalar(), entry.second, published);
  }
  for (const YAML::Node& step : typed) {
    read_paddle_operation(step["type"].as<std::string>(), step, published);
  }
  const YAML::Node names =
      child_of(child_of(child_of(config, "PostProcess"), "Topk"), "label_list");
  if (names.IsSequence()) published.classes = names.as<std::vector<std::string>>();
}

}  // namespace

void read_paddle_files(const std::filesystem::path& model, Published& published) {
  for (const char* name : {"inference.yml", "inference_cls.yaml", "infer_cfg.yml"}) {
    const std::filesystem::path file = file_beside(model, name);
    if (std::error_code ignored; !published.file.empty() || !exists(file, ignored)) continue;
    try {
      read_paddle_config(file, published);
    } catch (const YAML::Exception& error) {
      throw InputError("{}: its preprocessing cannot be read ({}); copy the model's own file",
                       file.string(), error.what());
    }
  }
}

}  // namespace wring
