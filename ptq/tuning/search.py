"""Tries the program's solutions as real models, and corrects its estimates until the goal holds."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from math import inf, log10, sqrt

from ptq.errors import CheckError
from ptq.graph import Model, model_size
from ptq.pipeline import Pipeline
from ptq.planning.cache import Cache
from ptq.planning.job import Job
from ptq.report import Report
from ptq.tuning.goals import Goal
from ptq.tuning.judge import Judge
from ptq.tuning.program import NOISE_PER_TOLL, Estimate, Program
from ptq.tuning.space import Selection, Space
from ptq.tuning.start import Start

ROUNDS = 10
CLOSE_DB = 0.3
"""An SNR this near above the goal ends the search."""
STRIDE_DB = 4
"""By how much the allowed noise changes, where nothing tells how far off the goal is."""


@dataclass(frozen=True, eq=False)
class Trial:
    selection: Selection
    estimate: Estimate
    nbytes: int
    snr_db: float
    drop: float | None

    def excess(self, goal: Goal) -> float:
        """By how much it misses the goal, in the goal's unit."""
        if goal.max_bytes is not None:
            return self.nbytes - goal.max_bytes
        if goal.min_snr_db is not None:
            return goal.min_snr_db - self.snr_db
        assert self.drop is not None and goal.max_drop is not None
        return round(self.drop - goal.max_drop, 9)


class Search:
    def __init__(
        self, bench: Cache, start: Start, space: Space, program: Program, judge: Judge
    ) -> None:
        self._bench, self._program, self._judge = bench, program, judge
        self._job = cache(
            lambda chosen: Job.checked(start.tuned(space.changes(chosen)), bench.model)
        )
        self._size = cache(self._real_size)
        self.trials: dict[Selection, Trial] = {}

    def quantized(self, selection: Selection, bench: Cache) -> tuple[Model, Report]:
        return Pipeline(bench, self._job(selection)).quantize()

    def best(self, goal: Goal) -> Trial:
        first = self._try(self._program.start)
        if goal.max_bytes is None:
            self._shrink(goal, first)
        else:
            self._fill(goal.max_bytes)
        if met := [trial for trial in self.trials.values() if trial.excess(goal) <= 0]:
            if goal.max_bytes is None:
                return min(met, key=lambda t: t.nbytes / first.nbytes + t.estimate.toll)
            return min(met, key=_inexactness)
        nearest = min(self.trials.values(), key=lambda trial: trial.excess(goal))
        drop = "" if nearest.drop is None else f" and a drop of {nearest.drop:.3g}"
        raise CheckError(
            f"no model has {goal}; the nearest has {nearest.nbytes} bytes, an SNR of "
            f"{nearest.snr_db:.1f} dB{drop}. Ask for less, or start from another recipe or target"
        )

    def _fill(self, max_bytes: int) -> None:
        """The most exact model that fits. Sizes are cheap to know, so only those that fit run."""
        program = self._program
        smallest = min(program.smallest(), program.smallest(toll=0), key=self._size)
        self._try(smallest)
        selection, too_large, seen = program.start, inf, set()
        for _ in range(ROUNDS):
            nbytes = program.estimate(selection).nbytes
            budget = min(nbytes + max_bytes - self._size(selection), too_large - 1)
            if (found := program.most_exact(budget)) is None and selection != smallest:
                found = smallest
            if found is None or found in seen:
                break
            seen.add(selection := found)
            if self._size(selection) > max_bytes:
                too_large = min(too_large, program.estimate(selection).nbytes)
            else:
                self._try(selection)

    def _shrink(self, goal: Goal, first: Trial) -> None:
        """The smallest model that is exact enough: a search for the noise that may be allowed."""
        program = self._program
        smallest = self._try(program.smallest())
        if smallest.excess(goal) <= 0:
            return
        enough, too_much, misses = 0.0, smallest.estimate.noise, 0
        allowed = _guess(goal, first, misses)
        for _ in range(ROUNDS):
            if not enough < allowed < too_much:
                allowed = sqrt(enough * too_much) or too_much / _ratio(2 * CLOSE_DB)
            if (selection := program.smallest_within(allowed)) is None:
                break
            trial = self._try(selection)
            if (excess := trial.excess(goal)) <= 0:
                enough, misses = allowed, 0
            else:
                too_much, misses = min(allowed, trial.estimate.noise), misses + 1
            is_close = goal.min_snr_db is not None and -CLOSE_DB < excess <= 0
            if is_close or enough * _ratio(CLOSE_DB / 2) > too_much:
                break
            allowed = _guess(goal, trial, misses)
        if all(trial.excess(goal) > 0 for trial in self.trials.values()):
            self._try(program.most_exact(toll=0.01) or program.start)

    def _try(self, selection: Selection) -> Trial:
        if selection not in self.trials:
            stage = f"Trying model {len(self.trials) + 1}"
            verdict = self._judge.verdict(lambda bench: self.quantized(selection, bench)[0], stage)
            estimate = self._program.estimate(selection)
            self.trials[selection] = Trial(selection, estimate, self._size(selection), *verdict)
        return self.trials[selection]

    def _real_size(self, selection: Selection) -> int:
        return model_size(self.quantized(selection, self._bench)[0])


def _guess(goal: Goal, trial: Trial, misses: int) -> float:
    """The estimated noise at which the goal should just hold. It strides out while trials miss."""
    excess = trial.excess(goal)
    if goal.min_snr_db is None:
        return trial.estimate.noise / _ratio(STRIDE_DB * (max(misses, 1) if excess > 0 else -1))
    return trial.estimate.noise / _ratio((excess + CLOSE_DB / 2) * max(misses - 1, 1))


def _inexactness(trial: Trial) -> float:
    return 10 * log10(1 + NOISE_PER_TOLL * trial.estimate.toll) - trial.snr_db


def _ratio(decibels: float) -> float:
    return float(10 ** (max(min(decibels, 300), -300) / 10))
