"""The order in which hazards, slow kernels and ties revise the choices."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain

from ptq.graph import Operator, Tensor
from ptq.planning.calls import Calls, Crossing
from ptq.planning.carried import accumulators, float_variables, loop_conditions, read_in_float
from ptq.planning.choices import Choice, Chooser
from ptq.planning.ends import Ends
from ptq.planning.exactness import Exactness
from ptq.planning.hazards import Hazard, Hazards
from ptq.planning.job import Job
from ptq.planning.masks import find_masks
from ptq.planning.ranges import Ranges
from ptq.planning.review import avoid, enforce, leave_unfilled, unite_variables
from ptq.planning.saturation import saturate_masks
from ptq.planning.speed import avoid_slow_kernels
from ptq.planning.ties import Ties


@dataclass
class Reviewer:
    choices: dict[Operator, Choice]
    chooser: Chooser
    job: Job
    ties: Ties
    ranges: Ranges
    ends: Ends
    masks: dict[Tensor, float] = field(default_factory=dict)
    crossings: list[Crossing] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._calls = Calls(self.choices, self.chooser, self.ties, self.ranges)

    def after_calibration(self) -> None:
        self.warnings += self._calls.leave_unreached()
        self.warnings += leave_unfilled(self.choices.values(), self.chooser, self.ranges)

    def review(self, keep_float: Sequence[Operator], trained: Collection[Tensor]) -> None:
        """Passes name what to `keep_float`, and the model itself rounds the `trained` tensors."""
        choices, job, ties = self.choices, self.job, self.ties
        outputs = {tensor for graph in ties.model.subgraphs for tensor in graph.outputs}
        exactness = Exactness(choices, job.target, self.ranges, ties, outputs, job.wants_integers)
        has_integers = self.ends.inputs or any(choice.is_static for choice in choices.values())
        if has_integers:
            self._avoid_harm(keep_float, exactness, outputs)
        avoid_slow_kernels(choices.values(), self.chooser, job)
        if has_integers:
            self._spare_floats(exactness, [*self.ends.inputs, *trained])
        enforce(choices.values(), job.recipe.strict, job.target)

    def _avoid_harm(
        self, keep_float: Sequence[Operator], exactness: Exactness, outputs: Collection[Tensor]
    ) -> None:
        choices, job, ties = self.choices, self.job, self.ties
        reason = "it holds outliers that `prepare` took out of a layer"
        outliers = Hazard(keep_float, reason, ignores_rules=True, widens=job.wants_integers)
        carried = chain(accumulators(ties), loop_conditions(ties))
        self.warnings += self._avoid(
            chain([outliers], carried, exactness, [self.ends.ids.hazard()])
        )
        if job.wants_integers:
            self.notes += saturate_masks(choices, self.ranges, outputs)
        self.masks = find_masks(ties.model.operators, self.ranges)
        rest = Hazards(choices, job.target, self.ranges, self.masks, job.wants_integers)
        self.warnings += self._avoid(rest)
        ends = self.ends
        ends.ids.claim_exact(exactness.compared, ends.inputs, job.target, self.ranges.stated)

    def _spare_floats(self, exactness: Exactness, rounded: Collection[Tensor]) -> None:
        """No variable, move or slot rounds values on their way to an operator that stays float."""
        choices, ties, is_strict = self.choices, self.ties, self.job.recipe.strict
        if not is_strict:
            self._avoid(float_variables(ties, choices))
            self._avoid([exactness.idle_moves(rounded)])
        unite_variables(choices, self.chooser, ties)
        if ties.slots:
            exact = set() if is_strict else read_in_float(ties, choices)
            exact.update(
                () if self.job.wants_integers or self.ends.inputs else self._calls.uneven()
            )
            self.crossings = self._calls.settle({*exact, *self.masks})

    def _avoid(self, hazards: Iterable[Hazard]) -> list[str]:
        narrow = {tensor for tensor, dtype in self.ends.outputs.items() if dtype.bits == 8}
        return avoid(hazards, self.choices, self.chooser, narrow)
