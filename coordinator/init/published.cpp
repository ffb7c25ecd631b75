#include "coordinator/init/published.h"

#include <cmath>

namespace wring {

Published read_published(const std::filesystem::path& model, std::optional<Sides> fixed) {
  Published published;
  read_hugging_face_files(model, fixed, published);
  if (published.file.empty()) read_paddle_files(model, published);
  Preprocess& preprocess = published.preprocess;
  if (preprocess.scale && std::abs(*preprocess.scale * 255 - 1) < 1e-5) preprocess.scale.reset();
  // An export may have fixed another size than the one that was published.
  if (fixed && preprocess.crop != fixed && !published.file.empty() &&
      preprocess.resize != decltype(preprocess.resize)(*fixed)) {
    if (preprocess.resize.index() != 0) {
      published.left_out.emplace_back("its size, since the model takes only one");
    }
    preprocess.resize = *fixed;
    preprocess.crop.reset();
  }
  return published;
}

}  // namespace wring
