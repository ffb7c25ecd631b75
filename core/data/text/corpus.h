#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

// Running text in files: a plain file is one document, and a file of JSON lines has one a line.
namespace wring {

// By a name alone, which may end in ".gz" too.
bool is_named_as_text(const std::filesystem::path& file);
bool is_json_lines(const std::filesystem::path& file);

// `path` itself, or the .txt and .jsonl files in and below a folder, in bytewise order. Throws
// InputError if there are none, and for text in a format that must be converted first.
std::vector<std::filesystem::path> find_corpus_files(const std::filesystem::path& path);

// Passes on, in parts, one text in valid UTF-8: the documents that are not empty, with a blank line
// between them. `field` holds the text of a JSON record. Throws InputError.
void read_corpus(const std::vector<std::filesystem::path>& files, const std::string& field,
                 const std::function<void(std::string_view)>& take);

}  // namespace wring
