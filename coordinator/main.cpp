#include "coordinator/commands.h"

int main(int argc, char** argv) { return static_cast<int>(wring::run_command_line(argc, argv)); }
