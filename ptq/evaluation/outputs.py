"""Follows the outputs of both models through the samples."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import numpy as np

from ptq.evaluation.columns import Columns
from ptq.evaluation.kinds import OutputKinds
from ptq.evaluation.metrics import MAX_DB, ErrorSums, Kind, OutputError, decibels, ranks
from ptq.graph import Array, Model, Signature
from ptq.text import counted

FINE_DB = 15
"""From here on, an output's SNR looks good enough to hide collapsed columns."""
FEW_MATCHED = 80
"""Percent of the detections."""


class EntryTally:
    """All outputs of one signature, each judged by what it is."""

    def __init__(self, model: Model, entry: Signature) -> None:
        found = OutputKinds.of(model, entry)
        self._lists = found.lists
        self.outputs = {n: OutputTally(entry.key, n, kind) for n, kind in found.kinds.items()}

    def add(self, want: Mapping[str, Array], got: Mapping[str, Array]) -> None:
        left = dict(self.outputs)
        for detections in self._lists:
            if (aligned := detections.aligned(want, got)) is None:
                continue
            for name in detections.axes:
                tally = left.pop(name)
                tally.add_error(aligned.want[name], aligned.got[name])
                tally.count("matched_detections", aligned.matched)
                if tally.kind == "ids":
                    tally.count("equal_values", aligned.matched)
            if count := detections.count:
                left[count].count("equal_values", want[count].ravel() == got[count].ravel())
                left.pop(count).add_error(want[count], aligned.got[count])
        for name, tally in left.items():
            tally.add(want[name], got[name])

    def warnings(self) -> list[str]:
        found = [text for tally in self.outputs.values() for text in tally.warnings()]
        for detections in self._lists:
            name = detections.boxes[0] if detections.boxes else next(iter(detections.axes))
            share = self.outputs[name].error().matched_detections
            if share is not None and share < FEW_MATCHED:
                found.append(
                    f"only {share:.1f}% of the detections in {name!r} are found by both models; "
                    "try an accurate recipe or wider types"
                )
        return found


class OutputTally:
    def __init__(self, signature: str | None, name: str, kind: Kind = "scores") -> None:
        self.signature, self.name, self.kind = signature, name, kind
        self._sums = ErrorSums()
        self._hits: Counter[str] = Counter()
        self._tries: Counter[str] = Counter()
        self._samples: Counter[str] = Counter()
        self._columns = Columns()

    def add(self, want: Array, got: Array) -> None:
        if want.shape != got.shape:
            self._samples[_RESIZED] += want.size != got.size
            want, got = _on_one_shape(want, got)
        if self.kind == "ids" or want.dtype.kind not in "fc":
            self.count("equal_values", want == got)
        elif want.dtype.kind == "f" and want.size and want.ndim and want.shape[-1] > 1:
            places = ranks(want, got)
            self.count("top1_agreement", places < 1)
            if want.shape[-1] > 3:
                self.count("top3_agreement", places < 3)
        if want.dtype.kind in "fcbiu":
            self.add_error(want, got)

    def add_error(self, want: Array, got: Array) -> None:
        want, got = _reals(want), _reals(got)
        if not (is_finite := np.isfinite(want) & np.isfinite(got)).all():
            self._samples[_BROKEN] += bool((~np.isfinite(got) & (want != got)).any())
            self._samples[_SATURATED] += bool((np.isinf(want) & np.isfinite(got)).any())
            want, got = np.where(is_finite, want, 0), np.where(is_finite, got, 0)
        self._sums.add(want, got)
        self._columns.add(want, got)

    def error(self) -> OutputError:
        is_broken = self._samples[_BROKEN] > 0
        shown = [key for key, tries in self._tries.items() if tries]
        shown = [key for key in shown if self.kind == "scores" or not key.startswith("top")]
        return OutputError(
            signature=self.signature,
            name=self.name,
            kind=self.kind,
            snr_db=-MAX_DB if is_broken else self._sums.snr_db,
            small_columns_snr_db=min(
                (decibels(s, n) for _, s, n in self._columns.bands()), default=None
            ),
            cosine=0 if is_broken else self._sums.cosine,
            max_error=float(np.finfo(np.float32).max) if is_broken else self._sums.max_error,
            **{key: 100 * self._hits[key] / self._tries[key] for key in shown},
        )

    def warnings(self) -> list[str]:
        found = [text.format(counted(n, "sample")) for text, n in self._samples.items() if n]
        if self._sums.snr_db >= FINE_DB and (text := self._columns.collapse()):
            found.append(text)
        return [f"the output {self.name!r} {text}" for text in found]

    def count(self, figure: str, hits: Array) -> None:
        self._hits[figure] += int(np.sum(hits))
        self._tries[figure] += np.size(hits)


_RESIZED = "has another size than the float model's for {}; missing values count as 0"
_BROKEN = "holds NaN or infinity for {}, unlike the float model's; keep more operators in float"
_SATURATED = "is finite where the float model's is infinite for {}; those values are left out"


def _reals(values: Array) -> Array:
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag])
    return values.astype(np.float64)


def _on_one_shape(want: Array, got: Array) -> tuple[Array, Array]:
    if want.size == got.size:
        return want, got.reshape(want.shape)
    if want.ndim != got.ndim:
        want, got = want.ravel(), got.ravel()
    shape = np.maximum(want.shape, got.shape)
    want, got = (np.pad(v, [(0, extra) for extra in shape - v.shape]) for v in (want, got))
    return want, got
