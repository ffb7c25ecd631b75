"""Writes references.npz: what transformers saves and computes for each of language_models.CASES.

It needs torch, transformers 5 and ml_dtypes, which the tests then do without.
"""

import copy
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file
from transformers import AutoConfig, AutoModelForCausalLM

sys.path.insert(0, str(Path(__file__).parents[1]))
import language_models as tiny


def as_saved(keys, folder):
    config = AutoConfig.for_model(**copy.deepcopy(keys))
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    return {
        "config": json.loads((folder / "config.json").read_text()),
        "shapes": {name: values.shape for name, values in tensors.items()},
    }


def logits_of(folder):
    model, loading = AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not any(loading.values()), loading
    with torch.no_grad():
        return model(torch.from_numpy(tiny.token_ids())).logits.numpy()


def main():
    saved, logits = {}, {}
    for case, keys in tiny.CASES.items():
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            saved[case] = as_saved(keys, folder)
            tiny.write_folder(folder, case, weights=tiny.seeded_weights(saved[case]["shapes"]))
            logits[case] = tiny.kept_logits(logits_of(folder))
    text = np.frombuffer(json.dumps(saved).encode(), np.uint8)
    np.savez_compressed(tiny.REFERENCES, saved=text, **logits)


if __name__ == "__main__":
    main()
