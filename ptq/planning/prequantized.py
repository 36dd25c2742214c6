"""Plans for files that are partly quantized: what is integer stays, and no rounding is repeated."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from ptq.analysis.prequantized import (
    PrequantizedActivations,
    is_conversion,
    is_narrower,
    keeps_integers,
    prequantized_form,
    prequantized_of,
)
from ptq.analysis.structure import computes_in_integers
from ptq.graph import Buffer, DType, Model, Operator, Tensor
from ptq.ops import Precision, data_tensors, spec_of
from ptq.ops.precision import unconverted
from ptq.planning.algorithm import Layer, TensorTransformationParams, Transformation
from ptq.planning.choose import Choice, Chooser
from ptq.text import counted, listed


def keep_prequantized(
    choices: dict[Operator, Choice],
    chooser: Chooser,
    prequantized: PrequantizedActivations,
    strict: bool,
) -> None:
    """Revises the choices for what the file has quantized. Integer operators lose theirs."""
    sources = (unconverted(w.tensor) for choice in choices.values() for w in choice.weights)
    in_use = {t.buffer for t in sources if any(map(computes_in_integers, t.readers))}
    for op, choice in list(choices.items()):
        if is_conversion(op):
            del choices[op]
        elif not computes_in_integers(op):
            if choice.is_static and not strict and not choice.settings.is_pinned:
                _follow_activations(choice, chooser, prequantized)
                _stay_hybrid(choice, chooser)
                _share_integers(choice, chooser, in_use)
        elif why := chooser.target.check(op).refusal:
            choices[op] = Choice(op, choice.settings, [], choice.asked, reasons=[why], runs=False)
        else:
            del choices[op]


def _follow_activations(
    choice: Choice, chooser: Chooser, prequantized: PrequantizedActivations
) -> None:
    """Gives an operator between Q/DQ pairs their type: more bits win nothing, and fewer lose."""
    tensors = data_tensors(choice.op)
    if spec_of(choice.op).keeps:  # The bound of a clamp is rounded with the result anyway.
        tensors = [tensor for tensor in tensors if not tensor.is_constant]
    if not tensors or not prequantized.exact.issuperset(tensors) or choice.is_lookup:
        return
    dtype = max(
        (prequantized.forms[tensor].dtype for tensor in tensors), key=lambda each: each.bits
    )
    own = choice.got._replace(activations=dtype)
    if own != choice.got and chooser.against(choice, own) is None:
        choice.got = own
        choice.reasons.append(f"the model itself rounds its inputs and results to {dtype}")


def _stay_hybrid(choice: Choice, chooser: Chooser) -> None:
    """Keeps a hybrid layer dynamic if no static kernel accepts its stored weights."""
    rounding = prequantized_of(choice.weights[0].tensor) if choice.weights else None
    if rounding is None or rounding.dtype is None:
        return
    is_narrowed = is_narrower(choice.got.weights, rounding.dtype)
    if not is_narrowed and not keeps_integers(choice.weights, choice.got):
        own = Precision("dynamic", rounding.dtype, rounding.granularity)
        if chooser.against(choice, own) is None:
            choice.got = own
            choice.reasons = ["no static kernel takes its integers; `strict` rounds them anew"]


def _share_integers(choice: Choice, chooser: Chooser, in_use: Collection[Buffer | None]) -> None:
    """Keeps a table's integers if an integer layer reads them too, to store them only once."""
    is_shared = any(unconverted(weights.tensor).buffer in in_use for weights in choice.weights)
    if is_shared and not keeps_integers(choice.weights, choice.got):
        chooser.keep_if_smaller(choice)


def do_without_data(
    choices: Collection[Choice],
    chooser: Chooser,
    prequantized: PrequantizedActivations,
    known: Collection[Tensor],
) -> None:
    """If the model has scales for most of its layers, takes the rest out of static mode."""

    def unknown(choice: Choice) -> Tensor | None:
        return next(
            (t for t in data_tensors(choice.op) if not t.is_constant and t not in known), None
        )

    static = {choice: unknown(choice) for choice in choices if choice.is_static}
    sizes = {choice: sum(each.tensor.size for each in choice.weights) for choice in static}
    covered = sum(sizes[choice] for choice, tensor in static.items() if tensor is None)
    if prequantized.forms and 2 * covered > sum(sizes.values()):
        for choice, tensor in static.items():
            if tensor and not choice.settings.is_pinned:
                chooser.settle(choice, f"the model has no scale for {tensor}; --data gives it one")


def with_own_integers(layer: Layer) -> Iterator[TensorTransformationParams]:
    """Stands in for the algorithm, for a layer whose prequantized weights keep their integers."""
    is_weight_only = layer.precision.mode == "weight_only"
    how = Transformation.ADD_DEQUANTIZE if is_weight_only else Transformation.QUANTIZE
    for operand in layer.operands:
        if operand.weights and (form := prequantized_form(operand.weights, layer.precision)):
            yield TensorTransformationParams(operand, how, form)


def prequantized_notes(model: Model, choices: dict[Operator, Choice]) -> Iterator[str]:
    """Sentences for the report on what the given file had quantized."""
    if kept := [op for op in model.operators if computes_in_integers(op)]:
        yield f"Already quantized, and kept: {_listed(kept)}."
    rounded = [
        choice
        for choice in choices.values()
        if choice.got.granularity and not choice.is_prequantized
        if any(prequantized_of(weights.tensor) for weights in choice.weights)
    ]
    if same := [c for c in rounded if keeps_integers(c.weights, c.got)]:
        names = _listed([choice.op for choice in same])
        yield f"The weights of {names} were rounded already, and keep their scales and integers."
    if any(map(_has_negative_scales, same)):
        yield "Some reach 8 steps, as under Q4_0's negative scales, and lose one: int4 ends at 7."
    anew: dict[str, list[Operator]] = {}
    for choice in (c for c in rounded if not keeps_integers(c.weights, c.got)):
        anew.setdefault(_why_anew(choice), []).append(choice.op)
    for why, ops in anew.items():
        yield f"The weights of {_listed(ops)} are rounded a second time: {why}."
    pairs = [
        op
        for op in model.operators
        if is_conversion(op)
        and op.operands[0].is_float
        and any(map(is_conversion, op.outputs[0].readers))
    ]
    if pairs:
        count = counted(len(pairs), "activation")
        if any(choice.is_static for choice in choices.values()):
            yield f"Took over the scales with which the model rounds {count}."
        else:
            yield f"The model's own rounding of {count} stays, since it is part of its function."


def _has_negative_scales(choice: Choice) -> bool:
    roundings = filter(None, (prequantized_of(weights.tensor) for weights in choice.weights))
    return choice.got.weights is DType.INT4 and any(each.bounds()[1] > 7 for each in roundings)


def _why_anew(choice: Choice) -> str:
    rounding = prequantized_of(choice.weights[0].tensor)
    if rounding and rounding.dtype and is_narrower(choice.got.weights, rounding.dtype):
        return f"from {rounding.dtype} to {choice.got.weights}"
    if rounding and rounding.in_blocks:
        return f"only dynamic int4 in blocks keeps their scales, one for {rounding.run} weights"
    return "their scales do not fit"


def _listed(ops: Sequence[Operator]) -> str:
    return listed(f"#{op.number} {op.kind}" for op in ops)
