"""What a pass is, and what it may ask."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, NamedTuple, Protocol, TypeVar, cast

from ptq.analysis.prequantized import untouchable
from ptq.calibration import Measure, Measurements, Request
from ptq.graph import Buffer, Model, Operator, Tensor
from ptq.ops import Precision
from ptq.ops.limits import Status
from ptq.targets import Target

Answer = TypeVar("Answer")


class Rewrite(NamedTuple):
    """What a pass did."""

    note: str
    """A sentence for the report, or nothing."""
    keep_float: Sequence[Operator] = ()
    """Operators where integers would undo the gain. Their weights, if any, stay float too."""


class Rules(Protocol):
    """A recipe's rules on a target. They go by an operator's `number`."""

    @property
    def target(self) -> Target: ...

    @property
    def wants_integers(self) -> bool: ...

    def asked(self, op: Operator) -> Precision: ...

    def is_named(self, op: Operator) -> bool: ...

    def runs_as_asked(self, op: Operator) -> bool: ...

    def status(self, op: Operator) -> Status: ...


@dataclass
class PassContext:
    model: Model
    _rules: Rules
    _kept_names: Collection[str | Buffer]
    _answers: list[tuple[Callable[[Rules], object], object]]
    """A pass's result serves any other recipe that gives the same answers."""
    measurements: Measurements = field(init=False)
    """What `requests` asked for. Only `run` has them."""

    def on(self, copy: Model) -> PassContext:
        return PassContext(copy, self._rules, self._kept_names, self._answers)

    @property
    def target(self) -> Target:
        return self._rules.target

    @property
    def wants_integers(self) -> bool:
        """Whether the result should hold no float, even where float is faster or more exact."""
        return self._ask(lambda rules: rules.wants_integers)

    def asked(self, op: Operator) -> Precision:
        """What the rules ask of an operator, or of a new one that has its `number`."""
        return self._ask(lambda rules: rules.asked(op))

    def is_named(self, op: Operator) -> bool:
        """Whether a rule singles it out to say how it computes. Speed is no reason to differ."""
        return self._ask(lambda rules: rules.is_named(op))

    def runs_as_asked(self, op: Operator) -> bool:
        """Whether the target runs it in that mode and with those activations."""
        return self._ask(lambda rules: rules.runs_as_asked(op))

    def status(self, op: Operator) -> Status:
        """How well it runs there. It is refused too if ptq has no way to give it that mode."""
        return self._ask(lambda rules: rules.status(op))

    @cached_property
    def keep(self) -> Collection[Tensor]:
        """Tensors whose values must not change.

        Those have a stated range or the model's own scale, or are matrices with several readers,
        where a changed copy for each would take room.
        """
        tensors = [tensor for graph in self.model.subgraphs for tensor in graph.tensors]
        matrices = [tensor for tensor in tensors if tensor.is_constant and len(tensor.shape) > 1]
        readers = Counter(tensor.buffer for tensor in matrices for _ in tensor.readers)
        shared = {tensor for tensor in matrices if readers[tensor.buffer] > 1}
        return shared | self._stated

    @cached_property
    def pinned(self) -> Collection[Tensor]:
        """In place of `keep`, for a pass that gives all readers of a matrix one changed copy."""
        return self._stated

    @property
    def _stated(self) -> set[Tensor]:
        tensors = (tensor for graph in self.model.subgraphs for tensor in graph.tensors)
        named = {t for t in tensors if t.name in self._kept_names or t.buffer in self._kept_names}
        return named | untouchable(self.model, self.asked)

    def _ask(self, question: Callable[[Rules], Answer]) -> Answer:
        self._answers.append((question, question(self._rules)))
        return cast(Answer, self._answers[-1][1])


class Pass(ABC):
    """A plug-in of the group `ptq.prepare`. If it is a dataclass, its fields are its options."""

    keeps_activations: ClassVar[bool] = False
    """Every activation keeps its values, so that statistics from before the pass still hold."""
    is_optional: ClassVar[bool] = False
    """It is left out if saved statistics were made without it."""

    def matches(self, model: Model, context: PassContext) -> bool:
        """False saves copying the graph, where a look at it shows that nothing would change."""
        return True

    def requests(self, model: Model, context: PassContext) -> Iterable[Request[Measure]]:
        return ()

    @abstractmethod
    def run(self, model: Model, context: PassContext) -> Rewrite | str | None:
        """Changes the model in place. If nothing changed: None, or a sentence that says why."""


class Preparation(Pass):
    """A pass that needs neither the target nor the rules."""

    def applies_to(self, model: Model, keep: Collection[Tensor]) -> bool:
        return True

    def calibrate(self, model: Model, keep: Collection[Tensor]) -> Iterable[Request[Measure]]:
        return ()

    @abstractmethod
    def apply(
        self, model: Model, measurements: Measurements, keep: Collection[Tensor]
    ) -> Rewrite | None: ...

    def matches(self, model: Model, context: PassContext) -> bool:
        return self.applies_to(model, context.keep)

    def requests(self, model: Model, context: PassContext) -> Iterable[Request[Measure]]:
        return self.calibrate(model, context.keep)

    def run(self, model: Model, context: PassContext) -> Rewrite | None:
        return self.apply(model, context.measurements, context.keep)
