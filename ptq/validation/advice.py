"""Says why the worst operators lose accuracy, and which recipe rules would help on a target.

`diagnose` reads the causes off the measured errors. `advise` then rules out the options that would
leave a cause in place, and lets the program of `ptq.tuning` take the cheapest of the rest.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from ptq.analysis.folding import fold_constants, is_folded
from ptq.calibration import Calibrator
from ptq.errors import Error
from ptq.files import PathLike
from ptq.graph import DType, Model, Operator
from ptq.graph.calls import with_callees
from ptq.ops import FLOAT_PRECISION, Precision, precision_of
from ptq.ops.precision import unconverted
from ptq.planning.job import Cache, float_weights
from ptq.recipe.loading import load_recipe
from ptq.text import counted
from ptq.tuning.program import Program
from ptq.tuning.sensitivity import ORDINARY, Sensitivity
from ptq.tuning.space import Option, Space, Unit, activation_bits, is_as_wide, weight_bits
from ptq.tuning.start import AddedRule, Keys, Start
from ptq.validation.attribution import OperatorError, final_readers, passes_values_on
from ptq.validation.matching import Match

_BEYOND_ROUNDING = 0.25
"""Weights with more error than this were changed by something other than rounding."""
_WASTEFUL_SHARE = 0.25
"""Values that use less of their range than this suffer from the range, not from the type."""
_LEAST_SHARE = 2**-10
"""Below this share of the range, even int16 would be coarse."""
_EXPLAINED = 5
"""How many operators get a line of their own."""

Need = Callable[[Precision, Precision], bool]
"""Whether a change from the first precision to the second does an operator's part."""


class Cause(NamedTuple):
    text: str
    needs: dict[int, Need]
    """By the number of each float operator that has to change to remove the cause."""
    is_model_io: bool = False
    """The tensor at fault is an integer input or output of the model."""


class Fault(NamedTuple):
    """An operator with a large error of its own."""

    number: int
    kind: str
    causes: list[Cause]


class Diagnosis(NamedTuple):
    faults: list[Fault]
    """The worst first."""
    precisions: dict[int, Precision]
    """What the quantized model gives each operator, by its number in the float model."""


def diagnose(
    ranked: list[OperatorError], matches: list[Match], original: Model, quantized: Model
) -> Diagnosis:
    """Finds the faults among `ranked`, which has the worst operator first."""
    errors = [finding.own for finding in ranked if finding.own]
    if not errors or errors[0] < ORDINARY:
        return Diagnosis([], {})
    # Operators count if they stand out from the rest, or are near the worst.
    limit = max(ORDINARY, min(errors[0] / 2, 4 * median(errors)))
    originals = {op: float_op for match in matches for op, float_op in match.operators.items()}
    inside = {op: with_callees(float_op, original) for op, float_op in originals.items()}
    model_io = {
        unconverted(tensor)
        for entry in quantized.entries
        for tensor in (*entry.inputs.values(), *entry.outputs.values())
        if tensor.form.is_quantized
    }
    faults = []
    for finding in (finding for finding in ranked if finding.own >= limit):
        causes = []
        for text, needs in _causes(finding, min(limit, finding.own / 2)):
            moved = (t for op in needs if passes_values_on(op) for t in op.outputs)
            is_at_io = not model_io.isdisjoint([unconverted(finding.tensor), *moved])
            by_number = {o.number: need for op, need in needs.items() for o in inside.get(op, ())}
            causes.append(Cause(text, by_number, is_at_io and _finer_weights not in needs.values()))
        faults.append(Fault(finding.original.number, finding.original.kind, causes))
    return Diagnosis(
        faults, {float_op.number: precision_of(op) for op, float_op in originals.items()}
    )


def _causes(finding: OperatorError, least: float) -> Iterator[tuple[str, dict[Operator, Need]]]:
    """Yields each cause that gives an error of at least `least`, with what must change."""
    op, precision = finding.op, precision_of(finding.op)
    of_weights, of_activations = finding.constants or 0, finding.activations or 0
    # The constants of an operator without weights have the type of its activations.
    has_data_constants = precision.weights is None and precision.activations is not None
    if has_data_constants:
        of_weights, of_activations = 0, of_weights + of_activations
    if of_weights >= least:
        is_coarse = weight_bits(precision) < 8 or precision.granularity == "tensor"
        text = f"its weights lose too much ({precision})"
        if of_weights > _BEYOND_ROUNDING and not is_coarse:
            text = "its weights are further from the float model's than rounding explains"
        yield text, {op: _finer_weights}
    if of_activations < least:
        return
    if precision.activations is None:
        yield "its input loses too much when it is rounded at run time", {op: _wider_type}
        return

    usage, side = finding.usage, "output" if finding.tensor in op.outputs else "input"
    share = usage.share if usage else 1
    text = f"{precision.activations} is too coarse for its {side}"
    need: Need = _wider_type
    if usage and usage.suffers_from_clipping:
        low, high = usage.form.span
        text = (
            f"its {side} is clipped to [{low:.3g}, {high:.3g}] but spans [{usage.least:.3g}, "
            f"{usage.greatest:.3g}] (a wider range, or calibration on such samples, also helps)"
        )
        need = _no_fixed_range
    elif has_data_constants and finding.blames_constants:
        text = f"{precision.activations} is too coarse for its constant"
    elif share < _WASTEFUL_SHARE:
        text += f", which uses {100 * share:.2g}% of its range"
        need = _no_fixed_range if share < _LEAST_SHARE else _more_bits
    if side == "input" or (finding.blames_constants and (finding.activations or 0) < least):
        yield text, {op: need}
    else:  # The output stays rounded as long as its writer or any reader wants integers.
        own = _more_bits if need is _wider_type else need  # A dynamic kernel writes floats.
        yield text, dict.fromkeys(final_readers(op), need) | {op: own}


def _finer_weights(old: Precision, new: Precision) -> bool:
    has_more_scales = old.granularity == "tensor" != new.granularity
    is_finer = weight_bits(new) > weight_bits(old) or has_more_scales
    return old.weights is None or (is_finer and weight_bits(new) >= 8)


def _more_bits(old: Precision, new: Precision) -> bool:
    return old.mode != "static" or activation_bits(new) > activation_bits(old)


def _wider_type(old: Precision, new: Precision) -> bool:
    """Unlike `_more_bits`, this takes no dynamic kernel, as that rounds its input to int8 too."""
    return new.mode != "dynamic" and _more_bits(old, new)


def _no_fixed_range(_old: Precision, new: Precision) -> bool:
    return new.mode != "static"


def advise(
    diagnosis: Diagnosis, model: Model, target: PathLike | None
) -> tuple[list[str], list[AddedRule]]:
    """A line for each fault, and the cheapest rules that the target runs. It changes `model`."""
    if not (faults := diagnosis.faults):
        return ["No operator has a large error of its own."], []
    fold_constants(model)
    recipe = load_recipe({"rules": _rules_of(diagnosis.precisions, model)}, target=target)
    start = Start(recipe)
    involved = {number for fault in faults for cause in fault.causes for number in cause.needs}
    fixed = {op.number for op in model.operators} - involved
    try:
        source = Cache(model, Calibrator(), is_dry=True)
        space = Space(source, start, fixed, _is_no_worse, is_dry=True, per_channel=True)
    except Error as error:
        lines = _lines(faults, lambda cause: cause.text)
        return [*lines, f"No rules can be suggested, as {error}"], []

    helpful: dict[Unit, list[Option]] = {}
    lines = _lines(faults, lambda cause: cause.text + _narrow_down(helpful, cause, space))
    program = Program(space, Sensitivity({}), is_repair=True)
    for place, unit in enumerate(space.units):
        for number, option in enumerate(unit.options):
            if option not in helpful.get(unit, unit.options[:1]):
                program.forbid(place, number)
    return lines, start.added_rules(space.changes(program.smallest())) if helpful else []


def _narrow_down(helpful: dict[Unit, list[Option]], cause: Cause, space: Space) -> str:
    """Leaves in `helpful` the options that remove the cause, and returns a remark on obstacles."""
    target = space.job.target
    remark = "; it is an input or output of the model, so `io` must be wider" * cause.is_model_io
    # Where the target has no float, the inputs and outputs follow the operators by default.
    if cause.is_model_io and target.default_io(["int16"]) != "int16":
        return remark

    def helps(unit: Unit, option: Option) -> bool:
        pairs = zip(unit.options[0], option, strict=True)
        needs = ((cause.needs.get(old.op.number), old.got, new.got) for old, new in pairs)
        return all(need(old, new) for need, old, new in needs if need)

    left = {
        unit: [option for option in helpful.get(unit, unit.options) if helps(unit, option)]
        for unit in space.units
        if any(op.number in cause.needs for op in unit.ops)
    }
    if not all(left.values()):
        return f"; {target.name} has no type that would help"
    helpful |= left
    return remark


def _lines(faults: Sequence[Fault], describe: Callable[[Cause], str]) -> list[str]:
    lines = [f"#{f.number} {f.kind}: {'; '.join(map(describe, f.causes))}." for f in faults]
    if len(lines) > _EXPLAINED:
        lines[_EXPLAINED:] = [
            f"The list of causes leaves out {counted(len(lines) - _EXPLAINED, 'more operator')}."
        ]
    return lines


def _is_no_worse(old: Precision, new: Precision) -> bool:
    """Whether a change loses no bits and no scales, and does not newly need calibration."""
    loses_scales = new.granularity == "tensor" != old.granularity
    turns_static = new.mode == "static" != old.mode
    return is_as_wide(new, old) and not loses_scales and not turns_static


def _rules_of(precisions: Mapping[int, Precision], model: Model) -> list[Keys]:
    """Rules that ask for these precisions. They stand in for the recipe, which is not known."""
    groups: dict[Precision, list[int]] = {}
    for op in model.operators:
        if (precision := precisions.get(op.number)) and not is_folded(op):
            if not float_weights(op):  # A converter may have replaced it by a layer.
                is_static = precision.mode == "static"
                weightless = precision._replace(weights=None, granularity=None)
                precision = weightless if is_static else FLOAT_PRECISION
            groups.setdefault(precision, []).append(op.number)
    # Operators without a counterpart, such as fused ones, get what most layers have.
    of_layers = Counter(precision for precision in precisions.values() if precision.weights)
    general = [_keys(precision) for precision, _ in of_layers.most_common(1)]
    return general + [{"select": {"index": ops}} | _keys(each) for each, ops in groups.items()]


def _keys(precision: Precision) -> Keys:
    """The keys of a rule for it. Types that only other tools make, such as uint8, count as int8."""
    keys: Keys = {"mode": precision.mode}
    if precision.weights is DType.FLOAT16:
        keys["weights"] = {"dtype": "float16"}
    elif precision.weights:
        dtype = f"int{min(precision.weights.bits, 8)}"
        keys["weights"] = {"dtype": dtype, "granularity": precision.granularity or "channel"}
    if precision.activations:
        keys["activations"] = {"dtype": "int16" if precision.activations.bits > 8 else "int8"}
    return keys
