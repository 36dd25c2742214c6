"""Finds normalizations, such as layer norms and RMS norms, however they are spelled.

Each divides by the root of a sum of squares.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ptq.analysis.bounds import activations_of, singular_input
from ptq.analysis.probing import REDUCTIONS, probed, scalar
from ptq.graph import Operator, Tensor
from ptq.ops.geometry import reduced_axes

_ROOTS = ("RSQRT", "SQRT")
_ARITHMETIC = ("ADD", "SUB", "MUL")
_STREAM = (*REDUCTIONS, *_ARITHMETIC, "DIV", "NEG", "RESHAPE")
_PARTS = (*_STREAM, *_ROOTS, "MAXIMUM", "RELU")
_AFTER_SQUARES = (*REDUCTIONS, "ADD", "MUL", "DIV", "SQRT", "RESHAPE", "MAXIMUM")


class Normalization(NamedTuple):
    input: Tensor
    ops: list[Operator]
    """All operators that compute from the input alone, by arithmetic."""
    roots: dict[Operator, Operator]
    """For each SQRT or RSQRT, the MEAN or SUM of the squares before it."""


class Variance(NamedTuple):
    """The input of an RSQRT, as gain * (mean(values ** 2) + epsilon)."""

    root: Operator
    squares: Tensor
    values: Tensor
    axes: tuple[int, ...]
    needs_centring: bool
    gain: float
    epsilon: float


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
        tensors = [t for t in member.operands + member.outputs if t.is_float and not t.is_constant]
        for op in (op for tensor in tensors for op in (tensor.producer, *tensor.readers)):
            if op and op.kind in _STREAM and op not in seen:
                seen.add(op)
                found.append(op)
    return found


def variance_of(root: Operator) -> Variance | None:
    """The formula of a root's input, if that is a variance which nothing else reads."""
    found = (_probed_variance(root, each) for each in _reductions(root.operands[0]))
    return next(filter(None, found), None)


def follows_mean(tensor: Tensor) -> bool:
    """Whether it is a MEAN or SUM after scaling and shifting, as the input of a norm's root is."""
    source = tensor.producer
    while source and source.kind in (*_ARITHMETIC, "MAXIMUM", "RESHAPE"):
        source = next((t.producer for t in source.operands if not t.is_constant), None)
    return source is not None and source.kind in REDUCTIONS


def is_row_statistic(op: Operator) -> bool:
    """Whether it takes the mean of each row, or squares of which only that mean is taken."""
    if _sums_rows(op):
        return True
    if op.kind == "SQUARED_DIFFERENCE":
        squares = any(tensor.shape[-1:] in ((), (1,)) for tensor in op.operands)
    else:
        squares = _is_exact_square(op) and op.fused == "NONE"
    readers = op.outputs[0].readers if squares else []
    return bool(readers) and all(map(_sums_rows, readers))


def is_centred_square(op: Operator) -> bool:
    """Whether it is the SQUARED_DIFFERENCE from a mean, of which a variance is made."""
    is_centred = op.kind == "SQUARED_DIFFERENCE" and len({t.size for t in op.operands}) > 1
    return is_centred and any(reader.kind in REDUCTIONS for reader in op.outputs[0].readers)


def is_square(op: Operator) -> bool:
    """Whether it squares something. Every POW counts, since its range grows as fast."""
    return op.kind in ("SQUARED_DIFFERENCE", "POW") or _is_exact_square(op)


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
    source = op.operands[0].producer if op.kind in REDUCTIONS else None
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


def _reductions(tensor: Tensor, depth: int = 8) -> Iterator[Operator]:
    """Yields the reductions behind a tensor whose results nothing else reads."""
    if (op := tensor.producer) is None or len(tensor.readers) > 1:
        return
    if op.kind in REDUCTIONS:
        yield op
    elif depth:
        for each in op.operands:
            yield from _reductions(each, depth - 1)


def _probed_variance(root: Operator, reduction: Operator) -> Variance | None:
    squares, axes = reduction.operands[0], tuple(reduced_axes(reduction))
    if not (axes and (op := squares.producer) and _is_exact_square(op)):
        return None
    values = op.operands[0]
    noise = np.random.default_rng(0).normal(1, 1, values.shape)
    zero, found = (probed(root.operands[0], values, each) for each in (0 * noise, noise))
    if zero is None or found is None:
        return None
    for needs_centring, means in enumerate([np.mean(noise**2, axes), np.var(noise, axes)]):
        gains = (
            (found - zero).ravel() / np.ravel(means) if found.size == means.size else -np.ones(1)
        )
        if (gain := gains[0]) > 0 and np.allclose(gains, gain, 1e-6, 0) and zero.min() >= 0:
            epsilon = zero.min() / gain
            return Variance(root, squares, values, axes, bool(needs_centring), gain, epsilon)
    return None


def _is_exact_square(op: Operator) -> bool:
    is_product = op.kind == "MUL" and len({*op.operands}) == 1
    return is_product or op.kind == "SQUARE" or (op.kind == "POW" and scalar(op.operands[1]) == 2)


def _sums_rows(op: Operator) -> bool:
    return op.kind in REDUCTIONS and len(op.operands[0].shape) - 1 in reduced_axes(op)
