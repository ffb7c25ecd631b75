#include <gmock/gmock.h>

#include <limits>
#include <set>

#include "core/base/error.h"
#include "core/tensor/autodiff.h"
#include "core/tensor/layout.h"
#include "distill/merge.h"
#include "distill/pairing.h"
#include "tests/core/runtime/models.h"

namespace wring {
namespace {

using test_models::agree;
using test_models::noise;
using test_models::parse;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

const char* const kBranching = R"((float[2, 4] x, bool flag, float[4, 3] w_a) => (float[2, 3] y) {
  [first] h = MatMul(x, w_a)
  [choose] y = If(flag) <
    then_branch = up () => (float[2, 3] a) <float two = {2}> { [double] a = Mul(h, two) },
    else_branch = down () => (float[2, 3] b) { [negate] b = Neg(h) }>
})";

std::multiset<std::string> node_names(const Model& model, const std::string& prefix = "") {
  std::multiset<std::string> names;
  for_each_node(model.graph, [&](const Node& node) { names.insert(prefix + node.name); });
  return names;
}

Tensors run(Model model, const NamedTensors& inputs, const std::vector<std::string>& outputs) {
  model.graph.outputs = outputs;
  return Executor(model, host()).run(inputs);
}

TEST(Merge, HoldsExactlyTheNodesOfTheStudentAndEachTeacher) {
  const Model student = parse(kBranching);
  Model teacher = student;
  (teacher.graph.constants["w_a"] = noise({4, 3}, 7)).freeze();
  Model merged = student;
  const NameMap first = merge_teacher(merged, teacher, "big/");
  const NameMap second = merge_teacher(merged, student, "same/");

  std::multiset<std::string> expected = node_names(student);
  expected.merge(node_names(teacher, "big/"));
  expected.merge(node_names(student, "same/"));
  EXPECT_EQ(node_names(merged), expected);
  EXPECT_EQ(merged.graph.inputs, student.graph.inputs);
  EXPECT_EQ(merged.graph.outputs, student.graph.outputs);
  for (const bool flag : {true, false}) {
    const NamedTensors inputs{{"x", noise({2, 4}, 1)}, {"flag", Tensor::scalar(flag)}};
    const Tensor own = run(student, inputs, {"y"})[0];
    EXPECT_TRUE(agree(run(merged, inputs, {"y", first.at("y"), second.at("y")}),
                      {own, run(teacher, inputs, {"y"})[0], own}, 1e-6));
  }
}

TEST(Merge, KeepsNamesUniqueWhenThePrefixIsTaken) {
  Model merged = parse(kBranching);
  const NameMap first = merge_teacher(merged, parse(kBranching), "t/");
  const NameMap second = merge_teacher(merged, parse(kBranching), "t/");
  for (const char* tensor : {"h", "y", "a", "two", "w_a"}) {
    EXPECT_NE(first.at(tensor), second.at(tensor));
  }
  const std::multiset<std::string> names = node_names(merged);
  EXPECT_EQ(std::set(names.begin(), names.end()).size(), 12);
}

TEST(Merge, SharesInputsThroughTheMap) {
  const Model student = parse("(float[3] a, float[3] b) => (float[3] y) { y = Add(a, b) }");
  const Model teacher = parse("(float[3] p, float[3] a) => (float[3] y) { y = Sub(p, a) }");
  Model merged = student;
  const NameMap names = merge_teacher(merged, teacher, "t/", {{"p", "b"}});
  const Tensor a = noise({3}, 1);
  const Tensor b = noise({3}, 2);
  EXPECT_TRUE(agree(run(merged, {{"a", a}, {"b", b}}, {names.at("y")}), {b - a}, 0));

  const auto merging = [&](const NameMap& inputs) {
    return [=, copy = student] {
      Model target = copy;
      merge_teacher(target, teacher, "t/", inputs);
    };
  };
  EXPECT_THAT(merging({}), ThrowsMessage<InputError>(HasSubstr("inputs: {p: NAME}")));
  EXPECT_THAT(merging({{"q", "b"}}),
              ThrowsMessage<InputError>(HasSubstr("teacher has no input 'q'")));
  EXPECT_THAT(merging({{"p", "c"}}),
              ThrowsMessage<InputError>(HasSubstr("student has no input 'c'")));
}

TEST(Merge, ReconcilesOpsetsAndLeavesTheStudentItsOwn) {
  const Model older = parse(
      "(float[2, 4] x, float[4] w_a) => (float[2, 1] y) { h = Mul(x, w_a) y = ReduceMean<axes = "
      "[1]>(h) }",
      13);
  const Model newer = parse(
      "(float[2, 4] x) => (float[2, 1] y) <int64[1] axes = {1}> { y = ReduceMax(x, axes) }", 18);
  const NamedTensors inputs{{"x", noise({2, 4}, 1)}};
  for (const auto& [student, teacher] : {std::pair{older, newer}, std::pair{newer, older}}) {
    Model merged = student;
    const NameMap names = merge_teacher(merged, teacher, "t/");
    EXPECT_EQ(merged.opset, 18);
    EXPECT_TRUE(agree(run(merged, inputs, {"y", names.at("y")}),
                      {run(student, inputs, {"y"})[0], run(teacher, inputs, {"y"})[0]}, 1e-6));
  }

  Model merged = older;
  merge_teacher(merged, newer, "t/");
  merged.graph.constants["w_a"] = noise({4}, 9);
  const Model result = without_teachers(older, merged);
  EXPECT_EQ(result.opset, 13);
  EXPECT_EQ(node_names(result), node_names(older));
  ASSERT_EQ(result.graph.constants.size(), 1);
  EXPECT_TRUE(agree({result.graph.constants.at("w_a")}, {noise({4}, 9)}, 0));
}

TEST(Merge, RunsAHalfPrecisionTeacherThatWasSavedWhileTraining) {
  Model merged = parse("(float[64] x) => (float[64] y) { y = Relu(x) }");
  const Model teacher = as_teacher(parse(R"((float16[64] half) => (float16[64] y)
      <float ratio = {0.5}, bool training = {1}> {
    kept = Dropout(half, ratio, training)
    y = Add(kept, kept)
  })"));
  const NameMap names = merge_teacher(merged, teacher, "t/");
  const Tensor x = noise({64}, 1);
  EXPECT_TRUE(
      agree({cast(run(merged, {{"x", x}}, {names.at("y")})[0], DType::kFloat32)}, {x * 2.0}, 1e-3));
}

// "loss(tensor)" for each comparison that a model is given by default with itself.
std::vector<std::string> default_comparisons(const std::string& graph) {
  const TrainingProblem student{.model = parse(graph), .parameters = {{"w_a"}}};
  std::vector<std::string> found;
  for (const Comparison& comparison : pair_tensors(student, student.model, {})) {
    found.push_back(comparison.loss->name + "(" + comparison.student[0] + ")");
  }
  return found;
}

TEST(Pairing, ChoosesLossesByWhatTheOutputsAre) {
  const std::string head = "(float[2, 4] x, float[4, 3] w_a) => ";
  EXPECT_THAT(default_comparisons(head + "(float[2, 3] y) { y = MatMul(x, w_a) }"),
              ElementsAre("soft_label(y)"));
  EXPECT_THAT(default_comparisons(head + R"((float[2, 3] y, float[2, 3] z) {
                h = MatMul(x, w_a)  p = Softmax(h)  y = Identity(p)  z = Tanh(h) })"),
              ElementsAre("soft_label(h)", "l2(z)"));
  EXPECT_THAT(
      default_comparisons(head + "(int64[2, 1] y) { h = MatMul(x, w_a)  y = ArgMax<axis = 1>(h) }"),
      ElementsAre("soft_label(h)"));
}

TEST(Pairing, StopsBeforeAChoiceButNotAtAComparison) {
  EXPECT_THAT(default_comparisons(R"((float[1, 5, 4] x, float[4, 4] w_a) => (float[K, 4] y)
      <int64[1] last = {2}, int64[2] columns = {0, 2}> {
    boxes = MatMul(x, w_a)
    best = ReduceMax(boxes, last)
    scores = Transpose<perm = [0, 2, 1]>(best)
    kept = NonMaxSuppression(boxes, scores)
    index = Gather<axis = 1>(kept, columns)
    y = GatherND(boxes, index)
  })"),
              testing::UnorderedElementsAre("l2(boxes)", "l2(scores)"));
  EXPECT_THAT(default_comparisons(R"((float[4] x, float[4] w_a) => (float[4] y) {
    h = Mul(x, w_a)  above = Greater(h, x)  y = Where(above, h, x)
  })"),
              ElementsAre("l2(y)"));
}

class Losses : public testing::TestWithParam<std::string> {
 protected:
  static const DistillationLoss& loss() { return find_distillation_loss(GetParam()); }

  static Tensors operands(uint64_t seed) {
    Tensors tensors;
    while (tensors.size() < loss().operands) tensors.push_back(noise({2, 4, 3}, ++seed) * 2.0);
    return tensors;
  }

  // Along axis 2, where the second sample's last position is padding.
  static Tensor valid() {
    return map(MapOp::kLess, reshape(iota(6), {2, 1, 3}), Tensor::scalar(int64_t{5}));
  }

  static LossSum compute(const Tensors& student, const Tensors& teacher, const Tensor& mask) {
    return loss().compute(
        {student, teacher, [&](const Shape&) { return mask; }},
        {.temperature = 2, .teacher_temperature = 3, .class_axis = 1, .alpha = 2, .beta = 5});
  }

  static Tensors gradients(Tensors student, const Tensors& teacher, const Tensor& mask) {
    for (Tensor& tensor : student) tensor = track(tensor);
    Tensors result(student.size());
    backward(compute(student, teacher, mask).total, student,
             [&](size_t leaf, Tensor gradient) { result[leaf] = std::move(gradient); });
    return result;
  }
};

TEST_P(Losses, GradientsMatchFiniteDifferences) {
  constexpr double kStep = 0.02;
  const Tensors student = operands(10);
  const Tensors teacher = operands(20);
  for (const Tensor& mask : {Tensor(), valid()}) {
    const Tensors exact = gradients(student, teacher, mask);
    for (size_t operand = 0; operand < student.size(); ++operand) {
      const auto total_with = [&](size_t element, double change) {
        std::vector<float> values = student[operand].to_vector<float>();
        values[element] += static_cast<float>(change);
        Tensors moved = student;
        moved[operand] = Tensor::of(student[operand].shape(), values);
        return compute(moved, teacher, mask).total.item<double>();
      };
      std::vector<float> estimates(student[operand].size());
      for (size_t i = 0; i < estimates.size(); ++i) {
        estimates[i] =
            static_cast<float>((total_with(i, kStep) - total_with(i, -kStep)) / (2 * kStep));
      }
      EXPECT_TRUE(agree({exact[operand]}, {Tensor::of(student[operand].shape(), estimates)}, 2e-3));
    }
  }
}

TEST_P(Losses, PaddingReachesNeitherLossNorGradient) {
  const auto spoil = [](Tensors tensors) {
    for (Tensor& tensor : tensors) {
      tensor = map(MapOp::kSelect, valid(), tensor,
                   Tensor::scalar(std::numeric_limits<float>::quiet_NaN()));
    }
    return tensors;
  };
  const Tensors student = operands(10);
  const Tensors teacher = operands(20);
  EXPECT_TRUE(agree({compute(spoil(student), spoil(teacher), valid()).total},
                    {compute(student, teacher, valid()).total}, 0));
  EXPECT_TRUE(agree(gradients(spoil(student), spoil(teacher), valid()),
                    gradients(student, teacher, valid()), 0));
}

INSTANTIATE_TEST_SUITE_P(All, Losses, testing::ValuesIn(distillation_loss_names()),
                         [](const auto& test) { return test.param; });

TEST(ClassLosses, StayFiniteWithRuledOutAndCertainClasses) {
  const float never = -std::numeric_limits<float>::infinity();
  const Tensor teacher = Tensor::of<float>({2, 3}, {1, never, 0, 500, 0, -500});
  for (const char* name : {"soft_label", "dkd"}) {
    const Tensor student = track(Tensor::of<float>({2, 3}, {0, never, 1, -500, 500, 0}));
    const Tensor total =
        find_distillation_loss(name)
            .compute({{student}, {teacher}, [](const Shape&) { return Tensor(); }}, {})
            .total;
    EXPECT_TRUE(std::isfinite(total.item<float>())) << name;
    backward(total, {student}, [&](size_t, const Tensor& gradient) {
      for (const float value : gradient.to_vector<float>())
        EXPECT_TRUE(std::isfinite(value)) << name;
    });
  }
}

}  // namespace
}  // namespace wring
