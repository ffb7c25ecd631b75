#pragma once

#include <cstdint>
#include <iosfwd>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/tensor/tensor.h"

// A Paddle program and its parameters as plain values, and their bytes. Readers throw InputError,
// without the file's name.
namespace wring::paddle {

struct BlockIndex {
  int32_t index = 0;
  bool operator==(const BlockIndex&) const = default;
};

// Paddle checks an attribute's exact type, so whoever writes one must choose it with care. Its
// Scalars are read as int64_t or double, and lists of them likewise.
using Attribute =
    std::variant<bool, int32_t, int64_t, float, double, std::string, std::vector<bool>,
                 std::vector<int32_t>, std::vector<int64_t>, std::vector<float>,
                 std::vector<double>, std::vector<std::string>, BlockIndex>;

using Slots = std::map<std::string, std::vector<std::string>>;  // variables, by the slot's name

struct Operator {
  std::string type;
  Slots inputs;  // an attribute whose value is a variable is read as a slot of its name
  Slots outputs;
  std::map<std::string, Attribute> attributes;
  bool operator==(const Operator&) const = default;
};

enum class VariableKind : uint8_t {
  kTensor = 7,
  kFeed = 9,
  kFetch = 10,
  kStepScopes = 11,
  kTensorArray = 13,
  kRaw = 17,  // also stands for every other kind
};

// Operators may write a variable more than once.
struct Variable {
  std::string name;
  VariableKind kind = VariableKind::kTensor;
  DType dtype = DType::kFloat32;
  Shape shape;  // -1 for a size that is not fixed
  bool persistable = false;
  bool operator==(const Variable&) const = default;
};

struct Block {
  int32_t parent = -1;
  std::vector<Variable> variables;
  std::vector<Operator> operators;  // in execution order
  bool operator==(const Block&) const = default;
};

// The first block is the main one. Its `feed` and `fetch` operators, ordered by their `col`, are
// the inputs and outputs.
struct Program {
  std::vector<Block> blocks;
  int64_t version = 0;                               // 2004002 is Paddle 2.4.2
  std::map<std::string, int32_t> operator_versions;  // by type
  bool operator==(const Program&) const = default;
};

// Throws InputError unless the count of its bytes fits an int64_t with ease.
void check_declared_shape(const Shape& shape);

// The content of a .pdmodel file. Equal programs give equal bytes.
Program parse_program(std::string_view bytes);
std::string serialize_program(const Program& program);

// The persistable tensors, in the order of their records in a .pdiparams file.
std::vector<const Variable*> parameters_of(const Program& program);

// Reads a record for each of `variables`, and nothing else may follow. Records must have their
// variables' shapes, but keep their own types. The tensors are frozen, and may share `bytes`, which
// `owner` keeps valid.
NamedTensors parse_parameters(std::string_view bytes, const std::shared_ptr<const void>& owner,
                              const std::vector<const Variable*>& variables);

// Writes the content of a .pdiparams file, from host tensors with any strides.
void write_parameters(std::ostream& out, const NamedTensors& parameters);

// The type for one of Paddle's numbers, as in cast's `out_dtype`, and back. Throws InputError if
// the other side has no such type.
DType dtype_from_paddle(int64_t code);
int32_t dtype_to_paddle(DType dtype);

}  // namespace wring::paddle
