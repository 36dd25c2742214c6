"""What each output of a float model is, as its graph, its metadata and its names show."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from ptq.evaluation.detections import Detections
from ptq.evaluation.metrics import Kind
from ptq.graph import Model, Operator, Signature, Tensor
from ptq.graph.custom import custom_options
from ptq.graph.descriptions import Description, descriptions, label_count
from ptq.ops import CONVERSIONS, Scale, data_inputs, spec_of
from ptq.ops.bounds import DETECTION, whole_numbers

_NMS = ("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
_RETYPING = (*CONVERSIONS, "CAST", "RESHAPE", "EXPAND_DIMS", "SQUEEZE")
_WORDS = re.compile(
    r"(?<![a-z])(?:(logit|prob|score|class|label)|b?box|landmark|key_?point|regress|location|coord"
    r"|offset|embedding)"
)
_COORDINATES = 4
"""A row of at most so many values, among other rows, is taken for a point, a box or a colour."""


@dataclass(frozen=True)
class OutputKinds:
    kinds: dict[str, Kind]
    lists: list[Detections]

    @classmethod
    def of(cls, model: Model, entry: Signature) -> OutputKinds:
        whole, described = whole_numbers(model.operators), descriptions(model)
        ids = {
            name
            for name, t in entry.outputs.items()
            if t in whole or (t.dtype.numpy.kind in "iub" and not t.form.is_quantized)
        }
        lists = list(_lists(entry, ids))
        kinds: dict[str, Kind] = {}
        for name, tensor in entry.outputs.items():
            if name in ids:
                kinds[name] = "ids"
            elif any(name in each.axes for each in lists):
                kinds[name] = "detections"
            else:
                is_sole = len(entry.outputs) - len(ids) == 1
                is_scores = _is_scores(model, name, tensor, described.get(tensor), is_sole=is_sole)
                kinds[name] = "scores" if is_scores else "values"
        return cls(kinds, lists)


def _is_scores(
    model: Model, name: str, tensor: Tensor, said: Description | None, *, is_sole: bool
) -> bool:
    makers = {each.producer.kind for each in _moved_from(tensor) if each.producer}
    # Published models have label files on the wrong output, so the number has to fit.
    if said and (said.is_boxes or tensor.shape[-1:] == (label_count(model, said),)):
        return not said.is_boxes
    if makers and makers <= {"SOFTMAX", "LOG_SOFTMAX"}:
        return True
    for text in (said.name if said else "", name, tensor.name):
        # The last word of a path says the most. Only those for scores fill the group.
        if words := _WORDS.findall(re.sub("(?<=[a-z])(?=[A-Z])", "_", text).lower()):
            return bool(words[-1])
    is_narrow = len(tensor.shape) > 2 and tensor.shape[-1] <= _COORDINATES
    return is_sole and not is_narrow and not _parts(tensor)


def _moved_from(tensor: Tensor) -> set[Tensor]:
    """The tensors in which its values were computed."""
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
    if (op := _original(tensor).producer) is None or op.kind != "CONCATENATION":
        return []
    axis = op.option("axis", 0)
    widths = [t.shape[axis] for t in op.operands if -len(t.shape) <= axis < len(t.shape)]
    return [(sum(widths[:at]), width) for at, width in enumerate(widths)]


def _lists(entry: Signature, ids: set[str]) -> Iterator[Detections]:
    """The outputs that follow each operator that selects, and no later one."""
    selectors: dict[Tensor, Operator] = {}
    places = {op: place for place, op in enumerate(entry.subgraph.operators)}
    for op in places:
        if op.custom_code == DETECTION or op.kind in (*_NMS, "TOPK_V2"):
            selectors |= dict.fromkeys(op.outputs, op)
        elif before := [selectors[tensor] for tensor in op.operands if tensor in selectors]:
            selectors |= dict.fromkeys(op.outputs, max(before, key=places.__getitem__))
    for op in dict.fromkeys(selectors[t] for t in entry.outputs.values() if t in selectors):
        outputs = {name: t for name, t in entry.outputs.items() if selectors.get(t) is op}
        if found := _list_of(op, outputs, ids):
            yield found


def _list_of(op: Operator, outputs: dict[str, Tensor], ids: set[str]) -> Detections | None:
    size, least_score, most_overlap = _settings(op)
    counter = None if op.kind == "TOPK_V2" else op.outputs[-1]
    count = next((name for name, t in outputs.items() if _original(t) is counter), None)
    axes, boxes = {}, None
    for name, tensor in outputs.items():
        # Files often leave the shapes of that custom operator's results out.
        first = _original(tensor)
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
    return Detections(axes, frozenset(ids & {*axes}), boxes, count, least_score, most_overlap)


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
    return (
        float(tensor.real().item()) if tensor and tensor.is_constant and tensor.size == 1 else None
    )


def _original(tensor: Tensor) -> Tensor:
    """The tensor of which this is only another type or shape."""
    while (op := tensor.producer) and op.kind in _RETYPING and op.operands:
        tensor = op.operands[0]
    return tensor
