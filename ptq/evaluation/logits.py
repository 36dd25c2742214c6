"""Makes the logits behind a model's probabilities and class numbers readable.

A confident classifier's probabilities hide its error: they move only for the few samples whose best
two classes are close. Its logits show the error on every sample.
"""

from __future__ import annotations

from collections.abc import Mapping

from ptq.graph import Array, Model, Signature, Tensor
from ptq.ops import CONVERSIONS
from ptq.runtime import exposed

LOGITS = "\nlogits"
"""Added to an output's name, it names the logits from which that output is made."""
RETYPING = (*CONVERSIONS, "CAST", "RESHAPE", "EXPAND_DIMS", "SQUEEZE")

Sources = Mapping[str, tuple[str, float | None]]
"""By the name under which values are compared: where they are found, and a factor for them."""


def with_logits(model: Model) -> Model:
    """The model, with the logits behind its outputs as further outputs."""
    logits = {
        f"{name}{LOGITS}{number}": found[0]
        for number, entry in enumerate(model.entries)
        for name, tensor in entry.outputs.items()
        if (found := _logits_of(tensor))
    }
    return exposed(model, logits) if logits else model


def sources_of(entry: Signature, number: int) -> Sources:
    """Which outputs of the entry at `number`, in a model `with_logits`, are compared."""
    sources: dict[str, tuple[str, float | None]] = {}
    for name, tensor in entry.outputs.items():
        if LOGITS not in name:
            sources[name] = name, None
            if found := _logits_of(tensor):
                sources[name + LOGITS] = f"{name}{LOGITS}{number}", found[1]
    return sources


def picked(sources: Sources, values: Mapping[str, Array]) -> dict[str, Array]:
    return {
        name: values[key] if factor is None else values[key] * factor
        for name, (key, factor) in sources.items()
        if key in values
    }


def before_retyping(tensor: Tensor) -> Tensor:
    """The tensor of which this is only another type or shape."""
    while (op := tensor.producer) and op.kind in RETYPING and op.operands:
        tensor = op.operands[0]
    return tensor


def _logits_of(tensor: Tensor) -> tuple[Tensor, float] | None:
    """The input of the SOFTMAX, LOGISTIC or ARG_MAX that makes a tensor, and its temperature."""
    op = before_retyping(tensor).producer
    if op is None or not op.operands or (source := op.operands[0]).is_constant:
        return None
    if op.kind == "ARG_MAX":
        axis = op.operands[1]
        is_last = axis.is_constant and axis.stored().ravel()[0] in (-1, len(source.shape) - 1)
        return _logits_of(source) or (source, 1) if is_last else None
    has_classes = op.kind == "SOFTMAX" and min(source.shape[-1:], default=0) > 1
    return (source, op.option("beta", 1)) if has_classes or op.kind == "LOGISTIC" else None
