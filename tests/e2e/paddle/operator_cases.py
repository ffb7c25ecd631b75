"""One model for each family of Paddle's operators, with an output for each case."""

from dataclasses import dataclass

import numpy as np
import paddle
from paddle import nn, static

F = nn.functional
IS_PIR = paddle.__version__ >= "3"
INPUTS = {}
RANDOM = np.random.default_rng(0)


@dataclass
class Input:
    variable: object
    shape: tuple
    dtype: str
    high: int


def reset():
    INPUTS.clear()
    RANDOM.bit_generator.state = np.random.default_rng(0).bit_generator.state
    paddle.seed(0)


def data(name, shape, dtype="float32", high=0):
    INPUTS[name] = Input(static.data(name, shape, dtype), shape, dtype, high)
    return INPUTS[name].variable


def parameter(values, name=None):
    attributes = paddle.ParamAttr(name, nn.initializer.Assign(values))
    return static.create_parameter(values.shape, str(values.dtype), attr=attributes)


def weight(*shape, low=-1, name=None):
    return parameter(RANDOM.uniform(low, 1, shape).astype("float32"), name)


def raw(kind, inputs, outputs="Out", **attributes):
    """The first output of an operator that no function of Paddle 2.6 makes in this form."""
    block = static.default_main_program().current_block()
    made = {
        slot: block.create_var(name=paddle.utils.unique_name.generate(kind), dtype="float32")
        for slot in outputs.split()
    }
    block.append_op(type=kind, inputs=inputs, outputs=made, attrs=attributes)
    return next(iter(made.values()))


def elementwise():
    x, y = data("x", (None, 3, 4)), data("y", (None, 1, 4))
    positive, whole = x.abs() + 0.5, (x * 9).astype("int64")
    cases = {
        name: getattr(paddle, name)(x)
        for name in ("ceil", "cos", "erf", "exp", "floor", "sign", "sin", "square", "tanh")
    }
    cases |= {
        name: getattr(paddle, name)(positive) for name in ("log", "reciprocal", "rsqrt", "sqrt")
    }
    for name in (
        "elu",
        "gelu",
        "hardsigmoid",
        "hardswish",
        "hardtanh",
        "leaky_relu",
        "mish",
        "relu",
        "relu6",
        "selu",
        "sigmoid",
        "silu",
        "softplus",
        "softsign",
        "swish",
    ):
        cases[name] = getattr(F, name)(x * 4)
    for name in ("add", "divide", "maximum", "minimum", "multiply", "remainder", "subtract"):
        cases[name] = getattr(paddle, name)(x, y)
    for name in ("equal", "greater_equal", "greater_than", "less_equal", "less_than", "not_equal"):
        cases[name] = getattr(paddle, name)(x.floor(), y.floor())
    for name in ("bitwise_and", "bitwise_or", "logical_and", "logical_or", "logical_xor"):
        cases[name] = getattr(paddle, name)(x > 0, y > 0)
    return cases | {
        "add_n": paddle.add_n([x, positive, x]),
        "assign": paddle.assign(x),
        "bitwise_not": paddle.bitwise_not(x > 0),
        "clip": paddle.clip(x, -0.5, 1),
        "clip_below": paddle.clip(x, min=y.mean()),
        "dropout": F.dropout(x, 0.25, training=False),
        "dropout_scaled": F.dropout(x, 0.25, training=False, mode="downscale_in_infer"),
        "floor_divide": whole // 4,
        "gelu_tanh": F.gelu(x, approximate=True),
        "increment": paddle.increment(x.mean().reshape([1]), 2),
        "isnan": paddle.isnan(x.sqrt()),
        "logical_not": paddle.logical_not(x > 0),
        "pow": paddle.pow(positive, 1.5),
        "pow_of_tensors": paddle.pow(positive, y),
        "prelu": F.prelu(x, weight(1)),
        "prelu_by_channel": F.prelu(x, weight(3)),
        "remainder_whole": whole % 4,
        "round": paddle.round((x * 4).floor() / 2),
        "scale_last": paddle.scale(x, 3, 2, bias_after_scale=False),
        "scale_by_tensor": paddle.scale(x, y.mean().reshape([1]), 2),
        "softplus_steep": F.softplus(x, beta=2, threshold=1),
        "where": paddle.where(x > 0, positive, x),
    }


def windows():
    x = data("x", (None, 4, None, None))[:1]
    last, line, volume = x.transpose([0, 2, 3, 1]), x[:, :, 0], x.unsqueeze(1)
    filters, up = weight(2, 4, 3, 2), weight(4, 1, 3, 3)
    one = x[:, :1]
    cases = {
        "conv": F.conv2d(
            x, filters, weight(2), stride=(2, 1), padding=[0, 1, 2, 0], dilation=(1, 2)
        ),
        "conv_same": F.conv2d(x, filters, stride=2, padding="SAME", dilation=2),
        "conv_valid": F.conv2d(x, weight(2, 2, 3, 3), padding="VALID", groups=2),
        "conv_channels_last": F.conv2d(last, filters, weight(2), data_format="NHWC"),
        "conv_depthwise": F.conv2d(x, weight(4, 1, 3, 3), stride=2, groups=4),
        "conv1d": F.conv1d(line, weight(2, 4, 3), weight(2), padding=2, dilation=2),
        "conv3d": F.conv3d(volume, weight(1, 1, 2, 3, 3), stride=2, padding=1),
        "transposed": F.conv2d_transpose(x, up, weight(1), stride=2, padding=1, output_padding=1),
        "transposed_depthwise": F.conv2d_transpose(x, up, groups=4, padding=2),
        "transposed3d": F.conv3d_transpose(volume, weight(1, 1, 2, 2, 2), padding=1),
        "max_pool": F.max_pool2d(x, 3, 2, 1),
        "max_pool_ceil": F.max_pool2d(x, 2, 2, ceil_mode=True),
        "max_pool_same": F.max_pool2d(last, 3, 2, "SAME", data_format="NHWC"),
        "avg_pool": F.avg_pool2d(x, 3, 2, 1),
        "avg_pool_inclusive": F.avg_pool2d(x, 3, 2, 1, exclusive=False),
        "avg_pool_ceil": F.avg_pool2d(x, 2, 2, ceil_mode=True),
        "avg_pool3d": F.avg_pool3d(volume, 2),
        "adaptive_global": F.adaptive_avg_pool2d(x, 1),
        "adaptive_avg": F.adaptive_avg_pool2d(x, (4, 3)),
        "adaptive_avg_row": F.adaptive_avg_pool2d(x, (1, 9)),
        "adaptive_max": F.adaptive_max_pool2d(x, (4, 3)),
        "pixel_shuffle": F.pixel_shuffle(x, 2),
        "nearest_to_computed_size": F.interpolate(one, size=paddle.shape(x)[2:] + 3),
        "nearest_channels_last": F.interpolate(last, size=[4, 5], data_format="NHWC"),
        "linear": F.interpolate(line, size=[11], mode="linear", data_format="NCW"),
        "bilinear_asymmetric": F.interpolate(one, size=[5, 9], mode="bilinear", align_mode=1),
    }
    for mode in ("nearest", "bilinear", "bicubic"):
        cases[f"{mode}_twice"] = F.interpolate(one, scale_factor=2, mode=mode)
        cases[f"{mode}_by_fraction"] = F.interpolate(one, scale_factor=(0.75, 1.5), mode=mode)
        if mode != "nearest":
            cases[f"{mode}_corners"] = F.interpolate(
                one, scale_factor=1.5, mode=mode, align_corners=True
            )
    return cases


def fixed_windows():
    x, up = data("x", (None, 2, 6, 5)), weight(2, 1, 4, 3)
    return {
        "adaptive_even": F.adaptive_avg_pool2d(x, (3, 1)),
        "adaptive_uneven": F.adaptive_avg_pool2d(x, (4, 2)),
        "transposed_same": F.conv2d_transpose(x, up, stride=2, padding="SAME"),
        "transposed_to_size": F.conv2d_transpose(x, up, stride=2, output_size=[15, 11]),
    }


def layers():
    x, ids = data("x", (None, 4, 3, 2)), data("ids", (None, None), "int64", high=5)
    rows, statistics = x.flatten(2), [weight(4), weight(4, low=0.5), weight(4), weight(4)]
    states = nn.LSTM(6, 3, num_layers=2, direction="bidirect")(rows)
    return {
        "batch_norm": F.batch_norm(x, *statistics, epsilon=0.001),
        "batch_norm_channels_last": F.batch_norm(
            x.transpose([0, 2, 3, 1]), *statistics, data_format="NHWC"
        ),
        "bmm": paddle.bmm(rows, rows.transpose([0, 2, 1])),
        "embedding": F.embedding(ids, weight(5, 2)),
        "embedding_padded": F.embedding(ids, weight(5, 2), padding_idx=1),
        "group_norm": nn.GroupNorm(
            2, 4, weight_attr=nn.initializer.Normal(), bias_attr=nn.initializer.Normal()
        )(x),
        "instance_norm": F.instance_norm(x, weight=weight(4), bias=weight(4)),
        "layer_norm": F.layer_norm(rows, 6, weight(6), weight(6)),
        "layer_norm_of_two_axes": F.layer_norm(x, (3, 2), weight(6), weight(6)),
        "layer_norm_plain": F.layer_norm(rows, 6),
        "linear": F.linear(rows, weight(6, 3), weight(3)),
        "log_softmax": F.log_softmax(x, 1),
        "matmul_transposed": paddle.matmul(x, weight(5, 3), transpose_x=True, transpose_y=True),
        "matmul_vector": paddle.matmul(x, weight(2)),
        "softmax": F.softmax(x, 2),
        "lstm": states[0],
        "lstm_cell": states[1][1],
        "gru": nn.GRU(6, 3)(rows)[0],
        "rnn": nn.SimpleRNN(6, 3)(rows)[0],
    }


def shapes():
    x = data("x", (None, 4, None, 2))
    size = paddle.shape(x)
    noise = paddle.tensor.random.gaussian([size[0], 5000], mean=1.0, std=2.0)
    cases = {
        "arange": paddle.arange(1, size[2], 2, dtype="int64"),
        "assign_value": x + paddle.assign(np.array([[1.5, -2]], "float32")),
        "assign_whole": size.astype("int64") + paddle.assign(np.array([2**40, 1, 2, 3])),
        "concat": paddle.concat([x, x * 2], -1),
        "expand": x[:, :1].expand([-1, 3, -1, -1]),
        "expand_to_computed": x[:1].expand([size[0], -1, -1, -1]),
        "expand_as": weight(2).expand_as(x[:1, :, :1].reshape([4, 2])),
        "flatten": x.flatten(1),
        "flatten_middle": x.flatten(1, 2),
        "full": paddle.full([size[0], 3], 2.5),
        "full_large": paddle.full([9, 9], 7, "int64"),
        "full_infinite": paddle.maximum(x, paddle.full([1], -np.inf)),
        "full_like": paddle.full_like(x, 3, "int32"),
        "gaussian": paddle.logical_and(
            (noise.mean() - 1).abs() < 0.1, (((noise - 1) ** 2).mean() - 4).abs() < 0.3
        ),
        "numel": paddle.numel(x),
        "pad": F.pad(x, [0, 0, 1, 0, 0, 2, 1, 1], value=3.0),
        "reshape": x.reshape([0, -1, 4]),
        "reshape_to_computed": x.reshape([size[0], 8, size[2]]),
        "split_evenly": paddle.split(x, 2, 1)[1],
        "split_rest": paddle.split(x, [1, -1, 2], 2)[1],
        "squeeze": x[:, :1].squeeze([1, 3]),
        "stack": paddle.stack([x, x * 2], 1),
        "tile": x.tile([2]),
        "tile_with_new_axis": x.tile([2, 1, 1, 1, 1]),
        "transpose": x.transpose([3, 0, 2, 1]),
        "unsqueeze": x[0].unsqueeze([1, 1, -1]),
        "unstack": paddle.unstack(x, 1)[2],
    }
    modes = ("constant", "reflect", "replicate")
    return cases | {f"pad_{mode}": F.pad(x, [1, 0, 2, 1], mode) for mode in modes}


def indexing():
    x, ids = data("x", (None, 4, None)), data("ids", (None, 2), "int64", high=2)
    values, places = paddle.topk(x, 2, axis=1, largest=False)
    return {
        "flip": x.flip([1, 2]),
        "gather": paddle.gather(x, ids[:, 0], axis=1),
        "gather_nd": paddle.gather_nd(x, ids),
        "index_select": paddle.index_select(x, ids[0], axis=2),
        "one_hot": F.one_hot(ids, 3),
        "slice": x[:, 1:-1, -3:],
        "slice_to_scalar": x[1, 2, -1],
        "slice_to_computed": x[:, :, : paddle.shape(x)[0]],
        "strided": x[:, ::2, 1::3],
        "strided_backward": x[:, ::-1, 4:1:-2],
        "take_along_axis": paddle.take_along_axis(x[:2, :, 0], ids[:2], 1, broadcast=False),
        "top_values": values,
        "top_places": places,
        "tril": paddle.tril(x, 1),
        "triu": paddle.triu(x, -1),
    }


def reductions():
    x, label = data("x", (None, 4, None)), data("label", (None, 1), "int64", high=4)
    cases = {}
    for name in ("max", "mean", "min", "prod", "sum"):
        cases[name] = getattr(paddle, name)(x, [-1, 1])
        cases[f"{name}_kept"] = getattr(paddle, name)(x, 1, keepdim=True)
    scores = x[:, :, 0]
    return cases | {
        "all": paddle.all(x > -1, 1),
        "any": paddle.any(x > 1, 1),
        "argmax": paddle.argmax(x, 1, keepdim=True, dtype="int32"),
        "argmin": paddle.argmin(x),
        "count": paddle.sum(x > 0),
        "cumsum": paddle.cumsum(x, 1),
        "cumsum_flat": paddle.cumsum(x),
        "norm": F.normalize(x, axis=1),
        "cross_entropy": F.softmax_with_cross_entropy(scores, label, ignore_index=1),
        "cross_entropy_soft": F.softmax_with_cross_entropy(
            scores, F.softmax(-scores), soft_label=True
        ),
    }


def control_flow():
    x, left, right = data("x", (None, 4)), weight(4, 4), weight(4, 4)
    cond = static.nn.cond
    pair = cond(x.mean() > 0, lambda: (x @ left, x.sum()), lambda: (F.relu(x @ right), x.max()))
    _, power = static.nn.while_loop(
        lambda step, _: step < paddle.shape(x)[0].astype("int64"),
        lambda step, value: [step + 1, paddle.tanh(value @ left)],
        [paddle.zeros([1], "int64"), x * 1.5],
    )
    written = x * 3
    cond(x.mean() > 0, lambda: (paddle.assign(x + 1, written), None)[1])
    return {
        "two_branches": pair[0],
        "second_result": pair[1],
        "nested": cond(
            x.mean() < 0, lambda: cond(x.max() > 9, lambda: x, lambda: -x), lambda: x * 2
        ),
        "one_branch": written + 1,
        "loop": power,
    }


def quantizers():
    x, filters = data("x", (None, 3, 4)), weight(3, 4)
    threshold, by_channel = parameter(np.array([1.7], "float32")), weight(3, low=0.5)
    if IS_PIR:
        ops, zero = paddle._C_ops, parameter(np.zeros(1, "float32"))
        x = x.clip(-1.7, 9)  # where the two rounding modes agree
        settings = (zero, weight(1), weight(1), -1, 8, -128, 127, 0, True, False)
        codes = ops.quantize_linear(x, threshold, *settings)[0]
        return {
            "recorded_linear": ops.dequantize_linear(codes, threshold, *settings)[0],
            "by_channel": ops.fake_channel_wise_quantize_dequantize_abs_max(filters, 8, 1, 0)[0],
            "dynamic": ops.fake_quantize_dequantize_abs_max(x, 4, 1)[0],
            "recorded": ops.fake_quantize_dequantize_moving_average_abs_max(
                x, threshold, weight(1), weight(1), 0.9, 8, True, 1
            )[0],
        }
    both, recorded = "Out OutScale", {"X": x, "InScale": threshold}
    linear = {"Scale": by_channel, "ZeroPoint": parameter(np.zeros(3, "float32"))}
    settings = {"quant_axis": 1, "bit_length": 5, "round_type": 1, "only_observer": False}
    codes = raw("quantize_linear", {"X": x} | linear, "Y", **settings)
    small = (x * 40).clip(-128, 127).astype("int8")
    return {
        "codes": codes,
        "linear": raw("dequantize_linear", {"X": codes} | linear, "Y", **settings),
        "observer": raw(
            "quantize_linear", {"X": x} | linear, "Y", quant_axis=1, only_observer=True
        ),
        "older_observer": raw("moving_average_abs_max_scale", {"X": x}, both, is_test=True),
        "by_channel": raw(
            "fake_channel_wise_quantize_dequantize_abs_max", {"X": filters}, both, quant_axis=1
        ),
        "by_channel_in_two_steps": raw(
            "fake_channel_wise_dequantize_max_abs",
            {"X": parameter(np.arange(12, dtype="float32").reshape(3, 4)), "Scales": [by_channel]},
            quant_bits=[8],
            quant_axis=0,
        ),
        "dynamic": raw("fake_quantize_dequantize_abs_max", {"X": x}, both, bit_length=4),
        "dynamic_codes": raw("fake_quantize_abs_max", {"X": x}, both),
        "recorded": raw(
            "fake_quantize_dequantize_moving_average_abs_max", recorded, both, is_test=True
        ),
        "scaled_floats": raw(
            "fake_dequantize_max_abs", {"X": x, "Scale": threshold}, max_range=7.0
        ),
        "table": raw("dequantize_abs_max", {"X": small, "Scale": threshold}, max_range=127.0),
        "logarithmic_table": raw("dequantize_log", {"X": small, "Dict": weight(128)}),
    }


def newer():
    """Operators that only Paddle 3 has."""
    x, ops = data("x", (None, 4)), paddle._C_ops
    overwritten, target = x * 2, x * 3
    return {
        "in_place": ops.relu_(overwritten) + overwritten,
        "assign_into": ops.assign_out_(x + 1, target) + target,
        "increment": ops.increment(x.mean(), 2.0),
        "linear": ops.linear_v2(x, weight(3, 4), weight(3), True),
        "shape": ops.shape(x),
    }


def older():
    """Operators of models from before Paddle 2."""
    x, label = data("x", (None, 4, 3, 2)), data("label", (None, 1), "int64", high=4)
    scores = F.softmax(x[:, :, 0, 0])
    labelled = {"X": scores, "Label": label}
    choices = {"X": [x, x * 2], "Mask": (x.mean() > 0).astype("int32")}
    return {
        "add_along_axis": raw("elementwise_add", {"X": x, "Y": weight(4, 3)}, axis=1),
        "bilinear": raw(
            "bilinear_interp",
            {"X": x},
            scale=1.5,
            interp_method="bilinear",
            align_corners=False,
            align_mode=0,
        ),
        "cross_entropy": raw("cross_entropy", labelled, "Y"),
        "cross_entropy2": raw("cross_entropy2", labelled, "Y MatchX XShape"),
        "fill_batch": raw(
            "fill_constant_batch_size_like",
            {"Input": x},
            shape=[2, 1],
            output_dim_idx=1,
            value=3.0,
            dtype=5,
        ),
        "fill_zeros": raw("fill_zeros_like", {"X": x}),
        "flatten": raw("flatten2", {"X": x}, "Out XShape", axis=2),
        "lookup": raw("lookup_table", {"Ids": label, "W": weight(4, 2)}),
        "matmul": raw("matmul", {"X": x, "Y": weight(5, 2)}, transpose_Y=True, alpha=0.5),
        "mean": raw("mean", {"X": x}),
        "mul": raw("mul", {"X": x, "Y": weight(6, 5)}, x_num_col_dims=2),
        "nearest": raw(
            "nearest_interp",
            {"X": x},
            out_h=5,
            out_w=6,
            interp_method="nearest",
            align_corners=True,
        ),
        "reshape": raw("reshape", {"X": x}, shape=[0, -1]),
        "select": raw("select_input", choices),
        "top_k": raw("top_k", {"X": scores}, "Out Indices", k=2),
        "transpose": raw("transpose", {"X": x}, axis=[0, 2, 3, 1]),
    }


FAMILIES = {
    family.__name__: family
    for family in (
        elementwise,
        windows,
        fixed_windows,
        layers,
        shapes,
        indexing,
        reductions,
        control_flow,
        quantizers,
        newer if IS_PIR else older,
    )
}
