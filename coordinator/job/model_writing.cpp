#include "coordinator/job/model_writing.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>

#include "coordinator/job/job.h"
#include "core/base/context.h"
#include "core/base/error.h"
#include "core/base/log.h"
#include "core/files/onnx.h"
#include "core/graph/edit.h"
#include "core/graph/packed/activation_rounding.h"
#include "core/graph/packed/unpack_node.h"
#include "core/runtime/preparation.h"
#include "core/runtime/simplify.h"
#include "quant/tables/embedding_codes.h"
#include "quant/tables/embedding_lowering.h"
#include "worker/comm/team.h"
#include "worker/decoder_inputs.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

// A file that exists, in which ranks and threads each write their own ranges.
class SharedFile {
 public:
  explicit SharedFile(fs::path path)
      : path_(std::move(path)), descriptor_(open(path_.c_str(), O_WRONLY | O_CLOEXEC)) {
    if (descriptor_ < 0) fail();
  }
  ~SharedFile() { close(descriptor_); }
  SharedFile(const SharedFile&) = delete;
  SharedFile& operator=(const SharedFile&) = delete;

  // `rows` are row-major, and belong at `first_row` of the tensor that starts at `start`.
  void write_rows(int64_t start, int64_t first_row, const Tensor& rows) const {
    const auto* bytes = static_cast<const char*>(rows.address());
    const int64_t size = rows.byte_count();
    const int64_t offset = start + first_row * (size / rows.dim(0));
    for (int64_t done = 0; done < size;) {
      const ssize_t written = pwrite(descriptor_, bytes + done, size - done, offset + done);
      if (written < 0 && errno != EINTR) fail();
      done += std::max<ssize_t>(written, 0);
    }
  }

  // Each host holds its own unwritten pages.
  void sync() const {
    if (fdatasync(descriptor_) != 0) fail();
  }

 private:
  [[noreturn]] void fail() const {
    throw Error("cannot write {}: {}", path_.string(), std::generic_category().message(errno));
  }

  fs::path path_;
  int descriptor_;
};

using Offsets = std::map<std::string, int64_t>;

void fill_rows(const StoredTable& table, RowRange rows, const Offsets& offsets,
               const SharedFile& file) {
  encode_rows(table.values, table.rounding, rows,
              [&](int64_t first, const Tensor& codes, const Tensor& scales) {
                file.write_rows(offsets.at(table.codes), first, codes);
                if (scales.defined()) file.write_rows(offsets.at(table.scales), first, scales);
              });
}

void fill_alone(const std::vector<StoredTable>& tables, const Offsets& offsets,
                const SharedFile& file) {
  log_warning("some ranks cannot see the output folder, so rank 0 writes the tables alone");
  for (const StoredTable& table : tables) fill_rows(table, {0, table.values.dim(0)}, offsets, file);
}

void fill_together(Worker& worker, const std::vector<StoredTable>& tables, const Offsets& offsets,
                   const SharedFile& file) {
  std::vector<std::pair<const StoredTable*, RowRange>> pieces;
  for (const StoredTable& table : tables) {
    for (const RowRange rows : pieces_of(table.values)) pieces.emplace_back(&table, rows);
  }
  worker.map("writing tables", std::ssize(pieces), [&](int64_t piece, Worker& /*alone*/) {
    fill_rows(*pieces[piece].first, pieces[piece].second, offsets, file);
    return Tensors();
  });
  file.sync();
}

// Folding comes first, since afterwards it would turn the codes of tables back into floats.
Model lowered(Model model, const Recipe& recipe, std::vector<StoredTable>* unfilled) {
  prepare_for(*recipe.output_files.format, model);
  return deployable(std::move(model), *recipe.target, unfilled);
}

WriteOptions options_for(const Recipe& recipe) {
  const Target& target = *recipe.target;
  return {.source = recipe.model,
          .weight_form = {target.folds_paddle_weights, target.guesses_scale_axis}};
}

}  // namespace

void prepare_for(const FileFormat& format, Model& model) {
  if (!format.needs_plain_graph) return;
  widen_to_float32(model);
  expand_functions(model);
  fold_constants(model);
}

void warn_of_lost_forms(const Model& model, const ModelFile& source,
                        const std::vector<std::string>& kept, bool keeps_rounding) {
  std::set<std::string> lost;
  for (const auto& [name, format] : packed_constants(model.graph)) {
    if (std::ranges::count(kept, format->name) == 0) lost.insert(format->name);
  }
  if (!lost.empty()) {
    log_warning(fmt::format("{}: its {} weights become float32, unless a step quantizes them again",
                            source.path.string(), fmt::join(lost, " and ")));
  }
  if (!keeps_rounding && std::ranges::any_of(model.graph.nodes, rounds_activations)) {
    log_warning(fmt::format("{}: its server rounds activations, and the result will not",
                            source.path.string()));
  }
}

void require_writable(Model model, const Recipe& recipe) {
  require_source_for(*recipe.output_files.format, recipe.model);
  const auto require_form = recipe.output_files.format->require_form;
  if (require_form == nullptr) return;
  std::vector<StoredTable> unfilled;
  require_form(lowered(std::move(model), recipe, &unfilled), options_for(recipe));
}

std::map<std::string, std::string> make_files_beside(const Model& model, const Recipe& recipe) {
  const ModelFile& file = recipe.output_files;
  if (file.format->files_beside == nullptr) return {};
  std::map<std::string, std::string> files;
  in_context(recipe.model.path.string(),
             [&] { files = file.format->files_beside(model, file.path, options_for(recipe)); });
  return files;
}

Model load_result(const ModelFile& file, const Model& original) {
  Model result = load_model(file);
  const size_t inputs = result.graph.inputs.size();
  supply_first_call(result, original.graph.inputs);
  if (result.graph.inputs.size() == inputs) return result;
  const std::vector<std::string> first{result.graph.outputs.front()};
  return with_outputs(std::move(result), first);
}

void write_deployable(Job& job, Model& model, const ModelFile& file) {
  if (job.carried) job.carried->rejoin(model);
  const bool fills_later = file.format->external_data != nullptr;
  std::vector<StoredTable> unfilled;
  if (job.team.is_coordinator() || (fills_later && has_external_tables(model))) {
    model = lowered(std::move(model), job.recipe, fills_later ? &unfilled : nullptr);
  }
  WriteOptions options = options_for(job.recipe);
  std::vector<std::string>& reserved = options.reserved;
  for (const StoredTable& table : unfilled) {
    reserved.push_back(table.codes);
    if (!table.scales.empty()) reserved.push_back(table.scales);
  }
  if (job.team.is_coordinator()) file.format->save(model, file, options);
  job.team.barrier();
  if (unfilled.empty()) return;

  const fs::path data = file.format->external_data(file.path);
  std::array<int64_t, 1> is_hidden{!fs::exists(data)};
  job.team.max(is_hidden);
  if (is_hidden[0] == 0) {
    fill_together(job.worker, unfilled, reserved_offsets(model, reserved), SharedFile(data));
  } else if (job.team.is_coordinator()) {
    fill_alone(unfilled, reserved_offsets(model, reserved), SharedFile(data));
  }
  job.team.barrier();
}

}  // namespace wring
