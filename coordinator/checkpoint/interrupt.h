#pragma once

namespace wring {

// Keeps SIGUSR1 pending instead of delivered, so that it interrupts no system call. Call it before
// any thread is started.
void defer_interrupts();

// Whether SIGUSR1 ends the programs that wring starts from now on. Otherwise they ignore it.
void let_interrupts_end_programs(bool ends);

// Whether SIGUSR1 has come.
bool is_interrupted();

}  // namespace wring
