#include "core/data/named_rows.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "core/base/error.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

// "a/b/c", "b/c" and "c".
std::vector<std::string> endings_of(const fs::path& path) {
  const std::string whole = path.lexically_normal();
  std::vector<std::string> endings{whole};
  for (size_t slash = whole.find('/'); slash != std::string::npos;
       slash = whole.find('/', slash + 1)) {
    endings.push_back(whole.substr(slash + 1));
  }
  return endings;
}

class RowsByName {
 public:
  explicit RowsByName(const Table& table) : table_(table) {
    for (int64_t index = 0; index < table.count(); ++index) {
      Table::Row row = table.row(index);
      // No path is longer, and the endings of one that was would take its length squared.
      if (row.name.size() > kLongestPath) continue;
      std::ranges::replace(row.name, '\\', '/');
      bool is_whole = true;
      for (const std::string& ending : endings_of(row.name)) {
        add(ending, {index, std::exchange(is_whole, false)}, row.label);
      }
    }
  }

  // The row that shares the longest ending with the image's path.
  std::optional<int64_t> find(const fs::path& image) const {
    const std::vector<std::string> endings = endings_of(fs::absolute(image));
    for (const std::string& ending : endings) {
      auto found = matches_.find(ending);
      if (found == matches_.end()) found = matches_.find(fs::path(ending).replace_extension());
      if (found == matches_.end()) continue;
      const Match& match = found->second;
      if (!match.rival) return match.row;
      throw InputError("{}: both this row and {} could be {}, and their labels differ; keep one",
                       table_.locate(*match.rival), table_.locate(match.row), image.string());
    }
    return std::nullopt;
  }

 private:
  static constexpr size_t kLongestPath = 4096;

  struct Match {
    int64_t row;
    bool is_whole;                 // the ending is all of the row's name
    std::optional<int64_t> rival;  // as good a row, with another label
  };

  void add(const std::string& ending, Match match, const std::string& label) {
    const auto [place, is_new] = matches_.emplace(ending, match);
    Match& known = place->second;
    if (is_new || known.is_whole > match.is_whole) return;
    if (match.is_whole > known.is_whole) {
      known = match;
    } else if (!known.rival && table_.row(known.row).label != label) {
      known.rival = match.row;
    }
  }

  const Table& table_;
  std::unordered_map<std::string, Match> matches_;
};

bool counts_rows(const Table& table) {
  const double first = table.row(0).name == "1" ? 1 : 0;
  for (int64_t row = 0; row < table.count(); ++row) {
    if (parse_number(table.row(row).name) != first + static_cast<double>(row)) return false;
  }
  return true;
}

}  // namespace

std::vector<int64_t> find_named_rows(const Table& table, const ImageFiles& images) {
  int64_t named = 0;
  while (named < table.count() && table.row(named).name.empty()) ++named;
  if (named == table.count()) return {};
  const RowsByName by_name(table);
  std::vector<int64_t> rows;
  std::vector<int64_t> owners(table.count(), -1);
  std::optional<fs::path> unnamed;
  for (int64_t index = 0; index < images.count(); ++index) {
    const fs::path image = images.entry(index).image;
    const std::optional<int64_t> row = by_name.find(image);
    if (!row) {
      if (!unnamed) unnamed = image;
      continue;
    }
    // A list may name one image twice.
    if (const int64_t owner = owners[*row]; owner >= 0 && images.entry(owner).image != image) {
      throw InputError(
          "{}: the row could be {} or {}; give each a row, with its folder and extension",
          table.locate(*row), images.entry(owner).image.string(), image.string());
    }
    owners[*row] = index;
    rows.push_back(*row);
  }
  if (!unnamed) return rows;
  if (rows.empty() && counts_rows(table)) return {};
  throw InputError(
      "{}: the rows name their images, as this one does {:?}, but none names {}; add a row for "
      "it, or leave the image out",
      table.locate(named), table.row(named).name.substr(0, 80), unnamed->string());
}

}  // namespace wring
