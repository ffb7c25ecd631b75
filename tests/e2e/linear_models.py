"""A linear model and its labels, for the tests of the `train` step."""

import numpy as np
import pytest

IN_ORDER = {"shuffle": False, "batch_size": 64}


def classes(*shape, count=3, seed=0):
    return np.random.default_rng(seed).integers(0, count, shape)


def softmax(scores, axis=-1):
    powers = np.exp(scores - scores.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


@pytest.fixture
def linear(write_model):
    """linear(ending="Identity(s)", shape="N, 3", rows="N") has weights w [5, 3] and b [3]."""

    def write(ending="Identity(s)", shape="N, 3", rows="N"):
        return write_model(
            f"""linear (float[{rows}, 5] x) => (float[{shape}] y) {{
                [product] p = MatMul(x, w)
                [bias] s = Add(p, b)
                y = {ending}
            }}""",
            {"w": (5, 3), "b": (3,)},
        )

    return write
