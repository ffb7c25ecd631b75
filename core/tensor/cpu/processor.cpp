#include "core/tensor/cpu/processor.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <cstring>
#include <vector>

#ifdef __x86_64__
#include <cpuid.h>
#else
#include <unistd.h>
#endif

namespace wring::cpu {

#ifdef __x86_64__

namespace {

// All zero for a leaf that the processor lacks.
struct CpuidLeaf {
  explicit CpuidLeaf(unsigned leaf, unsigned index = 0) {
    __get_cpuid_count(leaf, index, &a, &b, &c, &d);
  }
  unsigned a = 0;
  unsigned b = 0;
  unsigned c = 0;
  unsigned d = 0;
};

unsigned bit_field(unsigned word, unsigned first, unsigned count) {
  return (word >> first) & ((1U << count) - 1);
}

std::string processor_model() {
  const CpuidLeaf maker(0);
  const std::array letters{maker.b, maker.d, maker.c};
  std::string vendor(sizeof(letters), ' ');
  std::memcpy(vendor.data(), letters.data(), sizeof(letters));
  const unsigned signature = CpuidLeaf(1).a;
  return fmt::format("{} family {} model {}", vendor,
                     bit_field(signature, 8, 4) + bit_field(signature, 20, 8),
                     bit_field(signature, 4, 4) + 16 * bit_field(signature, 16, 4));
}

// oneDNN takes a core's share of each, so it matters among how many a cache is divided.
std::vector<std::string> data_caches(unsigned leaf) {
  constexpr unsigned kMostCaches = 8;
  constexpr unsigned kInstructionCache = 2;
  std::vector<std::string> caches;
  for (unsigned index = 0; index < kMostCaches; ++index) {
    const CpuidLeaf cache(leaf, index);
    const unsigned kind = bit_field(cache.a, 0, 5);
    if (kind == 0) break;
    if (kind == kInstructionCache) continue;
    const size_t bytes = size_t{bit_field(cache.b, 22, 10) + 1} * (bit_field(cache.b, 12, 10) + 1) *
                         (bit_field(cache.b, 0, 12) + 1) * (cache.c + 1);
    const unsigned threads = bit_field(cache.a, 14, 12) + 1;
    caches.push_back(fmt::format("L{} {} KiB{}", bit_field(cache.a, 5, 3), bytes / 1024,
                                 threads == 1 ? "" : fmt::format(" for {} threads", threads)));
  }
  return caches;
}

}  // namespace

// From the instruction that oneDNN asks, since a container or an emulator may show another
// processor in /sys.
std::string describe_processor() {
  constexpr unsigned kIntelsLeaf = 4;
  constexpr unsigned kAmdsLeaf = 0x8000'001D;
  std::vector<std::string> parts = data_caches(kIntelsLeaf);
  if (parts.empty()) parts = data_caches(kAmdsLeaf);
  parts.insert(parts.begin(), processor_model());
  return fmt::to_string(fmt::join(parts, ", "));
}

#else

std::string describe_processor() {
  return fmt::format("L1 {} KiB, L2 {} KiB, L3 {} KiB", sysconf(_SC_LEVEL1_DCACHE_SIZE) / 1024,
                     sysconf(_SC_LEVEL2_CACHE_SIZE) / 1024, sysconf(_SC_LEVEL3_CACHE_SIZE) / 1024);
}

#endif

}  // namespace wring::cpu
