"""The choice as an integer program.

A binary variable stands for each option of a unit. Further variables say that a tensor is converted
to a type, or rounded to one; both follow from what its producer and its readers choose.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from math import inf
from typing import Any, NamedTuple

import numpy as np

from ptq.graph import Array, DType, Operator, Tensor
from ptq.isolation import isolated
from ptq.tuning.costs import constant_bytes, conversion_bytes, work
from ptq.tuning.effects import Effects, origin
from ptq.tuning.space import Selection, Space, activations

TOLLS = {DType.INT8: 0, DType.INT16: 0.05, DType.FLOAT32: 0.2}
"""Wide activations cost time and memory, but hardly any bytes. So that they are used only where
they help, a model that has them throughout counts as larger by this share."""
NOISE_PER_TOLL = 4
"""Where the size is given, it counts as noisier instead: by this many times that share."""
_LEAST_NOISE = 1e-14


class Estimate(NamedTuple):
    nbytes: float
    noise: float
    toll: float


class Program:
    def __init__(self, space: Space, effects: Effects) -> None:
        self._costs: list[Estimate] = []
        self._units: list[list[int]] = []
        self._floors: list[tuple[int, list[int], list[int]]] = []
        """A variable that is at least the sum of some variables, less that of others."""
        self._uses: dict[tuple[object, DType], list[int]] = defaultdict(list)
        """The variables under which an operator, or an end of the model, has a type."""
        self._add_options(space, effects)
        self._binaries = len(self._costs)
        self._add_tensors(space, effects)
        self._bytes, self._noise, self._toll = np.array(self._costs, np.float64).T
        self.start: Selection = (0,) * len(space.units)
        self._size = max(self.estimate(self.start).nbytes, 1)

    def estimate(self, selection: Selection) -> Estimate:
        values = np.zeros(len(self._costs))
        values[[unit[n] for unit, n in zip(self._units, (*selection, 0), strict=True)]] = 1
        for variable, plus, minus in self._floors:
            values[variable] = max(values[variable], values[plus].sum() - values[minus].sum())
        noise = max(values @ self._noise, _LEAST_NOISE)
        return Estimate(float(values @ self._bytes), float(noise), float(values @ self._toll))

    def smallest(self, toll: float = 1) -> Selection:
        return self._solve(self._bytes / self._size + toll * self._toll) or self.start

    def smallest_within(self, noise: float) -> Selection | None:
        return self._solve(self._bytes / self._size + self._toll, self._noise / noise)

    def most_exact(self, nbytes: float = inf, toll: float = 1) -> Selection | None:
        """The toll is weighed against the solution's noise, so this repeats until that rests."""
        others = toll * NOISE_PER_TOLL * self._toll + 0.01 * self._bytes / self._size
        selection, noise = None, self.estimate(self.start).noise
        for _ in range(8):
            selection = self._solve(self._noise / noise + others, self._bytes / max(nbytes, 1))
            if selection is None:
                break
            before, noise = noise, self.estimate(selection).noise
            if 0.8 < noise / before < 1.25:
                break
        return selection

    def _variable(self, nbytes: float = 0, noise: float = 0, toll: float = 0) -> int:
        self._costs.append(Estimate(nbytes, noise, toll))
        return len(self._costs) - 1

    def _add_options(self, space: Space, effects: Effects) -> None:
        works = {op: work(op) for unit in space.units for op in unit.ops}
        total = max(sum(works.values()), 1)
        # Half by count, or light operators would leave the integers for next to no gain.
        shares = {op: (amount / total + 1 / len(works)) / 2 for op, amount in works.items()}
        for unit in space.units:
            self._units.append([])
            for option in unit.options:
                stored: dict[object, int] = {}
                types: dict[Operator, DType] = {}
                for op, precision in zip(unit.ops, option, strict=True):
                    stored |= constant_bytes(op, precision, space.job.target)
                    types[op] = precision.activations or DType.FLOAT32
                toll = sum(shares[op] * TOLLS[dtype] for op, dtype in types.items())
                noise = effects.of_weights(unit, option)
                self._units[-1].append(
                    variable := self._variable(sum(stored.values()), noise, toll)
                )
                for op, dtype in types.items():
                    self._uses[op, dtype].append(variable)
        # The model's inputs and outputs are one more unit, which has no choice.
        self._units.append([always := self._variable()])
        for end, dtype in (("inputs", space.job.inputs), ("outputs", space.job.outputs)):
            self._uses[end, DType.INT8 if dtype is DType.UINT8 else dtype].append(always)

    def _add_tensors(self, space: Space, effects: Effects) -> None:
        users: dict[Tensor, list[object]] = defaultdict(list)
        for op in (op for unit in space.units for op in unit.ops):
            for tensor in activations(op):
                users[tensor].append(op)
        for entry in space.model.entries:
            for tensor in users.keys() & entry.outputs.values():
                users[tensor].append("outputs")
        rounded: dict[tuple[Tensor, DType], int] = {}
        for tensor, ops in users.items():
            writer = tensor.producer or "inputs"
            for dtype in TOLLS:
                converted = self._variable(conversion_bytes(tensor))
                if (key := (origin(tensor), dtype)) not in rounded:
                    rounded[key] = self._variable(noise=effects.of_activation(*key))
                for user in dict.fromkeys([writer, *ops]):
                    if uses := self._uses[user, dtype]:
                        self._floors.append((rounded[key], uses, []))
                        if user is not writer:
                            self._floors.append((converted, uses, self._uses[writer, dtype]))

    def _solve(self, objective: Array, load: Array | None = None) -> Selection | None:
        """The least objective with a load of at most 1, or None if there is none."""
        rows: list[tuple[dict[int, float], float, float]] = [
            (dict.fromkeys(unit, 1), 1, 1) for unit in self._units
        ]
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


def _optimum(
    objective: Array, rows: list[tuple[dict[int, float], float, float]], binaries: int
) -> Iterator[Any]:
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
