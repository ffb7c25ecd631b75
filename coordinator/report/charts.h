#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "coordinator/report/markup.h"
#include "core/graph/outcome.h"

// Figures in inline SVG. A point that is not finite is left out.
namespace wring {

struct Chart {
  struct Point {
    double x;
    double y;
    std::string label;                          // shown under the pointer
    std::optional<std::array<double, 2>> span;  // an error bar, from one y to another
  };
  struct Series {
    std::string name;
    std::vector<Point> points;
    bool is_curve = false;
  };
  struct Limit {
    double y;
    std::string name;
  };

  std::string title;
  std::string x_name;
  std::string y_name;
  std::vector<Series> series;
  std::optional<Limit> limit;
  bool x_starts_at_zero = true;
};

// Nothing, if it has no point.
Markup draw_chart(const Chart& chart);

// Counts on a logarithmic scale, and the ends of the grid. The tensor must have a profile.
Markup draw_histogram(const TensorOutcome& tensor, const Markup& caption);

}  // namespace wring
