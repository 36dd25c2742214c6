"""Serves the measures that algorithms ask for, from saved statistics or from the samples."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar, cast

from ptq.analysis.guards import guarded
from ptq.calibration.decode_only import extended
from ptq.calibration.measures import Measure, Unbuilt, kind_name, require_importable
from ptq.calibration.observer import Watch, sequence_of
from ptq.calibration.store import Key, Stage, Store
from ptq.calibration.workers import Workers
from ptq.data import Samples
from ptq.errors import DataError, ModelError
from ptq.files import Scratch
from ptq.formats import save_model
from ptq.graph import Buffer, Model, Signature, Tensor
from ptq.graph.calls import callees_of, traceable
from ptq.graph.segments import Cuts, State, Walk, as_model
from ptq.isolation import OutOfMemory, RuntimeFailure
from ptq.ops.weights import Patches, weights_of
from ptq.progress import as_part, listening
from ptq.runtime.activations import ActivationCache, fed_states

SWEEP_BYTES = 1 << 30
"""What one sweep may hold in measures, in tensors that are watched and in weights."""
_APPROACH_SHARE = 8
"""A sweep that measures nothing holds this part of that, since more would save little time."""

Kind = TypeVar("Kind", bound=Measure, covariant=True)


@dataclass(frozen=True)
class Request(Generic[Kind]):
    """One measure of one tensor, or of the patches that a layer takes from it."""

    kind: type[Kind]
    tensor: Tensor
    patches: Patches | None = None
    is_optional: bool = field(default=False, compare=False)
    """The algorithm also works without it, so that it needs no data."""


class Measurements:
    """The measures of one graph's tensors."""

    def __init__(self, model: Model, stage: Stage, store: Store) -> None:
        self._stage, self._store = stage, store
        called = {entry.subgraph for entry in model.entries} | traceable(model)
        self._places = {
            tensor: (number, index)
            for number, graph in enumerate(model.subgraphs)
            if graph in called
            for index, tensor in enumerate(graph.tensors)
        }

    def key(self, request: Request[Measure]) -> Key | None:
        """The request's key; None for a tensor that cannot be watched."""
        place = self._places.get(request.tensor)
        patches = request.patches and request.patches.simplest()
        kind = kind_name(request.kind)
        return place and Key(self._stage.name_for(*place), kind, *place, patches)

    def get(self, request: Request[Kind]) -> Kind | None:
        key = self.key(request)
        measure = self._store[key] if key and key in self._store else None
        if isinstance(measure, Unbuilt):
            return measure.build(request.kind)
        return cast(Kind | None, measure)

    def __getitem__(self, request: Request[Kind]) -> Kind:
        if (measure := self.get(request)) is None:
            raise KeyError(f"nobody asked for the {request.kind.__name__} of {request.tensor}")
        return measure


@dataclass
class Calibrator:
    """Takes the measures that are requested and not yet in its store."""

    samples: Samples | None = None
    store: Store = field(default_factory=Store)
    is_saved: bool = False
    """The store holds the user's statistics, and nothing is added to them."""
    is_partial: bool = False
    """Signatures may go without samples, since other statistics will be merged in."""
    frozen: Collection[Buffer] = ()
    """Constants that passes must not change, or the saved statistics would not fit."""
    workers: Workers = field(default_factory=Workers)
    part: Calibrator | None = None
    """A calibrator for some of the samples. Its measures are reused, so that they run once."""
    _unreached: set[Key] = field(default_factory=set)
    """The keys of tensors in called subgraphs that no sample runs."""

    def covers(self, stage: Stage) -> bool:
        """False if saved statistics were made without the pass that leads to this stage."""
        is_fixed = self.is_saved and len(self.store) > 0
        return not is_fixed or any(key.stage.startswith(stage.name) for key in self.store)

    def measure(
        self, model: Model, stage: Stage, requests: Iterable[Request[Measure]]
    ) -> Measurements:
        """Runs the samples for what is missing. A subgraph that never runs gets no measures."""
        measurements = Measurements(model, stage, self.store)
        missing: dict[Key, Request[Measure]] = {}
        for request in requests:
            key = measurements.key(request)
            is_new = key and key not in self.store and key not in self._unreached
            if key and is_new and (key not in missing or not request.is_optional):
                missing[key] = request
        entries = _entries(model)
        required = [
            request
            for key, request in missing.items()
            if not request.is_optional and (key.subgraph in entries or not self.is_saved)
        ]
        if required and self.is_saved:
            raise DataError(
                f"the statistics lack the {required[0].kind.__name__.lower()} of "
                f"{required[0].tensor}; run `ptq calibrate` with this recipe and target"
            )
        if required and self.samples is None:
            raise DataError(
                "this recipe needs calibration samples; give about a hundred real inputs with "
                "--data (in Python, data=...), or use a recipe like int8-dynamic"
            )
        if missing and self.samples is not None and not self.is_saved:
            self._collect(model, missing, self._beyond_part(model, stage, missing, self.samples))
            self._unreached |= {k for k in missing if k.subgraph not in entries} - self.store.keys()
        return measurements

    def _beyond_part(
        self, model: Model, stage: Stage, missing: dict[Key, Request[Measure]], samples: Samples
    ) -> Samples:
        """Takes over the part's measures, if they merge exactly. Returns the samples left."""
        part, is_exact = self.part, all(request.kind.IS_EXACT for request in missing.values())
        if not (part and part.samples and is_exact) or samples.are_a_stream(model):
            return samples
        part.measure(model, stage, missing.values())
        for key in filter(part.store.__contains__, missing):
            self.store.put(key, deepcopy(part.store[key]))
        return samples.numbered({*samples.numbers} - {*part.samples.numbers})

    def _collect(
        self, model: Model, missing: dict[Key, Request[Measure]], samples: Samples
    ) -> None:
        fed = {model.subgraphs.index(model.entries[entry].subgraph) for entry in samples.entries}
        unfed = {number: entry for number, entry in _entries(model).items() if number not in fed}
        for key, request in missing.items():
            require_importable(request.kind)
            if (entry := unfed.get(key.subgraph)) and not (request.is_optional or self.is_partial):
                raise DataError(
                    f"no sample feeds the signature {entry.key!r}; add samples with its inputs "
                    f"{list(entry.inputs)}, or keep its operators out of static mode"
                )
        workers = Workers(1) if _is_streaming(model) else self.workers
        wanted = {key: request for key, request in missing.items() if key.subgraph not in unfed}
        model, samples, served = _with_all_tokens(model, samples, wanted)
        cache = activations(model, samples, is_exact=all(r.kind.IS_EXACT for r in missing.values()))
        requests = {key: wanted[old[0]] for key, old in served.items()}
        sizes = {key: request.kind.nbytes(request.patches) for key, request in requests.items()}
        planned = list(sweeps(model, sizes, fed, fed_states(model, samples)))
        safe, graphs = guarded(model), model.subgraphs
        may_hold_nan = {key for key in requests if graphs[key.subgraph].tensors[key.tensor] in safe}
        for number, one in enumerate(planned):
            with running_the_float_model(), as_part(number, len(planned)):
                scratch = Scratch()
                with listening(None):
                    save_model(one.model, path := scratch.path / "segments.tflite")
                watch = Watch(one.keys, one.stored, may_hold_nan.intersection(one.keys))
                for measures in workers.map(path, watch, cache.feeding(one.model)):
                    while measures:
                        key, measure = measures.pop()
                        for old in served[key][1:]:
                            self.store.absorb(old, deepcopy(measure))
                        self.store.absorb(served[key][0], measure)
                cache.discard(one.spent)


def _with_all_tokens(
    model: Model, samples: Samples, wanted: Mapping[Key, Request[Measure]]
) -> tuple[Model, Samples, dict[Key, list[Key]]]:
    """Moves the inputs of the layers that only `decode` has to where all tokens pass.

    Also returns the keys to measure, each with the wanted ones that it serves.
    """
    if not any(key.patches for key in wanted) or (found := extended(model, samples)).decode is None:
        return model, samples, {key: [key] for key in wanted}
    decode = model.subgraphs.index(model.entries[found.decode].subgraph)
    places = {
        t: (n, i) for n, g in enumerate(found.model.subgraphs) for i, t in enumerate(g.tensors)
    }
    served: dict[Key, list[Key]] = {}
    for key, request in wanted.items():
        layers = filter(weights_of, request.tensor.readers if key.patches else ())
        moved = {
            places[each.tensors[request.tensor]] for op in layers for each in found.stand_ins[op]
        }
        for subgraph, tensor in sorted(moved) or [(key.subgraph, key.tensor)]:
            served.setdefault(key._replace(subgraph=subgraph, tensor=tensor), []).append(key)
    # The other layers' inputs are merged with prefill's, so a few of them are enough.
    if all(key.patches for key in served if key.subgraph == decode):
        samples = samples.until(found.decode, 1)
    return found.model, samples, served


def _entries(model: Model) -> dict[int, Signature]:
    """The signatures, by the number of their subgraph."""
    return {model.subgraphs.index(entry.subgraph): entry for entry in reversed(model.entries)}


def activations(model: Model, samples: Samples, *, is_exact: bool) -> ActivationCache:
    """An empty cache. For sums that are not exact, its order does not depend on the user's.

    Users may clear state tensors before each sample or never, so both are seen.
    """
    streams = any(tensor.is_variable for tensor in model.tensors)
    if not (is_exact or streams or _is_streaming(model)):
        samples = samples.in_canonical_order(model)
    return ActivationCache.of(model, samples, streams=streams)


def _is_streaming(model: Model) -> bool:
    """Whether each sample leaves state to the next."""
    return any(op.kind == "ASSIGN_VARIABLE" for op in model.operators)


@contextmanager
def running_the_float_model() -> Iterator[None]:
    try:
        yield
    except RuntimeFailure as failure:
        raise ModelError(
            f"LiteRT cannot run the float model on these samples: {failure}; "
            "recipes such as int8-dynamic, without data, do not run it"
        ) from None
    except MemoryError as error:
        raise OutOfMemory.of(str(error)) from None


class Sweep(NamedTuple):
    """One run of the samples through a segment of some subgraphs."""

    model: Model
    keys: list[Key]
    stored: list[str]
    """The outputs that later sweeps read."""
    spent: list[str]
    """What earlier sweeps stored, and no later one reads."""


def sweeps(
    model: Model, sizes: Mapping[Key, int], fed: Collection[int], states: Collection[State] = ()
) -> Iterator[Sweep]:
    """Splits the measures into runs that fit in memory. `sizes` has the bytes of each."""
    yield from _of_entries(model, {k: n for k, n in sizes.items() if k.subgraph in fed}, states)
    if inner := {key: size for key, size in sizes.items() if key.subgraph not in fed}:
        yield from _of_callees(model, inner, fed, states)


def _of_callees(
    model: Model, sizes: Mapping[Key, int], fed: Collection[int], states: Collection[State]
) -> Iterator[Sweep]:
    """Sweeps of the whole model, in which each called subgraph is named by its old number."""
    cuts = [Cuts(model, number, states) for number in sorted(fed)]
    segments = [each.segment(0, each.places[-1], ()) for each in cuts]
    whole = as_model(*segments)
    callees = callees_of(model, (op for segment in segments for op in segment.operators))
    for number, graph in zip(callees, whole.subgraphs[len(segments) :], strict=True):
        graph.name = str(number)
    reached = {key: size for key, size in sizes.items() if key.subgraph in callees}
    for keys in _groups(model, reached, dict.fromkeys(reached, -1)):
        yield Sweep(whole, keys, [], [])


def _of_entries(
    model: Model, sizes: Mapping[Key, int], states: Collection[State]
) -> Iterator[Sweep]:
    walk = Walk(model, {key.subgraph for key in sizes}, states)
    tensors = {key: model.subgraphs[key.subgraph].tensors[key.tensor] for key in sizes}
    positions = {key: walk.cuts[key.subgraph].position(tensors[key]) for key in sizes}
    firsts = {n: sorted(first for first, _ in cuts.spans.values()) for n, cuts in walk.cuts.items()}

    def order(key: Key) -> tuple[int, ...]:
        """Signatures that hand state to each other take turns, state by state."""
        passed = bisect_right(firsts[key.subgraph], positions[key])
        return passed, key.subgraph, positions[key], key.tensor

    waiting = sorted(sizes, key=order)
    for keys in list(_groups(model, {key: sizes[key] for key in waiting}, positions)):
        limits = {key.subgraph: positions[key] for key in reversed(waiting)}
        for number in dict.fromkeys(key.subgraph for key in keys):
            yield from _approach(model, walk, number, limits)
        del waiting[: len(keys)]
        watched: dict[int, list[Tensor]] = {}
        for key in keys:
            needed = filter(None, [tensors[key], sequence_of(tensors[key])])
            watched.setdefault(key.subgraph, []).extend(needed)
        step = walk.step(watched, {key.subgraph: positions[key] for key in reversed(waiting)})
        yield Sweep(as_model(*step.segments), keys, step.stored, step.spent)


def _approach(model: Model, walk: Walk, number: int, limits: dict[int, int]) -> Iterator[Sweep]:
    """Sweeps that measure nothing, so that the way to a subgraph's next measure fits in memory."""
    operators, places = model.subgraphs[number].operators, set(walk.cuts[number].places)
    held = 0
    for place in range(walk.starts[number], limits[number]):
        if held > SWEEP_BYTES // _APPROACH_SHARE and place in places:
            held, step = 0, walk.step({number: []}, limits | {number: place})
            if step.segments:
                yield Sweep(as_model(*step.segments), [], step.stored, step.spent)
        held += sum(tensor.buffer.nbytes for tensor in operators[place].operands if tensor.buffer)


def _groups(
    model: Model, sizes: Mapping[Key, int], positions: Mapping[Key, int]
) -> Iterator[list[Key]]:
    """Splits the keys, in their order, so that each part fits in memory."""
    keys: list[Key] = []
    held: dict[object, int] = {}
    total = 0
    reached: dict[int, int] = {}
    for key in sizes:
        graph = model.subgraphs[key.subgraph]
        start, reached[key.subgraph] = reached.get(key.subgraph, 0), positions[key]
        operands = (t for op in graph.operators[start : positions[key] + 1] for t in op.operands)
        needs: dict[object, int] = {t.buffer: t.buffer.nbytes for t in operands if t.buffer}
        needs |= {key: sizes[key], graph.tensors[key.tensor]: 4 * graph.tensors[key.tensor].size}
        total += sum(nbytes for thing, nbytes in needs.items() if thing not in held)
        if keys and total > SWEEP_BYTES:
            yield keys
            keys, held, total = [], {}, sum(needs.values())
        keys.append(key)
        held |= needs
    if keys:
        yield keys
