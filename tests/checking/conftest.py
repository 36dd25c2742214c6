import numpy as np
import pytest


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Saves a model and its samples in the current folder, and gives the arguments for them."""
    monkeypatch.chdir(tmp_path)

    def saved(model, data):
        (tmp_path / "m.tflite").write_bytes(model)
        np.savez("d.npz", **data)
        return "m.tflite", "--data", "d.npz"

    return saved
