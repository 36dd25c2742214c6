"""Compares bundles: by what they predict of a text, and model by model where no text applies."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from ptq.analysis.roles import DECODE, EMBEDDERS, LOGITS
from ptq.data import Sample, Samples
from ptq.errors import CheckError, DataError, ModelError
from ptq.evaluation import made_up
from ptq.evaluation.evaluator import Candidate, Evaluator, Run
from ptq.evaluation.gate import Basis
from ptq.evaluation.kinds import OutputKinds
from ptq.evaluation.tasks import log_softmax
from ptq.files import Scratch
from ptq.formats import read_model
from ptq.formats.container import Section
from ptq.formats.litertlm import Bundle, read_bundle
from ptq.graph import Array, Model
from ptq.language.corpus import CHECKED_PASSAGES, MADE_UP_BYTES, PROSE, Corpus, Passage
from ptq.language.driver import Driver
from ptq.language.text import Tokenizer, tokenizer_of

_PROMPT, _SCORED = "prompt", "scored"
_LONGEST_CHECKED = 4096


class BundleEvaluator(Evaluator):
    """Each predicted token is a sample, and the token that the text has there is its label."""

    def __init__(self, original: Bundle, passages: Sequence[Passage]) -> None:
        labels = np.array([token for passage in passages for token in passage.scored])
        super().__init__(original.path, Samples.spool(_samples(passages)), labels=labels)
        self.passages, self._lengths = len(passages), [len(each.scored) for each in passages]
        self._divergences: list[float] = []

    @property
    def kl_stderr(self) -> float:
        """The standard error of the last comparison's KL: by token or by passage, the greater."""
        parts = np.split(by_token := np.array(self._divergences), np.cumsum(self._lengths)[:-1])
        by_passage = np.array([part.mean() for part in parts])
        return max(float(x.std() / max(len(x) - 1, 1) ** 0.5) for x in (by_token, by_passage))

    def _side_by_side(
        self, candidates: Iterable[Candidate], backend: str | None, stage: str
    ) -> Iterator[tuple[Run, Run]]:
        self._divergences.clear()
        for pair in super()._side_by_side(candidates, backend, stage):
            self._divergences.append(divergence(*(run.sample.inputs[LOGITS] for run in pair)))
            yield pair

    @cached_property
    def is_stream(self) -> bool:
        return False

    @cached_property
    def kinds(self) -> dict[int, OutputKinds]:
        return {0: OutputKinds({LOGITS: "scores"}, {LOGITS: "tokens"}, [])}

    def _work(
        self, path: Path, samples: Samples, backend: str | None, *, is_float: bool
    ) -> tuple[str, Callable[[], Iterator[Run]]]:
        """The float model runs without XNNPACK, which would copy its weights."""
        backend = backend or "litert"
        return backend, partial(_runs, path, None if is_float else backend, self._threads, samples)

    def _signature(self, entry: int) -> str:
        return DECODE


def divergence(want: Array, got: Array) -> float:
    """The mean KL divergence between the predictions that two arrays of logits make."""
    p, q = map(log_softmax, (want, got))
    # The terms of expm1 sum to 0. They cancel the first order, so that float32 is enough.
    gains = np.minimum(q - p, 80)
    return float((np.exp(p) * (np.expm1(gains) - gains)).sum(-1).mean())


def _samples(passages: Sequence[Passage]) -> Iterator[Sample]:
    """A sample for each predicted token. The first of a passage holds all of that."""
    feeds = (
        {} if at else {_PROMPT: np.array(prompt), _SCORED: np.array(scored)}
        for prompt, scored in passages
        for at in range(len(scored))
    )
    return (Sample(number, 0, inputs) for number, inputs in enumerate(feeds))


def _runs(path: Path, backend: str | None, threads: int, samples: Samples) -> Iterator[Run]:
    scratch = Scratch()
    driver = Driver(read_bundle(path), scratch.path, backend, threads)
    for turn, first in enumerate(sample for sample in samples if sample.inputs):
        prompt, scored = (first.inputs[key].tolist() for key in (_PROMPT, _SCORED))
        found = driver.predictions(prompt, scored, turn)
        for number, (logits, seconds) in enumerate(found, first.number):
            yield Run(Sample(number, 0, {LOGITS: logits}), seconds)


def built_in_text(bundle: Bundle, main: Model) -> Corpus | None:
    """ptq's own prose, or None if the bundle takes no text. Raises if its tokenizer is damaged."""
    if bundle.tokenizer:  # The user asks for text, and has to know if that cannot be.
        return Corpus.read(bundle, main, PROSE)
    if tokenizer_of(bundle) is None:
        return None
    Tokenizer(bundle)
    with suppress(ModelError, DataError):
        return Corpus.read(bundle, main, PROSE)
    return None


def text_evaluator(
    given: Corpus | None, built_in: Corpus | None, *, is_fitted: bool, has_ranges: bool = False
) -> tuple[BundleEvaluator, Basis] | None:
    """An evaluator on the user's text, or on the built-in one if calibration used all of that.

    `is_fitted` says whether the result learned from the user's text. If it `has_ranges`, for
    integer caches or activations, one passage is long: calibration sees only the first positions.
    """
    recorded = partial(_recorded, longest=_LONGEST_CHECKED if has_ranges else 0)
    if given:
        unused = given.unused() if is_fitted else None
        if unused:
            return recorded(unused, CHECKED_PASSAGES), "held-out"
        if not (is_fitted and built_in):
            return recorded(given, CHECKED_PASSAGES), "given"
    if built_in:
        passages = max(1, int(MADE_UP_BYTES // built_in.bundle.size))
        with suppress(ModelError):  # LiteRT's interpreter lacks some of LiteRT-LM's operators.
            return recorded(built_in, passages), "made-up"
    return None


def _recorded(corpus: Corpus, count: int, longest: int) -> BundleEvaluator:
    """Runs the float model, and raises ModelError if that fails.

    Further text before its prompt brings the last passage up to the `longest` length.
    """
    *passages, (prompt, scored) = corpus.scored(count, corpus.calls.context)
    missing = min(longest, corpus.calls.context) - len(prompt) - len(scored)
    others = corpus.tokens[(len(passages) + 1) * (len(prompt) + len(scored)) :] or prompt
    filler, at = [*islice(cycle(others), max(missing, 0))], len(corpus.start)
    passages.append(Passage([*prompt[:at], *filler, *prompt[at:]], scored))
    evaluator = BundleEvaluator(corpus.bundle, passages)
    evaluator.record()
    return evaluator


def snrs_without_text(
    original: Bundle, quantized: Bundle, *, has_text: bool
) -> Iterator[tuple[str, float | None]]:
    """The name and the SNR, on made-up samples, of each changed model that no text reaches.

    The SNR is None if the float model does not run. Raises CheckError if only the quantized one
    fails, or gives values that are not finite.
    """
    reached = {original.main.name, *EMBEDDERS.values()} if has_text else set()
    for before, after in zip(original.models, quantized.models, strict=True):
        if before.name in reached or before.nbytes == after.nbytes:
            continue
        scratch = Scratch()
        path = _copy(original, before, scratch.path / "float")
        evaluator = next(made_up.evaluators(path, read_model(path), {}, {}), None)
        if evaluator is None:
            yield before.name, None
            continue
        found = evaluator.compare(Candidate(_copy(quantized, after, scratch.path / "quantized")))
        if not all(output.is_finite for output in found.outputs):
            raise CheckError(f"the quantized {before.name} gives values that are not finite")
        yield before.name, found.snr_db


def _copy(bundle: Bundle, section: Section, path: Path) -> Path:
    with path.open("wb") as file:
        bundle.copy(section, file)
    return path
