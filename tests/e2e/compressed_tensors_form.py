"""A folder in compressed-tensors' form, decoded by that format's rules and checked by vLLM's."""

import re

import ml_dtypes
import numpy as np

PARTS = (
    "weight_packed",
    "weight_scale",
    "weight_global_scale",
    "weight_zero_point",
    "weight_shape",
)
FUSED = (r"[qkv]_proj$", r"(gate|up)_proj$")


def scheme_of(module, config):
    """None for a module that stays float."""

    def is_among(targets):
        return any(re.match(t[3:], module) if t.startswith("re:") else t == module for t in targets)

    if is_among(config["ignore"]):
        return None
    groups = config["config_groups"].values()
    (group,) = (g for g in groups if g["targets"] == ["Linear"] or is_among(g["targets"]))
    return group


def unpack(words, bits, count):
    """Unsigned codes along the last axis, lowest bits first."""
    stream = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), axis=-1, bitorder="little")
    return stream[:, : count * bits].reshape(len(words), count, bits) @ (1 << np.arange(bits))


def decode(parts, scheme):
    bits = scheme["num_bits"]
    if "weight" in parts:
        codes = parts["weight"].astype(np.float32)
    elif scheme["type"] == "float":
        nibbles = unpack(parts["weight_packed"], 4, 2 * parts["weight_packed"].shape[1])
        codes = nibbles.astype(np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    else:
        codes = unpack(parts["weight_packed"], bits, parts["weight_shape"][1]) - 2 ** (bits - 1)

    def spread(grid):
        rows, columns = scheme.get("block_structure") or np.divide(codes.shape, grid.shape)
        return grid.repeat(int(rows), 0).repeat(int(columns), 1)[: len(codes), : codes.shape[1]]

    scales = np.atleast_2d(parts["weight_scale"])
    scales = 2.0 ** (scales - 127.0) if scales.dtype == np.uint8 else scales.astype(np.float32)
    if not scheme["symmetric"]:
        zeros = unpack(parts["weight_zero_point"].T, bits, len(codes)).T - 2 ** (bits - 1)
        codes = codes - spread(zeros)
    return codes * spread(scales / parts.get("weight_global_scale", 1))


def quantized_modules(folder):
    return [name.removesuffix(".weight_scale") for name in folder.weights if "weight_scale" in name]


def float_weights(folder):
    stored, config = folder.weights, folder.config["quantization_config"]
    for module in quantized_modules(folder):
        names = [part for part in (*PARTS, "weight") if f"{module}.{part}" in stored]
        parts = {part: stored.pop(f"{module}.{part}") for part in names}
        stored[f"{module}.weight"] = decode(parts, scheme_of(module, config)["weights"])
    return {name: values for name, values in stored.items() if not name.endswith("_scale")}


def check_rules_of_vllm(folder):
    """Groups divide the inputs; layers that it fuses share a scheme, and every global scale."""
    stored, config = folder.weights, folder.config["quantization_config"]
    shared = {}
    for name, values in float_weights(folder).items():
        module = name.removesuffix(".weight")
        if values.ndim != 2 or "embed_tokens" in name:
            continue
        scheme = scheme_of(module, config)
        assert (scheme is not None) == (f"{module}.weight_scale" in stored), module
        if scheme:
            assert values.shape[1] % scheme["weights"].get("group_size", 1) == 0, module
        parts = ("weight_global_scale", "input_global_scale", "input_scale")
        own = (
            scheme,
            [stored[key].item() for part in parts if (key := f"{module}.{part}") in stored],
        )
        for pattern in FUSED:
            if re.search(pattern, module):
                rows, _ = scheme["weights"].get("block_structure", (1, 1)) if scheme else (1, 1)
                assert len(values) % rows == 0, module
                assert shared.setdefault((re.sub(pattern, "", module), pattern), own) == own, module
