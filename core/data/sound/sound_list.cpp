#include "core/data/sound/sound_list.h"

#include <algorithm>
#include <cctype>
#include <set>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "core/data/image_files.h"
#include "core/data/sound/sound_file.h"
#include "core/data/sound/transcript_table.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

using PathVisitor = std::function<bool(const fs::path& file)>;

// Follows links, each folder once. Stops, and gives false, when `visit` does.
bool walk_files(const fs::path& folder, std::set<fs::path>& seen, const PathVisitor& visit) {
  std::error_code ignored;
  if (!seen.insert(fs::canonical(folder, ignored)).second) return true;
  return std::ranges::all_of(list_folder(folder), [&](const fs::directory_entry& entry) {
    return entry.is_directory(ignored) ? walk_files(entry.path(), seen, visit)
                                       : visit(entry.path());
  });
}

void walk_files(const fs::path& folder, const PathVisitor& visit) {
  std::set<fs::path> seen;
  walk_files(folder, seen, visit);
}

std::string in_ascii_case(std::string text, int (*change)(int)) {
  for (char& letter : text) letter = static_cast<char>(change(static_cast<unsigned char>(letter)));
  return text;
}

// As LibriSpeech, Hugging Face's audio folders, LJSpeech, NeMo and Kaldi name them.
bool is_table_of_transcripts(const fs::path& file) {
  const std::string name = in_ascii_case(file.filename(), std::tolower);
  const std::string extension = lowercase_extension(file);
  const bool is_table = extension == ".txt" || extension == ".csv" || extension == ".tsv" ||
                        extension == ".jsonl" || name == "manifest.json";
  const std::string stem = fs::path(name).stem();
  return name == "text" || name.ends_with(".trans.txt") ||
         (is_table && (stem == "metadata" || stem == "manifest" || stem == "transcripts"));
}

// Empty if there is none. Common Voice keeps its sounds in clips/, and LJSpeech in wavs/.
fs::path find_listed_sound(const fs::path& folder, const std::string& name) {
  std::error_code ignored;
  for (const char* within : {"", "clips", "wavs"}) {
    if (*within != 0 && !fs::is_directory(folder / within, ignored)) continue;
    std::string path = folder / within / name;
    if (has_sound_extension(path) && fs::is_regular_file(path, ignored)) return path;
    for (const std::string_view known : sound_extensions()) {
      const std::string extension(known);
      for (const std::string& file :
           {path + extension, path + in_ascii_case(extension, std::toupper)}) {
        if (fs::is_regular_file(file, ignored)) return file;
      }
    }
  }
  return {};
}

std::string locate_row(const fs::path& table, const TranscriptRow& row) {
  return fmt::format("{}:{}", table.string(), row.line);
}

std::vector<SoundEntry> read_sound_list(const fs::path& list) {
  // A name is looked for several times in a row.
  std::map<std::string, fs::path> found;
  const auto find = [&](const std::string& name) {
    if (const auto known = found.find(name); known != found.end()) return known->second;
    fs::path file = find_listed_sound(list.parent_path(), name);
    if (!file.empty()) found[name] = file;
    return file;
  };
  std::vector<SoundEntry> entries;
  for (TranscriptRow& row :
       read_transcript_table(list, [&](const std::string& name) { return !find(name).empty(); })) {
    const fs::path file = find(row.name);
    if (file.empty()) {
      throw InputError(
          "{}: there is no sound '{}'; a list's line is `SOUND TRANSCRIPT`, with the path relative "
          "to the list; a first line may name the columns, and a comment starts with `#`",
          locate_row(list, row), row.name);
    }
    entries.push_back({file, std::move(row.text), locate_row(list, row)});
  }
  return entries;
}

// Gives sounds the transcripts of tables that name them, by a path from the table or by the end of
// a path, with or without the extension.
class TranscriptMatcher {
 public:
  explicit TranscriptMatcher(std::vector<SoundEntry>& entries) : entries_(entries) {
    for (SoundEntry& entry : entries) by_stem_.emplace(entry.file.stem(), &entry);
  }

  void read_table(const fs::path& table) {
    const auto is_sound = [&](const std::string& name) { return !named(table, name).empty(); };
    for (const TranscriptRow& row : read_transcript_table(table, is_sound)) {
      const std::vector<SoundEntry*> sounds = named(table, row.name);
      for (SoundEntry* sound : sounds) {
        if (sound->file.parent_path() != sounds[0]->file.parent_path()) {
          throw InputError("{}: '{}' may be {} or {}; write more of its path",
                           locate_row(table, row), row.name, sounds[0]->file.string(),
                           sound->file.string());
        }
        if (sound->transcript && sound->transcript != row.text) {
          throw InputError("{}: {} has another transcript at {}; keep one, or name one in `labels`",
                           locate_row(table, row), row.name, sound->where);
        }
        *sound = {sound->file, row.text, locate_row(table, row)};
      }
    }
  }

  // a.txt or a.lab for a.wav; LibriTTS has a.normalized.txt.
  void read_lone_files(const std::vector<fs::path>& files) {
    std::map<fs::path, fs::path> by_sound;
    for (const std::string_view ending : {".lab", ".txt", ".normalized.txt"}) {
      for (const std::string& file : std::vector<std::string>(files.begin(), files.end())) {
        if (!in_ascii_case(file, std::tolower).ends_with(ending)) continue;
        by_sound[file.substr(0, file.size() - ending.size())] = file;
      }
    }
    for (SoundEntry& entry : entries_) {
      const auto found = by_sound.find(fs::path(entry.file).replace_extension());
      if (entry.transcript || found == by_sound.end()) continue;
      entry = {entry.file, read_lone_transcript(found->second), found->second};
    }
  }

 private:
  std::vector<SoundEntry*> named(const fs::path& table, const fs::path& name) const {
    const bool is_whole = has_sound_extension(name);
    const std::string ending = ("/" / name).lexically_normal();
    const fs::path exact = (table.parent_path() / name).lexically_normal();
    std::vector<SoundEntry*> sounds;
    std::vector<SoundEntry*> beside;
    const auto [first, last] = by_stem_.equal_range(is_whole ? name.stem() : name.filename());
    for (auto at = first; at != last; ++at) {
      fs::path file = at->second->file.lexically_normal();
      if (!is_whole) file.replace_extension();
      if (file == exact) beside.push_back(at->second);
      if (("/" / file).native().ends_with(ending)) sounds.push_back(at->second);
    }
    return beside.empty() ? sounds : beside;
  }

  std::vector<SoundEntry>& entries_;
  std::multimap<std::string, SoundEntry*> by_stem_;
};

void require_all_transcripts(const std::vector<SoundEntry>& entries, const fs::path& labels) {
  const auto has_transcript = [](const SoundEntry& entry) { return entry.transcript.has_value(); };
  const auto lacking = std::ranges::find_if_not(entries, has_transcript);
  const int64_t count = std::ranges::count_if(entries, has_transcript);
  if (lacking == entries.end() || (count == 0 && labels.empty())) return;
  throw InputError(
      "{}: the sound has no transcript{}, as {} of the {} have; give it one, which for silence is "
      "\"\", or leave it out",
      lacking->where, labels.empty() ? "" : " in " + labels.string(), count, entries.size());
}

// A CTC model's own marks spell nothing either.
void remove_all_marks(std::vector<SoundEntry>& entries, const fs::path& source) {
  int64_t marked = 0;
  for (SoundEntry& entry : entries) {
    if (entry.transcript && remove_marks(*entry.transcript)) ++marked;
  }
  if (marked == 0) return;
  log_warning(fmt::format("{}: marks such as [noise] or <sil>, in {}, are not counted as words",
                          source.string(), count_of(marked, "transcript")));
}

}  // namespace

std::vector<SoundEntry> list_sounds(const DatasetOptions& options) {
  std::vector<SoundEntry> entries;
  std::vector<fs::path> others;
  if (std::error_code ignored; fs::is_directory(options.path, ignored)) {
    walk_files(options.path, [&](const fs::path& file) {
      if (has_sound_extension(file)) {
        entries.push_back({.file = file, .where = file});
      } else {
        others.push_back(file);
      }
      return true;
    });
  } else if (has_sound_extension(options.path)) {
    throw InputError("{}: this is a single sound; give its folder, or a file that lists sounds",
                     options.path.string());
  } else {
    entries = read_sound_list(options.path);
  }
  if (entries.empty()) {
    throw InputError(
        "{}: there are no sound files here, such as WAV, FLAC, Ogg or MP3; check the path",
        options.path.string());
  }

  if (options.classes.are_unused || !options.labels.empty()) {
    for (SoundEntry& entry : entries) entry.transcript.reset();
  }
  if (options.classes.are_unused) return entries;
  TranscriptMatcher matcher(entries);
  if (options.labels.empty()) {
    for (const fs::path& file : others) {
      if (is_table_of_transcripts(file)) matcher.read_table(file);
    }
    matcher.read_lone_files(others);
  } else {
    matcher.read_table(options.labels);
  }
  require_all_transcripts(entries, options.labels);
  remove_all_marks(entries, options.path);
  return entries;
}

bool seems_to_hold_sounds(const fs::path& path) {
  if (std::error_code ignored; fs::is_directory(path, ignored)) {
    bool is_sound = false;
    walk_files(path, [&](const fs::path& file) {
      is_sound = has_sound_extension(file);
      return !is_sound && classify_name(file) == ImageName::kNotImage;
    });
    return is_sound;
  }
  constexpr size_t kBytesSearched = 4096;
  const std::string start =
      in_ascii_case(std::string(load_file(path).view.substr(0, kBytesSearched)), std::tolower);
  return has_sound_extension(path) ||
         std::ranges::any_of(sound_extensions(), [&](std::string_view extension) {
           const size_t at = start.find(extension);
           return at != std::string::npos && start[at + extension.size()] != '.' &&
                  std::isalnum(static_cast<unsigned char>(start[at + extension.size()])) == 0;
         });
}

}  // namespace wring
