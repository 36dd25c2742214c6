"""Runs models: the backends behind one protocol, and the child processes that hold them."""

from ptq.runtime.backends import BACKENDS, Backend, open_backend, run_real
from ptq.runtime.isolation import RuntimeFailure, isolated
from ptq.runtime.probes import exposed

__all__ = [
    "BACKENDS",
    "Backend",
    "RuntimeFailure",
    "exposed",
    "isolated",
    "open_backend",
    "run_real",
]
