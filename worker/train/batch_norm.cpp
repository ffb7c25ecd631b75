#include "worker/train/batch_norm.h"

#include <algorithm>

#include "core/tensor/autodiff.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// Vectors of one figure a channel are float64, so that the ranks' parts combine without loss.
Tensor wide(const Tensor& vector) { return cast(detach(vector), DType::kFloat64); }
Tensor narrow(const Tensor& vector) { return cast(vector, DType::kFloat32); }

Tensor over_channels(const Tensor& vector, const Tensor& x) {
  return along_axis(narrow(vector), 1, x.rank());
}

Tensor channel_sums(const Tensor& x) {
  return wide(reduce(ReduceOp::kSum, x, axes_but(x, 1), false));
}

// `x`, with zero wherever `unpadded` is defined and false.
Tensor without_padding(const Tensor& unpadded, Tensor x) {
  if (!unpadded.defined()) return x;
  return map(MapOp::kSelect, unpadded, std::move(x), Tensor::scalar(0.0F));
}

// How many of `positions` are not padding.
double count_unpadded(const Tensor& unpadded, const Shape& positions) {
  if (!unpadded.defined()) return static_cast<double>(element_count(positions));
  const Tensor ones = broadcast_to(cast(unpadded, DType::kInt64), positions);
  return reduce(ReduceOp::kSum, ones, all_axes(ones)).item<double>();
}

// Several vectors of one length, in one message.
Tensors sum_over_ranks(StepReducer& ranks, const Tensors& vectors) {
  const Tensor sums = ranks.sum(concatenate(vectors, 0));
  const int64_t length = vectors.front().size();
  Tensors parts;
  for (int64_t start = 0; start < sums.size(); start += length) {
    parts.push_back(slice(sums, 0, start, length));
  }
  return parts;
}

// One batch, with what the way back needs.
struct Normalization {
  StepReducer* ranks;
  double share;      // 1, or 0 for a stand-in sample
  Tensor unpadded;   // undefined if there is no padding
  Tensor centred;    // the input less this rank's mean
  Tensor offset;     // all ranks' mean less this rank's
  Tensor influence;  // of one value on its channel's mean
  Tensor inverse_deviation;
  Tensor gain;

  Tensors operator()(const Tensor& gradient) const {
    const Tensor of_bias = channel_sums(gradient) * share;
    const Tensor of_scale =
        (channel_sums(gradient * centred) * share - offset * of_bias) * inverse_deviation;
    const Tensors whole = sum_over_ranks(*ranks, {of_bias, of_scale});
    const Tensor pull = gain * -share * influence;
    const Tensor slope = pull * whole[1] * inverse_deviation;
    Tensor through_statistics = map(MapOp::kMultiplyAdd, centred, over_channels(slope, centred),
                                    over_channels(pull * whole[0] - slope * offset, centred));
    return {map(MapOp::kMultiplyAdd, gradient, over_channels(gain * share, centred),
                without_padding(unpadded, std::move(through_statistics))),
            narrow(of_scale), narrow(of_bias)};
  }
};

class SynchronizedBatchNorm final : public TrainingNode {
 public:
  SynchronizedBatchNorm(const Node& node, const GraphIndex& index)
      : mean_name_(node.input(3)),
        variance_name_(node.input(4)),
        epsilon_(node.real("epsilon", 1e-5F)),
        momentum_(node.real("momentum", 0.9F)),
        kept_{wide(*index.constant(mean_name_)), wide(*index.constant(variance_name_))},
        running_(kept_) {}

  Tensors forward(Tensors& inputs, StepReducer& ranks) override {
    const bool is_vector = inputs[0].rank() == 1;
    const Tensor input = is_vector ? unsqueeze(inputs[0], 1) : inputs[0];
    Normalization batch = measure(detach(input), ranks);
    batch.gain = wide(inputs[1]) * batch.inverse_deviation;
    Tensor output = map(MapOp::kMultiplyAdd, batch.centred, over_channels(batch.gain, input),
                        over_channels(wide(inputs[2]) - batch.offset * batch.gain, input));
    output = with_gradient(std::move(output), {input, inputs[1], inputs[2]}, std::move(batch));
    return single(is_vector ? squeeze(output, 1) : std::move(output));
  }

  void end_step(StepReducer& /*ranks*/) override { kept_ = running_; }

  Tensors state() const override { return {kept_.mean, kept_.variance}; }
  void restore(const Tensors& state) override { running_ = kept_ = {state.at(0), state.at(1)}; }

  void store(Model& model) const override {
    for (const auto& [name, value] :
         {std::pair(mean_name_, kept_.mean), std::pair(variance_name_, kept_.variance)}) {
      (model.graph.constants[name] = to_device(narrow(value), host())).freeze();
    }
  }

 private:
  struct Statistics {
    Tensor mean;
    Tensor variance;
  };

  // Squares are taken about this rank's own mean, since float32 would lose a small variance beside
  // a large mean.
  Normalization measure(const Tensor& x, StepReducer& ranks) {
    Shape positions = x.shape();
    positions[1] = 1;
    Normalization batch{&ranks, ranks.local_samples() > 0 ? 1.0 : 0.0, ranks.unpadded(positions)};
    const auto sums = [&](Tensor y) {
      return channel_sums(without_padding(batch.unpadded, std::move(y)));
    };
    const double values = count_unpadded(batch.unpadded, positions);
    const Tensor own_mean = wide(narrow(sums(x) * (1 / std::max(values, 1.0))));
    batch.centred = x - over_channels(own_mean, x);
    const Tensor own_count = full({x.dim(1)}, values * batch.share, DType::kFloat64, x.device());
    const Tensor own_squares = sums(map(MapOp::kSquare, batch.centred)) * batch.share;
    const Tensor own_sum = own_mean * own_count;
    const Tensors whole =
        sum_over_ranks(ranks, {own_count, own_sum, own_squares + own_sum * own_mean});

    const Tensor& count = whole[0];
    const auto measured_or = [varies = map(MapOp::kLess, Tensor::scalar(1.0), count)](
                                 Tensor measured, const Tensor& otherwise) {
      return map(MapOp::kSelect, varies, std::move(measured), otherwise);
    };
    const Tensor mean = measured_or(whole[1] / count, running_.mean);
    const Tensor squares = map(MapOp::kRelu, whole[2] - whole[1] * mean);
    batch.offset = mean - own_mean;
    batch.influence = measured_or(map(MapOp::kReciprocal, count), Tensor::scalar(0.0));
    const Tensor variance = measured_or(squares / count, running_.variance);
    batch.inverse_deviation = map(MapOp::kReciprocal, map(MapOp::kSqrt, variance + epsilon_));
    const Tensor unbiased = measured_or(squares / (count + -1.0), running_.variance);
    running_ = {running_.mean * momentum_ + mean * (1 - momentum_),
                running_.variance * momentum_ + unbiased * (1 - momentum_)};
    return batch;
  }

  std::string mean_name_;
  std::string variance_name_;
  double epsilon_;
  double momentum_;
  Statistics kept_;  // as of the last step that succeeded
  Statistics running_;
};

}  // namespace

std::shared_ptr<TrainingNode> make_synchronized_batch_norm(const Node& node,
                                                           const GraphIndex& index) {
  return std::make_shared<SynchronizedBatchNorm>(node, index);
}

}  // namespace wring
