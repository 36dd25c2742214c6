"""Revises choices that would make the file larger than it has to be."""

from collections.abc import Collection
from dataclasses import replace

from ptq.graph import DType
from ptq.ops import Precision
from ptq.ops.folding import sparse_source, stored_bytes
from ptq.planning.choices import Choice, Chooser

_SCALE_BYTES = 4


def store_tables_once(choices: Collection[Choice], chooser: Chooser) -> None:
    """A table that is also a layer's weights follows the layer, to share its copy."""
    layers = {w.tensor.buffer: c for c in choices if c.is_layer for w in c.weights}
    for choice in choices:
        if not (choice.got.weights and choice.weights[0].is_lookup):
            continue
        layer = layers.get(choice.weights[0].tensor.buffer)
        if layer is None or layer.got.granularity is None or _stored(layer) == _stored(choice):
            continue
        if not choice.is_static and choice.settings.weights != layer.settings.weights:
            continue  # The rules ask for two forms.
        for mode in ("dynamic", "weight_only"):
            shared = layer.got._replace(mode=mode, activations=None)
            if chooser.against(choice, shared) is None:
                choice.got = shared
                choice.settings = replace(choice.settings, weights=layer.settings.weights)
                choice.reasons = [f"it shares its table with operator #{layer.op.number}"]
                break
        else:
            why = f"it cannot read the form of operator #{layer.op.number}, so it has a second copy"
            choice.reasons.append(why)


def keep_sparse(choices: Collection[Choice], chooser: Chooser) -> None:
    """Where dense integers would take more room than the sparse floats did.

    Only static int8 convolutions read sparse integers rightly, so other layers stay as they are.
    """
    sparse = [c for c in choices if any(sparse_source(w.tensor) for w in c.weights)]
    if not sparse or sum(map(_growth, choices)) <= 0:
        return
    if chooser.target.missing_kernel("DENSIFY", Precision("static", activations=DType.INT8)):
        return
    for choice in sparse:
        asked = choice.settings.weights
        keeps_zeros = asked.rounding == "nearest" and not asked.sequential
        is_plain = choice.got.weights is DType.INT8 and keeps_zeros
        if choice.is_static and is_plain and choice.op.kind == "CONV_2D":
            choice.stays_sparse = True
        else:
            chooser.keep_if_smaller(choice)


def _stored(choice: Choice) -> tuple[object, ...]:
    return choice.got.weights, choice.got.granularity


def _growth(choice: Choice) -> int:
    """About how many bytes its weights, scales and bias gain."""
    if (dtype := choice.got.weights) is None or choice.is_kept:
        return 0
    per_channel = _SCALE_BYTES * (choice.got.granularity == "channel")
    if choice.got.activations:
        per_channel = 2 * per_channel + choice.got.activations.bits // 2
    return sum(
        dtype.nbytes(each.tensor.size) + per_channel * each.channels - stored_bytes(each.tensor)
        for each in choice.weights
    )
