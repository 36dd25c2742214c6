"""The whole pipeline: prepare, select, calibrate, materialize, transform, check."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from ptq.calibration import Measurements
from ptq.errors import CheckError, listing
from ptq.graph import Model, Tensor, model_size
from ptq.planning.algorithm import Context
from ptq.planning.choices import Chooser
from ptq.planning.fillers import find_fillers
from ptq.planning.hazards import Hazards
from ptq.planning.job import Job
from ptq.planning.manager import AlgorithmManager
from ptq.planning.ranges import Ranges
from ptq.planning.review import avoid, enforce
from ptq.planning.workbench import Workbench
from ptq.recipe import stated_ranges
from ptq.report import Report, large_float_constants, operator_reports
from ptq.transform import violations
from ptq.transform.grouping import group_depthwise
from ptq.transform.metadata import refresh_metadata
from ptq.transform.transformer import transform


class Pipeline:
    """Each stage is a method, since `plan` and `calibrate` stop early."""

    def __init__(self, bench: Workbench, job: Job) -> None:
        recipe, target = job.recipe, job.target
        self._bench, self._job = bench, job
        bench.constants.refuse_broken([op for op, s in job.settings.items() if s.mode != "float"])
        keep = {tensor.name for tensor in stated_ranges(recipe, bench.model)}
        self._prepared = bench.prepared(recipe.prepare, keep)
        self.model = self._prepared.model
        self._chooser = Chooser(self.model, target, bench.constants)
        self.choices = self._chooser.choose(job.settings_in(self.model))
        self._manager = AlgorithmManager(self.model, target, job.inputs, job.outputs)
        measurements = Measurements(self.model, self._prepared.stage, bench.calibrator.store)
        self._ranges = Ranges(stated_ranges(recipe, self.model), measurements, bench.constants)
        self._fillers: dict[Tensor, float] = {}
        self._warnings: list[str] = []

    def calibrate(self) -> None:
        enforce(self.choices.values(), self._job.recipe.strict, self._job.target)
        requests = self._manager.requests(self.choices.values(), self._ranges.stated)
        self._bench.calibrator.measure(self.model, self._prepared.stage, requests)

    def review(self) -> None:
        """Takes out of static mode what integers would ruin, as far as is known by now."""
        if self._manager.inputs or any(choice.is_static for choice in self.choices.values()):
            self._fillers = find_fillers(self.model.operators, self._ranges)
            hazards = Hazards(self.choices, self._ranges, self._fillers, self._prepared.keep_float)
            narrow = {t for t, dtype in self._manager.outputs.items() if dtype.bits == 8}
            self._warnings = avoid(hazards, self.choices, self._chooser, narrow)
        enforce(self.choices.values(), self._job.recipe.strict, self._job.target)

    def quantize(self) -> tuple[Model, Report]:
        self.calibrate()
        self.review()
        context = Context(self._ranges.measurements, self._bench.constants, self._prepared.memo)
        result = self._transformed(context)
        is_sparse = any(op.kind == "DENSIFY" for op in self.model.operators)
        if is_sparse and model_size(result) > self._bench.bytes_before:
            result = self._transformed(context, self._chooser.keep_sparse(self.choices.values()))
        context.notes += group_depthwise(result)
        notes, warnings = refresh_metadata(result)
        if found := violations(result, self._job.target):
            raise CheckError(
                listing("the result would be wrong, so none is written", map(str, found))
            )
        report = self.report()
        report.notes += context.notes + notes + large_float_constants(result, self.choices)
        report.warnings += warnings
        return result, report

    def _transformed(self, context: Context, sparse: Collection[Tensor] = ()) -> Model:
        plan = self._manager.plan(self.choices.values(), self._ranges, self._fillers, context)
        return transform(self.model, replace(plan, sparse=sparse, widened=self._chooser.widened))

    def report(self) -> Report:
        return Report(
            recipe=self._job.recipe.name,
            target=self._job.target.name,
            inputs=self._job.inputs,
            outputs=self._job.outputs,
            bytes_before=self._bench.bytes_before,
            operators=operator_reports(self.model, self.choices),
            notes=list(self._prepared.notes),
            warnings=[*self._job.warnings, *self._warnings],
        )
