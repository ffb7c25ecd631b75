#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

// wring replaces only what wring wrote. These are the records by which it knows.
namespace wring {

// By file name, as report.json gives them.
using FileDigests = std::map<std::string, std::string>;
std::string recorded_digest(const std::filesystem::path& file);

// The files of an earlier result in a folder, by its report.
class EarlierResult {
 public:
  // It has no files if `report` is missing, or is not one of wring's.
  EarlierResult(std::filesystem::path folder, const std::filesystem::path& report);

  const std::vector<std::string>& names() const { return names_; }
  bool lists(const std::string& name) const;
  bool has_model() const;
  // Whether the file is still what wring wrote.
  bool is_intact(const std::string& name) const;
  // Whether nothing of the user's would go with the file: it is intact, or has been emptied, or is
  // a recipe whose first line says that it will be replaced.
  bool is_replaceable(const std::string& name) const;

 private:
  std::filesystem::path folder_;
  std::vector<std::string> names_;
  FileDigests digests_;
  bool is_of_matrix_ = false;
  bool has_other_model_ = false;  // by its size, where the report has no digests
};

// For the outputs of `predict` and `convert`, which have no report. The record is an extended
// attribute of the file or, where the file system has none, a hidden file beside it.
void mark_as_own(const std::filesystem::path& file);
// Throws InputError if `file` holds anything that mark_as_own() has not seen there.
void require_absent_or_own(const std::filesystem::path& file);

}  // namespace wring
