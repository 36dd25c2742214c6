"""Runs passes on copies of the model, and keeps each result for the next recipe."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any

import numpy as np

from ptq import registry
from ptq.analysis.folding import drop_folded, has_formula
from ptq.calibration import Calibrator, Measure, Request, Stage
from ptq.calibration.statistics import checksum, fingerprint
from ptq.graph import Model, Operator, Tensor
from ptq.ops import weights_of
from ptq.passes.base import Pass, PassContext, Rewrite, Rules
from ptq.passes.standard import (
    DropClampedRelus,
    ExpandConstants,
    InlineComposites,
    OpenHybridLayers,
    RoundInPairs,
    SinkConstants,
)
from ptq.text import listed

_Answers = list[tuple[Callable[[Rules], object], object]]
_FIRST = {
    "inline_composites": InlineComposites(),
    "sink_constants": SinkConstants(),
    "round_in_pairs": RoundInPairs(),
    "drop_clamped_relus": DropClampedRelus(),
    "open_hybrid_layers": OpenHybridLayers(),
}
_LAST = {"expand_constants": ExpandConstants()}
"""Every model gets these, around the passes of its recipe and its target."""


@dataclass(eq=False)
class Prepared:
    """A model after some passes."""

    model: Model
    stage: Stage = field(default_factory=Stage)
    notes: tuple[str, ...] = ()
    keep_float: Sequence[Operator] = ()
    memo: dict[Any, Any] = field(default_factory=dict)
    """For what algorithms work out on this graph."""
    alternatives: tuple[Prepared, ...] = ()
    """The model before each pass that other rules, or another target, would do without."""

    @property
    def float_layers(self) -> list[Operator]:
        """The layers whose weights stay float in every mode."""
        return list(filter(weights_of, self.keep_float))

    def noting(self, note: str) -> Prepared:
        return replace(self, notes=(*self.notes, note))


class PassManager:
    """Runs passes on one model. It tells targets apart by their names."""

    def __init__(self, model: Model, calibrator: Calibrator, *, is_dry: bool = False) -> None:
        """A dry run has no data, and leaves out the passes that need some."""
        self._start, self._calibrator, self._is_dry = _folded(model), calibrator, is_dry
        self._results: dict[object, list[tuple[_Answers, Prepared]]] = {}

    def prepared(self, steps: Sequence[str], rules: Rules, keep: Collection[str]) -> Prepared:
        """The model after the recipe's steps and the target's. `keep` names tensors to leave."""
        named = [(n, registry.load(registry.PASSES, n)) for n in (*steps, *rules.target.prepare)]
        prepared, target = self._start, rules.target.name
        frozen = self._calibrator.frozen
        for name, step in [*_FIRST.items(), *named, *_LAST.items()]:
            known = self._results.setdefault((prepared, name, target, frozenset(keep)), [])
            valid = (result for answers, result in known if all(q(rules) == a for q, a in answers))
            if (result := next(valid, None)) is None:
                answers: _Answers = []
                context = PassContext(prepared.model, rules, {*keep, *frozen}, answers)
                known.append((answers, result := self._after(prepared, name, step, context)))
            prepared = result
        return prepared

    def _after(self, before: Prepared, name: str, step: Pass, context: PassContext) -> Prepared:
        if not step.matches(before.model, context):
            return before
        model = before.model.copy()
        context = context.on(model)
        twins = dict(zip(before.model.operators, model.operators, strict=True))
        known = {tensor.buffer for tensor in model.tensors}
        requests: list[Request[Measure]] = list(step.requests(model, context))
        if requests and self._is_dry:
            return before.noting(f"{name}: not shown, since it needs data.")
        context.measurements = self._calibrator.measure(model, before.stage, requests)
        with np.errstate(all="ignore"):
            rewrite = step.run(model, context)
        if not isinstance(rewrite, Rewrite):
            return before.noting(rewrite) if rewrite else before
        for graph in model.subgraphs:
            graph.link()
        made = [t for t in model.tensors if t.buffer and t.buffer not in known]
        stage = _stage_after(before, model, name, step, made, has_data=bool(requests))
        if Stage.has_digest(stage.name.removeprefix(before.stage.name)):
            stage = self._portable(stage, made)
        needs_measures = not step.keeps_activations or _adds_activations(model, stage)
        if step.is_optional and needs_measures and not self._calibrator.covers(stage):
            why = "the statistics were made without it; run `ptq calibrate` again to use it"
            return before.noting(f"{name}: left out, since {why}.")
        keep_float = {*map(twins.get, before.keep_float), *rewrite.keep_float}
        # A layer that the pass spelled another way is known by its weights.
        if buffers := {w.tensor.buffer for op in before.float_layers for w in weights_of(op)}:
            layers = (w for op in model.operators for w in weights_of(op))
            keep_float |= {w.op for w in layers if w.tensor.buffer in buffers}
        may_be_skipped = step.is_optional or step.keeps_activations
        return Prepared(
            model,
            stage,
            (*before.notes, *filter(None, [rewrite.note])),
            [op for op in model.operators if op in keep_float],
            before.memo if step.keeps_activations else {},
            (*before.alternatives, before) if may_be_skipped else (),
        )

    def _portable(self, stage: Stage, made: list[Tensor]) -> Stage:
        """The stage as saved statistics name it, which another CPU may have made or may read."""
        calibrator, store = self._calibrator, self._calibrator.store
        is_needed = calibrator.is_partial or (calibrator.is_saved and store.checksums)
        if not is_needed or stage.name in store.checksums:
            return stage
        checksums = [checksum(tensor) for tensor in made if tensor.is_float]
        if calibrator.is_saved:
            return stage._replace(name=store.name_of(stage.name, checksums))
        store.checksums[stage.name] = checksums
        return stage


def _folded(model: Model) -> Prepared:
    """The model without its formulas. No activation changes, so statistics need no new stage."""
    if not (folded := [f"#{op.number} {op.kind}" for op in model.operators if has_formula(op)]):
        return Prepared(model)
    drop_folded(model := model.copy())
    return Prepared(model, notes=(f"Folded into constants: {listed(folded)}.",))


def _stage_after(
    before: Prepared, model: Model, name: str, step: Pass, made: list[Tensor], *, has_data: bool
) -> Stage:
    """The stage of the `model` that a pass left. Saved statistics depend on these names."""
    counts = tuple(len(graph.tensors) for graph in before.model.subgraphs)
    added = len(model.tensors) - sum(counts)
    # What an optional pass makes without data follows from its name and options.
    is_digested = has_data if step.is_optional else not step.keeps_activations
    digest = f":{fingerprint(*(t.buffer for t in made if t.buffer))[:16]}" if is_digested else ""
    if step.keeps_activations:
        return Stage(f"{before.stage.name}/{name}+{added}{digest}", before.stage, counts)
    if step.is_optional:
        options = repr(step) if is_dataclass(step) else name
        return Stage(f"{before.stage.name}/{options}{digest}+{added}/")
    return Stage(f"{before.stage.name}/{name}{digest}")


def _adds_activations(model: Model, stage: Stage) -> bool:
    pairs = zip(model.subgraphs, stage.unchanged, strict=False)
    added = (tensor for graph, count in pairs for tensor in graph.tensors[count:])
    return any(tensor.is_float and not tensor.is_constant for tensor in added)
