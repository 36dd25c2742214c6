"""`ptq validate`: compares two files, whoever made them."""

from __future__ import annotations

from collections.abc import Mapping
from math import isfinite
from numbers import Integral
from pathlib import Path

from numpy.typing import ArrayLike

from ptq.analysis.structure import seem_swapped
from ptq.data import Data, Texts, data_files
from ptq.data.sharing import load_for_each
from ptq.errors import DataError, Error, ModelError, about
from ptq.evaluation.evaluator import Candidate, Evaluator
from ptq.evaluation.gate import Gate
from ptq.evaluation.held_out import GivenSamples, checked_count
from ptq.evaluation.label_check import checked_labels
from ptq.evaluation.labels import Pair
from ptq.evaluation.language import BundleEvaluator
from ptq.files import NODE_DATA_FILE, REPORT_FILE, PathLike, check_output
from ptq.formats.litertlm import Bundle, is_bundle, read_bundle
from ptq.formats.opening import open_container, path_or_bytes
from ptq.formats.task import Task, is_task
from ptq.language.calls import Calls
from ptq.language.corpus import VALIDATED_PASSAGES, Corpus, Passage
from ptq.language.text import open_for_text
from ptq.planning.shapes import with_inputs_of
from ptq.reports.explorer import write_node_data
from ptq.reports.quantization import DataRead
from ptq.reports.validation import LanguageValidation, Layers, Validation
from ptq.runtime.backends import backend_for, load_stream
from ptq.targets import load_target
from ptq.transform.metadata import misread_inputs

_MOST_TOKENS = 4096


def validate(
    original: PathLike | bytes,
    quantized: PathLike | bytes,
    data: Data,
    *,
    labels: PathLike | ArrayLike | None = None,
    layers: bool = False,
    backend: str | None = None,
    min_snr: float | None = None,
    report: PathLike | None = None,
    state: Mapping[str, str] | None = None,
    target: PathLike | None = None,
    tokenizer: PathLike | None = None,
    context: int | None = None,
    trust_data: bool = False,
) -> Validation:
    """Runs a float model or bundle and its quantized version on `data`, and compares the outputs.

    `layers` also ranks the operators by error, and suggests recipe rules that suit `target` (by
    default litert). `report` writes that as an HTML page or, to a .json file, for Model Explorer.
    The result's `check()` raises CheckError if an output is below `min_snr`. With a `tokenizer`,
    .tflite files take text, as bundles do. A language model is scored in passages of `context`
    tokens, and `layers` ranks its matrices.
    Labels in the data on which the float model is at chance are refused, unless you `trust_data`.
    """
    if min_snr is not None and not isfinite(min_snr):
        raise Error(f"the least SNR is {min_snr}; give a number of decibels, such as 20")
    if target is not None:
        load_target(target)  # A wrong name fails before the models run.
    sources = path_or_bytes(original), path_or_bytes(quantized)
    if tokenizer is not None and open_for_text(sources[0], tokenizer)[1]:
        data, tokenizer = Texts(data, tokenizer), None
    if tokenizer is None and any(map(is_task, sources)):
        if labels is not None or layers or report is not None or state or context is not None:
            raise Error(
                "--labels, --layers, --report, --state and --context are for one model, and a "
                ".task has several; unzip it and give one"
            )
        return _of_tasks(*sources, data, backend=backend, min_snr=min_snr)
    are_bundles = tokenizer is not None or any(map(is_bundle, sources))
    if are_bundles and (labels is not None or report is not None):
        raise Error(
            "--labels and --report do not work on text for a language model; leave them out"
        )
    if context is not None and not are_bundles:
        raise Error("--context is for text in a language model: give bundles, or a --tokenizer")
    first, second = (
        read_bundle(each, tokenizer) if are_bundles else open_container(each) for each in sources
    )
    paths, models = (first.path, second.path), (first.model(first.main), second.model(second.main))
    inputs = [*paths, target, *data_files(data), labels if isinstance(labels, str | Path) else None]
    is_node_data = report is not None and Path(report).suffix.lower() == ".json"
    if report is not None:
        check_output(report, NODE_DATA_FILE if is_node_data else REPORT_FILE, inputs)

    evaluator: Evaluator
    if isinstance(first, Bundle) and isinstance(second, Bundle):
        corpus = Corpus.read(first, models[0], data)
        passages = _passages(corpus, second, Calls(second, models[1]), context)
        evaluator, backend = BundleEvaluator(first, passages), backend or "litert"
        read = DataRead.of_text(corpus)
    else:
        samples = load_stream(data, with_inputs_of(*models), state or {})
        evaluator, read = Evaluator(first.path, samples), DataRead.of(samples)
        if labels is not None or samples.origin.labels or samples.origin.files:
            given = GivenSamples(first.path, models[0], samples, checked_count(models[0]))
            evaluator.labels = checked_labels(given, labels, trust_data=trust_data)
        backend = backend or backend_for(models[1])
    result = Validation(
        **dict(evaluator.compare(Candidate(second.path), backend=backend)),
        data=read,
        backend=backend,
        float_bytes=first.size,
        quantized_bytes=second.size,
        min_snr_db=min_snr,
    )
    if isinstance(evaluator, BundleEvaluator):
        result = _with_language_figures(result, evaluator, sum(map(len, passages[0])))

    result.warnings += Gate().verdict(result).losses  # What `apply` would refuse by default.
    if seem_swapped(*models):
        name = "the first model" if isinstance(sources[0], bytes) else sources[0]
        result.warnings.append(f"{name} is itself quantized; the float model comes first")
    result.warnings += misread_inputs(*models)
    if layers and isinstance(second, Bundle):
        from ptq.validation.matrices import analyze_matrices

        result.layers = analyze_matrices(corpus, second)
    elif layers or report is not None:
        from ptq.validation.layers import analyze_layers

        result.layers = analyze_layers(*paths, samples, backend, target)
    result.warnings += result.layers.warnings() if result.layers else []
    if report is not None and is_node_data:
        assert isinstance(result.layers, Layers)
        write_node_data(result.layers, models[0], report, inputs)
    elif report is not None:
        from ptq.reports.html import write_page

        write_page("validation.html", report, inputs, result=result, names=[p.name for p in paths])
    return result


def _of_tasks(
    original: PathLike | bytes,
    quantized: PathLike | bytes,
    data: Data,
    *,
    backend: str | None,
    min_snr: float | None,
) -> Validation:
    """Compares each model of a .task that the samples fit with the other's of that name."""
    first, second = open_container(original), open_container(quantized)
    if not (isinstance(first, Task) and isinstance(second, Task)):
        raise ModelError("only one of the files is a .task; give two, or unzip it and give a model")
    twins = {section.name: section for section in second.models}
    if lacking := [section.name for section in first.models if section.name not in twins]:
        raise ModelError(
            f"{second.label} lacks the model {lacking[0]}; compare a .task with the one that it "
            "was made from"
        )
    found, warnings = dict[str, Validation](), []
    for section, samples in load_for_each(data, {s: first.model(s) for s in first.models}).items():
        if isinstance(samples, DataError):
            warnings.append(f"{section.name} was not compared, since {samples}")
            continue
        paths = first.member(section).path, second.member(twins[section.name]).path
        with about(section.name):
            found[section.name] = own = validate(*paths, samples, backend=backend, min_snr=min_snr)
        warnings += [f"{section.name}: {warning}" for warning in own.warnings]
    latencies = [each.latency_ms for each in found.values()]
    whole = {
        "outputs": [output.within(name) for name, each in found.items() for output in each.outputs],
        "latency_ms": Pair(
            original=sum(each.original for each in latencies),
            quantized=sum(each.quantized for each in latencies),
        ),
        "accuracy": None,
        "warnings": warnings,
        "float_bytes": first.size,
        "quantized_bytes": second.size,
    }
    return next(iter(found.values())).model_copy(update=whole)


def _passages(
    corpus: Corpus, quantized: Bundle, calls: Calls, context: int | None
) -> list[Passage]:
    """The passages to score. Long ones are fewer, so that the work stays about the same."""
    original = corpus.bundle
    if calls.vocabulary != corpus.calls.vocabulary:
        raise ModelError(
            f"{original.label} knows {corpus.calls.vocabulary} tokens and {quantized.label} "
            f"{calls.vocabulary}; compare a bundle with the one that it was made from"
        )
    if context is None:
        return corpus.scored(VALIDATED_PASSAGES, calls.context)
    if not isinstance(context, Integral) or context < 2:
        raise Error(f"--context should be a whole number of tokens, at least 2, not {context!r}")
    for bundle, most in ((original, corpus.calls.context), (quantized, calls.context)):
        if context > most:
            raise Error(
                f"--context is {context}, and {bundle.label} has room for only {most} tokens; "
                f"give {most} or less"
            )
    if context > len(corpus.start) + len(corpus.tokens):
        raise DataError(
            f"--context is {context}, and the text has only {len(corpus.tokens)} tokens; "
            "give a longer text, or a smaller context"
        )
    count = min(VALIDATED_PASSAGES, -(-_MOST_TOKENS // context))
    return corpus.scored(count, calls.context, context)


def _with_language_figures(
    found: Validation, evaluator: BundleEvaluator, context: int
) -> LanguageValidation:
    """Restates a comparison in which each token was a sample, and the next token its label."""
    [logits] = found.outputs
    assert found.accuracy and found.accuracy.perplexity
    return LanguageValidation(
        **dict(found.model_copy(update={"samples": evaluator.passages, "accuracy": None})),
        tokens=found.samples,
        context=context,
        kl=logits.kl or 0,
        kl_stderr=evaluator.kl_stderr,
        perplexity=found.accuracy.perplexity.quantized,
        float_perplexity=found.accuracy.perplexity.original,
        top1_agreement=logits.top1_agreement or 0,
    )
