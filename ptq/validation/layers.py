"""Runs both models with every tensor exposed, in a child process, and ranks the operators."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ptq.analysis.pairs import without_fake_quant
from ptq.analysis.prequantized import PrequantizedActivations
from ptq.data import Sample, Samples
from ptq.errors import CheckError
from ptq.evaluation.evaluator import Pairing, pair_entry
from ptq.evaluation.metrics import decibels
from ptq.files import PathLike
from ptq.formats import read_model
from ptq.formats.metadata import folded_normalizations
from ptq.graph import Array, Form, Model, Operator, Subgraph, Tensor
from ptq.graph.calls import CALLS, called_by, inline_composites, traceable
from ptq.isolation import RuntimeFailure, isolated
from ptq.ops import CONVERSIONS, precision_of
from ptq.ops.precision import is_stored, unconverted
from ptq.progress import announce
from ptq.reference import LITERT, MICRO
from ptq.reports.inspection import operator_bytes
from ptq.reports.validation import LayerError, Layers, Side, TensorHistogram
from ptq.runtime.backends import Feedback
from ptq.runtime.probes import Probe
from ptq.tuning.start import rules_text
from ptq.validation.advice import Diagnosis, advise, diagnose
from ptq.validation.attribution import Attribution, Fetch, OperatorError, findings
from ptq.validation.matching import Match, activations, match_graphs, readers, real_values, same_io

_VALUE_BUDGET = 30_000_000
"""Samples are taken until their activations hold about this many values, within these bounds."""
_FEWEST_SAMPLES, _MOST_SAMPLES = 4, 256
_STAGE = "Measuring operators"
_HISTOGRAMS = 9
_BINS = 64


def analyze_layers(
    float_path: Path,
    quantized_path: Path,
    samples: Samples,
    backend: str,
    target: PathLike | None = None,
) -> Layers:
    """The error of each operator, with recipe rules that would lower it on the target."""
    samples = _affordable(samples, model := read_model(float_path))
    announce(_STAGE, 0, len(samples) + 1)
    try:
        steps = isolated(_measure, float_path, quantized_path, samples, backend)
        for done, step in enumerate(steps, 1):
            announce(_STAGE, done, len(samples) + 1)
            result = step
    except RuntimeFailure as reason:
        raise CheckError(f"the operators cannot be measured on {backend}: {reason}") from None
    assert result is not None
    layers, diagnosis = result
    layers.advice, rules = advise(diagnosis, model, target)
    layers.rules, layers.rules_yaml = [rule.keys for rule in rules], rules_text(rules)
    return layers


def _affordable(samples: Samples, model: Model) -> Samples:
    """Some samples of each entry: the first of a stream, else at random, as data may be sorted."""
    values = sum(t.size for op in model.operators for t in op.outputs if not is_stored(t))
    count = int(np.clip(_VALUE_BUDGET // (values + 1), _FEWEST_SAMPLES, _MOST_SAMPLES))
    numbers: dict[int, list[int]] = {entry: [] for entry in samples.entries}
    for sample in samples:
        numbers[sample.entry].append(sample.number)
    order = list if samples.are_a_stream(model) else np.random.default_rng(0).permutation
    return samples.numbered(
        int(number) for own in numbers.values() for number in order(own)[:count]
    )


def _measure(
    float_path: Path, quantized_path: Path, samples: Samples, backend: str
) -> Iterator[tuple[Layers, Diagnosis] | None]:
    """Yields None after each sample, and then the figures, which have no advice yet."""
    original, quantized = _inlined(float_path), _inlined(quantized_path)
    pairings = {entry: pair_entry(original, quantized, entry) for entry in sorted(samples.entries)}
    unchanged = {entry: pair_entry(original, original, entry) for entry in pairings}
    rounding = MICRO if backend.endswith("micro") else LITERT
    prequantized = PrequantizedActivations.of(original)
    graphs = {
        match.original_graph: Attribution(quantized, match, rounding, prequantized)
        for match in _matches(original, quantized, pairings)
    }
    exact = _Stream(original, "litert", samples, unchanged)
    computed = _Stream(quantized, backend, samples, pairings)
    for sample in samples:
        wanted, found = exact.run(sample), computed.run(sample)
        for ours, graph in graphs.items():
            # The two may take different branches, or loop more or less often.
            for pair in zip(wanted.get(ours, ()), found.get(graph.match.graph, ()), strict=False):
                graph.add(*pair)
        yield None

    owners = {f.op: (f, graph) for graph in graphs.values() if graph.runs for f in findings(graph)}
    ranked = sorted((f for f, _ in owners.values()), key=lambda finding: -finding.own)
    worst = [owners[finding.op] for finding in ranked[:_HISTOGRAMS]]
    again = _Stream(original, "litert", samples, unchanged)
    histograms = _histograms(worst, map(again.run, samples))
    matches = [graph.match for graph in graphs.values()]
    diagnosis = diagnose(ranked, matches, original, quantized)
    sizes = operator_bytes(original) | operator_bytes(quantized)
    layers = Layers(
        samples=len(samples.numbers),
        operators=[_layer(*owners[finding.op], sizes) for finding in ranked],
        unmatched=_unmatched(matches),
        worst=[fault.number for fault in diagnosis.faults],
        histograms=histograms,
    )
    yield layers, diagnosis


class _Stream:
    """A running model whose every activation can be read, in every run of its subgraph."""

    def __init__(
        self, model: Model, backend: str, samples: Samples, pairings: Mapping[int, Pairing]
    ) -> None:
        results = [t for op in model.operators for t in op.outputs if _is_readable(t)]
        states = [t for g in model.subgraphs for t in g.tensors if t.is_variable and t.is_float]
        watched = results + states * (backend == "litert")
        # Idle threads of a runtime spin, which slows down the numpy work in between.
        self._probe = Probe(model, watched, backend, threads=1)
        self._model, self._pairings, self._loop = model, pairings, Feedback(samples)
        self._states: dict[Tensor, Array] = {}

    def run(self, sample: Sample) -> dict[Subgraph, list[Fetch]]:
        pairing = self._pairings[sample.entry]
        entry = self._model.entries[pairing.entry]
        feed = entry.encoded(pairing.feed(self._model, self._loop.inputs(sample)))
        found, runs = self._probe.run(pairing.entry, feed)
        names = ((old, pairing.outputs.get(old)) for old in self._loop.outputs)
        self._loop.keep({o: entry.outputs[n].form.decode(found[n]) for o, n in names if n})
        fetches: dict[Subgraph, list[Fetch]] = {}
        for graph, values in runs:
            fetches.setdefault(graph, []).append(partial(_real, values, self._states))
            self._states = self._states | {t: values[t] for t in values if t.is_variable}
        return fetches


def _real(values: Mapping[Tensor, Array], states: Mapping[Tensor, Array], tensor: Tensor) -> Array:
    """A tensor's real values. Those of a state tensor are from before the run."""
    found = (states if tensor.is_variable else values).get(tensor)
    return np.zeros(tensor.shape, "f") if found is None else tensor.form.decode(np.asarray(found))


def _is_readable(tensor: Tensor) -> bool:
    return not is_stored(tensor) and tensor.dtype.bits >= 8


def _inlined(path: Path) -> Model:
    """The model with all composites inlined, since quantization may have inlined any of them."""
    model = without_fake_quant(read_model(path))
    return replace(model, path=None) if inline_composites(model, lambda _: True) else model


def _matches(original: Model, quantized: Model, pairings: Mapping[int, Pairing]) -> Iterator[Match]:
    """Yields the matched subgraphs: those of the entries, and those that their operators call."""
    waiting = []
    for entry, pairing in pairings.items():
        old, new = original.entries[entry], quantized.entries[pairing.entry]
        inputs = {new.inputs[b]: old.inputs[a] for a, b in pairing.inputs.items()}
        for pixels in inputs.keys() & folded_normalizations(original, quantized):
            inputs[next(readers(pixels)).outputs[0]] = inputs.pop(pixels)
        waiting.append((old.subgraph, new.subgraph, inputs))
    left = traceable(original)
    is_traced = bool(left)
    for ours, theirs, inputs in waiting:
        match = match_graphs(ours, theirs, inputs)
        for op, float_op in list(match.operators.items()):
            if op.kind == float_op.kind in CALLS and left.issuperset(called_by(float_op, original)):
                callees = list(
                    zip(called_by(float_op, original), called_by(op, quantized), strict=True)
                )
                waiting += [(a, b, same_io(a.inputs, b.inputs)) for a, b in callees]
                left.difference_update(a for a, _ in callees)
            if op.kind in CALLS and is_traced:
                del match.operators[op]  # The operators inside it are measured instead.
        yield match


def _unmatched(matches: Iterable[Match]) -> list[int]:
    return [
        op.number
        for match in matches
        for op in match.graph.operators
        if not (op.kind in CONVERSIONS or op in match.parts or all(map(match.original, op.outputs)))
    ]


def _layer(finding: OperatorError, graph: Attribution, sizes: Mapping[Operator, int]) -> LayerError:
    def snr(error: float | None) -> float | None:
        return decibels(1, error) if error is not None and finding.is_measured else None

    op, original = finding.op, finding.original
    usage = graph.usages.get(op.outputs[0])
    return LayerError(
        index=original.number,
        type=original.custom_code or original.kind,
        name=original.name,
        precision=str(precision_of(op)),
        own_snr_db=snr(finding.own),
        weights_snr_db=snr(finding.constants),
        activations_snr_db=snr(finding.activations),
        accumulated_snr_db=decibels(1, finding.accumulated),
        clipped=100 * usage.clipped / usage.count if usage and usage.count else None,
        range_used=100 * usage.share if usage else None,
        rescaled=op.outputs[0] in graph.gains,
        float_bytes=sizes[original],
        bytes=sizes[op],
    )


def _histograms(
    worst: list[tuple[OperatorError, Attribution]], runs: Iterable[dict[Subgraph, list[Fetch]]]
) -> list[TensorHistogram]:
    """For each operator, one of its weights, or of its worst activation in the float `runs`."""
    found, to_fill = list[TensorHistogram](), []
    for finding, graph in worst:
        usage, tensor = finding.usage, finding.tensor
        if finding.blames_constants or not usage:
            found += _of_weights(finding, graph)
        elif usage.count and (original := graph.match.original(tensor)):
            side: Side = "output" if tensor in finding.op.outputs else "input"
            found.append(_empty(finding, side, tensor.form, usage.least, usage.greatest))
            to_fill.append((found[-1], graph, tensor, original))
    for run in runs:
        for histogram, graph, tensor, original in to_fill:
            for exact in run.get(graph.match.original_graph, ()):
                _count(histogram, graph.meaningful(tensor, graph.rescaled(tensor, exact(original))))
    return found


def _of_weights(finding: OperatorError, graph: Attribution) -> list[TensorHistogram]:
    op = finding.op
    ours, theirs = (
        max(map(unconverted, filter(is_stored, o.operands)), key=lambda t: t.size, default=None)
        for o in (finding.original, op)
    )
    if not ours or not theirs or not theirs.form.is_quantized:
        return []
    # The file does not hold the float weights as they were after rescaling.
    is_rescaled = any(unconverted(t) in graph.gains for t in activations(op) + op.outputs)
    values = real_values(theirs if is_rescaled else ours)
    if not (values := values[np.isfinite(values)]).size:
        return []
    histogram = _empty(finding, "weights", theirs.form, float(values.min()), float(values.max()))
    _count(histogram, values)
    return [histogram]


def _empty(
    finding: OperatorError, of: Side, form: Form, least: float, greatest: float
) -> TensorHistogram:
    """A histogram without counts. With several scales, its range is the widest of theirs."""
    limits = (np.array(form.dtype.limits)[:, None] - form.zero_point) * form.scale
    low, high = float(limits.min()), float(limits.max())
    return TensorHistogram(
        index=finding.original.number,
        of=of,
        dtype=form.dtype.value,
        extent=(min(least, low), max(greatest, high)),
        range=(low, high),
        counts=[0] * _BINS,
    )


def _count(histogram: TensorHistogram, values: Array) -> None:
    counts, _ = np.histogram(values, np.linspace(*histogram.extent, _BINS + 1))
    histogram.counts = (counts + histogram.counts).tolist()
