#include "worker/comm/deadline.h"

#include <gtest/gtest.h>
#include <unistd.h>

namespace wring {
namespace {

TEST(DeadlineDeathTest, EndsAProcessThatIsStuckAndNoOther) {
  const auto get_stuck = [] {
    {
      const Deadline met(1000, "this one was met");
    }
    const Deadline missed(0.01, "no answer came");
    pause();
  };
  EXPECT_EXIT(get_stuck(), testing::ExitedWithCode(1), "^error: no answer came\n$");
}

}  // namespace
}  // namespace wring
