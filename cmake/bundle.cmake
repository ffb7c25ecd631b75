# Runs while installing; install.cmake sets `source`, `build`, `toolchain`, `compiler` and `strip`.

# Installs a stripped copy of a binary, under the name that it is asked for by.
function(add_binary file folder)
  cmake_path(GET file FILENAME name)
  file(REAL_PATH "${file}" real)
  file(INSTALL "${real}" DESTINATION "${CMAKE_INSTALL_PREFIX}/${folder}" RENAME "${name}"
    TYPE PROGRAM MESSAGE_NEVER)
  set(installed "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/${folder}/${name}")
  execute_process(COMMAND "${strip}" --strip-unneeded "${installed}" COMMAND_ERROR_IS_FATAL ANY)
  # The toolchain's own programs already look for their libraries in ../lib alone. An install rule
  # would not do for ours: it keeps the search path that conda's compiler adds.
  cmake_path(IS_PREFIX build "${file}" is_ours)
  if(is_ours)
    file(RPATH_SET FILE "${installed}" NEW_RPATH "$ORIGIN/../lib")
  endif()
endfunction()

# add_programs(<folder> <file>...) adds them, and those of their libraries that are the toolchain's.
function(add_programs folder)
  foreach(program IN LISTS ARGN)
    add_binary("${program}" ${folder})
  endforeach()
  execute_process(COMMAND ldd ${ARGN} OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "=> /[^\n]+ \\(" libraries "${listing}")
  list(TRANSFORM libraries REPLACE "^=> (.+) \\($" "\\1")
  list(REMOVE_DUPLICATES libraries)
  foreach(library IN LISTS libraries)
    file(REAL_PATH "${library}" real)
    cmake_path(IS_PREFIX toolchain "${real}" is_the_toolchains)
    if(is_the_toolchains)
      add_binary("${library}" lib)
    endif()
  endforeach()
endfunction()

function(add_files folder)
  file(INSTALL ${ARGN} DESTINATION "${CMAKE_INSTALL_PREFIX}/${folder}" USE_SOURCE_PERMISSIONS
    MESSAGE_NEVER)
endfunction()

# Open MPI's hwloc links libxml2, and that ICU, whose 32 MB of data it needs only for XML in
# encodings that iconv lacks. With no data, ICU gives an error for those.
function(empty_icu_data)
  file(GLOB library "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/lib/libicudata.so.*")
  if(NOT library MATCHES "(libicudata\\.so\\.([0-9]+))$")
    return()
  endif()
  file(WRITE "${build}/no_icu_data.cpp" "alignas(16) char icudt${CMAKE_MATCH_2}_dat[64];\n")
  execute_process(COMMAND "${compiler}" -shared -nostdlib -Wl,-soname,${CMAKE_MATCH_1}
    "${build}/no_icu_data.cpp" -o "${library}" COMMAND_ERROR_IS_FATAL ANY)
  file(RPATH_REMOVE FILE "${library}")
endfunction()

function(bundle_runtime)
  add_programs(bin "${build}/wring" "${toolchain}/bin/prterun" "${toolchain}/bin/prted")
  add_programs(libexec "${toolchain}/bin/mpirun")
  add_programs(lib/pmix "${toolchain}/lib/pmix/pmix_mca_pcompress_zlib.so")
  empty_icu_data()
  add_files(bin "${source}/launch/packed/mpirun")
  foreach(part openmpi pmix prte)
    add_files(etc "${toolchain}/etc/${part}-mca-params.conf")
    add_files(share "${toolchain}/share/${part}")
  endforeach()
  add_files(etc "${toolchain}/etc/prte.conf" "${toolchain}/etc/prte-default-hostfile")
  add_files(etc/ucx "${toolchain}/etc/ucx/ucx.conf")
  file(CREATE_LINK wring/quickstart "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/share/quickstart" SYMBOLIC)
endfunction()

# wring loads it by name, so ldd does not list it.
function(bundle_onnxruntime)
  add_programs(lib "${toolchain}/lib/libonnxruntime.so.1")
endfunction()

function(bundle_checks)
  add_programs(libexec "${build}/tests/core_tensor_test" "${build}/tests/core_graph_test"
    "${build}/tests/core_runtime_test" "${build}/tests/seeded_llama")
  empty_icu_data()
  add_files(bin "${source}/launch/packed/check-gpu")
  add_files(share/wring/quickstart "${source}/launch/packed/training.yaml"
    "${source}/launch/packed/language.yaml")
  add_files(share "${source}/bench/gpu.py" "${source}/bench/tensorrt_agreement.py")
  file(GLOB cases "${source}/.env-test/lib/python3*/site-packages/onnx/backend/test/data/node")
  list(PREPEND cases $ENV{WRING_ONNX_CASES})
  list(POP_FRONT cases found)
  if(IS_DIRECTORY "${found}")
    add_files(share/onnx-cases "${found}/")
  else()
    message(NOTICE "ONNX's operator cases are left out; launch/test installs them.")
  endif()
endfunction()
