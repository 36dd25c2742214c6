"""The recipes that litert-quantizer knows by name, as the entries of its JSON format."""

from functools import cache
from typing import Any

Entries = list[dict[str, Any]]

_HADAMARD = "DECOMPOSED_HADAMARD_ROTATION"
_VARIANTS: dict[str, dict[str, Any]] = {
    "c": {},
    "c_hr": {"algorithm": _HADAMARD},
    "b32": {"granularity": "BLOCKWISE_32"},
    "b64": {"granularity": "BLOCKWISE_64"},
}


def _recipe(
    bits: int,
    *,
    operation: str = "*",
    regex: str = ".*",
    algorithm: str = "min_max_uniform_quantize",
    granularity: str = "CHANNELWISE",
    symmetric: bool = True,
    **config: object,
) -> Entries:
    """One entry, for dynamic kernels unless the `config` says otherwise."""
    weights = {"num_bits": bits, "granularity": granularity, "symmetric": symmetric}
    config = {"weight_tensor_config": weights, "compute_precision": "INTEGER"} | config
    return [
        {"regex": regex, "operation": operation, "algorithm_key": algorithm, "op_config": config}
    ]


def _gemma4(variant: dict[str, Any]) -> dict[str, Entries]:
    table = _recipe(4, operation="EMBEDDING_LOOKUP", **variant)
    layers = _recipe(4, operation="FULLY_CONNECTED", **variant)
    layers += _recipe(8, operation="FULLY_CONNECTED", regex="per_layer")
    return {
        "tf_lite_embedder": table,
        "tf_lite_per_layer_embedder": table,
        "tf_lite_prefill_decode": layers,
    }


@cache
def named_recipes() -> dict[str, Entries | dict[str, Entries]]:
    """Those of its release 0.11, without the sample."""
    found: dict[str, Entries | dict[str, Entries]] = {}
    for bits in (8, 4):
        found[f"dynamic_wi{bits}_afp32"] = _recipe(bits)
        found[f"dynamic_wi{bits}_afp32_hadamard"] = _recipe(bits, algorithm=_HADAMARD)
        found[f"weight_only_wi{bits}_afp32"] = _recipe(bits, compute_precision="FLOAT")
        found[f"default_af32w{bits}float"] = _recipe(
            bits, compute_precision="FLOAT", symmetric=False
        )
    for bits in (8, 16):
        activations = {"num_bits": bits, "symmetric": bits == 16}
        static = _recipe(8, activation_tensor_config=activations)
        found[f"static_wi8_ai{bits}"] = found[f"default_a{bits}w8"] = static
    for suffix, variant in _VARIANTS.items():
        found |= {f"dynamic_wi{n}{suffix}_afp32": _recipe(n, **variant) for n in (8, 4, 2)}
        found[f"gemma4_mixed48_{suffix}".replace("_c", "")] = _gemma4(variant)
    found["dynamic_legacy_wi8_afp32"] = _recipe(8, min_weight_elements=1024)
    found["dynamic_wi8_afp32_litertlm"] = _recipe(8)
    return found
