"""A recipe checked against a model and a target, and the precisions that its rules ask."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from ptq.analysis.prequantized import as_rounded, is_narrower
from ptq.calibration import Calibrator
from ptq.errors import RecipeError, listing
from ptq.graph import DType, Model, Operator
from ptq.graph.segments import feedback_problems
from ptq.ops import (
    FLOAT_PRECISION,
    OPERATORS,
    Granularity,
    Mode,
    Precision,
    Role,
    Weights,
    data_inputs,
    precision_of,
    spec_of,
    weights_of,
)
from ptq.ops.recurrent import states_of
from ptq.passes import PassManager
from ptq.planning.algorithm import Config, algorithm_name, algorithm_of
from ptq.planning.ranges import Constants
from ptq.recipe.loading import LoadedRecipe
from ptq.recipe.matching import Matches, Settings, match_rules
from ptq.targets import Status, Target, load_target

_WIDTHS = (DType.INT2, DType.INT4, DType.INT8)
_MODES: dict[tuple[Mode, DType | None], tuple[Mode, ...]] = {
    ("weight_only", None): ("weight_only",),
    ("dynamic", None): ("dynamic", "weight_only"),
    ("static", DType.INT8): ("static", "dynamic", "weight_only"),
    # Dynamic kernels round their inputs to 8 bits, which is far from the 16 that were asked for.
    ("static", DType.INT16): ("static", "weight_only", "dynamic"),
}
_HEADING = "the recipe has errors"


@dataclass(frozen=True)
class Job:
    """A recipe that was checked against a model and a target."""

    recipe: LoadedRecipe
    target: Target
    inputs: DType
    outputs: DType
    settings: dict[Operator, Settings]
    warnings: tuple[str, ...] = ()
    wants_integers: bool = False
    """The result should hold no float at all, even where float would be faster or more exact."""

    @classmethod
    def checked(cls, recipe: LoadedRecipe, model: Model) -> Job:
        """Matches the rules to the model. Raises one error with all problems of the recipe."""
        matches = match_rules(recipe, model)
        problems = [*recipe.problems, *matches.problems, *_refusals(matches)]
        problems += feedback_problems(model, recipe.state)
        try:
            target = load_target(recipe.target)
        except RecipeError as error:
            raise RecipeError(listing(_HEADING, [*problems, f"target: {error}"])) from None
        for dtype in {recipe.io.inputs, recipe.io.outputs} - {None, *target.io}:
            problems.append(f"io: {target.name} allows {', '.join(target.io)}, not {dtype}")
        if problems:
            raise RecipeError(listing(_HEADING, problems))
        static = [s.activations.dtype for s in matches.settings.values() if s.mode == "static"]
        inputs = recipe.io.inputs or target.default_io(static[:1])
        outputs = recipe.io.outputs or target.default_io(static[-1:])
        warnings = tuple(dict.fromkeys([*recipe.warnings, *matches.warnings]))
        io = DType(inputs), DType(outputs)
        wants_integers = bool(static) and (
            recipe.strict
            or target.cannot_dequantize(DType(static[0])) is not None
            or (target.microcontroller and not _has_float_io(model, *io))
        )
        return cls(recipe, target, *io, matches.settings, warnings, wants_integers)

    def settings_in(self, prepared: Model) -> dict[Operator, Settings]:
        """The settings of each operator. One that a pass added has those of the one it serves."""
        return {op: self._by_number[op.number] for op in prepared.operators}

    def asked(self, op: Operator) -> Precision:
        return asked_of(op, self._by_number[op.number], float_weights(op))

    def narrows(self, op: Operator) -> bool:
        settings, has = self._by_number[op.number], precision_of(op)
        if settings.mode == "float" or has.mode != "dynamic" or has.weights is None:
            return False
        return is_narrower(DType(settings.weights.dtype), has.weights)

    def is_named(self, op: Operator) -> bool:
        return self._by_number[op.number].is_named

    def runs_as_asked(self, op: Operator) -> bool:
        return any(self.target.check(op, each).runs for each in self._nearest(op))

    def status(self, op: Operator) -> Status:
        if not op.has_floats:
            return self.target.check(op).status
        weights = float_weights(op)
        made = (
            p for p in self._nearest(op) if p.mode == "float" or not unquantizable(op, weights, p)
        )
        statuses = (self.target.check(op, each).status for each in made)
        return next((each for each in statuses if each is not Status.REFUSED), Status.REFUSED)

    def _nearest(self, op: Operator) -> Iterator[Precision]:
        """The precisions in the mode and with the activations that the rules ask."""
        asked = self.asked(op)
        for each in candidates(asked, float_weights(op)):
            if (each.mode, each.activations) == (asked.mode, asked.activations):
                yield from self.target.with_stand_ins([each])

    @cached_property
    def _by_number(self) -> dict[int, Settings]:
        return {op.number: settings for op, settings in self.settings.items()}


def _has_float_io(model: Model, inputs: DType, outputs: DType) -> bool:
    return any(
        tensor.is_float and not dtype.is_integer
        for entry in model.entries
        for side, dtype in ((entry.inputs, inputs), (entry.outputs, outputs))
        for tensor in side.values()
    )


def _refusals(matches: Matches) -> Iterator[str]:
    """What a recipe asks of algorithms that cannot do it."""
    for demand in matches.demands:
        settings = demand.settings
        if settings.mode == "float" and not demand.activations:
            continue
        has_activations = demand.activations or settings.mode == "static"
        activations = settings.activations if has_activations else None
        config = Config(settings.mode, settings.weights, activations, demand.weightless)
        if why := algorithm_of(settings).refusal(config):
            yield f"{demand.label}: {algorithm_name(settings)}: {why}"


class Cache:
    """What is costly to work out for a model, kept from one recipe to the next."""

    def __init__(self, model: Model, calibrator: Calibrator, *, is_dry: bool = False) -> None:
        """A dry run has no data, and leaves out the passes that need some."""
        self.model, self.calibrator, self.constants = model, calibrator, Constants()
        self.passes = PassManager(model, calibrator, is_dry=is_dry)


def float_weights(op: Operator) -> list[Weights]:
    return [each for each in weights_of(op) if each.tensor.is_float]


def asked_of(op: Operator, settings: Settings, weights: list[Weights]) -> Precision:
    """The precision that the settings ask for an operator."""
    is_static = settings.mode == "static"
    activations = DType(settings.activations.dtype) if is_static else None
    # To a static kernel, a constant operand is data like any other.
    is_data = is_static and spec_of(op).int8 and all(w.role is Role.OPERAND for w in weights)
    if settings.mode != "float" and weights and not is_data:
        dtype = DType(settings.weights.dtype)
        granularity = settings.weights.granularity if dtype.is_integer else None
        if is_static and spec_of(op).recurrent and granularity == "channel":
            granularity = "tensor"  # It has no finer one anywhere, so this is no fallback.
        return as_rounded(Precision(settings.mode, dtype, granularity, activations), weights)
    return Precision("static", activations=activations) if is_static else FLOAT_PRECISION


def candidates(asked: Precision, weights: list[Weights]) -> Iterator[Precision]:
    """`asked`, then its fallbacks: a coarser granularity, a wider type, float compute, float."""
    if asked.mode == "static" and asked.weights is None:
        yield asked
        yield asked._replace(activations=DType.INT16)
    elif asked.weights is not None:
        dtypes = _WIDTHS[_WIDTHS.index(asked.weights) :] if asked.granularity else (asked.weights,)
        # A static lookup copies the table's own 8 bits; readers convert the rows as they need.
        activations = DType.INT8 if weights[0].is_lookup else asked.activations
        for mode in _MODES[asked.mode, asked.activations]:
            # Only its static kernel made a recurrent layer ask for a single scale.
            is_freed = asked.mode == "static" != mode and spec_of(weights[0].op).recurrent
            for dtype, granularity in _forms(dtypes, "channel" if is_freed else asked.granularity):
                yield Precision(mode, dtype, granularity, activations if mode == "static" else None)
    yield FLOAT_PRECISION
    if asked.activations is DType.INT16:  # For targets without float.
        yield from candidates(asked._replace(activations=DType.INT8), weights)


def unquantizable(op: Operator, weights: list[Weights], precision: Precision) -> str | None:
    """Why ptq cannot give the operator this precision, whatever the target's kernels take."""
    spec, is_static = spec_of(op), precision.mode == "static"
    if op.kind not in OPERATORS:
        return "it is a custom operator" if op.custom_code else "it has no integer kernel"
    if precision.mode == "weight_only":
        return None
    if is_static and not spec.is_static:
        if op.callees:
            return "values enter and leave its subgraphs as floats"
        return f"there is no kernel for it with {precision.activations} activations"
    if not is_static and weights[0].role is Role.OPERAND:
        return "there is no kernel for it with integer weights and float activations"
    for _, role, tensor in spec.with_roles(op):
        if not tensor.is_constant and role is Role.WEIGHTS:
            return "its weights are computed at run time"
        if tensor.sparsity:
            return "it reads sparse weights directly"
        if is_static and role is Role.BIAS and not tensor.is_constant:
            return "its bias is computed at run time"
    if is_static and spec.recurrent and (why := _unquantizable_recurrent(op)):
        return why
    if is_static and any(tensor.is_variable for tensor in data_inputs(op).values()):
        return "it reads a state tensor"
    if is_static and not weights and spec.position(Role.WEIGHTS) is not None:
        return "its weights are empty, or not float32"
    return None


def _unquantizable_recurrent(op: Operator) -> str | None:
    states = states_of(op)
    if not all(t and t.is_variable and t.readers == [op] and not t.is_constant for t in states):
        return "its state is not in variable tensors of its own"
    if len({*states}) < len(states):
        return "its two states are one tensor"
    if not all(t.is_constant and t.size for t in op.operands[1:] if t not in states):
        return "its biases or normalization weights are empty, or computed at run time"
    return None if all(t.is_float for t in op.operands) else "some of its weights are not float32"


def _forms(
    dtypes: tuple[DType, ...], asked: Granularity | None
) -> list[tuple[DType, Granularity | None]]:
    granularities: list[Granularity | None] = [asked, "channel", "tensor"] if asked else [None]
    # Fewer than 8 bits with a single scale lose too much, so a wider type comes first.
    return sorted(
        product(dtypes, dict.fromkeys(granularities)),
        key=lambda form: form[0].bits < 8 and form[1] == "tensor" != asked,
    )
