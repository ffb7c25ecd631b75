"""Tiny Hugging Face folders with seeded weights, and what transformers computes with them."""

import json
import struct
import zlib
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np

REFERENCES = Path(__file__).parent / "language" / "references.npz"
VOCABULARY = 288
LENGTH = 301  # three runs of queries, the last one short
TYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "I8": np.int8,
    "U8": np.uint8,
    "I32": np.int32,
    "I64": np.int64,
    "BOOL": np.bool_,
}

TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 257}
SIZES = TOKENS | {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
TRAINED = "original_max_position_embeddings"
YARN = {"type": "yarn", "factor": 8.0, TRAINED: 64}
LONG = {"short_factor": [1.0, 1.1, 1.3], "long_factor": [1.0, 2.0, 5.0], "type": "longrope"}
WINDOW = {"use_sliding_window": True, "sliding_window": 40}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 40}
GEMMA3 = GEMMA | {"num_hidden_layers": 3, "sliding_window_pattern": 3, "rope_theta": 5e4}
GPT2 = TOKENS | {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512}


def config(family, **keys):
    return {"model_type": family} | SIZES | keys


def scaled(**keys):
    return config("llama", head_dim=16, rope_theta=500.0, rope_scaling=keys or None)


# As transformers 4 spells them. After a change, run language/make_references.py.
CASES = {
    "llama": scaled(),
    "llama-tied": config("llama", tie_word_embeddings=True, rms_norm_eps=0.01),
    "llama-biases": config("llama", attention_bias=True, mlp_bias=True, num_key_value_heads=4),
    "llama-gelu": config("llama", hidden_act="gelu", num_key_value_heads=1),
    "rope-linear": scaled(type="linear", factor=4.0),
    "rope-dynamic": scaled(type="dynamic", factor=4.0) | {"max_position_embeddings": 100},
    "rope-dynamic-short": scaled(type="dynamic", factor=4.0),
    "rope-llama3": scaled(
        rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **{TRAINED: 64}
    ),
    "rope-yarn": scaled(**YARN),
    "rope-yarn-scaled": scaled(**YARN, mscale=2.0, mscale_all_dim=0.5),
    "rope-yarn-ramp": scaled(
        **YARN, beta_fast=4, beta_slow=2, truncate=False, attention_factor=1.1
    ),
    "rope-proportional": scaled(rope_type="proportional", factor=2.0, partial_rotary_factor=0.5),
    "mistral": config("mistral", sliding_window=None),
    "mistral-window": config("mistral", sliding_window=40),
    "mixtral": config("mixtral", num_local_experts=4),
    "qwen2": config("qwen2", sliding_window=40, max_window_layers=0, rope_scaling=YARN),
    "qwen2-window": config("qwen2", **WINDOW, max_window_layers=1),
    "qwen3": config("qwen3", head_dim=16, tie_word_embeddings=True),
    "qwen3-biases": config("qwen3", head_dim=16, attention_bias=True),
    "qwen3_moe": config("qwen3_moe", **EXPERTS, head_dim=16, norm_topk_prob=True),
    "qwen3_moe-mixed": config(
        "qwen3_moe",
        **EXPERTS,
        **WINDOW,
        num_hidden_layers=4,
        decoder_sparse_step=2,
        mlp_only_layers=[3],
    ),
    "gemma2": config("gemma2", **GEMMA, attn_logit_softcapping=2.0, final_logit_softcapping=3.0),
    "gemma2-plain": config(
        "gemma2",
        **GEMMA | {"query_pre_attn_scalar": 7},
        attn_logit_softcapping=None,
        final_logit_softcapping=None,
    ),
    "gemma3": config(
        "gemma3_text",
        **GEMMA3,
        rope_local_base_freq=300.0,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
    "phi3": config("phi3"),
    "phi3-window": config("phi3", sliding_window=200),
    "phi3-long": config("phi3", partial_rotary_factor=0.75, rope_scaling=LONG, **{TRAINED: 64}),
    "phi3-short": config(
        "phi3",
        partial_rotary_factor=0.75,
        rope_scaling=LONG | {"type": "su", TRAINED: 512},
        max_position_embeddings=2048,
        **{TRAINED: 512},
    ),
    "gpt2": GPT2,
    "gpt2-scales": GPT2
    | {"n_inner": 48, "activation_function": "relu", "scale_attn_by_inverse_layer_idx": True},
}
FAMILIES = [name for name in CASES if "-" not in name]


def token_ids():
    """Two sequences. The first is the bytes of some letters, so that a prompt can spell it."""
    random = np.random.RandomState(0)  # whose stream is fixed for good
    rows = [random.randint(ord("a"), ord("z"), LENGTH), random.randint(0, VOCABULARY, LENGTH)]
    return np.array(rows, np.int64)


def kept_logits(logits):
    """What the references hold: the first sequence's last logits, and some of every token's."""
    return np.concatenate([logits[0, -1], logits.reshape(-1)[:: VOCABULARY - 1]])


def seeded_weights(shapes):
    """Every type of 16 bits or more holds these values exactly."""
    weights = {}
    for name, shape in shapes.items():
        values = np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.2, shape)
        is_gain = len(shape) == 1 and name.endswith(".weight")
        weights[name] = (np.round(values * 128) / 128 + is_gain).astype(np.float32)
    return weights


@cache
def reference(case):
    """Its `logits`; and as transformers 5 saves it, its `config` and its tensors' `shapes`."""
    with np.load(REFERENCES) as stored:
        return json.loads(stored["saved"].tobytes())[case] | {"logits": stored[case]}


def weights_of(case):
    return seeded_weights(reference(case)["shapes"])


def write_safetensors(path, tensors, misalignment=0):
    names = {np.dtype(dtype): name for name, dtype in TYPES.items()}
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, values in tensors.items():
        span = [end, end := end + values.nbytes]
        header[name] = {"dtype": names[values.dtype], "shape": values.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8 + misalignment)
    data = b"".join(values.tobytes() for values in tensors.values())
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def write_folder(folder, case, dtype="F32", keys=None, weights=None, shards=1):
    """`keys` and `weights` take the place of the case's own."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(keys or CASES[case]))
    weights = {name: w.astype(TYPES[dtype]) for name, w in (weights or weights_of(case)).items()}
    if shards == 1:
        write_safetensors(folder / "model.safetensors", weights)
        return folder
    files = [f"model-{number + 1:05}-of-{shards:05}.safetensors" for number in range(shards)]
    homes = {name: files[place % shards] for place, name in enumerate(weights)}
    for file in files:
        write_safetensors(folder / file, {n: w for n, w in weights.items() if homes[n] == file})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def predict(wring, folder, model, ids=None, **options):
    """The logits that wring gives. Its files go in `folder`."""
    np.savez(folder / "ids.npz", input_ids=token_ids() if ids is None else ids)
    wring("predict", model, folder / "ids.npz", folder / "logits.npz", **options)
    with np.load(folder / "logits.npz") as outputs:
        return outputs["logits"]
