"""The whole pipeline: passes, choose, calibrate, solve, materialize, transform, check."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import chain

from ptq.calibration import Measure, Measurements, Request
from ptq.errors import CheckError, listing
from ptq.firmware.footprint import footprint_of
from ptq.graph import DType, Model, Tensor
from ptq.graph.calls import CALLS
from ptq.ops import spec_of
from ptq.ops.runtimes import needed_runtime
from ptq.ops.seams import Trained
from ptq.planning.algorithm import Context
from ptq.planning.cache import Cache
from ptq.planning.calls import Calls, Crossing
from ptq.planning.carried import (
    accumulators,
    float_variables,
    loop_conditions,
    read_in_float,
    unnamed_state,
)
from ptq.planning.choices import Choice, Chooser
from ptq.planning.exactness import Exactness
from ptq.planning.hazards import Hazard, Hazards
from ptq.planning.ids import Ids
from ptq.planning.job import Job
from ptq.planning.kept import Side, do_without_data, keep_quantized, kept_notes
from ptq.planning.kv_caches import KVCaches
from ptq.planning.manager import AlgorithmManager
from ptq.planning.masks import find_masks
from ptq.planning.pixels import clipped_pixels, pixel_ranges
from ptq.planning.plan import Plan
from ptq.planning.ranges import Ranges, all_ranges
from ptq.planning.review import avoid, enforce, unite_variables
from ptq.planning.saturation import saturate_masks
from ptq.planning.speed import avoid_slow_kernels
from ptq.planning.storage import keep_sparse, store_tables_once
from ptq.planning.ties import Ties
from ptq.recipe import Settings, stated_ranges
from ptq.report import Report, large_float_constants, operator_reports, slow_operators
from ptq.targets import caveats, variant_notes, violations
from ptq.transform import refresh_metadata, transform
from ptq.transform.apps import refresh_descriptions


class Pipeline:
    """Each stage is a method, since `plan` and `calibrate` stop early."""

    def __init__(self, cache: Cache, job: Job) -> None:
        recipe, target = job.recipe, job.target
        self._cache, self._job = cache, job
        cache.constants.refuse_broken([op for op, s in job.settings.items() if s.mode != "float"])
        keep = {tensor.name for tensor in stated_ranges(recipe, cache.model)}
        self._prepared = cache.passes.prepared(recipe.prepare, job, keep)
        self.model = self._prepared.model
        self.chooser = Chooser(self.model, target, cache.constants)
        self.float_layers = dict.fromkeys(self._prepared.float_layers, Settings())
        """What passes added to stay float, whatever the rules say."""
        self.choices = self.chooser.choose(job.settings_in(self.model) | self.float_layers)
        self._trained = Trained.of(self.model)
        keep_quantized(self.choices, self.chooser, self._trained, recipe.strict)
        store_tables_once(self.choices.values(), self.chooser)
        keep_sparse(self.choices.values(), self.chooser)
        self._ties = Ties(self.model, recipe.state)
        self._manager = AlgorithmManager(self._ties, target, job.inputs, job.outputs)
        measurements = Measurements(self.model, self._prepared.stage, cache.calibrator.store)
        stated = pixel_ranges(self.model, job.inputs) | stated_ranges(recipe, self.model)
        self.ranges = Ranges(stated, measurements, cache.constants)
        self._ids = Ids(self.model, self._ties)
        self._ids.claim(self._manager.inputs, self._manager.outputs, target, stated)
        self.ranges.take_over(self._trained.forms)
        self._inputs, self._outputs = Side.both(self.model, job)
        self._kv_caches = KVCaches(DType(recipe.kv_cache), self._ties, self.ranges)
        self._masks: dict[Tensor, float] = {}
        self._calls = Calls(self.choices, self.chooser, self._ties, self.ranges)
        self._crossings: list[Crossing] = []
        self._notes: list[str] = []
        self._warnings: list[str] = []

    def calibrate(self) -> None:
        if self._cache.calibrator.is_saved:
            self._give_way_to_statistics()
        settled = (choice for op, choice in self.choices.items() if op.kind not in CALLS)
        enforce(settled, self._job.recipe.strict, self._job.target)
        self.calibrate_for(self.choices.values())
        self._warnings += self._calls.leave_unreached()

    def calibrate_alternatives(self) -> None:
        """So that saved statistics also serve the rules and targets that skip a pass."""
        if any(choice.is_static for choice in self.choices.values()):
            for each in self._prepared.alternatives:
                self._cache.calibrator.measure(each.model, each.stage, all_ranges(each.model))

    def review(self) -> None:
        """Takes out of static mode what integers would ruin, as far as is known by now."""
        choices, target, manager = self.choices, self._job.target, self._manager
        if manager.inputs or any(choice.is_static for choice in choices.values()):
            wants_integers = self._job.wants_integers
            outputs = {tensor for graph in self.model.subgraphs for tensor in graph.outputs}
            exactness = Exactness(choices, target, self.ranges, self._ties, outputs, wants_integers)
            kept = self._prepared.keep_float
            reason = "it holds outliers that `prepare` took out of a layer"
            hazards = chain(
                [Hazard(kept, reason, ignores_rules=True, widens=wants_integers)],
                accumulators(self._ties),
                loop_conditions(self._ties),
                exactness,
                [self._ids.hazard()],
            )
            narrow = {tensor for tensor, dtype in manager.outputs.items() if dtype.bits == 8}
            self._warnings += avoid(hazards, choices, self.chooser, narrow)
            if wants_integers:
                self._notes += saturate_masks(choices, self.ranges, outputs)
            self._masks = find_masks(self.model.operators, self.ranges)
            rest = Hazards(choices, target, self.ranges, self._masks, wants_integers)
            self._warnings += avoid(rest, choices, self.chooser, narrow)
            self._warnings += exactness.rounded_inputs(manager.inputs)
            avoid_slow_kernels(choices.values(), self.chooser, self._job)
            if not self._job.recipe.strict:
                avoid(float_variables(self._ties, choices), choices, self.chooser, narrow)
                rounded = [*manager.inputs, *self._trained.forms]
                avoid([exactness.idle_moves(rounded)], choices, self.chooser, narrow)
            unite_variables(choices, self.chooser, self._ties)
            if self._ties.slots:
                exact = () if self._job.recipe.strict else read_in_float(self._ties, choices)
                self._crossings = self._calls.settle({*exact, *self._masks})
        else:
            avoid_slow_kernels(choices.values(), self.chooser, self._job)
        enforce(choices.values(), self._job.recipe.strict, target)

    def quantize(self) -> tuple[Model, Report]:
        self._manager.round_in_sequence(samples := self._cache.calibrator.samples)
        if samples is None and not self._cache.calibrator.is_saved:
            do_without_data(self.choices.values(), self.chooser, self._trained, self.ranges.stated)
        self.calibrate()
        self.review()
        context = self._context()
        plan = self._manager.plan(
            self.choices.values(), self.ranges, self._masks, context, self._crossings
        )
        self._kv_caches.add_to(plan)
        self._ids.add_to(plan)
        plan.inputs |= self._inputs.converted()
        plan.outputs |= self._outputs.converted()
        result = transform(self.model, plan)
        notes, warnings = refresh_metadata(result)
        if refused := list(map(str, violations(result, self._job.target))):
            raise CheckError(listing("the result would be wrong, so none is written", refused))
        report = self.report()
        report.needs_runtime = needed_runtime(result)
        report.notes += variant_notes(result, self._job.target)
        report.warnings += caveats(result, self._job.target)
        report.notes += context.notes + notes + large_float_constants(result, self.choices)
        report.notes += unnamed_state(self._ties, plan)
        if samples is None and any(c.settings.weights.sequential for c in self.choices.values()):
            report.notes.append("sequential: left out, since it needs all samples as --data.")
        notes, of_apps = refresh_descriptions(self.model, result)
        report.notes += notes
        report.warnings += warnings + of_apps
        report.warnings += clipped_pixels(self.model, self.ranges)
        if self._job.target.microcontroller:
            report.footprint = footprint_of(result, self._job.target.compiler)
        return result, report

    def measure(self, requests: Iterable[Request[Measure]]) -> Measurements:
        return self._cache.calibrator.measure(self.model, self._prepared.stage, requests)

    def plan_of(self, choices: Collection[Choice]) -> Plan:
        """For some operators by themselves, in a model that is float everywhere else."""
        return self._alone.plan(choices, self.ranges, self._masks, self._context())

    def calibrate_for(self, choices: Iterable[Choice]) -> None:
        requests = self._manager.requests(choices, self.ranges.stated)
        self.measure(chain(requests, self._kv_caches.requests()))

    def _give_way_to_statistics(self) -> None:
        """Older ones know nothing of recurrent layers, which then computed in float."""
        for choice in self.choices.values():
            if choice.is_static and spec_of(choice.op).recurrent:
                requests = self._alone.requests([choice], self.ranges.stated)
                if not all(r.is_optional or self.ranges.measurements.get(r) for r in requests):
                    why = "the statistics lack its ranges; run `ptq calibrate` again"
                    self.chooser.settle(choice, why)

    @cached_property
    def _alone(self) -> AlgorithmManager:
        return AlgorithmManager(Ties(self.model), self._job.target, DType.FLOAT32, DType.FLOAT32)

    def _context(self) -> Context:
        return Context(self.ranges.measurements, self._cache.constants, self._prepared.memo)

    def report(self) -> Report:
        source = self._cache.model.source
        return Report(
            recipe=self._job.recipe.name,
            target=self._job.target.name,
            inputs=str(self._inputs),
            outputs=str(self._outputs),
            bytes_before=source.nbytes if source else 0,
            operators=operator_reports(self.model, self.choices),
            notes=[
                *self._prepared.notes,
                *kept_notes(self.model, self.choices),
                *self._notes,
                *self._kv_caches.notes(),
                *self._ids.notes,
                *slow_operators(self.choices, self._job.target),
            ],
            warnings=[*self._job.warnings, *self._warnings, *self._ids.warnings],
        )
