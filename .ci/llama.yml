# llama.cpp, which .ci/run installs into .env-llama/ for the tests that load GGUF files in it.
name: wring-llama
channels:
  - conda-forge
  - nodefaults
dependencies:
  - llama.cpp=9222=cpu_*
