#include "core/files/paddle/program.h"

#include <program.pb.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <ostream>

#include "core/base/context.h"
#include "core/tensor/layout.h"

namespace wring::paddle {
namespace {

constexpr int64_t kMostElements = int64_t{1} << 56U;
constexpr size_t kMostAxes = 32;

constexpr std::array<std::pair<int32_t, DType>, 10> kTypes{{
    {0, DType::kBool},
    {1, DType::kInt16},
    {2, DType::kInt32},
    {3, DType::kInt64},
    {4, DType::kFloat16},
    {5, DType::kFloat32},
    {6, DType::kFloat64},
    {20, DType::kUInt8},
    {21, DType::kInt8},
    {22, DType::kBFloat16},
}};

enum AttributeKind : uint8_t {
  kInt32,
  kFloat,
  kText,
  kInt32s,
  kFloats,
  kTexts,
  kFlag,
  kFlags,
  kBlock,
  kInt64,
  kBlocks,
  kInt64s,
  kDoubles,
  kVariable,
  kVariables,
  kDouble,
  kScalar,
  kScalars,
};

template <typename Field>
auto to_vector(const Field& field) {
  return std::vector<typename Field::value_type>(field.begin(), field.end());
}

bool parse_message(std::string_view bytes, google::protobuf::MessageLite& message) {
  return bytes.size() <= std::numeric_limits<int>::max() && message.ParseFromString(bytes);
}

int64_t whole_value(const wire::Scalar& scalar) {
  return scalar.has_flag() ? int64_t{scalar.flag()} : scalar.integer();
}

Attribute read_scalars(const wire::Attribute& attribute) {
  std::vector<int64_t> integers;
  std::vector<double> reals;
  for (const wire::Scalar& scalar : attribute.scalars()) {
    if (!scalar.has_real()) integers.push_back(whole_value(scalar));
    reals.push_back(scalar.has_real() ? scalar.real() : static_cast<double>(whole_value(scalar)));
  }
  return integers.size() == reals.size() ? Attribute(integers) : Attribute(reals);
}

Attribute read_attribute(const wire::Attribute& attribute) {
  switch (attribute.kind()) {
    case kInt32:
      return attribute.int32_value();
    case kFloat:
      return attribute.float_value();
    case kText:
      return attribute.text();
    case kInt32s:
      return to_vector(attribute.int32_values());
    case kFloats:
      return to_vector(attribute.float_values());
    case kTexts:
      return to_vector(attribute.texts());
    case kFlag:
      return attribute.flag();
    case kFlags:
      return to_vector(attribute.flags());
    case kBlock:
      return BlockIndex{attribute.block()};
    case kInt64:
      return attribute.int64_value();
    case kBlocks:
      return to_vector(attribute.blocks());
    case kInt64s:
      return to_vector(attribute.int64_values());
    case kDoubles:
      return to_vector(attribute.double_values());
    case kDouble:
      return attribute.double_value();
    case kScalar:
      if (attribute.scalar().has_real()) return attribute.scalar().real();
      return whole_value(attribute.scalar());
    case kScalars:
      return read_scalars(attribute);
    default:
      throw InputError("its attribute '{}' is of an unknown kind, {}; export the model again",
                       attribute.name(), attribute.kind());
  }
}

Operator read_operator(const wire::Operator& message) {
  Operator op{.type = message.type()};
  for (const auto& slot : message.inputs()) op.inputs[slot.name()] = to_vector(slot.variables());
  for (const auto& slot : message.outputs()) op.outputs[slot.name()] = to_vector(slot.variables());
  in_context("operator " + op.type, [&] {
    for (const wire::Attribute& attribute : message.attributes()) {
      if (attribute.kind() == kVariable) {
        op.inputs[attribute.name()] = {attribute.variable()};
      } else if (attribute.kind() == kVariables) {
        op.inputs[attribute.name()] = to_vector(attribute.variables());
      } else {
        op.attributes[attribute.name()] = read_attribute(attribute);
      }
    }
  });
  return op;
}

Variable read_variable(const wire::Variable& message) {
  using enum VariableKind;
  Variable variable{.name = message.name(), .kind = kRaw, .persistable = message.persistable()};
  for (const VariableKind kind : {kTensor, kFeed, kFetch, kStepScopes, kTensorArray}) {
    if (message.type().kind() == static_cast<int32_t>(kind)) variable.kind = kind;
  }
  if (variable.kind != kTensor && variable.kind != kTensorArray) return variable;
  const wire::TensorType& type =
      (variable.kind == kTensor ? message.type().dense() : message.type().array()).tensor();
  in_context(fmt::format("variable '{}'", variable.name), [&] {
    variable.dtype = dtype_from_paddle(type.dtype());
    variable.shape = to_vector(type.sizes());
    check_declared_shape(variable.shape);
  });
  return variable;
}

struct AttributeWriter {
  void operator()(bool value) const { of_kind(kFlag).set_flag(value); }
  void operator()(int32_t value) const { of_kind(kInt32).set_int32_value(value); }
  void operator()(int64_t value) const { of_kind(kInt64).set_int64_value(value); }
  void operator()(float value) const { of_kind(kFloat).set_float_value(value); }
  void operator()(double value) const { of_kind(kDouble).set_double_value(value); }
  void operator()(const std::string& value) const { of_kind(kText).set_text(value); }
  void operator()(BlockIndex value) const { of_kind(kBlock).set_block(value.index); }
  void operator()(const std::vector<bool>& values) const {
    of_kind(kFlags).mutable_flags()->Assign(values.begin(), values.end());
  }
  void operator()(const std::vector<int32_t>& values) const {
    of_kind(kInt32s).mutable_int32_values()->Assign(values.begin(), values.end());
  }
  void operator()(const std::vector<int64_t>& values) const {
    of_kind(kInt64s).mutable_int64_values()->Assign(values.begin(), values.end());
  }
  void operator()(const std::vector<float>& values) const {
    of_kind(kFloats).mutable_float_values()->Assign(values.begin(), values.end());
  }
  void operator()(const std::vector<double>& values) const {
    of_kind(kDoubles).mutable_double_values()->Assign(values.begin(), values.end());
  }
  void operator()(const std::vector<std::string>& values) const {
    of_kind(kTexts).mutable_texts()->Assign(values.begin(), values.end());
  }

  wire::Attribute& of_kind(AttributeKind kind) const {
    message.set_kind(kind);
    return message;
  }
  wire::Attribute& message;
};

void write_slots(const Slots& slots,
                 google::protobuf::RepeatedPtrField<wire::Operator::Slot>& messages) {
  for (const auto& [name, variables] : slots) {
    wire::Operator::Slot& slot = *messages.Add();
    slot.set_name(name);
    slot.mutable_variables()->Assign(variables.begin(), variables.end());
  }
}

void write_operator(const Operator& op, wire::Operator& message) {
  message.set_type(op.type);
  write_slots(op.inputs, *message.mutable_inputs());
  write_slots(op.outputs, *message.mutable_outputs());
  for (const auto& [name, value] : op.attributes) {
    wire::Attribute& attribute = *message.add_attributes();
    attribute.set_name(name);
    std::visit(AttributeWriter{attribute}, value);
  }
}

void write_type(DType dtype, const Shape& shape, wire::TensorType& message) {
  message.set_dtype(dtype_to_paddle(dtype));
  message.mutable_sizes()->Assign(shape.begin(), shape.end());
}

void write_variable(const Variable& variable, wire::Variable& message) {
  message.set_name(variable.name);
  message.set_persistable(variable.persistable);
  wire::Variable::Type& type = *message.mutable_type();
  type.set_kind(static_cast<int32_t>(variable.kind));
  if (variable.kind == VariableKind::kTensor) {
    message.set_is_parameter(variable.persistable);
    write_type(variable.dtype, variable.shape, *type.mutable_dense()->mutable_tensor());
  } else if (variable.kind == VariableKind::kTensorArray) {
    write_type(variable.dtype, variable.shape, *type.mutable_array()->mutable_tensor());
  }
}

// Removes the first `count` bytes, and returns them.
std::string_view take_bytes(std::string_view& bytes, uint64_t count) {
  if (count > bytes.size()) {
    throw InputError("the file ends {} bytes too early; download or export the model again",
                     count - bytes.size());
  }
  const std::string_view taken = bytes.substr(0, count);
  bytes.remove_prefix(count);
  return taken;
}

template <typename Number>
Number take_number(std::string_view& bytes) {
  Number number{};
  const std::string_view taken = take_bytes(bytes, sizeof number);
  std::memcpy(&number, taken.data(), taken.size());
  return number;
}

wire::TensorType take_record_header(std::string_view& bytes) {
  const auto require = [](bool holds) {
    if (holds) return;
    throw InputError(
        "this is not a tensor as Paddle saves one; give the inference model's own "
        "parameters, not a .pdparams checkpoint");
  };
  require(take_number<uint32_t>(bytes) == 0);
  for (auto levels = take_number<uint64_t>(bytes); levels > 0; --levels) {
    take_bytes(bytes, take_number<uint64_t>(bytes));
  }
  require(take_number<uint32_t>(bytes) == 0);
  wire::TensorType type;
  require(parse_message(take_bytes(bytes, take_number<uint32_t>(bytes)), type));
  return type;
}

// Axes of size 1 do not count: Paddle's quantization stores scales of [1, C] that it declares as
// [C].
bool fits(Shape stored, Shape declared) {
  const auto agree = [](int64_t size, int64_t wanted) {
    return size >= 0 && (size == wanted || wanted < 0);
  };
  if (std::ranges::equal(stored, declared, agree)) return true;
  std::erase(stored, 1);
  std::erase(declared, 1);
  return std::ranges::equal(stored, declared, agree);
}

Tensor take_record(std::string_view& bytes, const std::shared_ptr<const void>& owner,
                   const Variable& variable) {
  const wire::TensorType type = take_record_header(bytes);
  const Shape shape = to_vector(type.sizes());
  check_declared_shape(shape);
  if (!fits(shape, variable.shape)) {
    throw InputError(
        "the program declares {}, but the file holds {}; give the parameters that were saved with "
        "this program",
        to_string(variable.shape), to_string(shape));
  }
  const DType dtype = dtype_from_paddle(type.dtype());
  const std::string_view data = take_bytes(bytes, element_count(shape) * size_of(dtype));
  if (dtype == DType::kBool && data.find_first_not_of({"\0\1", 2}) != std::string_view::npos) {
    throw InputError("it holds bools that are neither 0 nor 1; export the model again");
  }
  const Tensor tensor = Tensor::borrow(owner, data.data(), shape, dtype);
  tensor.freeze();
  return tensor;
}

template <typename Number>
void write_number(std::ostream& out, Number number) {
  out.write(reinterpret_cast<const char*>(&number), sizeof number);
}

}  // namespace

void check_declared_shape(const Shape& shape) {
  if (shape.size() > kMostAxes) {
    throw InputError("it has {} axes, which is impossible; export the model again", shape.size());
  }
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (size > kMostElements / count) {
      throw InputError("its shape {} is impossible; export the model again", to_string(shape));
    }
    count *= std::max<int64_t>(size, 1);
  }
}

Program parse_program(std::string_view bytes) {
  if (bytes.size() > std::numeric_limits<int>::max()) {
    throw InputError(
        "the file is over the limit of 2 GiB for a Paddle program; if it holds the parameters, "
        "name "
        "the program instead");
  }
  wire::Program message;
  if (!parse_message(bytes, message) || message.blocks().empty()) {
    throw InputError(
        "this is not a Paddle program, or it is cut short; export or download it again");
  }
  Program program{.version = message.version().number()};
  for (const auto& entry : message.operator_versions().entries()) {
    program.operator_versions[entry.type()] = static_cast<int32_t>(entry.version().number());
  }
  for (const wire::Block& stored : message.blocks()) {
    Block& block = program.blocks.emplace_back(Block{.parent = stored.parent()});
    for (const auto& variable : stored.variables())
      block.variables.push_back(read_variable(variable));
    for (const auto& op : stored.operators()) block.operators.push_back(read_operator(op));
  }
  return program;
}

std::string serialize_program(const Program& program) {
  wire::Program message;
  for (const Block& block : program.blocks) {
    wire::Block& stored = *message.add_blocks();
    stored.set_index(message.blocks_size() - 1);
    stored.set_parent(block.parent);
    for (const Variable& variable : block.variables)
      write_variable(variable, *stored.add_variables());
    for (const Operator& op : block.operators) write_operator(op, *stored.add_operators());
  }
  message.mutable_version()->set_number(program.version);
  for (const auto& [type, version] : program.operator_versions) {
    auto& entry = *message.mutable_operator_versions()->add_entries();
    entry.set_type(type);
    entry.mutable_version()->set_number(version);
  }
  return message.SerializeAsString();
}

std::vector<const Variable*> parameters_of(const Program& program) {
  std::map<std::string_view, const Variable*> by_name;
  for (const Block& block : program.blocks) {
    for (const Variable& variable : block.variables) {
      if (variable.persistable && variable.kind == VariableKind::kTensor) {
        by_name.emplace(variable.name, &variable);
      }
    }
  }
  std::vector<const Variable*> parameters;
  parameters.reserve(by_name.size());
  for (const auto& [name, variable] : by_name) parameters.push_back(variable);
  return parameters;
}

NamedTensors parse_parameters(std::string_view bytes, const std::shared_ptr<const void>& owner,
                              const std::vector<const Variable*>& variables) {
  NamedTensors parameters;
  for (const Variable* variable : variables) {
    in_context(fmt::format("variable '{}'", variable->name),
               [&] { parameters[variable->name] = take_record(bytes, owner, *variable); });
  }
  if (!bytes.empty()) {
    throw InputError(
        "{} bytes follow the program's last variable, '{}'; give the parameters that were saved "
        "with this program",
        bytes.size(), variables.empty() ? "" : variables.back()->name);
  }
  return parameters;
}

void write_parameters(std::ostream& out, const NamedTensors& parameters) {
  for (const auto& [name, value] : parameters) {
    wire::TensorType type;
    write_type(value.dtype(), value.shape(), type);
    const std::string header = type.SerializeAsString();
    write_number(out, uint32_t{0});  // the record's version
    write_number(out, uint64_t{0});  // levels of sequence offsets
    write_number(out, uint32_t{0});  // the tensor's version
    write_number(out, static_cast<uint32_t>(header.size()));
    out << header;
    const Tensor elements = row_major(value);
    out.write(static_cast<const char*>(elements.address()), elements.byte_count());
  }
}

DType dtype_from_paddle(int64_t code) {
  const auto found = std::ranges::find(kTypes, code, &std::pair<int32_t, DType>::first);
  if (found == kTypes.end()) {
    throw InputError("Paddle's data type {} is not supported; export the model in float32", code);
  }
  return found->second;
}

int32_t dtype_to_paddle(DType dtype) {
  const auto found = std::ranges::find(kTypes, dtype, &std::pair<int32_t, DType>::second);
  if (found == kTypes.end()) throw InputError("Paddle has no type {}", name_of(dtype));
  return found->first;
}

}  // namespace wring::paddle
