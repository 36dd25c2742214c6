"""Runs models, on backends behind one protocol."""

from ptq.runtime.backends import BACKENDS, Backend, open_backend, run_real
from ptq.runtime.probes import exposed

__all__ = [
    "BACKENDS",
    "Backend",
    "exposed",
    "open_backend",
    "run_real",
]
