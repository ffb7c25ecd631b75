"""Drives a merged decoder, as Optimum exports it, over given tokens."""

from collections.abc import Iterator

import numpy as np
import onnxruntime

from harness.data import Arrays

PROMPT = 4  # the tokens of the first call


def decode(session: onnxruntime.InferenceSession, batch: Arrays) -> Iterator[tuple[Arrays, Arrays]]:
    """The inputs and outputs of each call. The cache is the session's own, errors and all."""
    tokens = batch["input_ids"]
    cache = {
        each.name: np.zeros((len(tokens), each.shape[1], 0, each.shape[3]), np.float32)
        for each in session.get_inputs()
        if each.name.startswith("past_key_values")
    }
    names = [output.name for output in session.get_outputs()]
    for index, new in enumerate(np.split(tokens, range(PROMPT, tokens.shape[1]), axis=1)):
        inputs = batch | cache | {"input_ids": new, "use_cache_branch": np.array([index > 0])}
        outputs = dict(zip(names, session.run(names, inputs), strict=True))
        yield inputs, outputs
        for name in cache:
            if index == 0 or ".encoder." not in name:
                cache[name] = outputs[name.replace("past_key_values", "present")]
