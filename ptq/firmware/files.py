"""Writes a model for a firmware: as a stripped .tflite file, or as C++ source and its header."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from pathlib import Path

from ptq.errors import ModelError
from ptq.files import MODEL_FILE, SOURCE_FILE, PathLike, all_or_none, atomic_output, check_output
from ptq.firmware import source
from ptq.firmware.footprint import footprint_of, is_compiled, uncalled_signatures
from ptq.firmware.names import checked_symbol, symbol_for, unregistered
from ptq.firmware.stripping import has_short_zero_points, rewritable, stripped
from ptq.graph import Model, ModelFile, read_model
from ptq.graph.writer import INLINE_LIMIT, has_outside_buffers
from ptq.record import Record
from ptq.targets import Target, load_target, violations
from ptq.text import byte_size, printable

_MICRO = "tflite-micro"
_LISTED = 4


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
    file = stripped(model, target)
    with atomic_output(path, MODEL_FILE, inputs) as output:
        file.write(output)
    result = read_model(path)
    summary = [f"Wrote      {path}", *_savings(model, result, target)]
    if target.microcontroller:
        summary += footprint_of(result).lines(file.size)
    warnings = [*_losses(model, result), *_obstacles(_called(model, result), target)]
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
    header = source.header(symbol, content, result, model)
    with all_or_none():
        with atomic_output(header_path, SOURCE_FILE, inputs) as file:
            file.write(header.encode())
        with atomic_output(path, SOURCE_FILE, inputs) as file:
            source.write_array(file, symbol, content)
    summary = [
        f"Wrote      {path} and {header_path}, with the array {symbol}",
        *(_savings(model, result, target) if strip else ()),
        *footprint_of(result).lines(len(content)),
    ]
    runner = target if target.microcontroller else load_target(_MICRO)
    warnings = [
        *(_losses(model, result) if strip else ()),
        *_obstacles(_called(model, result), runner),
    ]
    return Exported(paths=[str(path), str(header_path)], summary=summary, warnings=warnings)


def _content(model: Model, target: Target, strip: bool) -> bytes:
    assert model.source is not None
    if model.source.nbytes > INLINE_LIMIT:
        raise ModelError("the model is above 2 GB, too large for an array; ship it as a file")
    if not strip and not has_outside_buffers(content := model.source.read().tobytes()):
        return content
    file = io.BytesIO()
    (stripped(model, target) if strip else ModelFile(rewritable(model))).write(file)
    return file.getvalue()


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
        yield f"the stripped model lacks {lost}, since TFLite Micro calls only the first subgraph"
    if has_short_zero_points(result):
        yield (
            "LiteRT can no longer load the stripped model, since only TFLite Micro reads one zero "
            "point for all channels; keep the original for `ptq validate` and other tools"
        )


def _called(model: Model, result: Model) -> Model:
    """The original has the names that messages need, unless it holds more than the result."""
    return model if len(model.subgraphs) == len(result.subgraphs) else result


def _obstacles(model: Model, target: Target) -> Iterator[str]:
    """What keeps the model from running there. An export changes nothing of that."""
    if target.compiler:
        if not is_compiled(model):
            yield (
                f"{target.compiler} has not compiled this model, so it will run on the CPU; "
                f"compile it, and export {target.compiler}'s output"
            )
        target = load_target(_MICRO)
    found = violations(model, target)
    if target.microcontroller:
        found = [each for each in found if not each.op or each.op.kind != "CUSTOM"]
        for name in unregistered(model):
            yield f"the firmware has to register the custom operator {name!r} itself"
        if idle := ", ".join(map(repr, uncalled_signatures(model))):
            yield (
                f"TFLite Micro cannot call {idle}, yet spends flash and RAM on it, and may fail to "
                f"load it; `--strip --target {_MICRO}` keeps only the first subgraph"
            )
    if found:
        fix = f"quantize the float model with `--target {target.name}`"
        lines = [str(each) for each in found[:_LISTED]]
        lines += [f"and {len(found) - _LISTED} more"] * (len(found) > _LISTED)
        yield "\n  - ".join([f"the model will not run on {target.name}; {fix}:", *lines])
