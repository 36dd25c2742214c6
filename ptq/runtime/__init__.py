"""Runs models, or segments of them, on backends behind one protocol."""

from ptq.runtime.activations import ActivationCache, Call, Runner, fed_states
from ptq.runtime.backends import (
    BACKENDS,
    Backend,
    Feedback,
    backend_for,
    load_stream,
    open_backend,
    run_real,
)
from ptq.runtime.probes import Probe, exposed

__all__ = [
    "BACKENDS",
    "ActivationCache",
    "Backend",
    "Call",
    "Feedback",
    "Probe",
    "Runner",
    "backend_for",
    "exposed",
    "fed_states",
    "load_stream",
    "open_backend",
    "run_real",
]
