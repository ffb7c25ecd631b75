"""First inputs for the readers of language models: the tests' tiny ones."""

import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "e2e"))
import language_models as tiny


def folders():
    for case in tiny.CASES:
        with tempfile.TemporaryDirectory() as name:
            folder = tiny.write_folder(Path(name), case, "F8_E4M3")
            weights = b"=WEIGHTS=" + (folder / "model.safetensors").read_bytes()
        for keys in (tiny.CASES[case], tiny.reference(case)["config"]):
            yield json.dumps(keys).encode() + weights
