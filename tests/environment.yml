# The oracles that launch/test installs into .env-test/. wring itself needs no Python.
name: wring-test
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
