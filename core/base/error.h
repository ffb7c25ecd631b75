#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <utility>

namespace wring {

// A failure while running: exit status 1.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;

  template <typename First, typename... Rest>
  Error(fmt::format_string<First, Rest...> message, First&& first, Rest&&... rest)
      : std::runtime_error(
            fmt::format(message, std::forward<First>(first), std::forward<Rest>(rest)...)) {}
};

// Something that the user can put right in a recipe, model or data file: exit status 2.
// The message names the file, the line or node, the cause and the remedy.
class InputError : public Error {
 public:
  using Error::Error;
};

}  // namespace wring
