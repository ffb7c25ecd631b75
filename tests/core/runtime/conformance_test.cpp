// ONNX's own operator tests. WRING_ONNX_CASES is the onnx package's backend/test/data/node folder.
// WRING_ONNX_FILTER, a glob such as "test_conv*", runs only some and prints how each ended.
#include <gtest/gtest.h>
#include <onnx/onnx_pb.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <regex>
#include <set>

#include "core/base/error.h"
#include "core/base/text.h"
#include "core/files/onnx.h"
#include "core/runtime/executor.h"
#include "tests/support/devices.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

constexpr size_t kCommonCases = 1398;  // in onnx 1.22

// The common cases that wring refuses. Every other one must pass.
const std::set<std::string> kRefusedCases = {
    "test_image_decoder_decode_bmp_rgb",
    "test_image_decoder_decode_jpeg2k_rgb",
    "test_image_decoder_decode_jpeg_bgr",
    "test_image_decoder_decode_jpeg_grayscale",
    "test_image_decoder_decode_jpeg_rgb",
    "test_image_decoder_decode_png_rgb",
    "test_image_decoder_decode_pnm_rgb",
    "test_image_decoder_decode_tiff_rgb",
    "test_image_decoder_decode_webp_rgb",
    "test_maxunpool_export_with_output_shape",
    "test_resize_downsample_scales_cubic_align_corners",
    "test_resize_downsample_scales_linear_align_corners",
    "test_scan_sum",
    "test_tfidfvectorizer_tf_batch_onlybigrams_skip0",
    "test_tfidfvectorizer_tf_batch_onlybigrams_skip5",
    "test_tfidfvectorizer_tf_batch_uniandbigrams_skip5",
    "test_tfidfvectorizer_tf_only_bigrams_skip0",
    "test_tfidfvectorizer_tf_onlybigrams_levelempty",
    "test_tfidfvectorizer_tf_onlybigrams_skip5",
    "test_tfidfvectorizer_tf_uniandbigrams_skip5",
};

// The tolerances of ONNX's own runner.
constexpr double kRelativeTolerance = 1e-3;
constexpr double kAbsoluteTolerance = 1e-7;

double absolute_tolerance(const std::string& name) {
  // These expect 1.9e-7, their author's rounding error, where the exact transform gives 0.
  if (name == "test_dft_inverse" || name == "test_dft_inverse_opset19") return 1e-6;
  return kAbsoluteTolerance;
}

// These expect a draw that their author made without the node's seed, which no runtime can repeat.
// Only the type and shape are compared, and they do not count as passes.
bool expects_a_random_draw(const std::string& name) { return name.starts_with("test_bernoulli"); }

// Whether a case uses only the default domain, and tensors of the types that real models use.
bool is_common(const fs::path& folder) {
  using Proto = onnx::TensorProto;
  static const std::set<int> kTypes = {Proto::FLOAT, Proto::FLOAT16, Proto::BOOL,  Proto::INT8,
                                       Proto::UINT8, Proto::INT16,   Proto::INT32, Proto::INT64};
  onnx::ModelProto model;
  std::ifstream file(folder / "model.onnx", std::ios::binary);
  if (!model.ParseFromIstream(&file)) throw Error("cannot read the model in {}", folder.string());
  const auto has_common_type = [](const onnx::ValueInfoProto& value) {
    return kTypes.contains(value.type().tensor_type().elem_type());
  };
  const auto has_default_domain = [](const onnx::NodeProto& node) { return node.domain().empty(); };
  return std::ranges::all_of(model.graph().input(), has_common_type) &&
         std::ranges::all_of(model.graph().output(), has_common_type) &&
         std::ranges::all_of(model.graph().node(), has_default_domain);
}

template <typename T, typename Agree>
std::string first_difference(const Tensor& actual, const Tensor& expected, Agree agree) {
  const std::vector<T> values = actual.to_vector<T>();
  const std::vector<T> wanted = expected.to_vector<T>();
  const auto [value, want] = std::ranges::mismatch(values, wanted, agree);
  if (value == values.end()) return "";
  return fmt::format("element {} is {}, not {}", value - values.begin(), *value, *want);
}

// Empty if the tensors agree.
std::string difference(const Tensor& actual, const Tensor& expected, const std::string& name) {
  if (actual.dtype() != expected.dtype() || actual.shape() != expected.shape()) {
    return fmt::format("is {} {}, not {} {}", name_of(actual.dtype()), to_string(actual.shape()),
                       name_of(expected.dtype()), to_string(expected.shape()));
  }
  if (expects_a_random_draw(name)) return "";
  if (!is_floating(actual.dtype())) {
    return first_difference<int64_t>(actual, expected, std::equal_to());
  }
  const double tolerance = absolute_tolerance(name);
  return first_difference<double>(actual, expected, [=](double value, double want) {
    if (!std::isfinite(want)) return value == want || (std::isnan(value) && std::isnan(want));
    return std::abs(value - want) <= tolerance + kRelativeTolerance * std::abs(want);
  });
}

// How the outputs differ from the case's; empty if they do not.
std::string run_case(const fs::path& folder, Device& device) {
  const Model model = load_onnx(folder / "model.onnx");
  const Executor executor(model, device);
  const auto load = [&](const char* kind, size_t index) {
    return load_onnx_tensor(folder / "test_data_set_0" / fmt::format("{}_{}.pb", kind, index));
  };
  NamedTensors inputs;
  for (size_t i = 0; i < model.graph.inputs.size(); ++i) {
    inputs[model.graph.inputs[i]] = load("input", i);
  }
  const Tensors outputs = executor.run(inputs);
  for (size_t i = 0; i < model.graph.outputs.size(); ++i) {
    const std::string problem = difference(outputs.at(i), load("output", i), folder.filename());
    if (!problem.empty()) return fmt::format("output {} {}", i, problem);
  }
  return "";
}

// A refusal without the names of files, nodes and tensors, so that like ones are counted together.
std::string cause_of(const std::string& refusal) {
  static const std::regex kParticulars(
      R"(^\S*model\.onnx:? |wring cannot run[^\n]*\n *| \(nodes? '[^\n]*|(node|tensor|input|output) '[^']*' ?|\n)");
  return std::regex_replace(refusal, kParticulars, "");
}

class Conformance : public test::DeviceTest {
 protected:
  void SetUp() override {
    DeviceTest::SetUp();
    if (std::getenv("WRING_ONNX_CASES") == nullptr) {
      GTEST_SKIP() << "WRING_ONNX_CASES is not set; launch/test sets it";
    }
  }

  static std::vector<fs::path> cases(bool common) {
    std::vector<fs::path> folders;
    for (const auto& entry : fs::directory_iterator(std::getenv("WRING_ONNX_CASES"))) {
      if (is_common(entry.path()) == common) folders.push_back(entry.path());
    }
    std::ranges::sort(folders);
    return folders;
  }

  // Fails for each case that neither passes nor is refused. Returns those that were refused.
  std::set<std::string> run(const std::vector<fs::path>& folders) const {
    size_t tried = 0;
    size_t passes = 0;
    size_t draws = 0;
    std::map<std::string, std::vector<std::string>> refusals;
    for (const fs::path& folder : folders) {
      const std::string name = folder.filename();
      if (filter_ != nullptr && !matches_glob(filter_, name)) continue;
      ++tried;
      try {
        const std::string problem = run_case(folder, device());
        if (!problem.empty()) throw Error(problem);
        if (filter_ != nullptr) fmt::print("passed {}\n", name);
        ++(expects_a_random_draw(name) ? draws : passes);
      } catch (const InputError& refusal) {
        if (filter_ != nullptr) fmt::print("refused {}: {}\n", name, refusal.what());
        refusals[cause_of(refusal.what())].push_back(name);
      } catch (const std::exception& error) {
        ADD_FAILURE() << name << ": " << error.what();
      }
    }
    fmt::print("{} of {} cases pass; {} more are random, and have the right type and shape\n",
               passes, tried, draws);
    std::set<std::string> refused;
    for (const auto& [cause, names] : refusals) {
      refused.insert(names.begin(), names.end());
      fmt::print("{:5} refused: {} [{}]\n", names.size(), cause, join(names, 1));
    }
    return refused;
  }

  const char* filter_ = std::getenv("WRING_ONNX_FILTER");
};
WRING_TEST_ON_DEVICES(Conformance);

TEST_P(Conformance, CommonCasesPassButForThoseListed) {
  const std::vector<fs::path> common = cases(true);
  ASSERT_EQ(common.size(), kCommonCases);
  const std::set<std::string> refused = run(common);
  if (filter_ == nullptr) {
    EXPECT_EQ(refused, kRefusedCases);
  }
}

TEST_P(Conformance, OtherCasesPassOrAreRefused) {
  const std::vector<fs::path> others = cases(false);
  ASSERT_FALSE(others.empty());
  run(others);
}

}  // namespace
}  // namespace wring
