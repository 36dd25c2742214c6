import numpy as np
import pytest

from tests.evaluation.pairs import command, strict_json
from tests.tuning.models import classifier


@pytest.fixture
def folder(tmp_path, monkeypatch):
    model, data, _ = classifier(count=16)
    (tmp_path / "<b>.tflite").write_bytes(model)
    np.savez(tmp_path / "data.npz", **data)
    np.save(tmp_path / "labels.npy", np.full(16, 5))
    (tmp_path / "chip.yaml").write_text("extends: litert")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def tune(flags):
    return command("tune", "<b>.tflite", "--data", "data.npz", "-o", "out.tflite", *flags.split())


@pytest.mark.slow
def test_the_saved_recipe_gives_the_same_bytes_from_another_folder(folder, monkeypatch):
    (elsewhere := folder / "elsewhere").mkdir()
    result = tune(
        "--max-size 7KiB --target chip.yaml --io int8 --labels labels.npy "
        "--save-recipe elsewhere/r.yaml --report page.html --json"
    )
    found, made = strict_json(result.stdout), (folder / "out.tflite").read_bytes()
    assert found["bytes"] == len(made) <= 7 * 1024
    assert sum(point["is_chosen"] for point in found["points"]) == 1
    assert "only 16 samples" in result.stderr
    page = (folder / "page.html").read_text()
    assert "&lt;b&gt;.tflite" in page
    assert page.count('r="6"') == 2 * len(found["points"])

    monkeypatch.chdir(elsewhere)
    command("apply", "r.yaml", "../<b>.tflite", "--data", "../data.npz", "-o", "again.tflite")
    assert (elsewhere / "again.tflite").read_bytes() == made


def test_it_prints_the_points_and_what_they_rest_on(folder):
    text = tune("--min-snr 20").stdout
    assert all(part in text for part in ("chosen", "start", "16 samples held back", "out.tflite"))


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--max-size 100 --save-recipe r.yaml", 1, "the nearest has"),
        ("", 2, "exactly one goal"),
        ("--min-snr 9 --max-size 9", 2, "exactly one goal"),
        ("--max-drop 1", 2, "needs --labels"),
        ("--max-size 48KiBs", 2, "is not a size"),
        ("--min-snr 9 --from int9", 2, "neither a file nor a built-in"),
        ("--min-snr 9 --save-recipe out.tflite", 2, "a file of their own"),
        ("--min-snr 9 --labels labels.npy --report labels.npy", 2, "is an input"),
    ],
)
def test_failures_write_nothing(folder, flags, status, message):
    before = set(folder.iterdir())
    result = tune(flags)
    assert (result.exit_code, set(folder.iterdir())) == (status, before)
    assert message in result.stderr
