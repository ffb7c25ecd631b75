// Lists of tensors, which PyTorch's exporters use for unbind, split and appending in a loop, and
// the other operators that take either a tensor or a list.
#include "core/base/error.h"
#include "core/runtime/operators/shapes.h"
#include "core/runtime/value.h"
#include "core/tensor/allowance.h"
#include "core/tensor/layout.h"

namespace wring {
namespace {

Values only(Value output) {
  Values outputs;
  outputs.push_back(std::move(output));
  return outputs;
}

Values only_sequence(Tensors items) {
  return only({{}, std::make_shared<Tensors>(std::move(items))});
}

const Tensors& items_of(const Value& value) {
  if (!value.sequence) throw InputError("a tensor is given where a sequence is needed");
  return *value.sequence;
}

// Copies only a shared list, so that appending in a loop takes linear time.
Tensors take_items(Value& value) {
  if (value.sequence.use_count() == 1) return std::move(*value.sequence);
  return items_of(value);
}

// The position that inputs[index] names, in [0, last]; `last` itself if it is absent.
int64_t read_position(const Values& inputs, size_t index, int64_t size, int64_t last) {
  const bool is_given = index < inputs.size() && inputs[index].tensor.defined();
  const int64_t given = is_given ? inputs[index].tensor.item<int64_t>() : last;
  const int64_t position = given < 0 ? given + size : given;
  if (position < 0 || position > last) {
    throw InputError("position {} is outside a sequence of {} tensors", given, size);
  }
  return position;
}

ValueKernel build_construct(NodeReader& /*node*/, const Bodies& /*bodies*/) {
  return [](Values& inputs, RunContext& /*context*/) {
    Tensors items;
    for (Value& input : inputs) items.push_back(take_tensor(input));
    return only_sequence(std::move(items));
  };
}

ValueKernel build_empty(NodeReader& node, const Bodies& bodies) {
  node.find<int64_t>("dtype");  // each tensor carries its own type
  return build_construct(node, bodies);
}

ValueKernel build_length(NodeReader& /*node*/, const Bodies& /*bodies*/) {
  return [](Values& inputs, RunContext& /*context*/) {
    return only({Tensor::scalar<int64_t>(std::ssize(items_of(inputs[0])))});
  };
}

ValueKernel build_at(NodeReader& /*node*/, const Bodies& /*bodies*/) {
  return [](Values& inputs, RunContext& /*context*/) {
    const Tensors& items = items_of(inputs[0]);
    return only({items[read_position(inputs, 1, std::ssize(items), std::ssize(items) - 1)]});
  };
}

ValueKernel build_insert(NodeReader& /*node*/, const Bodies& /*bodies*/) {
  return [](Values& inputs, RunContext& /*context*/) {
    Tensors items = take_items(inputs[0]);
    const int64_t position = read_position(inputs, 2, std::ssize(items), std::ssize(items));
    items.insert(items.begin() + position, take_tensor(inputs[1]));
    return only_sequence(std::move(items));
  };
}

ValueKernel build_erase(NodeReader& /*node*/, const Bodies& /*bodies*/) {
  return [](Values& inputs, RunContext& /*context*/) {
    Tensors items = take_items(inputs[0]);
    items.erase(items.begin() + read_position(inputs, 1, std::ssize(items), std::ssize(items) - 1));
    return only_sequence(std::move(items));
  };
}

// `lengths` is either one length for all parts but a shorter last, or a length for each.
std::vector<int64_t> part_sizes(const Tensor& lengths, int64_t total) {
  if (lengths.rank() != 0) return lengths.to_vector<int64_t>();
  const auto length = lengths.item<int64_t>();
  if (length < 1) throw InputError("the length of a part is {}; it must be positive", length);
  MemoryAllowance::require_room(total / length, 2 * sizeof(Tensor));
  std::vector<int64_t> sizes(total / length, length);
  if (total % length != 0) sizes.push_back(total % length);
  return sizes;
}

ValueKernel build_split_to_sequence(NodeReader& node, const Bodies& /*bodies*/) {
  const auto axis = node.get<int64_t>("axis", 0);
  const bool has_lengths = node.has_input(1);
  const bool keeps_axis = node.flag("keepdims", true) || has_lengths;
  return [=](Values& inputs, RunContext& /*context*/) {
    const Tensor x = take_tensor(inputs[0]);
    const Tensor lengths = has_lengths ? take_tensor(inputs[1]) : Tensor::scalar<int64_t>(1);
    Tensors parts = split(x, axis, part_sizes(lengths, x.dim(axis)));
    if (!keeps_axis) {
      for (Tensor& part : parts) part = squeeze(part, axis);
    }
    return only_sequence(std::move(parts));
  };
}

ValueKernel build_concat_from_sequence(NodeReader& node, const Bodies& /*bodies*/) {
  const auto axis = node.require<int64_t>("axis");
  const bool adds_axis = node.flag("new_axis", false);
  return [=](Values& inputs, RunContext& /*context*/) {
    const Tensors& items = items_of(inputs[0]);
    if (items.empty()) throw InputError("the sequence is empty");
    return only({adds_axis ? stack(items, axis) : concatenate(items, axis)});
  };
}

ValueKernel build_pass_on(NodeReader& node, const Bodies& /*bodies*/) {
  if (!node.has_input(0)) throw InputError("an optional with no value is not supported");
  return [](Values& inputs, RunContext& /*context*/) { return std::move(inputs); };
}

// Since no empty optional can be made, every value that exists has its element.
ValueKernel build_has_element(NodeReader& node, const Bodies& /*bodies*/) {
  return [exists = node.has_input(0)](Values& /*inputs*/, RunContext& /*context*/) {
    return only({Tensor::scalar(exists)});
  };
}

}  // namespace

std::vector<ValueOperator> sequence_operators() {
  return {
      {"ConcatFromSequence", build_concat_from_sequence},
      {"Identity", build_pass_on},  // shapes.cpp has the one that folds constant tensors
      {"Optional", build_pass_on},
      {"OptionalGetElement", build_pass_on},
      {"OptionalHasElement", build_has_element},
      {"SequenceAt", build_at},
      {"SequenceConstruct", build_construct},
      {"SequenceEmpty", build_empty},
      {"SequenceErase", build_erase},
      {"SequenceInsert", build_insert},
      {"SequenceLength", build_length},
      {"SplitToSequence", build_split_to_sequence},
  };
}

}  // namespace wring
