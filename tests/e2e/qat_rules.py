"""The range methods of docs/train.md in NumPy, and SGD on a chain of products that uses them."""

import numpy as np


class Grid:
    """One quantizer. `codes` is (lowest, highest); a weight's channels are its columns."""

    def __init__(self, scale, zero, codes, method, centred=False, rate=0.9, window=10000):
        self.scale, self.zero = np.float64(scale), float(zero)
        self.codes, self.method, self.centred = codes, method, centred
        self.rate, self.window = rate, window
        low, high = self.span()
        self.history = [(-high if centred else low, high)]

    def span(self):
        return [(code - self.zero) * self.scale for code in self.codes]

    def round(self, x):
        self.x, self.steps = x, np.rint(x / self.scale)
        self.clamped = np.clip(self.steps + self.zero, *self.codes) - self.zero
        return self.clamped * self.scale

    def round_weights(self, w):
        if self.method in ("abs_max", "channel_wise_abs_max"):
            axis = None if self.method == "abs_max" else 0
            self.scale = np.abs(w).max(axis) / self.codes[1] + np.zeros_like(self.scale)
        return self.round(w)

    def descend(self, gradient, learning_rate):
        """Gives the input's gradient. A learned scale descends on its logarithm."""
        if "abs_max" in self.method:
            return gradient
        inside = self.steps == self.clamped
        slope = np.where(inside, self.steps - self.x / self.scale, self.clamped)
        if self.method == "pact":
            low, high = self.span()
            inside = (low < self.x) & (self.x < high)
            slope = np.where(inside, 0, self.clamped)
        if self.method != "fixed":
            of_scale = np.sum(gradient * slope, 0 if np.ndim(self.scale) else None)
            self.scale = self.scale * np.exp(-learning_rate * self.scale * of_scale)
        return gradient * inside

    def follow(self):
        if "abs_max" not in self.method:
            return
        top = np.abs(self.x).max()
        seen = (-top, top) if self.centred else (min(self.x.min(), 0), max(self.x.max(), 0))
        self.history.append(seen)
        history = np.array(self.history)
        low, high = seen
        if self.method == "moving_average_abs_max":
            low, high = np.average(history, 0, self.rate ** np.arange(len(history))[::-1])
        if self.method == "range_abs_max":
            low, high = history[-self.window :, 0].min(), history[-self.window :, 1].max()
        if self.centred:
            self.scale = high / (self.codes[1] - self.zero)
        else:
            self.scale = (high - low) / (self.codes[1] - self.codes[0])
            self.zero = self.codes[0] + np.rint(-low / self.scale)


def descend(layers, batches, learning_rate):
    """Minimizes the mean squared error. A layer is (input's Grid, weights' Grid, weights)."""
    for x, targets in batches:
        operands = []
        for activations, grid, weights in layers:
            operands.append((activations.round(x), grid.round_weights(weights)))
            x = np.matmul(*operands[-1])
        gradient = 2 * (x - targets) / x.size
        for (activations, grid, weights), (a, w) in zip(layers[::-1], operands[::-1], strict=True):
            weights -= learning_rate * grid.descend(a.T @ gradient, learning_rate)
            gradient = activations.descend(gradient @ w.T, learning_rate)
            activations.follow()
