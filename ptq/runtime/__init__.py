"""Runs models, or segments of them, on backends behind one protocol."""

from ptq.runtime.backends import BACKENDS, Backend, backend_for, open_backend, run_real
from ptq.runtime.cache import ActivationCache, Call, fed_states
from ptq.runtime.probes import exposed
from ptq.runtime.runner import Runner

__all__ = [
    "BACKENDS",
    "ActivationCache",
    "Backend",
    "Call",
    "Runner",
    "backend_for",
    "exposed",
    "fed_states",
    "open_backend",
    "run_real",
]
