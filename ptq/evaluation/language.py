"""Compares bundles by what they predict of a text, token by token on their own caches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from time import perf_counter

import numpy as np

from ptq.analysis.roles import DECODE, LOGITS
from ptq.data import Sample, Samples
from ptq.evaluation.evaluator import Evaluator, Run
from ptq.evaluation.kinds import OutputKinds
from ptq.files import Scratch
from ptq.formats.litertlm import Bundle, read_bundle
from ptq.language.corpus import Passage
from ptq.language.driver import Driver

_PROMPT, _TOKEN = "prompt", "token"


class BundleEvaluator(Evaluator):
    """Each predicted token is a sample, and the token that the text has there is its label."""

    def __init__(self, original: Bundle, passages: Sequence[Passage]) -> None:
        labels = np.array([token for passage in passages for token in passage.scored])
        super().__init__(original.path, Samples.spool(_samples(passages)), labels=labels)
        self.passages = len(passages)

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


def _samples(passages: Sequence[Passage]) -> Iterator[Sample]:
    """The token to decode, and at the start of a passage the prompt before it."""
    feeds = (
        {_TOKEN: np.array(token)} | ({} if at else {_PROMPT: np.array(prompt[:-1], int)})
        for prompt, scored in passages
        for at, token in enumerate([prompt[-1], *scored[:-1]])
    )
    return (Sample(number, 0, inputs) for number, inputs in enumerate(feeds))


def _runs(path: Path, backend: str | None, threads: int, samples: Samples) -> Iterator[Run]:
    scratch = Scratch()
    driver = Driver(read_bundle(path), scratch.path, backend, threads)
    steps, passages = driver.calls.prefills or [driver.calls.decode], 0
    for sample in samples:
        if _PROMPT in sample.inputs:
            driver.restart()
            driver.prefill(steps[passages % len(steps)], sample.inputs[_PROMPT].tolist())
            passages += 1
        start = perf_counter()
        logits = driver.decode(int(sample.inputs[_TOKEN]))
        yield Run(sample._replace(inputs={LOGITS: logits}), perf_counter() - start)
