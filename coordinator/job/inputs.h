#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "core/data/dataset.h"

// The files that a job reads: which they are, what they hold, and whether they stay as they were.
namespace wring {

class Settings;
class Team;

using Paths = std::vector<std::filesystem::path>;
// Visits the same files in the same order, on every rank and every time.
using ForEachFile = std::function<void(const FileVisitor&)>;

ForEachFile each_of(Paths files);

// What a step's key stands for: a model's files, a folder of parameters, or some other file.
Paths files_behind(const std::filesystem::path& path);
// The values of the keys under `part` that were read as paths.
Paths paths_in(const Settings& part);

// Collectives, which know files by their content alone, and read each byte on one rank. The first
// divides large files among the ranks, and the second, for the many of a data set, deals them
// whole.
std::string share_digest(Team& team, const Paths& files);
std::string share_digest(Team& team, const ForEachFile& files);

// Notices inputs that change while a job runs, whose result would be of neither content.
class InputWatch {
 public:
  // Call it before the files are read. Every rank watches them all.
  void watch(const Paths& files);
  // Each rank watches its share. `files` must stay valid while this lives.
  void watch_share(const Team& team, ForEachFile files);

  // Those that watch() was given.
  const Paths& named_files() const { return named_; }

  // Throws Error, naming the file, if one that this rank watches has changed.
  void require_unchanged() const;

 private:
  struct Watched {
    ForEachFile files;
    std::vector<uint64_t> stamps;
  };
  void add(ForEachFile files);

  Paths named_;
  std::vector<Watched> watched_;
};

// Reading a mapped file that was cut short raises SIGBUS. After this call, that names the file and
// ends the process with status 1.
void explain_lost_mappings();

}  // namespace wring
