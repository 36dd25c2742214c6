"""The sensitivity of a language model's matrices: the KL divergence that each causes alone.

A run to the logits for every matrix would take too long. So the model is cut into segments, each of
which hands its error on in one tensor. A segment with all its matrices quantized runs to the
logits, and that divergence is divided among them by the error that each leaves in the tensor.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ptq.analysis.roles import EMBEDDERS
from ptq.calibration.decode_only import extended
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
from ptq.language.calls import Step
from ptq.language.corpus import Corpus
from ptq.ops import precision_of
from ptq.ops.versions import select_kernel
from ptq.progress import listening, tracked
from ptq.runtime.activations import ActivationCache, Runner, fed_states
from ptq.runtime.backends import open_backend
from ptq.threads import CORES
from ptq.tuning.twins import Twins, relative_error, stored_weights, weight_error

PROBED_TOKENS = 256
"""All matrices see the same tokens, so few are enough to rank them."""
_PASSAGES = 2
_LONGEST_CHUNK = 1024
"""The logits of a whole chunk are in memory several times."""
_SEGMENTS = 48
"""A segment holds about this part of the weights."""

Trail = list[dict[str, Array]]
"""For each call, the activations that one probe has changed."""


def is_reached_by_text(corpus: Corpus, section: Section) -> bool:
    """Whether the section is the main model, or an embedder that feeds it."""
    fed = corpus.calls.decode.signature.inputs.keys() & EMBEDDERS
    return section == corpus.bundle.main or section.name in map(EMBEDDERS.get, fed)


class _Scorer(NamedTuple):
    """A signature that gives the logits of every token that it takes, and its samples."""

    model: Model
    step: Step
    schedule: list[list[Step]]
    samples: Samples
    logits: Tensor
    originals: dict[Operator, Operator]
    """For each of its operators, the one in the given model whose work it does."""


def _scorer(corpus: Corpus, main: Model) -> _Scorer:
    """A prefill that goes on to the logits, or else `decode`, which takes several times as long."""
    calls, length = corpus.calls, PROBED_TOKENS // _PASSAGES
    decode = main.entries[calls.decode.entry]
    logits = decode.outputs[calls.logits]

    def passages(step: Step, tokens: int) -> list[list[Step]]:
        steps = [step] * max(min(tokens, calls.context) // step.length, 1)
        return [steps] * (1 if step.length > tokens else _PASSAGES)

    chunks = [step for step in calls.prefills if step.length <= _LONGEST_CHUNK]
    if step := min(chunks, key=lambda step: abs(step.length - length), default=None):
        schedule = [*passages(step, length), [calls.decode]]
        model, stand_ins, _ = extended(main, samples := corpus.samples(schedule))
        graph = model.entries[step.entry].subgraph
        number = model.subgraphs.index(graph)
        own = [(op, new) for op in stand_ins for new in stand_ins[op] if new.subgraph == number]
        last = (new.tensors.get(logits) for op, new in own if op in decode.subgraph.operators)
        if result := next(filter(None, last), None):
            graph.outputs.append(result)
            return _Scorer(model, step, schedule, samples, result, {new.op: op for op, new in own})
    schedule = passages(calls.decode, length // 2)
    originals = {op: op for op in decode.subgraph.operators}
    return _Scorer(main, calls.decode, schedule, corpus.samples(schedule), logits, originals)


class MatrixProber:
    """Puts quantized matrices into the float model, and measures what that does to its logits."""

    def __init__(self, corpus: Corpus, main: Model, *, with_kernels: bool) -> None:
        """`main` is the float main model, after the passes that the quantized one has had.

        `with_kernels` includes the rounding of a dynamic layer's inputs.
        """
        self._corpus, self._with_kernels = corpus, with_kernels
        self._scorer = scorer = _scorer(corpus, main)
        model, step = scorer.model, scorer.step
        self._signature = model.entries[step.entry]
        number = model.subgraphs.index(self._signature.subgraph)
        self._cuts = Cuts(model, number, fed_states(model, scorer.samples))
        self._cache = ActivationCache.of(model, scorer.samples)
        self.tokens = step.length * sum(steps.count(step) for steps in scorer.schedule)

    def measure(
        self, models: Mapping[Section, Model], twins: Mapping[Section, Twins]
    ) -> dict[Operator, float]:
        """The divergence of the operators with twins. Of several signatures, only one counts."""
        main, originals = self._corpus.bundle.main, self._scorer.originals
        others = {section: twins[section] for section in twins if section != main}
        trails = [self._embedded(each, models[each], others[each]) for each in others]
        probes = [{op: weight_error(op, own[op]) for op in own} for own in others.values()]
        ours = {op: twins[main][old] for op, old in originals.items() if old in twins[main]}
        runs = list(_runs(self._cuts, self._signature.subgraph.operators, ours))
        for run in tracked("Measuring", runs):
            segment = self._cuts.segment(run.start, run.stop)
            layers = list(dict.fromkeys(originals[op] for op in segment.operators if op in ours))
            alone = [[op] for op in layers]
            # A funnel's layers go to the logits together, and share that KL by their errors.
            groups, parts = ([layers], alone) if run.is_funnel and len(alone) > 1 else (alone, [])
            patches = [
                {op: ours[op] for op in ours if originals[op] in ops} for ops in groups + parts
            ]
            trails, errors, divergences = self._advance(segment, run, patches, len(groups), trails)
            probes += [dict(zip(ops, errors or [1], strict=True)) for ops in groups]
        return {
            op: kl * share / (sum(shares.values()) or 1)
            for shares, kl in zip(probes, divergences, strict=True)
            for op, share in shares.items()
        }

    def _advance(
        self,
        segment: Segment,
        run: _Run,
        patches: Sequence[Twins],
        count: int,
        trails: list[Trail],
    ) -> tuple[list[Trail], list[float], list[float]]:
        """Takes the trails through a segment. The first `count` patches start new ones."""
        cuts, scratch = self._cuts, Scratch()
        paths = [scratch.path / str(number) for number in range(1 + len(patches))]
        for path, twins in zip(paths, [{}, *patches], strict=True):
            self._patch(segment.operators, model := as_model(segment), twins)
            with listening(None), using_temporary_room():
                save_model(model, path)
        embeddings = (
            tensor for name, tensor in self._signature.inputs.items() if name in EMBEDDERS
        )
        live = {cuts.names[tensor] for tensor in (*cuts.live(run.stop), *embeddings)}
        logits = cuts.names[self._scorer.logits] if run.stop == cuts.places[-1] else None
        files = paths[0], paths[1 : 1 + count], paths[1 + count :]
        try:
            [found] = isolated(_probe, *files, self._cache.feeding(model), trails, live, logits)
        except RuntimeFailure as reason:
            raise CheckError(f"a partly quantized model does not run: {reason}") from None
        return found

    def _embedded(self, section: Section, model: Model, twins: Twins) -> Trail:
        """The inputs of the main model that change if an embedder has its twins' weights."""
        bundle, scratch, patched = self._corpus.bundle, Scratch(), model.copy()
        self._patch(model.operators, patched, twins)
        with using_temporary_room(), (path := scratch.path / "bundle").open("wb") as file:
            bundle.with_models({section: ModelFile(patched)}).write(file)
        corpus = replace(self._corpus, bundle=read_bundle(path, bundle.tokenizer))
        [fed] = (name for name in EMBEDDERS if EMBEDDERS[name] == section.name)
        name, entry = self._cuts.names[self._signature.inputs[fed]], self._scorer.step.entry
        samples = corpus.samples(self._scorer.schedule)
        return [{name: sample.inputs[fed]} for sample in samples if sample.entry == entry]

    def _patch(self, originals: Sequence[Operator], model: Model, twins: Twins) -> None:
        """Gives the `model`, which starts with copies of the `originals`, the twins' weights."""
        for op, copy in zip(originals, model.operators, strict=False):
            if twin := twins.get(op):
                weights = stored_weights(twin)
                is_dynamic = self._with_kernels and precision_of(twin).mode == "dynamic"
                converted = _copied if is_dynamic else _dequantized
                copy.inputs[weights.position] = converted(weights.tensor)
                select_kernel(copy)
        for graph in model.subgraphs:
            graph.tensors = []  # Or the float weights would be written too.
            graph.link()


def _copied(tensor: Tensor) -> Tensor:
    return replace(tensor, block_scales=tensor.block_scales and replace(tensor.block_scales))


def _dequantized(tensor: Tensor) -> Tensor:
    values = Computed.whole(4 * tensor.size, lambda: tensor.real().ravel().view(np.uint8))
    return tensor.like(tensor.name, FLOAT, values)


class _Run(NamedTuple):
    """The operators of one segment."""

    start: int
    stop: int
    is_funnel: bool
    """Whether the error of its matrices reaches later operators in one tensor."""


def _runs(
    cuts: Cuts, operators: Sequence[Operator], layers: Collection[Operator]
) -> Iterator[_Run]:
    """Cuts after the wanted share of the weights, or sooner if no funnel ends near that."""
    sizes = {op: stored_weights(op).tensor.size for op in operators if op in layers}
    wanted, places, start = sum(sizes.values()) / _SEGMENTS, set(cuts.places), 0
    while start < len(operators):
        reached, held, ends = set[Tensor](), 0, dict[_Run, int]()
        for stop, op in enumerate(operators[start:], start + 1):
            if op in sizes:
                is_enough = any(end.is_funnel and size >= wanted for end, size in ends.items())
                if is_enough or (ends and held + sizes[op] > 2 * wanted):
                    break
            if op in sizes or not reached.isdisjoint(op.operands):
                reached.update(op.outputs)
            held += sizes.get(op, 0)
            if stop == len(operators):
                ends = {_Run(start, stop, is_funnel=True): held}
            elif held and stop in places:
                carriers = reached.intersection(cuts.live(stop, start))
                ends[_Run(start, stop, is_funnel=len(carriers) == 1)] = held
        run = max(ends, key=lambda end: (end.is_funnel, end.stop))
        yield run
        start = run.stop


def _probe(
    in_float: Path,
    starting: list[Path],
    parts: list[Path],
    cache: ActivationCache,
    trails: list[Trail],
    live: set[str],
    logits: str | None,
) -> Iterator[tuple[list[Trail], list[float], list[float]]]:
    """Runs one segment, as it is and with patches, in a child process.

    It yields the trails, with one more for each patch that is `starting` one, and the error that
    each of the `parts` leaves. After the last segment, which has `logits`, divergences come third.
    """
    calls = list(cache)
    unchanged: Trail = [{}] * len(calls)

    def opened(path: Path) -> Runner:
        return Runner(open_backend("litert", read_model(path), CORES))

    def outputs(runner: Runner, trail: Trail) -> Iterator[dict[str, Array]]:
        for call, changed in zip(calls, trail, strict=True):
            values = runner.run(call._replace(values={**call.values, **changed})).values
            yield {name: values[name] for name in values if name in live}

    def changes(found: Iterator[dict[str, Array]]) -> Trail:
        pairs = zip(exact, found, strict=True)
        return [{n: b[n] for n in b if not np.array_equal(a.get(n, ()), b[n])} for a, b in pairs]

    def error(found: Iterator[dict[str, Array]]) -> float:
        if logits:
            pairs = zip(exact, found, strict=True)
            return float(np.mean([divergence(a[logits], b[logits]) for a, b in pairs]))
        pairs = zip(exact, changes(found), strict=True)
        return sum(relative_error(a[name], b[name]) for a, b in pairs for name in b)

    runner = opened(in_float)
    exact = list(outputs(runner, unchanged))
    errors = [error(outputs(opened(path), unchanged)) for path in parts]
    found = chain(
        (outputs(runner, trail) for trail in trails),
        (outputs(opened(path), unchanged) for path in starting),
    )
    if logits:
        yield [], errors, list(map(error, found))
        return
    for call, values in zip(calls, exact, strict=True):
        cache.put(call._replace(values=values))
    yield list(map(changes, found)), errors, []
