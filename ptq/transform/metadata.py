"""Keeps a result's metadata true, and says what the libraries that read it make of the result."""

from __future__ import annotations

from collections.abc import Iterator

from ptq.formats.metadata import ENTRY, Description, descriptions, folded_normalizations, restate
from ptq.graph import DType, Model, Tensor
from ptq.graph.buffers import Stored

_RUNTIME = "min_runtime_version"
_STALE = {
    "OfflineMemoryAllocation": "the tensors have changed, so plan the memory again",
    "model_control_dependencies": "its operator numbers have changed, and the order is kept",
}
_STALE_WITH_INTEGERS = {"reduced_precision_support": "it speaks of float compute only"}

_LIBRARIES = "MediaPipe and the Task Library"


def refresh_metadata(model: Model, runtime: str | None) -> list[str]:
    """Updates or drops the metadata that quantization makes stale. Returns a note for each drop."""
    tensors = [tensor for op in model.operators for tensor in op.outputs]
    has_integers = any(tensor.form.is_quantized for tensor in tensors)
    stale = _STALE | (_STALE_WITH_INTEGERS if has_integers else {})
    entries = dict(model.metadata)
    notes = [
        f"The metadata entry {name} is dropped: {why}."
        for name, why in stale.items()
        if name in entries
    ]
    model.metadata = [entry for entry in model.metadata if entry[0] not in {*stale, _RUNTIME}]
    if runtime:
        model.metadata.insert(0, (_RUNTIME, Stored(runtime.encode().ljust(16, b"\0"))))
    return notes


def refresh_descriptions(before: Model, result: Model) -> tuple[list[str], list[str]]:
    """Returns notes and warnings on the inputs and outputs that have become integers."""
    old, new = before.subgraphs[0], result.subgraphs[0]
    pairs = zip(old.inputs + old.outputs, new.inputs + new.outputs, strict=True)
    changed = [now for was, now in pairs if was.is_float and now.form.is_quantized]
    folded = folded_normalizations(before, result)
    if not (changed or folded) or ENTRY not in dict(result.metadata):
        return [], []
    if not (described := descriptions(result)):
        return [], [
            f"{ENTRY} is damaged or describes no tensor, so it is kept as it is, and the integer "
            "inputs and outputs may not fit it; write it anew, or use `io: float32`"
        ]
    limits = {t: dict(zip(("min", "max"), t.dtype.limits, strict=True)) for t in changed}
    restate(result, {tensor: limits[tensor] for tensor in changed if tensor in described})
    notes = [
        f"{tensor} takes raw pixels, by the {said.normalization} in {ENTRY}."
        for tensor, said in _pixel_inputs(result).items()
        if tensor in changed and tensor not in folded and not _misread(tensor, said)
    ]
    notes += [
        f"{tensor} takes raw pixels, as {ENTRY} now says: the model itself applies the {was}."
        for tensor, was in folded.items()
    ]
    return notes, [*misread_inputs(before, result), *_of_types(changed, new.outputs)]


def misread_inputs(before: Model, result: Model) -> list[str]:
    """A warning for each image input that was float, and now gives other results in an app."""
    pairs = zip(before.subgraphs[0].inputs, result.subgraphs[0].inputs, strict=False)
    changed = [now for was, now in pairs if was.is_float]
    found = (_misread(t, said) for t, said in _pixel_inputs(result).items() if t in changed)
    return list(filter(None, found))


def _pixel_inputs(model: Model) -> dict[Tensor, Description]:
    inputs = [t for t in model.subgraphs[0].inputs if t.dtype is DType.UINT8]
    return {t: said for t, said in descriptions(model).items() if said.is_image and t in inputs}


def _misread(tensor: Tensor, said: Description) -> str | None:
    if (normalization := said.normalization) is None:
        why = f"{ENTRY} gives no usable mean and std to set its scale by"
        fix = "add them to it"
    elif normalization.stores_pixels(tensor.form):
        return None
    elif (form := normalization.form) is None:
        why = f"no scale and zero point can express the {normalization} in {ENTRY}"
        fix = "--target mediapipe folds them into the model"
    else:
        why = f"its scale and zero point are not those of the {normalization} in {ENTRY}"
        fix = f"it needs {form.step:.6g} and {form.zero}, which ptq gives unless `ranges` names it"
    return f"{_LIBRARIES} will misread images: they copy raw pixels into {tensor}, and {why}; {fix}"


def _of_types(changed: list[Tensor], outputs: list[Tensor]) -> Iterator[str]:
    if refused := [tensor for tensor in changed if tensor.dtype is not DType.UINT8]:
        yield (
            f"the model has {ENTRY}, but {_LIBRARIES}, which read that, refuse {refused[0].dtype} "
            f"tensors such as {refused[0]}; for them, use --target mediapipe"
        )
    elif any(t in changed for t in outputs) and (floats := [t for t in outputs if t.is_float]):
        yield (
            f"MediaPipe takes outputs that are all quantized or all float, and {floats[0]} stays "
            "float32; for it, use --target mediapipe"
        )
