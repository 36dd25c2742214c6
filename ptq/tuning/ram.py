"""A bound on the arena, as further rows of the integer program.

Each row adds up what lives at one step. The planner also leaves gaps, which no such sum foresees.
So each solution is planned for real, and where it does not fit, its fullest steps get less room.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from math import inf
from typing import NamedTuple

import numpy as np

from ptq.errors import CheckError, Error
from ptq.export.firmware.arena import Lifetimes
from ptq.export.firmware.builds import KERNEL_LIBRARIES
from ptq.export.firmware.footprint import Footprint, IntegerIO
from ptq.export.firmware.kernels import operand
from ptq.graph import Array, DType, Form, Operator, Tensor
from ptq.planning.choose import Choice
from ptq.targets import Target
from ptq.tuning.program import ACTIVATION_TYPES, Program, Row
from ptq.tuning.sensitivity import Sensitivity
from ptq.tuning.space import Option, Selection, Space, activations

_ROUNDS = 12
_CONVERSION_BYTES = 120
"""The interpreter's records of one more operator and tensor."""

Terms = dict[int, float]
"""Bytes for each variable."""


class OutOfRam(CheckError):
    """Not even the leanest model fits."""


def require_arena(target: Target) -> None:
    if target.compiler:
        raise Error(
            f"on {target.name}, {target.compiler} decides the arena, so --max-ram cannot bound it; "
            f"tune to another goal, and give {target.compiler} the limit"
        )
    if not target.microcontroller:
        raise Error(
            f"--max-ram bounds the arena of TFLite Micro, and {target.name} is no microcontroller; "
            "use --target tflite-micro, or a target that extends it"
        )


class RamLimit(NamedTuple):
    nbytes: int
    arena: Callable[[Selection], int]
    leanest: Selection
    """A selection that is known to fit."""

    @classmethod
    def checked(
        cls, nbytes: int, space: Space, footprint: Callable[[Selection], Footprint]
    ) -> RamLimit:
        def arena(selection: Selection) -> int:
            return footprint(selection).arena_bytes or 0

        narrowest = _narrowest(space)
        # In a tiny model, conversions and the tables of integer kernels outweigh the activations.
        leanest = min(narrowest, space.unchanged, space.widest, key=arena)
        if arena(leanest) > nbytes:
            least, io = footprint(leanest), footprint(narrowest).integer_io
            peak = f", with its peak at {least.arena_peak}" if least.arena_peak else ""
            raise OutOfRam(
                f"no model has an arena of at most {nbytes:,} bytes; the leanest needs "
                f"{least.arena_bytes:,}{peak}. {_fix(nbytes, space, io)}"
            )
        return cls(nbytes, arena, leanest)


class RamProgram(Program):
    """All its solutions fit the arena."""

    def __init__(self, space: Space, sensitivity: Sensitivity, limit: RamLimit) -> None:
        self._limit = limit
        super().__init__(space, sensitivity)
        self.fallback = limit.leanest
        self._tail: Terms = dict.fromkeys(self._conversions.values(), _CONVERSION_BYTES)
        self._steps = list(self._loads(space))
        self._least = self._sums(limit.leanest)
        self._room = np.maximum(self._least, limit.nbytes)

    def _solve(self, objective: Array, load: Array | None = None) -> Selection | None:
        for _ in range(_ROUNDS):
            if (selection := super()._solve(objective, load)) is None:
                break
            if (excess := self._limit.arena(selection) - self._limit.nbytes) <= 0:
                return selection
            sums = self._sums(selection)
            if not (has_grown := sums > self._least).any():
                break
            top = sums[has_grown].max()
            # Gaps come and go in jumps, so a little less may save the whole excess.
            room = top - min(excess, self._limit.nbytes / 10)
            tight = has_grown & (sums > room)
            self._room[tight] = np.maximum(self._least[tight], room)
        return None

    def _limits(self) -> list[Row]:
        """One row for each step. The arena's tail is one variable, which keeps the rows short."""
        whole = self._limit.nbytes

        def row(terms: Terms, most: float) -> Row:
            return {v: 1e3 * count / whole for v, count in terms.items()}, -inf, 1e3 * most / whole

        tail, rooms = self._tail_variable, zip(self._steps, self._room + 0.5, strict=True)
        steps = [row(terms | {tail: whole}, room) for terms, room in rooms]
        return [row(self._tail | {tail: -whole}, 0), *steps]

    def _add_tensors(self, space: Space, sensitivity: Sensitivity) -> None:
        super()._add_tensors(space, sensitivity)
        self._tail_variable = self._variable()

    def _sums(self, selection: Selection) -> Array:
        values = self._values(selection)
        tail, *steps = (
            sum(values[v] * n for v, n in terms.items()) for terms in (self._tail, *self._steps)
        )
        return tail + np.array(steps, np.float64)

    def _loads(self, space: Space) -> Iterator[Terms]:
        """Yields the live bytes before and while each operator runs, and after the last one."""
        own: dict[Operator, Terms] = defaultdict(dict)
        for unit, variables in zip(space.units, self._units, strict=False):
            for option, variable in zip(unit.options, variables, strict=True):
                needs = [_needs(choice, space.job.target) for choice in option]
                self._tail[variable] = sum(tables for _, tables in needs)
                for choice, (running, _) in zip(option, needs, strict=True):
                    own[choice.op][variable] = running
        lifetimes = Lifetimes(space.model, {})
        live: dict[int, list[Tensor]] = defaultdict(list)
        for tensor, block in lifetimes.tensors.items():
            for step in () if tensor.is_constant else range(block.first, block.last + 1):
                live[step].append(tensor)
        for step, op in enumerate(lifetimes.steps):
            if op in own:
                used = activations(op)
                yield self._load([t for t in live[step] if t not in op.outputs], op.operands)
                yield self._load([t for t in live[step] if t not in used], [], own[op])
        outputs = space.model.subgraphs[0].outputs
        yield self._load(outputs, outputs)

    def _load(self, held: list[Tensor], converted: list[Tensor], own: Terms | None = None) -> Terms:
        terms: Terms = defaultdict(float, own or {})
        for dtype in ACTIVATION_TYPES:
            for tensor in (tensor for tensor in held if tensor.is_float):
                for variable in self._uses.get((tensor.producer or "inputs", dtype), ()):
                    terms[variable] += dtype.nbytes(tensor.size)
            for tensor in dict.fromkeys(converted):
                if (conversion := self._conversions.get((tensor, dtype))) is not None:
                    terms[conversion] += dtype.nbytes(tensor.size)
        return terms


def _narrowest(space: Space) -> Selection:
    """Each unit's leanest option. Narrow activations come first, so that none are converted."""

    def own_bytes(option: Option) -> tuple[int, int]:
        bits = max((choice.got.activations or DType.FLOAT32).bits for choice in option)
        return bits, sum(sum(_needs(choice, space.job.target)) for choice in option)

    return tuple(unit.options.index(min(unit.options, key=own_bytes)) for unit in space.units)


def _needs(choice: Choice, target: Target) -> tuple[int, int]:
    """The bytes of the arena that an operator takes while it runs, and those that it keeps."""
    op, got = choice.op, choice.got
    dtype = got.activations or DType.FLOAT32
    forms = dict.fromkeys(activations(op), Form(dtype))
    running = sum(dtype.nbytes(tensor.size) for tensor in forms)
    tables = dtype.nbytes(operand(op, 1).size) * (op.kind == "ASSIGN_VARIABLE")
    for weights in choice.weights if got.weights else ():
        assert got.weights is not None
        if got.mode == "weight_only":
            running += DType.FLOAT32.nbytes(weights.tensor.size)
            tables += _CONVERSION_BYTES
        else:
            scales = weights.channels if got.granularity == "channel" else 1
            forms[weights.tensor] = Form(got.weights, np.ones(scales, np.float32))
    retyped = {tensor: replace(tensor, form=form) for tensor, form in forms.items()}
    inputs = [tensor and retyped.get(tensor, tensor) for tensor in op.inputs]
    planned = op.rewired(inputs, [retyped.get(tensor, tensor) for tensor in op.outputs])
    needs = [build.needs_of(planned) for build in KERNEL_LIBRARIES[target.kernel_library].builds]
    scratch, kept = max(sum(n.scratch) for n in needs), max(sum(n.tables) for n in needs)
    return running + scratch, tables + kept


def _fix(nbytes: int, space: Space, io: IntegerIO | None) -> str:
    if io and io.arena_bytes <= nbytes:
        return f"Add --io {io.dtype}, with which {io.arena_bytes:,} are enough"
    if io:
        return f"With --io {io.dtype} it still needs {io.arena_bytes:,}, so allow more"
    options = (unit.options[n] for unit, n in zip(space.units, _narrowest(space), strict=True))
    if any(choice.is_static for option in options for choice in option):
        return "Allow more, or give the model smaller activations"
    return "Only static mode saves RAM, so start from a recipe such as int8-static"
