#include "core/files/file_format.h"

#include <gmock/gmock.h>

#include <cstdlib>

#include "core/files/onnx.h"

namespace wring {
namespace {

class EveryFormat : public testing::TestWithParam<const FileFormat*> {
 protected:
  void SetUp() override {
    std::string name = testing::TempDir() + "wring-XXXXXX";
    folder_ = mkdtemp(name.data());
  }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  std::filesystem::path folder_;
};

std::vector<const FileFormat*> formats_that_hold_graphs() {
  std::vector<const FileFormat*> formats = file_formats();
  std::erase_if(formats,
                [](const FileFormat* format) { return format->read_language_model != nullptr; });
  return formats;
}

INSTANTIATE_TEST_SUITE_P(, EveryFormat, testing::ValuesIn(formats_that_hold_graphs()),
                         [](const auto& each) { return each.param->name; });

TEST_P(EveryFormat, FindsAndReadsWhatItWrote) {
  const FileFormat& format = *GetParam();
  const Model model = parse_onnx(R"(<ir_version: 8, opset_import: ["" : 17]>
      g (float[N, 2] x) => (float[N, 3] y) <float[2, 3] w = {1, 2, 3, 4, 5, 6}> { y = MatMul(x, w) })");
  ModelFile file{&format, folder_ / format.usual_file};
  if (format.usual_params != nullptr) file.params = format.usual_params(file.path);
  const std::vector<std::filesystem::path> written = format.save(model, file, {});

  for (const std::filesystem::path& path : {folder_, file.path}) {
    const ModelFile found = locate_model(path);
    ASSERT_EQ(found.format, &format);
    EXPECT_EQ(model_files(found), written);
    const Model read = load_model(found);
    EXPECT_EQ(read.graph.inputs, model.graph.inputs);
    EXPECT_THAT(read.graph.constants.at("w").to_vector<float>(),
                testing::ElementsAre(1, 2, 3, 4, 5, 6));
  }
}

}  // namespace
}  // namespace wring
