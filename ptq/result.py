"""A quantized model, ready to be saved."""

from __future__ import annotations

import io
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import yaml

from ptq.data import Data, Samples
from ptq.errors import CheckError
from ptq.evaluation.timing import timed
from ptq.files import BUNDLE_FILE, MODEL_FILE, RECIPE_FILE, PathLike, Scratch, atomic_output
from ptq.graph import Array, Model, ModelFile
from ptq.ops import FLOAT_PRECISION
from ptq.report import NO_FLOATS, Report
from ptq.targets import Target

if TYPE_CHECKING:
    from ptq.bundle import BundleFile
    from ptq.evaluation import Validation
    from ptq.firmware.files import Exported

POOR_SNR_DB = 15
CHECKED_SAMPLES = (16, 256)
"""The least and the most; in between, fewer for a larger model."""
_CHECKED_BYTES = 20e9


class Result:
    """`Quantizer.quantize` makes it. The weights are rounded as the model is written."""

    def __init__(
        self,
        original: Model,
        quantized: Model | BundleFile,
        report: Report,
        inputs: Iterable[PathLike | None],
        recipe: Callable[[Path], str],
        state: Mapping[str, str] | None = None,
    ) -> None:
        self._recipe, self._state = recipe, state
        self.report = report
        """Sizes, precisions, fallbacks, warnings and error. Print it for a summary."""
        self._original, self._inputs = original, list(inputs)
        self._file = ModelFile(quantized) if isinstance(quantized, Model) else quantized
        self._scratch: Scratch | None = None
        report.bytes_after = self._file.size
        if all(op.got in (str(FLOAT_PRECISION), NO_FLOATS) for op in report.operators):
            report.warnings.append("no operator was quantized; `ptq plan` shows what each one gets")
        elif report.bytes_after > report.bytes_before:
            report.warnings.append(
                "the result is larger than the model: few of its bytes are weights"
            )

    def save(self, path: PathLike) -> None:
        """Writes the model. The file appears whole or not at all, and never replaces an input."""
        kind = MODEL_FILE if isinstance(self._file, ModelFile) else BUNDLE_FILE
        with atomic_output(path, kind, self._inputs) as file:
            self._write(file)

    def save_recipe(self, path: PathLike) -> None:
        """With the same model and data, this recipe gives the same bytes, and needs no repair."""
        with atomic_output(path, RECIPE_FILE, self._inputs) as file:
            file.write(self._recipe(Path(path).parent).encode())

    def export(self, path: PathLike, *, name: str | None = None, strip: bool = False) -> Exported:
        """Writes C++, a stripped model or ONNX for the recipe's target, as `ptq export` does."""
        from ptq.export.formats import export_model

        target = yaml.safe_load(self._recipe(Path()))["target"]
        return export_model(
            self.to_bytes(), path, name=name, strip=strip, target=target, inputs=self._inputs
        )

    def to_bytes(self) -> bytes:
        file = io.BytesIO()
        self._write(file)
        return file.getvalue()

    def validate(
        self,
        data: Data,
        *,
        labels: PathLike | Array | None = None,
        layers: bool = False,
        backend: str | None = None,
    ) -> Validation:
        """Compares the result with the float model, as `ptq validate` does."""
        from ptq.evaluation import validate

        return validate(
            *self._paths(), data, labels=labels, layers=layers, backend=backend, state=self._state
        )

    def _check(self, samples: Samples) -> Samples:
        """Returns the samples that it used."""
        from ptq.evaluation.comparison import compare

        least, most = CHECKED_SAMPLES
        count = max(least, min(most, int(_CHECKED_BYTES / self.report.bytes_before)))
        numbers = samples.numbers
        spread = {numbers[i * len(numbers) // count] for i in range(count)}
        samples = samples.numbered(
            numbers[:count] if samples.are_a_stream(self._original) else spread
        )
        try:
            comparison = compare(*self._paths(), samples)
        except CheckError as error:
            raise CheckError(f"{error}; nothing was written") from None
        self.report.checked_samples, self.report.error = len(spread), comparison.outputs
        self.report.warnings += comparison.warnings
        return samples

    def _time(self, samples: Samples, target: Target) -> None:
        self.report.timing = timed(*self._paths(), samples, target)

    def _warn_if_poor(self, floor: float = POOR_SNR_DB) -> None:
        self.report.warnings += [
            f"{output.shortfall}; try an accurate recipe, wider types or --min-snr, and find the "
            "cause with `ptq validate --layers`"
            for output in self.report.error
            if output.least_snr_db < floor
        ]

    def _write(self, file: BinaryIO) -> None:
        if self._scratch is None:
            self._file.write(file)
        else:
            with self._paths()[1].open("rb") as written:
                shutil.copyfileobj(written, file)

    def _paths(self) -> tuple[Path, Path]:
        """Both models as files, for child processes."""
        scratch = self._scratch or Scratch()
        original = self._original.path or scratch.path / "float.tflite"
        quantized = scratch.path / "quantized.tflite"
        if self._scratch is None:
            if self._original.path is None:
                assert self._original.source is not None
                original.write_bytes(self._original.source.read().data)
            with quantized.open("wb") as file:
                self._file.write(file)
            self._scratch = scratch
        return original, quantized
