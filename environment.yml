# The toolchain and libraries that launch/build installs into .env/.
name: wring
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx_linux-64=15
  - cmake
  - ninja
  - ccache
  - pkg-config
  - onednn=3.13=omp*
  - libonnx=1.22
  - libprotobuf
  - openmpi=5
  - yaml-cpp
  - spdlog
  - gtest
  - gmock
  - cli11
  - nlohmann_json
  - libjpeg-turbo
  - libpng
  - libwebp-base
  - libtiff
  - leptonica
  - libexif
  - zlib
  - libzip
  - libiconv
  - pcre2
  - libutf8proc
  - eigen
  - libhwy
  - xxhash
  - cereal
  - indicators
