#include "worker/train/batch_norm.h"

#include <algorithm>

#include "core/tensor/autodiff.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// Vectors of one figure a channel are float64, so that the micro-batches' parts combine without
// loss.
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
Tensors sum_over_batch(MicroBatch& part, const Tensors& vectors) {
  const Tensor sums = part.sum_over_batch(concatenate(vectors, 0));
  const int64_t length = vectors.front().size();
  Tensors parts;
  for (int64_t start = 0; start < sums.size(); start += length) {
    parts.push_back(slice(sums, 0, start, length));
  }
  return parts;
}

// One micro-batch, with what the way back needs.
struct Normalization {
  MicroBatch* part;
  Tensor unpadded;   // undefined if there is no padding
  Tensor centred;    // the input less its own mean
  Tensor offset;     // the whole batch's mean less that
  Tensor influence;  // of one value on its channel's mean
  Tensor inverse_deviation;
  Tensor gain;

  Tensors operator()(const Tensor& gradient) const {
    const Tensor of_bias = channel_sums(gradient);
    const Tensor of_scale =
        (channel_sums(gradient * centred) - offset * of_bias) * inverse_deviation;
    const Tensors whole = sum_over_batch(*part, {of_bias, of_scale});

    const Tensor pull = gain * -1 * influence;
    const Tensor slope = pull * whole[1] * inverse_deviation;
    Tensor through_statistics = map(MapOp::kMultiplyAdd, centred, over_channels(slope, centred),
                                    over_channels(pull * whole[0] - slope * offset, centred));
    return {map(MapOp::kMultiplyAdd, gradient, over_channels(gain, centred),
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

  Tensors forward(Tensors& inputs, MicroBatch& part) override {
    const bool is_vector = inputs[0].rank() == 1;
    const Tensor input = is_vector ? unsqueeze(inputs[0], 1) : inputs[0];
    Normalization batch = measure(detach(input), part);
    batch.gain = wide(inputs[1]) * batch.inverse_deviation;
    Tensor output = map(MapOp::kMultiplyAdd, batch.centred, over_channels(batch.gain, input),
                        over_channels(wide(inputs[2]) - batch.offset * batch.gain, input));
    output = with_gradient(std::move(output), {input, inputs[1], inputs[2]}, std::move(batch));
    return single(is_vector ? squeeze(output, 1) : std::move(output));
  }

  // Only the rank of each batch's first micro-batch has followed them.
  Tensor take_sightings() override {
    if (!std::exchange(has_run_, false))
      return full({2 * kept_.mean.size()}, -HUGE_VAL, DType::kFloat64);
    return concatenate({running_.mean, running_.variance}, 0);
  }

  void end_step(const Tensor& sightings) override {
    const int64_t channels = kept_.mean.size();
    const Tensor variance = slice(sightings, 0, channels, channels);
    const Tensor ran_nowhere = map(MapOp::kLess, variance, Tensor::scalar(0.0));
    restore({map(MapOp::kSelect, ran_nowhere, kept_.mean, slice(sightings, 0, 0, channels)),
             map(MapOp::kSelect, ran_nowhere, kept_.variance, variance)});
  }

  Tensors state() const override { return {kept_.mean, kept_.variance}; }

  void restore(const Tensors& state) override {
    running_ = kept_ = {state.at(0), state.at(1)};
    has_run_ = false;
  }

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

  // Squares are taken about the micro-batch's own mean, since float32 would lose a small variance
  // beside a large mean.
  Normalization measure(const Tensor& x, MicroBatch& part) {
    Shape positions = x.shape();
    positions[1] = 1;
    Normalization batch{&part, part.unpadded(positions)};
    const auto sums = [&](Tensor y) {
      return channel_sums(without_padding(batch.unpadded, std::move(y)));
    };
    const double values = count_unpadded(batch.unpadded, positions);
    const Tensor own_mean = wide(narrow(sums(x) * (1 / std::max(values, 1.0))));
    batch.centred = x - over_channels(own_mean, x);
    const Tensor own_count = full({x.dim(1)}, values, DType::kFloat64, x.device());
    const Tensor own_squares = sums(map(MapOp::kSquare, batch.centred));
    const Tensor own_sum = own_mean * own_count;
    const Tensors whole =
        sum_over_batch(part, {own_count, own_sum, own_squares + own_sum * own_mean});

    const Tensor& count = whole[0];
    const auto measured_or = [varies = map(MapOp::kLess, Tensor::scalar(1.0), count)](
                                 Tensor measured, const Tensor& otherwise) {
      return map(MapOp::kSelect, varies, std::move(measured), otherwise);
    };
    const Tensor mean = measured_or(whole[1] / count, kept_.mean);
    const Tensor squares = map(MapOp::kRelu, whole[2] - whole[1] * mean);
    batch.offset = mean - own_mean;
    batch.influence = measured_or(map(MapOp::kReciprocal, count), Tensor::scalar(0.0));
    const Tensor variance = measured_or(squares / count, kept_.variance);
    batch.inverse_deviation = map(MapOp::kReciprocal, map(MapOp::kSqrt, variance + epsilon_));
    if (part.number() > 0) return batch;

    const Tensor unbiased = measured_or(squares / (count + -1.0), running_.variance);
    has_run_ = true;
    running_ = {running_.mean * momentum_ + measured_or(mean, running_.mean) * (1 - momentum_),
                running_.variance * momentum_ + unbiased * (1 - momentum_)};
    return batch;
  }

  std::string mean_name_;
  std::string variance_name_;
  double epsilon_;
  double momentum_;
  Statistics kept_;  // as of the last step that succeeded
  Statistics running_;
  bool has_run_ = false;
};

}  // namespace

std::shared_ptr<TrainingNode> make_synchronized_batch_norm(const Node& node,
                                                           const GraphIndex& index) {
  return std::make_shared<SynchronizedBatchNorm>(node, index);
}

}  // namespace wring
