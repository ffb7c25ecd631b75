#pragma once

#include <cstdint>
#include <string>
#include <vector>

// Numbers and tables for people to read.
namespace wring {

// With a decimal prefix: "46.8 MB" for the unit "B", "1.81 G" for none.
std::string abbreviate(int64_t amount, const std::string& unit = "");

double megabytes(int64_t bytes);

// To four places; "-" for infinity.
std::string format_score(double score);

// Left-aligned columns, a line for each row. Rows may differ in length; a row's last cell is free
// to overrun its column.
using Table = std::vector<std::vector<std::string>>;
std::string format_table(Table rows, const std::string& indent = "");

}  // namespace wring
