#pragma once

#include <gtest/gtest.h>

#include <string>

#include "core/tensor/device.h"

namespace wring::test {

// The CUDA device without a GPU. It runs the kernels' bodies on the host, in shuffled order. Its
// memory starts poisoned, is fenced, and faults if the host touches it, and its kernels refuse the
// host's. It cannot show faults in streams, in the histogram's atomics or in the libraries' calls.
Device& emulated_gpu();

// How often the host has read its memory. On a GPU, each time waits for all the work before it.
int64_t emulated_downloads();

// A suite that derives from this runs on every device, once named in WRING_TEST_ON_DEVICES. Without
// a GPU, its `cuda` cases are skipped.
class DeviceTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;
  static Device& device();
};

#define WRING_TEST_ON_DEVICES(Suite)                                                   \
  INSTANTIATE_TEST_SUITE_P(Devices, Suite, testing::Values("cpu", "emulated", "cuda"), \
                           [](const auto& test) { return test.param; })

}  // namespace wring::test
