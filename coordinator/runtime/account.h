#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// What a run has found out by running its models in ONNX Runtime.
namespace wring {

struct ModelSpeed {
  double latency_seconds = 0;  // of one sample; or of a batch, if the model takes no less
  double samples_per_second = 0;
};

struct Speeds {
  std::optional<ModelSpeed> baseline;  // absent if the runtime cannot hold the original
  ModelSpeed compressed;
  int threads = 1;
  int64_t batch_size = 1;  // of `samples_per_second`
};

// How the runtime computed a convolution, a matrix product or a recurrent layer.
struct LayerKernel {
  std::string name;  // the runtime's own, if it has merged the layer with other nodes
  std::string kernel;
  bool is_integer = false;
};

// The result's SQNR on the same few samples, both ways.
struct SimulationCheck {
  int64_t samples = 0;
  double simulated_db = 0;
  double measured_db = 0;
  bool has_gap = false;  // beyond chance, and at an SQNR where it matters
};

struct RuntimeAccount {
  std::string version;             // empty if it ran nothing
  std::string why_simulated;       // empty if the metrics are the runtime's, or there are none
  std::string fault;               // a sentence, if it fails on the result but not on the original
  int64_t layers_fused_ahead = 0;  // see fuse_as_newer_releases()
  std::optional<Speeds> speeds;
  std::vector<LayerKernel> layers;  // of the result
  std::optional<SimulationCheck> check;
};

}  // namespace wring
