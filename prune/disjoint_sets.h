#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace wring {

// Numbers from zero up, in sets that only ever merge. A set goes by its lowest number.
class DisjointSets {
 public:
  int32_t size() const { return static_cast<int32_t>(parents_.size()); }

  int32_t add() {
    parents_.push_back(size());
    return parents_.back();
  }

  int32_t find(int32_t number) {
    while (parents_[number] != number) {
      parents_[number] = parents_[parents_[number]];
      number = parents_[number];
    }
    return number;
  }

  void merge(int32_t a, int32_t b) {
    a = find(a);
    b = find(b);
    parents_[std::max(a, b)] = std::min(a, b);
  }

 private:
  std::vector<int32_t> parents_;
};

}  // namespace wring
