#pragma once

// With this macro, protobuf's messages gain a member that those of the prebuilt libraries lack.
#include <absl/base/config.h>
#undef ABSL_HAVE_THREAD_SANITIZER
