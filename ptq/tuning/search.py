"""Tries the program's solutions as real models, and corrects its estimates until the goal holds."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from math import inf, isfinite, log10, sqrt
from numbers import Real

from ptq.errors import CheckError, Error
from ptq.evaluation.gate import Verdict
from ptq.evaluation.held_out import Fold, HeldOut
from ptq.export.firmware.footprint import Footprint
from ptq.formats import model_size
from ptq.graph import Model
from ptq.pipeline import Pipeline
from ptq.planning.job import Cache, Job
from ptq.reports.quantization import Report
from ptq.tuning.program import NOISE_PER_SLOWDOWN, Estimate, Program
from ptq.tuning.ram import RamLimit, RamProgram
from ptq.tuning.sensitivity import Effort, measure_sensitivity
from ptq.tuning.space import Selection, Space

_ROUNDS = 10
_CLOSE_DB = 0.3
"""An SNR this near above the goal ends the search."""
_STRIDE_DB = 4
"""By how much the allowed noise changes, where nothing tells how far off the goal is."""
_PREFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,15})?) *((?:[kmg]i?)?)b?", re.ASCII)


@dataclass(frozen=True)
class Goal:
    """One field other than `max_ram` is set, or `max_ram`, or both."""

    max_bytes: int | None = None
    min_snr_db: float | None = None
    max_drop: float | None = None
    max_ram: int | None = None
    max_kl: float | None = None

    @classmethod
    def of_language_model(cls, max_size: int | str | None, max_kl: float | None) -> Goal:
        if (max_size is None) == (max_kl is None):
            raise Error(
                "for a language model, give exactly one goal of --max-size and --max-kl "
                "(in Python, max_size and max_kl)"
            )
        if max_kl is not None and not (isinstance(max_kl, Real) and 0 < max_kl < inf):
            raise Error(f"--max-kl should be a positive number, such as 0.05, not {max_kl!r}")
        return cls(None if max_size is None else parse_size(max_size), max_kl=max_kl)

    @classmethod
    def checked(
        cls,
        max_size: int | str | None,
        min_snr: float | None,
        max_drop: float | None,
        max_ram: int | str | None = None,
    ) -> Goal:
        given = sum(value is not None for value in (max_size, min_snr, max_drop))
        if given > 1 or (not given and max_ram is None):
            raise Error(
                "give exactly one goal of --max-size, --min-snr and --max-drop, or --max-ram alone "
                "or beside it (in Python, max_size, min_snr, max_drop and max_ram)"
            )
        for flag, value in (("--min-snr", min_snr), ("--max-drop", max_drop)):
            if value is not None and not (isinstance(value, Real) and isfinite(value)):
                raise Error(f"{flag} should be a finite number, not {value!r}")
        if max_drop is not None and max_drop < 0:
            raise Error(
                f"--max-drop is what may be lost, so it cannot be {max_drop}; give 0 or more"
            )
        max_bytes, ram = (
            None if size is None else parse_size(size) for size in (max_size, max_ram)
        )
        return cls(max_bytes, min_snr, max_drop, ram)

    @property
    def is_accuracy(self) -> bool:
        """Whether the goal bounds the error, so that the smallest model within it is wanted."""
        return self.min_snr_db is not None or self.max_drop is not None

    def __str__(self) -> str:
        parts = (
            ("at most {:,} bytes", self.max_bytes),
            ("an SNR of at least {:g} dB", self.min_snr_db),
            ("a drop of at most {:g}", self.max_drop),
            ("a KL of at most {:g}", self.max_kl),
            ("an arena of at most {:,} bytes", self.max_ram),
        )
        return " and ".join(text.format(value) for text, value in parts if value is not None)


def parse_size(size: int | str) -> int:
    found = _SIZE.fullmatch(str(size).strip().lower())
    if found and (count := int(Fraction(found[1]) * _PREFIXES[found[2]])):
        return count
    raise Error(
        f"{size!r} is not a size; give a positive number of bytes, or add one of the units "
        "kB, MB, GB, KiB, MiB and GiB, as in 48KiB"
    )


@dataclass(frozen=True, eq=False)
class Trial:
    selection: Selection
    estimate: Estimate
    nbytes: int
    verdict: Verdict
    level_db: float = 0
    """The gate's floor plus the verdict's margin: the SNR, unless another limit is nearer."""
    arena_bytes: int | None = None
    kl_bound: float = 0
    """What a language model's KL divergence may be on other text."""

    @property
    def kl(self) -> float | None:
        """That of a language model."""
        return next((o.kl for o in self.verdict.comparison.outputs if o.task == "tokens"), None)

    @property
    def snr_db(self) -> float:
        return self.verdict.comparison.least_snr_db

    @property
    def drop(self) -> float | None:
        return self.verdict.comparison.drop

    def meets(self, goal: Goal) -> bool:
        return self.fits(goal) and self.excess(goal) <= 0

    def fits(self, goal: Goal) -> bool:
        return goal.max_ram is None or (self.arena_bytes or 0) <= goal.max_ram

    def excess(self, goal: Goal) -> float:
        """By how much it misses the goal, in the goal's unit. `fits` tests the arena."""
        if goal.max_bytes is not None:
            return self.nbytes - goal.max_bytes
        if goal.min_snr_db is not None:
            return goal.min_snr_db - self.level_db
        if goal.max_kl is not None:
            return self.kl_bound - goal.max_kl
        if goal.max_drop is None:
            return 0
        assert self.drop is not None
        return round(self.drop - goal.max_drop, 9)


class Search:
    """The one search, for `tune` and for the repair of a poor result."""

    def __init__(
        self,
        source: Cache,
        space: Space,
        held_out: HeldOut,
        effort: Effort,
        fold: Fold | None,
        *,
        repairs: Verdict | None = None,
        max_ram: int | None = None,
    ) -> None:
        """Sizes are those of models from `source`. The space is made from the `fold`'s cache.

        A search that `repairs` a model starts from the verdict on that model.
        """
        self._source, self._held_out, self._repairs = source, held_out, repairs
        self.space = space
        self._job = cache(
            lambda chosen: Job.checked(
                space.start.tuned(space.pinned_changes(chosen)), source.model
            )
        )
        self._built = cache(self._build)
        self._verdict = cache(self._evaluate)
        self.trials: dict[Selection, Trial] = {}
        # Fails before the slow measurements, if no model fits.
        ram = None if max_ram is None else RamLimit.checked(max_ram, space, self._footprint)
        first = self._verdict(space.unchanged)
        self.sensitivity = measure_sensitivity(space, held_out, fold, first, effort)
        self.program = (
            RamProgram(space, self.sensitivity, ram)
            if ram
            else Program(space, self.sensitivity, is_repair=repairs is not None)
        )
        self.first = self.attempt(space.unchanged)

    def quantized(self, selection: Selection, source: Cache) -> tuple[Model, Report]:
        return Pipeline(source, self._job(selection)).quantize()

    def best(self, goal: Goal) -> Trial:
        """Searches, and returns the best trial that meets the goal, or raises CheckError."""
        if goal.is_accuracy:
            self.shrink(goal)
        elif goal.max_bytes is not None:
            self._fill(goal.max_bytes)
        else:
            self.attempt(self.program.most_exact() or self.program.fallback)
        if not any(trial.meets(goal) for trial in self.trials.values()):
            self.attempt(self.program.fallback)
        if met := [trial for trial in self.trials.values() if trial.meets(goal)]:
            return min(met, key=self.cost if goal.is_accuracy else _inexactness)
        fitting = (trial for trial in self.trials.values() if trial.fits(goal))
        nearest = min(fitting, key=lambda trial: trial.excess(goal))
        where = "" if goal.max_ram is None else " in that arena"
        drop = "" if nearest.drop is None else f" and a drop of {nearest.drop:.3g}"
        if goal.min_snr_db is not None and nearest.snr_db >= goal.min_snr_db:
            drop += f", but {nearest.verdict.findings[0].loss}"
        raise CheckError(
            f"no model has {goal}; the nearest{where} has {nearest.nbytes} bytes, an SNR of "
            f"{nearest.snr_db:.1f} dB{drop}. Ask for less, or start from another recipe or target"
        )

    def _fill(self, max_bytes: int) -> None:
        """Looks for the most exact model that fits. Only models that fit are evaluated."""
        program = self.program
        smallest = min(program.smallest(), program.smallest(haste=0), key=self._size)
        self.attempt(smallest)
        for selection in fitting(program, self._size, max_bytes, smallest):
            self.attempt(selection)

    def shrink(self, goal: Goal, close_db: float = _CLOSE_DB) -> None:
        """Looks for the smallest model that meets the goal, by bisecting the allowed noise."""
        program = self.program
        smallest = self.attempt(program.smallest())
        if smallest.excess(goal) <= 0:
            return
        enough, too_much, misses = 0.0, smallest.estimate.noise, 0
        most_exact = smallest if smallest.level_db > self.first.level_db else self.first
        allowed = _guess(goal, most_exact, misses, close_db)
        for _ in range(_ROUNDS):
            if not enough < allowed < too_much:
                allowed = sqrt(enough * too_much) or too_much / _ratio(2 * close_db)
            if (selection := program.smallest_within(allowed)) is None:
                break
            trial = self.attempt(selection)
            if (excess := trial.excess(goal)) <= 0:
                enough, misses = allowed, 0
            else:
                too_much, misses = min(allowed, trial.estimate.noise), misses + 1
            is_close = goal.min_snr_db is not None and -close_db < excess <= 0
            if is_close or enough * _ratio(close_db / 2) > too_much:
                break
            allowed = _guess(goal, trial, misses, close_db)
        if not any(trial.meets(goal) for trial in self.trials.values()):
            self.attempt(program.most_exact(haste=0.01) or program.fallback)

    def attempt(self, selection: Selection) -> Trial:
        if selection not in self.trials:
            verdict = self._verdict(selection)
            level = self._held_out.gate.floor_db + verdict.margin_db
            estimate = self.program.estimate(selection)
            nbytes, footprint = self._built(selection)
            arena = footprint.arena_bytes if footprint else None
            self.trials[selection] = Trial(selection, estimate, nbytes, verdict, level, arena)
        return self.trials[selection]

    def cost(self, trial: Trial) -> float:
        return trial.nbytes / self.first.nbytes + trial.estimate.slowdown

    def _evaluate(self, selection: Selection) -> Verdict:
        if self._repairs and not any(selection):
            return self._repairs

        def build(source: Cache) -> Model:
            return self.quantized(selection, source)[0]

        stage = f"Trying model {len(self.trials) + 1}"
        return self._held_out.verdict(build, self._source if self._repairs else None, stage=stage)

    def _build(self, selection: Selection) -> tuple[int, Footprint | None]:
        model, report = self.quantized(selection, self._source)
        return model_size(model), report.footprint

    def _size(self, selection: Selection) -> int:
        return self._built(selection)[0]

    def _footprint(self, selection: Selection) -> Footprint:
        footprint = self._built(selection)[1]
        assert footprint is not None
        return footprint


def fitting(
    program: Program, size: Callable[[Selection], int], max_bytes: int, smallest: Selection
) -> Iterator[Selection]:
    """Yields exact selections that fit, while real sizes correct the program's budget."""
    selection, too_large, seen = program.start, inf, set()
    stride = 1
    for _ in range(_ROUNDS):
        nbytes = program.estimate(selection).nbytes
        budget = min(nbytes + max_bytes - size(selection), too_large - stride)
        if (found := program.most_exact(budget)) is None and selection != smallest:
            found = smallest
        if found is None or found in seen:
            break
        if size(found) == size(selection):  # The padding between sections took up the change.
            stride = max(4 * stride, 1024)
        seen.add(selection := found)
        if size(selection) > max_bytes:
            too_large = min(too_large, program.estimate(selection).nbytes)
        else:
            yield selection


def _guess(goal: Goal, trial: Trial, misses: int, close_db: float) -> float:
    """The estimated noise at which the goal should just hold. Steps grow while trials miss."""
    excess = trial.excess(goal)
    if goal.min_snr_db is None:
        return trial.estimate.noise / _ratio(_STRIDE_DB * (max(misses, 1) if excess > 0 else -1))
    return trial.estimate.noise / _ratio((excess + close_db / 2) * max(misses - 1, 1))


def _inexactness(trial: Trial) -> float:
    return 10 * log10(1 + NOISE_PER_SLOWDOWN * trial.estimate.slowdown) - trial.level_db


def _ratio(decibels: float) -> float:
    return float(10 ** (max(min(decibels, 300), -300) / 10))
