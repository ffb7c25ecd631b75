"""Each deployment target's rules, and its agreement with float in OpenVINO or ONNX Runtime."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
from harness.openvino_runtime import run_in_openvino
from harness.results import Results, run_benchmark
from harness.runtime import Classifier, first_outputs
from harness.target_rules import RULES, Graph
from harness.wring import Wring, quantize_recipe


def measure(folder: Path, wring: Wring, results: Results) -> None:
    classifier = Classifier(folder)
    for target, rules in RULES.items():
        model = wring.run(target, quantize_recipe(folder, target)).model
        graph = Graph(model)
        for rule in rules:
            broken = list(rule(graph))
            found = f"{len(broken)} nodes break it, first {broken[0]}" if broken else "holds"
            results.check(
                f"{target}: {rule.__name__.replace('_', ' ')}", found, "holds", not broken
            )

        if target in ("openvino", "onednn"):
            logits, types = run_in_openvino(model, classifier.batches)
            runtime, quality = "OpenVINO", classifier.quality_of(logits)
            integer = sum(name in ("u8", "i8") for name in types)
            results.at_least(f"{target}: integer kernels", integer, max(len(types), 1))
        else:
            logits = np.concatenate(first_outputs(model, classifier.batches, saturate=False))
            runtime, quality = "ONNX Runtime", classifier.quality_of(logits)
        results.rows.append({"target": target, "runtime": runtime} | asdict(quality))
        results.at_least(f"{target}: agreement in {runtime}", quality.agreement, 0.95)


if __name__ == "__main__":
    run_benchmark(__doc__, ["resnet18"], measure)
