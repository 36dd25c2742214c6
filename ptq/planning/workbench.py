"""One float model and one source of statistics, with what is costly kept for the next recipe."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ptq.calibration import Calibrator
from ptq.calibration.statistics import fingerprint
from ptq.graph import Model, Operator, Tensor
from ptq.planning.constants import Constants
from ptq.planning.plugins import find_preparation


@dataclass
class Prepared:
    model: Model
    stage: str = ""
    """Names this graph's values in saved statistics."""
    notes: tuple[str, ...] = ()
    keep_float: Sequence[Operator] = ()
    memo: dict[Any, Any] = field(default_factory=dict)


class Workbench:
    def __init__(self, model: Model, calibrator: Calibrator, *, is_dry: bool = False) -> None:
        """A dry one has no data, and leaves out the `prepare` steps that need some."""
        self._is_dry = is_dry
        self.model, self.calibrator, self.constants = model, calibrator, Constants()
        self.bytes_before = model.source.nbytes if model.source else 0
        self._prepared: dict[object, Prepared] = {}

    def prepared(self, steps: Sequence[str], keep: Collection[str]) -> Prepared:
        """The model after `prepare` steps that left the tensors with the names in `keep` alone."""
        key = tuple(steps), frozenset(keep if steps else ())
        if key not in self._prepared:
            self._prepared[key] = (
                self._after(self.prepared(steps[:-1], keep), steps[-1], keep)
                if steps
                else Prepared(self.model)
            )
        return self._prepared[key]

    def _after(self, before: Prepared, name: str, keep: Collection[str]) -> Prepared:
        step = find_preparation(name)
        if not step.applies_to(before.model, _kept(before.model, keep)):
            return before
        model = before.model.copy()
        known = {tensor.buffer for graph in model.subgraphs for tensor in graph.tensors}
        kept = _kept(model, keep)
        twins = dict(zip(before.model.operators, model.operators, strict=True))
        requests = list(step.calibrate(model, kept))
        if requests and self._is_dry:
            return replace(
                before, notes=(*before.notes, f"{name}: not shown, since it needs data.")
            )
        measurements = self.calibrator.measure(model, before.stage, requests)
        with np.errstate(all="ignore"):
            rewrite = step.apply(model, measurements, kept)
        if rewrite is None:
            return before
        for graph in model.subgraphs:
            graph.link()
        buffers = (tensor.buffer for graph in model.subgraphs for tensor in graph.tensors)
        changed = fingerprint(*(buffer for buffer in buffers if buffer and buffer not in known))
        keep_float = {*map(twins.get, before.keep_float), *rewrite.keep_float}
        return Prepared(
            model,
            f"{before.stage}/{name}:{changed[:16]}",
            (*before.notes, rewrite.note),
            [op for op in model.operators if op in keep_float],
        )


def _kept(model: Model, names: Collection[str]) -> set[Tensor]:
    """Those named, and matrices with several readers: a changed copy for each would take room."""
    tensors = [tensor for graph in model.subgraphs for tensor in graph.tensors]
    matrices = [tensor for tensor in tensors if tensor.is_constant and len(tensor.shape) > 1]
    readers = Counter(tensor.buffer for tensor in matrices for _ in tensor.readers)
    shared = {tensor for tensor in matrices if readers[tensor.buffer] > 1}
    return shared | {tensor for tensor in tensors if tensor.name in names}
