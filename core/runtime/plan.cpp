#include "core/runtime/plan.h"

#include <algorithm>

#include "core/base/error.h"
#include "core/base/text.h"
#include "core/runtime/padding/rules.h"
#include "core/tensor/allowance.h"
#include "core/tensor/layout.h"

namespace wring {
namespace {

// The shapes of a step's inputs, noted before its kernel may move from them. One flat buffer serves
// a whole run, since this happens at every step and is read only after a failure.
class ShapeNotes {
 public:
  void note(const Values& values) {
    numbers_.clear();
    for (const Value& value : values) {
      if (!value.tensor.defined()) continue;
      const Shape& shape = value.tensor.shape();
      numbers_.push_back(std::ssize(shape));
      numbers_.insert(numbers_.end(), shape.begin(), shape.end());
    }
  }

  std::string describe() const {
    std::vector<std::string> shapes;
    for (auto rank = numbers_.begin(); rank != numbers_.end(); rank += 1 + *rank) {
      shapes.push_back(to_string(Shape(rank + 1, rank + 1 + *rank)));
    }
    return shapes.empty() ? "" : " with inputs " + join(shapes, 8);
  }

 private:
  std::vector<int64_t> numbers_;
};

// The values of one run of one graph.
class Frame {
 public:
  Frame(const Plan& plan, RunContext& context)
      : slots_(plan.slot_count), opset_(plan.opset), context_(context) {}

  Values read(const std::vector<Plan::Operand>& operands) {
    Values values;
    values.reserve(operands.size());
    for (const Plan::Operand& operand : operands) {
      if (operand.slot == Plan::kNoSlot) {
        const auto& [slot, is_last_use, constant, borrower] = operand;
        values.push_back({borrower != nullptr ? place(borrowed(constant), *borrower) : constant});
      } else if (operand.is_last_use) {
        values.push_back(std::move(slots_[operand.slot]));
      } else {
        values.push_back(slots_[operand.slot]);
      }
    }
    return values;
  }

  void write(const std::vector<Plan::Result>& results, Values values) {
    values.resize(results.size());
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i].is_weight && values[i].tensor.defined()) values[i].tensor.freeze();
      if (context_.observe && values[i].tensor.defined()) {
        for (size_t position : results[i].observed) {
          context_.observe(position, {values[i].tensor, values[i].marks});
        }
      }
      if (results[i].slot != Plan::kNoSlot) slots_[results[i].slot] = std::move(values[i]);
    }
  }

  Values compute(const Plan::Step& step) {
    Values inputs = read(step.inputs);
    shapes_.note(inputs);
    try {
      const auto has_marks = [](const Value& input) { return input.marks.defined(); };
      const bool is_marked = step.marked_as && std::ranges::any_of(inputs, has_marks);
      const auto noted = is_marked ? note_inputs(inputs) : std::vector<MarkedInput>();
      Values outputs = step.kernel(inputs, context_);
      require_wanted(step.outputs, outputs);
      for (const Value& output : outputs) {
        if (output.tensor.defined()) MemoryAllowance::require_within(output.tensor.byte_count());
      }
      if (is_marked) mark_outputs(*step.marked_as, opset_, noted, outputs, context_.trace);
      return outputs;
    } catch (const InputError& error) {
      throw InputError(locate(step, error));
    } catch (const Error& error) {
      throw Error(locate(step, error));
    }
  }

 private:
  static void require_wanted(const std::vector<Plan::Result>& results, const Values& values) {
    for (size_t i = 0; i < results.size(); ++i) {
      const bool exists = i < values.size() && (values[i].tensor.defined() || values[i].sequence);
      if (!exists && results[i].slot != Plan::kNoSlot) {
        throw InputError("wring cannot compute its output {}", i);
      }
    }
  }

  std::string locate(const Plan::Step& step, const Error& error) const {
    return fmt::format("{}{}: {}", step.description, shapes_.describe(), error.what());
  }

  Values slots_;
  int64_t opset_;
  RunContext& context_;
  ShapeNotes shapes_;
};

}  // namespace

Values Plan::run(Values& values, RunContext& context) const {
  Frame frame(*this, context);
  frame.write(arguments, std::move(values));
  for (const Step& step : steps) frame.write(step.outputs, frame.compute(step));
  return frame.read(outputs);
}

}  // namespace wring
