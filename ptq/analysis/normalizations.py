"""Finds normalizations, such as layer norms and RMS norms, however they are spelled.

Each divides by the root of a sum of squares.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ptq.analysis.bounds import activations_of, singular_input
from ptq.graph import Operator, Tensor

_REDUCTIONS = ("MEAN", "SUM")
_ROOTS = ("RSQRT", "SQRT")
_ARITHMETIC = ("ADD", "SUB", "MUL")
_STREAM = (*_REDUCTIONS, *_ARITHMETIC, "DIV", "NEG", "RESHAPE")
_PARTS = (*_STREAM, *_ROOTS, "MAXIMUM", "RELU")
_AFTER_SQUARES = (*_REDUCTIONS, "ADD", "MUL", "DIV", "SQRT", "RESHAPE", "MAXIMUM")


class Normalization(NamedTuple):
    input: Tensor
    ops: list[Operator]
    """All operators that compute from the input alone, by arithmetic."""
    roots: dict[Operator, Operator]
    """For each SQRT or RSQRT, the MEAN or SUM of the squares before it."""


def find_normalizations(operators: Sequence[Operator]) -> Iterator[Normalization]:
    """The normalizations among the operators, one for each input."""
    places = {op: place for place, op in enumerate(operators)}
    for tensor in dict.fromkeys(_origin(op.operands[0]) for op in operators if _sums_squares(op)):
        ops = sorted((op for op in _derived(tensor) if op in places), key=places.__getitem__)
        roots, last = {}, None
        for op in ops:
            last = op if _sums_squares(op) else last
            if last and op.kind in _ROOTS:
                roots[op] = last
        if roots:
            yield Normalization(tensor, ops, roots)


def normalized_stream(operators: Iterable[Operator]) -> list[Operator]:
    """Those of the operators that divide by squares, with all arithmetic connected to them."""
    found = list(dict.fromkeys(op for last in operators for op in _back_to_square(last)))
    seen = set(found)
    for member in found:
        activations = (
            t for t in member.operands + member.outputs if t.is_float and not t.is_constant
        )
        for op in (op for tensor in activations for op in (tensor.producer, *tensor.readers)):
            if op and op.kind in _STREAM and op not in seen:
                seen.add(op)
                found.append(op)
    return found


def is_square(op: Operator) -> bool:
    """Whether it squares something. Every POW counts, since its range grows as fast."""
    is_product = op.kind == "MUL" and len({*op.operands}) == 1
    return is_product or op.kind in ("SQUARED_DIFFERENCE", "SQUARE", "POW")


def _back_to_square(op: Operator) -> list[Operator]:
    """The chain from an operator with a singularity back to a square; empty if there is none."""
    tensor, chain = singular_input(op), [op]
    while tensor and (source := tensor.producer):
        chain.append(source)
        if is_square(source):
            return chain
        inputs = activations_of(source)
        tensor = inputs[0] if source.kind in _AFTER_SQUARES and len(inputs) == 1 else None
    return []


def _sums_squares(op: Operator) -> bool:
    source = op.operands[0].producer if op.kind in _REDUCTIONS else None
    return source is not None and is_square(source) and bool(activations_of(source))


def _origin(squares: Tensor) -> Tensor:
    """The values before they were centred, scaled for each token and squared."""
    tensor = squares
    while (op := tensor.producer) and (inputs := activations_of(op)):
        *rest, largest = sorted(inputs, key=lambda each: each.size)
        is_by_token = op.kind in _ARITHMETIC and rest and rest[0].size < largest.size
        if not (tensor is squares or is_by_token or op.kind == "RESHAPE"):
            break
        tensor = largest
    return tensor


def _derived(tensor: Tensor) -> list[Operator]:
    """The operators that compute from this tensor and constants alone."""
    found, known = [], set(tensors := [tensor])
    for each in tensors:
        for op in each.readers:
            is_new = (op.kind in _PARTS or is_square(op)) and op.outputs[0] not in known
            if is_new and known.issuperset(activations_of(op)):
                found.append(op)
                known.update(op.outputs)
                tensors += op.outputs
    return found
