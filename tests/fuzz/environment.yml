# The compiler that launch/fuzz installs into .env-fuzz/. Its C++ library is the build's.
name: wring-fuzz
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clangxx=21
  - compiler-rt=21
  - llvm-tools=21
  - libstdcxx-devel_linux-64=15
  - gxx_impl_linux-64=15
