add_library(wring_warnings INTERFACE)
# Leaving members of an aggregate at their defaults is how options are passed here. GCC takes the
# files of a batch for headers, where it would be wrong to hold a member of a file-local type.
target_compile_options(wring_warnings INTERFACE
  -Wall -Wextra -Wno-missing-field-initializers $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>
  $<$<BOOL:${WRING_WERROR}>:-Werror>)

# wring_layer(<folder> [USES <folder>...] [PARTS <sub-folder>...]
#   [PUBLIC <library>...] [PRIVATE <library>...])
# Builds a folder's sources into a library named after it: core/graph becomes core_graph.
# tests/e2e/test_layers.py holds the includes to USES and PARTS.
# Sources in an nvidia/ folder need CUDA; in a build without it, without_cuda.cpp stands in.
function(wring_layer folder)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "" "USES;PARTS;PUBLIC;PRIVATE")
  string(REPLACE "/" "_" target ${folder})
  string(REPLACE "/" "_" used_targets "${layer_USES}")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/main\\.cpp$")
  file(GLOB_RECURSE with_cuda ${folder}/*/nvidia/*.cpp ${folder}/nvidia/*.cpp)
  if(WRING_HAS_CUDA AND with_cuda)
    list(FILTER sources EXCLUDE REGEX "/without_cuda\\.cpp$")
    list(APPEND layer_PRIVATE cuda_kernels)
    wring_use_cuda(${with_cuda})
  elseif(with_cuda)
    list(REMOVE_ITEM sources ${with_cuda})
  endif()

  add_library(${target} STATIC ${sources})
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(${target}
    PUBLIC ${used_targets} ${layer_PUBLIC} PRIVATE ${layer_PRIVATE} wring_warnings)
  # A fused multiply-add would round quantizers differently from one CPU or device to the next.
  target_compile_options(${target} PRIVATE -ffp-contract=off)
  set_property(GLOBAL APPEND PROPERTY WRING_LAYERS ${folder})
endfunction()
