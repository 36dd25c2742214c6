"""Outputs never take the place of a user's own files, and give away none of their paths."""

import os
import shutil
import signal
import stat
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ptq import Error, Quantizer, Statistics
from ptq.files import (
    MODEL_FILE,
    RECIPE_FILE,
    Scratch,
    all_or_none,
    atomic_output,
    check_output,
)
from ptq.isolation import isolated
from tests.builder import Net, small_cnn
from tests.evaluation.pairs import command, strict_json
from tests.shortcuts import quantized

_NET = Net(count=32)
MODEL, DATA = _NET.bytes(y=_NET.dense(_NET.input(1, 64), 32)), _NET.data
TUNE = "tune m.tflite --data d.npz --min-snr 20"
WRITERS = {
    "out.tflite": "apply fp16 m.tflite --no-check -o out.tflite",
    "out.yaml": "apply fp16 m.tflite --no-check -o beside.tflite --save-recipe out.yaml",
    "out.statistics": "calibrate int8-static m.tflite --data d.npz -o out.statistics",
    "out.npz": "run m.tflite --data d.npz -o out.npz",
    "out.onnx": "export m.tflite -o out.onnx",
    "out.cc": "export m.tflite -o out.cc",
    "out.h": "export m.tflite -o out.cc",
    "small.tflite": "export m.tflite --strip -o small.tflite",
    "out.html": "validate m.tflite q.tflite --data d.npz --report out.html",
    "tuned.tflite": f"{TUNE} -o tuned.tflite",
    "tuned.yaml": f"{TUNE} -o beside.tflite --save-recipe tuned.yaml",
    "tuned.html": f"{TUNE} -o beside.tflite --report tuned.html",
}
"""By a file that it writes, a command."""


@cache
def result():
    return quantized(MODEL, "int8-static", DATA)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.tflite").write_bytes(MODEL)
    Path("q.tflite").write_bytes(result().to_bytes())
    np.savez("d.npz", **DATA)
    return tmp_path


def ptq(line):
    return command(*line.split())


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(line, cause):
    before, done = contents(), ptq(line)
    assert (done.exit_code, cause in done.stderr) == (2, True), done.stderr
    assert contents() == before


@pytest.mark.slow
@pytest.mark.parametrize(("name", "line"), WRITERS.items(), ids=WRITERS)
def test_an_output_replaces_an_empty_file_and_its_own_but_not_the_users(name, line):
    for text in ("rules: []\n", "<!doctype html>\n<title>My: own report</title>", "// Mine\n"):
        (path := Path(name)).write_text(text)
        assert_refused(line, f"{name} is not ")
    path.write_bytes(b"")
    path.chmod(0o640)
    for _ in range(2):
        old = path.stat().st_ino
        assert ptq(line).exit_code == 0
        assert path.stat().st_size and path.stat().st_ino != old
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
    path.chmod(0o444)
    assert_refused(line, "read-only")


def test_an_output_does_not_replace_one_of_another_kind():
    names = [f"out.{suffix}" for suffix in ("tflite", "yaml", "statistics", "npz", "onnx")]
    for name in names:
        assert ptq(WRITERS[name]).exit_code == 0
    Path("bundle").write_bytes(b"LITERTLM\1\0\0\0" + bytes(64))
    shutil.copy("d.npz", "samples")
    made = {name: Path(name).read_bytes() for name in [*names, "bundle", "samples"]}
    for name in names:
        for other in made.keys() - {name}:
            Path(name).write_bytes(made[other])
            assert_refused(WRITERS[name], "would be replaced")


def test_python_saves_keep_to_the_same_rules():
    Quantizer(MODEL).calibrate("int8-static", DATA).save("s")
    saves = [Statistics.load("s").save, result().save, result().save_recipe, result().export]
    for number, save in enumerate(saves):
        (script := Path("data.py")).write_text("def samples(): ...")
        with pytest.raises(Error, match="would be replaced"):
            save(script)
        assert script.read_text() == "def samples(): ..."
        save(str(number))
        save(str(number))


def test_files_of_earlier_releases_are_replaced():
    Path("out.yaml").write_text(
        "extends: fp16\ntarget: litert\nmin_snr: null  # The rules are final.\n"
    )
    for name in ("out.cc", "out.h"):
        Path(name).write_bytes(
            b"// Written by `ptq export`. Export the model again instead of editing this file.\r\n"
        )
    Path("out.html").write_text(
        '<!doctype html>\n<html lang="en">\n<head>\n<link rel="icon" href="data:,">\n'
        "<title>q.tflite: quantization report</title>"
    )
    np.savez("out.npz", **{"y": [0], "input/x": [0], "op0/0": [0]})
    for name in ("out.yaml", "out.cc", "out.html", "out.npz"):
        assert ptq(WRITERS[name]).exit_code == 0


def test_run_replaces_its_output_for_another_model_but_no_samples_with_labels():
    net = Net()
    Path("other.tflite").write_bytes(net.bytes(z=net.op("NEG", [net.input(1, 64)])))
    assert ptq("run other.tflite --data d.npz -o out.npz").exit_code == 0
    assert ptq(WRITERS["out.npz"]).exit_code == 0
    np.savez("out.npz", y=[0], **DATA)
    assert_refused(WRITERS["out.npz"], "is not an output of `ptq run`")


def test_a_saved_recipe_without_its_first_line_is_the_users():
    result().save_recipe(path := Path("out.yaml"))
    path.write_text(path.read_text().partition("\n")[2])
    assert_refused(WRITERS["out.yaml"], "is not a recipe that ptq wrote")


def test_a_link_stays_and_stands_for_its_file():
    Path("store").mkdir()
    (link := Path("out.tflite")).symlink_to("store/model")
    for _ in range(2):
        result().save(link)
        assert link.is_symlink() and Path("store/model").read_bytes() == result().to_bytes()
    Path("store/model").write_text("Mine")
    assert_refused(WRITERS["out.tflite"], "would be replaced")
    Path("out.onnx").symlink_to("out.onnx")
    assert_refused(WRITERS["out.onnx"], "cannot write out.onnx")
    Path("out.h").symlink_to("out.cc")
    assert_refused(WRITERS["out.cc"], "same file as another output")


@pytest.mark.parametrize(
    "line",
    [
        "apply int8-static m.tflite -o {}",
        "apply int8-static m.tflite --save-recipe {}",
        "calibrate int8-static m.tflite -o {}",
        "run m.tflite -o {}",
        "validate m.tflite q.tflite --report {}",
        "tune m.tflite --min-snr 20 --report {}",
    ],
)
def test_a_folder_that_cannot_be_written_is_found_before_the_samples_are_read(line):
    (locked := Path("locked")).mkdir(0o555)
    if os.access(locked, os.W_OK) and not (locked := Path("/proc/self")).is_dir():
        pytest.skip("root can write in every folder here")
    line = line.format(locked / "out") + " --data missing.npz"
    assert_refused(line, "no file can be made in its folder")


def test_outputs_appear_together_or_not_at_all():
    before = contents()
    with pytest.raises(Error, match="would be replaced"), all_or_none():
        result().save_recipe("out.yaml")
        result().save("d.npz")
    assert contents() == before


def test_a_private_file_is_private_while_it_is_written_and_keeps_its_owner():
    (path := Path("q.tflite")).chmod(0o600)
    if os.geteuid() == 0:
        os.chown(path, 1234, 5678)
    old = path.stat()
    with atomic_output(path, MODEL_FILE) as file:
        new = os.fstat(file.fileno())
    assert (new.st_mode, new.st_uid, new.st_gid) == (old.st_mode, old.st_uid, old.st_gid)


def test_a_name_that_is_too_long_is_bad_input():
    with pytest.raises(Error, match="cannot write"):
        check_output("a" * 300, RECIPE_FILE)


@pytest.mark.slow
@pytest.mark.parametrize("data", ["d.npz", "{images: photos, mean: 128, std: 128}"])
@pytest.mark.parametrize("saved", ["saved.yaml", "a/b/saved.yaml", "link/saved.yaml"])
def test_a_saved_recipe_moves_with_its_project(folder, monkeypatch, data, saved):
    model, samples = small_cnn(count=4)
    (project := folder / "project").mkdir()
    monkeypatch.chdir(project)
    for name in ("a/b", "photos"):
        Path(name).mkdir(parents=True)
    Path("link").symlink_to("a/b")
    np.savez("d.npz", **samples)
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), "u1")):
        Image.fromarray(pixels).save(f"photos/{number}.png")
    Path("board.yaml").write_text("extends: tflite-micro")
    Path("r.yaml").write_text(f"extends: int8-static\ntarget: board.yaml\ndata: {data}")
    first = quantized(model, "r.yaml")
    monkeypatch.chdir(folder)
    first.save_recipe(project / saved)
    moved = project.rename(folder / "moved") / saved
    assert str(folder) not in moved.read_text()
    assert quantized(model, moved).to_bytes() == first.to_bytes()


def test_no_output_holds_an_absolute_path(folder):
    Path("board.yaml").write_text("extends: tflite-micro")
    Path("r.yaml").write_text("{extends: int8-static, target: board.yaml, data: d.npz}")
    Path("out").mkdir()
    tune = "tune @m.tflite --data @d.npz --from @r.yaml --min-snr 20 --json -o @out/t.tflite"
    lines = [
        "apply @r.yaml @m.tflite -o @out/a.tflite --save-recipe @out/a.yaml",
        "calibrate @r.yaml @m.tflite -o @out/statistics",
        "export @q.tflite --target @board.yaml -o @out/m.cc",
        "export @q.tflite --target @board.yaml -o @out/m.onnx",
        "validate @q.tflite @m.tflite --data @d.npz --report @out/swapped.html",
        f"{tune} --save-recipe @out/t.yaml --report @out/t.html",
    ]
    for line in lines:
        done = command(*(word.replace("@", f"{folder}/") for word in line.split()))
        assert done.exit_code == 0, done.stderr
    assert "target: board.yaml" in strict_json(done.stdout)["recipe"]
    assert "target: ../board.yaml" in Path("out/t.yaml").read_text()
    assert [path for path, held in contents().items() if bytes(folder) in held] == []


_WAITING = """
import pathlib, time, numpy
def samples():
    yield from numpy.load("d.npz")["x"]
    pathlib.Path("waiting").touch()
    while not pathlib.Path("go").exists():
        time.sleep(0.02)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "disposition", "status"),
    [
        (signal.SIGHUP, signal.SIG_DFL, 129),
        (signal.SIGTERM, signal.SIG_DFL, 143),
        (signal.SIGHUP, signal.SIG_IGN, 0),
    ],
)
def test_a_signal_leaves_no_samples_and_nohup_holds(folder, how, disposition, status):
    Path("data.py").write_text(_WAITING)
    (temporary := folder / "temporary").mkdir()
    line = "-m ptq apply int8-static m.tflite --data data.py:samples -o out"
    with subprocess.Popen(
        [sys.executable, *line.split()],
        env=os.environ | {"TMPDIR": str(temporary)},
        preexec_fn=lambda: signal.signal(how, disposition),
        start_new_session=True,
    ) as process:
        while not Path("waiting").exists() and process.poll() is None:
            time.sleep(0.02)
        spooled = list(temporary.glob("*/samples"))
        for _ in range(2):  # From the terminal, and from the shell.
            os.killpg(process.pid, how)
        Path("go").touch()
    assert spooled and not list(temporary.iterdir())
    assert (process.returncode, Path("out").exists()) == (status, status == 0)


def _spool():
    scratch = Scratch()
    yield scratch.path
    time.sleep(60)


def test_the_temporary_files_of_a_killed_child_are_removed():
    items = isolated(_spool)
    assert (path := next(items)).is_dir()
    items.close()
    assert not path.exists()
