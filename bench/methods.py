"""What each of the quantize step's methods gains and costs, taken one at a time."""

import re
import subprocess
from pathlib import Path

from harness import REPOSITORY
from harness.results import Results, run_benchmark
from harness.runtime import Classifier
from harness.wring import Recipe, Wring, quantize_recipe

PLAIN: Recipe = {"bias_correction": False, "equalize": False, "smooth": False, "calibrator": "mse"}
PLAIN["repair"] = False
METHODS: dict[str, Recipe] = {
    "none": {},
    "bias_correction": {"bias_correction": True},
    "equalize": {"equalize": True},
    "equalize: calibrated": {"equalize": "calibrated"},
    "smooth": {"smooth": True},
    "calibrator: auto": {"calibrator": "auto"},
}
# Each model's own settings, and the methods that are not tried on it.
MODELS: dict[str, tuple[Recipe, list[str]]] = {
    "mobilenet_v1_fashion": ({"per_channel": False}, []),
    "ppocr_direction": ({"per_channel": False}, []),
    "resnet18": ({}, ["equalize: calibrated"]),
    "distilbert": ({}, ["equalize", "equalize: calibrated"]),
}


def count_passes(recipe: Path) -> int:
    command = [str(REPOSITORY / "build/wring"), "check", str(recipe)]
    plan = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return int(re.findall(r"(\d+) to calibrate", plan)[0])


def measure(folder: Path, wring: Wring, results: Results) -> None:
    classifier = Classifier(folder)
    settings, skipped = MODELS[folder.name]
    plain_db = None
    for number, (method, keys) in enumerate(METHODS.items()):
        if method in skipped:
            continue
        recipe = quantize_recipe(folder) | {"steps": [{"quantize": PLAIN | settings | keys}]}
        output = wring.run(f"method{number}", recipe)
        quality = classifier.quality(output.model)
        plain_db = quality.sqnr_db if plain_db is None else plain_db
        results.rows.append(
            {
                "method": method,
                "sqnr_db": quality.sqnr_db,
                "gain_db": quality.sqnr_db - plain_db,
                "top1": quality.top1,
                "passes": count_passes(wring.scratch / f"method{number}.yaml"),
                "cpu_seconds": output.cpu_seconds,
            }
        )


if __name__ == "__main__":
    run_benchmark(__doc__, MODELS, measure)
