#pragma once

#include <memory>

#include "core/graph/graph.h"
#include "core/tensor/encoding.h"

namespace wring {

void save(Encoder& encoder, const Model& model);
void load(Decoder& decoder, Model& model);

// Keeps a stored model from repeating the constants that it shares with another, its base.
class BaseConstants {
 public:
  // It does not keep them alive.
  explicit BaseConstants(const Model& base);

  // With an undefined tensor for each constant that is the base's own, under the same name.
  Model left_out_of(Model model) const;
  // The reverse, while the base lives.
  void put_back(Model& model) const;

 private:
  struct View {
    std::weak_ptr<Storage> storage;
    DType dtype;
    Shape shape;
    Shape strides;
    int64_t offset;
  };

  std::map<std::string, View> views_;
};

}  // namespace wring
