"""Runs models, or segments of them, on backends behind one protocol."""

from ptq.runtime.backends import BACKENDS, Backend, backend_for, open_backend, run_real
from ptq.runtime.cache import ActivationCache, Call, fed_states
from ptq.runtime.feedback import Feedback, load_stream
from ptq.runtime.probes import Probe, exposed
from ptq.runtime.runner import Runner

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
