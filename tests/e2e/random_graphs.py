"""Seeded random models, and random options to quantize them with."""

import random
import re

import numpy as np

BATCH = 8


class RandomGraph:
    """`text` and `weights` are for write_model; its input "x" has the shape `input_shape`."""

    def __init__(self, seed, opset, steps=8):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.opset, self.lines, self.weights, self.layers = opset, [], {}, []
        spatial = self.pick((), (6,), (6,), (6, 6), (6, 6), (6, 6), (4, 4, 4))
        self.input_shape = (BATCH, self.pick(4, 6), *spatial)
        self.shapes = {"x": self.input_shape}

        tensor = self.layer("x")
        kinds = [self.layer] * 4 + [self.activate] * 2
        kinds += [self.combine, self.arithmetic, self.rearrange, self.resample, self.control]
        for _ in range(steps):
            source = tensor if self.random.random() < 0.85 else self.pick(*self.shapes)
            tensor = self.pick(*kinds)(source)
        read = {word for line in self.lines for word in re.findall(r"\w+", line.split("=", 1)[1])}
        outputs = [
            name
            for name in list(self.shapes)[1:]
            if name not in read or self.random.random() < 0.08
        ]
        batch = self.pick("N", BATCH)
        declared = ", ".join(self.declare(name, name, batch) for name in outputs)
        body = "\n".join(self.lines)
        self.weights = {name: value for name, value in self.weights.items() if name in read}
        self.text = f"g ({self.declare('x', 'x', batch)}) => ({declared}) {{\n{body}\n}}"

    def pick(self, *choices):
        return self.random.choice(choices)

    def declare(self, name, like, batch="?"):
        return f"float{[batch, *self.shapes[like][1:]]} {name}".replace("'", "")

    def constant(self, value, dtype=np.float32):
        name = f"c{len(self.weights)}"
        self.weights[name] = np.array(value, dtype)
        return name

    def integers(self, *values):
        return self.constant(values, np.int64)

    def weight(self, *shape, fan_in=4):
        twins = [
            name
            for name, value in self.weights.items()
            if value.shape == shape and value.dtype == np.float32
        ]
        if twins and self.random.random() < 0.3:
            return self.pick(*twins)
        return self.constant(self.numbers.standard_normal(shape) / np.sqrt(fan_in))

    def add(self, expression, shape, is_layer=False):
        name = f"t{len(self.shapes):02}"
        self.lines.append(f"[{name}] {name} = {expression}")
        self.shapes[name] = tuple(shape)
        if is_layer:
            self.layers.append(name)
        return name

    def layer(self, x):
        if len(self.shapes[x]) > 2 and self.random.random() < 0.7:
            y = self.convolution(x)
        else:
            y = self.product(x)
        return self.activate(y) if self.random.random() < 0.4 else y

    def convolution(self, x):
        _, inputs, *spatial = self.shapes[x]
        group = self.pick(1, 1, inputs, 2 - inputs % 2)
        outputs = self.pick(4, 6) if group <= 2 else group * self.pick(1, 1, 2)
        size, dilation = self.pick(1, 3), self.pick(1, 1, 2)
        kernel, pads = [size] * len(spatial), [size // 2 * dilation] * 2 * len(spatial)
        op = self.pick("Conv", "Conv", "Conv", "Conv", "ConvTranspose")
        channels = (outputs, inputs // group) if op == "Conv" else (inputs, outputs // group)
        operands = [x, self.weight(*channels, *kernel, fan_in=inputs // group * np.prod(kernel))]
        operands += self.pick([], [self.weight(outputs)], [self.weight(outputs)])
        keys = f"group = {group}, pads = {pads}, dilations = {[dilation] * len(spatial)}"
        return self.add(f"{op}<{keys}>({', '.join(operands)})", (BATCH, outputs, *spatial), True)

    def product(self, x):
        *rows, inputs = self.shapes[x]
        outputs = self.pick(4, 6)
        shape = (*rows, outputs)
        if len(rows) == 1 and self.random.random() < 0.7:
            flip = self.pick(0, 1)
            weight = self.weight(*((outputs, inputs) if flip else (inputs, outputs)), fan_in=inputs)
            bias = self.pick(None, (outputs,), (outputs,), (1, outputs), (1,), ())
            operands = [x, weight] + ([] if bias is None else [self.weight(*bias)])
            keys = f"transB = {flip}, alpha = {self.pick(1.0, 0.5)}, beta = {self.pick(1.0, 2.0)}"
            return self.add(f"Gemm<{keys}>({', '.join(operands)})", shape, True)
        form = (
            self.pick("plain", "plain", "plain", "first", "stacked") if len(rows) > 1 else "plain"
        )
        if form == "first":
            return self.add(
                f"MatMul({self.weight(outputs, rows[-1])}, {x})",
                (*rows[:-1], outputs, inputs),
                True,
            )
        stack = rows[1:-1] if form == "stacked" else []
        y = self.add(f"MatMul({x}, {self.weight(*stack, inputs, outputs)})", shape, True)
        return self.add(f"Add({y}, {self.weight(outputs)})", shape) if self.pick(0, 1) else y

    def activate(self, x):
        op = self.pick(
            *["Relu", "Clip"] * 3, "Sigmoid", "LeakyRelu", "HardSigmoid", "Tanh", "Softmax"
        )
        if op != "Clip":
            return self.add(f"{op}({x})", self.shapes[x])
        bounds = self.pick((0, 6), (-1, 1), (0.25, 2), (-2, -0.25), (None, 0.7), (-0.3, None))
        low, high = ('""' if bound is None else self.constant(bound) for bound in bounds)
        return self.add(f"Clip({x}, {low}, {high})", self.shapes[x])

    def combine(self, x):
        shape = self.shapes[x]
        other = self.pick(*(name for name in self.shapes if self.shapes[name] == shape))
        op = self.pick("Add", "Add", "Mul", "Concat")
        if op == "Concat":
            return self.add(f"Concat<axis = 1>({x}, {other})", (BATCH, 2 * shape[1], *shape[2:]))
        return self.add(f"{op}({x}, {other})", shape)

    def arithmetic(self, x):
        shape = self.shapes[x]
        size = self.pick((), shape[-1:], (shape[1], *[1] * (len(shape) - 2)))
        operands = self.random.sample([x, self.weight(*size, fan_in=1)], 2)
        return self.add(f"{self.pick('Add', 'Sub', 'Mul')}({', '.join(operands)})", shape)

    def rearrange(self, x):
        _, channels, *spatial = self.shapes[x]
        op = self.pick("Transpose", "Reshape", "Flatten", "Split", "Slice")
        half = (BATCH, channels // 2, *spatial)
        if op == "Split" and channels % 2 == 0:
            first, second = (f"t{len(self.shapes) + i:02}" for i in (0, 1))
            sizes = self.integers(half[1], half[1])
            self.lines.append(f"{first}, {second} = Split<axis = 1>({x}, {sizes})")
            self.shapes |= {first: half, second: half}
            return self.pick(first, second)
        if op == "Slice" and channels > 1:
            start, end, axis = (self.integers(value) for value in (0, half[1], 1))
            return self.add(f"Slice({x}, {start}, {end}, {axis})", half)
        if op == "Flatten":
            return self.add(f"Flatten({x})", (BATCH, channels * int(np.prod(spatial))))
        if op == "Reshape":
            sizes = (channels, int(np.prod(spatial)))
            return self.add(f"Reshape({x}, {self.integers(0, *sizes)})", (BATCH, *sizes))
        order = [0, *range(2, len(spatial) + 2), 1]
        return self.add(f"Transpose<perm = {order}>({x})", (BATCH, *spatial, channels))

    def resample(self, x):
        _, channels, *spatial = self.shapes[x]
        op = self.pick("MaxPool", "AveragePool", "AveragePool", "GlobalAveragePool", "Resize")
        rank = len(spatial)
        if rank == 0 or min(spatial) < 3:
            return self.layer(x)
        if op == "GlobalAveragePool":
            return self.add(f"{op}({x})", (BATCH, channels, *[1] * rank))
        if op == "Resize":
            mode = self.pick("nearest", "linear") if rank == 2 else "nearest"
            scales = self.constant([1, 1, *[2] * rank])
            shape = (BATCH, channels, *(2 * size for size in spatial))
            return self.add(f'Resize<mode = "{mode}">({x}, "", {scales})', shape)
        pad, stride, ceil = self.pick(0, 1), self.pick(1, 2), self.pick(0, 1)
        dilation = self.pick(1, 2) if self.opset >= 19 and min(spatial) >= 5 else 1
        keys = f"kernel_shape = {[3] * rank}, pads = {[pad] * 2 * rank}, ceil_mode = {ceil}"
        keys += f", strides = {[stride] * rank}"
        keys += f", dilations = {[dilation] * rank}" if self.opset >= 19 else ""
        keys += f", count_include_pad = {self.pick(0, 1)}" if op == "AveragePool" else ""
        room = [size + 2 * pad - 2 * dilation - 1 + ceil * (stride - 1) for size in spatial]
        return self.add(f"{op}<{keys}>({x})", (BATCH, channels, *(n // stride + 1 for n in room)))

    def control(self, x):
        shape, tag = self.shapes[x], len(self.shapes)

        def inner(source, result):
            if len(shape) > 2 and self.pick(0, 1):
                weight = self.weight(shape[1], shape[1], *[1] * (len(shape) - 2), fan_in=shape[1])
                return f"{result} = Conv({source}, {weight}, {self.weight(shape[1])})"
            weight = self.weight(shape[-1], shape[-1], fan_in=shape[-1])
            return f"{result} = MatMul({source}, {weight})"

        if self.pick(0, 1):
            state, result = f"state{tag}", f"next{tag}"
            body = f"""b (int64 i{tag}, bool go{tag}, {self.declare(state, x)})
                => (bool again{tag}, {self.declare(result, x)})
                {{ again{tag} = Identity(go{tag})\n {inner(state, result)} }}"""
            return self.add(f'Loop({self.constant(2, np.int64)}, "", {x}) <body = {body}>', shape)
        self.lines.append(f"top{tag} = ReduceMax<keepdims = 0>(x)")
        self.lines.append(f"test{tag} = Less(top{tag}, {self.constant(self.pick(0, 99))})")
        branches = (
            f"{role}_branch = b () => ({self.declare(f'{role}{tag}', x)}) "
            f"{{ {inner(x, f'{role}{tag}')} }}"
            for role in ("then", "else")
        )
        return self.add(f"If(test{tag}) <{', '.join(branches)}>", shape)

    def options(self, target):
        """For the quantize step. The first layer is never excluded, so that one is left."""
        choices = {
            "calibrator": self.pick("kl", "hist", "avg", "emd", "ptf", "abs_max", "min_max"),
            "per_channel": False,
            "activations": "symmetric",
            "full": True,
            "bias_correction": False,
        }
        if target != "tensorrt":
            choices |= {"weight_bits": self.pick(4, 6), "activation_bits": self.pick(5, 7)}
            choices["overrides"] = [{"match": self.pick(*self.layers), "activation_bits": 6}]
        if len(self.layers) > 1:
            choices["exclude"] = [self.pick(*self.layers[1:])]
        return {key: value for key, value in choices.items() if self.random.random() < 0.25}
