"""As run_transformers.py, with two of the libraries' shortcuts taken away.

compressed-tensors unpacks 4-bit floats to bfloat16, whatever the model's type. And transformers
stacks a block's experts, which drops their zero points, global scales and rounding of activations;
here each has Linear modules, as when llm-compressor loads it.
"""

import runpy
from functools import partial
from pathlib import Path

import torch
from compressed_tensors.compressors.nvfp4 import base
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeMLP
from transformers.monkey_patching import register_patch_mapping


class Experts(torch.nn.ModuleList):
    def __init__(self, config):
        width = config.moe_intermediate_size
        super().__init__(Qwen3MoeMLP(config, width) for _ in range(config.num_experts))
        self.gate_up_proj = self.down_proj = torch.empty(0)  # transformers initializes these

    def forward(self, x, chosen, shares):
        weights = torch.zeros(len(x), len(self)).scatter(1, chosen, shares)
        return sum(weights[:, [number]] * expert(x) for number, expert in enumerate(self))


base.unpack_fp4_from_uint8 = partial(base.unpack_fp4_from_uint8, dtype=torch.float32)
register_patch_mapping({"Qwen3MoeExperts": Experts})
register_checkpoint_conversion_mapping("qwen3_moe", [], overwrite=True)
runpy.run_path(str(Path(__file__).with_name("run_transformers.py")))
