#pragma once

namespace wring {

// Keeps SIGUSR1 pending instead of delivered, so that it interrupts no system call, and ends none
// of the programs that wring starts. Call it before any thread is started.
void defer_interrupts();

// Whether SIGUSR1 has come.
bool is_interrupted();

}  // namespace wring
