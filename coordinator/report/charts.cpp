#include "coordinator/report/charts.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace wring {
namespace {

// Okabe and Ito's, which most colour-blind readers can tell apart.
constexpr std::array kColours{"#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"};

// Maps the values that it has been shown onto a run of pixels.
class Axis {
 public:
  Axis(double start, double end) : start_(start), end_(end) {}

  void cover(double value) {
    if (!std::isfinite(value)) return;
    low_ = std::min(low_, value);
    high_ = std::max(high_, value);
  }
  bool is_empty() const { return low_ > high_; }

  // Widens the range to round numbers, and returns those within it.
  std::vector<double> round_out() {
    constexpr double kWantedTicks = 6;
    if (const double size = std::abs(high_); high_ - low_ <= size * 1e-5) {
      cover(high_ + (size > 0 ? size / 100 : 1));
      cover(low_ - size / 100);
    }
    const double least = (high_ - low_) / kWantedTicks;
    const double decade = std::pow(10, std::floor(std::log10(least)));
    double step = 10 * decade;
    for (const double factor : {5, 2, 1}) {
      if (factor * decade >= least) step = factor * decade;
    }
    const auto first = static_cast<int64_t>(std::floor(low_ / step));
    const auto last = static_cast<int64_t>(std::ceil(high_ / step));
    std::vector<double> ticks;
    for (int64_t tick = first; tick <= last; ++tick) ticks.push_back(tick * step);
    low_ = ticks.front();
    high_ = ticks.back();
    return ticks;
  }

  double operator()(double value) const {
    return std::lerp(start_, end_, high_ > low_ ? (value - low_) / (high_ - low_) : 0.5);
  }
  double start() const { return start_; }
  double end() const { return end_; }
  double middle() const { return (start_ + end_) / 2; }
  double low() const { return low_; }
  double high() const { return high_; }

 private:
  double start_;
  double end_;
  double low_ = HUGE_VAL;
  double high_ = -HUGE_VAL;
};

std::string pixels(double position) { return fmt::format("{:.1f}", position); }

Markup line(double x, double y, double to_x, double to_y, Markup::Attributes look) {
  look.emplace_back("d", fmt::format("M{:.1f} {:.1f}L{:.1f} {:.1f}", x, y, to_x, to_y));
  return element("path", {}, look);
}

Markup label(double x, double y, const char* anchor, const std::string& text) {
  return element("text", text, {{"x", pixels(x)}, {"y", pixels(y)}, {"text-anchor", anchor}});
}

Markup picture(int width, int height, const std::string& name, const Markup& content) {
  return element("svg", content,
                 {{"viewBox", fmt::format("0 0 {} {}", width, height)},
                  {"role", "img"},
                  {"aria-label", name}});
}

bool is_drawn(const Chart::Point& point) { return std::isfinite(point.x + point.y); }

Markup draw_axes(const Chart& chart, Axis& x, Axis& y) {
  const std::vector<double> columns = x.round_out();
  Markup axes = label(x.middle(), y.start() + 36, "middle", chart.x_name) +
                label(x.start(), y.end() - 10, "start", chart.y_name);
  for (const double tick : y.round_out()) {
    axes += line(x.start(), y(tick), x.end(), y(tick), {{"class", "grid"}});
    axes += label(x.start() - 6, y(tick) + 4, "end", fmt::format("{:g}", tick));
  }
  for (const double tick : columns) {
    axes += line(x(tick), y.start(), x(tick), y.end(), {{"class", "grid"}});
    axes += label(x(tick), y.start() + 17, "middle", fmt::format("{:g}", tick));
  }
  return axes;
}

Markup draw_series(const Chart::Series& series, const char* colour, const Axis& x, const Axis& y) {
  constexpr size_t kMostMarkedOnCurve = 40;
  const bool is_marked = !series.is_curve || series.points.size() <= kMostMarkedOnCurve;
  Markup marks;
  std::string path;
  for (const Chart::Point& point : series.points) {
    if (!is_drawn(point)) continue;
    path += fmt::format("{:.1f},{:.1f} ", x(point.x), y(point.y));
    if (point.span) {
      marks += line(x(point.x), y(point.span->front()), x(point.x), y(point.span->back()), {});
    }
    if (!is_marked) continue;
    marks += element(
        "circle", element("title", fmt::format("{} ({:g}, {:g})", point.label, point.x, point.y)),
        {{"cx", pixels(x(point.x))},
         {"cy", pixels(y(point.y))},
         {"r", series.is_curve ? "2" : "4"}});
  }
  if (series.is_curve) marks += element("polyline", {}, {{"points", path}, {"fill", "none"}});
  return element("g", marks, {{"stroke", colour}, {"fill", colour}, {"stroke-width", "1.5"}});
}

}  // namespace

Markup draw_chart(const Chart& chart) {
  Axis x(66, 540);
  Axis y(236, 26);
  for (const Chart::Series& series : chart.series) {
    for (const Chart::Point& point : series.points) {
      if (!is_drawn(point)) continue;
      x.cover(point.x);
      y.cover(point.y);
      for (const double end : point.span.value_or(std::array{point.y, point.y})) y.cover(end);
    }
  }
  if (x.is_empty()) return {};
  if (chart.x_starts_at_zero) x.cover(0);
  if (chart.limit) y.cover(chart.limit->y);

  Markup content = draw_axes(chart, x, y);
  Markup legend;
  for (size_t at = 0; at < chart.series.size(); ++at) {
    const char* colour = kColours[at % kColours.size()];
    content += draw_series(chart.series[at], colour, x, y);
    legend += styled("span", "key",
                     element("span", "● ", {{"style", fmt::format("color: {}", colour)}}) +
                         chart.series[at].name);
  }
  if (chart.limit) {
    const double level = y(chart.limit->y);
    content += line(x.start(), level, x.end(), level, {{"class", "limit"}});
    legend += styled("span", "key", styled("span", "bad", "- - ") + chart.limit->name);
  }
  return element("figure", element("figcaption", element("b", chart.title)) +
                               picture(560, 280, chart.title, content) + element("div", legend));
}

Markup draw_histogram(const TensorOutcome& tensor, const Markup& caption) {
  constexpr double kFloor = 72;
  constexpr double kTallest = 66;
  Axis x(3, 257);
  for (const double end : {tensor.observed_min, tensor.observed_max, tensor.low, tensor.high}) {
    x.cover(end);
  }
  const std::vector<int64_t>& counts = tensor.profile->counts;
  const double most = std::log1p(std::ranges::max(counts));
  const double left = x(tensor.observed_min);
  const double width = std::max(x(tensor.observed_max) - left, 2.0) / std::ssize(counts);
  std::string outline = fmt::format("M{:.1f} {}", left, kFloor);
  for (const int64_t count : counts) {
    outline += fmt::format("V{:.0f}h{:.2f}", kFloor - kTallest * std::log1p(count) / most, width);
  }
  Markup content =
      element("path", {}, {{"class", "bars"}, {"d", fmt::format("{}V{}z", outline, kFloor)}}) +
      label(x.start(), kFloor + 15, "start", fmt::format("{:.3g}", x.low())) +
      label(x.end(), kFloor + 15, "end", fmt::format("{:.3g}", x.high()));
  for (const double end : {tensor.low, tensor.high}) {
    content += line(x(end), 0, x(end), kFloor, {{"class", "limit"}});
  }
  return element("figure",
                 picture(260, 90, tensor.name, content) + element("figcaption", caption)) +
         "\n";
}

}  // namespace wring
