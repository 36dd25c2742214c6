"""Runs a quantized bundle: its main model on text, and its other models on made-up samples."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ptq.analysis.roles import EMBEDDERS
from ptq.errors import CheckError
from ptq.evaluation import made_up
from ptq.evaluation.evaluator import Candidate
from ptq.evaluation.gate import Basis, Gate, Verdict
from ptq.evaluation.language import BundleEvaluator
from ptq.files import Scratch
from ptq.formats import read_model
from ptq.formats.litertlm import Bundle, Section, read_bundle
from ptq.language.corpus import Corpus
from ptq.recipe import LoadedRecipe
from ptq.reports.quantization import Report
from ptq.result import Draft
from ptq.sections.report import is_changed
from ptq.text import listed


class TextCheck:
    def __init__(self, corpus: Corpus, passages: int, gate: Gate, basis: Basis) -> None:
        """Runs the float model, and raises ModelError if that fails."""
        self.gate, self._basis = gate, basis
        scored = corpus.scored(passages, corpus.calls.context)
        self.evaluator = BundleEvaluator(corpus.bundle, scored)
        self.evaluator.record()

    def verdict(self, draft: Draft) -> Verdict:
        comparison = self.evaluator.compare(Candidate(draft.path()), stage="Checking")
        return self.gate.verdict(comparison)._replace(basis=self._basis)


def untried_sections(original: Bundle, draft: Draft, *, is_on_text: bool) -> Iterator[str]:
    """Runs each changed model that no text reaches, and yields a warning for what stays unknown.

    Raises CheckError if one does not run, or gives values that are not finite.
    """
    quantized = read_bundle(draft.path())
    reached = {original.main.name, *EMBEDDERS.values()} if is_on_text else set()
    for before, after in zip(original.models, quantized.models, strict=True):
        if before.name in reached or before.nbytes == after.nbytes:
            continue
        scratch = Scratch()
        path = _copy(original, before, scratch.path / "float")
        if (evaluator := next(made_up.evaluators(path, read_model(path), {}, {}), None)) is None:
            yield f"{before.name} was not checked, since LiteRT cannot run its float model"
            continue
        found = evaluator.compare(Candidate(_copy(quantized, after, scratch.path / "quantized")))
        if not all(output.is_finite for output in found.outputs):
            raise CheckError(f"the quantized {before.name} gives values that are not finite")
        draft.report.notes.append(
            f"{before.name}: no text reaches it. It runs on made-up samples, with an SNR of "
            f"{found.snr_db:.1f} dB in its worst output."
        )


def obstacles(recipe: LoadedRecipe, before: Report) -> Iterator[str]:
    """What may have kept a repair from mending a bundle that the report `before` describes."""
    if recipe.strict:
        counts = Counter(op.got for op in before.operators if is_changed(op))
        yield f"its operators are {listed(f'{got} ({n})' for got, n in counts.most_common())}"
        yield "`strict` allows no repair; drop it, or widen them with rules"
        return
    yield "a repair widens only the main model, and leaves alone what your rules select"
    if recipe.kv_cache != "float32":
        yield f"its {recipe.kv_cache} caches may be too coarse; try a wider `kv_cache`"


def _copy(bundle: Bundle, section: Section, path: Path) -> Path:
    with path.open("wb") as file:
        bundle.copy(section, file)
    return path
