#pragma once

namespace wring {

// Gives the system the host memory that is kept for reuse. For the start of long work whose tensors
// have other sizes than those before it.
void release_idle_memory();

// Drops the code that was generated for the shapes seen so far, of which each takes some 100 kB.
void forget_generated_kernels();

}  // namespace wring
