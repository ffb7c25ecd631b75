#pragma once

#include <initializer_list>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "core/files/paddle/import/rules.h"
#include "core/files/paddle/import/translation.h"

namespace wring::paddle {

using Integers = std::vector<int64_t>;

// Where a setting may be, best first. Each name is tried as an input slot and as an attribute,
// since that varies with Paddle's release. An empty slot or list counts as absent.
struct Keys {
  Keys(const char* name) : names{name} {}
  Keys(std::initializer_list<const char*> list) : names(list) {}
  std::vector<const char*> names;
};

// One Paddle operator, as its rule sees it, and the nodes that the rule makes. Strings name
// tensors. An input or attribute that could change the result is an error unless the rule reads it.
class OperatorReader {
 public:
  static void translate(const Operator& op, Translation& translation);

  const Operator& source() const { return op_; }
  Translation& translation() { return translation_; }
  bool is_pir() const { return op_.type.starts_with(kPirPrefix); }
  [[noreturn]] static void refuse(const std::string& what);

  // Inputs.
  Names variables(const char* slot);
  Value value(const char* slot = "X");  // as it is stored
  std::string input(const char* slot = "X");
  std::string input_as(DType dtype, const char* slot = "X");
  std::vector<Value> values(const char* slot);
  const Tensor& constant_input(const char* slot);
  int64_t rank(const char* slot = "X") { return value(slot).rank(); }

  // Settings that must be known before the model runs.
  bool has(const Keys& keys);
  bool is_fixed(const Keys& keys);
  Integers integers(const Keys& keys, const Integers& fallback = {});
  std::vector<double> reals(const Keys& keys);
  int64_t integer(const Keys& keys, int64_t fallback);
  double real(const Keys& keys, double fallback);
  float single(const Keys& keys, double fallback);  // in single precision
  bool flag(const Keys& keys, bool fallback = false);
  std::string text(const Keys& keys, const std::string& fallback);
  // Which of `choices` it is; the first if it is absent.
  size_t choice(const Keys& keys, std::initializer_list<std::string_view> choices);
  void ignore(const Keys& keys);

  // Settings that the model may compute, as tensors of rank 1 and 0.
  std::string list(const Keys& keys, DType dtype = DType::kInt64);
  int64_t list_size(const Keys& keys);
  std::string scalar(const Keys& keys, double fallback, DType dtype);

  // Nodes and constants.
  std::string node(const std::string& op, Names inputs, Attributes attributes = {});
  Names node(const std::string& op, Names inputs, Attributes attributes, size_t outputs);
  std::string constant(const Tensor& value);
  std::string constant(const Integers& values);
  std::string number(double value, DType dtype);
  std::string number(double value) { return number(value, result().dtype); }
  std::string cast(const std::string& tensor, DType dtype);
  std::string converted(const Value& value, DType dtype);
  std::string reshape(const std::string& tensor, const Integers& shape);
  std::string unsqueeze(const std::string& tensor, const Integers& axes);
  std::string squeeze(const std::string& tensor, const Integers& axes);
  std::string filled(const std::string& shape, double value, DType dtype);
  // The sizes of the axes from `first` up to `last`.
  std::string sizes(const std::string& tensor, int64_t first, int64_t last);
  // The same for one axis, as a constant where it can be.
  std::string size(const Value& value, int64_t axis);

  // From and to the operator's `data_format`, for a tensor of `rank` axes.
  bool is_channels_last();
  std::string channels_first(const std::string& tensor, int64_t rank);
  std::string channels_back(const std::string& tensor, int64_t rank);

  // Results. Without a slot, the first of the rule's outputs.
  Names results(const std::string& slot = "") const;
  const Variable& result() const;
  void output(const std::string& tensor, const std::string& slot = "");
  void outputs(const Names& tensors, const std::string& slot = "");
  // For a result that may have no axes, which older programs declare as [1].
  void output_reduced(const std::string& tensor, const std::string& slot = "");
  void output_codes(const std::string& tensor);
  void output_variable(const std::string& variable, const std::string& tensor);

 private:
  struct Result {
    std::string variable;
    std::string tensor;
    bool is_codes = false;
  };
  // At most one is set.
  struct Setting {
    const char* slot = nullptr;
    const Attribute* attribute = nullptr;
  };

  OperatorReader(const Operator& op, Translation& translation);
  Setting find(const Keys& keys);
  Tensor fixed(const Keys& keys, DType dtype);
  void require_all_read() const;
  void bind_results();

  const Operator& op_;
  const Rule& rule_;
  Translation& translation_;
  std::string name_;
  size_t first_node_;
  std::set<std::string> read_;
  std::vector<Result> results_;
};

// first, first + 1, ..., last - 1
Integers range(int64_t first, int64_t last);

// As a scalar of `dtype`; beyond an integer type's range, its nearest value.
Tensor scalar_of(double value, DType dtype);

}  // namespace wring::paddle
