#pragma once

#include "core/stats/encoding.h"
#include "core/tensor/encoding.h"
#include "worker/pass/journal.h"
#include "worker/pass/pass.h"

// Typed ways into the journal. They need the encodings, so only source files include this.
namespace wring {

// What `work` gives, or gave before the checkpoint. The journal keeps the result until the step
// ends, and forgets those that `work` itself recalled. Either way, `settle` is first given the
// result, to change how it is held.
template <typename Work, typename Result = std::invoke_result_t<Work>>
Result recall(Journal& journal, std::string label, const Work& work,
              const std::function<void(std::type_identity_t<Result>&)>& settle = {}) {
  const auto settled = [&](Result result) {
    if (settle) settle(result);
    return result;
  };
  if (!journal.is_active()) return settled(work());
  Journal::Scope scope(journal, std::move(label));
  const std::optional<JournalEntry> earlier = scope.take_earlier();
  Result result =
      settled(earlier && earlier->is_finished ? decoded<Result>(earlier->state) : work());
  scope.finish([result] { return encode_large(result); });
  return result;
}

// `value` is the same on every rank after each call of `gather`.
template <typename Value>
PassTotal total_in(Value& value, std::function<void()> gather) {
  return {.gather = [gather = std::move(gather)](bool /*is_last*/) { gather(); },
          .save = [&value] { return encode(value); },
          .restore = [&value](std::string_view state) { decode(state, value); }};
}

}  // namespace wring
