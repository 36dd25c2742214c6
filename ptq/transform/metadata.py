"""Updates or drops the metadata that quantization makes stale."""

from ptq.graph import Model
from ptq.graph.buffers import Stored

_RUNTIME = "min_runtime_version"
_STALE = {
    "OfflineMemoryAllocation": "the tensors have changed, so plan the memory again",
    "model_control_dependencies": "its operator numbers have changed, and the order is kept",
}
_STALE_WITH_INTEGERS = {"reduced_precision_support": "it speaks of float compute only"}


def refresh_metadata(model: Model, runtime: str | None) -> list[str]:
    """Returns notes on what was dropped."""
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
