"""Says whether a comparison is good enough, and if not, what was lost.

docs/measurements.md has the measurements behind the limits.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil, floor, sqrt
from typing import Literal, NamedTuple

from ptq.errors import CheckError, RecipeError, listing
from ptq.evaluation.evaluator import Comparison
from ptq.evaluation.labels import Accuracy
from ptq.evaluation.metrics import MAX_DB, OutputError, decibels
from ptq.recipe.loading import LoadedRecipe

FLOOR_DB = 15
STREAM_FLOOR_DB = 20
CROPPING_FLOOR_DB = 40
"""For a detector whose boxes decide what another model sees. It is a goal, and refuses nothing."""
MAX_KL = {"classes": 0.08, "tokens": 0.5}
MAX_POINTS = 3
"""Of accuracy on labels, and of the answers where there are only two."""
MAX_SCORE_ERROR = 0.02
LEAST_COSINE = 0.9
LEAST_NEIGHBOURS = 70
LEAST_MATCHED = 80
TOLERATED_CHANGES = {"scores": 10, "ids": 5}
"""Percent of the answers. With fewer changes, a classifier below the floor still does its job."""
LOGITS_FLOORS_DB = {2: 15, 100: 10}
MADE_UP_FLOORS_DB = {2: 20, 3: 15, 100: 12}
"""For the logits behind probabilities, and for any on made-up samples: from so many classes on."""
_NOISE_DB = 1
_NAMED_LOSSES = 4
_OFFSET_DB = 25
"""Made-up samples vary less than real ones, so only a variation this far below the SNR counts."""

Basis = Literal["held-out", "given", "made-up"]
"""The samples of a check: kept from the calibration, the user's as they are, or ptq's own."""


class Refusal(CheckError):
    """The gate does not let a result through."""


class Margin(NamedTuple):
    """One figure, held against its limit."""

    margin_db: float
    """By how much the error could grow until the figure meets its limit."""
    loss: str
    """What to say where the margin is negative."""
    is_tolerated: bool = False
    """A miss is worth a repair, but no reason to refuse the result."""
    is_kl: bool = False
    is_stated: bool = False
    """The limit is the user's own, so a lower floor does not lift it."""


@dataclass(frozen=True)
class Gate:
    min_snr: float | None = None
    """The user's own floor. One below `FLOOR_DB` takes the place of all default limits."""
    max_kl: float | None = None
    is_enforced: bool = True
    is_on_made_up_samples: bool = False
    holds_on_other_samples: bool = False
    """A search also holds the floor against the SNR that is expected of probabilities elsewhere."""
    feeds_other_models: bool = False

    @classmethod
    def of(cls, recipe: LoadedRecipe) -> Gate:
        is_lifted = recipe.states_floor and recipe.min_snr is None and recipe.max_kl is None
        return cls(
            recipe.min_snr,
            recipe.max_kl,
            is_enforced=not is_lifted,
            feeds_other_models=recipe.is_for_a_chain,
        )

    @property
    def floor_db(self) -> float:
        return FLOOR_DB if self.min_snr is None else self.min_snr

    def verdict(self, comparison: Comparison) -> Verdict:
        basis: Basis = "made-up" if self.is_on_made_up_samples else "given"
        return Verdict(comparison, self.findings(comparison.outputs, comparison.accuracy), basis)

    def require_use_of_max_kl(self, comparison: Comparison) -> None:
        is_unused = all(output.kl is None for output in comparison.outputs)
        if self.max_kl is not None and is_unused and comparison.snr_db > -MAX_DB:
            raise RecipeError(
                "--max-kl limits a language model or a classifier, and no output of this model is "
                "known to be either; use --min-snr"
            )

    def findings(
        self, outputs: Sequence[OutputError], accuracy: Accuracy | None = None
    ) -> list[Margin]:
        """The worst first."""
        found = [Margin(MAX_DB, "")]
        for output in outputs:
            if not output.is_finite:
                found.append(Margin(-MAX_DB, f"the output {output.name!r} is not finite"))
                continue
            found += self.stated(output)
            if self.holds_on_other_samples and output.expected_snr_db is not None:
                where = " on other samples"
                expected = _at_least(output.expected_snr_db, self.floor_db, output, where)
                found.append(expected._replace(is_tolerated=True))
            if self.floor_db >= FLOOR_DB:
                found += self._defaults(output)
        is_detector = any(output.task == "anchors" for output in outputs)
        if is_detector and self.feeds_other_models and self.min_snr is None:
            where = " in a detector that crops for other models"
            goals = (_at_least(each.snr_db, CROPPING_FLOOR_DB, each, where) for each in outputs)
            found += (goal._replace(is_tolerated=True) for goal in goals)
        is_language = any(output.task == "tokens" for output in outputs)
        if accuracy and self.floor_db >= FLOOR_DB and not is_language:
            fall = f"accuracy falls from {accuracy.original:.1f}% to {accuracy.quantized:.1f}%"
            found.append(_at_most(accuracy.least_drop, MAX_POINTS, fall))
        return sorted(found)

    def stated(self, output: OutputError) -> Iterator[Margin]:
        """The findings for the limits that the user states."""
        if self.min_snr is not None:
            yield _of_snr(output, self.min_snr)
        if self.max_kl is not None and output.kl is not None:
            yield _of_kl(output, self.max_kl)._replace(is_stated=True)

    def _defaults(self, output: OutputError) -> Iterator[Margin]:
        if output.task == "tokens" and output.kl is not None:
            if self.max_kl is None:
                yield _of_kl(output, MAX_KL["tokens"])
                # Where the float model hardly prefers any token, even noise has a small KL.
                logits = _at_least(output.logits_snr_db or 0, _NOISE_DB, output, " in its logits")
                yield logits._replace(is_kl=True)
        elif self.is_on_made_up_samples:
            yield from _on_made_up_samples(output)
        else:
            yield from _of_signal(output)
            yield from _of_task(output)
            if output.kl is not None and self.max_kl is None:
                yield _of_kl(output, MAX_KL["classes"])


class Verdict(NamedTuple):
    comparison: Comparison
    findings: list[Margin]
    """The worst first."""
    basis: Basis

    @property
    def margin_db(self) -> float:
        return self.findings[0].margin_db

    @property
    def losses(self) -> list[str]:
        """Why the result is refused; nothing if it passes."""
        return [each.loss for each in self.findings if each.margin_db < 0 and not each.is_tolerated]

    @property
    def rank(self) -> tuple[bool, float]:
        """Greater for the better of two verdicts."""
        return not self.losses, self.margin_db

    def refusal(self, obstacles: Iterable[str], *, in_recipe: bool = False) -> Refusal:
        """The error that gives the loss, the `obstacles` to a repair, and what would accept it.

        That is an option of `apply`, or else a key `in_recipe` from which `tune` starts.
        """
        where = " on made-up samples" * (self.basis == "made-up")
        lines = [*self.losses[:_NAMED_LOSSES], *obstacles]
        lines += ["real samples, given with --data, would tell more"] * bool(where)
        heading = f"the result fails the check{where}, so nothing was written"
        limits = self._accepting()
        way = "give " + " ".join(f"--{k.replace('_', '-')} {v}" for k, v in limits.items())
        if in_recipe or "null" in limits.values():
            keys = " and ".join(f"`{key}: {value}`" for key, value in limits.items())
            way = f"put {keys} in the recipe{', and give that as --from' * in_recipe}"
        return Refusal(listing(heading, [*lines, f"to accept it, {way}"]))

    def _accepting(self) -> dict[str, str]:
        """The recipe keys, with their values, under which the result passes."""
        if (least := self.comparison.least_snr_db) < 1 - MAX_DB:
            return {"min_snr": "null"}
        missed = [each for each in self.findings if each.margin_db < 0]
        kl = max(output.kl or 0 for output in self.comparison.outputs)
        max_kl = {"max_kl": f"{ceil(105 * kl) / 100:g}"}
        if kl and all(each.is_kl for each in missed):
            return max_kl
        min_snr = {"min_snr": str(min(floor(least - 0.5), FLOOR_DB - 1))}
        return min_snr | max_kl if any(each.is_stated for each in missed) else min_snr


def _of_signal(output: OutputError) -> Iterator[Margin]:
    """The SNR, against the whole signal and against what is informative in it."""
    is_signal = output.end_snr_db is not None and output.task not in ("state", "classes")
    floor_db = STREAM_FLOOR_DB if is_signal and output.kind != "ids" else FLOOR_DB
    is_tolerated = _keeps_answers(output)
    yield _of_snr(output, floor_db)._replace(is_tolerated=is_tolerated)
    if output.end_snr_db is not None:
        end = _at_least(output.end_snr_db, FLOOR_DB, output, " at the end of the stream")
        yield end._replace(is_tolerated=is_tolerated)
    if output.variation_snr_db is not None:
        yield _at_least(output.variation_snr_db, FLOOR_DB, output, " against its variation")
    # On samples that it was trained on, a classifier is so sure that its probabilities never move.
    if output.expected_snr_db is not None and output.logits_snr_db is not None:
        yield _of_logits(output, LOGITS_FLOORS_DB)._replace(is_tolerated=is_tolerated)


def _of_task(output: OutputError) -> Iterator[Margin]:
    name = f"the output {output.name!r}"
    if (changed := output.changed_answers) is not None:
        yield _at_most(changed, MAX_POINTS, f"{name} changes {changed:.1f}% of its answers")
    if (error := output.top_score_error) is not None:
        loss = f"the highest scores in {name} are off by {error:.2g}"
        yield _at_most(error, MAX_SCORE_ERROR, loss)
    if (cosine := output.least_cosine) is not None:
        loss = f"the worst sample of {name} has a cosine of only {cosine:.2f}"
        yield Margin(decibels(1 - LEAST_COSINE, max(1 - cosine, 0)), loss)
    if (kept := output.kept_neighbours) is not None:
        loss = f"{name} keeps only {kept:.0f}% of each sample's nearest neighbours"
        yield _at_most(100 - kept, 100 - LEAST_NEIGHBOURS, loss)
    if (matched := output.matched_detections) is not None and output.task == "rows":
        loss = f"only {matched:.0f}% of the rows of {name} are found by both models"
        yield _at_most(100 - matched, 100 - LEAST_MATCHED, loss)


def _on_made_up_samples(output: OutputError) -> Iterator[Margin]:
    """No class stands out on noise, so answers and probabilities say nothing. Logits do."""
    if output.logits_snr_db is not None:
        yield _of_logits(output, MADE_UP_FLOORS_DB)
    elif output.kind != "ids":
        yield _of_snr(output, FLOOR_DB)
    variation = output.variation_snr_db
    if variation is not None and variation < output.snr_db - _OFFSET_DB:
        yield _at_least(variation, FLOOR_DB, output, " against its variation")
    if output.task == "anchors":
        yield from _of_task(output)


def _keeps_answers(output: OutputError) -> bool:
    """Whether a classifier changes few enough answers, less those that chance can explain."""
    kept = output.equal_values if output.kind == "ids" else output.top1_agreement
    if output.kind != "ids" and output.kl is None:
        return False
    if kept is None:
        return output.changed_answers is not None
    changed = output.answers * (1 - kept / 100)
    return 100 * (changed - sqrt(changed)) <= TOLERATED_CHANGES[output.kind] * output.answers


def _of_snr(output: OutputError, floor_db: float) -> Margin:
    where = " in its small columns" * (output.least_snr_db < output.snr_db)
    return _at_least(output.least_snr_db, floor_db, output, where)


def _of_logits(output: OutputError, floors_db: Mapping[int, int]) -> Margin:
    """Each of the floors holds from its number of classes on."""
    floor_db = [db for least, db in floors_db.items() if (output.classes or 3) >= least][-1]
    return _at_least(output.logits_snr_db or 0, floor_db, output, " in its logits")


def _of_kl(output: OutputError, limit: float) -> Margin:
    assert output.kl is not None
    loss = f"the output {output.name!r} has a KL divergence of {output.kl:.3g}"
    if output.top1_agreement is not None:
        loss += f" and changes {100 - output.top1_agreement:.0f}% of its answers"
    return Margin(
        decibels(limit, output.kl), f"{loss}, where a KL of {limit:g} is allowed", is_kl=True
    )


def _at_least(snr_db: float, floor_db: float, output: OutputError, where: str) -> Margin:
    loss = f"the output {output.name!r} has an SNR of {snr_db:.1f} dB{where}"
    return Margin(snr_db - floor_db, f"{loss}, below the required {floor_db:g} dB")


def _at_most(value: float, limit: float, loss: str) -> Margin:
    """For a figure that grows in proportion to the error."""
    return Margin(decibels(limit**2, max(value, 0) ** 2), loss)
