"""Calibration in several processes, and on a real Dask cluster on this machine."""

import os
import signal
import socket

import pytest

import ptq
from ptq.progress import listening
from tests.builder import small_cnn
from tests.judges import outputs, snr
from tests.shortcuts import quantized

MODEL, DATA = small_cnn(count=400)


@pytest.fixture(scope="module")
def expected():
    return quantized(MODEL, "int8-static", DATA).to_bytes()


@pytest.mark.parametrize("jobs", [2, 3])
def test_jobs_give_the_same_bytes(expected, jobs):
    assert quantized(MODEL, "int8-static", DATA, jobs=jobs).to_bytes() == expected


@pytest.mark.slow
def test_cluster_gives_the_same_although_a_worker_is_killed_midway(cluster, expected):
    victims = [next(iter(cluster.workers.values())).pid]

    def kill_one(stage, done, total):
        if stage == "Calibrating" and victims and done < total / 2:
            os.kill(victims.pop(), signal.SIGKILL)

    with listening(kill_one):
        result = quantized(MODEL, "int8-static", DATA, scheduler=cluster.scheduler_address)
    assert not victims
    assert result.to_bytes() == expected

    here, there = (
        outputs(quantized(MODEL, "int16x8-accurate", DATA, scheduler=address).to_bytes(), DATA)["y"]
        for address in (None, cluster.scheduler_address)
    )
    assert snr(here, there) > 50


def test_scheduler_that_does_not_answer_is_named(monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr("ptq.calibration.workers.CONNECT_SECONDS", 0.2)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(ptq.Error, match="no Dask scheduler answers"):
            quantized(MODEL, "int8-static", DATA, scheduler=address)
