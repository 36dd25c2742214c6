"""Short calls are timed rightly, however coarse the clocks are."""

import subprocess
import sys
import time

import pytest

from ptq.evaluation import timing

WINDOWS_TICK = 1 / 64


def busy_for(seconds):
    def call():
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            pass

    return call


def coarse(clock):
    return lambda: clock() // WINDOWS_TICK * WINDOWS_TICK


@pytest.mark.slow
@pytest.mark.parametrize("names", [["process_time"], ["process_time", "perf_counter"]])
def test_a_coarse_clock_gives_the_true_times(names, monkeypatch):
    for name in names:
        monkeypatch.setattr(timing, name, coarse(getattr(time, name)))
    monkeypatch.setattr(timing, "_clock", timing.cache(timing._clock.__wrapped__))
    assert timing.least_ms([busy_for(5e-5), busy_for(1e-4)], (3, 12)) == pytest.approx(
        [0.05, 0.1], rel=0.6
    )


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux coarsens its clock under a limit")
def test_a_limit_on_cpu_time_does_not_change_the_times():
    script = (
        "import resource; resource.setrlimit(resource.RLIMIT_CPU, (600, 600));"
        "from ptq.evaluation.timing import least_ms; from tests.evaluation.test_timing import *;"
        "print(*least_ms([busy_for(5e-5)], (2, 12)))"
    )
    root = __file__.rpartition("tests")[0]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert float(done.stdout) == pytest.approx(0.05, rel=0.6), done.stderr
