#include "core/files/huggingface/folder_writer.h"

#include <gmock/gmock.h>

#include <cstdlib>
#include <fstream>
#include <numeric>

#include "core/files/huggingface/config.h"
#include "core/files/huggingface/folder.h"
#include "core/tensor/math.h"

namespace wring::huggingface {
namespace {

// Its weights have two types, and sizes that would leave the wider unaligned.
void write_seeded_folder(const std::filesystem::path& folder) {
  const Json config{{"model_type", "llama"},   {"vocab_size", 101},      {"hidden_size", 7},
                    {"intermediate_size", 9},  {"num_hidden_layers", 3}, {"head_dim", 4},
                    {"num_attention_heads", 1}};
  std::ofstream(folder / kConfigFile) << config;
  std::vector<TensorToStore> tensors;
  for_each_weight(describe(config).model, [&](const language::Weight& weight) {
    const DType dtype = tensors.size() % 2 == 0 ? DType::kBFloat16 : DType::kFloat32;
    const auto make = [shape = weight.shape, seed = tensors.size()] {
      return random_uniform(shape, seed);
    };
    tensors.push_back({weight.name, weight.shape, dtype, make});
  });
  std::ofstream weights(folder / kWeightsFile, std::ios::binary);
  write_safetensors(weights, tensors);
}

TEST(FolderWriter, ShardsHoldEveryWeightWithinTheirLimit) {
  std::string name = testing::TempDir() + "wring-XXXXXX";
  const std::filesystem::path source = mkdtemp(name.data());
  write_seeded_folder(source);
  const language::LanguageModel model = read_folder(source);

  for (const int64_t limit : {1, 700, 3000}) {
    const std::filesystem::path folder = source / std::to_string(limit);
    std::filesystem::create_directory(folder);
    const FolderWriter writer(model, source, limit);
    const std::vector<std::filesystem::path> written = writer.write(folder);
    EXPECT_THAT(folder_files(folder), testing::UnorderedElementsAreArray(written));
    for (const auto& file : written) {
      EXPECT_THAT(writer.claimed_names(), testing::Contains(file.filename().string()));
    }

    const Json index = read_json(folder / kIndexFile);
    std::map<std::string, std::vector<int64_t>> sizes;
    int64_t total = 0;
    for (const auto& [weight, values] : read_folder(folder).weights) {
      EXPECT_EQ(values.dtype(), model.weights.at(weight).dtype());
      EXPECT_EQ(values.to_vector<float>(), model.weights.at(weight).to_vector<float>());
      sizes[index["weight_map"][weight].get<std::string>()].push_back(values.byte_count());
      total += values.byte_count();
    }
    EXPECT_EQ(index["metadata"]["total_size"], total);
    EXPECT_EQ(index["metadata"]["total_parameters"], count_weights(model.architecture));
    for (const auto& [shard, own] : sizes) {
      EXPECT_TRUE(own.size() == 1 || std::reduce(own.begin(), own.end()) <= limit) << shard;
    }
  }
  std::filesystem::remove_all(source);
}

}  // namespace
}  // namespace wring::huggingface
