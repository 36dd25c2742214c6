"""How many threads to use, and how they wait."""

import os

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

QUIET_BLAS = {"OPENBLAS_THREAD_TIMEOUT": "16"}
"""For the environment of our own processes. Idle BLAS threads would spin on the runtime's cores."""
