"""Widens a whole model in a few coarse steps.

They repair bundles, whose trials take too long for a search, and what a search could not.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator

from ptq.graph import DType, Model
from ptq.language.roles import LayerRole, find_roles
from ptq.ops import FLOAT_PRECISION, Precision
from ptq.planning.choices import Choice
from ptq.planning.job import Job
from ptq.report import Repair
from ptq.tuning.space import selected_numbers
from ptq.tuning.start import Changes

_BLOCK = 32


def _float_activations(old: Precision, _role: LayerRole | None) -> Precision:
    if old.mode != "static":
        return old
    return old._replace(mode="dynamic", activations=None) if old.weights else FLOAT_PRECISION


def _blocks(old: Precision, _role: LayerRole | None) -> Precision:
    is_coarse = old.weights is DType.INT2 or (_bits(old) < 8 and isinstance(old.granularity, str))
    return Precision("dynamic", DType.INT4, _BLOCK) if is_coarse else old


def _int8_vocabulary(old: Precision, role: LayerRole | None) -> Precision:
    return _int8(old, role) if role in ("embedding", "head") else old


def _int8(old: Precision, _role: LayerRole | None) -> Precision:
    is_coarse = _bits(old) < 8 or old.granularity == "tensor"
    return old._replace(weights=DType.INT8, granularity="channel") if is_coarse else old


def _float16(old: Precision, _role: LayerRole | None) -> Precision:
    return Precision("weight_only", DType.FLOAT16) if _bits(old) < 16 else old


_STEPS: dict[str, Callable[[Precision, LayerRole | None], Precision]] = {
    "one scale for each activation loses too much": _float_activations,
    "its weights lose too much without a scale for each block": _blocks,
    "the vocabulary loses too much in fewer than 8 bits": _int8_vocabulary,
    "its weights lose too much in fewer than 8 bits": _int8,
    "its weights, or its inputs, lose too much in 8 bits": _float16,
}
"""By the reason that the summary gives. Each builds on those before it."""
_LAST_STEP = {"nothing narrower passes the check": lambda _old, _role: FLOAT_PRECISION}


def widenings(
    model: Model, job: Job, choices: Collection[Choice], *, to_float: bool = False
) -> Iterator[tuple[Changes, list[Repair]]]:
    """Ever wider changes to the choices, each with its records. `to_float` adds a last step."""
    fixed = selected_numbers(job.recipe, model, job.recipe.built_in_rules)
    roles = {op.number: role for op, role in find_roles(model).items()}
    # What a pass adds bears the number of the operator that it serves, and follows its rule.
    served = {c.op.number: c for c in sorted(choices, key=lambda choice: bool(choice.weights))}
    wanted = {choice: choice.asked for number, choice in served.items() if number not in fixed}
    reasons: dict[int, str] = {}
    for reason, widen in (_STEPS | _LAST_STEP if to_float else _STEPS).items():
        wider = {choice: widen(old, roles.get(choice.op.number)) for choice, old in wanted.items()}
        if changed := [choice.op.number for choice in wider if wider[choice] != wanted[choice]]:
            wanted, reasons = wider, reasons | dict.fromkeys(changed, reason)
            changes = {choice: new for choice, new in wanted.items() if new != choice.asked}
            yield changes, [Repair.of(c, new, reasons[c.op.number]) for c, new in changes.items()]


def _bits(precision: Precision) -> int:
    return (precision.weights or DType.FLOAT32).bits
