#include "coordinator/commands.h"
#include "worker/comm/cores.h"

int main(int argc, char** argv) {
  wring::restart_with_brief_spinning(argv);
  return static_cast<int>(wring::run_command_line(argc, argv));
}
