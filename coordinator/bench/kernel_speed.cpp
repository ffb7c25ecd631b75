#include "coordinator/bench/kernel_speed.h"

#include <algorithm>
#include <unordered_map>

#include "coordinator/verdict/trial.h"
#include "core/base/error.h"
#include "core/base/log.h"
#include "core/graph/index.h"
#include "core/runtime/executor.h"
#include "core/tensor/cpu/product_timing.h"
#include "core/tensor/cpu/threads.h"
#include "core/tensor/device.h"
#include "quant/layer.h"

namespace wring {
namespace {

using cpu::Product;

std::optional<Product::Kind> kind_of(const Node& node) {
  if (node.op == "ConvTranspose") return Product::Kind::kConvTranspose;
  if (node.op == "Conv" || node.op == "ConvInteger" || node.op == "QLinearConv") {
    return Product::Kind::kConv;
  }
  if (node.op == "Gemm" || node.op.find("MatMul") != std::string::npos)
    return Product::Kind::kMatMul;
  return std::nullopt;
}

const std::string& second_operand(const Node& node) {
  return node.input(node.op.starts_with("QLinear") ? 3 : 1);
}

bool is_dequantized(const std::string& tensor, const GraphIndex& index) {
  const Node* source = index.producer(tensor);
  if (source == nullptr) return false;
  return source->op == "DequantizeLinear" ||
         (only_moves_values(*source) && is_dequantized(source->inputs[0], index));
}

Product describe(const Node& node, const GraphIndex& index,
                 const std::unordered_map<std::string, Shape>& shapes) {
  Product product{*kind_of(node),
                  !is_product(node) || (is_dequantized(node.inputs[0], index) &&
                                        is_dequantized(node.inputs[1], index)),
                  shapes.at(node.inputs[0]),
                  shapes.at(second_operand(node)),
                  shapes.at(node.outputs[0]),
                  node.integers("strides"),
                  node.integers("dilations"),
                  node.integer("group", 1)};
  if (transposes_operand(node, 0)) std::ranges::reverse(product.input);
  if (transposes_operand(node, 1)) std::ranges::reverse(product.weight);
  return product;
}

// Those of one run, so once for each iteration of a loop.
std::vector<Product> list_products(const Model& model, const NamedTensors& inputs) {
  std::vector<std::string> observed;
  std::map<size_t, const Node*> completed_by;
  for_each_node(model.graph, [&](const Node& node) {
    if (!kind_of(node)) return;
    observed.insert(observed.end(), {node.inputs[0], second_operand(node), node.outputs[0]});
    completed_by[observed.size() - 1] = &node;
  });
  const GraphIndex index(model.graph);
  std::unordered_map<std::string, Shape> latest;
  std::vector<Product> products;
  Executor(model, host(), observed).run(inputs, [&](size_t position, const Tensor& value) {
    latest[observed[position]] = value.shape();
    if (!completed_by.contains(position)) return;
    Product product = describe(*completed_by.at(position), index, latest);
    if (value.size() > 0 && element_count(product.input) > 0)
      products.push_back(std::move(product));
  });
  return products;
}

std::optional<KernelSpeed> measure(const Model& model, const Batch& batch) {
  const std::vector<Product> products = list_products(model, batch.inputs);
  if (products.empty()) return std::nullopt;
  const cpu::ProductTiming whole = cpu::time_products(products);
  KernelSpeed speed{whole.seconds, static_cast<double>(batch.rows) / whole.seconds,
                    std::ssize(products), std::ranges::count(products, true, &Product::is_integer),
                    whole.kernels};
  if (const std::optional<NamedTensors> sample = first_rows(model, batch, 1)) {
    speed.latency_seconds = cpu::time_products(list_products(model, *sample)).seconds;
  }
  return speed;
}

}  // namespace

std::optional<KernelSpeed> measure_kernel_speed(const Model& model, const Dataset& data,
                                                int threads) {
  const int usual_threads = cpu::threads();
  set_cpu_threads(threads);
  std::optional<KernelSpeed> speed;
  try {
    speed = measure(model, data.read(0));
  } catch (const Error& error) {
    log_warning(fmt::format("the model is not timed: {}", error.what()));
  }
  set_cpu_threads(usual_threads);
  return speed;
}

}  // namespace wring
