#include "compression/language/solving/band_sums.h"

#include "core/tensor/layers.h"
#include "core/tensor/layout.h"
#include "worker/comm/team.h"

namespace wring {
namespace {

// Laid out as if all of `rows` were there, since strides choose the kernel, and so the rounding.
Tensor columns_on(Device& device, const Tensor& rows, Stretch columns) {
  const auto part_of = [&](const Tensor& x) { return slice(x, 1, columns.first, columns.size()); };
  if (&rows.device() == &device) return part_of(rows);
  Tensor part = part_of(Tensor::empty(rows.shape(), rows.dtype(), device));
  assign(part, to_device(part_of(rows), device));
  return part;
}

}  // namespace

size_t BandSums::count_wave(std::span<const Band> bands) const {
  size_t count = 0;
  for (int64_t bytes = 0; count < bands.size(); ++count) {
    if (count % seating_.seats() == 0 && bytes >= kBytesOfWave) break;
    bytes += element_count(bands[count].shape()) * int64_t{sizeof(float)};
  }
  return count;
}

std::vector<SumForOwner> BandSums::sum_own(std::span<const Band> bands) const {
  const Stretch own = seating_.share(pass_.team.rank(), batches_);
  std::vector<SumForOwner> sums(bands.size());
  side_by_side(pass_.threads, std::ssize(bands), [&](int64_t turn) {
    const size_t at = bands.size() - 1 - turn;  // a Gram matrix's longest strips are its last
    const Band& band = bands[at];
    OrderedSum sum(batches_);
    for (int64_t batch = own.first; batch < own.end; ++batch) {
      const auto part = [&](const HeldRows* all, Stretch columns) {
        return columns_on(pass_.device, (*all)[batch], columns);
      };
      const bool has_rows = (*band.left)[batch].defined() && (*band.right)[batch].defined();
      sum.add({batch, batch + 1}, has_rows
                                      ? multiply(swap_axes(part(band.left, band.rows), 0, 1),
                                                 part(band.right, band.columns), pass_.precision)
                                      : Tensor());
    }
    sums[at] = {band.owner, band.shape(), sum.take_branches()};
  });
  return sums;
}

Tensors BandSums::send(std::vector<SumForOwner> own) const {
  pass_.checkpoint_if_needed();
  return sum_to_owners(pass_.team, seating_, batches_, std::move(own), pass_.device);
}

Tensors BandSums::sum(std::span<const Band> bands) const {
  Tensors sums;
  while (!bands.empty()) {
    const size_t count = count_wave(bands);
    std::vector<SumForOwner> own;
    {
      const WorkTrace::Span span(pass_.team.trace(), WorkTrace::Kind::kBatches, batches_,
                                 "summing products");
      own = sum_own(bands.first(count));
    }
    std::ranges::move(send(std::move(own)), std::back_inserter(sums));
    bands = bands.subspan(count);
  }
  return sums;
}

}  // namespace wring
