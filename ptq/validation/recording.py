"""`ptq run`: runs a model in a child process, and collects what it computes."""

from __future__ import annotations

import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any, overload

import numpy as np
from numpy.lib import format as npy

from ptq.data import Data, Samples, Texts, data_files
from ptq.errors import ModelError
from ptq.files import (
    RECORDING_FILE,
    RECORDING_NOTICE,
    FileKind,
    PathLike,
    Scratch,
    atomic_output,
    check_output,
)
from ptq.formats import read_model
from ptq.formats.container import SingleModel
from ptq.formats.opening import path_or_bytes
from ptq.graph import Array, Model, Subgraph, Tensor
from ptq.graph.buffers import PIECE_BYTES
from ptq.graph.calls import callees_of, traceable
from ptq.isolation import RuntimeFailure, isolated
from ptq.ops.precision import is_stored
from ptq.progress import tracked
from ptq.record import Record
from ptq.runtime.backends import backend_for, load_stream
from ptq.runtime.probes import Probe
from ptq.text import counted, printable, table

LISTED_KEYS = 20

_Layout = tuple[np.dtype[Any], tuple[int, ...]]


class Recording(Record):
    """Describes the .npz file that `run` wrote."""

    path: Path
    samples: int
    source: str
    """What the samples were read from."""
    arrays: dict[str, tuple[str, list[int]]]
    """By key, the type and the shape."""
    warnings: list[str]

    def __str__(self) -> str:
        rows = [(*layout, key) for key, layout in self.arrays.items()]
        rest = [f"... and {len(rows) - LISTED_KEYS} more"] * (len(rows) > LISTED_KEYS)
        read = f"{counted(self.samples, 'sample')}, read from {self.source}"
        title = f"Wrote {printable(str(self.path))} from {read}"
        return "\n".join([title, table(["dtype", "shape", "key"], rows[:LISTED_KEYS]), *rest])


@overload
def run(
    model: PathLike | bytes,
    data: Data,
    output: None = None,
    *,
    backend: str | None = None,
    intermediates: bool = False,
    state: Mapping[str, str] | None = None,
    reset: bool = False,
    tokenizer: PathLike | None = None,
) -> dict[str, Array]: ...


@overload
def run(
    model: PathLike | bytes,
    data: Data,
    output: PathLike,
    *,
    backend: str | None = None,
    intermediates: bool = False,
    state: Mapping[str, str] | None = None,
    reset: bool = False,
    tokenizer: PathLike | None = None,
) -> Recording: ...


def run(
    model: PathLike | bytes,
    data: Data,
    output: PathLike | None = None,
    *,
    backend: str | None = None,
    intermediates: bool = False,
    state: Mapping[str, str] | None = None,
    reset: bool = False,
    tokenizer: PathLike | None = None,
) -> Recording | dict[str, Array]:
    """Runs a .tflite model, and returns its outputs by name: real values, samples on axis 0.

    With `output`, writes them to that .npz file instead, and returns a description of it.
    `intermediates` adds every integer tensor as it is stored. `state` feeds outputs back to inputs,
    as `{input: output}`, and `reset` clears recurrent layers before each sample. With a
    `tokenizer`, the data is text.
    """
    data = data if tokenizer is None else Texts(data, tokenizer)
    file = SingleModel(path_or_bytes(model))
    graph = file.model(file.main)
    kind, inputs = _recording_kind(graph), [graph.path, *data_files(data)]
    if output is not None:
        check_output(output, kind, inputs)
    backend = backend or backend_for(graph)
    samples = load_stream(data, graph, state or {}, backend)
    scratch, columns = Scratch(), dict[str, _Column]()
    try:
        runs = isolated(_runs, file.path, backend, samples, intermediates, reset)
        for _, (number, arrays) in zip(tracked("Running", range(len(samples))), runs, strict=True):
            for key, values in arrays.items():
                if key not in columns:
                    columns[key] = _Column(scratch.path / str(len(columns)))
                columns[key].append(number, values)
    except RuntimeFailure as reason:
        label = file.label_of(file.main)
        raise ModelError(f"{label} does not run on {backend}: {reason}") from None
    if output is None:
        return {name: a for key, column in columns.items() for name, a in column.arrays(key)}
    with atomic_output(output, kind, inputs) as stream, zipfile.ZipFile(stream, "w") as archive:
        archive.comment = RECORDING_NOTICE.encode()
        for key, column in columns.items():
            column.write(archive, key)
    return _recording(Path(output), samples, columns)


def _recording(path: Path, samples: Samples, columns: Mapping[str, _Column]) -> Recording:
    warnings = []
    if uneven := [key for key, column in columns.items() if not column.is_even]:
        warnings.append(
            f"the shape of {uneven[0]!r} differs between samples; "
            "such a tensor has one key for each, which ends in /sample0, /sample1 and so on"
        )
    layouts = {
        name: (dtype.name, list(shape))
        for key, column in columns.items()
        for name, (dtype, shape) in column.members(key).items()
    }
    return Recording(
        path=path,
        samples=len(samples.numbers),
        source=samples.origin.text,
        arrays=layouts,
        warnings=warnings,
    )


def _recording_kind(model: Model) -> FileKind:
    """The files that `run` may replace: those with its notice, or with only this model's outputs.

    Earlier releases wrote no notice. An output that is named like an input does not count, since a
    file of samples has that key too.
    """
    inputs = {name for entry in model.entries for name in entry.inputs}
    outputs = {name for entry in model.entries for name in entry.outputs} - inputs
    names = "|".join(re.escape(printable(name)) for name in sorted(outputs))
    output = rf"\n([^\n]*/)?({names})(/sample\d+)?\.npy"
    intermediate = r"\n(input|op\d+)/[^\n]*"
    unmarked = rf"{output}(?>{output}|{intermediate})*\Z"
    return RECORDING_FILE._replace(pattern=f"{RECORDING_FILE.pattern}|{unmarked}")


def _runs(
    path: Path, backend: str, samples: Samples, intermediates: bool, reset: bool
) -> Iterator[tuple[int, dict[str, Array]]]:
    model, keys = read_model(path), _Keys()
    entries = sorted(samples.entries)
    outputs = keys.by_name(model, "", {i: model.entries[i].outputs for i in entries})
    stored_inputs, inner = dict[int, dict[str, str]](), dict[str, Tensor]()
    if intermediates:
        integers = {i: _integers(model.entries[i].inputs) for i in entries}
        stored_inputs = keys.by_name(model, "input/", integers)
        results = {
            f"op{op.number}/{i}": t for op in model.operators for i, t in enumerate(op.outputs)
        }
        inner = {keys.new(key): tensor for key, tensor in _integers(results).items()}
    probe = Probe(model, list(inner.values()), backend)
    tensors = {i: _tensors_of(model, model.entries[i].subgraph) for i in entries}
    for sample in samples:
        entry, (own, repeated) = model.entries[sample.entry], tensors[sample.entry]
        feed = entry.encoded(sample.inputs)
        if reset:
            probe.backend.reset()
        found, runs = probe.run(sample.entry, feed)
        arrays = {
            key: entry.outputs[name].form.decode(found[name])
            for name, key in outputs[sample.entry].items()
        }
        arrays |= {key: feed[name] for name, key in stored_inputs.get(sample.entry, {}).items()}
        for key, tensor in inner.items():
            if tensor in own:
                arrays[key] = runs[-1].values[tensor]
            elif tensor in repeated:
                arrays[key] = _joined(
                    tensor, [values[tensor] for _, values in runs if tensor in values]
                )
        yield sample.number, arrays


def _tensors_of(model: Model, graph: Subgraph) -> tuple[set[Tensor], set[Tensor]]:
    """The subgraph's own tensors, and the observable ones of the subgraphs that it calls."""
    called = {model.subgraphs[n] for n in callees_of(model, graph.operators)} & traceable(model)
    return set(graph.tensors), {tensor for each in called for tensor in each.tensors}


def _joined(tensor: Tensor, runs: list[Array]) -> Array:
    """Stacks the values from each run of a called subgraph, or flattens them if shapes differ."""
    if len({values.shape for values in runs}) > 1:
        return np.concatenate(runs, axis=None)
    return np.stack(runs)[None] if runs else np.zeros((1, 0, *tensor.shape), tensor.dtype.numpy)


def _integers(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: t for key, t in tensors.items() if t.dtype.is_integer and not is_stored(t)}


@dataclass
class _Keys:
    """Hands out the keys of the arrays, each only once."""

    taken: set[str] = field(default_factory=set)

    def new(self, name: str) -> str:
        key = printable(name)
        while key in self.taken:
            key += "#"
        self.taken.add(key)
        return key

    def by_name(
        self, model: Model, prefix: str, tensors: Mapping[int, Mapping[str, Tensor]]
    ) -> dict[int, dict[str, str]]:
        """A key for each signature and name. A shared name is prefixed with the signature."""
        uses = Counter(name for names in tensors.values() for name in names)
        return {
            i: {
                name: self.new(prefix + f"{model.entries[i].key}/" * (uses[name] > 1) + name)
                for name in names
            }
            for i, names in tensors.items()
        }


@dataclass
class _Column:
    """One tensor's values for every sample, spooled to disk."""

    path: Path
    rows: dict[int, _Layout] = field(default_factory=dict)
    layouts: dict[_Layout, _Layout] = field(default_factory=dict)

    def append(self, number: int, values: Array) -> None:
        values = values.astype(np.bytes_) if values.dtype.hasobject else values
        layout = values.dtype, values.shape
        self.rows[number] = self.layouts.setdefault(layout, layout)
        with self.path.open("ab") as file:
            file.write(values.tobytes())

    @property
    def is_even(self) -> bool:
        return len(self.layouts) == 1

    def members(self, key: str) -> dict[str, _Layout]:
        """The type and shape of each of its arrays. The samples' axis replaces a batch of 1."""
        if not self.is_even:
            return {f"{key}/sample{number}": layout for number, layout in self.rows.items()}
        ((dtype, shape),) = self.layouts
        return {key: (dtype, (len(self.rows), *(shape[1:] if shape[:1] == (1,) else shape)))}

    def arrays(self, key: str) -> Iterator[tuple[str, Array]]:
        with self.path.open("rb") as source:
            for name, (dtype, shape) in self.members(key).items():
                yield name, np.fromfile(source, dtype, prod(shape)).reshape(shape)

    def write(self, archive: zipfile.ZipFile, key: str) -> None:
        with self.path.open("rb") as source:
            for name, (dtype, shape) in self.members(key).items():
                header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    npy.write_array_header_1_0(member, header)
                    for left in range(prod(shape) * dtype.itemsize, 0, -PIECE_BYTES):
                        member.write(source.read(min(left, PIECE_BYTES)))
        self.path.unlink()
