#include "coordinator/job/model_writing.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <cerrno>
#include <set>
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
#include "worker/pass/seating.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

// A file that exists, in which ranks and threads each write their own ranges. Across hosts each
// write goes straight through, or NFS would send whole pages, with stale bytes of another host's
// range.
class SharedFile {
 public:
  SharedFile(fs::path path, const Job& job)
      : path_(std::move(path)),
        descriptor_(open(path_.c_str(),
                         O_WRONLY | O_CLOEXEC | (job.hardware.hosts.size() > 1 ? O_DSYNC : 0))) {
    if (descriptor_ < 0) fail();
  }
  ~SharedFile() { close(descriptor_); }
  SharedFile(const SharedFile&) = delete;
  SharedFile& operator=(const SharedFile&) = delete;

  void write(int64_t offset, std::string_view bytes) const {
    while (!bytes.empty()) {
      const ssize_t written = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
      if (written < 0 && errno != EINTR) fail();
      bytes.remove_prefix(std::max<ssize_t>(written, 0));
      offset += std::max<ssize_t>(written, 0);
    }
  }

  // `rows` are row-major, and belong at `first_row` of the tensor that starts at `start`.
  void write_rows(int64_t start, int64_t first_row, const Tensor& rows) const {
    const int64_t size = rows.byte_count();
    write(start + first_row * (size / rows.dim(0)),
          {static_cast<const char*>(rows.address()), static_cast<size_t>(size)});
  }

 private:
  [[noreturn]] void fail() const {
    throw Error("cannot write {}: {}", path_.string(), std::generic_category().message(errno));
  }

  fs::path path_;
  int descriptor_;
};

// A collective. A host with a disk of its own may still have such files from a job that was killed.
bool are_seen_by_all(const std::set<fs::path>& files, Team& team) {
  std::string stamps;
  for (const fs::path& file : files) {
    std::error_code absent;
    stamps += fmt::format("{} ", fs::last_write_time(file, absent).time_since_epoch().count());
  }
  int64_t differs = team.broadcast(stamps) != stamps ? 1 : 0;
  team.max({&differs, 1});
  return differs == 0;
}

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
}

void write_piece(const FilePiece& piece, const Job& job) {
  const SharedFile file(piece.file, job);
  int64_t written = 0;
  piece.produce([&](std::string_view bytes) {
    file.write(piece.offset + written, bytes);
    written += std::ssize(bytes);
  });
  if (written == piece.bytes) return;
  throw Error("a tensor of {} gave {} bytes, and not {}", piece.file.string(), written,
              piece.bytes);
}

// Rank 0 writes them all if some rank cannot see the files. It is no task of the journal's, since a
// job that goes on writes its model anew.
void write_pieces(Job& job, std::vector<FilePiece> pieces) {
  std::set<fs::path> files;
  for (const FilePiece& piece : pieces) files.insert(piece.file);
  const bool is_shared = are_seen_by_all(files, job.team);
  const Seating seating = Seating::of(job.team, job.threads);
  std::ranges::stable_sort(pieces, std::greater(), &FilePiece::bytes);
  std::vector<const FilePiece*> own;
  for (int64_t at = 0; at < std::ssize(pieces); ++at) {
    if ((is_shared ? seating.owner(at) : 0) == job.team.rank()) own.push_back(&pieces[at]);
  }
  job.worker.pass().run_own_tasks("writing", std::ssize(own),
                                  [&](int64_t at) { write_piece(*own[at], job); });
  job.team.barrier();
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
  const bool has_pieces = file.format->pieces != nullptr;
  if (job.team.is_coordinator() || has_pieces || (fills_later && has_external_tables(model))) {
    model = lowered(std::move(model), job.recipe, fills_later ? &unfilled : nullptr);
  }
  WriteOptions options = options_for(job.recipe);
  if (has_pieces) options.tensors = TensorBytes::kLeftOut;
  std::vector<std::string>& reserved = options.reserved;
  for (const StoredTable& table : unfilled) {
    reserved.push_back(table.codes);
    if (!table.scales.empty()) reserved.push_back(table.scales);
  }
  if (job.team.is_coordinator()) file.format->save(model, file, options);
  job.team.barrier();
  if (has_pieces) write_pieces(job, file.format->pieces(model, file, options));
  if (unfilled.empty()) return;

  const fs::path data = file.format->external_data(file.path);
  if (are_seen_by_all({data}, job.team)) {
    fill_together(job.worker, unfilled, reserved_offsets(model, reserved), SharedFile(data, job));
  } else if (job.team.is_coordinator()) {
    fill_alone(unfilled, reserved_offsets(model, reserved), SharedFile(data, job));
  }
  job.team.barrier();
}

}  // namespace wring
