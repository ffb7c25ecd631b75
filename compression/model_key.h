#pragma once

#include "core/base/context.h"
#include "core/files/model_file.h"
#include "core/settings/key_table.h"
#include "core/settings/settings.h"

namespace wring {

// Of any key that names a model.
inline KeyType model_key_type() {
  return takes::path() |
         takes::mapping(
             {{"A model's files",
               {{"path", takes::path(), Fallback::required(),
                 "An ONNX file, a [Hugging Face folder or cached name](language-models.md), or a "
                 "[Paddle](paddle.md) program, prefix or folder."},
                {"params", takes::path(), Fallback::varies("Found from `path`"),
                 "Paddle's parameters."}}}});
}

inline ModelFile read_model_key(const Settings& key) {
  const Settings name = key.is_mapping() ? key["path"] : key;
  const std::filesystem::path path = name.path();
  const bool has_params = key.is_mapping() && key["params"].present();
  const std::filesystem::path params = has_params ? key["params"].path() : "";
  ModelFile file;
  in_context(key.where(), [&] { file = locate_named_model(name.text(), path, params); });
  // A model from the cache is recorded by its folder, which names its revision.
  const bool is_prefix = file.path.parent_path() == path.parent_path();
  if (std::error_code absent; !std::filesystem::exists(path, absent) && !is_prefix) {
    name.fill_in_path(file.path);
  }
  return file;
}

}  // namespace wring
