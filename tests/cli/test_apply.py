import json
import os
import re
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from PIL import Image

from ptq import Quantizer
from ptq.recipe.loading import built_in
from tests.builder import Net, small_cnn
from tests.evaluation.pairs import command

MODEL, DATA = small_cnn()
PTQ = [sys.executable, "-m", "ptq"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.tflite").write_bytes(MODEL)
    np.savez("d.npz", **DATA)
    return tmp_path


def without_progress(text):
    """A busy machine is slow enough to show some."""
    return re.sub(r"(?m)^[\w ]+: \d+%.*\n", "", text)


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_writes_beside_the_model_what_the_api_gives(folder):
    done = command("apply", "int8-static", "m.tflite", "--data", "d.npz")
    written = (folder / "m.int8-static.tflite").read_bytes()
    assert written == Quantizer(MODEL).quantize("int8-static", DATA).to_bytes()
    assert (done.exit_code, without_progress(done.stderr)) == (0, "")
    for words in ["m.int8-static.tflite", "kB ->", "5  static int8, int8 weights", "y: SNR"]:
        assert words in done.stdout


@pytest.mark.slow
def test_json_is_one_object_and_no_check_measures_nothing():
    arguments = ["apply", "int16x8", "m.tflite", "--data", "d.npz", "--json"]
    report = json.loads(subprocess.run(PTQ + arguments, capture_output=True, check=True).stdout)
    assert report["error"][0]["snr_db"] > 42
    assert json.loads(command(*arguments, "--no-check").stdout)["error"] == []


def test_statistics_are_saved_and_merged(folder):
    for half in (0, 1):
        np.save(f"{half}.npy", DATA["x"][half::2])
        done = command("calibrate", "int8-static", "m.tflite", "--data", f"{half}.npy", "-o", half)
        assert "16 samples" in done.stdout
    command("apply", "int8-static", "m.tflite", "--statistics", 0, "--statistics", 1, "-o", "a")
    command("apply", "int8-static", "m.tflite", "--data", "d.npz", "--jobs", 2, "-o", "b")
    assert (folder / "a").read_bytes() == (folder / "b").read_bytes()


def test_images_need_their_scaling_stated(folder):
    (folder / "photos").mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8, 8, 3), np.uint8)
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(f"photos/{number}.png")
    (folder / "r.yaml").write_text(
        "extends: int8-static\ndata: {images: photos, mean: 64, std: 64}"
    )
    arguments = "apply", "int8-static", "m.tflite", "--data", "photos", "-o", "flags"
    assert "--mean" in command(*arguments).stderr
    command(*arguments, "--mean", "64,64,64", "--std", "64")
    command("apply", "r.yaml", "m.tflite", "-o", "recipe")
    expected = Quantizer(MODEL).quantize("int8-static", (pixels - 64.0) / 64).to_bytes()
    assert (folder / "flags").read_bytes() == (folder / "recipe").read_bytes() == expected


def test_plan_needs_no_data_and_writes_nothing(folder):
    done = command("plan", "int4-static", "m.tflite")
    assert "#1  DEPTHWISE_CONV_2D  static int8, int8 weights per channel" in done.stdout
    assert len(json.loads(command("plan", "fp16", "m.tflite", "--json").stdout)["operators"]) == 9
    assert names(folder) == {"m.tflite", "d.npz"}


def test_recipes_are_listed_and_printed():
    assert [line.split()[0] for line in command("recipes").stdout.splitlines()] == list(
        built_in("recipe")
    )
    assert command("recipes", "fp16").stdout == built_in("recipe")["fp16"].read_text()
    assert "did you mean 'fp16'" in command("recipes", "fp61").stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("fp16 missing.tflite", "cannot read missing.tflite"),
        ("fp16 d.npz", "not a TFLite file"),
        ("fp16 cut.tflite", "truncated"),
        ("fp61 m.tflite", "did you mean 'fp16'"),
        ("int8-static m.tflite", "needs calibration samples"),
        ("int8-static m.tflite --data none.npz", "none.npz"),
        ("int8-static m.tflite --statistics d.npz", "ptq calibrate"),
        ("fp16 m.tflite --target nowhere", "neither a file nor a built-in target"),
        ("fp16 m.tflite -o m.tflite", "is an input"),
        ("fp16 m.tflite --data d.npz -o d.npz", "is an input"),
        ("fp16 m.tflite -o nowhere/out.tflite", "does not exist"),
    ],
)
def test_bad_input_gets_status_2_one_message_and_no_file(folder, arguments, cause):
    (folder / "cut.tflite").write_bytes(MODEL[:-200])
    done = command("apply", *arguments.split())
    assert (done.exit_code, done.stdout, done.stderr.count("Error:")) == (2, "", 1)
    assert cause in done.stderr
    assert names(folder) == {"m.tflite", "d.npz", "cut.tflite"}


def test_result_that_does_not_run_is_not_written(folder):
    (folder / "t.yaml").write_text("extends: litert\nkernels: [{mode: dynamic}]")
    (folder / "r.yaml").write_text("rules: [{mode: dynamic, weights: {dtype: int2}}]")
    done = command(
        "apply", "r.yaml", "m.tflite", "--target", "t.yaml", "--data", "d.npz", "-o", "x"
    )
    assert done.exit_code == 1
    assert "x" not in names(folder)


def test_tensor_names_cannot_drive_the_terminal(folder):
    net = Net()
    (folder / "m.tflite").write_bytes(
        net.bytes(y=net.op("SIN", [net.input(4)], name="\x1b[2J[red]"))
    )
    for flags in ([], ["--strict"]):
        assert r"\x1b[2J[red]" in command("plan", "int8-static", "m.tflite", *flags).output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--no-check"], "cannot write out:"), ([], "cannot write temporary files in")],
)
def test_full_disk_leaves_the_earlier_output(folder, flags, cause):
    (folder / "out").write_bytes(MODEL)
    done = subprocess.run(
        [*PTQ, "apply", "fp16", "m.tflite", "-o", "out", *flags],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
    )
    assert done.returncode == 2
    [message] = without_progress(done.stderr).splitlines()
    assert message.startswith(f"Error: {cause}") and "File too large" in message
    assert (folder / "out").read_bytes() == MODEL
    assert names(folder) == {"m.tflite", "d.npz", "out"}


STALLING = """
import time
from ptq import cli, progress
from ptq.cli import terminal
terminal._Display.update = lambda self, stage, done, total: time.sleep(60 * (stage == "Writing"))
cli.main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_process_stopped_while_writing_leaves_the_earlier_output(folder, how):
    (folder / "out").write_bytes(MODEL)
    arguments = [sys.executable, "-c", STALLING, "apply", "fp16", "m.tflite", "-o", "out"]
    arguments.append("--no-check")  # The check would stall on its own temporary copy.
    with subprocess.Popen(
        arguments,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while len(names(folder)) == 3 and process.poll() is None:
            time.sleep(0.02)
        os.kill(process.pid, how)
        assert b"Traceback" not in process.stderr.read()
    assert process.returncode != 0
    assert (folder / "out").read_bytes() == MODEL
    assert how == signal.SIGKILL or names(folder) == {"m.tflite", "d.npz", "out"}


def test_help_imports_nothing_heavy():
    check = "import sys, ptq.cli; ptq.cli.ptq(['-h'], standalone_mode=False); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True).stdout
    assert "ptq.cli.commands" in modules
    assert not {"numpy", "pydantic", "rich", "ai_edge_litert"} & set(modules.split())
