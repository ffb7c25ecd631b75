#include "core/files/paddle/import/operator_reader.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/base/context.h"
#include "core/base/text.h"
#include "core/files/onnx.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring::paddle {
namespace {

// Attributes that change no result of inference: hints to kernels, settings of training, statistics
// that quantization left, and types, which the results' declarations repeat.
constexpr std::string_view kInert =
    "op_* use_cudnn use_mkldnn use_onednn *_data_type Scale_* workspace_size_MB exhaustive_search "
    "use_addto *data_format force_cpu place place_type name struct_name stop_gradient persistable "
    "is_test use_global_stats momentum moving_rate window_size seed fix_seed inplace "
    "*_threshold *.min *.max out_min out_max with_quant_attr quantization_type skip_quant "
    "bit_length *_bits dtype *_dtype infer_flags";

bool is_inert(const std::string& attribute) {
  static const std::vector<std::string> patterns = words_of(kInert);
  return std::ranges::any_of(
      patterns, [&](const std::string& pattern) { return matches_glob(pattern, attribute); });
}

bool is_empty(const Attribute& attribute) {
  return std::visit(
      [](const auto& value) {
        if constexpr (requires { value.empty(); }) return value.empty();
        return false;
      },
      attribute);
}

// False, zero or empty: how a later release's new option is turned off.
bool is_off(const Attribute& attribute) {
  return is_empty(attribute) || std::visit(
                                    []<typename T>(const T& value) {
                                      if constexpr (std::is_arithmetic_v<T>) return value == T{};
                                      return false;
                                    },
                                    attribute);
}

// A vector; undefined if the attribute holds no numbers.
Tensor numbers_in(const Attribute& attribute) {
  return std::visit(
      []<typename T>(const T& value) {
        if constexpr (std::is_arithmetic_v<T>) {
          return Tensor::copy_of(&value, {1}, dtype_of<T>());
        } else if constexpr (std::is_same_v<T, std::vector<bool>>) {
          return Tensor::of(Integers(value.begin(), value.end()));
        } else if constexpr (requires { requires std::is_arithmetic_v<typename T::value_type>; } &&
                             !std::is_same_v<T, std::string>) {
          return Tensor::of(value);
        } else {
          return Tensor();
        }
      },
      attribute);
}

}  // namespace

Integers range(int64_t first, int64_t last) {
  Integers numbers(std::max<int64_t>(last - first, 0));
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

Tensor scalar_of(double value, DType dtype) {
  constexpr double kBelowTwoToThe63 = 0x1p63 - 1024;
  if (dtype == DType::kInt64) value = std::clamp(value, -kBelowTwoToThe63, kBelowTwoToThe63);
  if (dtype == DType::kInt32) value = std::clamp(value, -0x1p31, 0x1p31 - 1);
  return wring::cast(Tensor::scalar(value), dtype);
}

OperatorReader::OperatorReader(const Operator& op, Translation& translation)
    : op_(op),
      rule_(*find_rule(op.type)),
      translation_(translation),
      first_node_(translation.graph().nodes.size()) {
  const Names main = results();
  name_ = main.empty() ? op.type : main.front();
}

void OperatorReader::translate(const Operator& op, Translation& translation) {
  OperatorReader reader(op, translation);
  in_context(fmt::format("operator {} ('{}')", op.type, reader.name_), [&] {
    reader.rule_.translate(reader);
    reader.require_all_read();
    reader.bind_results();
  });
}

void OperatorReader::refuse(const std::string& what) {
  throw InputError("{} is not supported; export the model without it", what);
}

void OperatorReader::require_all_read() const {
  for (const auto& [slot, variables] : op_.inputs) {
    if (!variables.empty() && !read_.contains(slot)) refuse("its input " + slot);
  }
  for (const auto& [name, value] : op_.attributes) {
    if (!read_.contains(name) && !is_off(value) && !is_inert(name)) refuse("its attribute " + name);
  }
}

// A new tensor that a variable takes is named after it, and so is its node.
void OperatorReader::bind_results() {
  const std::span nodes = std::span(translation_.graph().nodes).subspan(first_node_);
  std::unordered_map<std::string, std::string> variables;
  for (const Result& result : results_) variables.emplace(result.tensor, result.variable);
  std::unordered_map<std::string, std::string> renamed;
  for (Node& made : nodes) {
    for (std::string& tensor : made.inputs) {
      if (renamed.contains(tensor)) tensor = renamed.at(tensor);
    }
    for (std::string& tensor : made.outputs) {
      const auto variable = variables.find(tensor);
      if (variable == variables.end()) continue;
      if (&tensor == made.outputs.data()) made.name = translation_.node_name(variable->second);
      tensor = renamed[variable->first] = translation_.tensor_name(variable->second);
    }
  }
  for (const auto& [variable, tensor, is_codes] : results_) {
    Value& value = translation_.bind(variable, renamed.contains(tensor) ? renamed[tensor] : tensor);
    value.is_codes = is_codes;
  }
}

Names OperatorReader::variables(const char* slot) {
  read_.insert(slot);
  const auto found = op_.inputs.find(slot);
  return found == op_.inputs.end() ? Names() : found->second;
}

std::vector<Value> OperatorReader::values(const char* slot) {
  std::vector<Value> all;
  for (const std::string& variable : variables(slot)) all.push_back(translation_.value(variable));
  if (all.empty()) throw InputError("its input {} is missing; export the model again", slot);
  return all;
}

Value OperatorReader::value(const char* slot) {
  std::vector<Value> all = values(slot);
  if (all.size() > 1) refuse(fmt::format("a list as its input {}", slot));
  return std::move(all.front());
}

std::string OperatorReader::input(const char* slot) { return input_as(value(slot).dtype, slot); }

std::string OperatorReader::input_as(DType dtype, const char* slot) {
  return converted(value(slot), dtype);
}

const Tensor& OperatorReader::constant_input(const char* slot) {
  const Tensor* known = translation_.constant(value(slot).tensor);
  if (known == nullptr) refuse(fmt::format("a computed {}", slot));
  return *known;
}

OperatorReader::Setting OperatorReader::find(const Keys& keys) {
  ignore(keys);
  for (const char* name : keys.names) {
    if (!variables(name).empty()) return {.slot = name};
    const auto attribute = op_.attributes.find(name);
    if (attribute != op_.attributes.end() && !is_empty(attribute->second)) {
      return {.attribute = &attribute->second};
    }
  }
  return {};
}

void OperatorReader::ignore(const Keys& keys) {
  read_.insert(keys.names.begin(), keys.names.end());
}

bool OperatorReader::has(const Keys& keys) {
  const Setting setting = find(keys);
  return setting.slot != nullptr || setting.attribute != nullptr;
}

bool OperatorReader::is_fixed(const Keys& keys) {
  const Setting setting = find(keys);
  return setting.slot == nullptr ||
         std::ranges::all_of(values(setting.slot), [&](const Value& item) {
           return translation_.constant(item.tensor) != nullptr;
         });
}

// A vector, which is empty if the setting is absent.
Tensor OperatorReader::fixed(const Keys& keys, DType dtype) {
  if (!is_fixed(keys)) refuse(fmt::format("a computed {}", keys.names.back()));
  const Setting setting = find(keys);
  Tensors parts;
  if (setting.slot != nullptr) {
    for (const Value& item : values(setting.slot))
      parts.push_back(*translation_.constant(item.tensor));
  } else if (setting.attribute != nullptr) {
    parts.push_back(numbers_in(*setting.attribute));
    if (!parts[0].defined()) refuse(fmt::format("{} as anything but numbers", keys.names.back()));
  }
  for (Tensor& part : parts) part = wring::cast(wring::reshape(part, {part.size()}), dtype);
  return parts.empty() ? Tensor::empty({0}, dtype) : concatenate(parts, 0);
}

Integers OperatorReader::integers(const Keys& keys, const Integers& fallback) {
  return has(keys) ? fixed(keys, DType::kInt64).to_vector<int64_t>() : fallback;
}

std::vector<double> OperatorReader::reals(const Keys& keys) {
  return fixed(keys, DType::kFloat64).to_vector<double>();
}

int64_t OperatorReader::integer(const Keys& keys, int64_t fallback) {
  return has(keys) ? fixed(keys, DType::kInt64).item<int64_t>() : fallback;
}

double OperatorReader::real(const Keys& keys, double fallback) {
  return has(keys) ? fixed(keys, DType::kFloat64).item<double>() : fallback;
}

float OperatorReader::single(const Keys& keys, double fallback) {
  return static_cast<float>(real(keys, fallback));
}

bool OperatorReader::flag(const Keys& keys, bool fallback) {
  return integer(keys, fallback ? 1 : 0) != 0;
}

std::string OperatorReader::text(const Keys& keys, const std::string& fallback) {
  if (!has(keys)) return fallback;
  const std::string* found = std::get_if<std::string>(find(keys).attribute);
  if (found == nullptr) refuse(fmt::format("{} as anything but text", keys.names.back()));
  return *found;
}

size_t OperatorReader::choice(const Keys& keys, std::initializer_list<std::string_view> choices) {
  const std::string chosen = text(keys, std::string(*choices.begin()));
  const auto* found = std::ranges::find(choices, chosen);
  if (found == choices.end()) refuse(fmt::format("the {} '{}'", keys.names.back(), chosen));
  return found - choices.begin();
}

std::string OperatorReader::list(const Keys& keys, DType dtype) {
  if (is_fixed(keys)) return constant(fixed(keys, dtype));
  Names parts;
  for (const Value& item : values(find(keys).slot)) {
    if (const Tensor* known = translation_.constant(item.tensor)) {
      parts.push_back(constant(wring::cast(wring::reshape(*known, {known->size()}), dtype)));
    } else {
      parts.push_back(converted(item, dtype));
      if (item.rank() == 0) parts.back() = unsqueeze(parts.back(), {0});
    }
  }
  return parts.size() == 1 ? parts[0] : node("Concat", parts, {{"axis", int64_t{0}}});
}

int64_t OperatorReader::list_size(const Keys& keys) {
  constexpr int64_t kLongest = 32;
  if (is_fixed(keys)) return std::ssize(integers(keys));
  int64_t total = 0;
  for (const Value& item : values(find(keys).slot)) {
    const int64_t count = item.rank() == 0 ? 1 : item.shape[0];
    if (count < 0 || count > kLongest)
      refuse(fmt::format("{} of unknown length", keys.names.back()));
    total += count;
  }
  return total;
}

std::string OperatorReader::scalar(const Keys& keys, double fallback, DType dtype) {
  if (is_fixed(keys)) return number(real(keys, fallback), dtype);
  const Value item = value(find(keys).slot);
  const std::string tensor = converted(item, dtype);
  return item.rank() == 0 ? tensor : squeeze(tensor, range(0, item.rank()));
}

Names OperatorReader::node(const std::string& op, Names inputs, Attributes attributes,
                           size_t outputs) {
  const std::string name = name_ + "/" + op;
  Names tensors(outputs);
  for (std::string& tensor : tensors) tensor = translation_.tensor_name(name);
  translation_.graph().nodes.push_back(
      {translation_.node_name(name), op, std::move(inputs), tensors, std::move(attributes)});
  return tensors;
}

std::string OperatorReader::node(const std::string& op, Names inputs, Attributes attributes) {
  return node(op, std::move(inputs), std::move(attributes), 1)[0];
}

std::string OperatorReader::constant(const Tensor& value) {
  return translation_.add_constant(name_ + "/constant", value);
}

std::string OperatorReader::constant(const Integers& values) {
  return constant(Tensor::of(values));
}

std::string OperatorReader::number(double value, DType dtype) {
  return constant(scalar_of(value, dtype));
}

std::string OperatorReader::cast(const std::string& tensor, DType dtype) {
  return node("Cast", {tensor}, {{"to", dtype_to_onnx(dtype)}});
}

std::string OperatorReader::converted(const Value& value, DType dtype) {
  return value.dtype == dtype && !value.is_codes ? value.tensor : cast(value.tensor, dtype);
}

std::string OperatorReader::reshape(const std::string& tensor, const Integers& shape) {
  return node("Reshape", {tensor, constant(shape)});
}

std::string OperatorReader::unsqueeze(const std::string& tensor, const Integers& axes) {
  return axes.empty() ? tensor : node("Unsqueeze", {tensor, constant(axes)});
}

std::string OperatorReader::squeeze(const std::string& tensor, const Integers& axes) {
  return axes.empty() ? tensor : node("Squeeze", {tensor, constant(axes)});
}

std::string OperatorReader::filled(const std::string& shape, double value, DType dtype) {
  return node("ConstantOfShape", {shape},
              {{"value", wring::reshape(scalar_of(value, dtype), {1})}});
}

std::string OperatorReader::sizes(const std::string& tensor, int64_t first, int64_t last) {
  return node("Slice",
              {node("Shape", {tensor}), constant(Integers{first}), constant(Integers{last})});
}

std::string OperatorReader::size(const Value& value, int64_t axis) {
  axis = normalize_axis(axis, value.rank());
  const int64_t known = translation_.fixed_size(value, axis);
  return known > 0 ? constant(Integers{known}) : sizes(value.tensor, axis, axis + 1);
}

bool OperatorReader::is_channels_last() {
  return text({"data_layout", "data_format"}, "").ends_with('C');
}

std::string OperatorReader::channels_first(const std::string& tensor, int64_t rank) {
  if (!is_channels_last() || rank < 3) return tensor;
  Integers order = range(0, rank);
  std::rotate(order.begin() + 1, order.end() - 1, order.end());
  return node("Transpose", {tensor}, {{"perm", order}});
}

std::string OperatorReader::channels_back(const std::string& tensor, int64_t rank) {
  if (!is_channels_last() || rank < 3) return tensor;
  Integers order = range(0, rank);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return node("Transpose", {tensor}, {{"perm", order}});
}

Names OperatorReader::results(const std::string& slot) const {
  const auto found = op_.outputs.find(slot.empty() ? words_of(rule_.outputs)[0] : slot);
  return found == op_.outputs.end() ? Names() : found->second;
}

const Variable& OperatorReader::result() const { return translation_.declaration(name_); }

void OperatorReader::output_variable(const std::string& variable, const std::string& tensor) {
  results_.push_back({variable, tensor});
}

void OperatorReader::outputs(const Names& tensors, const std::string& slot) {
  const Names wanted = results(slot);
  if (wanted.empty()) return;
  if (wanted.size() != tensors.size()) {
    throw InputError("it names {} results where it has {}; export the model again", wanted.size(),
                     tensors.size());
  }
  for (size_t i = 0; i < wanted.size(); ++i) output_variable(wanted[i], tensors[i]);
}

void OperatorReader::output(const std::string& tensor, const std::string& slot) {
  outputs({tensor}, slot);
}

void OperatorReader::output_reduced(const std::string& tensor, const std::string& slot) {
  const Names wanted = results(slot);
  const bool is_single = !wanted.empty() && translation_.declaration(wanted[0]).shape == Shape{1};
  output(is_single ? reshape(tensor, {-1}) : tensor, slot);
}

void OperatorReader::output_codes(const std::string& tensor) {
  results_.push_back({result().name, tensor, true});
}

}  // namespace wring::paddle
