#include "core/runtime/operator.h"

#include <algorithm>

#include "core/base/error.h"
#include "core/base/text.h"

namespace wring {

bool NodeReader::has_input(size_t index) const { return !node_.input(index).empty(); }

bool NodeReader::wants_output(size_t index) const {
  return index < node_.outputs.size() && !node_.outputs[index].empty();
}

bool NodeReader::flag(const std::string& attribute, bool fallback) {
  return get<int64_t>(attribute, fallback ? 1 : 0) != 0;
}

std::string NodeReader::choice(const std::string& attribute,
                               const std::vector<std::string>& supported) {
  std::string value = get<std::string>(attribute, supported.front());
  if (std::ranges::find(supported, value) == supported.end()) {
    refuse(attribute, fmt::format("is '{}', but wring supports only {}", value, join(supported)));
  }
  return value;
}

void NodeReader::refuse(const std::string& attribute, const std::string& problem) const {
  throw InputError("attribute '{}' {}", attribute, problem);
}

std::vector<std::string> NodeReader::unread_attributes() const {
  std::vector<std::string> unread;
  for (const auto& [name, value] : node_.attributes) {
    if (!read_.contains(name)) unread.push_back(name);
  }
  return unread;
}

const Attribute* NodeReader::read(const std::string& attribute) {
  read_.insert(attribute);
  const auto found = node_.attributes.find(attribute);
  return found == node_.attributes.end() ? nullptr : &found->second;
}

Tensor optional_input(const Tensors& inputs, size_t index) {
  return index < inputs.size() ? inputs[index] : Tensor();
}

Tensors single(Tensor output) {
  Tensors outputs;
  outputs.push_back(std::move(output));
  return outputs;
}

}  // namespace wring
