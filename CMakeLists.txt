cmake_minimum_required(VERSION 3.24)
project(wring VERSION 0.1.0 LANGUAGES CXX)

option(WRING_CUDA "Build the CUDA device, if the toolkit is found" ON)
option(WRING_TESTS "Build the C++ tests" ON)
option(WRING_WERROR "Treat warnings in the source as errors" OFF)
set(WRING_SANITIZER "" CACHE STRING "address, which includes undefined behaviour, or thread")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
# Most of a file's time goes on the headers and templates that it shares with its neighbours.
option(CMAKE_UNITY_BUILD "Compile a layer's files in batches" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 10 CACHE STRING "Files in a batch, or 0 for a whole layer")

find_package(cereal REQUIRED)
find_package(CLI11 REQUIRED)
find_package(dnnl 3.1 REQUIRED)
find_package(Eigen3 REQUIRED)
find_package(fmt REQUIRED)
find_package(hwy REQUIRED)
find_package(indicators REQUIRED)
find_package(JPEG REQUIRED)
find_package(MPI REQUIRED COMPONENTS CXX)
find_package(nlohmann_json REQUIRED)
find_package(OpenMP REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(PNG REQUIRED)
find_package(Protobuf CONFIG REQUIRED)
find_package(ONNX REQUIRED)
find_package(spdlog REQUIRED)
find_package(Threads REQUIRED)
find_package(TIFF 4.5 REQUIRED)
find_package(yaml-cpp REQUIRED)
find_package(ZLIB REQUIRED)
pkg_check_modules(leptonica REQUIRED IMPORTED_TARGET lept)
pkg_check_modules(libexif REQUIRED IMPORTED_TARGET libexif)
pkg_check_modules(libwebp REQUIRED IMPORTED_TARGET libwebpdemux libwebp)
pkg_check_modules(libzip REQUIRED IMPORTED_TARGET libzip)
pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET libpcre2-8>=10.40)
pkg_check_modules(sndfile REQUIRED IMPORTED_TARGET sndfile>=1.1)
pkg_check_modules(soxr REQUIRED IMPORTED_TARGET soxr)
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
# glibc has iconv too, but where there is a libiconv, its header is the one that is found.
find_library(WRING_ICONV iconv)

include(cmake/sanitizer.cmake)
include(cmake/cuda.cmake)
include(cmake/layers.cmake)

add_library(paddle_proto STATIC)
protobuf_generate(TARGET paddle_proto PROTOS core/files/paddle/program.proto APPEND_PATH)
target_include_directories(paddle_proto SYSTEM PUBLIC ${PROJECT_BINARY_DIR})
target_link_libraries(paddle_proto PUBLIC protobuf::libprotobuf)
set_target_properties(paddle_proto PROPERTIES UNITY_BUILD OFF)

# Lowest first. A folder may include only the folders that it USES, and theirs. Within it, each
# of its PARTS may include only those before it; `.` stands for its own headers.
wring_layer(core/base PUBLIC cereal::cereal fmt::fmt PRIVATE spdlog::spdlog PkgConfig::xxhash)
wring_layer(core/tensor USES core/base PRIVATE DNNL::dnnl Eigen3::Eigen hwy::hwy OpenMP::OpenMP_CXX)
wring_layer(core/settings USES core/base PRIVATE nlohmann_json::nlohmann_json yaml-cpp::yaml-cpp)
wring_layer(core/text USES core/base
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::pcre2 PkgConfig::utf8proc)
wring_layer(core/signal USES core/base PRIVATE Eigen3::Eigen)
wring_layer(core/graph USES core/tensor)
wring_layer(core/files USES core/graph core/text
  PRIVATE nlohmann_json::nlohmann_json ONNX::onnx ONNX::onnx_proto paddle_proto)
wring_layer(core/data USES core/tensor core/text core/signal
  PRIVATE JPEG::JPEG PNG::PNG TIFF::TIFF PkgConfig::leptonica PkgConfig::libexif PkgConfig::libwebp
  PkgConfig::sndfile PkgConfig::soxr
  ZLIB::ZLIB PkgConfig::libzip nlohmann_json::nlohmann_json $<$<BOOL:${WRING_ICONV}>:${WRING_ICONV}>)
wring_layer(core/stats USES core/tensor core/signal PRIVATE PkgConfig::utf8proc)
wring_layer(core/runtime USES core/files)
wring_layer(core/onnxruntime USES core/files PRIVATE nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
wring_layer(quant USES core/runtime core/stats
  PARTS formats . place calibrate transform round pack lower tables qat ptq effect PRIVATE hwy::hwy)
wring_layer(prune USES core/runtime core/stats)
wring_layer(distill USES core/runtime)
wring_layer(search USES core/base)
wring_layer(worker USES core/runtime core/data core/stats
  PARTS comm pass . train PRIVATE MPI::MPI_CXX Threads::Threads)
wring_layer(compression USES distill prune quant search worker core/settings
  PARTS . effect layerwise quantize language train prune search PRIVATE nlohmann_json::nlohmann_json)
wring_layer(coordinator USES compression core/onnxruntime
  PARTS . output recipe verdict runtime report job checkpoint bench init cli
  PRIVATE CLI11::CLI11 indicators::indicators nlohmann_json::nlohmann_json spdlog::spdlog
  yaml-cpp::yaml-cpp)

# The build reads only ONNX Runtime's header. Its library is loaded if it is there.
find_path(WRING_ONNXRUNTIME_HEADERS onnxruntime_c_api.h
  PATH_SUFFIXES onnxruntime onnxruntime/core/session)
if(WRING_ONNXRUNTIME_HEADERS)
  target_include_directories(core_onnxruntime SYSTEM PRIVATE ${WRING_ONNXRUNTIME_HEADERS})
  set_source_files_properties(core/onnxruntime/without_header.cpp PROPERTIES HEADER_FILE_ONLY ON)
else()
  message(NOTICE "ONNX Runtime's header is not found, so results will only be simulated.")
  set_source_files_properties(core/onnxruntime/session.cpp PROPERTIES HEADER_FILE_ONLY ON)
endif()

# These let the compiler vectorize selects, square roots and rounding; no result changes.
set_source_files_properties(core/tensor/cpu/vector_loops.cpp PROPERTIES
  COMPILE_OPTIONS "-O3;-fno-trapping-math;-fno-math-errno")

# These layers only direct the work, so a quicker build costs them nothing.
foreach(layer compression coordinator)
  target_compile_options(${layer} PRIVATE $<$<AND:$<CONFIG:Release>,$<STREQUAL:${WRING_SANITIZER},>>:-O1>)
endforeach()

# These configure Highway or Eigen by macros, which must not meet another file's.
set_source_files_properties(core/tensor/cpu/histogram.cpp core/tensor/cpu/winograd_tiles.cpp
  core/tensor/cpu/strip_rounding.cpp core/tensor/linear_algebra.cpp quant/pack/codebook_rounding.cpp
  quant/pack/codebook_search.cpp
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# Leptonica declares many short names of its own.
set_source_files_properties(core/data/codecs/bmp.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

target_compile_definitions(coordinator PRIVATE WRING_VERSION="${PROJECT_VERSION}")
target_compile_definitions(worker PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)

add_executable(wring coordinator/main.cpp)
target_link_libraries(wring PRIVATE coordinator wring_warnings)

if(WRING_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

include(cmake/install.cmake)
