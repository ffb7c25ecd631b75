"""run_builder.py IDS.npy FOLDER...: leaves onnxruntime-genai's `fp32` and `int4` in each."""

import subprocess
import sys

for folder in sys.argv[2:]:
    for precision in ("fp32", "int4"):
        files = ["-i", folder, "-o", f"{folder}/{precision}", "-c", f"{folder}/cache"]
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
        subprocess.run([*builder, *files, "-p", precision, "-e", "cpu"], check=True)
