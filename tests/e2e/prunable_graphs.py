"""Seeded random models, made of the structures that pruning must follow, as exporters write them.

Each structure takes a tensor and its channels, and gives the same. Images are [N, C, 4, 4], and
sequences [N, T, 8].
"""

import random

import numpy as np

SIDE = 4
WIDTH = 8  # of a sequence


class PrunableGraph:
    """`text` and `weights` are for write_model.

    `narrowed` gives the weight and output axis of each layer that must lose channels, `whole` a
    part of the reason for each that must not, and `heads` the head count of each attention.
    """

    def __init__(self, seed, opset, structures):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.opset, self.lines, self.weights, self.shared = opset, [], {}, {}
        self.narrowed, self.whole, self.heads = {}, {}, {}
        self.batch = self.pick("N", "N", 2)
        self.length = self.pick("T", SIDE * SIDE)
        x, channels = self.conv("x", 3, 12), 12
        for structure in structures:
            if structure in IMAGE_STRUCTURES:
                x, channels = getattr(self, structure)(x, channels)
        self.add(f"Identity({self.classify(x, channels)})", "scores")
        tokens = "tokens"
        for structure in structures:
            if structure in SEQUENCE_STRUCTURES:
                branch = getattr(self, structure)(self.layer_norm(tokens))
                tokens = self.add(f"Add({tokens}, {branch})")
        self.add(f"Identity({tokens})", "states")
        sequence = f"float[{self.batch}, {self.length}, {WIDTH}]"
        body = "\n".join(self.lines)
        self.text = f"""g (float[{self.batch}, 3, {SIDE}, {SIDE}] x, {sequence} tokens)
            => (float[{self.batch}, 5] scores, {sequence} states) {{\n{body}\n}}"""

    def inputs(self):
        batch = 3 if self.batch == "N" else self.batch
        length = 7 if self.length == "T" else self.length
        shapes = {"x": (batch, 3, SIDE, SIDE), "tokens": (batch, length, WIDTH)}
        return {name: self.normal(shape) for name, shape in shapes.items()}

    def pick(self, *choices):
        return self.random.choice(choices)

    def normal(self, shape):
        return self.numbers.standard_normal(shape).astype(np.float32)

    def add(self, expression, name=None):
        name = name or f"t{len(self.lines)}"
        self.lines.append(f"[{name}] {name} = {expression}")
        return name

    def constant(self, value, dtype=np.float32):
        name = f"c{len(self.weights)}"
        self.weights[name] = np.array(value, dtype)
        return name

    def weight(self, *shape, fan_in=4):
        return self.constant(self.normal(shape) / np.sqrt(fan_in))

    def integers(self, values):
        """Equal lists are one constant, whoever reads them."""
        if str(values) not in self.shared:
            self.shared[str(values)] = self.constant(values, np.int64)
        return self.shared[str(values)]

    def size(self, x, axis):
        picked = self.add(f"Gather({self.add(f'Shape({x})')}, {self.integers(axis)})")
        return self.add(f"Unsqueeze({picked}, {self.integers([0])})")

    def shape(self, *sizes):
        """From numbers, and tensors of one size."""
        if all(isinstance(size, int) for size in sizes):
            return self.integers(list(sizes))
        pieces = [self.integers([size]) if isinstance(size, int) else size for size in sizes]
        return self.add(f"Concat<axis = 0>({', '.join(pieces)})")

    def reshape(self, x, *sizes):
        return self.add(f"Reshape({x}, {self.shape(*sizes)})")

    def transpose(self, x, *order):
        return self.add(f"Transpose<perm = {list(order)}>({x})")

    def batch_size(self, x):
        return self.pick(0, self.size(x, 0))

    def slice(self, x, start, end, axis):
        bounds = [self.shape(bound) for bound in (start, end, axis)]
        return self.add(f"Slice({x}, {', '.join(bounds)})")

    def split(self, x, sizes, axis):
        name = f"t{len(self.lines)}"
        names = [f"{name}_{i}" for i in range(len(sizes))]
        if len(set(sizes)) == 1 and self.pick(True, False):
            count = f", num_outputs = {len(sizes)}" if self.opset >= 18 else ""
            call = f"Split<axis = {axis}{count}>({x})"
        else:
            call = f"Split<axis = {axis}>({x}, {self.integers(sizes)})"
        self.lines.append(f"[{name}] {', '.join(names)} = {call}")
        return names

    def concat(self, *parts, axis=1):
        return self.add(f"Concat<axis = {axis}>({', '.join(parts)})")

    def mean(self, x, axes, keep=1):
        if self.opset >= 18:
            return self.add(f"ReduceMean<keepdims = {keep}>({x}, {self.integers(axes)})")
        return self.add(f"ReduceMean<keepdims = {keep}, axes = {axes}>({x})")

    def bias(self, channels):
        """Exporters keep one copy of equal biases, behind Identity nodes."""
        if self.random.random() < 0.7:
            return self.weight(channels)
        if channels not in self.shared:
            self.shared[channels] = self.weight(channels)
        return self.add(f"Identity({self.shared[channels]})")

    def expect(self, layer, weight, axis, whole):
        if whole:
            self.whole[layer] = whole
        else:
            self.narrowed[layer] = (weight, axis)
        return layer

    def conv(self, x, inputs, outputs, group=1, whole=None):
        side = self.pick(1, 3)
        w = self.weight(outputs, inputs // group, side, side, fan_in=inputs // group * side**2)
        bias = self.pick("", f", {self.bias(outputs)}")
        layer = self.add(f"Conv<group = {group}, pads = {[side // 2] * 4}>({x}, {w}{bias})")
        return self.expect(layer, w, 0, whole)

    def dense(self, x, inputs, outputs, whole=None):
        if self.pick(True, False):
            w = self.weight(inputs, outputs, fan_in=inputs)
            layer = self.expect(self.add(f"MatMul({x}, {w})"), w, 1, whole)
        else:
            w = self.weight(outputs, inputs, fan_in=inputs)
            layer = self.expect(self.add(f"MatMul({x}, {self.transpose(w, 1, 0)})"), w, 0, whole)
        return self.add(f"Add({self.weight(outputs)}, {layer})")

    def activate(self, x):
        op = self.pick("Relu", "Sigmoid", "Tanh", "Softplus", "HardSigmoid", "gelu", "relu6")
        if op == "gelu":
            erf = self.add(f"Erf({self.add(f'Div({x}, {self.constant(1.414)})')})")
            return self.add(f"Mul({x}, {self.add(f'Add({erf}, {self.constant(1)})')})")
        if op == "relu6":
            return self.add(f"Clip({x}, {self.constant(0)}, {self.constant(6)})")
        return self.add(f"{op}({x})")

    def classify(self, x, channels):
        way = self.pick("flatten", "constant", "computed", "mean", "pool")
        columns = channels if way in ("mean", "pool") else channels * SIDE * SIDE
        if way == "pool":
            x = self.add(f"GlobalAveragePool({x})")
        if way == "mean":
            x = self.mean(x, [2, -1], keep=0)
        elif way == "flatten":
            x = self.add(f"Flatten({x})")
        elif way == "computed":
            x = self.reshape(x, self.size(x, 0), self.pick(-1, columns))
        else:
            x = self.reshape(x, -1, columns)
        w = self.weight(5, columns, fan_in=columns)
        layer = self.add(f"Gemm<transB = 1>({x}, {w}, {self.weight(5)})")
        return self.expect(layer, w, 0, "the model's output")

    def residual(self, x, channels):
        branch = self.conv(self.activate(self.conv(x, channels, 8)), 8, channels)
        return self.activate(self.add(f"{self.pick('Add', 'Sub', 'Max')}({x}, {branch})")), channels

    def dense_block(self, x, channels):
        return self.concat(x, self.activate(self.conv(x, channels, 6))), channels + 6

    def concat_into_residual(self, x, channels):
        joined = self.concat(self.conv(x, channels, 4), self.conv(x, channels, 8))
        return self.add(f"Add({joined}, {self.conv(x, channels, 12)})"), 12

    def split_and_join(self, x, channels):
        first = self.pick(4, 6)
        a, b = self.split(self.conv(x, channels, 12), [first, 12 - first], 1)
        return self.concat(self.conv(b, 12 - first, 6), a), 6 + first

    def chunk(self, x, channels):
        x = self.conv(x, channels, 12)
        size = self.size(x, 1)
        half = self.add(f"Div({self.add(f'Add({size}, {self.shape(1)})')}, {self.shape(2)})")
        middle = self.pick(half, 6, -6)
        a, b = self.slice(x, 0, middle, 1), self.slice(x, middle, self.pick(size, 12, 2**62), 1)
        if self.pick(True, False):
            return self.add(f"Mul({a}, {self.activate(b)})"), 6
        return self.concat(b, self.activate(a)), 12

    def depthwise(self, x, channels):
        outputs = channels * self.pick(1, 2)
        return self.activate(self.conv(x, channels, outputs, group=channels)), outputs

    def grouped(self, x, channels):
        x = self.pick(
            lambda: self.conv(x, channels, 24),
            lambda: self.concat(self.conv(x, channels, 8), self.conv(x, channels, 16)),
        )()
        x = self.activate(self.conv(x, 24, 24, group=self.pick(2, 3)))
        return self.conv(self.conv(x, 24, 12, group=self.pick(2, 3)), 12, 8), 8

    def transposed(self, x, channels):
        group = self.pick(1, 2, 8)
        w = self.weight(8, 16 // group, 2, 2)
        x = self.conv(x, channels, 8)
        x = self.add(f"ConvTranspose<group = {group}, strides = [2, 2]>({x}, {w}, {self.bias(16)})")
        self.expect(x, w, 0 if group == 8 else 1, None)
        return self.conv(self.halve(x), 16, 8), 8

    def halve(self, x):
        op = self.pick("MaxPool", "AveragePool")
        return self.add(f"{op}<kernel_shape = [2, 2], strides = [2, 2]>({x})")

    def normalization(self, x, channels):
        gain, bias = self.weight(channels), self.bias(channels)
        if self.pick(True, False):
            return self.add(f"InstanceNormalization<epsilon = 0.1>({x}, {gain}, {bias})"), channels
        mean, variance = self.weight(channels), self.constant(self.numbers.uniform(1, 2, channels))
        return self.add(f"BatchNormalization({x}, {gain}, {bias}, {mean}, {variance})"), channels

    def group_norm(self, x, channels):
        x = self.conv(x, channels, 12)
        if self.opset >= 21:
            weights = f"{self.weight(12)}, {self.weight(12)}"
            return self.conv(
                self.add(f"GroupNormalization<num_groups = 4>({x}, {weights})"), 12, 8
            ), 8
        rows = self.reshape(x, 0, 4, -1)
        weights = f"{self.constant([1] * 4)}, {self.constant([0] * 4)}"
        rows = self.add(f"InstanceNormalization({rows}, {weights})")
        x = self.add(f"Reshape({rows}, {self.add(f'Shape({x})')})")
        return self.conv(self.add(f"Mul({x}, {self.weight(12, 1, 1)})"), 12, 8), 8

    def per_channel_arithmetic(self, x, channels):
        values = self.constant(self.numbers.uniform(1, 2, channels))
        op = self.pick("PRelu", "Mul", "Div", "Add")
        return self.add(f"{op}({x}, {self.reshape(values, 1, channels, 1, 1)})"), channels

    def resize(self, x, channels):
        if self.pick(True, False):
            return self.halve(self.add(f"Resize({x}, , {self.constant([1, 1, 2, 2])})")), channels
        leading = self.pick(
            lambda: [self.slice(self.add(f"Shape({x})"), 0, 2, 0)],
            lambda: [self.size(x, 0), channels],
        )()
        sizes = self.shape(*leading, 2 * SIDE, 2 * SIDE)
        return self.halve(self.add(f'Resize<mode = "linear">({x}, , , {sizes})')), channels

    def pad(self, x, channels):
        extra = self.pick(0, 4)
        pads = self.integers([0, extra, 2, 2, 0, extra, 2, 2])
        x = self.halve(self.add(f"Pad({x}, {pads}, {self.constant(self.pick(0, 1))})"))
        return x, channels + 2 * extra

    def channels_last(self, x, channels):
        hidden = self.activate(self.dense(self.transpose(x, 0, 2, 3, 1), channels, 16))
        return self.transpose(self.dense(hidden, 16, 8), 0, 3, 1, 2), 8

    def squeeze_and_excite(self, x, channels):
        if self.pick(True, False):
            gate = self.conv(
                self.activate(self.conv(self.mean(x, [2, 3]), channels, 4)), 4, channels
            )
        else:
            pooled = self.reshape(self.add(f"GlobalAveragePool({x})"), self.size(x, 0), channels)
            gate = self.dense(self.activate(self.dense(pooled, channels, 4)), 4, channels)
            gate = self.reshape(
                gate, self.batch_size(x), self.pick(channels, self.size(x, 1)), 1, 1
            )
        gate = self.add(f"Sigmoid({gate})")
        if self.pick(True, False):
            gate = self.add(f"Expand({gate}, {self.add(f'Shape({x})')})")
        return self.add(f"Mul({x}, {gate})"), channels

    def shared_weight(self, x, channels):
        group = self.pick(1, 2)
        w = self.weight(6, 8 // group, 1, 1)
        inputs = [self.activate(self.conv(x, channels, 8)) for _ in range(2)]
        layers = [self.add(f"Conv<group = {group}>({each}, {w})") for each in inputs]
        self.expect(layers[0], w, 0, None)
        return self.conv(self.concat(*layers), 12, 8), 8

    def shuffle(self, x, channels):
        x = self.concat(self.conv(x, channels, 8), self.conv(x, channels, 8))
        x = self.transpose(self.reshape(x, self.batch_size(x), 2, 8, SIDE, SIDE), 0, 2, 1, 3, 4)
        return self.conv(self.reshape(x, 0, self.pick(-1, 16), SIDE, SIDE), 16, 8), 8

    def pixel_shuffle(self, x, channels):
        mode = self.pick("DCR", "CRD")
        x = self.add(f'DepthToSpace<blocksize = 2, mode = "{mode}">({self.conv(x, channels, 16)})')
        return self.conv(self.add(f"SpaceToDepth<blocksize = 2>({x})"), 16, 8), 8

    def obstacle(self, x, channels):
        branch = "b () => (float[?, 8, 4, 4] {0}_y) {{ {0}_y = {1}(X) }}"
        name = f"b{len(self.lines)}"
        call, reason = self.pick(
            (lambda: "Softmax<axis = 1>(X)", "normalizes across"),
            (lambda: "LRN<size = 3>(X)", "normalizes across"),
            (lambda: f"CumSum(X, {self.integers(1)})", "(CumSum)"),
            (lambda: f"Gather<axis = 1>(X, {self.integers([7, 6, 5, 4, 0, 1, 2, 3])})", "by index"),
            (
                lambda: (
                    f"If<then_branch = {branch.format(name + 'a', 'Relu')}, else_branch = "
                    f"{branch.format(name + 'b', 'Tanh')}>({self.constant(True, bool)})"
                ),
                "sub-graph",
            ),
        )
        x = self.conv(x, channels, 8, whole=reason)
        return self.conv(self.add(call().replace("X", x)), 8, 8), 8

    def size_in_arithmetic(self, x, channels):
        x = self.conv(x, channels, 8, whole="computes with its size")
        count = self.add(f"Cast<to = 1>({self.size(x, 1)})")
        return self.conv(self.add(f"Div({x}, {count})"), 8, 8), 8

    def layer_norm(self, x):
        gain, bias = self.weight(WIDTH, fan_in=1), self.weight(WIDTH)
        if self.pick(True, False):
            return self.add(f"LayerNormalization({x}, {gain}, {bias})")
        x = self.add(f"Sub({x}, {self.mean(x, [-1])})")
        variance = self.mean(self.add(f"Pow({x}, {self.constant(2)})"), [-1])
        deviation = self.add(f"Sqrt({self.add(f'Add({variance}, {self.constant(1e-5)})')})")
        x = self.add(f"Mul({self.add(f'Div({x}, {deviation})')}, {gain})")
        return self.add(f"Add({x}, {bias})")

    def project_back(self, x, inputs):
        return self.dense(x, inputs, WIDTH, whole="the model's input")

    def feed_forward(self, x):
        return self.project_back(self.activate(self.dense(x, WIDTH, 16)), 16)

    def gated_feed_forward(self, x):
        if self.pick(True, False):
            gate, value = self.split(self.dense(x, WIDTH, 24), [12, 12], -1)
        else:
            gate, value = self.dense(x, WIDTH, 12), self.dense(x, WIDTH, 12)
        return self.project_back(self.add(f"Mul({self.activate(gate)}, {value})"), 12)

    def first_projection(self, x, outputs, heads):
        first = len(self.narrowed)
        y = self.dense(x, WIDTH, outputs)
        self.heads[list(self.narrowed)[first]] = heads
        return y

    def attend(self, x, q, k, v, heads):
        """From [N, heads, T, 4] to the width of the sequence."""
        if self.pick(True, False):
            scores = self.add(f"MatMul({q}, {self.transpose(k, 0, 1, 3, 2)})")
        else:
            scores = self.add(f'Einsum<equation = "...id,...jd->...ij">({q}, {k})')
        depth = self.add(f"Sqrt({self.add(f'Cast<to = 1>({self.size(q, -1)})')})")
        scores = self.add(f"Div({scores}, {depth})")
        scores = self.add(f"Add({scores}, {self.weight(heads, 1, 1)})")
        if self.pick(True, False):
            shares = self.add(f"Softmax({scores})")
        else:  # as a Softmax of an old opset is converted
            rows = self.add(f"Softmax({self.add(f'Flatten<axis = 3>({scores})')})")
            shares = self.add(f"Reshape({rows}, {self.add(f'Shape({scores})')})")
        y = self.transpose(self.add(f"MatMul({shares}, {v})"), 0, 2, 1, 3)
        y = self.reshape(y, self.size(x, 0), self.size(x, 1), self.pick(-1, heads * 4))
        return self.project_back(y, heads * 4)

    def to_heads(self, x, parts, heads):
        """One computed shape serves all the parts."""
        sizes = self.pick((heads, 4), (-1, 4), (heads, -1))
        shape = self.shape(self.batch_size(x), self.size(x, 1), *sizes)
        return [self.transpose(self.add(f"Reshape({y}, {shape})"), 0, 2, 1, 3) for y in parts]

    def separate_attention(self, x):
        heads = self.pick(2, 3, 6)
        q = self.first_projection(x, heads * 4, heads)
        k, v = (self.dense(x, WIDTH, heads * 4) for _ in range(2))
        return self.attend(x, *self.to_heads(x, [q, k, v], heads), heads)

    def fused_attention(self, x):
        heads = self.pick(2, 3, 6)
        fused = self.first_projection(x, heads * 12, heads)
        leading = self.size(x, 0), self.size(x, 1)
        layout = self.pick("split", "thirds first", "heads first")
        if layout == "split":
            parts = self.to_heads(x, self.split(fused, [heads * 4] * 3, 2), heads)
        elif layout == "thirds first":
            fused = self.transpose(self.reshape(fused, *leading, 3, heads, 4), 2, 0, 3, 1, 4)
            parts = [self.add(f"Gather({fused}, {self.integers(i)})") for i in range(3)]
        else:
            fused = self.transpose(self.reshape(fused, *leading, heads, 12), 0, 2, 1, 3)
            parts = self.split(fused, [4, 4, 4], -1)
        return self.attend(x, *parts, heads)

    def heads_in_batch_attention(self, x):
        """As torch.nn.MultiheadAttention is exported."""
        batch, length = self.size(x, 0), self.size(x, 1)
        fused = self.first_projection(self.transpose(x, 1, 0, 2), 48, 4)
        fused = self.transpose(self.reshape(fused, length, batch, 3, 16), 2, 0, 1, 3)
        merged = self.add(f"Mul({batch}, {self.shape(4)})")
        parts = []
        for i in range(3):
            part = self.reshape(self.add(f"Gather({fused}, {self.integers(i)})"), length, merged, 4)
            parts.append(self.reshape(self.transpose(part, 1, 0, 2), batch, 4, length, 4))
        return self.attend(x, *parts, 4)

    def grouped_query_attention(self, x):
        [q] = self.to_heads(x, [self.first_projection(x, 24, 3)], 6)
        batch, length = self.size(x, 0), self.size(x, 1)
        parts = []
        for part in self.to_heads(x, [self.dense(x, WIDTH, 12) for _ in range(2)], 3):
            part = self.add(f"Unsqueeze({part}, {self.integers([2])})")
            part = self.add(f"Expand({part}, {self.shape(batch, 3, 2, length, 4)})")
            parts.append(self.reshape(part, batch, 6, length, 4))
        return self.attend(x, q, *parts, 6)


IMAGE_STRUCTURES = [
    "residual",
    "dense_block",
    "concat_into_residual",
    "split_and_join",
    "chunk",
    "depthwise",
    "grouped",
    "transposed",
    "normalization",
    "group_norm",
    "per_channel_arithmetic",
    "resize",
    "pad",
    "channels_last",
    "squeeze_and_excite",
    "shared_weight",
    "shuffle",
    "pixel_shuffle",
    "obstacle",
    "size_in_arithmetic",
]
SEQUENCE_STRUCTURES = [
    "feed_forward",
    "gated_feed_forward",
    "separate_attention",
    "fused_attention",
    "heads_in_batch_attention",
    "grouped_query_attention",
]
STRUCTURES = IMAGE_STRUCTURES + SEQUENCE_STRUCTURES
