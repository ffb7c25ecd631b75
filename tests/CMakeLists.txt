find_package(GTest CONFIG REQUIRED)

# Tests spend their time in the libraries, so they are built for a quick compile.
add_compile_options(-O0)

# clang-tidy looks for its settings from the folder of a batch's file, which is in the build.
configure_file(.clang-tidy .clang-tidy COPYONLY)

# The devices that tests run on. The emulated GPU does real arithmetic, so it is optimized.
add_library(test_devices STATIC support/devices.cpp)
target_link_libraries(test_devices PUBLIC core_tensor GTest::gtest)
target_compile_options(test_devices PRIVATE -O1 -ffp-contract=off)

# One program for each layer, from tests/<folder>/*.cpp.
get_property(layers GLOBAL PROPERTY WRING_LAYERS)
foreach(folder IN LISTS layers)
  string(REPLACE "/" "_" layer ${folder})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(sources)
    add_executable(${layer}_test ${sources})
    target_link_libraries(${layer}_test PRIVATE ${layer} test_devices GTest::gmock GTest::gtest_main)
    add_test(NAME ${folder} COMMAND ${layer}_test --gtest_brief=1)
  endif()
endforeach()

# It writes its graphs in ONNX's text syntax.
target_link_libraries(core_graph_test PRIVATE core_files)

# It writes tokenizer.json files.
target_link_libraries(core_text_test PRIVATE nlohmann_json::nlohmann_json)

# It reads ONNX's test cases itself, to choose among them whether or not wring can load them.
target_link_libraries(core_runtime_test PRIVATE ONNX::onnx_proto protobuf::libprotobuf)

# The whole program on emulated GPUs. Its definitions keep those of the libraries from being linked,
# so those are compiled outside any batch.
set_source_files_properties(../core/tensor/cuda/without_cuda.cpp ../worker/comm/without_cuda.cpp
  DIRECTORY .. PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
add_executable(emulated_wring support/emulated_wring.cpp)
target_link_libraries(emulated_wring PRIVATE coordinator test_devices)

# Shows the end-to-end tests what a data set delivers.
add_executable(dump_batches support/dump_batches.cpp)
target_link_libraries(dump_batches PRIVATE core_data)

# Shows them a language model's logits and draws, a token at a time.
add_executable(step_tokens support/step_tokens.cpp)
target_link_libraries(step_tokens PRIVATE compression test_devices)

# Writes a language model of any size, for check-gpu and the benchmarks.
add_executable(seeded_llama support/seeded_llama.cpp)
target_link_libraries(seeded_llama PRIVATE core_base nlohmann_json::nlohmann_json)
target_compile_options(seeded_llama PRIVATE -O2)

# Cuts and masks the same random units of a model, for them to compare.
add_executable(cut_groups support/cut_groups.cpp)
target_link_libraries(cut_groups PRIVATE core_data prune nlohmann_json::nlohmann_json)

target_compile_definitions(coordinator_test PRIVATE WRING_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
