#include "core/data/sound/transcript_table.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <nlohmann/json.hpp>

#include "core/base/error.h"
#include "core/base/text.h"
#include "core/data/padding_masks.h"
#include "core/data/sound/sound_file.h"
#include "core/data/table.h"
#include "core/text/unicode.h"

namespace wring {
namespace {

// The likeliest first.
constexpr auto kTextHeadings = std::to_array<std::string_view>(
    {"normalized_text", "normalized_transcription", "transcript", "transcription", "text",
     "sentence", "transcripts", "raw_text", "words", "wrd", "label"});
constexpr auto kSoundHeadings = std::to_array<std::string_view>(
    {"audio_filepath", "file_name", "filename", "wav_filename", "audio_path", "file_path",
     "filepath", "path", "audio", "file", "wav", "sound", "id"});
constexpr std::string_view kFieldSeparators = "\t|,; ";
constexpr size_t kLongestSoundName = 512;

std::string with_forward_slashes(std::string name) {
  std::ranges::replace(name, '\\', '/');
  return name;
}

std::string_view without_blanks(std::string_view text) {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(" \t")));
  return text.substr(0, text.find_last_not_of(" \t") + 1);
}

std::optional<size_t> find_heading(const std::vector<std::string>& cells,
                                   std::span<const std::string_view> headings) {
  for (const std::string_view heading : headings) {
    const auto found = std::ranges::find(cells, words_in_name(std::string(heading)), words_in_name);
    if (found != cells.end()) return found - cells.begin();
  }
  return std::nullopt;
}

TextLines open_utf8_lines(const std::filesystem::path& path, const FileBytes& bytes) {
  TextLines lines(path, bytes);
  if (const size_t valid = valid_utf8_length(bytes.view); valid < bytes.view.size()) {
    throw InputError("{}:{}: this is not UTF-8 text; save it as UTF-8", path.string(),
                     1 + std::ranges::count(bytes.view.substr(0, valid), '\n'));
  }
  return lines;
}

// TIMIT starts with the sound's first and last sample, as in "0 46797 She had".
std::string_view without_sample_range(std::string_view text) {
  constexpr size_t kFewestDigits = 4;
  constexpr std::string_view kFirst = "0 ";
  if (!text.starts_with(kFirst)) return text;
  const size_t end = text.find_first_not_of("0123456789", kFirst.size());
  const bool is_range =
      end != std::string_view::npos && end >= kFirst.size() + kFewestDigits && text[end] == ' ';
  return is_range ? text.substr(end + 1) : text;
}

class TranscriptReader {
 public:
  TranscriptReader(const std::filesystem::path& path, SoundTest is_sound)
      : bytes_(load_file(path)),
        lines_(open_utf8_lines(path, bytes_)),
        is_sound_(std::move(is_sound)) {}

  std::vector<TranscriptRow> read() && {
    if (lines_.count() > 0 && lines_[0].starts_with('{')) {
      for (int64_t index = 0; index < lines_.count(); ++index) read_record(index);
    } else if (const std::optional<Header> header = find_header()) {
      read_columns(*header);
    } else {
      for (int64_t index = 0; index < lines_.count(); ++index) read_plain_line(index);
    }
    return std::move(rows_);
  }

 private:
  struct Header {
    int64_t index;
    char separator;
    std::vector<std::string> headings;
  };

  std::string_view line(int64_t index) const {
    const std::string_view rest = lines_.from(index);
    return rest.substr(0, rest.find_first_of("\r\n"));
  }

  bool names_sound(const std::string& name) const {
    return !name.empty() && name.size() <= kLongestSoundName &&
           is_sound_(with_forward_slashes(name));
  }

  bool is_comment(int64_t index) const {
    return lines_[index].starts_with('#') && !find_end_of_name(without_blanks(line(index)));
  }

  void add(int64_t index, std::string name, std::optional<std::string> text) {
    for (const char* start = lines_.from(index).data(); counted_ < start; ++counted_) {
      if (*counted_ == '\n' || (*counted_ == '\r' && counted_[1] != '\n')) ++line_number_;
    }
    rows_.push_back({with_forward_slashes(std::move(name)), std::move(text), line_number_});
  }

  void read_record(int64_t index) {
    const auto record = nlohmann::json::parse(line(index), nullptr, /*allow_exceptions=*/false);
    const auto field = [&](std::span<const std::string_view> keys) -> std::optional<std::string> {
      for (const std::string_view key : keys) {
        const auto found = record.find(key);
        if (found == record.end()) continue;
        if (found->is_string()) return found->get<std::string>();
        if (found->is_number()) return found->dump();
      }
      return std::nullopt;
    };
    const std::optional<std::string> name = field(kSoundHeadings);
    if (!name) {
      throw InputError(
          R"({}: the line names no sound; write {{"audio_filepath": "a.wav", "text": "..."}})",
          lines_.locate(index));
    }
    if (record.value("offset", nlohmann::json(0)) != 0) {
      throw InputError("{}: the record has an 'offset'; cut each utterance into a file of its own",
                       lines_.locate(index));
    }
    add(index, *name, field(kTextHeadings));
  }

  // Titles may stand above it.
  std::optional<Header> find_header() const {
    for (int64_t index = 0; index < std::min(lines_.count(), Table::kMostHeaderLines); ++index) {
      if (find_end_of_name(without_blanks(line(index)))) break;
      if (is_comment(index)) continue;
      for (const char separator : kFieldSeparators) {
        const std::vector<std::string> cells = split_cells(line(index), separator).values;
        const bool has_text = find_heading(cells, kTextHeadings).has_value();
        const bool has_sound = find_heading(cells, kSoundHeadings).has_value();
        const bool is_header =
            separator == ' ' ? has_text && has_sound && cells.size() == 2 : has_text || has_sound;
        if (is_header && (cells.size() > 1 || separator == ';')) {
          return Header{index, separator, cells};
        }
      }
    }
    return std::nullopt;
  }

  size_t find_sound_column(const Header& header, const Cells& first) const {
    const std::optional<size_t> named = find_heading(header.headings, kSoundHeadings);
    if (named && *named < first.values.size() && names_sound(first.values[*named])) return *named;
    const auto found = std::ranges::find_if(
        first.values, [&](const std::string& cell) { return names_sound(cell); });
    return found != first.values.end() ? found - first.values.begin() : named.value_or(0);
  }

  // With no known heading, the second of two columns.
  std::optional<size_t> find_text_column(const Header& header, size_t sound_column) const {
    if (const auto named = find_heading(header.headings, kTextHeadings)) return named;
    if (header.headings.size() == 2 && sound_column < 2) return 1 - sound_column;
    return std::nullopt;
  }

  // Only CSV has line breaks within quotes. Other tables are published with stray quotes.
  Cells cells_at(int64_t index, char separator) const {
    const bool is_csv = separator == ',' || separator == ';';
    return split_cells(is_csv ? lines_.from(index) : line(index), separator);
  }

  void read_columns(const Header& header) {
    std::optional<size_t> sound_column;
    std::optional<size_t> text_column;
    const char* end_of_row = bytes_.view.data();
    for (int64_t index = header.index + 1; index < lines_.count(); ++index) {
      const std::string_view rest = lines_.from(index);
      if (rest.data() < end_of_row || is_comment(index)) continue;
      Cells cells = cells_at(index, header.separator);
      end_of_row = rest.data() + cells.length;
      if (cells.values == header.headings) continue;  // tables were joined
      if (!sound_column) {
        sound_column = find_sound_column(header, cells);
        text_column = find_text_column(header, *sound_column);
      }
      std::vector<std::string>& values = cells.values;
      // Unquoted separators can be told from columns only in the last.
      for (; values.size() > header.headings.size(); values.pop_back()) {
        if (text_column != header.headings.size() - 1) {
          throw InputError("{}: the row has {} cells, and the header {}; put quotes round its text",
                           lines_.locate(index), values.size(), header.headings.size());
        }
        values[values.size() - 2] += header.separator + values.back();
      }
      values.resize(std::max(header.headings.size(), *sound_column + 1));
      add(index, values[*sound_column],
          text_column ? std::optional(values[*text_column]) : std::nullopt);
    }
  }

  // The length of the shortest start of `text` that names a sound.
  std::optional<size_t> find_end_of_name(std::string_view text) const {
    if (text.starts_with('"')) {
      const size_t end = end_of_quoted(text);
      return names_sound(unquote(text.substr(0, end))) ? std::optional(end) : std::nullopt;
    }
    std::optional<size_t> without_extension;
    for (size_t end = 0; end < std::min(text.size(), kLongestSoundName);) {
      end = std::min(text.find_first_of(kFieldSeparators, end + 1), text.size());
      const std::string name(text.substr(0, end));
      if (has_sound_extension(name)) return names_sound(name) ? std::optional(end) : std::nullopt;
      // "take 2.wav" is not the sound "take".
      if (!without_extension && names_sound(name)) without_extension = end;
    }
    return without_extension;
  }

  // Where the name of a missing sound seems to end.
  static size_t guess_end_of_name(std::string_view text) {
    if (text.starts_with('"')) return end_of_quoted(text);
    for (size_t end = 0; end < std::min(text.size(), kLongestSoundName);) {
      end = std::min(text.find_first_of(kFieldSeparators, end + 1), text.size());
      if (has_sound_extension(text.substr(0, end))) return end;
    }
    return std::min(text.find_first_of(kFieldSeparators), text.size());
  }

  void read_plain_line(int64_t index) {
    if (is_comment(index)) return;
    const std::string_view text = without_blanks(line(index));
    const std::optional<size_t> known = find_end_of_name(text);
    const size_t end = known ? *known : guess_end_of_name(text);
    const std::string name(text.substr(0, end));
    add(index, name.starts_with('"') ? unquote(name) : name, read_text(index, text.substr(end)));
  }

  // Prose has commas too, but seldom round a bare number, such as a duration.
  static bool has_more_columns(std::string_view text, char separator) {
    if (separator == '\t') return text.find('\t') != std::string_view::npos;
    if (separator != ',' && separator != ';') return false;
    const std::vector<std::string> cells = split_cells(text, separator).values;
    return cells.size() > 1 && std::ranges::any_of(cells, [](const std::string& cell) {
             return parse_number(cell).has_value();
           });
  }

  // `rest` starts with what follows the name.
  std::optional<std::string> read_text(int64_t index, std::string_view rest) const {
    if (rest.find_first_not_of(kFieldSeparators) == std::string_view::npos) return std::nullopt;
    const char separator = rest[rest.find_first_not_of(' ')];
    // LJSpeech has the text as written, and then as spoken.
    if (separator == '|') {
      rest = rest.substr(0, rest.find_last_not_of("| \t") + 1);
      rest.remove_prefix(rest.rfind('|') + 1);
    }
    rest = trim_separators(rest);
    if (has_more_columns(rest, separator)) {
      throw InputError(
          "{}: the line has more columns than a sound and its text; name them in a first line, "
          "with `path` and `text` among them",
          lines_.locate(index));
    }
    const bool is_quoted = rest.starts_with('"') && end_of_quoted(rest) == rest.size();
    return is_quoted && rest.ends_with('"') ? unquote(rest) : std::string(rest);
  }

  FileBytes bytes_;
  TextLines lines_;
  SoundTest is_sound_;
  std::vector<TranscriptRow> rows_;
  const char* counted_ = bytes_.view.data();  // as far as `line_number_` goes
  int64_t line_number_ = 1;
};

}  // namespace

std::vector<TranscriptRow> read_transcript_table(const std::filesystem::path& path,
                                                 const SoundTest& is_sound) {
  return TranscriptReader(path, is_sound).read();
}

std::string read_lone_transcript(const std::filesystem::path& path) {
  const TextLines lines = open_utf8_lines(path, load_file(path));
  return lines.count() == 0 ? "" : std::string(without_sample_range(lines.from(0)));
}

bool remove_marks(std::string& transcript) {
  constexpr size_t kLongestMark = 40;
  bool has_some = false;
  for (size_t start = transcript.find_first_of("[<"); start != std::string::npos;
       start = transcript.find_first_of("[<", start + 1)) {
    const size_t end = transcript.find_first_of("[]<>", start + 1);
    if (end == std::string::npos) break;
    const auto first = static_cast<unsigned char>(transcript[start + 1]);
    const bool is_closed = transcript[end] == (transcript[start] == '[' ? ']' : '>');
    if (!is_closed || end - start > kLongestMark || (std::isalpha(first) == 0 && first != '/')) {
      continue;
    }
    transcript.replace(start, end + 1 - start, " ");
    has_some = true;
  }
  return has_some;
}

}  // namespace wring
