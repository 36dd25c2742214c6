"""The choice of precisions as an integer program, and what each operator is estimated to cost.

A binary variable stands for each option of a unit. Further variables say that a tensor is converted
to a type, or that it is rounded to int8; both follow from what the units around it choose.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from math import inf
from typing import Any, NamedTuple

import numpy as np

from ptq.graph import Array, DType, Operator, Tensor
from ptq.isolation import isolated
from ptq.ops import Precision, data_inputs, spec_of, weights_of
from ptq.ops.weights import multiplications
from ptq.planning.choose import Choice
from ptq.planning.job import Job
from ptq.targets import Status, Target
from ptq.tuning.sensitivity import Sensitivity
from ptq.tuning.space import Selection, Space, activations, weight_bits

ACTIVATION_TYPES = (DType.INT8, DType.INT16, DType.FLOAT32)
NOISE_PER_SLOWDOWN = 4
"""Where the size is given, a slower model counts as noisier: by this many times its slowdown."""

# A slowdown is the share by which a slower model counts as larger. Wide activations cost time and
# memory but hardly any bytes, so without it they would be used where they do not help.
_SLOWDOWNS = {DType.INT8: 0, DType.INT16: 0.05, DType.FLOAT32: 0.2}
_DYNAMIC = 0.1
_SLOW_KERNEL = 4
_SLOW_WEIGHTS = 0.15
"""Narrow weights that the target calls slow, which take up to twice the time of int8."""
_CHANGED_LAYER = 1
_CONVERSIONS = 0.04
"""The slowdown of converting every tensor."""

_SCALE_BYTES = 4
_CONVERSION_BYTES = 128
"""What one more operator and tensor add to the file, without the tensor's name."""
_LEAST_NOISE = 1e-14

Row = tuple[dict[int, float], float, float]
"""A constraint: factors for some variables, and the least and the most that their sum may be."""


class Estimate(NamedTuple):
    nbytes: float
    noise: float
    slowdown: float


class Program:
    def __init__(self, space: Space, sensitivity: Sensitivity, *, is_repair: bool = False) -> None:
        """A repair gains nothing by saving bytes, and pays for each layer that it changes."""
        self._is_repair = is_repair
        self._costs: list[Estimate] = []
        self._units: list[list[int]] = []
        self._floors: list[tuple[int, list[int], list[int]]] = []
        """A variable that is at least the sum of some variables, less that of others."""
        self._uses: dict[tuple[object, DType], list[int]] = defaultdict(list)
        """The variables under which an operator, or the model's inputs or outputs, has a type."""
        self._add_options(space, sensitivity)
        self._conversions: dict[tuple[Tensor, DType], int] = {}
        self._binaries = len(self._costs)
        self._forbidden: list[int] = []
        self._add_tensors(space, sensitivity)
        self._bytes, self._noise, self._slowdown = np.array(self._costs, np.float64).T
        self.start = space.unchanged
        self.fallback = self.start
        """What to take where the program has no solution."""
        self._size = max(self.estimate(self.start).nbytes, 1)

    def forbid(self, unit: int, option: int) -> None:
        self._forbidden.append(self._units[unit][option])

    def estimate(self, selection: Selection) -> Estimate:
        values = self._values(selection)
        noise = max(values @ self._noise, _LEAST_NOISE)
        return Estimate(float(values @ self._bytes), float(noise), float(values @ self._slowdown))

    def smallest(self, haste: float = 1) -> Selection:
        """The cheapest selection at any noise. `haste` is the weight of speed beside size."""
        return self._solve(self._bytes / self._size + haste * self._slowdown) or self.fallback

    def smallest_within(self, noise: float) -> Selection | None:
        return self._solve(self._bytes / self._size + self._slowdown, self._noise / noise)

    def most_exact(self, nbytes: float = inf, haste: float = 1) -> Selection | None:
        """The least noise in `nbytes`. Slowdown is relative to that noise, so this iterates."""
        others = haste * NOISE_PER_SLOWDOWN * self._slowdown + 0.01 * self._bytes / self._size
        selection, noise = None, self.estimate(self.start).noise
        for _ in range(8):
            selection = self._solve(self._noise / noise + others, self._bytes / max(nbytes, 1))
            if selection is None:
                break
            before, noise = noise, self.estimate(selection).noise
            if 0.8 < noise / before < 1.25:
                break
        return selection

    def _values(self, selection: Selection) -> Array:
        values = np.zeros(len(self._costs))
        values[[unit[n] for unit, n in zip(self._units, (*selection, 0), strict=True)]] = 1
        for variable, plus, minus in self._floors:
            values[variable] = max(values[variable], values[plus].sum() - values[minus].sum())
        return values

    def _variable(self, nbytes: float = 0, noise: float = 0, slowdown: float = 0) -> int:
        self._costs.append(Estimate(nbytes, noise, slowdown))
        return len(self._costs) - 1

    def _add_options(self, space: Space, sensitivity: Sensitivity) -> None:
        shares, job = _shares(space), space.job
        for unit in space.units:
            self._units.append([])
            for option in unit.options:
                stored: dict[object, int] = {}
                slower = 0.0
                for old, new in zip(unit.options[0], option, strict=True):
                    stored |= _constant_bytes(new.op, new.got, job.target)
                    target = None if _is_deliberate(old, new, job) else job.target
                    slower += shares[new.op] * _slowdown_of(new.op, new.got, target)
                    slower += shares[new.op] * _SLOW_WEIGHTS * _narrows_slowly(old, new, job.target)
                is_int8 = any(choice.got.activations is DType.INT8 for choice in option)
                noise = (sensitivity.of_weights if is_int8 else sensitivity.of)(unit, option)
                nbytes = sum(stored.values())
                if self._is_repair and self._units[-1]:
                    first = self._costs[self._units[-1][0]]
                    nbytes = max(nbytes, int(first.nbytes))
                    if any(choice.is_layer for choice in option):
                        slower += _CHANGED_LAYER * sum(shares[op] for op in unit.ops)
                variable = self._variable(nbytes, noise, slower)
                self._units[-1].append(variable)
                if is_int8:
                    self._uses[unit, DType.INT8].append(variable)
                for choice in option:
                    self._uses[choice.op, choice.got.activations or DType.FLOAT32].append(variable)
        # The model's inputs and outputs are one more unit, which has no choice.
        self._units.append([always := self._variable()])
        for side, dtype in (("inputs", space.job.inputs), ("outputs", space.job.outputs)):
            self._uses[side, DType.INT8 if dtype is DType.UINT8 else dtype].append(always)

    def _add_tensors(self, space: Space, sensitivity: Sensitivity) -> None:
        users: dict[Tensor, list[object]] = defaultdict(list)
        for op in (op for unit in space.units for op in unit.ops):
            for tensor in activations(op):
                users[tensor].append(op)
        for entry in space.model.entries:
            for tensor in users.keys() & entry.outputs.values():
                users[tensor].append("outputs")
        for tensor, ops in users.items():
            writer = tensor.producer or "inputs"
            for dtype in ACTIVATION_TYPES:
                readers = [self._uses[op, dtype] for op in dict.fromkeys(ops) if op is not writer]
                if any(readers):
                    converted = self._conversions[tensor, dtype] = (
                        self._variable(slowdown=_CONVERSIONS / len(users))
                        if self._is_repair
                        else self._variable(_conversion_bytes(tensor))
                    )
                    written = self._uses[writer, dtype]
                    self._floors += [(converted, uses, written) for uses in readers if uses]
        for units, noise in sensitivity.by_group():
            rounded = self._variable(noise=noise)
            self._floors += [(rounded, self._uses[unit, DType.INT8], []) for unit in units]

    def _limits(self) -> list[Row]:
        """Further constraints, which a subclass adds."""
        return []

    def _solve(self, objective: Array, load: Array | None = None) -> Selection | None:
        """The least objective with a load of at most 1, or None if there is none."""
        rows: list[Row] = [(dict.fromkeys(unit, 1), 1, 1) for unit in self._units]
        rows += self._limits()
        rows += [({variable: 1}, 0, 0) for variable in self._forbidden]
        for variable, plus, minus in self._floors:
            row = {each: (each in minus) - (each in plus) + 0.0 for each in plus + minus}
            rows.append((row | {variable: 1}, 0, inf))
        # Noise spans more orders of magnitude than a solver resolves.
        if load is not None:
            rows.append((dict(enumerate(np.minimum(load, 2) * 1e3)), -inf, 1e3))
        # In a child, because the solver writes to the standard output now and then.
        [values] = isolated(_optimum, np.minimum(objective, 1e4), rows, self._binaries)
        if values is None:
            return None
        return tuple(int(values[unit].argmax()) for unit in self._units[:-1])


def _slowdown_of(op: Operator, precision: Precision, target: Target | None) -> float:
    """Without a target, no kernel counts as slow."""
    if precision.mode == "static" and precision.weights:  # `_SLOW_WEIGHTS` covers narrower ones.
        precision = precision._replace(weights=DType.INT8)
    if target and target.check(op, precision).status is Status.SLOW:
        return _SLOW_KERNEL
    if precision.mode == "dynamic":
        return _DYNAMIC
    return _SLOWDOWNS[precision.activations or DType.FLOAT32]


def _narrows_slowly(old: Choice, new: Choice, target: Target) -> bool:
    """Whether a static layer gets fewer than 8 bits, with a kernel that the target calls slow."""
    narrows = new.is_static and weight_bits(new.got) < 8 <= weight_bits(old.got)
    return narrows and target.check(new.op, new.got).status is Status.SLOW


def _conversion_bytes(tensor: Tensor) -> int:
    return _CONVERSION_BYTES + len(tensor.name)


def _constant_bytes(op: Operator, precision: Precision, target: Target) -> dict[object, int]:
    """The bytes of an operator's constants, by buffer, since operators can share one."""
    data = precision.activations or DType.FLOAT32
    found: dict[object, int] = {
        tensor.buffer: data.nbytes(tensor.size)
        for tensor in [*data_inputs(op).values(), *(w.tensor for w in weights_of(op))]
        if tensor.is_constant
    }
    for weights in weights_of(op) if precision.weights else ():
        assert precision.weights is not None
        tensor, granularity = weights.tensor, precision.granularity
        blocks = 0
        if isinstance(granularity, int):
            blocks = DType.FLOAT16.nbytes(tensor.size // granularity)
        widening = _conversion_bytes(tensor) * (precision.mode == "weight_only")
        found[tensor.buffer] = precision.weights.nbytes(tensor.size) + blocks + widening
        # Signatures share a buffer, but each has a tensor of its own, which holds the scales.
        found[tensor] = _SCALE_BYTES * weights.channels * (granularity == "channel")
    if (position := spec_of(op).bias) is not None:
        channels = sum(weights.channels for weights in weights_of(op)[:1])
        is_static, has_bias = precision.mode == "static", op.input(position) is not None
        scales = _SCALE_BYTES * channels * (is_static and precision.granularity == "channel")
        values = target.bias_type(precision.activations).nbytes(channels)
        found[op] = values * (is_static or has_bias) + scales
    return found


def _is_deliberate(old: Choice, new: Choice, job: Job) -> bool:
    """Whether the user asked for this kernel, however slowly the target runs it."""
    if new.got == old.got and weight_bits(old.got) < 8:
        return True
    # int16 activations, or a model without any float, are meant for other hardware.
    is_for_a_chip = old.got.activations is DType.INT16 or job.wants_integers
    return is_for_a_chip and old.is_static and new.got.activations is old.got.activations


def _shares(space: Space) -> dict[Operator, float]:
    """Each operator's part in the model's time.

    Operator count and weights count too, or light operators would turn float for next to no gain.
    """
    choices = [choice for unit in space.units for choice in unit.options[0]]
    sizes = np.array(
        [(multiplications(c.op), 1, sum(w.tensor.size for w in c.weights)) for c in choices], float
    )
    shares = (sizes / np.maximum(sizes.sum(0), 1)).mean(1) if choices else []
    return {choice.op: float(share) for choice, share in zip(choices, shares, strict=True)}


def _optimum(objective: Array, rows: list[Row], binaries: int) -> Iterator[Any]:
    from scipy.optimize import Bounds, LinearConstraint, milp
    from scipy.sparse import coo_array

    terms, lows, highs = zip(*rows, strict=True)
    cells = [(i, j, value) for i, row in enumerate(terms) for j, value in row.items()]
    down, across, values = zip(*cells, strict=True)
    matrix = coo_array((values, (down, across)), (len(rows), len(objective)))
    yield milp(
        objective * 1e3,
        integrality=(np.arange(len(objective)) < binaries).astype(int),
        bounds=Bounds(0, 1),
        constraints=LinearConstraint(matrix, lows, highs),
        # A time limit would make the result depend on the machine.
        options={"mip_rel_gap": 1e-3, "node_limit": 2000},
    ).x
