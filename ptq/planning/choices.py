"""Gives each operator what its rule asks, or else the nearest thing that runs, with the reason."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product

from ptq.graph import DType, Model, Operator, Tensor
from ptq.ops import (
    FLOAT_PRECISION,
    Granularity,
    Mode,
    Precision,
    Role,
    Weights,
    data_inputs,
    data_outputs,
    precision_of,
    spec_of,
    weights_of,
)
from ptq.planning.constants import Constants
from ptq.planning.obstacles import obstacle
from ptq.recipe import Settings, Target
from ptq.transform.folding import is_folded, sparse_source, stored_bytes
from ptq.transform.legality import missing_kernel

_WIDTHS = (DType.INT2, DType.INT4, DType.INT8)
_MODES: dict[tuple[Mode, DType | None], tuple[Mode, ...]] = {
    ("weight_only", None): ("weight_only",),
    ("dynamic", None): ("dynamic", "weight_only"),
    ("static", DType.INT8): ("static", "dynamic", "weight_only"),
    # Dynamic kernels round their inputs to 8 bits, which is far from the 16 that were asked for.
    ("static", DType.INT16): ("static", "weight_only", "dynamic"),
}


@dataclass(eq=False, slots=True)
class Choice:
    op: Operator
    settings: Settings
    weights: list[Weights]
    asked: Precision
    got: Precision = FLOAT_PRECISION
    reasons: list[str] = field(default_factory=list)
    """Why it does not get what was asked."""
    is_kept: bool = False
    """It already has its precision in the given file, and stays as it is."""
    runs: bool = True
    """False if the target has no way at all to run it."""

    @property
    def is_static(self) -> bool:
        return self.got.mode == "static"

    @property
    def is_layer(self) -> bool:
        """It multiplies by constant weights."""
        return any(weights.input is not None for weights in self.weights)


class Chooser:
    def __init__(self, model: Model, target: Target, constants: Constants) -> None:
        self._constants = constants
        self.refusal = cache(target.refusal)
        folded = filter(is_folded, model.operators)
        self.widened = {op.outputs[0] for op in folded if missing_kernel(op, self.refusal)}
        called = {entry.subgraph for entry in model.entries}
        self._hidden = {op for g in model.subgraphs if g not in called for op in g.operators}

    def choose(self, settings: dict[Operator, Settings]) -> dict[Operator, Choice]:
        """A choice for each operator that has to do with floats."""
        choices = {}
        for op, rule in settings.items():
            if any(t.is_float for t in op.operands + op.outputs) and not is_folded(op):
                weights = [each for each in weights_of(op) if each.tensor.is_float]
                choices[op] = Choice(op, rule, weights, _asked(op, rule, weights))
                self.settle(choices[op])
            elif not is_folded(op) and (why := missing_kernel(op, self.refusal)):
                choices[op] = Choice(op, rule, [], FLOAT_PRECISION, reasons=[why], runs=False)
        self._store_tables_once(list(choices.values()))
        return choices

    def settle(self, choice: Choice, not_static_because: str | None = None) -> None:
        """Takes the first candidate that nothing stands against."""
        choice.reasons, choice.runs = [], True
        last_mode = None
        for candidate in _candidates(choice.asked, choice.weights):
            if not_static_because and candidate.mode == "static":
                why: str | None = not_static_because
            else:
                why = self._against(choice, candidate)
            if why is None:
                choice.got = candidate
                break
            # One reason for each mode that is given up says enough.
            if candidate.mode != last_mode and why not in choice.reasons:
                choice.reasons.append(why)
            last_mode = candidate.mode
        else:
            choice.got, choice.runs = FLOAT_PRECISION, False
        if choice.got != choice.asked and not choice.reasons:
            choice.reasons.append("it copies rows of 8 bits, which its readers widen")
        if choice.got.mode == "weight_only":
            self._keep_if_smaller(choice)

    def _against(self, choice: Choice, precision: Precision) -> str | None:
        op = choice.op
        if precision.mode == "static" and op in self._hidden and _has_activations(op):
            return "values inside a loop, a branch or a composite cannot be calibrated"
        why = obstacle(op, choice.weights, precision, self._constants)
        return why or self.target_refusal(choice, precision)

    def target_refusal(self, choice: Choice, precision: Precision) -> str | None:
        """To leave static mode, an operator also needs a DEQUANTIZE in front of it."""
        why, asked = self.refusal(choice.op.kind, precision), choice.asked
        if why is None and asked.mode == "static" and precision.mode != "static":
            return self.refusal("DEQUANTIZE", Precision("static", activations=asked.activations))
        return why

    def keep_sparse(self, choices: Iterable[Choice]) -> set[Tensor]:
        """For a model that would grow: the weights that can be both sparse and quantized.

        Only static int8 convolutions read those rightly, so other layers stay as they are.
        """
        tensors = set()
        for choice in choices:
            sparse = {w.tensor for w in choice.weights if sparse_source(w.tensor)}
            is_plain = (
                choice.got.weights is DType.INT8 and choice.settings.weights.rounding == "nearest"
            )
            if not sparse or self.refusal("DENSIFY", Precision("static", activations=DType.INT8)):
                continue
            if choice.is_static and is_plain and choice.op.kind == "CONV_2D":
                tensors |= sparse
            else:
                self._keep_if_smaller(choice)
        return tensors

    def _keep_if_smaller(self, choice: Choice) -> None:
        narrow, tensors = choice.got.weights, [weights.tensor for weights in choice.weights]
        if missing_kernel(choice.op, self.refusal) or self.widened.intersection(tensors):
            return
        if narrow and all(t.producer and stored_bytes(t) <= narrow.nbytes(t.size) for t in tensors):
            choice.got, choice.is_kept = precision_of(choice.op), True
            if choice.got != choice.asked:
                choice.reasons = ["its weights already take less room as they are"]

    def _store_tables_once(self, choices: list[Choice]) -> None:
        """A table that is also a layer's weights follows the layer, to share its copy."""
        layers = {w.tensor.buffer: c for c in choices if c.is_layer for w in c.weights}
        for choice in choices:
            if choice.is_static and choice.weights and choice.weights[0].is_lookup:
                layer = layers.get(choice.weights[0].tensor.buffer)
                if layer is None or layer.got.granularity in (None, choice.got.granularity):
                    continue
                for mode in ("dynamic", "weight_only"):
                    shared = layer.got._replace(mode=mode, activations=None)
                    if self._against(choice, shared) is None:
                        choice.got = shared
                        choice.settings = replace(choice.settings, weights=layer.settings.weights)
                        choice.reasons = [f"it shares its table with operator #{layer.op.number}"]
                        break


def _has_activations(op: Operator) -> bool:
    return bool(data_outputs(op)) or any(not t.is_constant for t in data_inputs(op).values())


def _asked(op: Operator, settings: Settings, weights: list[Weights]) -> Precision:
    is_static = settings.mode == "static"
    activations = DType(settings.activations.dtype) if is_static else None
    # To a static kernel, cargo is data like any other.
    is_data = is_static and spec_of(op).int8 and all(w.role is Role.CARGO for w in weights)
    if settings.mode != "float" and weights and not is_data:
        dtype = DType(settings.weights.dtype)
        granularity = settings.weights.granularity if dtype.is_integer else None
        return Precision(settings.mode, dtype, granularity, activations)
    return Precision("static", activations=activations) if is_static else FLOAT_PRECISION


def _candidates(asked: Precision, weights: list[Weights]) -> Iterator[Precision]:
    """Nearest first: a coarser granularity, a wider type, float compute, float."""
    if asked.mode == "static" and asked.weights is None:
        yield asked
        yield asked._replace(activations=DType.INT16)
    elif asked.weights is not None:
        dtypes = _WIDTHS[_WIDTHS.index(asked.weights) :] if asked.granularity else (asked.weights,)
        # A static lookup copies the table's own 8 bits; readers convert the rows as they need.
        activations = DType.INT8 if weights[0].is_lookup else asked.activations
        # Fewer than 8 bits with a single scale lose too much, so a wider type comes first.
        forms = sorted(
            product(dtypes, _granularities(asked.granularity)),
            key=lambda form: form[0].bits < 8 and form[1] == "tensor" != asked.granularity,
        )
        for mode, (dtype, granularity) in product(_MODES[asked.mode, asked.activations], forms):
            yield Precision(mode, dtype, granularity, activations if mode == "static" else None)
    yield FLOAT_PRECISION
    if asked.activations is DType.INT16:  # For targets without float.
        yield from _candidates(asked._replace(activations=DType.INT8), weights)


def _granularities(asked: Granularity | None) -> tuple[Granularity | None, ...]:
    if asked is None:
        return (None,)
    return tuple(dict.fromkeys([asked, "channel", "tensor"]))
