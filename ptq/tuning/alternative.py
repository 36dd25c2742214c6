"""Finds out whether `int8-dynamic` would serve better than a static result, by trying it."""

from __future__ import annotations

from contextlib import suppress

from ptq.errors import Error
from ptq.evaluation.evaluator import Candidate, Comparison, Evaluator
from ptq.evaluation.timing import NOTICEABLE_MS, Alternative, timed
from ptq.files import Scratch
from ptq.formats import save_model
from ptq.models import Draft
from ptq.pipeline import Pipeline
from ptq.planning.job import Cache, Job
from ptq.progress import listening
from ptq.recipe.loading import load_recipe

_RECIPE = "int8-dynamic"
_AS_FAST = 1.05
"""Times repeat to about this ratio."""
_LEAST_GAIN_DB = 1


def offer_alternative(
    draft: Draft, source: Cache, job: Job, evaluator: Evaluator, comparison: Comparison
) -> None:
    """Adds the recipe to the report's timing, if it is no slower, and beats the `comparison`."""
    timing = draft.report.timing
    is_static = any(settings.mode == "static" for settings in job.settings.values())
    needs_integers = job.wants_integers or job.inputs.is_integer or job.outputs.is_integer
    if timing and timing.ms > NOTICEABLE_MS and is_static and not needs_integers:
        # That it cannot be made or run is no fault of the result.
        with suppress(Error), listening(None):
            timing.alternative = _tried(draft, source, job, evaluator, comparison)


def _tried(
    draft: Draft, source: Cache, job: Job, evaluator: Evaluator, comparison: Comparison
) -> Alternative | None:
    recipe = load_recipe(_RECIPE, target=job.recipe.target)
    model, _ = Pipeline(source, Job.checked(recipe, source.model)).quantize()
    scratch = Scratch()
    save_model(model, path := scratch.path / "alternative.tflite")
    timing = timed(draft.path(), path, evaluator.samples, job.target, by_operator=False)
    if timing is None or timing.time_ratio > _AS_FAST:
        return None
    snr_db = evaluator.compare(Candidate(path, comparison.shares.keys() or None)).snr_db
    if snr_db < comparison.snr_db + _LEAST_GAIN_DB:
        return None
    return Alternative(
        recipe=_RECIPE, snr_db=snr_db, time_ratio=timing.time_ratio, bytes=path.stat().st_size
    )
