#include "worker/comm/thread_watch.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <future>

#include "worker/comm/deadline.h"

namespace wring {
namespace {

// What a watch says of this process, whose main thread only waits for it, in three limits' ticks.
std::string verdict(bool may_idle = false) {
  const auto watch = [may_idle]() -> std::string {
    ThreadWatch threads;
    for (int tick = 0; tick < 3 * kTicksPerLimit; ++tick) {
      usleep(5000);
      if (const auto state = threads.look(0.005, may_idle)) return *state;
    }
    return "healthy";
  };
  return std::async(std::launch::async, watch).get();
}

std::jthread keep_busy() {
  return std::jthread([](const std::stop_token& stop) {
    while (!stop.stop_requested()) usleep(500);
  });
}

TEST(ThreadWatch, AProcessThatDoesNothingIsStuckUnlessItMayWaitForAGpu) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer has a thread of its own, which never rests";
#endif
  EXPECT_EQ(verdict(), "doing nothing");
  EXPECT_EQ(verdict(/*may_idle=*/true), "healthy");
}

TEST(ThreadWatch, ItMayWaitForAChild) {
  const pid_t child = fork();
  if (child == 0) _exit(0);
  EXPECT_EQ(verdict(), "healthy");
  waitpid(child, nullptr, 0);
}

TEST(ThreadWatch, ItMayWaitForTheReaderOfItsOutput) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe2(ends.data(), O_NONBLOCK), 0);
  while (write(ends[1], ends.data(), sizeof(ends)) > 0) {
  }
  const int output = dup(STDOUT_FILENO);
  dup2(ends[1], STDOUT_FILENO);
  const std::string said = verdict();
  dup2(output, STDOUT_FILENO);
  EXPECT_EQ(said, "healthy");
  for (const int descriptor : {output, ends[0], ends[1]}) close(descriptor);
}

TEST(ThreadWatch, OneThreadBlockedOnAFileIsStuckThoughOthersRun) {
  const std::string fifo =
      std::filesystem::canonical(testing::TempDir()) / ("wring-fifo-" + std::to_string(getpid()));
  ASSERT_EQ(mkfifo(fifo.c_str(), S_IRWXU), 0);
  const std::jthread busy = keep_busy();
  const std::jthread reader([&] {
    const int file = open(fifo.c_str(), O_RDONLY);
    char byte = 0;
    EXPECT_EQ(read(file, &byte, 1), 0);
    close(file);
  });
  EXPECT_EQ(verdict(), "blocked on " + fifo) << "in opening it";
  const int writer = open(fifo.c_str(), O_WRONLY);
  EXPECT_EQ(verdict(), "blocked on " + fifo) << "in reading it";
  close(writer);
  std::filesystem::remove(fifo);
}

TEST(ThreadWatch, ALibrarysThreadMayWaitOnAPipe) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  const std::jthread busy = keep_busy();
  const std::jthread listener([&] {
    char byte = 0;
    EXPECT_EQ(read(ends[0], &byte, 1), 0);
    close(ends[0]);
  });
  EXPECT_EQ(verdict(), "healthy");
  close(ends[1]);
}

}  // namespace
}  // namespace wring
