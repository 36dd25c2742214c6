"""The notation for a kernel's limits: which operators, under what condition, and why."""

from __future__ import annotations

import operator
import re
import reprlib
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import PlainValidator, WithJsonSchema

from ptq.formats import OPERATOR_NAMES
from ptq.graph import DType, Operator
from ptq.graph.options import option_names
from ptq.ops import Mode, Precision
from ptq.ops.properties import BLOCK_NUMBERS, FLAGS, NAMES, PROPERTIES
from ptq.ops.recurrent import LSTM_FEATURES
from ptq.recipe.fields import (
    ActivationType,
    KeyGroup,
    OneOrMore,
    OperatorName,
    WeightType,
    one_of,
    read_built_in_yaml,
)

OPTION = "option."
"""Starts the name of a property that is a field of the operator's options."""
PROPERTY_NAMES = (*PROPERTIES, *BLOCK_NUMBERS)
COMPARISONS: dict[str, Callable[[Any, Any], object]] = {
    "is": lambda value, listed: value in listed,
    "not": lambda value, listed: value not in listed,
    "above": operator.gt,
    "below": operator.lt,
    "at_least": operator.ge,
    "at_most": operator.le,
    "not_multiple_of": operator.mod,
}
_TAKE_LISTS = ("is", "not")
_VALID_NAMES: dict[str, Iterable[str]] = {
    "lstm_feature": LSTM_FEATURES,
    **dict.fromkeys(("type", "producer"), OPERATOR_NAMES.values()),
    **dict.fromkeys(("dtype", "input_dtype", "output_dtype"), tuple(map(str, DType))),
}
_PLACEHOLDER = re.compile(r"\{(\w+)\}")


class Condition(NamedTuple):
    """Holds if any value of a property passes all the comparisons."""

    name: str
    comparisons: tuple[tuple[str, Any], ...] = ()

    def matches(self, op: Operator, precision: Precision | None) -> list[Any]:
        """The property's values that pass."""
        name, comparisons = self
        if measure := PROPERTIES.get(name):
            found = measure(op)
        elif name in BLOCK_NUMBERS:
            size = precision.granularity if precision else None
            found = BLOCK_NUMBERS[name](op, size) if isinstance(size, int) else []
        else:
            found = op.option(name.removeprefix(OPTION))
            is_number = isinstance(found, int | float)
            if not is_number and any(word not in _TAKE_LISTS for word, _ in comparisons):
                return []
        values = found if type(found) is list else [found]
        for word, operand in comparisons:
            passes, candidates, values = COMPARISONS[word], values, []
            for value in candidates:  # A comprehension is measurably slower on so few values.
                if passes(value, operand):
                    values.append(value)
        return values


def _parse_conditions(when: Any) -> tuple[Condition, ...]:
    groups = when if isinstance(when, list) else [when]
    if not all(isinstance(group, dict) for group in groups):
        raise ValueError(f"should map properties to values, not {reprlib.repr(when)}")
    return tuple(_parse_condition(str(name), test) for g in groups for name, test in g.items())


def _parse_condition(name: str, test: Any) -> Condition:
    """Parses `name: value`, `name: [values]` or `name: {comparison: operand}`."""
    if name.startswith(OPTION):
        one_of(name.removeprefix(OPTION), option_names(), "option")
    else:
        one_of(name, PROPERTY_NAMES, "property")
    comparisons = []
    for word, operand in (test if isinstance(test, dict) and test else {"is": test}).items():
        if one_of(word, COMPARISONS, "comparison") in _TAKE_LISTS:
            operand = tuple(operand) if isinstance(operand, list) else (operand,)
            for value in operand:
                _check_value(name, value)
        elif name in NAMES or name in FLAGS:
            raise ValueError(f"{name} is not a number; give a value, a list or `not`")
        elif type(operand) not in (int, float) or (word == "not_multiple_of" and not operand):
            raise ValueError(f"{name}: `{word}` cannot take {reprlib.repr(operand)}; give a number")
        comparisons.append((word, operand))
    return Condition(name, tuple(comparisons))


def _check_value(name: str, value: Any) -> None:
    """Raises if the property can never have this value."""
    types: tuple[type, ...]
    valid = _VALID_NAMES.get(name)
    if name == "activation":
        valid = option_names()["fused_activation_function"]
    if name.startswith(OPTION):
        valid = option_names()[name.removeprefix(OPTION)]
        wanted, types = "a number, a name, true or false", (bool, int, float, str)
    elif name in NAMES:
        wanted, types = "a name", (str,)
    elif name in FLAGS:
        wanted, types = "true or false", (bool,)
    else:
        wanted, types = "a number", (int, float)
    if type(value) not in types:
        raise ValueError(f"{name} should be {wanted}, not {reprlib.repr(value)}")
    if valid:
        one_of(value, valid)


_WHEN_KEYS = {"anyOf": [{"enum": list(PROPERTY_NAMES)}, {"pattern": r"^option\."}]}
_WHEN_SCHEMA = {"type": "object", "propertyNames": _WHEN_KEYS}
_Conditions = Annotated[
    Any,
    PlainValidator(_parse_conditions),
    WithJsonSchema({"anyOf": [_WHEN_SCHEMA, {"type": "array", "items": _WHEN_SCHEMA}]}),
]


class TargetEntry(KeyGroup):
    """Covers every combination of the listed values. A key that is left out means any."""

    ops: OneOrMore[OperatorName] | None = None
    except_ops: OneOrMore[OperatorName] = ()
    """Operators that the entry does not cover."""
    mode: OneOrMore[Literal[Mode, "plain"]] | None = None
    """`plain` is an operator with no real values at all: only indices, sizes or booleans."""
    weights: OneOrMore[Literal[WeightType, "uint8", "int16", "none"]] | None = None
    granularity: OneOrMore[Literal["tensor", "channel", "block"]] | None = None
    activations: OneOrMore[Literal[ActivationType, "uint8"]] | None = None
    why: str = ""
    """The reason that reports give."""

    def covers(self, kind: str, precision: Precision | None) -> bool:
        if kind in self.except_ops or (self.ops is not None and kind not in self.ops):
            return False
        mode, weights, granularity, activations = precision or ("plain", None, None, None)
        fields = (
            (mode, self.mode),
            (weights or "none", self.weights),
            ("block" if isinstance(granularity, int) else granularity, self.granularity),
            (activations, self.activations),
        )
        return all(listed is None or value in listed for value, listed in fields)


class KernelEntry(TargetEntry):
    """Says that kernels exist, or with `runs: false` that they do not."""

    runs: bool = True


class Limit(TargetEntry):
    """Applies to an operator that it covers and that meets all its conditions."""

    when: _Conditions = ()
    """Properties and what they are compared with, such as `{rank: {above: 4}}`."""
    id: str = ""
    """A name by which a target that extends this one can `waive` the entry."""

    def applies(self, op: Operator, precision: Precision | None) -> bool:
        """Whether an operator that the entry covers meets its conditions."""
        for condition in self.when:  # noqa: SIM110  # Faster than all(), for every operator.
            if not condition.matches(op, precision):
                return False
        return True

    def reason(self, op: Operator, precision: Precision | None, target: str) -> str:
        """The sentence for an operator that the entry applies to, with its values filled in."""
        conditions = {condition.name: condition for condition in self.when}

        def value_of(placeholder: re.Match[str]) -> str:
            name = placeholder[1]
            if name == "target":
                return target
            if name == "activations":
                return str(precision and precision.activations)
            if name not in PROPERTY_NAMES:
                return placeholder[0]
            value = max(conditions.get(name, Condition(name)).matches(op, precision), default=None)
            return f"{value:g}" if isinstance(value, float) else str(value)

        return _PLACEHOLDER.sub(value_of, self.why or self._default_why(op))

    def _default_why(self, op: Operator) -> str:
        """Names the options, and the last upper bound if there is one."""
        options = [c.name.removeprefix(OPTION) for c in self.when if c.name.startswith(OPTION)]
        case = " and ".join(f"{name} {op.option(name)}" for name in options)
        case = case and f" with {case}"
        for name, comparisons in reversed(self.when):
            if name in PROPERTY_NAMES and (most := dict(comparisons).get("above")) is not None:
                return f"{excess_phrase(name, most)}, {{target}}'s limit{case}"
        return f"{{target}} does not take it well{case}"


def excess_phrase(name: str, most: object) -> str:
    """Such as "its rank of {rank} is above 4"."""
    return f"its {name.replace('_', ' ')} of {{{name}}} is above {most}"


class CommonLimits(NamedTuple):
    """The contents of common.yaml."""

    limits: list[Limit]
    risks: list[Limit]
    releases: dict[str, list[Limit]]


@cache
def common_limits() -> CommonLimits:
    """The limits that hold on every target."""

    def parsed(entries: list[Any]) -> list[Limit]:
        return [Limit.model_validate(entry) for entry in entries]

    content = read_built_in_yaml(Path(__file__).with_name("common.yaml"))
    releases = {release: parsed(entries) for release, entries in content["releases"].items()}
    return CommonLimits(parsed(content["limits"]), parsed(content["risks"]), releases)
