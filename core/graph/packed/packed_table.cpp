// ggml's types, as ggml-common.h declares their blocks. In a layout, i is a weight, or a
// codebook's entry, and j a group.
#include <algorithm>
#include <numeric>

#include "core/base/error.h"
#include "core/base/text.h"
#include "core/graph/packed/codebook.h"
#include "core/graph/packed/packed_format.h"

namespace wring {
namespace {

using Place = BitLayout::Place;

std::vector<float> counting(int bits, int lowest) {
  std::vector<float> levels(size_t{1} << bits);
  std::iota(levels.begin(), levels.end(), static_cast<float>(lowest));
  return levels;
}

std::vector<float> non_linear_levels() {
  return {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
}

// Each `run` of weights fills its bytes from the lowest bits, and then the next run begins.
auto in_runs(int start, int run, int bits) {
  const int bytes = run * bits / 8;
  return [=](int i) { return Place{start + i / run * bytes + i % bytes, i % run / bytes * bits}; };
}

// Neighbours share a byte.
auto side_by_side(int start, int bits) {
  return [=](int i) { return Place{start + i * bits / 8, i * bits % 8}; };
}

PackedFormat q8_0() {
  PackedFormat format{"q8_0", {.levels = counting(8, -128), .shuns_lowest = true}, 34};
  format.codes.add(0, 32, 8, side_by_side(2, 8)).as_signed_bytes();
  return format;
}

// A factor, one for offsets if the scheme has them, any fifth bits, and nibbles.
PackedFormat of_32_weights(const char* name, const BlockScheme& scheme) {
  const int factor_bytes = scheme.factor_type == FactorType::kPowerOfTwo ? 1 : 2;
  const int fifth_bits = factor_bytes * (scheme.has_offsets() ? 2 : 1);
  const int nibbles = fifth_bits + (scheme.code_bits() == 5 ? 4 : 0);
  PackedFormat format{name, scheme, nibbles + 16, 0, factor_bytes};
  format.codes.add(0, 32, 4, in_runs(nibbles, 32, 4));
  if (nibbles > fifth_bits) format.codes.add(0, 32, 1, side_by_side(fifth_bits, 1));
  return format;
}

PackedFormat iq4_xs() {
  PackedFormat format{
      "iq4_xs", {.levels = non_linear_levels(), .block = 256, .multiples = {-32, 31}}, 136};
  format.multiples.add(0, 8, 4, side_by_side(4, 4)).add(0, 8, 2, side_by_side(2, 2));
  format.codes.add(0, 256, 4, in_runs(8, 32, 4));
  return format;
}

PackedFormat q2_k() {
  const BlockScheme scheme{
      .levels = counting(2, 0), .group = 16, .block = 256, .multiples = {0, 15}, .offset_sign = -1};
  PackedFormat format{"q2_k", scheme, 84, 80, 82};
  format.multiples.add(0, 16, 4, [](int j) { return Place{j, 0}; });
  format.offset_multiples.add(0, 16, 4, [](int j) { return Place{j, 4}; });
  format.codes.add(0, 256, 2, in_runs(16, 128, 2));
  return format;
}

PackedFormat q3_k() {
  const BlockScheme scheme{
      .levels = counting(3, -4), .group = 16, .block = 256, .multiples = {-32, 31}};
  PackedFormat format{"q3_k", scheme, 110, 108};
  format.multiples.add(0, 16, 4, in_runs(96, 16, 4)).add(0, 16, 2, in_runs(104, 16, 2));
  format.codes.add(0, 256, 2, in_runs(32, 128, 2)).add(0, 256, 1, in_runs(0, 256, 1));
  return format;
}

// Q4_K and Q5_K.
PackedFormat with_six_bit_minimums(const char* name, int bits) {
  const BlockScheme scheme{
      .levels = counting(bits, 0), .block = 256, .multiples = {0, 63}, .offset_sign = -1};
  const int nibbles = bits == 5 ? 48 : 16;
  PackedFormat format{name, scheme, nibbles + 128, 0, 2};
  // The first four have a byte each. The others take its spare bits, and a nibble further on.
  const auto place = [](BitLayout& layout, int start, int shift) {
    layout.add(0, 4, 6, [=](int j) { return Place{start + j, 0}; })
        .add(4, 8, 4, [=](int j) { return Place{8 + j, shift}; })
        .add(4, 8, 2, [=](int j) { return Place{start + j - 4, 6}; });
  };
  place(format.multiples, 4, 0);
  place(format.offset_multiples, 8, 4);
  format.codes.add(0, 256, 4, in_runs(nibbles, 64, 4));
  if (bits == 5) format.codes.add(0, 256, 1, in_runs(16, 256, 1));
  return format;
}

PackedFormat q6_k() {
  const BlockScheme scheme{
      .levels = counting(6, -32), .group = 16, .block = 256, .multiples = {-128, 127}};
  PackedFormat format{"q6_k", scheme, 210, 208};
  format.multiples.add(0, 16, 8, side_by_side(192, 8)).as_signed_bytes();
  format.codes.add(0, 256, 4, in_runs(0, 128, 4)).add(0, 256, 2, in_runs(128, 128, 2));
  return format;
}

// Multiples are odd, and stored in a nibble.
PackedFormat with_codebook(const char* name, const Codebook& codebook, int64_t group, int bytes) {
  const BlockScheme scheme{.levels = codebook.levels(),
                           .group = group,
                           .block = 256,
                           .multiples = {1, 31},
                           .multiple_step = 2,
                           .codebook = &codebook};
  return {name, scheme, bytes};
}

// Each group of 32 has a word of four times seven signs, and then its multiple.
void add_words_of_signs(PackedFormat& format, int start, int stride) {
  for (int set = 0; set < 32; ++set) {
    const int bit = 8 * (start + set / 4 * stride) + set % 4 * 7;
    const int in_first_byte = std::min(7, 8 - bit % 8);
    format.signs.add(set, set + 1, in_first_byte, [=](int) { return Place{bit / 8, bit % 8}; });
    if (in_first_byte == 7) continue;
    format.signs.add(set, set + 1, 7 - in_first_byte, [=](int) { return Place{bit / 8 + 1, 0}; });
  }
  format.multiples.add(0, 8, 4, [=](int j) { return Place{start + j * stride + 3, 4}; });
}

PackedFormat iq2_xxs() {
  PackedFormat format = with_codebook("iq2_xxs", iq2_xxs_codebook(), 32, 66);
  format.codes.add(0, 32, 8, [](int i) { return Place{2 + i / 4 * 8 + i % 4, 0}; });
  add_words_of_signs(format, 6, 8);
  return format;
}

PackedFormat iq2_xs() {
  PackedFormat format = with_codebook("iq2_xs", iq2_xs_codebook(), 16, 74);
  format.codes.add(0, 32, 8, [](int i) { return Place{2 + 2 * i, 0}; });
  format.high_bytes.add(0, 32, 1, [](int i) { return Place{3 + 2 * i, 0}; });
  format.signs.add(0, 32, 7, [](int i) { return Place{3 + 2 * i, 1}; });
  format.multiples.add(0, 16, 4, side_by_side(66, 4));
  return format;
}

PackedFormat iq2_s() {
  PackedFormat format = with_codebook("iq2_s", iq2_s_codebook(), 16, 82);
  format.codes.add(0, 32, 8, side_by_side(2, 8));
  format.signs.add(0, 32, 8, side_by_side(34, 8));
  format.high_bytes.add(0, 32, 2, side_by_side(66, 2));
  format.multiples.add(0, 16, 4, side_by_side(74, 4));
  return format;
}

PackedFormat iq3_xxs() {
  PackedFormat format = with_codebook("iq3_xxs", iq3_xxs_codebook(), 32, 98);
  format.codes.add(0, 64, 8, side_by_side(2, 8));
  add_words_of_signs(format, 66, 4);
  return format;
}

PackedFormat iq3_s() {
  PackedFormat format = with_codebook("iq3_s", iq3_s_codebook(), 32, 110);
  format.codes.add(0, 64, 8, side_by_side(2, 8));
  format.high_bytes.add(0, 64, 1, side_by_side(66, 1));
  format.signs.add(0, 32, 8, side_by_side(74, 8));
  format.multiples.add(0, 8, 4, side_by_side(106, 4));
  return format;
}

std::vector<PackedFormat> ggml_formats() {
  return {
      iq2_xxs(),
      iq2_xs(),
      iq2_s(),
      q2_k(),
      iq3_xxs(),
      iq3_s(),
      q3_k(),
      iq4_xs(),
      of_32_weights("mxfp4",
                    {.levels = {0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6},
                     .factor_type = FactorType::kPowerOfTwo,
                     .element = DType::kFloat4}),
      with_six_bit_minimums("q4_k", 4),
      of_32_weights("iq4_nl", {.levels = non_linear_levels()}),
      of_32_weights("q4_0", {.levels = counting(4, -8)}),
      of_32_weights("q4_1", {.levels = counting(4, 0), .offset_sign = 1}),
      with_six_bit_minimums("q5_k", 5),
      of_32_weights("q5_0", {.levels = counting(5, -16)}),
      of_32_weights("q5_1", {.levels = counting(5, 0), .offset_sign = 1}),
      q6_k(),
      q8_0(),
  };
}

}  // namespace

const std::vector<PackedFormat>& packed_formats() {
  static const std::vector<PackedFormat> kFormats = [] {
    std::vector<PackedFormat> formats = ggml_formats();
    std::ranges::move(plain_formats(), std::back_inserter(formats));
    return formats;
  }();
  return kFormats;
}

const PackedFormat& find_packed_format(const std::string& name) {
  const std::vector<PackedFormat>& formats = packed_formats();
  const auto found = std::ranges::find(formats, name, &PackedFormat::name);
  if (found != formats.end()) return *found;
  std::vector<std::string> names(formats.size());
  std::ranges::transform(formats, names.begin(), &PackedFormat::name);
  throw InputError("no type is called '{}'; {}", name, suggest(name, names));
}

}  // namespace wring
