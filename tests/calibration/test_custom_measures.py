"""Measures that a plug-in defines."""

import json
import sys
import zipfile
from dataclasses import dataclass, field
from importlib import import_module

import numpy as np
import pytest

import ptq
from ptq import Statistics
from ptq.calibration import Calibrator, Stage, Workers
from ptq.data import load_samples
from ptq.isolation import OutOfMemory
from ptq.plugin import Array, Measure, Request
from ptq.plugin import Range as BuiltInRange
from tests.builder import Net

NET = Net(count=8)
X = NET.input(1, 16)
MODEL, SAMPLES = NET.model(y=NET.dense(X)), NET.data["x"]


@dataclass
class Kept(Measure):
    """Holds on to what it is given, in several types."""

    seen: list[Array] = field(default_factory=list)
    peak: float = 0
    shapes: dict[tuple[int, ...], None] = field(default_factory=dict, init=False)

    def add(self, values):
        self.seen.append(values)
        self.peak = max(self.peak, values.max())
        self.shapes[values.shape] = None

    def merge(self, other):
        self.seen += other.seen
        self.peak = max(self.peak, other.peak)


@dataclass
class Range(BuiltInRange):
    count: int = 0

    def add(self, values):
        super().add(values)
        self.count += 1

    def merge(self, other):
        super().merge(other)
        self.count += other.count


class Other:
    @dataclass
    class Range(Range):
        def add(self, values):
            super().add(2 * values)


class Faulty(Kept):
    def add(self, values):
        raise ValueError("a typo")


class Greedy(Kept):
    def add(self, values):
        np.empty(1 << 60, np.uint8)


class Forgetful(Kept):
    def add(self, values):
        self.total = values.sum()


KINDS = Kept, BuiltInRange, Range, Other.Range


def calibrated(samples=SAMPLES, kinds=KINDS, **workers):
    calibrator = Calibrator(load_samples(samples, MODEL), workers=Workers(**workers))
    calibrator.measure(MODEL, Stage(), [Request(kind, X) for kind in kinds])
    return Statistics("model", len(samples), calibrator.store)


def assert_covers_all_samples(statistics):
    requests = [Request(kind, X) for kind in KINDS]
    found = Calibrator(store=statistics._store, is_saved=True).measure(MODEL, Stage(), requests)
    kept, built_in, counted, doubled = measures = [found[request] for request in requests]
    assert tuple(map(type, measures)) == KINDS
    np.testing.assert_array_equal(np.sort(kept.seen, None), np.sort(SAMPLES, None))
    assert type(kept.peak) is np.float32 and kept.shapes == {(1, 16): None}
    assert kept.peak == built_in.high == counted.high == doubled.high / 2 == SAMPLES.max()
    assert counted.count == doubled.count == len(SAMPLES)


@pytest.mark.parametrize("jobs", [1, 2])
def test_they_are_measured_and_told_apart(jobs):
    assert_covers_all_samples(calibrated(jobs=jobs))


@pytest.mark.slow
def test_they_are_measured_on_a_cluster(cluster):
    assert_covers_all_samples(calibrated(scheduler=cluster.scheduler_address))


def test_they_are_saved_loaded_and_merged_in_any_order(tmp_path):
    def reloaded(statistics):
        statistics.save(tmp_path / "s")
        return Statistics.load(tmp_path / "s")

    first, second = calibrated(SAMPLES[:3]), calibrated(SAMPLES[3:])
    assert_covers_all_samples(reloaded(first.merge(second)))
    assert_covers_all_samples(first.merge(reloaded(second)))
    assert_covers_all_samples(reloaded(reloaded(first).merge(reloaded(second))))


def test_a_file_cannot_have_a_module_imported(tmp_path, monkeypatch):
    (tmp_path / "named_by_a_file.py").write_text("class Kind: ...")
    monkeypatch.syspath_prepend(tmp_path)
    entry = {"stage": "", "kind": "named_by_a_file:Kind", "subgraph": 0, "tensor": 0}
    entry |= {"patches": None, "numbers": {"count": 1}, "arrays": []}
    header = {"format": "ptq-statistics", "version": 1, "model": "", "samples": 1}
    with zipfile.ZipFile(tmp_path / "s", "w") as archive:
        archive.writestr("header.json", json.dumps(header | {"measures": [entry]}))
    statistics = Statistics.load(tmp_path / "s")
    statistics.merge(statistics).save(tmp_path / "merged")
    assert "named_by_a_file" not in sys.modules


def test_a_child_that_was_already_waiting_finds_a_new_module(tmp_path, monkeypatch):
    calibrated()
    (tmp_path / "late.py").write_text("from ptq.plugin import Range\nclass Late(Range): ...")
    monkeypatch.syspath_prepend(tmp_path)
    assert calibrated(kinds=[import_module("late").Late]).samples == 8


def test_a_class_that_children_cannot_import_is_named():
    class Local(Kept): ...

    for kind in (Local, type("Scripted", (Kept,), {"__module__": "__main__"})):
        with pytest.raises(ptq.Error, match=f"cannot import the measure .*{kind.__name__}; define"):
            calibrated(kinds=[kind])


def test_a_fault_in_a_measure_is_not_blamed_on_the_runtime():
    with pytest.raises(ptq.Error, match=r"^the measure .*Faulty failed: ValueError\('a typo'\)"):
        calibrated(kinds=[Faulty])
    with pytest.raises(OutOfMemory, match=r"^out of memory \(Unable to allocate"):
        calibrated(kinds=[Greedy])


def test_state_outside_of_the_fields_is_not_lost_silently(tmp_path):
    with pytest.raises(ptq.Error, match="'total' is not a field"):
        calibrated(kinds=[Forgetful]).save(tmp_path / "s")
    assert not list(tmp_path.iterdir())
