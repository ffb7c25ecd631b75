#include "coordinator/checkpoint/interrupt.h"

#include <csignal>

namespace wring {

void defer_interrupts() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGUSR1);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

void let_interrupts_end_programs(bool ends) { std::signal(SIGUSR1, ends ? SIG_DFL : SIG_IGN); }

bool is_interrupted() {
  sigset_t pending;
  sigpending(&pending);
  return sigismember(&pending, SIGUSR1) == 1;
}

}  // namespace wring
