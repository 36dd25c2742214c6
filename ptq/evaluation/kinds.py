"""What each output of a float model is, as its graph, metadata and names show, and its logits.

A confident classifier's probabilities hide its error: they move only for the few samples whose best
two classes are close. Its logits show the error on every sample.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod

from ptq.analysis.ids import DETECTION, whole_numbers
from ptq.analysis.masks import mask_inputs
from ptq.evaluation.detections import Detections
from ptq.evaluation.metrics import Kind, Task
from ptq.formats.metadata import Description, class_names, custom_options, descriptions
from ptq.graph import Array, Model, Operator, Signature, Tensor
from ptq.graph.segments import successor
from ptq.ops import CONVERSIONS, Scale, data_inputs, spec_of, weights_of
from ptq.runtime.probes import exposed

LOGITS = "\nlogits"
"""Added to an output's name, it names the logits from which that output is made."""
RETYPING = (*CONVERSIONS, "CAST", "RESHAPE", "EXPAND_DIMS", "SQUEEZE")

Sources = Mapping[str, tuple[str, float | None]]
"""By the name under which values are compared: where they are found, and a factor for them."""

_NMS = ("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
_FILTERS = ("WHERE", "UNIQUE")
"""Operators whose results have a length that depends on the values that they read."""
_WORDS = re.compile(
    r"(?<![a-z])(?:(?P<logits>logit)|(?P<scores>prob|score|class|label)"
    r"|(?P<embedding>embed|sentence|descriptor)"
    r"|(?P<values>b?box|landmark|key_?point|regress|location|coord|offset|hidden|state))"
)
_COORDINATES = 4
"""A row of at most so many values, among other rows, is taken for a point, a box or a colour."""
_LEAST_ANCHORS = 64
_LEAST_DIMENSIONS = 16
_LEAST_VOCABULARY = 1000


def with_logits(model: Model) -> Model:
    """The model, with the logits behind its outputs as further outputs."""
    logits = {
        f"{name}{LOGITS}{number}": found[0]
        for number, entry in enumerate(model.entries)
        for name, tensor in entry.outputs.items()
        if (found := _logits_of(tensor))
    }
    return exposed(model, logits) if logits else model


def sources_of(entry: Signature, number: int) -> Sources:
    """Which outputs of the entry at `number`, in a model `with_logits`, are compared."""
    sources: dict[str, tuple[str, float | None]] = {}
    for name, tensor in entry.outputs.items():
        if LOGITS not in name:
            sources[name] = name, None
            if found := _logits_of(tensor):
                sources[name + LOGITS] = f"{name}{LOGITS}{number}", found[1]
    return sources


def picked(sources: Sources, values: Mapping[str, Array]) -> dict[str, Array]:
    return {
        name: values[key] if factor is None else values[key] * factor
        for name, (key, factor) in sources.items()
        if key in values
    }


def before_retyping(tensor: Tensor) -> Tensor:
    """The tensor of which this is only another type or shape."""
    while (op := tensor.producer) and op.kind in RETYPING and op.operands:
        tensor = op.operands[0]
    return tensor


def _logits_of(tensor: Tensor) -> tuple[Tensor, float] | None:
    """The input of the SOFTMAX, LOGISTIC or ARG_MAX that makes a tensor, and its temperature."""
    op = before_retyping(tensor).producer
    if op is None or not op.operands or (source := op.operands[0]).is_constant:
        return None
    if op.kind == "ARG_MAX":
        axis = op.operands[1]
        is_last = axis.is_constant and axis.stored().ravel()[0] in (-1, len(source.shape) - 1)
        return _logits_of(source) or (source, 1) if is_last else None
    has_classes = op.kind == "SOFTMAX" and min(source.shape[-1:], default=0) > 1
    return (source, op.option("beta", 1)) if has_classes or op.kind == "LOGISTIC" else None


@dataclass(frozen=True)
class OutputKinds:
    """What each output of one signature is, by name, and the lists that they make."""

    kinds: dict[str, Kind]
    tasks: dict[str, Task]
    lists: list[Detections]

    @classmethod
    def of(cls, model: Model, entry: Signature) -> OutputKinds:
        whole, described = whole_numbers(model.operators), descriptions(model)
        ids = {
            name
            for name, t in entry.outputs.items()
            if t in whole or (t.dtype.numpy.kind in "iub" and not t.form.is_quantized)
        }
        found = cls({}, {}, list(_lists(entry, ids)))
        for name, tensor in entry.outputs.items():
            listing = next((each for each in found.lists if name in each.axes), None)
            kind: Kind
            task: Task | None
            if listing and listing.matches_values:
                kind, task = "ids" if name in ids else "values", "rows"
            elif listing or name in ids:
                kind, task = "ids" if name in ids else "detections", None
            else:
                others = [t for key, t in entry.outputs.items() if key != name and key not in ids]
                kind, task = _use(model, entry, name, described.get(tensor), others)
            found.kinds[name] = kind
            if task:
                found.tasks[name] = task
        return found


def _use(
    model: Model, entry: Signature, name: str, said: Description | None, others: list[Tensor]
) -> tuple[Kind, Task | None]:
    """The kind and the task of an output that holds real values, beside `others` that do."""
    tensor = entry.outputs[name]
    makers = [each.producer for each in _moved_from(tensor) if each.producer]
    made_by = {op.kind for op in makers}
    is_softmax = bool(made_by) and made_by <= {"SOFTMAX", "LOG_SOFTMAX"}
    is_sigmoid = made_by == {"LOGISTIC"}
    word = _telling_word(said.name if said else "", name, tensor.name)
    # Published models have label files on the wrong output, so the number has to fit.
    has_labels = bool(said and tensor.shape[-1:] == (len(class_names(model, said)),))
    if said and said.is_boxes:
        return "values", None
    is_named = has_labels or is_softmax or word in ("logits", "scores")
    if word != "values" and _has_anchors(entry, tensor, others, is_named or is_sigmoid):
        return "scores", "anchors"
    if is_sigmoid:
        if tensor.size == 1 and not others:
            return "scores", "classes"
        return "scores" if is_named else "values", "probabilities"
    if is_softmax or has_labels or word == "logits":
        if tensor.shape[-1:] <= (1,) and (others or tensor.size > 1):
            return "scores", None
        return "scores", "tokens" if _predicts_tokens(model, entry, tensor) else "classes"
    is_vector = tensor.shape[-1:] >= (_LEAST_DIMENSIONS,) and len(tensor.shape) <= 2
    if is_vector and (word == "embedding" or (not word and _is_normalized(makers))):
        return "embedding", None
    if word or others or not _is_head(tensor, makers):
        return "scores" if is_named else "values", None
    return "scores", "tokens" if _predicts_tokens(model, entry, tensor) else None


def _telling_word(*names: str) -> str | None:
    """The group of `_WORDS` in the first name that has one. A path's last word says the most."""
    for name in names:
        if words := list(_WORDS.finditer(re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())):
            return words[-1].lastgroup
    return None


def _is_head(tensor: Tensor, makers: list[Operator]) -> bool:
    """Whether one layer gives it, without an activation. A hidden state ends in a normalization."""
    is_narrow = len(tensor.shape) > 2 and tensor.shape[-1] <= _COORDINATES
    if is_narrow or len(makers) != 1 or _parts(tensor):
        return False
    [op] = makers
    is_linear = op.option("fused_activation_function", "NONE") == "NONE"
    return is_linear and any(weights.input for weights in weights_of(op))


def _is_normalized(makers: list[Operator]) -> bool:
    """Whether the last step divides each row by one number of its own."""
    return any(
        op.kind == "L2_NORMALIZATION"
        or (
            op.kind in ("DIV", "MUL")
            and any(t.shape[-1:] == (1,) and not t.is_constant for t in op.operands)
        )
        for op in makers
    )


def _has_anchors(entry: Signature, tensor: Tensor, others: list[Tensor], is_scores: bool) -> bool:
    """Whether it holds a detector's scores: many rows, and another output with a box for each."""
    rows, width = prod(tensor.shape[:-1]), prod(tensor.shape[-1:])
    if rows < _LEAST_ANCHORS or not all(t.is_float for t in entry.inputs.values()):
        return False
    boxes = [
        t.shape[-1] for t in others if prod(t.shape[:-1]) == rows and t.shape[-1] >= _COORDINATES
    ]
    if not boxes:
        return is_scores and width == 1 and len(tensor.shape) == 3
    return is_scores or width == 1 or (_COORDINATES in boxes and width != _COORDINATES)


def _predicts_tokens(model: Model, entry: Signature, tensor: Tensor) -> bool:
    """Whether it has a score for each row of a table, in a model that takes only tokens."""
    if (width := prod(tensor.shape[-1:])) < _LEAST_VOCABULARY:
        return False
    tables = (w for op in entry.subgraph.operators for w in weights_of(op) if w.is_lookup)
    if width not in (table.tensor.shape[0] for table in tables):
        return False
    floats = {t for t in entry.inputs.values() if t.is_float} - mask_inputs(model)
    return all(successor(t, entry.outputs.values()) for t in floats)


def _moved_from(tensor: Tensor) -> set[Tensor]:
    """The tensors in which a tensor's values were computed, before they were only moved."""
    found, seen = set[Tensor](), [tensor]
    for each in seen:
        op = each.producer
        if op and (spec_of(op).scale is Scale.SAME or op.kind in CONVERSIONS):
            moved = data_inputs(op).values() if op.kind not in CONVERSIONS else op.operands
            seen += [t for t in moved if t not in seen and not t.is_constant]
        else:
            found.add(each)
    return found


def _parts(tensor: Tensor) -> list[tuple[int, int]]:
    """If it joins tensors, each one's start and width along that axis."""
    if (op := before_retyping(tensor).producer) is None or op.kind != "CONCATENATION":
        return []
    axis = op.option("axis", 0)
    widths = [t.shape[axis] for t in op.operands if -len(t.shape) <= axis < len(t.shape)]
    return [(sum(widths[:at]), width) for at, width in enumerate(widths)]


def _lists(entry: Signature, ids: set[str]) -> Iterator[Detections]:
    """The lists among the outputs: one for each operator, such as NMS, that selects rows last."""
    selectors: dict[Tensor, Operator] = {}
    places = {op: place for place, op in enumerate(entry.subgraph.operators)}
    for op in places:
        if op.custom_code == DETECTION or op.kind in (*_NMS, *_FILTERS, "TOPK_V2"):
            selectors |= dict.fromkeys(op.outputs, op)
        elif before := [selectors[tensor] for tensor in op.operands if tensor in selectors]:
            selectors |= dict.fromkeys(op.outputs, max(before, key=places.__getitem__))
    for op in dict.fromkeys(selectors[t] for t in entry.outputs.values() if t in selectors):
        outputs = {name: t for name, t in entry.outputs.items() if selectors.get(t) is op}
        if found := _list_of(op, outputs, ids):
            yield found


def _list_of(op: Operator, outputs: dict[str, Tensor], ids: set[str]) -> Detections | None:
    if op.kind in _FILTERS:
        free = {name: t.open_shape.index(-1) for name, t in outputs.items() if -1 in t.open_shape}
        return Detections(free, ids & {*free}, None, matches_values=True) if free else None
    size, least_score, most_overlap = _settings(op)
    counter = None if op.kind == "TOPK_V2" else op.outputs[-1]
    count = next((name for name, t in outputs.items() if before_retyping(t) is counter), None)
    axes, boxes = {}, None
    for name, tensor in outputs.items():
        # Files often leave the shapes of that custom operator's results out.
        first = before_retyping(tensor)
        if op.custom_code and first in op.outputs[:3] and (first is tensor or not tensor.shape):
            shape: tuple[int, ...] = (1, size, 4) if first is op.outputs[0] else (1, size)
        else:
            shape = tensor.open_shape
        places = [at for at, n in enumerate(shape) if n == size]
        places = places or [at for at, n in enumerate(shape) if n == -1]
        if name == count or not places:
            continue
        axes[name] = axis = places[-1] if size in (1, -1) else places[0]
        width = abs(prod(shape[:axis] + shape[axis + 1 :]))
        starts = [start for start, n in _parts(tensor) if n == 4 < width] + [0] * (4 <= width <= 7)
        if starts and name not in ids and (op.custom_code or first not in op.outputs):
            boxes = boxes or (name, starts[0])
    if not axes or (op.kind == "TOPK_V2" and not boxes):
        return None
    return Detections(axes, ids & {*axes}, boxes, count, least_score, most_overlap)


def _settings(op: Operator) -> tuple[int, float | None, float]:
    """The length of its list, or -1; the score that it asks; and the overlap that it allows."""
    if op.custom_code:
        options = {k: v for k, v in custom_options(op).items() if isinstance(v, int | float)}
        size = options.get("max_detections", -1) * options.get("max_classes_per_detection", 1)
        return int(size), options.get("nms_score_threshold"), options.get("nms_iou_threshold", 1)
    if op.kind == "TOPK_V2":
        return int(_number(op, 1) or -1), None, 1
    return int(_number(op, 2) or -1), _number(op, 4), _number(op, 3) or 1


def _number(op: Operator, position: int) -> float | None:
    tensor = op.input(position)
    if tensor and tensor.is_constant and tensor.size == 1:
        return float(tensor.real().item())
    return None
