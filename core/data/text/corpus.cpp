#include "core/data/text/corpus.h"

#include <iconv.h>

#include <algorithm>
#include <cerrno>
#include <nlohmann/json.hpp>
#include <set>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "core/data/file_bytes.h"
#include "core/data/image_files.h"
#include "core/text/unicode.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

constexpr size_t kBytesSearchedForZero = 4096;
constexpr size_t kMostRecordBytes = size_t{64} << 20U;

std::string extension_under_gzip(const fs::path& file) {
  return lowercase_extension(lowercase_extension(file) == ".gz" ? file.stem() : file);
}

[[noreturn]] void refuse_table(const fs::path& file, std::string_view what, std::string_view load) {
  throw InputError(
      "{}: wring does not read text from {}; write it as JSON lines in Python, with "
      "`{}.to_json('text.jsonl', orient='records', lines=True)`, and give that file",
      file.string(), what, load);
}

void refuse_if_table(const fs::path& file) {
  const std::string extension = extension_under_gzip(file);
  if (extension == ".parquet") refuse_table(file, "Parquet", "pandas.read_parquet(FILE)");
  if (extension == ".arrow") refuse_table(file, "Arrow", "datasets.Dataset.from_file(FILE)");
  if (extension == ".csv") refuse_table(file, "a table", "pandas.read_csv(FILE)");
  if (extension == ".tsv") refuse_table(file, "a table", "pandas.read_table(FILE)");
}

// `seen` holds real paths, so that a link to a folder repeats nothing.
void list_files_below(const fs::path& folder, std::set<fs::path>& seen,
                      std::vector<fs::path>& files) {
  if (!seen.insert(fs::canonical(folder)).second) return;
  for (const fs::directory_entry& entry : list_folder(folder)) {
    std::error_code ignored;
    if (entry.is_directory(ignored)) {
      list_files_below(entry.path(), seen, files);
    } else {
      files.push_back(entry.path());
    }
  }
}

FileBytes from_utf16(const fs::path& file, std::string_view bytes) {
  // Given no order, libiconv would take every U+FEFF in the text for a mark, and drop it.
  const char* order = bytes[0] == '\xFF' ? "UTF-16LE" : "UTF-16BE";
  const std::unique_ptr<void, int (*)(iconv_t)> converter(iconv_open("UTF-8", order), iconv_close);
  char* input = const_cast<char*>(bytes.data());
  size_t left = bytes.size();
  return unpack_to_scratch(file.string(), [&](std::span<char> buffer) {
    char* output = buffer.data();
    size_t room = buffer.size();
    if (iconv(converter.get(), &input, &left, &output, &room) != 0 && errno != E2BIG) {
      throw InputError("{}: the UTF-16 text is damaged at byte {}; save it again as UTF-8",
                       file.string(), bytes.size() - left);
    }
    return buffer.size() - room;
  });
}

// Valid UTF-8, with no byte-order mark.
FileBytes load_text(const fs::path& file) {
  FileBytes bytes = load_file(file);
  if (bytes.view.starts_with("\xFF\xFE") || bytes.view.starts_with("\xFE\xFF")) {
    bytes = from_utf16(file, bytes.view);
  }
  if (bytes.view.starts_with("\xEF\xBB\xBF")) bytes = bytes.part(3);
  const std::string_view text = bytes.view;
  if (text.starts_with("version https://git-lfs")) {
    throw InputError(
        "{}: this is a Git LFS pointer, not the file; run `git lfs pull` in its folder",
        file.string());
  }
  const size_t valid =
      std::min(valid_utf8_length(text), text.substr(0, kBytesSearchedForZero).find('\0'));
  if (valid == text.size()) return bytes;
  throw InputError(
      "{}:{}: this is not UTF-8 text; save it as UTF-8, or if it is compressed with anything but "
      "gzip, unpack it",
      file.string(), std::ranges::count(text.substr(0, valid), '\n') + 1);
}

// Empty for null, which is how a table's missing value is written.
std::string_view text_of_record(const nlohmann::json& record, const std::string& field) {
  if (record.is_string()) return record.get_ref<const std::string&>();
  if (!record.is_object()) {
    throw InputError(R"(the line is no record; write each as {{"{}": "..."}})", field);
  }
  const auto found = record.find(field);
  if (found != record.end() && found->is_string()) return found->get_ref<const std::string&>();
  if (found != record.end() && found->is_null()) return {};
  for (const char* chat : {"messages", "conversations"}) {
    if (!record.contains(chat) || (found != record.end() && field != chat)) continue;
    throw InputError(
        "'{0}' is a chat, and wring does not apply chat templates; with the model's tokenizer from "
        "`transformers`, write each record as a line of `json.dumps({{'text': "
        "tokenizer.apply_chat_template(record['{0}'], tokenize=False)}})`",
        chat);
  }
  if (found != record.end()) {
    throw InputError("'{}' holds a JSON {}, not text; name another `field`", field,
                     found->type_name());
  }
  std::vector<std::string> fields;
  for (auto entry = record.begin(); entry != record.end(); ++entry) fields.push_back(entry.key());
  throw InputError("the record has no '{}'; name the `field` that holds the text; {}", field,
                   suggest(field, fields));
}

nlohmann::json parse_record(std::string_view line) {
  if (line.size() > kMostRecordBytes) {
    throw InputError("the line is over {} MiB; divide the record, or save its text as a .txt file",
                     kMostRecordBytes >> 20U);
  }
  nlohmann::json record = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
  if (!record.is_discarded()) return record;
  throw InputError("the line is not valid JSON; write one whole record on each line");
}

class CorpusReader {
 public:
  CorpusReader(const std::string& field, const std::function<void(std::string_view)>& take)
      : field_(field), take_(take) {}

  void read(const fs::path& file) {
    const FileBytes bytes = load_text(file);
    if (is_json_lines(file)) return read_records(file, bytes.view);
    read_plain(bytes.view);
  }

 private:
  void start_document() {
    if (has_started_) take_("\n\n");
    has_started_ = true;
  }

  // Every line ending becomes \n, as when Python reads the file.
  void read_plain(std::string_view text) {
    if (!text.empty()) start_document();
    for (size_t end = text.find('\r'); end != std::string_view::npos; end = text.find('\r')) {
      take_(text.substr(0, end));
      text.remove_prefix(end + 1);
      if (!text.starts_with('\n')) take_("\n");
    }
    take_(text);
  }

  void read_records(const fs::path& file, std::string_view text) {
    constexpr std::string_view kBlanks = " \t\r\n";
    if (text.substr(std::min(text.find_first_not_of(kBlanks), text.size())).starts_with('[')) {
      refuse_table(file, "one JSON list", "pandas.read_json(FILE)");
    }
    for (int64_t number = 1; !text.empty(); ++number) {
      const std::string_view line = text.substr(0, text.find('\n'));
      text.remove_prefix(std::min(line.size() + 1, text.size()));
      if (line.find_first_not_of(kBlanks) == std::string_view::npos) continue;
      try {
        const nlohmann::json record = parse_record(line);
        const std::string_view document = text_of_record(record, field_);
        if (!document.empty()) start_document();
        take_(document);
      } catch (const InputError& error) {
        throw InputError("{}:{}: {}", file.string(), number, error.what());
      }
    }
  }

  const std::string& field_;
  const std::function<void(std::string_view)>& take_;
  bool has_started_ = false;
};

}  // namespace

bool is_json_lines(const fs::path& file) {
  const std::string extension = extension_under_gzip(file);
  return extension == ".jsonl" || extension == ".ndjson" || extension == ".json";
}

// A folder's plain .json files describe it, as dataset_info.json does.
bool is_named_as_text(const fs::path& file) {
  return extension_under_gzip(file) == ".txt" ||
         (is_json_lines(file) && lowercase_extension(file) != ".json");
}

std::vector<fs::path> find_corpus_files(const fs::path& path) {
  std::error_code ignored;
  if (!fs::is_directory(path, ignored)) {
    refuse_if_table(path);
    return {path};
  }
  std::set<fs::path> seen;
  std::vector<fs::path> files;
  list_files_below(path, seen, files);
  std::vector<std::string> others;
  std::erase_if(files, [&](const fs::path& file) {
    if (is_named_as_text(file)) return false;
    others.push_back(file.lexically_relative(path));
    return true;
  });
  if (files.empty()) {
    for (const std::string& other : others) refuse_if_table(path / other);
    throw InputError(
        "{}: the model takes tokens, and the folder holds no .txt, .jsonl or .npz files; check the "
        "path",
        path.string());
  }
  if (!others.empty()) {
    log_warning(fmt::format("{}: only .txt and .jsonl files are read, so not {}", path.string(),
                            join(others, 3)));
  }
  return files;
}

void read_corpus(const std::vector<fs::path>& files, const std::string& field,
                 const std::function<void(std::string_view)>& take) {
  CorpusReader reader(field, take);
  for (const fs::path& file : files) reader.read(file);
}

}  // namespace wring
