"""Text that a model writes itself, to calibrate on when the user has none."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ptq.bundle import Bundle
from ptq.errors import ModelError
from ptq.language.driver import Driver
from ptq.language.tokenizers import Tokenizer

SEED = 0


def write_passages(bundle: Bundle, folder: Path, lengths: Sequence[int]) -> Iterator[list[int]]:
    """Samples from the model's own distribution, without ever stopping early."""
    driver, tokenizer = Driver(bundle, folder, "litert"), Tokenizer(bundle)
    size = min(tokenizer.size, driver.calls.vocabulary)
    stops = [token for token in tokenizer.stops if token < size]
    random = np.random.default_rng(SEED)
    for length in lengths:
        # After the start token alone, a chat model would write its system prompt every time.
        tokens = [*tokenizer.start, int(random.integers(size))]
        driver.restart()
        driver.prefill(driver.calls.decode, tokens[:-1])
        while len(tokens) < length:
            logits = driver.decode(tokens[-1])[:size].astype(np.float64)
            if not np.isfinite(logits.max()):
                raise ModelError(f"the logits of {bundle.label} are not finite; export it again")
            logits[stops] = -np.inf
            sums = np.exp(logits - logits.max()).cumsum()
            tokens.append(int(sums.searchsorted(random.random() * sums[-1], "right")))
        yield tokens[:length]
