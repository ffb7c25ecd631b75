"""What the tests of the layer-by-layer solvers share."""

import numpy as np
from quantized import normal


def correlated(*shape, seed=0):
    """Values whose last axis is correlated and unevenly scaled, as a layer's inputs are."""
    size = shape[-1]
    mixing = normal(size, size, seed=100) * np.geomspace(1, 0.03, size)[:, None]
    return (normal(*shape, seed=seed) @ mixing).astype(np.float32)


def smooth_images(*shape, seed=0):
    values = normal(*shape, seed=seed).cumsum(-1).cumsum(-2) / shape[-1]
    return (values + 0.5).astype(np.float32)


def curvature(rows):
    """The damped Gram matrix that the manual describes, for a layer with no bias to correct."""
    gram = rows.T.astype(np.float64) @ rows
    gram /= gram.diagonal().mean()
    count, columns = rows.shape
    return gram + np.diag(gram.diagonal() * 0.1 * columns / count + 0.01)


def codes_of(result, layer):
    """A layer's integer weights, which may be stored behind a Cast."""
    name = result.quantizer(layer, 1).input[0]
    name = result.producers[name].input[0] if name in result.producers else name
    return result.constants[name].astype(np.int64)
