"""run_transformers.py IDS.npy FOLDER...: leaves `logits.npy` in each folder.

Warnings, such as those for a missing or a spare tensor, go to standard error.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

transformers.logging.disable_progress_bar()
torch.set_num_threads(1)
ids = torch.from_numpy(np.load(sys.argv[1]))
for folder in map(Path, sys.argv[2:]):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        logits = model(ids, attention_mask=torch.ones_like(ids)).logits
    np.save(folder / "logits.npy", logits.numpy())
