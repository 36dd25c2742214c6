"""The oracle: whether a target runs a concrete operator, how well, and why not."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import product
from typing import Any, NamedTuple

from ptq.errors import RecipeError, listing
from ptq.files import PathLike
from ptq.graph import DType, Form, Operator, Tensor
from ptq.ops import CONVERSIONS, Precision, Role, Scale, precision_of, spec_of, weights_of
from ptq.ops.limits import Limit, Status, limits_of
from ptq.ops.precision import granularity_of, is_stored
from ptq.ops.recurrent import SEQUENCE_LSTM
from ptq.ops.runtimes import first_runtime
from ptq.ops.table import OPERATORS, holds_reals
from ptq.recipe.loading import DEFAULT_TARGET, built_in, lineage
from ptq.targets.forms import bad_form, scale_problem
from ptq.targets.keys import Bounds, TargetKeys


class Verdict(NamedTuple):
    status: Status
    why: str = ""

    @property
    def runs(self) -> bool:
        return self.status is not Status.REFUSED

    @property
    def refusal(self) -> str | None:
        return None if self.runs else self.why


_FAST = Verdict(Status.FAST)


class _Known(NamedTuple):
    """What follows from an operator's type and precision alone."""

    refusal: str | None
    limits: tuple[Limit, ...]
    bounds: list[tuple[Bounds, Status]]


class Target(TargetKeys):
    def check(self, op: Operator, precision: Precision | None = None) -> Verdict:
        """Judges an operator, with its shapes and options, as if it had `precision`.

        Without one, it is judged with the types and scales that its tensors have.
        """
        if precision is not None:
            if precision.activations and precision.weights:
                bias = self.bias_type(precision.activations)
                if bias not in self._bias_types(op.kind, precision.activations):
                    return Verdict(Status.REFUSED, f"it cannot read an {bias} bias beside int16")
            return self._in_time(self._judged(op, precision), op, precision)
        if why := bad_form(op):
            return Verdict(Status.REFUSED, why)
        verdict = self._judged(op, precision := _precision(op))
        if not verdict.runs and (twin := _same_per_channel(op, precision)):
            verdict = min(verdict, self._judged(op, twin), key=lambda each: each.status)
        if verdict.runs and precision and op.kind in OPERATORS:
            biases = self._bias_types(op.kind, precision.activations)
            why = scale_problem(op, precision, self.shares_scale(op), biases)
            if precision.activations and spec_of(op).recurrent:
                why = self.recurrent.form_problem(op, precision.activations)
            if why:
                return Verdict(Status.REFUSED, why)
        return self._in_time(verdict, op, None)

    def caveat(self, op: Operator, precision: Precision | None = None) -> str | None:
        """What makes an operator wrong here in some uses, in `precision` or else as it is."""
        if not self.caveats:
            return None
        precision = precision or _precision(op)
        entries = (each for each in self.caveats if each.covers(op.kind, precision))
        return next(filter(None, (each.breach(op, precision, self.name) for each in entries)), None)

    def with_stand_ins(self, precisions: Iterable[Precision]) -> Iterator[Precision]:
        """Each precision, and after it any other that computes the same here."""
        for each in precisions:
            yield each
            if self.dynamic_is_weight_only and each.mode == "weight_only" and each.granularity:
                yield each._replace(mode="dynamic")

    def shares_scale(self, op: Operator) -> bool:
        """Whether all its data must have one scale and zero point."""
        return spec_of(op).scale is Scale.SAME or op.kind in self.same_scale

    def symmetric_input(self, op: Operator, precision: Precision) -> int | None:
        """The position of an input with which the operator is slow unless its zero point is 0."""
        entries = (entry for entry, _ in self._known(op.kind, precision).bounds)
        return 1 if any("second_zero_point" in entry.traits for entry in entries) else None

    def missing_kernel(self, kind: str, precision: Precision | None) -> str | None:
        """Why no operator of a type runs in a precision. One without real values has none."""
        return self._known(kind, precision).refusal

    def cannot_dequantize(self, activations: DType | None) -> str | None:
        return self.missing_kernel("DEQUANTIZE", Precision("static", activations=activations))

    @cached_property
    def missing_conversions(self) -> frozenset[tuple[DType, DType]]:
        """The pairs of activation types, source first, that no single QUANTIZE converts here."""
        forms = [Form.per_tensor(dtype, 1) for dtype in (DType.INT8, DType.INT16)]
        return frozenset(
            (source.dtype, result.dtype)
            for source, result in product(forms, forms)
            if not self.check(
                Operator("QUANTIZE", [Tensor("", (1,), source)], [Tensor("", (1,), result)])
            ).runs
        )

    def default_io(self, activations: Sequence[str]) -> str:
        """float32 if the nearest static operator, if any, can be reached from it; else its type."""
        is_cut_off = any(self.cannot_dequantize(DType(dtype)) for dtype in activations)
        preferred = activations if is_cut_off else ("float32", *activations)
        return next(dtype for dtype in (*preferred, *self.io) if dtype in self.io)

    def _in_time(self, verdict: Verdict, op: Operator, precision: Precision | None) -> Verdict:
        """The verdict, unless the operator is newer than the runtime."""
        if self.runtime and verdict.runs:
            bias = self.bias_type(precision.activations) if precision else None
            needed = first_runtime(op, precision, bias)
            if needed > tuple(map(int, self.runtime.split("."))):
                why = "before TensorFlow Lite {}.{} it is refused, or computed wrongly"
                return Verdict(Status.REFUSED, why.format(*needed))
        return verdict

    def _judged(self, op: Operator, precision: Precision | None) -> Verdict:
        refusal, limits, bounds = self._known(op.kind, precision)
        refusal, worst = self.recurrent.refusal(op, precision, self.name) or refusal, _FAST
        for limit in limits:
            assert precision is not None
            if limit.status > worst.status and limit.is_broken(op, precision):
                worst = Verdict(limit.status, limit.why.format(op=op, precision=precision))
        if refusal and worst.runs:
            return Verdict(Status.REFUSED, refusal)
        for entry, status in bounds:
            if status > worst.status and (why := entry.breach(op, precision, self.name)):
                worst = Verdict(status, why)
        return worst

    @cached_property
    def _known(self) -> Callable[[str, Precision | None], _Known]:
        @cache
        def of(kind: str, precision: Precision | None) -> _Known:
            graded = ((self.limits, Status.REFUSED), (self.slow, Status.SLOW))
            return _Known(
                _missing_everywhere(kind, precision) or self._missing_here(kind, precision),
                limits_of(kind, precision.mode) if precision and kind in OPERATORS else (),
                [(e, status) for each, status in graded for e in each if e.covers(kind, precision)],
            )

        return of

    def _missing_here(self, kind: str, precision: Precision | None) -> str | None:
        entry = next((k for k in reversed(self.kernels) if k.covers(kind, precision)), None)
        if entry and entry.runs:
            return None
        case = f"in {precision}" if precision else "on plain integers or booleans"
        return (entry and entry.why) or f"{self.name} has no kernel for it {case}"

    def _bias_types(self, kind: str, activations: DType | None) -> list[DType]:
        """The usual one comes first."""
        if activations is DType.INT16 and kind in (*self.needs_int64_bias, SEQUENCE_LSTM):
            return [DType.INT64]
        return [self.bias_type(activations), DType.INT32]


def load_target(source: PathLike | None) -> Target:
    """A built-in one is loaded once, and so remembers its verdicts."""
    if source is None or (isinstance(source, str) and source in built_in("target")):
        return _loaded_once(source)
    return _loaded(source)


def _loaded(source: PathLike | None) -> Target:
    target = _merged(source)
    for variant in target.variants:
        _merged(variant)  # Its errors come before any work is done.
    return target


_loaded_once = cache(_loaded)


def _merged(source: PathLike | None) -> Target:
    merged: dict[str, Any] = dict.fromkeys(lists := ("kernels", "limits", "caveats"), ())
    problems: list[str] = []
    for keys, path, _ in reversed(
        list(lineage(source or DEFAULT_TARGET, "target", TargetKeys, problems))
    ):
        assert path is not None
        longer = {key: merged[key] + getattr(keys, key) for key in lists}
        merged |= {"name": path.stem} | keys.given() | longer
        if keys.variants:
            names = built_in("target")
            merged["variants"] = [v if v in names else str(path.parent / v) for v in keys.variants]
    if problems:
        raise RecipeError(listing("the target has errors", problems))
    return Target.model_construct(**merged | {"extends": None})


def _missing_everywhere(kind: str, precision: Precision | None) -> str | None:
    spec = OPERATORS.get(kind)
    if spec is None or precision is None:
        return None
    if precision.mode == "dynamic" and spec.hybrid is None:
        return "there is no kernel for it with integer weights and float activations"
    if precision.activations and spec.is_static and spec.version(precision.activations) is None:
        return f"there is no kernel for it with {precision.activations} activations"
    return None


def _precision(op: Operator) -> Precision | None:
    """As target files speak of it."""
    if op.kind == "DEQUANTIZE" and is_stored(source := op.operands[0]):
        return Precision("weight_only", source.dtype, granularity_of(source.form))
    if not any(map(holds_reals, op.operands + op.outputs)):
        return None
    precision = precision_of(op)
    if precision.weights is DType.INT16 and spec_of(op).position(Role.TABLE) is not None:
        return Precision(precision.mode, activations=precision.activations)  # It is data.
    return precision


def _same_per_channel(op: Operator, precision: Precision | None) -> Precision | None:
    """With a single channel, one scale is also one for each."""
    if precision is None or precision.granularity != "tensor" or op.kind in CONVERSIONS:
        return None
    is_single = all(weights.channels == 1 for weights in weights_of(op))
    return precision._replace(granularity="channel") if is_single else None
