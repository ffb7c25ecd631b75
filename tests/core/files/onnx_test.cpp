#include "core/files/onnx.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

#include "core/base/error.h"
#include "core/base/mapped_file.h"
#include "core/files/model_file.h"
#include "core/graph/index.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "core/tensor/storage.h"

namespace wring {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

Model parse(const std::string& graph, int opset = 17) {
  return parse_onnx(fmt::format(R"(<ir_version: 8, opset_import: ["": {}]> {})", opset, graph));
}

// Protobuf's encoding, for files that wring would never write.
std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 128; value /= 128) bytes += static_cast<char>(value % 128 + 128);
  return bytes + static_cast<char>(value);
}
std::string field(int number, uint64_t value) { return varint(number * 8) + varint(value); }
std::string field(int number, const std::string& bytes) {
  return varint(number * 8 + 2) + varint(bytes.size()) + bytes;
}

class OnnxFile : public testing::Test {
 protected:
  OnnxFile() { fs::create_directories(path.parent_path()); }
  ~OnnxFile() override { fs::remove_all(root); }

  static std::string read(const fs::path& file) { return std::string(MappedFile(file).bytes()); }
  static void write(const fs::path& file, const std::string& bytes, int64_t offset = 0) {
    std::ofstream(file, std::ios::binary).seekp(offset) << bytes;
  }

  static Model weighted_model() {
    Model model = parse("g (float[N, 600] x) => (float[N, 600] y) <float w = {0}> {y = Add(x, w)}");
    model.graph.constants["w"] = random_uniform({600}, 1);
    return model;
  }

  // A model whose input `w` also has an initializer: float32 [2], in external data.
  void write_external_model(const std::map<std::string, std::string>& entries) const {
    save_onnx(parse("g (float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }"), path);
    std::string tensor = field(1, 2) + field(2, 1) + field(8, "w") + field(14, 1);
    for (const auto& [key, value] : entries) tensor += field(13, field(1, key) + field(2, value));
    write(path, read(path) + field(7, field(5, tensor)));
  }

  void expect_refusal(const std::string& cause) const {
    EXPECT_THAT([&] { load_onnx(path); },
                ThrowsMessage<InputError>(AllOf(HasSubstr(path.string()), HasSubstr(cause))));
  }

  const fs::path root = fs::temp_directory_path() / fmt::format("wring-onnx-{}", getpid());
  const fs::path path = root / "model" / "model.onnx";
  const fs::path data = root / "model" / "weights";
  const std::string one_and_two{"\0\0\x80\x3f\0\0\0\x40", 8};
};

TEST_F(OnnxFile, EveryTypeSurvivesInlineAndExternal) {
  Model model = weighted_model();
  for (int code = 0; code <= static_cast<int>(DType::kBool); ++code) {
    const auto dtype = static_cast<DType>(code);
    const bool is_signed = is_floating(dtype) || name_of(dtype)[0] == 'i';
    const Tensor values =
        cast(random_uniform({45, 51}, code) * 15.9 + (is_signed ? -8.9 : 0), dtype);
    model.graph.constants[name_of(dtype)] = swap_axes(values, 0, 1);
  }
  for (const int64_t inline_limit : {int64_t{1} << 30U, int64_t{100}}) {
    const std::vector<fs::path> files = save_onnx(model, path, inline_limit);
    ASSERT_EQ(files.size(), inline_limit == 100 ? 2 : 1);
    int64_t size = 0;
    for (const fs::path& file : files) size += static_cast<int64_t>(fs::file_size(file));
    EXPECT_EQ(model_size_bytes(locate_model(path)), size);
    const Model loaded = load_onnx(path);
    for (const auto& [name, value] : model.graph.constants) {
      const Tensor& back = loaded.graph.constants.at(name);
      EXPECT_EQ(back.dtype(), value.dtype());
      EXPECT_EQ(back.shape(), value.shape());
      EXPECT_EQ(back.to_vector<double>(), value.to_vector<double>()) << name;
      EXPECT_TRUE(back.storage()->frozen());
    }
  }
}

TEST_F(OnnxFile, SavingOverTheMappedSourceGivesTheSameBytes) {
  const std::vector<fs::path> files = save_onnx(weighted_model(), path, 0);
  const std::string before = read(files[0]) + read(files[1]);
  const Model model = load_onnx(path);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(model.graph.constants.at("w").address()) % 4096, 0);
  save_onnx(model, path, 0);
  EXPECT_EQ(read(files[0]) + read(files[1]), before);
}

TEST_F(OnnxFile, ExternalDataPastFourGigabytesIsMapped) {
  for (const int64_t offset : {(int64_t{1} << 31U) + 4096, (int64_t{1} << 32U) + 4096}) {
    write(data, one_and_two, offset);
    write_external_model({{"location", "weights"}, {"offset", std::to_string(offset)}});
    const Model model = load_onnx(path);
    EXPECT_THAT(model.graph.inputs, ElementsAre("x"));
    EXPECT_THAT(model.graph.constants.at("w").to_vector<float>(), ElementsAre(1, 2));
    EXPECT_GT(model_size_bytes(locate_model(path)), offset);
    // A copy would not see this.
    std::fstream(data, std::ios::in | std::ios::out).seekp(offset) << one_and_two.substr(4);
    EXPECT_THAT(model.graph.constants.at("w").to_vector<float>(), ElementsAre(2, 2));
  }
}

TEST_F(OnnxFile, ExternalDataMustFitItsShapeAndFile) {
  write_external_model({{"location", "weights"}});
  expect_refusal("is missing");
  write(data, one_and_two);
  write_external_model({{"location", "weights"}, {"length", "4"}});
  expect_refusal("tensor 'w': float32 [2] takes 8 bytes, but it has 4");
  for (const char* offset : {"4", "18446744073709551615"}) {
    write_external_model({{"location", "weights"}, {"offset", offset}});
    expect_refusal("past the end");
  }
  write_external_model({{"location", "weights"}, {"offset", "-8"}});
  expect_refusal("offset '-8'");
}

TEST_F(OnnxFile, ExternalDataStaysInTheModelsFolder) {
  write(root / "outside", one_and_two);
  fs::create_symlink(root / "outside", data);
  for (const std::string& location :
       {std::string("../outside"), (root / "outside").string(), std::string("weights")}) {
    write_external_model({{"location", location}});
    expect_refusal("leads out of the model's folder");
  }
}

TEST_F(OnnxFile, LoadsFromAHuggingFaceCache) {
  fs::create_directory(root / "blobs");
  write_external_model({{"location", "weights"}});
  fs::rename(path, root / "blobs" / "1");
  write(root / "blobs" / "2", one_and_two);
  fs::create_symlink("../blobs/1", path);
  fs::create_symlink("../blobs/2", data);
  EXPECT_THAT(load_onnx(path).graph.constants.at("w").to_vector<float>(), ElementsAre(1, 2));
}

TEST_F(OnnxFile, OtherFilesAreNamedForWhatTheyAre) {
  const std::map<std::string, std::string> causes{
      {"", "empty"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"},
      {"PK\x03\x04 archive/data.pkl", "PyTorch"},
      {std::string("\x10\0\0\0\0\0\0\0{\"w\":{}}", 16), "safetensors"},
      {"<!DOCTYPE html>", "not an ONNX model"}};
  for (const auto& [bytes, cause] : causes) {
    write(path, bytes);
    expect_refusal(cause);
  }
}

TEST_F(OnnxFile, AFileCutAnywhereIsRefused) {
  save_onnx(weighted_model(), path);
  for (auto size = fs::file_size(path); size-- > 1;) {
    fs::resize_file(path, size);
    expect_refusal("cut short");
  }
}

TEST_F(OnnxFile, ReadsALoneTensor) {
  write(path, field(1, 3) + field(2, 22) + field(9, "\x8f\x07"));
  const Tensor tensor = load_onnx_tensor(path);
  EXPECT_EQ(tensor.dtype(), DType::kInt4);
  EXPECT_THAT(tensor.to_vector<int64_t>(), ElementsAre(-1, -8, 7));
  write(path, field(1, uint64_t{1} << 40U) + field(1, uint64_t{1} << 40U) + field(2, 1));
  EXPECT_THAT([&] { load_onnx_tensor(path); }, ThrowsMessage<InputError>(HasSubstr("impossible")));
}

TEST_F(OnnxFile, UnknownOperatorsLoadAndSave) {
  save_onnx(parse_onnx(R"(<ir_version: 6, opset_import: ["": 11, "vendor": 3, "unused": 1]>
    g (float[2] x) => (float[2] y) {
      a = vendor.Magic<kind: type_proto = float[2]>(x)
      b = NoSuchOperator(a)
      y = Squeeze<axes = [0]>(b)
    })"),
            path);
  const Model model = load_onnx(path);
  EXPECT_EQ(model.opset, 13);
  EXPECT_EQ(model.graph.nodes.at(0).domain, "vendor");
  EXPECT_EQ(model.graph.nodes.at(0).attributes.size(), 1);
  EXPECT_EQ(model.graph.nodes.at(1).op, "NoSuchOperator");
  EXPECT_EQ(known_shape(model, "y"), Shape{2});
}

TEST(Onnx, RefusalsNameTheTensorOrNode) {
  const std::map<std::string, std::string> causes{
      {"g (string[2] words) => (int64[1] y) { y = Shape(words) }", "'words': the type STRING"},
      {"g (float8e5m2[2] x) => (int64[1] y) { y = Shape(x) }", "'x': the type FLOAT8E5M2"},
      {"g (seq(float[2]) x) => (int64 y) { y = SequenceLength(x) }", "'x' has sequence"},
      {"g (float x) => (float y) { y = Add(x, ghost) }", "nothing defines tensor 'ghost'"},
      {"g (float x) => (float y) { y = Abs(x) y = Neg(x) }", "'y' is defined twice"},
      {"g (float x) => (float y) { [sum] y = Add(x) }", "node 'sum' is not a valid Add"}};
  for (const auto& [graph, cause] : causes) {
    EXPECT_THAT([&] { parse(graph); }, ThrowsMessage<InputError>(HasSubstr(cause)));
  }
  EXPECT_THAT([] { parse("g (float x) => (float y) { y = Abs(x) }", 999); },
              ThrowsMessage<InputError>(HasSubstr("999")));
}

TEST(Onnx, TheMainGraphKeepsNamesThatSubgraphsRepeat) {
  const Model model = parse(R"(g (float x, bool c) => (float y) {
    [same] r = If(c) <then_branch = t () => (float y) { [same] y = Abs(x) },
                      else_branch = e () => (float y) { [same] y = Neg(x) }>
    y = Relu(r)
  })");
  const GraphIndex index(model.graph);
  EXPECT_EQ(index.producer("y")->op, "Relu");
  EXPECT_EQ(index.producer("y")->name, "y");
  EXPECT_EQ(index.producer("r")->name, "same");
  EXPECT_EQ(index.producer("y_2")->name, "same_2");
  EXPECT_THAT(index.scope("y_2")->outputs, ElementsAre("y_2"));
}

TEST(Onnx, InferenceOverridesStaleDeclarations) {
  const Model model = parse(R"(g (float[N, 4] x) => (float[1, 9] y, float[rows, 4] z, float[?, ?] n)
      <float[1, 7] a> { a = Relu(x)  y = Neg(a)  z = Abs(a)  i = NonZero(a)  n = Cast<to = 1>(i) })");
  EXPECT_EQ(known_shape(model, "a"), (Shape{-1, 4}));
  EXPECT_EQ(known_shape(model, "y"), (Shape{-1, 4}));
  EXPECT_EQ(model.types.at("y").shape->at(0).symbol, "N");
  EXPECT_EQ(model.types.at("z").shape->at(0).symbol, "rows");
  EXPECT_EQ(model.types.at("i").shape->at(1).symbol, "");
}

TEST(Onnx, InfersTheSizesThatRuntimesProduce) {
  const Model model = parse(R"(g (float[1, 1, 10, 2] x) => (y, z) <float[4] s = {1, 1, 0.7, 2}> {
    y = MaxPool<kernel_shape = [1, 1], strides = [2, 2], ceil_mode = 1>(x)
    z = Resize(x, "", s) })");
  EXPECT_EQ(known_shape(model, "y"), (Shape{1, 1, 5, 1}));
  EXPECT_EQ(known_shape(model, "z"), (Shape{1, 1, 7, 4}));
}

TEST(Onnx, FailedInferenceIsNoError) {
  const Model model = parse(R"(g (float[2] x, float[3] v) => (float[5] y, float[2] z) {
    y = Add(x, v)  a = Relu(x)  z = Neg(a) })");
  EXPECT_EQ(known_shape(model, "y"), Shape{5});
  EXPECT_EQ(known_shape(model, "a"), Shape{2});
}

TEST(Onnx, ConversionKeepsNamesAcrossManyNodes) {
  std::string nodes;
  for (int i = 0; i < 300; ++i) nodes += fmt::format("[n{0}] t{1} = Softmax(t{0})\n", i, i + 1);
  const Model model = parse("g (float[2, 3, 4] t0) => (float[2, 3, 4] t300) {" + nodes + "}", 11);
  const GraphIndex index(model.graph);
  for (int i = 0; i < 300; ++i) {
    const Node* softmax = index.producer(index.producer(fmt::format("t{}", i + 1))->input(0));
    EXPECT_EQ(softmax->name, fmt::format("n{}", i));
    EXPECT_EQ(index.producer(softmax->input(0))->input(0), fmt::format("t{}", i));
  }
}

TEST(Onnx, SlopesOfOpset6RunAlongTheChannels) {
  const Model model =
      parse("g (float[1, 2, 2, 2] x) => (y) <float[2] s = {1, 2}> { y = PRelu(x, s) }", 6);
  EXPECT_EQ(known_shape(model, model.graph.nodes.at(0).input(1)), (Shape{2, 1, 1}));
}

TEST(Onnx, FunctionBodiesHaveTheNodesNamesAndDefaults) {
  const Node node{"selu", "Selu", {"in"}, {"out"}, {{"alpha", 2.0F}}};
  const Graph body = function_body(node, 21, {TensorType{}}).value();
  EXPECT_THAT(body.inputs, ElementsAre("in"));
  EXPECT_THAT(body.outputs, ElementsAre("out"));
  std::vector<float> constants;
  for (const auto& [name, value] : body.constants) constants.push_back(value.item<float>());
  EXPECT_THAT(constants, testing::UnorderedElementsAre(0, 2, testing::FloatNear(1.0507, 1e-4)));
  EXPECT_FALSE(function_body({"abs", "Abs", {"in"}, {"out"}}, 21, {TensorType{}}));
}

}  // namespace
}  // namespace wring
