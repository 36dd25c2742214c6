"""Loads targets, and says whether one runs a concrete operator, how well, and why not."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from functools import cache, cached_property
from itertools import product
from typing import Any, NamedTuple

from ptq.errors import RecipeError, listing, suggestion
from ptq.files import PathLike
from ptq.formats.container import Container
from ptq.graph import DType, Form, Operator, Tensor
from ptq.ops import CONVERSIONS, Precision, Role, Scale, precision_of, spec_of, weights_of
from ptq.ops.precision import granularity_of, is_stored
from ptq.ops.recurrent import SEQUENCE_LSTM
from ptq.ops.table import OPERATORS, holds_reals
from ptq.recipe.loading import DEFAULT_TARGET, built_in, lineage
from ptq.targets.keys import TargetKeys
from ptq.targets.limits import Condition, Limit, common_limits
from ptq.targets.migration import RECURRENT_IDS
from ptq.targets.runtimes import first_runtime, parse_release
from ptq.targets.scales import bad_form, recurrent_problem, scale_problem

_MEANINGS: dict[str, dict[str | None, str]] = {
    ".litertlm": {None: "litert-lm", "gpu": "litert-lm-gpu"},
    ".task": {None: "mediapipe-task", "mediapipe": "mediapipe-task"},
}
"""By the suffix of a format, the targets that stand in for others, or for none."""


class Status(IntEnum):
    """How well a target runs an operator, from best to worst."""

    FAST = 0
    SLOW = 1
    RISKY = 2
    """It runs, but is wrong or aborts for some values. Planning avoids it where it can."""
    REFUSED = 3


class Support(NamedTuple):
    """How well a target runs an operator, and why."""

    status: Status
    why: str = ""

    @property
    def runs(self) -> bool:
        return self.status is not Status.REFUSED

    @property
    def refusal(self) -> str | None:
        return None if self.runs else self.why


_FAST = Support(Status.FAST)
_SECOND_ZERO_POINT = Condition("second_zero_point", (("is", (True,)),))
_INHERITED_LISTS = ("kernels", "limits", "risks", "caveats", "waive")
"""A target adds to these keys of the one that it extends, and replaces all others."""


class _Rules(NamedTuple):
    """What follows from an operator's type and precision alone."""

    limits: list[tuple[Limit, Status]]
    """The entries that cover it, worst first."""
    otherwise: Support
    """The verdict if none of them applies."""


class Target(TargetKeys):
    """A target file, merged with all that it extends."""

    def check(self, op: Operator, precision: Precision | None = None) -> Support:
        """How well an operator runs, with its shapes and options, if it had `precision`.

        Without one, it is checked with the types and scales that its tensors have.
        """
        if precision is not None:
            if precision.activations and precision.weights:
                bias = self.bias_type(precision.activations)
                if bias not in self._bias_types(op.kind, precision.activations):
                    return Support(Status.REFUSED, f"it cannot read an {bias} bias beside int16")
            return self._on_runtime(self._verdict(op, precision), op, precision)
        if why := bad_form(op):
            return Support(Status.REFUSED, why)
        verdict = self._verdict(op, precision := _precision(op))
        if not verdict.runs and (twin := _same_per_channel(op, precision)):
            verdict = min(verdict, self._verdict(op, twin), key=lambda each: each.status)
        if verdict.runs and precision and op.kind in OPERATORS:
            biases = self._bias_types(op.kind, precision.activations)
            why = scale_problem(op, precision, self.shares_scale(op), biases)
            if precision.activations and spec_of(op).recurrent:
                why = recurrent_problem(op, precision.activations, self)
            if why:
                return Support(Status.REFUSED, why)
        return self._on_runtime(verdict, op, None)

    def caveat(self, op: Operator, precision: Precision | None = None) -> str | None:
        """Why an operator is wrong here in some uses, in `precision` or else as it is."""
        if not self.caveats:
            return None
        precision = precision or _precision(op)
        for entry in self.caveats:
            if entry.covers(op.kind, precision) and entry.applies(op, precision):
                return entry.reason(op, precision, self.name)
        return None

    def with_stand_ins(self, precisions: Iterable[Precision]) -> Iterator[Precision]:
        """Each precision, followed by any other that computes the same on this target."""
        for each in precisions:
            yield each
            if self.dynamic_is_weight_only and each.mode == "weight_only" and each.granularity:
                yield each._replace(mode="dynamic")

    @property
    def has_cpu_speeds(self) -> bool:
        """Whether the same operators are slow here as on the default target, LiteRT on a CPU."""
        return self.slow == load_target(None).slow

    def shares_scale(self, op: Operator) -> bool:
        """Whether all the operator's data must have one scale and zero point."""
        return spec_of(op).scale is Scale.SAME or op.kind in self.same_scale

    def symmetric_input(self, op: Operator, precision: Precision) -> int | None:
        """The position of an input with which the operator is slow unless its zero point is 0."""
        for entry, _ in self._rules(op.kind, precision).limits:
            if _SECOND_ZERO_POINT in entry.when:
                return 1
        return None

    def missing_kernel(self, kind: str, precision: Precision | None) -> str | None:
        """Why no operator of a type runs in a precision. None stands for the mode `plain`."""
        return self._rules(kind, precision).otherwise.refusal

    def cannot_dequantize(self, activations: DType | None) -> str | None:
        """Why the target cannot turn these activations into float, or None if it can."""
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
        """The default type of a model input or output beside operators with these activations.

        It is float32 if the target takes that and can convert it, and else the activations' type.
        """
        is_cut_off = any(self.cannot_dequantize(DType(dtype)) for dtype in activations)
        preferred = activations if is_cut_off else ("float32", *activations)
        return next(dtype for dtype in (*preferred, *self.io) if dtype in self.io)

    def _on_runtime(self, verdict: Support, op: Operator, precision: Precision | None) -> Support:
        """The verdict, unless the operator is newer than the runtime."""
        if self.runtime and verdict.runs:
            bias = self.bias_type(precision.activations) if precision else None
            needed = first_runtime(op, precision, bias)
            if needed > parse_release(self.runtime):
                why = "before TensorFlow Lite {}.{} it is refused, or computed wrongly"
                return Support(Status.REFUSED, why.format(*needed))
        return verdict

    def _verdict(self, op: Operator, precision: Precision | None) -> Support:
        """The verdict of the kernels and the limits, whatever the operator's scales."""
        limits, otherwise = self._rules(op.kind, precision)
        for limit, status in limits:
            if limit.applies(op, precision):
                return Support(status, limit.reason(op, precision, self.name))
        return otherwise

    @cached_property
    def _rules(self) -> Callable[[str, Precision | None], _Rules]:
        return cache(self._find_rules)

    def _find_rules(self, kind: str, precision: Precision | None) -> _Rules:
        def covering(entries: Iterable[Limit], status: Status) -> list[tuple[Limit, Status]]:
            return [(entry, status) for entry in entries if entry.covers(kind, precision)]

        common = common_limits()
        limits = covering(_without(common.limits, self.waive), Status.REFUSED)
        if missing := _missing_everywhere(kind, precision) or self._missing_here(kind, precision):
            return _Rules(limits, Support(Status.REFUSED, missing))
        limits += covering(self.limits, Status.REFUSED)
        limits += covering(_without(common.risks, self.waive) + self.risks, Status.RISKY)
        limits += covering(self.slow, Status.SLOW)
        return _Rules(limits, _FAST)

    def _missing_here(self, kind: str, precision: Precision | None) -> str | None:
        entry = next((k for k in reversed(self.kernels) if k.covers(kind, precision)), None)
        if entry and entry.runs:
            return None
        case = f"in {precision}" if precision else "on plain integers or booleans"
        return (entry and entry.why) or f"{self.name} has no kernel for it {case}"

    def _bias_types(self, kind: str, activations: DType | None) -> list[DType]:
        """The types of bias that an operator can read, the usual one first."""
        if activations is DType.INT16 and kind in (*self.needs_int64_bias, SEQUENCE_LSTM):
            return [DType.INT64]
        return [self.bias_type(activations), DType.INT32]


def target_for(file: Container, source: PathLike | None) -> PathLike | None:
    """The target that a name means for a file, whose format may have a runtime of its own."""
    meanings = _MEANINGS.get(file.suffix, {})
    return meanings.get(source, source) if isinstance(source, str | None) else source


def load_target(source: PathLike | None) -> Target:
    """Loads a target by name or path; None is the default. Built-in ones are cached."""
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
    """Reads a target and all that it extends, and merges them."""
    merged: dict[str, Any] = dict.fromkeys((*_INHERITED_LISTS, "slow"), ())
    problems: list[str] = []
    files = list(lineage(source or DEFAULT_TARGET, "target", TargetKeys, problems))
    known_ids = {entry.id for entry in common_limits().limits + common_limits().risks}
    for keys, path, _ in reversed(files):
        assert path is not None
        for key in ("limits", "risks", "slow", "caveats"):
            known_ids |= {entry.id for entry in merged[key]}
            merged[key] = _without(merged[key], keys.waive)
        for name in sorted(set(keys.waive) - known_ids - RECURRENT_IDS):
            hint = suggestion(name, sorted(known_ids - {""}))
            problems.append(f"{path.name}: waive: no inherited entry has the id {name!r}; {hint}")
        longer = {key: merged[key] + getattr(keys, key) for key in _INHERITED_LISTS}
        merged |= {"name": path.stem} | keys.given() | longer
        if keys.variants:
            names = built_in("target")
            merged["variants"] = [v if v in names else str(path.parent / v) for v in keys.variants]
    if problems:
        raise RecipeError(listing("the target has errors", problems))
    return Target.model_construct(**merged | {"extends": None})


def _without(entries: Iterable[Limit], waived: tuple[str, ...]) -> tuple[Limit, ...]:
    return tuple(entry for entry in entries if not entry.id or entry.id not in waived)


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
    """An operator's precision as target files mean it. None is the mode `plain`."""
    if op.kind == "DEQUANTIZE" and is_stored(source := op.operands[0]):
        return Precision("weight_only", source.dtype, granularity_of(source.form))
    if not any(map(holds_reals, op.operands + op.outputs)):
        return None
    precision = precision_of(op)
    if precision.weights is DType.INT16 and spec_of(op).position(Role.TABLE) is not None:
        return Precision(precision.mode, activations=precision.activations)  # It is data.
    return precision


def _same_per_channel(op: Operator, precision: Precision | None) -> Precision | None:
    """The per-channel twin of a per-tensor precision, if the weights have a single channel."""
    if precision is None or precision.granularity != "tensor" or op.kind in CONVERSIONS:
        return None
    is_single = all(weights.channels == 1 for weights in weights_of(op))
    return precision._replace(granularity="channel") if is_single else None
