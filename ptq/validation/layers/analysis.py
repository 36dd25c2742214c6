"""Runs both models with every tensor exposed, in a child process, and ranks the operators."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from ptq.data import Samples
from ptq.errors import CheckError
from ptq.graph import Array, Model, Operator, Subgraph, Tensor, read_model
from ptq.inspection.sizes import operator_bytes
from ptq.isolation import RuntimeFailure, isolated
from ptq.ops import CONVERSIONS, precision_of
from ptq.ops.precision import is_stored
from ptq.progress import announce
from ptq.reference import LITERT, MICRO
from ptq.runtime import exposed, open_backend
from ptq.validation.layers.attribution import Attribution, Fetch
from ptq.validation.layers.findings import Finding, findings
from ptq.validation.layers.histograms import Histograms
from ptq.validation.layers.matching import match_graphs
from ptq.validation.layers.records import Layer, Layers
from ptq.validation.layers.remedies import advise
from ptq.validation.metrics import decibels
from ptq.validation.pairing import pair_entry

VALUE_BUDGET = 30_000_000
"""Samples are taken until their activations hold about this many values, within these bounds."""
FEWEST_SAMPLES, MOST_SAMPLES = 4, 256
_STAGE = "Measuring operators"


def analyze_layers(
    float_path: Path, quantized_path: Path, samples: Samples, backend: str
) -> Layers:
    samples = _affordable(samples, read_model(float_path))
    announce(_STAGE, 0, len(samples) + 1)
    try:
        for done, item in enumerate(
            isolated(_work, float_path, quantized_path, samples, backend), 1
        ):
            announce(_STAGE, done, len(samples) + 1)
            result = item
    except RuntimeFailure as reason:
        raise CheckError(f"the operators cannot be measured on {backend}: {reason}") from None
    assert result is not None
    return result


def _affordable(samples: Samples, model: Model) -> Samples:
    """Some samples of each entry, drawn at random because data is often sorted by class."""
    values = sum(t.size for op in model.operators for t in op.outputs if not is_stored(t))
    count = int(np.clip(VALUE_BUDGET // (values + 1), FEWEST_SAMPLES, MOST_SAMPLES))
    numbers: dict[int, list[int]] = {entry: [] for entry in samples.entries}
    for sample in samples:
        numbers[sample.entry].append(sample.number)
    drawn = (np.random.default_rng(0).permutation(own)[:count] for own in numbers.values())
    return samples.numbered(int(number) for own in drawn for number in own)


class _Probe:
    """A running model whose every activation can be read."""

    def __init__(self, model: Model, backend: str) -> None:
        taken = {name for entry in model.entries for name in entry.outputs}
        prefix = "#" * (1 + max(map(len, taken), default=0))
        results = [t for op in model.operators for t in op.outputs if _is_readable(t)]
        self._keys = {tensor: f"{prefix}{i}" for i, tensor in enumerate(results)}
        tensors = {key: tensor for tensor, key in self._keys.items()}
        # Idle threads of a runtime spin, which slows down the numpy work in between.
        self._runner = open_backend(backend, exposed(model, tensors), threads=1)

    def run(self, entry: int, inputs: Mapping[str, Array]) -> Fetch:
        signature = self._runner.model.entries[entry]
        feed = signature.encoded(inputs)
        self._runner.reset()
        found = self._runner.run(entry, feed)
        fed = {tensor: feed[name] for name, tensor in signature.inputs.items()}

        def fetch(tensor: Tensor) -> Array:
            if tensor in self._keys:
                return tensor.form.decode(np.asarray(found[self._keys[tensor]]))
            # What is neither a result nor an input is state, which starts at zero.
            return tensor.form.decode(fed[tensor]) if tensor in fed else np.zeros(tensor.shape, "f")

        return fetch


def _is_readable(tensor: Tensor) -> bool:
    return not is_stored(tensor) and tensor.dtype.bits >= 8


def _work(
    float_path: Path, quantized_path: Path, samples: Samples, backend: str
) -> Iterator[Layers | None]:
    """Yields None after each sample, and then the result."""
    original, quantized = read_model(float_path), read_model(quantized_path)
    pairings = {entry: pair_entry(original, quantized, entry) for entry in sorted(samples.entries)}
    graphs: dict[Subgraph, Attribution] = {}
    for entry, pairing in pairings.items():
        ours, theirs = original.entries[entry], quantized.entries[pairing.entry]
        inputs = {theirs.inputs[new]: ours.inputs[old] for old, new in pairing.inputs.items()}
        match = match_graphs(ours.subgraph, theirs.subgraph, inputs)
        rounding = MICRO if backend.endswith("micro") else LITERT
        graphs[ours.subgraph] = Attribution(quantized, theirs.subgraph, match, rounding)
    by_entry = {entry: graphs[original.entries[entry].subgraph] for entry in pairings}

    exact, computed = _Probe(original, "litert"), _Probe(quantized, backend)
    for _, entry, values in samples:
        pairing = pairings[entry]
        by_entry[entry].add(
            exact.run(entry, values), computed.run(pairing.entry, pairing.feed(quantized, values))
        )
        yield None

    owners = {f.op: (f, graph) for graph in graphs.values() for f in findings(graph)}
    ranked = sorted((f for f, _ in owners.values()), key=lambda finding: -finding.own)
    histograms = Histograms(owners[finding.op] for finding in ranked)
    for _, entry, values in samples:
        histograms.add(by_entry[entry], exact.run(entry, values))
    advice = advise(ranked, [graph.match for graph in graphs.values()], original)
    sizes = operator_bytes(original) | operator_bytes(quantized)
    yield Layers(
        samples=len(samples.numbers),
        operators=[_layer(*owners[finding.op], sizes) for finding in ranked],
        unmatched=_unmatched(graphs.values()),
        worst=advice.worst,
        advice=advice.reasons,
        rules=advice.rules,
        rules_yaml=advice.yaml(),
        histograms=histograms.finished(),
    )


def _unmatched(graphs: Iterable[Attribution]) -> list[int]:
    return [
        op.number
        for graph in graphs
        for op in graph.graph.operators
        if op.kind not in CONVERSIONS and not all(map(graph.match.original, op.outputs))
    ]


def _layer(finding: Finding, graph: Attribution, sizes: Mapping[Operator, int]) -> Layer:
    def snr(error: float | None) -> float | None:
        return decibels(1, error) if error is not None and finding.is_measured else None

    op, original = finding.op, finding.original
    usage = graph.usages.get(op.outputs[0])
    return Layer(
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
