#include "core/files/language/graph_writer.h"

#include "core/files/onnx.h"

namespace wring::language {

std::string GraphWriter::node(const std::string& op, Names inputs, Attributes attributes) const {
  return within(scope_ + "/" + op).module(op, std::move(inputs), std::move(attributes));
}

GraphWriter::Names GraphWriter::outputs(size_t count, const std::string& op, Names inputs,
                                        Attributes attributes) const {
  node(op, std::move(inputs), std::move(attributes));
  Names& made = last_node().outputs;
  while (made.size() < count) made.push_back(fresh(op));
  return made;
}

std::string GraphWriter::module(const std::string& op, Names inputs, Attributes attributes) const {
  std::string name = names_.make(scope_);
  graph_.nodes.push_back({name, op, std::move(inputs), {name}, std::move(attributes)});
  return name;
}

std::string GraphWriter::constant(const Tensor& value) const {
  std::string name = fresh("Constant");
  (graph_.constants[name] = value).freeze();
  return name;
}

std::string GraphWriter::as_float(const std::string& x) const {
  return node("Cast", {x}, {{"to", dtype_to_onnx(DType::kFloat32)}});
}

std::string GraphWriter::reshape(const std::string& x, const Shape& shape) const {
  return node("Reshape", {x, integers(shape)});
}

std::string GraphWriter::transpose(const std::string& x, const Shape& order) const {
  return node("Transpose", {x}, {{"perm", order}});
}

GraphWriter::Names GraphWriter::split(const std::string& x, const Shape& sizes) const {
  return outputs(sizes.size(), "Split", {x, integers(sizes)}, {{"axis", int64_t{-1}}});
}

std::string GraphWriter::slice(const std::string& x, int64_t axis, const std::string& start,
                               const std::string& end) const {
  return node("Slice", {x, unsqueeze(start, {0}), unsqueeze(end, {0}), integers({axis})});
}

std::string GraphWriter::range(const std::string& start, const std::string& end) const {
  return node("Range", {start, end, integer(1)});
}

std::string GraphWriter::unsqueeze(const std::string& x, const Shape& axes) const {
  return node("Unsqueeze", {x, integers(axes)});
}

std::string GraphWriter::times(const std::string& x, double factor) const {
  return factor == 1 ? x : node("Mul", {x, real(factor)});
}

}  // namespace wring::language
