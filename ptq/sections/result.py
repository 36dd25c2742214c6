"""A quantized bundle, ready to be saved."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from ptq.bundle import Bundle, BundleFile, read_bundle
from ptq.errors import CheckError
from ptq.files import PathLike, Scratch
from ptq.graph import Model
from ptq.language import amounts
from ptq.language.corpus import Corpus
from ptq.result import Result
from ptq.sections.report import BundleReport


class BundleResult(Result):
    report: BundleReport

    def __init__(
        self,
        bundle: Bundle,
        main: Model,
        file: BundleFile,
        report: BundleReport,
        inputs: Iterable[PathLike | None],
        recipe: Callable[[Path], str],
    ) -> None:
        super().__init__(main, file, report, inputs, recipe)
        self._bundle = bundle

    def _check_on(self, corpus: Corpus, min_snr: float | None) -> None:
        """Nothing is repaired: logits that are far apart in dB can still predict alike."""
        from ptq.evaluation.language import compare_bundles

        passages = corpus.scored(amounts.CHECKED_PASSAGES, corpus.calls.context)
        try:
            found = compare_bundles(self._bundle, self._as_bundle(), passages)
            found.min_snr_db = min_snr
            found.check()
        except CheckError as error:
            raise CheckError(f"{error}; nothing was written") from None
        report = self.report
        report.checked_samples, report.error = found.samples, found.outputs
        report.kl, report.perplexity = found.kl, found.perplexity
        report.float_perplexity = found.float_perplexity
        report.warnings += found.warnings
        report._check_lines = [
            f"against the float model, on {found.extent}",
            found.headline,
            f"perplexity {found.float_perplexity:.2f} -> {found.perplexity:.2f}",
        ]

    def _as_bundle(self) -> Bundle:
        written = read_bundle(self._paths()[1])
        return replace(written, label="the quantized bundle", scratch=self._scratch)

    def _paths(self) -> tuple[Path, Path]:
        scratch = self._scratch or Scratch()
        quantized = scratch.path / "quantized.litertlm"
        if self._scratch is None:
            with quantized.open("wb") as file:
                self._file.write(file)
            self._scratch = scratch
        return self._bundle.path, quantized
