// Paddle 3's JSON programs.
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "core/base/context.h"
#include "core/files/paddle/import.h"
#include "core/files/paddle/import/rules.h"
#include "core/graph/index.h"

namespace wring::paddle {
namespace {

using Json = nlohmann::json;
using Names = std::vector<std::string>;

constexpr int kDeepestRegion = 16;

constexpr std::pair<std::string_view, DType> kElementTypes[] = {
    {"0.t_f32", DType::kFloat32},   {"0.t_f64", DType::kFloat64}, {"0.t_f16", DType::kFloat16},
    {"0.t_bf16", DType::kBFloat16}, {"0.t_i64", DType::kInt64},   {"0.t_i32", DType::kInt32},
    {"0.t_i16", DType::kInt16},     {"0.t_i8", DType::kInt8},     {"0.t_ui8", DType::kUInt8},
    {"0.t_bool", DType::kBool}};

const std::string& text_of(const Json& value) { return value.get_ref<const std::string&>(); }
const std::string& tag_of(const Json& value) { return text_of(value.at("#")); }

const Json::array_t& items_of(const Json& value) { return value.get_ref<const Json::array_t&>(); }

const Json::array_t& items_of(const Json& object, const char* key) {
  static const Json::array_t none;
  return object.contains(key) ? items_of(object.at(key)) : none;
}

int64_t whole_number(const Json& value) {
  if (value.is_boolean()) return value.get<bool>() ? 1 : 0;
  if (!value.is_number_integer()) throw InputError("it has a damaged number; export it again");
  return value.get<int64_t>();
}

// A scalar, or the data of a tagged one. JSON has no infinity, so that is written as a word.
Attribute read_scalar(const Json& value) {
  if (value.contains("VD")) {
    const std::string& word = text_of(value.at("VD"));
    if (word == "NaN") return std::nan("");
    return std::numeric_limits<double>::infinity() * (word.starts_with('-') ? -1 : 1);
  }
  const Json* data = value.is_object() ? &value.at("D") : &value;
  if (data->is_array()) data = &data->at(1);  // a Scalar: its type, then its value
  if (data->is_string()) return text_of(*data);
  if (data->is_number_float()) return data->get<double>();
  return whole_number(*data);
}

Attribute read_list(const Json::array_t& items) {
  std::vector<int64_t> integers;
  std::vector<double> reals;
  Names texts;
  for (const Json& item : items) {
    const Attribute value = read_scalar(item);
    if (const auto* text = std::get_if<std::string>(&value)) texts.push_back(*text);
    if (const auto* real = std::get_if<double>(&value)) reals.push_back(*real);
    if (const auto* integer = std::get_if<int64_t>(&value)) {
      integers.push_back(*integer);
      reals.push_back(static_cast<double>(*integer));
    }
  }
  if (!texts.empty()) return texts;
  return integers.size() == reals.size() ? Attribute(integers) : Attribute(reals);
}

std::map<std::string, Attribute> read_attributes(const Json& op, const char* key) {
  std::map<std::string, Attribute> attributes;
  for (const Json& entry : items_of(op, key)) {
    const Json& value = entry.at("AT");
    const std::string& tag = tag_of(value);
    const bool is_list = tag == "0.a_array" || tag == "1.a_intarray" || tag == "1.a_place";
    attributes[text_of(entry.at("N"))] =
        is_list ? read_list(items_of(value, "D")) : read_scalar(value);
  }
  return attributes;
}

std::string name_in(const Json& op) {
  const auto attributes = read_attributes(op, "A");
  const auto found = attributes.find("name");
  const auto* name = found == attributes.end() ? nullptr : std::get_if<std::string>(&found->second);
  if (name == nullptr) throw InputError("an input or output has no name; export the model again");
  return *name;
}

Variable read_type(const Json& type) {
  if (!type.is_object() || tag_of(type) != "0.t_dtensor") return {.kind = VariableKind::kRaw};
  const Json& fields = type.at("D");
  const auto* element = std::ranges::find(kElementTypes, tag_of(fields.at(0)),
                                          &std::pair<std::string_view, DType>::first);
  if (element == std::end(kElementTypes)) return {.kind = VariableKind::kRaw};
  Variable variable{.dtype = element->second};
  for (const Json& size : items_of(fields.at(1))) variable.shape.push_back(whole_number(size));
  check_declared_shape(variable.shape);
  return variable;
}

// Values become variables, named as the older format would: conv2d_3.tmp_0.
class Reader {
 public:
  Program read(const Json& root) && {
    const Json& main = root.at("program").at("regions").at(0);
    // Inputs, outputs and parameters keep their own names.
    for (const Json& op : items_of(main.at("blocks").at(0), "ops")) {
      if (tag_of(op) == "p") names_.make(text_of(op.at("A").at(3)));
      if (tag_of(op) == "1.data" || tag_of(op) == "1.fetch") names_.make(name_in(op));
    }
    read_region(main, 0);
    program_.blocks[0].variables = std::move(variables_);
    return std::move(program_);
  }

 private:
  struct Region {
    BlockIndex block;
    Names arguments;
    Names yielded;
    Names overwritten;  // by operators that work in place
    std::vector<Operator> operators;
  };

  Region read_region(const Json& source, int depth) {
    if (depth > kDeepestRegion) throw InputError("its blocks nest too deep; simplify the model");
    Region region{.block = {static_cast<int32_t>(program_.blocks.size())}};
    program_.blocks.emplace_back();
    const Json& block = source.at("blocks").at(0);
    for (const Json& argument : items_of(block, "args")) {
      const Names names = define(argument.at("#"), argument.at("TT"), names_.make("argument"));
      region.arguments.insert(region.arguments.end(), names.begin(), names.end());
    }
    for (const Json& op : items_of(block, "ops")) {
      in_context("operator " + tag_of(op), [&] { read_operator(op, region, depth); });
    }
    program_.blocks[region.block.index].operators = std::move(region.operators);
    return region;
  }

  // A value that is a list becomes one variable for each item.
  const Names& define(const Json& id, const Json& type, const std::string& name) {
    Names& names = values_[whole_number(id)] = {};
    const bool is_list = type.is_object() && tag_of(type) == "0.t_vec";
    for (size_t item = 0; item < (is_list ? items_of(type, "D").size() : 1); ++item) {
      Variable& variable =
          variables_.emplace_back(read_type(is_list ? type.at("D").at(item) : type));
      variable.name = names.emplace_back(item == 0 ? name : names_.make(name));
    }
    return names;
  }

  const Names& define(const Json& result, const std::string& name) {
    return define(result.at("%"), result.at("TT"), name);
  }

  Names operand(const Json& value) const {
    const int64_t id = whole_number(value.at("%"));
    if (id == 0) return {};
    const auto found = values_.find(id);
    if (found == values_.end())
      throw InputError("nothing defines its operand {}; export the model again", id);
    return found->second;
  }

  Names all_operands(const Json& op, size_t first = 0) const {
    Names names;
    const Json::array_t& values = items_of(op, "I");
    for (size_t i = first; i < values.size(); ++i) {
      const Names items = operand(values[i]);
      names.insert(names.end(), items.begin(), items.end());
      if (names.size() > variables_.size() + values.size())
        throw InputError("its lists nest; export the model again");
    }
    return names;
  }

  void read_operator(const Json& op, Region& region, int depth) {
    const std::string& tag = tag_of(op);
    if (tag == "p") {
      read_parameter(op);
    } else if (tag == "1.data") {
      read_input(op, region);
    } else if (tag == "1.fetch") {
      const Names& result = define(op.at("O").at(0), name_in(op));
      region.operators.push_back({"assign", {{"X", all_operands(op)}}, {{"Out", result}}});
      region.operators.push_back({"fetch", {{"X", result}}});
    } else if (tag == "0.combine") {
      values_[whole_number(op.at("O").at(0).at("%"))] = all_operands(op);
    } else if (tag == "0.split") {
      const Names items = all_operands(op);
      for (size_t i = 0; i < items.size(); ++i)
        values_[whole_number(op.at("O").at(i).at("%"))] = {items[i]};
    } else if (tag == "2.yield") {
      region.yielded = all_operands(op);
    } else if (tag == "1.if" || tag == "1.while") {
      read_control_flow(op, region, depth);
    } else {
      read_computation(op, region);
    }
  }

  // OA, if present, begins with whether it is saved. A recurrent layer's dropout state is not.
  void read_parameter(const Json& op) {
    if (define(op.at("O"), text_of(op.at("A").at(3))).empty()) return;
    variables_.back().persistable = !op.contains("OA") || whole_number(op.at("OA").at(0)) != 0;
  }

  // Buffers may be persistable inputs, which are saved with the parameters.
  void read_input(const Json& op, Region& region) {
    const Names& names = define(op.at("O").at(0), name_in(op));
    if (!names.empty() &&
        read_attributes(op, "OA")["persistable"] == Attribute(std::vector<int64_t>{1})) {
      variables_.back().persistable = true;
    } else {
      region.operators.push_back({"feed", {}, {{"Out", names}}});
    }
  }

  std::vector<Names> define_results(const Json& op, const std::string& name) {
    const int64_t number = counts_[name]++;
    std::vector<Names> results;
    for (const Json& result : items_of(op, "O")) {
      results.push_back(
          define(result, names_.make(fmt::format("{}_{}.tmp_{}", name, number, results.size()))));
    }
    return results;
  }

  void read_computation(const Json& source, Region& region) {
    const std::string& tag = tag_of(source);
    Operator op{.type = tag.starts_with("1.") ? std::string(kPirPrefix) + tag.substr(2) : tag};
    const bool is_in_place = op.type.ends_with('_');
    if (is_in_place && find_rule(op.type) == nullptr) op.type.pop_back();
    const Rule* rule = op.type.starts_with(kPirPrefix) ? find_rule(op.type) : nullptr;
    const std::vector<Names> results =
        define_results(source, op.type.substr(op.type.find('.') + 1));
    if (rule == nullptr)
      return region.operators.push_back({"pd_op." + op.type.substr(op.type.find('.') + 1)});

    Names slots = words_of(rule->pir);
    if (slots.size() == 1) slots.emplace_back("X");
    const Json::array_t& operands = items_of(source, "I");
    for (size_t i = 0; i < operands.size(); ++i) {
      op.inputs[i + 1 < slots.size() ? slots[i + 1] : std::to_string(i)] = operand(operands[i]);
    }
    const Names outputs = words_of(rule->outputs);
    for (size_t i = 0; i < std::min(outputs.size(), results.size()); ++i)
      op.outputs[outputs[i]] = results[i];
    op.attributes = read_attributes(source, "A");

    // Batch norm and recurrent layers work in place only on their training state.
    const bool overwrites = is_in_place && results.size() == 1;
    const Names overwritten = op.inputs[op.inputs.contains("Output") ? "Output" : slots[1]];
    region.operators.push_back(std::move(op));
    if (!overwrites) return;
    region.operators.push_back({"assign", {{"X", results[0]}}, {{"Out", overwritten}}});
    region.overwritten.insert(region.overwritten.end(), overwritten.begin(), overwritten.end());
  }

  void read_control_flow(const Json& source, Region& outer, int depth) {
    const std::string name = tag_of(source).substr(2);
    Operator op{.type = std::string(kPirPrefix) + name};
    const auto read_block = [&](size_t index, const char* attribute) {
      Region region = read_region(source.at("regions").at(index), depth + 1);
      op.attributes[attribute] = region.block;
      for (Names* list : {&op.outputs["Out"], &outer.overwritten}) {
        list->insert(list->end(), region.overwritten.begin(), region.overwritten.end());
      }
      return region;
    };
    if (name == "if") {
      op.inputs["Cond"] = all_operands(source);
      op.inputs["Then"] = read_block(0, "sub_block").yielded;
      op.inputs["Else"] = read_block(1, "else_block").yielded;
    } else {
      op.inputs["Condition"] = operand(source.at("I").at(0));
      op.inputs["Initial"] = all_operands(source, 1);
      const Region body = read_block(0, "sub_block");
      if (body.yielded.empty())
        throw InputError("its body gives no condition; export the model again");
      op.inputs["Arguments"] = body.arguments;
      op.inputs["NextCondition"] = {body.yielded[0]};
      op.inputs["Next"] = {body.yielded.begin() + 1, body.yielded.end()};
    }
    Names& results = op.outputs["Results"];
    for (const Names& result : define_results(source, name))
      results.insert(results.end(), result.begin(), result.end());
    outer.operators.push_back(std::move(op));
  }

  Program program_;
  std::vector<Variable> variables_;
  std::map<int64_t, Names> values_;
  std::map<std::string, int64_t> counts_;
  NameMaker names_{Graph()};
};

}  // namespace

bool is_pir(std::string_view bytes) {
  return bytes.starts_with('{') || bytes.starts_with("\xEF\xBB\xBF{");
}

Program parse_pir(std::string_view bytes) {
  try {
    return Reader().read(Json::parse(bytes));
  } catch (const Json::exception& error) {
    throw InputError(
        "this is not a Paddle program, or it is cut short ({}); export or download it again",
        error.what());
  }
}

}  // namespace wring::paddle
