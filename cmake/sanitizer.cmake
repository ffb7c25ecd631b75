# Instruments everything for WRING_SANITIZER. launch/sanitize runs the tests on such a build.
if(NOT WRING_SANITIZER)
  return()
endif()

string(REPLACE address address,undefined,float-cast-overflow checks ${WRING_SANITIZER})
# -w, because instrumented code sets off GCC's flow warnings falsely. The ordinary build has them.
add_compile_options(-fsanitize=${checks} -fno-sanitize-recover=all -g1 -w)
# Optimizing instrumented code doubles the build, and pays only for the arithmetic.
add_compile_options($<IF:$<STREQUAL:$<TARGET_PROPERTY:NAME>,core_tensor>,-O1,-O0>)
add_compile_definitions(_GLIBCXX_ASSERTIONS)
if(WRING_SANITIZER STREQUAL thread)
  set(uses_protobuf "$<IN_LIST:$<TARGET_PROPERTY:NAME>,core_graph;core_runtime_test;paddle_proto>")
  add_compile_options(
    "$<${uses_protobuf}:-include${PROJECT_SOURCE_DIR}/tests/sanitizers/plain_protobuf.h>")
endif()
# Relocating the checks' tables would take a second of every start.
add_link_options(-fsanitize=${checks} -no-pie)
set(WRING_CUDA OFF)
