"""Writes a model for a firmware, stripped of what its target does not read: as .tflite or C++."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from ptq.errors import CheckError, ModelError, listing
from ptq.export.firmware import source
from ptq.export.firmware.arena import OFFLINE_PLAN
from ptq.export.firmware.footprint import footprint_of, is_compiled, uncalled_signatures
from ptq.export.firmware.names import checked_symbol, symbol_for
from ptq.export.firmware.source import unregistered
from ptq.files import MODEL_FILE, SOURCE_FILE, PathLike, all_or_none, atomic_output, check_output
from ptq.formats import ModelFile, read_model
from ptq.formats.writer import INLINE_LIMIT, has_outside_buffers
from ptq.graph import Model, Subgraph
from ptq.graph.calls import callees_of, keep_subgraphs
from ptq.record import Record
from ptq.targets import Target, load_target, violations
from ptq.targets.legality import Finding
from ptq.text import byte_size, printable

_COMPRESSED = "COMPRESSION_METADATA"

_MICRO = "tflite-micro"
_LISTED = 4


def stripped(model: Model, target: Target) -> Model:
    """A copy without what the target does not read. Zero points are cut only in writing."""
    if target.compiler and not is_compiled(model):
        raise ModelError(
            f"{target.compiler} has to read the model before it is stripped; "
            f"compile it first, and export {target.compiler}'s output"
        )
    model = rewritable(model).copy()
    if not is_compiled(model):  # An offline plan knows tensors by their places.
        for graph in model.subgraphs:
            _drop_unused(graph)
    if "names" in target.unread:
        _drop_names(model, keeps_io="signatures" not in target.unread)
    if "signatures" in target.unread:
        drop_signatures(model)
    if "metadata" in target.unread:
        _drop_metadata(model)
    return model


def rewritable(model: Model) -> Model:
    """Refuses a model that would lose something if it were written anew."""
    if model.unknown_tables:
        raise ModelError(
            f"the model has fields from a newer schema, in {', '.join(model.unknown_tables)}, "
            "which would be lost; upgrade ptq and ai-edge-litert, or leave out --strip"
        )
    if _COMPRESSED in dict(model.metadata):
        raise ModelError(
            "the model has compressed weights, which would be lost; "
            "strip it before it is compressed, or leave out --strip"
        )
    return model


def has_short_zero_points(model: Model) -> bool:
    """Whether a file has one zero point for several scales, which LiteRT refuses to load."""
    forms = (tensor.form for tensor in model.tensors)
    return any(form.axis is not None and form.zero_point.size == 1 for form in forms)


def misread_zero_points(model: Model, target: Target) -> Iterator[Finding]:
    is_final = is_compiled(model) or not target.compiler
    if has_short_zero_points(model) and not ("zero_points" in target.unread and is_final):
        yield Finding(
            None,
            "it was stripped for TFLite Micro, with one zero point for all channels; "
            "`ptq export --strip --target litert` restores them",
        )


def _drop_unused(graph: Subgraph) -> None:
    """Drops unused tensors. The others keep their order, on which the arena's plan depends."""
    used = set(replace(graph, tensors=[]).tensors)
    graph.tensors = [tensor for tensor in graph.tensors if tensor in used]


def _drop_names(model: Model, *, keeps_io: bool) -> None:
    """Drops the names of tensors, but for inputs and outputs that callers may know by name."""
    called = [model.subgraphs[0], *(entry.subgraph for entry in model.signatures)]
    io = {t for g in called for t in g.inputs + g.outputs if keeps_io}
    model.description = ""
    for graph in model.subgraphs:
        graph.name = ""
        for tensor in set(graph.tensors) - io:
            tensor.name = ""


def drop_signatures(model: Model) -> None:
    """Also drops the subgraphs that the first does not reach, and sizes that are left open."""
    model.signatures = []
    if not is_compiled(model):
        keep_subgraphs(model, sorted({0, *callees_of(model, model.subgraphs[0].operators)}))
    for tensor in model.tensors:
        tensor.shape_signature, tensor.has_rank = None, False


def _drop_metadata(model: Model) -> None:
    model.metadata = [entry for entry in model.metadata if entry[0] == OFFLINE_PLAN]
    model.archive = b""
    for graph in model.subgraphs:
        graph.debug_metadata_index = -1
        for op in graph.operators:
            op.opaque = {k: v for k, v in op.opaque.items() if k != "debug_metadata_index"}


class Exported(Record):
    """What an export wrote. Print it for a summary."""

    paths: list[str]
    summary: list[str]
    warnings: list[str]

    def __str__(self) -> str:
        return "\n".join(map(printable, self.summary))


def save_stripped(
    model: Model, path: Path, target: Target, inputs: Iterable[PathLike | None]
) -> Exported:
    check_output(path, MODEL_FILE, inputs := list(inputs))
    result = stripped(model, target)
    _require_runs(_to_check(model, result), target)
    with atomic_output(path, MODEL_FILE, inputs) as output:
        _file(result, target).write(output)
    result = read_model(path)
    summary = [f"Wrote      {path}", *_savings(model, result, target)]
    if target.microcontroller:
        summary += footprint_of(result, target).lines(path.stat().st_size)
    warnings = [*_losses(model, result), *(_to_register(result) if target.microcontroller else ())]
    return Exported(paths=[str(path)], summary=summary, warnings=warnings)


def save_source(
    model: Model,
    path: Path,
    target: Target,
    inputs: Iterable[PathLike | None],
    name: str | None,
    strip: bool,
) -> Exported:
    symbol = symbol_for(path.stem) if name is None else checked_symbol(name)
    header_path, inputs = path.with_suffix(".h"), list(inputs)
    for each in (path, header_path):
        check_output(each, SOURCE_FILE, inputs)
    content = _content(model, target, strip)
    result = read_model(content)
    runner = target if target.microcontroller else load_target(_MICRO)
    _require_runs(_to_check(model, result), runner)
    footprint = footprint_of(result, runner)
    header = source.header(symbol, content, result, model, footprint)
    with all_or_none():
        with atomic_output(header_path, SOURCE_FILE, inputs) as file:
            file.write(header.encode())
        with atomic_output(path, SOURCE_FILE, inputs) as file:
            source.write_array(file, symbol, content)
    summary = [
        f"Wrote      {path} and {header_path}, with the array {symbol}",
        *(_savings(model, result, target) if strip else ()),
        *footprint.lines(len(content)),
    ]
    warnings = [*_losses(model, result), *_to_register(result)]
    return Exported(paths=[str(path), str(header_path)], summary=summary, warnings=warnings)


def _content(model: Model, target: Target, strip: bool) -> bytes:
    assert model.source is not None
    if model.source.nbytes > INLINE_LIMIT:
        raise ModelError("the model is above 2 GB, too large for an array; ship it as a file")
    file = io.BytesIO()
    if strip:
        _file(_for_micro(stripped(model, target)), target).write(file)
    elif _has_idle_subgraphs(model) or has_outside_buffers(model.source.read().tobytes()):
        ModelFile(_for_micro(rewritable(model).copy())).write(file)
    else:
        return model.source.read().tobytes()
    return file.getvalue()


def _file(model: Model, target: Target) -> ModelFile:
    return ModelFile(model, short_zero_points="zero_points" in target.unread)


def _has_idle_subgraphs(model: Model) -> bool:
    """Whether it has signatures that TFLite Micro cannot call, and that can be dropped."""
    return bool(uncalled_signatures(model)) and not is_compiled(model)


def _for_micro(model: Model) -> Model:
    """Drops further signatures, which cost flash and RAM, and may keep the model from loading."""
    if _has_idle_subgraphs(model):
        drop_signatures(model)
    return model


def _savings(model: Model, result: Model, target: Target) -> Iterator[str]:
    assert model.source is not None and result.source is not None
    before, after = model.source.nbytes, result.source.nbytes
    parts = ", ".join(target.unread).replace("_", " ") or "unused tensors"
    sizes = f"{byte_size(before)} -> {byte_size(after)} ({after / before:.0%})"
    yield f"Stripped   {sizes}, for {target.name}: {parts}"
    if not target.microcontroller:
        yield f"           for a firmware, `--target {_MICRO}` drops more"


def _losses(model: Model, result: Model) -> Iterator[str]:
    lost = ", ".join(map(repr, uncalled_signatures(model)))
    if lost and len(result.subgraphs) < len(model.subgraphs):
        yield f"the exported model lacks {lost}, since TFLite Micro calls only the first subgraph"
    if has_short_zero_points(result) and not has_short_zero_points(model):
        yield (
            "LiteRT can no longer load the stripped model, since only TFLite Micro reads one zero "
            "point for all channels; keep the original for `ptq validate` and other tools"
        )


def _to_check(model: Model, result: Model) -> Model:
    """The original, whose names messages need, or the result if subgraphs were dropped."""
    return model if len(model.subgraphs) == len(result.subgraphs) else result


def _to_register(model: Model) -> Iterator[str]:
    for name in unregistered(model):
        yield f"the firmware has to register the custom operator {name!r} itself"


def _require_runs(model: Model, target: Target) -> None:
    """Raises CheckError if the target cannot run the model. Exporting cannot mend that."""
    if target.compiler:
        if not is_compiled(model):
            raise CheckError(
                f"{target.compiler} has not compiled this model, so the NPU would not run it, and "
                f"nothing was written; export {target.compiler}'s output, or use "
                f"`--target {_MICRO}` for the CPU"
            )
        target = load_target(_MICRO)
    found = violations(model, target)
    if target.microcontroller:
        found = [each for each in found if not _is_up_to_the_firmware(each)]
    if found:
        lines = [str(each) for each in found[:_LISTED]]
        lines += [f"and {len(found) - _LISTED} more"] * (len(found) > _LISTED)
        heading = (
            f"the model will not run on {target.name}, so nothing was written; quantize the float "
            f"model with `--target {target.name}`, or export with the target that it was made for"
        )
        raise CheckError(listing(heading, lines))


def _is_up_to_the_firmware(finding: Finding) -> bool:
    """A firmware can register a custom operator, but not those of TensorFlow's Flex delegate."""
    op = finding.op
    return op is not None and op.kind == "CUSTOM" and not (op.custom_code or "").startswith("Flex")
