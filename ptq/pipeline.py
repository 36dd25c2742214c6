"""The whole pipeline: passes, choose, calibrate, solve, materialize, transform, check."""

from __future__ import annotations

from itertools import chain

from ptq.calibration import Measurements
from ptq.errors import CheckError, listing
from ptq.graph import DType, Model, Tensor
from ptq.planning.algorithm import Context
from ptq.planning.cache import Cache
from ptq.planning.choices import Chooser
from ptq.planning.hazards import Hazards
from ptq.planning.job import Job
from ptq.planning.kv_caches import KVCaches
from ptq.planning.manager import AlgorithmManager
from ptq.planning.masks import find_masks
from ptq.planning.ranges import Ranges
from ptq.planning.review import avoid, enforce, unite_variables
from ptq.planning.storage import keep_sparse, store_tables_once
from ptq.recipe import Settings, stated_ranges
from ptq.report import Report, large_float_constants, operator_reports, slow_operators
from ptq.targets import violations
from ptq.transform import refresh_metadata, transform


class Pipeline:
    """Each stage is a method, since `plan` and `calibrate` stop early."""

    def __init__(self, cache: Cache, job: Job) -> None:
        recipe, target = job.recipe, job.target
        self._cache, self._job = cache, job
        cache.constants.refuse_broken([op for op, s in job.settings.items() if s.mode != "float"])
        keep = {tensor.name for tensor in stated_ranges(recipe, cache.model)}
        self._prepared = cache.passes.prepared(recipe.prepare, job, keep)
        self.model = self._prepared.model
        self._chooser = Chooser(self.model, target, cache.constants)
        in_float = dict.fromkeys(self._prepared.float_layers, Settings())
        self.choices = self._chooser.choose(job.settings_in(self.model) | in_float)
        store_tables_once(self.choices.values(), self._chooser)
        keep_sparse(self.choices.values(), self._chooser)
        self._manager = AlgorithmManager(self.model, target, job.inputs, job.outputs)
        measurements = Measurements(self.model, self._prepared.stage, cache.calibrator.store)
        self._ranges = Ranges(stated_ranges(recipe, self.model), measurements, cache.constants)
        self._kv_caches = KVCaches(DType(recipe.kv_cache), self._manager.ties, self._ranges)
        self._masks: dict[Tensor, float] = {}
        self._warnings: list[str] = []

    def calibrate(self) -> None:
        enforce(self.choices.values(), self._job.recipe.strict, self._job.target)
        requests = self._manager.requests(self.choices.values(), self._ranges.stated)
        self._cache.calibrator.measure(
            self.model, self._prepared.stage, chain(requests, self._kv_caches.requests())
        )

    def review(self) -> None:
        """Takes out of static mode what integers would ruin, as far as is known by now."""
        choices, target = self.choices, self._job.target
        if self._manager.inputs or any(choice.is_static for choice in choices.values()):
            self._masks = find_masks(self.model.operators, self._ranges)
            hazards = Hazards(choices, target, self._ranges, self._masks, self._prepared.keep_float)
            narrow = {t for t, dtype in self._manager.outputs.items() if dtype.bits == 8}
            self._warnings = avoid(hazards, choices, self._chooser, narrow)
            unite_variables(choices, self._chooser, self._manager.ties)
        enforce(choices.values(), self._job.recipe.strict, target)

    def quantize(self, *, is_draft: bool = False) -> tuple[Model, Report]:
        """A draft ignores `sequential`, so that it shares rounded weights with all other drafts."""
        samples = self._cache.calibrator.samples
        self._manager.round_in_sequence(None if is_draft else samples)
        self.calibrate()
        self.review()
        context = Context(self._ranges.measurements, self._cache.constants, self._prepared.memo)
        plan = self._manager.plan(self.choices.values(), self._ranges, self._masks, context)
        self._kv_caches.add_to(plan)
        result = transform(self.model, plan)
        notes, warnings = refresh_metadata(result)
        if refused := list(map(str, violations(result, self._job.target))):
            raise CheckError(listing("the result would be wrong, so none is written", refused))
        report = self.report()
        report.notes += context.notes + notes + large_float_constants(result, self.choices)
        if samples is None and any(c.settings.weights.sequential for c in self.choices.values()):
            report.notes.append("sequential: left out, since it needs all samples as --data.")
        report.warnings += warnings
        return result, report

    def report(self) -> Report:
        source = self._cache.model.source
        return Report(
            recipe=self._job.recipe.name,
            target=self._job.target.name,
            inputs=self._job.inputs,
            outputs=self._job.outputs,
            bytes_before=source.nbytes if source else 0,
            operators=operator_reports(self.model, self.choices),
            notes=[
                *self._prepared.notes,
                *self._kv_caches.notes(),
                *slow_operators(self.choices, self._job.target),
            ],
            warnings=[*self._job.warnings, *self._warnings],
        )
