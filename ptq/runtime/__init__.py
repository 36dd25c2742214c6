"""Runs models, on backends behind one protocol."""

from ptq.runtime.backends import BACKENDS, Backend, open_backend, run_real
from ptq.runtime.probes import cut_after, exposed

__all__ = [
    "BACKENDS",
    "Backend",
    "cut_after",
    "exposed",
    "open_backend",
    "run_real",
]
