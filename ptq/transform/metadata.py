"""Updates or drops the metadata that quantization makes stale."""

from contextlib import suppress

from ptq.graph import Buffer, Model
from ptq.graph.buffers import Stored
from ptq.ops.versions import OLDEST_RUNTIME, first_runtime

_RUNTIME = "min_runtime_version"
_STALE = {
    "OfflineMemoryAllocation": "the tensors have changed, so plan the memory again",
    "model_control_dependencies": "its operator numbers have changed, and the order is kept",
}
_STALE_WITH_INTEGERS = {"reduced_precision_support": "it speaks of float compute only"}


def refresh_metadata(model: Model) -> tuple[list[str], list[str]]:
    """Returns notes on what was dropped, and warnings of what the user has to update."""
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
    if runtime := _least_runtime(model, entries.get(_RUNTIME)):
        model.metadata.insert(0, (_RUNTIME, Stored(runtime.encode().ljust(16, b"\0"))))

    warnings = []
    if model.unknown_tables:
        warnings.append(
            f"the model has fields from a newer schema, in {', '.join(model.unknown_tables)}, and "
            "they are dropped; upgrade ptq and ai-edge-litert, or check the result with care"
        )
    return notes, warnings


def _least_runtime(model: Model, stated: Buffer | None) -> str | None:
    codes = {(op.kind, op.version) for op in model.operators if op.kind != "CUSTOM"}
    runtimes: list[tuple[int, ...] | None] = [first_runtime(*code) for code in codes]
    if None in runtimes:
        # What operators outside the table need, only the old entry knows.
        if stated is None:
            return None
        with suppress(ValueError):
            runtimes.append(tuple(map(int, stated.read().tobytes().rstrip(b"\0").split(b"."))))
    newest = max(filter(None, runtimes), default=OLDEST_RUNTIME)
    return ".".join(map(str, (*newest, 0, 0)[:3]))
