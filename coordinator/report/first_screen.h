#pragma once

#include <string>

#include "coordinator/report/markup.h"
#include "coordinator/report/report.h"

// The top of a run's report.html, which says whether the result may be shipped.
namespace wring {

// The verdict, in a few words.
std::string report_headline(const Report& report);

// The verdict and its reasons; accuracy, size and speed; the warnings; and what to try next.
Markup first_screen(const Report& report);

}  // namespace wring
