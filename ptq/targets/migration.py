"""Rewrites the keys of earlier target files in today's notation, before they are validated."""

from itertools import product
from typing import Any

from ptq.ops.recurrent import SEQUENCE_LSTM
from ptq.targets.limits import OPTION, excess_phrase

Keys = dict[Any, Any]

TRAITS: dict[str, list[Keys]] = {
    "backwards": [{"slice_step": {"below": 0}}],
    "boolean": [{"dtype": "bool"}],
    "constant_operand": [{"constant_count": {"above": 0}}],
    "dilated": [{"input_rank": 4, "dilation": {"above": 1}}],
    "empty": [{"size": 0}],
    "flat_slope": [{"option.alpha": {"above": -1 / 256, "below": 1 / 256}}],
    "follows_pad": [{"producer": ["PAD", "PADV2"]}],
    "free_size": [{"free_axis": {"above": 0}}],
    "grouped": [{"groups": {"above": 1}}],
    "int64": [{"dtype": "int64"}],
    "irregular_scale": [{"scale_factor": {"not": [2**power for power in range(31)]}}],
    "large": [{"io_size": {"above": 1024}}],
    "merging_rows": [{"option.keep_num_dims": {"not": True}, "middle_length": {"above": 1}}],
    "nested_indices": [{"weights_rank": {"not": 1}}],
    "odd_depth": [{"weights_depth": {"not_multiple_of": 2}}],
    "padded": [{"padding": {"above": 0}}],
    "pointwise": [{"type": "CONV_2D", "kernel_size": 1}],
    "scalar": [{"rank": 0}],
    "single_step": [{"time_steps": 1}],
    "strided_outside_image": [{"outer_slice_step": {"not": 1}}],
    "thin": [
        {"has_input": 1, "weights_window": 1, "weights_size": {"at_most": 4096}},
        {"has_input": 1, "weights_window": {"not": 1}, "weights_depth": {"below": 8}},
    ],
    "thin_scaling": [
        {"type": "DEPTHWISE_CONV_2D", "weights_window": 1, "weights_size": {"at_most": 8}}
    ],
    "unscaled_axis": [{"scale_factor": 1}],
}
"""The conditions that replace a trait; of several, any is enough. Other traits are now flags."""

_RECURRENT_DEFAULTS = {
    "lstm_variants": True,
    "lstm_intermediates": True,
    "svdf_needs_relu": True,
    "svdf_needs_bias": False,
    "svdf_int8_state": False,
}
_NOT_PLAIN = "{target} has only the plain LSTM, and this one has "
_NO_BIAS = {"ops": "SVDF", "why": "{target} crashes on an SVDF without a bias"}
_RECURRENT_LIMITS: dict[tuple[str, bool], list[Keys]] = {
    ("lstm_variants", False): [
        {
            "ops": SEQUENCE_LSTM,
            "when": {"lstm_feature": ["CIFG", "peepholes", "projection", "layer_normalization"]},
            "why": _NOT_PLAIN + "{lstm_feature}",
        },
        {
            "ops": SEQUENCE_LSTM,
            "when": {"activation": {"not": "TANH"}},
            "why": _NOT_PLAIN + "an activation other than TANH",
        },
    ],
    ("svdf_needs_relu", True): [
        {
            "ops": "SVDF",
            "mode": "static",
            "when": {"activation": {"not": "RELU"}},
            "why": "{target}'s integer SVDF runs only with the activation RELU",
        }
    ],
    ("svdf_needs_bias", True): [
        _NO_BIAS | {"mode": ["float", "weight_only", "dynamic"], "when": {"lacks_input": 3}},
        _NO_BIAS
        | {"mode": "static", "when": {"lacks_input": 3, "output_dtype": {"not": "float32"}}},
    ],
}
"""For a value of a key under `recurrent`, the limits that replace it. The key is their `id`."""
RECURRENT_IDS = {key for key, _ in _RECURRENT_LIMITS}


def migrate_recurrent(target: Keys) -> Keys:
    """Replaces the key `recurrent`. What is malformed is left for validation to report."""
    target = dict(target)
    given = target.pop("recurrent", None)
    if not isinstance(given, dict):
        return target if given is None else target | {"recurrent": given}
    flags = dict(_RECURRENT_DEFAULTS)
    for key, value in given.items():
        if key in flags and value in (True, False):
            flags[key] = value
        elif value is not None:
            target[f"recurrent.{key}"] = value
    # The key replaced the inherited one as a whole, so even a default overrides.
    added = []
    for (key, value), entries in _RECURRENT_LIMITS.items():
        if flags.pop(key) == value:
            added += [entry | {"id": key} for entry in entries]
    if isinstance(limits := target.get("limits") or [], list):
        target["limits"] = limits + added
    target["waive"] = _listed(target.get("waive")) + sorted(RECURRENT_IDS)
    return flags | target


def migrate_limit(entry: Any) -> list[Any]:
    """Moves `options`, `traits`, `except_custom`, `single_block` and `max_*` into `when`.

    An entry applied if any of its `max_*` was exceeded, so it becomes one entry for each.
    """
    if not isinstance(entry, dict):
        return [entry]
    entry = dict(entry)
    when = _listed(entry.pop("when", None))
    if entry.get("single_block") in (True, False, None) and entry.pop("single_block", None):
        when.append({"blocks_per_row": 1})
    if codes := entry.pop("except_custom", None):
        when.append({"custom_code": {"not": codes}})
    if isinstance(entry.get("options"), dict | None):
        options = entry.pop("options", None) or {}
        when.append({f"{OPTION}{name}": values for name, values in options.items()})
    names = map(str, _listed(entry.pop("traits", None)))
    traits = [TRAITS.get(name, [{name: True}]) for name in names]
    bounds = {key[4:]: entry.pop(key) for key in list(entry) if str(key).startswith("max_")}

    variants: list[tuple[Keys, Keys]] = []
    for name, most in bounds.items():
        if most is not None:
            why = entry.get("why") and f"{excess_phrase(name, most)}: {entry['why']}"
            variants.append((entry | {"why": why}, {name: {"above": most}}))
    return [
        keys | {"when": [*when, *conditions, bound]}
        for keys, bound in variants or [(entry, {})]
        for conditions in product(*traits)
    ]


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
