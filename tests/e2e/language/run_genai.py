"""run_genai.py IDS.npy FOLDER...: leaves in each `tokens.npy`, the first row and eight more."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai

prompt = np.load(sys.argv[1])[0]
for folder in map(Path, sys.argv[2:]):
    model = genai.Model(str(folder))
    options = genai.GeneratorParams(model)
    options.set_search_options(do_sample=False, max_length=len(prompt) + 8)
    generator = genai.Generator(model, options)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    np.save(folder / "tokens.npy", generator.get_sequence(0))
