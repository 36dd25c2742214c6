"""Measures how far a quantized model is from its float one, and where the error arises."""

from __future__ import annotations

from collections.abc import Mapping
from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING

from ptq.errors import Error
from ptq.files import REPORT_FILE, PathLike, check_output

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from ptq.data import Data
    from ptq.evaluation.summary import Validation as Validation


def validate(
    float_path: PathLike,
    quantized_path: PathLike,
    data: Data,
    *,
    labels: PathLike | ArrayLike | None = None,
    layers: bool = False,
    backend: str | None = None,
    min_snr: float | None = None,
    report: PathLike | None = None,
    state: Mapping[str, str] | None = None,
) -> Validation:
    """Compares two files. `report` implies `layers`; the result's `check` enforces `min_snr`."""
    from ptq.bundle import is_bundle
    from ptq.data import data_files, load_labels
    from ptq.evaluation.comparison import compare
    from ptq.evaluation.summary import Validation
    from ptq.graph import read_model
    from ptq.ops.structure import seem_swapped
    from ptq.runtime import backend_for, load_stream
    from ptq.transform.apps import misread_inputs

    if min_snr is not None and not isfinite(min_snr):
        raise Error(f"the least SNR is {min_snr}; give a number of decibels, such as 20")
    paths = Path(float_path), Path(quantized_path)
    if any(map(is_bundle, paths)):
        from ptq.evaluation.language import validate_bundles

        if layers or labels is not None or report is not None:
            raise Error("--labels, --layers and --report do not work on bundles; leave them out")
        return validate_bundles(*paths, data, backend or "litert", min_snr)
    inputs = [*paths, *data_files(data), labels if isinstance(labels, str | Path) else None]
    if report is not None:
        check_output(report, REPORT_FILE, inputs)
    samples = load_stream(data, original := read_model(float_path), state or {})
    classes = None if labels is None else load_labels(labels, samples)
    quantized = read_model(quantized_path)
    backend = backend or backend_for(quantized)
    result = Validation(
        **dict(compare(*paths, samples, backend, classes)),
        backend=backend,
        float_bytes=paths[0].stat().st_size,
        quantized_bytes=paths[1].stat().st_size,
        min_snr_db=min_snr,
        layers=None,
    )
    if seem_swapped(original, quantized):
        result.warnings.append(f"{float_path} is itself quantized; the float model comes first")
    result.warnings += misread_inputs(original, quantized)
    if layers or report is not None:
        from ptq.evaluation.layers.analysis import analyze_layers

        result.layers = analyze_layers(*paths, samples, backend)
        result.warnings += result.layers.warnings()
    if report is not None:
        from ptq.evaluation.report import write_page

        write_page("validation.html", report, inputs, result=result, names=[p.name for p in paths])
    return result
