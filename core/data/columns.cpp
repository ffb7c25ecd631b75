#include "core/data/columns.h"

#include <algorithm>
#include <cctype>
#include <span>

#include "core/data/image_files.h"
#include "core/data/text_lines.h"

namespace wring {
namespace {

using Words = std::span<const std::string_view>;
using Indices = std::vector<size_t>;

constexpr std::string_view kLabelWords[] = {"label",    "labels",      "class", "target", "targets",
                                            "category", "groundtruth", "truth", "gt",     "ytrue"};
constexpr std::string_view kLabelEndings[] = {"", "id", "idx", "index", "name", "number", "num"};
constexpr std::string_view kMaskWords[] = {"mask", "seg", "annot", "label", "target", "gt"};
constexpr std::string_view kNameEndings[] = {"id", "name", "file", "path", "image", "img", "stem"};
// What pandas, R and people call the numbers of rows. pandas also writes "Unnamed: 0".
constexpr std::string_view kIndexWords[] = {"", "index", "idx", "level0", "row", "no", "nr"};

// "Class ID" becomes "classid".
std::string plain_word(std::string_view heading) {
  std::string word;
  for (const unsigned char letter : heading) {
    if (std::isalnum(letter) != 0 || letter > 127) word += static_cast<char>(std::tolower(letter));
  }
  return word;
}

bool is_among(const std::string& word, Words words) { return std::ranges::count(words, word) > 0; }

// Sets the separator and the headings.
std::optional<Columns> divide_header(std::string_view header, std::string_view first_row) {
  std::optional<Columns> best;
  for (const char separator : {'\t', ',', ';', '|', ' '}) {
    if (separator == ' ' && best) break;
    auto [headings, count, length] = split_cells(header, separator);
    // A sheet may have further columns with no heading.
    if (separator != ' ' && headings.size() >= 2) headings.resize(count);
    const std::vector<std::string> cells = split_cells(first_row, separator).values;
    // R's write.table gives its quoted row numbers no heading.
    if (cells.size() == headings.size() + 1 && first_row.starts_with('"') &&
        parse_number(cells[0])) {
      headings.emplace(headings.begin());
    }
    const bool fits =
        separator == ' ' ? cells.size() == headings.size() : cells.size() <= headings.size();
    if (fits && cells.size() >= 2 && (!best || headings.size() > best->headings.size())) {
      best = {separator, std::move(headings)};
    }
  }
  return best;
}

// Tells the columns apart by their headings and by the first row.
class ColumnChooser {
 public:
  ColumnChooser(const Columns& columns, std::string_view first_row,
                const std::function<bool(const std::string&)>& is_sample)
      : cells_(split_cells(first_row, columns.separator).values), is_sample_(is_sample) {
    cells_.resize(columns.headings.size());
    for (const std::string& heading : columns.headings) {
      all_.push_back(words_.size());
      words_.push_back(plain_word(heading));
    }
  }

  std::optional<size_t> image() const {
    const Indices files = where(all_, [&](size_t at) { return is_image(at) || is_sample(at); });
    const Indices images = preferring(files, [&](size_t at) { return !has_mask_heading(at); });
    const Indices named = preferring(images, [&](size_t at) { return is_image(at); });
    return first(preferring(named, [&](size_t at) { return is_sample(at); }));
  }

  std::optional<size_t> sample_name() const {
    if (const auto image = first(where(all_, [&](size_t at) { return is_image(at); })))
      return image;
    const Indices others = where(all_, [&](size_t at) { return !is_index(at) && !is_label(at); });
    const Indices headed = where(others, [&](size_t at) { return has_name_heading(at); });
    if (!headed.empty()) return first(preferring(headed, [&](size_t at) { return is_sample(at); }));
    if (others.size() == 1 && where(all_, [&](size_t at) { return is_label(at); }).empty()) {
      return std::nullopt;  // it is the label
    }
    return first(where(others, [&](size_t at) { return is_sample(at); }));
  }

  // The columns that have the best claim to be the label.
  Indices labels(std::optional<size_t> name, bool prefers_names) const {
    const Indices rest = where(all_, [&](size_t at) { return at != name; });
    Indices headed = where(
        rest, [&](size_t at) { return is_label(at) || (is_image(at) && has_mask_heading(at)); });
    if (headed.empty() && std::ranges::count(words_, "x") == 0) {
      headed = where(rest, [&](size_t at) { return words_[at] == "y"; });
    }
    if (headed.empty()) {
      // A file's name may stand beside its path.
      return where(rest, [&](size_t at) {
        return !is_index(at) && words_[at] != "id" && (!is_image(at) || is_sample(at));
      });
    }
    if (!prefers_names) {
      headed =
          preferring(headed, [&](size_t at) { return parse_label(cells_[at]) || is_image(at); });
    }
    headed = preferring(headed, [&](size_t at) { return words_[at] == "label"; });
    return preferring(headed, [&](size_t at) { return parse_label(cells_[at]).has_value(); });
  }

 private:
  static Indices where(Indices columns, const std::function<bool(size_t)>& holds) {
    std::erase_if(columns, std::not_fn(holds));
    return columns;
  }
  static Indices preferring(const Indices& columns, const std::function<bool(size_t)>& holds) {
    const Indices preferred = where(columns, holds);
    return preferred.empty() ? columns : preferred;
  }
  static std::optional<size_t> first(const Indices& columns) {
    return columns.empty() ? std::nullopt : std::optional(columns.front());
  }

  bool is_image(size_t at) const { return has_image_extension(cells_[at]); }
  bool is_sample(size_t at) const { return !cells_[at].empty() && is_sample_(cells_[at]); }
  bool is_label(size_t at) const { return is_label_heading(words_[at]); }
  bool is_index(size_t at) const {
    return is_among(words_[at], kIndexWords) || words_[at].starts_with("unnamed");
  }
  bool has_mask_heading(size_t at) const {
    return std::ranges::any_of(kMaskWords, [&](std::string_view word) {
      return words_[at].find(word) != std::string::npos;
    });
  }
  bool has_name_heading(size_t at) const {
    return std::ranges::any_of(
        kNameEndings, [&](std::string_view ending) { return words_[at].ends_with(ending); });
  }

  Indices all_;
  std::vector<std::string> words_;
  std::vector<std::string> cells_;
  const std::function<bool(const std::string&)>& is_sample_;
};

}  // namespace

std::optional<double> parse_label(std::string_view text) {
  if (text == "True" || text == "TRUE" || text == "true") return 1;
  if (text == "False" || text == "FALSE" || text == "false") return 0;
  return parse_number(text);
}

bool is_label_heading(std::string_view heading) {
  const std::string word = plain_word(heading);
  return std::ranges::any_of(kLabelWords, [&](std::string_view start) {
    return word.starts_with(start) && is_among(word.substr(start.size()), kLabelEndings);
  });
}

std::optional<Columns> find_columns(std::string_view header, std::string_view first_row,
                                    TableUse use, bool prefers_names,
                                    const std::function<bool(const std::string&)>& is_sample) {
  std::optional<Columns> columns = divide_header(header, first_row);
  if (!columns) return std::nullopt;
  const ColumnChooser chooser(*columns, first_row, is_sample);
  columns->name = use == TableUse::kLabels ? chooser.sample_name() : chooser.image();
  const Indices labels = chooser.labels(columns->name, prefers_names);
  if (labels.size() == 1) columns->label = labels[0];
  columns->label_is_unclear = labels.size() > 1 || (labels.empty() && use == TableUse::kLabels);
  return columns;
}

}  // namespace wring
