"""The sensitivity of a language model's matrices: the KL divergence that each causes alone.

A run to the logits for every matrix would take too long. So `decode` is cut into segments, each of
which hands its error on in one tensor. A segment with all its matrices quantized runs to the
logits, and that divergence is divided among them by the error that each leaves in the tensor.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ptq.analysis.roles import EMBEDDERS
from ptq.data import Samples
from ptq.errors import CheckError
from ptq.evaluation.language import divergence
from ptq.files import Scratch, using_temporary_room
from ptq.formats import ModelFile, read_model, save_model
from ptq.formats.container import Section
from ptq.formats.litertlm import read_bundle
from ptq.graph import FLOAT, Array, Model, Operator, Tensor
from ptq.graph.buffers import Computed
from ptq.graph.segments import Cuts, Segment, as_model
from ptq.isolation import RuntimeFailure, isolated
from ptq.language.corpus import Corpus
from ptq.ops import FLOAT_PRECISION, Weights, precision_of, weights_of
from ptq.ops.precision import unconverted
from ptq.ops.versions import select_kernel
from ptq.progress import listening, tracked
from ptq.runtime.activations import ActivationCache, Call, Runner, fed_states
from ptq.runtime.backends import open_backend

_PASSAGES, PROBED_TOKENS = 2, 128
"""All matrices see the same tokens, so few are enough to rank them."""
_SEGMENTS = 48
"""A segment holds about this part of the weights."""
_ROWS = 32
"""How many rows stand for a matrix, where only its weights are compared."""

Twins = Mapping[Operator, Operator]
"""For operators of a float model that have weights, the same ones in a quantized model."""
Stream = list[dict[str, Array]]
"""For each token, the activations that a probe has changed."""


def is_reached_by_text(corpus: Corpus, section: Section) -> bool:
    embedders = (
        EMBEDDERS[name] for name in corpus.calls.decode.signature.inputs.keys() & EMBEDDERS
    )
    return section == corpus.bundle.main or section.name in embedders


def twins_of(model: Model, quantized: Model) -> dict[Operator, Operator]:
    """Pairs the layers and lookups whose weights are quantized, by name, shape and order."""
    theirs = _by_identity(quantized)
    return {
        op: twin
        for key, ops in _by_identity(model).items()
        for op, twin in zip(ops, theirs.get(key, ()), strict=False)
        if precision_of(twin) != FLOAT_PRECISION
    }


def _by_identity(model: Model) -> dict[object, list[Operator]]:
    found: dict[object, list[Operator]] = defaultdict(list)
    for entry in model.entries:
        for op in entry.subgraph.operators:
            stored = _with_stored_weights(op)
            for weights in weights_of(stored)[:1]:
                if weights.input or weights.is_lookup:
                    found[entry.key, op.name, weights.position, weights.tensor.shape].append(op)
    return found


def _with_stored_weights(op: Operator) -> Operator:
    """The operator as it would be without a DEQUANTIZE before its weights."""
    return op.rewired([tensor and unconverted(tensor) for tensor in op.inputs], op.outputs)


def stored_weights(op: Operator) -> Weights:
    return weights_of(_with_stored_weights(op))[0]


def first_rows(weights: Weights) -> Array:
    """The real values of a few output channels, as a matrix."""
    tensor, rows = weights.tensor, slice(_ROWS)
    if weights.axis:
        return weights.matrix(tensor.real())[0, rows]
    assert tensor.buffer is not None
    shape = min(_ROWS, weights.channels), *tensor.shape[1:]
    head = Tensor("", shape, tensor.form.rows(rows, tensor.shape), tensor.buffer)
    return head.real().reshape(shape[0], -1)


def weight_error(op: Operator, twin: Operator) -> float:
    """The squared error of the twin's weights, relative to the operator's."""
    return _relative_error(*(first_rows(stored_weights(each)).ravel() for each in (op, twin)))


def _relative_error(exact: Array, found: Array) -> float:
    """The mean over the rows. A norm comes next, so a huge token counts no more than others."""
    power, noise = (np.square(each, dtype=np.float64).sum(-1) for each in (exact, found - exact))
    return float(np.mean(noise / np.where(power, power, 1)))


class MatrixProber:
    def __init__(self, corpus: Corpus, main: Model, *, with_kernels: bool) -> None:
        """`main` is the float main model, after the passes that the quantized one has had.

        `with_kernels` includes the rounding of a dynamic layer's inputs.
        """
        self._corpus, self._main, self._with_kernels = corpus, main, with_kernels
        self._samples = _decoded(corpus)
        self.tokens = len(self._samples) * corpus.calls.decode.length

    def measure(
        self, models: Mapping[Section, Model], twins: Mapping[Section, Twins]
    ) -> dict[Operator, float]:
        """The KL divergence for each operator in `decode`, or in an embedder, that has a twin."""
        main = self._corpus.bundle.main
        others = {section: twins[section] for section in twins if section != main}
        probes = [list(each) for each in others.values()]
        streams = [self._embedded(each, models[each], others[each]) for each in others]
        shares = {
            op: weight_error(op, twin) for each in others.values() for op, twin in each.items()
        }
        decode = self._main.entries[self._corpus.calls.decode.entry]
        number = self._main.subgraphs.index(decode.subgraph)
        cuts = Cuts(self._main, number, fed_states(self._main, self._samples))
        cache = ActivationCache.of(self._main, self._samples)
        embeddings = [tensor for name, tensor in decode.inputs.items() if name in EMBEDDERS]
        bounds = _bounds(cuts, decode.subgraph.operators, twins[main])
        for start, stop in tracked("Measuring", list(pairwise(bounds))):
            segment, scratch = cuts.segment(start, stop), Scratch()
            layers = [op for op in segment.operators if op in twins[main]]
            alone = [[op] for op in layers if len(layers) > 1]
            paths = [
                self._saved(segment, {op: twins[main][op] for op in ops}, scratch.path / str(n))
                for n, ops in enumerate([[], layers, *alone])
            ]
            logits = (
                cuts.names[decode.outputs[self._corpus.calls.logits]]
                if stop == bounds[-1]
                else None
            )
            live = {cuts.names[tensor] for tensor in (*cuts.live(stop), *embeddings)}
            step = _Step(paths, cache.feeding(as_model(segment)), streams, live, logits)
            try:
                [(streams, errors, divergences)] = isolated(_run, step)
            except RuntimeFailure as reason:
                raise CheckError(f"a partly quantized model does not run: {reason}") from None
            probes.append(layers)
            shares |= dict(zip(layers, errors or [1] * len(layers), strict=True))
        return {
            op: kl * shares[op] / (sum(map(shares.__getitem__, ops)) or 1)
            for ops, kl in zip(probes, divergences, strict=True)
            for op in ops
        }

    def _embedded(self, section: Section, model: Model, twins: Twins) -> Stream:
        """The inputs of `decode` that change if an embedder has the weights of its twins."""
        bundle, scratch, patched = self._corpus.bundle, Scratch(), model.copy()
        self._patch(model.operators, patched, twins)
        with using_temporary_room(), (path := scratch.path / "bundle").open("wb") as file:
            bundle.with_models({section: ModelFile(patched)}).write(file)
        samples = _decoded(replace(self._corpus, bundle=read_bundle(path, bundle.tokenizer)))
        decode = self._main.entries[self._corpus.calls.decode.entry]
        names = Cuts(self._main, self._main.subgraphs.index(decode.subgraph)).names
        [fed] = (name for name in EMBEDDERS if EMBEDDERS[name] == section.name)
        return [{names[decode.inputs[fed]]: sample.inputs[fed]} for sample in samples]

    def _saved(self, segment: Segment, twins: Twins, path: Path) -> Path:
        model = as_model(segment)
        self._patch(segment.operators, model, twins)
        with listening(None), using_temporary_room():
            save_model(model, path)
        return path

    def _patch(self, originals: Sequence[Operator], model: Model, twins: Twins) -> None:
        """Gives the `model`, which starts with copies of the `originals`, the twins' weights."""
        for op, copy in zip(originals, model.operators, strict=False):
            if twin := twins.get(op):
                weights = stored_weights(twin)
                is_dynamic = self._with_kernels and precision_of(twin).mode == "dynamic"
                copy.inputs[weights.position] = (_copied if is_dynamic else _real)(weights.tensor)
                select_kernel(copy)
        for graph in model.subgraphs:
            graph.tensors = []  # Or the float weights would be written too.
            graph.link()


def _decoded(corpus: Corpus) -> Samples:
    return corpus.decoded(_PASSAGES, PROBED_TOKENS // _PASSAGES)


def _copied(tensor: Tensor) -> Tensor:
    return replace(tensor, block_scales=tensor.block_scales and replace(tensor.block_scales))


def _real(tensor: Tensor) -> Tensor:
    values = Computed.whole(4 * tensor.size, lambda: tensor.real().ravel().view(np.uint8))
    return tensor.like(tensor.name, FLOAT, values)


def _bounds(cuts: Cuts, operators: Sequence[Operator], layers: Collection[Operator]) -> list[int]:
    """Where to cut. The `layers` of each segment but the last reach later ones in one tensor."""
    sizes = {op: weights_of(op)[0].tensor.size for op in operators if op in layers}
    wanted, bounds, end = sum(sizes.values()) / _SEGMENTS, [0], len(operators)
    places = set(cuts.places)
    while (start := bounds[-1]) < end:
        reached, held, stop, held_at_stop = set[Tensor](), 0, end, 0
        for place, op in enumerate(operators[start:], start + 1):
            if op in sizes or not reached.isdisjoint(op.operands):
                reached.update(op.outputs)
            held += sizes.get(op, 0)
            if held_at_stop and held > held_at_stop and held > 2 * wanted:
                break
            is_next = place == end or operators[place] in sizes
            if place in places and len(reached.intersection(cuts.live(place, start))) == 1:
                stop, held_at_stop = place, held
            if is_next and held_at_stop >= wanted:
                break
        else:
            stop = end
        bounds.append(stop)
    return bounds


class _Step(NamedTuple):
    """The work on one segment."""

    paths: list[Path]
    """The segment in float, with all its layers quantized, and then with each of them alone."""
    cache: ActivationCache
    streams: list[Stream]
    """The probes of earlier segments."""
    live: set[str]
    """The activations that later segments read."""
    logits: str | None
    """Their name, in the last segment."""


def _run(step: _Step) -> Iterator[tuple[list[Stream], list[float], list[float]]]:
    """Yields the streams with one more, the error of each layer, and each stream's divergence."""
    calls = list(step.cache)
    unchanged: Stream = [{}] * len(calls)

    def opened(path: Path) -> Runner:
        return Runner(open_backend("litert", read_model(path), 1))

    def outputs(runner: Runner, stream: Stream) -> Iterator[dict[str, Array]]:
        for call, changed in zip(calls, stream, strict=True):
            values = runner.run(call._replace(values={**call.values, **changed})).values
            yield {name: values[name] for name in values if name in step.live}

    def error(found: Iterator[dict[str, Array]]) -> float:
        pairs = zip(exact, found, strict=True)
        if name := step.logits:
            return float(np.mean([divergence(a[name], b[name]) for a, b in pairs]))
        changed = ((a[n], b[n]) for a, b in pairs for n in a if not np.array_equal(a[n], b[n]))
        return sum(_relative_error(*pair) for pair in changed)

    in_float, together, *alone = step.paths
    runner = opened(in_float)
    exact = list(outputs(runner, unchanged))
    errors = [error(outputs(opened(path), unchanged)) for path in alone]
    found = [
        *(outputs(runner, each) for each in step.streams),
        outputs(opened(together), unchanged),
    ]
    if step.logits:
        yield [], errors, list(map(error, found))
    else:
        _store(step.cache, calls, exact)
        yield list(map(list, found)), errors, []


def _store(cache: ActivationCache, calls: list[Call], values: Stream) -> None:
    for call, own in zip(calls, values, strict=True):
        cache.put(call._replace(values=own))
