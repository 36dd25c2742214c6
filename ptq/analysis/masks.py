"""Finds masks: values such as -1e9 that only mean "leave out", and so must not set a scale."""

from collections.abc import Collection, Iterable, Sequence
from typing import Protocol

from ptq.analysis.probing import scalar
from ptq.graph import DType, Model, Operator, Tensor
from ptq.ops.precision import unconverted
from ptq.ops.table import Scale, bias_of, data_inputs, data_outputs, spec_of

HUGE = 1e8
"""Nothing trained is this large, so such a value is a mask wherever it stands apart."""
DEEP = -512.0
"""Below this, a value is a mask on its way to SOFTMAX, or if it stands apart from all others."""
_SHALLOW = -50.0
"""Added to much narrower scores on their way to SOFTMAX, even this can only be meant to mask."""
_RESHAPES = ("RESHAPE", "EXPAND_DIMS", "SQUEEZE")


class KnownRange(Protocol):
    """What `find_masks` reads of a `Range`."""

    @property
    def limits(self) -> tuple[float, float]: ...

    @property
    def has_outliers(self) -> bool: ...


class KnownRanges(Protocol):
    """The ranges of tensors. One that the recipe has `stated` is never taken for a mask."""

    @property
    def stated(self) -> Collection[Tensor]: ...

    def of(self, tensor: Tensor) -> KnownRange | None: ...


def find_masks(operators: Sequence[Operator], ranges: KnownRanges) -> dict[Tensor, float]:
    """The tensors that hold masks, each with its most extreme one.

    The ranges show the masks that occurred. The graph shows where those of a constant can get
    to, even if no sample took them there.
    """
    found: dict[Tensor, float] = {}
    from_constants: dict[Tensor, float] = {}
    scores = before_softmax(operators)
    for op in operators:
        inputs, outputs = list(data_inputs(op).values()), data_outputs(op)
        bias = bias_of(op)
        inputs += [bias] if bias and bias.is_constant and bias.is_float else []
        for tensor in inputs + outputs:
            if tensor.is_float and tensor not in found and (seen := ranges.of(tensor)):
                if tensor.is_constant and _is_mask_constant(tensor, seen, ranges):
                    found[tensor] = from_constants[tensor] = _extreme(seen)
                # Masks are negative. Large positive values that stand apart may well be real.
                elif seen.has_outliers and (_extreme(seen) < 0 or _extreme(seen) >= HUGE):
                    found[tensor] = _extreme(seen)
        for tensor in inputs if _carries_masks(op) else [bias] if bias else []:
            if tensor in from_constants and not _absorbs(op, from_constants[tensor]):
                for output in outputs:
                    if output not in ranges.stated:
                        from_constants[output] = from_constants[tensor]
                        found.setdefault(output, from_constants[tensor])
        if op.kind == "ADD" and op.outputs[0] in scores and (depth := _shallow_mask(op, ranges)):
            found.setdefault(outputs[0], depth)
            from_constants.setdefault(outputs[0], depth)
    return found


def may_saturate(op: Operator, mask: float, masks: Collection[Tensor]) -> bool:
    """Whether the mask only has to lose comparisons, in this operator or in all its readers."""

    def is_lost_in(reader: Operator) -> bool:
        return _absorbs(reader, mask) and not any(tensor in masks for tensor in reader.outputs)

    if is_lost_in(op):
        return True
    has_real_values = any(tensor not in masks for tensor in data_inputs(op).values())
    readers = [reader for tensor in data_outputs(op) for reader in tensor.readers]
    is_copy = spec_of(op).scale is Scale.SAME and has_real_values
    return is_copy and bool(readers) and all(map(is_lost_in, readers))


def is_switch(tensor: Tensor) -> bool:
    """Whether it comes from inputs and conditions alone, as the 0 or 1 that scales a mask does."""
    if (op := tensor.producer) is None or tensor.is_constant or op.kind == "CAST":
        return True
    is_plain = spec_of(op).scale is Scale.SAME or op.kind in ("ADD", "SUB", "MUL")
    return is_plain and all(map(is_switch, data_inputs(op).values()))


def is_mask_cast(cast: Operator, model: Model) -> bool:
    """Whether the integers that it casts are a mask of attention, here or in another use."""
    source = cast.operands[0]
    if source.dtype not in (DType.INT32, DType.INT64):
        return False
    while source.producer and source.producer.kind in _RESHAPES:
        source = source.producer.operands[0]
    copies = [source]
    for tensor in copies:
        copies += [
            op.outputs[0]
            for op in tensor.readers
            if op.kind in _RESHAPES and op.operands[0] is tensor
        ]
    tests = (op for tensor in copies for op in tensor.readers if _is_cast_or_zero_test(op))
    scores = before_softmax(model.operators)
    return any(_masks_scores(each.outputs[0], scores) for each in tests)


def _is_cast_or_zero_test(op: Operator) -> bool:
    has_zero = any(each.is_constant and not each.stored().any() for each in op.operands[1:])
    return op.kind == "CAST" or (op.kind in ("EQUAL", "NOT_EQUAL") and has_zero)


def _masks_scores(switch: Tensor, scores: Collection[Tensor]) -> bool:
    """Whether it is scaled or selected by a huge constant, and then is among the `scores`."""
    tensors = [switch]
    for tensor in tensors:
        if tensor.dtype is DType.BOOL:  # Conditions are moved and combined first.
            results = (t for op in tensor.readers for t in op.outputs if t.dtype is DType.BOOL)
            tensors += [each for each in results if each not in tensors]
        for op in (op for op in tensor.readers if any(t in scores for t in op.outputs)):
            others = [each for each in op.operands if each.is_float and each is not tensor]
            if all(each.is_constant for each in others):
                is_huge = any(abs(scalar(each) or 0) >= -DEEP for each in others)
                if is_huge and op.kind in ("MUL", "SELECT", "SELECT_V2"):
                    return True
                tensors += op.outputs
    return False


def is_mask_fill(tensor: Tensor) -> bool:
    """Whether it is a constant whose values would all be masks before a SOFTMAX."""
    return tensor.is_constant and bool((tensor.real() <= DEEP).all())


def mask_inputs(model: Model) -> set[Tensor]:
    """The inputs that may hold minus infinity, since it would reach a SOFTMAX."""
    found: set[Tensor] = set()
    calls = [op for op in model.operators if op.callees]
    while True:
        grown = before_softmax(model.operators, found)
        for op in calls:
            for callee in (model.subgraphs[i] for i in op.callees):
                pairs = zip(op.operands[op.kind == "IF" :], callee.inputs, strict=False)
                grown.update(outer for outer, inner in pairs if inner in grown)
        if grown == found:
            return {t for entry in model.entries for t in entry.inputs.values() if t in found}
        found = grown


def before_softmax(operators: Sequence[Operator], known: Iterable[Tensor] = ()) -> set[Tensor]:
    """The tensors from which a mask would reach a SOFTMAX, or one of those `known`."""
    found = set(known)
    for op in reversed(operators):
        is_softmax = op.kind in ("SOFTMAX", "LOG_SOFTMAX")
        if is_softmax or (_carries_masks(op) and found.intersection(op.outputs)):
            found.update(map(unconverted, op.operands))
    return found


def _is_mask_constant(tensor: Tensor, seen: KnownRange, ranges: KnownRanges) -> bool:
    peak = abs(_extreme(seen))
    is_extreme = seen.limits[0] <= -HUGE or not peak < 1e30
    return tensor not in ranges.stated and (is_extreme or (seen.has_outliers and peak >= HUGE))


def _extreme(seen: KnownRange) -> float:
    return max(seen.limits, key=abs)


def _shallow_mask(op: Operator, ranges: KnownRanges) -> float | None:
    """The value of a mask that is added to scores and too small to stand out, such as -100."""
    if op.outputs[0] in ranges.stated:
        return None
    seen = [found.limits for tensor in op.operands if (found := ranges.of(tensor))]
    if len(seen) != 2:
        return None
    (depth, _), (low, high) = sorted(seen)
    return depth if depth < min(_SHALLOW, 2 * (low - high)) else None


def _carries_masks(op: Operator) -> bool:
    return spec_of(op).scale is Scale.SAME or op.kind in ("ADD", "SUB", "MUL", "DIV")


def _absorbs(op: Operator, mask: float) -> bool:
    """Whether the mask loses every comparison in the operator, as -inf does in a maximum."""
    return spec_of(op).keeps * mask < 0
