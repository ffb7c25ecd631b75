#include "coordinator/format.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/base/printable.h"

namespace wring {

std::string abbreviate(int64_t amount, const std::string& unit) {
  auto scaled = static_cast<double>(amount);
  std::string prefix;
  for (const char next : std::string_view("kMGTPE")) {
    if (scaled < 999.5) break;
    scaled /= 1000;
    prefix = next;
  }
  const std::string suffix = prefix + unit;
  return fmt::format("{:.3g}{}{}", scaled, suffix.empty() ? "" : " ", suffix);
}

double megabytes(int64_t bytes) { return static_cast<double>(bytes) / 1e6; }

std::string format_score(double score) {
  if (std::isinf(score)) return "-";
  return std::abs(score) < 1e-3 && score != 0 ? fmt::format("{:.2e}", score)
                                              : fmt::format("{:.4f}", score);
}

std::string format_table(Table rows, const std::string& indent) {
  // Before measuring, so that the columns still line up.
  for (std::vector<std::string>& row : rows) {
    for (std::string& cell : row) cell = printable(cell, &cell == &row.back() ? "\n" : "");
  }
  std::vector<size_t> widths;
  for (const std::vector<std::string>& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i + 1 < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const std::vector<std::string>& row : rows) {
    std::string line = indent;
    for (size_t i = 0; i < row.size(); ++i) line += fmt::format("{:{}}  ", row[i], widths[i]);
    text += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  }
  return text;
}

}  // namespace wring
