"""How well a quantized model predicts tokens, beside the float one."""

from dataclasses import dataclass

import numpy as np

from ptq.graph import Array

_MAX_LOSS = 700
"""Its exponential is still finite, as JSON needs."""


@dataclass
class Predictions:
    """Sums over tokens."""

    _count: int = 0
    _kl: float = 0
    _loss: float = 0
    _float_loss: float = 0
    _agreements: int = 0

    def add(self, want: Array, got: Array, target: int) -> None:
        """Takes both models' logits for one token, and the token that the text has there."""
        p, q = _log_softmax(want), _log_softmax(got)
        self._count += 1
        self._kl += float((np.exp(p) * (p - q)).sum())
        self._float_loss -= float(p[target])
        self._loss -= float(q[target])
        self._agreements += int(p.argmax() == q.argmax())

    @property
    def kl(self) -> float:
        return max(0, self._kl / self._count)

    @property
    def perplexity(self) -> float:
        return float(np.exp(min(self._loss / self._count, _MAX_LOSS)))

    @property
    def float_perplexity(self) -> float:
        return float(np.exp(min(self._float_loss / self._count, _MAX_LOSS)))

    @property
    def top1_agreement(self) -> float:
        return 100 * self._agreements / self._count


def _log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))
