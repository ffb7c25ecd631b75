#include "quant/effect/ladder.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

namespace wring {
namespace {

// A chain of layers, each of which rounds its result, with effects that span twelve decades.
Diagnosed random_chain(uint64_t seed) {
  std::mt19937_64 random(seed);
  std::uniform_real_distribution<double> unit;
  Diagnosed chain;
  const int layers = 2 + static_cast<int>(random() % 12);
  for (int layer = 0; layer < layers; ++layer) {
    const std::string name = std::to_string(layer);
    chain.layers[name].given.weight_bits = random() % 4 == 0;
    chain.work[name] = chain.weights[name] = 1.0 / layers;
    if (random() % 8 == 0) chain.pinned.insert(name);
    chain.sites.push_back({.tensor = "x" + name,
                           .readers = {name},
                           .maker = layer > 0 ? std::to_string(layer - 1) : "",
                           .quantizers = {{0, {.codes = {0, 255}}}}});
    chain.sites.push_back({.readers = {name}, .quantizers = {{1, {.codes = {-64, 64}}}}});
  }
  while (chain.effects.size() < chain.sites.size()) {
    const double noise = std::pow(10, -12 * unit(random));
    chain.effects.push_back({noise, 2 * noise});
  }
  return chain;
}

TEST(Ladder, EachRungTakesNoiseAwayAndObeysTheUser) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    const Diagnosed chain = random_chain(seed);
    const Ladder ladder(chain, find_target("onnxruntime"), {});
    for (size_t count = 1; count <= ladder.size(); ++count) {
      EXPECT_LE(ladder.noise(count), ladder.noise(count - 1) * (1 + 1e-6));
      EXPECT_GT(ladder.cost(count), ladder.cost(count - 1));
    }
    const std::map<std::string, Fineness> top = ladder.precisions(ladder.size());
    for (const auto& [name, settings] : chain.layers) {
      if (chain.pinned.contains(name)) {
        EXPECT_FALSE(top.contains(name));
      } else if (!settings.given.weight_bits) {
        EXPECT_EQ(top.at(name), Fineness::kFloat);
      } else if (top.contains(name)) {
        EXPECT_EQ(top.at(name), Fineness::kFloatActivations);
      }
    }
  }
}

TEST(Ladder, ABudgetKeepsItsShareOfFloatsAndOneProduct) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    const Diagnosed chain = random_chain(seed);
    const double most = static_cast<double>(seed % 5) / 4;
    const Ladder ladder(chain, find_target("onnxruntime"), {true, most, true});
    double share = 0;
    for (const auto& [name, precision] : ladder.precisions(ladder.size())) {
      share += precision >= Fineness::kFloatActivations ? chain.work.at(name) : 0;
    }
    EXPECT_LE(share, most + 1e-6);
    EXPECT_LT(share, 1 - 1e-6);
    EXPECT_TRUE(most < 0.5 || share > 0);
  }
}

TEST(Ladder, TheMostHarmfulTensorComesFirstWithBothOfItsLayers) {
  Diagnosed chain = random_chain(1);
  chain.pinned.clear();
  chain.effects[2].noise = 1000;
  const std::map<std::string, Fineness> both{{"0", Fineness::kFloatActivations},
                                             {"1", Fineness::kFloatActivations}};
  EXPECT_EQ(Ladder(chain, find_target("onnxruntime"), {}).precisions(1), both);
}

}  // namespace
}  // namespace wring
