"""Compares two bundles by what they predict of a text, each in a child process."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np

from ptq.bundle import Bundle, read_bundle
from ptq.data import Data
from ptq.errors import CheckError, Error, ModelError
from ptq.evaluation.comparison import THREADS, Pair
from ptq.evaluation.metrics import ErrorSums, OutputError
from ptq.evaluation.summary import Validation
from ptq.files import Scratch
from ptq.graph import Array
from ptq.isolation import RuntimeFailure, isolated
from ptq.language import amounts
from ptq.language.calls import Calls
from ptq.language.conventions import DECODE, LOGITS
from ptq.language.corpus import Corpus, Passage
from ptq.language.driver import Driver
from ptq.language.metrics import Predictions
from ptq.progress import announce
from ptq.text import byte_size, counted, table

POOR_KL = 1.0
"""From about here, a model's text falls apart."""


class LanguageValidation(Validation):
    """`samples` counts passages, and `outputs` holds the logits.

    The latency is for one token, and the float model's is without XNNPACK, to save memory.
    """

    tokens: int
    kl: float
    """From the float model's prediction to the quantized one's, in nats a token."""
    perplexity: float
    float_perplexity: float
    top1_agreement: float
    """Percent of the tokens at which both find the same one most likely."""

    def check(self) -> None:
        if self.min_snr_db is not None and self.snr_db < self.min_snr_db:
            raise CheckError(
                f"the logits have an SNR of {self.snr_db:.2f} dB, below the required "
                f"{self.min_snr_db:g} dB; try an accurate recipe or wider types"
            )

    @property
    def extent(self) -> str:
        return f"{counted(self.tokens, 'token')} in {counted(self.samples, 'passage')}"

    @property
    def headline(self) -> str:
        return (
            f"KL {self.kl:.4f}, top-1 agreement {self.top1_agreement:.1f}%, "
            f"SNR of the logits {self.snr_db:.1f} dB"
        )

    def __str__(self) -> str:
        perplexity = "perplexity", f"{self.float_perplexity:.2f}", f"{self.perplexity:.2f}"
        size = "size", byte_size(self.float_bytes), byte_size(self.quantized_bytes)
        figures = table(["", ">float", ">quantized"], [perplexity, size])
        return f"{self.extent} on {self.backend}\n  {self.headline}\n\n{figures}"


def validate_bundles(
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
    passages = corpus.scored(amounts.VALIDATED_PASSAGES, calls.context)
    result = compare_bundles(original, quantized, passages, backend)
    result.min_snr_db = min_snr
    if any(tensor.form.is_quantized for op in model.operators for tensor in op.operands):
        result.warnings.append(f"{float_path} is itself quantized; the float model comes first")
    return result


def compare_bundles(
    original: Bundle, quantized: Bundle, passages: Sequence[Passage], backend: str = "litert"
) -> LanguageValidation:
    targets = [token for passage in passages for token in passage.scored]
    predictions, sums, seconds = Predictions(), ErrorSums(), []
    wanted = _runs("float", ModelError, original, None, passages)
    found = _runs("quantized", CheckError, quantized, backend, passages)
    with closing(wanted), closing(found):
        for target, (want, before), (got, after) in zip(targets, wanted, found, strict=True):
            predictions.add(want, got, target)
            sums.add(want, got)
            seconds.append((before, after))
            announce("Comparing", len(seconds), len(targets))
    before, after = (1000 * median(column) for column in zip(*seconds, strict=True))
    logits = OutputError(
        signature=DECODE,
        name=LOGITS,
        snr_db=sums.snr_db,
        cosine=sums.cosine,
        max_error=sums.max_error,
        top1_agreement=predictions.top1_agreement,
        kind="scores",
    )
    poor = f"with a KL of {predictions.kl:.2f}, expect poor text; try an accurate recipe or int8"
    return LanguageValidation(
        samples=len(passages),
        outputs=[logits],
        accuracy=None,
        latency_ms=Pair(original=before, quantized=after),
        warnings=[poor] * (predictions.kl > POOR_KL),
        backend=backend,
        float_bytes=original.size,
        quantized_bytes=quantized.size,
        min_snr_db=None,
        layers=None,
        tokens=len(targets),
        kl=predictions.kl,
        perplexity=predictions.perplexity,
        float_perplexity=predictions.float_perplexity,
        top1_agreement=predictions.top1_agreement,
    )


def _runs(
    which: str,
    failure: type[Error],
    bundle: Bundle,
    backend: str | None,
    passages: Sequence[Passage],
) -> Generator[tuple[Array, float], None, None]:
    scratch = Scratch()
    try:
        with closing(isolated(_logits, bundle, scratch.path, backend, passages)) as runs:
            for logits, seconds in runs:
                if not np.isfinite(logits).all():
                    raise failure(f"the {which} model gives logits that are not finite")
                yield logits.astype(np.float64), seconds
    except RuntimeFailure as reason:
        raise failure(
            f"the {which} model does not run on {backend or 'litert'}: {reason}"
        ) from None


def _logits(
    bundle: Bundle, folder: Path, backend: str | None, passages: Sequence[Passage]
) -> Iterator[tuple[Array, float]]:
    driver = Driver(bundle, folder, backend, THREADS)
    steps = driver.calls.prefills or [driver.calls.decode]
    for number, (prompt, scored) in enumerate(passages):
        driver.restart()
        driver.prefill(steps[number % len(steps)], prompt[:-1])
        for token in (prompt[-1], *scored[:-1]):
            start = perf_counter()
            yield driver.decode(token), perf_counter() - start
