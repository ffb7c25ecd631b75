#include "distill/merge.h"

#include <algorithm>

#include "core/base/error.h"
#include "core/base/text.h"
#include "core/files/onnx.h"
#include "core/graph/index.h"
#include "core/runtime/simplify.h"
#include "core/runtime/weights.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

bool has_input(const Model& model, const std::string& name) {
  return std::ranges::count(model.graph.inputs, name) > 0;
}

void require_teacher_input(const Model& teacher, const std::string& input) {
  if (has_input(teacher, input)) return;
  throw InputError("the teacher has no input '{}'; {}", input,
                   suggest(input, teacher.graph.inputs));
}

void check_input_map(const Model& student, const Model& teacher, const NameMap& inputs) {
  for (const auto& [own, shared] : inputs) {
    require_teacher_input(teacher, own);
    if (!has_input(student, shared)) {
      throw InputError("the student has no input '{}'; {}", shared,
                       suggest(shared, student.graph.inputs));
    }
  }
}

std::string shared_input(const Model& student, const Model& teacher, const NameMap& inputs,
                         const std::string& input) {
  if (const auto given = inputs.find(input); given != inputs.end()) return given->second;
  if (has_input(student, input)) return input;
  if (student.graph.inputs.size() == 1 && teacher.graph.inputs.size() == 1) {
    return student.graph.inputs.front();
  }
  throw InputError(
      "the student has no input named as the teacher's '{0}'; add `inputs: {{{0}: NAME}}` with one "
      "of: {1}; or in place of NAME, a number for a constant, or `{{array: {0}}}` for an array of "
      "the data",
      input, join(student.graph.inputs));
}

// A dynamic axis fits any size.
void check_shapes_fit(const Model& student, const std::string& shared, const Model& teacher,
                      const std::string& input) {
  const std::optional<Shape> given = known_shape(student, shared);
  const std::optional<Shape> wanted = known_shape(teacher, input);
  const auto fits = [](int64_t first, int64_t second) {
    return first < 0 || second < 0 || first == second;
  };
  if (!given || !wanted || std::ranges::equal(*given, *wanted, fits)) return;
  throw InputError(
      "the teacher's input '{}' is {} but the student's '{}' is {}; both are given the same "
      "batches, so export them with equal or dynamic sizes",
      input, to_string(*wanted), shared, to_string(*given));
}

// Gives every node a new name, and every tensor that has none yet in `renamed`.
void add_prefix(Graph& root, const std::string& prefix, NameMaker& names, NameMap& renamed) {
  const auto rename = [&](std::string& tensor) {
    if (tensor.empty()) return;
    const auto [entry, is_new] = renamed.try_emplace(tensor);
    if (is_new) entry->second = names.make(prefix + tensor);
    tensor = entry->second;
  };
  for_each_graph(root, [&](Graph& graph) {
    std::ranges::for_each(graph.inputs, rename);
    std::ranges::for_each(graph.outputs, rename);
    NamedTensors constants;
    for (const auto& [old_name, value] : graph.constants) {
      std::string name = old_name;
      rename(name);
      constants[name] = value;
    }
    graph.constants = std::move(constants);
    for (Node& node : graph.nodes) {
      std::ranges::for_each(node.inputs, rename);
      std::ranges::for_each(node.outputs, rename);
    }
  });
  for_each_node(root, [&](Node& node) { node.name = names.make(prefix + node.name); });
}

}  // namespace

Model as_teacher(Model model) {
  leave_training_mode(model);
  widen_to_float32(model);
  return model;
}

void make_input_constant(Model& teacher, const std::string& input, double value) {
  require_teacher_input(teacher, input);
  Graph& graph = teacher.graph;
  std::erase(graph.inputs, input);
  const DType dtype = teacher.types.at(input).dtype;
  const std::optional<Shape> shape = known_shape(teacher, input);
  if (shape && std::ranges::count(*shape, -1) == 0) {
    (graph.constants[input] = full(*shape, value, dtype)).freeze();
    return;
  }
  const auto like = std::ranges::find_if(
      graph.inputs, [&](const std::string& other) { return known_shape(teacher, other) == shape; });
  if (like == graph.inputs.end()) {
    throw InputError(
        "the teacher's input '{0}' has a dynamic shape that no other input shares, so a number "
        "cannot fill it; give `{{array: {0}}}`, and save that array with the data",
        input);
  }
  NameMaker names(graph);
  const std::string sizes = names.make(input + "/shape");
  graph.nodes.insert(graph.nodes.begin(),
                     {{names.make(input + "/Shape"), "Shape", {*like}, {sizes}},
                      {names.make(input + "/ConstantOfShape"),
                       "ConstantOfShape",
                       {sizes},
                       {input},
                       {{"value", full({1}, value, dtype)}}}});
}

std::string add_input_for(Model& student, const Model& teacher, const std::string& prefix,
                          const std::string& input) {
  require_teacher_input(teacher, input);
  std::string name = NameMaker(student.graph).make(prefix + input);
  student.graph.inputs.push_back(name);
  student.types[name] = {teacher.types.at(input).dtype};
  return name;
}

NameMap merge_teacher(Model& student, Model teacher, const std::string& prefix,
                      const NameMap& inputs) {
  check_input_map(student, teacher, inputs);
  raise_opset(student, teacher.opset);
  raise_opset(teacher, student.opset);

  NameMaker names(student.graph);
  NameMap renamed;
  for (const std::string& input : teacher.graph.inputs) {
    const std::string shared = shared_input(student, teacher, inputs, input);
    check_shapes_fit(student, shared, teacher, input);
    const DType dtype = teacher.types.at(input).dtype;
    if (dtype == student.types.at(shared).dtype) {
      renamed[input] = shared;
      continue;
    }
    const std::string converted = renamed[input] = names.make(prefix + input);
    student.graph.nodes.push_back({names.make(converted + "/Cast"),
                                   "Cast",
                                   {shared},
                                   {converted},
                                   {{"to", dtype_to_onnx(dtype)}}});
  }
  add_prefix(teacher.graph, prefix, names, renamed);

  for (const auto& [tensor, type] : teacher.types) {
    if (renamed.contains(tensor)) student.types.try_emplace(renamed.at(tensor), type);
  }
  student.graph.constants.merge(teacher.graph.constants);
  std::ranges::move(teacher.graph.nodes, std::back_inserter(student.graph.nodes));
  return renamed;
}

Model without_teachers(Model student, const Model& merged) {
  const GraphIndex index(merged.graph);
  for_each_graph(student.graph, [&](Graph& graph) {
    for (auto& [name, value] : graph.constants) {
      if (const Tensor* trained = index.constant(name)) value = *trained;
    }
  });
  return student;
}

}  // namespace wring
