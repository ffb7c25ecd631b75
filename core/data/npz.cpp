#include "core/data/npz.h"

#include <deque>

#include "core/data/array_file.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {

NamedTensors read_npz(const std::filesystem::path& path) {
  const ArrayFile file(path);
  NamedTensors arrays;
  for (const std::string& name : file.names()) arrays[name] = file.open(name).whole();
  return arrays;
}

void write_npz(const std::filesystem::path& path, const NamedTensors& arrays) {
  std::deque<std::pair<std::string, Tensor>> contents;
  std::vector<NewZipMember> members;
  for (const auto& [name, array] : arrays) {
    const DType dtype = numpy_type(array.dtype());
    const auto& [header, values] = contents.emplace_back(
        make_npy_header(dtype, array.shape()), row_major(to_device(cast(array, dtype), host())));
    const std::string_view data(static_cast<const char*>(values.address()),
                                values.size() * size_of(dtype));
    members.push_back({name + ".npy", {header, data}});
  }
  write_zip(path, members);
}

}  // namespace wring
