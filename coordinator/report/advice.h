#pragma once

#include <string>
#include <vector>

#include "coordinator/report/report.h"

// What a run's user might do next, in sentences, the most pressing first.
namespace wring {

// For a result that missed a gate, suffers in the runtime, is slower than the original, or would
// gain from this CPU's VNNI.
std::vector<std::string> advise_on_result(const Report& report);

// For a verdict that is not yet one to ship by; empty if it is.
std::string advise_on_evidence(const Report& report);

// That this CPU's VNNI would gain nothing, which is no advice; empty if it is not so.
std::string describe_idle_vnni(const Report& report);

}  // namespace wring
