# Sets WRING_HAS_CUDA. If it is on, defines cuda_kernels, which holds all that nvcc compiles and
# brings the static CUDA runtime. No NVIDIA shared library is linked.
set(WRING_HAS_CUDA OFF)
if(NOT WRING_CUDA)
  return()
endif()

find_package(CUDAToolkit 12 QUIET)
find_path(WRING_CUDNN_INCLUDE cudnn_graph.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_path(WRING_NCCL_INCLUDE nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  message(STATUS "Building without CUDA: found no toolkit")
  return()
elseif(NOT WRING_CUDNN_INCLUDE OR NOT WRING_NCCL_INCLUDE)
  message(NOTICE "Building without CUDA: it needs the headers of cuDNN 9 and NCCL too")
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
if(NOT CMAKE_CUDA_HOST_COMPILER)
  set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
endif()
# Machine code for Hopper, and PTX that the driver compiles for any other GPU from Turing on.
set(CMAKE_CUDA_ARCHITECTURES "90-real;75-virtual" CACHE STRING "The GPUs to compile for")
if(NOT CMAKE_CUDA_COMPILER_LAUNCHER)
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()

# A toolkit that is older than the C++ compiler refuses it, which must not stop a CPU build.
execute_process(
  COMMAND ${CMAKE_CUDA_COMPILER} -ccbin ${CMAKE_CUDA_HOST_COMPILER} -std=c++20 -x cu -E /dev/null
  RESULT_VARIABLE nvcc_status OUTPUT_QUIET ERROR_VARIABLE nvcc_errors)
if(NOT nvcc_status EQUAL 0)
  message(NOTICE "Building without CUDA: nvcc fails with this C++ compiler:\n${nvcc_errors}")
  return()
endif()
enable_language(CUDA)
set(WRING_HAS_CUDA ON)

add_library(cuda_kernels STATIC core/tensor/cuda/nvidia/kernels.cu)
target_include_directories(cuda_kernels PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_features(cuda_kernels PRIVATE cuda_std_20)
# Without fused multiply-adds, quantizers round as they do on the CPU.
target_compile_options(cuda_kernels PRIVATE --fmad=false --expt-relaxed-constexpr
  $<$<BOOL:${WRING_WERROR}>:--Werror=all-warnings>)
set_target_properties(cuda_kernels PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_link_libraries(cuda_kernels PUBLIC $<LINK_ONLY:CUDA::cudart_static> ${CMAKE_DL_LIBS})

# wring_use_cuda(<source>...) lets C++ sources include NVIDIA's headers.
function(wring_use_cuda)
  set(folders ${CUDAToolkit_INCLUDE_DIRS} ${WRING_CUDNN_INCLUDE} ${WRING_NCCL_INCLUDE})
  list(TRANSFORM folders PREPEND -idirafter)
  string(JOIN " " architectures ${CMAKE_CUDA_ARCHITECTURES})
  set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS "${folders}"
    COMPILE_DEFINITIONS WRING_CUDA_ARCHITECTURES="${architectures}")
endfunction()
