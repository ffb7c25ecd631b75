#include "core/files/huggingface/weights.h"

#include <algorithm>
#include <utility>

#include "core/base/context.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "core/files/huggingface/quantized/reader.h"
#include "core/graph/spill.h"

namespace wring::huggingface {
namespace {

using language::Part;
using language::Weight;

bool matches_any(const std::string& name, std::initializer_list<const char*> patterns) {
  return std::ranges::any_of(patterns, [&](const char* glob) { return matches_glob(glob, name); });
}

// Older checkpoints hold what follows from the config alone.
bool is_buffer(const std::string& name) {
  return matches_any(name, {"*.rotary_emb.inv_freq", "*.attn.bias", "*.attn.masked_bias"});
}

bool is_for_images(const std::string& name) {
  return matches_any(name, {"*vision_tower.*", "*multi_modal_projector.*"});
}

// A model may have been saved without the module that holds its head, or inside a larger one.
std::string without_wrappers(std::string name) {
  for (const std::string_view wrapper : {"model.", "language_model.", "model.", "transformer."}) {
    if (name.starts_with(wrapper)) name.erase(0, wrapper.size());
  }
  return name;
}

class WeightPlacer {
 public:
  WeightPlacer(Description described, const StoredTensors& stored,
               const std::optional<QuantizationConfig>& quantization)
      : result_{std::move(described.model)}, quantization_(quantization) {
    for (const auto& [name, tensor] : stored) {
      if (is_buffer(name) || is_for_images(name)) continue;
      unused_.insert(name);
      by_short_name_[without_wrappers(name)] = {name, &tensor};
    }
    const auto reads_images = [](const auto& entry) { return is_for_images(entry.first); };
    if (std::ranges::any_of(stored, reads_images)) {
      log_warning("the part of the model that reads images is left out");
    }
    if (described.is_tied) tie_head();
  }

  language::LanguageModel place() && {
    for_each_weight(result_.architecture, [&](const Weight& weight) {
      in_context(fmt::format("tensor '{}'", weight.name), [&] { read(weight); });
    });
    if (quantization_ && quantization_->cache()) read_cache_scales();
    if (unused_.empty()) return std::move(result_);
    throw InputError(
        "a {} language model with this config.json has no place for {}; check that the config "
        "belongs to the weights, or export the model to ONNX",
        result_.architecture.family, join({unused_.begin(), unused_.end()}, 3));
  }

 private:
  // Null if there is none.
  const StoredTensor* take(const std::string& name) {
    const auto found = by_short_name_.find(without_wrappers(name));
    if (found == by_short_name_.end()) return nullptr;
    unused_.erase(found->second.first);
    return found->second.second;
  }

  // Either of the two may be the one that was saved. If both were and they differ, transformers 5
  // keeps them apart.
  void tie_head() {
    auto& names = result_.architecture.names;
    const std::string table_name = names.at(Part::kTable) + ".weight";
    const StoredTensor* table = take(table_name);
    const StoredTensor* head = take(names.at(Part::kHead) + ".weight");
    if (table != nullptr && head != nullptr && table->bytes != head->bytes) return;
    if (table == nullptr && head != nullptr)
      by_short_name_[without_wrappers(table_name)] = {"", head};
    names.erase(Part::kHead);
  }

  // transformers 5 can save a block's experts as two stacks, with the gates above the ups.
  std::optional<StoredTensor> take_from_stack(const Weight& weight) {
    const std::string module = language::numbered("layers.#.mlp.", weight.block);
    if (weight.part == Part::kRouter) {
      const StoredTensor* router = take(module + "gate.weight");
      return router == nullptr ? std::nullopt : std::optional(*router);
    }
    const int64_t parts = weight.part == Part::kExpertDown ? 1 : 2;
    const int64_t experts = result_.architecture.experts.count;
    const StoredTensor* stack =
        take(module + (parts == 1 ? "experts.down_proj" : "experts.gate_up_proj"));
    if (stack == nullptr) return std::nullopt;
    require_shape(*stack, {experts, parts * weight.shape[0], weight.shape[1]});
    const size_t size = stack->bytes.size() / (experts * parts);
    const size_t place = weight.expert * parts + (weight.part == Part::kExpertUp ? 1 : 0);
    return StoredTensor{stack->type, weight.shape, stack->bytes.substr(place * size, size),
                        stack->owner};
  }

  static void require_shape(const StoredTensor& stored, const Shape& shape) {
    if (stored.shape == shape) return;
    throw InputError("it is {}, but config.json makes it {}; check that the two belong together",
                     to_string(stored.shape), to_string(shape));
  }

  TakePart parts_of(const std::string& module) {
    return [this, module](const std::string& part) { return take(module + "." + part); };
  }

  void read_cache_scales() {
    for (int64_t block = 0; block < std::ssize(result_.architecture.blocks); ++block) {
      for (const std::string& name : cache_names(result_.architecture, block)) {
        const size_t dot = name.rfind('.');
        in_context(fmt::format("module '{}'", name.substr(0, dot)), [&] {
          result_.roundings[name] = with_stored_scale(*quantization_->cache(), name.substr(dot + 1),
                                                      parts_of(name.substr(0, dot)));
        });
      }
    }
  }

  // False unless it is a matrix with scales.
  bool read_quantized(const Weight& weight) {
    const std::string module = weight.module();
    const auto scales = by_short_name_.find(without_wrappers(module + ".weight_scale"));
    if (!quantization_ || weight.shape.size() != 2 || scales == by_short_name_.end() ||
        result_.architecture.stores_inputs_first) {
      return false;
    }
    const std::string& stored = scales->second.first;
    const auto& [weights, inputs] =
        quantization_->scheme_of(language::parent_of(stored), weight.part == Part::kTable);
    auto [format, values] = read_quantized_weights(weights, weight.shape, parts_of(module));
    spill_.move_out({&values});
    result_.weights[weight.name] = values;
    if (format != nullptr) result_.packed[weight.name] = format;
    if (format == nullptr && !std::exchange(has_widened_, true)) {
      log_warning(fmt::format(
          "wring cannot write the scheme of '{}'; such layers are evaluated as they are, but a "
          "result holds them in float32, with float inputs, unless a step quantizes them again",
          module));
    }
    if (inputs) result_.roundings[module] = with_stored_scale(*inputs, "input", parts_of(module));
    return true;
  }

  void read(const Weight& weight) {
    if (read_quantized(weight)) return;
    std::optional<StoredTensor> stored;
    if (const StoredTensor* own = take(weight.name)) stored = *own;
    if (!stored && weight.part >= Part::kRouter) stored = take_from_stack(weight);
    if (!stored) {
      throw InputError(
          "it is missing; check that config.json belongs to the weights, and that they are of a "
          "model that predicts text");
    }
    Tensor& values = result_.weights[weight.name] = floats_of(*stored);
    require_shape(*stored, weight.shape);
    if (values.address() != stored->bytes.data()) spill_.move_out({&values});
  }

  language::LanguageModel result_;
  const std::optional<QuantizationConfig>& quantization_;
  std::map<std::string, std::pair<std::string, const StoredTensor*>> by_short_name_;
  std::set<std::string> unused_;
  Spill spill_;
  bool has_widened_ = false;
};

}  // namespace

language::LanguageModel place_weights(Description described, const StoredTensors& stored,
                                      const std::optional<QuantizationConfig>& quantization) {
  return WeightPlacer(std::move(described), stored, quantization).place();
}

}  // namespace wring::huggingface
