#include "core/files/huggingface/json.h"

#include "core/base/context.h"
#include "core/base/mapped_file.h"

namespace wring::huggingface {
namespace {

constexpr int64_t kDeepestJson = 64;

// The library has no limit of its own, and copies, compares and prints by recursion.
void require_shallow(std::string_view text) {
  int64_t depth = 0;
  bool is_quoted = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '\\') ++at;
    if (letter == '"') is_quoted = !is_quoted;
    if (is_quoted) continue;
    if (letter == ']' || letter == '}') --depth;
    if ((letter == '[' || letter == '{') && ++depth > kDeepestJson) {
      throw InputError("its JSON nests more than {} levels deep; download the file again",
                       kDeepestJson);
    }
  }
}

}  // namespace

Json parse_json(std::string_view text) {
  if (text.size() > kMostJsonBytes) {
    throw InputError("its JSON takes {} bytes, and the limit is {}; download the file again",
                     text.size(), kMostJsonBytes);
  }
  require_shallow(text);
  try {
    Json value = Json::parse(text);
    if (value.is_object()) return value;
  } catch (const Json::exception& error) {
    constexpr size_t kLongestCause = 200;
    const std::string_view cause = error.what();
    throw InputError("its JSON is damaged ({}); correct the file, or download it again",
                     cause.substr(cause.find(' ') + 1, kLongestCause));
  }
  throw InputError("its JSON is not an object; download the file again");
}

Json read_json(const std::filesystem::path& file) {
  const MappedFile mapped(file);
  Json value;
  in_context(file.string(), [&] {
    refuse_lfs_pointer(mapped.bytes());
    value = parse_json(mapped.bytes());
  });
  return value;
}

const Json& member(const Json& object, std::string_view key) {
  static const Json kAbsent;
  const auto found = object.find(key);
  return found == object.end() ? kAbsent : *found;
}

void refuse_lfs_pointer(std::string_view bytes) {
  if (!bytes.starts_with("version https://git-lfs")) return;
  throw InputError(
      "this is a Git LFS pointer, and not the file itself; run `git lfs pull` in its folder, or "
      "fetch the model with `hf download`");
}

}  // namespace wring::huggingface
