# The linters that .ci/run installs into .env-lint/.
name: wring-lint
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clang=22 # for clang-tidy's built-in headers
  - clang-tools=22
  - llvm-openmp
  - pip
  - python=3.12
  - shellcheck
