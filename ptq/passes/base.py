"""The base class of passes, and the context that tells a pass about the recipe and the target."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, NamedTuple, Protocol, TypeVar

from ptq.analysis.aliases import shared_matrices
from ptq.analysis.folding import sparse_source, stored_bytes
from ptq.analysis.prequantized import untouchable
from ptq.calibration import Measure, Measurements, Request
from ptq.graph import Buffer, Editor, Model, Operator, Tensor
from ptq.graph.editing import OpBuilder, pruning
from ptq.ops import Precision, weights_of
from ptq.targets import Status, Target
from ptq.text import listed

Answer = TypeVar("Answer")


class Rewrite(NamedTuple):
    """What a pass did."""

    note: str
    """A sentence for the report; may be empty."""
    keep_float: Sequence[Operator] = ()
    """Operators that must stay float, with their weights, or the pass would gain nothing."""


class Rules(Protocol):
    """A recipe's rules, applied to a target. They identify an operator by its `number`."""

    @property
    def target(self) -> Target: ...

    @property
    def wants_integers(self) -> bool: ...

    def asked(self, op: Operator) -> Precision: ...

    def narrows(self, op: Operator) -> bool: ...

    def is_named(self, op: Operator) -> bool: ...

    def runs_as_asked(self, op: Operator) -> bool: ...

    def status(self, op: Operator) -> Status: ...


@dataclass
class PassContext:
    """What a pass may ask about the recipe and the target."""

    model: Model
    _rules: Rules
    _kept_names: Collection[str | Buffer]
    _answers: list[tuple[Callable[[Rules], object], object]]
    """What the pass asked. Its result is reused for any recipe that gives the same answers."""
    measurements: Measurements = field(init=False)
    """The statistics that `requests` asked for. Set only during `run`."""

    def on(self, copy: Model) -> PassContext:
        """Returns the same context for a copy of the model."""
        return PassContext(copy, self._rules, self._kept_names, self._answers)

    @property
    def target(self) -> Target:
        return self._rules.target

    @property
    def wants_integers(self) -> bool:
        """Whether the result should hold no float, even where float is faster or more exact."""
        return self._ask(lambda rules: rules.wants_integers)

    def asked(self, op: Operator) -> Precision:
        """Returns the precision that the rules ask of the operators with this `number`."""
        return self._ask(lambda rules: rules.asked(op))

    def narrows(self, op: Operator) -> bool:
        """Whether the operator is a hybrid layer, and the rules ask for fewer bits than it has."""
        return self._ask(lambda rules: rules.narrows(op))

    def needs_integers(self, op: Operator) -> bool:
        """Whether the operator is asked to be static, in a model that should hold no float."""
        return self.wants_integers and self.asked(op).mode == "static"

    def rules_out_float(self, op: Operator) -> bool:
        """Whether the operator has float tensors, but the recipe or the target allows it none."""
        if not op.has_floats:
            return False
        return self.needs_integers(op) or not self.target.check(op, Precision("float")).runs

    def is_named(self, op: Operator) -> bool:
        """Whether a rule selects this operator specifically. It is then not changed for speed."""
        return self._ask(lambda rules: rules.is_named(op))

    def runs_as_asked(self, op: Operator) -> bool:
        """Whether the target runs the operator in the mode and activation type that are asked."""
        return self._ask(lambda rules: rules.runs_as_asked(op))

    def status(self, op: Operator) -> Status:
        """Returns how well the target runs the operator as asked; REFUSED if ptq cannot make it."""
        return self._ask(lambda rules: rules.status(op))

    @cached_property
    def keep(self) -> Collection[Tensor]:
        """Tensors whose values must not change: `pinned`, and matrices with several readers.

        A changed copy of such a matrix for each reader would make the model larger.
        """
        buffers = shared_matrices(self.model)
        shared = {t for t in self.model.tensors if t.buffer in buffers and len(t.shape) > 1}
        return shared.union(self.pinned)

    @cached_property
    def pinned(self) -> Collection[Tensor]:
        """Tensors with a range from the recipe, that are prequantized, or that should stay sparse.

        A pass that gives all readers of a matrix one changed copy may use this in place of `keep`.
        """
        kept = self._kept_names
        named = {t for t in self.model.tensors if t.name in kept or t.buffer in kept}
        return named | untouchable(self.model, self.asked) | set(self._pruned())

    def _pruned(self) -> Iterator[Tensor]:
        """Sparse weights whose changed copy, which is dense, would take more room as asked."""
        for weights in (each for op in self.model.operators for each in weights_of(op)):
            if sparse_source(tensor := weights.tensor) and not self.rules_out_float(weights.op):
                dtype = self.asked(weights.op).weights or tensor.dtype
                if stored_bytes(tensor) < dtype.nbytes(tensor.size):
                    yield tensor

    def _ask(self, question: Callable[[Rules], Answer]) -> Answer:
        answer = question(self._rules)
        self._answers.append((question, answer))
        return answer


class Pass:
    """A rewrite of the float model that keeps its function: a plug-in of the group `ptq.prepare`.

    A pass over the whole graph overrides `run`. A pass over single operators sets `replaces`, and
    either offers `alternatives`, among which the target's limits decide, or overrides
    `replacement`. If the class is a dataclass, its fields are its options.
    """

    keeps_activations: ClassVar[bool] = False
    """Whether every activation keeps its values, so that earlier statistics still hold."""
    is_optional: ClassVar[bool] = False
    """Whether to skip the pass if saved statistics were made without it."""
    replaces: ClassVar[Collection[str]] = ()
    """The kinds of operators that `replacement` is called for."""
    replaces_if: ClassVar[Collection[Status]] = (Status.SLOW, Status.RISKY, Status.REFUSED)
    """The statuses of an operator at which `alternatives` is called."""
    prunes: ClassVar[bool] = False
    """Whether to erase the operators whose outputs the replacements leave unread."""
    note: ClassVar[str] = "Rewrote {}."
    """A sentence for the report. `{}` stands for the replaced operators."""

    def matches(self, model: Model, context: PassContext) -> bool:
        """Whether the pass may change the model. False saves copying the graph."""
        if not self.replaces:
            return True
        ops = (op for op in model.operators if op.kind in self.replaces)
        return any(self.replacement(op, context) for op in ops)

    def requests(self, model: Model, context: PassContext) -> Iterable[Request[Measure]]:
        """Returns the statistics that `run` reads from `context.measurements`."""
        return ()

    def run(self, model: Model, context: PassContext) -> Rewrite | str | None:
        """Changes the model in place. If nothing changed, returns None or a sentence on why."""
        if not self.replaces:
            raise NotImplementedError(f"{type(self).__name__} must define `run` or `replaces`")
        replaced = []
        with pruning(model) if self.prunes else nullcontext():
            for editor in map(Editor, model.subgraphs):
                for op in list(editor.graph.operators):
                    if op.kind in self.replaces and (new := self.replacement(op, context)):
                        new.apply(editor)
                        replaced.append(f"#{op.number} {op.kind}")
        return Rewrite(self.note.format(listed(replaced))) if replaced else None

    def replacement(self, op: Operator, context: PassContext) -> OpBuilder | None:
        """Returns the first of the alternatives that run best, if that is better than `op` runs."""
        best, best_status = None, self.status(op, context)
        if best_status not in self.replaces_if:
            return None
        for new in self.alternatives(op, context):
            status = max(self.status(each, context) for each in new.ops)
            if status < best_status:
                best, best_status = new, status
        return best

    def alternatives(self, op: Operator, context: PassContext) -> Iterable[OpBuilder]:
        """Returns other ways to compute the operator, the preferred first."""
        return ()

    def status(self, op: Operator, context: PassContext) -> Status:
        """Rates an old or a new operator. An alternative rates as its worst operator."""
        return context.status(op)
