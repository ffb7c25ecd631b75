"""SmolLM2-135M to IQ4_NL on one thread: its time in forward passes, and what bfloat16 changes.

The forward pass is transformers', in float32 on one thread, over as many tokens as wring solves on.
KL is from the file as transformers unpacks it.
"""

import time
from pathlib import Path

import torch
from harness.language import check_ratios, means, run_language_benchmark
from harness.results import Results
from harness.texts import CALIBRATION_CHUNKS, TOKENS_OF_CHUNK
from harness.transformers_judge import TransformersJudge, load, predictor
from harness.wring import Wring
from transformers import AutoModelForCausalLM

MOST_PASSES = 4
MOST_GROWTH_OF_KL = 1.05
OWN_TOKENS = {"given": 0, "default": CALIBRATION_CHUNKS * TOKENS_OF_CHUNK}


def time_forward_pass(judge: TransformersJudge, tokens: int) -> float:
    predict, ids = predictor(load(judge.folder)), judge.chunks("wikitext")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.inference_mode():
        predict(ids[0])
        start = time.process_time()
        for chunk in range(tokens // TOKENS_OF_CHUNK):
            predict(ids[chunk % len(ids)])
        seconds = time.process_time() - start
    torch.set_num_threads(threads)
    return seconds


def measure(data: Path, case: Path, wring: Wring, results: Results) -> None:
    judge = TransformersJudge.prepare("smollm2-135m", data, case.parent / "smollm2-135m/cache")
    own_tokens = OWN_TOKENS[case.name]
    recipe = judge.recipe([{"quantize_weights": {"type": "iq4_nl", "own_text": own_tokens > 0}}])
    forward = time_forward_pass(judge, CALIBRATION_CHUNKS * TOKENS_OF_CHUNK + own_tokens)
    results.rows.append({"run": "a forward pass", "CPU seconds": forward})
    found = {}
    for precision in ("auto", "float32"):
        output = wring.run(
            precision, recipe | {"format": "gguf", "threads": 1, "precision": precision}
        )
        model = AutoModelForCausalLM.from_pretrained(
            output.model.parent, gguf_file="model.gguf", dtype=torch.float32
        )
        found[precision] = judge.divergences(predictor(model))
        passes = output.cpu_seconds / forward
        row = {"run": precision, "CPU seconds": output.cpu_seconds, "passes": passes}
        results.rows.append(row | means(found[precision]))
        if precision == "auto":
            results.at_most("forward passes", passes, MOST_PASSES)
    check_ratios(results, "float32's", found["auto"], found["float32"], (MOST_GROWTH_OF_KL,) * 2)


if __name__ == "__main__":
    run_language_benchmark(__doc__, OWN_TOKENS, measure, ranks=1)
