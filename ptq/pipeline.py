"""Quantizes one model: passes, choose, calibrate, review, solve, materialize, transform."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from math import isfinite

from ptq.analysis.aliases import Aliases
from ptq.analysis.folding import derivation
from ptq.analysis.prequantized import PrequantizedActivations
from ptq.calibration import Measure, Measurements, Request
from ptq.calibration.store import Store
from ptq.errors import CheckError, listing
from ptq.export.firmware.footprint import footprint_of
from ptq.formats.metadata import image_ranges
from ptq.graph import Array, Model, Operator
from ptq.graph.calls import CALLS
from ptq.ops import Weights
from ptq.passes.halves import widening_notes
from ptq.planning.algorithm import Context, Plan
from ptq.planning.bias import correct_biases, corrected_layers, input_errors
from ptq.planning.choose import (
    AssumedMeasurements,
    Choice,
    Chooser,
    keep_sparse,
    store_tables_once,
    with_plain_methods,
)
from ptq.planning.constants import LargeConstants
from ptq.planning.io import ModelIO, clipped_pixels, pixel_ranges
from ptq.planning.job import Cache, Job
from ptq.planning.materialize import AlgorithmManager
from ptq.planning.prequantized import do_without_data, keep_prequantized, prequantized_notes
from ptq.planning.ranges import Limits, Ranges
from ptq.planning.review.reviewer import Reviewer, enforce, leave_unmeasured
from ptq.planning.shapes import shape_notes
from ptq.recipe.matching import Settings, stated_ranges
from ptq.reports.quantization import Report, large_float_constants, operator_reports, slow_operators
from ptq.targets import caveats, variant_notes, violations
from ptq.targets.runtimes import needed_runtime
from ptq.transform.metadata import refresh_descriptions, refresh_metadata
from ptq.transform.pixels import fold_normalization
from ptq.transform.transformer import transform


class Pipeline:
    """One run of a job on a model. `quantize` is the whole line; other callers stop early.

    Each stage leaves its results in attributes, which the later stages read.
    """

    model: Model
    """The float model after the passes."""
    float_layers: dict[Operator, Settings]
    """Operators that passes added and that stay float, whatever the rules say."""
    kept_float: Sequence[Operator]
    """All operators that passes would have stay float."""
    chooser: Chooser
    choices: dict[Operator, Choice]
    ranges: Ranges

    def __init__(self, cache: Cache, job: Job) -> None:
        self._cache, self._job = cache, job

    def quantize(self) -> tuple[Model, Report]:
        """Runs every stage, and returns the quantized model with its report."""
        self.prepare()
        self._adapt_to_samples()
        self.calibrate()
        self.review()
        context = self._context()
        plan = self._solve_and_materialize(self.choices.values(), self.ranges, context)
        correct_biases(plan, self._input_errors(plan))
        result = self._transform(plan)

        report = self._report()
        report.notes += [*context.notes, *self._model_io.unnamed_state(plan)]
        report.warnings += self._no_change(plan)
        self._finish(result, report)
        return result, report

    def plan(self) -> Report:
        """A dry run with assumed ranges. It raises what `quantize` would for the graph alone."""
        self.prepare()
        self.review()
        assumed = AssumedMeasurements(self.model, self._prepared.stage, Store())
        context = Context(assumed, self._cache.constants, {})
        ranges = replace(self.ranges, measurements=assumed)
        choices = list(map(with_plain_methods, self.choices.values()))
        plan = self._solve_and_materialize(choices, ranges, context)
        result = self._transform(plan)

        report = self._report()
        report.warnings += self._no_change(plan)
        report.notes += variant_notes(result, self._job.target)
        report.warnings += caveats(result, self._job.target)
        return report

    def prepare(self) -> Pipeline:
        """Runs the passes and chooses precisions."""
        self._run_passes()
        self._choose()
        return self

    # The stages, in order.

    def _run_passes(self) -> None:
        cache, job = self._cache, self._job
        cache.constants.refuse_broken([op for op, s in job.settings.items() if s.mode != "float"])
        keep = {tensor.name for tensor in stated_ranges(job.recipe, cache.model)}
        self._prepared = cache.passes.prepared(job.recipe.prepare, job, keep)
        self.model = self._prepared.model
        self.kept_float = self._prepared.keep_float
        self.float_layers = dict.fromkeys(self._prepared.float_layers, Settings())

    def _choose(self) -> None:
        """Gives each operator a precision, and settles the model's inputs and outputs."""
        cache, job = self._cache, self._job
        recipe, target = job.recipe, job.target
        self.chooser = Chooser(self.model, target, cache.constants)
        self.choices = self.chooser.choose(job.settings_in(self.model) | self.float_layers)
        self._prequantized = PrequantizedActivations.of(self.model)
        keep_prequantized(self.choices, self.chooser, self._prequantized, recipe.strict)
        store_tables_once(self.choices.values(), self.chooser)
        keep_sparse(self.choices.values(), self.chooser)

        measurements = Measurements(self.model, self._prepared.stage, cache.calibrator.store)
        stated = pixel_ranges(self.model, job.inputs) | stated_ranges(recipe, self.model)
        self.ranges = Ranges(stated, measurements, cache.constants, image_ranges(self.model))
        aliases = Aliases(self.model, recipe.state)
        self._model_io = model_io = ModelIO(aliases, job, self.ranges)
        self.ranges.take_over(self._prequantized.forms)
        self._manager = AlgorithmManager(aliases, target, model_io.inputs, model_io.outputs)
        self._manager_without_io = AlgorithmManager(aliases, target, {}, {})
        self._reviewer = Reviewer(self.choices, self.chooser, job, aliases, self.ranges, model_io)

    def _adapt_to_samples(self) -> None:
        """Hands the samples to sequential rounding, or makes do with the file's own ranges."""
        calibrator = self._cache.calibrator
        self._manager.samples = calibrator.samples
        if calibrator.samples is None and not calibrator.is_saved:
            do_without_data(
                self.choices.values(), self.chooser, self._prequantized, self.ranges.stated
            )

    def calibrate(self) -> None:
        """Measures what the chosen algorithms need."""
        if self._cache.calibrator.is_saved:
            leave_unmeasured(
                self.choices.values(), self.chooser, self._manager_without_io, self.ranges
            )
        settled = (choice for op, choice in self.choices.items() if op.kind not in CALLS)
        enforce(settled, self._job.recipe.strict, self._job.target)
        self.calibrate_for(self.choices.values())
        self._reviewer.after_calibration()

    def review(self) -> None:
        """Takes out of static mode the operators that integers would ruin."""
        self._reviewer.review(self.kept_float, self._prequantized.forms)

    def _solve_and_materialize(
        self, choices: Collection[Choice], ranges: Ranges, context: Context
    ) -> Plan:
        """Finds the scales, and has each algorithm say what becomes of its operands."""
        reviewer = self._reviewer
        plan = self._manager.plan(choices, ranges, reviewer.masks, context, reviewer.boundaries)
        self._model_io.add_to(plan, ranges)
        LargeConstants(self.choices, reviewer.aliases, self._job.target, context).add_to(plan)
        return plan

    def _input_errors(self, plan: Plan) -> dict[Weights, Array]:
        """Measures the mean error of the activations, for the layers with bias correction."""
        if not (layers := corrected_layers(self.choices.values())):
            return {}
        return input_errors(layers, plan, self.model, self._prepared.stage, self._cache.calibrator)

    def _transform(self, plan: Plan) -> Model:
        """Builds the quantized graph. Raises CheckError if the target would get it wrong."""
        result = transform(self.model, plan)
        if self._job.target.reads_metadata:
            fold_normalization(self.model, result)
        if refused := list(map(str, violations(result, self._job.target))):
            raise CheckError(listing("the result would be wrong, so none is written", refused))
        return result

    # For `ptq calibrate`, the check and searches.

    def calibrate_for(self, choices: Iterable[Choice]) -> None:
        """Measures what these choices need, which may differ from the pipeline's own."""
        requests = self._manager.requests(choices, self.ranges.stated)
        self.measure(chain(requests, self._model_io.kv_caches.requests()))

    def _calibrate_roundings(self) -> None:
        """Measures what depends on the scales, if the samples feed every signature."""
        samples = self._cache.calibrator.samples
        is_whole = samples and len(samples.entries) == len(self.model.entries)
        if is_whole and corrected_layers(self.choices.values()):
            self.review()
            # How the weights are rounded has no bearing on those scales.
            choices = [_with_plain_weights(choice) for choice in self.choices.values()]
            self._input_errors(self._solve_and_materialize(choices, self.ranges, self._context()))

    def calibrate_alternatives(self) -> None:
        """Also measures for recipes and targets that skip an optional pass, and for biases."""
        target, constants = self._job.target, self._cache.constants
        is_static = any(choice.is_static for choice in self.choices.values())
        for each in self._prepared.alternatives if is_static else ():
            settings = self._job.settings_in(each.model)
            choices = Chooser(each.model, target, constants).choose(settings)
            manager = AlgorithmManager(Aliases(each.model), target, {}, {})
            requests = manager.requests(choices.values(), ())
            self._cache.calibrator.measure(each.model, each.stage, requests)
        self._calibrate_roundings()

    def measure(self, requests: Iterable[Request[Measure]]) -> Measurements:
        return self._cache.calibrator.measure(self.model, self._prepared.stage, requests)

    def plan_of(self, choices: Collection[Choice]) -> Plan:
        """A plan that quantizes only these operators, and leaves the rest in float."""
        return self._manager_without_io.plan(
            choices, self.ranges, self._reviewer.masks, self._context()
        )

    def input_ranges(self) -> dict[tuple[int, str], Limits]:
        """The known ranges of the float inputs, by the signature's position and the name."""
        return {
            (number, name): seen.limits
            for number, entry in enumerate(self.model.entries)
            for name, tensor in entry.inputs.items()
            if tensor.is_float and (seen := self.ranges.of(tensor)) and isfinite(seen.peak)
        }

    def _context(self) -> Context:
        outputs = {tensor for graph in self.model.subgraphs for tensor in graph.outputs}
        measurements = self.ranges.measurements
        return Context(measurements, self._cache.constants, self._prepared.memo, outputs)

    def _finish(self, result: Model, report: Report) -> None:
        """Brings the metadata up to date, and reports what only the result shows."""
        target = self._job.target
        is_sequential = any(
            c.is_layer and c.settings.weights.sequential for c in self.choices.values()
        )
        if is_sequential and self._cache.calibrator.samples is None:
            report.notes.append("sequential: left out, since it needs all samples as --data.")
        report.needs_runtime = runtime = needed_runtime(result)
        report.notes += refresh_metadata(result, runtime)
        notes, warnings = refresh_descriptions(self.model, result)
        report.notes += notes + variant_notes(result, target)
        report.notes += large_float_constants(result, self.choices)
        report.warnings += warnings
        report.warnings += [*caveats(result, target), *clipped_pixels(self.model, self.ranges)]
        if target.microcontroller:
            report.footprint = footprint_of(result, target)

    def _no_change(self, plan: Plan) -> Iterator[str]:
        """Says so if all weights stay as narrow as the given file has them."""
        kept = [w.tensor for c in self.choices.values() if c.is_prequantized for w in c.weights]
        if kept and not plan.narrows_anything:
            types = dict.fromkeys(derivation(tensor)[1][0].dtype for tensor in kept)
            what = "no weights" if any(t.given_dtype for t in self.model.tensors) else "nothing"
            yield (
                f"{self._job.recipe.name} changes {what}: the weights are stored as "
                f"{' and '.join(types)}, and already as small as it would make them"
            )

    def _report(self) -> Report:
        source, job = self._cache.model.source, self._job
        inputs, outputs = self._model_io.types()
        return Report(
            recipe=job.recipe.name,
            target=job.target.name,
            inputs=inputs,
            outputs=outputs,
            bytes_before=source.nbytes if source else 0,
            operators=operator_reports(self.model, self.choices),
            notes=[
                *widening_notes(self.model),
                *shape_notes(self.model, job.recipe.shape, job.target),
                *self._prepared.notes,
                *prequantized_notes(self.model, self.choices),
                *self._reviewer.notes,
                *self._model_io.notes(),
                *slow_operators(self.choices, job.target),
            ],
            warnings=[*job.warnings, *self._reviewer.warnings, *self._model_io.ids.warnings],
        )


def _with_plain_weights(choice: Choice) -> Choice:
    weights = with_plain_methods(choice).settings.weights
    return replace(choice, settings=replace(choice.settings, weights=weights))
