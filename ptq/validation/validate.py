"""`ptq validate`: compares two files, whoever made them."""

from __future__ import annotations

from collections.abc import Mapping
from math import isfinite
from pathlib import Path

from numpy.typing import ArrayLike

from ptq.analysis.structure import seem_swapped
from ptq.data import Data, data_files, load_labels
from ptq.errors import Error, ModelError
from ptq.evaluation.evaluator import Candidate, Evaluator
from ptq.evaluation.gate import Gate
from ptq.evaluation.language import BundleEvaluator
from ptq.files import REPORT_FILE, PathLike, check_output
from ptq.formats import read_model
from ptq.formats.litertlm import is_bundle, read_bundle
from ptq.language.calls import Calls
from ptq.language.corpus import VALIDATED_PASSAGES, Corpus
from ptq.reports.validation import LanguageValidation, Validation
from ptq.runtime import backend_for, load_stream
from ptq.transform.metadata import misread_inputs

_SWAPPED = "{} is itself quantized; the float model comes first"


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
    if min_snr is not None and not isfinite(min_snr):
        raise Error(f"the least SNR is {min_snr}; give a number of decibels, such as 20")
    paths = Path(float_path), Path(quantized_path)
    if any(map(is_bundle, paths)):
        if layers or labels is not None or report is not None:
            raise Error("--labels, --layers and --report do not work on bundles; leave them out")
        return _with_losses(_of_bundles(*paths, data, backend or "litert", min_snr))
    inputs = [*paths, *data_files(data), labels if isinstance(labels, str | Path) else None]
    if report is not None:
        check_output(report, REPORT_FILE, inputs)
    samples = load_stream(data, original := read_model(float_path), state or {})
    classes = None if labels is None else load_labels(labels, samples)
    quantized = read_model(quantized_path)
    backend = backend or backend_for(quantized)
    evaluator = Evaluator(paths[0], samples, labels=classes)
    result = Validation(
        **dict(evaluator.compare(Candidate(paths[1]), backend=backend)),
        backend=backend,
        float_bytes=paths[0].stat().st_size,
        quantized_bytes=paths[1].stat().st_size,
        min_snr_db=min_snr,
    )
    result = _with_losses(result)
    result.warnings += [_SWAPPED.format(float_path)] * seem_swapped(original, quantized)
    result.warnings += misread_inputs(original, quantized)
    if layers or report is not None:
        from ptq.validation.layers import analyze_layers

        result.layers = analyze_layers(*paths, samples, backend)
        result.warnings += result.layers.warnings()
    if report is not None:
        from ptq.reports.html import write_page

        write_page("validation.html", report, inputs, result=result, names=[p.name for p in paths])
    return result


def _with_losses(result: Validation) -> Validation:
    """Warns of what `apply` would refuse by default."""
    result.warnings += Gate().verdict(result).losses
    return result


def _of_bundles(
    float_path: Path, quantized_path: Path, data: Data, backend: str, min_snr: float | None
) -> LanguageValidation:
    original, quantized = read_bundle(float_path), read_bundle(quantized_path)
    corpus = Corpus.read(original, model := original.model(original.main), data)
    calls = Calls(quantized, quantized.model(quantized.main))
    if calls.vocabulary != corpus.calls.vocabulary:
        raise ModelError(
            f"{float_path} knows {corpus.calls.vocabulary} tokens and {quantized_path} "
            f"{calls.vocabulary}; compare a bundle with the one that it was made from"
        )
    evaluator = BundleEvaluator(original, corpus.scored(VALIDATED_PASSAGES, calls.context))
    found = evaluator.compare(Candidate(quantized_path), backend=backend)
    [logits] = found.outputs
    assert found.accuracy and found.accuracy.perplexity
    result = LanguageValidation(
        **dict(found.model_copy(update={"samples": evaluator.passages, "accuracy": None})),
        backend=backend,
        float_bytes=original.size,
        quantized_bytes=quantized.size,
        min_snr_db=min_snr,
        tokens=found.samples,
        kl=logits.kl or 0,
        perplexity=found.accuracy.perplexity.quantized,
        float_perplexity=found.accuracy.perplexity.original,
        top1_agreement=logits.top1_agreement or 0,
    )
    is_quantized = any(t.form.is_quantized for op in model.operators for t in op.operands)
    result.warnings += [_SWAPPED.format(float_path)] * is_quantized
    return result
