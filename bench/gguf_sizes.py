"""GGUF files of a given size against `llama-quantize`'s mixes, judged by `llama-perplexity`.

Both read the same 16 x 512 tokens of WikiText-2's validation set, from which llama.cpp makes an
importance matrix. wring is given the size of each of llama.cpp's files as `max_size`, in one
`wring bench`. llama.cpp's programs must be on the PATH.
"""

from pathlib import Path

from harness.language import MODELS, check_ratios, means, run_language_benchmark
from harness.llama_cpp import Judge
from harness.results import Results
from harness.wring import Wring

MIXES = dict.fromkeys(MODELS, ("IQ3_XS", "IQ4_NL", "Q4_K_M")) | {"gpt2": ("Q2_K", "IQ3_XXS")}
MOST_OF_PEERS_KL = (0.35, 0.5)


def measure(data: Path, folder: Path, wring: Wring, results: Results) -> None:
    judge, mixes = Judge.prepare(folder.name, data, folder / "cache"), MIXES[folder.name]
    sizes = [judge.quantize(mix).stat().st_size for mix in mixes]
    recipe = judge.recipe([{"quantize_weights": {}}])
    outputs = wring.sweep("sizes", recipe, "steps.quantize_weights.max_size", sizes)

    for mix, size, output in zip(mixes, sizes, outputs, strict=True):
        file = output / "model.gguf"
        own, peer = judge.divergences(file), judge.peer_divergences(mix)
        results.rows.append({"quantizer": mix, "bytes": size} | means(peer))
        results.rows.append({"quantizer": "wring", "bytes": file.stat().st_size} | means(own))
        share = file.stat().st_size / size
        results.check(f"the share of {mix}'s size", share, "0.99 to 1", 0.99 <= share <= 1)
        check_ratios(results, f"{mix}'s", own, peer, MOST_OF_PEERS_KL)


if __name__ == "__main__":
    run_language_benchmark(__doc__, MIXES, measure)
