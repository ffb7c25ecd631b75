"""Small ONNX graphs that between them use every operator that can be written for Paddle.

Each reads `x`. Every other name that no node makes is a constant: seeded floats of the shape that
the case gives, or the integers that the name spells, so `i0_n1` is [0, -1] and `s2` the scalar 2.
"""

import re
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

IMAGE, SIGNAL, MATRIX = (2, 4, 6, 5), (2, 4, 9), (3, 4)
END = 2**63 - 1


@dataclass
class Case:
    shape: tuple
    nodes: str  # the outputs are the tensors whose names start with y
    constants: dict = field(default_factory=dict)
    opset: int = 17

    def constant(self, name, random):
        if name in self.constants:
            value = self.constants[name]
            if isinstance(value, tuple):
                return random.uniform(-1, 1, value).astype(np.float32)
            return value if isinstance(value, np.ndarray) else np.array(value, np.float32)
        numbers = [int(word.replace("n", "-")) for word in name[1:].split("_")]
        return np.array(numbers if name[0] == "i" else numbers[0], np.int64)

    def save(self, path):
        """Writes the model, whose first axis is dynamic, and gives inputs for it."""
        random = np.random.default_rng(0)
        sizes = ", ".join(["N", *map(str, self.shape[1:])])
        graph = onnx.parser.parse_graph(f"g (float[{sizes}] x) => () {{ {self.nodes} }}")
        spelled = re.findall(r"\b[is]n?\d+(?:_n?\d+)*\b", self.nodes)
        for name in dict.fromkeys([*self.constants, *spelled]):
            graph.initializer.append(numpy_helper.from_array(self.constant(name, random), name))
        model = helper.make_model_gen_version(
            graph, opset_imports=[helper.make_opsetid("", self.opset)]
        )
        inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)
        model.graph.output.extend(v for v in inferred.graph.value_info if v.name[0] == "y")
        onnx.save(model, path)
        return {"x": random.uniform(-4, 4, self.shape).astype(np.float32)}


def each(template, words):
    return "".join(f" y{word} = {template.format(word)}" for word in words.split())


def codes(*shape, dtype=np.int8):
    return np.random.default_rng(1).integers(-127, 128, shape).astype(dtype)


ZERO, POSITIVE = np.array(0, np.int8), np.linspace(0.5, 2, 4, dtype=np.float32)

CASES = {
    "functions": Case(
        IMAGE,
        each("{}(x)", "Abs Ceil Cos Elu Erf Exp Floor HardSigmoid HardSwish Identity LeakyRelu")
        + each("{}(x)", "Mish Neg Relu Selu Sigmoid Sign Sin Softplus Softsign Tanh Gelu Dropout")
        + " p = Exp(x) "
        + each("{}(p)", "Log Reciprocal Sqrt")
        + """ y1 = Elu<alpha = 0.3>(x)  y2 = HardSigmoid<alpha = 0.1, beta = 0.4>(x)
        y3 = LeakyRelu<alpha = 0.3>(x)  y4 = Gelu<approximate = "tanh">(x)""",
        opset=20,
    ),
    "arithmetic": Case(
        IMAGE,
        each("{}(x, c)", "Add Sub Mul Div Max Min")
        + """ y1 = Sub(c, x)  y2 = Add(x, two)  y3 = Sum(x, c, x)  y4 = Pow(x, two)
        p = Exp(x)  y5 = Pow(p, c)  y6 = Add(x, deep)""",
        {"c": (4, 1, 5), "two": 2, "deep": (1, 1, 1, 1, 1)},
    ),
    "integers": Case(
        MATRIX,
        """n = Cast<to = 7>(x)  y1 = Div(n, s3)  y2 = Mod(n, s3)  y3 = Neg(n)  y4 = Clip(n, sn1, s2)
        y5 = CastLike(n, x)  m = Cast<to = 6>(x)  y6 = ReduceSum(m, i1)""",
    ),
    "rounding": Case(
        IMAGE, "y1 = Round(x)  f = Floor(x)  h = Add(f, half)  y2 = Round(h)", {"half": 0.5}
    ),
    "one_hot": Case(
        IMAGE,
        """k = ArgMax<axis = 1, keepdims = 0>(x)  y1 = OneHot(k, s5, bits)
        y2 = OneHot<axis = 3>(k, s4, i0_1)""",
        {"bits": [0, 1]},
    ),
    "tests": Case(
        MATRIX,
        each("{}(x, c)", "Equal Greater GreaterOrEqual Less LessOrEqual")
        + " a = Less(x, c)  b = Greater(x, one) "
        + each("{}(a, b)", "And Or Xor")
        + " y1 = Not(a)  r = Sqrt(x)  y2 = IsNaN(r)",
        {"c": (4,), "one": 1},
    ),
    "where": Case(
        MATRIX,
        """a = Less(x, c)  b = Greater(x, one)  y1 = Where(a, x, low)  y2 = Where(a, c, one)
        r = ReduceMax<axes = [0], keepdims = 0>(x)  t = Less(r, c)
        y4 = Where(t, r, c)""",
        {"c": (4,), "one": 1, "low": -np.inf},
    ),
    "clip": Case(
        IMAGE,
        """d = Add(x, x)  y1 = Clip(d, zero, six)  y2 = Clip(x, zero)  y3 = Clip(x, , zero)
        m = ReduceMean<keepdims = 0>(x)  y4 = Clip(x, m, six)""",
        {"zero": 0, "six": 6},
    ),
    "prelu": Case(
        IMAGE,
        "y1 = PRelu(x, a)  y2 = PRelu(x, b)  y3 = PRelu(x, c)",
        {"a": (1,), "b": (4, 1, 1), "c": (6, 5)},
    ),
    "reductions": Case(
        IMAGE,
        each("Reduce{}<axes = [1, -1], keepdims = 0>(x)", "Max Mean Min L1 L2")
        + each("{}<axis = -2>(x)", "ArgMax ArgMin")
        + """ y1 = ReduceProd<axes = [1]>(x)  y2 = ReduceSum(x)  y3 = ReduceSum<keepdims = 0>(x)
        y4 = ArgMax<axis = 1, keepdims = 0>(x)  y5 = CumSum(x, s2)  y6 = Softmax<axis = 1>(x)
        y7 = CumSum<exclusive = 1, reverse = 1>(x, sn1)  y8 = LogSoftmax(x)
        y9, y10 = TopK<axis = 2>(x, i3)""",
    ),
    "shapes": Case(
        IMAGE,
        """y1 = Shape(x)  y2 = Shape<start = 1, end = -1>(x)  y3 = Size(x)
        y4 = Reshape(x, i0_n1_5)  n = Shape<end = 1>(x)  s = Concat<axis = 0>(n, i6_n1)
        y5 = Reshape(x, s)  y6 = Flatten(x)  y7 = Flatten<axis = 2>(x)  y8 = Flatten<axis = 0>(x)
        y9 = Unsqueeze(x, in1_1)  y10 = Squeeze(y9, in1_1)  y11 = Transpose(x)
        y12 = Transpose<perm = [0, 2, 3, 1]>(x)""",
    ),
    "filling": Case(
        MATRIX,
        """s = Shape(x)  y1 = ConstantOfShape<value = float[1] {-3.4e38}>(s)
        y2 = ConstantOfShape<value = int64[1] {16777217}>(s)  y3 = Expand(c, s)
        y4 = Expand(x, i2_1_1)  a = Less(c, x)  y5 = Expand(a, i2_1_4)  y6 = Tile(x, i2_3)
        y7 = Tile(x, s)  n = Gather(s, s0)  y8 = Range(s1, n, s1)  y9 = Trilu<upper = 0>(x)
        y10 = Trilu(x, s1)""",
        {"c": (4,)},
    ),
    "pieces": Case(
        IMAGE,
        """y1, y2 = Split<axis = -1>(x, i2_3)  y3, y4 = Split<axis = 3, num_outputs = 2>(x)
        y5 = Concat<axis = -1>(y2, x, y1)  n = Shape<end = 1>(x)  rest = Sub(i6, n)
        s = Concat<axis = 0>(n, rest)  a, b = Split<axis = 2>(x, s)  y6 = Concat<axis = 2>(b, a)""",
        opset=18,
    ),
    "slices": Case(
        IMAGE,
        f"""y1 = Slice(x, i1_n3, i3_{END}, i1_n1)  y2 = Slice(x, i1, i{END}, i2, i2)
        y3 = Slice(x, in1, in{END}, i3, in1)  y4 = Slice(x, i4_0, i0_n1, i2_3, in2_3)
        n = Shape<end = 1>(x)  y5 = Slice(x, n, i{END}, i2)  y6 = Slice(x, i0, n, i3)
        y7 = Slice(x, i0_1, i1_3)""",
    ),
    "gathers": Case(
        IMAGE,
        """y1 = Gather<axis = 2>(x, sn1)  y2 = Gather<axis = 1>(x, i3_n4_1)
        k = ArgMax<axis = 1, keepdims = 0>(x)  y3 = Gather(table, k)  y4 = Gather(cube, k)
        y5 = Gather<axis = 1>(cube, k)  q = Gather(bytes, k)  y6 = Cast<to = 1>(q)
        j = ArgMax<axis = 1>(x)  y7 = GatherElements<axis = 1>(x, j)
        u = Unsqueeze(k, in1)  y8 = GatherND(cube, u)  m = ReduceMin<keepdims = 0>(k)
        y9 = Gather<axis = 3>(x, m)  b = Less(x, y7)  y10 = Gather<axis = 1>(b, i2_0)""",
        {"table": (4, 3), "cube": (4, 4, 2), "bytes": codes(4, 3)},
    ),
    "pads": Case(
        IMAGE,
        """y1 = Pad(x, i0_1_2_0_1_0_0_3, half)  y2 = Pad<mode = "reflect">(x, i0_0_1_2_0_0_3_0)
        y3 = Pad<mode = "edge">(x, i2_1, , in1)""",
        {"half": 0.5},
        opset=19,
    ),
    "depth_to_space": Case(
        (2, 8, 3, 2),
        'y1 = DepthToSpace<blocksize = 2>(x)  y2 = DepthToSpace<blocksize = 2, mode = "CRD">(x)',
    ),
    "convolutions": Case(
        IMAGE,
        """y1 = Conv<pads = [1, 0, 2, 1], strides = [2, 1], dilations = [1, 2]>(x, w1, b1)
        y2 = Conv<group = 4, pads = [1, 1, 1, 1]>(x, w2)  y3 = Conv<group = 2>(x, w3)
        y4 = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w4)
        y5 = Conv<auto_pad = "SAME_LOWER">(x, w5)
        y6 = ConvTranspose<strides = [2, 2], pads = [1, 0, 1, 0], output_padding = [1, 0]>(
            x, w6, b1)
        y7 = ConvTranspose<group = 2>(x, w7)  v = Unsqueeze(x, i2)
        y8 = Conv<pads = [1, 0, 0, 1, 0, 0]>(v, w8, b1)""",
        dict.fromkeys(["w1", "w4", "w5"], (6, 4, 3, 2))
        | {"b1": (6,), "w2": (4, 1, 3, 3), "w3": (6, 2, 1, 1), "w6": (4, 6, 3, 2)}
        | {"w7": (4, 3, 2, 2), "w8": (6, 4, 2, 2, 2)},
    ),
    "signals": Case(
        SIGNAL,
        """y1 = Conv<pads = [2, 1], dilations = [2]>(x, w1, b)
        y2 = ConvTranspose<strides = [4], pads = [2, 2]>(x, w2)  y3 = GlobalAveragePool(x)
        y4 = MaxPool<kernel_shape = [3], strides = [2]>(x)
        y5 = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, , by)
        y6 = BatchNormalization(x, v, m, m2, v2)""",
        {"w1": (6, 4, 3), "b": (6,), "w2": (4, 2, 8), "by": [1, 1, 3]}
        | {"v": POSITIVE, "v2": POSITIVE, "m": (4,), "m2": (4,)},
    ),
    "pools": Case(
        IMAGE,
        """y1 = MaxPool<kernel_shape = [3, 2], strides = [2, 2], ceil_mode = 1>(x)
        y2 = AveragePool<kernel_shape = [3, 3], pads = [1, 0, 0, 1]>(x)
        y3 = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1>(x)
        y4 = GlobalAveragePool(x)  y5 = GlobalMaxPool(x)
        y6 = MaxPool<kernel_shape = [3, 3], strides = [2, 2], auto_pad = "SAME_UPPER">(x)""",
    ),
    "products": Case(
        MATRIX,
        """y1 = Gemm<transB = 1>(x, w1, b)  y2 = Gemm<alpha = 0.5, beta = 2.0>(x, w2, b)
        y3 = Gemm<transA = 1>(x, x)  y4 = Gemm<transB = 1>(x, x, one)  y5 = MatMul(x, w3)
        y6 = MatMul(x, w4)  p = MatMul(x, w5)  y7 = Add(p, one)  q = MatMul(x, w5)
        y8 = Add(q, single)""",
        {"w1": (5, 4), "w2": (4, 5), "w3": (2, 4, 5), "w4": (4,), "w5": (4, 5), "b": (5,)}
        | {"one": 1, "single": (1,)},
    ),
    "normalizations": Case(
        IMAGE,
        """y1 = BatchNormalization<epsilon = 0.001>(x, g, b, m, v)
        y2 = InstanceNormalization(x, g, b)  y3 = LayerNormalization(x, g5, b5)
        y4 = LayerNormalization<axis = 2>(x, g65)""",
        {"g": (4,), "b": (4,), "m": (4,), "v": POSITIVE, "g5": (5,), "b5": (5,), "g65": (6, 5)},
    ),
    "resizing": Case(
        IMAGE,
        """y1 = Resize(x, , whole)  y2 = Resize<mode = "linear">(x, , part)
        y3 = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(x, , whole)
        y4 = Resize<mode = "linear", coordinate_transformation_mode = "asymmetric">(x, , whole)
        n = Shape<end = 2>(x)  s = Concat<axis = 0>(n, i9_7)  y5 = Resize<mode = "linear">(x, , , s)
        y6 = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(
            x, , part)
        y7 = Resize<mode = "cubic">(x, , whole)
        y8 = Resize<mode = "cubic", coordinate_transformation_mode = "align_corners">(x, , , s)
        """,
        {"whole": [1, 1, 2, 3], "part": [1, 1, 1.5, 2]},
    ),
    "branches": Case(
        MATRIX,
        """m = ReduceMean<keepdims = 0>(x)  up = Greater(m, zero)  down = Not(up)
        y1, y2 = If(up) <
            then_branch = a () => (float[N, 5] a1, float[4] a2) {
                a1 = MatMul(x, w)  a2 = Identity(c)
            },
            else_branch = b () => (float[N, 5] b1, float[4] b2) {
                r = Relu(x)  b1 = MatMul(r, w)
                b2 = If(down) <
                    then_branch = d () => (float[4] d1) { d1 = Mul(c, m) },
                    else_branch = e () => (float[4] e1) { e1 = Neg(c) }>
            }>
        y3 = If(down) <
            then_branch = f () => (float[N, 4] f1) { f1 = Exp(x) },
            else_branch = h () => (float[N, 4] h1) { h1 = Identity(x) }>""",
        {"zero": 0, "w": (4, 5), "c": (4,)},
    ),
    "loops": Case(
        MATRIX,
        """l1, l2 = Loop(s3, , x, c) <
            body = a (int64 k, bool go, float[N, 4] u, float[4] v) => (
                bool on, float[N, 4] u2, float[4] v2) {
                on = Identity(go)  f = Cast<to = 1>(k)  p = MatMul(u, w)  u2 = Add(p, v)
                v2 = Add(v, f)
            }>
        s = Shape(x)  y1 = Reshape(l1, s)  y2 = Reshape(l2, i4)  start = Less(s0, s1)
        l3 = Loop(, start, x) <
            body = b (int64 j, bool run, float[N, 4] t) => (bool more, float[N, 4] t2) {
                t2 = Add(t, t)  m = ReduceMax<keepdims = 0>(t2)  more = Less(m, limit)
            }>
        y3 = Reshape(l3, s)""",
        {"c": (4,), "w": (4, 4), "limit": 100},
    ),
    "recurrent": Case(
        SIGNAL,
        """y1, y2, y3 = LSTM<hidden_size = 3, direction = "bidirectional">(x, w1, r1, b1)
        y4, y5 = GRU<hidden_size = 3, linear_before_reset = 1>(x, w2, r2, b2, lengths, h)
        y6 = RNN<hidden_size = 3, activations = ["Relu"]>(x, w3, r3)""",
        {"w1": (2, 12, 9), "r1": (2, 12, 3), "b1": (2, 24), "w2": (1, 9, 9), "r2": (1, 9, 3)}
        | {"b2": (1, 18), "h": (1, 4, 3), "w3": (1, 3, 9), "r3": (1, 3, 3)}
        | {"lengths": np.array([2, 1, 2, 1], np.int32)},
    ),
    "noise": Case(MATRIX, "n = RandomNormalLike<mean = 3.0, scale = 1e-6>(x)  y = Add(x, n)"),
    "quantizers": Case(
        MATRIX,
        """q = QuantizeLinear(x, step, zero)  d = DequantizeLinear(q, step, zero)
        w = DequantizeLinear<axis = 0>(codes, steps)  b = DequantizeLinear(wide, step)
        y1 = Gemm<transB = 1>(d, w, b)  p = QuantizeLinear(x, step, zero)  n = Clip(p, low, high)
        y2 = DequantizeLinear(n, step, zero)  f = QuantizeLinear<axis = 1>(floats, steps, zeros)
        v = DequantizeLinear<axis = 1>(f, steps, zeros)  y3 = MatMul(x, v)
        t = Transpose(q)  y4 = DequantizeLinear(t, step, zero)
        k = DequantizeLinear<axis = 0, block_size = 3>(square, blocks)  y5 = Add(y3, y3)
        y6 = MatMul(y5, k)""",
        {"step": 0.03, "zero": ZERO, "codes": codes(4, 4), "steps": POSITIVE / 100}
        | {
            "wide": codes(4, dtype=np.int32) * 9,
            "low": np.array(-8, np.int8),
            "high": np.array(7, np.int8),
        }
        | {"floats": (4, 4), "zeros": np.zeros(4, np.int8), "square": codes(4, 5)}
        | {"blocks": np.linspace(0.01, 0.1, 10, dtype=np.float32).reshape(2, 5)},
        opset=21,
    ),
}
