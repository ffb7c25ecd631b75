# What `cmake --install` and CPack deliver, in four components:
#   program      wring, its launchers, the quickstart, the recipe schema and the manual; installed by default
#   runtime      the toolchain's libraries and mpirun, with which the prefix needs only glibc
#   onnxruntime  ONNX Runtime's library, without which results are only simulated
#   checks       check-gpu, and what that runs
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME program)
set(CMAKE_INSTALL_MESSAGE NEVER)

set_target_properties(wring PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS wring DESTINATION bin)
install(DIRECTORY configs/quickstart DESTINATION share/wring)
install(DIRECTORY docs DESTINATION share/doc/wring)
install(FILES README.md DESTINATION share/doc/wring)
install(CODE [[
  execute_process(COMMAND $<TARGET_FILE:wring> schema
    OUTPUT_FILE $<TARGET_FILE_DIR:wring>/recipe.schema.json COMMAND_ERROR_IS_FATAL ANY)]])
install(FILES $<TARGET_FILE_DIR:wring>/recipe.schema.json DESTINATION share/wring)
install(PROGRAMS launch/hosts launch/slurm launch/slurm-job launch/slurm-rank
  DESTINATION share/wring/launch)
file(WRITE ${PROJECT_BINARY_DIR}/mpirun-of-build "${MPIEXEC_EXECUTABLE}\n")
install(FILES launch/programs.sh ${PROJECT_BINARY_DIR}/mpirun-of-build
  DESTINATION share/wring/launch)
install(CODE [[
  foreach(launcher hosts slurm)
    file(CREATE_LINK ../share/wring/launch/${launcher}
      "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/bin/wring-${launcher}" SYMBOLIC)
  endforeach()]])
set(packaged program)

# A site's own MPI is never copied: only the environment that launch/build makes.
cmake_path(GET CMAKE_CXX_COMPILER PARENT_PATH compiler_folder)
file(REAL_PATH ${compiler_folder}/.. toolchain)
if(EXISTS ${toolchain}/wring-installed)
  list(APPEND packaged runtime onnxruntime)
  foreach(component runtime onnxruntime checks)
    install(CODE "
      set(source \"${PROJECT_SOURCE_DIR}\")
      set(build \"${PROJECT_BINARY_DIR}\")
      set(toolchain \"${toolchain}\")
      set(compiler \"${CMAKE_CXX_COMPILER}\")
      set(strip \"${CMAKE_STRIP}\")
      include(\"${CMAKE_CURRENT_LIST_DIR}/bundle.cmake\")
      bundle_${component}()" COMPONENT ${component} EXCLUDE_FROM_ALL)
  endforeach()
endif()

set(CPACK_GENERATOR TXZ)
set(CPACK_PACKAGE_FILE_NAME wring)
set(CPACK_THREADS 0)
foreach(component IN LISTS packaged)
  list(APPEND CPACK_INSTALL_CMAKE_PROJECTS ${PROJECT_BINARY_DIR} wring ${component} /)
endforeach()
include(CPack)
