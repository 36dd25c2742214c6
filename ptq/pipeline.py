"""The whole pipeline: prepare, select, calibrate, materialize, transform, check."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import chain

from ptq.errors import CheckError, RecipeError, listing
from ptq.graph import DType, Model, Operator, Tensor, model_size
from ptq.planning.algorithm import Context
from ptq.planning.choices import Chooser
from ptq.planning.fillers import find_fillers
from ptq.planning.hazards import Hazard, Hazards
from ptq.planning.manager import AlgorithmManager
from ptq.planning.plugins import refusals
from ptq.planning.ranges import Ranges
from ptq.planning.review import avoid, enforce
from ptq.planning.workbench import Workbench
from ptq.recipe import LoadedRecipe, Settings, Target, load_target, match_rules, stated_ranges
from ptq.report import Report, large_float_constants, operator_reports
from ptq.transform import violations
from ptq.transform.grouping import group_depthwise
from ptq.transform.metadata import refresh_metadata
from ptq.transform.transformer import transform


@dataclass(frozen=True)
class Job:
    """A recipe that was checked against a model and a target."""

    recipe: LoadedRecipe
    target: Target
    inputs: DType
    outputs: DType
    settings: dict[Operator, Settings]
    warnings: tuple[str, ...] = ()

    @classmethod
    def checked(cls, recipe: LoadedRecipe, model: Model) -> Job:
        matches = match_rules(recipe, model)
        problems = [*recipe.problems, *matches.problems, *refusals(recipe, matches)]
        try:
            target = load_target(recipe.target)
        except RecipeError as error:
            raise RecipeError(listing(_HEADING, [*problems, f"target: {error}"])) from None
        for dtype in {recipe.io.inputs, recipe.io.outputs} - {None, *target.io}:
            problems.append(f"io: {target.name} allows {', '.join(target.io)}, not {dtype}")
        if problems:
            raise RecipeError(listing(_HEADING, problems))
        static = [s.activations.dtype for s in matches.settings.values() if s.mode == "static"]
        inputs = recipe.io.inputs or target.default_io(static[:1])
        outputs = recipe.io.outputs or target.default_io(static[-1:])
        warnings = tuple(dict.fromkeys([*recipe.warnings, *matches.warnings]))
        return cls(recipe, target, DType(inputs), DType(outputs), matches.settings, warnings)

    def settings_in(self, prepared: Model) -> dict[Operator, Settings]:
        """Rules speak of the user's model. What `prepare` adds follows the operator it serves."""
        by_number = {op.number: settings for op, settings in self.settings.items()}
        return {op: by_number[op.number] for op in prepared.operators}


_HEADING = "the recipe has errors"


class Pipeline:
    """Each stage is a method, since `plan` and `calibrate` stop early."""

    def __init__(self, bench: Workbench, job: Job) -> None:
        recipe, target = job.recipe, job.target
        self._bench, self._job = bench, job
        for op in (op for op, settings in job.settings.items() if settings.mode != "float"):
            bench.constants.refuse_broken(op)
        self._prepared = bench.prepared(
            recipe.prepare, {t.name for t in stated_ranges(recipe, bench.model)}
        )
        self.model = self._prepared.model
        self._chooser = Chooser(self.model, target, bench.constants)
        self.choices = self._chooser.choose(job.settings_in(self.model))
        self._manager = AlgorithmManager(self.model, target, job.inputs, job.outputs)
        unmeasured = bench.calibrator.measure(self.model, self._prepared.stage, ())
        self._ranges = Ranges(stated_ranges(recipe, self.model), unmeasured, bench.constants)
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
            operators = self.model.operators
            moved = [operators[position] for position in sorted(self._prepared.keep_float)]
            hazards = chain(
                [
                    Hazard(
                        moved,
                        "it holds outliers that `prepare` took out of a layer",
                        ignores_rules=True,
                    )
                ],
                Hazards(self.choices, self._ranges, self._fillers),
            )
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
